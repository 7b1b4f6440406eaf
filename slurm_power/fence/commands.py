"""Switches a node off by running a program: a ClusterLabs fence agent, or the site's own commands."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import IO, NamedTuple

from slurm_power.config.fence import AgentFence, CommandFence
from slurm_power.errors import SlurmPowerError
from slurm_power.meters.credentials import read_secret

_MAX_OUTPUT_BYTES = 65_536
_OUTPUT_POLL_S = 0.02
# With these, the program could notify systemd in the daemon's name.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_STATUS_POLL_S = 0.5
_MAX_SHOWN_CHARACTERS = 200
_AGENT_STATUS_OFF = 2


class _ProgramResult(NamedTuple):
    status: int | None  # None if it did not end in time
    output: str  # the end of stdout and stderr together


def _has_ended(child: subprocess.Popen[bytes]) -> bool:
    """This does not reap the child, so its pid still names its process group."""
    return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _read_until_exit(
    child: subprocess.Popen[bytes], pipe: IO[bytes], deadline_s: float, cancelled: threading.Event | None
) -> tuple[bool, bytes]:
    """Return whether it exited, and its output. The pipe may stay open longer, held by a process that it left."""
    os.set_blocking(pipe.fileno(), False)
    output = b""
    while True:
        has_ended = _has_ended(child)
        chunk = pipe.read(_MAX_OUTPUT_BYTES) or b""
        output = (output + chunk)[-_MAX_OUTPUT_BYTES:]
        if has_ended or time.monotonic() > deadline_s or (cancelled and cancelled.is_set()):
            return has_ended, output
        if not chunk:
            time.sleep(_OUTPUT_POLL_S)


def _run_program(
    argv: Sequence[str], deadline_s: float, stdin: bytes = b"", cancelled: threading.Event | None = None
) -> _ProgramResult:
    """Leave nothing of it running. `stdin` may hold secrets, so it stays in memory. The deadline is monotonic."""
    try:
        with open(os.memfd_create("fence-input"), "w+b", buffering=0) as standard_input:
            standard_input.write(stdin)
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
        raise SlurmPowerError(f"cannot run {argv[0]}: {error.strerror}; install it on every controller") from None
    assert child.stdout
    with child.stdout as pipe:
        try:
            has_ended, output = _read_until_exit(child, pipe, deadline_s, cancelled)
        finally:
            # Whatever lived on could cut the power later, when the node has been repaired and runs other jobs.
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
    if not has_ended:  # It may be stuck where even SIGKILL must wait.
        threading.Thread(target=child.wait, name="fence-reaper", daemon=True).start()
        if cancelled and cancelled.is_set():
            raise SlurmPowerError("it was called off")
    return _ProgramResult(child.wait() if has_ended else None, output.decode(errors="replace"))


class _ProgramSwitch(ABC):
    def __init__(self, timeout_s: float, cancelled: threading.Event) -> None:
        self._cancelled = cancelled
        self._timeout_s = timeout_s
        self._deadline_s = time.monotonic() + timeout_s
        self._secrets: list[str] = []

    @abstractmethod
    def _request_off(self) -> None:
        """Raises SlurmPowerError if the program fails."""

    @abstractmethod
    def is_off(self) -> bool:
        """Raises SlurmPowerError if the program does not know."""

    def power_off(self) -> None:
        """A program's success proves nothing: ipmitool's comes as soon as the BMC has taken the request."""
        try:
            self._request_off()
        except SlurmPowerError:
            with contextlib.suppress(SlurmPowerError):  # Some BMCs refuse to power off a node that is off.
                if time.monotonic() < self._deadline_s and self.is_off():
                    return
            raise
        failure = None
        while True:
            try:
                if self.is_off():
                    return
                failure = SlurmPowerError(
                    f"it does not read as off after {self._timeout_s:g} s; "
                    "power the node off by hand, and see what its status reads then"
                )
            except SlurmPowerError as error:
                # A last try that the deadline cuts off must not hide the real cause.
                if not failure or time.monotonic() < self._deadline_s:
                    failure = error
            if time.monotonic() + _STATUS_POLL_S > self._deadline_s:
                raise failure
            time.sleep(_STATUS_POLL_S)

    def _failure(self, name: str, result: _ProgramResult) -> SlurmPowerError:
        output = result.output
        for secret in sorted(self._secrets, key=len, reverse=True):
            output = output.replace(secret, "***").replace(secret.strip() or secret, "***")
        words = " ".join(output.split())[-_MAX_SHOWN_CHARACTERS:].replace("; ", ", ")
        how = f"did not end in {self._timeout_s:g} s" if result.status is None else f"exited with {result.status}"
        detail = f" ({words})" if words else ""
        return SlurmPowerError(
            f"{name} {how}{detail}; run it by hand on the controller, and correct [[fence]] or the BMC"
        )


class CommandSwitch(_ProgramSwitch):
    def __init__(self, fence: CommandFence, cancelled: threading.Event) -> None:
        super().__init__(fence.timeout_s, cancelled)
        self._fence = fence

    def _run(self, key: str, argv: Sequence[str], cancelled: threading.Event | None = None) -> str:
        result = _run_program(argv, self._deadline_s, cancelled=cancelled)
        if result.status != 0:
            raise self._failure(key, result)
        return result.output

    def _request_off(self) -> None:
        self._run("off_command", self._fence.off_command, self._cancelled)

    def is_off(self) -> bool:
        lines = self._run("status_command", self._fence.status_command).lower().splitlines()
        return self._fence.off_text.lower().split() in (line.split() for line in lines)


class AgentSwitch(_ProgramSwitch):
    def __init__(self, fence: AgentFence, cancelled: threading.Event) -> None:
        super().__init__(fence.timeout_s, cancelled)
        self._program = fence.program
        secrets = {}
        with contextlib.closing(asyncio.new_event_loop()) as loop:  # asyncio.run would wait for a hung read.
            for name, path in fence.secret_files.items():
                reading = asyncio.wait_for(read_secret(path, "secret_files"), self._deadline_s - time.monotonic())
                try:
                    secrets[name] = loop.run_until_complete(reading).decode(errors="surrogateescape")
                except TimeoutError:
                    raise SlurmPowerError(f"reading {path} hangs; keep it on a local disk") from None
        self._secrets = list(secrets.values())
        self._options = fence.options | secrets

    def _run(self, action: str, cancelled: threading.Event | None = None) -> _ProgramResult:
        lines = "".join(f"{name}={value}\n" for name, value in (self._options | {"action": action}).items())
        return _run_program([self._program], self._deadline_s, lines.encode(errors="surrogateescape"), cancelled)

    def _request_off(self) -> None:
        if (result := self._run("off", self._cancelled)).status != 0:
            raise self._failure(f"{self._program} with action=off", result)

    def is_off(self) -> bool:
        result = self._run("status")
        # The status alone would not do, since many programs also exit with 2 for a mistake in their options.
        if result.status == _AGENT_STATUS_OFF and re.search(r"(?im)^status: *off\s*$", result.output):
            return True
        if result.status != 0:
            raise self._failure(f"{self._program} with action=status", result)
        return False
