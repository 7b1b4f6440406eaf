"""A node that was only frozen or cut off comes back with its old srun. No I/O.

That srun cancels its step as it ends. Slurm numbers a requeued job's steps from 0 again, so it can hit the new run's.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from slurm_power.watchdog import victims
from slurm_power.watchdog.dead import DEAD
from slurm_power.watchdog.journal import Fate, Incident
from slurm_power.watchdog.turn import Turn

# The old run is over within KillWait, and may have spoken before the agent was connected again.
_AFTER_S, _BEFORE_S = 60, 15
_LOOK_EVERY_S = 1.0


def at_risk(incident: Incident, now: float) -> Iterator[Fate]:
    """The jobs that have moved off the node, and have not been rescued since."""
    if incident.back_at is not None and now - incident.back_at < _AFTER_S:
        for fate in incident.fates:
            if sum(other.job_id == fate.job_id for other in incident.fates) == 1:
                yield fate


def end_old_steps(turn: Turn, incident: Incident) -> None:
    """Slurm aborts a job whose old step a node still has when it returns to service, even if that hits a new run."""
    is_back = incident.is_open and DEAD in incident.causes and incident.back_at is not None
    if is_back and turn.limits.end_stranded_steps and turn.may_act(incident.node):
        for fate in incident.fates:
            for raw_id in incident.parts.get(fate.job_id, [fate.job_id]) if fate.requeued_s is not None else ():
                turn.plan.stranded.setdefault(incident.node, {}).setdefault(raw_id, incident.back_at or turn.now)


def rescue(turn: Turn, incident: Incident) -> None:
    cause = incident.causes.get(DEAD)
    if not cause:
        return
    if incident.back_at is None and incident.node in turn.snapshot.heartbeats:
        incident.back_at = turn.now
    for fate in list(at_risk(incident, turn.now)):
        turn.wake_in(_LOOK_EVERY_S)
        job, detail = turn.snapshot.jobs.get(fate.job_id), turn.snapshot.details.get(fate.job_id)
        if not (job and detail and turn.may_act(incident.node)) or fate.job_id in turn.journal.recoveries:
            continue
        woke_at = (incident.back_at or turn.now) - _BEFORE_S
        is_next_run = job.attempt == fate.attempt + 1 + (fate.job_id in incident.renewed)
        if is_next_run and job.state == "FAILED" and victims.has_crashed(job, detail, incident.node, DEAD, woke_at):
            meaning = "for a while, and its old run may then have ended the new one"
            victims.begin(turn, incident, replace(cause.finding, time=woke_at, meaning=meaning), job, is_crash=True)
