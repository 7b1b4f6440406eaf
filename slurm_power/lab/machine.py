"""Finds the programs that a lab needs on this machine, and installs those that are missing."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from slurm_power.errors import SlurmPowerError

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "scontrol")
_HEADER = "slurm/spank.h"


def search_path() -> str:
    """The lab's PATH: our own folder first, so that jobs find `slurm-power`, and /usr/sbin for Slurm's daemons."""
    folders = [str(Path(sys.executable).parent), *os.environ.get("PATH", os.defpath).split(":"), "/usr/sbin"]
    return ":".join(dict.fromkeys(filter(None, folders)))


def typed_command() -> str:
    """What the user must type to run us. After `make demo`, we are in a folder that is not on their PATH."""
    ours = Path(sys.executable).with_name("slurm-power")
    return "slurm-power" if shutil.which("slurm-power") or not ours.exists() else shlex.quote(str(ours))


def find(program: str) -> str | None:
    return shutil.which(program, path=search_path())


class MachineError(SlurmPowerError):
    """This machine cannot run a lab."""


def _has_header(compiler: list[str]) -> bool:
    argv = [*compiler, *shlex.split(os.environ.get("CFLAGS", "")), "-E", "-"]
    source, environment = f"#include <{_HEADER}>".encode(), os.environ | {"PATH": search_path()}
    return not subprocess.run(argv, input=source, env=environment, capture_output=True).returncode


def check_machine() -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    missing = [program for program in (*_PROGRAMS, compiler[0]) if not find(program)]
    if not missing and not _has_header(compiler):
        missing = [f"{_HEADER} (CFLAGS=-I/its/folder finds one that is elsewhere)"]
    if missing:
        raise MachineError(
            f"the lab runs a real Slurm, and this machine lacks {', '.join(missing)}. It needs Linux, Slurm 22.05 "
            "or later with its headers, MUNGE and a C compiler. On Debian or Ubuntu, `slurm-power demo --install` "
            "installs them: slurmctld slurmd slurm-client libslurm-dev munge gcc libc6-dev"
        )


def install_packages() -> None:
    script = Path(__file__).with_name("install-packages.sh")
    if subprocess.run(["/bin/sh", script], env=os.environ | {"PYTHON": sys.executable}).returncode:
        raise MachineError("the lab's packages are not installed; see above")
