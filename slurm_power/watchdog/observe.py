"""Reads from Slurm what a decision needs and no more, and waits for slurmctld while that is away."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache

from slurm_power.config.schema import SlurmAccess
from slurm_power.faults.rules import can_be_a_jobs_doing
from slurm_power.service.daemon import Daemon
from slurm_power.slurm import dependencies, reservations
from slurm_power.slurm.records import CAN_CHANGE, HOLDS_NODES, SLURM_SAVES_S, Node, SlurmError
from slurm_power.watchdog.cycle import SlurmSetup, Snapshot, is_out_of_service
from slurm_power.watchdog.jobs.affected import candidates, has_failed
from slurm_power.watchdog.jobs.slurm_workarounds import can_lose_container
from slurm_power.watchdog.journal import DEAD, Journal
from slurm_power.watchdog.nodes.dead import dead_finding
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.wire.messages import Finding

_READ_SETUP_EVERY_S = 600
_SLURM_ANSWERS_IN_S = 2.0  # if it is there
_RETRY_S = 0.5


@lru_cache(maxsize=1)
def _read_setup(access: SlurmAccess, _period: float) -> SlurmSetup:
    slurm = access.client()
    config = slurm.config()
    return SlurmSetup(
        kill_wait_s=config.number("KillWait"),
        node_count=len(slurm.node_states()),
        message_timeout_s=config.number("MessageTimeout"),
        # Under priority/basic a boost would wrap round, and put the job last.
        can_boost=config.get("PriorityType").startswith("priority/multifactor"),
        prolog_makes_container=config.prolog_makes_container,
        version=slurm.version(),
    )


def read_slurm(
    access: SlurmAccess, journal: Journal, findings: Sequence[Finding], silences: Mapping[str, Silence]
) -> Snapshot:
    slurm, setup = access.client(may_use_pyslurm=True), _read_setup(access, time.monotonic() // _READ_SETUP_EVERY_S)
    troubled = {finding.node for finding in findings} | {incident.node for incident in journal.incidents.values()}
    nodes = slurm.nodes({*troubled, *silences, *journal.silent_agents, *journal.outages})
    incidents = [incident for incident in journal.open_incidents if incident.node in nodes]
    recoveries = [recovery for _, recovery in journal.recoveries]

    # Every started job, but only if this decision may have to find out which ones are on a node.
    dead = [dead_finding(name, silence.since) for name, silence in silences.items() if silence.verdict == "dead"]
    pending = [finding for incident in incidents for finding in incident.pending_findings]
    # The rate limit holds back most of a flood of findings, so jobs are looked at once their node is drained.
    due = [finding for finding in (*findings, *dead, *pending) if _is_out(nodes, finding.node)]
    may_mark_down = any(DEAD in i.causes and "DOWN" not in nodes[i.node].states for i in incidents)
    may_lose_container = recoveries and can_lose_container(setup)
    needs_all_jobs = findings or dead or due or may_mark_down or may_lose_container or journal.outages
    jobs = slurm.started_jobs() if needs_all_jobs else {}

    # The jobs that the journal, the findings or our reservations name, whatever their state.
    reserved = reservations.job_reservations(slurm) if journal.placements else {}
    moving = {raw_id for recovery in recoveries for raw_id in recovery.parts}
    moving |= {raw_id for leader, second in journal.second_requeues.items() for raw_id in (leader, *second.parts)}
    placed = {raw_id for placement in journal.placements.values() for raw_id in placement.parts}
    named = {raw_id for finding in findings for raw_id in finding.attempts}
    in_reservations = {raw_id for raw_ids in reserved.values() for raw_id in raw_ids}
    jobs |= slurm.jobs((moving | placed | named | in_reservations) - jobs.keys())

    # Details take a call for each job.
    affected = [job for finding in due for job in candidates(jobs, finding)]
    affected += [job for job in jobs.values() if job.state not in HOLDS_NODES and journal.outages.keys() & job.nodes]
    changeable = {raw_id for raw_id in placed & jobs.keys() if jobs[raw_id].state in CAN_CHANGE}
    affected_ids, leaders = {job.id.raw for job in affected}, {job.id.het_id for job in affected if job.id.het_id}
    needs_detail = moving | affected_ids | changeable | {raw for raw, job in jobs.items() if job.id.het_id in leaders}
    details = {raw_id: detail for raw_id in needs_detail & jobs.keys() if (detail := slurm.job_detail(raw_id))}

    suspects = {raw_id for finding in findings if can_be_a_jobs_doing(finding.code) for raw_id in finding.attempts}
    may_requeue = bool(affected) or any(recovery.requeued_at is None for recovery in recoveries)
    not_requeued = affected_ids.union(*(r.parts for r in recoveries if r.is_under_way and not r.requeued_at))
    failed = [jobs[raw_id] for raw_id in not_requeued & details.keys() if has_failed(jobs[raw_id], details[raw_id])]
    failed_uids = {job.uid for job in failed} | {r.uid for r in recoveries if r.failed_at and r.phase == "requeue"}
    needs_dependents = any(job.state == "COMPLETING" for job in failed) or any(
        second.phase == "stopping" or second.dependencies for second in journal.second_requeues.values()
    )
    is_recent_drain_gone = any(
        i.drained_at and i.drain_age_s < SLURM_SAVES_S and not _is_out(nodes, i.node) for i in incidents
    )
    config = slurm.config() if is_recent_drain_gone or may_requeue else None
    return Snapshot(
        slurm=setup,
        nodes=nodes,
        jobs=jobs,
        details=details,
        findings=findings,
        silences=silences,
        reservations=reserved,
        preemptible=slurm.preemptible_partitions(config) if config and may_requeue else (),
        has_core_reservation=may_requeue and reservations.any_has_cores(slurm),
        suspects={raw_id: found for raw_id in suspects & jobs.keys() if (found := slurm.named_job(raw_id))},
        dependents=dependencies.dependents(slurm) if needs_dependents else (),
        user_jobs={uid: slurm.named_jobs(uid) for uid in failed_uids},
        slurmctld_started_at=config.number("BOOT_TIME") if config else 0,
    )


def _is_out(nodes: Mapping[str, Node], name: str) -> bool:
    return name in nodes and is_out_of_service(nodes[name])


class SlurmWait:
    """Waits for slurmctld to answer on a thread of its own, so that the loop stays free for agents and admins."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._thread = threading.Thread()
        self._began_s = -math.inf

    @property
    def is_waiting(self) -> bool:
        return self._thread.is_alive()

    def begin(self) -> None:
        if not self.is_waiting:
            self._began_s = time.monotonic()
            self._thread = threading.Thread(target=self._ping_until_answered, name="slurm-wait", daemon=True)
            self._thread.start()

    def is_slurm_away(self, deadline_s: float) -> bool:
        """Whether the wait outlasts a normal answer. It blocks for at most half of the time until the deadline."""
        if self.is_waiting:
            now_s = time.monotonic()
            self._thread.join(min(self._began_s + _SLURM_ANSWERS_IN_S - now_s, (deadline_s - now_s) / 2))
        return self.is_waiting

    def ping(self) -> None:
        """Raise SlurmError unless Slurm answers."""
        self._daemon.config.slurm.client().run("sinfo", "--all", "--noheader", "--format=%R")

    def _ping_until_answered(self) -> None:
        while True:
            try:
                return self.ping()
            except SlurmError as error:
                self._daemon.log_error(error)
                time.sleep(_RETRY_S)
