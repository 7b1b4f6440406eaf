"""What the wrapper starts with: its options, its job and role as the environment shows them, and its error output."""

import contextlib
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slurm_power.job.api import FOLDER_VARIABLE, JOB_VARIABLE
from slurm_power.job.subreaper import PASSED_ON
from slurm_power.text import printable, quoted

# leader:   the one wrapper that talks to Slurm and the daemons
# follower: under srun, the wrapper of each task but the first
# nested:   inside another wrapper, so it only runs the command
# per_rank: started by mpirun or torchrun for each rank; it cannot find its peers, so it only runs the command
Role = Literal["leader", "follower", "nested", "per_rank"]
_FIRST_SPECIAL_STEP = 0xFFFF_FFF0  # such as salloc's interactive one

HANG_AFTER_S = 300.0  # The stacks are saved before NCCL's own timeout, which comes after ten minutes.
MAX_RESTARTS = 50
POLL_EVERY_S = 60.0


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 12 else None


@dataclass(frozen=True)
class Component:
    """A part of a heterogeneous job, or the whole of any other."""

    nodes: int
    gpus_per_node: int | None = None  # only where a step must ask for GPUs to see all of the job's
    het_group: int | None = None


@dataclass(frozen=True, kw_only=True)
class JobEnvironment:
    """What the environment's variables say of the job, and of this wrapper's part in it."""

    role: Role = "leader"
    job_id: int | None = None  # Slurm's raw id
    label: str = ""  # as squeue shows it
    cluster: str = ""
    uid: int = 0  # as Slurm has it, which a container may hide
    array_size: int = 0
    attempt: int = 0
    step: int | None = None
    launch: str = ""  # tells this srun from one that had its step's number in another attempt
    task: int = 0
    tasks: int = 1  # wrappers that run this command together
    node: str = ""  # empty in salloc's shell, which may be on no node of the job
    components: tuple[Component, ...] = (Component(nodes=1),)
    het_ids: tuple[int, ...] = ()  # the raw ids of a heterogeneous job's components
    has_gpus: bool | None = None  # None outside Slurm

    @property
    def nodes(self) -> int:
        return sum(component.nodes for component in self.components)


def has_gpus(environment: Mapping[str, str]) -> bool | None:
    if "SLURM_JOB_ID" not in environment:
        return None
    names = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE")
    return any(map(environment.get, names))


def _role(environment: Mapping[str, str], task: int) -> Role:
    if environment.get(FOLDER_VARIABLE) and environment.get(JOB_VARIABLE, "") == environment.get("SLURM_JOB_ID", ""):
        return "nested"
    size = "WORLD_SIZE" if "TORCHELASTIC_RUN_ID" in environment else "OMPI_COMM_WORLD_SIZE"
    if (_number(environment, size) or 1) > 1:
        return "per_rank"
    return "follower" if task else "leader"


def _component(environment: Mapping[str, str], het_group: int | None) -> Component:
    suffix = "" if het_group is None else f"_HET_GROUP_{het_group}"

    def numbers(name: str, pattern: str = r"^[0-9]{1,9}$") -> list[int]:
        return list(map(int, re.findall(pattern, environment.get(f"SLURM_{name}{suffix}", ""))))

    gpus = None
    if per_task := sum(numbers("GPUS_PER_TASK", r"(?:^|[:,])([0-9]{1,9})(?=,|$)")):  # like a100:2
        tasks = numbers("TASKS_PER_NODE", r"(?:^|,)([0-9]{1,9})")  # like 4(x2),3
        # Where nodes differ, a step that asks for the most fails. One that asked for fewer could miss the busy GPU.
        gpus = max([*numbers("GPUS_ON_NODE"), per_task * max(tasks, default=1)])
    return Component(sum(numbers("JOB_NUM_NODES")) or 1, gpus, het_group)


def read_environment(environment: Mapping[str, str]) -> JobEnvironment:
    def number(name: str) -> int | None:
        return _number(environment, f"SLURM_{name}")

    job_id, step = number("JOB_ID"), number("STEP_ID")
    if job_id is None:
        return JobEnvironment(role=_role(environment, 0))
    if step is None or step >= _FIRST_SPECIAL_STEP:
        step, task, tasks = None, 0, 1
    else:
        task, tasks = number("PROCID") or 0, number("STEP_NUM_TASKS") or 1
    array_id, array_task = number("ARRAY_JOB_ID"), number("ARRAY_TASK_ID")
    # A job that a heterogeneous one has submitted inherits that one's variables.
    is_het = number("JOB_ID_HET_GROUP_0") == job_id
    groups = range(number("HET_SIZE") or 1) if is_het else [None]
    return JobEnvironment(
        role=_role(environment, task),
        job_id=job_id,
        label=f"{array_id}_{array_task}" if array_id and array_task is not None else str(job_id),
        cluster=environment.get("SLURM_CLUSTER_NAME", ""),
        uid=number("JOB_UID") or os.getuid(),
        array_size=number("ARRAY_TASK_COUNT") or 0,
        attempt=number("RESTART_COUNT") or 0,
        step=step,
        launch=f"{environment.get('SLURM_SRUN_COMM_HOST')}:{environment.get('SLURM_SRUN_COMM_PORT')}",
        task=task,
        tasks=tasks,
        node=environment.get("SLURMD_NODENAME", ""),
        components=tuple(_component(environment, group) for group in groups),
        het_ids=tuple(filter(None, (number(f"JOB_ID_HET_GROUP_{group}") for group in groups))),
        has_gpus=has_gpus(environment),
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    folder: Path | None = None
    config: Path | None = None
    margin_s: float | None = None
    checkpoint_every_s: float | None = None  # Zero is never.
    hang_after_s: float = HANG_AFTER_S  # Zero is never.
    ends_hangs: bool = False  # Only the user knows that the job is never quiet for so long when healthy.
    max_restarts: int = MAX_RESTARTS
    poll_every_s: float = POLL_EVERY_S
    signal: int | None = None
    resumes: bool = False
    stays_on_drain: bool = False
    is_quiet: bool = False


def parse_signal(text: str) -> int:
    name = text.strip().upper().removeprefix("SIG")
    number = int(name) if name.isdecimal() else signal.Signals.__members__.get(f"SIG{name}")
    if number not in PASSED_ON:
        raise ValueError(f"{quoted(text)} is not a signal that a program can be asked with; write it like USR1")
    return int(number)


def log(text: str) -> None:
    """In one write, so that it is not torn by the command's own output. A closed stream is no reason to stop."""
    with contextlib.suppress(OSError):
        os.write(2, f"slurm-power: {printable(text)}\n".encode(errors="replace"))
