"""Stores what each agent last reported and the leases that it was last given, and learns each GPU's peak. No I/O.

A job counts at its peak over the last one or two periods of `memory_s`. A *dip* is a time in which it draws far less
than usual, as when it writes a checkpoint. Its watts are kept for it during a dip, for up to `dip_s`.
"""

import math

import numpy as np
from msgspec.structs import replace

from slurm_power.config.power import Dimmer
from slurm_power.config.types import TIERS
from slurm_power.dimmer.arrays import Array, Table, TreeArrays, column
from slurm_power.dimmer.curve_tables import Slopes, draw_at, is_pinned, pinned
from slurm_power.dimmer.model import NO_CAUSE, NO_CURVE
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
    """What `learn_peaks` has learned of each GPU. It follows the peak draw over periods of `memory_s`."""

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
        self.tree, self._width = tree, int(tree.gpus.max(initial=gpus_per_node))
        shape = len(tree.nodes), self._width
        self.gpus, self.history, self.nodes = Gpus(shape), DrawHistory(shape), Nodes(len(tree.nodes))
        self.leases, self.dry_run_leases = Leases(shape), Leases(shape)
        self._gpu_tables = self.gpus, self.history, self.leases, self.dry_run_leases

    def resize(self, tree: TreeArrays, gpus_per_node: int = 1) -> None:
        """Fit the tables to a new tree or a larger node. What is known of the nodes that remain is kept."""
        old_tree, old_width, old_tables, old_nodes = self.tree, self._width, self._gpu_tables, self.nodes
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
                table.clear(self.tree.node_rows[node])

    def take(self, report: PowerReport, now_s: float, *, is_starting: bool = False) -> bool:
        """Store a report. Return whether a job has started."""
        gpus, row = report.gpus, self.tree.node_rows[report.node]
        before = self.reports[report.node].gpus if report.node in self.reports else ()
        # Most reports differ from the last in their draws alone, and take the short way.
        is_unchanged = len(before) == len(gpus) and all(map(_differs_only_in_draw, before, gpus))
        if not is_unchanged and [gpu.uuid for gpu in before] != [gpu.uuid for gpu in gpus]:
            self.forget(report.node)
            before = gpus
            if len(gpus) > self._width:
                self.resize(self.tree, len(gpus))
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
        gpus, row, lease_w = report.gpus, self.tree.node_rows[report.node], self.leases.lease_w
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
        positions = self.tree.marginal_throughput.positions
        self.gpus.curve[row, : len(gpus)] = [positions.get(gpu.curve, NO_CURVE) for gpu in gpus]


# Below this share of its usual draw, a job is writing a checkpoint.
_DIP = 0.8
# A new job counts as loading until it draws this share of its GPU's maximum, or nears its limit.
_LOADED = 0.4
# No GPU averages this many times its maximum, so a higher reading is NVML's mistake.
_IMPOSSIBLE = 1.25
# A job's GPUs on one node are taken to draw the same while each reads within this share of their mean.
_ALIKE = 0.05


def peak_w(history: DrawHistory) -> Array:
    highest_w: Array = np.maximum(history.peak_w, history.old_peak_w)
    return highest_w


def seen_peak_w(history: DrawHistory) -> Array:
    """The peak, but without the one that is only assumed for a new job."""
    return np.where(history.is_first_period, np.maximum(history.peak_w, history.usual_w), peak_w(history))


def learn_peaks(fleet: Fleet, slopes: Slopes, settings: Dimmer, elapsed_s: float) -> None:
    """Update `fleet.history` from the latest reports."""
    gpus, history = fleet.gpus.map(np.ravel), fleet.history.map(np.ravel)  # flat views
    has_settled = np.repeat(fleet.nodes.has_settled, fleet.gpus.mode.shape[1])
    np.minimum(gpus.draw_w, _IMPOSSIBLE * gpus.max_w, out=gpus.draw_w)
    _rescale(gpus, history, slopes)
    draw_w = _pooled_w(fleet.gpus, _draw_w(gpus, history, slopes, has_settled))
    history.job_s[:] += elapsed_s
    started = _note_new_jobs(gpus, history, draw_w)
    for leases in (fleet.leases, fleet.dry_run_leases):
        leases.is_new.put(started, True)
    is_working = _note_dips(gpus, history, draw_w, settings, elapsed_s)

    # Time stands still in a dip, so the peak is still there when the job comes back.
    passed_s = elapsed_s * (is_working & has_settled)
    # A job that has begun to draw more does not swing more for that.
    history.usual_w[:] += np.maximum(0, draw_w - seen_peak_w(history))
    history.usual_w[:] += (draw_w - history.usual_w) * np.minimum(1, passed_s / settings.memory_s)
    history.period_s[:] += passed_s
    ended = np.flatnonzero(history.period_s >= settings.memory_s)
    history.old_peak_w[ended] = history.peak_w[ended]
    history.peak_w[ended] = history.period_s[ended] = history.is_first_period[ended] = 0
    np.maximum(history.peak_w, draw_w, out=history.peak_w)


def _moved_w(gpus: Gpus, history: DrawHistory, slopes: Slopes, at: Array, from_w: Array, draw_w: Array) -> Array:
    """What the GPUs `at`, which drew this under `from_w`, would draw under their present limits."""
    curve = np.where(history.has_worked.take(at), gpus.curve.take(at), NO_CURVE)
    return draw_at(gpus.limit_w.take(at), from_w, draw_w, *slopes.at(curve, from_w, draw_w, pinned(draw_w, from_w)))


def _rescale(gpus: Gpus, history: DrawHistory, slopes: Slopes) -> None:
    """Where a limit has changed, scale the remembered draws to what they would be under the new one."""
    at = np.flatnonzero(gpus.limit_w != history.limit_w)
    before_w, scale = peak_w(history).take(at), np.ones(len(gpus.limit_w))
    scale[at] = _moved_w(gpus, history, slopes, at, history.limit_w.take(at), before_w) / np.maximum(1, before_w)
    for watts in (history.peak_w, history.old_peak_w, history.usual_w):
        watts *= scale
    history.limit_w[:] = gpus.limit_w


def _draw_w(gpus: Gpus, history: DrawHistory, slopes: Slopes, has_settled: Array) -> Array:
    """The latest draw as it would be under the present limit, since an agent reads a GPU before it sets it."""
    draw_w = np.where(np.isnan(gpus.draw_w), gpus.limit_w, gpus.draw_w)
    at = np.flatnonzero((gpus.old_limit_w != gpus.limit_w) | ~has_settled)
    from_w, read_w = gpus.old_limit_w.take(at), draw_w.take(at)
    peaks_w, is_settled = peak_w(history).take(at), has_settled.take(at)
    moved_w = _moved_w(gpus, history, slopes, at, from_w, np.where(is_settled, read_w, np.minimum(read_w, from_w)))
    # Just after an earlier change, a reading may be from under any limit. It can show only a dip or a surge.
    is_doubtful = ~is_settled & is_pinned(peaks_w, gpus.limit_w.take(at))
    draw_w[at] = np.where(is_doubtful, np.minimum(moved_w, peaks_w), moved_w)
    return draw_w


def _pooled_w(gpus: Gpus, draw_w: Array) -> Array:
    """A peak is the highest of many readings, so their noise would add to it. A node's mean has less."""
    # With a row for each of a node's GPUs, since numpy is slow along a short axis.
    by_gpu_w, job_id = draw_w.reshape(gpus.mode.shape).T.copy(), gpus.job_id.T.copy()
    is_there = gpus.mode.T.copy() != NO_REPORT
    mean_w = (by_gpu_w * is_there).sum(axis=0) / np.maximum(1, is_there.sum(axis=0))
    is_alike = (job_id == job_id[0]) & (abs(by_gpu_w - mean_w) <= _ALIKE * mean_w)
    np.copyto(by_gpu_w, mean_w, where=is_there & (is_alike | ~is_there).all(axis=0))
    return by_gpu_w.T.ravel()


def _note_new_jobs(gpus: Gpus, history: DrawHistory, draw_w: Array) -> Array:
    """Return the GPUs whose jobs have just started. Those are assumed to want all that they may have.

    A job that was running before dimmerd started is taken at its present draw.
    """
    at = np.flatnonzero(
        ((gpus.job_id != history.job_id) | (gpus.attempt != history.attempt)) & (gpus.mode != NO_REPORT)
    )
    _reset(history, at, draw_w)
    started: Array = at[(history.job_id[at] != NO_REPORT) & (gpus.job_id[at] > 0)]
    history.peak_w[started] = history.has_worked[started] = 0
    history.is_first_period[started] = True
    history.old_peak_w[started] = history.usual_w[started] = gpus.limit_w[started]
    history.job_id[at], history.attempt[at], history.job_s[at] = gpus.job_id[at], gpus.attempt[at], 0
    return started


def _note_dips(gpus: Gpus, history: DrawHistory, draw_w: Array, settings: Dimmer, elapsed_s: float) -> Array:
    """Return which GPUs are working."""
    is_low = draw_w < _DIP * np.minimum(history.usual_w, gpus.limit_w)
    loading = np.flatnonzero(~history.has_worked)
    is_low[loading] &= draw_w[loading] < _LOADED * gpus.max_w[loading]
    loaded = loading[~is_low[loading]]
    history.has_worked[loaded] = True
    # A job that is far below its limit would otherwise seem to be in a dip from its first step.
    light = loaded[draw_w[loaded] < _DIP * history.usual_w[loaded]]
    history.usual_w[light] = draw_w[light]
    history.dipped_s[:] = (history.dipped_s + elapsed_s) * is_low
    _reset(history, np.flatnonzero(history.dipped_s > settings.dip_s), draw_w)
    is_working: Array = history.dipped_s == 0
    return is_working


def _reset(history: DrawHistory, at: Array, draw_w: Array) -> None:
    history.peak_w[at] = history.old_peak_w[at] = history.usual_w[at] = draw_w[at]
    history.period_s[at] = history.dipped_s[at] = history.is_first_period[at] = 0
    history.has_worked[at] = True
