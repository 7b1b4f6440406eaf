"""Supervises the running command: it asks for checkpoints, looks for hangs, and keeps the program informed.

Each duty has its own thread, so that neither a slow probe nor a slow daemon can make the job miss its time limit.
"""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from slurm_power.history.records import DIMMED_SOURCES, failure_rate_per_gpu_s
from slurm_power.job import policy
from slurm_power.job.attempts import earlier_attempts
from slurm_power.job.child import Child
from slurm_power.job.environment import JobEnvironment, RunOptions, log
from slurm_power.job.folder import Progress, RunFolder, sweep
from slurm_power.job.hang import Hang, HangDetector, is_dimmed
from slurm_power.job.policy import AttemptOutcome, CheckpointRequest
from slurm_power.job.probe import Sampler
from slurm_power.slurm.own_job import JobState
from slurm_power.slurm.records import SlurmError
from slurm_power.units import format_duration

if TYPE_CHECKING:
    from slurm_power.job.slurm_link import SlurmLink

_TICK_S = 0.5
_HEARTBEAT_EVERY_S = 30.0
_DIMMING_EVERY_S = 2.0
_SECOND_REPORT_S, _REPORT_EVERY_S = 45.0, 3600.0  # The agents' first full report comes after 30 s.
_SWEEP_EVERY_S = 3600.0
_FIRST_TASK_PROBE_S, _MAX_TASK_PROBE_S = 5.0, 60.0  # between probes for tasks that outlast the leader's
_FRESH_STATE_S = 2.0
_VERDICT_IS_LATE_S, _VERDICT_TIMEOUT_S = 2.5, 15.0  # both well within the timeouts of api.py
_GPUS_PER_NODE_IF_UNKNOWN = 8


class Supervisor:
    def __init__(
        self, child: Child, options: RunOptions, env: JobEnvironment, folder: RunFolder, program: str, started_at: float
    ) -> None:
        self.child, self.options, self.env, self.folder, self.started_at = child, options, env, folder, started_at
        self.slurm: SlurmLink | None = None
        if env.job_id is not None:
            from slurm_power.job.slurm_link import connect  # The config's schema is slow to import.

            self.slurm = connect(env, options, folder)
        self.sampler = Sampler(env, folder.path, self.slurm.job if self.slurm else None)
        self.earlier = earlier_attempts(folder, program, env.job_id or 0)
        self.stop: CheckpointRequest | None = None  # what the program has been asked to stop for
        self.outcome: AttemptOutcome | None = None  # set when the command must not go on
        self.own_signal: int | None = None  # one that we have sent through Slurm, so that it comes back to us
        self._is_closed = threading.Event()
        self._progress: Progress | None = None
        self._orders: dict[str, Any] = {"request": 0}  # for orders.json, which api.py reads
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._requested_for, self._requested_at = "", 0.0
        self._has_given_verdict = False
        self._to_record = list(self.earlier)
        self._failures_per_s: float | None = None
        cap = os.environ.get("SLURM_POWER_CAP_W", "")
        self._cap_w = self._undimmed_w = int(cap) if cap.isdecimal() else None

    def supervise(self) -> bool:
        """Return when the command has ended or `outcome` is set. True if it ended well, but other tasks hang."""
        watches_other_tasks = self.options.ends_hangs and self.env.tasks > 1
        if self.child.wait(0) is None or watches_other_tasks:
            self.child.on_signal = self._signals.put
            for duty in (self._give_orders, self._beat, self._tidy, self._learn, self._watch_limit, self._find_hangs):
                threading.Thread(target=self._guarded, args=(duty,), daemon=True).start()
        while self.child.wait(0.25) is None and not self.outcome:
            pass
        hang = watches_other_tasks and self.child.status == 0 and not self.stop and self._await_other_tasks()
        self._is_closed.set()
        return hang

    @property
    def label(self) -> str:
        return self.slurm.job.label if self.slurm else ""

    @property
    def job_state(self) -> JobState | None:
        return self.slurm.state if self.slurm else None

    def poll(self, *, is_planned: bool = False) -> JobState | None:
        return self.slurm.poll(is_planned=is_planned) if self.slurm else None

    def why_not_requeue(self, *, is_fruitless: bool = False) -> str | None:
        if not self.slurm:
            return "it is not a Slurm job"
        signals = set(self.child.signals.copy()) - {self.own_signal}
        fruitless = [*(attempt.is_fruitless for attempt in self.earlier), is_fruitless]
        return policy.why_not_requeue(self.options, self.env.attempt, self.slurm.state, fruitless, signals)

    def signal_all_tasks(self, number: int) -> None:
        if self.env.tasks == 1 or self.env.step is None or not self.slurm:
            self.child.send(number)
            return
        self.own_signal = number
        try:
            self.slurm.job.signal_step(self.env.step, number, self.env.het_ids)
        except SlurmError as error:
            log(f"cannot signal the other tasks: {error}")

    def record_earlier_attempts(self) -> None:
        """Send the recorder the summaries that earlier attempts could not."""
        attempts, self._to_record = self._to_record, []
        for attempt in attempts:
            attempt.folder.shrink()
            if self.slurm and not attempt.is_recorded:
                attempt.save(is_recorded=self.slurm.daemons.record(attempt.summary))

    def _guarded(self, duty: Callable[[], None]) -> None:
        try:
            duty()
        except Exception as error:  # Our own fault never costs a job.
            log(f"a part of the wrapper has failed ({error!r}), and the command goes on; please report this")

    def _ticks(self, every_s: float = _TICK_S) -> Iterator[float]:
        """Yield the monotonic time at intervals, for as long as the command is supervised."""
        while not (self._is_closed.is_set() or self.outcome):
            yield time.monotonic()
            self._is_closed.wait(every_s)

    def _await_other_tasks(self) -> bool:
        """Keep looking for a hang until the other tasks have ended. Return whether they hang."""
        began_s, interval_s = time.monotonic(), _FIRST_TASK_PROBE_S
        probe_due_s = began_s + interval_s
        while len(self.folder.ended_tasks()) < self.env.tasks - 1:
            if self.outcome:
                return True
            if any(at_s > began_s for at_s in self.child.signals.copy().values()):
                break  # Whoever sent it expects task 0 to be gone.
            if time.monotonic() >= probe_due_s:  # A task that was killed leaves no status in the folder.
                if not any(reading.processes for reading in self.sampler.all_nodes().values()):
                    break
                interval_s = min(2 * interval_s, _MAX_TASK_PROBE_S)
                probe_due_s = time.monotonic() + interval_s
            time.sleep(0.25)
        return False

    def _give_orders(self) -> None:
        written = None
        for _ in self._ticks():
            self._progress = self.folder.progress() or self._progress
            if self.slurm and policy.can_resume(self.options, self._progress):
                self._follow_slurm(self.slurm)
            self._orders["interval_s"] = self._checkpoint_interval_s()
            if (orders := dict(self._orders)) != written and self.folder.write("orders", orders):
                written = orders

    def _follow_slurm(self, slurm: "SlurmLink") -> None:
        if "is_preemptible" not in self._orders:
            self._orders["is_preemptible"] = False
            with contextlib.suppress(SlurmError):
                self._orders["is_preemptible"] = slurm.job.may_be_preempted()
        signals = {self._signals.get() for _ in range(self._signals.qsize())}
        ranks_await_verdict = not self._has_given_verdict and self.folder.read_mark("terminated")
        if ranks_await_verdict or (self._orders["is_preemptible"] and signal.SIGTERM in signals):
            self._give_sigterm_verdict(slurm)
        elif signals & {signal.SIGCONT, signal.SIGTERM}:
            slurm.poll(is_planned=True)
        slurm.poll_if_due()
        if self._due_request(slurm) and time.monotonic() - slurm.read_s > _FRESH_STATE_S:
            slurm.poll(is_planned=True)  # An admin may have raised the limit.
        if request := self._due_request(slurm):
            if request.reason == self._requested_for:  # Its deadline has come.
                text = f"was still running just before {policy.STOPPED_FOR[request.reason]}"
                self.outcome = AttemptOutcome(request.reason, text, wants_requeue=True)
            else:
                self._request_checkpoint(request)

    def _give_sigterm_verdict(self, slurm: "SlurmLink") -> None:
        """Let the ranks know whether a SIGTERM opens a preemption's grace time, or means that they must end."""
        self._has_given_verdict = True
        poll = slurm.begin_poll(_VERDICT_TIMEOUT_S)
        poll.join(_VERDICT_IS_LATE_S)
        if poll.is_alive():
            self.folder.mark("asking", "1")  # The ranks wait longer only if they know that we are alive.
            poll.join(_VERDICT_TIMEOUT_S - _VERDICT_IS_LATE_S)
        is_grace_time = slurm.state and slurm.state.is_running and slurm.state.is_preempted
        self.folder.mark("verdict", "preempted" if is_grace_time else "end")

    def _due_request(self, slurm: "SlurmLink") -> CheckpointRequest | None:
        """A request that is new, or the last one again once it is past its deadline."""
        # A command that has ended by itself must not pass for one that has stopped when asked.
        if self.child.status is not None or not slurm.state:
            return None
        asked_at = self._requested_at if self._requested_for == "time_limit" else 0
        request = policy.find_request(self.options, slurm.state, self._progress, time.time(), slurm.lead_s, asked_at)
        if not request or request.reason != self._requested_for:
            return request
        return request if time.time() >= request.deadline_at and not self.why_not_requeue() else None

    def _request_checkpoint(self, request: CheckpointRequest) -> None:
        self._requested_for, self._requested_at = request.reason, time.time()
        why_not = self.why_not_requeue()
        if not policy.can_be_asked(self.options, self._progress) or (why_not and request.reason == "drain"):
            return
        log(f"{request.text}; asking for a checkpoint" + (f", but no requeue: {why_not}" if why_not else ""))
        # A program may exit on the signal whether or not a requeue follows, and then it has not finished.
        self.stop = request if self.options.signal or not why_not else None
        self._orders |= {"request": self._orders["request"] + 1, "is_stop": bool(self.stop)}
        if self.options.signal:
            self.folder.write("orders", dict(self._orders))  # The followers must know before their commands end.
            self.signal_all_tasks(self.options.signal)

    def _checkpoint_interval_s(self) -> float | None:
        if self.options.checkpoint_every_s is not None:
            return self.options.checkpoint_every_s or None
        newest_first = (self._progress, *(attempt.progress for attempt in reversed(self.earlier)))
        save_s = next((progress.save_s for progress in newest_first if progress and progress.saves), None)
        return round(policy.best_interval_s(save_s, self._failures_per_s))

    def _beat(self) -> None:
        for _ in self._ticks(_HEARTBEAT_EVERY_S):
            self.folder.forget_old_decisions()
            with contextlib.suppress(OSError):
                os.utime(self.folder.path / "run.json")  # If we are killed, this shows until when the attempt ran.

    def _tidy(self) -> None:
        self.record_earlier_attempts()
        for _ in self._ticks(_SWEEP_EVERY_S):
            sweep(self.folder, self.env.cluster, self.slurm.ended_jobs if self.slurm else lambda _: ())

    def _learn(self) -> None:
        """Learn the job's failure rate, for the checkpoint interval, and its limit when it is not dimmed."""
        on_node = os.environ.get("SLURM_GPUS_ON_NODE", "")
        gpus = self.env.nodes * (int(on_node) if on_node.isdecimal() else _GPUS_PER_NODE_IF_UNKNOWN)
        for _ in self._ticks():
            if not (progress := self._progress):
                continue
            is_first, report, rate_per_gpu_s = self._failures_per_s is None, None, None
            if self.slurm:
                report, rate_per_gpu_s = self.slurm.daemons.job_report(), self.slurm.daemons.failures_per_gpu_s()
            if report:
                gpus = gpus if is_first else report["attempts"][-1]["gpus"]
                limits_w = [int(limit["watts"]) for limit in report["limits"] if limit["source"] not in DIMMED_SOURCES]
                self._undimmed_w = self._cap_w or min(limits_w, default=self._undimmed_w)
            self._failures_per_s = max(1, progress.gpus or gpus) * (rate_per_gpu_s or failure_rate_per_gpu_s())
            self._is_closed.wait(_SECOND_REPORT_S if is_first else _REPORT_EVERY_S)

    def _watch_limit(self) -> None:
        for _ in self._ticks():
            if self._progress and self.env.has_gpus:
                self._orders["is_dimmed"] = is_dimmed(self.sampler.local_gpus(), self._undimmed_w)
                self._is_closed.wait(_DIMMING_EVERY_S - _TICK_S)

    def _find_hangs(self) -> None:
        if not (after_s := self.options.hang_after_s):
            return
        detector, checked_s, continued_s = HangDetector(after_s, self.sampler), time.monotonic(), None
        for now_s in self._ticks():
            # A suspension is no hang, and it takes two signs to see every one. A frozen process gets no SIGCONT, and
            # a suspension that falls within a probe leaves no gap between checks.
            before_s, continued_s = continued_s, self.child.signals.get(signal.SIGCONT)
            if continued_s != before_s or now_s - checked_s > max(after_s / 4, 4 * _TICK_S):
                detector.reset(now_s)
            progress = self._progress
            if hang := detector.check(now_s, progress, _output_bytes()):
                if (state := self.poll()) and state.is_paused:
                    detector.reset(time.monotonic())
                elif self.folder.progress() in (None, progress) and not self._is_closed.is_set():
                    self._handle_hang(hang)
                    detector.back_off(hang, time.monotonic())
            checked_s = time.monotonic()

    def _handle_hang(self, hang: Hang) -> None:
        text = f"no progress for {format_duration(hang.seconds)}, and no GPU at work"
        if stacks_path := self.folder.save_stacks(self.sampler.stacks()):
            text += f"; stacks in {stacks_path}"
        if not self.options.ends_hangs:
            log(f"{text}; the job goes on, since it may only be quiet; --hang-after TIME restarts a job that hangs")
            return
        log(text)
        # Ranks that only wait for one that has failed show a bug, which a restart would meet again.
        if raised := self.folder.read_mark("raised"):
            self.outcome = AttemptOutcome("failed", f"was stuck after {raised}")
        elif hang.has_lost_tasks:
            self.outcome = AttemptOutcome("failed", "was stuck after a task had ended")
        else:
            self.outcome = AttemptOutcome("hang", "hung", wants_requeue=True)


def _output_bytes() -> int:
    """It grows only where the output is a file, as a batch job's is."""
    try:
        return os.fstat(1).st_size + os.fstat(2).st_size
    except OSError:
        return 0
