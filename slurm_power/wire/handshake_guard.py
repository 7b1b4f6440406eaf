"""Hangs up on peers that hold a hub's memory or files without having the key.

libzmq lets any peer fill a whole message's buffer before the handshake, keeps that for 30 s, and sets no limit on such
peers. It does not say which they are, but the kernel's counts of bytes do: only a peer with the key gets a welcome.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from typing import Any

import zmq

MAX_STRANGERS = 1000  # Each holds about 20 kB.
# After a restart or an outage every agent comes at once, and one that is turned away starts its handshake over.
MAX_IN_A_RUSH = 12_000
RUSH_S = 5.0  # from the hub's opening, and from each welcome
_MAX_UNWELCOMED_SENT_BYTES = 128  # Our greeting has 64, and the welcome 170 more.
_MAX_UNWELCOMED_RECEIVED_BYTES = 1024  # A peer's greeting and hello have 266.
_HANDSHAKE_S = 30.0
_LOOK_S = 0.1
_EVENT = struct.Struct("=HI")  # its kind, and a descriptor
_TCP_INFO = struct.Struct("=120xQQ")  # as far as tcpi_bytes_acked and tcpi_bytes_received


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Not a duplicate: the number may be another file's by now, and closing a copy of that would drop its locks."""
    line = socket.socket(fileno=descriptor)
    try:
        yield line
    finally:
        line.detach()


class HandshakeGuard:
    def __init__(self, hub: zmq.Socket[Any], port: int, max_peers: int) -> None:
        self._port = port
        self._max_in_a_rush = max(MAX_STRANGERS, min(MAX_IN_A_RUSH, max_peers // 2))
        self._rush_ends_s = time.monotonic() + RUSH_S
        self._accepted_s: dict[int, float] = {}  # by descriptor, oldest first
        address = f"inproc://sentry-{os.urandom(8).hex()}"
        hub.monitor(address, zmq.EVENT_ACCEPTED | zmq.EVENT_MONITOR_STOPPED)
        self._events = hub.context.socket(zmq.PAIR)
        self._events.rcvhwm = 0  # With a full queue, libzmq would stop serving every peer.
        self._events.connect(address)
        threading.Thread(target=self._run, name="sentry", daemon=True).start()

    def _run(self) -> None:
        with self._events:
            while self._take_events():
                crowd = len(self._accepted_s)
                for descriptor, accepted_s in list(self._accepted_s.items()):
                    room = self._max_in_a_rush if time.monotonic() < self._rush_ends_s else MAX_STRANGERS
                    if self._settle(descriptor, crowd > room) or time.monotonic() - accepted_s > _HANDSHAKE_S:
                        del self._accepted_s[descriptor]
                        crowd -= 1
                time.sleep(_LOOK_S)

    def _take_events(self) -> bool:
        """Wait while there is nobody to watch. Return whether the hub is still open."""
        while self._events.poll(0 if self._accepted_s else None):
            kind, descriptor = _EVENT.unpack(self._events.recv_multipart()[0])
            if kind == zmq.EVENT_MONITOR_STOPPED:
                return False
            self._accepted_s.pop(descriptor, None)
            self._accepted_s[descriptor] = time.monotonic()
        return True

    def _settle(self, descriptor: int, is_crowded: bool) -> bool:
        """Return whether it needs no more watching."""
        with contextlib.suppress(OSError, struct.error), _borrowed(descriptor) as line:
            sent, received = _TCP_INFO.unpack(line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
            if line.getsockname()[1] != self._port:
                return True
            if sent > _MAX_UNWELCOMED_SENT_BYTES:
                self._rush_ends_s = time.monotonic() + RUSH_S
                return True
            # A kernel that keeps no counts says 0, and must not cost the agents their lines.
            if received <= _MAX_UNWELCOMED_RECEIVED_BYTES and not (is_crowded and sent):
                return False
            line.shutdown(socket.SHUT_RDWR)
        return True
