"""Tabulates what one more watt is worth to a job, by its throughput curve. No I/O.

The *worth* of a watt is the throughput that it adds, in shares of one GPU's best throughput per kW.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from slurm_power.config.job_curves import JobCurve
from slurm_power.curves.curve import Curve, Floats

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
