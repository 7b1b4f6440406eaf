"""What the deciding functions share: the snapshot that they read, the plan that they build, and helpers. No I/O."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slurm_power.config.schema import Config
from slurm_power.history.records import Event
from slurm_power.service.pause import Pause
from slurm_power.slurm.dependencies import Dependent
from slurm_power.slurm.records import Job, JobDetail, Node
from slurm_power.watchdog.apply import Command
from slurm_power.watchdog.journal import DEAD, Incident, Journal
from slurm_power.watchdog.nodes.liveness import ReceivedHeartbeat, Silence
from slurm_power.watchdog.nodes.probes import FenceState
from slurm_power.wire.messages import Finding, Heartbeat

# How soon to decide again.
FAST_POLL_S = 0.25
POLL_S = 1.0
SLOW_POLL_S = 5.0


class SlurmSetup(NamedTuple):
    """Facts about the cluster that seldom change."""

    version: tuple[int, int]
    node_count: int
    kill_wait_s: float = 30
    message_timeout_s: float = 10
    can_boost: bool = True
    prolog_makes_container: bool = False


@dataclass(frozen=True)
class Snapshot:
    """All that one decision knows. `observe` leaves out whatever this decision cannot need. Jobs are by raw id."""

    slurm: SlurmSetup
    nodes: Mapping[str, Node]  # those that are in trouble, if Slurm knows them
    jobs: Mapping[int, Job]
    details: Mapping[int, JobDetail]  # of the jobs that may have to be moved or changed
    findings: Sequence[Finding]
    silences: Mapping[str, Silence]  # by node
    reservations: Mapping[str, Collection[int]]  # ours, with the jobs in each
    preemptible: Collection[str]  # the partitions whose jobs can be preempted
    has_core_reservation: bool  # The site has reserved parts of nodes.
    suspects: Mapping[int, Job]  # the jobs that may have caused a finding, with their names
    dependents: Sequence[Dependent]  # only during a second requeue, or while a failed job is still ending
    user_jobs: Mapping[int, Mapping[int, Job]]  # for the uid of each failed job, all that user's jobs with names
    slurmctld_started_at: float  # 0 unless a recent drain has gone, or a job may be requeued
    heartbeats: Mapping[str, ReceivedHeartbeat] = field(default_factory=dict)  # by node, of the agents that are alive
    pause: Pause | None = None
    done: Collection[Command] = ()  # the last plan's commands that succeeded
    refused: Collection[Command] = ()  # and those that failed
    fences: Mapping[str, FenceState] = field(default_factory=dict)  # by node, those under way or lately ended
    has_all_findings: bool = True  # False just after a takeover or an outage, until the agents have sent theirs again
    host: str = ""


@dataclass
class CyclePlan:
    """What one decision wants done. The daemon saves `journal` before it does the rest."""

    journal: Journal
    commands: list[Command] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    to_fence: list[str] = field(default_factory=list)  # the nodes to power off
    to_probe_again: list[str] = field(default_factory=list)  # the nodes whose drain or DOWN slurmctld lost in a crash
    resets: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)  # by node: a request id, and GPUs
    stranded: dict[str, dict[int, float]] = field(default_factory=dict)  # by node: each job, and when it was requeued
    wake_s: float = math.inf  # until the next decision


def is_out_of_service(node: Node) -> bool:
    # Slurm lifts its own "Not responding" by itself, so that does not keep jobs off a broken node.
    is_down = "DOWN" in node.states and not node.reason.lower().startswith("not responding")
    return node.is_drained or "FAIL" in node.states or is_down


def is_empty(node: Node) -> bool:
    return not node.states & {"ALLOCATED", "MIXED", "COMPLETING"}


def is_rebooting(node: Node) -> bool:
    return any(state.startswith("REBOOT") for state in node.states)


def leader_id(job: Job) -> int:
    """The job's raw id, or its leader's if it is a part of a heterogeneous job."""
    return job.id.het_id or job.id.raw


class Cycle:
    """One decision in the making. Its journal is a copy, which the deciding functions change in place."""

    def __init__(self, journal: Journal, snapshot: Snapshot, config: Config, now: float) -> None:
        self.journal, self.snapshot, self.now = journal, snapshot, now
        self.config, self.settings = config, config.watchdog
        self.plan = CyclePlan(journal)
        self.open_incidents = {incident.node: incident for incident in journal.open_incidents}
        self.recoveries = {recovery.job_id: recovery for _, recovery in journal.recoveries}

    def mode(self, node: Node) -> str:
        return self.config.mode_of("watchdog", node.name, node.partitions)

    def may_act(self, name: str) -> bool:
        node = self.snapshot.nodes.get(name)
        return node is not None and self.mode(node) == "enforce" and not self.snapshot.pause

    def jobs_among(self, raw_ids: Collection[int]) -> list[Job]:
        return [job for raw_id in raw_ids if (job := self.snapshot.jobs.get(raw_id))]

    def detail(self, job: Job) -> JobDetail | None:
        return self.snapshot.details.get(job.id.raw)

    def fresh_heartbeat(self, incident: Incident, after_s: float = 0) -> Heartbeat | None:
        """The node's heartbeat, unless it came before the last finding or before the end of a fence."""
        received = self.snapshot.heartbeats.get(incident.node)
        fence = self.snapshot.fences.get(incident.node)
        if not received or (fence and fence.ended_at is None):
            return None
        return received.heartbeat if received.at > max(incident.last_finding_at + after_s, incident.proof_at) else None

    def is_still_dead(self, incident: Incident) -> bool:
        return incident.is_open and DEAD in incident.causes and not self.fresh_heartbeat(incident)

    def open_incident(self, finding: Finding) -> Incident:
        self.journal.last_number += 1
        incident = Incident(number=self.journal.last_number, finding=finding, opened_at=self.now, phase_at=self.now)
        self.journal.incidents[incident.number] = self.open_incidents[finding.node] = incident
        return incident

    def close_incident(self, incident: Incident) -> None:
        incident.enter("closed", self.now)
        incident.pending_findings = []
        del self.open_incidents[incident.node]

    def add_missed_jobs(self, node: str, raw_ids: Collection[int]) -> None:
        """Slurm does not tell a DOWN node that a job has ended, and slurmd would skip that job's next prolog."""
        if raw_ids:
            self.journal.missed_jobs[node] = sorted({*self.journal.missed_jobs.get(node, ()), *raw_ids})

    def issue(self, command: Command) -> None:
        if command not in self.plan.commands:
            self.plan.commands.append(command)
        self.wake_in(POLL_S)  # in case it fails

    def planned(self, action: Callable[..., object]) -> dict[Any, Command]:
        """This cycle's commands of one kind, by the node or job that each is for."""
        return {command.arguments[0]: command for command in self.plan.commands if command.action is action}

    def try_once(self, command: Command) -> bool:
        """Issue an optional command whose effect Slurm does not show. Return True once it has succeeded or failed."""
        if command in self.snapshot.done or command in self.snapshot.refused:
            return True
        self.issue(command)
        return False

    def wake_in(self, seconds: float) -> None:
        self.plan.wake_s = min(self.plan.wake_s, max(seconds, 0.01))

    def emit(self, kind: str, summary: str, **fields: Any) -> None:
        fields.setdefault("time", self.now)
        self.plan.events.append(Event(kind=kind, summary=summary, **fields))

    def emit_once(self, kind: str, incident: Incident, summary: str, job_id: int | None = None, **details: Any) -> None:
        """Emit an event once per incident. Its id is fixed, so the recorder drops a repeat after a crash of ours."""
        name = f"{kind}-{job_id or ''}-" + "-".join(str(details.get(key, "")) for key in ("attempt", "cause", "remedy"))
        if name not in incident.emitted_events:
            incident.emitted_events.append(name)
            where = {"node": incident.node, "incident": incident.number, "job_id": job_id}
            self.emit(kind, summary, details=details, id=f"{incident.finding.id}-{name}", **where)
