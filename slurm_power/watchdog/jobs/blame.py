"""Tells when a job is the likely cause of its faults, and when it has been restarted too often. No I/O."""

from slurm_power.config.checks import KERNEL_LOG
from slurm_power.faults.rules import can_be_a_jobs_doing
from slurm_power.slurm.records import HOLDS_NODES, JobStatus
from slurm_power.watchdog.commands import HoldArray
from slurm_power.watchdog.cycle import Cycle
from slurm_power.watchdog.journal import DEAD, Hit, Recovery
from slurm_power.wire.messages import Finding

REQUEUE_WINDOW_S = 86_400
HIT_WINDOW_S = 3600


def _can_be_an_arrays_doing(code: str) -> bool:
    """An array that fills a cluster meets every fault of its hardware sooner or later."""
    return code == DEAD or can_be_a_jobs_doing(code)


def _family(job: JobStatus, code: str) -> int:
    return job.id.array_id if job.id.array_id and _can_be_an_arrays_doing(code) else job.id.het_id or job.id.raw


def _suspects(cycle: Cycle, finding: Finding) -> list[JobStatus]:
    """A job can upset a GPU's driver or hang a node. It cannot cut a cable or brake the power."""
    jobs = cycle.snapshot.jobs
    if finding.code == DEAD:
        return [job for job in jobs.values() if job.state in HOLDS_NODES and finding.node in job.nodes]
    if finding.action != "requeue" and finding.check != KERNEL_LOG:
        return []
    return cycle.parts_of(finding.attempts)


def _hits(cycle: Cycle, job: JobStatus, code: str) -> list[Hit]:
    return [hit for hit in cycle.journal.hits.get(_family(job, code), ()) if hit.code == code]


def _is_suspect(cycle: Cycle, job: JobStatus, code: str) -> bool:
    """Faults of the hardware under runs that ran side by side are one event, such as a failed switch."""
    hits = [hit for hit in _hits(cycle, job, code) if hit.runs or can_be_a_jobs_doing(code)]
    return len(hits) >= cycle.limits.max_nodes_per_job


def _kin(cycle: Cycle, job: JobStatus, code: str) -> list[JobStatus]:
    return [other for other in cycle.snapshot.jobs.values() if _family(other, code) == _family(job, code)]


def _inherit_hits(cycle: Cycle, job: JobStatus, code: str) -> str:
    """A job that its user submits again under the same name carries on the count. Return that user and name."""
    if not (can_be_a_jobs_doing(code) and (submission := cycle.snapshot.submissions.get(job.id.raw))):
        return ""
    origin, known = f"{job.uid} {submission.name}", {hit.node for hit in _hits(cycle, job, code)}
    earlier = {
        hit.node: hit
        for hits in cycle.journal.hits.values()
        for hit in hits
        if (hit.code, hit.origin) == (code, origin) and hit.time < submission.at + 1 and hit.node not in known
    }
    if not job.attempt:  # A requeue renews the time of submission.
        cycle.journal.hits.setdefault(_family(job, code), []).extend(earlier.values())
    return origin


def _count_hit(cycle: Cycle, job: JobStatus, finding: Finding) -> None:
    code = finding.code
    origin, earlier = _inherit_hits(cycle, job, code), _hits(cycle, job, code)
    if any(hit.node == finding.node for hit in earlier):
        return
    run = job.id.raw, finding.attempts.get(job.id.raw, job.attempt)
    kin = {(other.id.raw, other.attempt) for other in _kin(cycle, job, code) if other is not job}
    runs = [] if any(run in hit.runs for hit in earlier) else sorted({run, *kin})
    was_suspect = _is_suspect(cycle, job, code)
    cycle.journal.hits.setdefault(_family(job, code), []).append(Hit(cycle.now, code, finding.node, runs, origin))
    is_array_news = _can_be_an_arrays_doing(code) and (bool(runs) or not was_suspect)
    if is_array_news and job.id.array_id and _is_suspect(cycle, job, code) and cycle.may_act(finding.node):
        why = f"met {finding.code} on {cycle.limits.max_nodes_per_job} nodes within an hour"
        cycle.journal.arrays_to_hold[job.id.array_id] = why


def find_culprit(cycle: Cycle, finding: Finding) -> str:
    """Count the fault against its jobs. Return one that has logged it on too many nodes for those to be at fault."""
    culprit = ""
    for job in _suspects(cycle, finding):
        _count_hit(cycle, job, finding)
        if can_be_a_jobs_doing(finding.code) and _is_suspect(cycle, job, finding.code):
            culprit = str(job.id.het_id or job.id)
            _blame_for_earlier_faults(cycle, job, finding.code, culprit)
    return culprit


def _blame_for_earlier_faults(cycle: Cycle, job: JobStatus, code: str, culprit: str) -> None:
    """The first nodes were drained, and the job requeued, before the others had shown that it is the job's doing."""
    kin = {other.id.raw for other in _kin(cycle, job, code)}
    hits = _hits(cycle, job, code)
    kin |= {raw_id for hit in hits for raw_id, _ in hit.runs}
    for incident in filter(None, (cycle.open.get(hit.node) for hit in hits)):
        for cause in incident.causes.values():
            if cause.finding.code == code and not kin.isdisjoint(cause.finding.attempts):
                cause.blamed_job = culprit
    for recovery in filter(None, map(cycle.recoveries.get, kin)):
        if recovery.cause == code and recovery.is_under_way and not recovery.hold:
            _hold_as_suspect(cycle, recovery)


def _hold_as_suspect(cycle: Cycle, recovery: Recovery) -> None:
    why = f"it met {recovery.cause} on {cycle.limits.max_nodes_per_job} nodes within an hour, and may be the cause"
    recovery.hold, recovery.why = "suspect", why


def hold_if_due(cycle: Cycle, job: JobStatus, recovery: Recovery) -> None:
    if _is_suspect(cycle, job, recovery.cause):
        _hold_as_suspect(cycle, recovery)
    elif len(cycle.journal.requeued_at.get(job.id.raw, {}).keys() - {job.attempt}) >= cycle.limits.max_requeues:
        recovery.hold = "max_requeues"
        recovery.why = f"it has been restarted {cycle.limits.max_requeues} times in a day, which is max_requeues"


def forgive(cycle: Cycle, job: JobStatus) -> None:
    """A release from our hold is a fresh start."""
    cycle.journal.requeued_at.pop(job.id.raw, None)
    own_id, hits = job.id.het_id or job.id.raw, cycle.journal.hits
    hits[own_id] = [hit for hit in hits.get(own_id, ()) if job.id.array_id and _can_be_an_arrays_doing(hit.code)]


def hold_arrays(cycle: Cycle) -> None:
    for array_id, why in list(cycle.journal.arrays_to_hold.items()):
        command = HoldArray(array_id)
        if command in cycle.snapshot.done:
            outcome = f"so its waiting tasks are held; once it is cleared of blame: scontrol release {array_id}"
        elif command in cycle.snapshot.refused:
            outcome = f"but Slurm refused to hold its waiting tasks; to stop it: scontrol hold {array_id}"
        else:
            if not cycle.snapshot.pause:
                cycle.do(command)
            continue
        del cycle.journal.arrays_to_hold[array_id]
        cycle.say("array_held", f"array {array_id} {why}, {outcome}", job_id=array_id)
