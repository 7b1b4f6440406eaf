"""Runs a program with no shell, a deadline, and a limit on the output that is kept."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from slurm_power.text import printable

_MAX_OUTPUT_BYTES = 16_384
_POLL_S = 0.2
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class ProgramResult(NamedTuple):
    status: int | None  # None if it did not start, or did not end in time
    how: str
    output: str = ""  # the last of stdout and stderr
    is_timeout: bool = False

    @property
    def summary(self) -> str:
        tail = " ".join(self.output.split())[-300:]
        return printable(f"{self.how}: {tail}" if tail else self.how)


def inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _SYSTEMD_VARIABLES}


class Program:
    def __init__(self, argv: Sequence[str], node: str, /, **variables: str) -> None:
        self._argv = argv
        self._variables = {"SLURMD_NODENAME": node, **variables}
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, timeout_s: float, *, wait_until_dead: bool = True) -> ProgramResult:
        """With `wait_until_dead`, a process that cannot be killed blocks its caller, so that none pile up."""
        name, deadline_s = self._argv[0], time.monotonic() + timeout_s
        try:
            child = self._child = subprocess.Popen(
                self._argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=inherited_variables() | self._variables,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            return ProgramResult(None, f"cannot run {name}: {error.strerror}")
        assert child.stdout
        try:
            with child.stdout as pipe:  # Closed sooner, SIGPIPE could turn a timeout into a failure.
                output = _read(child, pipe.fileno(), deadline_s).decode(errors="replace")
                status = child.wait(max(0, deadline_s - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(None if wait_until_dead else 1)
            return ProgramResult(None, f"{name} did not end in {timeout_s:g} s", output, is_timeout=True)
        how = f"exited with {status}" if status >= 0 else f"was killed by signal {-status}"
        return ProgramResult(status, f"{name} {how}", output)

    def kill(self) -> None:
        # Only while it has not been waited for, since after that its id may be another's.
        if (child := self._child) and child.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)


def _read(child: subprocess.Popen[bytes], pipe: int, deadline_s: float) -> bytes:
    output, poller = b"", select.poll()
    poller.register(pipe, select.POLLIN)
    while (left_s := deadline_s - time.monotonic()) > 0:
        if poller.poll(1000 * min(left_s, _POLL_S)):
            if not (chunk := os.read(pipe, 65_536)):
                break
            output = (output + chunk)[-_MAX_OUTPUT_BYTES:]
        elif child.poll() is not None:  # Something that it left running has the pipe.
            break
    return output
