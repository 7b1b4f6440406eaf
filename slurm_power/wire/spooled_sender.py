"""Delivery that never makes the sender wait: spool first, send, delete on the receipt."""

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
_ABSENT_S = 1.0  # between tries to tell a host that is not there
_LAST_WORD = "last"


class Speaker(Protocol):
    """What a courier keeps telling every host. Both calls come from the courier's thread, and must not wait."""

    def say(self) -> tuple[Message, float]:
        """The newest, and the seconds after which it is to be said again."""

    def hear(self, reply: bytes) -> None: ...


class SpooledSender:
    def __init__(self, spool: Spool, hosts: Sequence[str], port: int, key: Key, speaker: Speaker | None = None) -> None:
        self._spool = spool
        self._speaker = speaker
        self._said: dict[Link, tuple[Message, float]] = {}
        self._is_leaving = False
        self._owed: set[Link] | None = None  # the hosts that have yet to confirm the last word
        self._has_left = threading.Event()
        self._links = [Link(host, port, key) for host in hosts]
        self._bell = Wakeup()
        self._loose: deque[bytes] = deque(maxlen=_WINDOW)
        self._latest: deque[bytes] = deque(maxlen=1)
        self._sent_s: dict[str, float] = {}
        self._backlog: dict[str, None] = {}  # oldest first
        self._listed_s = 0.0

    def post(self, message: Message, *, keep: bool = True) -> None:
        """From any thread. `keep=False` is for news that the next message repeats: no file, and no receipt."""
        data = encode(message)
        is_alert = isinstance(message, Event) and concerns_alert(message.kind)
        if not (keep and self._spool.put(data, is_alert=is_alert)):
            self._loose.append(data)
        self._bell.ring()

    def post_latest(self, message: Message) -> None:
        """For a state. It is tried once, since a late one would pass for fresh."""
        self._latest.append(encode(message))
        self._bell.ring()

    def nudge(self) -> None:
        """The speaker has something new to say."""
        self._bell.ring()

    def begin_leaving(self) -> None:
        """Send the speaker's last word. It asks for receipts, since an exit drops what a socket still holds."""
        self._is_leaving = True
        self._bell.ring()

    def finish_leaving(self, timeout_s: float) -> None:
        self._has_left.wait(timeout_s)

    def start(self) -> "SpooledSender":
        threading.Thread(target=self._run, name="courier", daemon=True).start()
        return self

    def flush(self, timeout_s: float) -> None:
        """In place of `start`, for a process that is about to end."""
        deadline_s = time.monotonic() + timeout_s
        while self._deliver() and time.monotonic() < deadline_s:
            wait(self._links, 0.02)

    def _run(self) -> None:
        while True:
            quiet_s = self._speak(self._speaker) if self._speaker else math.inf
            wait([self._bell, *self._links], min(quiet_s, _RECONNECT_S if self._deliver() else RESEND_S))
            self._bell.has_rung()

    def _speak(self, speaker: Speaker) -> float:
        """Return the time until more is due. Nothing is kept for an absent host: it gets the newest when it is back."""
        if self._is_leaving:
            if self._owed is None:
                data = encode(speaker.say()[0])
                self._owed = {link for link in self._links if link.send(_LAST_WORD.encode(), data)}
            return math.inf
        (message, every_s), now_s = speaker.say(), time.monotonic()
        quiet_s = every_s
        for link in self._links:
            said, said_s = self._said.get(link, (None, -math.inf))
            if said == message and now_s - said_s < every_s:
                quiet_s = min(quiet_s, said_s + every_s - now_s + 0.001)
            elif link.send(b"", encode(message)):
                self._said[link] = message, now_s
            else:
                quiet_s = min(quiet_s, _ABSENT_S)
        return quiet_s

    def _send(self, name: str, data: bytes) -> bool:
        return any([link.send(name.encode(), data) for link in self._links])  # noqa: C419 (all must be tried)

    def _take_receipts(self) -> None:
        for link in self._links:
            for receipt in link.receive():
                name = receipt[0].decode(errors="replace")
                if not name and len(receipt) > 1 and self._speaker:
                    self._speaker.hear(receipt[1])
                elif name == _LAST_WORD and self._owed:
                    self._owed.discard(link)
                elif self._sent_s.pop(name, None) is not None:
                    self._spool.remove(name)
                    self._backlog.pop(name, None)
        if self._owed == set():
            self._has_left.set()

    def _deliver(self) -> bool:
        """Return whether anything still waits."""
        self._take_receipts()
        if self._latest:
            self._send("", self._latest.pop())
        while self._loose:
            loose = self._loose.popleft()
            if not self._send("", loose):
                self._loose.appendleft(loose)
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
                if data is not None and not self._send(name, data):
                    break
                self._sent_s[name] = now_s
        return bool(names or self._loose)


class Envelope(NamedTuple):
    peer: bytes
    name: bytes
    message: Any


class Inbox:
    """The receiving end. Whatever is not confirmed comes again."""

    def __init__(self, address: str, port: int, key: Key, kind: Any) -> None:
        self._hub = Hub(address, port, key)
        self._kind = kind
        self.handle = self._hub.handle
        self.address_of = self._hub.address_of

    def collect(self) -> list[Envelope]:
        parcels = []
        for peer, frames in self._hub.receive():
            try:
                parcels.append(Envelope(peer, frames[0], decode(frames[-1], self._kind)))
            except WireError as error:
                # It can never be read, and unconfirmed it would block its sender's spool for ever.
                log.error("dropped a message: %s", error)
                self._hub.send(peer, frames[0])
        return parcels

    def reply(self, peer: bytes, message: Message) -> None:
        """It has no name, and so is no receipt. It may be lost."""
        self._hub.send(peer, b"", encode(message))

    def confirm(self, parcels: Iterable[Envelope]) -> None:
        for parcel in parcels:
            if parcel.name:
                self._hub.send(parcel.peer, parcel.name)
