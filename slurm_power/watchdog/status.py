"""Sums up the journal for `slurm-power status`. No I/O."""

from collections.abc import Mapping
from typing import Literal

from slurm_power.config.schema import Config
from slurm_power.config.watchdog import Watchdog
from slurm_power.watchdog.jobs.recovery import is_stuck
from slurm_power.watchdog.journal import Incident, Journal, Recovery
from slurm_power.watchdog.nodes.liveness import Heard
from slurm_power.watchdog.nodes.return_to_service import probation_s
from slurm_power.watchdog.report import describe, job_outcomes, next_command
from slurm_power.wire.messages import MAX_FINDING_AGE_S
from slurm_power.wire.status import HealthStatus, IncidentLine, RecoveryLine, cut_to_fit


def _incident(journal: Journal, incident: Incident, limits: Watchdog) -> IncidentLine:
    finding, node = incident.finding, incident.node
    is_kept_out = incident.drain == "ours" and len(journal.strikes.get(node, ())) >= limits.max_strikes
    returns_at = None
    if incident.phase == "returning":
        returns_at = incident.phase_at
    elif incident.is_mended and limits.auto_return and not is_kept_out:
        returns_at = incident.phase_at + probation_s(journal, node, limits.probation_s)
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


def _recovery(incident: Incident, recovery: Recovery, limits: Watchdog, now: float) -> RecoveryLine:
    return RecoveryLine(
        event=incident.number,
        job_id=recovery.job_id,
        job=recovery.label,
        uid=recovery.uid,
        node=incident.node,
        cause=recovery.cause,
        since=recovery.fault_at,
        stage=recovery.outcome,
        is_stuck=is_stuck(recovery, limits.stuck_s, now),
        why=recovery.why,
        next=recovery.next_step,
    )


def _observed(journal: Journal, heartbeats: Mapping[str, Heard], config: Config, now: float) -> list[tuple[str, str]]:
    """Agents repeat a fault while it lasts. Heartbeats show its end sooner, but list only those of enforced checks."""
    faults = []
    for name, noted_at in journal.noted_at.items():
        node, _, key = name.partition(" ")
        heartbeat = heard.heartbeat if (heard := heartbeats.get(node)) else None
        is_over = heartbeat and heartbeat.is_checked and key not in heartbeat.faults and not config.checks.observe
        if now - noted_at < MAX_FINDING_AGE_S and not is_over:
            faults.append((node, key.partition(" ")[0]))
    return faults


def health_bulletin(
    host: str, journal: Journal, heartbeats: Mapping[str, Heard], config: Config, now: float
) -> HealthStatus:
    limits = config.watchdog
    brakes: dict[Literal["drains", "dead_nodes"], bool] = {
        "drains": "drains" in journal.brakes,
        "dead_nodes": "dead-nodes" in journal.brakes,
    }
    bulletin = HealthStatus(
        host=host,
        incidents=[_incident(journal, one, limits) for one in reversed(journal.incidents.values()) if one.is_open],
        recoveries=[
            _recovery(incident, recovery, limits, now)
            for incident, recovery in journal.recoveries
            if recovery.is_under_way
        ],
        observed=_observed(journal, heartbeats, config, now),
        silent=list(journal.silent),
        brakes=tuple(name for name, is_on in brakes.items() if is_on),
    )
    return cut_to_fit(bulletin)
