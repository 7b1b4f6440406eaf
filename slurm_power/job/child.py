"""Starts the wrapped command under the subreaper, passes signals on to it, and waits for it."""

import contextlib
import fcntl
import marshal
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from slurm_power.job import subreaper


def _original_environment() -> dict[bytes, bytes]:
    """The environment as it was before Python's start-up added LC_CTYPE."""
    environment = dict(os.environb)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        original = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        environment.pop(b"LC_CTYPE", None)
        environment |= {name: value for name, value in original.items() if name == b"LC_CTYPE"}
    return environment


def _pipe() -> tuple[int, int]:
    """A pipe whose descriptors are above those of the standard streams, which may be closed."""
    low = os.pipe()
    reader, writer = (fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3) for descriptor in low)
    for descriptor in low:
        os.close(descriptor)
    return reader, writer


class Child:
    """The command. It keeps our streams, open files, terminal and process group. Status -N is death by signal N."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self.signals: dict[int, float] = {}  # when we last got each signal, by the monotonic clock
        self.on_signal: Callable[[int], None] = lambda _: None
        self.status: int | None = None
        self.ended_at: float | None = None
        self._ignored = ignored = [int(n) for n in subreaper.PASSED_ON if signal.getsignal(n) == signal.SIG_IGN]
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, subreaper.PASSED_ON)
        subreaper.adopt_orphans()
        self._start_subreaper()
        environment = _original_environment() | {os.fsencode(k): os.fsencode(v) for k, v in variables.items()}
        request = marshal.dumps((list(map(os.fsencode, command)), environment, ignored, list(map(int, blocked))))
        with open(self._request_fd, "wb", closefd=False) as requests:
            requests.write(len(request).to_bytes(4, "big") + request)
        os.set_blocking(self._request_fd, False)
        # Each signal's number goes to the subreaper at once, however busy the interpreter is.
        signal.set_wakeup_fd(self._request_fd, warn_on_full_buffer=False)
        # Ignored ones too, since the command may set a handler for them.
        for number in subreaper.PASSED_ON:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, subreaper.PASSED_ON)

    def _start_subreaper(self) -> None:
        (requests, self._request_fd), (self._status_fd, status) = _pipe(), _pipe()
        for descriptor in (requests, status):
            os.set_inheritable(descriptor, True)
        argv = [sys.executable, "-I", "-S", subreaper.__file__, str(requests), str(status)]
        self._subreaper_pid = os.fork()  # posix_spawn would leave two signals ignored.
        if not self._subreaper_pid:
            try:
                os.execv(sys.executable, argv)
            finally:
                os._exit(126)
        os.close(status)  # `requests` stays open, or a signal after the subreaper's end would meet a broken pipe.

    def _on_signal(self, number: int, _frame: object) -> None:
        if number not in self._ignored:
            self.signals[number] = time.monotonic()
            self.on_signal(number)

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._request_fd, bytes([subreaper.FROM_WRAPPER + number]))

    def wait(self, timeout_s: float | None = None) -> int | None:
        """The status, once the command and all that it started are gone."""
        if self.status is None and select.select([self._status_fd], [], [], timeout_s)[0]:
            status = os.read(self._status_fd, 16)
            os.waitpid(self._subreaper_pid, 0)
            if not status:  # The subreaper was killed, and the command with it.
                subreaper.end_descendants({})
            self.status, self.ended_at = int(status or -signal.SIGKILL), time.time()
        return self.status

    def end(self) -> None:
        self.send(subreaper.END)
        self.wait()


def exit_with(status: int) -> NoReturn:
    """Exit as the command did, and at once: a thread may be waiting for a daemon or a disk that does not answer."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the command's.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(128 - status if status < 0 else status)
