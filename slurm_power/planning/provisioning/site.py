"""The options of `slurm-power plan`, and the site that they describe: where nodes can go, and every power limit."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from slurm_power.config.power import Device, Hardware
from slurm_power.config.schema import Config
from slurm_power.config.tree import PowerTree
from slurm_power.curves.mix import load_mix
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm import hostlist

MAX_GROUPS = 20_000


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """None stands for an option that was not given."""

    name: str = ""  # of a GPU generation
    speed: float = 1  # of one GPU at the curves' highest cap, against the other generations
    curves: tuple[str, ...] = ()
    scale_to_w: float | None = None
    min_cap_w: float = 0
    max_cap_w: float = math.inf
    baseline_w: float | None = None
    by_draw: bool = False

    budget_w: float | None = None
    other_w: float = 0
    cooling: float = 0  # watts for each watt of nodes and racks
    reserve: float | None = None  # the share of every limit that is left unused

    gpus_per_node: int | None = None
    overhead_per_gpu_w: float | None = None
    host_w: float | None = None
    network_w: float = 0
    nodes_per_rack: int | None = None
    rack_overhead_w: float = 0
    rack_budget_w: float | None = None

    gpus: int | None = None
    is_installed: bool = False
    nodes: tuple[str, ...] | None = None
    idle_w: float | None = None  # None if every installed node must run

    @property
    def describes_node(self) -> bool:
        return self.overhead_per_gpu_w is not None or self.host_w is not None

    @property
    def has_racks(self) -> bool:
        return bool(self.nodes_per_rack or self.rack_budget_w)

    @property
    def node(self) -> "NodeGroup":
        gpus = self.gpus_per_node or 1
        return NodeGroup(gpus, gpus * (self.overhead_per_gpu_w or 0) + (self.host_w or 0) + self.network_w)

    def usage_errors(self, *, has_tree: bool) -> list[str]:
        has_gpus, has_budget = self.gpus or self.is_installed, self.budget_w or has_tree
        node_w, cooled = self.host_w or self.network_w, self.cooling or self.other_w
        is_described = self.describes_node or self.has_racks or self.gpus_per_node or node_w
        is_broken = {
            "give a --curve: a CSV file of cap_w and throughput, or one of --list-curves": not self.curves,
            "give a --budget, or a power tree with --tree": not has_budget,
            "--generation compares GPUs that you might buy; leave out --gpus and --installed": self.name and has_gpus,
            "--cooling and --other-load count against --budget; give that too": cooled and not self.budget_w,
            "the tree says how many GPUs there are; write --installed in place of --gpus": has_tree and self.gpus,
            "with --installed, leave out the options for nodes and racks": self.is_installed and is_described,
            "--idle-power is for your own GPUs; add --gpus or --installed": self.idle_w is not None and not has_gpus,
            "--host-power and --network-power are of one node; add --gpus-per-node": (
                node_w and not (self.gpus_per_node or has_tree)
            ),
            "--rack-overhead needs --nodes-per-rack or --rack-budget": self.rack_overhead_w and not self.has_racks,
            "with --gpus, --rack-budget needs --nodes-per-rack; add it": (
                self.gpus and self.rack_budget_w and not self.nodes_per_rack
            ),
            "give what a node draws apart from its GPUs: --overhead-per-gpu, or --host-power": (
                not (self.describes_node or has_tree)
            ),
        }
        return [why for why in is_broken if is_broken[why]]


class NodeGroup(NamedTuple):
    """Nodes that are built and plugged in alike."""

    gpus: int  # of one node
    overhead_w: float
    cords: tuple[tuple[str, str | None], ...] = ()  # each has its device, and the phases that it is wired to
    installed: int = 0  # zero where any number may go
    names: tuple[str, ...] = ()


class PowerLimit(NamedTuple):
    """A rack's, a device's or the whole site's budget, and the node groups that count against it."""

    name: str
    budget_w: float
    fixed_w: float  # what no cap changes, with its cooling
    shares: Mapping[int, float]  # by node group, how much of its draw counts
    cooling: float = 0


class Site:
    """The nodes are either all installed already, or all still to be bought. `config` is given for its power tree."""

    def __init__(self, options: PlanOptions, config: Config | None) -> None:
        self.options, self.config, self.has_tree = options, config or Config(), config is not None
        self.mix, self.notes = load_mix(options.curves, options.scale_to_w)
        usual_reserve = 1 - config.dimmer.trigger_percent / 100 if config else 0
        self.reserve = usual_reserve if options.reserve is None else options.reserve
        self.is_installed = bool(options.gpus or options.is_installed)
        self.must_all_run = self.is_installed and options.idle_w is None
        self.groups: list[NodeGroup] = []
        self.limits: list[PowerLimit] = []
        self.kinds: list[Hardware] = []  # the tree's, where that is what is planned for
        self.unplanned: dict[str, Hardware] = {}  # the tree's other nodes, which count at their maximum

        cooled_w = self._place_on_tree() if config else self._place_in_racks()
        if len(self.groups) > MAX_GROUPS:
            raise SlurmPowerError(f"a plan takes up to {MAX_GROUPS:,} racks; plan each hall alone")
        if options.budget_w:
            other_w = options.other_w + sum(device.other_load for device in self.config.device)
            fixed_w, shares = other_w + cooled_w * (1 + options.cooling), dict.fromkeys(range(len(self.groups)), 1.0)
            self.limits.append(PowerLimit("the budget", options.budget_w, fixed_w, shares, options.cooling))

        site_min_w = self.config.caps.min if options.is_installed else None
        self.min_cap_w = max([options.min_cap_w, site_min_w or 0, *(kind.gpu_min for kind in self.kinds)])
        self.max_cap_w = min([options.max_cap_w, *(kind.gpu_max for kind in self.kinds)])

    def usable_w(self, limit: PowerLimit) -> float:
        return limit.budget_w * (1 - self.reserve)

    def rack_size(self, gpu_w: float) -> int:
        """How many nodes are added at a time; none if the rack cannot carry them."""
        options, node = self.options, self.groups[0]
        if self.is_installed:
            return 1
        if not options.rack_budget_w:
            return options.nodes_per_rack or 1
        room_w = options.rack_budget_w * (1 - self.reserve) - options.rack_overhead_w
        fit = max(0, math.floor(room_w / (node.overhead_w + node.gpus * gpu_w) + 1e-9))
        size = options.nodes_per_rack or fit
        return size if size <= fit else 0

    def _place_in_racks(self) -> float:
        """Return the overhead of the installed racks, which they draw whether or not their nodes run."""
        options, node = self.options, self.options.node
        nodes, spare = divmod(options.gpus or 0, node.gpus)
        if spare:
            raise SlurmPowerError(f"--gpus {options.gpus} is no whole number of nodes of {node.gpus} GPUs; correct one")
        full = options.nodes_per_rack or 0
        racks = math.ceil(nodes / full) if full else 0
        if racks and options.rack_budget_w:
            for i in range(min(racks, MAX_GROUPS + 1)):  # The last rack may be part full.
                self.groups.append(node._replace(installed=min(full, nodes - i * full)))
                self.limits.append(PowerLimit(f"rack {i + 1}", options.rack_budget_w, options.rack_overhead_w, {i: 1}))
        else:
            self.groups.append(node._replace(installed=nodes))
        return racks * options.rack_overhead_w

    def _place_on_tree(self) -> float:
        """Any number of new nodes may go where the chosen ones are now. Return the draw of the unplanned nodes."""
        tree, nodes = self._choose_nodes()
        self.unplanned = {node: tree.hardware[node] for node in tree.paths.keys() - set(nodes)}
        wirings = {name: wiring_by_node(device) for name, device in tree.devices.items()}
        alike: dict[NodeGroup, list[str]] = defaultdict(list)
        for node in nodes:
            kind = tree.hardware[node]
            built = NodeGroup(kind.gpus, kind.overhead) if self.is_installed else self.options.node
            cords = tuple((path[0], wirings[path[0]].get(node)) for path in tree.paths[node])
            alike[built._replace(cords=cords)].append(node)
        for group, names in alike.items():
            self.groups.append(group._replace(names=tuple(names), installed=len(names) if self.is_installed else 0))

        group_of = {node: i for i, group in enumerate(self.groups) for node in group.names}
        # A rating's own overhead has that of every node, planned or not.
        added_w = {node: -tree.hardware[node].overhead for node in nodes}
        added_w |= {node: kind.gpus * kind.gpu_max for node, kind in self.unplanned.items()}
        for rating in tree.ratings:
            if shares := {group_of[node]: share for node, share in rating.shares.items() if node in group_of}:
                fixed_w = rating.overhead_w + sum(share * added_w[node] for node, share in rating.shares.items())
                self.limits.append(PowerLimit(rating.name, rating.budget_w({}), fixed_w, shares))
        return sum(kind.gpus * kind.gpu_max + kind.overhead for kind in self.unplanned.values())

    def _choose_nodes(self) -> tuple[PowerTree, list[str]]:
        options, tree = self.options, self.config.tree
        if not tree.devices:
            raise SlurmPowerError("the config has no [[device]]; make a power tree with `slurm-power config import`")
        if not (tree.paths or options.is_installed or options.nodes):
            if not options.describes_node:
                raise SlurmPowerError("the tree has no nodes; describe one with --overhead-per-gpu or --host-power")
            self._complete_node([])
            tree = _with_a_node_on_each_leaf(self.config.device)
            return tree, list(tree.paths)
        with_gpus = [node for node in tree.paths if tree.hardware[node].gpus]
        if unknown := set(options.nodes or ()) - set(with_gpus):
            raise SlurmPowerError(f"--nodelist has {hostlist.fold(unknown)}, which has no GPUs on the tree; correct it")
        if not with_gpus:
            raise SlurmPowerError("no node with GPUs hangs on the tree; add `nodes` to its devices, and a [[hardware]]")
        nodes = list(dict.fromkeys(options.nodes or with_gpus))
        kinds = list({id(tree.hardware[node]): tree.hardware[node] for node in nodes}.values())
        if not options.describes_node:
            self.kinds = kinds
        if not options.is_installed:
            self._complete_node(kinds)
        elif len({kind.gpu_max for kind in kinds}) > 1:
            raise SlurmPowerError("a curve is of one GPU model, but the tree has several; choose with --nodelist")
        return tree, nodes

    def _complete_node(self, kinds: list[Hardware]) -> None:
        """What the options leave unsaid of the new node is as on the tree."""
        options, counts = self.options, {kind.gpus for kind in kinds}
        if not options.describes_node:
            if len({(kind.gpus, kind.gpu_max, kind.overhead) for kind in kinds}) > 1:
                raise SlurmPowerError("the tree has several kinds of node; choose with --nodelist, or add --host-power")
            options = replace(options, host_w=kinds[0].overhead)
        if not options.gpus_per_node and len(counts) == 1:
            options = replace(options, gpus_per_node=counts.pop())
        if not options.gpus_per_node and (options.host_w or options.network_w):
            raise SlurmPowerError("the tree does not say how many GPUs the new node has; add --gpus-per-node")
        self.options = options


def wiring_by_node(device: Device) -> dict[str, str]:
    return {node: lines for lines, nodes in device.phases.items() for node in nodes}


def _with_a_node_on_each_leaf(devices: Sequence[Device]) -> PowerTree:
    if len({device.feed.upper() for device in devices if device.feed}) > 1:
        raise SlurmPowerError("the tree has several feeds and no nodes; list one node on both devices of each pair")
    parents = {device.parent for device in devices}
    attached = [
        device if device.name in parents else device.model_copy(update={"nodes": (f"leaf{i}",)})
        for i, device in enumerate(devices)
    ]
    nodes = tuple(node for device in attached for node in device.nodes)
    return PowerTree(attached, [Hardware.model_construct(nodes=nodes, gpus=1, gpu_max=0, overhead=0)])
