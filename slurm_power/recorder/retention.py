"""Keeps the history within its age and size limits, in steps so short that the recorder goes on answering."""

import logging
import math
import time

from slurm_power.config.schema import Recorder
from slurm_power.history.store import Store

log = logging.getLogger(__name__)

_RECORDS_EVERY_S = 60.0
_MINUTES_EVERY_S = 3600.0
_BETWEEN_STEPS_S = 0.02
_WARN_EVERY_S = 3600.0
_JUMP_S = 3600.0  # of the wall clock, between two steps
_OVERDUE_S = 86_400.0
_DISTRUST_S = 86_400.0


class Retention:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._records_due_s = self._minutes_due_s = self._warning_due_s = self._jumped_s = -math.inf
        self._clock_offset_s: float | None = None  # the wall clock less the monotonic one, at the last step

    def step(self, settings: Recorder) -> float:
        """Return the time until the next step. A step that fails is not retried at once."""
        now_s = time.monotonic()
        if now_s >= self._records_due_s:
            self._records_due_s = now_s + _RECORDS_EVERY_S
            cutoff = self._trusted_now(settings) - settings.keep_days * 86_400
            if self._store.forget_before(cutoff) or self._shrink_to(settings.keep_gb):
                self._records_due_s = time.monotonic() + _BETWEEN_STEPS_S
        elif now_s >= self._minutes_due_s:
            self._minutes_due_s = now_s + _MINUTES_EVERY_S
            if self._store.power.forget_before(self._trusted_now(settings) - settings.keep_power_days * 86_400):
                self._minutes_due_s = time.monotonic() + _BETWEEN_STEPS_S
        return max(0.0, min(self._records_due_s, self._minutes_due_s) - time.monotonic())

    def _trusted_now(self, settings: Recorder) -> float:
        """A clock that has jumped ahead would make the whole history look old, so for a day this returns 0."""
        now_s, now = time.monotonic(), time.time()
        if self._clock_offset_s is None:
            has_jumped = self._is_overdue(settings, now)
        else:
            has_jumped = now - now_s - self._clock_offset_s > _JUMP_S
        if has_jumped:
            self._jumped_s = now_s
            log.warning(
                "the history looks older than it should, so nothing is deleted by age for a day; "
                "check the clock, unless [recorder] keep_days or keep_power_days was just lowered"
            )
        self._clock_offset_s = now - now_s
        return now if now_s - self._jumped_s > _DISTRUST_S else 0

    def _is_overdue(self, settings: Recorder, now: float) -> bool:
        """Detect a jump before start-up by the oldest rows. The wrong clock may have dated the newest ones."""
        kept = (self._store.oldest_at(), settings.keep_days), (self._store.power.oldest_at(), settings.keep_power_days)
        return any(now - oldest_at > days * 86_400 + _OVERDUE_S for oldest_at, days in kept)

    def _shrink_to(self, size_gb: int) -> bool:
        has_deleted = self._store.forget_beyond(size_gb * 10**9)
        if has_deleted and time.monotonic() >= self._warning_due_s:
            self._warning_due_s = time.monotonic() + _WARN_EVERY_S
            log.warning(
                "the history has reached %d GB, so its oldest records go early; raise [recorder] keep_gb", size_gb
            )
        return has_deleted
