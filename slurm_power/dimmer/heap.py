"""Keeps memory management out of a decision's time."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 64 * 2**20
_LARGEST_ARRAY_BYTES = 16 * 2**20


def settle_heap() -> None:
    """Keep memory management out of a decision's time. Call this whenever a config has been loaded."""
    # A large tree is a great many objects that last, and walking them would stall a decision now and then.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    # glibc hands numpy's scratch arrays back to the kernel, and faulting them in again is a quarter of a decision.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_ARRAY_BYTES)
