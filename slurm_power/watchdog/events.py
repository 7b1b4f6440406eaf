"""Puts findings and incidents into words: drain reasons, events, `slurm-power status` and the metrics. No I/O."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import replace

from slurm_power.config.schema import Config
from slurm_power.config.watchdog import Watchdog
from slurm_power.history.records import Event
from slurm_power.service.metrics import Metric, gauge_by
from slurm_power.text import printable
from slurm_power.watchdog.cycle import Cycle
from slurm_power.watchdog.journal import REASON_PREFIX, DrainState, Incident, Journal, LimitName, Recovery
from slurm_power.watchdog.nodes.liveness import ReceivedHeartbeat
from slurm_power.watchdog.nodes.return_to_service import probation_s
from slurm_power.wire.messages import MAX_FINDING_AGE_S, Finding
from slurm_power.wire.status import HealthStatus, IncidentRow, RecoveryRow, cut_to_fit

_WHAT_FIELDS = ("check", "code", "meaning", "action", "evidence", "remedy", "advice", "count")
_WHERE_FIELDS = ("gpu_index", "gpu_uuid", "gpu_serial", "pci", "subject")
_OUTCOME_TEXTS = {"stays": "left on the node", "ended": "not restarted"}
_FOUND_AS = dict.fromkeys(("crashed", "launch_timed_out"), "it had crashed") | {"launch_lost": "its launch was lost"}


def describe(finding: Finding) -> str:
    where = f"gpu{finding.gpu_index}" if finding.gpu_index is not None else finding.subject or finding.pci
    return printable(" ".join(filter(None, (finding.code, where, finding.meaning))), 200)


def drain_reason(incident: Incident) -> str:
    """`sinfo -R` shows 20 characters, so the owner and the cause come first. scontrol would strip quotes."""
    parts = (describe(incident.finding), printable(incident.finding.remedy), f"event {incident.number}")
    return REASON_PREFIX + "; ".join(filter(None, parts)).replace('"', "'")


def finding_details(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in (*_WHAT_FIELDS, *_WHERE_FIELDS)}


def no_action_events(finding: Finding, why: str = "that is no reason to drain the node") -> list[Event]:
    """The events of a finding that leads to no action. Those of its later, higher counts replace the first."""
    summary = f"{describe(finding)}{_line_count(finding.count)}; {why}, so nothing was done"
    if finding.code in ("inconclusive", "check-warned"):
        # Every user may read a summary, and only admins the evidence, which can hold a command's output.
        summary += "; for the cause, as root: slurm-power events --json"
    event = Event(kind="fault", time=finding.time, node=finding.node, summary=summary, details=finding_details(finding))
    jobs = finding.attempts or (None,)
    return [replace(event, id=f"{finding.id}-{job_id}", revision=finding.count - 1, job_id=job_id) for job_id in jobs]


def _line_count(count: int) -> str:
    return f" ({count:,} lines)" if count > 1 else ""


def next_command(incident: Incident) -> str:
    """What on-call should run."""
    finding, node = incident.finding, incident.node
    if finding.remedy.startswith("reset") and finding.gpu_index is not None:
        return f"ssh {node} slurm-power reset {finding.gpu_index}"
    if finding.remedy == "reset" and not finding.pci:
        return f"ssh {node} slurm-power reset all"
    if finding.remedy == "reboot":
        return f"scontrol reboot {node}"
    if "replace" in finding.remedy:
        return f"slurm-power node {node} --bundle"
    return f"slurm-power node {node}"


def _after_s(at: float | None, fault_at: float) -> float | None:
    return None if at is None else round(max(0, at - fault_at), 1)


def _job_details(recovery: Recovery) -> dict[str, Any]:
    return {
        "job": recovery.label,
        "job_id": recovery.job_id,
        "attempt": recovery.attempt,
        "fate": recovery.outcome,
        "why": recovery.why or _FOUND_AS.get(recovery.found_as, ""),
        "requeued_s": _after_s(recovery.requeued_at, recovery.fault_at),
        "stopped_s": _after_s(recovery.stopped_at, recovery.fault_at),
        "restarted_s": _after_s(recovery.restarted_at, recovery.fault_at),
        "nodes": recovery.nodes,
    }


def job_outcomes(incident: Incident) -> dict[str, int]:
    """The number of jobs with each outcome. A job that has moved twice counts once."""
    return dict(Counter({recovery.job_id: recovery.outcome for recovery in incident.recoveries}.values()))


def incident_details(incident: Incident) -> dict[str, Any]:
    """The drain event's `details`. Stages are in seconds after the fault, each for the slowest job."""
    finding, jobs = incident.finding, [_job_details(recovery) for recovery in incident.recoveries]
    drained_s = _after_s(incident.drained_at, finding.time)
    stages = {"detected_s": incident.detected_s, "drained_s": drained_s}
    for stage in ("requeued_s", "stopped_s", "restarted_s"):
        stages[stage] = max((job[stage] for job in jobs if job[stage] is not None), default=None)
    return finding_details(finding) | {
        "count": incident.log_lines,
        "seconds": drained_s,
        "stages": stages,
        "jobs": jobs,
        "proof": incident.proof or None,
        "group": incident.group or None,
        "also": [describe(cause.finding) for key, cause in incident.causes.items() if key != finding.key],
        "next": next_command(incident),
    }


def emit_drain_event(cycle: Cycle, incident: Incident) -> None:
    """One event holds the whole incident. A new revision of it goes out whenever its content has changed."""
    if incident.drained_at is None:
        return
    finding, details = incident.finding, incident_details(incident)
    digest = hashlib.sha256(msgspec.json.encode([finding.id, incident.their_reason, details])).hexdigest()[:16]
    if digest == incident.event_digest:
        return
    serial = f" (serial {printable(finding.gpu_serial)})" if finding.gpu_serial else ""
    fault = f"{describe(finding)}{serial}{_line_count(incident.log_lines)}"
    # The summary counts the jobs and does not name them, since PrivateData may hide them from its reader.
    counts = [f"{count} {_OUTCOME_TEXTS.get(outcome, outcome)}" for outcome, count in job_outcomes(incident).items()]
    jobs = f"jobs: {', '.join(counts)}" if counts else "no job moved"
    if incident.their_reason is None:
        kind, summary = "drain", f"{incident.node} drained: {fault}; {jobs}; next: {details['next']}"
    else:
        theirs = f'{incident.node} is out of service already ("{printable(incident.their_reason, 80)}")'
        kind, summary = "fault", f"{fault}; {theirs}, and keeps that reason; {jobs}; next: {details['next']}"
    about = {"node": incident.node, "incident": incident.number, "details": details, "time": incident.drained_at}
    cycle.emit(kind, summary, id=f"{finding.id}-{kind}-report", revision=incident.event_revision, **about)
    incident.event_digest = digest
    incident.event_revision += 1


MAX_CODES = 20
_BRAKES: dict[LimitName, Literal["drains", "dead_nodes"]] = {"drains": "drains", "dead-nodes": "dead_nodes"}


def _incident_line(journal: Journal, incident: Incident, settings: Watchdog) -> IncidentRow:
    finding, node = incident.finding, incident.node
    is_kept_out = incident.drain == "ours" and journal.strike_count(node) >= settings.max_strikes
    returns_at = None
    if incident.phase == "returning":
        returns_at = incident.phase_at
    elif incident.is_repaired and settings.auto_return and not is_kept_out:
        returns_at = incident.phase_at + probation_s(journal, node, settings.probation_s)
    return IncidentRow(
        event=incident.number,
        node=node,
        since=finding.time,
        code=finding.code,
        summary=describe(finding),
        drain=incident.drain,
        jobs=job_outcomes(incident),
        next=next_command(incident),
        returns_at=returns_at,
        is_kept_out=is_kept_out,
    )


def _recovery_line(incident: Incident, recovery: Recovery, settings: Watchdog, now: float) -> RecoveryRow:
    return RecoveryRow(
        event=incident.number,
        job_id=recovery.job_id,
        job=recovery.label,
        uid=recovery.uid,
        node=incident.node,
        cause=recovery.cause,
        since=recovery.fault_at,
        stage=recovery.outcome,
        is_stuck=recovery.is_stuck(settings.stuck_s, now),
        why=recovery.why,
        next=recovery.next_step,
    )


def _observed(
    journal: Journal, heartbeats: Mapping[str, ReceivedHeartbeat], config: Config, now: float
) -> list[tuple[str, str]]:
    """The node and code of each lasting fault that observe mode has reported.

    Agents repeat a fault while it lasts. Heartbeats show its end sooner, but list only the faults of enforced checks.
    """
    faults = []
    for name, observed_at in journal.observed_at.items():
        node, _, key = name.partition(" ")
        heartbeat = heartbeats[node].heartbeat if node in heartbeats else None
        is_over = heartbeat and heartbeat.is_checked and key not in heartbeat.faults and not config.checks.observe
        if now - observed_at < MAX_FINDING_AGE_S and not is_over:
            faults.append((node, key.partition(" ")[0]))
    return faults


def health_status(
    host: str, journal: Journal, heartbeats: Mapping[str, ReceivedHeartbeat], config: Config, now: float
) -> HealthStatus:
    settings = config.watchdog
    status = HealthStatus(
        host=host,
        incidents=[_incident_line(journal, incident, settings) for incident in reversed(journal.open_incidents)],
        recoveries=[_recovery_line(i, r, settings, now) for i, r in journal.recoveries if r.is_under_way],
        observed=_observed(journal, heartbeats, config, now),
        silent=list(journal.silent_agents),
        brakes=tuple(shown for name, shown in _BRAKES.items() if name in journal.tripped_limits),
    )
    return cut_to_fit(status)


def _state_label(recovery: Recovery, stuck_s: float, now: float) -> str:
    if recovery.is_stuck(stuck_s, now):
        return "stuck"
    return {"held": "held", "stays": "not_requeued"}.get(recovery.outcome, "moving")


def figures(journal: Journal, live_agents: int, config: Config, now: float) -> Iterator[Metric]:
    incidents = journal.open_incidents
    drains = Counter(dict.fromkeys(get_args(DrainState), 0))
    drains.update(incident.drain for incident in incidents)
    yield gauge_by("drain", "watchdog_incidents", "Nodes with an open incident, by the state of their drain.", drains)

    codes = dict(Counter(incident.finding.code for incident in incidents).most_common(MAX_CODES))
    if rest := len(incidents) - sum(codes.values()):
        codes["other"] = rest
    yield gauge_by("code", "watchdog_faults", f"The same nodes, by the {MAX_CODES} commonest causes.", codes)

    states = Counter(dict.fromkeys(("moving", "stuck", "held", "not_requeued"), 0))
    states.update(_state_label(r, config.watchdog.stuck_s, now) for _, r in journal.recoveries if r.is_under_way)
    yield gauge_by("state", "watchdog_recoveries", "Jobs that a fault has hit, and that do not yet run again.", states)

    tripped = {name: name in journal.tripped_limits for name in get_args(LimitName)}
    yield gauge_by("brake", "watchdog_braked", "1 while a brake holds the watchdog back.", tripped)
    agents = {"alive": live_agents, "silent": len(journal.silent_agents)}
    about = "Agents that are heard, and silent ones on nodes that may be at work."
    yield gauge_by("state", "watchdog_agents", about, agents)
