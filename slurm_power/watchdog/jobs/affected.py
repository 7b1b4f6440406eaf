"""Tells which jobs a fault has affected, and starts a recovery for each once the node is out of service. No I/O."""

import math
import signal
from collections.abc import Mapping

from msgspec.structs import replace

from slurm_power.config.checks import DEAD_NODE
from slurm_power.faults.rules import is_gpu_fault
from slurm_power.slurm.records import HOLDS_NODES, STARTED, Job, JobDetail
from slurm_power.watchdog.cycle import FAST_POLL_S, POLL_S, Cycle, leader_id
from slurm_power.watchdog.events import describe
from slurm_power.watchdog.jobs import blame
from slurm_power.watchdog.journal import DEAD, FoundAs, Incident, Recovery
from slurm_power.watchdog.nodes import dead
from slurm_power.watchdog.nodes.return_to_service import is_fault_repaired
from slurm_power.watchdog.rate_limits import is_under_drain_limit
from slurm_power.wire.messages import Finding, Heartbeat, crash_lead_s

# A contained memory error ends one process, and spares the GPU's other jobs.
_CONTAINED_ERROR = "xid94"
_CRASH_FOLLOWS_S = 30
_MAX_PENDING_FINDINGS = 200  # A broken node in a pause can fail job after job.
_SCRIPT_ENDS_S = 8  # after its srun has given up
_REMEMBER_OUTAGE_S = 20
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


def start_recoveries(cycle: Cycle, incident: Incident) -> None:
    if incident.phase not in ("due", "withheld", "lifted"):
        pending = incident.pending_findings
        if cycle.may_act(incident.node):
            incident.pending_findings = [f for f in pending if not _handle_finding(cycle, incident, f)]
        else:
            incident.pending_findings = [f for f in pending if candidates(cycle.snapshot.jobs, f)]
    # Do this last, since the jobs of these runs appear only in the next snapshot of Slurm.
    _add_late_runs(cycle, incident)


def _handle_finding(cycle: Cycle, incident: Incident, finding: Finding) -> bool:
    """Return whether each of its jobs has a recovery or needs none."""
    parts = candidates(cycle.snapshot.jobs, finding)
    undecided = [part for part in parts if not _handle_job(cycle, incident, finding, part)]
    if undecided:
        cycle.wake_in(FAST_POLL_S if cycle.now - incident.last_finding_at < _CRASH_FOLLOWS_S else POLL_S)
    return not undecided


def _handle_job(cycle: Cycle, incident: Incident, finding: Finding, part: Job) -> bool:
    """Start a recovery if the job needs one. Return False if it is too early to tell.

    `part` is what is on the node: a whole job, or one part of a heterogeneous job.
    """
    found_as = _found_as(cycle, incident, part, finding)
    if not found_as:
        return True
    job = cycle.snapshot.jobs.get(leader_id(part), part)
    known = cycle.recoveries.get(job.id.raw)
    if known and known.attempt == _affected_attempt(job, found_as) and known.is_under_way:
        # A recovery from a dead node comes to nothing if that answers again, and then this fault still needs one.
        return known.cause != DEAD or (finding.code == DEAD and any(known is own for own in incident.recoveries))
    if known and known.phase == "stopping" and part.state == "COMPLETING":
        return True  # That is the run that we have just requeued.
    if found_as == "running":
        if finding.code == _CONTAINED_ERROR and len(finding.attempts) > 1:
            return cycle.now - finding.time > _CRASH_FOLLOWS_S  # Only a crash shows which job had the error.
        is_past_limit = incident.drain == "ours" and incident.admitted_at is None and is_under_drain_limit(incident)
        if is_past_limit and part.id.raw not in finding.attempts:
            return False  # Only those jobs move that are on the failed GPU or have crashed.
        detail, received = cycle.detail(part), cycle.snapshot.heartbeats.get(finding.node)
        if detail and (detail.started_at or 0) > finding.time and finding.code != DEAD and not _is_named(part, finding):
            # The run began after the fault, and a pause or an outage can make a finding older than a repair.
            if not received or received.at < (detail.started_at or 0) + 1:
                return False
            if not (is_broken := _is_still_broken(received.heartbeat, finding)):
                return is_broken is not None
    _start_recovery(cycle, incident, finding, job, found_as)
    return True


def _found_as(cycle: Cycle, incident: Incident, part: Job, finding: Finding) -> FoundAs | None:
    """The state in which the fault has left the run, or None if it has not affected it."""
    detail = cycle.detail(part)
    if not is_affected(part, detail, finding):
        return None
    if part.state in HOLDS_NODES:
        return "running"
    if finding.code == DEAD and has_launch_timed_out(part, detail, finding.time):
        return "launch_timed_out"
    cause = incident.causes.get(finding.key)
    received_at = cause.first_received_at if cause else incident.last_finding_at
    if has_crashed_from(part, detail, finding, received_at):
        return "crashed"
    # Slurm gives up on a launch after MessageTimeout, which is sooner than we find the node dead.
    is_launch_lost = finding.code == DEAD and part.state == "COMPLETING" and detail and detail.is_launching
    return "launch_lost" if is_launch_lost and part.attempt and not part.id.het_id else None


def _affected_attempt(job: Job, found_as: FoundAs) -> int:
    """Slurm has already counted the restart after a lost launch."""
    return job.attempt - 1 if found_as == "launch_lost" else job.attempt


def _is_still_broken(heartbeat: Heartbeat, finding: Finding) -> bool | None:
    """None if the agent has just started, and cannot tell yet."""
    if is_fault_repaired(finding, heartbeat):
        return False
    return True if heartbeat.is_checked or heartbeat.faults else None


def _start_recovery(cycle: Cycle, incident: Incident, finding: Finding, job: Job, found_as: FoundAs) -> None:
    parts = [job]
    if job.id.het_id:
        parts = [part for part in cycle.snapshot.jobs.values() if part.id.het_id == job.id.het_id]
    attempt = _affected_attempt(job, found_as)
    recovery = Recovery(
        job_id=job.id.raw,
        label=job.whole_label,
        parts={part.id.raw: str(part.id) for part in parts},
        uid=job.uid,
        attempt=attempt,
        next_attempt=attempt + 1,
        cause=finding.code,
        fault_text=describe(finding),
        fault_at=finding.time,
        began_at=cycle.now,
        found_as=found_as,
        node_count=sum(detail.size.nodes for part in parts if (detail := cycle.detail(part))),
        old_nodes=sorted({name for part in parts for name in part.nodes}),
        phase_at=cycle.now,
    )
    if found_as != "launch_lost":  # That is Slurm's requeue and not the job's doing, so no limit counts it.
        blame.hold_if_over_limit(cycle, job, recovery)
    if earlier := cycle.recoveries.get(job.id.raw):
        earlier.enter("closed", cycle.now)
        if earlier.attempt == attempt:
            recovery.dependents = earlier.dependents
    others = [old for old in incident.recoveries if (old.job_id, old.attempt) != (job.id.raw, attempt)]
    incident.recoveries = [*others, recovery]
    cycle.recoveries[job.id.raw] = recovery


def _add_late_runs(cycle: Cycle, incident: Incident) -> None:
    """A logged fault is reported once, but jobs can start on its GPU, and fail there, until the node is drained."""
    heartbeat = cycle.fresh_heartbeat(incident)
    if not heartbeat:
        return
    reported = {raw_id for raw_id, _, _ in heartbeat.runs} | {run.job_id for run in heartbeat.past_runs}
    late_runs = {raw_id: attempt for raw_id, attempt in incident.late_runs.items() if raw_id in reported}
    findings = [cause.finding for cause in incident.causes.values() if not cause.blamed_job]
    if any(finding.key == incident.finding.key for finding in findings):
        findings.insert(0, incident.finding)  # A cause keeps only its newest finding.
    for finding in findings:
        moves_jobs = finding.action == "requeue" and finding.code not in (_CONTAINED_ERROR, DEAD)
        if not (moves_jobs and _is_still_broken(heartbeat, finding)):
            continue
        known = {*late_runs.items(), *finding.attempts.items()}
        on_gpu, on_node = _runs_since(heartbeat, finding)
        on_gpu = dict(on_gpu.items() - known)
        on_node = dict(on_node.items() - known - finding.node_attempts.items())
        if on_gpu or on_node:
            late = replace(finding, time=min(finding.time, cycle.now), attempts=on_gpu, node_attempts=on_node)
            incident.pending_findings = [*incident.pending_findings[-_MAX_PENDING_FINDINGS:], late]
            late_runs |= on_node | on_gpu
            cycle.wake_in(0)
    incident.late_runs = late_runs


def _runs_since(heartbeat: Heartbeat, finding: Finding) -> tuple[dict[int, int], dict[int, int]]:
    """The runs that have held the failed GPU since the fault, and for a node-wide fault those that held any GPU."""
    since_s = finding.time_s if finding.time_s is not None and finding.boot_id == heartbeat.boot_id else math.inf
    past = [(run.job_id, run.attempt, run.gpu_indices) for run in heartbeat.past_runs if run.ended_s >= since_s]
    runs = [*past, *heartbeat.runs]
    on_gpu = {raw_id: attempt for raw_id, attempt, gpus in runs if finding.gpu_index in gpus}
    on_node = {raw_id: attempt for raw_id, attempt, gpus in runs if gpus} if finding.is_node_wide else {}
    return on_gpu, on_node


def follow_short_outages(cycle: Cycle) -> None:
    """A node that is back before it is found dead has no drain, but a job's srun may have given up on it."""
    journal = cycle.journal
    for name, silence in dead.watched_silences(cycle).items():
        # It may wake while its first probe still waits, and srun's own error is evidence enough.
        if silence.verdict in ("suspect", "dead") and cycle.config.checks.mode_of(DEAD_NODE) == "enforce":
            journal.outages[name] = silence.since, cycle.now
    for name, (since, seen_at) in list(journal.outages.items()):
        incident = cycle.open_incidents.get(name)
        if cycle.may_act(name) and not (incident and incident.pending_findings):
            _recover_timed_out_launches(cycle, name, since, seen_at)
        if cycle.now - seen_at > _REMEMBER_OUTAGE_S:
            del journal.outages[name]
        cycle.wake_in(POLL_S)


def _recover_timed_out_launches(cycle: Cycle, name: str, since: float, seen_at: float) -> None:
    finding = replace(dead.dead_finding(name, since), meaning="no answer for a while")
    for part in candidates(cycle.snapshot.jobs, finding):
        job, detail = cycle.snapshot.jobs.get(leader_id(part), part), cycle.detail(part)
        if known := cycle.recoveries.get(job.id.raw):
            is_same_run = known.attempt == job.attempt and (known.is_under_way or known.has_successor)
            if is_same_run or known.phase == "stopping":
                continue
        # After 22.05, a step that got SIGUSR2 looks the same, but srun gives up only while the node is silent.
        ended_in_outage = detail is not None and (detail.ended_at or 0) <= seen_at + _SCRIPT_ENDS_S
        if ended_in_outage and has_launch_timed_out(part, detail, since) and job.can_requeue:
            incident = cycle.open_incidents.get(name)
            if not incident:  # The recovery needs one, but the node stays in service.
                incident = cycle.open_incident(finding)
                cycle.close_incident(incident)
            _start_recovery(cycle, incident, finding, job, "launch_timed_out")
