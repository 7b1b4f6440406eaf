"""Tabulates what a job would draw under another limit, and what one more watt is worth to it. No I/O.

The *worth* of a watt is the throughput that it adds, in shares of one GPU's best throughput per kW.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from slurm_power.config.power import JobCurve
from slurm_power.curves.curve import Curve, Floats

# Measured training jobs follow their limit watt for watt while they draw 95% of it, and by half at 86%.
_FREE, _PINNED = 0.8, 0.95
# A GPU that peaks further than this share of its limit from its curve's draw is running something else.
_AGREEMENT = 0.03
_SHARES_OF_MAX = np.linspace(0, 1, 141)


def draw_at(limit_w: Floats, now_limit_w: Floats, peak_w: Floats, rise: Floats, fall: Floats) -> Floats:
    """What GPUs that peak at `peak_w` under their present limit would draw under another.

    `rise` is the share of a raise that they would use. `fall`, which is no more, is the share of a cut that they would
    save until the limit is below the draw.
    """
    change_w = np.subtract(limit_w, now_limit_w, dtype=float)
    # In place, since a decision spends more time here than anywhere else.
    drawn_w: Floats = fall * change_w
    np.maximum(drawn_w, rise * change_w, out=drawn_w)
    drawn_w += peak_w
    change_w += np.maximum(peak_w, now_limit_w)
    np.minimum(drawn_w, change_w, out=drawn_w)
    return drawn_w


def pinned(peak_w: Floats, limit_w: Floats) -> Floats:
    """How firmly a GPU is held by its limit: the share of a raise that it would use, by its readings alone."""
    share: Floats = np.clip((peak_w / np.maximum(1, limit_w) - _FREE) / (_PINNED - _FREE), 0, 1)
    return share


def is_pinned(peak_w: Floats, limit_w: Floats) -> NDArray[np.bool_]:
    return np.greater_equal(peak_w, _PINNED * limit_w)


class Slopes:
    """Tables with a row for each of the config's curves, and a last one for no curve."""

    def __init__(self, curves: Sequence[JobCurve]) -> None:
        self._has_draws = any(curve.draw_w for curve in curves)
        self._columns_per_w = np.array([*((len(_SHARES_OF_MAX) - 1) / curve.max_w for curve in curves), 0])
        tables = np.full((3, len(curves) + 1, len(_SHARES_OF_MAX)), np.nan)
        for row, curve in enumerate(curves):
            if curve.draw_w:
                tables[:, row] = _tabulate(curve)
        self._draw_w, self._rise, self._fall = tables

    def at(self, curve: Floats, limit_w: Floats, peak_w: Floats, most: Floats) -> tuple[Floats, Floats]:
        """Return `rise` and `fall`, as `draw_at` takes them. `most` is what `pinned` gives.

        A GPU that is just under its limit may be held there or may want no more. So a raise is taken to cost the
        most, and a cut to save half as much. A curve that agrees with the readings settles where between the two
        the truth lies. It may be wrong, so it is never followed beyond them.
        """
        least = most / 2
        if not self._has_draws:
            return most, least
        row = curve.astype(np.intp)
        column = np.minimum(limit_w * self._columns_per_w.take(row) + 0.5, len(_SHARES_OF_MAX) - 1)
        at = row * len(_SHARES_OF_MAX) + column.astype(np.intp)
        agrees = abs(peak_w - self._draw_w.take(at)) <= _AGREEMENT * limit_w
        rise = np.where(agrees, np.minimum(np.maximum(self._rise.take(at), least), most), most)
        return rise, np.where(agrees, np.minimum(np.maximum(self._fall.take(at), least), rise), least)


def _tabulate(curve: JobCurve) -> Floats:
    """At each cap: the draw, the steepest way to any higher cap, and the gentlest to any lower one.

    So noise in a curve makes no raise seem cheaper, and no cut seem to save more. NaN outside the curve.
    """
    caps_w, _, draws_w = np.array(curve.points).T
    at_w = _SHARES_OF_MAX * curve.max_w
    draw_w = np.interp(at_w, caps_w, draws_w, left=np.nan, right=np.nan)
    # Above its highest cap, a job may take every watt.
    to_w = np.where(at_w > caps_w[-1], draws_w[-1] + at_w - caps_w[-1], draw_w)
    change_w = at_w - at_w[:, None]
    slopes = (to_w - draw_w[:, None]) / np.where(change_w == 0, np.nan, change_w)
    rise = np.fmax.reduce(slopes, axis=1, where=change_w > 0, initial=0)
    rise[-1] = 1
    return np.array([draw_w, rise, np.fmin.reduce(slopes, axis=1, where=change_w < 0, initial=1)])


_LEAST, _MOST = 0.01, 100  # the range of worth
_LOG_WORTHS = np.linspace(np.log(_LEAST), np.log(_MOST), 400)
_SHARES = np.linspace(0, 1, 101)  # of the way from a curve's lowest cap to its highest
# Along a straight stretch, a cap would leap from end to end at the least change of price. So worth is averaged over
# this share of the GPU's maximum, and its logarithm falls by this much more between 0 W and the maximum.
_BLUR, _TILT = 0.04, 0.5


def as_curve(given: JobCurve) -> Curve:
    caps_w, speeds, draws_w = zip(*given.points, strict=True)
    return Curve(given.name, caps_w, tuple(speed / max(speeds) for speed in speeds), draws_w)


class MarginalThroughput:
    """Tables with a row for each of the config's curves."""

    def __init__(self, curves: Sequence[JobCurve]) -> None:
        self.names = [curve.name for curve in curves]
        self.positions = {name: position for position, name in enumerate(self.names)}
        self.max_w = np.array([*(curve.max_w for curve in curves), np.nan])  # The last, for no curve, suits no GPU.
        self.lowest_w = np.array([min(curve.cap_w) for curve in curves])
        self.highest_w = np.array([max(curve.cap_w) for curve in curves])
        at_w = self.lowest_w[:, None] + np.outer(self.highest_w - self.lowest_w, _SHARES)
        self._log_worths = np.array(list(map(_log_worths, curves, at_w)))
        self._caps_w = np.array(
            [np.interp(-_LOG_WORTHS, -row, caps_w) for row, caps_w in zip(self._log_worths, at_w, strict=True)]
        )

    def worth(self, curve: NDArray[np.intp], cap_w: Floats) -> Floats:
        share = (cap_w - self.lowest_w[curve]) / (self.highest_w - self.lowest_w)[curve]
        return np.exp(_look_up(self._log_worths, curve, share))

    def cap_w(self, curve: NDArray[np.intp], price: Floats) -> Floats:
        """The cap up to which a watt is worth its price."""
        return _look_up(self._caps_w, curve, np.log(np.maximum(price / _LEAST, 1)) / np.log(_MOST / _LEAST))


def _look_up(table: Floats, row: NDArray[np.intp], share: Floats) -> Floats:
    """The value at that share of the way along each row."""
    along = np.minimum(np.maximum(share, 0), 1 - 1e-12) * (table.shape[1] - 1)
    column = along.astype(np.intp)
    at = row * table.shape[1] + column
    left = table.take(at)
    found: Floats = left + (along - column) * (table.take(at + 1) - left)
    return found


def _log_worths(given: JobCurve, at_w: Floats) -> Floats:
    """By the curve's upper hull, so that neither noise nor a hollow makes a watt seem worth more than the last."""
    curve, blur_w = as_curve(given), _BLUR * given.max_w / 2
    # Where a higher cap was measured to draw no more, it still has to cost something.
    curve = replace(curve, draws_w=tuple(np.maximum.accumulate(curve.draws_w) + 1e-3 * np.array(curve.caps_w)))
    hull = curve.frontier(at_w[0])
    from_w, to_w = curve.draw_w(np.clip([at_w - blur_w, at_w + blur_w], at_w[0], at_w[-1]))
    worths = 1000 * (np.interp(to_w, *hull) - np.interp(from_w, *hull)) / np.maximum(1e-9, to_w - from_w)
    log_worths = np.log(np.clip(worths, _LEAST * np.exp(2 * _TILT), _MOST)) - _TILT * at_w / given.max_w
    falling: Floats = np.minimum.accumulate(log_worths)
    return falling
