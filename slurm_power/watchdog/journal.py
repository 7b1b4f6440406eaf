"""What the watchdog has taken on. It is on disk before any command goes to Slurm."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from slurm_power.files import StateFile
from slurm_power.wire.messages import Finding

REASON_PREFIX = "pwr:"

# due: we mean to drain. ours, theirs: drained, by us or by somebody else. withheld: by a pause or a brake.
DrainState = Literal["due", "ours", "theirs", "withheld"]
Outcome = Literal["moving", "requeued", "restarted", "held", "stays", "ended"]


class Cause(Struct):
    finding: Finding  # the newest with its key
    heard_at: float


class Fate(Struct, kw_only=True):
    """One job's part in an incident, as the drain event shows it. Times are seconds after the fault."""

    job: str
    job_id: int
    attempt: int
    fate: Outcome = "moving"
    why: str = ""
    requeued_s: float | None = None
    stopped_s: float | None = None
    restarted_s: float | None = None
    nodes: str = ""  # where it runs again


class Incident(Struct, kw_only=True):
    """One node's trouble, from the first finding until the node is back in service and its jobs are settled."""

    number: int
    finding: Finding  # the worst so far
    opened_at: float
    causes: dict[str, Cause] = {}  # by key
    lines: int = 0
    is_open: bool = True
    drain: DrainState = "due"
    reasons: list[str] = []  # all that we have asked Slurm to show
    their_reason: str | None = None  # if it was out of service before we came
    lifted_at: float | None = None  # when that somebody was seen to have resumed it
    detected_s: float = 0.0  # after the fault
    drained_at: float | None = None
    is_drain_saved: bool = False  # Until it is, a crash of slurmctld can undo it.
    is_counted: bool = False  # against the fleet limit and the node's strikes
    # The findings whose jobs are still to be moved. That waits for the drain, or they could land here again.
    unmoved: list[Finding] = []
    fates: list[Fate] = []
    parts: dict[int, list[int]] = {}  # by a heterogeneous job's id, the raw ids that its steps go by
    renewed: list[int] = []  # those of its jobs whose move has cost a second restart; see renewal.py
    launches: dict[int, float] = {}  # the jobs that it was to launch, and when each last ran; see late_launch.py
    is_down_counted: bool = False
    back_at: float | None = None  # when a dead node was first heard again
    well_since: float | None = None
    remedies_at: dict[str, float] = {}
    returned_by: str = ""
    told: list[str] = []  # the events that are said once
    report: str = ""  # a digest of the drain event as it was last sent
    revision: int = 0

    @property
    def node(self) -> str:
        return self.finding.node

    @property
    def heard_at(self) -> float:
        return max((cause.heard_at for cause in self.causes.values()), default=self.opened_at)


class Recovery(Struct, kw_only=True):
    """One job on its way to other nodes. For a heterogeneous job, its leader."""

    attempt: int  # the restart count of the run that was hit; no later run is ever requeued
    label: str
    parts: dict[int, str]  # raw id to the id that squeue shows
    uid: int
    incident: int
    node: str
    cause: str
    what: str
    fault_at: float
    began_at: float
    # requeue: we do. down: Slurm does, once the node is DOWN. hold: a brake has tripped. stay: Slurm would refuse.
    way: Literal["requeue", "down", "hold", "stay"] = "requeue"
    is_job_suspect: bool = False  # It has met this fault on one node after another.
    has_crashed: bool = False
    is_launch_lost: bool = False  # Slurm had requeued it already, for a launch that the node missed.
    is_kept: bool = False
    keeps: list[str] = []  # its nodes, while a reservation of ours may exist
    nice: int | None = None  # its own, while our boost may be on it
    requeued_at: float | None = None
    pending_at: float | None = None
    is_placed: bool = False
    is_delay_cleared: bool = False
    refusals: int = 0  # in a row, of a command that the job can do without
    launched_at: float | None = None
    is_user_told: bool = False
    settled_at: float | None = None  # From then on it only takes back what we changed.


class Hit(Struct, array_like=True):
    """A fault under a job."""

    time: float
    code: str
    node: str
    # The job's or array's runs at that time: raw id and restart count. Empty if it is the same event as an earlier hit.
    runs: list[tuple[int, int]]


class Renewal(Struct):
    """See renewal.py."""

    attempt: int  # that the job waits to begin
    at: float
    has_begun: bool = False
    is_held: bool = False


class Journal(Struct, kw_only=True):
    last_number: int = 0
    incidents: dict[int, Incident] = {}  # by number
    recoveries: dict[int, Recovery] = {}  # by raw job id
    renewals: dict[int, Renewal] = {}  # by raw job id
    findings: dict[str, tuple[float, int]] = {}  # by id: when it last came, and its count
    noted_at: dict[str, float] = {}  # what observe mode has said
    drained_at: list[float] = []
    downed_at: list[float] = []
    requeued_at: dict[int, list[float]] = {}  # by raw job id
    hits: dict[int, list[Hit]] = {}  # by the id of the job, array or heterogeneous job
    strikes: dict[str, list[float]] = {}  # by node
    waived: dict[str, list[str]] = {}  # by node: the standing faults with which an admin resumed it
    arrays_to_hold: dict[int, str] = {}  # with the reason
    braked_at: float | None = None
    is_network_doubted: bool = False
    silent: list[str] = []  # the nodes whose agents have an open alert

    @property
    def has_work(self) -> bool:
        alerts = (self.braked_at, self.is_network_doubted, self.silent)
        return any((self.incidents, self.recoveries, self.renewals, self.arrays_to_hold, self.waived, *alerts))

    def rewind(self, now: float) -> None:
        """After the clock has been set back, nothing may wait for it to catch up with a time in here."""
        causes = [cause for incident in self.incidents.values() for cause in incident.causes.values()]
        for entry in (*self.incidents.values(), *causes, *self.recoveries.values(), *self.renewals.values()):
            for name in entry.__struct_fields__:
                if name.rpartition("_")[2] in ("at", "since") and isinstance(at := getattr(entry, name), float):
                    setattr(entry, name, min(at, now))
        for times in (self.drained_at, self.downed_at, *self.requeued_at.values(), *self.strikes.values()):
            times[:] = [min(at, now) for at in times]
        for incident in self.incidents.values():
            incident.remedies_at = {remedy: min(at, now) for remedy, at in incident.remedies_at.items()}


def journal_file(shared_dir: Path) -> StateFile[Journal]:
    return StateFile(shared_dir / "watchdog/journal.json", Journal, Journal)
