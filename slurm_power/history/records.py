"""The records that agents and daemons send to the recorder. Their field names and tags are a stored format."""

import functools
import os
import pwd
import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

# The sources of a limit that hold a job below its own cap.
DIMMED_SOURCES = ("dimmer", "safe_cap")

# MessagePack carries NaN, infinity and 64 bits; JSON, SQLite and dates do not. A record that cannot be stored would
# come again for ever, and hold up all that come with it.
Count = Annotated[int, Meta(ge=0, le=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]
Finite = Annotated[float, Meta(ge=-1e18, le=1e18)]


def new_id() -> str:
    return os.urandom(12).hex()


@functools.cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


class Event(Struct, kw_only=True, tag="event"):
    """Something that happened. `id` lets a record arrive twice and count once."""

    kind: str
    summary: str
    node: str | None = None
    job_id: Count | None = None  # Slurm's raw id
    incident: Count | None = None  # the number in a drain reason, shared by all that followed from the fault
    details: dict[str, Any] = {}
    time: Seconds = field(default_factory=time.time)
    id: str = field(default_factory=new_id)
    revision: Count = 0  # A higher one replaces the stored event with its id, and sends no second notification.


class LimitSpan(Struct):
    """Time that a job's GPUs spent at one limit, and who set it."""

    watts: int
    source: str
    seconds: Finite = 0.0
    device: str | None = None  # the device whose budget made dimmerd set this limit
    watched_s: float = 0.0  # of `seconds`, those in which the GPUs' clocks were read
    bound_s: float = 0.0  # of those, the ones in which this limit held a GPU's clock down


class Throttling(Struct, array_like=True):
    """One GPU's clock during a job. A list when stored, since there is one for each GPU of each job."""

    index: int
    watched_s: float = 0.0
    busy_s: float = 0.0
    top_mhz: int = 0  # the highest clock, which tells GPU models apart
    # Sums over the busy time.
    mhz_s: int = 0
    limit_w_s: int = 0
    held_s: dict[str, float] = {}  # by power, setting, thermal, power_brake or hardware


class Usage(Struct, kw_only=True, tag="usage"):
    """One attempt of one job on one node, so far. A later `sequence` replaces an earlier one."""

    job_id: Count
    attempt: Count
    node: str
    uid: Count
    started_at: Seconds
    sequence: Count = 0
    seconds: Finite = 0.0
    has_ended: bool = False
    gpus: list[str] = []
    cap_w: int | None = None
    tier: str = "normal"
    mode: str = "enforce"
    energy_j: Finite | None = None
    energy_is_estimate: bool = False  # a GPU was shared, unreadable for a while, or its counter restarted
    limits: list[LimitSpan] = []
    account: str = ""
    paces: list[Throttling] = []  # one for each GPU

    @property
    def dimmed_s(self) -> float:
        """The time for which the job was held below its own cap."""
        return sum(span.seconds for span in self.limits if span.source in DIMMED_SOURCES)


# finished, failed (the program's own fault), time_limit, preempted, drain, hang, node_fault, or stopped (by a signal,
# as when Slurm cancels it or the watchdog requeues it). lost: it left no summary, so the next attempt sent this one.
Ending = Literal["finished", "failed", "time_limit", "preempted", "drain", "hang", "node_fault", "stopped", "lost"]


class RunSummary(Struct, frozen=True, kw_only=True, tag="run_summary"):
    """One attempt under `slurm-power run`, as the job itself reports it. None means that it was not reported.

    A script that wraps several commands has one for each, told apart by `started_at`.
    """

    job_id: Count  # Slurm's raw id
    attempt: Count
    started_at: Seconds  # of the command, since the epoch
    seconds: Seconds
    ending: Ending
    steps: Count | None = None  # done in this attempt, the lost ones included
    flops_per_step: Annotated[float, Meta(gt=0, le=1e30)] | None = None  # of all its GPUs together
    gpus: Annotated[int, Meta(ge=0, le=10**7)] | None = None
    startup_s: Seconds | None = None  # until the first step was done
    blocked_s: Seconds | None = None  # in saves
    lost_s: Seconds | None = None  # from the last save, or else the first step, until an end that was not clean
    version: Literal[1] = 1


class Hello(Struct, frozen=True, kw_only=True, tag="hello"):
    """The heartbeat that an agent or a daemon sends to the recorder. The recorder keeps only the newest, in memory."""

    part: str
    host: str
    version: str
    config: str  # a digest
    has_outdated_plugin: bool = False


class PowerMinute(Struct, frozen=True, kw_only=True, tag="power_minute"):
    """The power tree's draw in one minute, in the format of `slurm_power.history.power_packing`."""

    minute: Annotated[int, Meta(ge=0, le=2**31)]  # since the epoch
    names: bytes
    figures: bytes
    limits: bytes = b""
    version: Literal[1] = 1


Record = Event | Usage | PowerMinute


# Meta's RSC-1 cluster: 6.5 failures in 1,000 days of an eight-GPU node (arXiv 2410.21680).
DEFAULT_GPU_S_PER_FAILURE = 1000 * 8 * 86_400 / 6.5


def failure_rate_per_gpu_s(failures: int = 0, gpu_s: float = 0) -> float:
    """The default counts as one more failure and its time, so it dominates at first and fades as the history grows."""
    return (failures + 1) / (gpu_s + DEFAULT_GPU_S_PER_FAILURE)
