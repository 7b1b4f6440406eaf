"""The overview of the cluster: what `status --json` prints, and what `top` and `web` draw.

Times are seconds since the epoch. None means unknown, never zero. A job's name and a reason are other people's
text, as they wrote it: escape them wherever they are shown. A class that extends a type of wire/status.py has that
type's keys too.
"""

from typing import Literal

from msgspec import Struct

from slurm_power.history.alerts import Severity
from slurm_power.wire.status import CurtailmentRow, DimmedJobRow, IncidentRow

NODES_EVERY_S = 5.0  # Slurm is asked this often while somebody looks.
# short: over its target with every job at its floor. limiting: jobs are dimmed for it. unknown: no fresh figure.
DeviceLevel = Literal["short", "over", "limiting", "near", "ok", "unknown"]
MeterState = Literal["ok", "lost", "none", "unknown"]
# Worst first. faulty: it has a fault, and is still in service. drained: by us. out: drained by somebody else.
# silent: its agent has gone quiet. held: no power for a new job. unwatched: no agent ever reported there.
Health = Literal["faulty", "down", "drained", "silent", "out", "held", "unknown", "unwatched", "asleep", "ok"]
# awaited: the recorder has just started. absent: it never reported. off: by the config.
DaemonState = Literal["up", "standby", "silent", "awaited", "absent", "off"]
Hidden = Literal["jobs", "nodes", "events"]


class Problem(Struct, frozen=True):
    """Similar problems are folded into one. The three sentences hold no control characters."""

    severity: Severity
    kind: str
    what: str
    done: str = ""  # by slurm-power, so far
    next: str = ""  # for a person
    since: float | None = None
    nodes: str = ""  # a hostlist
    events: tuple[int, ...] = ()  # the incidents' numbers


class Freshness(Struct, frozen=True, kw_only=True):
    """The age of one source's data. Stale data is still listed, and must be shown as old."""

    age_s: float | None = None  # None if it has sent nothing since the recorder started
    is_stale: bool = True
    error: str | None = None  # why it cannot be asked


class DeviceView(Struct, frozen=True, kw_only=True):
    name: str
    parent: str | None
    budget_w: float  # by the config
    effective_w: float  # under any curtailment
    draw_w: float | None  # with redundant feeds, as it would be with the other feed lost
    load: float | None  # draw over effective budget, or a phase's if that is higher; 1 is full
    rating: str | None  # the one that `load` is of, such as "rpp1 L2", where that is not the device's plain watts
    is_estimate: bool
    meter: MeterState
    meter_trouble: str | None = None
    level: DeviceLevel
    cap_w: float | None = None  # the mean limit of the GPUs under it that have jobs


class DimmedJob(DimmedJobRow, frozen=True, kw_only=True, array_like=False):
    """`job_id` is Slurm's raw id, `cap_w` is the job's own cap, and `limit_w` is dimmerd's.

    `device` is None if one of its nodes is silent, or it is only climbing from its first lease. `is_observed` means
    that it only would be dimmed, in observe mode.
    """

    job: str  # as squeue shows it
    name: str | None  # None until Slurm has been asked
    user: str | None


class IncidentView(IncidentRow, frozen=True, kw_only=True, array_like=False):
    """`drain` is due, ours, theirs, or withheld by a pause or a brake. `jobs` counts the jobs by their outcome.

    `next` is a command. `returns_at` is set during probation. `is_kept_out` means that the node has failed too often
    to return by itself.
    """

    returns_by_itself: bool = True  # once it is repaired


class RecoveryView(Struct, frozen=True, kw_only=True):
    """Unlike the watchdog's own type, it has no uid."""

    event: int
    job_id: int
    job: str
    name: str | None
    user: str | None
    node: str
    cause: str
    since: float
    stage: str  # moving, requeued, held or stays
    is_stuck: bool
    why: str = ""  # it stays or is held
    next: str = ""


class OutOfService(Struct, frozen=True, kw_only=True):
    """Nodes that Slurm shows as drained or down with one reason, and that have no open incident."""

    nodes: str
    reason: str | None
    is_down: bool


class PauseView(Struct, frozen=True, kw_only=True):
    part: str
    set_by: str
    set_at: float
    ends_at: float | None
    reason: str
    summary: str


class CurtailmentView(CurtailmentRow, frozen=True, kw_only=True, array_like=False):
    is_in_force: bool


class DaemonView(Struct, frozen=True, kw_only=True):
    """Agents are in `Overview.nodes`."""

    part: str
    host: str | None
    state: DaemonState
    heard_at: float | None
    version: str | None


class WarningView(Struct, frozen=True, kw_only=True):
    """The last hour's events of one kind that no later event resolves, such as `cap_failed`."""

    kind: str
    count: int  # of the nodes or jobs that had one
    nodes: str
    time: float  # of the last, as are the node and the summary
    node: str | None = None
    summary: str


class Overview(Struct, frozen=True, kw_only=True):
    time: float
    mode: str
    problems: list[Problem] = []  # worst first
    power: Freshness = Freshness()  # dimmerd: devices, dimmed, curtailments
    health: Freshness = Freshness()  # the watchdog: incidents, recoveries
    slurm: Freshness = Freshness()  # Slurm's states of the nodes
    devices: list[DeviceView] = []  # in the config's order
    dimmed: list[DimmedJob] = []  # those that lose the most watts first
    nodes: dict[Health, str] = {}  # hostlists, worst first; each node is in one
    node_counts: dict[Health, int] = {}
    incidents: list[IncidentView] = []  # newest first
    observed_faults: dict[str, str] = {}  # by node: the code of a lasting fault that observe mode leaves in service
    recoveries: list[RecoveryView] = []
    out_of_service: list[OutOfService] = []
    pauses: list[PauseView] = []
    curtailments: list[CurtailmentView] = []
    daemons: list[DaemonView] = []
    brakes: list[Literal["drains", "dead_nodes"]] = []
    warnings: list[WarningView] = []
    outdated_plugins: str = ""  # a hostlist: their Slurm is of another release than their SPANK plugin
    left_out: dict[str, int] = {}  # by list, how many more there are than fit
    hidden: list[Hidden] = []  # by PrivateData; "jobs" means other people's
    version: Literal[1] = 1
