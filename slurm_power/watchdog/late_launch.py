"""A node that froze as a job was launched on it reports that launch as failed when it wakes. No I/O.

Slurm charges that to the job's latest run: it requeues the job and holds it, even one that has ended or was cancelled.
So the job is followed while the node is away, and its hold is lifted only if it was seen running just before.
"""

from collections.abc import Collection

from msgspec.structs import replace

from slurm_power.slurm.moves import JobDetail
from slurm_power.slurm.records import HOLDS_NODES, JobStatus
from slurm_power.watchdog import victims
from slurm_power.watchdog.dead import DEAD
from slurm_power.watchdog.journal import Incident
from slurm_power.watchdog.turn import QUIET_S, Turn

_SEEN_WITHIN_S = 3 * QUIET_S
# slurmd may wake well before the agent is heard, and the run that it hits has KillWait to end.
_BEFORE_S, _AFTER_S = 600, 120
_LOOK_EVERY_S = 1.0


def followed(incident: Incident, now: float) -> Collection[int]:
    is_due = incident.is_open if incident.back_at is None else now - incident.back_at < _AFTER_S
    return incident.launches.keys() if is_due else ()


def follow(turn: Turn, incident: Incident) -> None:
    for raw_id in list(followed(incident, turn.now)):
        job, detail = turn.snapshot.jobs.get(raw_id), turn.snapshot.details.get(raw_id) or JobDetail()
        was_running = turn.now - incident.launches[raw_id] < _SEEN_WITHIN_S
        if incident.back_at is not None:
            turn.wake_in(_LOOK_EVERY_S)
        if not job:
            del incident.launches[raw_id]
        elif not detail.is_held_for_failed_launch:
            # A run that is ending may have been cancelled.
            incident.launches[raw_id] = turn.now if job.state in HOLDS_NODES else 0
        elif job.state == "COMPLETING":
            incident.launches[raw_id] = turn.now if was_running else 0
        elif incident.back_at is not None and raw_id not in turn.journal.recoveries:
            ran_at, held_at = incident.launches.pop(raw_id), detail.submitted_at or 0
            if held_at >= incident.back_at - _BEFORE_S:
                _answer_hold(turn, incident, job, held_at, was_running=held_at - ran_at < _SEEN_WITHIN_S)


def _answer_hold(turn: Turn, incident: Incident, job: JobStatus, held_at: float, *, was_running: bool) -> None:
    cause, label = incident.causes.get(DEAD), job.id.het_id or job.id
    if cause and was_running and turn.may_act(incident.node) and not job.id.het_id:
        meaning = "for a while, and then reported the launch that it had missed"
        victims.adopt(turn, incident, replace(cause.finding, time=held_at, meaning=meaning), job)
    else:
        summary = (
            f"job {label} was requeued and held by Slurm as {incident.node} came back, and may have ended before; "
            f"to run it again: scontrol release {label}; otherwise: scancel {label}"
        )
        turn.tell("recovery_stuck", incident, summary, job.id.raw, cause=DEAD, attempt=job.attempt - 1)
