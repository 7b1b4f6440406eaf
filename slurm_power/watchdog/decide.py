"""The watchdog's decision. No I/O.

Each command is issued again until Slurm's state shows its effect, and events report only what Slurm has
shown. So a watchdog that is killed at any point carries on from its journal, and repeats nothing.
"""

import msgspec

from slurm_power.config.schema import Config
from slurm_power.slurm.records import SLURM_SAVES_S
from slurm_power.watchdog import report
from slurm_power.watchdog.commands import ORDER
from slurm_power.watchdog.cycle import QUIET_S, Cycle, Plan, Snapshot
from slurm_power.watchdog.jobs import affected, blame, dependents, placement, renewal
from slurm_power.watchdog.jobs.recovery import Step
from slurm_power.watchdog.journal import Journal
from slurm_power.watchdog.nodes import dead, incident, return_to_service
from slurm_power.watchdog.rate_limits import DrainLimit
from slurm_power.wire.messages import MAX_FINDING_AGE_S

# A storm's count comes every minute, and a finding that is older than this is refused for its age.
_REMEMBER_S = 2 * MAX_FINDING_AGE_S


def decide(journal: Journal, snapshot: Snapshot, config: Config, now: float) -> Plan:
    journal = msgspec.msgpack.decode(msgspec.msgpack.encode(journal), type=Journal)  # a copy, and a quick one
    journal.rewind(now)
    if journal.host != snapshot.host:
        journal.host, journal.failover_at = snapshot.host, now if journal.host else 0
    cycle = Cycle(journal, snapshot, config, now)
    _forget_the_old(cycle)
    renewal.carry_on(cycle)
    _see_to_nodes(cycle)
    _see_to_jobs(cycle)
    renewal.note(cycle)
    for number, one in list(journal.incidents.items()):
        report.publish(cycle, one)
        cycle.wake_in(QUIET_S)
        is_settled = all(recovery.phase == "closed" for recovery in one.recoveries)
        if not one.is_open and is_settled and now - one.phase_at >= SLURM_SAVES_S:
            del journal.incidents[number]
    cycle.plan.commands.sort(key=lambda command: ORDER.index(type(command)))
    return cycle.plan


def _see_to_nodes(cycle: Cycle) -> None:
    for one in cycle.journal.incidents.values():
        incident.review(cycle, one)
    for finding in [*cycle.snapshot.findings, *dead.find_dead(cycle)]:
        incident.admit(cycle, finding)
    limit = DrainLimit(cycle)
    for one in cycle.open.values():
        incident.drain(cycle, one, limit)
    limit.finish()
    dead.stop_old_runs(cycle)
    for one in cycle.open.values():
        return_to_service.bring_back(cycle, one)


def _see_to_jobs(cycle: Cycle) -> None:
    for one in cycle.open.values():
        affected.take_on_jobs(cycle, one)
    affected.follow_outages(cycle)
    blame.hold_arrays(cycle)
    for one, recovery in cycle.journal.recoveries:
        Step(cycle, one, recovery).take()
    dependents.revive(cycle)
    for raw_id, favours in list(cycle.journal.placements.items()):
        placement.follow(cycle, raw_id, favours)


def _forget_the_old(cycle: Cycle) -> None:
    journal, now = cycle.journal, cycle.now
    journal.findings = {name: seen for name, seen in journal.findings.items() if now - seen[0] < _REMEMBER_S}
    journal.noted_at = {name: at for name, at in journal.noted_at.items() if now - at < MAX_FINDING_AGE_S}
    journal.requeued_at = {
        job: runs
        for job, times in journal.requeued_at.items()
        if (runs := {attempt: at for attempt, at in times.items() if now - at < blame.REQUEUE_WINDOW_S})
    }
    journal.strikes = {
        node: kept
        for node, times in journal.strikes.items()
        if (kept := [at for at in times if now - at < return_to_service.STRIKE_WINDOW_S])
    }
    journal.hits = {
        job: fresh
        for job, hits in journal.hits.items()
        if (fresh := [hit for hit in hits if now - hit.time < blame.HIT_WINDOW_S])
    }
    for node, raw_ids in list(journal.missed_jobs.items()):
        if heard := cycle.snapshot.heartbeats.get(node):
            journal.missed_jobs[node] = [raw_id for raw_id in raw_ids if raw_id not in heard.heartbeat.cleared_jobs]
        if not journal.missed_jobs[node]:
            del journal.missed_jobs[node]
    for node, keys in list(journal.waived.items()):
        if (heard := cycle.snapshot.heartbeats.get(node)) and heard.heartbeat.is_checked:
            journal.waived[node] = [key for key in keys if key in heard.heartbeat.faults]
        if not journal.waived[node]:
            del journal.waived[node]
