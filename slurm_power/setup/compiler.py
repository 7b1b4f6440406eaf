"""Builds a shared library from one C file."""

import os
import shlex
import subprocess
from pathlib import Path

from slurm_power.errors import SlurmPowerError


def build_library(source: Path, library: Path, *flags: str) -> None:
    """Compile one C file into a shared library."""
    compiler = shlex.split(os.environ.get("CC") or "cc") + shlex.split(os.environ.get("CFLAGS", ""))
    # Renamed into place, since a library that is rewritten while loaded crashes its process.
    draft = library.with_name(f".{library.name}.new")
    argv = [*compiler, "-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-o", str(draft), str(source), *flags]
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=120)
    except OSError as error:
        raise SlurmPowerError(f"cannot run {compiler[0]}: {error.strerror}; install gcc, or set CC") from None
    if done.returncode:
        hint = "the compiler said"
        if "spank.h" in done.stderr:
            hint = "install Slurm's headers (libslurm-dev, slurm-devel), or set CFLAGS=-I/their/folder"
        raise SlurmPowerError(f"cannot compile {source.name}; {hint}:\n{done.stderr.strip()[:2000]}")
    draft.chmod(0o755)
    draft.replace(library)
