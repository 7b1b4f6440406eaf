"""The status that dimmerd and the watchdog keep sending to the recorder. Each message replaces its sender's last.

Times are seconds since the epoch. Lists come worst first, so that shortening one drops what matters least.
"""

import math
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

_MAX_BYTES = 1_000_000  # A socket takes 2**20.


class DeviceRow(Struct, frozen=True, array_like=True, gc=False):
    name: str
    effective_w: float
    draw_w: float  # NaN until its meter's first reading, as is `load`
    load: float
    rating: str | None
    is_estimate: bool
    cap_w: float = math.nan  # the mean limit of the GPUs under it that have jobs


class DimmedJobRow(Struct, frozen=True, array_like=True, gc=False):
    job_id: int
    gpus: int
    cap_w: int
    limit_w: int
    device: str | None
    since: float
    is_observed: bool


class CurtailmentRow(Struct, frozen=True, array_like=True):
    device: str
    to_w: float
    starts_at: float
    ends_at: float | None
    set_by: str
    is_lost: bool = False  # The config has neither its device nor another with that one's nodes.


def lost_curtailment(device: str) -> tuple[str, str]:
    """What is wrong and the next step, in the same words on every screen."""
    return (
        f"{device}'s curtailment does not hold, since the config has no device with its name or its nodes",
        f"put {device} back, or curtail what replaces it and run `slurm-power curtail {device} --clear`",
    )


class IncidentRow(Struct, frozen=True, array_like=True, gc=False):
    event: int
    node: str
    since: float
    code: str
    summary: str
    drain: str
    jobs: dict[str, int]
    next: str
    returns_at: float | None
    is_kept_out: bool


class RecoveryRow(Struct, frozen=True, array_like=True, gc=False):
    event: int
    job_id: int
    job: str
    uid: int
    node: str
    cause: str
    since: float
    stage: str
    is_stuck: bool
    why: str = ""  # why the job is left alone or held
    next: str = ""


class _Status(Struct, frozen=True, kw_only=True):
    host: str
    is_standby: bool = False
    left_out: dict[str, int] = {}  # by list, how many rows `cut_to_fit` has dropped
    version: Literal[1] = 1


class PowerStatus(_Status, frozen=True, kw_only=True, tag="power_bulletin"):
    devices: list[DeviceRow] = []
    dimmed: list[DimmedJobRow] = []
    short: list[str] = []  # the devices for which the floors are not enough
    lost_meters: list[tuple[str, str]] = []  # the device, and why
    held: list[str] = []  # nodes
    curtailments: list[CurtailmentRow] = []


class HealthStatus(_Status, frozen=True, kw_only=True, tag="health_bulletin"):
    incidents: list[IncidentRow] = []
    recoveries: list[RecoveryRow] = []
    observed: list[tuple[str, str]] = []  # a node, and the code of a lasting fault there that is only observed
    silent: list[str] = []  # the nodes whose agents have stopped their heartbeats
    brakes: tuple[Literal["drains", "dead_nodes"], ...] = ()


DaemonStatus = PowerStatus | HealthStatus
S = TypeVar("S", PowerStatus, HealthStatus)


def cut_to_fit(status: S) -> S:
    """Halve its largest list until it fits in a message."""
    while len(msgspec.msgpack.encode(status)) > _MAX_BYTES:
        lists = {name: rows for name, rows in msgspec.structs.asdict(status).items() if isinstance(rows, list)}
        name, rows = max(lists.items(), key=lambda item: len(msgspec.msgpack.encode(item[1])))
        kept = rows[: len(rows) // 2]
        left_out = status.left_out | {name: status.left_out.get(name, 0) + len(rows) - len(kept)}
        status = msgspec.structs.replace(status, left_out=left_out, **{name: kept})
    return status
