"""Replays a workload: jumps from event to event, and starts the waiting jobs in the policy's order, with backfill."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from slurm_power.prioritizer.policies import (
    Cluster,
    Floats,
    Ints,
    JobKind,
    Policy,
    Predictor,
    Queue,
    arrival,
    backlogs_s,
)
from slurm_power.sim.queue.backfill import SlurmBackfill, easy_backfill
from slurm_power.sim.queue.machines import GpuNodes, GpuPool
from slurm_power.sim.queue.workload import Workload

_PROGRESS_JOBS = 2048


@dataclass(frozen=True, kw_only=True)
class SchedulerRules:
    backfill: Literal["easy", "slurm", "none"] = "easy"
    predicts: bool = True
    overhead_s: float = 0  # for which a job holds its GPUs beyond its run: prolog, epilog, and the scheduler's delay


@dataclass(frozen=True)
class ReplayResult:
    start_s: Floats
    stranded_gpu_s: float  # free GPUs on nodes that were partly in use


class WaitingJobs:
    """The waiting jobs' numbers, oldest first."""

    def __init__(self, gpus: list[int]) -> None:
        self._gpus = gpus
        self._numbers = np.empty(len(gpus), np.int64)
        self._first = self._end = 0
        self._by_size: dict[int, int] = {}
        self.least_gpus = math.inf

    @property
    def jobs(self) -> Ints:
        return self._numbers[self._first : self._end]

    def add(self, job: int) -> None:
        self._numbers[self._end] = job
        self._end += 1
        gpus = self._gpus[job]
        self._by_size[gpus] = self._by_size.get(gpus, 0) + 1
        self.least_gpus = min(self.least_gpus, gpus)

    def remove(self, positions: list[int]) -> None:
        numbers, first = self._numbers, self._first
        for gone, position in enumerate(sorted(positions)):
            gpus = self._gpus[numbers.item(first + position)]
            self._by_size[gpus] -= 1
            if not self._by_size[gpus]:
                del self._by_size[gpus]
                self.least_gpus = min(self._by_size, default=math.inf)
            if position > gone:  # The older ones move up, so the younger keep their positions.
                numbers[first + gone + 1 : first + position + 1] = numbers[first + gone : first + position]
        self._first += len(positions)


class Ranker:
    """The prioritizer's part in a replay. It learns a job's run time only when that job ends."""

    def __init__(self, policy: Policy, workload: Workload, gpus: int, *, predicts: bool) -> None:
        self._policy, self._workload, self._size, self._predicts = policy, workload, gpus, predicts
        self._gpus = workload.gpus.astype(float)
        self._predictor = Predictor()
        columns = (workload.limit_s.astype(np.int64), workload.user, workload.gpus, workload.name)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        kinds = (JobKind(limit_s, user, gpus, str(name)) for limit_s, user, gpus, name in rows)
        self._kind = np.fromiter(map(self._predictor.number, kinds), np.int64)
        self._family = np.where(workload.array >= 0, -1 - workload.array, self._kind)
        self._ones = np.ones(len(self._gpus))
        self._met_s = np.full(len(self._gpus), np.nan)
        self._start_s = np.zeros(len(self._gpus))
        self._running = np.zeros(min(gpus, len(self._gpus)), np.int64)
        self._position: dict[int, int] = {}

    def started(self, job: int, now_s: float) -> None:
        self._start_s[job] = now_s
        self._position[job] = position = len(self._position)
        self._running[position] = job

    def ended(self, job: int, ran_s: float) -> None:
        position = self._position.pop(job)
        if (last := self._running.item(len(self._position))) != job:
            self._running[position], self._position[last] = last, position
        if self._predicts:
            self._predictor.learn(self._kind.item(job), ran_s)

    def scores(self, waiting: Ints, now_s: float) -> Floats:
        limit_s, running = self._workload.limit_s, self._running[: len(self._position)]
        left_s = self._predictor.left_s(self._kind[running], limit_s[running], now_s - self._start_s[running])
        cluster = Cluster(self._size, self._gpus[running], left_s)
        gpus, run_s = self._gpus[waiting], self._predictor.run_s(self._kind[waiting], limit_s[waiting])
        backlog_s, self._met_s[waiting] = backlogs_s(gpus * run_s, self._met_s[waiting], cluster)
        waited_s, tasks = now_s - self._workload.submit_s[waiting], self._ones[: len(waiting)]
        return self._policy.score(Queue(gpus, run_s, waited_s, tasks, self._family[waiting], backlog_s), cluster)


class Replay:
    def __init__(self, workload: Workload, policy: Policy, rules: SchedulerRules) -> None:
        shape = workload.shape
        self._workload, self._rules = workload, rules
        self._backfill_kind = rules.backfill if policy.backfills else "none"
        gpus = workload.gpus.tolist()
        self._machine: GpuPool | GpuNodes
        if shape.gpus_per_node == 1 and self._backfill_kind != "slurm":
            self._machine = GpuPool(shape.gpus, gpus)
        else:
            nodes, as_slurm = workload.nodes.tolist(), rules.backfill == "slurm"
            self._machine = GpuNodes(shape.nodes, shape.gpus_per_node, gpus, nodes, as_slurm=as_slurm)
        is_ranked = policy.score is not arrival
        self._ranker = Ranker(policy, workload, shape.gpus, predicts=rules.predicts) if is_ranked else None
        self._waiting = WaitingJobs(gpus)
        self._run_s: list[float] = workload.run_s.tolist()
        self._limit_s: list[float] = workload.limit_s.tolist()
        self._start_s = [math.nan] * len(gpus)
        self._ends: list[tuple[float, int]] = []  # a heap of the running jobs' true ends
        self._latest_ends: list[tuple[float, int]] = []  # their ends by time limit, sorted; backfill knows no more

    def run(self, progress: Callable[[int], None]) -> ReplayResult:
        machine, waiting, ends = self._machine, self._waiting, self._ends
        submit_s = [*self._workload.submit_s.tolist(), math.inf]
        arrived = ended = 0
        now_s = stranded_gpu_s = 0.0
        while ended < len(self._run_s):
            then_s, now_s = now_s, min(submit_s[arrived], ends[0][0]) if ends else submit_s[arrived]
            stranded_gpu_s += machine.stranded * (now_s - then_s)
            while ends and ends[0][0] <= now_s:
                self._end(heapq.heappop(ends)[1])
                ended += 1
                if not ended % _PROGRESS_JOBS:
                    progress(_PROGRESS_JOBS)
            while submit_s[arrived] <= now_s:
                waiting.add(arrived)
                arrived += 1
            if machine.free >= waiting.least_gpus:
                waiting.remove(self._schedule(waiting.jobs, now_s))
        progress(ended % _PROGRESS_JOBS)
        return ReplayResult(np.array(self._start_s), stranded_gpu_s)

    def _start(self, job: int, now_s: float) -> None:
        self._start_s[job] = now_s
        heapq.heappush(self._ends, (now_s + self._run_s[job] + self._rules.overhead_s, job))
        insort(self._latest_ends, (now_s + self._limit_s[job], job))
        if self._ranker:
            self._ranker.started(job, now_s)

    def _end(self, job: int) -> None:
        self._machine.release(job)
        del self._latest_ends[bisect_left(self._latest_ends, (self._start_s[job] + self._limit_s[job], job))]
        if self._ranker:
            self._ranker.ended(job, self._run_s[job])

    def _schedule(self, jobs: Ints, now_s: float) -> list[int]:
        """Start what can start, and return those jobs' positions in `jobs`."""
        scores = self._ranker.scores(jobs, now_s) if self._ranker and len(jobs) > 1 else None
        started: list[int] = []
        while len(started) < len(jobs):
            position = len(started) if scores is None else int(scores.argmax())
            if not self._machine.take(job := jobs.item(position)):
                if self._backfill_kind != "none" and self._machine.free >= self._waiting.least_gpus:
                    for position in self._backfill(jobs, scores, job, started, now_s):
                        self._start(jobs.item(position), now_s)
                        started.append(position)
                break
            self._start(job, now_s)
            started.append(position)
            if scores is not None:
                scores[position] = -math.inf
        return started

    def _backfill(
        self, jobs: Ints, scores: Floats | None, blocked: int, started: list[int], now_s: float
    ) -> Iterator[int]:
        machine, running = self._machine, self._latest_ends
        if self._backfill_kind == "slurm" and isinstance(machine, GpuNodes):
            return SlurmBackfill(machine, running, now_s).backfill(self._workload, jobs, scores, len(started))
        return easy_backfill(machine, self._workload, jobs, scores, started, machine.reserve(blocked, running) - now_s)


def replay(
    workload: Workload,
    policy: Policy,
    rules: SchedulerRules | None = None,
    progress: Callable[[int], None] = lambda _: None,
) -> ReplayResult:
    """`progress` is called with the number of jobs that have ended since its last call."""
    return Replay(workload, policy, rules or SchedulerRules()).run(progress)
