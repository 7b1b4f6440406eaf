"""Calls NVML through a child process, with a deadline for each request.

A call that is late may yet end well: a job that pins much memory holds the driver's lock for minutes, and without
persistence mode NVML starts every GPU in turn. So the child is left to finish, and meanwhile callers fail at once.
"""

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
from slurm_power.gpu.records import CallTime, FailureKind, Gpu, HealthReading, WriteResult

# After a failure, callers get the same error at once for this long, so that hooks do not queue behind it.
RETRY_S = 3.0
# A child that has been silent for this long is replaced. The next one gets twice as long.
MAX_SILENCE_S = 120.0
_START_FACTOR = 1.5  # of the timeout, for the first answer, which includes Python's own start
_SLOW_FACTOR = 3  # of the timeout, after an answer that came late


class NvmlUnavailableError(SlurmPowerError):
    def __init__(self, message: str, kind: FailureKind = "other") -> None:
        super().__init__(message)
        self.kind, self.at_s = kind, time.monotonic()


class _Reply(msgspec.Struct):
    gpus: list[Gpu] = []
    written: dict[str, WriteResult] = {}
    calls: list[CallTime] = []
    error: str | None = None
    failure: FailureKind = "other"


class Driver:
    """Keeps one child process for NVML. It has no lock: only `examine` may run beside another call."""

    def __init__(self, library: Path | None, timeout_s: float, *, start_wait_s: float = 0) -> None:
        """`start_wait_s` is for a caller that asks only once, and can wait for NVML to start."""
        self.is_paused = False  # No child is started, so that a GPU can be reset.
        self._library = library
        self.timeout_s = timeout_s
        self._start_wait_s = max(start_wait_s, _START_FACTOR * timeout_s)
        self._child: subprocess.Popen[bytes] | None = None
        self._health_socket: socket.socket | None = None
        self._failure: NvmlUnavailableError | None = None
        self._is_reply_pending = self._is_slow = False
        self._received = b""
        self._replace_after_s = MAX_SILENCE_S
        # The kernel kills the child when the thread that started it ends, so one lasting thread starts it.
        self._starter = ThreadPoolExecutor(max_workers=1)

    def read(self, *, with_clocks: bool = False) -> list[Gpu]:
        return self._ask({"with_clocks": with_clocks}).gpus

    def set_limits(self, limits_w: Mapping[str, int]) -> dict[str, WriteResult]:
        """Set limits by UUID, in the order given, and read each one back. None is begun after the timeout."""
        return self._ask({"limits_w": limits_w}).written

    def time_calls(self) -> list[CallTime]:
        """Time every query that `read` and `examine` make."""
        return self._ask({"time_calls": True}).calls

    def examine(self) -> HealthReading:
        """Make the slow health queries. It has no deadline, so call it from one thread that nobody waits for."""
        if connection := self._health_socket:
            with contextlib.suppress(OSError), connection.makefile("rb") as replies:
                connection.sendall(b"?")
                if (reply := replies.readline()).endswith(b"\n"):
                    return msgspec.json.decode(reply, type=HealthReading)
        raise NvmlUnavailableError("NVML's process ended without an answer")

    def close(self, wait_s: float = 0.2) -> None:
        connection, self._health_socket = self._health_socket, None
        self._is_reply_pending, self._received = False, b""
        if connection:
            with connection:  # This ends the wait of `examine`, even if the child cannot die.
                connection.shutdown(socket.SHUT_RDWR)
        if self._child:
            self._child.kill()
            # A process stuck in the driver cannot be killed, so the wait has a limit too.
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                self._child.communicate(timeout=wait_s)
            if self._child.poll() is not None:
                self._child = None
            elif not self._failure:  # Its pipes may be closed, so it must not be asked again.
                self._failure = NvmlUnavailableError("NVML's last process has not ended", "hang")

    def _ask(self, request: dict[str, object]) -> _Reply:
        if self.is_paused:
            raise NvmlUnavailableError("NVML is closed, so that a GPU can be reset", "paused")
        if self._failure and not self._may_try_again(self._failure):
            raise NvmlUnavailableError(str(self._failure), self._failure.kind)
        was_running = self._child is not None
        reply = self._exchange(request)
        if reply and reply.error and was_running:  # A driver reload ends the session; a new one may work.
            self.close()
            if not self._child:
                was_running, reply = False, self._exchange(request)
        if reply and not reply.error:
            self._failure, self._replace_after_s = None, MAX_SILENCE_S
            return reply
        if reply:
            self.close()
            self._failure = NvmlUnavailableError(f"NVML: {reply.error}", reply.failure)
        elif was_running or self._replace_after_s > MAX_SILENCE_S:
            self._failure = NvmlUnavailableError(f"NVML gave no answer in {self.timeout_s:g} s", "hang")
        else:
            message = f"NVML has not started in {self._start_wait_s:g} s, as can happen without persistence mode"
            self._failure = NvmlUnavailableError(message, "starting")
        raise NvmlUnavailableError(str(self._failure), self._failure.kind)

    def _may_try_again(self, failure: NvmlUnavailableError) -> bool:
        waited_s = time.monotonic() - failure.at_s
        if self._is_reply_pending:
            if reply := self._receive(0):  # Its readings are too old to use.
                self._is_slow = True
                if not reply.error:
                    return True
                # Otherwise a start that always fails late would look like one that is still under way, for ever.
                self._failure, waited_s = NvmlUnavailableError(f"NVML: {reply.error}", reply.failure), 0
            elif waited_s < self._replace_after_s:
                return False
            else:
                self._replace_after_s *= 2
                self._failure = NvmlUnavailableError(f"NVML gave no answer in {waited_s:.0f} s", "hang")
                self._failure.at_s = failure.at_s
        self.close()
        return not self._child and waited_s >= RETRY_S  # Never pile up stuck processes.

    def _start(self) -> subprocess.Popen[bytes]:
        self._health_socket, childs_end = socket.socketpair()
        with childs_end:
            argv = [sys.executable, "-P", "-m", "slurm_power.gpu.nvml", str(childs_end.fileno())]
            if self._library:
                argv.append(str(self._library))
            pipe = subprocess.PIPE
            return subprocess.Popen(argv, stdin=pipe, stdout=pipe, bufsize=0, pass_fds=[childs_end.fileno()])

    def _exchange(self, request: dict[str, object]) -> _Reply | None:
        began_s = time.monotonic()
        wait_s = self.timeout_s * _SLOW_FACTOR if self._is_slow else self.timeout_s
        if not self._child:
            wait_s, self._child = self._start_wait_s, self._starter.submit(self._start).result()
        child = self._child
        assert child.stdin
        with contextlib.suppress(BrokenPipeError, ValueError):  # It has ended; its last line says why.
            child.stdin.write(msgspec.json.encode(request | {"until_s": began_s + wait_s}) + b"\n")
        self._is_reply_pending = True
        reply = self._receive(began_s + wait_s)
        self._is_slow = reply is not None and time.monotonic() - began_s > self.timeout_s
        return reply

    def _receive(self, deadline_s: float) -> _Reply | None:
        pipe = self._child and self._child.stdout
        assert pipe
        while not self._received.endswith(b"\n"):
            if not select.select([pipe], [], [], max(0, deadline_s - time.monotonic()))[0]:
                return None
            if not (chunk := os.read(pipe.fileno(), 65_536)):
                return _Reply(error="its process ended without an answer")
            self._received += chunk
        line, self._received, self._is_reply_pending = self._received, b"", False
        return msgspec.json.decode(line, type=_Reply)
