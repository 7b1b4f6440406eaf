"""Takes readings and stack dumps of the job's processes.

The wrapper's `Sampler` runs this module as a program on each node, where it prints JSON lines. That is a separate
process even on the wrapper's own node, since reading a stuck process can block.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from slurm_power.gpu.driver import Driver, NvmlUnavailableError
from slurm_power.job.api import FOLDER_VARIABLE, STACKS_PREFIX, STACKS_SIGNAL
from slurm_power.job.environment import Component, JobEnvironment, has_gpus, read_environment
from slurm_power.job.hang import GpuReading, NodeReading, StackPiece, choose_gpus
from slurm_power.slurm.own_job import OwnJob
from slurm_power.slurm.records import SlurmError

Line = TypeVar("Line", NodeReading, StackPiece)
_PROBE_TIMEOUT_S = 20.0
_NVML_TIMEOUT_S = 3.0
_MAX_STACKS_CHARACTERS = 256_000  # from one node
_PIECE_CHARACTERS = 150  # Even if JSON escapes them all, srun keeps the line whole.
_DUMP_TIMEOUT_S = 0.5
_STACKS_TIMEOUT_S = 10.0
_DRIVER_FILE = Path("/dev/nvidiactl")
_NO_GPU = ("", "-1")  # the usual ways to hide every GPU from CUDA


def expects_gpus(environment: Mapping[str, str]) -> bool:
    if (known := has_gpus(environment)) is not None:
        return known
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    return _DRIVER_FILE.exists() if visible is None else visible.strip() not in _NO_GPU


def read_gpus(driver: Driver, environment: Mapping[str, str]) -> list[GpuReading] | None:
    if not expects_gpus(environment):
        return []
    try:
        return choose_gpus(driver.read(with_clocks=True), environment.get("CUDA_VISIBLE_DEVICES"))
    except (NvmlUnavailableError, OSError):
        return None


def _processes(folder: str, node: str) -> Iterator[tuple[psutil.Process, dict[str, str]]]:
    """The job's processes on this node, which are those that have its folder in their environment."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            environment = process.environ() if process.uids().real == os.getuid() else {}
            if environment.get(FOLDER_VARIABLE) == folder and environment.get("SLURMD_NODENAME", node) == node:
                yield process, environment


def _read_node(folder: str, node: str) -> NodeReading:
    with contextlib.closing(Driver(None, _NVML_TIMEOUT_S)) as driver:
        gpus, at_s = read_gpus(driver, os.environ), time.monotonic()
    count, cpu_s, io_bytes, is_in_io = 0, 0.0, 0, False
    tasks: dict[tuple[int, int], set[int]] = {}
    for process, environment in _processes(folder, node):
        env = read_environment(environment)
        if env.step is not None:
            tasks.setdefault((env.step, env.tasks), set()).add(env.task)
        count += 1
        with contextlib.suppress(psutil.Error, OSError):
            cpu_s += sum(process.cpu_times()[:4])  # its ended children's too
            is_in_io |= process.status() == psutil.STATUS_DISK_SLEEP
        with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):  # Some kernels keep no count.
            counters = process.io_counters()
            io_bytes += counters.read_chars + counters.write_chars
    steps = {str(step): (len(here), began) for (step, began), here in tasks.items()}
    return NodeReading(
        node=node, at_s=at_s, gpus=gpus, processes=count, cpu_s=cpu_s, io_bytes=io_bytes, is_in_io=is_in_io, tasks=steps
    )


def _stacks_file(pid: int) -> Path | None:
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.path.basename(os.readlink(path)).startswith(STACKS_PREFIX):
                return path
    return None


def _python_stacks(pid: int) -> str:
    """From a process that uses the API; else from py-spy, if that is installed and may trace."""
    caught = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nSigCgt:")[2].split()
    if caught and int(caught[0], 16) >> (STACKS_SIGNAL - 1) & 1 and (path := _stacks_file(pid)):
        with path.open("rb") as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, STACKS_SIGNAL)
            dump, deadline_s = b"", time.monotonic() + _DUMP_TIMEOUT_S
            while time.monotonic() < deadline_s:
                time.sleep(0.03)
                if not (more := file.read()) and dump:
                    break
                dump += more
            return dump.decode(errors="replace")
    if spy := shutil.which("py-spy"):
        dump = subprocess.run([spy, "dump", f"--pid={pid}"], capture_output=True, timeout=3).stdout
        return dump.decode(errors="replace")
    return ""


def _stacks(folder: str, node: str) -> list[StackPiece]:
    text, deadline_s = "", time.monotonic() + _STACKS_TIMEOUT_S
    for process, environment in _processes(folder, node):
        if time.monotonic() >= deadline_s:
            break
        rank = environment.get("RANK") or environment.get("SLURM_PROCID", "0")
        with contextlib.suppress(psutil.Error, OSError, subprocess.TimeoutExpired):
            text += f"=== pid {process.pid}, rank {rank}, {process.status()}: {' '.join(process.cmdline())[:300]}\n"
            waits = {path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/wchan")}
            text += f"its threads wait in: {', '.join(sorted(waits)) or 'unknown'}\n"
            text += _python_stacks(process.pid) + "\n"
    text = text[:_MAX_STACKS_CHARACTERS].encode(errors="replace").decode()
    return [StackPiece(node, text[at : at + _PIECE_CHARACTERS]) for at in range(0, len(text), _PIECE_CHARACTERS)]


class Sampler:
    """Reads this node's GPUs, which is cheap, or probes all nodes, which costs a Slurm step."""

    def __init__(self, env: JobEnvironment, folder: Path, job: OwnJob | None) -> None:
        self._env, self._folder, self._job = env, folder, job
        self._driver, self._driver_lock = Driver(None, _NVML_TIMEOUT_S), threading.Lock()

    def local_gpus(self) -> NodeReading:
        with self._driver_lock:
            gpus = read_gpus(self._driver, os.environ)
            return NodeReading(node=self._env.node, at_s=time.monotonic(), gpus=gpus)

    def all_nodes(self) -> dict[str, NodeReading]:
        """A reading of each node that answers. Two components of a job may share a node, each with GPUs of its own."""
        return {f"{line.node}+{het_group}": line for het_group, line in self._probe("reading", NodeReading)}

    def is_complete(self, readings: dict[str, NodeReading]) -> bool:
        return len(readings) == self._env.nodes

    def stacks(self) -> dict[str, str]:
        found: dict[str, str] = defaultdict(str)
        for _, line in self._probe("stacks", StackPiece):
            found[line.node] += line.text
        return found

    def _probe(self, what: str, kind: type[Line]) -> Iterator[tuple[int | None, Line]]:
        argv = [sys.executable, "-P", "-m", __name__, what, str(self._folder)]
        for component in self._env.components:
            with contextlib.suppress(SlurmError, OSError, subprocess.TimeoutExpired):
                for line in self._run(argv, component).splitlines():
                    with contextlib.suppress(msgspec.DecodeError):  # A site's task prolog may print too.
                        yield component.het_group, msgspec.json.decode(line, type=kind)

    def _run(self, argv: list[str], component: Component) -> bytes:
        env = self._env
        # A task may be kept from the GPUs of the others, even on its own node.
        if self._job and (env.nodes > 1 or env.tasks > 1 or not env.node):
            path = [f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ else []
            return self._job.run_everywhere(
                component.nodes, component.gpus_per_node, component.het_group, ["env", *path, *argv]
            )
        environment = {name: value for name, value in os.environ.items() if name != FOLDER_VARIABLE}
        return subprocess.run(
            argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_TIMEOUT_S
        ).stdout


def main(what: str, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    node = os.environ.get("SLURMD_NODENAME", "")
    lines = _stacks(folder, node) if what == "stacks" else [_read_node(folder, node)]
    for line in lines:
        sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
