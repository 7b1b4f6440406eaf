"""Stops, continues and kills the processes of this node's jobs, and remembers which it has stopped.

It uses signals and not the cgroup freezer, which Slurm's own suspend uses, and which not every site has.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from msgspec import Struct

from slurm_power.agent.steps import NodeSteps, ProcessTable, Step, is_frozen, kill_stepd, proc_text
from slurm_power.files import StateFile
from slurm_power.history.records import Event

# slurmd reports a failed launch if a slurmstepd dies as it starts, so a younger one is left to go on.
_STARTING_S = 2.0
# Each pass finds what was forked during the last.
_PASSES = 10


class _Stopped(Struct):
    is_active: bool = False
    job_ids: set[int] = set()
    started_s: dict[int, float] = {}  # by pid, parents first: the time since boot that tells it from a later process


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or none if the process has gone."""
    return proc_text(pid, "stat").rpartition(")")[2].split()


def _started_s(pid: int) -> float | None:
    return int(fields[19]) / os.sysconf("SC_CLK_TCK") if (fields := _status(pid)) else None


def is_starting(step: Step) -> bool:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (_started_s(step.stepd.pid) or 0) < _STARTING_S


def _signal_all(pids: Iterable[int], number: int) -> None:
    """A process that we may not signal is skipped, so that the rest still get the signal."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class Suspension:
    """Any thread may call it."""

    def __init__(self, run_dir: Path, steps: NodeSteps, record: Callable[[Event], None]) -> None:
        self.lock = threading.RLock()
        self.steps = steps
        self._record = record
        self._file = StateFile(run_dir / "suspended.json", _Stopped, _Stopped, durable=False)
        self._state = self._file.load_or_last_saved()
        self._is_closed = False

    @property
    def is_active(self) -> bool:
        return self._state.is_active

    def suspend(self) -> None:
        """Call it again for what starts later. slurmstepd is stopped too, so that it reports nothing of an old run."""
        with self.lock:
            if self._is_closed:
                return
            state, had_jobs = self._state, bool(self._state.job_ids)
            state.is_active, steps = True, self.steps.steps()
            state.job_ids |= {step.job_id for step in steps}
            self._stop(steps)
            if steps and not had_jobs:
                self._record_event("suspended", "it can reach neither the watchdog's host nor its peers", state.job_ids)

    def _stop(self, steps: Collection[Step]) -> list[int]:
        """Return the steps' processes. Any that Slurm or its user has stopped is not ours to continue."""
        ours = self._state.started_s
        for _ in range(_PASSES):
            table = ProcessTable()
            pids = [pid for step in steps for pid in table.pids_of(step)]
            stepds = [step.stepd.pid for step in steps if step.stepd.is_running() and not is_starting(step)]
            not_stopped = [pid for pid in (*stepds, *pids) if _status(pid)[:1] != ["T"]]
            running = {pid: at_s for pid in not_stopped if (at_s := _started_s(pid))}
            is_new = not running.items() <= ours.items()
            ours |= running
            self._file.save(self._state)  # first, so that a later agent can continue them
            _signal_all(running, signal.SIGSTOP)
            if not is_new:
                break
        return pids

    def _continue(self, pids: Iterable[int]) -> None:
        """Children first, so that no shell sees one stopped."""
        ours = self._state.started_s
        pids = [pid for pid in reversed(list(pids)) if pid in ours]
        _signal_all((pid for pid in pids if _started_s(pid) == ours[pid]), signal.SIGCONT)
        for pid in pids:
            ours.pop(pid, None)

    def kill(self, steps: Collection[Step]) -> None:
        """End these steps of one old run, with no chance for them to write or to report."""
        with self.lock:
            steps = [step for step in steps if step.stepd.is_running()]
            if self._is_closed or not steps:
                return
            pids = self._stop(steps)
            sruns = [pid for pid in pids if proc_text(pid, "comm") == "srun\n"]
            # A parent's death can continue its stopped children, and an srun that wakes cancels the new run's step.
            _signal_all([*reversed(sruns), *reversed(pids)], signal.SIGKILL)
            started = [step for step in steps if not is_starting(step)]
            stepds = [step.stepd.pid for step in started]
            if any(map(is_frozen, pids)):  # Only slurmstepd would thaw them, as Slurm aborts the job.
                self._continue(stepds)
            else:
                for step in started:
                    kill_stepd(step)
            for pid in (*pids, *stepds):
                self._state.started_s.pop(pid, None)
            self._file.save(self._state)

    def resume(self, why: str, ended: Collection[int] = ()) -> None:
        """`ended` are the jobs that were killed meanwhile."""
        with self.lock:
            if not (self._state.is_active or self._state.started_s):
                return
            self._continue(self._state.started_s)
            job_ids, self._state = self._state.job_ids, _Stopped()
            self._file.save(self._state)
            if job_ids:
                self._record_event("resumed", why, job_ids - set(ended))

    def close(self, why: str, ended: Collection[int] = ()) -> None:
        """Resume, and never suspend again."""
        with self.lock:
            self._is_closed = True
            self.resume(why, ended)

    def _record_event(self, verb: str, why: str, job_ids: Collection[int]) -> None:
        node, ids = self.steps.node, sorted(job_ids)
        jobs = ", ".join(f"job {job_id}" for job_id in ids) or "no job"
        summary = f"{node} has {verb} {jobs}, since {why}"
        kind = "jobs_suspended" if verb == "suspended" else "jobs_resumed"
        self._record(Event(kind=kind, summary=summary, node=node, details={"job_ids": ids}))


def resume_abandoned(run_dir: Path) -> None:
    """For an agent that was killed with jobs suspended, and will not start again."""
    Suspension(run_dir, NodeSteps(run_dir.name, run_dir), lambda _: None).close("its agent is gone")
