"""Sums up the journal for `slurm-power status` and for the metrics. No I/O."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, get_args

from slurm_power.config.schema import Config
from slurm_power.config.watchdog import Watchdog
from slurm_power.service.metrics import Metric, gauge_by
from slurm_power.watchdog.events import describe, job_outcomes, next_command
from slurm_power.watchdog.journal import DrainState, Incident, Journal, LimitName, Recovery
from slurm_power.watchdog.nodes.liveness import ReceivedHeartbeat
from slurm_power.watchdog.nodes.return_to_service import probation_s
from slurm_power.wire.messages import MAX_FINDING_AGE_S
from slurm_power.wire.status import HealthStatus, IncidentRow, RecoveryRow, cut_to_fit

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
