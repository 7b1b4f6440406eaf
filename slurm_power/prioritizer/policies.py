"""Queue orders, as scores from 0 to 1: the highest runs first, and of equal ones the oldest. No I/O.

docs/reference/methods.md says where each departs from the study that it comes from (arXiv 2512.10980).
`Predictor` gives the run times that they score, from running means of each user's finished jobs.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


class Queue(NamedTuple):
    """The waiting jobs that compete for the same GPUs, one entry each. No policy knows a true duration."""

    gpus: Floats  # 1 or more
    run_s: Floats  # as predicted; 1 or more
    waited_s: Floats
    tasks: Floats  # how many of it could start: more for a job array, and none while a limit holds it back
    family: Ints  # the same number for similar jobs
    backlog_s: Floats  # that its wait is measured against; see `backlogs_s`


class Cluster(NamedTuple):
    """Those GPUs, and the jobs that run on them."""

    gpus: float
    held_gpus: Floats
    left_s: Floats  # as predicted


_HOUR_S = 3600
# Costs span many powers of ten, and on a linear scale all large jobs would get the same site factor.
_COST_ROOT = 5

_AGING_FROM_S, _AGING_UNTIL_S = 300, 1800
# The study asks for 0.1 iterations per GPU-second, of jobs that average 5,000 iterations.
_EFFICIENT_GPU_S = 50_000
_SMALL_GPUS = 2
_BATCH_JOBS, _BATCH_GPUS = 3, 8
# With this in the exponent, a wait as long as the backlog makes up for being 12 times the size.
_URGENCY = 2.5
_HEAD_START_S = 60


def _least_first(cost: Floats, middle: float) -> Floats:
    """From 1 for no cost, through a half at `middle`, towards 0."""
    return 1 / (1 + (cost / middle) ** (1 / _COST_ROOT))


def arrival(queue: Queue, _cluster: Cluster) -> Floats:
    return 1 - _least_first(queue.waited_s, _HOUR_S)


def hps(run_s: Floats | float, gpus: Floats | float, waited_s: Floats | float) -> Floats:
    """Hybrid Priority Scheduling, on the study's scale: short and small first, and up to double for having waited.

    The published aging term drops to a third at 300 s and regains 1 only at 900 s. Ours rises straight from 1
    to 2 between the same two points, so that waiting never costs a job its place.
    """
    aged = np.minimum(np.maximum((waited_s - _AGING_FROM_S) / (_AGING_UNTIL_S - _AGING_FROM_S), 0), 1)
    score: Floats = (1 + aged) / ((1 + run_s / _HOUR_S) * (1 + gpus / 4))
    return score


def hybrid(queue: Queue, _cluster: Cluster) -> Floats:
    return _least_first(1 / hps(queue.run_s, queue.gpus, queue.waited_s), 10)


def _gaps(gpus: Floats, cluster: Cluster) -> tuple[Floats, Floats]:
    """For each size: the time until running jobs leave a gap that wide, and the GPU-seconds that idle meanwhile."""
    order = np.argsort(cluster.left_s)
    at_s = np.concatenate(([0], cluster.left_s[order]))
    free = np.cumsum(np.concatenate(([max(0, cluster.gpus - cluster.held_gpus.sum())], cluster.held_gpus[order])))
    idle_gpu_s = np.concatenate(([0], np.cumsum(free[:-1] * np.diff(at_s))))
    step = np.minimum(np.searchsorted(free, gpus), len(free) - 1)
    return at_s[step], idle_gpu_s[step]


def predictive(queue: Queue, cluster: Cluster) -> Floats:
    """Predictive Backfill Scheduling: the study's four rules as four bands, on costs that include the gap."""
    gap_in_s, idle_gpu_s = _gaps(queue.gpus, cluster)
    cost_gpu_s, done_in_s = queue.gpus * queue.run_s + idle_gpu_s, queue.run_s + gap_in_s
    is_efficient, is_small, is_short = cost_gpu_s < _EFFICIENT_GPU_S, queue.gpus <= _SMALL_GPUS, queue.run_s < _HOUR_S
    band = np.where(is_efficient, 3, np.where(is_small, 2, is_short))
    cost = np.where(is_efficient, cost_gpu_s, np.where(is_short & ~is_small, queue.gpus, done_in_s))
    return (band + _least_first(cost, _HOUR_S)) / 4


def batching(queue: Queue, _cluster: Cluster) -> Floats:
    """Smart Batch Scheduling: small jobs that wait with others of their family go first, the cheapest family first."""
    _, family = np.unique(queue.family, return_inverse=True)
    is_batched = (np.bincount(family, queue.tasks)[family] >= _BATCH_JOBS) & (queue.gpus * _BATCH_JOBS <= _BATCH_GPUS)
    gpu_s = queue.gpus * queue.run_s
    cost = np.where(is_batched, gpu_s, gpu_s / hps(queue.run_s, queue.gpus, 0))
    return (is_batched + _least_first(cost, 8 * _HOUR_S)) / 2


def balanced(queue: Queue, _cluster: Cluster) -> Floats:
    """Wait over GPU time, which rises steeply once a job has waited as long as order of arrival would have made it.

    That is measured against the backlog and not the clock. So a burst that keeps everyone waiting for days is
    still served small jobs first, and on a quiet day no large job is passed over for long.
    """
    discount = np.exp(-_URGENCY * queue.waited_s / queue.backlog_s)
    return _least_first(queue.gpus * queue.run_s * discount / (_HEAD_START_S + queue.waited_s), 10)


class Policy(NamedTuple):
    score: Callable[[Queue, Cluster], Floats]
    summary: str
    backfills: bool = True


POLICIES = {
    "fifo": Policy(arrival, "order of arrival", backfills=False),
    "backfill": Policy(arrival, "order of arrival"),
    "sjf": Policy(lambda queue, _: _least_first(queue.gpus, 8), "fewest GPUs first"),
    "shortest": Policy(lambda queue, _: _least_first(queue.run_s, _HOUR_S), "shortest first"),
    "shortest-gpu": Policy(
        lambda queue, _: _least_first(queue.gpus * queue.run_s, 8 * _HOUR_S), "least GPU time first"
    ),
    "hps": Policy(hybrid, "short and small first, with a bonus for the first 30 minutes of waiting"),
    "pbs": Policy(predictive, "cheap, then small, then short jobs, looking ahead at the gaps"),
    "sbs": Policy(batching, "batches of similar small jobs first"),
    "balanced": Policy(balanced, "the most wait for its GPU time, and far more once that wait passes the backlog"),
}


# Work that comes later may stretch a job's backlog this far. Or one huge array would stop all older jobs' aging.
_MAX_BACKLOG_STRETCH = 2


def backlogs_s(gpu_s: Floats, first_s: Floats, cluster: Cluster) -> tuple[Floats, Floats]:
    """For waiting jobs, oldest first: each one's backlog now, and its first, from when it became eligible.

    The backlog is how long the cluster needs for all the work that it has, which is about what a new job would wait in
    order of arrival. `first_s` is NaN for a new job.
    """
    ahead_s = np.maximum((np.cumsum(gpu_s) + (cluster.held_gpus * cluster.left_s).sum()) / cluster.gpus, 1)
    first_s = np.where(np.isnan(first_s), ahead_s, first_s)
    return np.minimum(_MAX_BACKLOG_STRETCH * first_s, ahead_s[-1]), first_s


# The newest job's share of a mean. Users change what they run, so about the last few count.
_NEWEST_WEIGHT = 0.25
_MIN_SHARE = 0.01  # of the time limit


class JobKind(NamedTuple):
    """One user's jobs that are expected to run about equally long."""

    limit_s: int
    user: int
    gpus: int
    stem: str | None  # the letters of the job's name, or None for any name

    @property
    def wider(self) -> "JobKind":
        """The same with any name."""
        return JobKind(self.limit_s, self.user, self.gpus, None)


class Predictor:
    """Each mean starts from the wider kind's, and that from the time limit, so one early failure changes little."""

    def __init__(self, means_s: Iterable[tuple[JobKind, float]] = ()) -> None:
        self._numbers: dict[JobKind, int] = {}
        self._kinds: list[JobKind] = []
        self._mean_s = np.empty(0)
        self._wider = np.empty(0, np.int64)
        self._learned: dict[int, None] = {}  # the latest last
        for kind, mean_s in means_s:
            number = self.number(kind)
            self._mean_s[number], self._learned[number] = mean_s, None

    def __len__(self) -> int:
        return len(self._kinds)

    def means_s(self) -> list[tuple[JobKind, float]]:
        """All that it has learned, the latest last."""
        return [(self._kinds[number], self._mean_s.item(number)) for number in self._learned]

    def number(self, kind: JobKind) -> int:
        """The kind's index in the arrays, which the other methods take in its place."""
        if (number := self._numbers.get(kind)) is None:
            wider = None if kind.stem is None else self.number(kind.wider)
            number = self._numbers[kind] = len(self._kinds)
            self._kinds.append(kind)
            if number == len(self._mean_s):
                self._mean_s = np.resize(self._mean_s, 2 * number + 64)
                self._wider = np.resize(self._wider, 2 * number + 64)
            if wider is None:
                self._mean_s[number], self._wider[number] = kind.limit_s, number
            else:
                self._mean_s[number], self._wider[number] = np.nan, wider
        return number

    def learn(self, number: int, run_s: float) -> None:
        """A job lowers a mean by no more than it ran, so trivial jobs cannot pass a long one off as short."""
        wider = self._wider.item(number)
        for known in (number, wider):
            mean_s = self._mean_s.item(known if known in self._learned else wider)
            self._mean_s[known] = mean_s + max(_NEWEST_WEIGHT * (run_s - mean_s), -run_s)
            self._learned.pop(known, None)
            self._learned[known] = None

    def run_s(self, numbers: Ints, limit_s: Floats) -> Floats:
        own_s = self._mean_s[numbers]
        mean_s = np.where(np.isnan(own_s), self._mean_s[self._wider[numbers]], own_s)
        return np.maximum(np.minimum(mean_s, limit_s), np.maximum(_MIN_SHARE * limit_s, 1))

    def left_s(self, numbers: Ints, limit_s: Floats, ran_s: Floats) -> Floats:
        """A job that is past half of its prediction is given as long again as it has run, within its limit."""
        left_s = np.maximum(self.run_s(numbers, limit_s) - ran_s, ran_s)
        return np.maximum(np.minimum(left_s, limit_s - ran_s), 0)

    def basis(self, number: int) -> str:
        """What a prediction rests on, for users."""
        if number in self._learned:
            return "similar jobs"
        return "the user's jobs" if self._wider.item(number) in self._learned else "time limit"
