"""Starts and stops a lab, sends commands to its service manager, and uses it as a person would."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from slurm_power.agent.caps.state import BootState
from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, StateFile, locked, make_folder
from slurm_power.lab.build import build, remove_run_dir
from slurm_power.lab.gpu_board import read_gpus
from slurm_power.lab.layout import BACKUP_HOST, BACKUP_SERVICES, Lab, LabSpec, MachineError, check_machine
from slurm_power.lab.service_manager import identity, started_file
from slurm_power.lab.services import is_alive, job_steps, log_name, send_signal, service_names, with_descendants
from slurm_power.recorder.client import ask_events
from slurm_power.setup.layout import check_plain_path
from slurm_power.slurm import parse_text
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import Job, SlurmError
from slurm_power.text import printable
from slurm_power.wire.messages import EventsQuery

T = TypeVar("T")

_START_TIMEOUT_S = 90.0


def wait_for(what: str, probe: Callable[[], T | None], timeout_s: float, every_s: float = 0.1) -> T:
    """Call `probe` until it returns something true, and return that."""
    deadline_s = time.monotonic() + timeout_s
    while not (answer := probe()):
        if time.monotonic() > deadline_s:
            raise SlurmPowerError(f"waited {timeout_s:g} s for {what}, and gave up; see the lab's log folder")
        time.sleep(every_s)
    return answer


def ask_service_manager(lab: Lab, command: str, name: str = "") -> list[str]:
    """Send a command about the service `name`. Return the services that then run on that service's host."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as stream:
            connection.settimeout(10)
            connection.connect(str(lab.manager_socket(name)))
            print(json.dumps([command, name]), file=stream, flush=True)
            reply = json.loads(stream.readline())
    except PermissionError:
        raise SlurmPowerError(f"the lab in {lab.folder} is another user's; ask its owner") from None
    except (OSError, ValueError):
        raise SlurmPowerError(f"the lab in {lab.folder} is down; start it with `slurm-power lab up`") from None
    if "error" in reply:
        raise SlurmPowerError(reply["error"])
    return list(reply["running"])


def processes(lab: Lab) -> dict[str, psutil.Process]:
    """By name, the service manager and the services that it started, if they still live."""
    found = {}
    for name, (pid, started_s) in started_file(lab).load().items():
        with contextlib.suppress(psutil.Error):
            if abs(identity(pid)[1] - started_s) < 0.05 and is_alive(process := psutil.Process(pid)):
                found[name] = process
    return found


def _exit_message(lab: Lab, name: str) -> str:
    logs = sorted(lab.logs.glob(log_name(name) + "*"))
    lines = [line for log in logs for line in log.read_text(errors="replace").splitlines()]
    return f"the lab's {name} ended. The end of its log in {lab.logs}:\n" + "\n".join(map(printable, lines[-8:]))


def _is_serving(lab: Lab, name: str) -> bool:
    with contextlib.suppress(SlurmPowerError):
        if name.startswith("slurmctld"):
            pings = parse_text.pings(Slurm(lab.slurm_conf, timeout_s=2).text("scontrol", "ping", check=False))
            return any(is_up for host, is_up in pings.items() if (host == BACKUP_HOST) == (name in BACKUP_SERVICES))
        return name in ask_service_manager(lab, "probe", name)
    return False


def _is_ready(lab: Lab, manager: subprocess.Popen[bytes]) -> bool:
    if manager.poll() is not None:
        raise SlurmPowerError(_exit_message(lab, "keeper"))
    if not lab.manager_socket().exists():
        return False
    running = ask_service_manager(lab, "list")
    if ended := [name for name in service_names(lab) if name not in running]:
        raise SlurmPowerError(_exit_message(lab, ended[0]))
    if not all(_is_serving(lab, name) for name in running):
        return False
    for node in load_config(lab.config_path).tree.feeds:
        if not StateFile(lab.run_dir / "slurm-power/node" / node / "ledger.json", BootState, BootState).load().leases:
            return False
    with contextlib.suppress(SlurmError):
        return all(node.states == {"IDLE"} for node in Slurm(lab.slurm_conf).nodes().values())
    return False


def _start_manager(lab: Lab) -> subprocess.Popen[bytes]:
    argv = [sys.executable, "-P", "-m", "slurm_power.lab.service_manager", str(lab.folder), str(os.getpid())]
    with (lab.logs / "keeper.log").open("ab") as log:
        return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True)


@contextlib.contextmanager
def running(lab: Lab, spec: LabSpec, *, keep: bool = False) -> Iterator[Lab]:
    """Run a lab for the length of the block, or with `keep` beyond it. Until then it ends even if we are killed."""
    check_machine()
    try:  # Slurm resolves names with this flag, under which even localhost fails on a host with no other address.
        socket.getaddrinfo("127.0.0.1", None, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
    except socket.gaierror:
        raise MachineError("Slurm needs a second address; as root: ip address add 127.0.0.2/8 dev lo") from None
    check_plain_path(lab.require_own().folder, "set SLURM_POWER_LAB to another folder")
    with contextlib.ExitStack() as undo:
        try:
            with locked(make_folder(lab.folder) / "up.lock", timeout_s=0):
                if lab.is_up:
                    raise LockBusyError
                down(lab)  # for what a killed service manager left
                undo.callback(down, lab)
                build(lab, spec, undo)
                manager = _start_manager(lab)
                undo.callback(manager.wait)
                undo.callback(manager.terminate)
                wait_for("the lab to start", lambda: _is_ready(lab, manager), _START_TIMEOUT_S)
        except LockBusyError:
            raise SlurmPowerError(f"a lab is up in {lab.folder} already; run `slurm-power lab down`") from None
        yield lab
        if keep:
            ask_service_manager(lab, "release")
            undo.pop_all()


def down(lab: Lab) -> bool:
    """Stop the lab, and return whether anything was running. Its logs stay."""
    if not lab.spec_file.path.exists():
        return False
    if lab.require_own().spec.in_containers:
        raise SlurmPowerError("this lab is made of containers; stop it from outside, with `make docker-down`")
    found = processes(lab)
    if manager := found.get("keeper"):
        send_signal([manager], signal.SIGTERM)
        with contextlib.suppress(SlurmPowerError):
            wait_for("the service manager to end", lambda: not is_alive(manager), 15, every_s=0.02)
    # Without their service manager, the lab's processes have no common parent.
    if leftovers := with_descendants([*processes(lab).values(), *job_steps(lab, lab.spec.node_names)]):
        send_signal(leftovers, signal.SIGKILL)
        wait_for("the lab's processes to end", lambda: not any(map(is_alive, leftovers)), 10, every_s=0.02)
    remove_run_dir(lab)
    return bool(found or leftovers)


def start(lab: Lab, name: str) -> None:
    """Start a service, and wait until it serves."""
    ask_service_manager(lab, "start", name)

    def has_started() -> bool:
        if name not in ask_service_manager(lab, "list", name):
            raise SlurmPowerError(_exit_message(lab, name))
        return _is_serving(lab, name)

    wait_for(f"{name} to start", has_started, _START_TIMEOUT_S)


_SLURM_INPUTS = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_", "SPRIO_")


class LabUser:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.slurm = Slurm(lab.slurm_conf)
        self.folder = lab.folder / "train"
        # Defaults meant for the machine's own cluster would name partitions that the lab lacks.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_SLURM_INPUTS)}
        self.environment = inherited | lab.environment()

    def attempt(self, *argv: str | Path, timeout_s: float = 60) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=self.environment,
            cwd=self.folder,
            timeout=timeout_s,
        )

    def run(self, *argv: str | Path) -> str:
        done = self.attempt(*argv)
        if done.returncode:
            raise SlurmPowerError(f"{argv[0]} failed in the lab: {done.stderr.strip()}")
        return done.stdout

    def submit(self, *arguments: str | Path) -> int:
        return int(self.run("sbatch", "--parsable", *arguments))

    def status(self, job_id: int) -> Job:
        return self.slurm.jobs([job_id])[job_id]

    def wait_state(self, job_id: int, state: str, attempt: int = 0, timeout_s: float = 60) -> Job:
        def reached() -> Job | None:
            job = self.status(job_id)
            return job if (job.state, job.attempt) == (state, attempt) else None

        return wait_for(f"job {job_id} to be {state}", reached, timeout_s)

    def output(self, job_id: int | str) -> str:
        path = self.folder / f"slurm-{job_id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def limits_w(self, *nodes: str) -> list[int]:
        return [gpu["limit_w"] for gpu in read_gpus(self.lab) if not nodes or gpu["node"] in nodes]

    def edit_slurm_conf(self, edit: Callable[[str], str]) -> None:
        self.lab.slurm_conf.write_text(edit(self.lab.slurm_conf.read_text()))
        self.run("scontrol", "shutdown")  # Unlike kill -9, this saves slurmctld's state first.
        daemons = [name for name in service_names(self.lab) if name.startswith("slurm")]
        wait_for("Slurm to stop", lambda: not set(daemons) & set(ask_service_manager(self.lab, "list")), 60)
        for name in daemons:
            start(self.lab, name)

    def events(self, kind: str | None = None, since: float | None = None) -> list[dict[str, Any]]:
        found = ask_events(load_config(self.lab.config_path), EventsQuery(since=since))["events"]
        return [event for event in found if kind in (None, event["kind"])]
