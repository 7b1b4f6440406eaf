"""The jobs that waited for one that has failed, whether Slurm has freed them or given up on them. No I/O."""

from slurm_power.slurm.records import SLURM_SAVES_S, JobStatus
from slurm_power.watchdog.commands import ReviveDependents
from slurm_power.watchdog.cycle import QUIET_S, Cycle
from slurm_power.watchdog.journal import Recovery, Revival

_TRIES_FOR_S = 86_400  # It has no effect while the dependent's partition is down.


def note_failure(cycle: Cycle, recovery: Recovery, part: JobStatus, failed_at: float) -> None:
    """While the job is still ending, Slurm still shows who waits for it."""
    waiting = {dependent.job_id for dependent in cycle.snapshot.dependents if dependent.names(part)}
    recovery.failed_at, recovery.dependents = failed_at, sorted({*recovery.dependents, *waiting})


def successor(cycle: Cycle, recovery: Recovery) -> int | None:
    """A job of its user's that the failure has let go ahead, and that would run beside a restart.

    Slurm frees a `singleton` before we can have seen it wait, so a job of the same name counts too.
    """
    jobs = cycle.snapshot.eligibilities.get(recovery.uid, {})
    failed, failed_at = jobs.get(recovery.job_id), recovery.failed_at
    if not (failed and failed_at):
        return None
    for raw_id, job in jobs.items():
        has_waited = job.submitted_at < job.eligible_at and not job.attempt
        is_freed = has_waited and job.submitted_at <= failed_at <= job.eligible_at <= cycle.now
        is_next_of_name = job.name == failed.name and job.array_id != failed.array_id
        if is_freed and (raw_id in recovery.dependents or is_next_of_name):
            return raw_id
    return None


def note_requeue(cycle: Cycle, job: JobStatus, label: str) -> None:
    ids = label, str(job.id.array_id or job.id.raw)
    cycle.journal.revivals[job.id.raw] = Revival(ids, began_at=cycle.now, due_at=cycle.now)


def revive(cycle: Cycle) -> None:
    """Twice for each job, since a crash of slurmctld can undo the first time."""
    revivals = cycle.journal.revivals
    due = {raw_id: revival for raw_id, revival in revivals.items() if revival.due_at <= cycle.now}
    command = ReviveDependents(tuple(sorted({name for revival in due.values() for name in revival.ids})))
    for raw_id, revival in due.items():
        is_done = command in cycle.snapshot.done
        if (is_done and revival.was_done) or cycle.now - revival.began_at > _TRIES_FOR_S:
            del revivals[raw_id]
        elif is_done:
            revival.was_done, revival.due_at = True, cycle.now + SLURM_SAVES_S
        elif command in cycle.snapshot.refused:
            revival.was_done, revival.due_at = False, cycle.now + QUIET_S
        else:
            cycle.do(command)
    for revival in revivals.values():
        if revival.due_at > cycle.now:
            cycle.wake_in(revival.due_at - cycle.now)
