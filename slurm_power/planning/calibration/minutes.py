"""Adds up the nodes' samples, pairs the sum with the meter minute by minute, and fits one to the other. No I/O."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from slurm_power.inputs.series.labels import listed
from slurm_power.inputs.series.series import Array, Recording, Series, TimeGrid
from slurm_power.percentiles import percentiles

# A missing node adds nothing to the sum. That makes the nodes seem to read low, which errs on the safe side.
MAX_MISSING_SHARE = 0.005
_COMPLETE_SHARE = 0.9
PERCENTILES = tuple(range(1, 101))
INSTANT = "instant"  # the middle of the minute, for a slow meter that does not average
STATISTICS = ("mean", *(f"P{percent}" for percent in PERCENTILES), INSTANT)
_COVERED = 0.9  # of a minute, by the nodes
_METERED = 0.7  # of the readings that the meter should have in it
_SLOW_S = 31  # With longer between readings, each is compared with its own interval.
_PIECE_CELLS = 2**20
# Neighbouring minutes are alike, so whole blocks are held out: the third, sixth and ninth of nine.
_BLOCKS, _EVERY = 9, 3
# Steady other load can be distinguished from a bias only if the nodes' load varies by this share, and it shows clearly.
_SPREAD_FOR_FIXED = 0.1
_FIXED_MUST_LEAVE = 0.7  # of the error
_BOUND_PERCENT = 99


@dataclass(frozen=True, eq=False)
class NodeSum:
    grid: TimeGrid
    watts: Array  # NaN where too much of the load is missing
    dropouts: str  # the nodes that miss over a tenth of the time, for messages

    @property
    def known_s(self) -> float:
        return float(np.count_nonzero(~np.isnan(self.watts))) * self.grid.step_s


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
    dropouts = [s.name for s, cells in zip(recording.series, known_cells, strict=True) if cells < least]
    return NodeSum(grid, watts, listed(dropouts) if dropouts else "")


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
        return np.asarray(self.nodes_w[0])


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
        watts = total.watts[chosen[low : low + piece, None] + np.arange(size)]
        nodes_w[0, low : low + piece] = np.nanmean(watts, axis=1)
        nodes_w[1:-1, low : low + piece] = percentiles(watts, PERCENTILES).T
    places = middles_s[is_covered] / grid.step_s - 0.5
    before = np.maximum(0, places).astype(int)
    at_w = total.watts[before] + (total.watts.take(before + 1, mode="clip") - total.watts[before]) * (places - before)
    nodes_w[-1] = np.where(np.isnan(at_w), nodes_w[0], at_w)
    return PairedMinutes(length_s, meter_w[is_covered], nodes_w, len(firsts))


@dataclass(frozen=True)
class Fit:
    """meter = scale x the statistic + fixed_w. Errors are shares of the meter's reading, and positive if too high."""

    statistic: str
    scale: float
    fixed_w: float
    training_error: float  # RMS
    correlation: float
    # On the held-out minutes:
    bias: float  # of the statistic as it is, against the meter less its other load
    raw_error: float
    held_out_bias: float
    held_out_error: float
    shortfall: float  # how far the meter was above the fit, at the 99th percentile, as a share of the fit

    def meter_w(self, minutes: PairedMinutes) -> Array:
        return np.asarray(self.scale * minutes.nodes_w[STATISTICS.index(self.statistic)].astype(float) + self.fixed_w)


def held_out(count: int) -> Array:
    return np.asarray(np.arange(count) * _BLOCKS // count % _EVERY == _EVERY - 1)


def fit_all(minutes: PairedMinutes, other_w: float | None) -> list[Fit]:
    """`other_w` is what the meter is said to see beside the nodes. Too much of it would pass for a bias."""

    def fitted(fixed_w: float | None) -> list[Fit]:
        rows = zip(STATISTICS, minutes.nodes_w, strict=True)
        return [_fit(name, nodes_w.astype(float), minutes.meter_w, is_held, fixed_w) for name, nodes_w in rows]

    is_held = held_out(len(minutes))
    fits, (low_w, high_w) = fitted(other_w or 0.0), np.percentile(minutes.mean_w[~is_held], (5, 95))
    if other_w != 0 and high_w - low_w > _SPREAD_FOR_FIXED * high_w:
        with_fixed_load = fitted(None)
        is_clear = best_of(with_fixed_load).training_error < _FIXED_MUST_LEAVE * best_of(fits).training_error - 1e-5
        if is_clear and (other_w is None or best_of(with_fixed_load).fixed_w < other_w):
            return with_fixed_load
    return fits


def best_of(fits: list[Fit]) -> Fit:
    """The fit with the least error on the training minutes. A tie goes to the first, which is the mean."""
    return min(fits, key=lambda fit: round(fit.training_error, 6))


def _fit(name: str, nodes_w: Array, meter_w: Array, is_held: Array, fixed_w: float | None) -> Fit:
    x, y = nodes_w[~is_held], meter_w[~is_held]
    if fixed_w is None:
        # Weighted, since errors are judged as shares.
        scale, fixed_w = map(float, np.linalg.lstsq(np.array([x / y, 1 / y]).T, np.ones(len(y)), rcond=None)[0])
    else:
        scale = float((x / y) @ (1 - fixed_w / y) / ((x / y) @ (x / y)))
    errors = (scale * nodes_w + fixed_w) / meter_w - 1
    raw = (nodes_w / np.maximum(1, meter_w - fixed_w) - 1)[is_held]
    spread = float(x.std() * y.std())
    return Fit(
        statistic=name,
        scale=scale,
        fixed_w=fixed_w,
        training_error=_rms(errors[~is_held]),
        correlation=float(np.mean((x - x.mean()) * (y - y.mean()))) / spread if spread else 0.0,
        bias=float(raw.mean()),
        raw_error=_rms(raw),
        held_out_bias=float(errors[is_held].mean()),
        held_out_error=_rms(errors[is_held]),
        shortfall=_shortfall(1 / np.maximum(0.01, 1 + errors[is_held]) - 1),
    )


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _shortfall(excess: Array) -> float:
    """A dozen minutes have no 99th percentile to speak of, so Student's prediction bound stands beside it."""
    spread = float(stdtrit(len(excess) - 1, _BOUND_PERCENT / 100)) * excess.std(ddof=1) * (1 + 1 / len(excess)) ** 0.5
    return max(0.0, float(np.percentile(excess, _BOUND_PERCENT, method="higher")), float(excess.mean() + spread))
