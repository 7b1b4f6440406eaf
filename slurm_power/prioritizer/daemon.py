"""The prioritizer's loop: it makes a pass over the queue at each interval, while this host is the leader."""

import logging
import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from slurm_power.config.schema import Config
from slurm_power.history.records import Event
from slurm_power.prioritizer import first_factors
from slurm_power.prioritizer.passes import Passes
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.leader import Leadership
from slurm_power.service.metrics import Metric, gauge, gauge_by
from slurm_power.service.pause import pause_of
from slurm_power.service.queue_positions import QueuePositions, SiteFactorSetter

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 600.0


class Prioritizer:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("prioritizer", config_path)
        self._leadership = Leadership(self._daemon)
        self._passes: Passes | None = None
        self._config = self._daemon.config
        self._logged_pause = ""
        self._began_at = time.time()
        self._due_s = self._reported_s = -math.inf

    def run(self) -> None:
        with self._daemon.running():
            self._daemon.loop(Exporter(self._daemon, self._metrics).wrap_cycle(self._turn))
            first_factors.withdraw(self._daemon.config.paths)
            if self._passes:
                self._passes.run_times.save()

    def _metrics(self) -> Iterator[Metric] | None:
        if not self._passes:
            self._began_at = time.time()
            return None
        return _metrics(self._passes.positions, self._began_at, self._daemon.config, time.time())

    def _turn(self) -> float:
        config = self._daemon.config
        if not self._is_leader():
            return math.inf
        if config is not self._config:
            self._config, self._due_s = config, -math.inf
        if time.monotonic() >= self._due_s:
            began_s = time.monotonic()
            try:
                self._run_pass(config)
            finally:  # However long a pass takes, slurmctld gets as long a rest.
                interval_s = self._passes.interval_s(config) if self._passes else config.prioritizer.interval_s
                self._due_s = began_s + max(interval_s, 2 * (time.monotonic() - began_s))
        return self._due_s - time.monotonic()

    def _is_leader(self) -> bool:
        if self._leadership.is_leader:
            return True
        self._passes = None
        return False

    def _run_pass(self, config: Config) -> None:
        passes = self._passes = self._passes or Passes(config.paths, self._is_leader)
        is_on = config.ever_acts("prioritizer")
        if not (is_on or passes.may_own_factors):
            return
        # Switching off is the way back, so it takes our factors away even during a pause.
        pause = pause_of(config, "prioritizer", time.time()) if is_on else None
        if (message := pause.describe("prioritizer") if pause else "") != self._logged_pause:
            self._logged_pause = message
            log.info("%s", message or "the pause has ended")
        plan = passes.run(config, is_paused=pause is not None)
        factors = plan.would_update if plan and not pause else {}
        if len(factors) > 1 and time.monotonic() - self._reported_s >= _REPORT_EVERY_S:
            self._reported_s, first = time.monotonic(), max(factors, key=factors.__getitem__)
            summary = f"observe mode: {len(factors)} pending jobs would get site factors; job {first} the highest"
            # The event names that job, so that PrivateData hides it from other users.
            self._daemon.record(Event(kind="would_reorder", job_id=int(re.split("[_+]", first)[0]), summary=summary))


def _metrics(last_pass: QueuePositions | None, started_at: float, config: Config, now: float) -> Iterator[Metric]:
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
    about = "Pending jobs that may start, by who sets their factor."
    yield gauge_by("factor", "prioritizer_eligible_jobs", about, setters)
    yield gauge("prioritizer_wanted_gpus", "The GPUs that they ask for.", sum(job.gpus for job in eligible))
    if eligible:
        longest_s = max(job.waited_s for job in eligible)
        yield gauge("prioritizer_longest_wait_seconds", "The longest of their waits.", longest_s)
