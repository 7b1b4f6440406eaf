"""Runs take a folder in turn, and an earlier one can do a later one no harm.

A new run first makes its claim and then looks at the folder. A run that publishes or prunes first changes the folder
and then looks for a later claim. So at least one of the two sees the other.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from pathlib import Path

from slurm_power.job.checkpoint import disk
from slurm_power.job.checkpoint.claim import RECORD, await_turn, read_claim
from slurm_power.job.checkpoint.errors import SupersededError
from slurm_power.job.checkpoint.launch import this_launch
from slurm_power.job.checkpoint.layout import MANIFEST, VERSION, Entry, claim_name, entries


def begin_run(folder: Path, patience_s: float) -> int:
    """Return the new run's number. From then on, no earlier run can publish or prune."""
    disk.make_folder(folder)
    run = _claim(folder, patience_s)
    for entry in entries(folder):
        if entry.run < run and entry.kind != "checkpoint":
            disk.throw_away(entry.path)
    check_is_latest(folder, run, entries(folder))  # The number may be one whose claim a later run has swept away.
    return run


def check_is_latest(folder: Path, run: int, found: list[Entry]) -> None:
    if found and found[-1].run > run:
        claim = read_claim(folder / claim_name(found[-1].run))
        raise SupersededError(
            f"{folder}: run {found[-1].run}{f' ({claim.launch.describe()})' if claim else ''} has taken over from this "
            f"one, run {run}, which may save no more; end it, and give jobs that run at once a folder each"
        )


def prune(folder: Path, run: int, save: int, keep: int | None, resumed: tuple[int, int]) -> None:
    """After this save is published: remove all but the last `keep` checkpoints, and what failed saves left."""
    found = entries(folder)
    if found[-1].run > run:
        return  # That run may be loading any of them.
    older = [entry for entry in found if (entry.run, entry.save) < (run, save)]
    # Those that this run passed over are damaged. They neither count nor go until older ones do.
    published = [entry for entry in older if entry.kind == "checkpoint"]
    whole = [(entry.run, entry.save) for entry in published if entry.run == run or entry[:2] <= resumed]
    oldest_kept = [*whole, (run, save)][-keep:][0] if keep else (0, 0)
    spare = [entry for entry in published if entry[:2] < oldest_kept]
    leftovers = [entry for entry in older if entry.kind != "checkpoint" and (entry.kind, entry.run) != ("claim", run)]
    for entry in spare:
        _throw_away_unless_read(entry.path)
    for entry in leftovers:
        disk.throw_away(entry.path)
    disk.empty_trash(folder)


def _throw_away_unless_read(path: Path) -> None:
    """A reader holds a shared lock on the manifest. What it spares goes after a later save."""
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(open(path / MANIFEST, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:  # It is damaged, or this mount has no locks.
            pass
        disk.throw_away(path)


def _claim(folder: Path, patience_s: float) -> int:
    """Renaming a folder onto one that is not empty fails, so each number goes to one run."""
    bid = folder / f".bid-{uuid.uuid4().hex}"
    bid.mkdir()
    try:
        disk.write_json(bid / RECORD, {"version": VERSION, "launch": this_launch()._asdict()})
        while True:
            found = entries(folder)
            last = max((entry.run for entry in found), default=0)
            has_saved = any(entry.run == last and entry.save for entry in found)
            await_turn(bid, folder / claim_name(last), patience_s, has_saved=has_saved)
            if any(entry.run > last for entry in entries(folder)):
                continue  # Another has come first while this one waited.
            try:
                os.rename(bid, folder / claim_name(last + 1))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                    raise
            # Over NFS a rename can report a failure and still have happened.
            if bid.name not in os.listdir(folder):
                return last + 1
    finally:
        shutil.rmtree(bid, ignore_errors=True)
