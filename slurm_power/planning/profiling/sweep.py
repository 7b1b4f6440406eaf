"""Submits a job for each cap, and follows each to its end."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.planning.profiling.curve import is_by_steps, throughput
from slurm_power.planning.profiling.options import ProfileOptions
from slurm_power.planning.profiling.run_store import RunStore
from slurm_power.planning.profiling.trial import StepSample, Trial, TrialResult
from slurm_power.slurm.records import CRASHED, RAN, Job
from slurm_power.slurm.submit import filter_refusal, submit
from slurm_power.units import format_duration

RUN_VARIABLE = "SLURM_POWER_PROFILE_RUN"
_RECORD_TIMEOUT_S = 90.0  # after a job's end, for the last report of all its nodes
_FIRST_RECORD_TIMEOUT_S = 10.0
_SHUTDOWN_TIMEOUT_S = 5.0
_ENDED = RAN | {"NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "SPECIAL_EXIT", "REVOKED", ""}
_FASTEST_POLL_S, _SLOWEST_POLL_S = 0.5, 15.0


class StepSource(Protocol):
    """The job package's `ProgressReader`, which this layer may not import."""

    def prepare(self) -> dict[str, str | None]: ...

    def steps(self) -> list[tuple[float, float, int, float]]: ...


class Sweep:
    def __init__(
        self,
        options: ProfileOptions,
        config: Config,
        store: RunStore,
        *,
        ask_job: Callable[[str], dict[str, Any]],
        step_source: Callable[[Path], StepSource],
        log: Callable[[str], None],
    ) -> None:
        self._options, self._store, self._ask_job, self._step_source, self._log = (
            options,
            store,
            ask_job,
            step_source,
            log,
        )
        self._slurm = config.slurm.client()
        self._ended_s: dict[int, float] = {}  # when we first saw that each job had ended
        self._changed_s = time.monotonic()
        self._warnings: set[str] = set()
        self._crashed: set[int] = set()  # jobs that the watchdog may yet bring back
        self._waiting = self.missing_caps_w(counting_open=True)

    @property
    def _open(self) -> list[Trial]:
        return [trial for trial in self._store.trials if not trial.result]

    def missing_caps_w(self, *, counting_open: bool = False) -> list[int]:
        """One for each run. The highest goes first: it is the quickest to show that the job does not work."""
        trials = self._store.trials
        by_steps = is_by_steps(trials)
        have = Counter(
            t.cap_w for t in trials if throughput(t.result, by_steps=by_steps) or (counting_open and not t.result)
        )
        caps_w = sorted(self._options.caps_w, reverse=True)
        return [cap_w for turn in range(self._options.repeats) for cap_w in caps_w if have[cap_w] <= turn]

    def run(self, is_interrupted: Callable[[], bool]) -> None:
        """However it ends, no job of its own is left running."""
        try:
            self._check_caps()
            while not is_interrupted() and (self._waiting or self._open):
                while self._waiting and len(self._open) < self._options.parallel and not is_interrupted():
                    self._submit_next()
                # Often at first, for a short job's sake, and then seldom, for slurmctld's.
                now_s = time.monotonic()
                due_s = now_s + min(_SLOWEST_POLL_S, max(_FASTEST_POLL_S, (now_s - self._changed_s) / 30))
                while time.monotonic() < due_s and not is_interrupted():
                    time.sleep(0.1)
                self._poll()
        finally:
            self._shut_down()

    def _submit_next(self) -> None:
        try:
            self._submit(self._waiting.pop(0))
        except SlurmPowerError as error:
            if not self._open:
                raise
            self._log(f"{error}; the jobs that were submitted go on")  # as at a QOS's limit on jobs
            self._waiting.clear()

    def _arguments(self, cap_w: int) -> list[str]:
        return [f"--gpu-power={cap_w}W", *self._options.arguments]

    def _check_caps(self) -> None:
        """So that a cap out of bounds does not come to light hours later."""
        if not self._waiting:
            return
        for cap_w in {min(self._waiting), max(self._waiting)}:
            if why := filter_refusal(self._slurm, self._arguments(cap_w)):
                raise SlurmPowerError(f"the site would refuse the job: {why}")

    def _submit(self, cap_w: int) -> None:
        number = self._store.next_number()
        variables = self._step_source(self._store.folder_of(number)).prepare()
        job_id = submit(self._slurm, self._arguments(cap_w), variables | {RUN_VARIABLE: f"{cap_w}W-{number}"})
        self._store.trials.append(Trial(cap_w=cap_w, number=number, job_id=job_id))
        self._changed_s = time.monotonic()
        self._save()
        self._log(f"{cap_w} W: submitted job {job_id}")

    def _poll(self) -> None:
        trials = self._open
        try:
            statuses = self._slurm.jobs([*self._crashed, *(trial.job_id for trial in trials)])
        except SlurmPowerError as error:
            self._warn_once(f"{error}; trying again")
            return
        # Slurm's ids wrap round, so one from an earlier day may be another user's by now.
        statuses = {job_id: status for job_id, status in statuses.items() if status.uid == os.getuid()}
        for trial in self._store.trials:
            is_back = trial.job_id in self._crashed & statuses.keys() and statuses[trial.job_id].attempt
            if is_back and self._cancel(trial):
                self._crashed.remove(trial.job_id)
        for trial in trials:
            self._observe(trial, statuses)
            self._close_if_done(trial)
        self._save()

    def _observe(self, trial: Trial, statuses: dict[int, Job]) -> None:
        status = statuses.get(trial.job_id)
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
        for first_at, latest_at, steps, blocked_s in self._step_source(self._store.folder_of(trial.number)).steps():
            trial.add_step(first_at, StepSample(latest_at, steps, blocked_s))
        try:
            trial.add_report(self._ask_job(str(trial.job_id)))
        except SlurmPowerError as error:
            if "no record" not in str(error):
                self._warn_once(f"{error}; trying again")
                self._ended_s.pop(trial.job_id, None)  # The agents keep their records until it is back.

    def _close_if_done(self, trial: Trial) -> None:
        options = self._options
        if trial.state in _ENDED:
            result = trial.judge(options.warm_up_s)
            waited_s = time.monotonic() - self._ended_s.setdefault(trial.job_id, time.monotonic())
            timeout_s = _RECORD_TIMEOUT_S if trial.report else _FIRST_RECORD_TIMEOUT_S
            if trial.is_recorded or result.outcome not in ("ok", "unrecorded") or waited_s > timeout_s:
                self._close(trial, result)
        elif early_failure := trial.early_failure():
            if self._cancel(trial):
                self._close(trial, early_failure)
        elif options.duration_s and not trial.is_stopped and trial.state == "RUNNING":
            if trial.measured_s(options.warm_up_s) >= options.duration_s:
                trial.is_stopped = self._cancel(trial)
            elif not trial.steps and time.monotonic() - self._changed_s > options.duration_s:
                self._warn_once(f"job {trial.job_id} has reported no step yet, and --duration cannot end it without")

    def _close(self, trial: Trial, result: TrialResult) -> None:
        trial.result, trial.programs, trial.readings = result, {}, []
        self._save()
        shutil.rmtree(self._store.folder_of(trial.number), ignore_errors=True)
        if result.outcome == "ok":
            pace = f"{result.steps_per_s:.4g} steps/s" if result.steps_per_s else format_duration(result.run_s or 0)
            draw = f", {result.draw_w:.0f} W per GPU" if result.draw_w else ""
            self._log(f"{trial.cap_w} W: job {trial.job_id}: {pace}{draw}")
            return
        self._log(f"{trial.cap_w} W: job {trial.job_id} is left out: {result.why}")
        if trial.state in CRASHED:
            self._crashed.add(trial.job_id)
        has_worked = any(other.result and other.result.outcome == "ok" for other in self._store.trials)
        if self._waiting and not has_worked and result.outcome not in ("dimmed", "requeued"):
            self._log("no run has worked yet, so no more are submitted")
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
                self._close(trial, TrialResult(outcome="cancelled", why="it was cancelled with the profile"))
        deadline_s = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        while self._open and time.monotonic() < deadline_s:
            time.sleep(_FASTEST_POLL_S)
            with suppress(SlurmPowerError):
                self._poll()
        self._save()

    def _cancel(self, trial: Trial) -> bool:
        try:
            self._slurm.run("scancel", str(trial.job_id))
        except SlurmPowerError as error:
            self._warn_once(f"job {trial.job_id} may still run ({error}); to end it: scancel {trial.job_id}")
            return False
        return True

    def _save(self) -> None:
        if not self._store.save():
            self._warn_once(f"cannot write {self._store.path} or its runs; free some space there")

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._log(text)
