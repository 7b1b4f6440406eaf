"""The boost and the reservation that bring a requeued job back first, and their end. No I/O.

They serve one restart of one job at its old size. The filter refuses what a user could do between two cycles.
"""

import math
from collections.abc import Collection

from slurm_power.slurm.boost import boosted
from slurm_power.slurm.moves import JOB_RESERVATION_PREFIX
from slurm_power.slurm.records import HOLDS_NODES, SLURM_SAVES_S, JobStatus
from slurm_power.units import format_duration
from slurm_power.watchdog.commands import DeleteReservation, KeepNodes, LeaveReservation, Place, SetNice
from slurm_power.watchdog.cycle import WATCHFUL_S, Cycle
from slurm_power.watchdog.journal import Placement, PlacementPhase, Recovery

_RESERVATION_SLACK_S = 300
_TRIES_FOR_S = 10
_STARTS_WITHIN_S = 5  # if there are nodes for it
# Slurm lets nobody change a job that has ended, but its user may requeue it for as long as Slurm remembers it.
CAN_CHANGE = HOLDS_NODES | {"PENDING", "REQUEUE_HOLD", "EXPEDITING"}


def reservation_of(raw_id: int) -> str:
    return f"{JOB_RESERVATION_PREFIX}{raw_id}"


def begin(cycle: Cycle, recovery: Recovery) -> None:
    details, earlier = cycle.snapshot.details, cycle.journal.placements.get(recovery.job_id)
    detail = details.get(recovery.job_id)
    if earlier and earlier.attempt == recovery.attempt:
        if earlier.phase not in ("reserve", "reserved") and recovery.phase == "requeue":
            _enter(cycle, earlier, "reserve")  # slurmctld has lost the requeue.
    elif detail and not recovery.hold:
        is_still_boosted = earlier is not None and detail.nice == boosted(earlier.nice)
        cycle.journal.placements[recovery.job_id] = Placement(
            attempt=recovery.attempt,
            parts=recovery.parts,
            uid=recovery.uid,
            sizes={raw_id: details[raw_id].size for raw_id in recovery.parts if raw_id in details},
            nice=earlier.nice if earlier and is_still_boosted else detail.nice,
            nodes=_nodes_to_keep(cycle, recovery),
            phase_at=cycle.now,
        )


def _nodes_to_keep(cycle: Cycle, recovery: Recovery) -> list[str]:
    """All its nodes or none. On 22.05 only backfill starts a job whose reservation has fewer nodes than it needs."""
    parts, snapshot = cycle.parts_of(recovery.parts), cycle.snapshot
    details = [snapshot.details[part.id.raw] for part in parts if part.id.raw in snapshot.details]
    # The site's own reservation keeps other jobs away already, and the job must stay in it.
    if any(detail.reservation not in ("", reservation_of(recovery.job_id)) for detail in details):
        return []
    # A job that could have taken the nodes by preempting this one could not take them from a reservation.
    if any(detail.partition in snapshot.preemptible for detail in details):
        return []
    # From inside our reservation, Slurm would let the job take cores that are reserved for others.
    if snapshot.has_core_reservation:
        return []
    held = {name for part in parts for name in part.nodes}
    # Reservations cannot overlap, so a node that two moving jobs share is kept for the first.
    others = [other for raw_id, other in cycle.journal.placements.items() if raw_id != recovery.job_id]
    is_free = held.isdisjoint(name for other in others for name in other.nodes)
    has_all = all(part.state in HOLDS_NODES for part in parts)
    return sorted(held) if has_all and is_free and not held <= cycle.open.keys() else []


def _enter(cycle: Cycle, placement: Placement, phase: PlacementPhase) -> None:
    if phase != placement.phase:
        placement.phase, placement.phase_at = phase, cycle.now


def _has_grown(cycle: Cycle, placement: Placement) -> bool:
    details = cycle.snapshot.details
    waiting = {part.id.raw for part in cycle.parts_of(placement.sizes) if part.state == "PENDING"}
    return not all(details[raw_id].size.fits_in(placement.sizes[raw_id]) for raw_id in waiting & details.keys())


def follow(cycle: Cycle, raw_id: int, placement: Placement) -> None:
    recovery = cycle.recoveries.get(raw_id)
    cycle.wake_in(WATCHFUL_S)
    if not recovery or not _is_still_due(cycle, recovery, placement):
        _undo(cycle, raw_id, placement)
        return
    _follow_reservation(cycle, recovery, placement)
    if recovery.phase in ("delayed", "pending") and placement.phase != "given":
        _give(cycle, recovery, placement)


def _is_still_due(cycle: Cycle, recovery: Recovery, placement: Placement) -> bool:
    if placement.phase in ("undo", "undone") or recovery.attempt != placement.attempt or recovery.hold:
        return False
    return recovery.outcome in ("moving", "requeued") and not _has_grown(cycle, placement)


def _has_left(recovery: Recovery, placement: Placement, inside: Collection[int]) -> bool:
    return placement.phase == "given" and recovery.job_id not in inside


def _is_in_the_way(cycle: Cycle, recovery: Recovery) -> bool:
    """Two jobs that each lack a node would keep their healthy ones from each other, so only the first keeps its own.

    A job that could not start even with a spare node keeps none.
    """
    detail = cycle.snapshot.details.get(recovery.job_id)
    if detail and detail.is_kept_back and _finds_no_nodes(cycle, recovery):
        return True
    waiting = [
        raw_id
        for raw_id, placement in cycle.journal.placements.items()
        if placement.nodes and (other := cycle.recoveries.get(raw_id)) and _finds_no_nodes(cycle, other)
    ]
    return recovery.job_id in waiting[1:]


def _finds_no_nodes(cycle: Cycle, recovery: Recovery) -> bool:
    return recovery.phase == "pending" and cycle.now - recovery.phase_at > _STARTS_WITHIN_S


def _follow_reservation(cycle: Cycle, recovery: Recovery, placement: Placement) -> None:
    name = reservation_of(recovery.job_id)
    inside = cycle.snapshot.reservations.get(name)
    waited_s = cycle.now - (recovery.stopped_at or placement.phase_at)
    if placement.phase == "reserve" and placement.nodes:
        minutes = math.ceil((cycle.limits.keep_nodes_s + _RESERVATION_SLACK_S) / 60)
        if cycle.was_tried(KeepNodes(name, tuple(placement.nodes), placement.uid, minutes)):
            _enter(cycle, placement, "reserved")
    elif inside is None:
        placement.nodes = []
    elif not placement.nodes or _has_left(recovery, placement, inside) or _is_in_the_way(cycle, recovery):
        placement.nodes = []
        cycle.do(DeleteReservation(name))
    elif waited_s > cycle.limits.keep_nodes_s and (recovery.phase == "pending" or waited_s > _RESERVATION_SLACK_S):
        placement.nodes = []
        cycle.do(DeleteReservation(name))
        summary = (
            f"job {recovery.label} has waited {format_duration(waited_s)}, so its healthy nodes may take "
            "other jobs; it stays at the head of the queue"
        )
        incident = next(incident for incident, other in cycle.journal.recoveries if other is recovery)
        cycle.tell("nodes_let_go", incident, summary, recovery.job_id, cause=recovery.cause, attempt=recovery.attempt)
    else:
        for stranger in cycle.parts_of(set(inside) - placement.parts.keys()):
            cycle.do(LeaveReservation(stranger))


def _give(cycle: Cycle, recovery: Recovery, placement: Placement) -> None:
    """Slurm accepts and ignores a Nice where an admin has set the priority, so only the command's success shows."""
    name = reservation_of(recovery.job_id)
    reservation = name if placement.nodes and name in cycle.snapshot.reservations else None
    nice = boosted(placement.nice) if cycle.snapshot.can_boost else placement.nice
    place = Place(tuple(placement.parts.items()), reservation, nice)
    is_hopeless = place in cycle.snapshot.refused and cycle.now - (recovery.stopped_at or 0) > _TRIES_FOR_S
    if place in cycle.snapshot.done or is_hopeless:
        _enter(cycle, placement, "given")
    else:
        cycle.do(place)


def _may_be_boosted(cycle: Cycle, job: JobStatus, placement: Placement) -> bool:
    """Jobs that have ended are not looked at closely, since they may be many and cannot be changed."""
    detail = cycle.snapshot.details.get(job.id.raw)
    return detail.nice == boosted(placement.nice) if detail else placement.phase != "undone"


def _undo(cycle: Cycle, raw_id: int, placement: Placement) -> None:
    """It is watched until slurmctld has saved that, or has forgotten the job."""
    with_boost = [job for job in cycle.parts_of(placement.parts) if _may_be_boosted(cycle, job, placement)]
    for job in with_boost:
        if job.state in CAN_CHANGE:
            cycle.do(SetNice(job, placement.nice))
    if has_reservation := reservation_of(raw_id) in cycle.snapshot.reservations:
        cycle.do(DeleteReservation(reservation_of(raw_id)))
    else:
        placement.nodes = []  # A boost on a job that has ended can last for minutes more, and keeps no node.
    _enter(cycle, placement, "undo" if with_boost or has_reservation else "undone")
    if placement.phase == "undone" and cycle.now - placement.phase_at >= SLURM_SAVES_S:
        del cycle.journal.placements[raw_id]
