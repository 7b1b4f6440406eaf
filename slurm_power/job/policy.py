"""The wrapper's rules: when to ask for a checkpoint, what an exit means, and whether to requeue. No I/O."""

import math
import signal
from collections.abc import Collection, Sequence
from typing import NamedTuple

from slurm_power.history.records import Ending
from slurm_power.job.environment import RunOptions
from slurm_power.job.folder import Progress
from slurm_power.slurm import hostlist
from slurm_power.slurm.own_job import JobState
from slurm_power.text import printable
from slurm_power.units import format_duration

UNFINISHED = 75  # EX_TEMPFAIL: the command was stopped before its work was done.
FIRST_INTERVAL_S = 300.0  # until a save has been timed
MIN_INTERVAL_S, MAX_INTERVAL_S = 60.0, 4 * 3600.0
MAX_FRUITLESS = 3
STOPPED_FOR = {"time_limit": "its time limit", "preempted": "a preemption", "drain": "a drain"}
ENDING_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
# What `scancel --signal` and `scancel JOB.STEP` leave of a command, or of the tasks that a launcher reports on.
_KILLED_STATUSES = {status for n in (*ENDING_SIGNALS, signal.SIGKILL) for status in (-n, 128 + n)}
_MARGIN_S = 300.0
_REQUEUE_ALLOWANCE_S = 15.0  # before the job's end, to report and to requeue


class CheckpointRequest(NamedTuple):
    """A reason to checkpoint now."""

    reason: Ending
    text: str
    deadline_at: float = math.inf  # when the job is requeued, checkpoint or not


class AttemptOutcome(NamedTuple):
    ending: Ending
    text: str
    wants_requeue: bool = False


def best_interval_s(save_s: float | None, failures_per_s: float | None) -> float:
    """Young's formula: the time spent on saves then equals the work that failures are expected to lose."""
    if save_s is None or not failures_per_s:
        return FIRST_INTERVAL_S
    return min(MAX_INTERVAL_S, max(MIN_INTERVAL_S, math.sqrt(2 * save_s / failures_per_s)))


def can_be_asked(options: RunOptions, progress: Progress | None) -> bool:
    """Whether there is a way to ask the program for a checkpoint: by a signal, or through the API."""
    return bool(options.signal or (progress and progress.steps))


def can_resume(options: RunOptions, progress: Progress | None) -> bool:
    return options.resumes or can_be_asked(options, progress) or bool(progress and progress.saves)


def margin_s(options: RunOptions, progress: Progress | None, limit_s: float) -> float:
    """How long before the time limit to ask for a checkpoint. Never so long that an attempt would stop as it begins."""
    if options.margin_s is not None:
        return options.margin_s if options.margin_s < limit_s else limit_s / 2
    needed_s = 3 * progress.save_s + 2 * progress.longest_gap_s if progress else 0
    return min(min(_MARGIN_S, limit_s / 4) + needed_s, limit_s / 2)


def find_request(
    options: RunOptions, state: JobState, progress: Progress | None, now: float, lead_s: float = 0, asked_at: float = 0
) -> CheckpointRequest | None:
    """A job that may have to wait for Slurm stops up to `lead_s` earlier, but keeps its whole margin."""
    if state.is_paused or not state.is_running:
        return None
    if state.is_preempted:  # For a job with no time limit, squeue does not show the end of the grace time.
        deadline_at = (state.ends_at or math.inf) - _REQUEUE_ALLOWANCE_S / 5
        return CheckpointRequest("preempted", "the job is preempted", deadline_at)
    if state.ends_at:
        left = format_duration(max(0, state.ends_at - now))
        limit_s = state.ends_at - (state.started_at or 0)
        ahead_s = margin_s(options, progress, limit_s)
        early_at = state.ends_at - min(lead_s, (limit_s - ahead_s) / 2)
        ends_at = min(state.ends_at, max(early_at, (asked_at or now) + ahead_s))
        deadline_at = ends_at - min(_REQUEUE_ALLOWANCE_S, ahead_s / 3)
        if now >= early_at - ahead_s:
            return CheckpointRequest("time_limit", f"the time limit is {left} away", deadline_at)
    if state.drained and not options.stays_on_drain and can_be_asked(options, progress):
        return CheckpointRequest("drain", f"{hostlist.fold(state.drained)} is draining")
    return None


class CommandExit(NamedTuple):
    """All that is known when the command has ended by itself."""

    status: int
    signals: Collection[int] = ()  # sent to the wrapper by others
    state: JobState | None = None
    stop: CheckpointRequest | None = None  # what it was asked to stop for
    progress: Progress | None = None
    raised: str | None = None  # which rank has raised which exception
    fault: str | None = None  # a broken GPU or a lost node, in words


def _has_stopped(options: RunOptions, end: CommandExit) -> bool:
    """Whether the command has exited because it was asked to, and not by failing or finishing."""
    if options.signal and end.status in (0, UNFINISHED, -options.signal, 128 + options.signal):
        return True
    if not (end.progress and end.progress.is_stopping) or (end.raised and end.status):
        return False
    # Libraries often abort while a process exits. After the save, that costs nothing.
    return end.status in (0, UNFINISHED) or (end.status != 1 and end.progress.saved_at_steps == end.progress.steps)


def judge(options: RunOptions, end: CommandExit) -> AttemptOutcome:
    state = end.state or JobState()
    how = f"exit status {end.status}" if end.status >= 0 else f"signal {-end.status} ({signal.strsignal(-end.status)})"
    has_stopped = bool(end.stop) and _has_stopped(options, end)
    is_signalled = not ENDING_SIGNALS.isdisjoint(end.signals)
    if state.is_preempted and (end.status or has_stopped or is_signalled):
        wants_requeue = state.is_running and can_resume(options, end.progress)
        return AttemptOutcome("preempted", "stopped for a preemption", wants_requeue)
    if end.status and end.fault:
        may_be_users_doing = is_signalled or (end.status in _KILLED_STATUSES and not end.raised)
        wants_requeue = state.is_running and not may_be_users_doing
        return AttemptOutcome("node_fault", f"failed with {how}, and {end.fault}", wants_requeue)
    if is_signalled or (not state.is_running and (end.status or has_stopped)):
        return AttemptOutcome("stopped", f"was {'requeued' if state.is_requeued else 'stopped'} from outside ({how})")
    if end.stop and has_stopped:
        return AttemptOutcome(end.stop.reason, f"stopped for {STOPPED_FOR[end.stop.reason]}", wants_requeue=True)
    if not end.status:
        return AttemptOutcome("finished", "finished")
    raised = f": {printable(end.raised, 100)}" if end.raised else ""
    return AttemptOutcome("failed", f"failed with {how}{raised}")


def why_not_requeue(
    options: RunOptions, attempt: int, state: JobState | None, fruitless: Sequence[bool], signals: Collection[int] = ()
) -> str | None:
    """`fruitless` has each attempt so far, and `signals` all that others have sent in this one."""
    if (ending := ENDING_SIGNALS.intersection(signals)) and not (state and state.is_preempted):
        return f"it has been sent {signal.Signals(min(ending)).name}"
    if state and not state.can_requeue:
        return "it is interactive or has --no-requeue"
    if attempt >= options.max_restarts:
        return f"it has reached --max-restarts={options.max_restarts}"
    if len(fruitless) >= MAX_FRUITLESS and all(fruitless[-MAX_FRUITLESS:]):
        return f"{MAX_FRUITLESS} attempts in a row have reported no checkpoint"
    return None
