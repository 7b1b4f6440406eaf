"""Two kinds of backfill, which start a job out of turn if that delays no job whose start is protected."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slurm_power.prioritizer.policies import Floats, Ints
from slurm_power.sim.queue.machines import GpuNodes, GpuPool, Running, choose_as_slurm
from slurm_power.sim.queue.workload import Workload

_DEPTH = 500  # Slurm's bf_max_job_test


def easy_backfill(
    machine: GpuNodes | GpuPool,
    workload: Workload,
    jobs: Ints,
    scores: Floats | None,
    started: list[int],
    room_s: float,
) -> Iterator[int]:
    """EASY backfill protects only the first job that does not fit, which is due to start in `room_s`.

    Give GPUs to the jobs that cannot delay it, and yield their positions in `jobs`.
    """
    gpus, is_short = workload.gpus[jobs], workload.limit_s[jobs] <= room_s
    may_fit = (gpus <= machine.free) & (is_short | (gpus <= machine.spare))
    if started:
        may_fit[started] = False
    positions = may_fit.nonzero()[0]
    if scores is not None:
        positions = positions[np.argsort(-scores[positions], kind="stable")]
    while len(positions):
        job = jobs.item(position := positions.item(0))
        take = machine.take if is_short[position] else machine.take_spare
        if take(job):
            yield position
            positions = positions[1:][gpus[positions[1:]] <= machine.free]
        else:  # Then no other of its shape will fit either.
            is_unlike = (gpus[positions] != gpus[position]) | (workload.nodes[jobs[positions]] != workload.nodes[job])
            positions = positions[is_unlike if is_short[position] else is_unlike | is_short[positions]]


class _Candidate(NamedTuple):
    job: int
    shape: tuple[int, int]  # GPUs on each node, and nodes
    limit_s: float


class SlurmBackfill:
    """One pass of Slurm's backfill, which keeps whole nodes for every job that it passes over."""

    def __init__(self, machine: GpuNodes, running: Running, now_s: float) -> None:
        self._machine, self._running, self._now_s = machine, running, now_s
        self._free = np.array(machine.free_by_node)
        self._kept_from_s = np.full(len(self._free), math.inf)
        self._ready_s: dict[int, Floats] = {}
        self._kept: list[tuple[float, float, Ints]] = []

    def backfill(self, workload: Workload, jobs: Ints, scores: Floats | None, started: int) -> Iterator[int]:
        """Give nodes to the jobs that cannot delay any job ahead of them, and yield their positions in `jobs`."""
        order = np.arange(started, len(jobs)) if scores is None else np.argsort(-scores, kind="stable")
        positions = order[: min(len(jobs) - started, _DEPTH)].tolist()
        waiting = [
            _Candidate(job, (self._machine.share(job), workload.nodes.item(job)), workload.limit_s.item(job))
            for job in jobs[positions].tolist()
        ]
        may_start = dict(enumerate(waiting))
        for turn, (job, shape, limit_s) in enumerate(waiting):
            longest_s = {shape: self._longest_s(*shape) for shape in {c.shape for c in may_start.values()}}
            may_start = {n: c for n, c in may_start.items() if n >= turn and c.limit_s <= longest_s[c.shape]}
            if not may_start:
                return
            if turn in may_start:
                self._start(job, *shape, limit_s)
                yield positions[turn]
            else:
                self._keep(*shape, limit_s, within_s=max(c.limit_s for c in may_start.values()))

    def _ready(self, share: int) -> Floats:
        """When each node has that many GPUs free, by the running jobs' limits."""
        if share not in self._ready_s:
            free = list(self._machine.free_by_node)
            ready_s = [self._now_s if gpus >= share else math.inf for gpus in free]
            for end_s, job in self._running:
                for node, gpus in self._machine.held[job]:
                    if free[node] < share <= free[node] + gpus:
                        ready_s[node] = max(end_s, self._now_s)
                    free[node] += gpus
            self._ready_s[share] = np.array(ready_s)
        return self._ready_s[share]

    def _longest_s(self, share: int, nodes: int) -> float:
        """The longest time limit with which a job of this shape could start now."""
        kept_from_s = self._kept_from_s[self._free >= share]
        return np.sort(kept_from_s).item(-nodes) - self._now_s if len(kept_from_s) >= nodes else -1

    def _start(self, job: int, share: int, nodes: int, limit_s: float) -> None:
        (open_nodes,) = np.nonzero((self._free >= share) & (self._kept_from_s - self._now_s >= limit_s))
        self._machine.hold(job, choose_as_slurm(open_nodes.tolist(), self._machine.free_by_node, nodes))
        self._free, self._ready_s = np.array(self._machine.free_by_node), {}

    def _keep(self, share: int, nodes: int, limit_s: float, within_s: float) -> None:
        """Keep nodes for a job from its earliest start, unless that is too far off to matter."""
        ready_s, start_s = self._ready(share), self._now_s
        while start_s - self._now_s <= within_s:
            open_s = ready_s.copy()
            for from_s, until_s, kept in self._kept:
                if from_s < start_s + limit_s and until_s > start_s:
                    open_s[kept] = np.maximum(open_s[kept], until_s)
            if (enough_s := np.partition(open_s, nodes - 1).item(nodes - 1)) <= start_s:
                chosen = np.flatnonzero(open_s <= start_s)[:nodes]
                self._kept.append((start_s, start_s + limit_s, chosen))
                self._kept_from_s[chosen] = np.minimum(self._kept_from_s[chosen], start_s)
                return
            start_s = enough_s
