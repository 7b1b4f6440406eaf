"""Holds a job that is the likely cause of its faults, or that has been restarted too often. No I/O.

Faults are counted for a *family*: a job with all its parts, or a whole array for the faults that an array can cause.
"""

from slurm_power.config.checks import KERNEL_LOG
from slurm_power.faults.rules import can_be_a_jobs_doing
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, Job
from slurm_power.watchdog.apply import Command
from slurm_power.watchdog.cycle import Cycle, leader_id
from slurm_power.watchdog.journal import DEAD, JobFault, Recovery
from slurm_power.wire.messages import Finding

REQUEUE_WINDOW_S = 86_400
FAULT_WINDOW_S = 3600


def find_culprit(cycle: Cycle, finding: Finding) -> str:
    """Count the fault against its jobs. Return one that has met it on too many nodes for those to be at fault."""
    culprit = ""
    for job in _possible_causes(cycle, finding):
        _count_fault(cycle, job, finding)
        if can_be_a_jobs_doing(finding.code) and _is_suspect(cycle, job, finding.code):
            culprit = job.whole_label
            _blame_for_earlier_faults(cycle, job, finding.code)
    return culprit


def _possible_causes(cycle: Cycle, finding: Finding) -> list[Job]:
    """A job can upset a GPU's driver or hang a node. It cannot cut a cable or slow the power supply."""
    if finding.code == DEAD:
        return [job for job in cycle.snapshot.jobs.values() if job.state in HOLDS_NODES and finding.node in job.nodes]
    if finding.action != "requeue" and finding.check != KERNEL_LOG:
        return []
    return cycle.jobs_among(finding.attempts)


def _counts_for_array(job: Job, code: str) -> bool:
    """Most hardware faults do not, since an array that fills a cluster meets each of them sooner or later."""
    return bool(job.id.array_id) and (code == DEAD or can_be_a_jobs_doing(code))


def _family_id(job: Job, code: str) -> int:
    return job.id.array_id if job.id.array_id and _counts_for_array(job, code) else leader_id(job)


def _family_jobs(cycle: Cycle, job: Job, code: str) -> list[Job]:
    return [other for other in cycle.snapshot.jobs.values() if _family_id(other, code) == _family_id(job, code)]


def _family_faults(cycle: Cycle, job: Job, code: str) -> list[JobFault]:
    return [fault for fault in cycle.journal.job_faults.get(_family_id(job, code), ()) if fault.code == code]


def _is_suspect(cycle: Cycle, job: Job, code: str) -> bool:
    """Hardware faults under runs that ran side by side count as one event, such as a failed switch."""
    faults = [fault for fault in _family_faults(cycle, job, code) if fault.runs or can_be_a_jobs_doing(code)]
    return len(faults) >= cycle.settings.max_nodes_per_job


def _count_fault(cycle: Cycle, job: Job, finding: Finding) -> None:
    code = finding.code
    submitter = _inherit_faults(cycle, job, code)
    earlier = _family_faults(cycle, job, code)
    if any(fault.node == finding.node for fault in earlier):
        return
    run = job.id.raw, finding.attempts.get(job.id.raw, job.attempt)
    other_runs = {(other.id.raw, other.attempt) for other in _family_jobs(cycle, job, code) if other is not job}
    is_new_event = not any(run in fault.runs for fault in earlier)
    was_suspect = _is_suspect(cycle, job, code)
    new = JobFault(cycle.now, code, finding.node, sorted({run, *other_runs}) if is_new_event else [], submitter)
    cycle.journal.job_faults.setdefault(_family_id(job, code), []).append(new)
    is_newly_suspect = _is_suspect(cycle, job, code) and (is_new_event or not was_suspect)
    if job.id.array_id and _counts_for_array(job, code) and is_newly_suspect and cycle.may_act(finding.node):
        why = f"met {code} on {cycle.settings.max_nodes_per_job} nodes within an hour"
        cycle.journal.arrays_to_hold[job.id.array_id] = why


def _inherit_faults(cycle: Cycle, job: Job, code: str) -> str:
    """A job that its user submits again under the same name carries on the count. Return that user and name."""
    suspect = cycle.snapshot.suspects.get(job.id.raw)
    if not (can_be_a_jobs_doing(code) and suspect):
        return ""
    submitter = f"{job.uid} {suspect.name}"
    if not job.attempt:  # A requeue resets the time of submission.
        counted = {fault.node for fault in _family_faults(cycle, job, code)}
        earlier = {
            fault.node: fault
            for faults in cycle.journal.job_faults.values()
            for fault in faults
            if (fault.code, fault.submitter) == (code, submitter)
            and fault.time < (suspect.submitted_at or 0) + 1
            and fault.node not in counted
        }
        cycle.journal.job_faults.setdefault(_family_id(job, code), []).extend(earlier.values())
    return submitter


def _blame_for_earlier_faults(cycle: Cycle, job: Job, code: str) -> None:
    """The first nodes were drained, and the job requeued, before the others had shown that the job is the cause."""
    faults = _family_faults(cycle, job, code)
    family = {other.id.raw for other in _family_jobs(cycle, job, code)}
    family |= {raw_id for fault in faults for raw_id, _ in fault.runs}
    for incident in filter(None, (cycle.open_incidents.get(fault.node) for fault in faults)):
        for cause in incident.causes.values():
            if cause.finding.code == code and not family.isdisjoint(cause.finding.attempts):
                cause.blamed_job = job.whole_label
    for recovery in filter(None, map(cycle.recoveries.get, family)):
        if recovery.cause == code and recovery.is_under_way and not recovery.hold:
            _hold_as_suspect(cycle, recovery)


def _hold_as_suspect(cycle: Cycle, recovery: Recovery) -> None:
    why = f"it met {recovery.cause} on {cycle.settings.max_nodes_per_job} nodes within an hour, and may be the cause"
    recovery.hold, recovery.why = "suspect", why


def hold_if_over_limit(cycle: Cycle, job: Job, recovery: Recovery) -> None:
    earlier_requeues = cycle.journal.requeued_at.get(job.id.raw, {}).keys() - {job.attempt}
    if _is_suspect(cycle, job, recovery.cause):
        _hold_as_suspect(cycle, recovery)
    elif len(earlier_requeues) >= cycle.settings.max_requeues:
        recovery.hold = "max_requeues"
        recovery.why = f"it has been restarted {cycle.settings.max_requeues} times in a day, which is max_requeues"


def reset_counts(cycle: Cycle, job: Job) -> None:
    """A job that is released from our hold starts afresh. Its array does not."""
    faults, own_id = cycle.journal.job_faults, leader_id(job)
    cycle.journal.requeued_at.pop(job.id.raw, None)
    faults[own_id] = [fault for fault in faults.get(own_id, ()) if _counts_for_array(job, fault.code)]


def hold_arrays(cycle: Cycle) -> None:
    for array_id, why in list(cycle.journal.arrays_to_hold.items()):
        command = Command(Slurm.hold_waiting_tasks, array_id)
        if command in cycle.snapshot.done:
            outcome = f"so its waiting tasks are held; once it is cleared of blame: scontrol release {array_id}"
        elif command in cycle.snapshot.refused:
            outcome = f"but Slurm refused to hold its waiting tasks; to stop it: scontrol hold {array_id}"
        else:
            if not cycle.snapshot.pause:
                cycle.issue(command)
            continue
        del cycle.journal.arrays_to_hold[array_id]
        cycle.emit("array_held", f"array {array_id} {why}, {outcome}", job_id=array_id)
