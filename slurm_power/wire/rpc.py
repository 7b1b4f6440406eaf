"""Requests from commands and jobs to the daemons: `ask` is the client, and `RpcServer` the server.

Callers prove who they are as they do to Slurm, so login nodes hold no key of ours. Each TCP connection carries one
request, in one of two forms:

- a MUNGE credential with the request inside it;
- WANTS_CHALLENGE, to which the server replies with random bytes, and then a token, a newline and the request.
  The token signs both the random bytes and the request, so it cannot be replayed.

The caller then closes its half of the connection, and reads the response.
This does not use ZeroMQ, which would buffer a message without limit before we could check who sent it.
"""

import contextlib
import logging
import math
import os
import pwd
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.wire import munge
from slurm_power.wire.messages import RpcRequest, RpcResponse, decode, encode
from slurm_power.wire.sockets import Wakeup, listen_error
from slurm_power.wire.tokens import CredentialError, Signer, bound_to, signers, verify_token

log = logging.getLogger(__name__)

WANTS_CHALLENGE = b"?"
CHALLENGE_BYTES = 16
CONNECT_TIMEOUT_S = 3.0  # also the time that a caller has to send its whole request
RESPONSE_TIMEOUT_S = 10.0
_HANDLING_S = 1.0  # to save a change, and for the response to reach the caller
_MAX_REQUEST_BYTES = 65_536
_MAX_RESPONSE_BYTES = 256 * 2**20
MAX_UNFINISHED_REQUESTS = 256
_MAX_CONNECTIONS = 1000 + MAX_UNFINISHED_REQUESTS  # Each has a thread.
MAX_WAITING_PER_USER = 200  # The tasks of an array may all end at once.
MAX_ACTIVE_PER_USER = 4
_LAST_DATA_MS = struct.Struct("52xI")  # tcpi_last_data_recv, in Linux's tcp_info


class NoResponseError(SlurmPowerError):
    pass


class BusyError(SlurmPowerError):
    """Nothing was done, and the request may be repeated."""


@dataclass(frozen=True)
class Caller:
    uid: int
    name: str
    deadline_s: float = math.inf  # when the caller stops waiting for the response, on our monotonic clock
    signers: tuple[Signer, ...] | None = None  # those whose tokens the caller can verify; None if it used MUNGE


RequestHandler = Callable[[Caller, Any], dict[str, Any]]


def _read_to_end(connection: socket.socket, max_bytes: int, deadline_s: float) -> bytes:
    """Raise OSError if the stream is empty, too long or too slow."""
    data = bytearray()
    while len(data) <= max_bytes:
        if (left_s := deadline_s - time.monotonic()) <= 0:
            raise TimeoutError
        connection.settimeout(left_s)
        if not (chunk := connection.recv(65_536)):
            break
        data += chunk
    if not 0 < len(data) <= max_bytes:
        raise ConnectionAbortedError
    return bytes(data)


def ask(
    daemon: str,
    hosts: Sequence[str],
    port: int,
    config: Config,
    question: RpcRequest,
    only: Sequence[Signer | None] = (),
) -> dict[str, Any]:
    """Send the request to the first host that responds. `only` limits the credentials to try; None there is MUNGE."""
    payload = encode(question)
    if len(payload) > _MAX_REQUEST_BYTES // 2:  # The rest is for the credential.
        raise SlurmPowerError(f"the question is over {_MAX_REQUEST_BYTES // 2048} kB; name fewer nodes or jobs")
    for host in hosts:
        refusals = []
        for signer in only or chain(signers(config), [None]):
            try:
                return _call(host, port, config, signer, payload)
            except CredentialError as error:
                refusals.append(str(error))
            except OSError:
                break
        else:
            raise CredentialError("\n".join(dict.fromkeys(refusals)))
    raise NoResponseError(f"{daemon} does not answer at {', '.join(hosts)} port {port}; check that it runs")


def _call(host: str, port: int, config: Config, signer: Signer | None, payload: bytes) -> dict[str, Any]:
    """With no signer, use MUNGE."""
    request = b"" if signer else munge.seal(payload, config.slurm.munge_socket)
    with socket.create_connection((host, port), CONNECT_TIMEOUT_S) as connection:
        if signer:
            connection.settimeout(RESPONSE_TIMEOUT_S)
            connection.sendall(WANTS_CHALLENGE)
            with connection.makefile("rb") as stream:
                challenge = stream.read(CHALLENGE_BYTES)
            if not challenge:  # The first release's daemons hang up here.
                raise CredentialError(f"{host} port {port} takes only MUNGE, or is crowded; compare the versions")
            request = signer.sign(bound_to("question", challenge, payload)) + b"\n" + payload
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        data = _read_to_end(connection, _MAX_RESPONSE_BYTES, time.monotonic() + RESPONSE_TIMEOUT_S)
    response: RpcResponse = decode(data, RpcResponse)
    if response.is_credential_refused:
        source = signer.path if signer else "munged"
        raise CredentialError(f"{host} refuses the credential from {source}: {response.error}")
    if response.is_busy:
        raise BusyError(response.error)
    if response.error:
        raise SlurmPowerError(response.error)
    return response.data


class Gate:
    """Lets a few callers in at once and a few more wait, and turns the rest away with a BusyError."""

    def __init__(self, max_active: int, max_callers: int, timeout_s: float) -> None:
        self._limits = (threading.Semaphore(max_callers), 0.0), (threading.Semaphore(max_active), timeout_s)

    @contextlib.contextmanager
    def entered(self, refusal: str) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for semaphore, timeout_s in self._limits:
                if not semaphore.acquire(timeout=timeout_s):
                    raise BusyError(refusal)
                held.callback(semaphore.release)
            yield


class RpcServer:
    """Waits for the network, credentials and the user database on threads of its own, never on the daemon's.

    The daemon's loop waits on `handle`, and calls `serve` for each request.
    """

    def __init__(
        self, config: Config, port: int, kind: Any, immediate_handlers: Mapping[Any, RequestHandler] | None = None
    ) -> None:
        """`kind` is the union of the requests to accept. `immediate_handlers` run without the daemon's loop."""
        self._config = config
        self._kind = kind
        self._immediate_handlers = immediate_handlers or {}
        self._queue: queue.SimpleQueue[tuple[Caller, Any, Future[dict[str, Any]]]] = queue.SimpleQueue()
        self._free_connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._lock = threading.Lock()
        self._unfinished: dict[socket.socket, None] = {}  # oldest first
        # By uid. One user's flood of requests, or responses left unread, must not delay another or fill the memory.
        self._gates = WeakValueDictionary[int, Gate]()
        self._wakeup = Wakeup()
        self.handle = self._wakeup.handle
        address = config.controller.listen_address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            listener = socket.create_server(("" if address == "*" else address, port), family=family, backlog=1024)
        except OSError as error:
            raise listen_error(address, port, error.errno) from None
        threading.Thread(target=self._accept_forever, args=(listener,), name="rpc", daemon=True).start()

    def serve(self, handler: RequestHandler) -> None:
        """Handle at most one request, so that the daemon's own work runs between any two."""
        self._wakeup.clear_wakeup()
        if self._queue.empty():
            return
        caller, request, result = self._queue.get()
        self._wakeup.wake()  # for the next in the queue
        try:
            result.set_result(_handle_unless_late(handler, caller, request))
        except SlurmPowerError as error:
            result.set_exception(error)

    def _accept_forever(self, listener: socket.socket) -> None:
        """Each request is read on its own thread. Nobody is authenticated yet, so time, size and number are limited."""
        while True:
            self._free_connections.acquire()
            try:
                connection, _ = listener.accept()
                threading.Thread(target=self._serve_connection, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError) as error:
                self._free_connections.release()
                if not isinstance(error, ConnectionError):
                    time.sleep(1)  # With no file descriptor or thread left, the next try would fail at once too.

    def _serve_connection(self, connection: socket.socket) -> None:
        with self._lock:
            self._unfinished[connection] = None
            if len(self._unfinished) > MAX_UNFINISHED_REQUESTS:  # Drop the oldest, since a real caller sends at once.
                del self._unfinished[oldest := next(iter(self._unfinished))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        try:
            with contextlib.suppress(OSError):
                self._respond(connection, *self._read_request(connection))
        finally:
            connection.close()
            self._free_connections.release()

    def _read_request(self, connection: socket.socket) -> tuple[bytes, bytes]:
        """Return the challenge, if the caller wanted one, and what it then sent."""
        deadline_s, challenge = time.monotonic() + CONNECT_TIMEOUT_S, b""
        try:
            connection.settimeout(CONNECT_TIMEOUT_S)
            if connection.recv(1, socket.MSG_PEEK) == WANTS_CHALLENGE:
                connection.recv(1)
                connection.sendall(challenge := os.urandom(CHALLENGE_BYTES))
            return challenge, _read_to_end(connection, _MAX_REQUEST_BYTES, deadline_s)
        finally:
            with self._lock:
                if connection not in self._unfinished:
                    raise ConnectionAbortedError  # It was dropped, so its request may be cut short.
                del self._unfinished[connection]

    def _respond(self, connection: socket.socket, challenge: bytes, data: bytes) -> None:
        connection.settimeout(RESPONSE_TIMEOUT_S)
        try:
            uid, verifiable, payload = self._authenticate(challenge, data)
        except CredentialError as error:
            connection.sendall(encode(RpcResponse(error=str(error), is_credential_refused=True)))
            return
        with self._lock:
            gate = self._gates.setdefault(uid, Gate(MAX_ACTIVE_PER_USER, MAX_WAITING_PER_USER, RESPONSE_TIMEOUT_S))
        try:
            with gate.entered("too many of your questions are waiting for an answer; ask fewer at a time"):
                result = self._dispatch(_caller(uid, verifiable, connection), decode(payload, self._kind))
                connection.sendall(encode(RpcResponse(data=result)))
        except SlurmPowerError as error:
            connection.sendall(encode(RpcResponse(error=str(error), is_busy=isinstance(error, BusyError))))

    def _authenticate(self, challenge: bytes, data: bytes) -> tuple[int, tuple[Signer, ...] | None, bytes]:
        """Return the caller's uid, the signers that the caller can verify, and the encoded request."""
        if not challenge:
            uid, payload = munge.unseal(data, self._config.slurm.munge_socket)
            return uid, None, payload
        token, _, payload = data.partition(b"\n")
        if signed := verify_token(self._config, token, bound_to("question", challenge, payload)):
            return *signed, payload
        if self._config.slurm.munge_socket:
            raise CredentialError(
                "its daemons were started with munge_socket, so they take only MUNGE and their own cluster key; "
                "under auth/slurm, take it out of [slurm] on the controller and restart them"
            )
        raise CredentialError(
            "no key that its daemons trust has signed it; check that both hosts have the same key, "
            "and run `slurm-power doctor` on the controller"
        )

    def _dispatch(self, caller: Caller, request: Any) -> dict[str, Any]:
        for kind, handler in self._immediate_handlers.items():
            if isinstance(request, kind):
                return _handle_unless_late(handler, caller, request)
        result: Future[dict[str, Any]] = Future()
        self._queue.put((caller, request, result))
        self._wakeup.wake()
        return result.result()


def _caller(uid: int, verifiable: tuple[Signer, ...] | None, connection: socket.socket) -> Caller:
    # The kernel receives a request even while the daemon is frozen, so only the kernel knows when it came.
    (waited_ms,) = _LAST_DATA_MS.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_MS.size))
    deadline_s = time.monotonic() - waited_ms / 1000 + RESPONSE_TIMEOUT_S
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = f"uid {uid}"
    return Caller(uid, name, deadline_s, verifiable)


def _handle_unless_late(handler: RequestHandler, caller: Caller, request: Any) -> dict[str, Any]:
    if time.monotonic() + _HANDLING_S > caller.deadline_s:
        # The caller has reported a failure by now, or has gone on to another daemon and made newer changes there.
        raise BusyError("the daemon got to this too late, and has changed nothing; try again")
    try:
        return handler(caller, request)
    except SlurmPowerError:
        raise
    except Exception:
        log.exception("failed to handle a request")
        raise SlurmPowerError("the daemon failed on this question; its log has the details") from None
