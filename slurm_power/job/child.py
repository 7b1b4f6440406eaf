"""The wrapped command, as the wrapper sees it through the keeper."""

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


def _first_environment() -> dict[bytes, bytes]:
    """As it was before Python's start-up added LC_CTYPE."""
    environment = dict(os.environb)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        first = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        environment.pop(b"LC_CTYPE", None)
        environment |= {name: value for name, value in first.items() if name == b"LC_CTYPE"}
    return environment


def _pipe() -> tuple[int, int]:
    """Above the standard streams, which may be closed."""
    low = os.pipe()
    reader, writer = (fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3) for descriptor in low)
    for descriptor in low:
        os.close(descriptor)
    return reader, writer


class Child:
    """It keeps our streams, open files, terminal and process group. A status below zero is death by that signal."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self.signals: dict[int, float] = {}  # those that we have been sent, and when last, by the monotonic clock
        self.on_signal: Callable[[int], None] = lambda _: None
        self.status: int | None = None
        self.ended_at: float | None = None
        ignored = [int(number) for number in subreaper.PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, subreaper.PASSED_ON)
        subreaper.adopt_orphans()
        self._start_keeper()
        environment = _first_environment() | {os.fsencode(k): os.fsencode(v) for k, v in variables.items()}
        request = marshal.dumps((list(map(os.fsencode, command)), environment, ignored, list(map(int, blocked))))
        with open(self._orders, "wb", closefd=False) as orders:
            orders.write(len(request).to_bytes(4, "big") + request)
        os.set_blocking(self._orders, False)
        # Each signal's number goes to the keeper at once, however busy the interpreter is.
        signal.set_wakeup_fd(self._orders, warn_on_full_buffer=False)
        # Ignored ones too, since the command may set a handler for them.
        for number in subreaper.PASSED_ON:
            signal.signal(number, self._note)
        self._ignored = ignored
        signal.pthread_sigmask(signal.SIG_UNBLOCK, subreaper.PASSED_ON)

    def _start_keeper(self) -> None:
        (orders, self._orders), (self._answer, answer) = _pipe(), _pipe()
        for descriptor in (orders, answer):
            os.set_inheritable(descriptor, True)
        argv = [sys.executable, "-I", "-S", subreaper.__file__, str(orders), str(answer)]
        self._keeper = os.fork()  # posix_spawn would leave two signals ignored.
        if not self._keeper:
            try:
                os.execv(sys.executable, argv)
            finally:
                os._exit(126)
        os.close(answer)  # `orders` stays open, or a signal after the keeper's end would meet a broken pipe.

    def _note(self, number: int, _frame: object) -> None:
        if number not in self._ignored:
            self.signals[number] = time.monotonic()
            self.on_signal(number)

    def _order(self, order: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._orders, bytes([order]))

    def send(self, number: int) -> None:
        self._order(subreaper.OURS + number)

    def wait(self, timeout_s: float | None = None) -> int | None:
        """The status, once the command and all that it started are gone."""
        if self.status is None and select.select([self._answer], [], [], timeout_s)[0]:
            answer = os.read(self._answer, 16)
            os.waitpid(self._keeper, 0)
            if not answer:  # The keeper was killed, and the command with it.
                subreaper.end_descendants({})
            self.status, self.ended_at = int(answer or -signal.SIGKILL), time.time()
        return self.status

    def end(self) -> None:
        self._order(subreaper.END)
        self.wait()


def exit_with(status: int) -> NoReturn:
    """At once, since a thread may be waiting for a daemon or a file system that does not answer."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the command's.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(128 - status if status < 0 else status)
