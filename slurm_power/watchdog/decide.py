"""The watchdog's decision. No I/O.

Each command is issued again until Slurm's state shows its effect, and events report only what Slurm has
shown. So a watchdog that is killed at any point carries on from its journal, and repeats nothing.
"""

from collections.abc import Iterable

import msgspec

from slurm_power.config.schema import Config
from slurm_power.watchdog import brakes, comeback, dead, incidents, late_launch, renewal, report, revenant, victims
from slurm_power.watchdog.commands import ORDER
from slurm_power.watchdog.journal import Journal
from slurm_power.watchdog.recovery import Step
from slurm_power.watchdog.turn import QUIET_S, Plan, Snapshot, Turn
from slurm_power.wire.messages import MAX_FINDING_AGE_S

# A storm's count comes every minute, and a finding that is older than this is refused for its age.
_REMEMBER_S = 2 * MAX_FINDING_AGE_S


def decide(journal: Journal, snapshot: Snapshot, config: Config, now: float) -> Plan:
    turn = Turn(msgspec.msgpack.decode(msgspec.msgpack.encode(journal), type=Journal), snapshot, config, now)
    turn.journal.rewind(now)
    _forget_the_old(turn)
    renewal.carry_on(turn)
    for incident in list(turn.open.values()):
        incidents.review(turn, incident)
    for finding in [*snapshot.findings, *dead.find_dead(turn)]:
        incidents.admit(turn, finding)
    limit = brakes.FleetLimit(turn)
    for incident in turn.open.values():
        incidents.drain(turn, incident, limit)
        victims.take_on_jobs(turn, incident)
        dead.mark_down(turn, incident)
        comeback.bring_back(turn, incident)
        turn.wake_in(QUIET_S)
    limit.finish()
    brakes.hold_arrays(turn)
    for incident in turn.journal.incidents.values():
        revenant.rescue(turn, incident)
        revenant.end_old_steps(turn, incident)
        late_launch.follow(turn, incident)
    for raw_id in list(turn.journal.recoveries):
        Step(turn, raw_id).take()
    renewal.note(turn)
    in_use = {recovery.incident for recovery in turn.journal.recoveries.values()}
    for number, incident in list(turn.journal.incidents.items()):
        report.publish(turn, incident)
        is_watched = any(revenant.at_risk(incident, now)) or late_launch.followed(incident, now)
        if not (incident.is_open or number in in_use or is_watched):
            del turn.journal.incidents[number]
    turn.plan.commands.sort(key=lambda command: ORDER.index(type(command)))
    return turn.plan


def _forget_the_old(turn: Turn) -> None:
    journal, now, window_s = turn.journal, turn.now, turn.limits.drain_window_s

    def recent(times: Iterable[float], span_s: float) -> list[float]:
        return [at for at in times if now - at < span_s]

    journal.drained_at, journal.downed_at = recent(journal.drained_at, window_s), recent(journal.downed_at, window_s)
    journal.findings = {name: seen for name, seen in journal.findings.items() if now - seen[0] < _REMEMBER_S}
    journal.noted_at = {name: at for name, at in journal.noted_at.items() if now - at < MAX_FINDING_AGE_S}
    journal.requeued_at = {
        job: kept for job, times in journal.requeued_at.items() if (kept := recent(times, brakes.REQUEUE_WINDOW_S))
    }
    journal.strikes = {
        node: kept for node, times in journal.strikes.items() if (kept := recent(times, comeback.STRIKE_WINDOW_S))
    }
    journal.hits = {
        job: fresh
        for job, hits in journal.hits.items()
        if (fresh := [hit for hit in hits if now - hit.time < brakes.HIT_WINDOW_S])
    }
    for node, keys in list(journal.waived.items()):
        if (heard := turn.snapshot.heartbeats.get(node)) and heard.heartbeat.is_checked:
            journal.waived[node] = [key for key in keys if key in heard.heartbeat.faults]
        if not journal.waived[node]:
            del journal.waived[node]
