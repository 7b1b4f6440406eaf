"""The twin's hardware: GPUs that work under their limits, meters that are noisy and late, and thermal breakers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slurm_power.curves.curve import Floats
from slurm_power.sim.power.hall import Hall, JobsInSecond, ScheduledJob
from slurm_power.units import Amount

_METER_NOISE = 0.005
_USUAL_DELAY_S = (0.3, 1.2)
_RARE_DELAY_S = (1.2, 4.5)
_RARE_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class SecondResult:
    """What the hall did in one second."""

    limit_w: Floats  # of one GPU, by node
    gpu_w: Floats  # of one GPU, by node
    node_w: Floats
    work_gpu_s: float  # one is a GPU that computes for a second with no cap
    dimmed_gpus: float


class Gpus:
    def __init__(self, hall: Hall, jobs: Sequence[ScheduledJob], floor: Amount | None = None) -> None:
        """With a `floor`, every job runs the power smoother."""
        self._hall = hall
        self._floor_w = np.array([floor.watts(max_w) for max_w in hall.max_w]) if floor else None
        self._computes_from_s = np.array([*(job.start_s + np.argmax(job.load > 0) for job in jobs), np.inf])
        self._curves = curves = list(dict.fromkeys(job.curve for job in jobs))
        self._curve_of = np.array([*(curves.index(job.curve) for job in jobs), -1])

    def run(self, moment: JobsInSecond, limit_w: Floats, cap_w: Floats | None = None) -> SecondResult:
        """Run one second. A job counts as dimmed while its limit is below `cap_w`."""
        hall = self._hall
        limit_w = np.clip(limit_w, hall.min_w, hall.max_w)
        lowest_w = np.full(len(self._curve_of), np.inf)
        np.minimum.at(lowest_w, moment.job, limit_w)
        pace, busy_w, curve_of = np.zeros(len(limit_w)), hall.idle_w.copy(), self._curve_of[moment.job]
        for i, curve in enumerate(self._curves):
            on = curve_of == i
            caps_w = np.array([limit_w[on], lowest_w[moment.job[on]]])
            (own, slowest), (own_w, slowest_w) = curve.throughput(caps_w), curve.draw_w(caps_w)
            # A GPU with a higher limit than the rest of its job finishes each step early, and idles until they do.
            waiting_w = busy_w[on] + (own_w - busy_w[on]) * np.minimum(1, slowest / own)
            pace[on], busy_w[on] = slowest, np.maximum(waiting_w, slowest_w)
        is_dimmed = (moment.job >= 0) & (lowest_w[moment.job] < (0 if cap_w is None else cap_w))
        gap_w = hall.idle_w
        if self._floor_w is not None:
            is_filling = (moment.time_s >= self._computes_from_s[moment.job]) & ~is_dimmed
            gap_w = np.maximum(gap_w, np.minimum(self._floor_w, limit_w) * is_filling)
        gpu_w = gap_w + moment.load * (busy_w - gap_w)
        node_w = hall.overhead_w(moment.load) + hall.gpus * gpu_w
        work_gpu_s, dimmed_gpus = float(hall.gpus @ (pace * moment.load)), float(hall.gpus @ is_dimmed)
        return SecondResult(limit_w, gpu_w, node_w, work_gpu_s, dimmed_gpus)


class Meters:
    """Each is polled as dimmerd polls: twice an interval, and never before its last answer has arrived."""

    def __init__(self, shape: tuple[int, ...], interval_s: float, rng: np.random.Generator) -> None:
        self.watts = np.zeros(shape)  # the newest answers, by meter
        self.taken_s = np.full(shape[0], -np.inf)
        self._in_flight_w, self._asked_s, self._answered_s = self.watts.copy(), self.taken_s.copy(), self.taken_s.copy()
        self._period_s, self._rng = interval_s / 2, rng

    def step(self, true_w: Floats, now_s: float) -> None:
        """`true_w` is the mean over the second that ends now."""
        rng, count = self._rng, len(true_w)
        arrived = self._answered_s <= now_s
        self.watts[arrived], self.taken_s[arrived] = self._in_flight_w[arrived], self._asked_s[arrived]
        ask = arrived & (now_s >= self._asked_s + self._period_s)
        is_rare = rng.random(count) < _RARE_SHARE
        delay_s = np.where(is_rare, rng.uniform(*_RARE_DELAY_S, count), rng.uniform(*_USUAL_DELAY_S, count))
        self._in_flight_w[ask] = (true_w * rng.normal(1, _METER_NOISE, true_w.shape))[ask]
        self._asked_s[ask], self._answered_s[ask] = now_s, now_s + delay_s[ask]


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
