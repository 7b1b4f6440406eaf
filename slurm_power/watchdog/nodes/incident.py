"""From findings to incidents, and from those to drains. No I/O.

due -> drained -> probation -> returning -> closed
withheld        theirs -> lifted
"""

import re

from msgspec.structs import replace

from slurm_power.faults.rules import ACTIONS
from slurm_power.slurm.records import HOLDS_NODES, SLURM_SAVES_S, Node
from slurm_power.watchdog.commands import Drain
from slurm_power.watchdog.cycle import Cycle, is_taken_out
from slurm_power.watchdog.jobs import blame, evidence
from slurm_power.watchdog.journal import DEAD, REASON_PREFIX, Cause, Incident
from slurm_power.watchdog.nodes.dead import note_death
from slurm_power.watchdog.nodes.return_to_service import is_mended, unmended
from slurm_power.watchdog.rate_limits import DrainLimit, is_certainly_broken
from slurm_power.watchdog.report import describe, drain_reason, evidence_of, notice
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


def _severity(finding: Finding) -> tuple[int, bool]:
    return ACTIONS.index(finding.action), finding.is_node_wide


def _jobs_hit(cycle: Cycle, finding: Finding) -> int:
    here = [job for job in cycle.snapshot.jobs.values() if job.state in HOLDS_NODES and finding.node in job.nodes]
    return sum(evidence.is_hit(job, cycle.snapshot.details.get(job.id.raw), finding) for job in here)


def _why_not(cycle: Cycle, finding: Finding) -> str | None:
    if finding.node not in cycle.snapshot.nodes:
        return "Slurm does not know that node (check its agent's --node)"
    if finding.code == DEAD:
        return None
    is_coming_back = finding.node in cycle.open and cycle.open[finding.node].is_mended
    if cycle.now - finding.time > MAX_FINDING_AGE_S and not is_coming_back:
        return "that is too long ago to act on"
    heard = cycle.snapshot.heartbeats.get(finding.node)
    is_later = heard and (not finding.is_standing or heard.at - finding.time > cycle.limits.silent_s)
    if heard and is_later and is_mended(finding, heard.heartbeat):
        return "it has been mended since"
    return None


def admit(cycle: Cycle, finding: Finding) -> None:
    node, journal = cycle.snapshot.nodes.get(finding.node), cycle.journal
    modes = (cycle.mode(node) if node else "enforce", cycle.config.checks.mode_of(finding.check))
    if "off" in modes:
        return
    earlier = journal.findings.get(finding.id)
    journal.findings[finding.id] = cycle.now, max(finding.count, earlier[1] if earlier else 0)
    incident = cycle.open.get(finding.node)
    if earlier and finding.code != DEAD:  # a storm's new count, or a repeat for want of a receipt
        if incident and finding.key in incident.causes:
            incident.lines += max(0, finding.count - earlier[1])
    elif node and not incident and node.is_drained and node.reason.startswith(REASON_PREFIX + describe(finding)):
        # We drained it for this while the journal could not be saved, and have restarted since.
        adopted = _add(cycle, Cause(finding, cycle.now), is_new=True)
        adopted.enter("drained", cycle.now)
        adopted.drained_at, adopted.reasons = cycle.now, [node.reason]
    elif why := _why_not(cycle, finding):
        cycle.plan.events += notice(finding, why)
    elif "observe" in modes:
        _observe(cycle, finding)
    elif finding.key in journal.waived.get(finding.node, ()) and not _jobs_hit(cycle, finding):
        return
    elif (culprit := blame.find_culprit(cycle, finding)) and finding.action == "drain" and not incident:
        why = f"job {culprit} has met it on {cycle.limits.max_nodes_per_job} nodes or more, and is the likely cause"
        cycle.plan.events += notice(finding, why)
    else:
        _add(cycle, Cause(finding, cycle.now, culprit), is_new=not earlier)


def _observe(cycle: Cycle, finding: Finding) -> None:
    """Once for as long as the fault keeps coming."""
    name = f"{finding.node} {finding.key}"
    if name not in cycle.journal.noted_at:
        moved = f"{_jobs_hit(cycle, finding)} of its jobs requeued"
        summary = f"observe mode: {finding.node} would be drained, and {moved}: {describe(finding)}"
        cycle.say("would_drain", summary, node=finding.node, details=evidence_of(finding), id=f"{finding.id}-would")
    if finding.is_standing:
        cycle.journal.noted_at[name] = cycle.now


def _jobs_of(finding: Finding) -> tuple[object, ...]:
    return finding.key, finding.attempts, finding.node_attempts, finding.ended_jobs


def _add(cycle: Cycle, cause: Cause, *, is_new: bool) -> Incident:
    finding = cause.finding
    incident = cycle.open.get(finding.node) or cycle.open_incident(finding)
    if not incident.causes or _severity(finding) > _severity(incident.finding):
        incident.enter("due", cycle.now)
        incident.finding, incident.drained_at, incident.revision = finding, None, 0
        incident.detected_s = round(max(0, cycle.now - finding.time), 1)
    elif incident.is_mended:
        incident.enter("drained", cycle.now)
    # A probe's reading of a fault is no further line of the log.
    if is_new and not (finding.is_standing and incident.causes):
        incident.lines += finding.count
    known = incident.causes.get(finding.key)
    cause.first_heard_at = known.first_heard_at if known else cause.heard_at
    if finding.code == DEAD and (not known or finding.time > known.heard_at):  # It has died anew.
        note_death(cycle, incident, finding.time)
    # A job's doing does not excuse a fault that the GPU had before it.
    if known and not known.blamed_job and not finding.is_standing:
        cause.blamed_job = ""
    if known or len(incident.causes) < _MAX_CAUSES:
        incident.causes[finding.key] = cause
    incident.returned_by = ""
    others = [old for old in incident.unmoved if _jobs_of(old) != _jobs_of(finding)]
    # The node's clock may be ahead of Slurm's.
    incident.unmoved = [*others[-_MAX_CAUSES:], replace(finding, time=min(finding.time, cycle.now))]
    return incident


def has_our_drain(node: Node, incident: Incident) -> bool:
    """Slurm appends to a reason, as when it reboots the node, or replaces it."""
    if _SLURMS_OWN_REASON.match(node.reason):
        return bool(incident.reasons) and not incident.is_taken_over
    return any(node.reason == reason or node.reason.startswith(f"{reason} : ") for reason in incident.reasons)


def review(cycle: Cycle, incident: Incident) -> None:
    """Take in what people and Slurm have done to the node since the last cycle."""
    node = cycle.snapshot.nodes.get(incident.node)
    if not incident.is_open:
        _review_closed(cycle, incident, node)
    elif not node:
        cycle.close(incident)
    elif incident.phase == "withheld":
        _drop_stale_causes(cycle, incident, node)
    elif is_taken_out(node):
        _review_out(cycle, incident, node)
    elif _has_slurm_forgotten(cycle, incident):
        incident.enter("due", cycle.now)
        incident.drained_at, incident.unmoved = None, unmended(cycle, incident)
        cycle.plan.recalled.append(node.name)
    elif incident.phase != "due":
        # After `scontrol reboot ASAP`, Slurm lifts any drain by itself.
        is_meant = incident.reasons and not (incident.is_rebooting and unmended(cycle, incident))
        (_follow_resume if is_meant else _follow_their_resume)(cycle, incident)


def _review_out(cycle: Cycle, incident: Incident, node: Node) -> None:
    incident.drain_stood_s = min(SLURM_SAVES_S, cycle.now - (incident.drained_at or cycle.now))
    incident.is_rebooting = any(state.startswith("REBOOT") for state in node.states)
    if incident.phase == "lifted" or (incident.drain == "ours" and not has_our_drain(node, incident)):
        incident.enter("theirs", cycle.now)
        incident.is_taken_over = True
    elif incident.drain == "ours" and _SLURMS_OWN_REASON.match(node.reason) and cycle.may_act(node.name):
        cycle.do(Drain(node.name, incident.reasons[-1]))


def _review_closed(cycle: Cycle, incident: Incident, node: Node | None) -> None:
    """Our own reason comes back if slurmctld crashes before it has saved the node's return."""
    if not (node and node.is_drained and node.reason in incident.reasons):
        return
    if later := cycle.open.get(node.name):
        later.reasons = list(dict.fromkeys([node.reason, *later.reasons]))
    else:
        incident.enter("returning" if incident.returned_by else "drained", cycle.now)
        cycle.open[node.name] = incident


def _has_slurm_forgotten(cycle: Cycle, incident: Incident) -> bool:
    """A drain that slurmctld lost in a crash looks just like one that an admin has lifted."""
    if incident.drain != "ours" or incident.drain_stood_s >= SLURM_SAVES_S or incident.returned_by:
        return False
    if not incident.drained_at or cycle.now - incident.drained_at > MAX_FINDING_AGE_S or not unmended(cycle, incident):
        return False
    return max(cycle.snapshot.slurmctld_started_at, cycle.journal.failover_at) >= int(incident.drained_at)


def _follow_resume(cycle: Cycle, incident: Incident) -> None:
    by = incident.returned_by or "an admin"
    cycle.tell("undrain", incident, f"{incident.node} was returned to service by {by}")
    if not incident.is_mended:
        cycle.journal.waived[incident.node] = [k for k, cause in incident.causes.items() if cause.finding.is_standing]
    cycle.close(incident)


def _follow_their_resume(cycle: Cycle, incident: Incident) -> None:
    """Whoever lifts a drain of their own, NHC for one, may know nothing of our fault."""
    incident.enter("lifted", cycle.now)
    if incident.returned_by or not unmended(cycle, incident):
        cycle.close(incident)
    elif cycle.now - incident.phase_at < _REPAIR_SHOWS_S:
        cycle.wake_in(incident.phase_at + _REPAIR_SHOWS_S - cycle.now)
    else:
        incident.enter("due", cycle.now)
        incident.drained_at, incident.revision = None, 0


def _still_holds(cycle: Cycle, incident: Incident, node: Node, cause: Cause) -> bool:
    """A standing fault is sent again while it lasts. A logged one is not, and holds until it is mended."""
    finding, config = cause.finding, cycle.config
    is_wanted = (cycle.mode(node), config.checks.mode_of(finding.check)) == ("enforce", "enforce")
    if not is_wanted or config.kernel_log.actions.get(finding.code) == "ignore" or incident.returned_by:
        return False
    if finding.is_standing and cycle.now - cause.heard_at > MAX_FINDING_AGE_S:
        return False
    if finding.code == DEAD:
        return not cycle.heartbeat_since(incident)
    return finding in unmended(cycle, incident)


def _drop_stale_causes(cycle: Cycle, incident: Incident, node: Node) -> None:
    """When a pause or a brake ends, we act on what is wrong now, and not on all that went wrong meanwhile."""
    incident.causes = {k: cause for k, cause in incident.causes.items() if _still_holds(cycle, incident, node, cause)}
    incident.unmoved = [finding for finding in incident.unmoved if finding.key in incident.causes]
    if not incident.causes:
        cycle.close(incident)
    elif incident.finding.key not in incident.causes:
        incident.finding = max((cause.finding for cause in incident.causes.values()), key=_severity)


def drain(cycle: Cycle, incident: Incident, limit: DrainLimit) -> None:
    node, reason = cycle.snapshot.nodes[incident.node], drain_reason(incident)
    if incident.phase == "drained" and cycle.may_act(node.name):
        limit.admits(incident)  # One that was drained past the limit waits for it to move its other jobs.
    if incident.phase not in ("due", "withheld"):
        return
    if node.is_drained and node.reason == reason:
        incident.enter("drained", cycle.now)
        incident.drained_at, incident.their_reason, incident.is_taken_over = cycle.now, None, False
        if cycle.may_act(node.name):
            limit.admits(incident)
    elif is_taken_out(node) and not has_our_drain(node, incident):
        incident.enter("theirs", cycle.now)
        incident.drained_at, incident.their_reason = cycle.now, node.reason
    elif not cycle.may_act(node.name):
        _withhold_for_pause(cycle, incident, node)
    elif limit.admits(incident) or is_certainly_broken(incident):
        if not incident.reasons:
            cycle.journal.strikes.setdefault(node.name, []).append(cycle.now)
        incident.enter("due", cycle.now)
        incident.reasons = list(dict.fromkeys([*incident.reasons, reason]))
        cycle.do(Drain(node.name, reason))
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
        cycle.tell("would_drain", incident, summary, **evidence_of(incident.finding))
