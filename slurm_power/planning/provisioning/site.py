"""A model of the site: where nodes can go, and every power limit that they must keep together. No I/O."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from slurm_power.config.power import Device, Hardware
from slurm_power.config.tree import PowerTree
from slurm_power.errors import SlurmPowerError

MAX_GROUPS = 20_000
_SITE_LIMIT_NAME = "the budget"


@dataclass(frozen=True, kw_only=True)
class NodeDesign:
    """One kind of node, and the racks that it comes in."""

    gpus_per_node: int = 1
    overhead_per_gpu_w: float = 0
    host_w: float = 0
    network_w: float = 0
    nodes_per_rack: int | None = None
    rack_overhead_w: float = 0
    rack_budget_w: float | None = None

    @property
    def node_overhead_w(self) -> float:
        return self.gpus_per_node * self.overhead_per_gpu_w + self.host_w + self.network_w

    @property
    def has_racks(self) -> bool:
        return bool(self.nodes_per_rack or self.rack_budget_w)

    def rack_size(self, gpu_w: float, usable_share: float) -> int:
        """How many nodes are added at a time; none if the rack cannot carry them."""
        if not self.rack_budget_w:
            return self.nodes_per_rack or 1
        room_w = self.rack_budget_w * usable_share - self.rack_overhead_w
        fit = max(0, math.floor(room_w / (self.node_overhead_w + self.gpus_per_node * gpu_w) + 1e-9))
        if self.nodes_per_rack:
            return self.nodes_per_rack if fit >= self.nodes_per_rack else 0
        return fit


@dataclass(frozen=True, kw_only=True)
class SiteBudget:
    """What applies to the site as a whole."""

    budget_w: float | None = None
    other_w: float = 0
    cooling: float = 0  # watts for each watt of nodes and racks
    reserve: float = 0  # the share of every limit that is left unused


class Cord(NamedTuple):
    """A node's connection to a device, and the phases that it is wired to."""

    device: str
    wiring: str | None


@dataclass(frozen=True, kw_only=True)
class NodeGroup:
    """Nodes that are built and plugged in alike."""

    gpus: int  # of one node
    overhead_w: float
    installed: int | None = None  # None where any number may go
    names: tuple[str, ...] = ()
    cords: tuple[Cord, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PowerLimit:
    """A rack's, a device's or the whole site's budget, and the node groups that count against it."""

    name: str
    budget_w: float
    fixed_w: float  # what no cap changes, with its cooling
    shares: Mapping[int, float]  # by node group, how much of its draw counts
    cooling: float = 0


@dataclass(frozen=True, kw_only=True)
class Site:
    """The nodes are either all installed already, or all still to be bought."""

    design: NodeDesign
    supply: SiteBudget
    groups: tuple[NodeGroup, ...]
    limits: tuple[PowerLimit, ...]
    tree: PowerTree | None = None
    unplanned: frozenset[str] = frozenset()  # the tree's nodes that are not planned for

    @property
    def is_installed(self) -> bool:
        return self.groups[0].installed is not None

    @property
    def installed_gpus(self) -> int:
        return sum(group.gpus * (group.installed or 0) for group in self.groups)

    def usable_w(self, limit: PowerLimit) -> float:
        return limit.budget_w * (1 - self.supply.reserve)


def _site_wide_limits(
    supply: SiteBudget, groups: Sequence[NodeGroup], cooled_w: float = 0, other_w: float = 0
) -> list[PowerLimit]:
    if not supply.budget_w:
        return []
    fixed_w = supply.other_w + other_w + cooled_w * (1 + supply.cooling)
    shares = dict.fromkeys(range(len(groups)), 1.0)
    return [
        PowerLimit(
            name=_SITE_LIMIT_NAME, budget_w=supply.budget_w, fixed_w=fixed_w, shares=shares, cooling=supply.cooling
        )
    ]


def empty_site(design: NodeDesign, supply: SiteBudget) -> Site:
    groups = (NodeGroup(gpus=design.gpus_per_node, overhead_w=design.node_overhead_w),)
    return Site(design=design, supply=supply, groups=groups, limits=tuple(_site_wide_limits(supply, groups)))


def installed_site(design: NodeDesign, supply: SiteBudget, gpus: int) -> Site:
    """Every rack draws its overhead, whether or not its nodes run. The last one may be part full."""
    nodes, spare = divmod(gpus, design.gpus_per_node)
    if spare:
        raise SlurmPowerError(f"--gpus {gpus} is no whole number of nodes of {design.gpus_per_node} GPUs; correct one")
    if design.rack_budget_w and not design.nodes_per_rack:
        raise SlurmPowerError("with --gpus, --rack-budget needs --nodes-per-rack; add it")
    racks = math.ceil(nodes / design.nodes_per_rack) if design.nodes_per_rack else 0
    sizes, limits = [nodes], []
    if design.rack_budget_w and (full := design.nodes_per_rack):
        _check_size(racks)
        sizes = [min(full, nodes - rack * full) for rack in range(racks)]
        limits = [
            PowerLimit(
                name=f"rack {i + 1}", budget_w=design.rack_budget_w, fixed_w=design.rack_overhead_w, shares={i: 1}
            )
            for i in range(racks)
        ]
    groups = tuple(NodeGroup(gpus=design.gpus_per_node, overhead_w=design.node_overhead_w, installed=n) for n in sizes)
    limits += _site_wide_limits(supply, groups, racks * design.rack_overhead_w)
    return Site(design=design, supply=supply, groups=groups, limits=tuple(limits))


def with_a_node_on_each_leaf(devices: Sequence[Device]) -> PowerTree:
    """For a tree that has no nodes yet."""
    if len({device.feed.upper() for device in devices if device.feed}) > 1:
        raise SlurmPowerError(
            "the tree has several feeds and no nodes, so nothing says which devices are a pair; "
            "list one node on both devices of each pair"
        )
    parents = {device.parent for device in devices}
    attached = list(devices)
    for i, device in enumerate(devices):
        if device.name not in parents:
            attached[i] = device.model_copy(update={"nodes": (f"leaf{i}",)})
    nodes = tuple(node for device in attached for node in device.nodes)
    return PowerTree(attached, [Hardware.model_construct(nodes=nodes, gpus=1, gpu_max=0, overhead=0)])


def tree_site(tree: PowerTree, nodes: Collection[str], design: NodeDesign | None, supply: SiteBudget) -> Site:
    """With a design, any number of its nodes may go where `nodes` are now. Other nodes count at their maximum."""
    unplanned = frozenset(tree.paths.keys() - set(nodes))
    groups = _node_groups(tree, nodes, design)
    _check_size(len(groups))
    group_of = {node: i for i, group in enumerate(groups) for node in group.names}

    def fixed_w(node: str) -> float:
        """What to add to a rating's overhead, which has that of every node."""
        kind = tree.hardware[node]
        return kind.gpus * kind.gpu_max if node in unplanned else -kind.overhead

    limits = [
        PowerLimit(
            name=rating.name,
            budget_w=rating.budget_w({}),
            fixed_w=rating.overhead_w + sum(share * fixed_w(node) for node, share in rating.shares.items()),
            shares=shares,
        )
        for rating in tree.ratings
        if (shares := {group_of[node]: share for node, share in rating.shares.items() if node in group_of})
    ]
    unplanned_w = sum(fixed_w(node) + tree.hardware[node].overhead for node in unplanned)
    limits += _site_wide_limits(supply, groups, unplanned_w, sum(device.other_load for device in tree.devices.values()))
    return Site(
        design=design or NodeDesign(),
        supply=supply,
        groups=groups,
        limits=tuple(limits),
        tree=tree,
        unplanned=unplanned,
    )


def _node_groups(tree: PowerTree, nodes: Collection[str], design: NodeDesign | None) -> tuple[NodeGroup, ...]:
    wirings = {
        (device.name, node): lines
        for device in tree.devices.values()
        for lines, on in device.phases.items()
        for node in on
    }
    alike: dict[NodeGroup, list[str]] = defaultdict(list)
    for node in nodes:
        kind = tree.hardware[node]
        gpus, overhead_w = (design.gpus_per_node, design.node_overhead_w) if design else (kind.gpus, kind.overhead)
        cords = tuple(Cord(path[0], wirings.get((path[0], node))) for path in tree.paths[node])
        alike[NodeGroup(gpus=gpus, overhead_w=overhead_w, cords=cords)].append(node)
    return tuple(
        replace(group, names=tuple(names), installed=None if design else len(names)) for group, names in alike.items()
    )


def _check_size(groups: int) -> None:
    if groups > MAX_GROUPS:
        raise SlurmPowerError(f"{groups:,} racks are more than the {MAX_GROUPS:,} that a plan takes; plan each hall")
