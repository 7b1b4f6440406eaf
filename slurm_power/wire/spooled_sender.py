"""Delivers messages without making the sender wait, and without losing them in an outage.

A SpooledSender writes each message to its spool, and sends it with the file's name. The Inbox at the other end sends
that name back as a receipt, and only then is the file deleted. A message with an empty name gets no receipt.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from slurm_power.history.alerts import concerns_alert
from slurm_power.history.records import Event
from slurm_power.history.spool import Spool
from slurm_power.wire.key import Key
from slurm_power.wire.messages import Message, WireError, decode, encode
from slurm_power.wire.sockets import Hub, Link, Wakeup, wait

log = logging.getLogger(__name__)

RESEND_S = 2.0
_RECONNECT_S = 0.25
_WINDOW = 200  # messages on their way at once
_ABSENT_RETRY_S = 1.0  # between heartbeats to a host that is not connected
_GOODBYE = "last"


class HeartbeatSource(Protocol):
    """The source of the heartbeats that go to every host. It is called on the sender's thread, and must not block."""

    def current_heartbeat(self) -> tuple[Message, float]:
        """Return the current heartbeat, and the seconds after which to repeat it."""

    def handle_reply(self, reply: bytes) -> None: ...


class SpooledSender:
    def __init__(
        self, spool: Spool, hosts: Sequence[str], port: int, key: Key, heartbeats: HeartbeatSource | None = None
    ) -> None:
        self._spool = spool
        self._heartbeats = heartbeats
        self._last_heartbeats: dict[Link, tuple[Message, float]] = {}
        self._is_leaving = False
        self._unconfirmed_links: set[Link] | None = None  # those that have yet to confirm the goodbye
        self._has_left = threading.Event()
        self._links = [Link(host, port, key) for host in hosts]
        self._wakeup = Wakeup()
        self._unspooled: deque[bytes] = deque(maxlen=_WINDOW)
        self._latest: deque[bytes] = deque(maxlen=1)
        self._sent_s: dict[str, float] = {}  # by spool file, until its receipt
        self._backlog: dict[str, None] = {}  # the spool's files, oldest first
        self._listed_s = 0.0

    def post(self, message: Message, *, keep: bool = True) -> None:
        """Safe on any thread. With `keep=False` there is no file and no receipt, for what a later message repeats."""
        data = encode(message)
        is_alert = isinstance(message, Event) and concerns_alert(message.kind)
        is_spooled = keep and self._spool.put(data, is_alert=is_alert)
        if not is_spooled:
            self._unspooled.append(data)
        self._wakeup.wake()

    def post_status(self, message: Message) -> None:
        """Send a status. It is tried only once, since a late one would look fresh."""
        self._latest.append(encode(message))
        self._wakeup.wake()

    def send_heartbeat_now(self) -> None:
        self._wakeup.wake()

    def send_goodbye(self) -> None:
        """Send a last heartbeat. It asks for receipts, since an exit drops what a socket still holds."""
        self._is_leaving = True
        self._wakeup.wake()

    def wait_for_goodbye(self, timeout_s: float) -> None:
        self._has_left.wait(timeout_s)

    def start(self) -> "SpooledSender":
        threading.Thread(target=self._run, name="spooled sender", daemon=True).start()
        return self

    def flush(self, timeout_s: float) -> None:
        """In place of `start`, for a process that is about to end."""
        deadline_s = time.monotonic() + timeout_s
        while self._deliver() and time.monotonic() < deadline_s:
            wait(self._links, 0.02)

    def _run(self) -> None:
        while True:
            sleep_s = self._send_heartbeats(self._heartbeats) if self._heartbeats else math.inf
            has_backlog = self._deliver()
            wait([self._wakeup, *self._links], min(sleep_s, _RECONNECT_S if has_backlog else RESEND_S))
            self._wakeup.clear_wakeup()

    def _send_heartbeats(self, source: HeartbeatSource) -> float:
        """Return the time until the next is due. An absent host gets only the newest when it is back."""
        if self._is_leaving:
            if self._unconfirmed_links is None:
                data = encode(source.current_heartbeat()[0])
                self._unconfirmed_links = {link for link in self._links if link.send(_GOODBYE.encode(), data)}
            return math.inf
        message, every_s = source.current_heartbeat()
        now_s = time.monotonic()
        sleep_s = every_s
        for link in self._links:
            last, last_s = self._last_heartbeats.get(link, (None, -math.inf))
            if last == message and now_s - last_s < every_s:
                sleep_s = min(sleep_s, last_s + every_s - now_s + 0.001)
            elif link.send(b"", encode(message)):
                self._last_heartbeats[link] = message, now_s
            else:
                sleep_s = min(sleep_s, _ABSENT_RETRY_S)
        return sleep_s

    def _send_to_all(self, name: str, data: bytes) -> bool:
        accepted = [link.send(name.encode(), data) for link in self._links]
        return any(accepted)

    def _read_receipts(self) -> None:
        for link in self._links:
            for receipt in link.receive():
                name = receipt[0].decode(errors="replace")
                if not name and len(receipt) > 1 and self._heartbeats:
                    self._heartbeats.handle_reply(receipt[1])
                elif name == _GOODBYE and self._unconfirmed_links:
                    self._unconfirmed_links.discard(link)
                elif self._sent_s.pop(name, None) is not None:
                    self._spool.remove(name)
                    self._backlog.pop(name, None)
        if self._unconfirmed_links == set():
            self._has_left.set()

    def _deliver(self) -> bool:
        """Return whether anything still waits."""
        self._read_receipts()
        if self._latest:
            self._send_to_all("", self._latest.pop())
        while self._unspooled:
            oldest = self._unspooled.popleft()
            if not self._send_to_all("", oldest):
                self._unspooled.appendleft(oldest)
                break
        now_s = time.monotonic()
        # Listing thousands of files for each new one would starve the daemon's own thread.
        if len(self._backlog) < _WINDOW or now_s - self._listed_s >= RESEND_S:
            self._backlog, self._listed_s = dict.fromkeys(self._spool.names()), now_s
        names = list(islice(self._backlog, _WINDOW))
        self._sent_s = {name: self._sent_s[name] for name in names if name in self._sent_s}
        for name in names:
            if now_s - self._sent_s.get(name, -RESEND_S) >= RESEND_S:
                data = self._spool.read(name)
                if data is not None and not self._send_to_all(name, data):
                    break
                self._sent_s[name] = now_s
        return bool(names or self._unspooled)


class Envelope(NamedTuple):
    peer: bytes
    name: bytes  # of the sender's spool file; empty if no receipt is wanted
    message: Any


class Inbox(Hub):
    """The receiving end. Whatever it does not confirm is sent again."""

    def __init__(self, address: str, port: int, key: Key, kind: Any) -> None:
        super().__init__(address, port, key)
        self._kind = kind

    def collect(self) -> list[Envelope]:
        envelopes = []
        for peer, frames in self.receive():
            try:
                envelopes.append(Envelope(peer, frames[0], decode(frames[-1], self._kind)))
            except WireError as error:
                # It can never be read, and unconfirmed it would block its sender's spool for ever.
                log.error("dropped a message: %s", error)
                self.send(peer, frames[0])
        return envelopes

    def reply(self, peer: bytes, message: Message) -> None:
        """Reply to a heartbeat. The reply may be lost."""
        self.send(peer, b"", encode(message))

    def confirm(self, envelopes: Iterable[Envelope]) -> None:
        for envelope in envelopes:
            if envelope.name:
                self.send(envelope.peer, envelope.name)
