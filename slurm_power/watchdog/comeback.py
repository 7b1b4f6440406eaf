"""Remedies, and the return to service. No I/O."""

from slurm_power.slurm.records import Node
from slurm_power.units import format_duration
from slurm_power.watchdog.commands import Reboot, Return
from slurm_power.watchdog.dead import DEAD
from slurm_power.watchdog.journal import Incident, Journal
from slurm_power.watchdog.turn import Turn, is_empty
from slurm_power.wire.messages import Finding, Heartbeat

STRIKE_WINDOW_S = 30 * 86_400
_RESET_TAKES_S = 120
_KILL_LAG_S = 5
_MAX_DOUBLINGS = 10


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
    if finding.remedy not in ("reset", "reboot"):
        return False
    has_rebooted = bool(finding.boot_id) and heartbeat.boot_id != finding.boot_id
    return has_rebooted or heartbeat.reset_at.get(finding.gpu_uuid or "", 0) > finding.time


def unmended(incident: Incident, heartbeat: Heartbeat | None) -> list[Finding]:
    return [
        cause.finding for cause in incident.causes.values() if not (heartbeat and is_mended(cause.finding, heartbeat))
    ]


def probation_s(journal: Journal, node: str, first_s: float) -> float:
    relapses = max(0, len(journal.strikes.get(node, ())) - 1)
    return first_s * 2.0 ** min(relapses, _MAX_DOUBLINGS)


def _old_runs_end_s(turn: Turn, incident: Incident) -> float:
    """A node that was only frozen or cut off still has them, and Slurm drains it if one of those jobs lands there."""
    return turn.snapshot.kill_wait_s + _KILL_LAG_S if DEAD in incident.causes and incident.fates else 0


def heartbeat_since(turn: Turn, incident: Incident) -> Heartbeat | None:
    """A heartbeat from before the last finding knows nothing of it."""
    heard = turn.snapshot.heartbeats.get(incident.node)
    return heard.heartbeat if heard and heard.at > incident.heard_at else None


def bring_back(turn: Turn, incident: Incident) -> None:
    node, limits = turn.snapshot.nodes[incident.node], turn.limits
    heartbeat = heartbeat_since(turn, incident)
    is_rebooting = any(state.startswith("REBOOT") for state in node.states)
    if incident.drain != "ours" or not heartbeat or is_rebooting:
        incident.well_since = None
        return
    if Reboot(node.name) in turn.snapshot.refused:
        summary = f"Slurm refused to reboot {node.name}; see the watchdog's log, and `slurm-power doctor`"
        turn.tell("remedy_failed", incident, summary, remedy="reboot")
    strikes = len(turn.journal.strikes.get(node.name, ()))
    if (faults := unmended(incident, heartbeat)) or heartbeat.faults or not heartbeat.is_checked:
        incident.well_since = None
        if faults and turn.may_act(node.name) and is_empty(node) and strikes < limits.max_strikes:
            _try_remedy(turn, incident, node, faults)
        return
    incident.well_since = incident.well_since or turn.now
    step = f"to return it: slurm-power release {node.name}"
    wait_s = max(probation_s(turn.journal, node.name, limits.probation_s), _old_runs_end_s(turn, incident))
    if strikes >= limits.max_strikes:
        summary = f"{node.name} looks well, but was drained {strikes} times in 30 days, and stays out; {step}"
        turn.tell("kept_out", incident, summary, strikes=strikes)
    elif not limits.auto_return:
        turn.tell("probation", incident, f"{node.name} shows a repair, and auto_return is off; {step}")
    elif turn.now - incident.well_since < wait_s:
        summary = f"{node.name} shows a repair, and returns to service if it stays well for {format_duration(wait_s)}"
        turn.tell("probation", incident, summary, probation_s=wait_s)
        turn.wake_in(incident.well_since + wait_s - turn.now)
    elif turn.may_act(node.name):
        incident.returned_by = f"the watchdog, after a repair and {format_duration(wait_s)} of probation"
        turn.do(Return(node.name, is_down="DOWN" in node.states))


def _try_remedy(turn: Turn, incident: Incident, node: Node, faults: list[Finding]) -> None:
    """Each at most once: a reset where that is enough, and then a reboot."""
    allowed, tried_at = turn.limits.remedies, incident.remedies_at
    if "reboot" in tried_at or not all(fault.remedy in ("reset", "reboot") for fault in faults):
        return
    uuids = tuple(sorted({fault.gpu_uuid or "" for fault in faults}))
    may_reset = "reset" in allowed and all(uuids) and all(fault.remedy == "reset" for fault in faults)
    if may_reset and turn.now - tried_at.setdefault("reset", turn.now) < _RESET_TAKES_S:
        turn.tell("remedy", incident, f"{node.name} is empty, and its agent is asked to reset the GPU", remedy="reset")
        turn.plan.resets[node.name] = f"{incident.number}-{tried_at['reset']}", uuids
    elif "reboot" in allowed:
        tried_at["reboot"] = turn.now
        turn.tell("remedy", incident, f"{node.name} is empty, and Slurm is asked to reboot it", remedy="reboot")
        turn.do(Reboot(node.name))
