"""What shows that a fault has hit a job, and that the job did not end by itself or by its user's wish. No I/O."""

import math
import signal

from slurm_power.faults.rules import is_gpu_fault
from slurm_power.slurm.moves import JobDetail
from slurm_power.slurm.records import JobStatus
from slurm_power.watchdog.journal import DEAD
from slurm_power.wire.messages import Finding, crash_lead_s

# Within this long of a fault, a step that was told to stop is one that srun ended because a task had failed.
_SRUN_ENDS_S = 10
_TIMEOUT_TAKES_S, _TIMED_OUT_STATUS = 10, 140  # srun's, at the least
_STOP_SIGNALS = {signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "KILL", "USR1", "USR2", "TERM")}


def _is_named(job: JobStatus, finding: Finding) -> bool:
    """The agent knew of this run on the GPU, or on any of the node's if the fault is node-wide."""
    attempts = finding.attempts | finding.node_attempts if finding.is_node_wide else finding.attempts
    return attempts.get(job.id.raw) == job.attempt


def may_be_hit(job: JobStatus, finding: Finding) -> bool:
    if finding.action != "requeue":
        return False
    if _is_named(job, finding):
        return job.id.raw not in finding.ended_jobs
    return finding.is_node_wide and finding.node in job.nodes


def is_hit(job: JobStatus, detail: JobDetail | None, finding: Finding) -> bool:
    """A GPU's fault hits no job that has no GPU."""
    if not may_be_hit(job, finding):
        return False
    is_of_a_gpu = finding.gpu_uuid is not None or is_gpu_fault(finding.code)
    return not is_of_a_gpu or _is_named(job, finding) or bool(detail and detail.size.gpu_request)


def was_there(job: JobStatus, detail: JobDetail | None, finding: Finding) -> bool:
    """Whether the run had begun when the fault was seen."""
    return finding.code == DEAD or _is_named(job, finding) or not detail or (detail.started_at or 0) <= finding.time


def has_failed(job: JobStatus, detail: JobDetail) -> bool:
    return job.state == "FAILED" or (job.state == "COMPLETING" and detail.has_crashed)


def has_launch_timed_out(job: JobStatus, detail: JobDetail | None, since: float) -> bool:
    """Its srun gave up on a node that fell silent at that time."""
    if not detail or not has_failed(job, detail):
        return False
    status, script_signal = detail.exit
    was_stopped = script_signal != 0 or (status - 128 in _STOP_SIGNALS and status != _TIMED_OUT_STATUS)
    # Slurm keeps srun's error from an earlier run, so this run must have lasted long enough for one of its own.
    has_waited = (detail.ended_at or 0) > max(since, (detail.started_at or 0) - 1) + _TIMEOUT_TAKES_S
    return detail.has_unanswered_launch and not was_stopped and has_waited


def _was_stopped(detail: JobDetail, fault_at: float) -> bool:
    """As by `scancel --signal`, after which Slurm calls a job FAILED and not CANCELLED."""
    status, script_signal = detail.exit
    is_at_fault = math.floor(fault_at) <= (detail.ended_at or 0) <= fault_at + _SRUN_ENDS_S
    return script_signal in _STOP_SIGNALS or (status - 128 in _STOP_SIGNALS and not is_at_fault)


def has_crashed_since(job: JobStatus, detail: JobDetail | None, node: str, code: str, fault_at: float) -> bool:
    """For a run that was on the node when the fault came."""
    if not detail or not has_failed(job, detail) or _was_stopped(detail, fault_at):
        return False
    # A dead node reports no failure, so a script that failed there did so while the node lived.
    return code != DEAD or detail.batch_host != node


def has_crashed_from(job: JobStatus, detail: JobDetail | None, finding: Finding, heard_at: float) -> bool:
    if not detail or not has_crashed_since(job, detail, finding.node, finding.code, finding.time):
        return False
    ended_at = detail.ended_at or 0
    if finding.code == DEAD:  # Had it ended before, the node would have seen it off.
        return job.is_on(finding.node) and ended_at >= math.floor(finding.time)
    if _is_named(job, finding):  # Its epilog had not yet found the node well.
        return ended_at >= math.floor(finding.time - crash_lead_s(is_probed=finding.is_standing))
    # The node's clock may be behind Slurm's, which would put the fault before an earlier failure.
    return ended_at > max(finding.time, heard_at - finding.unread_s)
