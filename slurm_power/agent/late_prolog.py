"""Runs the site's Prolog for a restarted job, where slurmd 22.05 has skipped it.

The SPANK plugin holds a step while this runs as root, and copies what it prints to slurmd's log. The arguments are
the config and the job's note in `ended` (see run_notes). Nothing is taken from the step's environment.
"""

import contextlib
import fcntl
import glob
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from slurm_power.agent import last_good, run_notes
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm import parse_json, slurmd
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, Job, SlurmError
from slurm_power.text import printable

T = TypeVar("T")

_REFUSE_STEP = 75  # After any other exit status, the plugin lets the step's tasks run.
_BEGUN, _REFUSED = "begun", "refused"  # added to the file, for the job's other steps
_ASK_FOR_S = 60.0  # within the plugin's alarm
_REPORT_FAILURE_FOR_S = 600.0
# slurmd cannot answer the order to end a job while a step is held. slurmctld waits MessageTimeout, 10 s by default.
_POLL_S = 2.0
# The beginnings of the names of the epilog's variables that hold for the next run too.
_KEPT_PREFIXES = (
    *("SPANK_", "SLURMD_NODENAME", "SLURM_CONF", "SLURM_CLUSTER_NAME"),
    *("SLURM_JOB_USER", "SLURM_JOB_WORK_DIR", "SLURM_JOB_STD", "SLURM_JOB_NTASKS"),
)
# With the second, our own prolog leaves the note in place, so that the job's other steps wait for the rest.
_CONTEXT = {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd", "SLURM_POWER_LATE_PROLOG": "1"}
_DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL")


def gpu_variables(at_epilog: Mapping[str, str], positions: list[int]) -> dict[str, str]:
    """The epilog's variables show which lists gres.conf asks for, and whether they hold positions or MIG's UUIDs."""
    if not positions:
        return {}
    now, before = ",".join(map(str, positions)), at_epilog.get("SLURM_JOB_GPUS")
    lists = {name: at_epilog[name] for name in _DEVICE_LISTS if name in at_epilog}
    if before is None:
        lists = {"CUDA_VISIBLE_DEVICES": now}
    elif before != now:
        lists = {name: now for name, devices in lists.items() if devices == before}
    return lists | {"SLURM_JOB_GPUS": now}


def _retrying(ask: Callable[[], T], timeout_s: float) -> T:
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        with contextlib.suppress(SlurmError):
            return ask()
        time.sleep(1)
    return ask()


class LateProlog:
    def __init__(self, slurm: Slurm, node: str, job_id: int, at_epilog: Mapping[str, str]) -> None:
        self._slurm = slurm
        self._node = node
        self._job_id = job_id
        self._job = self._run_here()
        self._settings = slurmd.read_settings(slurm, node)
        self._variables = {name: value for name, value in at_epilog.items() if name.startswith(_KEPT_PREFIXES)}
        if self._job:
            shown = slurm.run("squeue", "--all", f"--jobs={job_id}", "--json")
            self._variables |= parse_json.prolog_variables(shown, job_id) | _CONTEXT
            self._variables |= gpu_variables(at_epilog, parse_json.gpu_positions(shown, job_id).get(node, []))

    def run(self) -> bool:
        """Return whether the job's tasks may start."""
        if not self._job:
            return False
        if not self._job.attempt:
            return True
        print(f"slurmd has skipped the prolog of job {self._job_id}, so it runs now")
        for script in sorted(glob.glob(self._settings.prolog), reverse=True):  # slurmd's order
            failure = self._run_script(script)
            if failure:
                print(f"the prolog {script} of job {self._job_id} {failure}")
            if self._is_over():
                return False
            if failure:
                self._give_up(self._job)
                return False
        return True

    def _run_here(self) -> Job | None:
        job = self._slurm.jobs([self._job_id]).get(self._job_id)
        return job if job and job.state in HOLDS_NODES and self._node in job.nodes else None

    def _is_over(self) -> bool:
        """slurmd cannot signal a step that is held, so its tasks would start after a cancellation."""
        with contextlib.suppress(SlurmError):
            now = self._run_here()
            return not (now and self._job and now.attempt == self._job.attempt)
        return False

    def _run_script(self, script: str) -> str | None:
        """Return how it failed."""
        deadline_s = time.monotonic() + (self._settings.prolog_timeout_s or math.inf)
        with tempfile.TemporaryFile() as output:  # A pipe would stay open in whatever the script leaves running.
            try:
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                child = subprocess.Popen([script], env=self._variables, start_new_session=True, **streams)
            except OSError as error:
                return f"cannot be run: {error.strerror}"
            while child.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(min(_POLL_S, deadline_s - time.monotonic()))
                is_late = time.monotonic() >= deadline_s
                if child.poll() is None and (is_late or self._is_over()):
                    os.killpg(child.pid, signal.SIGKILL)
                    return "took longer than PrologEpilogTimeout" if is_late else "was stopped, since the run is over"
            if not child.returncode:
                return None
            output.seek(0)
            return f"ended with status {child.returncode}: {printable(output.read(500).decode(errors='replace'), 500)}"

    def _give_up(self, job: Job) -> None:
        """As slurmd does after a prolog that fails."""

        def drain_and_requeue() -> None:
            node = self._slurm.nodes([self._node]).get(self._node)
            if not (node and node.is_drained):
                self._slurm.drain(self._node, "Prolog error")
            if self._is_over():
                return
            if job.can_requeue:
                self._slurm.requeue(job, is_held=self._settings.holds_after_prolog_failure)
            else:
                self._slurm.run("scancel", str(job.id))

        try:
            _retrying(drain_and_requeue, _REPORT_FAILURE_FOR_S)
        except SlurmError as error:
            print(f"Slurm was not told that the prolog has failed: {error}")


def make_up(config_path: Path, ended_run: Path) -> bool:
    """Return whether the step's tasks may start. One of a job's steps runs the prolog, and the others wait here."""
    try:
        file = ended_run.open("r+b", buffering=0)
    except FileNotFoundError:
        return True
    with file:
        left_s = signal.alarm(0)
        fcntl.flock(file, fcntl.LOCK_EX)
        signal.alarm(left_s)
        at_epilog = run_notes.variables_in(file.readall())
        if not at_epilog or _BEGUN in at_epilog or not ended_run.exists():
            return _REFUSED not in at_epilog
        may_start, node_dir = True, ended_run.parents[1]
        try:
            config = last_good.load_for_hook(config_path, node_dir)
            if config.enforces_anywhere():  # A job that is moved off another node comes back to this one too.
                slurm = Slurm(Path(at_epilog["SLURM_CONF"]), config.slurm.bin, config.slurm.timeout_s)
                prolog = _retrying(lambda: LateProlog(slurm, node_dir.name, int(ended_run.name), at_epilog), _ASK_FOR_S)
                file.write(f"\0{_BEGUN}".encode())  # It must not run twice, even if this process is killed.
                signal.alarm(0)
                may_start = prolog.run()
        finally:
            if may_start:  # After an error of ours too, since it must not run under tasks that have begun.
                ended_run.replace(node_dir / "begun" / ended_run.name)
            else:
                file.write(f"\0{_REFUSED}".encode())
        return may_start


if __name__ == "__main__":
    try:
        sys.exit(0 if make_up(*map(Path, sys.argv[1:])) else _REFUSE_STEP)
    except (SlurmPowerError, OSError) as error:
        sys.exit(f"cannot make up for the prolog that slurmd has skipped: {error}")
