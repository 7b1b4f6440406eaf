"""Encrypted ZeroMQ sockets between holders of the cluster key. Each may be used by only one thread."""

import os
import resource
import socket
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Protocol

import zmq

from slurm_power.errors import SlurmPowerError
from slurm_power.wire.handshake_guard import HandshakeGuard
from slurm_power.wire.key import Key

MAX_MESSAGE_BYTES = 2**20
_DOMAIN = "slurm-power"
# pyzmq's flags are enums, and its multipart calls spend more on those than on a small message.
_NOBLOCK, _NOBLOCK_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_MAX_FILES = 65_536
_MAX_BATCH = 20_000  # A flood of messages must not keep a daemon from its decisions.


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
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.handle = self._reader.fileno()

    def wake(self) -> None:
        try:
            self._writer.send(b"!")
        except BlockingIOError:
            return  # The buffer is full of earlier wake-ups.

    def clear_wakeup(self) -> bool:
        """Clear the wake-up, and return whether there was one."""
        try:
            return bool(self._reader.recv(65_536))
        except BlockingIOError:
            return False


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


def _receive_pending(opened: zmq.Socket[bytes], addresses: dict[bytes, str] | None = None) -> Iterator[list[bytes]]:
    """Yield the messages that have arrived, and record each new peer's address in `addresses`."""
    for _ in range(_MAX_BATCH):
        try:
            frames = [opened.recv(_NOBLOCK, copy=False)]
        except zmq.Again:
            return
        while frames[-1].more:
            frames.append(opened.recv(_NOBLOCK, copy=False))
        parts = [frame.bytes for frame in frames]
        if addresses is not None and parts[0] not in addresses:
            if len(addresses) > _MAX_FILES:  # Each reconnection is a new peer.
                addresses.clear()
            addresses[parts[0]] = str(frames[-1].get("Peer-Address"))
        yield parts


def _send(opened: zmq.Socket[bytes], *frames: bytes) -> None:
    for frame in frames[:-1]:
        opened.send(frame, _NOBLOCK_MORE)
    opened.send(frames[-1], _NOBLOCK)


class _KeyCheck:
    def __init__(self, key: Key) -> None:
        self._public = key.public

    def callback(self, _domain: str, public: bytes) -> bool:
        return public == self._public


@cache
def _authenticating_context(key: Key) -> zmq.Context[Any]:
    # Imported here since it brings asyncio, which the agent does not need.
    from zmq.auth.thread import ThreadAuthenticator

    # After a restart every agent shakes hands at once, and each handshake costs about a millisecond.
    context: zmq.Context[Any] = zmq.Context(io_threads=min(4, os.cpu_count() or 1))
    authenticator = ThreadAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback(_DOMAIN, _KeyCheck(key))
    _authenticators.append(authenticator)
    return context


_authenticators: list[object] = []  # One that is collected stops, and then anybody would be let in.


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
        for peer, *frames in _receive_pending(self.handle, self._addresses):
            yield peer, frames

    def address_of(self, peer: bytes) -> str:
        return self._addresses.get(peer, "")

    def send(self, peer: bytes, *frames: bytes) -> None:
        """The message is dropped if the peer is gone or stalled."""
        _send(self.handle, peer, *frames)

    def close(self) -> None:
        self.handle.close()


class Link:
    """The connecting end. It reconnects by itself, and queues nothing for a peer that is not there."""

    def __init__(self, host: str, port: int, key: Key, *, sends_often: bool = False) -> None:
        """A chatty link sends every few seconds, so TCP itself notices a dead peer, and it needs no heartbeats."""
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
            _send(self.handle, *frames)
        except zmq.Again:
            return False
        return True

    def receive(self) -> Iterator[list[bytes]]:
        return _receive_pending(self.handle)

    def close(self) -> None:
        self.handle.close()
