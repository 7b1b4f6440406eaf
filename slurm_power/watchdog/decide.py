"""The watchdog's decision: from the journal and a snapshot to a plan. No I/O.

Each command is issued again until Slurm's state shows its effect, and events report only what Slurm has
shown. So a watchdog that is killed at any point carries on from its journal, and repeats nothing.
"""

import msgspec

from slurm_power.config.schema import Config
from slurm_power.slurm.records import SLURM_SAVES_S
from slurm_power.watchdog.apply import ORDER
from slurm_power.watchdog.cycle import SLOW_POLL_S, Cycle, CyclePlan, Snapshot
from slurm_power.watchdog.events import emit_drain_event
from slurm_power.watchdog.jobs import affected, blame, placement, slurm_workarounds
from slurm_power.watchdog.jobs.recovery import RecoveryStep, recheck_dependents
from slurm_power.watchdog.journal import Journal
from slurm_power.watchdog.nodes import dead, return_to_service
from slurm_power.watchdog.nodes.incident import add_finding, drain, follow_node_changes
from slurm_power.watchdog.rate_limits import DrainLimit
from slurm_power.wire.messages import MAX_FINDING_AGE_S

# A repeating fault's finding comes again every minute, and one that is older than this is refused for its age.
_REMEMBER_FINDING_S = 2 * MAX_FINDING_AGE_S


def decide(journal: Journal, snapshot: Snapshot, config: Config, now: float) -> CyclePlan:
    journal = msgspec.msgpack.decode(msgspec.msgpack.encode(journal), type=Journal)  # a quick deep copy
    journal.clamp_times(now)
    if journal.host != snapshot.host:
        journal.failover_at = now if journal.host else 0
        journal.host = snapshot.host
    cycle = Cycle(journal, snapshot, config, now)
    _forget_expired(journal, now)
    _forget_cleared(journal, snapshot)
    slurm_workarounds.advance_second_requeues(cycle)
    _decide_about_nodes(cycle)
    _decide_about_jobs(cycle)
    slurm_workarounds.watch_requeues(cycle)
    for incident in list(journal.incidents.values()):
        emit_drain_event(cycle, incident)
        cycle.wake_in(SLOW_POLL_S)
        is_settled = all(recovery.phase == "closed" for recovery in incident.recoveries)
        if not incident.is_open and is_settled and now - incident.phase_at >= SLURM_SAVES_S:
            del journal.incidents[incident.number]
    cycle.plan.commands.sort(key=lambda command: ORDER.index(command.action))
    return cycle.plan


def _decide_about_nodes(cycle: Cycle) -> None:
    for incident in cycle.journal.incidents.values():
        follow_node_changes(cycle, incident)
    for finding in [*cycle.snapshot.findings, *dead.find_dead_nodes(cycle)]:
        add_finding(cycle, finding)
    limit = DrainLimit(cycle)
    for incident in cycle.open_incidents.values():
        drain(cycle, incident, limit)
    limit.finish()
    dead.mark_dead_nodes_down(cycle)
    for incident in cycle.open_incidents.values():
        return_to_service.advance(cycle, incident)


def _decide_about_jobs(cycle: Cycle) -> None:
    for incident in cycle.open_incidents.values():
        affected.start_recoveries(cycle, incident)
    affected.follow_short_outages(cycle)
    blame.hold_arrays(cycle)
    for incident, recovery in cycle.journal.recoveries:
        RecoveryStep(cycle, incident, recovery).run()
    recheck_dependents(cycle)
    for raw_id, entry in list(cycle.journal.placements.items()):
        placement.advance(cycle, raw_id, entry)


def _forget_expired(journal: Journal, now: float) -> None:
    journal.seen_findings = {
        finding_id: (at, count)
        for finding_id, (at, count) in journal.seen_findings.items()
        if now - at < _REMEMBER_FINDING_S
    }
    journal.observed_at = {name: at for name, at in journal.observed_at.items() if now - at < MAX_FINDING_AGE_S}
    journal.requeued_at = {
        job: recent
        for job, times in journal.requeued_at.items()
        if (recent := {attempt: at for attempt, at in times.items() if now - at < blame.REQUEUE_WINDOW_S})
    }
    journal.strikes = {
        node: strikes
        for node, times in journal.strikes.items()
        if (strikes := [at for at in times if now - at < return_to_service.STRIKE_WINDOW_S])
    }
    journal.job_faults = {
        job: recent_faults
        for job, faults in journal.job_faults.items()
        if (recent_faults := [fault for fault in faults if now - fault.time < blame.FAULT_WINDOW_S])
    }


def _forget_cleared(journal: Journal, snapshot: Snapshot) -> None:
    """Drop the missed jobs and the waived faults that the agents report as gone."""
    for node, raw_ids in list(journal.missed_jobs.items()):
        if received := snapshot.heartbeats.get(node):
            journal.missed_jobs[node] = [raw_id for raw_id in raw_ids if raw_id not in received.heartbeat.cleared_jobs]
        if not journal.missed_jobs[node]:
            del journal.missed_jobs[node]
    for node, keys in list(journal.waived.items()):
        if (received := snapshot.heartbeats.get(node)) and received.heartbeat.is_checked:
            journal.waived[node] = [key for key in keys if key in received.heartbeat.faults]
        if not journal.waived[node]:
            del journal.waived[node]
