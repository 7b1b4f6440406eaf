"""`slurm-power node` and `release`, on the watchdog's side."""

import time
from typing import Any

import msgspec

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm.hostlist import check_name
from slurm_power.slurm.records import Node
from slurm_power.text import printable, quoted
from slurm_power.watchdog.apply import Applier
from slurm_power.watchdog.commands import Return
from slurm_power.watchdog.cycle import is_taken_out
from slurm_power.watchdog.journal import REASON_PREFIX, Incident, Journal
from slurm_power.watchdog.nodes.incident import has_our_drain
from slurm_power.watchdog.nodes.inventory import NodeRecords
from slurm_power.watchdog.nodes.liveness import Heard
from slurm_power.watchdog.nodes.return_to_service import is_mended, probation_s, registration_advice
from slurm_power.watchdog.report import describe, story
from slurm_power.watchdog.slurm_wait import SlurmWait
from slurm_power.wire.messages import ReleaseRequest
from slurm_power.wire.rpc import Caller

_FROM_BASELINE = ("gpu-missing", "nvlink-down", "pcie-narrow", "ib-down", "ib-slow", "memory-missing")


def find_node(config: Config, name: str, slurm_wait: SlurmWait, asker: Caller) -> Node:
    try:  # It may come from any user, and sinfo would take it for a hostlist.
        check_name(name)
    except ValueError as error:
        raise SlurmPowerError(str(error)) from None
    if slurm_wait.is_away(asker.gives_up_s):
        raise SlurmPowerError(f"this needs Slurm's view of {name}, and Slurm does not answer; see `scontrol ping`")
    node = config.slurm.client().nodes([name]).get(name)
    if not node:
        raise SlurmPowerError(f"Slurm has no node {quoted(name)}; `sinfo -N` lists them")
    return node


def _open_incident(journal: Journal, node: str) -> Incident | None:
    return next(
        (incident for incident in journal.incidents.values() if incident.is_open and incident.node == node), None
    )


def _way_back(config: Config, journal: Journal, incident: Incident, node: Node, heard: Heard | None, now: float) -> str:
    limits, release = config.watchdog, f"slurm-power release {incident.node}"
    strikes = len(journal.strikes.get(incident.node, ()))
    if incident.drain != "ours":
        return {
            "theirs": "it has somebody else's reason; if that is lifted before a repair, the watchdog drains it",
            "withheld": "it is still in service: a pause or a brake holds its drain back",
        }.get(incident.drain, "its drain has not yet reached Slurm; see the watchdog's log")
    if incident.phase == "returning" and not (heard and heard.heartbeat.is_checked):
        return f"it returns once its agent has run its checks; to return it anyway: {release}"
    if strikes >= limits.max_strikes:
        return f"it was drained {strikes} times in 30 days, and stays out until: {release}"
    if not limits.auto_return:
        return f"auto_return is off; once it is mended: {release}"
    if incident.is_mended and (advice := registration_advice(node)):
        return f"it shows a repair, but {advice}"
    if incident.is_mended:
        left_s = incident.phase_at + probation_s(journal, incident.node, limits.probation_s) - now
        return f"it shows a repair, and returns in {max(0, left_s):.0f} s if it stays well"
    if not heard and incident.proof == "fenced":
        return "it was powered off, and returns once you have powered it on and it shows a repair"
    if not heard:
        return f"it returns once its agent is back and shows a repair, or with: {release}"
    findings = [cause.finding for cause in incident.causes.values() if not cause.blamed_job]
    faults = [describe(f) for f in findings if not is_mended(f, heard.heartbeat)] or heard.heartbeat.faults
    waits_for = f"a repair of {', '.join(faults)}" if faults else "its checks to finish"
    return f"it waits for {waits_for}; to return it anyway: {release}"


def node_view(
    config: Config, journal: Journal, records: NodeRecords, node: Node, heard: Heard | None, now: float
) -> dict[str, Any]:
    incident = _open_incident(journal, node.name)
    return {
        "node": node.name,
        "states": sorted(node.states),
        "reason": node.reason or None,
        "mode": config.mode_of("watchdog", node.name, node.partitions),
        "agent_age_s": round(max(0, now - heard.at), 1) if heard else None,
        "is_checked": heard.heartbeat.is_checked if heard else None,
        "faults": list(heard.heartbeat.faults) if heard else None,
        "waived": journal.waived.get(node.name, []),
        "strikes": len(journal.strikes.get(node.name, ())),
        "baseline": records.baseline(node.name).shape,
        "incident": incident
        and story(incident)
        | {
            "event": incident.number,
            "time": incident.finding.time,
            "summary": describe(incident.finding),
            "drain": incident.drain,
            "way_back": _way_back(config, journal, incident, node, heard, now),
        },
    }


def dossiers_view(records: NodeRecords, node: str) -> list[dict[str, Any]]:
    return [msgspec.structs.asdict(dossier) for dossier in records.dossiers(node)]


def release(
    config: Config,
    journal: Journal,
    records: NodeRecords,
    request: ReleaseRequest,
    heard: Heard | None,
    slurm_wait: SlurmWait,
    by: Caller,
) -> dict[str, Any]:
    """An admin's word stands in for evidence and probation, and wipes the node's strikes."""
    incident = _open_incident(journal, request.node)
    # To overrule a failing check takes Slurm's answer at once, or the check's next report would undo it.
    is_plain = heard and not heard.heartbeat.faults and not request.new_baseline
    if incident and incident.drain == "ours" and is_plain:
        slurm_wait.begin()
        if slurm_wait.is_away(by.gives_up_s):
            incident.enter("returning", time.time())
            incident.returned_by = by.name
            return _released(journal, request, is_returned=False, is_waiting=True)
    node = find_node(config, request.node, slurm_wait, by)
    is_out = is_taken_out(node)
    is_ours = node.reason.startswith(REASON_PREFIX) or (incident is not None and has_our_drain(node, incident))
    if is_out and not is_ours and not request.new_baseline:
        raise SlurmPowerError(
            f'{node.name} is out of service for somebody else\'s reason ("{printable(node.reason, 80)}"); '
            f"if that is settled: scontrol update NodeName={node.name} State=RESUME"
        )
    faults = heard.heartbeat.faults if heard and not request.force else ()
    shortfalls = [fault for fault in faults if fault.startswith(_FROM_BASELINE)]
    if left := [fault for fault in faults if not (request.new_baseline and fault in shortfalls)]:
        or_else = ", or --new-baseline if a part was taken out on purpose" * (left == shortfalls)
        raise SlurmPowerError(
            f"{node.name} still shows {printable(', '.join(left))}; mend that, or add --force{or_else}"
        )
    is_returned = is_out and is_ours
    if is_returned and (advice := registration_advice(node)):
        raise SlurmPowerError(f"{node.name} cannot return yet: {advice}")
    if request.new_baseline:
        records.forget_baseline(node.name)
    if is_returned:
        Applier(config.slurm).run(Return(node.name))
    if incident and (is_returned or incident.drain == "withheld"):
        incident.returned_by = by.name
    return _released(journal, request, is_returned=is_returned, is_waiting=False)


def _released(journal: Journal, request: ReleaseRequest, **outcome: bool) -> dict[str, Any]:
    strikes = len(journal.strikes.pop(request.node, ()))
    return {"node": request.node, **outcome, "strikes": strikes, "is_new_baseline": request.new_baseline}
