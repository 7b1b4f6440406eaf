"""How far the meter's clock is ahead of the nodes', from the swings that both see. No I/O."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import fft, ndimage

from slurm_power.inputs.series.series import Array, Series
from slurm_power.planning.calibration import RefusedError
from slurm_power.planning.calibration.minutes import NodeSum, window_s

MAX_OFFSET_S = 26 * 3600  # between the farthest time zones
MIN_CORRELATION = 0.5
_MIN_PAIRS = 10
# More of the meter adds only time and memory.
_STRETCH_CELLS = 2**18
_STRETCH_READINGS = 30_000
_PEAKS = 30
_CHANCE_PENALTY = 6  # three standard errors of the logarithm of a variance ratio, times the root of the pairs
_FINE_STEPS = np.linspace(-0.75, 0.75, 13)
_SLOW_S = 30  # A meter this slow may report a percentile or the peak of its interval.


@dataclass(frozen=True)
class Offset:
    seconds: float
    uncertainty_s: float | None = None  # None if it was given
    correlation: float | None = None


def estimate_offset(total: NodeSum, meter: Series, max_offset_s: float) -> Offset:
    trials = _trials(total, meter, max_offset_s)
    offsets_s, correlations, pairs = min(trials, key=lambda trial: float(_unexplained(*trial[1:]).min()))
    unexplained = _unexplained(correlations, pairs)
    best = int(np.argmin(unexplained))
    if correlations[best] < MIN_CORRELATION:
        why = "the meter does not follow the nodes at any clock offset"
        why += f" (correlation {max(0, correlations[best]):.2f} at best, and {MIN_CORRELATION} is needed)"
        raise RefusedError("poor_fit", why, "check that it is their panel's meter, on the same day")
    # These offsets fit almost as well as the best. With few readings the margin is wider, to allow for chance.
    near_best_s = offsets_s[unexplained <= unexplained[best] * (1 + max(0.1, 15 / pairs[best])) + 1e-6]
    best_s = float(offsets_s[best])
    farthest_s = float(near_best_s[np.argmax(np.abs(near_best_s - best_s))])
    if (spread_s := abs(farthest_s - best_s)) > window_s(meter):
        why = f"clock offsets of {best_s:+z,.0f} s and {farthest_s:+z,.0f} s fit about as well"
        step = "record a job's start or end, or give --offset (0 if both clocks follow NTP)"
        raise RefusedError("offset_unknown", f"{why}, since the load repeats itself or changes too slowly", step)
    return Offset(best_s, max(math.ceil(spread_s), total.grid.step_s), min(1, float(correlations[best])))


def _unexplained(correlations: Array, pairs: Array) -> Array:
    """The share of the meter's variance. A shift with fewer pairs may fit by chance, so it is penalized."""
    penalty = np.exp(_CHANCE_PENALTY * (pairs**-0.5 - pairs.max() ** -0.5))
    return np.asarray((1 - np.clip(correlations, 0, 1) ** 2) * penalty)


def _trials(total: NodeSum, meter: Series, max_offset_s: float) -> Iterator[tuple[Array, Array, Array]]:
    """For each shape: offsets, their correlations and their pairs, at every whole step and finely around the peaks.

    Training repeats itself every few steps, and at whole steps alone a repeat may well beat the true offset.
    """
    grid, stretch = total.grid, _stretch(meter, total, max_offset_s)
    cells = np.rint((stretch.times_s - stretch.times_s[0]) / grid.step_s).astype(int)
    counts = np.bincount(cells)
    meter_w = np.bincount(cells, stretch.watts) / np.where(counts, counts, np.nan)
    # Readings need not lie evenly about their cells' centres.
    meter_start_s = float(np.mean(stretch.times_s - (cells + 0.5) * grid.step_s))
    reach = int(min(max_offset_s / grid.step_s, 2 * _STRETCH_CELLS))
    first = 0 if np.isinf(max_offset_s) else max(0, int((meter_start_s - grid.start_s) // grid.step_s) - reach)
    nodes_w = total.watts[first : first + len(meter_w) + 2 * reach].astype(float)
    centres_s = grid.centres_s(first, first + len(nodes_w))
    offsets_s = meter_start_s - grid.start_s - (first + np.arange(1 - len(meter_w), len(nodes_w))) * grid.step_s
    is_allowed = np.abs(offsets_s) <= max_offset_s
    for shape_w in _shapes(nodes_w, meter.period_s, grid.step_s):
        correlations, pairs = _sliding_correlations(shape_w, meter_w, is_allowed)
        peaks = np.flatnonzero(correlations == ndimage.maximum_filter1d(correlations, 3))
        peaks = peaks[np.argsort(-correlations[peaks])[:_PEAKS]]
        peaks = peaks[correlations[peaks] > 0]
        fine_s = np.add.outer(offsets_s[peaks], _FINE_STEPS * grid.step_s).ravel()
        fine = [_correlation(stretch, offset_s, centres_s, shape_w) for offset_s in fine_s.tolist()]
        fine_pairs = pairs[peaks].repeat(len(_FINE_STEPS))
        yield np.append(offsets_s, fine_s), np.append(correlations, fine), np.append(pairs, fine_pairs)


def _correlation(meter: Series, offset_s: float, centres_s: Array, nodes_w: Array) -> float:
    x = np.interp(meter.times_s - offset_s, centres_s, nodes_w, math.nan, math.nan)
    is_known = ~np.isnan(x)
    if np.count_nonzero(is_known) < _MIN_PAIRS:
        return -1
    x, y = (watts - watts.mean() for watts in (x[is_known], meter.watts[is_known].astype(float)))
    spread = math.sqrt((x * x).sum() * (y * y).sum())
    return float((x * y).sum()) / spread if spread else -1


def _stretch(meter: Series, total: NodeSum, max_offset_s: float) -> Series:
    """The part of the meter's series that varies most, by preference from when the nodes were sampled."""
    grid, times_s = total.grid, meter.times_s
    span_s = np.array([grid.start_s, grid.start_s + grid.cells * grid.step_s])
    length_s = min(_STRETCH_CELLS * grid.step_s, max(_STRETCH_READINGS * meter.period_s, 3600))
    low, high = np.searchsorted(times_s, span_s)
    if (high - low) * meter.period_s < length_s:
        low, high = np.searchsorted(times_s, np.add(span_s, (-max_offset_s, max_offset_s)))
    if (high - low) * meter.period_s < _STRETCH_CELLS * grid.step_s and np.ptp(span_s) < 2 * length_s:
        length_s = _STRETCH_CELLS * grid.step_s  # Any part of it may be the one that the nodes cover.
    starts_s = np.arange(times_s[low], times_s[high - 1] + length_s + 1, length_s)
    edges = np.unique(np.minimum(high, np.searchsorted(times_s, starts_s)))
    low, high = max(pairwise(edges), key=lambda at: (at[1] - at[0]) * float(meter.watts[at[0] : at[1]].std()))
    return replace(meter, times_s=times_s[low:high], watts=meter.watts[low:high])


def _shapes(nodes_w: Array, period_s: float, step_s: int) -> Iterator[Array]:
    """What the meter might show of this load: an instant, its interval's average, or a percentile of that."""
    yield nodes_w
    if (size := round(period_s / step_s) | 1) > 1:
        is_gap = ndimage.maximum_filter1d(np.isnan(nodes_w), size, mode="constant", cval=True)
        filled_w = np.nan_to_num(nodes_w)
        yield np.where(is_gap, np.nan, ndimage.uniform_filter1d(filled_w, size))
        if period_s >= _SLOW_S:
            for percent in (30, 50, 70, 90, 100):
                yield np.where(is_gap, np.nan, ndimage.percentile_filter(filled_w, percent, size))


def _spectra(watts: Array, size: int) -> list[Array]:
    """Of the standard scores to the powers 0, 1 and 2, with 0 in the gaps."""
    is_known = ~np.isnan(watts)
    known_w = watts[is_known] if is_known.any() else np.zeros(1)
    scores = np.where(is_known, (watts - known_w.mean()) / (known_w.std() or 1), 0)
    return [fft.rfft(values, size) for values in (is_known.astype(float), scores, scores**2)]


def _sliding_correlations(nodes_w: Array, meter_w: Array, is_allowed: Array) -> tuple[Array, Array]:
    """Pearson's correlation at each shift of the meter along the nodes, and its pairs. Little overlap gives -1."""
    size = fft.next_fast_len(len(is_allowed), real=True)
    nodes, meter = _spectra(nodes_w, size), _spectra(meter_w[::-1], size)

    def total(nodes_power: int, meter_power: int) -> Array:
        return np.asarray(fft.irfft(nodes[nodes_power] * meter[meter_power], size)[: len(is_allowed)])

    pairs = np.where(is_allowed, np.rint(total(0, 0)), 0)
    count, sum_x, sum_y = np.maximum(1, pairs), total(1, 0), total(0, 1)
    spread_x, spread_y = total(2, 0) - sum_x**2 / count, total(0, 2) - sum_y**2 / count
    is_fair = (pairs >= max(_MIN_PAIRS, pairs.max() / 2)) & (np.minimum(spread_x, spread_y) > 1e-6 * count)
    together = total(1, 1) - sum_x * sum_y / count
    return np.where(is_fair, together / np.sqrt(np.where(is_fair, spread_x * spread_y, 1)), -1), count
