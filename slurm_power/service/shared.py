"""Files in `[paths] shared`, which other hosts write too, and whose file system may hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from slurm_power.config.schema import Paths
from slurm_power.errors import SlurmPowerError
from slurm_power.files import STATE_VERSION, VersionedJson

T = TypeVar("T")

_TIMEOUT_S = 2.0
# A call to a hung mount cannot be cancelled, so no other is made in that folder until it returns.
_hung_threads: dict[Path, threading.Thread] = {}


class SharedFolderError(SlurmPowerError):
    pass


def pack(value: object) -> bytes:
    """Encode it as a StateFile would."""
    return msgspec.json.encode({"version": STATE_VERSION, "data": value})


def unpack(data: bytes, kind: type[T]) -> T | None:
    """None if it is damaged, or from a newer release. Unlike a StateFile, this leaves the file to its owner."""
    try:
        stored = msgspec.json.decode(data, type=VersionedJson)
        return msgspec.json.decode(stored.data, type=kind) if stored.version <= STATE_VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def run_with_timeout(folder: Path, work: Callable[[], T]) -> T:
    """Do work in the folder on another thread. After a timeout this raises, but the work may still happen later."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except OSError as error:
            path = error.filename or folder
            result.set_exception(SharedFolderError(f"cannot use {path}: {error.strerror}; check `[paths] shared`"))
        except Exception as error:
            result.set_exception(error)

    if not (folder in _hung_threads and _hung_threads[folder].is_alive()):
        thread = threading.Thread(target=run, name="shared", daemon=True)
        thread.start()
        thread.join(_TIMEOUT_S)
        if result.done():
            return result.result()
        _hung_threads[folder] = thread
    raise SharedFolderError(f"{folder} does not answer; check its mount and its file server")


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
