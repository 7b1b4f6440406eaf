"""Thermal breakers, and overloads that last."""

import math

import numpy as np

from slurm_power.curves.curve import Floats

AVERAGE_S = 7
_COOLING_S = 300


# A straight line on log-log paper through two overloads (0.1 is 10% over) and the seconds that each is held.
TripCurve = tuple[tuple[float, float], tuple[float, float]]
# These pass through figures reported for Facebook's Dynamo (ISCA 2016).
PANEL = ((0.10, 17 * 60), (0.40, 60))
SWITCHBOARD = ((0.05, 120), (0.15, 60))


def trip_time_s(loads: Floats, curve: TripCurve) -> int | None:
    """`loads` are shares of the budget, one a second. The breaker trips at a heat of one."""
    (mild, mild_s), (heavy, heavy_s) = curve
    slope = math.log(mild_s / heavy_s) / math.log(heavy / mild)
    heat, cooling = 0.0, math.exp(-1 / _COOLING_S)
    for time_s, more in enumerate(((np.maximum(loads - 1, 0) / mild) ** slope / mild_s).tolist(), 1):
        heat = heat + more if more else heat * cooling
        if heat >= 1:
            return time_s
    return None


def averaged(loads: Floats) -> Floats:
    """Over the last AVERAGE_S seconds, or as many as there have been."""
    sums = np.convolve(loads, np.ones(AVERAGE_S))[: len(loads)]
    return sums / np.minimum(np.arange(1, len(loads) + 1), AVERAGE_S)


def longest_overload(loads: Floats) -> tuple[int, int]:
    """For how many seconds in a row the average was above the budget, and from when."""
    edges = np.flatnonzero(np.diff(averaged(loads) > 1 + 1e-9, prepend=False, append=False))
    spells = zip((edges[1::2] - edges[::2]).tolist(), edges[::2].tolist(), strict=True)
    return max(spells, default=(0, 0))
