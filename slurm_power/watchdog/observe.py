"""Reads from Slurm what a decision needs, and no more."""

import math
import time
from collections.abc import Mapping, Sequence

from slurm_power.config.schema import SlurmAccess
from slurm_power.faults.rules import can_be_a_jobs_doing
from slurm_power.slurm.moves import Moves
from slurm_power.slurm.records import HOLDS_NODES, SLURM_SAVES_S, JobStatus, Node
from slurm_power.watchdog.cycle import Snapshot, is_taken_out
from slurm_power.watchdog.jobs.affected import candidates
from slurm_power.watchdog.jobs.container_prolog import PROLOG_FIXED_IN
from slurm_power.watchdog.jobs.evidence import has_failed
from slurm_power.watchdog.jobs.placement import CAN_CHANGE
from slurm_power.watchdog.journal import DEAD, Journal
from slurm_power.watchdog.nodes.dead import dead_finding
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.wire.messages import Finding

_ASK_AGAIN_S = 600


class Observer:
    def __init__(self) -> None:
        self._kill_wait_s, self._fleet_size, self._asked_s = 0, 0, -math.inf
        self._message_timeout_s = 0
        self._release, self._can_boost, self._prolog_makes_container = (0, 0), False, False

    def look(
        self, access: SlurmAccess, journal: Journal, findings: Sequence[Finding], silences: Mapping[str, Silence]
    ) -> Snapshot:
        slurm, moves = access.client(), Moves(access.commands())
        if time.monotonic() - self._asked_s > _ASK_AGAIN_S:
            self._kill_wait_s, self._fleet_size = moves.kill_wait_s(), len(access.commands().node_states())
            self._message_timeout_s = moves.message_timeout_s()
            self._can_boost, self._prolog_makes_container = moves.can_boost(), moves.prolog_makes_container()
            self._release, self._asked_s = access.commands().version(), time.monotonic()
        troubled = {finding.node for finding in findings} | {incident.node for incident in journal.incidents.values()}
        nodes = slurm.nodes({*troubled, *silences, *journal.silent, *journal.outages})
        incidents = [incident for incident in journal.incidents.values() if incident.is_open and incident.node in nodes]

        dead = [dead_finding(name, silence.since) for name, silence in silences.items() if silence.verdict == "dead"]
        # A flood of findings is mostly held back by the brake, so jobs are looked at once their node is out of service.
        due = [f for f in (*findings, *dead, *(f for i in incidents for f in i.unmoved)) if _is_out(nodes, f.node)]
        may_mark_down = any(DEAD in i.causes and "DOWN" not in nodes[i.node].states for i in incidents)
        may_restart = self._release < PROLOG_FIXED_IN and self._prolog_makes_container and journal.recoveries
        jobs = slurm.started() if findings or dead or due or may_mark_down or may_restart or journal.outages else {}

        reservations = moves.reservations() if journal.placements else {}
        moving = {raw_id for _, recovery in journal.recoveries for raw_id in recovery.parts}
        moving |= {raw_id for leader, renewal in journal.renewals.items() for raw_id in (leader, *renewal.parts)}
        placed = {raw_id for placement in journal.placements.values() for raw_id in placement.parts}
        named = {raw_id for finding in findings for raw_id in finding.attempts}
        inside = {raw_id for raw_ids in reservations.values() for raw_id in raw_ids}
        jobs |= slurm.statuses((moving | placed | named | inside) - jobs.keys())

        hit = [job for finding in due for job in candidates(jobs, finding)]
        hit += [job for job in jobs.values() if job.state not in HOLDS_NODES and journal.outages.keys() & job.nodes]
        in_play = moving | _with_kin(jobs, hit) | {raw for raw in placed & jobs.keys() if jobs[raw].state in CAN_CHANGE}
        details = {raw: detail for raw in in_play & jobs.keys() if (detail := moves.detail(raw))}

        suspects = {raw_id for finding in findings if can_be_a_jobs_doing(finding.code) for raw_id in finding.attempts}
        may_requeue = hit or any(recovery.requeued_at is None for _, recovery in journal.recoveries)
        may_renew = any(renewal.phase == "stopping" or renewal.dependencies for renewal in journal.renewals.values())
        unmoved = {raw_id for _, r in journal.recoveries if r.is_under_way and not r.requeued_at for raw_id in r.parts}
        watched = (unmoved | {job.id.raw for job in hit}) & details.keys()
        failed = [jobs[raw_id] for raw_id in watched if has_failed(jobs[raw_id], details[raw_id])]
        failed_users = {job.uid for job in failed}
        failed_users |= {r.uid for _, r in journal.recoveries if r.failed_at and r.phase == "requeue"}
        is_drain_gone = any(
            i.drained_at and i.drain_stood_s < SLURM_SAVES_S and not _is_out(nodes, i.node) for i in incidents
        )
        return Snapshot(
            nodes,
            jobs,
            findings,
            details,
            silences=silences,
            reservations=reservations,
            preemptible=moves.preemptible_partitions() if may_requeue else (),
            has_core_reservation=bool(may_requeue) and moves.has_core_reservation(),
            submissions={raw_id: one for raw_id in suspects & jobs.keys() if (one := moves.submission(raw_id))},
            dependents=moves.dependents() if may_renew or any(job.state == "COMPLETING" for job in failed) else (),
            eligibilities={uid: moves.eligibilities(uid) for uid in failed_users},
            kill_wait_s=self._kill_wait_s,
            message_timeout_s=self._message_timeout_s,
            fleet_size=self._fleet_size,
            release=self._release,
            can_boost=self._can_boost,
            prolog_makes_container=self._prolog_makes_container,
            slurmctld_started_at=moves.slurmctld_started_at() if is_drain_gone or may_requeue else 0,
        )


def _is_out(nodes: Mapping[str, Node], name: str) -> bool:
    return name in nodes and is_taken_out(nodes[name])


def _with_kin(jobs: Mapping[int, JobStatus], some: Sequence[JobStatus]) -> set[int]:
    """With the other parts of those that are heterogeneous."""
    leaders = {job.id.het_id for job in some if job.id.het_id}
    return {job.id.raw for job in some} | {raw_id for raw_id, job in jobs.items() if job.id.het_id in leaders}
