"""Places jobs on nodes: in turn, or by backfill, which starts one early if that delays no protected job."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from slurm_power.prioritizer.policies import Floats, Ints
from slurm_power.sim.queue.workload import Workload

Running = Iterable[tuple[float, int]]  # each job's latest end and its number, soonest first


def choose_as_slurm(usable: Iterable[int], free: Sequence[int], count: int) -> list[int]:
    """Pick nodes as select/cons_tres does with no topology and no weights.

    It takes the tightest stretch of neighbouring nodes that is long enough, or else the roomiest. Slurm goes by free
    CPUs. Traces have none, so free GPUs stand in for them.
    """

    def room(stretch: list[int]) -> int:
        return sum(free[node] for node in stretch)

    neighbours = groupby(enumerate(sorted(usable)), key=lambda entry: entry[1] - entry[0])
    stretches = [[node for _, node in stretch] for _, stretch in neighbours]
    chosen: list[int] = []
    while (wanted := count - len(chosen)) and stretches:
        enough = [stretch for stretch in stretches if len(stretch) >= wanted]
        best = min(enough, key=room) if enough else max(stretches, key=room)
        stretches.remove(best)
        if wanted == 1:
            chosen.append(min(best, key=free.__getitem__))
        else:
            chosen += best[:wanted]
    return chosen


class GpuNodes:
    """A job takes an even share of each of its nodes, and the fullest nodes that have room, or Slurm's choice."""

    def __init__(self, workload: Workload, *, as_slurm: bool) -> None:
        self._as_slurm, self._size = as_slurm, workload.shape.gpus_per_node
        self._gpus: list[int] = workload.gpus.tolist()
        self._nodes: list[int] = workload.nodes.tolist()
        self.free = self.spare = workload.shape.gpus  # `spare` is what a job could keep past the reserved start.
        self.free_by_node = [self._size] * workload.shape.nodes
        self._by_free = [*({} for _ in range(self._size)), dict.fromkeys(range(workload.shape.nodes))]
        self.held: dict[int, list[tuple[int, int]]] = {}
        self._reserved_share = self._spare_nodes = 0
        self._free_then: dict[int, int] = {}

    @property
    def stranded(self) -> int:
        """Free GPUs on nodes that are partly in use."""
        return self.free - self._size * len(self._by_free[self._size])

    def share(self, job: int) -> int:
        """The most GPUs that the job needs on one node."""
        return -(-self._gpus[job] // self._nodes[job])

    def _with_room(self, share: int) -> Iterable[int]:
        return (node for nodes in self._by_free[share:] for node in reversed(nodes))

    def _count_with_room(self, share: int) -> int:
        return sum(map(len, self._by_free[share:]))

    def _change(self, node: int, by: int) -> None:
        del self._by_free[self.free_by_node[node]][node]
        self.free_by_node[node] += by
        self._by_free[self.free_by_node[node]][node] = None
        self.free += by

    def hold(self, job: int, nodes: Iterable[int]) -> None:
        each, extra = divmod(self._gpus[job], self._nodes[job])
        chosen = zip(range(self._nodes[job]), nodes, strict=False)
        self.held[job] = [(node, each + (place < extra)) for place, node in chosen]
        for node, gpus in self.held[job]:
            self._change(node, -gpus)

    def take(self, job: int) -> bool:
        if self._count_with_room(share := self.share(job)) < self._nodes[job]:
            return False
        usable = self._with_room(share)
        self.hold(job, choose_as_slurm(usable, self.free_by_node, self._nodes[job]) if self._as_slurm else usable)
        return True

    def release(self, job: int) -> None:
        for node, gpus in self.held.pop(job):
            self._change(node, gpus)

    def reserve(self, job: int, running: Running) -> float:
        """Keep room for a job that does not fit yet. Return when it can start at the latest."""
        share, start_s = self.share(job), math.inf
        freed: dict[int, int] = {}
        spare_nodes, spare = self._count_with_room(share) - self._nodes[job], self.free - self._gpus[job]
        for end_s, other in running:
            if end_s > start_s:
                break
            spare += self._gpus[other]
            for node, gpus in self.held[other]:
                before = freed.get(node, 0)
                freed[node] = before + gpus
                if 0 < share - self.free_by_node[node] - before <= gpus:  # Now this node has room for the job.
                    spare_nodes += 1
            if spare_nodes >= 0:
                start_s = end_s
        self._reserved_share, self._spare_nodes, self.spare = share, spare_nodes, spare
        self._free_then = {node: self.free_by_node[node] + gpus for node, gpus in freed.items()}
        return start_s

    def take_spare(self, job: int) -> bool:
        share, wanted = self.share(job), self._nodes[job]
        harmless: list[int] = []
        harmful: list[int] = []  # The reserved job would no longer fit there.
        for node in self._with_room(share):
            room_then = self._free_then.get(node, self.free_by_node[node]) - self._reserved_share
            if 0 <= room_then < share:
                harmful.append(node)
            else:
                harmless.append(node)
            if len(harmless) == wanted:
                break
        harmful = harmful[: min(wanted - len(harmless), self._spare_nodes)]
        if len(chosen := harmless + harmful) < wanted:
            return False
        for node in chosen:
            self._free_then[node] = self._free_then.get(node, self.free_by_node[node]) - share
        self._spare_nodes -= len(harmful)
        self.spare -= self._gpus[job]
        self.hold(job, chosen)
        return True


_DEPTH = 500  # Slurm's bf_max_job_test


def easy_backfill(
    machine: GpuNodes, workload: Workload, jobs: Ints, scores: Floats | None, started: list[int], room_s: float
) -> Iterator[int]:
    """EASY backfill protects only the first job that does not fit, which is due to start in `room_s`.

    Give GPUs to the jobs that cannot delay it, and yield their positions in `jobs`.
    """
    gpus, is_short = workload.gpus[jobs], workload.limit_s[jobs] <= room_s
    may_fit = (gpus <= machine.free) & (is_short | (gpus <= machine.spare))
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
        waiting = jobs[positions].tolist()
        # A job's shape is its GPUs on each node, and its nodes.
        shapes = [(self._machine.share(job), workload.nodes.item(job)) for job in waiting]
        limits_s, may_start = workload.limit_s[waiting].tolist(), list(range(len(waiting)))
        for turn, job in enumerate(waiting):
            longest_s = {shape: self._longest_s(*shape) for shape in {shapes[n] for n in may_start}}
            may_start = [n for n in may_start if n >= turn and limits_s[n] <= longest_s[shapes[n]]]
            if not may_start:
                return
            if may_start[0] == turn:
                self._start(job, *shapes[turn], limits_s[turn])
                yield positions[turn]
            else:
                self._keep(*shapes[turn], limits_s[turn], within_s=max(limits_s[n] for n in may_start))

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
