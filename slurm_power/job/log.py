"""Writes the wrapper's own lines to the job's error output."""

import contextlib
import os

from slurm_power.text import printable


def log(text: str) -> None:
    """In one write, so that it is not torn by the command's own output. A closed stream is no reason to stop."""
    with contextlib.suppress(OSError):
        os.write(2, f"slurm-power: {printable(text)}\n".encode(errors="replace"))
