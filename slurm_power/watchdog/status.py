"""Sums up the journal for `slurm-power status` and for the metrics. No I/O."""

from collections.abc import Mapping
from typing import Literal

from slurm_power.config.schema import Config
from slurm_power.config.watchdog import Watchdog
from slurm_power.watchdog.journal import Incident, Journal, Recovery
from slurm_power.watchdog.nodes.liveness import Heard
from slurm_power.watchdog.nodes.return_to_service import probation_s
from slurm_power.watchdog.report import describe, job_outcomes, next_command
from slurm_power.wire.messages import MAX_FINDING_AGE_S
from slurm_power.wire.status import HealthStatus, IncidentLine, RecoveryLine, cut_to_fit


def _incident_line(journal: Journal, incident: Incident, settings: Watchdog) -> IncidentLine:
    finding, node = incident.finding, incident.node
    is_kept_out = incident.drain == "ours" and journal.strike_count(node) >= settings.max_strikes
    returns_at = None
    if incident.phase == "returning":
        returns_at = incident.phase_at
    elif incident.is_mended and settings.auto_return and not is_kept_out:
        returns_at = incident.phase_at + probation_s(journal, node, settings.probation_s)
    return IncidentLine(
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


def _recovery_line(incident: Incident, recovery: Recovery, settings: Watchdog, now: float) -> RecoveryLine:
    return RecoveryLine(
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


def _observed(journal: Journal, heartbeats: Mapping[str, Heard], config: Config, now: float) -> list[tuple[str, str]]:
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


def health_bulletin(
    host: str, journal: Journal, heartbeats: Mapping[str, Heard], config: Config, now: float
) -> HealthStatus:
    settings = config.watchdog
    tripped: list[Literal["drains", "dead_nodes"]] = []
    if "drains" in journal.tripped_limits:
        tripped.append("drains")
    if "dead-nodes" in journal.tripped_limits:
        tripped.append("dead_nodes")
    status = HealthStatus(
        host=host,
        incidents=[_incident_line(journal, incident, settings) for incident in reversed(journal.open_incidents)],
        recoveries=[_recovery_line(i, r, settings, now) for i, r in journal.recoveries if r.is_under_way],
        observed=_observed(journal, heartbeats, config, now),
        silent=list(journal.silent_agents),
        brakes=tuple(tripped),
    )
    return cut_to_fit(status)
