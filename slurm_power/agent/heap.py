"""Keeps the agent's memory small. Only glibc has these calls."""

import ctypes

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Call it before any thread starts. Each would get a heap of its own, though they take turns anyway."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def return_free_pages() -> None:
    """Reading a large config leaves megabytes of them between the objects that last."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
