"""The messages between agents, daemons and commands, and their encoding: a version byte, then MessagePack.

A release may add a message, or a field with a default. Anything else needs a new VERSION. So tags and encoded field
names never change, even where the name in the code has.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from slurm_power.config.checks import KERNEL_LOG
from slurm_power.config.power import Device
from slurm_power.config.tree import PowerTree
from slurm_power.config.types import ModeName, TierName
from slurm_power.errors import SlurmPowerError
from slurm_power.faults.rules import Action
from slurm_power.history.records import Count, Event, Finite, Hello, PowerMinute, RunSummary, Seconds, Usage, new_id
from slurm_power.text import printable
from slurm_power.wire.limits import MAX_EVENTS as MAX_EVENTS
from slurm_power.wire.status import DaemonStatus

VERSION = 1
# The watchdog acts on no older finding, since the node may have been repaired. Agents repeat a lasting fault sooner.
MAX_FINDING_AGE_S = 600

Watts = Annotated[float, Meta(ge=0, le=1e18)]
WholeWatts = Annotated[int, Meta(ge=-(2**53), le=2**53)]


class Curtailment(Struct, frozen=True, kw_only=True):
    """A device's budget, lowered for a while. Times are seconds since the epoch."""

    device: str
    to_w: Watts
    from_w: Watts | None = None  # where its ramp begins
    starts_at: Seconds
    ramp_s: Seconds = 0
    ends_at: Seconds | None = None
    set_by: str = ""
    is_immediate: bool = False  # It began when it was requested, even on a host whose clock is behind.
    # The device's nodes and full budget, by which it is recognised after it has been renamed.
    node_digest: str = ""
    full_w: Watts = 0

    def has_begun(self, now: float) -> bool:
        return self.is_immediate or self.starts_at <= now

    def is_in_force(self, now: float) -> bool:
        return self.has_begun(now) and (self.ends_at is None or now < self.ends_at)

    def matched_to(self, tree: PowerTree) -> list["Curtailment"]:
        """A copy for its device, and for any that now has that one's nodes. With neither, it stays unchanged."""
        digests = tree.node_digests
        names = [self.device] if self.device in digests else []
        if self.node_digest and digests.get(self.device) != self.node_digest:
            same_nodes = [name for name, digest in digests.items() if digest == self.node_digest]
            names += [name for name in same_nodes if tree.devices[name].budget == self.full_w]
            names = names or same_nodes
        return [
            msgspec.structs.replace(self, device=name, node_digest=digests[name], full_w=tree.devices[name].budget)
            for name in names
        ] or [self]


class Curtailments(Struct, frozen=True):
    """All curtailments. Agents keep a copy, so that a dimmerd that lost its own gets the newest back."""

    revision: Seconds = 0
    curtailments: tuple[Curtailment, ...] = ()

    def matched_to(self, tree: PowerTree) -> "Curtailments":
        """The revision stays the same, since each host matches them against its own config."""
        placed = (placed for curtailment in self.curtailments for placed in curtailment.matched_to(tree))
        return Curtailments(self.revision, tuple(dict.fromkeys(placed)))

    def lowest_budgets_w(self, devices: Mapping[str, Device], now: float) -> dict[str, float]:
        """The budgets for safe caps: the lowest point of each ramp, since a cut-off node cannot follow a ramp."""
        lowest_w: dict[str, float] = {}
        for curtailment in self.curtailments:
            if curtailment.is_in_force(now) and curtailment.device in devices:
                device, is_ramping = curtailment.device, now < curtailment.starts_at + curtailment.ramp_s
                from_w = curtailment.from_w if curtailment.from_w and is_ramping else curtailment.to_w
                lowest_w[device] = min(from_w, curtailment.to_w, lowest_w.get(device, devices[device].budget))
        return lowest_w


# dimmerd keeps one for each GPU, and a garbage collection that walked them all would stall it.
class GpuReport(Struct, frozen=True, kw_only=True, array_like=True, gc=False):
    uuid: str
    job_ids: tuple[Count, ...]
    tier: TierName
    mode: ModeName
    obeys: bool  # False if it refuses or ignores limits, or cannot be read
    min_w: WholeWatts
    max_w: WholeWatts
    cap_w: WholeWatts  # the limit that it would have without dimmerd
    lease_w: WholeWatts  # the lease or safe cap in force
    limit_w: WholeWatts  # as read back from the GPU
    draw_w: Watts | None
    has_lease: bool = False
    het_ids: tuple[Count, ...] = ()  # for parts of heterogeneous jobs, their leaders' ids
    attempt: Count = 0  # the first job's restart count
    curve: str = ""  # the name of the curve that the config gives its jobs


class PowerReport(Struct, frozen=True, kw_only=True, gc=False, tag="report"):
    """From an agent to dimmerd: the state of its GPUs."""

    node: str
    sent_s: Finite  # on the node's monotonic clock
    gpus: tuple[GpuReport, ...]
    curtailments: Curtailments = field(default=Curtailments(), name="orders")
    has_primary: bool = False  # The node holds a lease from a dimmerd that is listed before the receiver.
    is_to_standby: bool = False  # The receiver is not the first dimmerd in the list.


class Lease(Struct, frozen=True, kw_only=True, tag="lease"):
    """dimmerd's reply to a report. It ends at `report_sent_s + lease_s` on the node's clock, so no delay extends it."""

    report_sent_s: Finite
    lease_s: Seconds
    limits_w: dict[str, int]  # by GPU UUID
    safe_cap_w: int
    curtailments: Curtailments = field(default=Curtailments(), name="orders")
    causes: dict[str, str] = {}  # by GPU UUID, the device that holds it below its job's cap


def crash_lead_s(*, is_probed: bool) -> float:
    """How long before a finding's time its fault can crash a job. The kernel logs late, and a probe notices later."""
    return 5.0 if is_probed else 1.0


class Finding(Struct, frozen=True, kw_only=True, tag="finding"):
    """From an agent to the watchdog: a fault on the node, with the mildest action that deals with it."""

    node: str
    time: Seconds
    code: str  # such as "xid79"
    meaning: str  # such as "off the bus"
    action: Action
    evidence: str
    remedy: str = ""
    is_node_wide: bool = False
    gpu_index: int | None = None
    gpu_uuid: str | None = None
    gpu_serial: str | None = None
    pci: str | None = None
    attempts: dict[int, int] = {}  # the jobs on that GPU: raw id to restart count
    node_attempts: dict[int, int] = {}  # likewise, the jobs on any of the node's GPUs
    ended_jobs: tuple[int, ...] = ()  # the raw ids of those whose script had ended, though Slurm may not know
    time_s: Finite | None = None  # `time` on the node's monotonic clock
    unread_s: Seconds = 0  # how long its line had been in the log, as when the agent was down
    count: int = 1  # log lines so far; a storm's finding is sent again with the same id and a higher count
    id: str = field(default_factory=new_id)
    check: str = KERNEL_LOG  # its name in `[checks]`
    subject: str = ""  # the port, mount or command, where that is not a GPU
    advice: str = ""  # what on-call should do, in a sentence or two
    boot_id: str = ""
    # A probe sees it for as long as it lasts, and lists its key in each heartbeat.
    is_persistent: bool = field(default=False, name="is_standing")

    @property
    def key(self) -> str:
        """The same for every finding of one fault in one place."""
        return f"{self.code} {self.subject or self.pci or ''}".strip()


# A node's hardware, as counts that only a fault lowers, under keys like "nvlinks 0000:18:00".
# Its baseline is the inventory with the highest counts seen.
Inventory = dict[str, int]


class Endpoint(Struct, frozen=True, array_like=True, gc=False):
    """A port by which to tell whether a host can be reached."""

    name: str
    hosts: tuple[str, ...]  # names or addresses, of which the first that resolves counts
    port: Annotated[int, Meta(ge=0, le=65_535)]


class IsolationPromise(Struct, frozen=True, array_like=True, gc=False):
    """An agent's promise to suspend its jobs if it can reach neither this watchdog's host nor most of these peers."""

    watchdog: str
    peers: tuple[str, ...]

    @property
    def majority(self) -> int:
        return len(self.peers) // 2 + 1


class PastRun(Struct, frozen=True, array_like=True, gc=False):
    """A run that has released its GPUs. It may have ended before the watchdog learned of their fault."""

    job_id: int
    attempt: int
    gpu_indices: tuple[int, ...]
    ended_s: Finite  # on the node's monotonic clock


class Heartbeat(Struct, frozen=True, kw_only=True, gc=False, tag="pulse"):
    """From an agent to the watchdog: every `pulse_s`, and at once when anything in it changes."""

    node: str
    boot_id: str
    faults: tuple[str, ...] = ()  # the keys of the lasting faults that call for a drain, in enforced checks
    is_checked: bool = False  # Every enforced check has run against the baseline, so no faults means healthy.
    is_goodbye: bool = False  # The agent is stopping on purpose.
    gpu_uuids: tuple[str, ...] = ()
    reset_at: dict[str, Finite] = {}  # by UUID: when a GPU was last seen to be reset, in this boot
    reset_s: dict[str, Finite] = {}  # the same on the node's monotonic clock
    baseline: str = ""  # the revision that the agent holds
    shape: Inventory | None = None  # only while the agent holds no baseline, or has more than that
    runs: tuple[tuple[int, int, tuple[int, ...]], ...] = ()  # each job's raw id, restart count and GPUs' indices
    past_runs: tuple[PastRun, ...] = ()  # for as long as a finding can be acted on
    ended_runs: tuple[tuple[int, int], ...] = ()  # those whose batch script has ended here, though Slurm may not know
    cleared_jobs: tuple[int, ...] = ()  # of the last reply's `missed_jobs`, those that can start here as if new
    sequence: Count = field(default=0, name="ticket")  # The reply repeats it, which reveals a delayed reply.
    isolation_promise: IsolationPromise | None = field(default=None, name="arming")
    unreachable: dict[str, bool] = {}  # by the keys of the reply's `suspects`, whether its probes have failed


class HeartbeatReply(Struct, frozen=True, kw_only=True, tag="briefing"):
    """The watchdog's reply to each heartbeat."""

    baseline: Inventory | None = None
    revision: str = ""  # the baseline's
    reset_uuids: tuple[str, ...] = ()
    reset_id: str = ""  # The request is repeated until the reset is reported; the agent acts on each id once.
    stranded: dict[int, float] = {}  # the jobs whose last run cannot end here: raw id to seconds since the requeue
    missed_jobs: tuple[int, ...] = ()  # the raw ids of the jobs whose run Slurm ended while this node was DOWN
    sequence: Count = field(default=0, name="ticket")
    was_silent: bool = False  # The watchdog had missed this node's heartbeats until now.
    watchdog: Endpoint | None = None  # None while the peers are unknown; the agent then keeps its current ones.
    peers: tuple[Endpoint, ...] = ()
    suspects: dict[str, Endpoint] = {}  # the silent nodes to probe, by a key that is new for each silence


class Diagnostics(Struct, frozen=True, kw_only=True, tag="dossier"):
    """The files that a vendor asks for. They are collected at the fault, since the node may soon be rebooted."""

    node: str
    time: Seconds
    files: dict[str, str]  # by plain file name; under 512 kB in all


class JobQuery(Struct, frozen=True, tag="job"):
    job: str


class EventsQuery(Struct, frozen=True, kw_only=True, tag="events"):
    nodes: str | None = None
    jobs: tuple[str, ...] | None = None
    since: float | None = None
    after_sequence: Count | None = None
    limit: int = 1000
    incident: Count | None = None
    last_incidents: Count | None = None  # only the events of this many of the newest incidents


class PageQuery(Struct, frozen=True, kw_only=True, tag="page"):
    """For reports. `scope` asks what the caller may see. The others ask for the page of rows that follows `after`."""

    of: Literal["scope", "stints", "marks"]
    since: float = 0
    until: float = 0
    after: tuple[float, Count] | None = None
    uids: tuple[int, ...] = ()
    accounts: tuple[str, ...] = ()


class PowerQuery(Struct, frozen=True, kw_only=True, tag="power"):
    """A page of dimmerd's per-minute records. Minutes count from the epoch, and `end` is excluded."""

    first: Count
    end: Count


class SeriesQuery(Struct, frozen=True, kw_only=True, tag="series"):
    """One device's per-minute records, for at most a day before `end`."""

    device: str
    first: Count
    end: Count


class LivenessQuery(Struct, frozen=True, tag="roll"):
    """When the recorder last had a message from each agent and daemon."""


class OverviewQuery(Struct, frozen=True, tag="overview"):
    """The cluster's state, for `status` and the web page."""


class AnonymousQuery(Struct, frozen=True, tag="as_anyone"):
    """Wraps a query, so that it is answered with only what every user may see, whoever sends it."""

    question: EventsQuery | SeriesQuery | OverviewQuery


class FailureRateQuery(Struct, frozen=True, tag="rate"):
    """How often jobs fail on this cluster."""


class FetchQuery(Struct, frozen=True, tag="fetch"):
    """Asks for the controller's config, and perhaps the cluster key."""

    with_key: bool = False
    public_key: bytes = b""  # to encrypt the response with, where MUNGE does not do that


class CurtailRequest(Struct, frozen=True, kw_only=True, tag="curtail"):
    """With no `to` and no `clear`, it only asks what is in force."""

    device: str | None = None
    to: str | None = None
    for_s: Seconds | None = None
    ramp_s: Seconds = 0
    clear: bool = False
    starts_at: Seconds | None = None


class PauseRequest(Struct, frozen=True, kw_only=True, tag="pause"):
    """For the recorder, or any watchdog."""

    verb: Literal["list", "pause", "unpause"] = "list"
    part: str | None = None  # None for all
    for_s: float | None = None
    reason: str = ""


class NodeQuery(Struct, frozen=True, kw_only=True, tag="node"):
    node: str
    with_evidence: bool = False


class ReleaseRequest(Struct, frozen=True, kw_only=True, tag="release"):
    node: str
    force: bool = False
    new_baseline: bool = False


class RestartRequest(Struct, frozen=True, kw_only=True, tag="restart"):
    """From a job that is about to requeue itself, and should restart without Slurm's usual delay."""

    job_id: Annotated[int, Meta(ge=1, lt=2**31)]  # Any other id would make squeue fail for all jobs.
    attempt: Count


class JobStateQuery(Struct, frozen=True, tag="standing"):
    """From a wrapped job, in place of its own squeue and sinfo."""

    job_id: Count
    attempt: Count
    max_age_s: Seconds
    others: tuple[Count, ...] = ()  # Which of these jobs of the same user's are over?


class RequeueRequest(Struct, frozen=True, tag="requeue"):
    """From a wrapped job, in place of its own `scontrol requeue`. It may be repeated, and to several daemons."""

    job_id: Count
    attempt: Count


class RpcResponse(Struct, frozen=True, kw_only=True, tag="answer"):
    """The response to any RPC request."""

    data: dict[str, Any] = {}
    error: str | None = None
    is_credential_refused: bool = field(default=False, name="is_unproven")  # Another credential may be tried.
    is_busy: bool = False  # Nothing was done, and the request may be repeated.


RelayRequest = JobStateQuery | RequeueRequest
_HistoryQuery = JobQuery | EventsQuery | PageQuery | PowerQuery | SeriesQuery | FailureRateQuery
RecorderRequest = _HistoryQuery | LivenessQuery | OverviewQuery | AnonymousQuery | FetchQuery | RunSummary
WatchdogRequest = RestartRequest | NodeQuery | ReleaseRequest | PauseRequest
RpcRequest = RecorderRequest | WatchdogRequest | RelayRequest | CurtailRequest
HealthMessage = Finding | Heartbeat | Diagnostics  # from an agent to the watchdog
_ToRecorder = Event | Usage | PowerMinute | Hello | DaemonStatus
Message = PowerReport | Lease | HealthMessage | HeartbeatReply | _ToRecorder | RpcRequest | RpcResponse


class WireError(SlurmPowerError):
    pass


def encode(message: Message) -> bytes:
    return bytes([VERSION]) + msgspec.msgpack.encode(message)


def decode(data: bytes, kind: Any) -> Any:
    """`kind` is a message class or a union of them."""
    if data[:1] != bytes([VERSION]):
        theirs = data[0] if data else "none"
        raise WireError(f"got a message of version {theirs}, but this host speaks {VERSION}; upgrade the older")
    try:
        return msgspec.msgpack.decode(data[1:], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        why = printable(str(error), 200)  # It may quote the message.
        raise WireError(f"got a message that cannot be read ({why}); compare the hosts' versions") from None
