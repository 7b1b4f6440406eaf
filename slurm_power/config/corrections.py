"""Works out which `correction` of the nodes' own readings applies to each node and device."""

from slurm_power.config.tree import PowerTree


def node_corrections(tree: PowerTree) -> dict[str, float]:
    """Each node takes the `correction` of the nearest device above it that has one; of several feeds, the highest."""

    def along(path: tuple[str, ...]) -> float:
        return next((factor for name in path if (factor := tree.devices[name].correction)), 1.0)

    by_paths = {paths: max(map(along, paths)) for paths in set(tree.paths.values())}
    return {node: by_paths[paths] for node, paths in tree.paths.items()}


def device_corrections(tree: PowerTree) -> dict[str, float]:
    """Each device takes its own `correction`, or else the highest of its nodes'."""
    if not any(device.correction for device in tree.devices.values()):
        return dict.fromkeys(tree.devices, 1.0)
    by_node = node_corrections(tree)
    return {
        name: device.correction or max(map(by_node.__getitem__, tree.nodes_under[name]), default=1.0)
        for name, device in tree.devices.items()
    }
