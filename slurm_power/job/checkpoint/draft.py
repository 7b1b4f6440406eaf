"""One save, from its ranks' parts to its name. All of it runs in the background."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from slurm_power.job import api
from slurm_power.job.checkpoint import disk, runs
from slurm_power.job.checkpoint.errors import CheckpointError, SupersededError, reason
from slurm_power.job.checkpoint.layout import MANIFEST, VERSION, Entry, entries, save_name

log = logging.getLogger(__name__)

_RECEIPTS = ".receipts"
_PATIENCE_AFTER_CRASH_S = 10


class Seat(NamedTuple):
    """One rank's place in a run."""

    folder: Path
    run: int
    rank: int
    ranks: int
    keep: int | None
    patience_s: float
    resumed: tuple[int, int]  # the run and save that it resumed from


class Draft:
    def __init__(self, seat: Seat, save: int, step: int) -> None:
        self._seat, self._save, self._step = seat, save, step
        self._name = save_name(seat.run, save)
        self._published = seat.folder / f"{self._name}-step-{step}"
        self.path = seat.folder / f".draft-{self._name}"
        self.has_program_failed = False

    def open(self) -> Path:
        self._check(entries(self._seat.folder))
        (self.path / _RECEIPTS).mkdir(parents=True, exist_ok=True)
        return self.path

    def finish(self, written: Iterable[Path]) -> None:
        """Vouch for what this rank wrote, and return once the whole checkpoint is published."""
        seat = self._seat
        files = {str(path.relative_to(self.path)): path.stat().st_size for path in disk.sync_all(written)}
        sums = {name: api.checksum(self.path / name) for name in files}
        disk.write_json(self.path / _RECEIPTS / str(seat.rank), {"step": self._step, "files": files, "crc32": sums})
        if seat.rank:
            self._await_publication()
            return
        self._await_receipts()
        self._publish()
        try:
            runs.prune(seat.folder, seat.run, self._save, seat.keep, seat.resumed)
        except OSError as error:
            log.warning("slurm-power: %s: old checkpoints were not removed: %s", seat.folder, reason(error))

    def abandon(self, error: BaseException) -> CheckpointError:
        """Tell the other ranks, free the space, and return what to tell the program."""
        seat, why = self._seat, f"rank {self._seat.rank}: {reason(error)}"
        try:
            # This rank's error may be a mere result of another's, or of a later run's sweep.
            self._check(entries(seat.folder))
        except SupersededError as superseded:
            return superseded
        except CheckpointError as first:
            why = str(first)
        except OSError:
            pass
        else:
            self._tell_others(why)
        if seat.rank == 0:
            with contextlib.suppress(OSError):
                disk.throw_away(self.path)
                disk.empty_trash(seat.folder)
        failure = CheckpointError(f"{seat.folder}: step {self._step} was not saved: {why}")
        failure.__cause__ = error
        return failure

    def _tell_others(self, why: str) -> None:
        """They read the note as soon as it has its name. If this rank is killed first, its draft is swept like any."""
        name = f"{self._name}-rank-{self._seat.rank}"
        draft, note = self._seat.folder / f".draft-{name}", self._seat.folder / f".failed-{name}"
        try:
            draft.write_bytes(why.encode(errors="replace"))
            disk.rename(draft, note)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
            with contextlib.suppress(OSError):  # Even a full disk usually takes the empty file, whose name is enough.
                note.touch()

    def _check(self, found: list[Entry]) -> None:
        runs.check_is_latest(self._seat.folder, self._seat.run, found)
        for entry in found:
            if entry[:3] == (self._seat.run, self._save, "failed"):
                rank = entry.path.name.rpartition("-")[2]
                why = entry.path.read_bytes().decode(errors="replace")
                raise CheckpointError(why or f"rank {rank} failed; see its output, and check for a full disk")

    def _polls(self) -> Iterator[None]:
        for waited_s in disk.polls(self._seat.patience_s):
            yield
            # A rank that has crashed must end soon: the others may be waiting for it in a collective, not saving.
            has_crashed = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
            if (has_crashed or self.has_program_failed) and waited_s > _PATIENCE_AFTER_CRASH_S:
                return

    def _await_publication(self) -> None:
        for _ in self._polls():
            found = entries(self._seat.folder)
            if any(entry.path == self._published for entry in found):
                return
            self._check(found)
        raise CheckpointError("rank 0 did not publish in time; save on every rank, or raise patience_s")

    def _await_receipts(self) -> None:
        missing = {str(rank) for rank in range(self._seat.ranks)}
        for _ in self._polls():
            missing -= set(os.listdir(self.path / _RECEIPTS))
            if not missing:
                return
            self._check(entries(self._seat.folder))
        raise CheckpointError(
            f"{len(missing)} of {self._seat.ranks} parts did not come in time, first that of rank "
            f"{min(map(int, missing))}; save on every rank, into shared storage, or raise patience_s"
        )

    def _publish(self) -> None:
        folder, files, sums = self._seat.folder, {}, {}
        for rank in range(self._seat.ranks):
            receipt = json.loads((self.path / _RECEIPTS / str(rank)).read_bytes())
            if receipt["step"] != self._step:
                raise CheckpointError(f"rank {rank} saved step {receipt['step']}; save at the same step on every rank")
            files.update(receipt["files"])
            sums.update(receipt["crc32"])
        if not files:  # It would become the latest, and push out those that can be loaded.
            raise CheckpointError("no rank wrote a file; write into the folder that the function is given")
        shutil.rmtree(self.path / _RECEIPTS, ignore_errors=True)
        manifest = {"version": VERSION, "step": self._step, "ranks": self._seat.ranks, "files": files, "crc32": sums}
        disk.write_json(self.path / MANIFEST, manifest)
        disk.sync(self.path)
        # A slow rank can make a swept draft again, half empty, but nothing makes `ready` again. So a later run either
        # shows in the check, or takes `ready` away before it chooses its checkpoint, or finds this one published.
        ready = folder / f".ready-{self._name}"
        disk.rename(self.path, ready)
        self._check(entries(folder))
        disk.rename(ready, self._published)
        disk.sync(folder)
