"""Fits each statistic of the nodes' minutes to the meter, and judges it on minutes that it has not seen. No I/O."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from slurm_power.inputs.series.series import Array
from slurm_power.planning.calibration.minutes import STATISTICS, PairedMinutes

# Neighbouring minutes are alike, so whole blocks are held out: the third, sixth and ninth of nine.
_BLOCKS, _EVERY = 9, 3
# Steady other load can be distinguished from a bias only if the nodes' load varies by this share, and it shows clearly.
_SPREAD_FOR_FIXED = 0.1
_FIXED_MUST_LEAVE = 0.7  # of the error
_BOUND_PERCENT = 99


@dataclass(frozen=True)
class Fit:
    """meter = scale x the statistic + fixed_w. Errors are shares of the meter's reading, and positive if too high."""

    statistic: str
    scale: float
    fixed_w: float
    training_error: float  # RMS
    correlation: float
    # On the held-out minutes:
    raw_bias: float  # of the statistic as it is, against the meter less its other load
    raw_error: float
    bias: float
    error: float
    shortfall: float  # how far the meter was above the fit, at the 99th percentile, as a share of the fit

    def meter_w(self, minutes: PairedMinutes) -> Array:
        fitted_w: Array = self.scale * minutes.nodes_w[STATISTICS.index(self.statistic)].astype(float) + self.fixed_w
        return fitted_w


def held_out(count: int) -> Array:
    is_held: Array = np.arange(count) * _BLOCKS // count % _EVERY == _EVERY - 1
    return is_held


def fit_all(minutes: PairedMinutes, other_w: float | None) -> list[Fit]:
    """`other_w` is what the meter is said to see beside the nodes. Too much of it would pass for a bias."""
    is_held = held_out(len(minutes))
    low_w, high_w = np.percentile(minutes.mean_w[~is_held], (5, 95))
    may_find_fixed = other_w != 0 and high_w - low_w > _SPREAD_FOR_FIXED * high_w
    fits = [
        _fit(name, nodes_w.astype(float), minutes.meter_w, is_held, other_w or 0.0)
        for name, nodes_w in zip(STATISTICS, minutes.nodes_w, strict=True)
    ]
    if may_find_fixed:
        with_fixed_load = [
            _fit(name, nodes_w.astype(float), minutes.meter_w, is_held, None)
            for name, nodes_w in zip(STATISTICS, minutes.nodes_w, strict=True)
        ]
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
        raw_bias=float(raw.mean()),
        raw_error=_rms(raw),
        bias=float(errors[is_held].mean()),
        error=_rms(errors[is_held]),
        shortfall=_shortfall(1 / np.maximum(0.01, 1 + errors[is_held]) - 1),
    )


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _shortfall(excess: Array) -> float:
    """A dozen minutes have no 99th percentile to speak of, so Student's prediction bound stands beside it."""
    spread = float(stdtrit(len(excess) - 1, _BOUND_PERCENT / 100)) * excess.std(ddof=1) * (1 + 1 / len(excess)) ** 0.5
    return max(0.0, float(np.percentile(excess, _BOUND_PERCENT, method="higher")), float(excess.mean() + spread))
