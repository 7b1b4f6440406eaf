"""Revives the jobs that Slurm has given up on because a job that we have since requeued had failed. No I/O."""

from slurm_power.slurm.records import SLURM_SAVES_S, JobStatus
from slurm_power.watchdog.commands import ReviveDependents
from slurm_power.watchdog.cycle import QUIET_S, Cycle
from slurm_power.watchdog.journal import Revival

_TRIES_FOR_S = 86_400  # It has no effect while the dependent's partition is down.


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
