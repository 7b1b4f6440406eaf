"""The checkpointer for any program that can write its state into a folder, and the base that PyTorch's shares."""

from __future__ import annotations

import contextlib
import logging
import operator
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from slurm_power.job import api
from slurm_power.job.checkpoint import runs, storage
from slurm_power.job.checkpoint.save import PendingSave, StagingFolder, copy_into
from slurm_power.job.checkpoint.storage import Checkpoint, CheckpointError, SupersededError, describe_error

log = logging.getLogger(__name__)
T = TypeVar("T")
Self = TypeVar("Self", bound="BaseCheckpointer")

DEFAULT_KEEP = 3
DEFAULT_PATIENCE_S = 1800.0
_DAMAGED = "has a file missing, cut short or changed"


class BaseCheckpointer:
    """One start of the program, as one rank sees it. Subclasses say what a snapshot is."""

    def __init__(self, context: runs.RankInRun, broadcast: Callable[[Any], Any] | None) -> None:
        self.folder, self.rank, self.ranks, self._context = context.folder, context.rank, context.ranks, context
        self.resume_from: Checkpoint | None = None
        self._saves = 0
        self._writer: PendingSave | None = None
        self._fatal_error: CheckpointError | None = None
        self._heartbeat: runs.Heartbeat | None = None
        try:
            self._begin(broadcast or partial(runs.broadcast_through_files, context))
        except BaseException:
            self._release_claim()
            raise

    @property
    def is_saving(self) -> bool:
        """Whether a save would have to wait for the one before. Ranks may differ on it."""
        return self._writer is not None and not self._writer.done.is_set()

    def wait(self) -> None:
        """Return once the last save is published, or raise its error."""
        if error := self._join_writer():
            raise error

    def close(self) -> None:
        self._fatal_error = self._fatal_error or CheckpointError(f"{self.folder}: save() after close(); close it last")
        try:
            self.wait()
        finally:
            self._release_claim()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if raised is None or isinstance(raised, SystemExit):
            self.close()
            return
        if self._writer:
            self._writer.has_program_failed = True
        try:
            self.close()
        except CheckpointError as error:
            log.error("slurm-power: %s", error)  # The program's own error is the one to raise.

    def _begin(self, broadcast: Callable[[Any], Any]) -> None:
        """Rank 0 claims the folder and chooses the checkpoint. It broadcasts the result, or its failure."""
        start = self._claim_and_choose() if self.rank == 0 else {}
        try:
            start = broadcast(start or None)
            if "error" in start:
                raise (SupersededError if start["is_superseded"] else CheckpointError)(start["error"])
            self._context = self._context._replace(run=start["run"])
            if name := start["resume_from"] or runs.choose_with_all_ranks(self._context, start["unchecked"]):
                manifest = storage.read_json(self.folder / name / api.MANIFEST)
                self.resume_from = Checkpoint(self.folder / name, manifest["step"], manifest["ranks"])
                _, run, _, save, *_ = name.split("-")
                self._context = self._context._replace(resumed=(int(run), int(save)))
        except OSError as error:
            why = start.get("error") or f"{self.folder}: rank {self.rank}: {describe_error(error)}"
            raise CheckpointError(why) from error
        if start["latest"] and not name:
            raise CheckpointError(f"{self.folder}: every checkpoint {_DAMAGED}; restore one, or remove them all")
        if self.rank == 0:
            if start["latest"] != name:
                log.warning("slurm-power: %s %s; resuming from %s", self.folder / start["latest"], _DAMAGED, name)
            # A dead run's draft may be terabytes, and whatever is left goes after the next save.
            threading.Thread(target=storage.empty_trash, args=(self.folder,), daemon=True).start()

    def _claim_and_choose(self) -> dict[str, Any]:
        try:
            run = runs.begin_run(self.folder, self._context.patience_s)
            self._heartbeat = runs.Heartbeat(self.folder / storage.claim_name(run))
            # Once the program has ended or has dropped this run, it must not keep the next one out.
            weakref.finalize(self, self._heartbeat.end)
            names = [checkpoint.path.name for checkpoint in api.list_checkpoints(self.folder)]
            name, unchecked = runs.choose_on_rank_0(self.folder, names, self.ranks)
            runs.check_is_latest(self.folder, run, storage.list_entries(self.folder))
        except Exception as error:
            why = str(error) if isinstance(error, CheckpointError) else f"{self.folder}: {describe_error(error)}"
            return {"error": why, "is_superseded": isinstance(error, SupersededError)}
        return {"run": run, "latest": names[0] if names else None, "resume_from": name, "unchecked": unchecked}

    def _release_claim(self) -> None:
        if self._heartbeat and not self.is_saving:
            self._heartbeat.end()

    def _save(self, step: int, snapshot: Callable[[PendingSave], Callable[[], Iterable[Path]]]) -> float:
        """`snapshot` copies the state, and returns a function for the background that writes it and lists its files."""
        start_s, step = time.monotonic(), _checked_step(step)
        earlier_error = self._join_writer()
        if self._fatal_error:
            raise self._fatal_error
        api.release_read_lock(self.folder)
        # The new save starts even after a failed one, so that ranks stay in step whichever of them catch the error.
        self._saves += 1
        pending = PendingSave(self._context, self._saves, step)
        try:
            pending.start(snapshot(pending), self)
            self._writer = pending
        except BaseException as error:
            failure = pending.abandon(error)
            if earlier_error:
                log.error("slurm-power: %s", earlier_error)
            if isinstance(error, OSError):
                raise failure from error
            raise
        blocked_s = time.monotonic() - start_s
        api.report_save(blocked_s)
        if earlier_error:
            raise earlier_error
        return blocked_s

    def _join_writer(self) -> CheckpointError | None:
        with api.busy() if self.is_saving else contextlib.nullcontext():
            error = self._writer.join() if self._writer else None
        self._writer = None
        if isinstance(error, SupersededError):
            self._fatal_error = error
        return error


class Checkpointer(BaseCheckpointer):
    """Make one on every rank. Each save returns the seconds for which it blocked.

    `resume_from` is the latest complete checkpoint, or None, and the same on every rank.
    `broadcast` returns rank 0's argument on every rank, like mpi4py's `bcast`; without it, ranks meet in the folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = DEFAULT_KEEP,
        rank: int | None = None,
        ranks: int | None = None,
        broadcast: Callable[[Any], Any] | None = None,
        staging: str | os.PathLike[str] | None = None,
        patience_s: float = DEFAULT_PATIENCE_S,
    ) -> None:
        if rank is None and ranks is None:
            try:
                found_rank, ranks = api.find_rank()
            except ValueError as error:
                raise CheckpointError(str(error)) from None
            rank, ranks = (0, 1) if ranks is None else (found_rank, ranks)
        self._staging = Path(staging or tempfile.gettempdir()).expanduser().absolute()
        super().__init__(checked_context(folder, rank, ranks, keep, patience_s), broadcast)

    def save(self, step: int, write: Callable[[Path], object]) -> float:
        """`write` fills a folder on local disk now, and the background copies it."""

        def snapshot(pending: PendingSave) -> Callable[[], Iterable[Path]]:
            stage = StagingFolder(self._staging)
            try:
                write(stage.path)
            except BaseException:
                stage.remove()
                raise

            def copy() -> list[Path]:
                try:
                    return self._write_part(pending, partial(copy_into, stage.path))
                finally:
                    stage.remove()

            return copy

        return self._save(step, snapshot)

    def save_snapshot(self, step: int, take: Callable[[], T], write: Callable[[T, Path], object]) -> float:
        """`take` copies the state in memory now, and the background has `write` put that copy into a folder."""
        return self._save(step, lambda pending: partial(self._write_part, pending, partial(write, take())))

    def _write_part(self, pending: PendingSave, write: Callable[[Path], object]) -> list[Path]:
        part = pending.open() / f"rank-{self.rank}"
        part.mkdir()
        write(part)
        return [part]


def checked_context(folder: Any, rank: Any, ranks: Any, keep: Any, patience_s: Any) -> runs.RankInRun:
    if not (text := os.fspath(folder)) or "://" in text:
        raise CheckpointError(f"{text!r} cannot hold checkpoints; give a folder on a mounted file system")
    if not (isinstance(rank, int) and isinstance(ranks, int) and 0 <= rank < ranks):
        raise CheckpointError(f"rank is {rank!r} and ranks is {ranks!r}; give both, or neither, with 0 <= rank < ranks")
    if keep is not None and not (isinstance(keep, int) and keep >= 1):
        raise CheckpointError(f"keep is {keep!r}; give 1 or more, or None to keep every checkpoint")
    if not (isinstance(patience_s, (int, float)) and patience_s > 0):
        raise CheckpointError(f"patience_s is {patience_s!r}; give a number of seconds above 0")
    # Absolute, since the program may change its working folder while the writer is busy.
    return runs.RankInRun(Path(text).expanduser().absolute(), 0, rank, ranks, keep, patience_s)


def _checked_step(step: int) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(step) >= 0:
            return int(step)
    raise CheckpointError(f"the step is {step!r:.40}; give a whole number from 0, as the first argument")
