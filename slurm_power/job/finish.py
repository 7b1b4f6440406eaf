"""The end of an attempt: find out why, say so, and requeue if that can help."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from slurm_power.job import policy
from slurm_power.job.attempts import Attempt, summarize
from slurm_power.job.contact import NODES_REPORT_S
from slurm_power.job.log import say
from slurm_power.job.policy import ENDING_SIGNALS, UNFINISHED, Exit, Outcome
from slurm_power.job.readings import broken_nodes
from slurm_power.job.summary import totals
from slurm_power.job.supervisor import Supervisor
from slurm_power.slurm import hostlist
from slurm_power.slurm.parse import SlurmError
from slurm_power.units import format_duration
from slurm_power.wire.limits import ORDER_LASTS_S

STOP_PATIENCE_S = 600.0  # for the other tasks to finish their part of a checkpoint
_DAEMONS_PATIENCE_S = 2.0
_FAULT_SHOWS_S = 3.0  # for the watchdog to hear of a fault that has crashed the command
_WATCHDOG_ACTS_S = 10.0  # Its requeue is the better one, since it drains the node and keeps the others.
_SILENCE_SHOWS_S = 30.0
_SIGTERM_COMES_S = 30.0
_ORDER_SHOWS_S = 5.0
_SIGNAL_LASTS_S = 600.0  # A command that has outlived one for so long did not end of it.


class Finish:
    def __init__(self, supervisor: Supervisor, *, has_tasks_left: bool = False) -> None:
        """With `has_tasks_left`, our own command has ended well, but the other tasks have yet to end."""
        self._has_tasks_left = has_tasks_left
        self._supervisor, self._run, self._contact = supervisor, supervisor.run, supervisor.contact
        self._place, self._folder, self._child = self._run.place, self._run.folder, self._run.child
        self._ended_at = time.time() if has_tasks_left else self._child.ended_at or time.time()
        self._signals_since_s = time.monotonic() - _SIGNAL_LASTS_S

    @property
    def _label(self) -> str:
        return self._contact.job.label if self._contact.job else self._place.label

    def __call__(self) -> int:
        """Return the wrapper's exit status."""
        self._supervisor.close()
        status = self._child.wait(0)
        if self._has_tasks_left:
            status = None
        if status is None and self._supervisor.outcome:
            outcome = self._overrule(self._supervisor.outcome)
        else:
            outcome = policy.judge(self._run.options, self._examine(status or 0))
        if self._is_superseded():
            say(f"attempt {self._place.attempt} of job {self._label} has ended late; a later one has taken over")
            self._child.end()
            return status or UNFINISHED
        progress = self._folder.progress()
        summary = summarize(
            self._place.job_id or 0, self._place.attempt, self._run.started_at, self._ended_at, outcome.ending, progress
        )
        attempt = Attempt(self._folder, summary, progress, is_recorded=False)
        why_not = self._supervisor.why_not_requeue(is_fruitless=attempt.is_fruitless)
        is_requeue = outcome.wants_requeue and not why_not
        # All is said before the requeue, since Slurm may then kill us with no warning.
        self._report(attempt, outcome, why_not, is_requeue=is_requeue)
        # The report may have taken seconds, in which the command can end and its user can stop it.
        is_running = status is None and not self._has_tasks_left
        if is_running and self._child.wait(0) is not None:
            return Finish(self._supervisor)()
        if is_requeue and (why_not := self._supervisor.why_not_requeue(is_fruitless=attempt.is_fruitless)):
            say(f"no requeue after all: {why_not}")
        is_requeued = is_requeue and not why_not and self._requeue(is_running=is_running)
        if is_requeued is None:
            return Finish(self._supervisor)()
        self._tidy(outcome, is_requeued=is_requeued)
        if status is None:
            self._end_all(is_requeued=is_requeued)
        if is_requeued:  # The rest of the script must not take this for the command's end.
            self._wait(_SIGTERM_COMES_S, lambda: False, 0.05)
        if status is None:
            return 1 if outcome.ending == "failed" else UNFINISHED
        is_unfinished = outcome.wants_requeue or bool(progress and progress.is_stopping)
        return UNFINISHED if is_unfinished and not status else status

    def _is_superseded(self) -> bool:
        """Our node was frozen or cut off, and the next attempt has already spoken for this one."""
        standing = self._supervisor.standing
        return bool(
            standing and standing.is_requeued and (self._folder.read("summary") or not self._folder.read("run"))
        )

    def _outside_signals(self) -> set[int]:
        recent = {number for number, at_s in self._child.signals.copy().items() if at_s > self._signals_since_s}
        return recent - {self._supervisor.own_signal}

    def _wait(self, seconds: float, is_done: Callable[[], object], every_s: float) -> None:
        """No longer than until we are told to end."""
        deadline_s, due_s = time.monotonic() + seconds, 0.0
        while (now_s := time.monotonic()) < deadline_s and ENDING_SIGNALS.isdisjoint(self._outside_signals()):
            if now_s >= due_s and is_done():
                return
            due_s = max(due_s, now_s + every_s) if now_s >= due_s else due_s
            time.sleep(0.02)

    def _is_taken_over(self) -> bool:
        standing = self._supervisor.poll()
        return not (standing and standing.is_running)

    def _overrule(self, outcome: Outcome) -> Outcome:
        # Slurm was asked just before a deadline was called, and there is no time to ask again.
        standing = self._supervisor.standing if outcome.ending in policy.STOPPED_FOR else self._supervisor.poll()
        if (standing and not standing.is_running) or (
            outcome.ending != "preempted" and ENDING_SIGNALS & self._outside_signals()
        ):
            return Outcome("stopped", "was stopped from outside")
        return outcome

    def _examine(self, status: int) -> Exit:
        supervisor, stop, fault = self._supervisor, self._supervisor.stop, None
        if self._place.tasks > 1 and (stop or (not status and self._folder.progress())):
            status = self._await_tasks(status)
        if status or stop or self._outside_signals() & ENDING_SIGNALS:
            standing = supervisor.poll(is_planned=bool(stop))
            progress = self._folder.progress()
            first = Exit(
                status=status, standing=standing, stop=stop, progress=progress, signals=self._outside_signals()
            )
            is_moved = standing is not None and standing.is_requeued and bool(standing.down)
            if is_moved or policy.judge(self._run.options, first).ending == "failed":
                fault = self._find_fault()
        return Exit(
            status=status,
            signals=self._outside_signals(),
            standing=supervisor.standing,
            stop=stop,
            progress=self._folder.progress(),
            raised=self._folder.marked("raised"),
            fault=fault,
        )

    def _await_tasks(self, status: int) -> int:
        """After a stop, return the worst status, since a checkpoint needs every task's part."""
        stop = self._supervisor.stop
        deadline_s = time.monotonic() + (min(STOP_PATIENCE_S, stop.deadline_at - time.time()) if stop else 2)
        while len(ended := self._folder.ended_tasks()) < self._place.tasks - 1 and time.monotonic() < deadline_s:
            standing = self._supervisor.standing
            if ENDING_SIGNALS & self._outside_signals() and not (standing and standing.is_preempted):
                break
            time.sleep(0.1)
        return (status or next((other for other in ended.values() if other), 0)) if stop else status

    def _find_fault(self) -> str | None:
        """Only a broken GPU or a lost node counts. A drain may be for anything, and the watchdog knows its own."""
        supervisor, standing = self._supervisor, self._supervisor.standing
        if not (standing and standing.can_requeue):
            return None
        broken: list[str] = []
        if standing.is_running and self._place.has_gpus:
            began_s, readings = time.monotonic(), supervisor.eyes.everywhere()
            broken = broken_nodes(readings)
            looked_s = time.monotonic() - began_s
            is_silent = not supervisor.eyes.is_whole(readings) and looked_s > _WATCHDOG_ACTS_S
            patience_s = _SILENCE_SHOWS_S if is_silent else _WATCHDOG_ACTS_S if broken else _FAULT_SHOWS_S - looked_s
            self._wait(patience_s, self._is_taken_over, _FAULT_SHOWS_S)
            standing = supervisor.poll() or standing
        if broken:
            return f"a GPU of {hostlist.fold(broken)} is broken"
        return f"{hostlist.fold(standing.down)} is down" if standing.down else None

    def _ask_daemons(self, attempt: Attempt, *, is_requeue: bool) -> dict[str, Any]:
        questions: dict[str, Callable[[], object]] = {
            "is_recorded": lambda: self._contact.record(attempt.summary),
            "earlier": self._supervisor.catch_up,
            "report": self._contact.job_report,
            "is_hastened": lambda: is_requeue and self._contact.hasten_restart(),
        }
        answers: dict[str, Any] = {}

        def put(name: str) -> None:
            answers[name] = questions[name]()

        threads = [threading.Thread(target=put, args=(name,), daemon=True) for name in questions]
        deadline_s = time.monotonic() + max(_DAEMONS_PATIENCE_S, NODES_REPORT_S - attempt.summary.seconds)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline_s - time.monotonic()))
        return dict(answers)

    def _report(self, attempt: Attempt, outcome: Outcome, why_not: str | None, *, is_requeue: bool) -> None:
        attempt.keep(is_recorded=False)
        answers = self._ask_daemons(attempt, is_requeue=is_requeue)
        if answers.get("is_recorded"):
            attempt.keep(is_recorded=True)
        has_stepped_in = outcome.wants_requeue or self._child.status is None or self._has_tasks_left
        if self._run.options.is_quiet and not has_stepped_in:
            return
        progress, name = attempt.progress, f"job {self._label}" if self._label else "the command"
        when = f"after {format_duration(attempt.summary.seconds)}"
        when += f", at step {progress.step}," if progress and progress.steps else ","
        if is_requeue:
            sequel = "; requeueing it" + ("" if answers.get("is_hastened") else ", to start in two minutes or later")
        elif outcome.wants_requeue:
            sequel = f"; no requeue: {why_not}"
        else:
            sequel = "; no node's fault shows, so no requeue" * (outcome.ending == "failed" and not why_not)
        say(f"{when} {name} {outcome.text}{sequel}")
        if self._place.job_id is not None:
            runs = [*(earlier.summary for earlier in self._supervisor.earlier), attempt.summary]
            for line in totals(runs, answers.get("report"), has_gpus=bool(self._place.has_gpus)):
                say(line)

    def _requeue(self, *, is_running: bool) -> bool | None:
        """Return whether Slurm is ending this attempt, or None if the command has finished while Slurm was away.

        Slurm's SIGTERM may hit the very command that has asked for the requeue.
        """
        began_s = time.monotonic()

        def is_ending() -> bool:
            return any(self._child.signals.get(number, 0) > began_s for number in ENDING_SIGNALS)

        def has_finished() -> bool:
            return is_running and not self._supervisor.stop and self._child.wait(0) == 0

        try:
            is_done = self._supervisor.slurm.requeue(is_ending, has_finished) if self._supervisor.slurm else True
        except SlurmError as error:
            say(f"cannot requeue the job: {error}; to run it again: scontrol requeue {self._label}")
            return False
        if is_done is None:  # A daemon may yet carry out the order, so the rest of the script must not begin.
            self._wait(ORDER_LASTS_S + _ORDER_SHOWS_S, lambda: False, 0.05)
            return True if is_ending() else None
        if not is_done:
            say("the job has been cancelled or requeued meanwhile, and is left so")
        return True

    def _tidy(self, outcome: Outcome, *, is_requeued: bool) -> None:
        standing = self._supervisor.standing
        is_cancelled = standing is not None and not (standing.is_running or standing.is_requeued)
        is_final = outcome.ending in ("finished", "failed") or not (standing and standing.can_requeue) or is_cancelled
        if is_final and not is_requeued:
            if outcome.ending == "finished" and not self._run.options.ends_hangs:
                self._folder.discard_stacks()  # It was only quiet.
            for folder in (*(earlier.folder for earlier in self._supervisor.earlier), self._folder):
                folder.discard()
        elif not is_requeued:
            self._folder.mark("closed", "1")

    def _end_all(self, *, is_requeued: bool) -> None:
        self._child.end()
        if self._place.tasks > 1 and not is_requeued:
            with contextlib.suppress(OSError):
                self._supervisor.signal_all(signal.SIGTERM)
