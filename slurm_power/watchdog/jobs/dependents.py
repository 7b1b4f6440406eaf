"""Looks after the jobs that depend on one which has failed from a fault. No I/O.

If the failure has let one of them go ahead, that is a *successor*, and the failed job must not run again beside it.
If Slurm has given up on them, it must look at their dependencies again once the failed job is requeued.
"""

from slurm_power.slurm.records import SLURM_SAVES_S, Job
from slurm_power.watchdog.commands import RecheckDependents
from slurm_power.watchdog.cycle import SLOW_POLL_S, Cycle
from slurm_power.watchdog.journal import DependencyRecheck, Recovery

_RETRY_FOR_S = 86_400  # A recheck has no effect while the dependent's partition is down.


def note_failure(cycle: Cycle, recovery: Recovery, part: Job, failed_at: float) -> None:
    """Slurm shows who waits for the job only while that is still ending."""
    waiting = {dependent.job_id for dependent in cycle.snapshot.dependents if dependent.names(part)}
    recovery.failed_at, recovery.dependents = failed_at, sorted({*recovery.dependents, *waiting})


def find_successor(cycle: Cycle, recovery: Recovery) -> int | None:
    """Slurm frees a `singleton` before we can have seen it wait, so the user's job of the same name counts too."""
    jobs = cycle.snapshot.user_jobs.get(recovery.uid, {})
    failed, failed_at = jobs.get(recovery.job_id), recovery.failed_at
    if not (failed and failed_at):
        return None
    for raw_id, job in jobs.items():
        submitted_at, eligible_at = job.submitted_at or 0, job.eligible_at or 0
        has_waited = submitted_at < eligible_at and not job.attempt
        is_freed = has_waited and submitted_at <= failed_at <= eligible_at <= cycle.now
        is_next_of_name = job.name == failed.name and job.id.array_or_raw != failed.id.array_or_raw
        if is_freed and (raw_id in recovery.dependents or is_next_of_name):
            return raw_id
    return None


def schedule_recheck(cycle: Cycle, job: Job, label: str) -> None:
    ids = label, str(job.id.array_or_raw)
    cycle.journal.rechecks[job.id.raw] = DependencyRecheck(ids, began_at=cycle.now, due_at=cycle.now)


def recheck(cycle: Cycle) -> None:
    """Do each recheck twice, since a crash of slurmctld can undo the first."""
    rechecks = cycle.journal.rechecks
    due = {raw_id: entry for raw_id, entry in rechecks.items() if entry.due_at <= cycle.now}
    command = RecheckDependents(tuple(sorted({name for entry in due.values() for name in entry.ids})))
    is_done = command in cycle.snapshot.done
    for raw_id, entry in due.items():
        if (is_done and entry.was_done) or cycle.now - entry.began_at > _RETRY_FOR_S:
            del rechecks[raw_id]
        elif is_done:
            entry.was_done, entry.due_at = True, cycle.now + SLURM_SAVES_S
        elif command in cycle.snapshot.refused:
            entry.was_done, entry.due_at = False, cycle.now + SLOW_POLL_S
        else:
            cycle.issue(command)
    for entry in rechecks.values():
        if entry.due_at > cycle.now:
            cycle.wake_in(entry.due_at - cycle.now)
