"""What we know of Slurm's jobs and nodes, the same on every release."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from slurm_power.text import quoted

# States in which a job holds nodes and has not begun to give them up.
HOLDS_NODES = frozenset({"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING"})
CRASHED = frozenset({"FAILED", "NODE_FAIL"})
RAN = frozenset({"COMPLETED", "FAILED", "TIMEOUT", "CANCELLED", "OUT_OF_MEMORY"})  # to an end of its own making
STARTED = HOLDS_NODES | CRASHED | {"COMPLETING"}  # those in which a node's fault can concern it
# slurmctld saves its state up to 5 s late, and writing that takes time too. Until then a crash can undo a change.
SLURM_SAVES_S = 15
REQUEUE_FIXED_IN = (23, 11)  # Until then, DOWN can leave a requeue unfinished.
_NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalpha())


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

    def __str__(self) -> str:
        """The id as squeue shows it. The raw id of an array's last task would mean the whole array."""
        if self.array_id and self.array_task is not None:
            return f"{self.array_id}_{self.array_task}"
        return f"{self.het_id}+{self.het_offset or 0}" if self.het_id else str(self.raw)


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """The part of a job that is cheap to ask for and that its user cannot forge."""

    id: JobId
    state: str
    attempt: int
    uid: int
    qos: str
    nodes: tuple[str, ...]
    can_requeue: bool
    eligible_at: float | None

    def is_on(self, node: str) -> bool:
        """Whether it holds the node, or is still ending there."""
        return node in self.nodes and (self.state in HOLDS_NODES or self.state == "COMPLETING")


class Needs(NamedTuple):
    """All in a request that bears on how many nodes it takes. 0 is for what it leaves open."""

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
class Job:
    """A job's request. `name` is the user's own text."""

    id: JobId
    name: str
    state: str
    partitions: tuple[str, ...]
    gpus: int
    time_limit_s: int | None
    submitted_at: float | None
    eligible_at: float | None
    started_at: float | None
    priority: int
    ended_at: float | None = None  # None unless it has run and ended
    uid: int = 0
    qos: str = ""
    waiting_tasks: tuple[range, ...] = ()  # of an array, those that share this record
    max_tasks: int | None = None  # that its array may run at once
    whole_nodes: int = 0  # that it wants to itself
    most_gpus: int = 0  # if its range of nodes could give it more than `gpus`
    shards: int = 0
    needs: Needs | None = None  # while it waits, if its GPUs go by its number of nodes
    launched_tasks: int = 0  # its --ntasks
    has_hidden_gpus: bool = False  # Its request is one that Slurm does not show.
    reason: str = ""  # Slurm's word for why it waits

    @property
    def tasks(self) -> int:
        """How many jobs of this record could run at once."""
        return min(sum(map(len, self.waiting_tasks)), self.max_tasks or 2**32) if self.waiting_tasks else 1


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What we need of `scontrol show config`."""

    slurm_uid: int
    private_data: frozenset[str]
