"""The prioritizer's loop: it makes a pass over the queue at each interval, while this host is the leader."""

import logging
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path

from slurm_power.config.schema import Config
from slurm_power.history.records import Event
from slurm_power.prioritizer import first_factors, status
from slurm_power.prioritizer.passes import Passes
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.leader import Leadership
from slurm_power.service.metrics import Metric
from slurm_power.service.pause import pause_of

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
        return status.metrics(self._passes.positions, self._began_at, self._daemon.config, time.time())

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

    def _is_paused(self, config: Config) -> bool:
        pause = pause_of(config, "prioritizer", time.time())
        message = pause.describe("prioritizer") if pause else ""
        if message != self._logged_pause:
            self._logged_pause = message
            log.info("%s", message or "the pause has ended")
        return pause is not None

    def _run_pass(self, config: Config) -> None:
        passes = self._passes = self._passes or Passes(config.paths, self._is_leader)
        is_on = config.ever_acts("prioritizer")
        if not (is_on or passes.may_own_factors):
            return
        # Switching off is the way back, so it takes our factors away even during a pause.
        plan = passes.run(config, is_paused=is_on and self._is_paused(config))
        if plan and len(plan.would_update) > 1 and time.monotonic() - self._reported_s >= _REPORT_EVERY_S:
            self._reported_s = time.monotonic()
            self._daemon.record(_would_reorder(plan.would_update))


def _would_reorder(factors: dict[str, int]) -> Event:
    first = max(factors, key=factors.__getitem__)
    summary = f"observe mode: {len(factors)} pending jobs would get site factors; the highest goes to job {first}"
    # The event names that job, so that PrivateData hides it from other users.
    return Event(kind="would_reorder", job_id=int(re.split("[_+]", first)[0]), summary=summary)
