"""Tells whether a fault has affected a job, or the job ended by itself or by its user's wish. No I/O."""

import math
import signal
from collections.abc import Mapping

from slurm_power.faults.rules import is_gpu_fault
from slurm_power.slurm.records import STARTED, Job, JobDetail
from slurm_power.watchdog.journal import DEAD
from slurm_power.wire.messages import Finding, crash_lead_s

# Within this long of a fault, a step that was told to stop is one that srun ended because a task had failed.
_SRUN_ENDS_S = 10
_MIN_SRUN_TIMEOUT_S = 10
_SRUN_TIMEOUT_STATUS = 140
_STOP_SIGNALS = {signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "KILL", "USR1", "USR2", "TERM")}


def _is_named(job: Job, finding: Finding) -> bool:
    """Whether the agent saw this run on the failed GPU, or on any of the node's GPUs if the fault is node-wide."""
    attempts = finding.attempts | finding.node_attempts if finding.is_node_wide else finding.attempts
    return attempts.get(job.id.raw) == job.attempt


def may_be_affected(job: Job, finding: Finding) -> bool:
    if finding.action != "requeue":
        return False
    if _is_named(job, finding):
        return job.id.raw not in finding.ended_jobs
    return finding.is_node_wide and finding.node in job.nodes


def candidates(jobs: Mapping[int, Job], finding: Finding) -> list[Job]:
    """The jobs that the fault may have affected, as far as one can tell without their details."""
    return [job for job in jobs.values() if job.state in STARTED and may_be_affected(job, finding)]


def is_affected(job: Job, detail: JobDetail | None, finding: Finding) -> bool:
    """A GPU's fault affects no job that has no GPU."""
    if not may_be_affected(job, finding):
        return False
    is_of_a_gpu = finding.gpu_uuid is not None or is_gpu_fault(finding.code)
    return not is_of_a_gpu or _is_named(job, finding) or bool(detail and detail.size.gpu_request)


def had_begun(job: Job, detail: JobDetail | None, finding: Finding) -> bool:
    """Whether the run had begun when the fault was seen."""
    return finding.code == DEAD or _is_named(job, finding) or not detail or (detail.started_at or 0) <= finding.time


def has_failed(job: Job, detail: JobDetail) -> bool:
    return job.state == "FAILED" or (job.state == "COMPLETING" and detail.has_crashed)


def has_launch_timed_out(job: Job, detail: JobDetail | None, since: float) -> bool:
    """Whether the run failed because its srun gave up on a node that fell silent at `since`."""
    if not detail or not has_failed(job, detail):
        return False
    status, script_signal = detail.exit
    was_stopped = script_signal != 0 or (status - 128 in _STOP_SIGNALS and status != _SRUN_TIMEOUT_STATUS)
    # Slurm keeps srun's error from an earlier run, so this run must have lasted long enough for one of its own.
    has_waited = (detail.ended_at or 0) > max(since, (detail.started_at or 0) - 1) + _MIN_SRUN_TIMEOUT_S
    return detail.has_unanswered_launch and not was_stopped and has_waited


def _was_stopped(detail: JobDetail, fault_at: float) -> bool:
    """Whether a signal ended it. After `scancel --signal`, Slurm calls a job FAILED and not CANCELLED."""
    status, script_signal = detail.exit
    ended_with_fault = math.floor(fault_at) <= (detail.ended_at or 0) <= fault_at + _SRUN_ENDS_S
    return script_signal in _STOP_SIGNALS or (status - 128 in _STOP_SIGNALS and not ended_with_fault)


def has_crashed_since(job: Job, detail: JobDetail | None, node: str, code: str, fault_at: float) -> bool:
    """Whether a run has crashed that is known to have been on the node when the fault came."""
    if not detail or not has_failed(job, detail) or _was_stopped(detail, fault_at):
        return False
    # A dead node reports no failure, so a script that failed there did so while the node lived.
    return code != DEAD or detail.batch_host != node


def has_crashed_from(job: Job, detail: JobDetail | None, finding: Finding, received_at: float) -> bool:
    """Whether a run has crashed, and late enough for this fault to be the cause."""
    if not detail or not has_crashed_since(job, detail, finding.node, finding.code, finding.time):
        return False
    ended_at = detail.ended_at or 0
    if finding.code == DEAD:  # Had it ended before, the node would have finished its epilog.
        return job.is_on(finding.node) and ended_at >= math.floor(finding.time)
    if _is_named(job, finding):  # Its epilog had not yet found the node well.
        return ended_at >= math.floor(finding.time - crash_lead_s(is_probed=finding.is_persistent))
    # The node's clock may be behind Slurm's, which would put the fault before an earlier failure.
    return ended_at > max(finding.time, received_at - finding.unread_s)
