"""The agent's side of its talk with the watchdog: heartbeats out, replies in. No I/O."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.wire.messages import Heartbeat, HeartbeatReply, Inventory, IsolationPromise, WireError, decode

log = logging.getLogger(__name__)

_STALE_S = 5.0
_LATE = 1.5  # of the time between heartbeats


class Baseline(NamedTuple):
    revision: str
    shape: Inventory


class HeartbeatSender:
    """The courier's thread sends the heartbeats, so they go on whatever else hangs."""

    def __init__(self, first: Heartbeat, every_s: Callable[[], float]) -> None:
        self.baseline: Baseline | None = None
        self.reset_order: HeartbeatReply | None = None
        self.stranded: tuple[dict[int, float], float] | None = None  # and when that was heard
        self.missed_jobs: tuple[int, ...] = ()
        self.is_leaving = False
        self.reply = HeartbeatReply()  # the latest
        self.answered_s = -math.inf
        self.returns = 0  # how often the watchdog has had reason to think that this node was away
        self.arming: IsolationPromise | None = None
        self.unreachable: dict[str, bool] = {}
        self.nudge: Callable[[], None] = lambda: None  # has what is new sent at once
        self._cleared_jobs: tuple[int, ...] = ()
        self._ticket = 1
        self._ticket_lock = threading.Lock()
        self._heartbeat = first
        self._every_s = every_s
        self._updated_s = -math.inf

    @property
    def cleared_jobs(self) -> tuple[int, ...]:
        return self._cleared_jobs

    @cleared_jobs.setter
    def cleared_jobs(self, job_ids: tuple[int, ...]) -> None:
        if job_ids != self._cleared_jobs:
            self._cleared_jobs = job_ids
            self.nudge()

    def new_ticket(self) -> int:
        """Send a heartbeat now. A reply with this ticket, or a later one, answers what has been set until now."""
        with self._ticket_lock:
            self._ticket = ticket = self._ticket + 1
        self.nudge()
        return ticket

    def is_answered(self, ticket: int = 0) -> bool:
        """Whether the watchdog is answering, and has seen that ticket."""
        return time.monotonic() - self.answered_s < _LATE * self._every_s() and self.reply.ticket >= ticket

    def update(self, heartbeat: Heartbeat) -> bool:
        """Return whether it is news."""
        is_news = heartbeat != self._heartbeat or self._is_stale()
        self._heartbeat, self._updated_s = heartbeat, time.monotonic()
        return is_news

    def _is_stale(self) -> bool:
        return time.monotonic() - self._updated_s > _STALE_S

    def say(self) -> tuple[Heartbeat, float]:
        heartbeat = replace(
            self._heartbeat,
            ticket=self._ticket,  # first, so that the rest is no older than it
            arming=self.arming,
            unreachable=self.unreachable,
            cleared_jobs=self._cleared_jobs,
        )
        if self.is_leaving:
            heartbeat = replace(heartbeat, is_goodbye=True, is_checked=False)
        elif self._is_stale():  # The node is alive, but nobody is looking at it.
            heartbeat = replace(heartbeat, is_checked=False)
        return heartbeat, self._every_s()

    def hear(self, data: bytes) -> None:
        try:
            reply: HeartbeatReply = decode(data, HeartbeatReply)
        except WireError as error:
            log.error("dropped the watchdog's answer: %s", error)
            return
        if reply.baseline is not None:
            self.baseline = Baseline(reply.revision, reply.baseline)
        if reply.reset_uuids and reply.reset_id:
            self.reset_order = reply
        if reply.was_silent or not set(reply.missed_jobs) <= set(self.missed_jobs):
            self.returns += 1
        self.missed_jobs, self.reply, self.answered_s = reply.missed_jobs, reply, time.monotonic()
        if reply.stranded:
            self.stranded = reply.stranded, time.monotonic()
