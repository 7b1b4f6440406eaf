"""An event as people and other programs get it. No I/O."""

from typing import Any

from slurm_power.history.alerts import dedup_key, resolved_keys, rule_of
from slurm_power.history.records import Event


def event_view(event: Event, *, with_evidence: bool, with_jobs: bool = True) -> dict[str, Any]:
    """An event as `events --json` and the generic webhook show it."""
    details = dict(event.details)
    if not with_evidence:  # The kernel log is root's to read, and its lines name other people's processes.
        details.pop("evidence", None)
    if not with_jobs:
        details.pop("jobs", None)
    return {
        "time": event.time,
        "kind": event.kind,
        "node": event.node,
        "job_id": event.job_id,
        "event": event.incident,
        "summary": event.summary,
        "severity": rule_of(event.kind).severity,
        "key": dedup_key(event),
        "resolves": resolved_keys(event),
        "details": details,
    }
