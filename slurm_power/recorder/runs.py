"""What `slurm-power run` tells the recorder and asks of it. It runs as the job's user, so nothing is taken on trust."""

import math
import time
from collections import Counter
from typing import Any

from slurm_power.errors import SlurmPowerError
from slurm_power.history.rate import failure_rate_per_gpu_s
from slurm_power.history.records import RunSummary
from slurm_power.history.store import Store
from slurm_power.wire.rpc import Caller

MAX_PER_ATTEMPT = 100  # run summaries
MAX_PER_MINUTE = 600  # run summaries from one user
_CLOCK_SKEW_S = 300
_RATE_WINDOW_S = 90 * 86_400
_RATE_CACHE_S = 3600


class Runs:
    """Serves `slurm-power run`. That runs as the job's user, so nothing that it sends is taken on trust."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._minute, self._counts = 0, Counter[int]()
        self._rate: dict[str, Any] = {}
        self._rate_computed_s = -math.inf

    def accept(self, caller: Caller, summary: RunSummary) -> dict[str, Any]:
        self._limit_rate(caller)
        # The agents' records say whose the job is.
        began_at = self._store.attempt_began_at(summary.job_id, summary.attempt, caller.uid)
        if began_at is None:
            raise SlurmPowerError(f"there is no record that {caller.name} ran job {summary.job_id} on GPUs")
        ended_at = summary.started_at + summary.seconds
        if summary.started_at < began_at - _CLOCK_SKEW_S or ended_at > time.time() + _CLOCK_SKEW_S:
            raise SlurmPowerError(f"the summary's times lie outside job {summary.job_id}; check the node's clock")
        others = [run for run in self._store.runs(summary.job_id) if run.attempt == summary.attempt]
        if len(others) >= MAX_PER_ATTEMPT:
            raise SlurmPowerError(f"job {summary.job_id} has {MAX_PER_ATTEMPT} summaries already; wrap fewer commands")
        self._store.add_run(summary, caller.uid)
        return {}

    def _limit_rate(self, caller: Caller) -> None:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._counts = minute, Counter()
        self._counts[caller.uid] += 1
        if self._counts[caller.uid] > MAX_PER_MINUTE:
            raise SlurmPowerError(f"{caller.name} has sent over {MAX_PER_MINUTE} summaries in a minute; send fewer")

    def rate(self) -> dict[str, Any]:
        if time.monotonic() - self._rate_computed_s > _RATE_CACHE_S:
            failures, gpu_s = self._store.exposure(time.time() - _RATE_WINDOW_S)
            self._rate = {"failures_per_gpu_s": failure_rate_per_gpu_s(failures, gpu_s)}
            self._rate_computed_s = time.monotonic()
        return self._rate
