"""Which jobs a fault has hit, and what is to become of each. No I/O."""

from collections.abc import Mapping, Sequence

from slurm_power.slurm.moves import JobDetail
from slurm_power.slurm.records import CRASHED, HOLDS_NODES, STARTED, JobStatus
from slurm_power.watchdog import brakes
from slurm_power.watchdog.dead import DEAD
from slurm_power.watchdog.journal import Fate, Incident, Recovery
from slurm_power.watchdog.report import describe
from slurm_power.watchdog.turn import BUSY_S, Turn
from slurm_power.wire.messages import Finding

# A crash can be stamped before its fault: Slurm rounds down, and a probe sees the fault a moment late.
_CRASH_LEADS_S = 5
# A contained memory error ends the one process that it hits, and spares the GPU's other jobs.
_KILLS_ONE_JOB = "xid94"
_CRASH_FOLLOWS_S = 30


def candidates(jobs: Mapping[int, JobStatus], finding: Finding) -> list[JobStatus]:
    return [
        job
        for job in (jobs.values() if finding.action == "requeue" else ())
        if job.state in STARTED
        and (finding.attempts.get(job.id.raw) == job.attempt or (finding.is_node_wide and finding.node in job.nodes))
    ]


def has_crashed(job: JobStatus, detail: JobDetail | None, node: str, code: str, fault_at: float) -> bool:
    """From that fault."""
    if not detail or (detail.ended_at or 0) < fault_at - _CRASH_LEADS_S:
        return False
    if code == DEAD and detail.batch_host == node and job.state != "NODE_FAIL":
        return False  # The node lived to report it.
    return job.state in CRASHED or (job.state == "COMPLETING" and detail.has_crashed)


def take_on_jobs(turn: Turn, incident: Incident) -> None:
    if incident.drain not in ("ours", "theirs") or incident.lifted_at:
        return
    if turn.may_act(incident.node):
        incident.unmoved = [finding for finding in incident.unmoved if not _take_on_all(turn, incident, finding)]
    else:
        incident.unmoved = [finding for finding in incident.unmoved if candidates(turn.snapshot.jobs, finding)]


def _take_on_all(turn: Turn, incident: Incident, finding: Finding) -> bool:
    """Return whether all its jobs are seen to."""
    waiting = [hit for hit in candidates(turn.snapshot.jobs, finding) if not _take_on(turn, incident, finding, hit)]
    if waiting and turn.now - incident.heard_at < _CRASH_FOLLOWS_S:
        turn.wake_in(BUSY_S)
    return not waiting


def _take_on(turn: Turn, incident: Incident, finding: Finding, hit: JobStatus) -> bool:
    job = turn.snapshot.jobs.get(hit.id.het_id or hit.id.raw, hit)
    known = turn.journal.recoveries.get(job.id.raw)
    detail = turn.snapshot.details.get(hit.id.raw)
    is_crash = has_crashed(hit, detail, finding.node, finding.code, finding.time)
    if is_launching := finding.code == DEAD and detail and detail.is_launching:
        incident.launches.setdefault(job.id.raw, 0)
    # Slurm gives up on a launch after MessageTimeout, which is sooner than we find the node dead.
    is_launch_lost = is_launching and hit.state == "COMPLETING" and job.attempt and not job.id.het_id
    if not (is_crash or is_launch_lost or hit.state in HOLDS_NODES):
        return True
    if known and known.attempt == job.attempt:
        # That recovery comes to nothing if its node answers again, and then this fault still needs one.
        may_lapse = known.settled_at is not None or known.cause == DEAD
        return not may_lapse or (known.node, known.cause) == (finding.node, finding.code)
    if known and known.pending_at is None and hit.state == "COMPLETING":
        return True  # That is the run that we have just requeued.
    if known:  # It must first take back its boost and its reservation.
        known.is_user_told = True
        return False
    if finding.code == _KILLS_ONE_JOB and len(finding.attempts) > 1 and not is_crash:
        return turn.now - finding.time > _CRASH_FOLLOWS_S
    if is_launch_lost:
        adopt(turn, incident, finding, job)
    else:
        begin(turn, incident, finding, job, is_crash=is_crash)
    return True


def begin(turn: Turn, incident: Incident, finding: Finding, job: JobStatus, *, is_crash: bool) -> None:
    recovery, fate = _enter(turn, incident, finding, job, job.attempt)
    recovery.way = "down" if finding.code == DEAD and not is_crash else "requeue"
    recovery.is_job_suspect = brakes.is_bad_job(turn, job, finding.code)
    detail = turn.snapshot.details.get(job.id.raw)
    if not job.can_requeue:
        recovery.way, fate.why = "stay", "it is interactive or has --no-requeue"
    elif why := brakes.reason_to_hold(turn, job, finding.code):
        recovery.way, fate.why = "hold", why
    elif detail:
        recovery.nice = detail.nice
        if not detail.reservation:  # The site's own keeps other jobs away, and the job must stay in it.
            recovery.keeps = _to_keep(turn, _parts(turn, job))


def adopt(turn: Turn, incident: Incident, finding: Finding, job: JobStatus) -> None:
    """Restart a job that Slurm has requeued for a lost launch. That is not the job's doing, so no brake counts it."""
    recovery, _ = _enter(turn, incident, finding, job, job.attempt - 1)
    recovery.way, recovery.is_launch_lost = "down", True
    recovery.nice = turn.snapshot.details[job.id.raw].nice if job.id.raw in turn.snapshot.details else None


def _parts(turn: Turn, job: JobStatus) -> list[JobStatus]:
    return [part for part in turn.snapshot.jobs.values() if job.id.het_id and part.id.het_id == job.id.het_id] or [job]


def _enter(turn: Turn, incident: Incident, finding: Finding, job: JobStatus, attempt: int) -> tuple[Recovery, Fate]:
    recovery = Recovery(
        attempt=attempt,
        label=str(job.id.het_id or job.id),
        parts={part.id.raw: str(part.id) for part in _parts(turn, job)},
        uid=job.uid,
        incident=incident.number,
        node=finding.node,
        cause=finding.code,
        what=describe(finding),
        fault_at=finding.time,
        began_at=turn.now,
    )
    fate = Fate(job=recovery.label, job_id=job.id.raw, attempt=attempt)
    turn.journal.recoveries[job.id.raw] = recovery
    incident.fates = [*(old for old in incident.fates if (old.job_id, old.attempt) != (job.id.raw, attempt)), fate]
    if job.id.het_id:
        incident.parts[job.id.raw] = list(recovery.parts)
    return recovery, fate


def _to_keep(turn: Turn, parts: Sequence[JobStatus]) -> list[str]:
    """All its nodes or none. On 22.05 only backfill starts a job whose reservation has fewer nodes than it needs.

    Reservations cannot overlap, so a node that two moving jobs share is kept for the first.
    """
    held = {name for part in parts for name in part.nodes}
    kept = {name for recovery in turn.journal.recoveries.values() for name in recovery.keeps}
    has_healthy = not held <= turn.open.keys()
    has_all = all(part.state in HOLDS_NODES for part in parts)
    return sorted(held) if has_healthy and has_all and held.isdisjoint(kept) else []
