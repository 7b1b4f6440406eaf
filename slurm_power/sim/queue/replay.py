"""Replays a workload: jumps from event to event, and starts the waiting jobs in the policy's order, with backfill."""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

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
from slurm_power.sim.queue.machines import GpuNodes, SlurmBackfill, easy_backfill
from slurm_power.sim.queue.workload import Workload

_PROGRESS_JOBS = 2048


@dataclass(frozen=True, kw_only=True)
class SchedulerRules:
    backfill: Literal["easy", "slurm", "none"] = "easy"
    predicts: bool = True
    overhead_s: float = 0  # for which a job holds its GPUs beyond its run: prolog, epilog, and the scheduler's delay


class ReplayResult(NamedTuple):
    start_s: Floats
    stranded_gpu_s: float  # free GPUs on nodes that were partly in use


class Ranker:
    """The prioritizer's part in a replay. It learns a job's run time only when that job ends."""

    def __init__(self, policy: Policy, workload: Workload) -> None:
        self._policy, self._workload, self._predictor = policy, workload, Predictor()
        self._gpus = workload.gpus.astype(float)
        columns = (workload.limit_s.astype(np.int64), workload.user, workload.gpus, workload.name)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        kinds = (JobKind(limit_s, user, gpus, str(name)) for limit_s, user, gpus, name in rows)
        self._kind = np.fromiter(map(self._predictor.number, kinds), np.int64)
        self._family = np.where(workload.array >= 0, -1 - workload.array, self._kind)
        self._met_s = np.full(len(workload), np.nan)

    def learn(self, ended: int) -> None:
        self._predictor.learn(self._kind.item(ended), self._workload.run_s.item(ended))

    def scores(self, waiting: Ints, running: Ints, start_s: Floats, now_s: float) -> Floats:
        limit_s = self._workload.limit_s
        left_s = self._predictor.left_s(self._kind[running], limit_s[running], now_s - start_s[running])
        cluster = Cluster(self._workload.shape.gpus, self._gpus[running], left_s)
        gpus, run_s = self._gpus[waiting], self._predictor.run_s(self._kind[waiting], limit_s[waiting])
        backlog_s, self._met_s[waiting] = backlogs_s(gpus * run_s, self._met_s[waiting], cluster)
        waited_s, tasks = now_s - self._workload.submit_s[waiting], np.ones(len(waiting))
        return self._policy.score(Queue(gpus, run_s, waited_s, tasks, self._family[waiting], backlog_s), cluster)


class _Scheduler:
    def __init__(self, workload: Workload, policy: Policy, rules: SchedulerRules) -> None:
        self._workload, self._rules = workload, rules
        self._backfill = rules.backfill if policy.backfills else "none"
        self._ranker = None if policy.score is arrival else Ranker(policy, workload)
        self.machine = GpuNodes(workload, as_slurm=rules.backfill == "slurm")
        self.start_s = np.full(len(workload), np.nan)
        self.ends: list[tuple[float, int]] = []  # a heap of the running jobs' true ends
        self._latest_ends: list[tuple[float, int]] = []  # their ends by time limit, sorted; backfill knows no more
        self._waiting, self._least_gpus = np.zeros(0, np.int64), math.inf  # oldest first; and what the smallest needs

    def end_next(self) -> None:
        _, job = heapq.heappop(self.ends)
        self.machine.release(job)
        del self._latest_ends[bisect_left(self._latest_ends, (self.start_s[job] + self._workload.limit_s[job], job))]
        if self._ranker and self._rules.predicts:
            self._ranker.learn(job)

    def schedule(self, arrivals: range, now_s: float) -> None:
        workload = self._workload
        if arrivals:
            self._waiting = np.concatenate([self._waiting, arrivals])
            self._least_gpus = min(self._least_gpus, *map(workload.gpus.item, arrivals))
        if self.machine.free < self._least_gpus:
            return
        started: list[int] = []
        for position in self._place(self._waiting, started, now_s):
            started.append(position)
            self.start_s[job := self._waiting.item(position)] = now_s
            heapq.heappush(self.ends, (now_s + workload.run_s.item(job) + self._rules.overhead_s, job))
            insort(self._latest_ends, (now_s + workload.limit_s.item(job), job))
        if started:
            self._waiting = np.delete(self._waiting, started)
            self._least_gpus = int(workload.gpus[self._waiting].min()) if len(self._waiting) else math.inf

    def _place(self, jobs: Ints, started: list[int], now_s: float) -> Iterator[int]:
        """Give GPUs to the jobs that can start, and yield their positions in `jobs`. The caller fills `started`."""
        machine, running, scores = self.machine, self._latest_ends, None
        if self._ranker and len(jobs) > 1:
            scores = self._ranker.scores(jobs, np.fromiter(machine.held, np.int64), self.start_s, now_s)
        while len(started) < len(jobs):
            position = len(started) if scores is None else int(scores.argmax())
            if not machine.take(first := jobs.item(position)):
                break
            yield position
            if scores is not None:
                scores[position] = -math.inf
        if len(started) == len(jobs) or machine.free < self._least_gpus:
            return
        if self._backfill == "slurm":
            yield from SlurmBackfill(machine, running, now_s).backfill(self._workload, jobs, scores, len(started))
        elif self._backfill == "easy":
            room_s = machine.reserve(first, running) - now_s
            yield from easy_backfill(machine, self._workload, jobs, scores, started, room_s)


def replay(
    workload: Workload,
    policy: Policy,
    rules: SchedulerRules | None = None,
    progress: Callable[[int], None] = lambda _: None,
) -> ReplayResult:
    """`progress` is called with the number of jobs that have ended since its last call."""
    scheduler = _Scheduler(workload, policy, rules or SchedulerRules())
    submit_s = [*workload.submit_s.tolist(), math.inf]
    ends, arrivals, ended = scheduler.ends, range(0), 0
    now_s = stranded_gpu_s = 0.0
    while ended < len(workload):
        then_s, now_s = now_s, min(submit_s[arrivals.stop], ends[0][0] if ends else math.inf)
        stranded_gpu_s += scheduler.machine.stranded * (now_s - then_s)
        while ends and ends[0][0] <= now_s:
            scheduler.end_next()
            ended += 1
            if not ended % _PROGRESS_JOBS:
                progress(_PROGRESS_JOBS)
        arrivals = range(arrivals.stop, bisect_right(submit_s, now_s, arrivals.stop))
        scheduler.schedule(arrivals, now_s)
    progress(ended % _PROGRESS_JOBS)
    return ReplayResult(scheduler.start_s, stranded_gpu_s)
