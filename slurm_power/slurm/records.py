"""Slurm's jobs, nodes and settings, in a form that is the same on every release."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slurm_power.errors import SlurmPowerError
from slurm_power.text import quoted

# States in which a job holds nodes and has not begun to give them up.
HOLDS_NODES = frozenset({"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING"})
CRASHED = frozenset({"FAILED", "NODE_FAIL"})
RAN = frozenset({"COMPLETED", "FAILED", "TIMEOUT", "CANCELLED", "OUT_OF_MEMORY"})  # It was not cut short by Slurm.
STARTED = HOLDS_NODES | CRASHED | {"COMPLETING"}  # the states in which a node's fault can concern a job
# Slurm lets nobody change a job that has ended, but its user may requeue it for as long as Slurm remembers it.
CAN_CHANGE = HOLDS_NODES | {"PENDING", "REQUEUE_HOLD", "EXPEDITING"}
# slurmctld saves its state up to 5 s late, and writing it takes time too. Until then a crash can undo a change.
SLURM_SAVES_S = 15
REQUEUE_FIXED_IN = (23, 11)  # Before this release, marking a node DOWN can leave a requeue unfinished.
# The watchdog puts a requeued job first by lowering its Nice by this much.
BOOST = 1_000_000_000
# The job-submit filter must recognize a boost by its value alone, so every boost lies this close to -BOOST.
BOOST_SPREAD = 1_000_000
_NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalpha())
_WAITS_FOR_A_LIMIT = ("JobArrayTaskLimit", "QOS", "Assoc", "Max", "Licenses", "Dependency", "Partition")


class SlurmError(SlurmPowerError):
    """Any failure of a request to Slurm."""


def boosted(own_nice: int) -> int:
    """The Nice of a boosted job. A job that an admin has put further ahead than any boost stays there."""
    return min(own_nice, max(-BOOST_SPREAD, min(own_nice, BOOST_SPREAD)) - BOOST)


def check_job_label(text: str) -> str:
    """A job's id as its user knows it."""
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", text.strip()):
        raise ValueError(f"{quoted(text)} is not a job id; write it like 1234, 1234_7 or 1234+0")
    return text.strip()


def name_stem(name: str) -> str:
    """The letters of a job's name: `sweep-lr0.01-seed3` and `sweep-lr0.1-seed4` are the same experiment."""
    letters = name.encode("utf-8", "replace").translate(None, _NOT_LETTERS).decode()
    return (letters or name)[:40].lower()


@dataclass(frozen=True, kw_only=True)
class JobId:
    """Slurm's raw id, which is all that a node's prolog gets, and the array or het job that it is part of."""

    raw: int
    array_id: int | None = None
    array_task: int | None = None
    het_id: int | None = None
    het_offset: int | None = None

    @property
    def array_or_raw(self) -> int:
        """The same for all tasks of an array, and different for any other job."""
        return self.array_id or self.raw

    def __str__(self) -> str:
        """The id as squeue shows it. The raw id of an array's last task would mean the whole array."""
        if self.array_id and self.array_task is not None:
            return f"{self.array_id}_{self.array_task}"
        return f"{self.het_id}+{self.het_offset or 0}" if self.het_id else str(self.raw)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One job's state. Times are seconds since the epoch, and None where Slurm has none."""

    id: JobId
    state: str
    attempt: int = 0  # Slurm's count of restarts
    uid: int = 0
    qos: str = ""
    nodes: tuple[str, ...] = ()
    can_requeue: bool = True
    submitted_at: float | None = None  # A requeue renews it.
    eligible_at: float | None = None  # None while it waits for a dependency
    started_at: float | None = None  # None while it waits
    ends_at: float | None = None  # when it ended, or when its time limit comes
    preempted_at: float | None = None
    name: str = ""  # It is its user's own text, so it is read only by the calls that say so.

    @property
    def whole_label(self) -> str:
        """The id by which to requeue it. A heterogeneous job requeues only as a whole, through its leader."""
        return str(self.id.het_id or self.id)

    def is_on(self, node: str) -> bool:
        """Whether it holds the node, or is still ending there."""
        return node in self.nodes and (self.state in HOLDS_NODES or self.state == "COMPLETING")


class Needs(NamedTuple):
    """The parts of a request that decide how many nodes it takes. 0 means that the request leaves it open."""

    tasks: int = 1
    cpus: int = 1
    gpus: int = 0  # however many nodes it gets
    max_nodes: int = 0
    least_node_cpus: int = 1
    spare_cores: int = 0  # that it leaves to the system on each node
    threads_per_core: int = 0
    tasks_per_node: int = 0
    tasks_per_socket: int = 0
    tasks_per_core: int = 0
    gpus_per_node: int = 0
    shards_per_node: int = 0
    gpus_per_task: int = 0
    cpus_per_gpu: int = 0
    memory_per_cpu_mb: int = 0
    memory_per_gpu_mb: int = 0


@dataclass(frozen=True, kw_only=True)
class JobRequest(Job):
    """A job together with what it asks for. Only `squeue --json` shows this, which is slow on a long queue."""

    partitions: tuple[str, ...]
    gpus: int
    time_limit_s: int | None
    priority: int
    ended_at: float | None = None  # None unless it has run and ended
    waiting_tasks: tuple[range, ...] = ()  # the array tasks that share this record
    max_tasks: int | None = None  # how many tasks its array may run at once
    whole_nodes: int = 0  # how many nodes it wants to itself
    most_gpus: int = 0  # set if its range of nodes could give it more than `gpus`
    shards: int = 0
    needs: Needs | None = None  # set while it waits, if its GPUs depend on its number of nodes
    launched_tasks: int = 0  # its --ntasks
    has_hidden_gpus: bool = False  # Its request is one that Slurm does not show.
    reason: str = ""  # Slurm's word for why it waits

    @property
    def tasks(self) -> int:
        """How many jobs of this record could run at once."""
        return min(sum(map(len, self.waiting_tasks)), self.max_tasks or 2**32) if self.waiting_tasks else 1


class JobSize(NamedTuple):
    nodes: int = 0
    cpus: int = 0
    gpu_request: str = ""  # as Slurm shows it; empty also where only --ntasks-per-gpu or --exclusive brings GPUs

    def fits_in(self, other: "JobSize") -> bool:
        return self.nodes <= other.nodes and self.cpus <= other.cpus and self.gpu_request == other.gpu_request


@dataclass(frozen=True, kw_only=True)
class JobDetail:
    """The fields of a job that must be read one job at a time, because `reason` can hold free text."""

    nice: int = 0
    reservation: str = ""
    partition: str = ""
    size: JobSize = JobSize()  # noqa: RUF009 (it is immutable)
    has_no_priority: bool = False  # It is held, or an admin has suspended it.
    started_at: float | None = None
    ended_at: float | None = None
    exit: tuple[int, int] = (0, 0)  # the script's status and signal
    has_unanswered_launch: bool = False  # srun could not connect to a node, or got no answer from it
    could_not_connect: bool = False  # If srun could not connect, the order to end the job is lost too.
    batch_host: str = ""
    reason: str = ""

    @property
    def has_crashed(self) -> bool:
        """While a job is COMPLETING, only its reason tells a crash from an end or a cancellation."""
        return self.reason.startswith(("NonZeroExitCode", "RaisedSignal", "JobLaunchFailure"))

    @property
    def is_launching(self) -> bool:
        """It stays so while a job whose launch has timed out is COMPLETING."""
        return self.reason == "Prolog"

    @property
    def is_held(self) -> bool:
        return "held" in self.reason.lower()

    @property
    def is_held_by_admin(self) -> bool:
        return self.reason == "JobHeldAdmin"

    @property
    def is_kept_back(self) -> bool:
        """It waits for something other than nodes, such as its array's throttle or a limit of its QOS."""
        return self.reason.startswith(_WAITS_FOR_A_LIMIT)

    @property
    def is_held_for_failed_launch(self) -> bool:
        return self.reason.replace("_", " ") == "launch failed requeued held"


@dataclass(frozen=True)
class Node:
    name: str
    states: frozenset[str]
    reason: str
    partitions: tuple[str, ...]
    gpus: int
    shards: int = 0

    @property
    def is_drained(self) -> bool:
        return "DRAIN" in self.states


class Settings(NamedTuple):
    """The settings that decide who may read and change what."""

    slurm_uid: int
    private_data: frozenset[str]


class SlurmConfig(NamedTuple):
    """One reading of `scontrol show config`."""

    values: Mapping[str, str]

    def get(self, name: str) -> str:
        return self.values.get(name, "")

    def number(self, name: str) -> int:
        if not (found := re.match(r"\d+", self.get(name))):
            raise SlurmError(f"`scontrol show config` has no {name}; report it with `sinfo -V`")
        return int(found[0])

    @property
    def prolog_makes_container(self) -> bool:
        return "contain" in self.get("PrologFlags").lower()
