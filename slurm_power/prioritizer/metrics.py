"""The prioritizer's metrics. No I/O."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from slurm_power.config.schema import Config
from slurm_power.service.metrics import Metric, by, one
from slurm_power.service.queue_positions import QueuePositions, Setter


def figures(standings: QueuePositions | None, started_at: float, config: Config, now: float) -> Iterator[Metric]:
    """`standings` are those of the last pass that worked."""
    if not config.ever_acts("prioritizer"):
        return
    age_s = now - (standings.time if standings else started_at)
    yield one("prioritizer_pass_age_seconds", "Time since the last pass that worked, or since its start.", age_s)
    yield one("prioritizer_interval_seconds", "The least time between passes.", config.prioritizer.interval_s)
    if not standings or now > standings.valid_until:
        return
    places = [job.place for job in standings.jobs if job.place]
    setters = Counter(dict.fromkeys(get_args(Setter), 0))
    setters.update(place.set_by for place in places)
    yield by("factor", "prioritizer_eligible_jobs", "Pending jobs that may start, by who sets their factor.", setters)
    yield one("prioritizer_wanted_gpus", "The GPUs that they ask for.", sum(place.gpus for place in places))
    if places:
        yield one("prioritizer_longest_wait_seconds", "The longest of their waits.", max(p.waited_s for p in places))
