"""Runs a fence's program, and leaves nothing of it running."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import IO, NamedTuple

from slurm_power.fence.error import FenceCalledOffError, FenceError

_MAX_OUTPUT_BYTES = 65_536
_POLL_S = 0.02
# With these, the program could speak to systemd in the daemon's name.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Result(NamedTuple):
    status: int | None  # None if it did not end in time
    output: str  # its end, with stderr


def _has_ended(child: subprocess.Popen[bytes]) -> bool:
    """It is not reaped, so that its id still names its process group."""
    return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _collect(
    child: subprocess.Popen[bytes], pipe: IO[bytes], deadline_s: float, called_off: threading.Event | None
) -> tuple[bool, bytes]:
    """The pipe's end is no sign, since a process that the program left behind may keep it open."""
    os.set_blocking(pipe.fileno(), False)
    output = b""
    while True:
        has_ended = _has_ended(child)
        chunk = pipe.read(_MAX_OUTPUT_BYTES) or b""
        output = (output + chunk)[-_MAX_OUTPUT_BYTES:]
        if has_ended or time.monotonic() > deadline_s or (called_off and called_off.is_set()):
            return has_ended, output
        if not chunk:
            time.sleep(_POLL_S)


def run_program(
    argv: Sequence[str], deadline_s: float, given: bytes = b"", called_off: threading.Event | None = None
) -> Result:
    """`given` is its standard input, which is held in memory alone. The deadline is on the monotonic clock."""
    try:
        with open(os.memfd_create("fence-input"), "w+b", buffering=0) as standard_input:
            standard_input.write(given)
            standard_input.seek(0)
            child = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=standard_input,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={key: value for key, value in os.environ.items() if key not in _SYSTEMD_VARIABLES},
                cwd="/",
                start_new_session=True,
            )
    except OSError as error:
        raise FenceError(f"cannot run {argv[0]}: {error.strerror}; install it on every controller") from None
    assert child.stdout
    with child.stdout as pipe:
        try:
            has_ended, output = _collect(child, pipe, deadline_s, called_off)
        finally:
            # Whatever lived on could cut the power later, when the node has been mended and runs other jobs.
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
    if not has_ended:  # It may be stuck where even SIGKILL must wait.
        threading.Thread(target=child.wait, name="fence-reaper", daemon=True).start()
        if called_off and called_off.is_set():
            raise FenceCalledOffError
    return Result(child.wait() if has_ended else None, output.decode(errors="replace"))
