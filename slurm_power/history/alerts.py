"""What an event means to the person on call: its severity, its subject, and the alerts that it resolves. No I/O."""

from dataclasses import dataclass
from typing import Any, Literal

from slurm_power.history.records import Event

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
# The kind of event by which an admin ends the alert whose key is in its details.
RESOLVED_BY_HAND = "resolve"


@dataclass(frozen=True)
class AlertRule:
    severity: Severity = "info"
    about: tuple[str, ...] = ("node", "job_id", "device")  # what tells two alerts of this kind apart
    resolved_by: tuple[str, ...] = ()


RULES: dict[str, AlertRule] = {
    # However many nodes a brake holds back, it is one page.
    "brake": AlertRule("critical", ("brake",), ("brake_released",)),
    **dict.fromkeys(
        ("recovery_stuck", "not_requeued", "job_held"),
        AlertRule("critical", ("job_id",), ("restart", "recovery_ended")),
    ),
    "not_fenced": AlertRule("critical", ("group",), ("not_fenced_ended",)),
    "not_fenced_ended": AlertRule("info", ("group",)),
    "fenced": AlertRule(),
    "fence_failed": AlertRule("warning", ("node",), ("fenced", "undrain")),
    "over_budget": AlertRule("critical", ("device", "rating"), ("within_budget",)),
    "curtail_lost": AlertRule("critical", ("device",), ("curtail_lost_ended",)),
    "curtail_lost_ended": AlertRule("info", ("device",)),
    **dict.fromkeys(("drain", "kept_out", "remedy_failed"), AlertRule("warning", ("node",), ("undrain",))),
    "agent_silent": AlertRule("warning", ("node",), ("agent_back",)),
    "plugin_outdated": AlertRule("warning", ("node",), ("plugin_outdated_ended",)),
    "plugin_outdated_ended": AlertRule("info", ("node",)),
    "recorder_lost": AlertRule("critical", (), ("recorder_back",)),
    "recorder_back": AlertRule("info", ()),
    "jobs_suspended": AlertRule("warning", ("node",), ("jobs_resumed",)),
    **dict.fromkeys(("jobs_resumed", "old_run_ended"), AlertRule()),
    "array_held": AlertRule("warning"),
    **dict.fromkeys(("recovery_ended", "nodes_let_go", "agent_back", "probation", "remedy", "release"), AlertRule()),
    "hold": AlertRule("warning", (), ("unhold",)),
    "pause": AlertRule("warning", ("part",), ("unpause",)),
    "unpause": AlertRule("info", ("part",)),
    # A standby dimmerd names its host, since it may lose a meter that the first one still reads.
    "meter_lost": AlertRule("warning", ("device", "node"), ("meter_back",)),
    "unlisted_load": AlertRule("warning", ("rating",)),
    **dict.fromkeys(("requeue_failed", "takeover", "lease_expired", "safe_cap_too_low"), AlertRule("warning")),
    **dict.fromkeys(
        ("cap_failed", "cap_ignored", "limit_reset", "nvml_unavailable", "disk_failed"), AlertRule("warning")
    ),
    "missed_prolog": AlertRule("warning"),
    **dict.fromkeys(("fault", "requeue", "restart", "undrain", "brake_released"), AlertRule()),
    **dict.fromkeys(("dim", "restore", "within_budget", "unhold", "meter_back"), AlertRule()),
    **dict.fromkeys(("curtail_planned", "curtail", "uncurtail", "cap_corrected", "missed_epilog"), AlertRule()),
    **dict.fromkeys(
        ("would_drain", "would_dim", "would_restore", "would_overload", "would_reorder", RESOLVED_BY_HAND), AlertRule()
    ),
}
_RESOLVES = {
    resolver: [kind for kind, other in RULES.items() if resolver in other.resolved_by]
    for rule in RULES.values()
    for resolver in rule.resolved_by
}
_UNKNOWN = AlertRule()


def rule_of(kind: str) -> AlertRule:
    return RULES.get(kind, _UNKNOWN)


def concerns_alert(kind: str) -> bool:
    """Whether it is a warning or worse, or ends one."""
    return rule_of(kind).severity != "info" or kind in _RESOLVES


def is_trouble(kind: str) -> bool:
    """False for good news, and for what observe mode only would have done."""
    return not (kind in _RESOLVES or kind == RESOLVED_BY_HAND or kind.startswith("would_"))


def subject(event: Event, kind: str | None = None) -> dict[str, str]:
    """What the event is about, such as its node or its device."""
    known = {**event.details, "node": event.node, "job_id": event.job_id, "incident": event.incident}
    return {name: str(known[name]) for name in rule_of(kind or event.kind).about if known.get(name) is not None}


def dedup_key(event: Event, kind: str | None = None) -> str:
    """With `kind`, the key that an event of that kind would have about the same thing."""
    return "/".join([kind or event.kind, *subject(event, kind).values()])


def resolved_keys(event: Event) -> list[str]:
    if event.kind == RESOLVED_BY_HAND:
        return [str(event.details.get("key"))]
    return [dedup_key(event, kind) for kind in _RESOLVES.get(event.kind, ())]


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
