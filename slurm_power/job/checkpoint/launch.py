"""Where this process comes from: its rank, its host and its Slurm job."""

from __future__ import annotations

import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from slurm_power.job.checkpoint.errors import CheckpointError

# torchrun's come first, since it runs under srun. SLURM_NTASKS would mislead: the batch script has it too.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_KEY_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")


class Launch(NamedTuple):
    host: str
    pid: int
    job: str  # empty outside Slurm
    restarts: int
    pid_space: str

    def describe(self) -> str:
        job = f"job {self.job.partition('@')[0]}, " if self.job else ""
        return f"{job}process {self.pid} on {self.host}"

    def has_died(self) -> bool:
        """False where that cannot be seen from here."""
        if not self.pid_space or self.pid_space != _pid_space():
            return False
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


def this_launch() -> Launch:
    job = os.environ.get("SLURM_JOB_ID", "")
    if job:
        job += "@" + os.environ.get("SLURM_CLUSTER_NAME", "")
    return Launch(socket.gethostname(), os.getpid(), job, _number("SLURM_RESTART_COUNT"), _pid_space())


def launch_key() -> str:
    """The same for all ranks of one step, and different after a requeue."""
    return "-".join(re.sub(r"\W", "", os.environ.get(name, "0")) for name in _KEY_VARIABLES)


def rank_and_ranks() -> tuple[int, int]:
    for rank, ranks in _RANK_VARIABLES:
        if os.environ.get(rank) and os.environ.get(ranks):
            return _number(rank), _number(ranks)
    return 0, 1


def _number(variable: str) -> int:
    text = os.environ.get(variable) or "0"
    try:
        return int(text)
    except ValueError:
        raise CheckpointError(f"{variable} is {text!r}; set it to a whole number, or unset it") from None


def _pid_space() -> str:
    """The same only for processes that see the same pids. Containers and hosts may share a name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
