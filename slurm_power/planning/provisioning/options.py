"""The options of `slurm-power plan`: checks that they go together, and builds the problem that the search solves."""

from dataclasses import dataclass, fields, replace

from slurm_power.config.power import Hardware
from slurm_power.config.schema import Config
from slurm_power.config.tree import PowerTree
from slurm_power.curves.mix import load_mix
from slurm_power.errors import SlurmPowerError
from slurm_power.planning.provisioning.search import PlanProblem
from slurm_power.planning.provisioning.site import (
    NodeDesign,
    Site,
    SiteBudget,
    empty_site,
    installed_site,
    tree_site,
    with_a_node_on_each_leaf,
)
from slurm_power.slurm import hostlist


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """None stands for an option that was not given."""

    name: str = ""
    speed: float = 1
    curves: tuple[str, ...] = ()
    scale_to_w: float | None = None
    min_cap_w: float | None = None
    max_cap_w: float | None = None
    baseline_w: float | None = None
    by_draw: bool = False

    budget_w: float | None = None
    other_w: float | None = None
    cooling: float | None = None
    reserve: float | None = None

    gpus_per_node: int | None = None
    overhead_per_gpu_w: float | None = None
    host_w: float | None = None
    network_w: float | None = None
    nodes_per_rack: int | None = None
    rack_overhead_w: float | None = None
    rack_budget_w: float | None = None

    gpus: int | None = None
    is_installed: bool = False
    nodes: tuple[str, ...] | None = None
    idle_w: float | None = None

    @property
    def design(self) -> NodeDesign:
        given = {field.name: getattr(self, field.name) for field in fields(NodeDesign)}
        return NodeDesign(**{name: value for name, value in given.items() if value is not None})

    @property
    def describes_node(self) -> bool:
        return self.overhead_per_gpu_w is not None or self.host_w is not None

    def usage_error(self, *, has_tree: bool) -> str | None:
        """What is wrong with this choice of options."""
        describes_any = any(getattr(self, field.name) is not None for field in fields(NodeDesign))
        rules = (
            (not self.curves, "give a --curve: a CSV file of cap_w and throughput, or one of --list-curves"),
            (not (self.budget_w or has_tree), "give a --budget, or a power tree with --tree"),
            (
                not self.budget_w and (self.cooling or self.other_w),
                "--cooling and --other-load count against --budget; give that too, or enter them as other_load",
            ),
            (has_tree and self.gpus, "the tree says how many GPUs there are; write --installed in place of --gpus"),
            (
                self.is_installed and describes_any,
                "with --installed the tree describes the nodes and racks; leave out the options that do",
            ),
            (
                self.idle_w is not None and not (self.gpus or self.is_installed),
                "--idle-power is for GPUs that you have; add --gpus or --installed",
            ),
            (
                (self.host_w or self.network_w) and not (self.gpus_per_node or has_tree),
                "--host-power and --network-power are those of one node; add --gpus-per-node",
            ),
            (
                self.rack_overhead_w and not self.design.has_racks,
                "--rack-overhead needs a rack's size; add --nodes-per-rack or --rack-budget",
            ),
            (
                not (self.describes_node or has_tree),
                "give what a node draws apart from its GPUs: --overhead-per-gpu, or --host-power",
            ),
        )
        return next((why for is_broken, why in rules if is_broken), None)


def build_problem(options: PlanOptions, config: Config | None) -> tuple[PlanProblem, list[str]]:
    """Also returns notes on what was assumed."""
    mix, notes = load_mix(options.curves, options.scale_to_w)
    usual_reserve = 1 - config.dimmer.trigger_percent / 100 if config else 0
    supply = SiteBudget(
        budget_w=options.budget_w,
        other_w=options.other_w or 0,
        cooling=options.cooling or 0,
        reserve=usual_reserve if options.reserve is None else options.reserve,
    )
    lows_w, highs_w = [options.min_cap_w or 0], [options.max_cap_w]
    kinds: list[Hardware] = []
    if config:
        site, kinds = _site_from_tree(options, config, supply)
        lows_w += [kind.gpu_min for kind in kinds]
        if options.is_installed:
            lows_w.append(config.caps.min or 0)
        highs_w += [kind.gpu_max for kind in kinds]
        if any(mix.highest_w > 1.05 * kind.gpu_max for kind in kinds):
            notes.append(f"the curves go up to {mix.highest_w} W, past the tree's gpu_max; are they of another GPU?")
        if others := hostlist.fold(node for node in site.unplanned if config.tree.hardware[node].gpus):
            notes.append(f"the GPUs of {others} are not planned for, and count at their maximum")
    elif options.gpus:
        site = installed_site(options.design, supply, options.gpus)
    else:
        site = empty_site(options.design, supply)
    problem = PlanProblem(
        name=options.name,
        site=site,
        mix=mix,
        speed=options.speed,
        min_cap_w=max(lows_w),
        max_cap_w=min(filter(None, highs_w), default=None),
        hardware=max(kinds, key=lambda kind: kind.gpu_min, default=None),
        baseline_w=options.baseline_w,
        idle_w=options.idle_w,
        by_draw=options.by_draw,
    )
    return problem, notes


def _site_from_tree(options: PlanOptions, config: Config, supply: SiteBudget) -> tuple[Site, list[Hardware]]:
    """Also returns the tree's hardware, if that is what is planned for."""
    tree = config.tree
    if not tree.devices:
        raise SlurmPowerError("the config has no [[device]]; make a power tree with `slurm-power config import`")
    if not tree.paths and not (options.is_installed or options.nodes):
        if not options.describes_node:
            raise SlurmPowerError("the tree has no nodes; describe one with --overhead-per-gpu or --host-power")
        tree = with_a_node_on_each_leaf(config.device)
        return tree_site(tree, tree.paths, _design(options, []), supply), []
    nodes = _chosen_nodes(tree, options.nodes)
    kinds = list({id(tree.hardware[node]): tree.hardware[node] for node in nodes}.values())
    if not options.is_installed:
        return tree_site(tree, nodes, _design(options, kinds), supply), [] if options.describes_node else kinds
    if len({kind.gpu_max for kind in kinds}) > 1:
        raise SlurmPowerError(f"a curve is of one GPU model, but the tree has {_listed(kinds)}; choose with --nodelist")
    return tree_site(tree, nodes, None, supply), kinds


def _chosen_nodes(tree: PowerTree, named: tuple[str, ...] | None) -> list[str]:
    nodes = [node for node in tree.paths if tree.hardware[node].gpus]
    if unknown := set(named or ()) - set(nodes):
        raise SlurmPowerError(f"--nodelist has {hostlist.fold(unknown)}, which has no GPUs on the tree; correct it")
    if not nodes:
        raise SlurmPowerError("no node with GPUs hangs on the tree; add `nodes` to its devices, and a [[hardware]]")
    return list(dict.fromkeys(named or nodes))


def _design(options: PlanOptions, kinds: list[Hardware]) -> NodeDesign:
    """What the options leave unsaid is as on the tree."""
    design, counts = options.design, {kind.gpus for kind in kinds}
    if not options.describes_node:
        if len({(kind.gpus, kind.gpu_max, kind.overhead) for kind in kinds}) > 1:
            raise SlurmPowerError(
                f"the tree has several kinds of node: {_listed(kinds)}; choose one with --nodelist, "
                "or describe the new node with --gpus-per-node and --host-power"
            )
        design = replace(design, host_w=kinds[0].overhead)
    if options.gpus_per_node:
        return design
    if len(counts) != 1 and (design.host_w or design.network_w):
        raise SlurmPowerError("the tree does not say how many GPUs the new node has; add --gpus-per-node")
    return replace(design, gpus_per_node=counts.pop()) if len(counts) == 1 else design


def _listed(kinds: list[Hardware]) -> str:
    return ", ".join(f"{hostlist.fold(kind.nodes)} ({kind.gpus} x {kind.gpu_max:g} W)" for kind in kinds[:5])
