"""Callers that do not authenticate, or that send too many requests, keep nobody else out."""

import contextlib
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurm_power.config.schema import Config
from slurm_power.lab.cluster import wait_for
from slurm_power.wire import rpc, sockets
from slurm_power.wire.messages import JobQuery, RpcResponse, decode, encode
from slurm_power.wire.rpc import RpcServer
from slurm_power.wire.sockets import MAX_MESSAGE_BYTES, Hub, Link

HOST = "127.0.0.1"
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
DEADLINE_S = 20  # before libzmq's own end of a handshake


@pytest.fixture
def call(port):
    with contextlib.ExitStack() as connections:

        def connect(data=b""):
            connection = connections.enter_context(socket.create_connection((HOST, port), DEADLINE_S))
            with contextlib.suppress(ConnectionError):
                connection.sendall(data)
            return connection

        yield connect


def read_to_end(connection):
    with contextlib.suppress(ConnectionError), connection.makefile("rb") as stream:
        return stream.read()
    return b""


@pytest.fixture
def is_agent_connected(key, port):
    """Checks its first connection: one that was cut and made again would be another peer."""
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
def test_a_hub_disconnects_a_peer_without_the_key(is_agent_connected, call, data):
    assert len(read_to_end(call(data))) <= len(GREETING)
    assert is_agent_connected()


def test_a_full_hub_drops_its_oldest_peers_without_the_key(monkeypatch, is_agent_connected, call):
    monkeypatch.setattr(sockets, "MAX_UNAUTHENTICATED", 3)
    connections = [call() for _ in range(10)]
    assert len(read_to_end(connections[0])) <= len(GREETING)
    assert is_agent_connected()


@pytest.mark.parametrize("begins_with", ["the opening", "a welcome"])
def test_in_a_burst_more_may_wait_for_their_handshakes(monkeypatch, key, port, call, begins_with):
    monkeypatch.setattr(sockets, "MAX_UNAUTHENTICATED", 3)
    monkeypatch.setattr(sockets, "MAX_IN_BURST", 8)
    monkeypatch.setattr(sockets, "BURST_S", 600 if begins_with == "the opening" else 0)
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(contextlib.closing(Hub(HOST, port, key)))
        if begins_with == "a welcome":
            monkeypatch.setattr(sockets, "BURST_S", 600)
            link = stack.enter_context(contextlib.closing(Link(HOST, port, key)))
            wait_for("the message", lambda: link.send(b"!") and dict(hub.receive()), DEADLINE_S)
        connections = []
        for _ in range(10):
            connections.append(call())
            assert connections[-1].recv(1)  # One that has not been greeted yet would be passed over.
        for connection in connections[:2]:
            read_to_end(connection)
        # The guard comes to this one last, so by its end it has judged the others.
        connections[-1].sendall(GREETING + b"\x06" + struct.pack(">Q", MAX_MESSAGE_BYTES) + bytes(2000))
        read_to_end(connections[-1])
        hang_ups = select.poll()
        for connection in connections[2:-1]:
            hang_ups.register(connection, select.POLLRDHUP)
        assert hang_ups.poll(0) == []


@pytest.fixture
def server(port, monkeypatch):
    """In place of MUNGE, a credential's first byte is its uid."""
    monkeypatch.setattr(rpc.munge, "unseal", lambda credential, _: (credential[0], credential[1:]))
    monkeypatch.setattr(rpc, "CONNECT_TIMEOUT_S", 600)
    monkeypatch.setattr(rpc, "RESPONSE_TIMEOUT_S", 600)
    return RpcServer(Config(), port, JobQuery)


def send_request(call, uid):
    connection = call(bytes([uid]) + encode(JobQuery("7")))
    connection.shutdown(socket.SHUT_WR)
    return connection


def response_to(connection, server, answer=lambda caller, _: {"uid": caller.uid}):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(read_to_end, connection)
        wait_for("the answer", lambda: server.serve(answer) or reply.done(), DEADLINE_S)
        return decode(reply.result(), RpcResponse)


def test_a_question_whose_command_has_given_up_is_not_acted_on(server, call, monkeypatch):
    monkeypatch.setattr(rpc, "_HANDLING_S", 601)
    asked = []
    answer = response_to(send_request(call, 0), server, lambda caller, _: asked.append(caller) or {})
    assert "too late, and has changed nothing" in answer.error
    assert asked == []


def test_silent_callers_keep_no_question_waiting(server, call, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_UNFINISHED_REQUESTS", 40)
    silent = [call(b"M") for _ in range(50)]
    assert response_to(send_request(call, 0), server).data == {"uid": 0}
    assert read_to_end(silent[0]) == b""


def test_a_user_who_floods_and_never_reads_holds_up_only_that_user(server, call, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_WAITING_PER_USER", 40)
    connections, answered, large = [send_request(call, 1) for _ in range(41)], [], bytes(2**24)

    def answer(caller, _):
        answered.append(caller.uid)
        return {"data": large if caller.uid else b""}

    (refused,), _, _ = select.select(connections, [], [], DEADLINE_S)
    assert "ask fewer at a time" in decode(read_to_end(refused), RpcResponse).error
    assert response_to(send_request(call, 0), server, answer).error is None
    assert answered == [1] * rpc.MAX_ACTIVE_PER_USER + [0]


def test_a_request_that_is_not_finished_in_time_is_dropped(server, call, monkeypatch):
    monkeypatch.setattr(rpc, "CONNECT_TIMEOUT_S", 0.1)
    assert read_to_end(call(b"\0" + encode(JobQuery("7")))) == b""
