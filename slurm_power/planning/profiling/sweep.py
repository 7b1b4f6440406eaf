"""Submits a job for each cap, follows each to its end, and keeps the records of all runs on disk."""

import os
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, StateFile, locked, write_atomically
from slurm_power.planning.profiling.curve import MeasuredCurve
from slurm_power.planning.profiling.trial import StepSample, Trial, TrialResult
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.own_job import filter_refusal, submit
from slurm_power.slurm.records import CRASHED, RAN, Job
from slurm_power.text import printable
from slurm_power.units import format_duration

RUN_VARIABLE = "SLURM_POWER_PROFILE_RUN"
_RECORD_TIMEOUT_S = 90.0  # after a job's end, for the last report of all its nodes
_FIRST_RECORD_TIMEOUT_S = 10.0
_SHUTDOWN_TIMEOUT_S = 5.0
_ENDED = RAN | {"NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "SPECIAL_EXIT", "REVOKED", ""}
_FASTEST_POLL_S, _SLOWEST_POLL_S = 0.5, 15.0


class _SavedRuns(Struct):
    job: str = ""  # sbatch's arguments
    trials: list[Trial] = []
    submitted: int = 0


class RunStore:
    """The curve's file, and beside it a folder that records every run so far. Each change rewrites both."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.with_name(f"{path.name}.runs")
        self._file = StateFile(self.folder / "runs.json", _SavedRuns, _SavedRuns)
        self._saved, self._written = _SavedRuns(), ""

    @property
    def trials(self) -> list[Trial]:
        return self._saved.trials

    @contextmanager
    def opened(self, arguments: Sequence[str]) -> Iterator[None]:
        """Take up the earlier runs of the same job."""
        if self.path.exists() and not self._file.path.exists():
            raise SlurmPowerError(f"{self.path} exists already; name another file with --output, or remove it")
        self.folder.mkdir(exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder / "lock", timeout_s=0))
            except LockBusyError:
                raise SlurmPowerError(f"another profile is writing {self.path}; name another --output") from None
            self._saved, job = self._file.load(), printable(shlex.join(arguments))
            if self.path.exists() and not self._file.path.exists():
                raise SlurmPowerError(f"the record of {self.path}'s runs is damaged; name another --output")
            if self._saved.job != job:
                if any(trial.ok_result or not trial.result for trial in self.trials):
                    raise SlurmPowerError(f"{self.folder} has runs of another job; name another --output")
                self._saved = _SavedRuns(job, [], self._saved.submitted)
            if not self._file.save(self._saved):
                raise SlurmPowerError(f"cannot write in {self.folder}; free some space, or name another --output")
            yield

    def next_number(self) -> int:
        self._saved.submitted += 1
        return self._saved.submitted

    def folder_of(self, number: int) -> Path:
        return self.folder / f"run-{number}"

    def save(self) -> bool:
        """Return whether all is on disk. What is not stays in memory, for the next try and for the last table."""
        is_saved, curve = self._file.save(self._saved), MeasuredCurve(self.trials)
        if curve.points and (text := curve.csv()) != self._written:
            umask = os.umask(0o077)
            os.umask(umask)
            try:
                write_atomically(self.path, text.encode(), mode=0o666 & ~umask, durable=True)
            except OSError:
                return False
            self._written = text
        return is_saved


@dataclass(kw_only=True)
class Sweep:
    """`prepare_folder` and `read_steps` are those of job/folder.py, which this layer may not import."""

    arguments: Sequence[str]  # sbatch's
    caps_w: Sequence[int]
    repeats: int
    parallel: int
    warm_up_s: float | None
    duration_s: float | None
    slurm: Slurm
    store: RunStore
    ask_job: Callable[[str], dict[str, Any]]
    prepare_folder: Callable[[Path], dict[str, str | None]]
    read_steps: Callable[[Path], list[tuple[float, float, int, float]]]
    log: Callable[[str], None]

    def __post_init__(self) -> None:
        self._ended_s: dict[int, float] = {}  # when we first saw that each job had ended
        self._changed_s, self._warn_once = time.monotonic(), cache(self.log)
        self._crashed: set[int] = set()  # jobs that the watchdog may yet bring back
        self._waiting = self.missing_caps_w(self._open)

    @property
    def _open(self) -> list[Trial]:
        return [trial for trial in self.store.trials if not trial.result]

    def missing_caps_w(self, under_way: Sequence[Trial] = ()) -> list[int]:
        """One for each run. The highest goes first: it is the quickest to show that the job does not work."""
        have = Counter(trial.cap_w for trial in (*MeasuredCurve(self.store.trials).valid, *under_way))
        caps_w = sorted(self.caps_w, reverse=True)
        return [cap_w for turn in range(self.repeats) for cap_w in caps_w if have[cap_w] <= turn]

    def run(self, is_interrupted: Callable[[], bool]) -> None:
        """However it ends, no job of its own is left running."""
        try:
            # So that a cap out of bounds does not come to light hours later.
            for cap_w in {min(self._waiting, default=0), max(self._waiting, default=0)} - {0}:
                if why := filter_refusal(self.slurm, [f"--gpu-power={cap_w}W", *self.arguments]):
                    raise SlurmPowerError(f"the site would refuse the job: {why}")
            while not is_interrupted() and (self._waiting or self._open):
                while self._waiting and len(self._open) < self.parallel and not is_interrupted():
                    self._submit(self._waiting.pop(0))
                # Often at first, for a short job's sake, and then seldom, for slurmctld's.
                now_s = time.monotonic()
                due_s = now_s + min(_SLOWEST_POLL_S, max(_FASTEST_POLL_S, (now_s - self._changed_s) / 30))
                while time.monotonic() < due_s and not is_interrupted():
                    time.sleep(0.1)
                self._poll()
        finally:
            self._shut_down()

    def _submit(self, cap_w: int) -> None:
        number = self.store.next_number()
        variables = self.prepare_folder(self.store.folder_of(number)) | {RUN_VARIABLE: f"{cap_w}W-{number}"}
        try:
            job_id = submit(self.slurm, [f"--gpu-power={cap_w}W", *self.arguments], variables)
        except SlurmPowerError as error:
            if not self._open:
                raise
            self.log(f"{error}; the jobs that were submitted go on")  # as at a QOS's limit on jobs
            self._waiting.clear()
            return
        self.store.trials.append(Trial(cap_w=cap_w, number=number, job_id=job_id))
        self._changed_s = time.monotonic()
        self._save()
        self.log(f"{cap_w} W: submitted job {job_id}")

    def _poll(self) -> None:
        trials = self._open
        try:
            statuses = self.slurm.jobs([*self._crashed, *(trial.job_id for trial in trials)])
        except SlurmPowerError as error:
            self._warn_once(f"{error}; trying again")
            return
        # Slurm's ids wrap round, so one from an earlier day may be another user's by now.
        statuses = {job_id: status for job_id, status in statuses.items() if status.uid == os.getuid()}
        for trial in self.store.trials:
            is_back = trial.job_id in self._crashed & statuses.keys() and statuses[trial.job_id].attempt
            if is_back and self._cancel(trial):
                self._crashed.remove(trial.job_id)
        for trial in trials:
            self._observe(trial, statuses.get(trial.job_id))
            self._close_if_done(trial)
        self._save()

    def _observe(self, trial: Trial, status: Job | None) -> None:
        if status and (status.id.array_id or status.id.het_id):
            raise SlurmPowerError("a job array or a heterogeneous job has no one pace; profile one task or part of it")
        if status:
            state, trial.restarts = status.state, status.attempt
        else:  # Slurm forgets a job some minutes after its end.
            state = trial.state if trial.state in _ENDED else ""
        if state != trial.state:
            trial.state, self._changed_s = state, time.monotonic()
        if state == "PENDING" and not trial.restarts:
            return
        for first_at, latest_at, steps, blocked_s in self.read_steps(self.store.folder_of(trial.number)):
            trial.add_step(first_at, StepSample(latest_at, steps, blocked_s))
        try:
            trial.add_report(self.ask_job(str(trial.job_id)))
        except SlurmPowerError as error:
            if "no record" not in str(error):
                self._warn_once(f"{error}; trying again")
                self._ended_s.pop(trial.job_id, None)  # The agents keep their records until it is back.

    def _close_if_done(self, trial: Trial) -> None:
        if trial.state in _ENDED:
            result = trial.judge(self.warm_up_s)
            waited_s = time.monotonic() - self._ended_s.setdefault(trial.job_id, time.monotonic())
            timeout_s = _RECORD_TIMEOUT_S if trial.report else _FIRST_RECORD_TIMEOUT_S
            if trial.is_recorded or result.outcome not in ("ok", "unrecorded") or waited_s > timeout_s:
                self._close(trial, result)
        elif early_failure := trial.early_failure():
            if self._cancel(trial):
                self._close(trial, early_failure)
        elif self.duration_s and not trial.is_stopped and trial.state == "RUNNING":
            if (window := trial.window(self.warm_up_s)) and window[1].at - window[0].at >= self.duration_s:
                trial.is_stopped = self._cancel(trial)
            elif not trial.steps and time.monotonic() - self._changed_s > self.duration_s:
                self._warn_once(f"job {trial.job_id} has reported no step yet, and --duration cannot end it without")

    def _close(self, trial: Trial, result: TrialResult) -> None:
        trial.result, trial.programs, trial.readings = result, {}, []
        self._save()
        shutil.rmtree(self.store.folder_of(trial.number), ignore_errors=True)
        if result.outcome == "ok":
            pace = f"{result.steps_per_s:.4g} steps/s" if result.steps_per_s else format_duration(result.run_s or 0)
            draw = f", {result.draw_w:.0f} W per GPU" if result.draw_w else ""
            self.log(f"{trial.cap_w} W: job {trial.job_id}: {pace}{draw}")
            return
        self.log(f"{trial.cap_w} W: job {trial.job_id} is left out: {result.why}")
        if trial.state in CRASHED:
            self._crashed.add(trial.job_id)
        has_worked = any(other.ok_result for other in self.store.trials)
        if self._waiting and not has_worked and result.outcome not in ("dimmed", "requeued"):
            self.log("no run has worked yet, so no more are submitted")
            self._waiting.clear()

    def _shut_down(self) -> None:
        """Cancel the open jobs. One that has ended gets a moment to be recorded, or stays open for the next time."""
        if not (self._open or self._crashed):
            return
        self._waiting.clear()
        with suppress(SlurmPowerError):  # It is what brought us here, and the jobs must still be cancelled.
            self._poll()
        for trial in self._open:
            is_over = trial.state in _ENDED | {"COMPLETING"} or trial.is_stopped
            if not is_over and self._cancel(trial):
                self._close(trial, TrialResult("cancelled", "it was cancelled with the profile"))
        deadline_s = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        while self._open and time.monotonic() < deadline_s:
            time.sleep(_FASTEST_POLL_S)
            with suppress(SlurmPowerError):
                self._poll()
        self._save()

    def _cancel(self, trial: Trial) -> bool:
        try:
            self.slurm.run("scancel", str(trial.job_id))
        except SlurmPowerError as error:
            self._warn_once(f"job {trial.job_id} may still run ({error}); to end it: scancel {trial.job_id}")
            return False
        return True

    def _save(self) -> None:
        if not self.store.save():
            self._warn_once(f"cannot write {self.store.path} or its runs; free some space there")
