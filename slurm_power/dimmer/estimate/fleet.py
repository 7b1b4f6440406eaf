"""Stores what each agent last reported, and the leases that it was last given. No I/O."""

import math

from msgspec.structs import replace

from slurm_power.config.types import TIERS
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import NO_CAUSE, NO_CURVE
from slurm_power.dimmer.tables import Table, column
from slurm_power.wire.messages import GpuReport, PowerReport

OFF, OBSERVE, ENFORCE = range(3)
NO_REPORT = -1
_MODES = {"off": OFF, "observe": OBSERVE, "enforce": ENFORCE}
_TIERS = {tier: position for position, tier in enumerate(TIERS)}
# NVML's reading is an average over a second, so for this long it still shows the old limit.
_SETTLING_S = 1.5


class Gpus(Table):
    """The reports. Here and in the next two tables, each array is indexed by node and then by GPU."""

    # `Fleet` works these out from a `GpuReport`.
    mode = column(NO_REPORT)  # NO_REPORT also where the node has no such GPU
    job_id = column(0)  # the first of its jobs, or 0
    tier = column(0)  # a position in TIERS
    curve = column(NO_CURVE)  # a position in the config's curves
    draw_w = column(math.nan)
    old_limit_w = column(0)  # in the report before
    # Every other column is copied from the field of `GpuReport` with the same name. Add a new one here.
    attempt = column(0)
    obeys = column(False)
    min_w = column(0)
    max_w = column(0)
    cap_w = column(0)
    limit_w = column(0)


_CONVERTED = {"mode", "job_id", "tier", "curve", "draw_w", "old_limit_w"}
_COPIED = [name for name in Gpus.blanks if name not in _CONVERTED]


class Leases(Table):
    lease_w = column(math.nan)
    cause = column(NO_CAUSE)
    is_new = column(False)  # Its job has not had its share yet.


class DrawHistory(Table):
    """What `demand` has learned of each GPU. It follows the peak draw over periods of `memory_s`."""

    job_id = column(NO_REPORT)
    attempt = column(0)
    job_s = column(0)  # how long it has had this job, or none
    limit_w = column(0)  # the limit to which the draws below are scaled
    peak_w = column(0)  # in this period
    old_peak_w = column(0)  # in the period before
    is_first_period = column(False)  # Then `old_peak_w` is only assumed.
    period_s = column(0)
    usual_w = column(0)  # its average draw while it works
    dipped_s = column(0)  # how long it has drawn far less than that
    has_worked = column(False)  # Its job has finished loading.


class Nodes(Table):
    reported_s = column(-math.inf)
    changed_s = column(math.inf)  # when a limit last changed, on the node's clock
    has_settled = column(True)  # The report's draws were not read just after a change.
    revision = column(-1)  # of the curtailments that it knows
    has_primary = column(False)  # It holds a lease from a dimmerd that is listed before this one.
    is_to_standby = column(False)


def _differs_only_in_draw(old: GpuReport, gpu: GpuReport) -> bool:
    return (gpu.has_lease or gpu.mode != "enforce") and replace(gpu, draw_w=old.draw_w) == old


class Fleet:
    def __init__(self, tree: TreeArrays) -> None:
        self.reports: dict[str, PowerReport] = {}
        self.linked_jobs: dict[str, set[tuple[int, ...]]] = {}  # by node, the sets of jobs that must get one cap
        self._allocate(tree, 1)

    def _allocate(self, tree: TreeArrays, gpus_per_node: int) -> None:
        self._tree, self._width = tree, int(tree.gpus.max(initial=gpus_per_node))
        shape = len(tree.nodes), self._width
        self.gpus, self.history, self.nodes = Gpus(shape), DrawHistory(shape), Nodes(len(tree.nodes))
        self.leases, self.dry_run_leases = Leases(shape), Leases(shape)
        self._gpu_tables = self.gpus, self.history, self.leases, self.dry_run_leases

    def resize(self, tree: TreeArrays, gpus_per_node: int = 1) -> None:
        """Fit the tables to a new tree or a larger node. What is known of the nodes that remain is kept."""
        old_tree, old_width, old_tables, old_nodes = self._tree, self._width, self._gpu_tables, self.nodes
        self.reports = {name: report for name, report in self.reports.items() if name in tree.node_rows}
        self.linked_jobs = {name: jobs for name, jobs in self.linked_jobs.items() if name in tree.node_rows}
        rows = [tree.node_rows[name] for name in self.reports]
        old_rows = [old_tree.node_rows[name] for name in self.reports]
        self._allocate(tree, max(gpus_per_node, old_width))
        self.nodes.copy_rows(rows, old_nodes, old_rows)
        table: Table
        for table, old_table in zip(self._gpu_tables, old_tables, strict=True):
            table.copy_rows((rows, slice(old_width)), old_table, old_rows)
        if tree.marginal_throughput.positions != old_tree.marginal_throughput.positions:
            for row, report in zip(rows, self.reports.values(), strict=True):
                self._store_curves(row, report.gpus)

    def forget(self, node: str) -> None:
        if self.reports.pop(node, None):
            self.linked_jobs.pop(node, None)
            for table in (self.nodes, *self._gpu_tables):
                table.clear(self._tree.node_rows[node])

    def take(self, report: PowerReport, now_s: float, *, is_starting: bool = False) -> bool:
        """Store a report. Return whether a job has started."""
        gpus, row = report.gpus, self._tree.node_rows[report.node]
        before = self.reports[report.node].gpus if report.node in self.reports else ()
        # Most reports differ from the last in their draws alone, and take the short way.
        is_unchanged = len(before) == len(gpus) and all(map(_differs_only_in_draw, before, gpus))
        if not is_unchanged and [gpu.uuid for gpu in before] != [gpu.uuid for gpu in gpus]:
            self.forget(report.node)
            before = gpus
            if len(gpus) > self._width:
                self.resize(self._tree, len(gpus))
        self.reports[report.node] = report
        self.gpus.draw_w[row, : len(gpus)] = [math.nan if gpu.draw_w is None else gpu.draw_w for gpu in gpus]
        self.gpus.old_limit_w[row, : len(gpus)] = [old.limit_w for old in before]

        nodes = self.nodes
        nodes.reported_s[row], nodes.revision[row] = now_s, report.curtailments.revision
        nodes.has_primary[row], nodes.is_to_standby[row] = report.has_primary, report.is_to_standby
        # The first report that we get may follow a change, and a reboot sets the node's clock back.
        nodes.changed_s[row] = changed_s = min(nodes.changed_s.item(row), report.sent_s)
        nodes.has_settled[row] = report.sent_s >= changed_s + _SETTLING_S
        if is_unchanged:
            return False

        self._store_changes(report, before, is_starting)
        if any(gpu.limit_w != old.limit_w for old, gpu in zip(before, gpus, strict=True)):
            nodes.changed_s[row] = report.sent_s
        return any(gpu.job_ids and gpu.job_ids != old.job_ids for old, gpu in zip(before, gpus, strict=True))

    def _store_changes(self, report: PowerReport, before: tuple[GpuReport, ...], is_starting: bool) -> None:
        gpus, row, lease_w = report.gpus, self._tree.node_rows[report.node], self.leases.lease_w
        cells = row, slice(len(gpus))
        self.gpus.mode[cells] = [_MODES[gpu.mode] for gpu in gpus]
        self.gpus.job_id[cells] = [gpu.job_ids[0] if gpu.job_ids else 0 for gpu in gpus]
        self.gpus.tier[cells] = [_TIERS[gpu.tier] for gpu in gpus]
        self._store_curves(row, gpus)
        for name in _COPIED:
            getattr(self.gpus, name)[cells] = [getattr(gpu, name) for gpu in gpus]

        is_first_report = before is gpus
        for index, (old, gpu) in enumerate(zip(before, gpus, strict=True)):
            if gpu.mode != "enforce":
                lease_w[row, index] = math.nan
            # We take over the lease that a GPU has, which the other dimmerd may cut while we start. Later our own
            # figure counts, since a report may be older than a raise.
            elif is_starting or not gpu.has_lease or is_first_report or old.mode != "enforce":
                lease_w[row, index] = min(gpu.lease_w, lease_w.item(row, index))  # In this order, NaN loses.
        self.linked_jobs.pop(report.node, None)
        if linked := {gpu.job_ids + gpu.het_ids for gpu in gpus if gpu.het_ids or len(gpu.job_ids) > 1}:
            self.linked_jobs[report.node] = linked

    def _store_curves(self, row: int, gpus: tuple[GpuReport, ...]) -> None:
        positions = self._tree.marginal_throughput.positions
        self.gpus.curve[row, : len(gpus)] = [positions.get(gpu.curve, NO_CURVE) for gpu in gpus]
