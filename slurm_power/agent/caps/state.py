"""What a node remembers. The agent and the hooks share these files, under one lock."""

from msgspec import Struct

from slurm_power.config.types import TierName
from slurm_power.gpu.records import Gpu
from slurm_power.history.records import Span, Usage
from slurm_power.wire.messages import Curtailments, PastRun


class Claim(Struct, kw_only=True):
    """A job's hold on some of the node's GPUs."""

    usage: Usage
    het_id: int | None = None
    partition: str = ""
    account: str = ""
    qos: str | None = None  # None until known: Slurm 22.05 does not tell the prolog
    # The user's own text, unchecked: the option can be forged, so the filter may never have seen it.
    asked_power: str | None = None
    asked_tier: str | None = None
    # Kept as Slurm gave them, since NVML may not be answering when the job starts.
    positions: str = ""
    visible_devices: str = ""
    slurm_conf: str = ""
    tier: TierName = "normal"
    in_force: Span | None = None


class HeldLease(Struct):
    limits_w: dict[str, int]
    expires_s: float  # on the monotonic clock, which all processes of one boot share
    lease_s: float
    causes: dict[str, str] = {}


class Ledger(Struct, kw_only=True):
    """True for one boot, so it lives in the run folder and is written every cycle while a job runs."""

    boot_id: str = ""
    claims: dict[int, Claim] = {}
    past_runs: list[PastRun] = []
    leases: dict[str, HeldLease] = {}  # by dimmerd's host
    inventory: list[Gpu] = []
    counters_j: dict[str, float] = {}
    tallied_s: float = 0
    # A copy, since a hook that could not write Standing takes its memory with it when it ends.
    baselines_w: dict[str, int] = {}
    read_w: dict[str, int] = {}  # the last limits read, since a GPU that needs a reset may give none
    written_w: dict[str, int] = {}  # the limits that we set and saw hold
    over_limit_s: dict[str, tuple[float, float]] = {}  # when a GPU was first and last seen well above its limit
    troubles: set[str] = set()  # those already reported, so that each makes one event


class NodeState(Struct, kw_only=True):
    """What must outlive the run folder. It is written only when it changes, and then synced."""

    boot_id: str = ""
    baselines_w: dict[str, int] = {}  # by UUID, the limit that the site had set before we took the GPU over
    safe_cap_w: int | None = None  # from dimmerd, with its curtailments counted
    orders: Curtailments = Curtailments()
