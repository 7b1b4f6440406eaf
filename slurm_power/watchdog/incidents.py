"""From findings to incidents, and from those to drains. No I/O."""

from slurm_power.slurm.records import HOLDS_NODES, Node
from slurm_power.watchdog import brakes
from slurm_power.watchdog.comeback import heartbeat_since, is_mended, unmended
from slurm_power.watchdog.commands import Drain
from slurm_power.watchdog.dead import DEAD
from slurm_power.watchdog.journal import REASON_PREFIX, Cause, Incident
from slurm_power.watchdog.report import describe, drain_reason, evidence, notice
from slurm_power.watchdog.turn import Turn, is_taken_out
from slurm_power.wire.messages import ACTIONS, MAX_FINDING_AGE_S, Finding

_MAX_CAUSES = 50
_UNKILLABLE = "Kill task failed"
_REPAIR_SHOWS_S = 3  # in a heartbeat
_DRAIN_SAVED_S = 15  # slurmctld saves its state up to 5 s late, and writing that takes time too.


def _severity(finding: Finding) -> tuple[int, bool]:
    return ACTIONS.index(finding.action), finding.is_node_wide


def _jobs_on(turn: Turn, finding: Finding) -> int:
    here = [job for job in turn.snapshot.jobs.values() if job.state in HOLDS_NODES and finding.node in job.nodes]
    hit = [job for job in here if finding.is_node_wide or finding.attempts.get(job.id.raw) == job.attempt]
    return len(hit) if finding.action == "requeue" else 0


def _why_not(turn: Turn, finding: Finding) -> str | None:
    if finding.node not in turn.snapshot.nodes:
        return "Slurm does not know that node (check its agent's --node)"
    if finding.code == DEAD:
        return None
    if turn.now - finding.time > MAX_FINDING_AGE_S:
        return "that is too long ago to act on"
    heard = turn.snapshot.heartbeats.get(finding.node)
    is_later = heard and (not finding.is_standing or heard.at - finding.time > turn.limits.silent_s)
    if heard and is_later and is_mended(finding, heard.heartbeat):
        return "it has been mended since"
    return None


def admit(turn: Turn, finding: Finding) -> None:
    node, journal = turn.snapshot.nodes.get(finding.node), turn.journal
    modes = (turn.mode(node) if node else "enforce", turn.config.checks.mode_of(finding.check))
    if "off" in modes:
        return
    earlier = journal.findings.get(finding.id)
    journal.findings[finding.id] = turn.now, max(finding.count, earlier[1] if earlier else 0)
    incident = turn.open.get(finding.node)
    if earlier and finding.code != DEAD:  # a storm's new count, or a repeat for want of a receipt
        if incident and finding.key in incident.causes:
            incident.lines += max(0, finding.count - earlier[1])
    elif node and not incident and node.is_drained and node.reason.startswith(REASON_PREFIX + describe(finding)):
        # We drained it for this while the journal could not be saved, and have restarted since.
        _add(turn, None, finding, is_new=True)
        adopted = turn.open[node.name]
        adopted.drain, adopted.drained_at, adopted.reasons = "ours", turn.now, [node.reason]
    elif why := _why_not(turn, finding):
        turn.plan.events += notice(finding, why)
    elif "observe" in modes:
        _observe(turn, finding)
    elif finding.key in journal.waived.get(finding.node, ()) and not _jobs_on(turn, finding):
        return
    elif (job := brakes.blame(turn, finding)) and not incident:
        why = f"job {job.id} has met it on more than {turn.limits.max_nodes_per_job} nodes, and may be the cause"
        turn.plan.events += notice(finding, why)
    else:
        _add(turn, incident, finding, is_new=not earlier)


def _observe(turn: Turn, finding: Finding) -> None:
    """Once for as long as the fault keeps coming."""
    name = f"{finding.node} {finding.key}"
    if name not in turn.journal.noted_at:
        moved = f"{_jobs_on(turn, finding)} of its jobs requeued"
        summary = f"observe mode: {finding.node} would be drained, and {moved}: {describe(finding)}"
        turn.say("would_drain", summary, node=finding.node, details=evidence(finding), id=f"{finding.id}-would")
    if finding.is_standing:
        turn.journal.noted_at[name] = turn.now


def _add(turn: Turn, incident: Incident | None, finding: Finding, *, is_new: bool) -> None:
    if not incident:
        turn.journal.last_number += 1
        incident = Incident(number=turn.journal.last_number, finding=finding, opened_at=turn.now)
        turn.journal.incidents[incident.number] = turn.open[finding.node] = incident
    if not incident.causes or _severity(finding) > _severity(incident.finding):
        incident.finding, incident.drain, incident.drained_at, incident.revision = finding, "due", None, 0
        incident.detected_s = round(max(0, turn.now - finding.time), 1)
    # A probe's reading of a fault is no further line of the log.
    if is_new and not (finding.is_standing and incident.causes):
        incident.lines += finding.count
    if finding.key in incident.causes or len(incident.causes) < _MAX_CAUSES:
        incident.causes[finding.key] = Cause(finding, turn.now)
    incident.well_since, incident.returned_by = None, ""
    if finding.code == DEAD and not incident.is_down_counted:
        incident.is_down_counted = True
        turn.journal.downed_at.append(turn.now)
    others = [old for old in incident.unmoved if (old.key, old.attempts) != (finding.key, finding.attempts)]
    incident.unmoved = [*others[-_MAX_CAUSES:], finding]


def _is_ours(node: Node, incident: Incident) -> bool:
    """Slurm appends to a reason, as when it reboots the node, and replaces it when a process outlives SIGKILL."""
    return any(
        node.reason == reason or node.reason.startswith((f"{reason} : ", _UNKILLABLE)) for reason in incident.reasons
    )


def review(turn: Turn, incident: Incident) -> None:
    """Take in what people and Slurm have done to the node since the last turn."""
    node = turn.snapshot.nodes.get(incident.node)
    if node and is_taken_out(node):
        incident.is_drain_saved = turn.now - (incident.drained_at or turn.now) >= _DRAIN_SAVED_S
    if not node:
        _close(turn, incident)
    elif incident.drain == "withheld":
        _drop_stale_causes(turn, incident, node)
    elif not is_taken_out(node) and _has_slurm_forgotten(turn, incident):
        incident.drain, incident.drained_at, incident.well_since = "due", None, None
        incident.unmoved = unmended(incident, heartbeat_since(turn, incident))
        turn.plan.lost_drains.append(node.name)
    elif incident.drain != "due" and not is_taken_out(node):
        (_follow_resume if incident.reasons else _follow_their_resume)(turn, incident)
    elif incident.drain == "ours" and not _is_ours(node, incident):
        incident.drain = "theirs"
    elif incident.drain == "ours" and node.reason.startswith(_UNKILLABLE) and turn.may_act(node.name):
        turn.do(Drain(node.name, incident.reasons[-1]))


def _has_slurm_forgotten(turn: Turn, incident: Incident) -> bool:
    """A drain that slurmctld lost in a crash looks just like one that an admin has lifted."""
    if incident.drain != "ours" or incident.is_drain_saved or incident.returned_by or not incident.drained_at:
        return False
    if turn.now - incident.drained_at > MAX_FINDING_AGE_S or not unmended(incident, heartbeat_since(turn, incident)):
        return False
    return turn.snapshot.slurmctld_started_at >= int(incident.drained_at)


def _follow_resume(turn: Turn, incident: Incident) -> None:
    turn.tell("undrain", incident, f"{incident.node} was returned to service by {incident.returned_by or 'an admin'}")
    if incident.well_since is None:
        turn.journal.waived[incident.node] = [k for k, cause in incident.causes.items() if cause.finding.is_standing]
    _close(turn, incident)


def _follow_their_resume(turn: Turn, incident: Incident) -> None:
    """Whoever lifts a drain of their own, NHC for one, may know nothing of our fault."""
    incident.lifted_at = incident.lifted_at or turn.now
    if incident.returned_by or not unmended(incident, heartbeat_since(turn, incident)):
        _close(turn, incident)
    elif turn.now - incident.lifted_at < _REPAIR_SHOWS_S:
        turn.wake_in(incident.lifted_at + _REPAIR_SHOWS_S - turn.now)
    else:
        incident.drain, incident.drained_at, incident.lifted_at, incident.revision = "due", None, None, 0


def _close(turn: Turn, incident: Incident) -> None:
    incident.is_open, incident.unmoved = False, []
    del turn.open[incident.node]


def _still_holds(turn: Turn, incident: Incident, node: Node, cause: Cause) -> bool:
    """A standing fault is sent again while it lasts. A logged one is not, and holds until it is mended."""
    finding, heartbeat, config = cause.finding, heartbeat_since(turn, incident), turn.config
    is_wanted = (turn.mode(node), config.checks.mode_of(finding.check)) == ("enforce", "enforce")
    if not is_wanted or config.kernel_log.actions.get(finding.code) == "ignore" or incident.returned_by:
        return False
    if finding.is_standing and turn.now - cause.heard_at > MAX_FINDING_AGE_S:
        return False
    return not (heartbeat and (finding.code == DEAD or is_mended(finding, heartbeat)))


def _drop_stale_causes(turn: Turn, incident: Incident, node: Node) -> None:
    """When a pause or a brake ends, we act on what is wrong now, and not on all that went wrong meanwhile."""
    incident.causes = {k: cause for k, cause in incident.causes.items() if _still_holds(turn, incident, node, cause)}
    incident.unmoved = [finding for finding in incident.unmoved if finding.key in incident.causes]
    if not incident.causes:
        _close(turn, incident)
    elif incident.finding.key not in incident.causes:
        incident.finding = max((cause.finding for cause in incident.causes.values()), key=_severity)


def drain(turn: Turn, incident: Incident, limit: brakes.FleetLimit) -> None:
    if incident.drain not in ("due", "withheld"):
        return
    node, reason = turn.snapshot.nodes[incident.node], drain_reason(incident)
    if node.is_drained and node.reason == reason:
        incident.drain, incident.drained_at, incident.their_reason = "ours", turn.now, None
    elif is_taken_out(node) and not _is_ours(node, incident):
        incident.drain, incident.drained_at, incident.their_reason = "theirs", turn.now, node.reason
    elif not turn.may_act(node.name):
        _withhold_for_pause(turn, incident, node)
    elif incident.is_counted or limit.admits(incident):
        if not incident.is_counted:
            turn.journal.strikes.setdefault(node.name, []).append(turn.now)
        incident.drain, incident.is_counted = "due", True
        incident.reasons = list(dict.fromkeys([*incident.reasons, reason]))
        turn.do(Drain(node.name, reason))


def _withhold_for_pause(turn: Turn, incident: Incident, node: Node) -> None:
    if node.is_drained:  # by us, for a milder fault
        incident.drain, incident.drained_at = "ours", turn.now
        return
    incident.drain = "withheld"
    if pause := turn.snapshot.pause:
        what = f"{node.name} was not drained for {describe(incident.finding)}"
        summary = f"{what}: {pause.describe('watchdog')}; drain it by hand, or: slurm-power unpause watchdog"
        turn.tell("would_drain", incident, summary, **evidence(incident.finding))
