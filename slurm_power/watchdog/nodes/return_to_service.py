"""Gets a drained node back: tries a reset or a reboot, waits for a repair and a probation, and resumes it. No I/O."""

from slurm_power.faults.rules import can_follow_from_another, can_pass_by_itself
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import Node
from slurm_power.units import format_duration
from slurm_power.watchdog.apply import Command
from slurm_power.watchdog.cycle import POLL_S, Cycle, is_empty, is_rebooting
from slurm_power.watchdog.journal import DEAD, Cause, Incident, Journal
from slurm_power.wire.messages import Finding, Heartbeat

STRIKE_WINDOW_S = 30 * 86_400
_RESET_TIMEOUT_S = 120  # for each GPU
_CLEARING_TIMEOUT_S = 180  # for the agent to make slurmd forget the jobs whose end it missed
_MAX_DOUBLINGS = 10
_PROBES_TAKE_S = 3  # A fault makes the agent run them at once.


def advance(cycle: Cycle, incident: Incident) -> None:
    """Take a node that we have drained one step towards service."""
    if incident.drain != "ours":
        return
    node, heartbeat = cycle.snapshot.nodes[incident.node], cycle.fresh_heartbeat(incident)
    if incident.phase == "returning" and incident.returned_by:
        # It may have died or failed again since that was decided.
        waived = cycle.journal.waived.get(node.name, ())
        is_healthy = heartbeat and heartbeat.is_checked and set(heartbeat.faults) <= set(waived)
        if is_healthy and _may_resume(cycle, node) and not registration_advice(node):
            cycle.issue(Command(Slurm.resume, node.name))
        return
    if not heartbeat or is_rebooting(node):
        incident.enter("drained", cycle.now)
        return
    if Command(Slurm.reboot, node.name) in cycle.snapshot.refused:
        summary = f"Slurm refused to reboot {node.name}; see the watchdog's log, and `slurm-power doctor`"
        cycle.emit_once("remedy_failed", incident, summary, remedy="reboot")
    if (faults := unrepaired_faults(cycle, incident)) or heartbeat.faults or not heartbeat.is_checked:
        incident.enter("drained", cycle.now)
        has_strikes_left = cycle.journal.strike_count(node.name) < cycle.settings.max_strikes
        faults = [fault for fault in faults if not can_follow_from_another(fault.code, fault.remedy)]
        if faults and cycle.may_act(node.name) and is_empty(node) and has_strikes_left:
            _try_remedy(cycle, incident, faults, heartbeat)
    else:
        incident.enter("probation", cycle.now)
        _serve_probation(cycle, incident, node)


def _try_remedy(cycle: Cycle, incident: Incident, faults: list[Finding], heartbeat: Heartbeat) -> None:
    """Try a reset where that is enough, and then a reboot. Each is tried at most once."""
    name, allowed, tried_at = incident.node, cycle.settings.remedies, incident.remedies_at
    if "reboot" in tried_at or not all(fault.remedy in ("reset", "reboot") for fault in faults):
        return
    if "reset" in allowed and all(fault.remedy == "reset" and _gpus_to_reset(fault, heartbeat) for fault in faults):
        uuids = tuple(sorted({uuid for fault in faults for uuid in _gpus_to_reset(fault, heartbeat)}))
        asked_at = tried_at.setdefault("reset", cycle.now)
        if cycle.now - asked_at < _RESET_TIMEOUT_S * len(uuids):
            summary = f"{name} is empty, and its agent is asked to reset the GPU"
            cycle.emit_once("remedy", incident, summary, remedy="reset")
            cycle.plan.resets[name] = f"{incident.number}-{asked_at}", uuids
            return
    if "reboot" in allowed:
        tried_at["reboot"] = cycle.now
        cycle.emit_once("remedy", incident, f"{name} is empty, and Slurm is asked to reboot it", remedy="reboot")
        cycle.issue(Command(Slurm.reboot, name))


def _serve_probation(cycle: Cycle, incident: Incident, node: Node) -> None:
    journal, settings, step = cycle.journal, cycle.settings, f"to return it: slurm-power release {node.name}"
    excuse = _why_not_at_fault(incident)
    if excuse or _has_passed_by_itself(cycle, incident):  # This drain does not count as a strike.
        journal.strikes[node.name] = [at for at in journal.strikes.get(node.name, ()) if at < incident.opened_at]
    strikes = journal.strike_count(node.name)
    wait_s = 0 if excuse else probation_s(journal, node.name, settings.probation_s)
    if strikes >= settings.max_strikes and not excuse:
        summary = f"{node.name} looks well, but was drained {strikes} times in 30 days, and stays out; {step}"
        cycle.emit_once("kept_out", incident, summary, strikes=strikes)
    elif not settings.auto_return:
        cycle.emit_once("probation", incident, f"{node.name} shows a repair, and auto_return is off; {step}")
    elif cycle.now - incident.phase_at < wait_s:
        summary = f"{node.name} shows a repair, and returns to service if it stays well for {format_duration(wait_s)}"
        cycle.emit_once("probation", incident, summary, probation_s=wait_s)
        cycle.wake_in(incident.phase_at + wait_s - cycle.now)
    elif advice := registration_advice(node):
        cycle.emit_once("kept_out", incident, f"{node.name} shows a repair, but {advice}", cause="invalid registration")
    elif node.name in journal.missed_jobs and cycle.now - incident.phase_at < _CLEARING_TIMEOUT_S:
        cycle.wake_in(POLL_S)
    elif _may_resume(cycle, node):
        why = f"since {excuse}" if excuse else f"after a repair and {format_duration(wait_s)} of probation"
        incident.enter("returning", cycle.now)
        incident.returned_by = f"the watchdog, {why}"
        cycle.issue(Command(Slurm.resume, node.name))


def probation_s(journal: Journal, node: str, first_s: float) -> float:
    relapses = max(0, journal.strike_count(node) - 1)
    return first_s * 2.0 ** min(relapses, _MAX_DOUBLINGS)


def registration_advice(node: Node) -> str:
    """Slurm refuses to resume a node that registered with too little, and slurmd counts only when it starts."""
    if "INVALID_REG" not in node.states:
        return ""
    return f"Slurm refuses its registration, as its log explains; on {node.name}: systemctl restart slurmd"


def _may_resume(cycle: Cycle, node: Node) -> bool:
    if not cycle.snapshot.has_all_findings:
        cycle.wake_in(POLL_S)
        return False
    return cycle.may_act(node.name)


def _why_not_at_fault(incident: Incident) -> str:
    culprits = {cause.blamed_job for cause in incident.causes.values()}
    if culprits and all(culprits):
        return f"its GPUs are sound, and job {min(culprits)} is the likely cause"
    if incident.causes.keys() == {DEAD} and incident.died_with_others and incident.proof != "fenced":
        return "it fell silent together with other nodes, and is well"
    return ""


def _has_passed_by_itself(cycle: Cycle, incident: Incident) -> bool:
    """Whether all the faults were of a passing kind, and have ended with no reset and no reboot."""
    heartbeat, findings = cycle.fresh_heartbeat(incident), [cause.finding for cause in incident.causes.values()]
    if not (heartbeat and findings) or any(at > findings[0].time for at in heartbeat.reset_at.values()):
        return False
    return all(can_pass_by_itself(f.code, f.remedy) and not _was_reset_or_rebooted(f, heartbeat) for f in findings)


def unrepaired_faults(cycle: Cycle, incident: Incident) -> list[Finding]:
    return [cause.finding for cause in incident.causes.values() if not _is_over(cycle, incident, cause)]


def _is_over(cycle: Cycle, incident: Incident, cause: Cause) -> bool:
    """A fault that a job caused, or that the driver clears, needs no repair if the checks pass after it."""
    is_passing = not cause.finding.is_persistent and can_pass_by_itself(cause.finding.code, cause.finding.remedy)
    if (cause.blamed_job or is_passing) and (later := cycle.fresh_heartbeat(incident, _PROBES_TAKE_S)):
        return later.is_checked and not later.faults
    heartbeat = cycle.fresh_heartbeat(incident)
    return heartbeat is not None and is_fault_repaired(cause.finding, heartbeat)


def is_fault_repaired(finding: Finding, heartbeat: Heartbeat) -> bool:
    """Time alone repairs nothing: a fault that was only logged needs a reset, a reboot or another GPU."""
    if finding.is_persistent:
        return heartbeat.is_checked and finding.key not in heartbeat.faults
    is_gpu_gone = finding.gpu_uuid and finding.gpu_uuid not in heartbeat.gpu_uuids
    if is_gpu_gone and heartbeat.is_checked and not heartbeat.faults:  # It has been replaced.
        return True
    return finding.remedy in ("reset", "reboot") and _was_reset_or_rebooted(finding, heartbeat)


def _was_reset_or_rebooted(finding: Finding, heartbeat: Heartbeat) -> bool:
    has_rebooted = bool(finding.boot_id) and heartbeat.boot_id != finding.boot_id
    uuids = _gpus_to_reset(finding, heartbeat)
    return has_rebooted or (bool(uuids) and all(_was_reset_since(finding, uuid, heartbeat) for uuid in uuids))


def _gpus_to_reset(finding: Finding, heartbeat: Heartbeat) -> tuple[str, ...]:
    """A fault that asks for a reset and names no device may be any GPU's."""
    if finding.gpu_uuid:
        return (finding.gpu_uuid,)
    return heartbeat.gpu_uuids if finding.remedy == "reset" and not finding.pci else ()


def _was_reset_since(finding: Finding, uuid: str, heartbeat: Heartbeat) -> bool:
    if finding.time_s is not None and (reset_s := heartbeat.reset_s.get(uuid)) is not None:
        return reset_s > finding.time_s
    # A finding or a reset that the last release stored has only the wall clock's time.
    return heartbeat.reset_at.get(uuid, 0) > finding.time
