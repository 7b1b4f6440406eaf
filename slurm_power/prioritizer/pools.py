"""Turns Slurm's nodes and jobs into the arrays that a policy scores. No I/O.

Jobs compete within a *pool*: a set of partitions that share nodes, and so GPUs. `partitions_of` finds the pools,
`with_all_gpus` works out how many GPUs a job would get, and `rank` scores each pool's eligible jobs.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from slurm_power.slurm.node_summaries import NodeKind
from slurm_power.slurm.records import JobRequest, Needs, Node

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


def _usable_cpus(needs: Needs, kind: NodeKind) -> int:
    cores = kind.cpus // kind.threads_per_core - needs.spare_cores
    cpus = cores * min(kind.threads_per_core, needs.threads_per_core or kind.threads_per_core)
    if kind.memory_mb and needs.memory_per_cpu_mb:
        return min(cpus, kind.memory_mb // needs.memory_per_cpu_mb)
    return cpus


def _usable_gpus(needs: Needs, kind: NodeKind) -> int:
    gpus = kind.gpus
    if needs.cpus_per_gpu:
        gpus = min(gpus, _usable_cpus(needs, kind) // needs.cpus_per_gpu)
    if kind.memory_mb and needs.memory_per_gpu_mb:
        gpus = min(gpus, kind.memory_mb // needs.memory_per_gpu_mb)
    return gpus


def _tasks_that_fit(needs: Needs, kind: NodeKind) -> int:
    cpus = _usable_cpus(needs, kind)
    tasks_per_core = needs.tasks_per_core or kind.tasks_per_core
    limits = (
        needs.tasks_per_node,
        needs.tasks_per_socket * kind.sockets,
        tasks_per_core * (kind.cpus // kind.threads_per_core - needs.spare_cores),
    )
    task_cpus = needs.cpus // needs.tasks  # Slurm 22.05 does not show it. With --overcommit this is 0.
    by_cpus = max(1, cpus // task_cpus) if task_cpus else needs.tasks
    by_gpus = _usable_gpus(needs, kind) // needs.gpus_per_task if needs.gpus_per_task else needs.tasks
    return min(by_cpus, by_gpus, *filter(None, limits))


def _nodes_needed(needs: Needs, kind: NodeKind) -> int:
    """0 if it cannot run on such nodes."""
    cpus, gpus, tasks = _usable_cpus(needs, kind), _usable_gpus(needs, kind), _tasks_that_fit(needs, kind)
    if min(gpus, tasks) <= 0 or cpus < needs.least_node_cpus or needs.gpus_per_node > kind.gpus:
        return 0
    return math.ceil(max(needs.cpus / cpus, needs.gpus / gpus, needs.tasks / tasks))


@lru_cache(maxsize=4096)  # A long queue has few different ones.
def _spread_gpus(needs: Needs, kinds: frozenset[NodeKind], gpus_per_shard: float, *, is_exclusive: bool) -> int:
    """The GPUs that a job gets if it is spread over as many nodes as it needs, of the kind that gives it the most.

    Slurm works its own count out only when it tries to place a job. That of a job which was held or updated leaves out
    most of the request, for as long as other jobs go first.
    """
    per_node = max(needs.gpus_per_node, needs.shards_per_node * gpus_per_shard)
    nodes = {kind: count for kind in kinds if (count := _nodes_needed(needs, kind))}
    # From 23.02, a job with no maximum shows its least as one. A maximum that nothing fits in is taken for such.
    allowed = [kind for kind, count in nodes.items() if count <= needs.max_nodes] or list(nodes)
    counts = (nodes[kind] * (kind.gpus if is_exclusive else per_node) for kind in allowed)
    return math.ceil(max(counts, default=0))


def _most_gpus(job: JobRequest, partition: Partition) -> int:
    _, node_gpus, gpus_per_shard, kinds = partition
    spread = _spread_gpus(job.needs, kinds, gpus_per_shard, is_exclusive=bool(job.whole_nodes)) if job.needs else 0
    whole_nodes = max(job.whole_nodes, math.ceil(job.gpus / (node_gpus or 1))) if job.whole_nodes else 0
    return max(job.most_gpus, whole_nodes * node_gpus, spread, math.ceil(job.shards * gpus_per_shard))


def with_all_gpus(job: JobRequest, partitions: Mapping[str, Partition]) -> JobRequest:
    """Where its GPUs depend on the nodes that it gets, it counts the most that its partitions could give."""
    if not (job.whole_nodes or job.most_gpus or job.shards or job.needs):
        return job
    gpus = job.gpus
    for name in job.partitions:
        if name in partitions and (most := _most_gpus(job, partitions[name])) > gpus:
            gpus = max(gpus, min(most, partitions[name].pool.gpus or most))
    return job if gpus == job.gpus else replace(job, gpus=gpus)
