"""A pass's facts about each pending job, for `job ID`. No I/O."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from slurm_power.config.schema import Config
from slurm_power.prioritizer.decide import Plan, Snapshot
from slurm_power.prioritizer.predict import Predictor
from slurm_power.prioritizer.queue import Floats
from slurm_power.prioritizer.ranking import Ranking
from slurm_power.service.queue_positions import PendingJob, PoolQueue, QueuePosition, Setter
from slurm_power.slurm.records import Job


def _places(values: Floats, waited_s: Floats) -> list[int]:
    """From 1 for the highest value; of equal ones, the oldest."""
    places: list[int] = (np.argsort(np.lexsort((-waited_s, -values))) + 1).tolist()
    return places


def _labels(job: Job) -> tuple[str, ...]:
    whole = job.id.array_id or job.id.het_id
    return (str(job.id), str(whole)) if whole else (str(job.id),)


def setter(config: Config, is_paused: bool, job: Job) -> Setter:
    mode = config.mode_of("prioritizer", None, job.partitions)
    return "paused" if is_paused else "prioritizer" if mode == "enforce" else mode


class Explanation:
    def __init__(self, snapshot: Snapshot, plan: Plan, after: Mapping[int, int], setter: Callable[[Job], Setter]):
        """`after` has the site factors once the plan is applied."""
        self._snapshot, self._plan, self._after, self._setter = snapshot, plan, after, setter

    def _pool_places(self, pool: int, ranking: Ranking, predictor: Predictor) -> Iterator[tuple[int, QueuePosition]]:
        jobs, queue, before = ranking.jobs, ranking.queue, self._snapshot.factors
        factors = [self._after.get(job.id.raw, before[job.id.raw]) for job in jobs]
        priorities = [job.priority + new - before[job.id.raw] for job, new in zip(jobs, factors, strict=True)]
        places = _places(np.array(priorities, float), queue.waited_s)
        policy_places = _places(ranking.scores, queue.waited_s)
        for number, job in enumerate(jobs):
            place = QueuePosition(
                pool=pool,
                place=places[number],
                policy_place=policy_places[number],
                priority=priorities[number],
                site_factor=factors[number],
                set_by="another" if job.id.raw in self._plan.others else self._setter(job),
                gpus=int(queue.gpus.item(number)) if ranking.pool.gpus or job.gpus else 0,
                predicted_s=round(queue.run_s.item(number)),
                predicted_from=predictor.basis(ranking.kinds.item(number)),
                waited_s=round(queue.waited_s.item(number)),
                backlog_s=round(queue.backlog_s.item(number)),
            )
            yield job.id.raw, place

    def jobs(self, rankings: Sequence[Ranking], predictor: Predictor) -> list[PendingJob]:
        places: dict[int, QueuePosition] = {}
        for pool, ranking in enumerate(rankings):
            places.update(self._pool_places(pool, ranking, predictor))
        return [
            PendingJob(
                labels=_labels(job),
                tasks=tuple((tasks.start, tasks.stop, tasks.step) for tasks in job.waiting_tasks),
                uid=job.uid,
                reason=job.reason,
                time_limit_s=job.time_limit_s,
                place=places.get(job.id.raw),
            )
            for job in self._snapshot.jobs
            if job.state == "PENDING"
        ]


def pool_standings(rankings: Sequence[Ranking]) -> list[PoolQueue]:
    return [PoolQueue(partitions=ranking.pool.partitions, jobs=len(ranking.jobs)) for ranking in rankings]
