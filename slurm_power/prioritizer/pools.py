"""Which jobs compete for the same GPUs: those of partitions that share a node. No I/O."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from slurm_power.prioritizer.spread import spread_gpus
from slurm_power.slurm.node_kinds import NodeKind
from slurm_power.slurm.records import Job, Node

_UNUSABLE = frozenset({"DOWN", "DRAIN", "FAIL", "FUTURE", "NOT_RESPONDING"})


class Pool(NamedTuple):
    partitions: tuple[str, ...]
    gpus: int  # on its nodes that are in service; 0 for the jobs that want none


class Partition(NamedTuple):
    pool: Pool
    node_gpus: int = 0  # the most on any of its nodes
    gpus_per_shard: float = 0  # likewise
    kinds: frozenset[NodeKind] = frozenset()


def partitions_of(nodes: Iterable[Node], kinds: Mapping[str, frozenset[NodeKind]]) -> dict[str, Partition]:
    gpus: dict[tuple[str, ...], int] = {}
    node_gpus: dict[str, int] = {}
    per_shard: dict[str, float] = {}
    for node in nodes:
        gpus[node.partitions] = gpus.get(node.partitions, 0) + (0 if node.states & _UNUSABLE else node.gpus)
        for name in node.partitions:
            node_gpus[name] = max(node_gpus.get(name, 0), node.gpus)
            per_shard[name] = max(per_shard.get(name, 0), node.gpus / node.shards if node.shards else 0)
    pools: dict[str, Pool] = {}
    for partitions, count in gpus.items():
        joined = {pools[name] for name in partitions if name in pools}
        names = sorted({*partitions, *(name for pool in joined for name in pool.partitions)})
        pools |= dict.fromkeys(names, Pool(tuple(names), count + sum(pool.gpus for pool in joined)))
    return {
        name: Partition(pool, node_gpus[name], per_shard[name], kinds.get(name, frozenset()))
        for name, pool in pools.items()
    }


def _most_gpus(job: Job, partition: Partition) -> int:
    _, node_gpus, gpus_per_shard, kinds = partition
    spread = spread_gpus(job.needs, kinds, gpus_per_shard, is_exclusive=bool(job.whole_nodes)) if job.needs else 0
    whole_nodes = max(job.whole_nodes, math.ceil(job.gpus / (node_gpus or 1))) if job.whole_nodes else 0
    return max(job.most_gpus, whole_nodes * node_gpus, spread, math.ceil(job.shards * gpus_per_shard))


def with_all_gpus(job: Job, partitions: Mapping[str, Partition]) -> Job:
    """Where its GPUs depend on the nodes that it gets, it counts the most that its partitions could give."""
    if not (job.whole_nodes or job.most_gpus or job.shards or job.needs):
        return job
    gpus = job.gpus
    for name in job.partitions:
        if name in partitions and (most := _most_gpus(job, partitions[name])) > gpus:
            gpus = max(gpus, min(most, partitions[name].pool.gpus or most))
    return job if gpus == job.gpus else replace(job, gpus=gpus)
