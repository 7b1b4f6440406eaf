"""Turns findings into incidents (`add_finding`) and incidents into drains (`drain`). No I/O.

    due -> drained -> probation -> returning -> closed      (return_to_service.py takes it on from `drained`)
    due -> withheld -> due                                  (a pause or a rate limit)
    due -> theirs -> lifted -> due or closed                (somebody else has drained the node)

A *logged* fault is reported once. A *persistent* one is seen by a probe, and is reported for as long as it lasts.
"""

import re

from msgspec.structs import replace

from slurm_power.faults.rules import ACTIONS
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, SLURM_SAVES_S, Node
from slurm_power.watchdog.apply import Command
from slurm_power.watchdog.cycle import Cycle, is_out_of_service, is_rebooting
from slurm_power.watchdog.events import describe, drain_reason, finding_details, no_action_events
from slurm_power.watchdog.jobs import affected, blame
from slurm_power.watchdog.journal import DEAD, REASON_PREFIX, Cause, Incident
from slurm_power.watchdog.nodes.dead import note_death
from slurm_power.watchdog.nodes.return_to_service import is_fault_repaired, unrepaired_faults
from slurm_power.watchdog.rate_limits import DrainLimit, is_certainly_broken
from slurm_power.wire.messages import MAX_FINDING_AGE_S, Finding

_MAX_CAUSES = 50
# What Slurm writes over a drain's reason: when a process outlives SIGKILL, and from 23.02 on, when a node registers
# with less than slurm.conf gives it. Only the text tells: it outlasts INVALID_REG, and an admin can replace it too.
_SLURMS_OWN_REASON = re.compile(
    r"Kill task failed"
    r"|gres/\S+ (count (reported lower|too low|changed)|type (changed|\(\S+\) reported)|GRES (autodetected )?core )"
    r"|Low (socket\*core|CPUs|RealMemory|TmpDisk)|CoreSpec differ|RestrictedCoresPerGPU|Reported active features"
    r"|Could not unpack gres data"
)
_REPAIR_SHOWS_S = 3  # in a heartbeat


def add_finding(cycle: Cycle, finding: Finding) -> None:
    """Open an incident for the finding, add it to the node's open one, or report why it leads to nothing."""
    node, journal = cycle.snapshot.nodes.get(finding.node), cycle.journal
    modes = (cycle.mode(node) if node else "enforce", cycle.config.checks.mode_of(finding.check))
    if "off" in modes:
        return
    is_repeat = finding.id in journal.seen_findings
    _, earlier_count = journal.seen_findings.get(finding.id, (0, 0))
    journal.seen_findings[finding.id] = cycle.now, max(finding.count, earlier_count)
    incident = cycle.open_incidents.get(finding.node)
    if is_repeat and finding.code != DEAD:  # It has a higher count of log lines, or its agent got no receipt.
        if incident and finding.key in incident.causes:
            incident.log_lines += max(0, finding.count - earlier_count)
    elif node and not incident and node.is_drained and node.reason.startswith(REASON_PREFIX + describe(finding)):
        # We drained it for this while the journal could not be saved, and have restarted since.
        adopted = _add_cause(cycle, Cause(finding, cycle.now), is_new=True)
        adopted.enter("drained", cycle.now)
        adopted.drained_at, adopted.reasons = cycle.now, [node.reason]
    elif why := _why_not_act(cycle, finding):
        cycle.plan.events += no_action_events(finding, why)
    elif "observe" in modes:
        _report_in_observe_mode(cycle, finding)
    elif finding.key in journal.waived.get(finding.node, ()) and not _count_affected_jobs(cycle, finding):
        return
    elif (culprit := blame.find_culprit(cycle, finding)) and finding.action == "drain" and not incident:
        why = f"job {culprit} has met it on {cycle.settings.max_nodes_per_job} nodes or more, and is the likely cause"
        cycle.plan.events += no_action_events(finding, why)
    else:
        _add_cause(cycle, Cause(finding, cycle.now, culprit), is_new=not is_repeat)


def _severity(finding: Finding) -> tuple[int, bool]:
    return ACTIONS.index(finding.action), finding.is_node_wide


def _count_affected_jobs(cycle: Cycle, finding: Finding) -> int:
    here = [job for job in cycle.snapshot.jobs.values() if job.state in HOLDS_NODES and finding.node in job.nodes]
    return sum(affected.is_affected(job, cycle.detail(job), finding) for job in here)


def _why_not_act(cycle: Cycle, finding: Finding) -> str | None:
    if finding.node not in cycle.snapshot.nodes:
        return "Slurm does not know that node (check its agent's --node)"
    if finding.code == DEAD:
        return None
    incident = cycle.open_incidents.get(finding.node)
    is_about_to_return = incident is not None and incident.is_repaired
    if cycle.now - finding.time > MAX_FINDING_AGE_S and not is_about_to_return:
        return "that is too long ago to act on"
    if received := cycle.snapshot.heartbeats.get(finding.node):
        is_heartbeat_later = not finding.is_persistent or received.at - finding.time > cycle.settings.silent_s
        if is_heartbeat_later and is_fault_repaired(finding, received.heartbeat):
            return "it has been repaired since"
    return None


def _report_in_observe_mode(cycle: Cycle, finding: Finding) -> None:
    """A persistent fault is reported once, for as long as it keeps coming."""
    name = f"{finding.node} {finding.key}"
    if name not in cycle.journal.observed_at:
        moved = f"{_count_affected_jobs(cycle, finding)} of its jobs requeued"
        summary = f"observe mode: {finding.node} would be drained, and {moved}: {describe(finding)}"
        details = finding_details(finding)
        cycle.emit("would_drain", summary, node=finding.node, details=details, id=f"{finding.id}-would")
    if finding.is_persistent:
        cycle.journal.observed_at[name] = cycle.now


def _fault_and_jobs(finding: Finding) -> tuple[object, ...]:
    return finding.key, finding.attempts, finding.node_attempts, finding.ended_jobs


def _add_cause(cycle: Cycle, cause: Cause, *, is_new: bool) -> Incident:
    finding = cause.finding
    incident = cycle.open_incidents.get(finding.node) or cycle.open_incident(finding)
    if not incident.causes or _severity(finding) > _severity(incident.finding):  # It needs a new drain reason.
        incident.enter("due", cycle.now)
        incident.finding, incident.drained_at, incident.event_revision = finding, None, 0
        incident.detected_s = round(max(0, cycle.now - finding.time), 1)
    elif incident.is_repaired:
        incident.enter("drained", cycle.now)
    # A probe's reading of a fault is no further line of the log.
    if is_new and not (finding.is_persistent and incident.causes):
        incident.log_lines += finding.count
    known = incident.causes.get(finding.key)
    cause.first_received_at = known.first_received_at if known else cause.received_at
    if finding.code == DEAD and (not known or finding.time > known.received_at):  # It has died anew.
        note_death(cycle, incident, finding.time)
    # A job is not blamed for a fault that the GPU had before.
    if known and not known.blamed_job and not finding.is_persistent:
        cause.blamed_job = ""
    if known or len(incident.causes) < _MAX_CAUSES:
        incident.causes[finding.key] = cause
    incident.returned_by = ""
    others = [old for old in incident.pending_findings if _fault_and_jobs(old) != _fault_and_jobs(finding)]
    # The node's clock may be ahead of Slurm's.
    incident.pending_findings = [*others[-_MAX_CAUSES:], replace(finding, time=min(finding.time, cycle.now))]
    return incident


def drain(cycle: Cycle, incident: Incident, limit: DrainLimit) -> None:
    """Issue the drain until Slurm shows it, unless a pause, the rate limit or somebody else's reason is in the way."""
    node, reason = cycle.snapshot.nodes[incident.node], drain_reason(incident)
    if incident.phase == "drained" and cycle.may_act(node.name):
        limit.admit(incident)  # A node that was drained past the limit moves its other jobs only once admitted.
    if incident.phase not in ("due", "withheld"):
        return
    if node.is_drained and node.reason == reason:
        incident.enter("drained", cycle.now)
        incident.drained_at, incident.their_reason, incident.is_taken_over = cycle.now, None, False
        if cycle.may_act(node.name):
            limit.admit(incident)
    elif is_out_of_service(node) and not has_our_reason(node, incident):
        incident.enter("theirs", cycle.now)
        incident.drained_at, incident.their_reason = cycle.now, node.reason
    elif not cycle.may_act(node.name):
        _withhold_for_pause(cycle, incident, node)
    elif limit.admit(incident) or is_certainly_broken(incident):
        if not incident.reasons:
            cycle.journal.strikes.setdefault(node.name, []).append(cycle.now)
        incident.enter("due", cycle.now)
        if reason not in incident.reasons:
            incident.reasons.append(reason)
        cycle.issue(Command(Slurm.drain, node.name, reason))
    else:
        incident.enter("withheld", cycle.now)


def _withhold_for_pause(cycle: Cycle, incident: Incident, node: Node) -> None:
    if node.is_drained:  # by us, for a milder fault
        incident.enter("drained", cycle.now)
        incident.drained_at = cycle.now
        return
    incident.enter("withheld", cycle.now)
    if pause := cycle.snapshot.pause:
        what = f"{node.name} was not drained for {describe(incident.finding)}"
        summary = f"{what}: {pause.describe('watchdog')}; drain it by hand, or: slurm-power unpause watchdog"
        cycle.emit_once("would_drain", incident, summary, **finding_details(incident.finding))


def has_our_reason(node: Node, incident: Incident) -> bool:
    """It is still ours after Slurm has appended to it, as for a reboot, or has replaced it with its own."""
    if _SLURMS_OWN_REASON.match(node.reason):
        return bool(incident.reasons) and not incident.is_taken_over
    return any(node.reason == reason or node.reason.startswith(f"{reason} : ") for reason in incident.reasons)


def follow_node_changes(cycle: Cycle, incident: Incident) -> None:
    """Bring the incident up to date with what people and Slurm have done to the node since the last cycle."""
    node = cycle.snapshot.nodes.get(incident.node)
    if not incident.is_open:
        _reopen_if_resume_was_lost(cycle, incident, node)
    elif not node:
        cycle.close_incident(incident)
    elif incident.phase == "withheld":
        _drop_stale_causes(cycle, incident, node)
    elif is_out_of_service(node):
        _follow_reason(cycle, incident, node)
    elif _was_drain_lost(cycle, incident):
        incident.enter("due", cycle.now)
        incident.drained_at, incident.pending_findings = None, unrepaired_faults(cycle, incident)
        cycle.plan.to_probe_again.append(node.name)
    elif incident.phase != "due":
        # After `scontrol reboot ASAP`, Slurm lifts any drain by itself.
        is_lifted_by_reboot = incident.is_rebooting and unrepaired_faults(cycle, incident)
        if incident.reasons and not is_lifted_by_reboot:
            by = incident.returned_by or "an admin"
            cycle.emit_once("undrain", incident, f"{node.name} was returned to service by {by}")
            if not incident.is_repaired:
                cycle.journal.waived[node.name] = [k for k, c in incident.causes.items() if c.finding.is_persistent]
            cycle.close_incident(incident)
        else:
            _drain_again_unless_repaired(cycle, incident)


def _follow_reason(cycle: Cycle, incident: Incident, node: Node) -> None:
    """Leave the drain to a person who has changed its reason, but put ours back if Slurm has changed it."""
    incident.drain_age_s = min(SLURM_SAVES_S, cycle.now - (incident.drained_at or cycle.now))
    incident.is_rebooting = is_rebooting(node)
    if incident.phase == "lifted" or (incident.drain == "ours" and not has_our_reason(node, incident)):
        incident.enter("theirs", cycle.now)
        incident.is_taken_over = True
    elif incident.drain == "ours" and _SLURMS_OWN_REASON.match(node.reason) and cycle.may_act(node.name):
        cycle.issue(Command(Slurm.drain, node.name, incident.reasons[-1]))


def _reopen_if_resume_was_lost(cycle: Cycle, incident: Incident, node: Node | None) -> None:
    """Our own reason comes back if slurmctld crashes before it has saved the node's return."""
    if not (node and node.is_drained and node.reason in incident.reasons):
        return
    if later := cycle.open_incidents.get(node.name):
        later.reasons = list(dict.fromkeys([node.reason, *later.reasons]))
    else:
        incident.enter("returning" if incident.returned_by else "drained", cycle.now)
        cycle.open_incidents[node.name] = incident


def _was_drain_lost(cycle: Cycle, incident: Incident) -> bool:
    """A drain that slurmctld lost in a crash looks just like one that an admin has lifted."""
    if incident.drain != "ours" or incident.drain_age_s >= SLURM_SAVES_S or incident.returned_by:
        return False
    if not incident.drained_at or cycle.now - incident.drained_at > MAX_FINDING_AGE_S:
        return False
    has_restarted = max(cycle.snapshot.slurmctld_started_at, cycle.journal.failover_at) >= int(incident.drained_at)
    return has_restarted and bool(unrepaired_faults(cycle, incident))


def _drain_again_unless_repaired(cycle: Cycle, incident: Incident) -> None:
    """Whoever lifts a drain of their own, NHC for one, may know nothing of our fault."""
    incident.enter("lifted", cycle.now)
    if incident.returned_by or not unrepaired_faults(cycle, incident):
        cycle.close_incident(incident)
    elif cycle.now - incident.phase_at < _REPAIR_SHOWS_S:
        cycle.wake_in(incident.phase_at + _REPAIR_SHOWS_S - cycle.now)
    else:
        incident.enter("due", cycle.now)
        incident.drained_at, incident.event_revision = None, 0


def _drop_stale_causes(cycle: Cycle, incident: Incident, node: Node) -> None:
    """When a pause or a rate limit ends, we act on what is wrong now, and not on all that went wrong meanwhile."""
    incident.causes = {k: cause for k, cause in incident.causes.items() if _is_current(cycle, incident, node, cause)}
    incident.pending_findings = [finding for finding in incident.pending_findings if finding.key in incident.causes]
    if not incident.causes:
        cycle.close_incident(incident)
    elif incident.finding.key not in incident.causes:
        incident.finding = max((cause.finding for cause in incident.causes.values()), key=_severity)


def _is_current(cycle: Cycle, incident: Incident, node: Node, cause: Cause) -> bool:
    finding, config = cause.finding, cycle.config
    is_enforced = cycle.mode(node) == "enforce" and config.checks.mode_of(finding.check) == "enforce"
    if not is_enforced or config.kernel_log.actions.get(finding.code) == "ignore" or incident.returned_by:
        return False
    if finding.is_persistent and cycle.now - cause.received_at > MAX_FINDING_AGE_S:
        return False  # Its agent has stopped repeating it.
    if finding.code == DEAD:
        return not cycle.fresh_heartbeat(incident)
    return finding in unrepaired_faults(cycle, incident)
