"""The agent's side of its talk with the watchdog: heartbeats out, briefings in. No I/O."""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.wire.messages import Heartbeat, HeartbeatReply, Shape, WireError, decode

log = logging.getLogger(__name__)

_STALE_S = 5.0


class Baseline(NamedTuple):
    revision: str
    shape: Shape


class HeartbeatSender:
    """The courier's thread sends the heartbeats, so they go on whatever else hangs."""

    def __init__(self, first: Heartbeat, every_s: Callable[[], float]) -> None:
        self.baseline: Baseline | None = None
        self.reset_order: HeartbeatReply | None = None
        self.stranded: tuple[dict[int, float], float] | None = None  # and when that was heard
        self.missed_jobs: tuple[int, ...] = ()
        self.cleared_jobs: tuple[int, ...] = ()
        self.is_leaving = False
        self._heartbeat = first
        self._every_s = every_s
        self._updated_s = -math.inf

    def update(self, heartbeat: Heartbeat) -> bool:
        """Return whether it is news."""
        is_news = heartbeat != self._heartbeat or self._is_stale()
        self._heartbeat, self._updated_s = heartbeat, time.monotonic()
        return is_news

    def _is_stale(self) -> bool:
        return time.monotonic() - self._updated_s > _STALE_S

    def say(self) -> tuple[Heartbeat, float]:
        heartbeat = replace(self._heartbeat, cleared_jobs=self.cleared_jobs)
        if self.is_leaving:
            heartbeat = replace(heartbeat, is_goodbye=True, is_checked=False)
        elif self._is_stale():  # The node is alive, but nobody is looking at it.
            heartbeat = replace(heartbeat, is_checked=False)
        return heartbeat, self._every_s()

    def hear(self, reply: bytes) -> None:
        try:
            briefing: HeartbeatReply = decode(reply, HeartbeatReply)
        except WireError as error:
            log.error("dropped the watchdog's answer: %s", error)
            return
        if briefing.baseline is not None:
            self.baseline = Baseline(briefing.revision, briefing.baseline)
        if briefing.reset_uuids and briefing.reset_id:
            self.reset_order = briefing
        self.missed_jobs = briefing.missed_jobs
        if briefing.stranded:
            self.stranded = briefing.stranded, time.monotonic()
