"""The watchdog's state: its incidents, its recoveries, and what it must undo. It is saved before Slurm is changed.

A job's "raw id" is the number that Slurm gives each array task and each part of a heterogeneous job. Its "attempt" is
its restart count, and names one run. Times that end in `_at` are on the wall clock.
"""

from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Literal

from msgspec import Struct

from slurm_power.files import StateFile
from slurm_power.slurm.records import SLURM_SAVES_S, JobSize
from slurm_power.watchdog.journal_upgrade import from_version_1
from slurm_power.wire.messages import Finding

REASON_PREFIX = "pwr:"
DEAD = "dead"  # the fault code of a node from which neither agent nor slurmd answers

# The fields that have another name in the file.
_STORED_AS = {
    "drain_age_s": "drain_stood_s",
    "emitted_events": "told",
    "event_digest": "report",
    "event_revision": "revision",
    "fault_text": "what",
    "first_received_at": "first_heard_at",
    "found_as": "found",
    "has_successor": "has_given_way",
    "is_user_notified": "is_user_told",
    "job_faults": "hits",
    "late_runs": "latecomers",
    "log_lines": "lines",
    "observed_at": "noted_at",
    "pending_findings": "unmoved",
    "received_at": "heard_at",
    "rechecks": "revivals",
    "second_requeues": "renewals",
    "seen_findings": "findings",
    "silent_agents": "silent",
    "tripped_limits": "brakes",
    "unfenced_groups": "unfenced",
}

IncidentPhase = Literal[
    "due",  # We mean to drain the node.
    "withheld",  # A pause or a rate limit keeps it in service.
    "drained",
    "probation",  # It looks repaired, and must stay well for a while.
    "returning",  # We mean to resume it.
    "theirs",  # It is out of service for somebody else's reason.
    "lifted",  # That somebody has resumed it.
    "closed",
]
DrainState = Literal["due", "ours", "theirs", "withheld"]  # the phase, as `status` and the metrics show it
_DRAIN_STATES: dict[str, DrainState] = {"due": "due", "withheld": "withheld", "theirs": "theirs", "lifted": "theirs"}

RecoveryPhase = Literal[
    "waiting",  # until a requeue is safe
    "stays",  # on the node, and a person has been told why
    "requeue",  # We mean to requeue the job.
    "stopping",  # Slurm is ending the old run.
    "delayed",  # pending, with Slurm's delay after a requeue
    "pending",
    "held",
    "starting",
    "running",
    "ended",  # with no restart of ours
    "closed",
]
FoundAs = Literal[
    "running",
    "crashed",
    "launch_timed_out",  # Its srun gave up on a silent node.
    "launch_lost",  # The node missed its launch, and Slurm itself has requeued it.
    "requeue_lost",  # Our requeue ended the run, but slurmctld has forgotten that in a crash.
]
JobOutcome = Literal["moving", "requeued", "restarted", "held", "stays", "ended"]  # the phase, as people see it
PlacementPhase = Literal["reserve", "reserved", "given", "undo", "undone"]
LimitName = Literal["drains", "dead-nodes"]


def _clamp(records: Iterable[Struct], latest: float, *fields: str) -> None:
    for record, name in product(records, fields):
        if (at := getattr(record, name)) is not None:
            setattr(record, name, min(at, latest))


class Cause(Struct, rename=_STORED_AS):
    """One of an incident's faults."""

    finding: Finding  # the newest with its key
    received_at: float
    blamed_job: str = ""  # a job that has met this fault on many nodes, so that the GPU may be sound
    first_received_at: float = 0.0  # of any finding with its key


class Recovery(Struct, kw_only=True, rename=_STORED_AS):
    """One job on its way to other nodes. A heterogeneous job has one, under its leader's id."""

    job_id: int
    label: str  # the id that squeue shows
    parts: dict[int, str]  # each part's raw id and label
    uid: int
    attempt: int  # of the run that the fault affected; no later run is ever requeued
    next_attempt: int  # of the run that takes its place
    cause: str  # the fault's code
    fault_text: str
    fault_at: float
    began_at: float
    found_as: FoundAs = "running"
    node_count: int = 0
    old_nodes: list[str] = []  # Of a run that is ending, Slurm shows only those that it waits for.
    failed_at: float | None = None  # when Slurm saw the run fail, if that came before the requeue
    dependents: list[int] = []  # the jobs that were then seen to wait for it by its id
    has_successor: bool = False  # Its failure has let another job go ahead, so it must not run again.
    hold: Literal["", "suspect", "max_requeues"] = ""  # the limit that keeps it from running again
    phase: RecoveryPhase = "waiting"
    phase_at: float
    why: str = ""  # it stays, is held or has ended
    next_step: str = ""  # for on-call, while it stays or is held
    requeued_at: float | None = None
    stopped_at: float | None = None
    restarted_at: float | None = None
    nodes: str = ""  # where it runs again
    is_user_notified: bool = False

    def enter(self, phase: RecoveryPhase, now: float) -> None:
        if phase != self.phase:
            if self.phase == "stays" and not self.hold:
                self.why = ""
            self.phase, self.phase_at = phase, now

    @property
    def outcome(self) -> JobOutcome:
        if self.restarted_at is not None:
            return "restarted"
        if self.phase in ("ended", "closed"):
            return "ended"
        if self.phase == "stays" or self.phase == "held":
            return self.phase
        return "moving" if self.requeued_at is None else "requeued"

    @property
    def is_under_way(self) -> bool:
        return self.outcome not in ("restarted", "ended")

    def is_stuck(self, stuck_s: float, now: float) -> bool:
        return self.outcome in ("moving", "requeued") and now - self.began_at > stuck_s


class Incident(Struct, kw_only=True, rename=_STORED_AS):
    """One node's trouble, from the first finding until the node is back in service and its jobs are settled."""

    number: int  # People see it as "event 41".
    finding: Finding  # the worst so far
    opened_at: float
    phase: IncidentPhase = "due"
    phase_at: float
    causes: dict[str, Cause] = {}  # by the finding's key
    log_lines: int = 0
    group: int = 0  # Nodes that died together share the number of the first one's incident.
    died_with_others: bool = False
    reasons: list[str] = []  # every drain reason that we have asked Slurm to show
    their_reason: str | None = None  # if the node was out of service before we came
    is_taken_over: bool = False  # Somebody has replaced our reason with their own.
    detected_s: float = 0.0  # after the fault
    drained_at: float | None = None
    drain_age_s: float = 0.0  # for how long we have seen the drain, up to SLURM_SAVES_S
    is_rebooting: bool = False  # by Slurm's order, when we last saw the node out of service
    admitted_at: float | None = None  # when the rate limits let it through, and began to count it
    # Why a dead node's old runs cannot write. Only a journal of version 1 can say "assumed".
    proof: Literal["", "fenced", "isolated", "assumed"] = ""
    proof_at: float = 0.0
    old_runs: list[int] = []  # the raw ids of the jobs that the node had while it was dead
    # The findings whose jobs have no recovery yet. That waits for the drain, or they could land here again.
    pending_findings: list[Finding] = []
    late_runs: dict[int, int] = {}  # raw id to attempt, for the runs that only heartbeats have put on a failed GPU
    recoveries: list[Recovery] = []
    remedies_at: dict[str, float] = {}  # when a reset or a reboot was first tried
    returned_by: str = ""  # who has decided to return the node to service
    emitted_events: list[str] = []  # for Cycle.emit_once
    event_digest: str = ""  # of the drain event as it was last sent
    event_revision: int = 0

    def enter(self, phase: IncidentPhase, now: float) -> None:
        if phase != self.phase:
            self.phase, self.phase_at = phase, now

    @property
    def node(self) -> str:
        return self.finding.node

    @property
    def is_open(self) -> bool:
        return self.phase != "closed"

    @property
    def drain(self) -> DrainState:
        return _DRAIN_STATES.get(self.phase, "ours")

    @property
    def is_repaired(self) -> bool:
        return self.phase in ("probation", "returning")

    @property
    def last_finding_at(self) -> float:
        return max((cause.received_at for cause in self.causes.values()), default=self.opened_at)


class Placement(Struct, kw_only=True):
    """The boost and the reservation of one restart of one job. It outlives the recovery until both are undone."""

    attempt: int  # the recovery's
    parts: dict[int, str]
    uid: int
    sizes: dict[int, JobSize]  # of each part, in the old run
    nice: int  # the job's own
    nodes: list[str]  # to reserve
    phase: PlacementPhase = "reserve"
    phase_at: float

    def enter(self, phase: PlacementPhase, now: float) -> None:
        if phase != self.phase:
            self.phase, self.phase_at = phase, now


class JobFault(Struct, array_like=True):
    """A fault that a job has met. jobs/blame.py counts these."""

    time: float
    code: str
    node: str
    # The job's or array's runs at that time, by raw id and attempt. Empty if it is the same event as an earlier fault.
    runs: list[tuple[int, int]]
    submitter: str = ""  # the job's uid and name, if a job can cause this fault


class SecondRequeue(Struct):
    """A job whose requeue an old Slurm may leave unfinished. See jobs/slurm_workarounds.py."""

    attempt: int  # that the job waits to begin
    at: float
    phase: Literal[
        "stopping",  # We wait to see whether Slurm finishes the requeue.
        "renew",  # We mean to cancel the job and requeue it again.
        "renewed",  # That is done.
        "restore",  # It was not needed, or not possible. Only its dependents may have to be put back.
    ] = "stopping"
    is_held: bool = False  # in the way that its user may undo
    parts: list[int] = []  # the raw ids, if the job is heterogeneous
    dependencies: dict[int, str] = {}  # the real ones of the jobs that wait for it, by raw id

    @property
    def is_under_way(self) -> bool:
        return self.phase in ("stopping", "renew")


class DependencyRecheck(Struct):
    """A failed job that we have requeued, whose dependents Slurm may have given up on. See jobs/recovery.py."""

    ids: tuple[str, ...]  # by which other jobs may depend on it
    began_at: float
    due_at: float
    was_done: bool = False


class Journal(Struct, kw_only=True, rename=_STORED_AS):
    last_number: int = 0
    host: str = ""  # whose watchdog wrote it
    failover_at: float = 0.0  # when that last changed
    incidents: dict[int, Incident] = {}  # by number
    placements: dict[int, Placement] = {}  # by raw job id
    second_requeues: dict[int, SecondRequeue] = {}  # by raw job id
    rechecks: dict[int, DependencyRecheck] = {}  # by raw job id
    outages: dict[str, tuple[float, float]] = {}  # by node: when it fell silent, and when it was last seen so
    missed_jobs: dict[str, list[int]] = {}  # by node: those that ended while it was DOWN, until slurmd knows
    seen_findings: dict[str, tuple[float, int]] = {}  # by id: when it last came, and its count
    observed_at: dict[str, float] = {}  # by node and key: when observe mode last got a fault that it has reported
    requeued_at: dict[int, dict[int, float]] = {}  # by raw job id and attempt
    job_faults: dict[int, list[JobFault]] = {}  # by the id of the job, array or heterogeneous job
    strikes: dict[str, list[float]] = {}  # by node: the times of its drains
    waived: dict[str, list[str]] = {}  # by node: the keys of the probed faults with which an admin resumed it
    arrays_to_hold: dict[int, str] = {}  # with the reason
    # The open alerts.
    tripped_limits: list[LimitName] = []
    unfenced_groups: list[int] = []  # of dead nodes whose jobs are left to Slurm
    silent_agents: list[str] = []

    @property
    def open_incidents(self) -> list[Incident]:
        """A node has at most one."""
        return [incident for incident in self.incidents.values() if incident.is_open]

    @property
    def recoveries(self) -> list[tuple[Incident, Recovery]]:
        """Those that are not closed. A job has at most one."""
        return [(i, r) for i in self.incidents.values() for r in i.recoveries if r.phase != "closed"]

    @property
    def has_work(self) -> bool:
        for_nodes = self.incidents or self.outages or self.waived or self.missed_jobs
        for_jobs = self.placements or self.second_requeues or self.rechecks or self.arrays_to_hold
        return bool(for_nodes or for_jobs or self.tripped_limits or self.unfenced_groups or self.silent_agents)

    def strike_count(self, node: str) -> int:
        return len(self.strikes.get(node, ()))

    def clamp_times(self, now: float) -> None:
        """After the clock has been set back, nothing may wait for it to catch up with a time in here."""
        _clamp(self.incidents.values(), now, "opened_at", "phase_at", "drained_at", "proof_at", "admitted_at")
        for incident in self.incidents.values():
            incident.remedies_at = {remedy: min(at, now) for remedy, at in incident.remedies_at.items()}
            _clamp(incident.causes.values(), now, "received_at", "first_received_at")
        _clamp((recovery for _, recovery in self.recoveries), now, "began_at", "phase_at", "stopped_at", "fault_at")
        _clamp(self.placements.values(), now, "phase_at")
        _clamp(self.second_requeues.values(), now, "at")
        _clamp(self.rechecks.values(), now, "began_at")
        _clamp(self.rechecks.values(), now + SLURM_SAVES_S, "due_at")
        self.failover_at = min(self.failover_at, now)
        self.outages = {node: (min(since, now), min(at, now)) for node, (since, at) in self.outages.items()}
        self.strikes = {node: [min(at, now) for at in times] for node, times in self.strikes.items()}
        self.requeued_at = {job: {n: min(at, now) for n, at in runs.items()} for job, runs in self.requeued_at.items()}


def journal_file(shared_dir: Path) -> StateFile[Journal]:
    return StateFile(shared_dir / "watchdog/journal.json", Journal, Journal, upgrades=[from_version_1])
