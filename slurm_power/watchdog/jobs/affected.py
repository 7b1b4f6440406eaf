"""Starts a recovery for each job that a fault has affected, once the node is out of service. No I/O."""

import math

from msgspec.structs import replace

from slurm_power.config.checks import DEAD_NODE
from slurm_power.slurm.records import HOLDS_NODES, Job
from slurm_power.watchdog.cycle import FAST_POLL_S, POLL_S, Cycle, leader_id
from slurm_power.watchdog.events import describe
from slurm_power.watchdog.jobs import blame, evidence
from slurm_power.watchdog.journal import DEAD, FoundAs, Incident, Recovery
from slurm_power.watchdog.nodes import dead
from slurm_power.watchdog.nodes.return_to_service import is_fault_repaired
from slurm_power.watchdog.rate_limits import is_under_drain_limit
from slurm_power.wire.messages import Finding, Heartbeat

# A contained memory error ends one process, and spares the GPU's other jobs.
_CONTAINED_ERROR = "xid94"
_CRASH_FOLLOWS_S = 30
_MAX_PENDING_FINDINGS = 200  # A broken node in a pause can fail job after job.
_SCRIPT_ENDS_S = 8  # after its srun has given up
_REMEMBER_OUTAGE_S = 20


def start_recoveries(cycle: Cycle, incident: Incident) -> None:
    if incident.phase not in ("due", "withheld", "lifted"):
        pending = incident.pending_findings
        if cycle.may_act(incident.node):
            incident.pending_findings = [f for f in pending if not _handle_finding(cycle, incident, f)]
        else:
            incident.pending_findings = [f for f in pending if evidence.candidates(cycle.snapshot.jobs, f)]
    _add_late_runs(cycle, incident)  # Last, since only the next snapshot has their jobs.


def _handle_finding(cycle: Cycle, incident: Incident, finding: Finding) -> bool:
    """Return whether each of its jobs has a recovery or needs none."""
    parts = evidence.candidates(cycle.snapshot.jobs, finding)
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
        if part.id.raw not in finding.attempts and _is_drained_past_limit(incident):
            return False
        if not evidence.had_begun(part, cycle.detail(part), finding):
            is_broken = _is_broken_since_start(cycle, part, finding)
            if not is_broken:
                return is_broken is not None
    _start_recovery(cycle, incident, finding, job, found_as)
    return True


def _found_as(cycle: Cycle, incident: Incident, part: Job, finding: Finding) -> FoundAs | None:
    """The state in which the fault has left the run, or None if it has not affected it."""
    detail = cycle.detail(part)
    if not evidence.is_affected(part, detail, finding):
        return None
    if part.state in HOLDS_NODES:
        return "running"
    if finding.code == DEAD and evidence.has_launch_timed_out(part, detail, finding.time):
        return "launch_timed_out"
    cause = incident.causes.get(finding.key)
    received_at = cause.first_received_at if cause else incident.last_finding_at
    if evidence.has_crashed_from(part, detail, finding, received_at):
        return "crashed"
    # Slurm gives up on a launch after MessageTimeout, which is sooner than we find the node dead.
    is_launch_lost = finding.code == DEAD and part.state == "COMPLETING" and detail and detail.is_launching
    return "launch_lost" if is_launch_lost and part.attempt and not part.id.het_id else None


def _affected_attempt(job: Job, found_as: FoundAs) -> int:
    """Slurm has already counted the restart after a lost launch."""
    return job.attempt - 1 if found_as == "launch_lost" else job.attempt


def _is_drained_past_limit(incident: Incident) -> bool:
    """Then only those jobs move that are on the failed GPU or have crashed."""
    return incident.drain == "ours" and incident.admitted_at is None and is_under_drain_limit(incident)


def _is_broken_since_start(cycle: Cycle, part: Job, finding: Finding) -> bool | None:
    """By a heartbeat from after the run began, or None. A pause or outage can make a finding older than a repair."""
    received, detail = cycle.snapshot.heartbeats.get(finding.node), cycle.detail(part)
    if not (received and detail) or received.at < (detail.started_at or 0) + 1:
        return None
    return _is_still_broken(received.heartbeat, finding)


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
    for part in evidence.candidates(cycle.snapshot.jobs, finding):
        job, detail = cycle.snapshot.jobs.get(leader_id(part), part), cycle.detail(part)
        if known := cycle.recoveries.get(job.id.raw):
            is_same_run = known.attempt == job.attempt and (known.is_under_way or known.has_successor)
            if is_same_run or known.phase == "stopping":
                continue
        # After 22.05, a step that got SIGUSR2 looks the same, but srun gives up only while the node is silent.
        ended_in_outage = detail is not None and (detail.ended_at or 0) <= seen_at + _SCRIPT_ENDS_S
        if ended_in_outage and evidence.has_launch_timed_out(part, detail, since) and job.can_requeue:
            incident = cycle.open_incidents.get(name)
            if not incident:  # The recovery needs one, but the node stays in service.
                incident = cycle.open_incident(finding)
                cycle.close_incident(incident)
            _start_recovery(cycle, incident, finding, job, "launch_timed_out")
