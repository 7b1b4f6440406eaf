"""One decision's inputs, and the plan that it builds. No I/O."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_power.config.schema import Config
from slurm_power.history.records import Event
from slurm_power.service.pause import Pause
from slurm_power.slurm.moves import Dependent, Eligibility, JobDetail, Submission
from slurm_power.slurm.records import JobStatus, Node
from slurm_power.watchdog.commands import Command
from slurm_power.watchdog.journal import Incident, Journal, Recovery
from slurm_power.watchdog.nodes.fence import FenceState
from slurm_power.watchdog.nodes.liveness import Heard, Silence
from slurm_power.wire.messages import Finding, Heartbeat

BUSY_S = 0.25
WATCHFUL_S = 1.0
QUIET_S = 5.0


@dataclass(frozen=True)
class Snapshot:
    nodes: Mapping[str, Node]  # those that are in trouble, if Slurm knows them
    jobs: Mapping[int, JobStatus]
    findings: Sequence[Finding] = ()
    details: Mapping[int, JobDetail] = field(default_factory=dict)  # of the jobs that are in play
    heartbeats: Mapping[str, Heard] = field(default_factory=dict)  # of the agents that are alive
    silences: Mapping[str, Silence] = field(default_factory=dict)
    pause: Pause | None = None
    done: Collection[Command] = ()  # those of the last plan that succeeded
    refused: Collection[Command] = ()
    fences: Mapping[str, FenceState] = field(default_factory=dict)  # by node, those under way or lately ended
    reservations: Mapping[str, Collection[int]] = field(default_factory=dict)  # ours, with the jobs in each
    preemptible: Collection[str] = ()  # the partitions whose jobs may have to give way
    has_core_reservation: bool = False  # one of the site's, of parts of nodes
    submissions: Mapping[int, Submission] = field(default_factory=dict)  # of the jobs that may have caused a finding
    dependents: Sequence[Dependent] = ()  # only during a renewal, or while a failed job is still ending
    eligibilities: Mapping[int, Mapping[int, Eligibility]] = field(default_factory=dict)  # by a failed job's user
    has_all_findings: bool = True  # False just after a takeover or an outage, until the agents have sent theirs again
    host: str = ""
    kill_wait_s: float = 30
    message_timeout_s: float = 10
    fleet_size: int = 0
    release: tuple[int, int] = (99, 0)  # Slurm's
    can_boost: bool = True
    prolog_makes_container: bool = False
    slurmctld_started_at: float = 0  # only where a fresh drain has gone, or a job may be requeued


@dataclass
class Plan:
    journal: Journal
    commands: list[Command] = field(default_factory=list)
    fences: list[str] = field(default_factory=list)  # the nodes to power off
    resets: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)  # by node: an id, and GPUs
    stranded: dict[str, dict[int, float]] = field(default_factory=dict)  # by node: each job, and when it was requeued
    recalled: list[str] = field(default_factory=list)  # the nodes whose drain or DOWN slurmctld has lost in a crash
    events: list[Event] = field(default_factory=list)
    wake_s: float = math.inf


def is_taken_out(node: Node) -> bool:
    # Slurm lifts its own "Not responding" by itself, so that does not keep jobs off a broken node.
    is_down = "DOWN" in node.states and not node.reason.lower().startswith("not responding")
    return node.is_drained or "FAIL" in node.states or is_down


def is_empty(node: Node) -> bool:
    return not node.states & {"ALLOCATED", "MIXED", "COMPLETING"}


class Cycle:
    def __init__(self, journal: Journal, snapshot: Snapshot, config: Config, now: float) -> None:
        self.journal = journal
        self.snapshot = snapshot
        self.config = config
        self.limits = config.watchdog
        self.now = now
        self.plan = Plan(journal)
        self.open = {incident.node: incident for incident in journal.incidents.values() if incident.is_open}
        self.recoveries: dict[int, Recovery] = {recovery.job_id: recovery for _, recovery in journal.recoveries}

    def mode(self, node: Node) -> str:
        return self.config.mode_of("watchdog", node.name, node.partitions)

    def may_act(self, name: str) -> bool:
        node = self.snapshot.nodes.get(name)
        return node is not None and self.mode(node) == "enforce" and not self.snapshot.pause

    def heartbeat_since(self, incident: Incident, after_s: float = 0) -> Heartbeat | None:
        """One from before the last finding knows nothing of it, and one from before a fence's end is void."""
        heard, fence = self.snapshot.heartbeats.get(incident.node), self.snapshot.fences.get(incident.node)
        if not heard or (fence and fence.ended_at is None):
            return None
        return heard.heartbeat if heard.at > max(incident.heard_at + after_s, incident.proof_at) else None

    def parts_of(self, raw_ids: Collection[int]) -> list[JobStatus]:
        return [job for raw_id in raw_ids if (job := self.snapshot.jobs.get(raw_id))]

    def open_incident(self, finding: Finding) -> Incident:
        self.journal.last_number += 1
        incident = Incident(number=self.journal.last_number, finding=finding, opened_at=self.now, phase_at=self.now)
        self.journal.incidents[incident.number] = self.open[finding.node] = incident
        return incident

    def close(self, incident: Incident) -> None:
        incident.enter("closed", self.now)
        incident.unmoved = []
        del self.open[incident.node]

    def note_missed(self, node: str, raw_ids: Collection[int]) -> None:
        """Slurm does not tell a node that is DOWN of a job's end, and slurmd would skip that job's next prolog."""
        if raw_ids:
            self.journal.missed_jobs[node] = sorted({*self.journal.missed_jobs.get(node, ()), *raw_ids})

    def do(self, command: Command) -> None:
        if command not in self.plan.commands:
            self.plan.commands.append(command)
        self.wake_in(WATCHFUL_S)  # in case it fails

    def was_tried(self, command: Command) -> bool:
        """For a command whose effect Slurm does not show, and that a job can do without. It is issued if not."""
        if command in self.snapshot.done or command in self.snapshot.refused:
            return True
        self.do(command)
        return False

    def wake_in(self, seconds: float) -> None:
        self.plan.wake_s = min(self.plan.wake_s, max(seconds, 0.01))

    def say(self, kind: str, summary: str, **fields: Any) -> None:
        self.plan.events.append(Event(kind=kind, time=self.now, summary=summary, **fields))

    def tell(self, kind: str, incident: Incident, summary: str, job_id: int | None = None, **details: Any) -> None:
        """Once in an incident. A watchdog that is killed before it saves that sends the same id again."""
        name = f"{kind}-{job_id or ''}-" + "-".join(str(details.get(key, "")) for key in ("attempt", "cause", "remedy"))
        if name not in incident.told:
            incident.told.append(name)
            where = {"node": incident.node, "incident": incident.number, "job_id": job_id}
            self.say(kind, summary, details=details, id=f"{incident.finding.id}-{name}", **where)
