"""The agent's connection to the watchdog: heartbeats and spooled findings go out, and replies come in."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from slurm_power.agent.probes.runner import ExpectedInventory
from slurm_power.history.spool import Spool
from slurm_power.service.daemon import Daemon
from slurm_power.wire.messages import (
    MAX_FINDING_AGE_S,
    Diagnostics,
    Finding,
    HealthMessage,
    Heartbeat,
    HeartbeatReply,
    IsolationPromise,
    WireError,
    decode,
)
from slurm_power.wire.spooled_sender import SpooledSender

log = logging.getLogger(__name__)

_STALE_S = 5.0  # A heartbeat that the monitor has not renewed for this long no longer vouches for the node.
_LATE_FACTOR = 1.5  # of the time between heartbeats
_POLL_S = 0.02
_MAX_SPOOL_READS = 100  # With no watchdog the spool grows, and an epilog must not read it all.


class HeartbeatSender:
    """The next heartbeat and the last reply. The outbox's thread sends it, so it goes on whatever else hangs."""

    def __init__(self, first: Heartbeat, every_s: Callable[[], float]) -> None:
        self.expected: ExpectedInventory | None = None
        self.reset_order: HeartbeatReply | None = None
        self.stranded: tuple[dict[int, float], float] | None = None  # the reply's, and when it came
        self.missed_jobs: tuple[int, ...] = ()
        self.reply = HeartbeatReply()  # the latest
        self.answered_s = -math.inf
        self.absences = 0  # how often the watchdog has had reason to think that this node was away
        # Other threads set these for the next heartbeat.
        self.is_leaving = False
        self.promise: IsolationPromise | None = None
        self.unreachable: dict[str, bool] = {}
        self.send_now: Callable[[], None] = lambda: None  # The outbox replaces it.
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
            self.send_now()

    def new_ticket(self) -> int:
        """Send a heartbeat now. A reply with this ticket, or a later one, answers what has been set until now."""
        with self._ticket_lock:
            self._ticket = sequence = self._ticket + 1
        self.send_now()
        return sequence

    def is_answered(self, sequence: int = 0) -> bool:
        """Whether the watchdog is answering, and has seen that ticket."""
        return time.monotonic() - self.answered_s < _LATE_FACTOR * self._every_s() and self.reply.sequence >= sequence

    def update(self, heartbeat: Heartbeat) -> None:
        has_changed = heartbeat != self._heartbeat or self._is_stale()
        self._heartbeat, self._updated_s = heartbeat, time.monotonic()
        if has_changed:
            self.send_now()

    def _is_stale(self) -> bool:
        return time.monotonic() - self._updated_s > _STALE_S

    def current_heartbeat(self) -> tuple[Heartbeat, float]:
        heartbeat = replace(
            self._heartbeat,
            sequence=self._ticket,  # first, so that the rest is no older than it
            isolation_promise=self.promise,
            unreachable=self.unreachable,
            cleared_jobs=self._cleared_jobs,
        )
        if self.is_leaving:
            heartbeat = replace(heartbeat, is_goodbye=True, is_checked=False)
        elif self._is_stale():  # The node is alive, but nobody is looking at it.
            heartbeat = replace(heartbeat, is_checked=False)
        return heartbeat, self._every_s()

    def handle_reply(self, data: bytes) -> None:
        try:
            reply: HeartbeatReply = decode(data, HeartbeatReply)
        except WireError as error:
            log.error("dropped the watchdog's answer: %s", error)
            return
        if reply.baseline is not None:
            self.expected = ExpectedInventory(reply.revision, reply.baseline)
        if reply.reset_uuids and reply.reset_id:
            self.reset_order = reply
        if reply.was_silent or not set(reply.missed_jobs) <= set(self.missed_jobs):
            self.absences += 1
        self.missed_jobs, self.reply, self.answered_s = reply.missed_jobs, reply, time.monotonic()
        if reply.stranded:
            self.stranded = reply.stranded, time.monotonic()


class Outbox:
    """Findings and diagnostics wait in its spool until the watchdog confirms them."""

    def __init__(self, daemon: Daemon, heartbeats: HeartbeatSender) -> None:
        controller = daemon.config.controller
        # In the run folder, since a reboot makes a finding that was never delivered obsolete.
        self._spool = Spool(daemon.run_dir / "findings")
        self.sender = SpooledSender(
            self._spool, controller.hosts, controller.watchdog_port, daemon.key, heartbeats
        ).start()
        heartbeats.send_now = self.sender.send_heartbeat_now

    def _unconfirmed(self) -> Iterator[tuple[str, HealthMessage]]:
        """From the spool itself, which also has what an earlier agent left."""
        for name in self._spool.names()[-_MAX_SPOOL_READS:]:
            with contextlib.suppress(WireError):
                yield name, decode(self._spool.read(name) or b"", HealthMessage)

    def drop_diagnostics(self) -> None:
        """The run folder is memory, so with no watchdog only the newest diagnostics are kept."""
        for name, message in self._unconfirmed():
            if isinstance(message, Diagnostics):
                self._spool.remove(name)

    def wait_for_receipts(self, is_enforced: Callable[[str], bool], until_s: float) -> None:
        """Wait until the watchdog has confirmed the recent serious findings of enforced checks."""
        oldest = time.time() - MAX_FINDING_AGE_S
        findings = ((name, message) for name, message in self._unconfirmed() if isinstance(message, Finding))
        names = {name for name, f in findings if f.action != "ignore" and f.time > oldest and is_enforced(f.check)}
        while any((self._spool.folder / name).exists() for name in names) and time.monotonic() < until_s:
            time.sleep(_POLL_S)
