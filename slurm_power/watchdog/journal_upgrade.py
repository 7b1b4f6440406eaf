"""Reads the journal of version 1, which had flags where there are now phases. No I/O.

It works on JSON, so the names here are those in the file. `journal._STORED_AS` maps them to the names in the code.
"""

from typing import Any

Json = dict[str, Any]

_UNCHANGED = ("last_number", "findings", "noted_at", "hits", "strikes", "waived", "arrays_to_hold", "silent")


def from_version_1(old: Json) -> Json:
    new = {key: old[key] for key in _UNCHANGED}
    new["incidents"] = {number: _incident(incident, old["recoveries"]) for number, incident in old["incidents"].items()}
    new["placements"] = {
        job_id: _placement(recovery)
        for job_id, recovery in old["recoveries"].items()
        if recovery["nice"] is not None or recovery["keeps"]
    }
    new["renewals"] = {
        job_id: renewal | {"phase": "renew" if renewal["has_begun"] else "stopping"}
        for job_id, renewal in old["renewals"].items()
    }
    # Version 1 did not note which runs it had requeued, so these get counts that no run can have.
    new["requeued_at"] = {job_id: dict(enumerate(times, -len(times))) for job_id, times in old["requeued_at"].items()}
    brakes = {"drains": old["braked_at"] is not None, "dead-nodes": old["is_network_doubted"]}
    return new | {"brakes": [name for name, is_on in brakes.items() if is_on]}


def _incident_phase(old: Json) -> str:
    if not old["is_open"]:
        return "closed"
    if old["drain"] == "ours" and old["well_since"] is not None:
        return "returning" if old["returned_by"] else "probation"
    if old["drain"] == "theirs" and old["lifted_at"] is not None:
        return "lifted"
    return "drained" if old["drain"] == "ours" else str(old["drain"])


def _incident(old: Json, recoveries: Json) -> Json:
    has_moved_off_dead = old["is_down_counted"] and any(fate["requeued_s"] is not None for fate in old["fates"])
    counted_at = old["drained_at"] or old["opened_at"]
    return old | {
        "phase": _incident_phase(old),
        "phase_at": old["well_since"] or old["lifted_at"] or counted_at,
        "group": old["number"] if old["is_down_counted"] else 0,
        "drain_stood_s": 60 if old["is_drain_saved"] else 0,
        "admitted_at": counted_at if old["is_counted"] else None,
        "proof": "assumed" if has_moved_off_dead else "",
        "old_runs": [fate["job_id"] for fate in old["fates"]] if has_moved_off_dead else [],
        "recoveries": [_recovery(old, fate, recoveries.get(str(fate["job_id"]))) for fate in old["fates"]],
    }


def _recovery(incident: Json, fate: Json, old: Json | None) -> Json:
    if old and (old["incident"], old["attempt"]) != (incident["number"], fate["attempt"]):
        old = None
    finding = incident["finding"]
    fault_at = old["fault_at"] if old else finding["time"]
    new: Json = fate | {
        "label": fate["job"],
        "parts": {},
        "uid": 0,
        "next_attempt": fate["attempt"] + 1 + incident["renewed"].count(fate["job_id"]),
        "cause": finding["code"],
        "what": finding["meaning"],
        "fault_at": fault_at,
        "began_at": fault_at,
        "phase": "closed",
        "phase_at": fault_at,
    }
    for stage in ("requeued", "stopped", "restarted"):
        new[f"{stage}_at"] = None if fate[f"{stage}_s"] is None else fault_at + fate[f"{stage}_s"]
    if not old:
        return new
    new |= {key: old[key] for key in ("parts", "uid", "cause", "what", "began_at", "is_user_told")}
    if old["is_launch_lost"]:
        new["found"] = "launch_lost"
    elif old["has_crashed"]:
        new["found"] = "crashed"
    if old["way"] == "hold":
        new["hold"] = "suspect" if old["is_job_suspect"] else "max_requeues"
    # The next look at Slurm moves it on from any phase that is too early.
    phases = {"moving": "waiting", "requeued": "stopping", "restarted": "starting"}
    if old["is_delay_cleared"]:
        phases["requeued"] = "pending"
    elif old["pending_at"]:
        phases["requeued"] = "delayed"
    return new | {"phase": phases.get(fate["fate"], fate["fate"])}


def _placement(old: Json) -> Json:
    phase = "reserved" if old["is_kept"] else "reserve"
    return {key: old[key] for key in ("attempt", "parts", "uid")} | {
        "sizes": {},
        "nice": old["nice"] or 0,
        "nodes": old["keeps"],
        "phase": "given" if old["is_placed"] else phase,
        "phase_at": old["began_at"],
    }
