"""A run's claim on the folder shows that the run is alive, so that a second opener cannot end a training."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
from pathlib import Path
from typing import NamedTuple

from slurm_power.job.checkpoint import disk
from slurm_power.job.checkpoint.errors import SupersededError
from slurm_power.job.checkpoint.launch import Launch

log = logging.getLogger(__name__)

RECORD = "run.json"
_ENDED = "ended"
_HEARTBEAT_S = 5.0
_SILENT_S = 30.0
_LONGEST_WAIT_S = 60.0  # A job that is being ended has 30 s, by Slurm's default KillWait.


class Claim(NamedTuple):
    launch: Launch
    heartbeat_at: float  # by the storage's clock


def read_claim(path: Path) -> Claim | None:
    try:
        with open(path / RECORD, "rb") as file:  # Opening a file makes NFS ask for its time anew.
            return Claim(Launch(**json.load(file)["launch"]), os.fstat(file.fileno()).st_mtime)
    except (OSError, ValueError, KeyError, TypeError):
        return None


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self._path, self._pid, self._has_ended = path, os.getpid(), threading.Event()
        threading.Thread(target=self._beat, name="slurm-power-claim", daemon=True).start()

    def _beat(self) -> None:
        while not self._has_ended.is_set():
            try:
                os.utime(self._path / RECORD)
            except FileNotFoundError:  # A later run has the folder.
                return
            except OSError:
                pass
            self._has_ended.wait(_HEARTBEAT_S)

    def end(self) -> None:
        self._has_ended.set()
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                (self._path / _ENDED).touch()


def await_turn(bid: Path, path: Path, patience_s: float, *, has_saved: bool) -> None:
    """Return once the run with the claim at `path` has ended, is silent, or must give way to the one that bids."""
    ours, theirs = read_claim(bid), read_claim(path)
    if not (ours and theirs) or _goes_first(ours.launch, theirs.launch, has_saved=has_saved):
        return
    # A count alone proves nothing, since a job may have inherited it from the job that submitted it.
    seems_superseded = ours.launch.job == theirs.launch.job and ours.launch.restarts < theirs.launch.restarts
    heard_s, has_warned = min(0.0, theirs.heartbeat_at - ours.heartbeat_at), False
    for waited_s in disk.polls(min(_LONGEST_WAIT_S, patience_s / 2)):
        latest = read_claim(path)
        if not latest or (path / _ENDED).exists() or latest.launch.has_died():
            return
        if latest.heartbeat_at != theirs.heartbeat_at:
            theirs, heard_s = latest, waited_s
            if seems_superseded:
                break
        if waited_s - heard_s > _SILENT_S:
            return
        if not has_warned:
            has_warned = True
            log.warning("slurm-power: %s: waiting to see whether %s has ended", path.parent, theirs.launch.describe())
    raise SupersededError(
        f"{path.parent} is in use by {theirs.launch.describe()}; end that first, or give each training its own "
        "folder; to only read, call slurm_power.job.api.latest_checkpoint"
    )


def _goes_first(ours: Launch, theirs: Launch, *, has_saved: bool) -> bool:
    if ours == theirs:
        return True  # A notebook's cell has been run again.
    if ours.job == theirs.job:
        return ours.restarts > theirs.restarts
    # What opened the folder while a training waited for its restart, and has saved nothing, may only be reading.
    return ours.restarts > 0 and not has_saved
