"""One save, from a snapshot to a published checkpoint, and the background thread that carries it out.

Each rank writes its part into the save's `.draft-*` folder, and leaves a receipt that lists its files. With all
receipts in, rank 0 writes the manifest and gives the folder its final name. A rank that fails leaves a `.failed-*`
file, so that the others stop waiting.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from slurm_power.job import api
from slurm_power.job.checkpoint import runs, storage
from slurm_power.job.checkpoint.storage import CheckpointError, Entry, SupersededError, describe_error, list_entries

log = logging.getLogger(__name__)

_RECEIPTS = ".receipts"
_TIMEOUT_AFTER_CRASH_S = 10
# It has the host's name, since a lock on a folder is not seen from other hosts, and some sites share TMPDIR.
_STAGING_PREFIX = f"slurm-power-snapshot-{socket.gethostname()}."

_unreported_errors: list[CheckpointError] = []


class PendingSave:
    """One rank's view of a save that is not published yet."""

    def __init__(self, context: runs.RankInRun, save: int, step: int) -> None:
        self._context, self._save, self._step = context, save, step
        self._name = f"run-{context.run:04}-save-{save:06}"
        self._published = context.folder / f"{self._name}-step-{step}"
        self.path = context.folder / f".draft-{self._name}"
        self.has_program_failed, self.done = False, threading.Event()
        self._error: CheckpointError | None = None

    def start(self, write: Callable[[], Iterable[Path]], owner: object) -> None:
        """The thread keeps `owner` alive, and with it the claim on the folder. Python waits for it at exit."""
        threading.Thread(target=self._run, args=(write, owner), name="slurm-power-checkpoint", daemon=False).start()

    def _run(self, write: Callable[[], Iterable[Path]], _owner: object) -> None:
        try:
            self._finish(write())
        except BaseException as error:  # Not even SystemExit may pass for success.
            self._error = self.abandon(error)
            _unreported_errors.append(self._error)
        finally:
            self.done.set()

    def join(self) -> CheckpointError | None:
        """The caller must raise the error or show it."""
        self.done.wait()
        if self._error in _unreported_errors:
            _unreported_errors.remove(self._error)
        return self._error

    def open(self) -> Path:
        self._check(list_entries(self._context.folder))
        (self.path / _RECEIPTS).mkdir(parents=True, exist_ok=True)
        return self.path

    def _finish(self, written: Iterable[Path]) -> None:
        """Sync what this rank wrote, leave its receipt, and return once the whole checkpoint is published."""
        context = self._context
        files = {str(path.relative_to(self.path)): path.stat().st_size for path in storage.sync_all(written)}
        sums = {name: api.checksum(self.path / name) for name in files}
        receipt = {"step": self._step, "files": files, "crc32": sums}
        storage.write_json(self.path / _RECEIPTS / str(context.rank), receipt)
        if context.rank:
            if not any(entry.path == self._published for found in self._polls() for entry in found):
                raise CheckpointError("rank 0 did not publish in time; save on every rank, or raise patience_s")
            return
        self._await_receipts()
        self._publish()
        try:
            runs.prune(context, self._save)
        except OSError as error:
            log.warning("slurm-power: %s: old checkpoints were not removed: %s", context.folder, describe_error(error))

    def abandon(self, error: BaseException) -> CheckpointError:
        """Let the other ranks know, free the space, and return the error to raise in the program."""
        context, why = self._context, f"rank {self._context.rank}: {describe_error(error)}"
        try:
            # This rank's error may be a mere result of another's, or of a later run's sweep.
            self._check(list_entries(context.folder))
        except SupersededError as superseded:
            return superseded
        except CheckpointError as first:
            why = str(first)
        except OSError:
            pass
        else:
            self._publish_failure(why)
        if context.rank == 0:
            with contextlib.suppress(OSError):
                storage.move_to_trash(self.path)
                storage.empty_trash(context.folder)
        failure = CheckpointError(f"{context.folder}: step {self._step} was not saved: {why}")
        failure.__cause__ = error
        return failure

    def _publish_failure(self, why: str) -> None:
        """They read the note as soon as it has its name. If this rank is killed first, its draft is swept like any."""
        name = f"{self._name}-rank-{self._context.rank}"
        temporary, note = self._context.folder / f".draft-{name}", self._context.folder / f".failed-{name}"
        try:
            temporary.write_bytes(why.encode(errors="replace"))
            storage.rename(temporary, note)
        except OSError:
            with contextlib.suppress(OSError):
                temporary.unlink()
            with contextlib.suppress(OSError):  # Even a full disk usually takes the empty file, whose name is enough.
                note.touch()

    def _check(self, found: list[Entry]) -> None:
        """Raise if a later run has taken the folder, or another rank has failed this save."""
        runs.check_is_latest(self._context.folder, self._context.run, found)
        for entry in found:
            if entry[:3] == (self._context.run, self._save, "failed"):
                rank = entry.path.name.rpartition("-")[2]
                why = entry.path.read_bytes().decode(errors="replace")
                raise CheckpointError(why or f"rank {rank} failed; see its output, and check for a full disk")

    def _polls(self) -> Iterator[list[Entry]]:
        """Yield what is in the folder at intervals, for as long as this save may still succeed."""
        for waited_s in storage.polls(self._context.patience_s):
            yield (found := list_entries(self._context.folder))
            self._check(found)
            # A rank that has crashed must end soon: the others may be waiting for it in a collective, not saving.
            has_crashed = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
            if (has_crashed or self.has_program_failed) and waited_s > _TIMEOUT_AFTER_CRASH_S:
                return

    def _await_receipts(self) -> None:
        missing = {str(rank) for rank in range(self._context.ranks)}
        for _ in self._polls():
            missing -= set(os.listdir(self.path / _RECEIPTS))
            if not missing:
                return
        late = f"{len(missing)} parts did not come in time, first that of rank {min(map(int, missing))}"
        raise CheckpointError(f"{late}; save on every rank, into shared storage, or raise patience_s")

    def _publish(self) -> None:
        folder, files, sums = self._context.folder, {}, {}
        for rank in range(self._context.ranks):
            receipt = storage.read_json(self.path / _RECEIPTS / str(rank))
            if receipt["step"] != self._step:
                raise CheckpointError(f"rank {rank} saved step {receipt['step']}; save at the same step on every rank")
            files.update(receipt["files"])
            sums.update(receipt["crc32"])
        if not files:  # It would become the latest, and push out those that can be loaded.
            raise CheckpointError("no rank wrote a file; write into the folder that the function is given")
        shutil.rmtree(self.path / _RECEIPTS, ignore_errors=True)
        header = {"version": api.CHECKPOINT_VERSION, "step": self._step, "ranks": self._context.ranks}
        storage.write_json(self.path / api.MANIFEST, {**header, "files": files, "crc32": sums})
        storage.sync(self.path)
        # A slow rank can make a swept draft again, half empty, but nothing makes `ready` again. So a later run either
        # shows in the check, or takes `ready` away before it chooses its checkpoint, or finds this one published.
        ready = folder / f".ready-{self._name}"
        storage.rename(self.path, ready)
        self._check(list_entries(folder))
        storage.rename(ready, self._published)
        storage.sync(folder)


def _fail_at_exit() -> None:
    """A program whose last save failed must not end with status 0, and only `_exit` can change that now."""
    if _unreported_errors:
        print(*(f"slurm-power: {error}" for error in _unreported_errors), sep="\n", file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


atexit.register(_fail_at_exit)
os.register_at_fork(after_in_child=_unreported_errors.clear)


class StagingFolder:
    """A snapshot on local disk. A lock shows that it is in use, so that the next process can remove a killed one's."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        for path in parent.glob(f"{_STAGING_PREFIX}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                if os.fstat(descriptor).st_uid == os.getuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
        fresh = Path(tempfile.mkdtemp(prefix=f".{_STAGING_PREFIX}", dir=parent))
        self._lock = os.open(fresh, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Where nothing can be locked, nothing is swept either.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.path = fresh.rename(fresh.with_name(fresh.name[1:]))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def copy_into(source: Path, target: Path) -> None:
    """Unlike `shutil.copytree` it stops at the first error, and copies no modes, which some mounts refuse."""
    for path in source.iterdir():
        if path.is_dir():
            (target / path.name).mkdir()
            copy_into(path, target / path.name)
        else:
            shutil.copyfile(path, target / path.name)
