"""What the watchdog can ask of Slurm. Each may be repeated without harm, but for a reboot."""

from dataclasses import dataclass
from typing import get_args

from slurm_power.slurm.records import JobStatus

Parts = tuple[tuple[int, str], ...]  # each with its raw id, and the id that squeue shows


@dataclass(frozen=True)
class Drain:
    node: str
    reason: str


@dataclass(frozen=True)
class KeepNodes:
    reservation: str
    nodes: tuple[str, ...]
    uid: int
    minutes: int


@dataclass(frozen=True)
class Requeue:
    job: JobStatus
    is_held: bool = False


@dataclass(frozen=True)
class Hold:
    """In the way that the job's user may undo."""

    job: JobStatus


@dataclass(frozen=True)
class HoldArray:
    array_id: int


@dataclass(frozen=True)
class UndoRequeue:
    """Cancel a job that had failed, and that waits again."""

    label: str


@dataclass(frozen=True)
class Postpone:
    """Keep a requeued job from starting for as long as Slurm's own delay would."""

    job: JobStatus


@dataclass(frozen=True)
class SetDown:
    node: str
    reason: str


@dataclass(frozen=True)
class Renew:
    """Cancel requeued jobs and requeue them at once, while their dependents wait for something else."""

    requeues: tuple[Requeue, ...]
    dependents: tuple[tuple[int, str], ...]  # each by raw id, with the job that it waits for
    between: tuple[SetDown, ...] = ()  # for the nodes on which they are still COMPLETING


@dataclass(frozen=True)
class RestoreDependencies:
    dependencies: tuple[tuple[int, str], ...]  # by raw id


@dataclass(frozen=True)
class ReviveDependents:
    ids: tuple[str, ...]  # by which other jobs depend on one that had failed


@dataclass(frozen=True)
class Place:
    """Put a pending job in its reservation and at the head of the queue."""

    jobs: Parts
    reservation: str | None
    nice: int


@dataclass(frozen=True)
class ClearDelay:
    job: JobStatus


@dataclass(frozen=True)
class SetNice:
    job: JobStatus
    nice: int


@dataclass(frozen=True)
class LeaveReservation:
    job: JobStatus


@dataclass(frozen=True)
class DeleteReservation:
    """Whatever jobs are in it are taken out first."""

    reservation: str


@dataclass(frozen=True)
class Notify:
    job_id: int
    text: str


@dataclass(frozen=True)
class Return:
    node: str


@dataclass(frozen=True)
class Reboot:
    node: str


# In their order within a cycle. A reservation must exist before its nodes come free, a renewal may have to begin
# before DOWN, and a favour must have ended before its job can start.
Command = (
    Drain
    | SetNice
    | LeaveReservation
    | DeleteReservation
    | KeepNodes
    | Requeue
    | Hold
    | HoldArray
    | UndoRequeue
    | Postpone
    | Renew
    | SetDown
    | RestoreDependencies
    | ReviveDependents
    | Place
    | ClearDelay
    | Notify
    | Return
    | Reboot
)
ORDER = get_args(Command)
