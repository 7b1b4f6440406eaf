"""Predicts a GPU's draw under another limit, from how many watts it follows for each watt of change. No I/O."""

from collections.abc import Sequence

import numpy as np

from slurm_power.config.job_curves import JobCurve
from slurm_power.dimmer.tables import Array

# Measured training jobs follow their limit watt for watt while they draw 95% of it, and by half at 86%.
_FREE, _PINNED = 0.8, 0.95
# A GPU that peaks further than this share of its limit from its curve's draw is running something else.
_AGREEMENT = 0.03
_SHARES = np.linspace(0, 1, 141)  # of a GPU's maximum


def draw_at(limit_w: Array, now_limit_w: Array, peak_w: Array, rise: Array, fall: Array) -> Array:
    """What GPUs that peak at `peak_w` under their present limit would draw under another.

    `rise` is the share of a raise that they would use. `fall`, which is no more, is the share of a cut that they would
    save until the limit is below the draw.
    """
    change_w = np.subtract(limit_w, now_limit_w, dtype=float)
    # In place, since a decision spends more time here than anywhere else.
    drawn_w: Array = fall * change_w
    np.maximum(drawn_w, rise * change_w, out=drawn_w)
    drawn_w += peak_w
    change_w += np.maximum(peak_w, now_limit_w)
    np.minimum(drawn_w, change_w, out=drawn_w)
    return drawn_w


def pinned(peak_w: Array, limit_w: Array) -> Array:
    """How firmly a GPU is held by its limit: the share of a raise that it would use, by its readings alone."""
    share: Array = np.clip((peak_w / np.maximum(1, limit_w) - _FREE) / (_PINNED - _FREE), 0, 1)
    return share


def is_pinned(peak_w: Array, limit_w: Array) -> Array:
    return np.greater_equal(peak_w, _PINNED * limit_w)


class Slopes:
    """Tables with a row for each of the config's curves, and a last one for no curve."""

    def __init__(self, curves: Sequence[JobCurve]) -> None:
        self._has_draws = any(curve.draw_w for curve in curves)
        self._columns_per_w = np.array([*((len(_SHARES) - 1) / curve.max_w for curve in curves), 0])
        tables = np.full((3, len(curves) + 1, len(_SHARES)), np.nan)
        for row, curve in enumerate(curves):
            if curve.draw_w:
                tables[:, row] = _tabulate(curve)
        self._draw_w, self._rise, self._fall = tables

    def at(self, curve: Array, limit_w: Array, peak_w: Array, most: Array) -> tuple[Array, Array]:
        """Return `rise` and `fall`, as `draw_at` takes them. `most` is what `pinned` gives.

        A GPU that is just under its limit may be held there or may want no more. So a raise is taken to cost the
        most, and a cut to save half as much. A curve that agrees with the readings settles where between the two
        the truth lies. It may be wrong, so it is never followed beyond them.
        """
        least = most / 2
        if not self._has_draws:
            return most, least
        row = curve.astype(np.intp)
        column = np.minimum(limit_w * self._columns_per_w.take(row) + 0.5, len(_SHARES) - 1)
        at = row * len(_SHARES) + column.astype(np.intp)
        agrees = abs(peak_w - self._draw_w.take(at)) <= _AGREEMENT * limit_w
        rise = np.where(agrees, np.minimum(np.maximum(self._rise.take(at), least), most), most)
        return rise, np.where(agrees, np.minimum(np.maximum(self._fall.take(at), least), rise), least)


def _tabulate(curve: JobCurve) -> Array:
    """At each cap: the draw, the steepest way to any higher cap, and the gentlest to any lower one.

    So noise in a curve makes no raise seem cheaper, and no cut seem to save more. NaN outside the curve.
    """
    caps_w, _, draws_w = np.array(curve.points).T
    at_w = _SHARES * curve.max_w
    draw_w = np.interp(at_w, caps_w, draws_w, left=np.nan, right=np.nan)
    # Above its highest cap, a job may take every watt.
    to_w = np.where(at_w > caps_w[-1], draws_w[-1] + at_w - caps_w[-1], draw_w)
    change_w = at_w - at_w[:, None]
    slopes = (to_w - draw_w[:, None]) / np.where(change_w == 0, np.nan, change_w)
    rise = np.fmax.reduce(slopes, axis=1, where=change_w > 0, initial=0)
    rise[-1] = 1
    return np.array([draw_w, rise, np.fmin.reduce(slopes, axis=1, where=change_w < 0, initial=1)])
