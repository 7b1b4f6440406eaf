"""NVML behind a deadline."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.records import Examination, FailureKind, Gpu, Written

# After a failure, callers get the same error at once for this long, so that hooks do not queue behind it.
RETRY_S = 3.0
# Without persistence mode, the first call starts every GPU, which takes seconds.
_START_FACTOR = 1.5


class NvmlUnavailableError(SlurmPowerError):
    def __init__(self, message: str, kind: FailureKind = "other") -> None:
        super().__init__(message)
        self.kind = kind


class _Reply(msgspec.Struct):
    gpus: list[Gpu] = []
    written: dict[str, Written] = {}
    error: str | None = None
    failure: FailureKind = "other"


class Driver:
    """Keeps one child process for NVML. It has no lock, so callers take turns, except that of `examine`."""

    def __init__(self, library: Path | None, timeout_s: float) -> None:
        self.is_paused = False  # No child is started, so that a GPU can be reset.
        self._library = library
        self.timeout_s = timeout_s
        self._child: subprocess.Popen[bytes] | None = None
        self._exams: socket.socket | None = None
        self._failure: tuple[str, FailureKind, float] | None = None
        # The kernel kills the child when the thread that started it ends, so one lasting thread starts it.
        self._starter = ThreadPoolExecutor(max_workers=1)

    def read(self, *, with_clocks: bool = False) -> list[Gpu]:
        return self._ask({"with_clocks": with_clocks}).gpus

    def set_limits(self, limits_w: Mapping[str, int]) -> dict[str, Written]:
        """Set limits by UUID, in the order given, and read each one back."""
        return self._ask({"limits_w": limits_w}).written

    def examine(self) -> Examination:
        """It waits for as long as the child lives, so call it from one thread that nobody waits for."""
        if line := self._exams:
            with contextlib.suppress(OSError), line.makefile("rb") as replies:
                line.sendall(b"?")
                if (reply := replies.readline()).endswith(b"\n"):
                    return msgspec.json.decode(reply, type=Examination)
        raise NvmlUnavailableError("NVML's process ended without an answer")

    def close(self, patience_s: float = 0.2) -> None:
        line, self._exams = self._exams, None
        if line:
            with line:
                line.shutdown(socket.SHUT_RDWR)  # This ends the wait of `examine`, even if the child cannot die.
        if self._child:
            self._child.kill()
            # A process stuck in the driver cannot be killed, so the wait has a limit too.
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                self._child.communicate(timeout=patience_s)
            if self._child.poll() is not None:
                self._child = None

    def _ask(self, request: object) -> _Reply:
        if self.is_paused:
            raise NvmlUnavailableError("NVML is closed while a GPU is reset", "paused")
        if self._failure:
            message, kind, failed_s = self._failure
            self.close()
            if self._child or time.monotonic() - failed_s < RETRY_S:  # Never pile up stuck processes.
                raise NvmlUnavailableError(message, kind)
            self._failure = None
        was_running = self._child is not None
        reply = self._exchange(request)
        if reply and reply.error and was_running:  # A driver reload ends the session; a new one may work.
            self.close()
            reply = self._exchange(request)
        if reply and not reply.error:
            return reply
        message = f"NVML: {reply.error}" if reply else f"NVML gave no answer in {self.timeout_s:g} s"
        self.close()
        kind = reply.failure if reply else "hang"
        self._failure = message, kind, time.monotonic()
        raise NvmlUnavailableError(message, kind)

    def _start(self) -> subprocess.Popen[bytes]:
        self._exams, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-P", "-m", "slurm_power.gpu.nvml", str(theirs.fileno())]
            argv += [str(self._library)] if self._library else []
            pipe = subprocess.PIPE
            return subprocess.Popen(argv, stdin=pipe, stdout=pipe, bufsize=0, pass_fds=[theirs.fileno()])

    def _exchange(self, request: object) -> _Reply | None:
        deadline_s = time.monotonic() + self.timeout_s * (1 if self._child else _START_FACTOR)
        child = self._child = self._child or self._starter.submit(self._start).result()
        assert child.stdin
        assert child.stdout
        with contextlib.suppress(BrokenPipeError, ValueError):  # It has ended; its last line says why.
            child.stdin.write(msgspec.json.encode(request) + b"\n")
        line = b""
        while not line.endswith(b"\n"):
            if not select.select([child.stdout], [], [], max(0, deadline_s - time.monotonic()))[0]:
                return None
            if not (chunk := os.read(child.stdout.fileno(), 65_536)):
                return _Reply(error="its process ended without an answer")
            line += chunk
        return msgspec.json.decode(line, type=_Reply)
