import socket

import pytest
import zmq

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event, Record
from slurm_power.history.spool import Spool
from slurm_power.lab.cluster import wait_for
from slurm_power.wire.key import create_key, load_key
from slurm_power.wire.messages import JobQuery, Lease, WireError, decode, encode
from slurm_power.wire.rpc import RpcServer
from slurm_power.wire.sockets import Hub, Link, open_socket
from slurm_power.wire.spooled_sender import Inbox, SpooledSender

HOST = "127.0.0.1"


def test_only_holders_of_the_key_get_through(tmp_path, key, port):
    hub = Hub(HOST, port, key)
    create_key(tmp_path / "other")
    other = load_key(tmp_path / "other")
    # One sends in the clear, and one knows the server's public key but has another pair of its own.
    strangers = [open_socket(zmq.DEALER, HOST) for _ in range(2)]
    strangers[1].curve_serverkey, strangers[1].curve_publickey, strangers[1].curve_secretkey = (
        key.public,
        other.public,
        other.secret,
    )
    for stranger in strangers:
        failures = stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        stranger.connect(f"tcp://{HOST}:{port}")
        stranger.send(b"stranger", zmq.NOBLOCK)
        assert failures.poll(30_000)
    link = Link(HOST, port, key)
    wait_for("the connection", lambda: link.send(b"friend"), 30)
    assert [frames for _, frames in wait_for("the message", lambda: list(hub.receive()), 30)] == [[b"friend"]]
    for each in (*strangers, link, hub):
        each.close()


def test_a_message_comes_again_until_it_is_confirmed(tmp_path, key, port):
    spool, event = Spool(tmp_path / "spool"), Event(kind="test", summary="kept")
    SpooledSender(spool, [HOST], port, key).start().post(event)
    inbox = Inbox(HOST, port, key, Record)
    for _ in range(2):
        envelopes = wait_for("a delivery", inbox.collect, 30)
        assert envelopes[0].message == event
        assert spool.names()
    inbox.confirm(envelopes)
    wait_for("an empty spool", lambda: not spool.names(), 30)


def test_an_unreadable_message_does_not_block_the_spool(tmp_path, key, port):
    spool = Spool(tmp_path / "spool")
    spool.put(b"")
    SpooledSender(spool, [HOST], port, key).start()
    inbox = Inbox(HOST, port, key, Record)
    wait_for("an empty spool", lambda: not inbox.collect() and not spool.names(), 30)
    assert spool.names() == []


def test_a_message_of_another_version_or_kind_is_refused():
    data = encode(Event(kind="test", summary=""))
    with pytest.raises(WireError, match="version 2"):
        decode(b"\x02" + data[1:], Event)
    with pytest.raises(WireError, match="cannot be read"):
        decode(data, Lease)


def test_the_key_file_is_guarded(tmp_path, key):
    path = tmp_path / "key"
    assert key.secret.decode() not in repr(key)
    with pytest.raises(SlurmPowerError, match="exists"):
        create_key(path)
    path.chmod(0o644)
    with pytest.raises(SlurmPowerError, match="chmod 600"):
        load_key(path)
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(SlurmPowerError, match="copy it again"):
        load_key(path)


def test_a_taken_port_is_named(key, port):
    hub = Hub(HOST, port, key)
    with pytest.raises(SlurmPowerError, match=f"cannot listen on {HOST}:{port}"):
        Hub(HOST, port, key)
    hub.close()


def test_a_caller_cannot_make_the_rpc_server_buffer_without_limit(port):
    RpcServer(Config(), port, JobQuery)
    with socket.create_connection((HOST, port), timeout=30) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"x" * 64 * 2**20)


def test_routine_events_never_push_an_alert_or_its_end_out_of_a_full_spool(tmp_path, key):
    spool = Spool(tmp_path / "spool", max_files=2)
    sender = SpooledSender(spool, [], 0, key)
    for kind in ("over_budget", "within_budget", *["dim"] * 99):
        sender.post(Event(kind=kind, summary=""))
    kept = [decode(spool.read(name), Event).kind for name in spool.names()]
    assert kept == ["over_budget", "within_budget", "dim", "dim"]
