"""What a node remembers of its jobs and limits. The agent and the hooks share these files, under one lock."""

from collections.abc import Iterable

from msgspec import Struct, field

from slurm_power.config.types import TierName
from slurm_power.gpu.records import Gpu
from slurm_power.history.records import LimitSpan, Usage
from slurm_power.wire.messages import Curtailments, PastRun


class Claim(Struct, kw_only=True):
    """A job's hold on some of the node's GPUs."""

    usage: Usage
    het_id: int | None = None
    partition: str = ""
    account: str = ""
    qos: str | None = None  # None until known: Slurm 22.05 does not tell the prolog
    # The job options (config/job_options.py), unchecked: they can be forged, so the filter may never have seen them.
    asked_power: str | None = None
    asked_tier: str | None = None
    # Kept as Slurm gave them, since NVML may not be answering when the job starts.
    positions: str = ""
    visible_devices: str = ""
    slurm_conf: str = ""
    tier: TierName = "normal"
    in_force: LimitSpan | None = None

    def gpu_indices(self, gpus: Iterable[Gpu]) -> tuple[int, ...]:
        return tuple(gpu.index for gpu in gpus if gpu.uuid in self.usage.gpus)


class HeldLease(Struct):
    limits_w: dict[str, int]
    expires_s: float  # on the monotonic clock, which all processes of one boot share
    lease_s: float
    causes: dict[str, str] = {}


class BootState(Struct, kw_only=True):
    """True for one boot, so it lives in the run folder and is written every cycle while a job runs."""

    boot_id: str = ""
    claims: dict[int, Claim] = {}
    past_runs: list[PastRun] = []
    leases: dict[str, HeldLease] = {}  # by dimmerd's host
    known_gpus: list[Gpu] = field(default_factory=list, name="inventory")  # without readings; vanished ones stay
    counters_j: dict[str, float] = {}  # each GPU's energy counter,
    counted_s: float = field(default=0, name="tallied_s")  # and when the jobs' usage was last brought up to date
    # A copy, since a hook that could not write NodeState takes its memory with it when it ends.
    original_limits_w: dict[str, int] = field(default_factory=dict, name="baselines_w")
    read_w: dict[str, int] = {}  # the last limits read, since a GPU that needs a reset may give none
    written_w: dict[str, int] = {}  # the limits that we set and saw hold
    over_limit_s: dict[str, tuple[float, float]] = {}  # when a GPU was first and last seen well above its limit
    problems: set[str] = field(default_factory=set, name="troubles")  # already reported, so that each makes one event


class NodeState(Struct, kw_only=True):
    """What must outlive the run folder. It is written only when it changes, and then synced."""

    boot_id: str = ""
    # By UUID, the limit that the site had set before we took the GPU over.
    original_limits_w: dict[str, int] = field(default_factory=dict, name="baselines_w")
    safe_cap_w: int | None = None  # from dimmerd, with its curtailments counted
    curtailments: Curtailments = field(default=Curtailments(), name="orders")
