"""Each pending job's position in the queue. The prioritizer writes the file, and the recorder reads it for `job`."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from slurm_power.config.schema import Paths

SiteFactorSetter = Literal["prioritizer", "another", "observe", "off", "paused"]


class QueuePosition(Struct, frozen=True, kw_only=True, array_like=True):
    """Only a job that is eligible to run has one."""

    pool: int  # an index into `QueuePositions.pools`
    place: int  # by Slurm's priority, from 1
    policy_place: int  # by the policy's score alone
    priority: int
    site_factor: int
    set_by: SiteFactorSetter
    gpus: int
    predicted_s: int
    predicted_from: str
    waited_s: int
    backlog_s: int


class PendingJob(Struct, frozen=True, kw_only=True, array_like=True):
    labels: tuple[str, ...]  # every id by which users may name it
    tasks: tuple[tuple[int, int, int], ...]  # the ranges of an array's tasks that share this record
    uid: int
    reason: str
    time_limit_s: int | None
    place: QueuePosition | None


class PoolQueue(Struct, frozen=True, kw_only=True):
    partitions: tuple[str, ...]
    jobs: int


class QueuePositions(Struct, frozen=True, kw_only=True):
    """The prioritizer writes this file, and the recorder reads it for `job`."""

    time: float
    valid_until: float
    policy: str
    rule: str
    strength: int
    pools: list[PoolQueue]
    jobs: list[PendingJob]


def queue_positions_path(paths: Paths) -> Path:
    return paths.shared_dir / "prioritizer/standings.json"
