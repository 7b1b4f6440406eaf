"""Encrypted ZeroMQ sockets between holders of the cluster key. Each may be used by only one thread."""

import contextlib
import io
import os
import resource
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, Protocol

import zmq

from slurm_power.errors import SlurmPowerError
from slurm_power.wire.key import Key

MAX_MESSAGE_BYTES = 2**20
_DOMAIN = "slurm-power"
_MAX_FILES = 65_536
_MAX_BATCH = 20_000  # A flood of messages must not keep a daemon from its decisions.
_authenticators: list[object] = []  # One that is collected stops, and then anybody would be let in.

# The limits on peers that have not shown the key.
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


class Waitable(Protocol):
    @property
    def handle(self) -> Any: ...


def wait(sources: Sequence[Waitable], timeout_s: float) -> None:
    """Return once any source has something to read, or after the timeout."""
    poller = zmq.Poller()
    for source in sources:
        poller.register(source.handle, zmq.POLLIN)
    poller.poll(round(max(0, timeout_s) * 1000))


class Wakeup:
    """Lets one thread end another's `wait`."""

    def __init__(self) -> None:
        self.handle = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._counter = io.FileIO(self.handle)

    def wake(self) -> None:
        os.eventfd_write(self.handle, 1)

    def clear_wakeup(self) -> None:
        self._counter.read(8)


def open_socket(kind: int, host: str, context: zmq.Context[Any] | None = None) -> zmq.Socket[bytes]:
    opened: zmq.Socket[bytes] = (context or zmq.Context.instance()).socket(kind)
    opened.linger = 0
    opened.maxmsgsize = MAX_MESSAGE_BYTES
    opened.ipv6 = ":" in host
    return opened


def _endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def listen_error(address: str, port: int, number: int | None) -> SlurmPowerError:
    return SlurmPowerError(
        f"cannot listen on {address}:{port}: {zmq.strerror(number or 0)}; "
        "stop the daemon that has it, or change [controller] in the config"
    )


def _receive_pending(opened: zmq.Socket[bytes]) -> Iterator[list[zmq.Frame]]:
    with contextlib.suppress(zmq.Again):
        for _ in range(_MAX_BATCH):
            yield opened.recv_multipart(zmq.NOBLOCK, copy=False)


@cache
def _authenticating_context(key: Key) -> zmq.Context[Any]:
    # Imported here since it brings asyncio, which the agent does not need.
    from zmq.auth.thread import ThreadAuthenticator

    # After a restart every agent shakes hands at once, and each handshake costs about a millisecond.
    context: zmq.Context[Any] = zmq.Context(io_threads=min(4, os.cpu_count() or 1))
    authenticator = ThreadAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback(_DOMAIN, SimpleNamespace(callback=lambda _, public: public == key.public))
    _authenticators.append(authenticator)
    return context


def allow_many_files() -> int:
    """Each peer takes a file, and a shell's usual limit is 1,024. Return the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, _MAX_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


class Hub:
    """A daemon's listening socket, to which many peers connect."""

    def __init__(self, address: str, port: int, key: Key, queue: int = 1000) -> None:
        """`queue` is how many messages may wait for each peer, each way."""
        self._addresses: dict[bytes, str] = {}
        self.max_peers = allow_many_files() - 100
        self.handle = open_socket(zmq.ROUTER, address, _authenticating_context(key))
        self.handle.curve_server = True
        self.handle.curve_secretkey = key.secret
        # With a domain, libzmq refuses every peer if the authenticator is not there to ask.
        self.handle.zap_domain = _DOMAIN.encode()
        self.handle.backlog = 4096
        self.handle.hwm = queue
        HandshakeGuard(self.handle, port, self.max_peers)
        try:
            self.handle.bind(_endpoint(address, port))
        except zmq.ZMQError as error:
            self.handle.close()
            raise listen_error(address, port, error.errno) from None

    def receive(self) -> Iterator[tuple[bytes, list[bytes]]]:
        for identity, *frames in _receive_pending(self.handle):
            if (peer := identity.bytes) not in self._addresses:
                if len(self._addresses) > _MAX_FILES:  # Each reconnection is a new peer.
                    self._addresses.clear()
                self._addresses[peer] = str(frames[-1].get("Peer-Address"))
            yield peer, [frame.bytes for frame in frames]

    def address_of(self, peer: bytes) -> str:
        return self._addresses.get(peer, "")

    def send(self, peer: bytes, *frames: bytes) -> None:
        """The message is dropped if the peer is gone or stalled."""
        self.handle.send_multipart([peer, *frames], zmq.NOBLOCK)

    def close(self) -> None:
        self.handle.close()


class Link:
    """The connecting end. It reconnects by itself, and queues nothing for a peer that is not there."""

    def __init__(self, host: str, port: int, key: Key, *, sends_often: bool = False) -> None:
        """One that `sends_often`, every few seconds, needs no heartbeats: TCP itself notices a dead peer."""
        self.handle = open_socket(zmq.DEALER, host)
        self.handle.curve_serverkey = self.handle.curve_publickey = key.public
        self.handle.curve_secretkey = key.secret
        self.handle.immediate = True
        self.handle.reconnect_ivl = 250
        self.handle.reconnect_ivl_max = 1000
        self.handle.connect_timeout = 2500  # or a repaired link would wait for the kernel's ever rarer SYNs
        # Without these, a connection to a controller that lost power would stay open for many minutes.
        self.handle.tcp_maxrt = self.handle.heartbeat_timeout = 15_000
        self.handle.heartbeat_ivl = 0 if sends_often else 5000
        self.handle.connect(_endpoint(host, port))

    def send(self, *frames: bytes) -> bool:
        try:
            self.handle.send_multipart(frames, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self) -> Iterator[list[bytes]]:
        return ([frame.bytes for frame in frames] for frames in _receive_pending(self.handle))

    def close(self) -> None:
        self.handle.close()


class HandshakeGuard:
    """Disconnects peers that use a hub's memory or file descriptors without having the key.

    libzmq lets any number of peers fill a whole message's buffer before the handshake, and keeps that for 30 s. It does
    not say which they are, but the kernel's byte counts do: only a peer with the key is sent a WELCOME.
    """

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
        with contextlib.suppress(OSError, struct.error), contextlib.ExitStack() as cleanup:
            # No duplicate: it may be another file by now, and closing a copy of that would drop its locks.
            connection = socket.socket(fileno=descriptor)
            cleanup.callback(connection.detach)
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            sent, received = _TCP_INFO.unpack(info)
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
