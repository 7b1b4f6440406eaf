"""Calls to pyslurm, each with a deadline, in helper processes that run this module and are kept between calls.

libslurm cannot share a daemon's process: it blocks while pyslurm holds the GIL, reads slurm.conf only once, and exits
on a mistake in that file. A helper gets requests on a socket at its standard input, and ends when that closes.
"""

import os
import pickle
import re
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple, cast

from slurm_power.slurm import hostlist
from slurm_power.slurm.parse_text import gpu_count, node_of
from slurm_power.slurm.records import Job, JobId, Node, SlurmError
from slurm_power.text import printable

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")
_ConfStamp = tuple[Path, int | None]

# A new helper notices an upgrade of Slurm and edits to included files, and sheds what the old one leaked.
_MAX_AGE_S = 60.0
_OR_COMMANDS = 'or set backend = "commands" under [slurm]'
# slurm_errno.h: trouble with sockets in general, trouble in reaching slurmctld, and a timed-out socket.
_UNREACHABLE = {*range(1001, 1005), *range(1800, 1804), 5004, 5005}
_INVALID_JOB_ID = 2017  # ESLURM_INVALID_JOB_ID
_RAW_IDS = range(1, 0xFFFF_FFFE)
# pyslurm takes the all-digit type of `gpu:3090:4` for the count. No node has this many GPUs or MIG slices.
_IMPLAUSIBLE_GPUS = 256


class _Helper:
    """One process, used by one thread at a time."""

    def __init__(self, stamp: _ConfStamp, release: tuple[int, int]) -> None:
        import importlib.metadata  # It is slow to import, and every user of the client imports this module.

        slurm = f"{release[0]}.{release[1]:02}"
        self._advice = f"install pyslurm {slurm}.x, built against this cluster's Slurm {slurm}, {_OR_COMMANDS}"
        try:
            self._version = importlib.metadata.version("pyslurm")
        except importlib.metadata.PackageNotFoundError:
            raise SlurmError(f"pyslurm is not installed; {self._advice}") from None
        # libslurmfull.so has no version in its name, so another release's would load, and its structs be misread.
        if tuple(map(int, re.findall(r"[0-9]+", self._version)[:2])) != release:
            raise SlurmError(f"pyslurm {self._version} was built for another release; {self._advice}")
        self._stamp, self._started_s = stamp, time.monotonic()
        environment = {"SLURM_CONF": str(stamp[0]), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PATH", "TZ") if name in os.environ}
        self._output = output = os.fdopen(os.memfd_create("pyslurm"), "rb")  # A pipe would fill up, and stop it.
        self._socket, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=output, stderr=output, env=environment)

    def serves(self, stamp: _ConfStamp) -> bool:
        return stamp == self._stamp and time.monotonic() - self._started_s < _MAX_AGE_S and self._process.poll() is None

    def ask(self, request: object, timeout_s: float) -> object:
        self._socket.settimeout(timeout_s)
        try:
            self._socket.sendall(pickle.dumps(request))
            with self._socket.makefile("rb") as replies:
                return pickle.load(replies)
        except TimeoutError:
            raise SlurmError(f"pyslurm gave no answer in {timeout_s:g} s; is slurmctld up?") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            file = self._output.fileno()
            output = os.pread(file, 300, max(os.fstat(file).st_size - 300, 0)).decode(errors="replace").strip()
            crash = f"pyslurm {self._version} crashed: {printable(output) or 'it printed nothing'}"
            raise SlurmError(f"{crash}; check {self._stamp[0]}, or {self._advice}") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
        self._output.close()


_idle: deque[_Helper] = deque()  # for all threads, since the daemons make a new client every cycle


@dataclass(frozen=True)
class PyslurmBackend:
    conf: Path
    slurm_version: Callable[[], tuple[int, int]]
    timeout_s: float

    def call(self, function: Callable[[Any, *Arguments], T], *arguments: *Arguments) -> T:
        """Run one of the functions below. Simultaneous calls get a helper each, so none waits for another."""
        helper = self._take_helper()
        try:
            answer = helper.ask((function, arguments), self.timeout_s)
        except BaseException:
            helper.stop()  # Its late answer must not pass for that of the next call.
            raise
        _idle.append(helper)
        if isinstance(answer, SlurmError):
            raise answer
        return cast(T, answer)

    def _take_helper(self) -> _Helper:
        stamp: _ConfStamp = self.conf, None
        with suppress(OSError):
            stamp = self.conf, self.conf.stat().st_mtime_ns
        with suppress(IndexError):
            while not (helper := _idle.popleft()).serves(stamp):
                helper.stop()
            return helper
        try:
            return _Helper(stamp, self.slurm_version())
        except OSError as error:
            raise SlurmError(f"cannot start pyslurm: {error.strerror}; raise its limits, {_OR_COMMANDS}") from None


# The rest runs in a helper.


def read_jobs(pyslurm: Any, raw_ids: frozenset[int] | None) -> dict[int, Job]:
    if not raw_ids or len(raw_ids) > 1:
        return {job.id: _job(job) for job in pyslurm.Jobs.load().values() if raw_ids is None or job.id in raw_ids}
    try:  # Asked for one job, slurmctld sends only that one.
        jobs = [pyslurm.Job.load(raw_id) for raw_id in raw_ids if raw_id in _RAW_IDS]
    except pyslurm.RPCError as error:
        if error.errno != _INVALID_JOB_ID:
            raise
        return {}
    return {job.id: _job(job) for job in jobs if job.id in raw_ids}


def _array_task(job: Any) -> int | None:
    """None for the record that several waiting tasks share."""
    if waiting := job.array_tasks_waiting:
        return int(waiting) if waiting.isdigit() else None
    return (job.array_task_id or 0) if job.array_id else None  # pyslurm gives None for a zero.


def _job(job: Any) -> Job:
    # Slurm gives a job with no time limit an end a year away, which squeue does not show.
    has_no_end = not isinstance(job.time_limit, int) and (job.end_time or 0) > time.time()
    return Job(
        id=JobId(
            raw=job.id,
            array_id=job.array_id,
            array_task=_array_task(job),
            het_id=job.heterogeneous_id,
            het_offset=(job.heterogeneous_offset or 0) if job.heterogeneous_id else None,
        ),
        state=job.state,
        attempt=job.requeue_count,
        uid=job.user_id,
        qos=job.qos or "",
        nodes=tuple(hostlist.expand(job.allocated_nodes or "")),
        can_requeue=job.is_batch_job and job.is_requeueable,
        submitted_at=job.submit_time,
        eligible_at=job.eligible_time,
        started_at=None if job.state == "PENDING" else job.start_time,
        ends_at=None if job.state == "PENDING" or has_no_end else job.end_time,
        preempted_at=job.preempt_time,
    )


def read_nodes(pyslurm: Any, names: frozenset[str] | None) -> dict[str, Node] | None:
    """None where pyslurm misreads the GRES of one of them."""
    found = {}
    for node in pyslurm.Nodes.load().values():
        if names is not None and node.name not in names:
            continue
        try:
            gres = ",".join(f"{name}:{count}" for name, count in node.configured_gres.items())
        except ValueError:  # It expects a plain number in the third place, which `bandwidth:lustre:4G` lacks.
            return None
        if gpu_count(gres) >= _IMPLAUSIBLE_GPUS:
            return None
        try:
            reason = node.reason or ""
        except UnicodeDecodeError as error:  # One reason with invalid UTF-8 must not hide every node.
            reason = error.object.decode(errors="replace")
        found[node.name] = node_of(node.name, node.state.split("+"), reason, node.partitions, gres)
    return found


def update_node(pyslurm: Any, name: str, state: str, reason: str) -> None:
    pyslurm.Node(name).modify(pyslurm.Node(state=state, reason=reason))


def _answer(pyslurm: Any, function: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    try:
        return function(pyslurm, *arguments)
    except pyslurm.RPCError as error:
        cause, step = str(error), "is slurmctld up?" if error.errno in _UNREACHABLE else "see slurmctld's log"
    except Exception as error:
        cause, step = f"{type(error).__name__}: {error}", f"report this with `sinfo -V`, {_OR_COMMANDS}"
    return SlurmError(f"pyslurm could not {function.__name__.replace('_', ' ')}: {printable(cause, 300)}; {step}")


if __name__ == "__main__":
    sys.tracebacklimit = 0  # If the import fails, its last words go into a message.
    import pyslurm

    with socket.socket(fileno=0) as connection, connection.makefile("rb") as requests:
        while requests.peek(1):
            connection.sendall(pickle.dumps(_answer(pyslurm, *pickle.load(requests))))
