"""The options of `slurm-power run`."""

import signal
from dataclasses import dataclass
from pathlib import Path

from slurm_power.job.subreaper import PASSED_ON
from slurm_power.text import quoted

HANG_AFTER_S = 300.0  # The stacks are saved before NCCL's own timeout, which comes after ten minutes.
MAX_RESTARTS = 50
POLL_EVERY_S = 60.0


@dataclass(frozen=True, kw_only=True)
class Options:
    folder: Path | None = None
    config: Path | None = None
    margin_s: float | None = None
    checkpoint_every_s: float | None = None  # Zero is never.
    hang_after_s: float = HANG_AFTER_S  # Zero is never.
    ends_hangs: bool = False  # Only the user knows that the job is never so long quiet when it is well.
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
