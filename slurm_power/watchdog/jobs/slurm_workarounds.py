"""Every decision that depends on Slurm's version. Each works around a bug that a later release has fixed. No I/O.

Before 23.02: a lost container (`would_lose_container`).
    slurmd remembers a job for two minutes after its end. It skips the prolog of a new run in that time if any other
    job or step has started or ended on the node within 2 s. Our plugin makes up for the site's prolog, but cannot make
    the container that PrologFlags=Contain asks for. So such a restart is kept from meeting another job.

Before 23.11: an unfinished requeue (`watch_requeues`, `advance_second_requeues`, `manual_down_command`).
    A requeued job keeps its old GPU records if the last node that it is COMPLETING on goes DOWN. Its next run then
    cannot start a step, and its GPUs are never freed. Only a requeue from a finished state clears the records, so we
    cancel the job and at once requeue it a second time. Its dependents must not see the cancellation, so they are
    *parked*: made to wait for something else meanwhile. An array counts as failed for good once a PENDING task has
    been cancelled, but not one that was still COMPLETING, so a task is cancelled just before our DOWN.
"""

from collections import defaultdict
from collections.abc import Collection

from slurm_power.slurm import dependencies, hostlist
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import CRASHED, HOLDS_NODES, REQUEUE_FIXED_IN, SLURM_SAVES_S, Job
from slurm_power.watchdog.apply import Command, cancel_and_requeue
from slurm_power.watchdog.cycle import POLL_S, SLOW_POLL_S, Cycle, SlurmSetup, leader_id
from slurm_power.watchdog.journal import Incident, Recovery, SecondRequeue

_PROLOG_FIXED_IN = (23, 2)
_SLURMD_REMEMBERS_S = 240  # two minutes, from an end that a node which was DOWN learns of late
_STARTS_APART_S = 3  # for one job to be launched, and those 2 s to pass
_GIVE_UP_S = 600
_POSTPONE_EVERY_S = 60


def can_lose_container(slurm: SlurmSetup) -> bool:
    return slurm.version < _PROLOG_FIXED_IN and slurm.prolog_makes_container


def would_lose_container(cycle: Cycle, incident: Incident, recovery: Recovery) -> bool:
    """Whether the job must not start now, since it could meet another job on a node that it had."""
    if not can_lose_container(cycle.snapshot.slurm):
        return False
    # A job of one node had only the one that has failed, unless it was moved off another just before.
    requeued_at = cycle.journal.requeued_at.get(recovery.job_id, {})
    has_just_moved = any(
        cycle.now - at < _SLURMD_REMEMBERS_S for attempt, at in requeued_at.items() if attempt != recovery.attempt
    )
    if recovery.node_count < 2 and not has_just_moved:
        return False
    others = (job for job in cycle.snapshot.jobs.values() if job.id.raw not in recovery.parts)
    healthy = set(recovery.old_nodes) - cycle.open_incidents.keys()
    has_unknown_nodes = has_just_moved or len(recovery.old_nodes) < recovery.node_count
    if has_unknown_nodes or any(job.is_on(name) for job in others for name in healthy):
        return True
    cleared = {job.id.raw for job in cycle.planned(Slurm.clear_requeue_delay)}
    for other_incident, other in cycle.journal.recoveries:
        has_shared = other_incident.node == incident.node or not set(other.old_nodes).isdisjoint(recovery.old_nodes)
        started_at = other.phase_at if other.phase == "pending" else other.restarted_at
        has_just_started = started_at is not None and 0 <= cycle.now - started_at < _STARTS_APART_S
        if other is not recovery and has_shared and (other.job_id in cleared or has_just_started):
            return True
    return False


def manual_down_command(slurm: SlurmSetup, names: list[str]) -> str:
    """For on-call. If a job's nodes go DOWN all at once, it restarts before we can requeue it a second time."""
    nodes = hostlist.fold(names)
    if len(names) < 2 or slurm.version >= REQUEUE_FIXED_IN:
        return f"scontrol update NodeName={nodes} State=DOWN Reason=dead"
    down = "scontrol update NodeName=$n State=DOWN Reason=dead"
    return f"for n in $(scontrol show hostnames {nodes}); do {down}; sleep 3; done"


def watch_requeues(cycle: Cycle) -> None:
    """Journal each requeue that Slurm may leave unfinished. This comes last, since it reads the cycle's commands."""
    if cycle.snapshot.slurm.version >= REQUEUE_FIXED_IN:
        return
    # Slurm's timeout or an admin may mark a dead node DOWN too.
    lost = {name for name, i in cycle.open_incidents.items() if cycle.is_still_dead(i) and cycle.may_act(name)}
    lost |= cycle.planned(Slurm.set_down).keys()
    requeued = {job.id.raw for job in cycle.planned(Slurm.requeue)}
    ending_tasks: list[Job] = []
    nodes_of_running: dict[int, set[str]] = defaultdict(set)
    for job in cycle.snapshot.jobs.values():
        raw_id, is_on_lost = leader_id(job), not lost.isdisjoint(job.nodes)
        # Slurm itself requeues a job with --no-requeue whose launch fails, but would not let us.
        if not (job.nodes and job.can_requeue):
            continue
        # A run that a lost requeue has ended leaves the next requeue no node to wait for, with the same result.
        if raw_id in requeued and job.state not in CRASHED and (is_on_lost or _has_lost_requeue(cycle, raw_id)):
            _watch(cycle, job, job.attempt + 1)
        elif is_on_lost and job.state == "COMPLETING" and job.attempt:
            _watch(cycle, job, job.attempt)
            if job.id.array_id:
                ending_tasks.append(job)
        elif is_on_lost and job.state in HOLDS_NODES:
            nodes_of_running[raw_id].update(job.nodes)
    _put_off_last_downs(cycle, nodes_of_running.values(), ending_tasks)
    _requeue_tasks_around_down(cycle, ending_tasks)


def _watch(cycle: Cycle, job: Job, attempt: int) -> None:
    """A heterogeneous job has one entry, and is requeued as a whole once each part has ended."""
    raw_id = leader_id(job)
    known = cycle.journal.second_requeues.get(raw_id)
    if known and known.attempt == attempt:
        is_postponed = known.phase == "stopping" and cycle.now - known.at < _POSTPONE_EVERY_S
        if is_postponed or known.phase == "renew":
            return
    parts = [part for part in cycle.snapshot.jobs.values() if part.id.het_id == raw_id]
    cycle.journal.second_requeues[raw_id] = SecondRequeue(
        attempt, cycle.now, parts=[part.id.raw for part in parts], dependencies=known.dependencies if known else {}
    )
    for part in parts or [job]:  # An unfinished requeue has no delay either, so the job could start too soon.
        cycle.issue(Command(Slurm.postpone, str(part.id)))


def _has_lost_requeue(cycle: Cycle, raw_id: int) -> bool:
    return raw_id in cycle.recoveries and cycle.recoveries[raw_id].found_as == "requeue_lost"


def _has_ended(cycle: Cycle, job: Job) -> bool:
    """Only its end time tells a COMPLETING job that has ended from one that is requeued."""
    detail = cycle.detail(job)
    return job.state == "CANCELLED" or not detail or (detail.ended_at is not None and detail.ended_at <= cycle.now)


def _put_off_last_downs(cycle: Cycle, nodes_of_running: Collection[set[str]], ending_tasks: list[Job]) -> None:
    """A job's last dead node goes DOWN only once the job is watched, which it will be in the next cycle."""
    downs = cycle.planned(Slurm.set_down)
    for nodes in nodes_of_running:
        if len(due := nodes & downs.keys()) > 1:  # The first DOWN requeues it.
            cycle.plan.commands.remove(downs.pop(max(due)))
    for task in ending_tasks:
        # This snapshot lacks the hold and the dependents of a task that is newly watched.
        if str(task.id) in cycle.planned(Slurm.postpone) and downs.keys() >= set(task.nodes):
            cycle.plan.commands.remove(downs.pop(max(task.nodes)))


def _requeue_tasks_around_down(cycle: Cycle, ending_tasks: list[Job]) -> None:
    """Cancel the array tasks whose last nodes are about to go DOWN before that, and requeue them after it."""
    downs, due = cycle.planned(Slurm.set_down), []
    for task in ending_tasks:
        entry = cycle.journal.second_requeues[task.id.raw]
        if entry.phase == "stopping" and not _has_ended(cycle, task) and downs.keys() >= set(task.nodes):
            _note_hold_and_dependents(cycle, task, entry)
            due.append(task)
    if due:
        _cancel_and_requeue(cycle, due, [down for n, down in downs.items() if any(n in task.nodes for task in due)])


def advance_second_requeues(cycle: Cycle) -> None:
    for raw_id, entry in list(cycle.journal.second_requeues.items()):
        job = cycle.snapshot.jobs.get(raw_id)
        if job and entry.phase == "renewed" and job.attempt == entry.attempt:
            # A crash of slurmctld has undone the requeue, and perhaps our cancellation too.
            entry.phase = "renew" if _has_ended(cycle, job) else "stopping"
            entry.at = cycle.now - _POSTPONE_EVERY_S
        if entry.is_under_way:
            _requeue_again_if_needed(cycle, raw_id, entry)
        if not entry.is_under_way:
            _restore_dependents(cycle, raw_id, entry)


def _requeue_again_if_needed(cycle: Cycle, raw_id: int, entry: SecondRequeue) -> None:
    job, has_begun = cycle.snapshot.jobs.get(raw_id), entry.phase == "renew"
    sent = [command.arguments[0] for command in cycle.snapshot.done if command.action is cancel_and_requeue]
    was_sent = any(requeued.id.raw == raw_id for jobs in sent for requeued, _ in jobs)
    if job and has_begun and job.attempt == entry.attempt + 1:
        entry.phase, entry.at = "renewed", cycle.now
        if recovery := cycle.recoveries.get(raw_id):
            recovery.next_attempt = job.attempt
    elif not job or job.attempt != entry.attempt or was_sent:
        entry.phase = "restore"
    elif job.state == "CANCELLED" and has_begun:  # We were cut short after our cancellation. Any other is the user's.
        _cancel_and_requeue(cycle, [job])
    elif job.state == "COMPLETING" and has_begun:
        cycle.wake_in(POLL_S)
    elif job.state not in ("COMPLETING", "PENDING", "REQUEUE_HOLD") or cycle.now - entry.at > _GIVE_UP_S:
        entry.phase = "restore"
    elif any(part.state == "COMPLETING" for part in cycle.jobs_among([raw_id, *entry.parts])):
        cycle.wake_in(POLL_S)
    elif has_begun:
        _cancel_and_requeue(cycle, [job])
    elif _is_unfinished(cycle, [raw_id, *entry.parts]) and not _is_left_to_slurm(cycle, job):
        _note_hold_and_dependents(cycle, job, entry)
        _cancel_and_requeue(cycle, [job])
    else:
        entry.phase = "restore"


def _is_unfinished(cycle: Cycle, raw_ids: Collection[int]) -> bool:
    """Slurm clears a waiting job's batch host together with its GPU records."""
    return any(detail.batch_host for raw_id in raw_ids if (detail := cycle.snapshot.details.get(raw_id)))


def _is_left_to_slurm(cycle: Cycle, job: Job) -> bool:
    """A task may need no steps. So we do not make its array fail where Slurm alone would be in the same state."""
    is_our_down = any(i.proof and job.id.raw in i.old_runs for i in cycle.open_incidents.values())
    return job.id.array_id is not None and not (is_our_down or _has_lost_requeue(cycle, job.id.raw))


def _note_hold_and_dependents(cycle: Cycle, job: Job, entry: SecondRequeue) -> None:
    """Commit to the second requeue, and journal what must be put back after it."""
    detail = cycle.detail(job)
    entry.phase = "renew"
    # Any hold outlasts a plain requeue as an admin's, so only a user's is made anew.
    entry.is_held = bool(detail and detail.is_held and not detail.is_held_by_admin)
    # A job that waits for two such jobs has been parked for the first, whose entry has its real dependency.
    parked = {raw: text for other in cycle.journal.second_requeues.values() for raw, text in other.dependencies.items()}
    for dependent in cycle.snapshot.dependents:
        if dependent.is_parked and dependent.job_id in parked:
            dependent = dependent._replace(dependency=parked[dependent.job_id])
        if dependent.waits_for(job):
            entry.dependencies[dependent.job_id] = dependent.dependency


def _cancel_and_requeue(cycle: Cycle, jobs: list[Job], downs: Collection[Command] = ()) -> None:
    entries = cycle.journal.second_requeues
    requeues = tuple((job, entries[job.id.raw].is_held) for job in jobs)
    dependents = {raw_id: job.whole_label for job in jobs for raw_id in entries[job.id.raw].dependencies}
    cycle.issue(Command(cancel_and_requeue, requeues, tuple(dependents.items()), tuple(downs)))


def _restore_dependents(cycle: Cycle, raw_id: int, entry: SecondRequeue) -> None:
    """The entry stays until slurmctld has saved whatever we have changed."""
    restore = Command(dependencies.restore, tuple(entry.dependencies.items()))
    is_parked = any(job.is_parked and job.job_id in entry.dependencies for job in cycle.snapshot.dependents)
    is_refused = restore in cycle.snapshot.refused
    has_changed = entry.phase == "renewed" or entry.dependencies
    if is_parked and not (is_refused and cycle.now - entry.at > _GIVE_UP_S):
        cycle.issue(restore)
        if not is_refused:
            entry.at = cycle.now
    elif has_changed and cycle.now - entry.at < SLURM_SAVES_S:
        cycle.wake_in(SLOW_POLL_S)
    else:
        del cycle.journal.second_requeues[raw_id]
