"""Copies the state into host memory, which is the only part of a save that training waits for.

Mapping fresh memory page by page takes several times as long as the copy. So plain tensors share one block of huge
pages, which is kept from save to save. PyTorch's own stager copies the rest, sharded tensors included.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

_ALIGNMENT_BYTES = 64


class Stager(DefaultStager):
    """A snapshot is good until the next is taken."""

    def __init__(self) -> None:
        super().__init__(
            StagingOptions(
                use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
            )
        )
        self._buffers: list[Any] = []
        self._reserve: Future[mmap.mmap] | None = None

    def reserve_for(self, state: Mapping[str, Any]) -> None:
        """Map the block in the background, so that the first snapshot is as quick as the rest."""
        if not (self._buffers or self._reserve) and (size_bytes := _expected_bytes(state)):
            pool = ThreadPoolExecutor(1)
            self._reserve = pool.submit(_touched_block, size_bytes)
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
    return block


def _touched_block(size_bytes: int) -> mmap.mmap:
    block = _block(size_bytes)
    # Unlike a write from Python, this lets the training's thread run meanwhile.
    ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(block)), 0, size_bytes)
    return block
