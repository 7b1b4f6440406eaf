"""Places jobs on nodes, or in one pool of GPUs. Both can also keep room for a job that does not fit yet."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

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


class GpuPool:
    """Any GPUs will do, as with one GPU to a node."""

    stranded = 0

    def __init__(self, size: int, gpus: Sequence[int]) -> None:
        self.free = size
        self.spare = 0  # the most that a job could take and keep past the reserved start
        self._gpus = gpus

    def take(self, job: int) -> bool:
        if self._gpus[job] > self.free:
            return False
        self.free -= self._gpus[job]
        return True

    def release(self, job: int) -> None:
        self.free += self._gpus[job]

    def reserve(self, job: int, running: Running) -> float:
        """Keep room for a job that does not fit yet. Return when it can start at the latest."""
        gpus, start_s = self._gpus, math.inf
        spare = self.free - gpus[job]
        for end_s, other in running:
            if end_s > start_s:
                break
            spare += gpus[other]
            if spare >= 0:
                start_s = end_s
        self.spare = spare
        return start_s

    def take_spare(self, job: int) -> bool:
        """Take GPUs that the reserved job does not need."""
        if self._gpus[job] > self.spare or not self.take(job):
            return False
        self.spare -= self._gpus[job]
        return True


class GpuNodes:
    """A job takes an even share of each of its nodes, and the fullest nodes that have room, or Slurm's choice."""

    def __init__(self, count: int, size: int, gpus: Sequence[int], nodes: Sequence[int], *, as_slurm: bool) -> None:
        self._as_slurm = as_slurm
        self.free = self.spare = count * size
        self._size, self._gpus, self._nodes = size, gpus, nodes
        self.free_by_node = [size] * count
        self._by_free: list[dict[int, None]] = [*({} for _ in range(size)), dict.fromkeys(range(count))]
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
