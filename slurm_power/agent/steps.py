"""Finds the job steps on this node and their processes, by slurmstepd's titles, sockets and cgroups."""

import contextlib
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from slurm_power.files import StateFile
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError
from slurm_power.slurm.slurmd import read_settings

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_EXIT_S = 10.0  # for killed processes to go


class Step(NamedTuple):
    job_id: int
    name: str  # its number, `batch` or `extern`
    stepd: psutil.Process


def proc_text(pid: int, name: str) -> str:
    """A file of the process's folder in /proc. It is empty if the process has gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _step_sockets(node: str) -> list[tuple[str, str, str]]:
    """The inode, folder and job id of each. A host can run several slurmds, and a socket has its node's name."""
    # Only those that listen, since each connection to one has its name too.
    line = rf"(?ma) 00010000 \w+ \w+ +(\d+) (.*)/{re.escape(node)}_(\d{{1,10}})\.[\d.]+$"
    return re.findall(line, Path("/proc/net/unix").read_text(errors="replace"))


def jobs_with_steps(node: str) -> set[int]:
    """It is far cheaper than `find_steps`, but anybody can give a socket a step's name."""
    return {int(job_id) for _, _, job_id in _step_sockets(node)}


def find_steps() -> Iterator[Step]:
    # Not psutil.process_iter, whose cache would give a step the dead process that had its pid before.
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            # Anybody can take that title, and reading the title of a user's stuck process can block for ever.
            is_stepd = process.uids().real in (0, os.getuid()) and process.name() == "slurmstepd"
            if is_stepd and (title := re.match(r"slurmstepd: \[(\d+)\.(\w*)", " ".join(process.cmdline()))):
                yield Step(int(title[1]), title[2], process)


class NodeSteps:
    """A host can run several slurmds, even of several clusters. Only a step's socket says whose it is."""

    def __init__(self, node: str, run_dir: Path) -> None:
        self.node = node
        self._file = StateFile(run_dir / "spool.json", str, str, durable=False)
        self.spool = self._file.load_or_last_saved()  # An agent that starts in a cut cannot ask.
        self._is_current = False

    def find_spool(self, slurm: Slurm) -> None:
        """Until this has worked once, no step counts as this node's."""
        if not self._is_current:
            spool = read_settings(slurm, self.node).spool_dir
            if not spool.is_dir():
                raise SlurmError(f"SlurmdSpoolDir is {spool}, which this node lacks; correct conf under [slurm]")
            self.spool, self._is_current = str(spool), True
            self._file.save(self.spool)

    def sockets(self) -> dict[str, int]:
        """The job of each, by the name that /proc gives an open socket. It is far cheaper than `steps`."""
        found = _step_sockets(self.node)
        return {f"socket:[{inode}]": int(job_id) for inode, folder, job_id in found if str(Path(folder)) == self.spool}

    def steps(self) -> list[Step]:
        if not (sockets := self.sockets()):
            return []
        found = [step for step in find_steps() if _holds_socket(step, sockets)]
        # A task has its slurmstepd's title and files from the fork until the exec.
        stepds = {step.stepd.pid for step in found}
        return [step for step in found if _parent(step.stepd.pid) not in stepds]


def _holds_socket(step: Step, sockets: Mapping[str, int]) -> bool:
    if step.job_id not in sockets.values():
        return False
    try:
        for link in Path(f"/proc/{step.stepd.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # It has just been closed.
                if os.readlink(link) in sockets:
                    return True
    except OSError as error:
        return isinstance(error, PermissionError)  # With no CAP_SYS_PTRACE, its job's id must do.
    return False


def _parent(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None


def is_frozen(pid: int) -> bool:
    """Whether Slurm has suspended it with the freezer of cgroup v1, in which even SIGKILL waits for the thaw."""
    if found := re.search(r"(?m)^\d+:freezer:(/.+)$", proc_text(pid, "cgroup")):
        with contextlib.suppress(OSError):
            return Path(f"{_CGROUP_ROOT}/freezer{found[1]}/freezer.state").read_text().strip() != "THAWED"
    return False


def _job_cgroups(step: Step) -> set[str]:
    """The cgroups of the step's job, found by where its slurmstepd is. Another slurmd may have a job of that number."""
    folder = rf"(?m):/(.*/job_{step.job_id}(?=/|$)|.*(?=/step_{step.name}/slurm$))"
    return set(re.findall(folder, proc_text(step.stepd.pid, "cgroup")))


def kill_stepd(step: Step) -> None:
    """A killed slurmstepd cannot remove its step's cgroups, so that is done for it."""
    jobs = _job_cgroups(step)
    with contextlib.suppress(psutil.Error):
        step.stepd.kill()
    if jobs:
        threading.Thread(target=_remove_cgroups, args=(jobs, f"step_{step.name}"), daemon=True).start()


def _remove_cgroups(jobs: Iterable[str], step: str) -> None:
    """The kernel refuses to remove one that is in use. Version 1 has a tree for each controller."""
    folders = [root / job for job in jobs for root in (_CGROUP_ROOT, *_CGROUP_ROOT.glob("*/"))]
    deadline_s = time.monotonic() + _EXIT_S
    while (folders := [job for job in folders if (job / step).is_dir()]) and time.monotonic() < deadline_s:
        time.sleep(0.2)
        for job in folders:
            for folder in (*(found for found, _, _ in os.walk(job / step, topdown=False)), str(job)):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


class ProcessTable:
    """One reading of all processes, which is made when it is first needed."""

    @cached_property
    def _children(self) -> dict[int | None, list[int]]:
        children = defaultdict(list)
        for pid in psutil.pids():
            children[_parent(pid)].append(pid)
        return children

    @cached_property
    def _in_steps(self) -> dict[int, str]:
        return {pid: lines for pid in psutil.pids() if "/step_" in (lines := proc_text(pid, "cgroup"))}

    def pids_of(self, step: Step) -> list[int]:
        """The step's processes but slurmstepd, parents first. One that has left its parent is still in its cgroup."""
        folders = [re.compile(rf"(?m):/{re.escape(job)}/step_{step.name}(/|$)") for job in _job_cgroups(step)]
        inside = {pid for folder in folders for pid, lines in self._in_steps.items() if folder.search(lines)}
        inside.discard(step.stepd.pid)
        offspring = {child for pid in (step.stepd.pid, *inside) for child in self._children.get(pid, ())}
        found = dict.fromkeys([*self._children.get(step.stepd.pid, ()), *sorted(inside - offspring)])
        generation = list(found)
        while generation:
            generation = [child for pid in generation for child in self._children.get(pid, ()) if child not in found]
            found |= dict.fromkeys(generation)
        # An admin's login may have been adopted by a job, and the agent started from it.
        return [pid for pid in found if pid != os.getpid()]
