"""This node's own slurmd: its spool folder, its process, and a stand-in for a step that it has lost.

`probe` tells whether another host's is alive. A frozen slurmd's port still accepts connections, so we also end our side
and wait for it to end its own. `scontrol show slurmd` cannot be aimed at another host in every build.
"""

import contextlib
import errno
import os
import re
import select
import signal
import socket
import struct
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError

_DEFAULT_CREDENTIAL_S = 120
_NO_TIMEOUT = 65534
_FORGETS_AT_ONCE_FROM = (23, 2)
_RELOAD_RESTARTS_FROM = (23, 11)
_TELLS_RUNS_APART_FROM = (25, 11)
# From Slurm's stepd_api.h, where they have the same values from 22.05 to 26.05.
_REQUEST_SIGNAL, _REQUEST_STATE, _STEP_RUNNING = 4, 5, 2
_STAND_IN_STEP = 0xFFFF_FFF0  # the highest id of an ordinary step, which no job reaches
_RELOAD_S = 60.0  # From 23.11 slurmd starts anew for a reload, which a slow name server can hold up.
_REQUEST_TIMEOUT_S = 30.0  # long enough for a slurmd on a starved node
_INT = struct.Struct("i")


class SlurmdSettings(NamedTuple):
    spool_dir: Path
    credential_s: int  # how long slurmd remembers a job after its end
    may_skip_prolog: bool  # of a job that it still remembers, since it forgets at most every 2 s
    prolog: str  # a pattern of paths, or empty
    prolog_timeout_s: int | None
    prolog_makes_container: bool
    holds_after_prolog_failure: bool
    reload_removes_containers: bool = False  # those of jobs with no step, which nothing else removes
    tells_runs_apart: bool = False  # by SLUID, so it takes a stand-in step for one more run, and gives that an epilog


def read_settings(slurm: Slurm, node: str) -> SlurmdSettings:
    config, release = slurm.config(), slurm.version()
    if not (spool := config.get("SlurmdSpoolDir")).startswith("/"):
        raise SlurmError("`scontrol show config` has no SlurmdSpoolDir; check that this Slurm is supported")
    expiry = re.search(r"cred_expire=(\d+)", config.get("AuthInfo"))
    timeout = re.match(r"\d+", config.get("PrologEpilogTimeout"))
    container_types = (config.get("JobContainerType"), config.get("NamespaceType"))
    has_containers = any(re.match(r"(?!\(null\)|\S*none)\S", name) for name in container_types)
    return SlurmdSettings(
        spool_dir=Path(spool.replace("%n", node).replace("%h", socket.gethostname().split(".")[0])),
        credential_s=int(expiry[1]) if expiry else _DEFAULT_CREDENTIAL_S,
        may_skip_prolog=release < _FORGETS_AT_ONCE_FROM,
        prolog=config.get("Prolog") if config.get("Prolog").startswith("/") else "",
        prolog_timeout_s=int(timeout[0]) if timeout and int(timeout[0]) != _NO_TIMEOUT else None,
        prolog_makes_container=config.prolog_makes_container,
        holds_after_prolog_failure="nohold_on_prolog_fail" not in config.get("SchedulerParameters").lower(),
        reload_removes_containers=has_containers and release >= _RELOAD_RESTARTS_FROM,
        tells_runs_apart=release >= _TELLS_RUNS_APART_FROM,
    )


def _status(slurm: Slurm, node: str) -> bytes:
    return slurm.run("scontrol", "show", "slurmd", variables={"SLURMD_NODENAME": node})


def find_process(slurm: Slurm, node: str) -> psutil.Process:
    """slurmd itself is asked, since it keeps no pid file under systemd, and a host can run several."""
    if pid := re.search(rb"(?m)^Slurmd PID\s*= (\d+)", _status(slurm, node)):
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(int(pid[1]))).name() == "slurmd":
                return process
    raise SlurmError(f"`scontrol show slurmd` names no slurmd of {node} on this host; is it running?")


def reload_and_wait(slurm: Slurm, node: str, process: psutil.Process) -> None:
    """For a slurmd that starts anew at a reload, and has not done so in this second."""
    asked_at, deadline_s = int(time.time()), time.monotonic() + _RELOAD_S
    process.send_signal(signal.SIGHUP)
    while time.monotonic() < deadline_s:
        time.sleep(0.5)
        with contextlib.suppress(SlurmError):
            started = re.search(rb"(?m)^Boot time\s*= (\d+)", _status(slurm, node))
            if started and int(started[1]) >= asked_at:
                return
    raise SlurmError(f"the slurmd of {node} has not come back from a reload; see its log")


def has_steps(spool_dir: Path, node: str, job_id: int | None = None) -> bool:
    """A step's socket outlasts a power cut, but then refuses connections."""
    for path in spool_dir.glob(f"{node}_{job_id or '[0-9]*'}.[0-9]*"):
        with (
            socket.socket(socket.AF_UNIX) as connection,
            contextlib.suppress(ConnectionRefusedError, FileNotFoundError),
        ):
            connection.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                connection.connect(os.fspath(path))
            return True
    return False


class StandInSteps:
    """slurmd tells slurmctld only of jobs that have a step's socket in its spool folder. These are such sockets."""

    def __init__(self, spool_dir: Path, node: str) -> None:
        self._spool_dir = spool_dir
        self._node = node
        self._job_ids: dict[socket.socket, int] = {}

    def _path(self, job_id: int) -> Path:
        return self._spool_dir / f"{self._node}_{job_id}.{_STAND_IN_STEP}"

    @contextlib.contextmanager
    def listening(self, job_ids: Collection[int]) -> Iterator[None]:
        try:
            for job_id in job_ids:
                listener, path = socket.socket(socket.AF_UNIX), self._path(job_id)
                self._job_ids[listener] = job_id
                try:
                    path.unlink(missing_ok=True)
                    listener.bind(os.fspath(path))
                except OSError as error:
                    step = "add its folder to the agent's ReadWritePaths"
                    raise SlurmError(f"cannot make {path}: {error.strerror}; {step}") from None
                path.chmod(0o600)
                listener.listen()
            yield
        finally:
            for listener in list(self._job_ids):
                self._close(listener)

    def wait_for_signals(self, timeout_s: float) -> set[int]:
        """Answer slurmd. Return the jobs whose steps it has signalled, which it does once it has revoked them.

        The timeout runs from when it asks for their state, to register. It first calls long before, as it starts.
        """
        signalled, deadline_s, is_registering = set(), time.monotonic() + _RELOAD_S, False
        while self._job_ids and (left_s := deadline_s - time.monotonic()) > 0:
            for listener in select.select(list(self._job_ids), [], [], left_s)[0]:
                with listener.accept()[0] as connection:
                    asked = _answer(connection)
                if _REQUEST_STATE in asked and not is_registering:
                    deadline_s, is_registering = time.monotonic() + timeout_s, True
                if _REQUEST_SIGNAL in asked:
                    signalled.add(self._job_ids[listener])
                    self._close(listener)
        return signalled

    def _close(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):
            self._path(self._job_ids.pop(listener)).unlink(missing_ok=True)
            listener.setblocking(False)
            while True:  # until nobody is left who had connected already
                with listener.accept()[0] as connection:
                    _answer(connection)


def _answer(connection: socket.socket) -> list[int]:
    """Agree to the caller's protocol version and say that the step runs. Return its requests.

    The caller hangs up first. A reloading slurmd writes to each step before it has a handler for SIGPIPE.
    """
    asked: list[int] = []
    connection.settimeout(_REQUEST_TIMEOUT_S)
    with contextlib.suppress(OSError, struct.error), connection.makefile("rb") as requests:
        connection.sendall(requests.read(_INT.size))
        asked += _INT.unpack(requests.read(_INT.size))
        while asked[-1] == _REQUEST_STATE:
            connection.sendall(_INT.pack(_STEP_RUNNING))
            asked += _INT.unpack(requests.read(_INT.size))  # From 25.11 it asks for a SLUID, and does without one.
        connection.shutdown(socket.SHUT_WR)
        requests.read()
    return asked


# `silent`: the host accepts the connection, and nobody serves it. `no route` and `unknown` are our own trouble.
ProbeResult = Literal["answers", "refused", "silent", "unreachable", "no route", "unknown"]
REACHED: frozenset[ProbeResult] = frozenset({"answers", "refused", "silent"})

_FAILURES: dict[int | None, ProbeResult] = {
    errno.ECONNREFUSED: "refused",
    errno.ECONNRESET: "answers",
    **dict.fromkeys((errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ETIMEDOUT), "unreachable"),
    **dict.fromkeys((errno.ENETUNREACH, errno.ENETDOWN), "no route"),
}


def probe(address: str, port: int, timeout_s: float, *, waits: bool = True) -> ProbeResult:
    """With `waits` off it asks only about the host, and any that accepts is `silent`."""
    try:
        connection = socket.create_connection((address, port), timeout_s)
    except TimeoutError:
        return "unreachable"
    except (UnicodeError, socket.gaierror):
        return "unknown"
    except OSError as error:
        return _FAILURES.get(error.errno, "unknown")
    with connection:
        if not waits:
            return "silent"
        try:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
        except OSError as error:
            return "answers" if error.errno in (errno.ECONNRESET, errno.ENOTCONN) else "silent"
    return "answers"


def probe_first(addresses: Iterable[str], port: int, timeout_s: float, *, waits: bool = True) -> ProbeResult:
    """Probe a host's addresses in turn, until one gives a result about the host itself."""
    for address in filter(None, addresses):
        if (result := probe(address, port, timeout_s, waits=waits)) not in ("no route", "unknown"):
            return result
    return "unknown"
