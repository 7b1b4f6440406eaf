"""What a pass publishes: each pending job's position, for `slurm-power job ID`, and the metrics. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

import numpy as np

from slurm_power.config.schema import Config
from slurm_power.prioritizer.decide import QueueSnapshot
from slurm_power.prioritizer.observe import Ranking
from slurm_power.prioritizer.policies import Floats
from slurm_power.prioritizer.predict import Predictor
from slurm_power.service.metrics import Metric, gauge, gauge_by
from slurm_power.service.queue_positions import PendingJob, QueuePosition, QueuePositions, SiteFactorSetter
from slurm_power.slurm.records import JobRequest


def _positions(values: Floats, waited_s: Floats) -> list[int]:
    """From 1 for the highest value. Of equal ones, the oldest comes first."""
    positions: list[int] = (np.argsort(np.lexsort((-waited_s, -values))) + 1).tolist()
    return positions


def _labels(job: JobRequest) -> tuple[str, ...]:
    whole = job.id.array_id or job.id.het_id
    return (str(job.id), str(whole)) if whole else (str(job.id),)


def pending_jobs(
    snapshot: QueueSnapshot,
    rankings: Sequence[Ranking],
    predictor: Predictor,
    new_factors: Mapping[int, int],
    setter_of: Callable[[JobRequest], SiteFactorSetter],
) -> list[PendingJob]:
    """Each pending job as it stands after the pass's updates. Only an eligible one has a position."""
    old_factors, by_id = snapshot.factors, {}
    for pool, ranking in enumerate(rankings):
        jobs, queue = ranking.jobs, ranking.queue
        factors = [new_factors.get(job.id.raw, old_factors[job.id.raw]) for job in jobs]
        priorities = [job.priority + new - old_factors[job.id.raw] for job, new in zip(jobs, factors, strict=True)]
        by_priority = _positions(np.array(priorities, float), queue.waited_s)
        by_policy = _positions(ranking.scores, queue.waited_s)
        for index, job in enumerate(jobs):
            by_id[job.id.raw] = QueuePosition(
                pool=pool,
                place=by_priority[index],
                policy_place=by_policy[index],
                priority=priorities[index],
                site_factor=factors[index],
                set_by=setter_of(job),
                gpus=int(queue.gpus.item(index)) if ranking.pool.gpus or job.gpus else 0,
                predicted_s=round(queue.run_s.item(index)),
                predicted_from=predictor.basis(ranking.kinds.item(index)),
                waited_s=round(queue.waited_s.item(index)),
                backlog_s=round(queue.backlog_s.item(index)),
            )
    return [
        PendingJob(
            labels=_labels(job),
            tasks=tuple((tasks.start, tasks.stop, tasks.step) for tasks in job.waiting_tasks),
            uid=job.uid,
            reason=job.reason,
            time_limit_s=job.time_limit_s,
            place=by_id.get(job.id.raw),
        )
        for job in snapshot.jobs
        if job.state == "PENDING"
    ]


def metrics(last_pass: QueuePositions | None, started_at: float, config: Config, now: float) -> Iterator[Metric]:
    if not config.ever_acts("prioritizer"):
        return
    age_s = now - (last_pass.time if last_pass else started_at)
    yield gauge("prioritizer_pass_age_seconds", "Time since the last pass that worked, or since its start.", age_s)
    yield gauge("prioritizer_interval_seconds", "The least time between passes.", config.prioritizer.interval_s)
    if not last_pass or now > last_pass.valid_until:
        return
    eligible = [job.place for job in last_pass.jobs if job.place]
    setters = Counter(dict.fromkeys(get_args(SiteFactorSetter), 0))
    setters.update(job.set_by for job in eligible)
    yield gauge_by(
        "factor", "prioritizer_eligible_jobs", "Pending jobs that may start, by who sets their factor.", setters
    )
    yield gauge("prioritizer_wanted_gpus", "The GPUs that they ask for.", sum(job.gpus for job in eligible))
    if eligible:
        yield gauge(
            "prioritizer_longest_wait_seconds", "The longest of their waits.", max(j.waited_s for j in eligible)
        )
