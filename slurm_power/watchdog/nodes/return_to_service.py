"""Remedies, and the return to service. No I/O."""

from slurm_power.faults.rules import can_follow_from_another, can_pass_by_itself
from slurm_power.slurm.records import Node
from slurm_power.units import format_duration
from slurm_power.watchdog.commands import Reboot, Return
from slurm_power.watchdog.cycle import WATCHFUL_S, Cycle, is_empty
from slurm_power.watchdog.journal import DEAD, Cause, Incident, Journal
from slurm_power.wire.messages import Finding, Heartbeat

STRIKE_WINDOW_S = 30 * 86_400
_RESET_TAKES_S = 120
_CLEARING_TAKES_S = 180  # at the most, for the agent to make slurmd forget the jobs that it missed
_MAX_DOUBLINGS = 10
_PROBES_LOOK_S = 3  # A fault makes the agent run them at once.


def is_mended(finding: Finding, heartbeat: Heartbeat) -> bool:
    """Time alone mends nothing: a fault that was only logged needs a reset, a reboot or another GPU."""
    if finding.is_standing:
        return heartbeat.is_checked and finding.key not in heartbeat.faults
    if (
        finding.gpu_uuid
        and heartbeat.is_checked
        and finding.gpu_uuid not in heartbeat.gpu_uuids
        and not heartbeat.faults
    ):
        return True
    return finding.remedy in ("reset", "reboot") and _has_restarted_since(finding, heartbeat)


def _has_restarted_since(finding: Finding, heartbeat: Heartbeat) -> bool:
    has_rebooted = bool(finding.boot_id) and heartbeat.boot_id != finding.boot_id
    uuids = _to_reset(finding, heartbeat)
    return has_rebooted or (bool(uuids) and all(_was_reset_since(finding, uuid, heartbeat) for uuid in uuids))


def _to_reset(finding: Finding, heartbeat: Heartbeat) -> tuple[str, ...]:
    """A fault that asks for a reset and names no device may be any GPU's."""
    if finding.gpu_uuid:
        return (finding.gpu_uuid,)
    return heartbeat.gpu_uuids if finding.remedy == "reset" and not finding.pci else ()


def _was_reset_since(finding: Finding, uuid: str, heartbeat: Heartbeat) -> bool:
    if finding.time_s is not None and (reset_s := heartbeat.reset_s.get(uuid)) is not None:
        return reset_s > finding.time_s
    # A finding from a stored journal, or a reset that an earlier agent noted, may have only the wall clock's time.
    return heartbeat.reset_at.get(uuid, 0) > finding.time


def _is_over(cycle: Cycle, incident: Incident, cause: Cause) -> bool:
    """A fault that was a job's doing, or that the driver clears, needs no repair if the checks pass after it."""
    is_passing = not cause.finding.is_standing and can_pass_by_itself(cause.finding.code, cause.finding.remedy)
    if (cause.blamed_job or is_passing) and (later := cycle.heartbeat_since(incident, _PROBES_LOOK_S)):
        return later.is_checked and not later.faults
    heartbeat = cycle.heartbeat_since(incident)
    return heartbeat is not None and is_mended(cause.finding, heartbeat)


def unmended(cycle: Cycle, incident: Incident) -> list[Finding]:
    return [cause.finding for cause in incident.causes.values() if not _is_over(cycle, incident, cause)]


def probation_s(journal: Journal, node: str, first_s: float) -> float:
    relapses = max(0, len(journal.strikes.get(node, ())) - 1)
    return first_s * 2.0 ** min(relapses, _MAX_DOUBLINGS)


def registration_advice(node: Node) -> str:
    """Slurm refuses to resume such a node, and slurmd counts the hardware only when it starts."""
    if "INVALID_REG" not in node.states:
        return ""
    return f"Slurm refuses its registration, as its log explains; on {node.name}: systemctl restart slurmd"


def _excuse(cycle: Cycle, incident: Incident) -> str:
    """Why the fault was not the node's own, if it was not."""
    culprits = {cause.blamed_job for cause in incident.causes.values()}
    if culprits and all(culprits):
        return f"its GPUs are sound, and job {min(culprits)} is the likely cause"
    if incident.causes.keys() == {DEAD} and incident.died_with_others and incident.proof != "fenced":
        return "it fell silent together with other nodes, and is well"
    return ""


def _has_passed_by_itself(cycle: Cycle, incident: Incident) -> bool:
    heartbeat, findings = cycle.heartbeat_since(incident), [cause.finding for cause in incident.causes.values()]
    if not (heartbeat and findings) or any(at > findings[0].time for at in heartbeat.reset_at.values()):
        return False
    return all(can_pass_by_itself(f.code, f.remedy) and not _has_restarted_since(f, heartbeat) for f in findings)


def _may_return(cycle: Cycle, node: Node) -> bool:
    if not cycle.snapshot.has_all_findings:
        cycle.wake_in(WATCHFUL_S)
    return cycle.snapshot.has_all_findings and cycle.may_act(node.name)


def bring_back(cycle: Cycle, incident: Incident) -> None:
    if incident.drain != "ours":
        return
    node, heartbeat = cycle.snapshot.nodes[incident.node], cycle.heartbeat_since(incident)
    if incident.phase == "returning" and incident.returned_by:
        # It may have died or failed again since that was decided.
        waived = cycle.journal.waived.get(node.name, ())
        is_well = heartbeat and heartbeat.is_checked and set(heartbeat.faults) <= set(waived)
        if is_well and _may_return(cycle, node) and not registration_advice(node):
            cycle.do(Return(node.name))
        return
    if not heartbeat or any(state.startswith("REBOOT") for state in node.states):
        incident.enter("drained", cycle.now)
        return
    if Reboot(node.name) in cycle.snapshot.refused:
        summary = f"Slurm refused to reboot {node.name}; see the watchdog's log, and `slurm-power doctor`"
        cycle.tell("remedy_failed", incident, summary, remedy="reboot")
    if (faults := unmended(cycle, incident)) or heartbeat.faults or not heartbeat.is_checked:
        incident.enter("drained", cycle.now)
        has_strikes_left = len(cycle.journal.strikes.get(node.name, ())) < cycle.limits.max_strikes
        faults = [fault for fault in faults if not can_follow_from_another(fault.code, fault.remedy)]
        if faults and cycle.may_act(node.name) and is_empty(node) and has_strikes_left:
            _try_remedy(cycle, incident, node, faults, heartbeat)
    else:
        incident.enter("probation", cycle.now)
        _serve_probation(cycle, incident, node)


def _serve_probation(cycle: Cycle, incident: Incident, node: Node) -> None:
    journal, limits, step = cycle.journal, cycle.limits, f"to return it: slurm-power release {node.name}"
    if (excuse := _excuse(cycle, incident)) or _has_passed_by_itself(cycle, incident):
        journal.strikes[node.name] = [at for at in journal.strikes.get(node.name, ()) if at < incident.opened_at]
    strikes = len(journal.strikes.get(node.name, ()))
    wait_s = 0 if excuse else probation_s(journal, node.name, limits.probation_s)
    if strikes >= limits.max_strikes and not excuse:
        summary = f"{node.name} looks well, but was drained {strikes} times in 30 days, and stays out; {step}"
        cycle.tell("kept_out", incident, summary, strikes=strikes)
    elif not limits.auto_return:
        cycle.tell("probation", incident, f"{node.name} shows a repair, and auto_return is off; {step}")
    elif cycle.now - incident.phase_at < wait_s:
        summary = f"{node.name} shows a repair, and returns to service if it stays well for {format_duration(wait_s)}"
        cycle.tell("probation", incident, summary, probation_s=wait_s)
        cycle.wake_in(incident.phase_at + wait_s - cycle.now)
    elif advice := registration_advice(node):
        cycle.tell("kept_out", incident, f"{node.name} shows a repair, but {advice}", cause="invalid registration")
    elif node.name in journal.missed_jobs and cycle.now - incident.phase_at < _CLEARING_TAKES_S:
        cycle.wake_in(WATCHFUL_S)
    elif _may_return(cycle, node):
        why = f"since {excuse}" if excuse else f"after a repair and {format_duration(wait_s)} of probation"
        incident.enter("returning", cycle.now)
        incident.returned_by = f"the watchdog, {why}"
        cycle.do(Return(node.name))


def _try_remedy(cycle: Cycle, incident: Incident, node: Node, faults: list[Finding], heartbeat: Heartbeat) -> None:
    """Each at most once: a reset where that is enough, and then a reboot."""
    allowed, tried_at = cycle.limits.remedies, incident.remedies_at
    if "reboot" in tried_at or not all(fault.remedy in ("reset", "reboot") for fault in faults):
        return
    uuids = tuple(sorted({uuid for fault in faults for uuid in _to_reset(fault, heartbeat)}))
    may_reset = "reset" in allowed and all(fault.remedy == "reset" and _to_reset(fault, heartbeat) for fault in faults)
    if may_reset and cycle.now - tried_at.setdefault("reset", cycle.now) < _RESET_TAKES_S * len(uuids):
        cycle.tell("remedy", incident, f"{node.name} is empty, and its agent is asked to reset the GPU", remedy="reset")
        cycle.plan.resets[node.name] = f"{incident.number}-{tried_at['reset']}", uuids
    elif "reboot" in allowed:
        tried_at["reboot"] = cycle.now
        cycle.tell("remedy", incident, f"{node.name} is empty, and Slurm is asked to reboot it", remedy="reboot")
        cycle.do(Reboot(node.name))
