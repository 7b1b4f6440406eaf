"""Watches a running command: Slurm's plans for the job, the program's progress, and the GPUs."""

import contextlib
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slurm_power.job import dimming, policy
from slurm_power.job.attempts import Attempt, recall
from slurm_power.job.child import Child
from slurm_power.job.contact import Contact
from slurm_power.job.environment import JobEnvironment
from slurm_power.job.folder import Progress, RunFolder
from slurm_power.job.hang import Hang, HangWatch
from slurm_power.job.leftovers import sweep
from slurm_power.job.log import say
from slurm_power.job.options import Options
from slurm_power.job.policy import Outcome, Request
from slurm_power.job.sampler import Eyes
from slurm_power.job.slurm_link import SlurmLink
from slurm_power.slurm.job_state import JobState
from slurm_power.slurm.own_job import OwnJob
from slurm_power.slurm.parse import SlurmError
from slurm_power.units import format_duration

_TICK_S = 0.5
_CHORES_EVERY_S = 30.0
_DIMMING_EVERY_S = 2.0
_FIRST_FACTS_S, _FACTS_EVERY_S = 45.0, 3600.0  # The agents' first full report comes after 30 s.
_SWEEP_EVERY_S = 3600.0
_FRESH_S = 2.0
_VERDICT_IS_LATE_S, _VERDICT_S = 2.5, 15.0  # both well within the patience of api.py
_GPUS_IF_UNKNOWN = 8  # on a node


@dataclass(frozen=True, kw_only=True)
class Run:
    options: Options
    place: JobEnvironment
    folder: RunFolder
    program: str
    started_at: float
    child: Child


def _connect(run: Run) -> Contact:
    if run.place.job_id is None:
        return Contact()
    from slurm_power.job.cluster import ClusterContact  # The config's schema is slow to import.

    return ClusterContact(run.place, run.place.job_id, run.options.config)


class Supervisor:
    """Three threads, so that neither a probe nor a daemon can make the job miss its time limit."""

    def __init__(self, run: Run) -> None:
        self.run, self._options, self._folder = run, run.options, run.folder
        self.contact = _connect(run)
        self.eyes = Eyes(run.place, run.folder.path, self.contact.job)
        found = (recall(folder, run.place.job_id or 0) for folder in run.folder.earlier(run.program))
        self.earlier: list[Attempt] = [attempt for attempt in found if attempt]
        self._unseen = list(self.earlier)
        job, every_s = self.contact.job, run.options.poll_every_s
        signals_step = bool(run.options.signal) and run.place.tasks > 1
        self.slurm = job and SlurmLink(
            self.contact, job, run.place, every_s, run.folder.neighbours, signals_step=signals_step
        )
        self.stop: Request | None = None  # what the program has been asked to stop for
        self.outcome: Outcome | None = None  # set when the command must not go on
        self.own_signal: int | None = None  # one that comes back to us through Slurm
        self._is_over = threading.Event()
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._progress: Progress | None = None
        self._orders: dict[str, Any] = {"request": 0}
        self._written: dict[str, Any] = {}
        self._asked_for: str | None = None
        self._asked_at = 0.0
        self._failures_per_s: float | None = None
        self._own_limit_w = dimming.own_limit_w(None)
        self._hang_watch = HangWatch(run.options.hang_after_s, self.eyes)
        self._chores_due_s = self._dimming_due_s = self._facts_due_s = -math.inf
        self._sweep_due_s = -math.inf
        self._checked_s = time.monotonic()
        self._continued_s: float | None = None
        self._has_ruled = False

    def start(self) -> None:
        self.run.child.on_signal = self._signals.put
        for tick in (self._follow_slurm, self._follow_gpus, self._follow_daemons):
            threading.Thread(target=self._repeat, args=(tick,), daemon=True).start()

    def close(self) -> None:
        self._is_over.set()

    def _repeat(self, tick: Callable[[], None]) -> None:
        while not (self._is_over.is_set() or self.outcome):
            try:
                tick()
            except Exception as error:  # Our own fault never costs a job.
                say(f"a part of the wrapper has failed ({error!r}), and the command goes on; please report this")
                return
            self._is_over.wait(_TICK_S)

    @property
    def standing(self) -> JobState | None:
        return self.slurm.standing if self.slurm else None

    def poll(self, *, is_planned: bool = False) -> JobState | None:
        return self.slurm.poll(is_planned=is_planned) if self.slurm else None

    def why_not_requeue(self, *, is_fruitless: bool = False) -> str | None:
        if not self.contact.job:
            return "it is not a Slurm job"
        signals = set(self.run.child.signals.copy()) - {self.own_signal}
        fruitless = [*(attempt.is_fruitless for attempt in self.earlier), is_fruitless]
        return policy.why_not_requeue(self._options, self.run.place.attempt, self.standing, fruitless, signals)

    def _follow_slurm(self) -> None:
        self._progress = self._folder.progress() or self._progress
        if policy.can_resume(self._options, self._progress) and self.slurm and self.contact.job:
            self._keep_up_with_slurm(self.slurm, self.contact.job)
        self._orders["interval_s"] = self._interval_s()
        if (orders := dict(self._orders)) != self._written and self._folder.write("orders", orders):
            self._written = orders
        if time.monotonic() >= self._chores_due_s:
            self._chores_due_s = time.monotonic() + _CHORES_EVERY_S
            self._folder.forget_old_decisions()
            with contextlib.suppress(OSError):
                os.utime(self._folder.path / "run.json")  # the attempt's last sign of life

    def _keep_up_with_slurm(self, slurm: SlurmLink, job: OwnJob) -> None:
        if "is_preemptible" not in self._orders:
            with contextlib.suppress(SlurmError):
                self._orders["is_preemptible"] = False
                self._orders["is_preemptible"] = job.may_be_preempted()
        numbers = {self._signals.get() for _ in range(self._signals.qsize())}
        awaits_verdict = not self._has_ruled and self._folder.marked("terminated")
        if awaits_verdict or (self._orders["is_preemptible"] and signal.SIGTERM in numbers):
            self._rule_on_sigterm(slurm)
        elif numbers & {signal.SIGCONT, signal.SIGTERM}:
            slurm.poll(is_planned=True)
        slurm.keep_up()
        if self._due_request(slurm) and time.monotonic() - slurm.read_s > _FRESH_S:
            slurm.poll(is_planned=True)  # An admin may have raised the limit.
        if request := self._due_request(slurm):
            self._act_on(request)

    def _rule_on_sigterm(self, slurm: SlurmLink) -> None:
        """The ranks wait longer than usual only if they know that we are alive."""
        self._has_ruled, reading = True, slurm.begin_poll(_VERDICT_S)
        reading.join(_VERDICT_IS_LATE_S)
        if reading.is_alive():
            self._folder.mark("asking", "1")
            reading.join(_VERDICT_S - _VERDICT_IS_LATE_S)
        is_grace = slurm.standing and slurm.standing.is_running and slurm.standing.is_preempted
        self._folder.mark("verdict", "preempted" if is_grace else "end")

    def _due_request(self, slurm: SlurmLink) -> Request | None:
        if self.run.child.status is not None:
            return None  # A command that has ended by itself must not pass for one that has stopped when asked.
        asked_at = self._asked_at if self._asked_for == "time_limit" else 0
        standing, times = slurm.standing, (time.time(), slurm.lead_s, asked_at)
        request = standing and policy.find_request(self._options, standing, self._progress, *times)
        is_late = request and time.time() >= request.deadline_at and not self.why_not_requeue()
        return request if request and (request.reason != self._asked_for or is_late) else None

    def _act_on(self, request: Request) -> None:
        if request.reason == self._asked_for:
            text = f"was still running just before {policy.STOPPED_FOR[request.reason]}"
            self.outcome = Outcome(request.reason, text, wants_requeue=True)
            return
        self._asked_for, self._asked_at, why_not = request.reason, time.time(), self.why_not_requeue()
        if not policy.can_be_asked(self._options, self._progress) or (why_not and request.reason == "drain"):
            return
        say(f"{request.text}; asking for a checkpoint" + (f", but no requeue: {why_not}" if why_not else ""))
        # A program may exit on the signal whether or not a requeue follows, and then it has not finished.
        self.stop = request if self._options.signal or not why_not else None
        self._orders |= {"request": self._orders["request"] + 1, "is_stop": bool(self.stop)}
        if self._options.signal:
            self._folder.write("orders", dict(self._orders))  # The followers must know before their commands end.
            self.signal_all(self._options.signal)

    def signal_all(self, number: int) -> None:
        place = self.run.place
        if place.tasks == 1 or place.step is None or not self.contact.job:
            self.run.child.send(number)
            return
        self.own_signal = number
        try:
            self.contact.job.signal_step(place.step, number, place.het_ids)
        except SlurmError as error:
            say(f"cannot signal the other tasks: {error}")

    def _interval_s(self) -> float | None:
        if self._options.checkpoint_every_s is not None:
            return self._options.checkpoint_every_s or None
        known = (self._progress, *(attempt.progress for attempt in reversed(self.earlier)))
        save_s = next((progress.save_s for progress in known if progress and progress.saves), None)
        return round(policy.best_interval_s(save_s if self._failures_per_s else None, self._failures_per_s or 0))

    def _follow_daemons(self) -> None:
        self.catch_up()
        if time.monotonic() >= self._sweep_due_s:
            self._sweep_due_s = time.monotonic() + _SWEEP_EVERY_S
            sweep(self._folder, self.run.place.cluster, self.slurm.ended_jobs if self.slurm else lambda _: ())
        if self._progress and time.monotonic() >= self._facts_due_s:
            is_first, self._facts_due_s = self._failures_per_s is None, time.monotonic()
            self._facts_due_s += _FIRST_FACTS_S if is_first else _FACTS_EVERY_S
            report = self.contact.job_report()
            on_node = os.environ.get("SLURM_GPUS_ON_NODE", "")
            guess = self.run.place.nodes * (int(on_node) if on_node.isdecimal() else _GPUS_IF_UNKNOWN)
            gpus = self._progress.gpus or (report["attempts"][-1]["gpus"] if report and not is_first else guess)
            self._failures_per_s = max(1, gpus) * self.contact.failures_per_gpu_s()
            self._own_limit_w = dimming.own_limit_w(report) or self._own_limit_w

    def catch_up(self) -> None:
        """Tell the recorder what earlier attempts could not."""
        unseen, self._unseen = self._unseen, []
        for attempt in unseen:
            attempt.folder.shrink()
            if not attempt.is_recorded:
                attempt.keep(is_recorded=self.contact.record(attempt.summary))

    def _follow_gpus(self) -> None:
        now_s, place = time.monotonic(), self.run.place
        if self._progress and place.has_gpus and now_s >= self._dimming_due_s:
            self._dimming_due_s = now_s + _DIMMING_EVERY_S
            self._orders["is_dimmed"] = dimming.is_dimmed(self.eyes.gpus_here(), self._own_limit_w)
        if not self._options.hang_after_s:
            return
        # A frozen process gets no signal, and a gap does not show a suspension that fell within a probe.
        continued_s = self.run.child.signals.get(signal.SIGCONT)
        is_late = now_s - self._checked_s > max(self._options.hang_after_s / 4, 4 * _TICK_S)
        if is_late or continued_s != self._continued_s:
            self._continued_s = continued_s
            self._hang_watch.reset(now_s)  # We were suspended, and so was the program.
        progress = self._progress
        hang = self._hang_watch.check(now_s, progress, _output_bytes())
        if hang and (standing := self.poll()) and standing.is_paused:
            self._hang_watch.reset(time.monotonic())
        elif hang and self._folder.progress() in (None, progress) and not self._is_over.is_set():
            self._report(hang)
            if self._options.ends_hangs:
                self.outcome = self._explain(hang)
            else:
                self._hang_watch.be_patient_after(hang, time.monotonic())
        self._checked_s = time.monotonic()

    def _report(self, hang: Hang) -> None:
        text = f"no progress for {format_duration(hang.seconds)}, and no GPU at work"
        if where := self._folder.keep_stacks(self.eyes.stacks()):
            text += f"; stacks in {where}"
        if not self._options.ends_hangs:
            text += "; the job goes on, since it may only be quiet; --hang-after TIME restarts a job that hangs"
        say(text)

    def _explain(self, hang: Hang) -> Outcome:
        cause = self._folder.marked("raised") or ("a task had ended" if hang.has_lost_tasks else None)
        return Outcome("failed", f"was stuck after {cause}") if cause else Outcome("hang", "hung", wants_requeue=True)


def _output_bytes() -> int:
    """It grows only where the output is a file, as a batch job's is."""
    try:
        return os.fstat(1).st_size + os.fstat(2).st_size
    except OSError:
        return 0
