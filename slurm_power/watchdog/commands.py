"""What the watchdog can ask of Slurm. `apply` carries these out. All but Reboot may be repeated without harm."""

from typing import get_args

from msgspec import Struct

from slurm_power.slurm.records import Job


class Drain(Struct, frozen=True):
    node: str
    reason: str


class SetDown(Struct, frozen=True):
    node: str
    reason: str


class ResumeNode(Struct, frozen=True):
    node: str


class Reboot(Struct, frozen=True):
    node: str


class Requeue(Struct, frozen=True):
    job: Job
    is_held: bool = False


class UndoRequeue(Struct, frozen=True):
    """Cancel a failed job that we have just requeued."""

    label: str


class Hold(Struct, frozen=True):
    """Hold a job in the way that its user may undo."""

    job: Job


class HoldArray(Struct, frozen=True):
    array_id: int


class ClearDelay(Struct, frozen=True):
    """Let a requeued job start now, and not after Slurm's delay of two minutes."""

    job: Job


class Postpone(Struct, frozen=True):
    """Keep a requeued job from starting for as long as Slurm's own delay would."""

    job: Job


class Notify(Struct, frozen=True):
    """Write a line to a job's error output."""

    job_id: int
    text: str


class ReserveNodes(Struct, frozen=True):
    reservation: str
    nodes: tuple[str, ...]
    uid: int
    minutes: int


class Boost(Struct, frozen=True):
    """Put a pending job in its reservation and at the head of the queue."""

    parts: tuple[tuple[int, str], ...]  # each with its raw id, and the id that squeue shows
    reservation: str | None
    nice: int


class SetNice(Struct, frozen=True):
    job: Job
    nice: int


class LeaveReservation(Struct, frozen=True):
    job: Job


class DeleteReservation(Struct, frozen=True):
    """Take any jobs out of a reservation, and delete it."""

    reservation: str


class RecheckDependents(Struct, frozen=True):
    """Make Slurm look again at the dependencies that it gave up on when these jobs failed."""

    ids: tuple[str, ...]


class CancelAndRequeue(Struct, frozen=True):
    """Requeue jobs a second time, while their dependents wait for something else. See jobs/slurm_workarounds.py."""

    requeues: tuple[Requeue, ...]
    dependents: tuple[tuple[int, str], ...]  # each by raw id, with the job that it waits for
    downs: tuple[SetDown, ...] = ()  # sent between the two steps, for the nodes on which the jobs are COMPLETING


class RestoreDependencies(Struct, frozen=True):
    dependencies: tuple[tuple[int, str], ...]  # by raw id


# In the order in which a cycle sends them. A reservation must exist before its nodes come free, a second requeue may
# have to begin before DOWN, and an old boost or reservation must have ended before its job can start.
Command = (
    Drain
    | SetNice
    | LeaveReservation
    | DeleteReservation
    | ReserveNodes
    | Requeue
    | Hold
    | HoldArray
    | UndoRequeue
    | Postpone
    | CancelAndRequeue
    | SetDown
    | RestoreDependencies
    | RecheckDependents
    | Boost
    | ClearDelay
    | Notify
    | ResumeNode
    | Reboot
)
ORDER = get_args(Command)
