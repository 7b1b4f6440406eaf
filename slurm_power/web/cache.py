"""Caches the recorder's responses and spaces out requests, since it handles one at a time for all viewers."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from slurm_power.errors import SlurmPowerError

GAP_FACTOR = 9  # After a request, the recorder is left alone for this many times as long as it took.
MAX_WAITING = 4
_MAX_ENTRIES = 128
_MIN_GAP_S = 0.05
_MAX_GAP_S = 5.0
_QUEUE_TIMEOUT_S = 2.0
_ERROR_LIFE_S = 2.0


class CacheBusyError(SlurmPowerError):
    pass


class _Entry(NamedTuple):
    expires_s: float
    value: Any = None
    error: str | None = None


class Cache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        # A recorder that hangs must not take all the server's threads, or the page could not say so.
        self._queue_slots = threading.Semaphore(MAX_WAITING)
        self._fetch_lock = threading.Lock()
        self._next_fetch_s = 0.0

    def get(self, key: Hashable, life_s: float, fetch: Callable[[], Any]) -> Any:
        entry = self._fresh(key) or self._wait_and_fetch(key, life_s, fetch)
        if entry.error is not None:
            raise SlurmPowerError(entry.error)
        return entry.value

    def _fresh(self, key: Hashable) -> _Entry | None:
        entry = self._entries.get(key)
        return entry if entry and time.monotonic() < entry.expires_s else None

    def _wait_and_fetch(self, key: Hashable, life_s: float, fetch: Callable[[], Any]) -> _Entry:
        if self._queue_slots.acquire(blocking=False):
            try:
                if self._fetch_lock.acquire(timeout=_QUEUE_TIMEOUT_S):
                    try:
                        return self._fresh(key) or self._fetch(key, life_s, fetch)
                    finally:
                        self._fetch_lock.release()
            finally:
                self._queue_slots.release()
        raise CacheBusyError("other questions are waiting for the recorder; try again in a moment")

    def _fetch(self, key: Hashable, life_s: float, fetch: Callable[[], Any]) -> _Entry:
        time.sleep(max(0, self._next_fetch_s - time.monotonic()))
        began_s = time.monotonic()
        try:
            entry = _Entry(value=fetch(), expires_s=time.monotonic() + life_s)
        except SlurmPowerError as error:
            entry = _Entry(error=str(error), expires_s=time.monotonic() + _ERROR_LIFE_S)
        now_s = time.monotonic()
        self._next_fetch_s = now_s + min(max(GAP_FACTOR * (now_s - began_s), _MIN_GAP_S), _MAX_GAP_S)
        self._entries.pop(key, None)
        self._entries[key] = entry
        if len(self._entries) > _MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
        return entry
