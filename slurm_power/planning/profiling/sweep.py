"""Runs the trials through Slurm, and follows them to their end."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from slurm_power.errors import SlurmPowerError
from slurm_power.planning.profiling.curve import is_by_steps, throughput
from slurm_power.planning.profiling.run_store import Notebook
from slurm_power.planning.profiling.trial import Result, Step, Trial
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.records import CRASHED, RAN, JobStatus
from slurm_power.slurm.submit import Submitter
from slurm_power.text import quoted
from slurm_power.units import format_duration

RUN_VARIABLE = "SLURM_POWER_PROFILE_RUN"
RECORD_PATIENCE_S = 90.0  # after a job's end, for the last report of all its nodes
_FIRST_RECORD_PATIENCE_S = 10.0
_LAST_PATIENCE_S = 5.0
_ENDED = RAN | {"NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "SPECIAL_EXIT", "REVOKED", ""}
_FASTEST_POLL_S, _SLOWEST_POLL_S = 0.5, 15.0


class StepSource(Protocol):
    def prepare(self) -> dict[str, str | None]: ...

    def steps(self) -> list[tuple[float, float, int, float]]: ...


@dataclass(frozen=True, kw_only=True)
class Order:
    arguments: tuple[str, ...]  # sbatch's
    caps_w: tuple[int, ...]
    repeats: int = 1
    parallel: int = 1
    warm_up_s: float | None = None
    duration_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Cluster:
    slurm: Slurm
    submitter: Submitter
    ask_job: Callable[[str], dict[str, Any]]
    step_source: Callable[[Path], StepSource]


class Sweep:
    def __init__(self, order: Order, cluster: Cluster, notebook: Notebook, say: Callable[[str], None]) -> None:
        self._order, self._cluster, self._notebook, self._say = order, cluster, notebook, say
        self._ended_s: dict[int, float] = {}  # by job, when we first saw that
        self._changed_s = time.monotonic()
        self._troubles: set[str] = set()
        self._crashed: set[int] = set()  # jobs that the watchdog may yet bring back
        self._waiting = self.missing_caps_w(counting_open=True)

    @property
    def _open(self) -> list[Trial]:
        return [trial for trial in self._notebook.trials if not trial.result]

    def missing_caps_w(self, *, counting_open: bool = False) -> list[int]:
        """One for each run. The highest goes first: it is the quickest to show that the job does not work."""
        trials = self._notebook.trials
        by_steps = is_by_steps(trials)
        have = Counter(
            t.cap_w for t in trials if throughput(t.result, by_steps=by_steps) or (counting_open and not t.result)
        )
        caps_w = sorted(self._order.caps_w, reverse=True)
        return [cap_w for turn in range(self._order.repeats) for cap_w in caps_w if have[cap_w] <= turn]

    def run(self, is_interrupted: Callable[[], bool]) -> None:
        """However it ends, no job of its own is left running."""
        try:
            self._check_caps()
            while not is_interrupted() and (self._waiting or self._open):
                while self._waiting and len(self._open) < self._order.parallel and not is_interrupted():
                    self._submit_next()
                # Often at first, for a short job's sake, and then seldom, for slurmctld's.
                now_s = time.monotonic()
                due_s = now_s + min(_SLOWEST_POLL_S, max(_FASTEST_POLL_S, (now_s - self._changed_s) / 30))
                while time.monotonic() < due_s and not is_interrupted():
                    time.sleep(0.1)
                self._poll()
        finally:
            self._abandon()

    def _submit_next(self) -> None:
        try:
            self._submit(self._waiting.pop(0))
        except SlurmPowerError as error:
            if not self._open:
                raise
            self._say(f"{error}; the jobs that were submitted go on")  # as at a QOS's limit on jobs
            self._waiting.clear()

    def _arguments(self, cap_w: int) -> list[str]:
        return [f"--gpu-power={cap_w}W", *self._order.arguments]

    def _check_caps(self) -> None:
        """So that a cap out of bounds does not come to light hours later."""
        for cap_w in {min(self._waiting), max(self._waiting)} if self._waiting else ():
            if why := self._cluster.submitter.refusal(self._arguments(cap_w)):
                raise SlurmPowerError(f"the site would refuse the job: {why}")

    def _submit(self, cap_w: int) -> None:
        number = self._notebook.next_number()
        variables = self._cluster.step_source(self._notebook.folder_of(number)).prepare()
        job_id = self._cluster.submitter.submit(
            self._arguments(cap_w), variables | {RUN_VARIABLE: f"{cap_w}W-{number}"}
        )
        self._notebook.trials.append(Trial(cap_w=cap_w, number=number, job_id=job_id))
        self._changed_s = time.monotonic()
        self._save()
        self._say(f"{cap_w} W: submitted job {job_id}")

    def _poll(self) -> None:
        trials = self._open
        try:
            statuses = self._cluster.slurm.statuses([*self._crashed, *(trial.job_id for trial in trials)])
        except SlurmPowerError as error:
            self._complain(f"{error}; trying again")
            return
        # Slurm's ids wrap round, so one from an earlier day may be another user's by now.
        statuses = {job_id: status for job_id, status in statuses.items() if status.uid == os.getuid()}
        for trial in self._notebook.trials:
            is_back = trial.job_id in self._crashed & statuses.keys() and statuses[trial.job_id].attempt
            if is_back and self._cancel(trial):
                self._crashed.remove(trial.job_id)
        for trial in trials:
            self._observe(trial, statuses)
            self._settle(trial)
        self._save()

    def _observe(self, trial: Trial, statuses: dict[int, JobStatus]) -> None:
        status = statuses.get(trial.job_id)
        if status and (status.id.array_id or status.id.het_id):
            raise SlurmPowerError("a job array or a heterogeneous job has no one pace; profile one task or part of it")
        # Slurm forgets a job some minutes after its end.
        state = status.state if status else trial.state if trial.state in _ENDED else ""
        if state != trial.state:
            trial.state, self._changed_s = state, time.monotonic()
        trial.restarts = status.attempt if status else trial.restarts
        if state == "PENDING" and not trial.restarts:
            return
        for first_at, *latest in self._cluster.step_source(self._notebook.folder_of(trial.number)).steps():
            trial.note_step(first_at, Step(latest[0], int(latest[1]), latest[2]))
        try:
            trial.note_report(self._cluster.ask_job(str(trial.job_id)))
        except SlurmPowerError as error:
            if "no record" not in str(error):
                self._complain(f"{error}; trying again")
                self._ended_s.pop(trial.job_id, None)  # The agents keep their records until it is back.

    def _settle(self, trial: Trial) -> None:
        order = self._order
        if trial.state in _ENDED:
            result = trial.judge(order.warm_up_s)
            waited_s = time.monotonic() - self._ended_s.setdefault(trial.job_id, time.monotonic())
            patience_s = RECORD_PATIENCE_S if trial.report else _FIRST_RECORD_PATIENCE_S
            if trial.is_recorded or result.outcome not in ("ok", "unrecorded") or waited_s > patience_s:
                self._close(trial, result)
        elif spoiled := trial.spoiled():
            if self._cancel(trial):
                self._close(trial, spoiled)
        elif order.duration_s and not trial.is_stopped and trial.state == "RUNNING":
            if trial.measured_s(order.warm_up_s) >= order.duration_s:
                trial.is_stopped = self._cancel(trial)
            elif not trial.steps and time.monotonic() - self._changed_s > order.duration_s:
                self._complain(f"job {trial.job_id} has reported no step yet, and --duration cannot end it without")

    def _close(self, trial: Trial, result: Result) -> None:
        trial.result, trial.programs, trial.readings = result, {}, []
        self._save()
        shutil.rmtree(self._notebook.folder_of(trial.number), ignore_errors=True)
        if result.outcome == "ok":
            pace = f"{result.steps_per_s:.4g} steps/s" if result.steps_per_s else format_duration(result.run_s or 0)
            self._say(
                f"{trial.cap_w} W: job {trial.job_id}: {pace}"
                + f", {result.draw_w or 0:.0f} W per GPU" * bool(result.draw_w)
            )
            return
        self._say(f"{trial.cap_w} W: job {trial.job_id} is left out: {result.why}")
        if trial.state in CRASHED:
            self._crashed.add(trial.job_id)
        has_worked = any(other.result and other.result.outcome == "ok" for other in self._notebook.trials)
        if self._waiting and not has_worked and result.outcome not in ("dimmed", "requeued"):
            self._say("no run has worked yet, so no more are submitted")
            self._waiting.clear()

    def _abandon(self) -> None:
        """A job that has ended gets a moment to be recorded, and after that stays open for the next time."""
        if not (self._open or self._crashed):
            return
        self._waiting.clear()
        with suppress(SlurmPowerError):  # It is what brought us here, and the jobs must still be cancelled.
            self._poll()
        for trial in self._open:
            is_over = trial.state in _ENDED | {"COMPLETING"} or trial.is_stopped
            if not is_over and self._cancel(trial):
                self._close(trial, Result(outcome="cancelled", why="it was cancelled with the profile"))
        deadline_s = time.monotonic() + _LAST_PATIENCE_S
        while self._open and time.monotonic() < deadline_s:
            time.sleep(_FASTEST_POLL_S)
            with suppress(SlurmPowerError):
                self._poll()
        self._save()

    def _cancel(self, trial: Trial) -> bool:
        try:
            self._cluster.slurm.run("scancel", str(trial.job_id))
        except SlurmPowerError as error:
            self._complain(f"job {trial.job_id} may still run ({error}); to end it: scancel {trial.job_id}")
            return False
        return True

    def _save(self) -> None:
        if not self._notebook.save():
            self._complain(f"cannot write {self._notebook.path} or its runs; free some space there")

    def _complain(self, text: str) -> None:
        if text not in self._troubles:
            self._troubles.add(text)
            self._say(text)


def check_arguments(arguments: Sequence[str]) -> None:
    """Raises ValueError for those that would undo a profile."""
    if not arguments[0].startswith("-") and not os.path.isfile(arguments[0]):
        example = "-- --gres=gpu:8 --wrap 'srun python train.py'"
        raise ValueError(f"{quoted(arguments[0])} is not a batch script here; for a command, write {example}")
    for word in arguments:
        name = word.partition("=")[0]
        if name == "--gpu-power":
            raise ValueError("the profile sets --gpu-power itself; choose the caps with --caps")
        if name in ("--wait", "--test-only", "--clusters"):
            raise ValueError(f"with sbatch's {name}, the job cannot be followed; leave it out")
        if not word.startswith("-") and os.path.isfile(word):
            return  # The rest are the script's own.
