"""Finishes the requeues that Slurm leaves unfinished before 23.11. No I/O.

    stopping -> renew -> renewed
        restore, if there was nothing to renew

A requeued job keeps its old GPU records if the last node that it is COMPLETING on goes DOWN. Its next run then cannot
start a step, and its GPUs are never freed. Only a requeue from a finished state clears the records, so the job is
cancelled and requeued at once. Its dependents must not see that. An array counts as failed for good once a PENDING task
has been cancelled, but not one that was still COMPLETING, so a task is cancelled just before our DOWN.
"""

from collections import defaultdict
from collections.abc import Collection

from slurm_power.slurm.records import CRASHED, HOLDS_NODES, REQUEUE_FIXED_IN, SLURM_SAVES_S, JobStatus
from slurm_power.watchdog.commands import Postpone, Renew, Requeue, RestoreDependencies, SetDown
from slurm_power.watchdog.cycle import QUIET_S, WATCHFUL_S, Cycle
from slurm_power.watchdog.journal import Renewal
from slurm_power.watchdog.nodes import dead

_LASTS_S = 600
_POSTPONE_EVERY_S = 60


def note(cycle: Cycle) -> None:
    """Once the cycle's other commands are known, watch each requeue that may be left unfinished."""
    if cycle.snapshot.release >= REQUEUE_FIXED_IN:
        return
    # Slurm's timeout or an admin may mark a dead node DOWN too.
    lost = {name for name, incident in cycle.open.items() if dead.is_away(cycle, incident) and cycle.may_act(name)}
    lost |= _downs(cycle).keys()
    requeued = {command.job.id.raw for command in cycle.plan.commands if isinstance(command, Requeue)}
    tasks, running = [], defaultdict[int, set[str]](set)
    for job in cycle.snapshot.jobs.values():
        raw_id, is_on_lost = job.id.het_id or job.id.raw, not lost.isdisjoint(job.nodes)
        # Slurm itself requeues a job with --no-requeue whose launch fails, but would not let us.
        if not (job.nodes and job.can_requeue):
            continue
        # A run that a lost requeue has ended leaves the next requeue no node to wait for, with the same result.
        if raw_id in requeued and job.state not in CRASHED and (is_on_lost or _has_lost_requeue(cycle, raw_id)):
            _watch(cycle, job, job.attempt + 1)
        elif is_on_lost and job.state == "COMPLETING" and job.attempt:
            _watch(cycle, job, job.attempt)
            if job.id.array_id:
                tasks.append(job)
        elif is_on_lost and job.state in HOLDS_NODES:
            running[raw_id].update(job.nodes)
    _put_off_downs(cycle, running.values(), tasks)
    _renew_around_down(cycle, tasks)


def _has_lost_requeue(cycle: Cycle, raw_id: int) -> bool:
    return raw_id in cycle.recoveries and cycle.recoveries[raw_id].found == "requeue_lost"


def _has_ended(cycle: Cycle, job: JobStatus) -> bool:
    """Only its end time tells a COMPLETING job that has ended from one that is requeued."""
    detail = cycle.snapshot.details.get(job.id.raw)
    return job.state == "CANCELLED" or not detail or (detail.ended_at is not None and detail.ended_at <= cycle.now)


def _downs(cycle: Cycle) -> dict[str, SetDown]:
    return {command.node: command for command in cycle.plan.commands if isinstance(command, SetDown)}


def _put_off_downs(cycle: Cycle, running: Collection[set[str]], tasks: list[JobStatus]) -> None:
    """A job's last dead node goes DOWN only once the job is watched, which the next cycle sees to."""
    downs = _downs(cycle)
    for nodes in running:
        if len(due := nodes & downs.keys()) > 1:  # The first DOWN requeues it.
            cycle.plan.commands.remove(downs.pop(max(due)))
    for task in tasks:
        # This snapshot lacks the hold and the dependents of a task that is newly watched.
        if Postpone(task) in cycle.plan.commands and downs.keys() >= set(task.nodes):
            cycle.plan.commands.remove(downs.pop(max(task.nodes)))


def _renew_around_down(cycle: Cycle, tasks: list[JobStatus]) -> None:
    """For the array tasks whose last nodes are about to go DOWN."""
    downs, due = _downs(cycle), []
    for task in tasks:
        renewal = cycle.journal.renewals[task.id.raw]
        if renewal.phase == "stopping" and not _has_ended(cycle, task) and downs.keys() >= set(task.nodes):
            _prepare(cycle, task, renewal)
            due.append(task)
    if due:
        _order(cycle, due, [down for node, down in downs.items() if any(node in task.nodes for task in due)])


def _watch(cycle: Cycle, job: JobStatus, attempt: int) -> None:
    """A heterogeneous job is renewed as a whole, once each part that is still on a node has ended."""
    raw_id = job.id.het_id or job.id.raw
    known = cycle.journal.renewals.get(raw_id)
    is_fresh = known and known.phase == "stopping" and cycle.now - known.at < _POSTPONE_EVERY_S
    if known and known.attempt == attempt and (is_fresh or known.phase == "renew"):
        return
    parts = [part for part in cycle.snapshot.jobs.values() if part.id.het_id == raw_id]
    raw_ids, parked = [part.id.raw for part in parts], known.dependencies if known else {}
    cycle.journal.renewals[raw_id] = Renewal(attempt, cycle.now, parts=raw_ids, dependencies=parked)
    for part in parts or [job]:
        cycle.do(Postpone(part))  # Such a requeue has no delay either, so the job could start before it is renewed.


def carry_on(cycle: Cycle) -> None:
    for raw_id, renewal in list(cycle.journal.renewals.items()):
        job = cycle.snapshot.jobs.get(raw_id)
        if job and renewal.phase == "renewed" and job.attempt == renewal.attempt:
            # A crash of slurmctld has undone the requeue, and perhaps our cancellation too.
            renewal.phase = "renew" if _has_ended(cycle, job) else "stopping"
            renewal.at = cycle.now - _POSTPONE_EVERY_S
        if renewal.is_under_way:
            _renew(cycle, raw_id, renewal)
        if not renewal.is_under_way:
            _restore(cycle, raw_id, renewal)


def _renew(cycle: Cycle, raw_id: int, renewal: Renewal) -> None:
    job, has_begun = cycle.snapshot.jobs.get(raw_id), renewal.phase == "renew"
    # A cancellation is the user's, unless a renewal of ours was cut short after it.
    done = (requeue for command in cycle.snapshot.done if isinstance(command, Renew) for requeue in command.requeues)
    was_done = any(requeue.job.id.raw == raw_id for requeue in done)
    if job and has_begun and job.attempt == renewal.attempt + 1:
        renewal.phase, renewal.at = "renewed", cycle.now
        if recovery := cycle.recoveries.get(raw_id):
            recovery.next_attempt = job.attempt
    elif not job or job.attempt != renewal.attempt or was_done:
        renewal.phase = "restore"
    elif job.state == "CANCELLED" and has_begun:
        _order(cycle, [job])
    elif job.state == "COMPLETING" and has_begun:
        cycle.wake_in(WATCHFUL_S)
    elif job.state not in ("COMPLETING", "PENDING", "REQUEUE_HOLD") or cycle.now - renewal.at > _LASTS_S:
        renewal.phase = "restore"
    elif any(part.state == "COMPLETING" for part in cycle.parts_of([raw_id, *renewal.parts])):
        cycle.wake_in(WATCHFUL_S)
    elif has_begun:
        _order(cycle, [job])
    elif _is_unfinished(cycle, [raw_id, *renewal.parts]) and not _is_left_to_slurm(cycle, job):
        _prepare(cycle, job, renewal)
        _order(cycle, [job])
    else:
        renewal.phase = "restore"


def _is_unfinished(cycle: Cycle, raw_ids: Collection[int]) -> bool:
    """Slurm clears a waiting job's batch host together with its GPU records."""
    return any(detail.batch_host for raw_id in raw_ids if (detail := cycle.snapshot.details.get(raw_id)))


def _is_left_to_slurm(cycle: Cycle, job: JobStatus) -> bool:
    """A task may do without steps. So we do not make its array fail where Slurm alone would be in the same state."""
    is_our_down = any(incident.proof and job.id.raw in incident.old_runs for incident in cycle.open.values())
    return job.id.array_id is not None and not (is_our_down or _has_lost_requeue(cycle, job.id.raw))


def _prepare(cycle: Cycle, job: JobStatus, renewal: Renewal) -> None:
    detail = cycle.snapshot.details.get(job.id.raw)
    # Any hold outlasts a plain requeue as an admin's, so only a user's is made anew.
    renewal.phase, renewal.is_held = "renew", bool(detail and detail.is_held and not detail.is_held_by_admin)
    # One that waits for two renewed jobs has been parked for the first, which knows what it really waits for.
    parked = {raw: text for other in cycle.journal.renewals.values() for raw, text in other.dependencies.items()}
    for dependent in cycle.snapshot.dependents:
        is_ours = dependent.is_parked and dependent.job_id in parked
        real = dependent._replace(dependency=parked[dependent.job_id]) if is_ours else dependent
        if real.waits_for(job):
            renewal.dependencies[dependent.job_id] = real.dependency


def _order(cycle: Cycle, jobs: list[JobStatus], between: Collection[SetDown] = ()) -> None:
    renewals = [(job, cycle.journal.renewals[job.id.raw]) for job in jobs]
    requeues = tuple(Requeue(job, renewal.is_held) for job, renewal in renewals)
    dependents = {raw: str(job.id.het_id or job.id) for job, renewal in renewals for raw in renewal.dependencies}
    cycle.do(Renew(requeues, tuple(dependents.items()), tuple(between)))


def _restore(cycle: Cycle, raw_id: int, renewal: Renewal) -> None:
    """What we have changed is followed until slurmctld has saved it."""
    restore = RestoreDependencies(tuple(renewal.dependencies.items()))
    is_parked = any(one.is_parked and one.job_id in renewal.dependencies for one in cycle.snapshot.dependents)
    is_refused, has_changed = restore in cycle.snapshot.refused, renewal.phase == "renewed" or renewal.dependencies
    if is_parked and not (is_refused and cycle.now - renewal.at > _LASTS_S):
        cycle.do(restore)
        if not is_refused:
            renewal.at = cycle.now
    elif has_changed and cycle.now - renewal.at < SLURM_SAVES_S:
        cycle.wake_in(QUIET_S)
    else:
        del cycle.journal.renewals[raw_id]
