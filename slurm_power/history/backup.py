"""Makes a verified copy of the history as it was at one moment, while the recorder goes on writing."""

import errno
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, locked

_PREFIX = ".slurm-power-backup-"
_STEP_PAGES = 4096
_SPARE_BYTES = 100 * 10**6  # The recorder may be on the same disk.


def _verified_copy(history: Path, draft: Path, show_progress: Callable[[float], None]) -> dict[str, int]:
    uri = f"{history.absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as source, closing(sqlite3.connect(draft)) as copy:
        # One transaction holds one view. Without it, each write of the recorder's would start the copy again.
        source.execute("BEGIN")
        source.execute("SELECT count(*) FROM events WHERE 0").fetchall()
        copy.execute("PRAGMA journal_mode=OFF")
        source.backup(copy, pages=_STEP_PAGES, progress=lambda _, left, total: show_progress(1 - left / total))
        copy.execute("PRAGMA journal_mode=DELETE")  # so that it is one file, even when it is read
    with closing(sqlite3.connect(draft)) as copy:
        copy.set_progress_handler(lambda: None, 100_000)  # Python sees a signal only while it runs.
        if (result := copy.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(result)
        counts = copy.execute("SELECT (SELECT count(*) FROM events), count(DISTINCT job_id) FROM usage").fetchone()
    return {"events": counts[0], "jobs": counts[1], "size_bytes": draft.stat().st_size}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(draft: Path, target: Path) -> None:
    """Unlike a rename, a link fails if the name has been taken meanwhile."""
    _sync(draft)
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP):
            raise
        target.touch(0o600, exist_ok=False)  # This file system has no links.
        draft.replace(target)
    _sync(target.parent)


def _check_paths(history: Path, target: Path) -> None:
    try:
        size = history.stat().st_size
    except PermissionError:
        raise SlurmPowerError(f"cannot read {history}; run this as root") from None
    except FileNotFoundError:
        raise SlurmPowerError(f"there is no history at {history}; run this on the recorder's host") from None
    if os.path.lexists(target):
        raise SlurmPowerError(f"{target} exists, and a backup overwrites nothing; name a new file, or a folder")
    if (free := shutil.disk_usage(target.parent).free) < size + _SPARE_BYTES:
        needed_mb = (size + _SPARE_BYTES) // 10**6
        raise SlurmPowerError(f"{target.parent} has {free // 10**6:,} MB free; choose a disk with {needed_mb:,} MB")


def back_up(history: Path, target: Path, show_progress: Callable[[float], None] = lambda _: None) -> dict[str, int]:
    """`target` appears only once it is whole and verified. `show_progress` is given the share that is copied."""
    # A backup that was killed leaves its draft. A running one locks its folder before it makes its draft.
    for draft in target.parent.glob(f"{_PREFIX}*/unfinished"):
        with suppress(LockBusyError, OSError):
            if draft.parent.lstat().st_uid == os.geteuid():
                with locked(draft.with_name("lock"), timeout_s=0):
                    shutil.rmtree(draft.parent)
    _check_paths(history, target)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=target.parent) as folder, ExitStack() as stack:
        with suppress(OSError):  # Where nothing can be locked, nothing is taken for abandoned.
            stack.enter_context(locked(Path(folder) / "lock", timeout_s=1))
        draft = Path(folder) / "unfinished"
        draft.touch(0o600)
        try:
            counts = _verified_copy(history, draft, show_progress)
        except sqlite3.Error as error:
            if error.args == ("interrupted",):
                raise KeyboardInterrupt from None
            raise SlurmPowerError(
                f"cannot back up {history} to {target}: {error}; no backup was written. Check both disks, "
                "and keep your older backups, since the history may be damaged"
            ) from None
        _publish(draft, target)
    return counts
