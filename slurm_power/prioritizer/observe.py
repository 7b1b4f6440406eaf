"""Turns Slurm's nodes and jobs into the arrays that a policy scores. No I/O.

Jobs compete within a *pool*: a set of partitions that share nodes, and so GPUs. `partitions_of` finds the pools,
`with_all_gpus` works out how many GPUs a job would get, and `rank` scores each pool's eligible jobs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import starmap
from typing import NamedTuple

import numpy as np

from slurm_power.prioritizer.policies import Cluster, Floats, Ints, JobKind, Policy, Predictor, Queue, backlogs_s
from slurm_power.slurm.node_summaries import NodeKind
from slurm_power.slurm.records import HOLDS_NODES, JobRequest, Needs, Node, name_stem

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


UNLIMITED_S = 30 * 86_400
# With any other reason, such as a QOS's limit, free GPUs would not help the job, so it is no part of the backlog.
_WAITS_FOR_GPUS = frozenset({"", "None", "Priority", "Resources", "ReqNodeNotAvail", "SchedDefer"})


class Ranking(NamedTuple):
    """One pool's eligible jobs. All but `pool` have an entry for each."""

    pool: Pool
    jobs: list[JobRequest]
    kinds: Ints  # by `Predictor.number`
    first_backlog_s: Floats  # when the job became eligible
    queue: Queue
    scores: Floats


class _PoolJobs(NamedTuple):
    running: list[JobRequest]
    # Each lane has a backlog of its own, or a scavenger's endless work would stop the others' aging.
    lanes: dict[tuple[str, str], list[JobRequest]]  # the waiting jobs, by partition and QOS


def _kind_fields(job: JobRequest) -> tuple[int, int, int, str]:
    return job.time_limit_s or UNLIMITED_S, job.uid, job.gpus, name_stem(job.name)


def kind_of(job: JobRequest) -> JobKind:
    return JobKind(*_kind_fields(job))


def _kinds(jobs: Sequence[JobRequest], predictor: Predictor) -> tuple[Ints, Floats]:
    """Each job's kind and time limit."""
    number = cache(lambda *fields: predictor.number(JobKind(*fields)))
    numbers = np.fromiter(starmap(number, map(_kind_fields, jobs)), np.int64, len(jobs))
    return numbers, np.array([job.time_limit_s or UNLIMITED_S for job in jobs], float)


def _cluster(pool: Pool, running: Sequence[JobRequest], predictor: Predictor, now: float) -> Cluster:
    """Jobs without GPUs count as one each, of as many as are running."""
    held = np.array([job.gpus or 1 for job in running], float)
    ran_s = np.array([max(0, now - (job.started_at or now)) for job in running], float)
    return Cluster(max(pool.gpus, held.sum(), 1), held, predictor.left_s(*_kinds(running, predictor), ran_s))


def _sizes(jobs: Sequence[JobRequest]) -> tuple[Floats, Floats]:
    """Each entry's GPUs and tasks."""
    gpus = np.array([job.gpus or 1 for job in jobs], float)
    tasks = np.array([job.tasks if job.reason in _WAITS_FOR_GPUS else 0 for job in jobs], float)
    if (leaders := np.array([job.id.het_id or 0 for job in jobs], np.int64)).any():
        # The parts of a heterogeneous job start together, so each ranks as the whole, which counts once.
        parts = leaders.nonzero()[0]
        _, first, whole = np.unique(leaders[parts], return_index=True, return_inverse=True)
        gpus[parts] = np.bincount(whole, gpus[parts])[whole]
        tasks[np.delete(parts, first)] = 0
    return gpus, tasks


def _ranking(
    pool: Pool, pool_jobs: _PoolJobs, policy: Policy, predictor: Predictor, now: float, earlier_s: Mapping[int, float]
) -> Ranking:
    cluster = _cluster(pool, pool_jobs.running, predictor, now)
    jobs = [job for lane in pool_jobs.lanes.values() for job in lane]
    kinds, limit_s = _kinds(jobs, predictor)
    gpus, tasks = _sizes(jobs)
    run_s = predictor.run_s(kinds, limit_s)
    waited_s = np.maximum(now - np.array([job.eligible_at or job.submitted_at or now for job in jobs], float), 0)
    first_s = np.array([earlier_s.get(job.id.raw, np.nan) for job in jobs], float)
    backlog_s, first = np.empty(len(jobs)), 0
    for lane in pool_jobs.lanes.values():
        oldest_first = first + np.argsort(-waited_s[first : first + len(lane)], kind="stable")
        backlog_s[oldest_first], first_s[oldest_first] = backlogs_s(
            gpus[oldest_first] * run_s[oldest_first] * tasks[oldest_first], first_s[oldest_first], cluster
        )
        first += len(lane)
    arrays = np.array([job.id.array_id or 0 for job in jobs], np.int64)
    backlog_s = np.maximum(backlog_s, gpus * run_s / cluster.gpus)
    queue = Queue(gpus, run_s, waited_s, tasks, np.where(arrays, -arrays, kinds), backlog_s)
    return Ranking(pool, jobs, kinds, first_s, queue, policy.score(queue, cluster))


def _jobs_by_pool(
    jobs: Sequence[JobRequest], eligible: Container[int], partitions: Mapping[str, Partition]
) -> dict[Pool, _PoolJobs]:
    """A job that may run in several partitions is ranked in the one where the most jobs wait."""
    waiting = [job for job in jobs if job.state == "PENDING" and job.id.raw in eligible]
    waiting_in: Counter[str] = Counter()
    for names, count in Counter(job.partitions for job in waiting).items():
        waiting_in.update(dict.fromkeys(names, count))
    found: dict[Pool, _PoolJobs] = defaultdict(lambda: _PoolJobs([], defaultdict(list)))

    @cache
    def pools_for(names: tuple[str, ...]) -> tuple[str, _PoolJobs, _PoolJobs]:
        name = max(sorted(names), key=waiting_in.__getitem__)
        pool = partitions[name].pool if name in partitions else Pool((name,), 0)
        return name, found[pool], found[Pool(pool.partitions, 0)]

    for job in (*waiting, *(job for job in jobs if job.state in HOLDS_NODES)):
        name, with_gpus, without = pools_for(job.partitions)
        job = with_all_gpus(job, partitions)
        pool_jobs = with_gpus if job.gpus else without
        if job.state == "PENDING":
            pool_jobs.lanes[name, job.qos].append(job)
        else:
            pool_jobs.running.append(job)
    return found


def rank(
    jobs: Sequence[JobRequest],
    eligible: Container[int],
    partitions: Mapping[str, Partition],
    policy: Policy,
    predictor: Predictor,
    now: float,
    first_backlogs_s: Mapping[int, float] | None = None,
) -> list[Ranking]:
    """Score the eligible jobs of each pool. `first_backlogs_s` comes from `first_backlogs` of the last pass."""
    earlier_s, found = first_backlogs_s or {}, _jobs_by_pool(jobs, eligible, partitions)
    return [_ranking(pool, theirs, policy, predictor, now, earlier_s) for pool, theirs in found.items() if theirs.lanes]


def first_backlogs(rankings: Iterable[Ranking]) -> dict[int, float]:
    """By raw id."""
    return {job.id.raw: s for r in rankings for job, s in zip(r.jobs, r.first_backlog_s.tolist(), strict=True)}
