"""The command's parent. It adopts every orphan, and ends them all once the command or the wrapper is gone.

It is a process apart so that it outlives `kill -9` of the wrapper. It shares the command's process group and family,
so a signal that reaches it has reached the command too, and is not passed on a second time.

It runs as a script with no site-packages, and every job waits for it, so it imports only the cheapest modules.
"""

import contextlib
import ctypes
import marshal
import os
import select
import signal
import sys
import time

END = 0  # A byte from the wrapper is this, or a signal to pass on, or that plus OURS.
OURS = 128  # The wrapper itself sends it, so nobody has had it yet.
TERM_PATIENCE_S = 5.0
PASSED_ON = frozenset(signal.valid_signals()) - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),
    *(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS),
}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LINGER_S = 0.5  # for a `tee` to write its last lines
_KILL_PATIENCE_S = 2.0  # A process that is stuck in a driver never dies.
_TWIN_BEFORE_S, _TWIN_AFTER_S = 0.5, 0.05  # how far apart one signal may reach us and the wrapper


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found += children.get(pid, ())
    return found


def _signal_all(*numbers: int) -> None:
    for pid in _descendants():
        for number in numbers:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def _reap(statuses: dict[int, int]) -> bool:
    """Return whether no child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return True
    return False


def end_descendants(statuses: dict[int, int], linger_s: float = 0) -> None:
    """SIGTERM comes first, since that is how srun gets to end its tasks on other nodes."""
    began_s, is_warned = time.monotonic(), False
    while not _reap(statuses):
        waited_s = time.monotonic() - began_s - linger_s
        if waited_s > TERM_PATIENCE_S + _KILL_PATIENCE_S:
            return
        if waited_s > TERM_PATIENCE_S:
            _signal_all(signal.SIGKILL)
        elif waited_s >= 0 and not is_warned:
            _signal_all(signal.SIGTERM, signal.SIGCONT)
            is_warned = True
        time.sleep(0.01)


def _start(command: list[bytes], environment: dict[bytes, bytes], ignored: list[int], blocked: list[int]) -> int:
    if pid := os.fork():
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (*PASSED_ON, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        is_missing = isinstance(error, FileNotFoundError | ValueError)
        step = "check its name, its #! line and PATH" if is_missing else "check that it is executable and has a #! line"
        with contextlib.suppress(OSError):
            cause = getattr(error, "strerror", error)
            os.write(2, f"slurm-power: cannot run {os.fsdecode(command[0])!r}: {cause}; {step}\n".encode())
        os._exit(127 if is_missing else 126)  # as a shell does


class _Keeper:
    def __init__(self, orders: int, command: int) -> None:
        self._orders, self._command = orders, command
        self._heard: list[tuple[int, float]] = []
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (*PASSED_ON, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU])

    def watch(self) -> int:
        statuses: dict[int, int] = {}
        is_wanted = True
        while is_wanted and not _reap(statuses) and self._command not in statuses:
            statuses.clear()
            if self._orders in select.select([self._orders, self._signals], [], [])[0]:
                is_wanted = self._obey((os.read(self._orders, 1) or bytes([END]))[0])
            self._listen()
        end_descendants(statuses, _LINGER_S if is_wanted else 0)
        return statuses.get(self._command, -signal.SIGKILL)

    def _listen(self) -> None:
        now_s = time.monotonic()
        self._heard = [heard for heard in self._heard if now_s - heard[1] < _TWIN_BEFORE_S]
        with contextlib.suppress(BlockingIOError):
            self._heard += [(number, now_s) for number in os.read(self._signals, 4096) if number != signal.SIGCHLD]

    def _has_heard(self, number: int) -> bool:
        deadline_s = time.monotonic() + _TWIN_AFTER_S
        while True:
            self._listen()
            if twin := next((heard for heard in self._heard if heard[0] == number), None):
                self._heard.remove(twin)
                return True
            if (left_s := deadline_s - time.monotonic()) <= 0:
                return False
            select.select([self._signals], [], [], left_s)

    def _obey(self, order: int) -> bool:
        with contextlib.suppress(OSError):
            if order != END and (order >= OURS or not self._has_heard(order) or self._has_left_the_group()):
                os.kill(self._command, order % OURS)
        return order != END

    def _has_left_the_group(self) -> bool:
        return os.getpgid(self._command) != os.getpgrp()


def main(orders: int, answer: int) -> None:
    for descriptor in (orders, answer):
        os.set_inheritable(descriptor, False)
    adopt_orphans()
    size, request = int.from_bytes(os.read(orders, 4), "big"), b""
    while len(request) < size and (more := os.read(orders, size - len(request))):
        request += more
    if size and len(request) == size:
        # Whatever came before the command began is still to be passed on.
        while signal.sigtimedwait(PASSED_ON, 0):
            pass
        status = _Keeper(orders, _start(*marshal.loads(request))).watch()
        with contextlib.suppress(OSError):
            os.write(answer, str(status).encode())


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)
