"""Adds up the nodes' samples, and pairs the sum with the meter minute by minute. No I/O."""

from dataclasses import dataclass

import numpy as np

from slurm_power.inputs.series.resample import TimeGrid
from slurm_power.inputs.series.series import Array, Recording, Series
from slurm_power.percentiles import percentiles
from slurm_power.slurm import hostlist
from slurm_power.text import printable

# A missing node adds nothing to the sum. That makes the nodes seem to read low, which errs on the safe side.
MAX_MISSING_SHARE = 0.005
_COMPLETE_SHARE = 0.9


@dataclass(frozen=True, eq=False)
class NodeSum:
    grid: TimeGrid
    watts: Array  # NaN where too much of the load is missing
    incomplete_nodes: list[str]  # the nodes that miss over a tenth of the time

    @property
    def known_s(self) -> float:
        return float(np.count_nonzero(~np.isnan(self.watts))) * self.grid.step_s

    def dropouts(self) -> str:
        return printable(hostlist.fold(self.incomplete_nodes), 200)


def add_up(recording: Recording) -> NodeSum:
    grid = TimeGrid.of(recording)
    watts, missing_w = np.zeros(grid.cells, np.float32), np.zeros(grid.cells, np.float32)
    whole_w, known_cells = 0.0, []
    for series in recording.series:
        own_w, usual_w = grid.sampled(series), float(series.watts.mean())
        is_missing = np.isnan(own_w)
        np.add(watts, own_w, out=watts, where=~is_missing)
        np.add(missing_w, usual_w, out=missing_w, where=is_missing)
        whole_w += usual_w
        known_cells.append(grid.cells - np.count_nonzero(is_missing))
    watts[missing_w > MAX_MISSING_SHARE * whole_w] = np.nan
    least = _COMPLETE_SHARE * max(known_cells)
    return NodeSum(
        grid, watts, [s.name for s, cells in zip(recording.series, known_cells, strict=True) if cells < least]
    )


PERCENTILES = tuple(range(1, 101))
INSTANT = "instant"  # the middle of the minute, for a slow meter that does not average
STATISTICS = ("mean", *(f"P{percent}" for percent in PERCENTILES), INSTANT)
_COVERED = 0.9  # of a minute, by the nodes
_METERED = 0.7  # of the readings that the meter should have in it
_SLOW_S = 31  # With longer between readings, each is compared with its own interval.
_PIECE_CELLS = 2**20


@dataclass(frozen=True, eq=False)
class PairedMinutes:
    """A column for each, in order of time. A slow meter's are as long as its interval."""

    length_s: float
    meter_w: Array
    nodes_w: Array  # a row for each of STATISTICS
    possible: int  # how many there would be with no gaps

    def __len__(self) -> int:
        return len(self.meter_w)

    @property
    def mean_w(self) -> Array:
        means_w: Array = self.nodes_w[0]
        return means_w


def window_s(meter: Series) -> float:
    return max(60.0, meter.period_s)


def pair_up(total: NodeSum, meter: Series, offset_s: float) -> PairedMinutes:
    grid, length_s = total.grid, window_s(meter)
    size = round(length_s / grid.step_s)
    since_s = meter.times_s - offset_s - grid.start_s
    if meter.period_s >= _SLOW_S:
        middles_s, meter_w = since_s, meter.watts.astype(float)
    else:
        is_inside = (since_s >= 0) & (since_s < grid.cells * grid.step_s)
        minute = (since_s[is_inside] // 60).astype(int)
        counts = np.bincount(minute)
        read = np.flatnonzero(counts >= max(1, _METERED * 60 / meter.period_s))
        # Readings at seconds 0 and 30 stand for the minute around second 15.
        middles_s, meter_w = (np.bincount(minute, v[is_inside])[read] / counts[read] for v in (since_s, meter.watts))
    firsts = np.rint((middles_s - length_s / 2) / grid.step_s).astype(int)
    is_inside = (firsts >= 0) & (firsts + size <= grid.cells)
    firsts, middles_s, meter_w = firsts[is_inside], middles_s[is_inside], meter_w[is_inside]
    known = np.append(np.int32(0), np.cumsum(~np.isnan(total.watts), dtype=np.int32))
    is_covered = known[firsts + size] - known[firsts] >= _COVERED * size
    chosen = firsts[is_covered]
    nodes_w, piece = np.empty((len(STATISTICS), len(chosen)), np.float32), max(1, _PIECE_CELLS // max(size, 100))
    for low in range(0, len(chosen), piece):
        nodes_w[:-1, low : low + piece] = _statistics(total.watts[chosen[low : low + piece, None] + np.arange(size)])
    at_w = _at(total.watts, middles_s[is_covered] / grid.step_s - 0.5)
    nodes_w[-1] = np.where(np.isnan(at_w), nodes_w[0], at_w)
    return PairedMinutes(length_s, meter_w[is_covered], nodes_w, len(firsts))


def _at(watts: Array, places: Array) -> Array:
    before = np.maximum(0, places).astype(int)
    low_w, high_w = watts[before], watts.take(before + 1, mode="clip")
    found_w: Array = low_w + (high_w - low_w) * (places - before)
    return found_w


def _statistics(watts: Array) -> Array:
    return np.vstack([np.nanmean(watts, axis=1), percentiles(watts, PERCENTILES).T])
