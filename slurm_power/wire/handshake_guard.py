"""Disconnects peers that use a hub's memory or file descriptors without having the key.

libzmq lets any peer fill a whole message's buffer before the handshake, keeps that for 30 s, and sets no limit on such
peers. It does not say which they are, but the kernel's byte counts do: only a peer with the key is sent a WELCOME.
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

MAX_UNAUTHENTICATED = 1000  # Each holds about 20 kB.
# After a restart or an outage every agent comes at once, and one that is dropped starts its handshake over.
MAX_IN_BURST = 12_000
BURST_S = 5.0  # The higher limit holds this long after the hub opens, and after each WELCOME.
_MAX_UNWELCOMED_SENT_BYTES = 128  # Our greeting has 64, and WELCOME 170 more.
_MAX_UNWELCOMED_RECEIVED_BYTES = 1024  # A peer's greeting and HELLO have 266.
_HANDSHAKE_TIMEOUT_S = 30.0
_CHECK_EVERY_S = 0.1
_EVENT = struct.Struct("=HI")  # its kind, and a descriptor
_TCP_INFO = struct.Struct("=120xQQ")  # as far as tcpi_bytes_acked and tcpi_bytes_received


@contextlib.contextmanager
def _borrow_socket(descriptor: int) -> Iterator[socket.socket]:
    """Use it without a duplicate: it may be another file by now, and closing a copy of that would drop its locks."""
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


class HandshakeGuard:
    def __init__(self, hub: zmq.Socket[Any], port: int, max_peers: int) -> None:
        self._port = port
        self._max_in_burst = max(MAX_UNAUTHENTICATED, min(MAX_IN_BURST, max_peers // 2))
        self._burst_ends_s = time.monotonic() + BURST_S
        self._accepted_s: dict[int, float] = {}  # by descriptor, oldest first
        address = f"inproc://handshake-guard-{os.urandom(8).hex()}"
        hub.monitor(address, zmq.EVENT_ACCEPTED | zmq.EVENT_MONITOR_STOPPED)
        self._events = hub.context.socket(zmq.PAIR)
        self._events.rcvhwm = 0  # With a full queue, libzmq would stop serving every peer.
        self._events.connect(address)
        threading.Thread(target=self._run, name="handshake guard", daemon=True).start()

    def _run(self) -> None:
        with self._events:
            while self._read_events():
                watched = len(self._accepted_s)
                for descriptor, accepted_s in list(self._accepted_s.items()):
                    limit = self._max_in_burst if time.monotonic() < self._burst_ends_s else MAX_UNAUTHENTICATED
                    is_done = self._check_peer(descriptor, is_over_limit=watched > limit)
                    if is_done or time.monotonic() - accepted_s > _HANDSHAKE_TIMEOUT_S:
                        del self._accepted_s[descriptor]
                        watched -= 1
                time.sleep(_CHECK_EVERY_S)

    def _read_events(self) -> bool:
        """Wait while there is nobody to watch. Return whether the hub is still open."""
        while self._events.poll(0 if self._accepted_s else None):
            kind, descriptor = _EVENT.unpack(self._events.recv_multipart()[0])
            if kind == zmq.EVENT_MONITOR_STOPPED:
                return False
            self._accepted_s.pop(descriptor, None)
            self._accepted_s[descriptor] = time.monotonic()
        return True

    def _check_peer(self, descriptor: int, is_over_limit: bool) -> bool:
        """Disconnect it if it has sent too much, or there are too many. Return whether it needs no more watching."""
        with contextlib.suppress(OSError, struct.error), _borrow_socket(descriptor) as connection:
            sent, received = _TCP_INFO.unpack(
                connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            )
            if connection.getsockname()[1] != self._port:
                return True
            if sent > _MAX_UNWELCOMED_SENT_BYTES:
                self._burst_ends_s = time.monotonic() + BURST_S
                return True
            # A kernel that keeps no counts says 0, and must not cost the agents their connections.
            if received <= _MAX_UNWELCOMED_RECEIVED_BYTES and not (is_over_limit and sent):
                return False
            connection.shutdown(socket.SHUT_RDWR)
        return True
