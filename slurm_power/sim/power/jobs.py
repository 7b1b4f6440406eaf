"""Schedules the twin's jobs. That is done beforehand, so that every strategy runs the same jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slurm_power.curves.curve import Curve, Floats
from slurm_power.sim.power.hall import Hall, Ints
from slurm_power.sim.power.load import LoadPattern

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
    def computes_from_s(self) -> int:
        """The second in which it has finished loading and starts to compute."""
        return self.start_s + int(np.argmax(self.load > 0))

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
    jobs = []
    for partition in hall.partitions():
        for nodes, start_s, end_s in _bookings(partition, duration_s, rng):
            if end_s > 0 and start_s < duration_s:
                curve = _curve_for(hall, nodes, curves, rng)
                seconds = load(rng, end_s - start_s, _idle_share(hall, nodes, curve))
                seconds[: rng.integers(*_LOADING_S)] = 0
                jobs.append(ScheduledJob(nodes, start_s, seconds, curve))
    return sorted(jobs, key=lambda job: job.start_s)


def steady_schedule(
    hall: Hall, curves: Sequence[Curve], duration_s: int, rng: np.random.Generator
) -> list[ScheduledJob]:
    """Every node under full load throughout."""
    jobs = []
    for partition in hall.partitions():
        free = partition
        while len(free):
            nodes, free = np.split(free, [_size(partition, rng)])
            jobs.append(ScheduledJob(nodes, 0, np.ones(duration_s), _curve_for(hall, nodes, curves, rng)))
    return jobs


def _bookings(partition: Ints, duration_s: int, rng: np.random.Generator) -> Iterator[tuple[Ints, int, int]]:
    """First come, first served, with backfill. Nodes stand idle while a large job waits for the last of them."""
    free_s = np.full(len(partition), -_WARM_UP_S)
    while free_s.min() < duration_s:
        chosen = np.argsort(free_s, kind="stable")[: _size(partition, rng)]
        start_s = int(free_s[chosen].max() + rng.integers(*_LAUNCH_S))
        for since_s in np.unique(free_s[chosen]):
            filler_s = int(since_s + rng.integers(*_LAUNCH_S))
            if start_s - filler_s > _SHORTEST_BACKFILL_S + _LAUNCH_S[1]:
                end_s = start_s - int(rng.integers(*_LAUNCH_S))
                yield partition[chosen[free_s[chosen] == since_s]], filler_s, end_s
        free_s[chosen] = end_s = start_s + int(rng.integers(*_RUN_S))
        yield partition[chosen], start_s, end_s


def _size(partition: Ints, rng: np.random.Generator) -> int:
    return int(rng.choice(_SIZES[: np.searchsorted(_SIZES, max(1, len(partition) / 3), side="right")]))


def _curve_for(hall: Hall, nodes: Ints, curves: Sequence[Curve], rng: np.random.Generator) -> Curve:
    return curves[int(rng.integers(len(curves)))].scaled_to(hall.max_w[nodes[0]])


def _idle_share(hall: Hall, nodes: Ints, curve: Curve) -> float:
    idle_w = hall.overhead_w(np.zeros(1)) + hall.gpus * hall.idle_w
    full_w = hall.overhead_w(np.ones(1)) + hall.gpus * curve.draws_w[-1]
    return float(idle_w[nodes].sum() / full_w[nodes].sum())
