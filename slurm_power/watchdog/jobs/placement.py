"""Brings a requeued job back first: reserves its healthy nodes, boosts its priority, and undoes both. No I/O.

    reserve -> reserved -> given -> undo -> undone

Both serve one restart of one job at its old size. The job-submit filter refuses what a user could do between cycles.
"""

import math

from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import CAN_CHANGE, HOLDS_NODES, SLURM_SAVES_S, Job, boosted
from slurm_power.slurm.reservations import delete_for_job, keep_for_job, move_job, name_for_job
from slurm_power.units import format_duration
from slurm_power.watchdog.apply import Command, boost
from slurm_power.watchdog.cycle import POLL_S, Cycle
from slurm_power.watchdog.journal import Placement, Recovery

_RESERVATION_SLACK_S = 300
_RETRY_BOOST_FOR_S = 10
_STARTS_WITHIN_S = 5  # if there are nodes for it


def begin(cycle: Cycle, recovery: Recovery) -> None:
    details, earlier = cycle.snapshot.details, cycle.journal.placements.get(recovery.job_id)
    detail = details.get(recovery.job_id)
    if earlier and earlier.attempt == recovery.attempt:
        if earlier.phase not in ("reserve", "reserved") and recovery.phase == "requeue":
            earlier.enter("reserve", cycle.now)  # slurmctld has lost the requeue.
    elif detail and not recovery.hold:
        own_nice = detail.nice
        if earlier and detail.nice == boosted(earlier.nice):  # It still has the boost of its last restart.
            own_nice = earlier.nice
        cycle.journal.placements[recovery.job_id] = Placement(
            attempt=recovery.attempt,
            parts=recovery.parts,
            uid=recovery.uid,
            sizes={raw_id: details[raw_id].size for raw_id in recovery.parts if raw_id in details},
            nice=own_nice,
            nodes=_nodes_to_reserve(cycle, recovery),
            phase_at=cycle.now,
        )


def _nodes_to_reserve(cycle: Cycle, recovery: Recovery) -> list[str]:
    """All its nodes or none. On 22.05 only backfill starts a job whose reservation has fewer nodes than it needs."""
    parts = cycle.jobs_among(recovery.parts)
    details = [detail for part in parts if (detail := cycle.detail(part))]
    # The site's own reservation keeps other jobs away already, and the job must stay in it.
    if any(detail.reservation not in ("", name_for_job(recovery.job_id)) for detail in details):
        return []
    # A job that could have taken the nodes by preempting this one could not take them from a reservation.
    if any(detail.partition in cycle.snapshot.preemptible for detail in details):
        return []
    # From inside our reservation, Slurm would let the job take cores that are reserved for others.
    if cycle.snapshot.has_core_reservation:
        return []
    nodes = {name for part in parts for name in part.nodes}
    # Reservations cannot overlap, so a node that two moving jobs share is reserved for the first.
    others = [other for raw_id, other in cycle.journal.placements.items() if raw_id != recovery.job_id]
    are_free = nodes.isdisjoint(name for other in others for name in other.nodes)
    holds_all = all(part.state in HOLDS_NODES for part in parts)
    has_healthy_node = not nodes <= cycle.open_incidents.keys()
    return sorted(nodes) if holds_all and are_free and has_healthy_node else []


def advance(cycle: Cycle, raw_id: int, placement: Placement) -> None:
    recovery = cycle.recoveries.get(raw_id)
    cycle.wake_in(POLL_S)
    if not recovery or not _is_still_deserved(cycle, recovery, placement):
        _undo(cycle, raw_id, placement)
        return
    _maintain_reservation(cycle, recovery, placement)
    if recovery.phase in ("delayed", "pending") and placement.phase != "given":
        _boost(cycle, recovery, placement)


def _is_still_deserved(cycle: Cycle, recovery: Recovery, placement: Placement) -> bool:
    if placement.phase in ("undo", "undone") or recovery.attempt != placement.attempt or recovery.hold:
        return False
    if recovery.outcome not in ("moving", "requeued"):
        return False
    details = cycle.snapshot.details
    waiting = {part.id.raw for part in cycle.jobs_among(placement.sizes) if part.state == "PENDING"}
    return all(details[raw_id].size.fits_in(placement.sizes[raw_id]) for raw_id in waiting & details.keys())


def _maintain_reservation(cycle: Cycle, recovery: Recovery, placement: Placement) -> None:
    name = name_for_job(recovery.job_id)
    members = cycle.snapshot.reservations.get(name)
    has_left = placement.phase == "given" and recovery.job_id not in (members or ())
    waited_s = cycle.now - (recovery.stopped_at or placement.phase_at)
    if placement.phase == "reserve" and placement.nodes:
        minutes = math.ceil((cycle.settings.keep_nodes_s + _RESERVATION_SLACK_S) / 60)
        if cycle.try_once(Command(keep_for_job, name, tuple(placement.nodes), placement.uid, minutes)):
            placement.enter("reserved", cycle.now)
    elif members is None:
        placement.nodes = []
    elif not placement.nodes or has_left or _wastes_nodes(cycle, recovery):
        placement.nodes = []
        cycle.issue(Command(delete_for_job, name))
    elif waited_s > cycle.settings.keep_nodes_s and (recovery.phase == "pending" or waited_s > _RESERVATION_SLACK_S):
        placement.nodes = []
        cycle.issue(Command(delete_for_job, name))
        waited = f"job {recovery.label} has waited {format_duration(waited_s)}"
        summary = f"{waited}, so its healthy nodes may take other jobs; it stays at the head of the queue"
        incident = next(incident for incident, other in cycle.journal.recoveries if other is recovery)
        about = {"cause": recovery.cause, "attempt": recovery.attempt}
        cycle.emit_once("nodes_let_go", incident, summary, recovery.job_id, **about)
    else:
        for other_job in cycle.jobs_among(set(members) - placement.parts.keys()):
            cycle.issue(Command(move_job, str(other_job.id), ""))


def _wastes_nodes(cycle: Cycle, recovery: Recovery) -> bool:
    """Whether the job could not start even with a spare node, or is not the first that waits for one.

    Two jobs that each lack a node would keep their healthy ones from each other.
    """
    detail = cycle.snapshot.details.get(recovery.job_id)
    if detail and detail.is_kept_back and _is_slow_to_start(cycle, recovery):
        return True
    waiting = [
        raw_id
        for raw_id, placement in cycle.journal.placements.items()
        if placement.nodes and (other := cycle.recoveries.get(raw_id)) and _is_slow_to_start(cycle, other)
    ]
    return recovery.job_id in waiting[1:]


def _is_slow_to_start(cycle: Cycle, recovery: Recovery) -> bool:
    return recovery.phase == "pending" and cycle.now - recovery.phase_at > _STARTS_WITHIN_S


def _boost(cycle: Cycle, recovery: Recovery, placement: Placement) -> None:
    """Slurm accepts and ignores a Nice where an admin has set the priority, so only the command's success shows."""
    name = name_for_job(recovery.job_id)
    reservation = name if placement.nodes and name in cycle.snapshot.reservations else None
    nice = boosted(placement.nice) if cycle.snapshot.slurm.can_boost else placement.nice
    command = Command(boost, tuple(placement.parts.values()), reservation, nice)
    is_hopeless = command in cycle.snapshot.refused and cycle.now - (recovery.stopped_at or 0) > _RETRY_BOOST_FOR_S
    if command in cycle.snapshot.done or is_hopeless:
        placement.enter("given", cycle.now)
    else:
        cycle.issue(command)


def _may_be_boosted(cycle: Cycle, job: Job, placement: Placement) -> bool:
    """The snapshot has no details of jobs that have ended, since they may be many and cannot be changed."""
    detail = cycle.detail(job)
    return detail.nice == boosted(placement.nice) if detail else placement.phase != "undone"


def _undo(cycle: Cycle, raw_id: int, placement: Placement) -> None:
    """The entry stays until slurmctld has saved the undoing, or has forgotten the job."""
    boosted_jobs = [job for job in cycle.jobs_among(placement.parts) if _may_be_boosted(cycle, job, placement)]
    for job in boosted_jobs:
        if job.state in CAN_CHANGE:
            cycle.issue(Command(Slurm.set_nice, str(job.id), placement.nice))
    has_reservation = name_for_job(raw_id) in cycle.snapshot.reservations
    if has_reservation:
        cycle.issue(Command(delete_for_job, name_for_job(raw_id)))
    else:
        placement.nodes = []  # A boost on a job that has ended can last for minutes more, and keeps no node.
    placement.enter("undo" if boosted_jobs or has_reservation else "undone", cycle.now)
    if placement.phase == "undone" and cycle.now - placement.phase_at >= SLURM_SAVES_S:
        del cycle.journal.placements[raw_id]
