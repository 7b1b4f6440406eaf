"""Turns Slurm's jobs into the arrays that a policy scores. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from itertools import starmap
from typing import NamedTuple

import numpy as np

from slurm_power.prioritizer.backlog import backlogs_s
from slurm_power.prioritizer.policies import Policy
from slurm_power.prioritizer.pools import Partition, Pool, with_all_gpus
from slurm_power.prioritizer.predict import Kind, Predictor
from slurm_power.prioritizer.queue import Cluster, Floats, Ints, Queue
from slurm_power.slurm.records import HOLDS_NODES, JobRequest, name_stem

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
    # Each lane has a backlog of its oldest_first, or a scavenger's endless work would stop the others' aging.
    lanes: dict[tuple[str, str], list[JobRequest]]  # the waiting jobs, by partition and QOS


def _kind_fields(job: JobRequest) -> tuple[int, int, int, str]:
    return job.time_limit_s or UNLIMITED_S, job.uid, job.gpus, name_stem(job.name)


def kind_of(job: JobRequest) -> Kind:
    return Kind(*_kind_fields(job))


def _kinds(jobs: Sequence[JobRequest], predictor: Predictor) -> tuple[Ints, Floats]:
    """Each job's kind and time limit."""
    number = cache(lambda *fields: predictor.number(Kind(*fields)))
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
    earlier_s = first_backlogs_s or {}
    found = _jobs_by_pool(jobs, eligible, partitions).items()
    return [
        _ranking(pool, pool_jobs, policy, predictor, now, earlier_s) for pool, pool_jobs in found if pool_jobs.lanes
    ]


def first_backlogs(rankings: Iterable[Ranking]) -> dict[int, float]:
    """By raw id."""
    return {job.id.raw: s for r in rankings for job, s in zip(r.jobs, r.first_backlog_s.tolist(), strict=True)}
