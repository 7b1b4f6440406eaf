"""The end of an attempt: find out why it ended, report that, and requeue the job if that can help."""

import contextlib
import shutil
import signal
import time
from collections.abc import Callable

from slurm_power.job import policy
from slurm_power.job.attempts import Attempt, summarize, summary_lines
from slurm_power.job.environment import log
from slurm_power.job.policy import ENDING_SIGNALS, UNFINISHED, AttemptOutcome, CommandExit
from slurm_power.job.supervisor import Supervisor
from slurm_power.slurm import hostlist
from slurm_power.slurm.own_job import JobState
from slurm_power.slurm.records import SlurmError
from slurm_power.units import format_duration
from slurm_power.wire.limits import REQUEUE_REQUEST_LASTS_S

_CHECKPOINT_TIMEOUT_S = 600.0  # for the other tasks to finish their part of a checkpoint
_OTHER_TASKS_TIMEOUT_S = 2.0  # for them to end, when no stop was asked for
# After a crash, the watchdog gets time to requeue the job. Its requeue is the better one, since it drains the faulty
# node and keeps the others. How long depends on what the probe has found.
_WAIT_IF_NO_FAULT_S, _WAIT_IF_GPU_BROKEN_S, _WAIT_IF_NODE_SILENT_S = 3.0, 10.0, 30.0
_SLOW_PROBE_S = 10.0
_CHECK_EVERY_S = 3.0
_SIGTERM_TIMEOUT_S = 30.0  # from a requeue until Slurm ends us
_RELAY_DELAY_S = 5.0  # from a daemon's last chance to requeue the job until we would get its signal
_SIGNAL_LASTS_S = 600.0  # A command that has outlived a signal for so long did not end because of it.


class AttemptEnd:
    """With `other_tasks_hang`, our own command has ended well."""

    def __init__(self, supervisor: Supervisor, *, other_tasks_hang: bool) -> None:
        self._supervisor, self._other_tasks_hang = supervisor, other_tasks_hang
        self._child, self._options = supervisor.child, supervisor.options
        self._env, self._folder = supervisor.env, supervisor.folder
        ended_at = None if other_tasks_hang else self._child.ended_at
        self._span = supervisor.started_at, ended_at or time.time()
        self._signals_since_s = time.monotonic() - _SIGNAL_LASTS_S

    def handle(self) -> int | None:
        """Return the wrapper's exit status, or None to decide anew, since the command has ended meanwhile."""
        supervisor, env = self._supervisor, self._env
        status = None if self._other_tasks_hang else self._child.wait(0)  # None if it is we who end the attempt
        if status is None and supervisor.outcome:
            outcome = self._unless_stopped_from_outside(supervisor.outcome)
        else:
            outcome = policy.judge(self._options, self._examine(status or 0))
        if self._is_superseded():
            log(f"attempt {self._env.attempt} of job {supervisor.label} has ended late; a later one has taken over")
            self._child.end()
            return status or UNFINISHED

        progress = self._folder.progress()
        summary = summarize(env.job_id or 0, env.attempt, *self._span, outcome.ending, progress)
        attempt = Attempt(self._folder, summary, progress, is_recorded=False)
        why_not = supervisor.why_not_requeue(is_fruitless=attempt.is_fruitless)
        will_requeue = outcome.wants_requeue and not why_not
        # The report comes before the requeue, since Slurm may then kill us with no warning.
        self._report(attempt, outcome, why_not, will_requeue=will_requeue)

        # The report may have taken seconds, in which the command can end and its user can stop it.
        was_running = status is None and not self._other_tasks_hang
        if was_running and self._child.wait(0) is not None:
            return None
        is_requeued = will_requeue and self._requeue(attempt, was_running=was_running)
        if is_requeued is None:
            return None
        if not is_requeued:
            self._clean_up(outcome)
        if status is None:
            self._end_all_tasks(is_requeued=is_requeued)
        if is_requeued:  # The rest of the script must not take this for the command's end.
            self._wait(_SIGTERM_TIMEOUT_S)

        if status is None:
            return 1 if outcome.ending == "failed" else UNFINISHED
        is_unfinished = outcome.wants_requeue or bool(progress and progress.is_stopping)
        return UNFINISHED if is_unfinished and not status else status

    def _outside_signals(self) -> set[int]:
        recent = {number for number, at_s in self._child.signals.copy().items() if at_s > self._signals_since_s}
        return recent - {self._supervisor.own_signal}

    def _got_ending_signal(self) -> bool:
        return bool(ENDING_SIGNALS & self._outside_signals())

    def _wait(self, timeout_s: float, is_done: Callable[[], bool] = lambda: False) -> None:
        """A signal to end cuts it short. `is_done` may ask Slurm, so it is called only every few seconds."""
        deadline_s, check_due_s = time.monotonic() + timeout_s, 0.0
        while (now_s := time.monotonic()) < deadline_s and not self._got_ending_signal():
            if now_s >= check_due_s:
                if is_done():
                    return
                check_due_s = now_s + _CHECK_EVERY_S
            time.sleep(0.02)

    # Why it ended

    def _unless_stopped_from_outside(self, outcome: AttemptOutcome) -> AttemptOutcome:
        # Slurm was asked just before a deadline was called, and there is no time to ask again.
        state = self._supervisor.job_state if outcome.ending in policy.STOPPED_FOR else self._supervisor.poll()
        if (state and not state.is_running) or (outcome.ending != "preempted" and self._got_ending_signal()):
            return AttemptOutcome("stopped", "was stopped from outside")
        return outcome

    def _examine(self, status: int) -> CommandExit:
        """Gather what is needed to judge the command's exit. A plain success costs no request."""
        supervisor, stop, fault = self._supervisor, self._supervisor.stop, None
        if self._env.tasks > 1 and (stop or (not status and self._folder.progress())):
            status = self._await_other_tasks(status)

        def as_known_now() -> CommandExit:
            signals, progress = self._outside_signals(), self._folder.progress()
            return CommandExit(status=status, signals=signals, state=supervisor.job_state, stop=stop, progress=progress)

        if status or stop or self._got_ending_signal():
            state = supervisor.poll(is_planned=bool(stop))
            is_moved = state is not None and state.is_requeued and bool(state.down)
            if is_moved or policy.judge(self._options, as_known_now()).ending == "failed":
                fault = self._find_fault()
        return as_known_now()._replace(raised=self._folder.read_mark("raised"), fault=fault)

    def _await_other_tasks(self, status: int) -> int:
        """After a stop, return the first failure among all tasks, since a checkpoint needs every task's part."""
        stop = self._supervisor.stop
        timeout_s = min(_CHECKPOINT_TIMEOUT_S, stop.deadline_at - time.time()) if stop else _OTHER_TASKS_TIMEOUT_S
        deadline_s = time.monotonic() + timeout_s
        while len(ended := self._folder.ended_tasks()) < self._env.tasks - 1 and time.monotonic() < deadline_s:
            state = self._supervisor.job_state
            if self._got_ending_signal() and not (state and state.is_preempted):
                break
            time.sleep(0.1)
        return next(filter(None, (status, *ended.values())), 0) if stop else status

    def _find_fault(self) -> str | None:
        """Only a broken GPU or a lost node counts. A drain may be for anything, and the watchdog knows its own."""
        supervisor, state = self._supervisor, self._supervisor.job_state
        if not (state and state.can_requeue):
            return None
        if state.is_running and self._env.has_gpus:
            began_s = time.monotonic()
            readings = supervisor.sampler.all_nodes()
            probe_s = time.monotonic() - began_s
            broken = [each.node for each in readings.values() if any(gpu.is_broken for gpu in each.gpus or ())]
            if not supervisor.sampler.is_complete(readings) and probe_s > _SLOW_PROBE_S:
                timeout_s = _WAIT_IF_NODE_SILENT_S
            elif broken:
                timeout_s = _WAIT_IF_GPU_BROKEN_S
            else:
                timeout_s = _WAIT_IF_NO_FAULT_S - probe_s
            self._wait(timeout_s, lambda: not (supervisor.poll() or JobState()).is_running)
            state = supervisor.poll() or state
            if broken:
                return f"a GPU of {hostlist.fold(broken)} is broken"
        return f"{hostlist.fold(state.down)} is down" if state.down else None

    def _is_superseded(self) -> bool:
        """Whether our node was frozen or cut off, and the next attempt has already reported this one."""
        state = self._supervisor.job_state
        return bool(state and state.is_requeued and (self._folder.read("summary") or not self._folder.read("run")))

    # What follows

    def _report(self, attempt: Attempt, outcome: AttemptOutcome, why_not: str | None, *, will_requeue: bool) -> None:
        supervisor, report, restarts_early = self._supervisor, None, False
        attempt.save(is_recorded=False)
        if supervisor.slurm:
            is_recorded, report, restarts_early = supervisor.slurm.daemons.report_end(
                attempt.summary, supervisor.record_earlier_attempts, will_requeue=will_requeue
            )
            if is_recorded:
                attempt.save(is_recorded=True)
        has_stepped_in = outcome.wants_requeue or self._child.status is None or self._other_tasks_hang
        if self._options.is_quiet and not has_stepped_in:
            return
        text = f"after {format_duration(attempt.summary.seconds)}, "
        if attempt.progress and attempt.progress.steps:
            text += f"at step {attempt.progress.step}, "
        text += f"job {supervisor.label} {outcome.text}" if supervisor.label else f"the command {outcome.text}"
        if will_requeue:
            text += "; requeueing it" if restarts_early else "; requeueing it, to start in two minutes or later"
        elif outcome.wants_requeue:
            text += f"; no requeue: {why_not}"
        elif outcome.ending == "failed" and not why_not:
            text += "; no node's fault shows, so no requeue"
        log(text)
        if supervisor.slurm:
            runs = [*(earlier.summary for earlier in self._supervisor.earlier), attempt.summary]
            for line in summary_lines(runs, report, has_gpus=bool(self._env.has_gpus)):
                log(line)

    def _requeue(self, attempt: Attempt, *, was_running: bool) -> bool | None:
        """Return whether Slurm is ending this attempt, or None if the command has finished while Slurm was away."""
        supervisor, began_s = self._supervisor, time.monotonic()
        if why_not := supervisor.why_not_requeue(is_fruitless=attempt.is_fruitless):
            log(f"no requeue after all: {why_not}")
            return False
        assert supervisor.slurm  # Outside Slurm there is always a reason not to.

        def is_ending() -> bool:
            """Slurm's SIGTERM may hit the very scontrol that has asked for the requeue."""
            return any(self._child.signals.get(number, 0) > began_s for number in ENDING_SIGNALS)

        def has_finished() -> bool:
            return was_running and not supervisor.stop and self._child.wait(0) == 0

        try:
            is_done = supervisor.slurm.requeue(is_ending, has_finished)
        except SlurmError as error:
            log(f"cannot requeue the job: {error}; to run it again: scontrol requeue {supervisor.label}")
            return False
        if is_done is None:  # A daemon may yet carry out the request, so the rest of the script must not begin.
            self._wait(REQUEUE_REQUEST_LASTS_S + _RELAY_DELAY_S)
            return True if is_ending() else None
        if not is_done:
            log("the job has been cancelled or requeued meanwhile, and is left so")
        return True

    def _clean_up(self, outcome: AttemptOutcome) -> None:
        """Remove the folders of all attempts, unless somebody else may yet restart the job."""
        state = self._supervisor.job_state
        may_restart = state is not None and state.can_requeue and (state.is_running or state.is_requeued)
        if may_restart and outcome.ending not in ("finished", "failed"):
            self._folder.mark("closed", "1")  # It lets the followers exit.
            return
        if outcome.ending == "finished" and not self._options.ends_hangs:
            shutil.rmtree(self._folder.stacks_path, ignore_errors=True)  # It was only quiet.
        for folder in (*(earlier.folder for earlier in self._supervisor.earlier), self._folder):
            folder.discard()

    def _end_all_tasks(self, *, is_requeued: bool) -> None:
        self._child.end()
        if self._env.tasks > 1 and not is_requeued:
            with contextlib.suppress(OSError):
                self._supervisor.signal_all_tasks(signal.SIGTERM)
