"""The command's parent. It adopts every orphan, and ends them all once the command or the wrapper is gone.

It is a separate process so that it outlives `kill -9` of the wrapper. It is in the command's process group and process
tree, so a signal that reaches it has reached the command too, and is not passed on a second time.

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

END = 0  # A byte from the wrapper is a signal to pass on, or else FROM_WRAPPER plus this or a signal.
FROM_WRAPPER = 128  # The signal is the wrapper's own, so the command cannot have had it yet.
TERM_TIMEOUT_S = 5.0
PASSED_ON = frozenset(signal.valid_signals()) - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),
    *(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS),
}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LINGER_S = 0.5  # for a `tee` to write its last lines
_KILL_TIMEOUT_S = 2.0  # A process that is stuck in a driver never dies.
_DUPLICATE_BEFORE_S, _DUPLICATE_AFTER_S = 0.5, 0.05  # how far apart one signal may reach us and the wrapper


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
    began_s, has_sent_sigterm = time.monotonic(), False
    while not _reap(statuses):
        waited_s = time.monotonic() - began_s - linger_s
        if waited_s > TERM_TIMEOUT_S + _KILL_TIMEOUT_S:
            return
        if waited_s > TERM_TIMEOUT_S:
            _signal_all(signal.SIGKILL)
        elif waited_s >= 0 and not has_sent_sigterm:
            _signal_all(signal.SIGTERM, signal.SIGCONT)
            has_sent_sigterm = True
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


class _Subreaper:
    def __init__(self, request_fd: int, command: int) -> None:
        self._request_fd, self._command_pid = request_fd, command
        self._received: list[tuple[int, float]] = []
        self._signal_fd, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (*PASSED_ON, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU])

    def watch(self) -> int:
        statuses: dict[int, int] = {}
        may_run = True
        while may_run and not _reap(statuses) and self._command_pid not in statuses:
            statuses.clear()
            if self._request_fd in select.select([self._request_fd, self._signal_fd], [], [])[0]:
                byte = os.read(self._request_fd, 1)  # empty if the wrapper is gone
                if may_run := bool(byte) and byte[0] % FROM_WRAPPER != END:
                    self._pass_on(byte[0])
            self._receive_signals()
        end_descendants(statuses, _LINGER_S if may_run else 0)
        return statuses.get(self._command_pid, -signal.SIGKILL)

    def _receive_signals(self) -> None:
        now_s = time.monotonic()
        self._received = [received for received in self._received if now_s - received[1] < _DUPLICATE_BEFORE_S]
        with contextlib.suppress(BlockingIOError):
            self._received += [(number, now_s) for number in os.read(self._signal_fd, 4096) if number != signal.SIGCHLD]

    def _was_also_sent_to_us(self, number: int) -> bool:
        deadline_s = time.monotonic() + _DUPLICATE_AFTER_S
        while True:
            self._receive_signals()
            if duplicate := next((received for received in self._received if received[0] == number), None):
                self._received.remove(duplicate)
                return True
            if (left_s := deadline_s - time.monotonic()) <= 0:
                return False
            select.select([self._signal_fd], [], [], left_s)

    def _pass_on(self, request: int) -> None:
        with contextlib.suppress(OSError):
            is_duplicate = request < FROM_WRAPPER and self._was_also_sent_to_us(request)
            if not is_duplicate or os.getpgid(self._command_pid) != os.getpgrp():  # It may have left our group.
                os.kill(self._command_pid, request % FROM_WRAPPER)


def main(request_fd: int, status_fd: int) -> None:
    for descriptor in (request_fd, status_fd):
        os.set_inheritable(descriptor, False)
    adopt_orphans()
    size, request = int.from_bytes(os.read(request_fd, 4), "big"), b""
    while len(request) < size and (more := os.read(request_fd, size - len(request))):
        request += more
    if size and len(request) == size:
        # Whatever came before the command began is still to be passed on.
        while signal.sigtimedwait(PASSED_ON, 0):
            pass
        status = _Subreaper(request_fd, _start(*marshal.loads(request))).watch()
        with contextlib.suppress(OSError):
            os.write(status_fd, str(status).encode())


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)
