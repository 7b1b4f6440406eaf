"""Schedules the twin's jobs. That is done beforehand, so that every strategy runs the same jobs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slurm_power.curves.curve import Curve, Floats
from slurm_power.sim.power.hall import Hall, Ints

# Gives a job's load: for each second, the share of the time in which its GPUs compute. It takes the number of seconds,
# and what the job's nodes draw when idle as a share of what they draw at full load with no cap.
LoadPattern = Callable[[np.random.Generator, int, float], Floats]


def training_load(rng: np.random.Generator, seconds: int, idle_share: float) -> Floats:
    """The figures follow the MLPerf Training power logs; docs/reference/methods.md says which comes from where."""

    def dip(every_s: tuple[float, float], for_s: tuple[float, float], depth: tuple[float, float]) -> Floats:
        period_s, length_s = rng.uniform(*every_s), rng.uniform(*for_s)
        rounds, into_s = np.divmod(np.arange(seconds) + rng.uniform(0, period_s), period_s)
        return np.where(into_s < length_s, rng.uniform(*depth, int(rounds[-1]) + 1)[rounds.astype(int)], 0)

    gradient_exchanges = dip(every_s=(8, 14), for_s=(2, 3), depth=(0.06, 0.16))
    evaluations = dip(every_s=(100, 200), for_s=(10, 16), depth=(0.09, 0.16))
    checkpoints = dip(every_s=(300, 900), for_s=(10, 20), depth=(1, 1))
    power = 1 - np.maximum.reduce([gradient_exchanges, evaluations, checkpoints]) - abs(rng.normal(0, 0.01, seconds))
    return load_for(power, idle_share)


def load_for(power: Floats, idle_share: float) -> Floats:
    """The load at which a node with no cap draws this share of its most."""
    return np.clip((power - idle_share) / max(1 - idle_share, 1e-9), 0, 1)


_SIZES = np.array([1, 2, 4, 8, 16, 32, 64, 128, 256, 512])  # in nodes
_RUN_S = (600, 2400)
_SHORTEST_BACKFILL_S = 120
_LAUNCH_S = (5, 60)  # epilog, scheduler and prolog
_LOADING_S = (10, 40)
_WARM_UP_S = 3600  # so that the first second already finds a hall that has been in use


@dataclass(frozen=True, eq=False)
class ScheduledJob:
    nodes: Ints
    start_s: int
    load: Floats  # for each second that it runs
    curve: Curve  # of its GPUs' model

    @property
    def end_s(self) -> int:
        return self.start_s + len(self.load)


@dataclass(frozen=True, eq=False)
class JobsInSecond:
    """By node: the position of its job in the schedule, or -1; and that job's load."""

    time_s: int
    job: Ints
    load: Floats


def jobs_by_second(hall: Hall, jobs: Sequence[ScheduledJob], duration_s: int) -> Iterator[JobsInSecond]:
    changes_s = {0, *(job.start_s for job in jobs), *(job.end_s for job in jobs)}
    loads = np.concatenate([*(job.load for job in jobs), [0.0]])
    offsets = np.cumsum([0, *(len(job.load) for job in jobs)]) - [*(job.start_s for job in jobs), 0]
    for time_s in range(duration_s):
        if time_s in changes_s:
            running = np.full(len(hall.nodes), -1)
            for i, job in enumerate(jobs):
                if job.start_s <= time_s < job.end_s:
                    running[job.nodes] = i
        yield JobsInSecond(time_s, running, loads[np.where(running < 0, -1, offsets[running] + time_s)])


def schedule(
    hall: Hall, curves: Sequence[Curve], load: LoadPattern, duration_s: int, rng: np.random.Generator
) -> list[ScheduledJob]:
    jobs, idle_w = [], hall.overhead_w(np.zeros(1)) + hall.gpus * hall.idle_w
    for partition in hall.partitions():
        for nodes, start_s, end_s in _bookings(partition, duration_s, rng):
            if end_s > 0 and start_s < duration_s:
                curve = curves[int(rng.integers(len(curves)))].scaled_to(hall.max_w[nodes[0]])
                full_w = hall.overhead_w(np.ones(1)) + hall.gpus * curve.draws_w[-1]
                seconds = load(rng, end_s - start_s, float(idle_w[nodes].sum() / full_w[nodes].sum()))
                seconds[: rng.integers(*_LOADING_S)] = 0
                jobs.append(ScheduledJob(nodes, start_s, seconds, curve))
    return sorted(jobs, key=lambda job: job.start_s)


def _bookings(partition: Ints, duration_s: int, rng: np.random.Generator) -> Iterator[tuple[Ints, int, int]]:
    """First come, first served, with backfill. Nodes stand idle while a large job waits for the last of them."""
    free_s = np.full(len(partition), -_WARM_UP_S)
    while free_s.min() < duration_s:
        chosen = np.argsort(free_s, kind="stable")[: job_size(partition, rng)]
        start_s = int(free_s[chosen].max() + rng.integers(*_LAUNCH_S))
        for since_s in np.unique(free_s[chosen]):
            filler_s = int(since_s + rng.integers(*_LAUNCH_S))
            if start_s - filler_s > _SHORTEST_BACKFILL_S + _LAUNCH_S[1]:
                end_s = start_s - int(rng.integers(*_LAUNCH_S))
                yield partition[chosen[free_s[chosen] == since_s]], filler_s, end_s
        free_s[chosen] = end_s = start_s + int(rng.integers(*_RUN_S))
        yield partition[chosen], start_s, end_s


def job_size(partition: Ints, rng: np.random.Generator) -> int:
    return int(rng.choice(_SIZES[: np.searchsorted(_SIZES, max(1, len(partition) / 3), side="right")]))
