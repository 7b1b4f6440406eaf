"""Clears Slurm's two-minute delay for a job that requeues itself, as `slurm-power run` does at a time limit.

Such a job gets no boost and no reservation, so there is nothing to undo or to journal. If we die, it only waits longer.
"""

import math
from dataclasses import dataclass

from slurm_power.errors import SlurmPowerError
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, Job
from slurm_power.watchdog.jobs.recovery import RESTART_DELAY_S, has_requeue_delay
from slurm_power.wire.messages import RestartRequest
from slurm_power.wire.rpc import Caller

_MAX_PER_USER = 500  # at a time
_REQUEUE_TIMEOUT_S = 60
_GIVE_UP_S = 180  # By then the delay is over anyway.
_POLL_S = 1.0
_MAX_PER_POLL = 100  # A fault must not wait for a whole array.


@dataclass
class _Request:
    asked_at: float
    pending_at: float | None = None


class SelfRequeues:
    """Any thread may add a request while the loop works on them, so each iteration is over a copy."""

    def __init__(self) -> None:
        self._requests: dict[tuple[int, int, int], _Request] = {}  # by uid, raw id and attempt
        self._due_at = -math.inf

    def add(self, caller: Caller, request: RestartRequest, now: float) -> None:
        """That the job is the caller's is checked later, in one call to Slurm for all requests."""
        if sum(uid == caller.uid for uid, _, _ in self._requests.copy()) >= _MAX_PER_USER:
            raise SlurmPowerError(f"{caller.name} has {_MAX_PER_USER} restarts under way; this one waits for Slurm")
        self._requests.setdefault((caller.uid, request.job_id, request.attempt), _Request(now))

    def has_work(self) -> bool:
        return bool(self._requests)

    def clear_due_delays(self, slurm: Slurm, now: float) -> float:
        """Clear the delays that are due, and return the seconds until the next poll."""
        if now < self._due_at:
            return self._due_at - now
        self._due_at = now + _POLL_S
        for key, request in self._requests.copy().items():
            if now - request.asked_at >= _GIVE_UP_S:
                del self._requests[key]
        requests = self._requests.copy()
        jobs = slurm.jobs({raw_id for _, raw_id, _ in requests})
        due: list[Job] = []
        for key, request in requests.items():
            uid, raw_id, attempt = key
            job = jobs.get(raw_id)
            if not (job and job.uid == uid and _is_being_requeued(job, attempt, now - request.asked_at)):
                del self._requests[key]
                continue
            if job.state == "PENDING":
                request.pending_at = request.pending_at or now
            if request.pending_at and now >= int(request.pending_at) + RESTART_DELAY_S and len(due) < _MAX_PER_POLL:
                del self._requests[key]
                if has_requeue_delay(job, now):
                    due.append(job)
        if due:
            slurm.clear_requeue_delays(due)
        return _POLL_S


def _is_being_requeued(job: Job, attempt: int, waited_s: float) -> bool:
    if job.attempt == attempt:  # Its requeue may come just after its time limit.
        return job.state in {*HOLDS_NODES, "COMPLETING", "TIMEOUT"} and waited_s < _REQUEUE_TIMEOUT_S
    return job.attempt == attempt + 1 and job.state in ("COMPLETING", "REQUEUED", "PENDING")
