"""Starts each of a lab's services, finds and signals their processes, and cuts nodes off from the network."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable

import psutil

from slurm_power.lab.build import library_path, write_backup_configs
from slurm_power.lab.layout import ADDRESS_VARIABLE, BACKUP_SERVICES, DAEMONS, Lab, find
from slurm_power.setup.layout import InstallLayout


def service_names(lab: Lab) -> list[str]:
    """In the order in which they start."""
    names = ["slurmctld", *DAEMONS]
    if not lab.spec.in_containers:  # Each container starts a munged of its own.
        names.insert(0, "munged")
    if lab.spec.has_backup:
        names += BACKUP_SERVICES
    names += [f"{kind}:{node}" for kind in ("agent", "slurmd") for node in lab.spec.node_names]
    if lab.spec.has_web:
        names.append("web")
    return names


def log_name(service: str) -> str:
    return service.replace(":", "-") + ".log"


def _argv(lab: Lab, kind: str, node: str) -> list[str]:
    program = find(kind) or kind
    if kind == "munged":
        # --force: it would refuse a folder below /tmp or a private home, where a lab usually is.
        files = {"socket": "munge.sock", "pid-file": "munged.pid", "seed-file": "munged.seed"}
        paths = [f"--{option}={lab.run_dir / name}" for option, name in files.items()]
        return [program, "--foreground", "--force", f"--key-file={lab.etc}/munge.key", *paths]
    if kind == "slurmctld":
        return [program, "-D"]
    if kind == "slurmd":
        return [program, "-D", "--conf-server", "controller"] if lab.spec.in_containers else [program, "-D", "-N", node]
    if lab.spec.in_containers:
        return [str(InstallLayout.command), kind]  # as installed in that container, not the lab's own copy
    options = ["--node", node] if node else []
    if kind == "web":
        options = ["--listen", str(lab.spec.ports["web"]), "--title", "lab (emulated hardware)"]
    return [sys.executable, "-P", "-m", "slurm_power", kind, *options]


def _environment(lab: Lab, name: str, kind: str, node: str) -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SLURM")} | lab.environment()
    environment.pop(ADDRESS_VARIABLE, None)
    if node:
        environment[ADDRESS_VARIABLE] = lab.spec.address(node)
    if lab.spec.in_containers and kind == "slurmd":
        del environment["SLURM_CONF"]  # It runs configless.
    if lab.spec.in_containers or kind == "munged":
        return environment

    preloads = environment.get("LD_PRELOAD", "").split()
    if name in BACKUP_SERVICES:
        preloads = [f"{lab.folder}/lib/backup.so"]
        if kind == "slurmctld":
            environment["SLURM_CONF"] = str(lab.backup_slurm_conf)
        else:
            environment["SLURM_POWER_CONF"] = str(lab.backup_config_path)
    elif kind.startswith("slurm"):
        preloads.insert(0, f"{lab.folder}/lib/loopback.so")
    return environment | {"LD_PRELOAD": " ".join([str(library_path(lab)), *preloads])}


def start_service(lab: Lab, name: str, *options: str, notify_socket: str = "") -> subprocess.Popen[bytes]:
    kind, _, node = name.removesuffix("-backup").partition(":")
    if name in BACKUP_SERVICES:
        write_backup_configs(lab)
    log_path = lab.logs / log_name(name)
    if kind.startswith("slurm"):  # Slurm writes that file itself. Its stderr adds only its earliest errors.
        log_path = log_path.with_suffix(".log.stderr")
    with log_path.open("ab") as log:
        return subprocess.Popen(
            [*_argv(lab, kind, node), *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_environment(lab, name, kind, node) | {"NOTIFY_SOCKET": notify_socket},
            cwd=lab.node_dir(node) if node else lab.folder / "state",
            umask=0o022,
        )


def with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for root in roots:
        with contextlib.suppress(psutil.Error):
            found |= {root, *root.children(recursive=True)}
    return found


def job_steps(lab: Lab, nodes: Iterable[str]) -> list[psutil.Process]:
    """The nodes' slurmstepds. One is no longer a descendant of its slurmd, but keeps its working directory."""
    folders = {str(lab.node_dir(node)) for node in nodes}
    psutil.process_iter.cache_clear()  # Its entry for a pid that was used again would be the dead process.
    everything = psutil.process_iter(["name", "cwd"])
    return [p for p in everything if p.info["name"] == "slurmstepd" and p.info["cwd"] in folders]


def node_processes(lab: Lab, node: str) -> set[psutil.Process]:
    """All of a node's processes. Only the service manager, which adopts the orphans, can call this."""
    folder, address, roots = str(lab.node_dir(node)), lab.spec.address(node), []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.cwd() == folder or child.environ().get(ADDRESS_VARIABLE) == address:
                roots.append(child)
    return with_descendants([*roots, *job_steps(lab, [node])])


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)  # psutil checks that the pid has not been reused.


def has_stopped(process: psutil.Process) -> bool:
    try:
        states = {psutil.Process(thread.id).status() for thread in process.threads()}
    except psutil.NoSuchProcess:  # It may have been only one of its threads.
        return not is_alive(process)
    return states <= {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}


def wait_stopped(processes: Iterable[psutil.Process], timeout_s: float = 2) -> None:
    """Wait for SIGSTOP to take effect. Until it has, a thread may take a lock and then hold it while frozen."""
    deadline_s = time.monotonic() + timeout_s
    for process in processes:
        while not has_stopped(process) and time.monotonic() < deadline_s:
            time.sleep(0.002)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Network:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._holes: dict[tuple[str, str], contextlib.ExitStack] = {}  # by node, and the port's name

    def block(self, node: str, port: str = "black-hole") -> None:
        """Open a port whose queue is full. The kernel then ignores new connections, as a host that is gone would.

        With the default port, network.c cuts the node off. The user's own commands do not load that library, so a node
        that is off needs the port of its slurmd, which has the node's name, blocked too.
        """
        if (node, port) not in self._holes:
            address = (self._lab.spec.address(node), self._lab.spec.ports[port])
            with contextlib.ExitStack() as sockets:
                sockets.enter_context(socket.create_server(address, backlog=0))
                filler = sockets.enter_context(socket.socket())
                filler.setblocking(False)
                filler.connect_ex(address)
                self._holes[node, port] = sockets.pop_all()
            self._publish()

    def unblock(self, node: str, port: str = "black-hole") -> None:
        if hole := self._holes.pop((node, port), None):
            self._publish()
            hole.close()

    def _publish(self) -> None:
        """Write the cuts to the links file. It is written in place, since every process has it mapped."""
        are_cut = [(node, "black-hole") in self._holes for node in self._lab.spec.node_names]
        with self._lab.links_path.open("r+b", buffering=0) as file:
            file.write(bytes([any(are_cut), *are_cut]))
