"""Callers who prove nothing, or who ask too much, keep nobody else out."""

import contextlib
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurm_power.config.schema import Config
from slurm_power.lab.cluster import wait_for
from slurm_power.wire import handshake_guard, porch
from slurm_power.wire import rpc as desk_module
from slurm_power.wire.messages import Answer, JobQuery, decode, encode
from slurm_power.wire.rpc import RpcServer
from slurm_power.wire.sockets import MAX_MESSAGE_BYTES, Hub, Link

HOST = "127.0.0.1"
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
DEADLINE_S = 20  # before libzmq's own end of a handshake


@pytest.fixture
def call(port):
    with contextlib.ExitStack() as lines:

        def connect(data=b""):
            line = lines.enter_context(socket.create_connection((HOST, port), DEADLINE_S))
            with contextlib.suppress(ConnectionError):
                line.sendall(data)
            return line

        yield connect


def heard_until_the_end(line):
    with contextlib.suppress(ConnectionError), line.makefile("rb") as stream:
        return stream.read()
    return b""


@pytest.fixture
def is_friend_heard(key, port):
    """On its first line: one that was cut and made again would be another peer."""
    with contextlib.closing(Hub(HOST, port, key)) as hub, contextlib.closing(Link(HOST, port, key)) as link:

        def peer():
            wait_for("the connection", lambda: link.send(bytes(100_000)), DEADLINE_S)
            return wait_for("the message", lambda: dict(hub.receive()), DEADLINE_S).keys()

        first = peer()
        yield lambda: peer() == first


@pytest.mark.parametrize(
    "data",
    [
        GREETING + b"\x06" + struct.pack(">Q", MAX_MESSAGE_BYTES) + bytes(100_000),
        GREETING + b"\x06" + struct.pack(">Q", 2**63),
        b"GET / HTTP/1.1\r\n\r\n",
    ],
    ids=["an unfinished frame", "an oversized frame", "another protocol"],
)
def test_a_hub_hangs_up_on_a_stranger(is_friend_heard, call, data):
    assert len(heard_until_the_end(call(data))) <= len(GREETING)
    assert is_friend_heard()


def test_a_crowd_at_a_hub_loses_its_oldest_strangers_and_no_friend(monkeypatch, is_friend_heard, call):
    monkeypatch.setattr(handshake_guard, "MAX_STRANGERS", 3)
    lines = [call() for _ in range(10)]
    assert len(heard_until_the_end(lines[0])) <= len(GREETING)
    assert is_friend_heard()


@pytest.mark.parametrize("begins_with", ["the opening", "a welcome"])
def test_in_a_rush_more_may_wait_for_their_handshakes(monkeypatch, key, port, call, begins_with):
    monkeypatch.setattr(handshake_guard, "MAX_STRANGERS", 3)
    monkeypatch.setattr(handshake_guard, "MAX_IN_A_RUSH", 8)
    monkeypatch.setattr(handshake_guard, "RUSH_S", 600 if begins_with == "the opening" else 0)
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(contextlib.closing(Hub(HOST, port, key)))
        if begins_with == "a welcome":
            monkeypatch.setattr(handshake_guard, "RUSH_S", 600)
            link = stack.enter_context(contextlib.closing(Link(HOST, port, key)))
            wait_for("the message", lambda: link.send(b"!") and dict(hub.receive()), DEADLINE_S)
        lines = []
        for _ in range(10):
            lines.append(call())
            assert lines[-1].recv(1)  # One that has not been greeted yet would be passed over.
        for line in lines[:2]:
            heard_until_the_end(line)
        # The sentry comes to this one last, so by its end it has judged the others.
        lines[-1].sendall(GREETING + b"\x06" + struct.pack(">Q", MAX_MESSAGE_BYTES) + bytes(2000))
        heard_until_the_end(lines[-1])
        hang_ups = select.poll()
        for line in lines[2:-1]:
            hang_ups.register(line, select.POLLRDHUP)
        assert hang_ups.poll(0) == []


@pytest.fixture
def desk(port, monkeypatch):
    """In place of MUNGE, a credential's first byte is its uid."""
    monkeypatch.setattr(desk_module.munge, "unseal", lambda credential, _: (credential[0], credential[1:]))
    monkeypatch.setattr(desk_module, "CONNECT_TIMEOUT_S", 600)
    monkeypatch.setattr(desk_module, "ANSWER_TIMEOUT_S", 600)
    return RpcServer(Config(), port, JobQuery)


def put(call, uid):
    line = call(bytes([uid]) + encode(JobQuery("7")))
    line.shutdown(socket.SHUT_WR)
    return line


def answer_to(line, desk, answer=lambda asker, _: {"uid": asker.uid}):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(heard_until_the_end, line)
        wait_for("the answer", lambda: desk.serve(answer) or reply.done(), DEADLINE_S)
        return decode(reply.result(), Answer)


def test_a_question_whose_command_has_given_up_is_not_acted_on(desk, call, monkeypatch):
    monkeypatch.setattr(desk_module, "_ANSWER_TAKES_S", 601)
    asked = []
    answer = answer_to(put(call, 0), desk, lambda asker, _: asked.append(asker) or {})
    assert "too late, and has changed nothing" in answer.error
    assert asked == []


def test_silent_callers_keep_no_question_waiting(desk, call, monkeypatch):
    monkeypatch.setattr(porch, "MAX_CALLERS", 40)
    silent = [call(b"M") for _ in range(50)]
    assert answer_to(put(call, 0), desk).data == {"uid": 0}
    assert heard_until_the_end(silent[0]) == b""


def test_a_user_who_floods_and_never_reads_holds_up_only_that_user(desk, call, monkeypatch):
    monkeypatch.setattr(desk_module, "MAX_WAITING_PER_USER", 40)
    lines, answered, large = [put(call, 1) for _ in range(41)], [], bytes(2**24)

    def answer(asker, _):
        answered.append(asker.uid)
        return {"data": large if asker.uid else b""}

    (refused,), _, _ = select.select(lines, [], [], DEADLINE_S)
    assert "ask fewer at a time" in decode(heard_until_the_end(refused), Answer).error
    assert answer_to(put(call, 0), desk, answer).error is None
    assert answered == [1] * desk_module.MAX_ANSWERING_PER_USER + [0]
