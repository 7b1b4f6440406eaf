"""Questions from people. They prove who they are as they do to Slurm, so login nodes hold no key of ours.

One question a TCP connection: a MUNGE credential that holds it, or else a challenge, a token for both, and the
question. Then come the end of the stream and the answer.
Not ZeroMQ, which would buffer a stranger's message without limit before we could ask who sent it.
"""

import contextlib
import logging
import math
import pwd
import queue
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain
from typing import Any

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.wire import munge
from slurm_power.wire.messages import Answer, Question, decode, encode
from slurm_power.wire.porch import CHALLENGE_BYTES, WANTS_CHALLENGE, Porch, Request
from slurm_power.wire.signers import check, signers
from slurm_power.wire.sockets import Wakeup, listen_error
from slurm_power.wire.tokens import CredentialError, Signer, bound_to

log = logging.getLogger(__name__)

ANSWER_TIMEOUT_S = 10.0
CONNECT_TIMEOUT_S = 3.0
_ANSWER_TAKES_S = 1.0  # to save a change, and for the answer to reach the command
_MAX_QUESTION_BYTES = 65_536
_MAX_ANSWER_BYTES = 256 * 2**20
_MAX_CONVERSATIONS = 1000  # a thread each
MAX_WAITING_PER_USER = 200  # The tasks of an array may all end at once.
MAX_ANSWERING_PER_USER = 4
_LAST_DATA_MS = struct.Struct("52xI")  # tcpi_last_data_recv, in Linux's tcp_info


class NoAnswerError(SlurmPowerError):
    pass


class BusyError(SlurmPowerError):
    """Nothing was done, and the question may be repeated."""


@dataclass(frozen=True)
class Caller:
    uid: int
    name: str
    gives_up_s: float = math.inf  # when they stop waiting for the answer, on our monotonic clock
    signers: tuple[Signer, ...] | None = None  # whose tokens they can check; None if they came through MUNGE


Answerer = Callable[[Caller, Any], dict[str, Any]]


def _asker(uid: int, checkable: tuple[Signer, ...] | None, line: socket.socket) -> Caller:
    # The kernel takes a question even while the daemon is frozen, and so only the kernel knows when it came.
    (waited_ms,) = _LAST_DATA_MS.unpack(line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_MS.size))
    gives_up_s = time.monotonic() - waited_ms / 1000 + ANSWER_TIMEOUT_S
    try:
        return Caller(uid, pwd.getpwuid(uid).pw_name, gives_up_s, checkable)
    except KeyError:
        return Caller(uid, f"uid {uid}", gives_up_s, checkable)


def _read_all(line: socket.socket, max_bytes: int, timeout_s: float) -> bytes:
    data, deadline_s = bytearray(), time.monotonic() + timeout_s
    while len(data) <= max_bytes:
        line.settimeout(max(0.001, deadline_s - time.monotonic()))
        if not (chunk := line.recv(65_536)):
            return bytes(data)
        data += chunk
        if time.monotonic() > deadline_s:
            raise TimeoutError
    raise ConnectionAbortedError


class _Turns:
    """One user's flood of questions, or answers left unread, must not keep another's waiting or fill the memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting = Counter[int]()
        self._turns: dict[int, threading.Semaphore] = {}

    @contextlib.contextmanager
    def of(self, uid: int) -> Iterator[None]:
        with self._lock:
            self._waiting[uid] += 1
            is_flood = self._waiting[uid] > MAX_WAITING_PER_USER
            turn = self._turns.setdefault(uid, threading.Semaphore(MAX_ANSWERING_PER_USER))
        try:
            if is_flood or not turn.acquire(timeout=ANSWER_TIMEOUT_S):
                raise BusyError("too many of your questions are waiting for an answer; ask fewer at a time")
            try:
                yield
            finally:
                turn.release()
        finally:
            with self._lock:
                self._waiting[uid] -= 1
                if not self._waiting[uid]:
                    del self._waiting[uid], self._turns[uid]


def _send(line: socket.socket, answer: Answer) -> None:
    line.settimeout(ANSWER_TIMEOUT_S)
    line.sendall(encode(answer))


def _answer_in_time(answer: Answerer, asker: Caller, question: Any) -> dict[str, Any]:
    if time.monotonic() + _ANSWER_TAKES_S > asker.gives_up_s:
        # Its sender has been told that it failed, or has gone on to another daemon and given newer orders there.
        raise BusyError("the daemon got to this too late, and has changed nothing; try again")
    try:
        return answer(asker, question)
    except SlurmPowerError:
        raise
    except Exception:
        log.exception("failed to answer a question")
        raise SlurmPowerError("the daemon failed on this question; its log has the details") from None


class RpcServer:
    """The network, credentials and the user database are waited for on its own threads, never on the daemon's."""

    def __init__(self, config: Config, port: int, kind: Any, at_once: Mapping[Any, Answerer] | None = None) -> None:
        """The kinds in `at_once` are answered on those threads too, so that a crowd need not wait for a busy loop."""
        self._config = config
        self._kind = kind
        self._at_once = at_once or {}
        self._waiting: queue.SimpleQueue[tuple[Caller, Any, Future[dict[str, Any]]]] = queue.SimpleQueue()
        self._bell = Wakeup()
        self._places = threading.Semaphore(_MAX_CONVERSATIONS)
        self._turns = _Turns()
        self.handle = self._bell.handle
        address = config.controller.listen_address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            listener = socket.create_server(("" if address == "*" else address, port), family=family, backlog=1024)
        except OSError as error:
            raise listen_error(address, port, error.errno) from None
        self._porch = Porch(listener, _MAX_QUESTION_BYTES, CONNECT_TIMEOUT_S)
        threading.Thread(target=self._accept, name="desk", daemon=True).start()

    def serve(self, answer: Answerer) -> None:
        """Answer one who waits, so that the daemon's own work comes between any two answers."""
        self._bell.has_rung()
        if self._waiting.empty():
            return
        asker, question, reply = self._waiting.get()
        self._bell.ring()  # for the next in line
        try:
            reply.set_result(_answer_in_time(answer, asker, question))
        except SlurmPowerError as error:
            reply.set_exception(error)

    def _accept(self) -> None:
        for line, request in self._porch.requests():
            self._places.acquire()
            try:
                threading.Thread(target=self._converse, args=(line, request), daemon=True).start()
            except RuntimeError:  # out of threads, for now
                self._places.release()
                line.close()

    def _converse(self, line: socket.socket, request: Request) -> None:
        try:
            with line, contextlib.suppress(OSError):
                try:
                    uid, checkable, payload = self._identify(request)
                except CredentialError as error:
                    _send(line, Answer(error=str(error), is_unproven=True))
                    return
                try:
                    with self._turns.of(uid):
                        _send(line, self._reply(_asker(uid, checkable, line), decode(payload, self._kind)))
                except SlurmPowerError as error:
                    _send(line, Answer(error=str(error), is_busy=isinstance(error, BusyError)))
        finally:
            self._places.release()

    def _identify(self, request: Request) -> tuple[int, tuple[Signer, ...] | None, bytes]:
        if not request.challenge:
            uid, payload = munge.unseal(bytes(request.data), self._config.slurm.munge_socket)
            return uid, None, payload
        token, _, payload = bytes(request.data).partition(b"\n")
        if signed := check(self._config, token, bound_to("question", request.challenge, payload)):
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

    def _reply(self, asker: Caller, question: Any) -> Answer:
        for kind, answer in self._at_once.items():
            if isinstance(question, kind):
                return Answer(data=_answer_in_time(answer, asker, question))
        reply: Future[dict[str, Any]] = Future()
        self._waiting.put((asker, question, reply))
        self._bell.ring()
        return Answer(data=reply.result())


def _put(host: str, port: int, config: Config, signer: Signer | None, payload: bytes) -> Answer:
    """With no signer, through MUNGE."""
    request = b"" if signer else munge.seal(payload, config.slurm.munge_socket)
    with socket.create_connection((host, port), CONNECT_TIMEOUT_S) as line:
        if signer:
            line.settimeout(ANSWER_TIMEOUT_S)
            line.sendall(WANTS_CHALLENGE)
            with line.makefile("rb") as stream:
                challenge = stream.read(CHALLENGE_BYTES)
            if not challenge:
                raise CredentialError(f"{host} port {port} takes only MUNGE, or is crowded; compare the versions")
            request = signer.sign(bound_to("question", challenge, payload)) + b"\n" + payload
        line.sendall(request)
        line.shutdown(socket.SHUT_WR)
        if not (data := _read_all(line, _MAX_ANSWER_BYTES, ANSWER_TIMEOUT_S)):
            raise ConnectionAbortedError
    reply: Answer = decode(data, Answer)
    if reply.is_unproven:
        raise CredentialError(
            f"{host} refuses the credential from {signer.path if signer else 'munged'}: {reply.error}"
        )
    return reply


def _put_with_any_credential(
    host: str, port: int, config: Config, payload: bytes, choices: Iterable[Signer | None]
) -> Answer:
    failures = []
    for signer in choices:
        try:
            return _put(host, port, config, signer, payload)
        except CredentialError as error:
            failures.append(str(error))
    raise CredentialError("\n".join(dict.fromkeys(failures)))


def ask(
    daemon: str, hosts: Sequence[str], port: int, config: Config, question: Question, only: Sequence[Signer | None] = ()
) -> dict[str, Any]:
    """Put the question to the first host that is there. `only` limits the credentials; None among them is MUNGE."""
    payload = encode(question)
    if len(payload) > _MAX_QUESTION_BYTES // 2:  # The rest is for the credential.
        raise SlurmPowerError(f"the question is over {_MAX_QUESTION_BYTES // 2048} kB; name fewer nodes or jobs")
    for host in hosts:
        with contextlib.suppress(OSError):
            reply = _put_with_any_credential(host, port, config, payload, only or chain(signers(config), [None]))
            if reply.error:
                raise (BusyError if reply.is_busy else SlurmPowerError)(reply.error)
            return reply.data
    raise NoAnswerError(f"{daemon} does not answer at {', '.join(hosts)} port {port}; check that it runs")
