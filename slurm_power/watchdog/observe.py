"""Reads from Slurm what a decision needs, and no more."""

import math
import time
from collections.abc import Mapping, Sequence

from slurm_power.config.schema import SlurmAccess
from slurm_power.slurm.moves import Moves
from slurm_power.watchdog.dead import DEAD, dead_finding
from slurm_power.watchdog.journal import Journal
from slurm_power.watchdog.late_launch import followed
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.watchdog.revenant import at_risk
from slurm_power.watchdog.turn import Snapshot, is_taken_out
from slurm_power.watchdog.victims import candidates
from slurm_power.wire.messages import Finding

_ASK_AGAIN_S = 600


class Eyes:
    def __init__(self) -> None:
        self._kill_wait_s, self._fleet_size, self._asked_s = 0, 0, -math.inf
        self._release = (0, 0)

    def look(
        self, access: SlurmAccess, journal: Journal, findings: Sequence[Finding], silences: Mapping[str, Silence]
    ) -> Snapshot:
        slurm, moves = access.client(), Moves(access.commands())
        if time.monotonic() - self._asked_s > _ASK_AGAIN_S:
            self._kill_wait_s, self._fleet_size = moves.kill_wait_s(), len(access.commands().node_states())
            self._release, self._asked_s = access.commands().version(), time.monotonic()
        troubled = {finding.node for finding in findings} | {incident.node for incident in journal.incidents.values()}
        nodes = slurm.nodes({*troubled, *silences, *journal.silent})

        incidents = [incident for incident in journal.incidents.values() if incident.is_open and incident.node in nodes]
        dead = [dead_finding(name, silence) for name, silence in silences.items() if silence.verdict == "dead"]
        # A flood of findings is mostly held back by the brake, so jobs are looked at once their node is out of service.
        unmoved = [finding for i in incidents if is_taken_out(nodes[i.node]) for finding in i.unmoved]
        may_mark_down = any(DEAD in i.causes and "DOWN" not in nodes[i.node].states for i in incidents)
        jobs = slurm.started() if findings or dead or unmoved or may_mark_down else {}
        moving = {raw_id for recovery in journal.recoveries.values() for raw_id in recovery.parts}
        moving |= journal.renewals.keys()
        moving |= {raw_id for incident in journal.incidents.values() for raw_id in followed(incident, time.time())}
        exposed = {fate.job_id for incident in journal.incidents.values() for fate in at_risk(incident, time.time())}
        jobs |= slurm.statuses((moving | exposed) - jobs.keys())
        moving |= {raw_id for raw_id in exposed & jobs.keys() if jobs[raw_id].state == "FAILED"}

        due = [finding for finding in (*findings, *dead) if finding.node in nodes and is_taken_out(nodes[finding.node])]
        hit = [job for finding in (*due, *unmoved) for job in candidates(jobs, finding)]
        in_play = moving | {job.id.raw for job in hit} | {job.id.het_id for job in hit if job.id.het_id}
        details = {raw: detail for raw in in_play & jobs.keys() if (detail := moves.detail(raw))}
        is_drain_gone = any(i.drained_at and not (i.is_drain_saved or is_taken_out(nodes[i.node])) for i in incidents)
        return Snapshot(
            nodes,
            jobs,
            findings,
            details,
            silences=silences,
            kill_wait_s=self._kill_wait_s,
            fleet_size=self._fleet_size,
            release=self._release,
            slurmctld_started_at=moves.slurmctld_started_at() if is_drain_gone else 0,
        )
