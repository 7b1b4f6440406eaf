"""The checkpointer for PyTorch. It saves and loads through torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from slurm_power.job import api
from slurm_power.job.checkpoint import pytorch_state
from slurm_power.job.checkpoint.checkpointer import DEFAULT_KEEP, DEFAULT_PATIENCE_S, BaseCheckpointer
from slurm_power.job.checkpoint.pytorch_snapshot import Stager
from slurm_power.job.checkpoint.save import PendingSave
from slurm_power.job.checkpoint.storage import CheckpointError, describe_error

# It comes from PyTorch's own thread, where no `catch_warnings` reaches.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class TorchCheckpointer(BaseCheckpointer):
    """Make one on every rank, after `init_process_group`, and close it before `destroy_process_group`."""

    def __init__(
        self, folder: str | os.PathLike[str], *, keep: int | None = DEFAULT_KEEP, patience_s: float = DEFAULT_PATIENCE_S
    ) -> None:
        self._group: Any = None
        rank, ranks = 0, 1
        if dist.is_available() and dist.is_initialized():
            # The writer's collectives run beside the training's, so they need a group of their own.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=patience_s))
            rank, ranks = dist.get_rank(), dist.get_world_size()
        elif os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise CheckpointError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}; call init_process_group first")
        super().__init__(folder, rank, ranks, self._broadcast, keep, patience_s)
        self._stager = Stager()

    def save(self, step: int, state: Mapping[str, Any], per_rank: Mapping[str, Any] | None = None) -> float:
        """Copy the state into memory, and return the seconds for which that blocked."""

        def snapshot(pending: PendingSave) -> Callable[[], Iterable[Path]]:
            try:
                upload = self._start(pytorch_state.to_save(state, per_rank, self.rank), pending.path, pending.open)
            except Exception as error:
                self._join_save_to_fail(pending, error)
                raise

            def finish() -> list[Path]:
                try:
                    upload.result()
                except dcp.CheckpointException as error:
                    raise CheckpointError(_first_failure(error, self.rank)) from error
                written = list(pending.path.glob(f"__{self.rank}_*.distcp"))
                if self.rank == 0:
                    written.append(pending.path / ".metadata")
                return written

            return finish

        return self._save(step, snapshot)

    def load(self, state: MutableMapping[str, Any], per_rank: MutableMapping[str, Any] | None = None) -> int:
        """Load `resume_from` in place and return its step. With no checkpoint, change nothing and return 0."""
        self._stager.reserve_for(state)
        if self.resume_from is None:
            return 0
        self.wait()
        path, step, ranks = self.resume_from
        if per_rank and ranks != self.ranks:
            raise CheckpointError(
                f"{path} was saved by {ranks} ranks, and this run has {self.ranks}; load it without per_rank"
            )
        try:
            reader = dcp.FileSystemReader(path)
            with api.busy(), pytorch_state.loading(state, per_rank, self.rank, reader.read_metadata()) as target:
                dcp.load(target, storage_reader=reader, process_group=self._group)
        except dcp.CheckpointException as error:
            why = _first_failure(error, self.rank)
            raise CheckpointError(f"{path} was not loaded: {why}; was it saved from this model?") from error
        except (OSError, CheckpointError) as error:
            raise CheckpointError(f"{path} was not loaded: {describe_error(error)}") from error
        return step

    def close(self) -> None:
        try:
            super().close()
        finally:
            if not self.is_saving:
                self._stager.close()

    def _broadcast(self, value: Any) -> Any:
        values = [value]
        if self._group is not None:
            dist.broadcast_object_list(values, src=0, group=self._group)
        return values[0]

    def _start(self, state: dict[str, Any], path: Path, open_save: Callable[[], object]) -> Any:
        writer = _PendingSaveWriter(path, open_save)
        return dcp.async_save(state, storage_writer=writer, process_group=self._group, async_stager=self._stager)

    def _join_save_to_fail(self, pending: PendingSave, error: Exception) -> None:
        """Join the save only to fail it, or the other ranks' writers would wait for this one."""

        def refuse() -> None:
            raise CheckpointError(describe_error(error))

        with contextlib.suppress(Exception, dcp.CheckpointException):
            self._start({}, pending.path, refuse).result()


class _PendingSaveWriter(dcp.FileSystemWriter):
    """Opens the save's folder in PyTorch's thread, so that training never waits for shared storage."""

    def __init__(self, path: Path, open_save: Callable[[], object]) -> None:
        # PendingSave syncs every file itself, and the snapshot has left nothing on a GPU to copy ahead.
        super().__init__(path, sync_files=False, per_thread_copy_ahead=0)
        self._open_save = open_save

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        self._open_save()
        return super().prepare_local_plan(plan)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # A full disk shows only in its context, which is lost on the way to the other ranks.
            raise CheckpointError(describe_error(error)) from error


def _first_failure(error: dcp.CheckpointException, own_rank: int) -> str:
    rank = own_rank if own_rank in error.failures else min(error.failures)
    text = describe_error(error.failures[rank][0])
    return text if rank == own_rank else f"on rank {rank}: {text}"
