"""A folder of checkpoints: the names in it, file operations that are safe on shared storage, and their errors.

Everything is a direct child of that folder. So a rename never crosses Lustre's metadata servers, and an NFS client
that has just renamed an entry has dropped its cached listing of the others. The operations need no locks and no hard
links, which many mounts lack.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slurm_power.errors import SlurmPowerError

_TRASH = ".trash-"
_NAME = re.compile(r"(?:\.(claim|draft|ready|failed)-)?run-(\d+)(?:-save-(\d+))?(?:-(step|rank)-\d+)?")
_FIRST_POLL_S, _LONGEST_POLL_S = 0.002, 0.5
_NEXT_STEPS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "free some space or quota, or lower keep"),
    **dict.fromkeys((errno.EACCES, errno.EROFS), "choose a folder that you may write to"),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "choose a folder, not a file"),
    errno.ENOMEM: "ask Slurm for memory for one more copy of the state",
}


class CheckpointError(SlurmPowerError):
    """A save or a load failed. Every checkpoint that was published before is intact."""


class SupersededError(CheckpointError):
    """Another run has the folder, so this one should end."""


def describe_error(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    # `torch.save` hides a full disk behind an error of its own that says only "unexpected pos".
    cause = error if isinstance(error, OSError) else error.__context__
    if isinstance(cause, OSError) and cause.errno:
        place = f" ({cause.filename})" if cause.filename else ""
        return f"{cause.strerror}{place}; {_NEXT_STEPS.get(cause.errno, 'check that storage')}"
    return f"{type(error).__name__}: {error}"


class Checkpoint(NamedTuple):
    path: Path
    step: int
    ranks: int

    def part(self, rank: int) -> Path:
        """The folder that this rank wrote."""
        return self.path / f"rank-{rank}"


class Entry(NamedTuple):
    """One of our names in the folder. Sorting puts the oldest first."""

    run: int
    save: int
    kind: str  # checkpoint, claim, draft, ready or failed
    path: Path


def list_entries(folder: Path) -> list[Entry]:
    """What is ours in the folder. Anything else in it is never touched."""
    return sorted(
        Entry(int(match[2]), int(match[3] or 0), match[1] or "checkpoint", folder / match[0])
        for match in map(_NAME.fullmatch, os.listdir(folder))
        if match and (match[1] or (match[3] and match[4] == "step"))
    )


def claim_name(run: int) -> str:
    return f".claim-run-{run:04}"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, since they change it on the server at once.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def sync_all(paths: Iterable[Path]) -> Iterator[Path]:
    """Sync these files and folders and all below them, and yield each file."""
    for path in paths:
        if path.is_dir():
            yield from sync_all(path.iterdir())
            sync(path)
        elif path.is_file():
            sync(path)
            yield path


def make_folder(path: Path) -> None:
    """Like `mkdir -p`, and what it makes survives a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def rename(old: Path, new: Path) -> None:
    try:
        os.rename(old, new)
    except FileNotFoundError:
        # NFS sends a rename again when the reply is lost, and then reports the failure of the second.
        if not new.exists():
            raise


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: object) -> None:
    """Readers see all of it or no file."""
    temporary = path.with_name(f"{path.name}.part")
    with open(temporary, "w") as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    rename(temporary, path)


def move_to_trash(path: Path) -> None:
    """Rename it before any of its content is removed, so that no half of it can be loaded or published."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(path, path.with_name(_TRASH + uuid.uuid4().hex))


def empty_trash(folder: Path) -> None:
    """What cannot go yet, such as a file that is open over NFS, goes the next time."""
    for path in folder.glob(_TRASH + "[0-9a-f]" * 32):
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):  # It may be a file or a link.
            path.unlink()


def polls(timeout_s: float) -> Iterator[float]:
    """Yield the time waited so far, at growing intervals, until the timeout."""
    start_s, pause_s = time.monotonic(), _FIRST_POLL_S
    while (waited_s := time.monotonic() - start_s) < timeout_s:
        yield waited_s
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.3, _LONGEST_POLL_S)
    yield waited_s
