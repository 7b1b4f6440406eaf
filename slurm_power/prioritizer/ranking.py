"""Slurm's jobs as a policy sees them, and their scores. No I/O."""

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
from slurm_power.slurm.records import HOLDS_NODES, Job, name_stem

UNLIMITED_S = 30 * 86_400
# With any other reason, such as a QOS's limit, free GPUs would not help the job, so it is no part of the backlog.
_WAITS_FOR_GPUS = frozenset({"", "None", "Priority", "Resources", "ReqNodeNotAvail", "SchedDefer"})

Met = dict[int, float]  # by raw id: the backlog that a job met when it became eligible


class Ranking(NamedTuple):
    """One pool's eligible jobs. All but `pool` have an entry for each."""

    pool: Pool
    jobs: list[Job]
    kinds: Ints
    met_s: Floats
    queue: Queue
    scores: Floats


class _Rivals(NamedTuple):
    running: list[Job]
    # Each partition and QOS has a backlog of its own, or a scavenger's endless work would stop the others' aging.
    lanes: dict[tuple[str, str], list[Job]]


def _fields(job: Job) -> tuple[int, int, int, str]:
    return job.time_limit_s or UNLIMITED_S, job.uid, job.gpus, name_stem(job.name)


def kind_of(job: Job) -> Kind:
    return Kind(*_fields(job))


def _kinds(jobs: Sequence[Job], predictor: Predictor) -> tuple[Ints, Floats]:
    number = cache(lambda *fields: predictor.number(Kind(*fields)))
    numbers = np.fromiter(starmap(number, map(_fields, jobs)), np.int64, len(jobs))
    return numbers, np.array([job.time_limit_s or UNLIMITED_S for job in jobs], float)


def _cluster(pool: Pool, running: Sequence[Job], predictor: Predictor, now: float) -> Cluster:
    """Jobs without GPUs count as one each, of as many as are running."""
    held = np.array([job.gpus or 1 for job in running], float)
    ran_s = np.array([max(0, now - (job.started_at or now)) for job in running], float)
    return Cluster(max(pool.gpus, held.sum(), 1), held, predictor.left_s(*_kinds(running, predictor), ran_s))


def _sizes(jobs: Sequence[Job]) -> tuple[Floats, Floats]:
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


def _ranking(pool: Pool, rivals: _Rivals, policy: Policy, predictor: Predictor, now: float, met: Met) -> Ranking:
    cluster = _cluster(pool, rivals.running, predictor, now)
    jobs = [job for lane in rivals.lanes.values() for job in lane]
    (kinds, limit_s), (gpus, tasks) = _kinds(jobs, predictor), _sizes(jobs)
    run_s = predictor.run_s(kinds, limit_s)
    waited_s = np.maximum(now - np.array([job.eligible_at or job.submitted_at or now for job in jobs], float), 0)
    met_s = np.array([met.get(job.id.raw, np.nan) for job in jobs], float)
    backlog_s, first = np.empty(len(jobs)), 0
    for lane in rivals.lanes.values():
        own = first + np.argsort(-waited_s[first : first + len(lane)], kind="stable")
        backlog_s[own], met_s[own] = backlogs_s(gpus[own] * run_s[own] * tasks[own], met_s[own], cluster)
        first += len(lane)
    arrays = np.array([job.id.array_id or 0 for job in jobs], np.int64)
    backlog_s = np.maximum(backlog_s, gpus * run_s / cluster.gpus)
    queue = Queue(gpus, run_s, waited_s, tasks, np.where(arrays, -arrays, kinds), backlog_s)
    return Ranking(pool, jobs, kinds, met_s, queue, policy.score(queue, cluster))


def _rivals(jobs: Sequence[Job], eligible: Container[int], partitions: Mapping[str, Partition]) -> dict[Pool, _Rivals]:
    """A job that may run in several partitions is ranked in the one where the most jobs wait."""
    waiting = [job for job in jobs if job.state == "PENDING" and job.id.raw in eligible]
    crowds: Counter[str] = Counter()
    for names, count in Counter(job.partitions for job in waiting).items():
        crowds.update(dict.fromkeys(names, count))
    found: dict[Pool, _Rivals] = defaultdict(lambda: _Rivals([], defaultdict(list)))

    @cache
    def home(names: tuple[str, ...]) -> tuple[str, _Rivals, _Rivals]:
        name = max(sorted(names), key=crowds.__getitem__)
        pool = partitions[name].pool if name in partitions else Pool((name,), 0)
        return name, found[pool], found[Pool(pool.partitions, 0)]

    for job in (*waiting, *(job for job in jobs if job.state in HOLDS_NODES)):
        name, with_gpus, without = home(job.partitions)
        job = with_all_gpus(job, partitions)
        rivals = with_gpus if job.gpus else without
        (rivals.lanes[name, job.qos] if job.state == "PENDING" else rivals.running).append(job)
    return found


def rank(
    jobs: Sequence[Job],
    eligible: Container[int],
    partitions: Mapping[str, Partition],
    policy: Policy,
    predictor: Predictor,
    now: float,
    met: Met | None = None,
) -> list[Ranking]:
    """`met` is what `backlogs_met` made of the last pass."""
    found = _rivals(jobs, eligible, partitions).items()
    return [_ranking(pool, rivals, policy, predictor, now, met or {}) for pool, rivals in found if rivals.lanes]


def backlogs_met(rankings: Iterable[Ranking]) -> Met:
    return {job.id.raw: met_s for r in rankings for job, met_s in zip(r.jobs, r.met_s.tolist(), strict=True)}
