"""The checkpointer for PyTorch. It saves and loads through torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from slurm_power.job import api
from slurm_power.job.checkpoint import pytorch_state
from slurm_power.job.checkpoint.checkpointer import DEFAULT_KEEP, DEFAULT_PATIENCE_S, BaseCheckpointer, checked_context
from slurm_power.job.checkpoint.save import PendingSave
from slurm_power.job.checkpoint.storage import CheckpointError, describe_error

# It comes from PyTorch's own thread, where no `catch_warnings` reaches.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
_ALIGNMENT_BYTES = 64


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
        super().__init__(checked_context(folder, rank, ranks, keep, patience_s), self._broadcast)
        self._stager = Stager()

    def save(self, step: int, state: Mapping[str, Any], per_rank: Mapping[str, Any] | None = None) -> float:
        """Copy the state into memory, and return the seconds for which that blocked."""

        def snapshot(pending: PendingSave) -> Callable[[], Iterable[Path]]:
            try:
                upload = self._start(pytorch_state.to_save(state, per_rank, self.rank), _PendingSaveWriter(pending))
            except Exception as error:
                with contextlib.suppress(Exception, dcp.CheckpointException):
                    # Join the save only to fail it, or the other ranks' writers would wait for this one.
                    self._start({}, _PendingSaveWriter(pending, describe_error(error))).result()
                raise

            def finish() -> list[Path]:
                try:
                    upload.result()
                except dcp.CheckpointException as error:
                    raise CheckpointError(_first_failure(error, self.rank)) from error
                written = list(pending.path.glob(f"__{self.rank}_*.distcp"))
                return written if self.rank else [*written, pending.path / ".metadata"]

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
            raise CheckpointError(f"{path} was saved by {ranks} ranks, not {self.ranks}; load it without per_rank")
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

    def _start(self, state: dict[str, Any], writer: _PendingSaveWriter) -> Any:
        return dcp.async_save(state, storage_writer=writer, process_group=self._group, async_stager=self._stager)


class _PendingSaveWriter(dcp.FileSystemWriter):
    """Opens the save's folder in PyTorch's thread, so that training never waits for shared storage."""

    def __init__(self, pending: PendingSave, failure: str = "") -> None:
        # PendingSave syncs every file itself, and the snapshot has left nothing on a GPU to copy ahead.
        super().__init__(pending.path, sync_files=False, per_thread_copy_ahead=0)
        self._pending, self._failure = pending, failure

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        if self._failure:
            raise CheckpointError(self._failure)
        self._pending.open()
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


class Stager(DefaultStager):
    """Copies the state into host memory, which is all that training waits for. A copy is good until the next is taken.

    Mapping fresh memory page by page takes several times as long as the copy. So plain tensors share one block of huge
    pages, which is kept from save to save. PyTorch's own stager copies the rest, sharded tensors included.
    """

    def __init__(self) -> None:
        unused = ("use_pinned_memory", "use_shared_memory", "use_async_staging", "use_non_blocking_copy")
        super().__init__(StagingOptions(**dict.fromkeys(unused, False)))
        self._buffers: list[Any] = []
        self._reserve: Future[mmap.mmap] | None = None

    def reserve_for(self, state: Mapping[str, Any]) -> None:
        """Map the block in the background, so that the first snapshot is as quick as the rest."""
        if not (self._buffers or self._reserve) and (size_bytes := _expected_bytes(state)):
            pool = ThreadPoolExecutor(1)
            self._reserve = pool.submit(_block, size_bytes)
            pool.shutdown(wait=False)

    def stage(self, state_dict: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        snapshot = dict(state_dict)
        leaves = list(_leaves(snapshot))
        plain = [(parent, key) for parent, key in leaves if _is_plain(parent[key])]
        others = [(parent, key) for parent, key in leaves if not _is_plain(parent[key])]
        copies = self._copy([parent[key] for parent, key in plain])
        copies += super().stage({"": [parent[key] for parent, key in others]})[""]
        for (parent, key), copy in zip(plain + others, copies):
            parent[key] = copy
        return snapshot

    def close(self) -> None:
        self._buffers, self._reserve = [], None
        super().close()

    def _copy(self, tensors: list[Any]) -> list[Any]:
        if not tensors:
            return []
        if [(each.shape, each.dtype) for each in tensors] != [(each.shape, each.dtype) for each in self._buffers]:
            self._buffers = []  # The old block goes first.
            with torch.inference_mode(False):
                self._buffers = self._allocate_like(tensors)
        return [buffer.copy_(tensor.detach()) for buffer, tensor in zip(self._buffers, tensors)]

    def _allocate_like(self, tensors: list[Any]) -> list[Any]:
        offsets = [0, *itertools.accumulate(each.nbytes + -each.nbytes % _ALIGNMENT_BYTES for each in tensors)]
        reserve, self._reserve = self._reserve, None
        block = reserve.result() if reserve else _block(offsets[-1])
        block.resize(offsets[-1])
        return [
            torch.frombuffer(block, dtype=each.dtype, count=each.numel(), offset=offset).view(each.shape)
            for each, offset in zip(tensors, offsets)
        ]


def _leaves(parent: dict[Any, Any]) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield where each value is, replacing the dicts on the way with copies."""
    for key, value in parent.items():
        if isinstance(value, Mapping):
            parent[key] = dict(value)
            yield from _leaves(parent[key])
        else:
            yield parent, key


def _is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    return bool(value.numel()) and not (value.is_quantized or value.is_meta)


def _expected_bytes(value: Any) -> int:
    if isinstance(value, torch.nn.Module):
        return sum(map(_expected_bytes, [*value.parameters(), *value.buffers()]))
    if isinstance(value, torch.optim.Optimizer) and not value.state and "betas" in value.defaults:
        # Adam and its kin will keep two moments of each parameter.
        return 2 * sum(_expected_bytes(p) for group in value.param_groups for p in group["params"] if p.requires_grad)
    if isinstance(value, torch.optim.Optimizer):
        return _expected_bytes(value.state)
    if isinstance(value, Mapping):
        return sum(map(_expected_bytes, value.values()))
    return value.nbytes if _is_plain(value) else 0


def _block(size_bytes: int) -> mmap.mmap:
    block = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):  # Not every kernel has huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    # This maps the pages. Unlike a write from Python, it lets the training's thread run meanwhile.
    ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(block)), 0, size_bytes)
    return block
