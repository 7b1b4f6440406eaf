"""Calls to pyslurm, each with a deadline, in helper processes that are kept between calls.

libslurm cannot share a daemon's process: it blocks while pyslurm holds the GIL, reads slurm.conf only once, and exits
on a mistake in that file.
"""

import atexit
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple, cast

from slurm_power.slurm.pyslurm_helper import CallStatus
from slurm_power.slurm.records import SlurmError
from slurm_power.text import printable

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")
_ConfStamp = tuple[Path, int | None]

# A new helper notices an upgrade of Slurm and edits to included files, and sheds what the old one leaked.
_MAX_AGE_S = 60.0
OR_COMMANDS = 'or set backend = "commands" under [slurm]'
_NEXT_STEPS: dict[CallStatus, str] = {
    "unreachable": "is slurmctld up?",
    "refused": "see slurmctld's log",
    "failed": f"report this with `sinfo -V`, {OR_COMMANDS}",
}


@dataclass(frozen=True)
class Versions:
    pyslurm: str
    slurm: str  # the release, as in 25.11

    def unloadable(self, cause: str) -> SlurmError:
        return SlurmError(
            f"pyslurm {self.pyslurm} does not load: {printable(cause, 300)}; "
            f"rebuild it against this cluster's Slurm {self.slurm}, {OR_COMMANDS}"
        )


def matching_versions(release: tuple[int, int]) -> Versions:
    """libslurmfull.so has no version in its name, so another release's would load, and its structs be misread."""
    import importlib.metadata  # It is slow to import, and every user of the client imports this module.

    slurm = f"{release[0]}.{release[1]:02}"
    fix = f"install pyslurm {slurm}.x, built against this Slurm, {OR_COMMANDS}"
    try:
        pyslurm = importlib.metadata.version("pyslurm")
    except importlib.metadata.PackageNotFoundError:
        raise SlurmError(f"pyslurm is not installed, and this cluster runs Slurm {slurm}; {fix}") from None
    # pyslurm's first two numbers are those of the one release that it builds against.
    if tuple(map(int, re.findall(r"[0-9]+", pyslurm)[:2])) != release:
        raise SlurmError(f"pyslurm {pyslurm} was built for another release than this cluster's Slurm {slurm}; {fix}")
    return Versions(pyslurm, slurm)


class _Helper:
    """One process, used by one thread at a time."""

    def __init__(self, stamp: _ConfStamp, versions: Versions) -> None:
        self.stamp = stamp
        self.versions = versions
        self._started_s = time.monotonic()
        environment = {"SLURM_CONF": str(stamp[0]), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PATH", "TZ") if name in os.environ}
        # Not a pipe, which would fill up and stop the helper.
        self._output = os.fdopen(os.memfd_create("pyslurm-output"), "rb")
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "slurm_power.slurm.pyslurm_helper"],
                stdin=theirs.fileno(),
                stdout=self._output,
                stderr=self._output,
                env=environment,
            )

    @property
    def is_expired(self) -> bool:
        return time.monotonic() - self._started_s > _MAX_AGE_S or self._process.poll() is not None

    def ask(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout_s: float) -> tuple[CallStatus, Any]:
        self._socket.settimeout(timeout_s)
        try:
            self._socket.sendall(pickle.dumps((function, arguments)))
            with self._socket.makefile("rb") as replies:
                return cast(tuple[CallStatus, Any], pickle.load(replies))
        except TimeoutError:
            raise SlurmError(f"pyslurm gave no answer in {timeout_s:g} s; is slurmctld up?") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise SlurmError(
                f"pyslurm {self.versions.pyslurm} crashed: {self._last_output()}; check {self.stamp[0]} and that "
                f"pyslurm was built against this cluster's Slurm {self.versions.slurm}, {OR_COMMANDS}"
            ) from None

    def _last_output(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        output = os.pread(self._output.fileno(), 300, max(size - 300, 0)).decode(errors="replace").strip()
        return printable(output) or "it printed nothing"

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
        self._output.close()


# For the whole process, since the daemons make a new back end every cycle.
_idle: list[_Helper] = []
_idle_lock = threading.Lock()


def _take_idle(stamp: _ConfStamp) -> _Helper | None:
    with _idle_lock:
        for expired in [helper for helper in _idle if helper.is_expired]:
            _idle.remove(expired)
            expired.stop()
        found = next((helper for helper in _idle if helper.stamp == stamp), None)
        if found:
            _idle.remove(found)
        return found


@atexit.register
def _stop_idle() -> None:
    """Only for a tidy exit: a helper whose parent is killed sees its socket close, and ends by itself."""
    with _idle_lock:
        while _idle:
            _idle.pop().stop()


def _stamp(conf: Path) -> _ConfStamp:
    try:
        return conf, conf.stat().st_mtime_ns
    except OSError:
        return conf, None


class PyslurmBackend:
    """Runs a function of pyslurm_helper.py. Simultaneous calls get a helper each, so none waits for another."""

    def __init__(self, conf: Path, slurm_version: Callable[[], tuple[int, int]], timeout_s: float) -> None:
        self._conf = conf
        self._slurm_version = slurm_version
        self._timeout_s = timeout_s

    def call(self, function: Callable[[Any, *Arguments], T], *arguments: *Arguments) -> T:
        stamp = _stamp(self._conf)
        helper = _take_idle(stamp) or self._start(stamp)
        try:
            status, value = helper.ask(function, arguments, self._timeout_s)
        except BaseException:
            helper.stop()  # Its late answer must not pass for that of the next call.
            raise
        if status == "unloadable":
            helper.stop()
            raise helper.versions.unloadable(value)
        with _idle_lock:
            _idle.append(helper)
        if status != "done":
            action = function.__name__.replace("_", " ")
            raise SlurmError(f"pyslurm could not {action}: {printable(value, 300)}; {_NEXT_STEPS[status]}")
        return cast(T, value)

    def _start(self, stamp: _ConfStamp) -> _Helper:
        try:
            return _Helper(stamp, matching_versions(self._slurm_version()))
        except OSError as error:
            raise SlurmError(
                f"cannot start a process for pyslurm: {error.strerror}; check this service's limits, {OR_COMMANDS}"
            ) from None
