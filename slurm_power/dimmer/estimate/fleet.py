"""What the agents last said, and what they were last given. No I/O."""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from slurm_power.config.types import TIERS
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import NO_CAUSE, NO_CURVE, Array
from slurm_power.wire.messages import GpuReport, Report

OFF, OBSERVE, ENFORCE = range(3)
UNHEARD = -1
_MODES = {"off": OFF, "observe": OBSERVE, "enforce": ENFORCE}
_TIERS = {tier: position for position, tier in enumerate(TIERS)}
# NVML's reading is an average over a second, so for this long it still shows the old limit.
_SETTLING_S = 1.5


class Gpus(NamedTuple):
    """The reports, with a row for each node and a column for each GPU."""

    mode: Array  # UNHEARD where there is no report, or no such GPU
    job_id: Array  # the first, or 0
    attempt: Array
    tier: Array
    curve: Array  # a position in the config's
    obeys: Array
    min_w: Array
    max_w: Array
    cap_w: Array
    limit_w: Array
    old_limit_w: Array  # in the report before
    draw_w: Array  # NaN if unknown


class Lane(NamedTuple):
    """The leases: those that were sent, or those that observe mode would send."""

    lease_w: Array  # NaN if there is none
    cause: Array
    is_new: Array


class Memory(NamedTuple):
    """What `appetite` keeps of each GPU."""

    job_id: Array
    attempt: Array
    job_s: Array  # how long it has had this job, or none
    limit_w: Array
    peak_w: Array  # in this period, as it would be under `limit_w`
    old_peak_w: Array  # in the one before
    period_s: Array
    usual_w: Array  # its average draw while at work
    dipped_s: Array
    has_worked: Array
    is_first_period: Array  # Then `old_peak_w` is only assumed.


class Nodes(NamedTuple):
    heard_s: Array
    changed_s: Array  # when a limit last changed, on the node's clock
    has_settled: Array  # The report's draws were not read just after a change.
    revision: Array  # of the curtailments that it knows
    has_primary: Array
    is_to_standby: Array


_BLANK_GPU = Gpus(*np.array([UNHEARD, 0, 0, 0, NO_CURVE, 0, 0, 0, 0, 0, 0, math.nan]))
_BLANK_LANE = Lane(*np.array([math.nan, NO_CAUSE, 0]))
_BLANK_MEMORY = Memory(*np.array([UNHEARD, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]))
_BLANK = np.array([*_BLANK_GPU, *_BLANK_LANE, *_BLANK_LANE, *_BLANK_MEMORY])[:, None, None]
_BLANK_NODE = np.array([-math.inf, math.inf, 1, -1, 0, 0])[:, None]


_figures = attrgetter("obeys", "min_w", "max_w", "cap_w", "limit_w")


def _is_same(old: GpuReport, gpu: GpuReport) -> bool:
    return (gpu.has_lease or gpu.mode != "enforce") and replace(gpu, draw_w=old.draw_w) == old


class Fleet:
    """The tables are views of one array, so that a node is moved or forgotten in one step."""

    def __init__(self, grid: TreeArrays) -> None:
        self.reports: dict[str, Report] = {}
        self.links: dict[str, set[tuple[int, ...]]] = {}  # by node, the jobs that must get one cap
        self._rows: dict[str, int] = {}
        self._curves: dict[str, int] = {}
        self._table, self._node_table = np.empty((len(_BLANK), 0, 0)), np.empty((len(_BLANK_NODE), 0))
        self.fit(grid)

    def fit(self, grid: TreeArrays, gpus: int = 1) -> None:
        """Keep what is known of the nodes that are still in the tree."""
        kept = [name for name in self.reports if name in grid.rows]
        old, new = [self._rows[name] for name in kept], [grid.rows[name] for name in kept]
        old_width = self._table.shape[2]
        table = np.tile(_BLANK, (1, len(grid.nodes), max(gpus, old_width, grid.gpus.max(initial=0))))
        node_table = np.tile(_BLANK_NODE, (1, len(grid.nodes)))
        table[:, new, :old_width], node_table[:, new] = self._table[:, old], self._node_table[:, old]
        self.reports = {name: self.reports[name] for name in kept}
        self.links = {name: links for name, links in self.links.items() if name in grid.rows}
        self._grid, self._rows, self._table, self._node_table = grid, grid.rows, table, node_table

        columns = iter(table)
        self.gpus = Gpus(*(next(columns) for _ in Gpus._fields))
        self.real = Lane(*(next(columns) for _ in Lane._fields))
        self.pretended = Lane(*(next(columns) for _ in Lane._fields))
        self.memory = Memory(*columns)
        self.nodes = Nodes(*node_table)
        if grid.worths.positions != self._curves:
            self._curves = grid.worths.positions
            for name, report in self.reports.items():
                self.gpus.curve[self._rows[name], : len(report.gpus)] = list(map(self._curve_of, report.gpus))

    def _curve_of(self, gpu: GpuReport) -> int:
        return self._curves.get(gpu.curve, NO_CURVE)

    def forget(self, name: str) -> None:
        if self.reports.pop(name, None):
            self.links.pop(name, None)
            self._table[:, self._rows[name]] = _BLANK[:, 0]
            self._node_table[:, self._rows[name]] = _BLANK_NODE[:, 0]

    def take(self, report: Report, now_s: float, *, is_starting: bool = False) -> bool:
        """Return whether a job has started."""
        gpus, row = report.gpus, self._rows[report.node]
        before = self.reports[report.node].gpus if report.node in self.reports else ()
        is_known = len(before) == len(gpus)
        # Most reports differ from the last in their draws alone.
        is_same = is_known and all(map(_is_same, before, gpus))
        if not is_same and not (is_known and all(old.uuid == gpu.uuid for old, gpu in zip(before, gpus, strict=True))):
            self.forget(report.node)
            before = gpus
            if len(gpus) > self._table.shape[2]:
                self.fit(self._grid, len(gpus))
        self.reports[report.node] = report
        # The first report that we get may follow a change, and a reboot sets the node's clock back.
        changed_s = min(self.nodes.changed_s.item(row), report.sent_s)
        has_settled, has_started = report.sent_s >= changed_s + _SETTLING_S, False
        self.gpus.draw_w[row, : len(gpus)] = [math.nan if gpu.draw_w is None else gpu.draw_w for gpu in gpus]
        self.gpus.old_limit_w[row, : len(gpus)] = [old.limit_w for old in before]
        if not is_same:
            self._take_changes(report, before, is_starting)
            pairs = list(zip(before, gpus, strict=True))
            has_started = any(gpu.job_ids and gpu.job_ids != old.job_ids for old, gpu in pairs)
            changed_s = report.sent_s if any(gpu.limit_w != old.limit_w for old, gpu in pairs) else changed_s
        lessors = report.has_primary, report.is_to_standby
        self._node_table[:, row] = now_s, changed_s, has_settled, report.orders.revision, *lessors
        return has_started

    def _take_changes(self, report: Report, before: tuple[GpuReport, ...], is_starting: bool) -> None:
        gpus, row, lease_w = report.gpus, self._rows[report.node], self.real.lease_w
        values = [
            (
                _MODES[g.mode],
                g.job_ids[0] if g.job_ids else 0,
                g.attempt,
                _TIERS[g.tier],
                self._curve_of(g),
                *_figures(g),
            )
            for g in gpus
        ]
        self._table[: len(values[0]), row, : len(gpus)].T[:] = values
        for column, (old, gpu) in enumerate(zip(before, gpus, strict=True)):
            if gpu.mode != "enforce":
                lease_w[row, column] = math.nan
            # We take over what a GPU has, which the other dimmerd may cut while we start. Later our own figure
            # counts, since a report may be older than a raise.
            elif is_starting or not gpu.has_lease or before is gpus or old.mode != "enforce":
                lease_w[row, column] = min(gpu.lease_w, lease_w.item(row, column))  # NaN loses
        self.links.pop(report.node, None)
        if links := {gpu.job_ids + gpu.het_ids for gpu in gpus if gpu.het_ids or len(gpu.job_ids) > 1}:
            self.links[report.node] = links
