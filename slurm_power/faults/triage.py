"""Sums up a whole log: its faults, the worst first, and what the watchdog would have done. No I/O."""

from dataclasses import dataclass

from slurm_power.faults.log_parser import Scan
from slurm_power.faults.rules import ACTIONS, Action, Actions, rule_for


@dataclass(frozen=True, slots=True)
class Fault:
    """Its fields are the keys of `triage --json`."""

    code: str
    pci: str | None
    action: Action
    count: int
    meaning: str
    advice: str
    is_node_wide: bool
    is_overridden: bool
    hosts: list[str]
    first_line: int
    last_line: int
    evidence: str


def faults_in(scan: Scan, actions: Actions) -> list[Fault]:
    events = {(match.code, match.pci) for match in scan.matches if not match.is_detail}
    faults = []
    for match, seen in scan.matches.items():
        if match.is_detail and (match.code, match.pci) in events:
            continue
        rule = rule_for(match, actions)
        faults.append(
            Fault(
                code=match.code,
                pci=match.pci,
                action=rule.action,
                count=1 if match.is_detail else seen.count,
                meaning=rule.meaning,
                advice=rule.advice,
                is_node_wide=rule.is_node_wide or not match.pci or not match.code.startswith(("xid", "gpu")),
                is_overridden=rule.action != rule_for(match, {}).action,
                hosts=sorted(seen.hosts),
                first_line=seen.first_line,
                last_line=seen.last_line,
                evidence=seen.evidence,
            )
        )
    return sorted(faults, key=lambda fault: (-ACTIONS.index(fault.action), fault.first_line))


def worst_action(faults: list[Fault]) -> Action:
    return faults[0].action if faults else "ignore"


def conclusion(faults: list[Fault]) -> str:
    if not faults:
        return "No known fault is in this log."
    if faults[0].action == "ignore":
        return "Nothing here is a reason to take the node out of service."
    if faults[0].action == "drain":
        return "Drain the node. Its running jobs may finish."
    moving = [fault for fault in faults if fault.action == "requeue"]
    if any(fault.is_node_wide for fault in moving):
        return "Drain the node, and requeue every job on it."
    gpus = sorted({fault.pci or "" for fault in moving})
    which = f"the GPU at {gpus[0]}" if len(gpus) == 1 else f"the {len(gpus)} GPUs marked requeue"
    return f"Drain the node, and requeue the jobs on {which}."
