"""The parent of every process in a lab. It adopts their orphans, so that nothing is left when it ends.

It stands in for systemd, and for the nodes' power supplies and cables. In containers each host has one, which starts
only the services that it is asked to. Its files on disk are named `keeper`.

Usage: python -m slurm_power.lab.service_manager FOLDER OWNER_PID. The lab ends with its owner, until it is released.
In a container, the last argument is `controller`, the node's name, or `hardware` to only make the emulated hardware.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from slurm_power.agent.hook import SOCKET_NAME
from slurm_power.config.load import ConfigError, LiveConfig
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile, locked
from slurm_power.lab import hardware, services
from slurm_power.lab.build import build_hardware, new_boot_id, remove_run_dir, write_backup_configs
from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.lab.redfish import serve_bmcs, serve_meters
from slurm_power.lab.services import is_alive, node_processes, send_signal, service_names, with_descendants
from slurm_power.setup.files import write_files
from slurm_power.setup.hooks import FILTER, filter_item, make_slurmctld_reload
from slurm_power.setup.layout import InstallLayout
from slurm_power.text import quoted

_PR_SET_CHILD_SUBREAPER = 36
_TIMEOUT_S = 10.0

_PORT_KEYS = {"recorder": "query_port", "dimmerd": "curtail_port", "watchdog": "watchdog_port"}

# By service, and under "keeper" for the manager: the pid, and the start time that tells it from a later process.
StartedProcesses = dict[str, tuple[int, float]]


def started_file(lab: Lab) -> StateFile[StartedProcesses]:
    return StateFile(lab.folder / "state/processes.json", StartedProcesses, dict, durable=False)


def identity(pid: int) -> tuple[int, float]:
    # Since boot, because psutil's absolute time moves when the clock is set.
    return pid, round(psutil.Process(pid).create_time() - psutil.boot_time(), 2)


def _has_notified_ready(connection: socket.socket) -> bool:
    with contextlib.suppress(BlockingIOError):
        while connection.recv(256) != b"READY=1":
            pass
        return True
    return False


def _listen(path: Path) -> socket.socket:
    draft, listener = path.with_suffix(".new"), socket.socket(socket.AF_UNIX)
    draft.unlink(missing_ok=True)
    listener.bind(str(draft))
    draft.chmod(0o600)
    listener.listen()
    listener.settimeout(0.1)
    draft.replace(path)  # Only now, so that whoever finds it can connect.
    return listener


def _wait_for_file(path: Path) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not path.exists() and time.monotonic() < deadline_s:
        time.sleep(0.01)


class ServiceManager:
    def __init__(self, lab: Lab, owner_pid: int | None = None, node: str | None = None) -> None:
        """`node` is given on a node's container."""
        self._lab = lab
        self._owner_pid = owner_pid
        self._node = node
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._started: StartedProcesses = {"keeper": identity(os.getpid())}
        self._config: LiveConfig | None = None
        self._lock = threading.Lock()  # between the main loop and the BMCs' threads
        self._network = services.Network(lab)
        self._cut_nodes: set[str] = set()
        # By frozen node, the processes that were stopped before the freeze. A thaw must not continue those.
        self._stopped_before: dict[str, set[psutil.Process]] = {}
        self._booting: dict[str, socket.socket] = {}  # by node, the socket on which its agent will report READY=1
        self._next_options: dict[str, list[str]] = {}  # by service
        self.off: set[str] = set()
        self.silent_bmcs: set[str] = set()

    def run(self) -> None:
        lab = self._lab
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        received: set[int] = set()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: received.add(number))
        with contextlib.ExitStack() as undo:
            if not self._node:
                undo.enter_context(locked(lab.manager_lock, timeout_s=1))
                lab.manager_lock.chmod(0o644)
                serve_meters(lab)
            if not lab.spec.in_containers:
                undo.callback(remove_run_dir, lab)
            undo.callback(self._kill_all)
            undo.callback(self._lock.acquire)  # No BMC may boot a node from here on.
            if not lab.spec.in_containers:
                self._start_all()
            listener = undo.enter_context(_listen(lab.manager_socket(f"slurmd:{self._node}")))
            while not received and self._owner_pid in (None, os.getppid()):
                self._follow_config()
                self._serve_one_request(listener)
                with self._lock:
                    self._reap()
                    self._finish_boots()

    def _start_all(self) -> None:
        for name in service_names(self._lab):
            if name == "slurmctld":
                _wait_for_file(self._lab.run_dir / "munge.sock")
            elif name == "slurmctld-backup":
                # From 24.11 it answers nobody until then, and a primary that is still starting would wait 30 s for it.
                _wait_for_file(self._lab.folder / "state/slurmctld/heartbeat")
            self._start(name)
        if self._lab.spec.has_fence:
            serve_bmcs(self._lab, self)

    def _start(self, name: str, notify_socket: str = "") -> None:
        if name not in self._children:
            options = self._next_options.pop(name, [])
            self._children[name] = services.start_service(self._lab, name, *options, notify_socket=notify_socket)
            self._started[name] = identity(self._children[name].pid)
            if not self._lab.spec.in_containers:
                started_file(self._lab).save(self._started)

    def _kill(self, name: str) -> None:
        if child := self._children.pop(name, None):
            child.kill()
            child.wait()

    def _serve_one_request(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError):  # no caller, or one that went away
            connection, _ = listener.accept()
            connection.settimeout(2)
            with connection, connection.makefile("rw") as stream:
                try:
                    command, name = json.loads(stream.readline())
                    with self._lock:
                        self._execute(command, name)
                        running = [*self._children, *(f"slurmd:{node}" for node in self._booting)]
                    reply: dict[str, object] = {"running": running}
                except SlurmPowerError as error:
                    reply = {"error": str(error)}
                stream.write(json.dumps(reply) + "\n")

    def _execute(self, command: str, name: str) -> None:
        self._reap()
        if name and name not in (names := service_names(self._lab)):
            raise SlurmPowerError(f"{quoted(name)} is not a process of the lab; name one of {', '.join(names)}")
        node = name.partition(":")[2]
        if command == "release":
            self._owner_pid = None
        elif command == "start" and node in self.off:
            self._boot(node)
        elif command == "start" and node not in self._booting:
            self._start(name)
        elif command == "kill":
            if name.startswith("slurmd:"):
                self._stop_waiting_for_agent(node)
            self._kill(name)
        elif command == "probe" and not self._is_serving(name):
            raise SlurmPowerError(f"{name} is not serving yet")
        elif node:
            self._act_on_node(command, node)

    def _act_on_node(self, command: str, node: str) -> None:
        if command == "freeze":
            self._finish_boots(frozen=node)
            with GpuBoard(self._lab.node_dir(node)).edit():  # so that no process is stopped while it holds this lock
                processes = node_processes(self._lab, node)
                self._stopped_before.setdefault(node, set(filter(services.has_stopped, processes)))
                send_signal(processes, signal.SIGSTOP)
                services.wait_stopped(processes)
        elif command == "thaw" and node in self._stopped_before:
            send_signal(set(node_processes(self._lab, node)) - self._stopped_before.pop(node), signal.SIGCONT)
        elif command == "reboot":
            self._crash(node)
            self._boot(node)
        elif command == "cable-cut":
            self._cut_nodes.add(node)
            self._network.block(node)
        elif command == "bmc-down":
            self.silent_bmcs.add(node)
        elif command == "power-loss":
            self.silent_bmcs.add(node)
            self._power_off(node)
        elif command == "reconnect":
            self.silent_bmcs.discard(node)
            self._cut_nodes.discard(node)
            if node not in self.off:
                self._network.unblock(node)

    def _crash(self, node: str) -> None:
        """Kill a node's processes. All are stopped first, so that none reports another's death."""
        self._stop_waiting_for_agent(node)
        deadline_s = time.monotonic() + _TIMEOUT_S
        while processes := list(filter(is_alive, node_processes(self._lab, node))):  # Some may fork meanwhile.
            if time.monotonic() > deadline_s:
                raise SlurmPowerError(f"process {processes[0].pid} of {node} does not die; see what it waits for")
            send_signal(processes, signal.SIGSTOP)
            processes += node_processes(self._lab, node)
            send_signal(processes, signal.SIGKILL)
            while any(map(is_alive, processes)) and time.monotonic() < deadline_s:
                time.sleep(0.005)
        for kind in ("agent", "slurmd"):
            self._kill(f"{kind}:{node}")
        if self._config:
            shutil.rmtree(self._config.current.paths.run / "node" / node, ignore_errors=True)

    def switch(self, node: str, *, on: bool) -> None:
        """Power a node on or off, as its BMC does."""
        with self._lock:
            if not on:
                self._power_off(node)
            elif node in self.off:
                self._boot(node)

    def _power_off(self, node: str) -> None:
        if node not in self.off:
            self._network.block(node)  # first, so that no peer sees its connections close
            self._crash(node)
            with contextlib.suppress(OSError):
                self._network.block(node, port=node)
            with GpuBoard(self._lab.node_dir(node)).edit() as state:
                hardware.cut_power(state)
            self.off.add(node)

    def _boot(self, node: str) -> None:
        if node in self.off:
            self.off.remove(node)
            self.silent_bmcs.discard(node)
        with GpuBoard(self._lab.node_dir(node)).edit() as state:
            hardware.restore_power(state)
        new_boot_id(self._lab, node)
        self._next_options[f"slurmd:{node}"] = ["-b"]  # Or slurmctld sees an old boot time, and waits for the reboot.
        self._network.unblock(node, port=node)
        if node not in self._cut_nodes:
            self._network.unblock(node)
        self._booting[node] = connection = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        connection.bind("")  # The kernel picks a name.
        self._start(f"agent:{node}", "@" + connection.getsockname()[1:].decode())

    def _stop_waiting_for_agent(self, node: str) -> None:
        if connection := self._booting.pop(node, None):
            connection.close()

    def _finish_boots(self, frozen: str | None = None) -> None:
        """As systemd does, start slurmd once the agent is ready or has failed. A node about to freeze gets it now."""
        for node, connection in list(self._booting.items()):
            if node == frozen or f"agent:{node}" not in self._children or _has_notified_ready(connection):
                self._stop_waiting_for_agent(node)
                self._start(f"slurmd:{node}")

    def _is_serving(self, name: str) -> bool:
        kind, _, node = name.partition(":")
        if kind == "slurmd":
            return name in self._children
        if kind.startswith("prioritizer"):  # It may have no port. It takes its lock once it has read the config.
            with contextlib.suppress(KeyError, psutil.Error):
                files = psutil.Process(self._children[name].pid).open_files()
                return any(file.path.endswith("/prioritizer.lock") for file in files)
            return False
        with contextlib.suppress(OSError):
            if kind == "web":
                socket.create_connection(("127.0.0.1", self._lab.spec.ports["web"])).close()
            elif self._config and kind in _PORT_KEYS:
                port = getattr(self._config.current.controller, _PORT_KEYS[kind])
                socket.create_connection(("127.0.0.1", port)).close()
            elif self._config and kind == "agent":
                folder = self._config.current.paths.run / "node" / node
                with contextlib.chdir(folder), socket.socket(socket.AF_UNIX) as connection:
                    connection.connect(SOCKET_NAME)
            return True
        return False

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._children = {name: child for name, child in self._children.items() if child.pid != pid}

    def _follow_config(self) -> None:
        """Render the filter again after an edit to the config, as slurm-power-filter.path does under systemd."""
        lab = self._lab
        with contextlib.suppress(ConfigError):  # The daemons' logs say what is wrong with it.
            self._config = self._config or LiveConfig(lab.config_path)
            lib = InstallLayout.lib if lab.spec.in_containers else lab.etc / "slurm-power"
            if self._config.refresh() and (lib / FILTER).exists():
                if lab.spec.has_backup:
                    write_backup_configs(lab)
                write_files([filter_item(self._config.current, lib)])
                make_slurmctld_reload(lab.slurm_conf.with_name("job_submit.lua"))

    def _kill_all(self) -> None:
        deadline_s = time.monotonic() + _TIMEOUT_S
        while (processes := with_descendants(psutil.Process().children())) and time.monotonic() < deadline_s:
            send_signal(processes, signal.SIGKILL)
            time.sleep(0.01)
            self._reap()


if __name__ == "__main__":
    lab, argument = Lab(Path(sys.argv[1])), sys.argv[2]
    if argument.isdigit():
        ServiceManager(lab, owner_pid=int(argument)).run()
    elif argument == "hardware":
        run_dir = str(lab.folder / "run")
        build_hardware(lab, LabSpec(in_containers=True, has_fence=False, ports={"meters": 8000}, run_dir=run_dir))
    else:
        ServiceManager(lab, node=None if argument == "controller" else argument).run()
