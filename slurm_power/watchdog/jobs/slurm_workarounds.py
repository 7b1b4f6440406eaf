"""What old releases of Slurm need. No I/O.

Before 23.02, slurmd remembers a job for two minutes after its end. It skips the prolog of a new run in that time if
any other job or step has started or ended on the node within 2 s. The plugin makes up for the site's prolog, but cannot
make the container that PrologFlags=Contain asks for.

Before 23.11, a requeued job keeps its old GPU records if the last node that it is COMPLETING on goes DOWN. Its next
run then cannot start a step, and its GPUs are never freed. Only a requeue from a finished state clears the records,
so the job is cancelled and requeued at once. Its dependents must not see that. An array counts as failed for good once
a PENDING task has been cancelled, but not one that was still COMPLETING, so a task is cancelled just before our DOWN.
"""

from collections.abc import Collection

from slurm_power.slurm.records import CRASHED, JobStatus
from slurm_power.watchdog.commands import ClearDelay, Postpone, Renew, Requeue, RestoreDependencies, SetDown
from slurm_power.watchdog.cycle import WATCHFUL_S, Cycle
from slurm_power.watchdog.journal import Incident, Recovery, Renewal
from slurm_power.watchdog.nodes import dead

PROLOG_FIXED_IN = (23, 2)
_REQUEUE_FIXED_IN = (23, 11)
_LASTS_S = 600
_POSTPONE_EVERY_S = 60
_REMEMBERED_S = 240  # two minutes, from an end that a node which was DOWN hears of late
_APART_S = 3  # for one job to be launched, and those 2 s to pass


def would_skip_prolog(cycle: Cycle, incident: Incident, recovery: Recovery) -> bool:
    """Whether the job must not start now, lest it meets another on a node that it had."""
    if cycle.snapshot.release >= PROLOG_FIXED_IN or not cycle.snapshot.prolog_makes_container:
        return False
    # A job of one node had only the one that has failed, unless it was moved off another just before.
    earlier = cycle.journal.requeued_at.get(recovery.job_id, {})
    has_just_moved = any(
        cycle.now - at < _REMEMBERED_S for attempt, at in earlier.items() if attempt != recovery.attempt
    )
    if recovery.node_count < 2 and not has_just_moved:
        return False
    others = (job for job in cycle.snapshot.jobs.values() if job.id.raw not in recovery.parts)
    healthy = set(recovery.old_nodes) - cycle.open.keys()
    is_unknown = has_just_moved or len(recovery.old_nodes) < recovery.node_count
    if is_unknown or any(job.is_on(name) for job in others for name in healthy):
        return True
    cleared = {command.job.id.raw for command in cycle.plan.commands if isinstance(command, ClearDelay)}
    for other_incident, other in cycle.journal.recoveries:
        has_shared = other_incident.node == incident.node or not set(other.old_nodes).isdisjoint(recovery.old_nodes)
        started_at = other.phase_at if other.phase == "pending" else other.restarted_at
        is_starting = other.job_id in cleared or (started_at is not None and 0 <= cycle.now - started_at < _APART_S)
        if other is not recovery and is_starting and has_shared:
            return True
    return False


def note(cycle: Cycle) -> None:
    """Once the cycle's other commands are known, watch each requeue that may be left unfinished."""
    if cycle.snapshot.release >= _REQUEUE_FIXED_IN:
        return
    # Slurm's timeout or an admin may mark a dead node DOWN too.
    lost = {name for name, incident in cycle.open.items() if dead.is_away(cycle, incident) and cycle.may_act(name)}
    lost |= _downs(cycle).keys()
    requeued = {command.job.id.raw for command in cycle.plan.commands if isinstance(command, Requeue)}
    tasks = []
    for job in cycle.snapshot.jobs.values():
        raw_id = job.id.het_id or job.id.raw
        recovery, is_on_lost = cycle.recoveries.get(raw_id), not lost.isdisjoint(job.nodes)
        # Slurm itself requeues a job with --no-requeue whose launch fails, but would not let us.
        if not (job.nodes and job.can_requeue):
            continue
        # A run that a lost requeue has ended leaves the next requeue no node to wait for, with the same result.
        is_at_risk = is_on_lost or (recovery is not None and recovery.found == "requeue_lost")
        if raw_id in requeued and job.state not in CRASHED and is_at_risk:
            _watch(cycle, job, job.attempt + 1)
        elif is_on_lost and job.state == "COMPLETING" and job.attempt:
            _watch(cycle, job, job.attempt)
            if job.id.array_id:
                tasks.append(job)
    _renew_around_down(cycle, tasks)


def _downs(cycle: Cycle) -> dict[str, SetDown]:
    return {command.node: command for command in cycle.plan.commands if isinstance(command, SetDown)}


def _renew_around_down(cycle: Cycle, tasks: list[JobStatus]) -> None:
    """For the array tasks whose last nodes are about to go DOWN."""
    for task in tasks:
        downs = _downs(cycle)
        # DOWN waits for the next snapshot, which has the hold and the dependents of a task that is newly watched.
        if Postpone(task) in cycle.plan.commands and downs.keys() >= set(task.nodes):
            for node in task.nodes:
                cycle.plan.commands.remove(downs[node])
    downs, due = _downs(cycle), []
    for task in tasks:
        renewal, detail = cycle.journal.renewals[task.id.raw], cycle.snapshot.details.get(task.id.raw)
        # Only its end time tells a COMPLETING job that has ended from one that is requeued.
        is_requeued = detail is not None and (detail.ended_at is None or detail.ended_at > cycle.now)
        if renewal.phase == "stopping" and is_requeued and downs.keys() >= set(task.nodes):
            _prepare(cycle, task, renewal)
            due.append(task)
    if due:
        _order_renewal(cycle, due, [down for node, down in downs.items() if any(node in task.nodes for task in due)])


def _order_renewal(cycle: Cycle, jobs: list[JobStatus], between: Collection[SetDown] = ()) -> None:
    renewals = [(job, cycle.journal.renewals[job.id.raw]) for job in jobs]
    requeues = tuple(Requeue(job, renewal.is_held) for job, renewal in renewals)
    dependents = {raw: str(job.id.het_id or job.id) for job, renewal in renewals for raw in renewal.dependencies}
    cycle.do(Renew(requeues, tuple(dependents.items()), tuple(between)))


def _watch(cycle: Cycle, job: JobStatus, attempt: int) -> None:
    """A heterogeneous job is renewed as a whole, once each part that is still on a node has ended."""
    raw_id = job.id.het_id or job.id.raw
    known = cycle.journal.renewals.get(raw_id)
    if known and known.attempt == attempt and (known.phase == "renew" or cycle.now - known.at < _POSTPONE_EVERY_S):
        return
    parts = [part for part in cycle.snapshot.jobs.values() if part.id.het_id == raw_id]
    raw_ids, parked = [part.id.raw for part in parts], known.dependencies if known else {}
    cycle.journal.renewals[raw_id] = Renewal(attempt, cycle.now, parts=raw_ids, dependencies=parked)
    for part in parts or [job]:
        cycle.do(Postpone(part))  # Such a requeue has no delay either, so the job could start before it is renewed.


def _is_unfinished(cycle: Cycle, raw_ids: Collection[int]) -> bool:
    """Slurm clears a waiting job's batch host together with its GPU records."""
    return any(detail.batch_host for raw_id in raw_ids if (detail := cycle.snapshot.details.get(raw_id)))


def _is_left_to_slurm(cycle: Cycle, job: JobStatus) -> bool:
    """A task may do without steps. So we do not fail a job that waits for its array, where the mess is not ours."""
    recovery = cycle.recoveries.get(job.id.raw)
    is_our_down = any(incident.proof and job.id.raw in incident.old_runs for incident in cycle.open.values())
    if is_our_down or (recovery and recovery.found == "requeue_lost"):
        return False
    return any(dependent.waits_for_array_of(job) for dependent in cycle.snapshot.dependents)


def carry_on(cycle: Cycle) -> None:
    for raw_id, renewal in list(cycle.journal.renewals.items()):
        if renewal.phase != "restore":
            _renew(cycle, raw_id, renewal)
        restore = RestoreDependencies(tuple(renewal.dependencies.items()))
        if renewal.phase != "restore":
            continue
        is_hopeless = restore in cycle.snapshot.refused and cycle.now - renewal.at > _LASTS_S
        if not renewal.dependencies or restore in cycle.snapshot.done or is_hopeless:
            del cycle.journal.renewals[raw_id]
        else:
            cycle.do(restore)


def _renew(cycle: Cycle, raw_id: int, renewal: Renewal) -> None:
    job, recovery = cycle.snapshot.jobs.get(raw_id), cycle.recoveries.get(raw_id)
    has_begun = renewal.phase == "renew"
    # A cancellation is the user's, unless a renewal of ours was cut short after it.
    done = (requeue for command in cycle.snapshot.done if isinstance(command, Renew) for requeue in command.requeues)
    was_done = any(requeue.job.id.raw == raw_id for requeue in done)
    if not job or job.attempt != renewal.attempt or was_done:
        if job and recovery and has_begun and job.attempt == renewal.attempt + 1:
            recovery.next_attempt = job.attempt
        renewal.phase = "restore"
    elif job.state == "CANCELLED" and has_begun:
        _order_renewal(cycle, [job])
    elif job.state == "COMPLETING" and has_begun:
        cycle.wake_in(WATCHFUL_S)
    elif job.state not in ("COMPLETING", "PENDING", "REQUEUE_HOLD") or cycle.now - renewal.at > _LASTS_S:
        renewal.phase = "restore"
    elif any(part.state == "COMPLETING" for part in cycle.parts_of([raw_id, *renewal.parts])):
        cycle.wake_in(WATCHFUL_S)
    elif not has_begun and (not _is_unfinished(cycle, [raw_id, *renewal.parts]) or _is_left_to_slurm(cycle, job)):
        renewal.phase = "restore"
    else:
        if not has_begun:
            _prepare(cycle, job, renewal)
        _order_renewal(cycle, [job])


def _prepare(cycle: Cycle, job: JobStatus, renewal: Renewal) -> None:
    detail = cycle.snapshot.details.get(job.id.raw)
    renewal.phase, renewal.is_held = "renew", bool(detail and detail.is_held)
    # One that waits for two renewed jobs has been parked for the first, which knows what it really waits for.
    parked = {raw: text for other in cycle.journal.renewals.values() for raw, text in other.dependencies.items()}
    for dependent in cycle.snapshot.dependents:
        real = dependent._replace(dependency=parked.get(dependent.job_id, dependent.dependency))
        if real.waits_for(job):
            renewal.dependencies[dependent.job_id] = real.dependency
