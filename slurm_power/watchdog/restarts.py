"""Spares a job that requeues itself Slurm's two-minute delay. Its user could do the same, but is not there to.

It gets no boost and no reservation, so there is nothing to undo, and no journal: if we die, it only waits longer.
"""

import math
from dataclasses import dataclass

from slurm_power.errors import SlurmPowerError
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.records import HOLDS_NODES, JobStatus
from slurm_power.watchdog.jobs.recovery import MAX_REQUEUE_DELAY_S, RESTART_DELAY_S
from slurm_power.wire.messages import RestartRequest
from slurm_power.wire.rpc import Caller

MAX_PER_USER = 500  # at a time
_REQUEUE_COMES_S = 60
_STOP_TAKES_S = 180  # By then the delay is over anyway.
_LOOK_EVERY_S = 1.0
_AT_ONCE = 100  # A fault must not wait for a whole array.


@dataclass
class _Wish:
    asked_at: float
    pending_at: float | None = None


class Restarts:
    """Any thread may add a wish, while one attends to them. So each goes through a copy."""

    def __init__(self) -> None:
        self._wishes: dict[tuple[int, int, int], _Wish] = {}  # by uid, raw id and attempt
        self._due_at = -math.inf

    def add(self, asker: Caller, request: RestartRequest, now: float) -> None:
        """Whose the job is, is checked later, with one question to Slurm for all."""
        if sum(uid == asker.uid for uid, _, _ in self._wishes.copy()) >= MAX_PER_USER:
            raise SlurmPowerError(f"{asker.name} has {MAX_PER_USER} restarts under way; this one waits for Slurm")
        self._wishes.setdefault((asker.uid, request.job_id, request.attempt), _Wish(now))

    def has_work(self) -> bool:
        return bool(self._wishes)

    def attend(self, slurm: Slurm, now: float) -> float:
        """Return the seconds until the next look."""
        if now >= self._due_at:
            self._due_at = now + _LOOK_EVERY_S
            for key, wish in self._wishes.copy().items():
                if now - wish.asked_at >= _STOP_TAKES_S:
                    del self._wishes[key]
            wishes = self._wishes.copy()
            jobs = slurm.statuses({raw_id for _, raw_id, _ in wishes})
            due: list[JobStatus] = []
            for key, wish in wishes.items():
                uid, raw_id, attempt = key
                job = jobs.get(raw_id)
                if not (job and job.uid == uid and _is_on_its_way(job, attempt, wish, now)):
                    del self._wishes[key]
                elif wish.pending_at and now >= int(wish.pending_at) + RESTART_DELAY_S and len(due) < _AT_ONCE:
                    del self._wishes[key]
                    if 0 < (job.eligible_at or 0) - now < MAX_REQUEUE_DELAY_S:
                        due.append(job)
            if due:
                slurm.clear_requeue_delays(due)
        return max(0, self._due_at - now)


def _is_on_its_way(job: JobStatus, attempt: int, wish: _Wish, now: float) -> bool:
    if job.attempt == attempt:  # Its requeue may come just after its time limit.
        return job.state in {*HOLDS_NODES, "COMPLETING", "TIMEOUT"} and now - wish.asked_at < _REQUEUE_COMES_S
    if job.state == "PENDING":
        wish.pending_at = wish.pending_at or now
    return job.attempt == attempt + 1 and job.state in ("COMPLETING", "REQUEUED", "PENDING")
