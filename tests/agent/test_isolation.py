"""When an agent suspends its jobs, and what it says of a silent peer. The clock and the network are the test's."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from slurm_power.agent.health import heartbeat, isolation
from slurm_power.agent.health.heartbeat import HeartbeatSender
from slurm_power.agent.health.isolation import IsolationGuard, PeerProber
from slurm_power.config.schema import Config
from slurm_power.wire.isolation import ARMED_S, PROBE_TIMEOUT_S, PROMISED_S, SPAN_S
from slurm_power.wire.messages import Endpoint, Heartbeat, HeartbeatReply, IsolationPromise, encode

PORTS = {name: port for port, name in enumerate(("ctl", "a", "b", "c", "d", "e"), 1)}


def endpoint(name):
    return Endpoint(name, ("127.0.0.1",), PORTS[name])


class Node:
    def __init__(self, folder, monkeypatch):
        self.now_s, self.lost, self.probed = 1000.0, set(), []
        clock = SimpleNamespace(monotonic=lambda: self.now_s, time=lambda: self.now_s)
        for module in (heartbeat, isolation):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(isolation, "probe", self._probe)
        monkeypatch.setattr(isolation, "probe_first", self._probe)
        monkeypatch.setattr(isolation, "_may_signal_users", lambda: True)
        self._daemon = SimpleNamespace(run_dir=folder, config=Config(), attempt=lambda work: work())
        self.restart()

    def restart(self):
        self.heartbeats = HeartbeatSender(Heartbeat(node="n1", boot_id=""), lambda: 4)
        self.suspension = MagicMock(is_active=False)
        self.guard = IsolationGuard(self._daemon, self.heartbeats, self.suspension, lambda: True)

    def _probe(self, _address, port, _timeout_s, waits):
        name = next(name for name in PORTS if PORTS[name] == port)
        self.probed.append(name)
        return "unreachable" if name in self.lost else "refused"

    def answer(self, peers="abc", **fields):
        offer = {"watchdog": endpoint("ctl"), "peers": tuple(map(endpoint, peers))}
        self.heartbeats.handle_reply(
            encode(HeartbeatReply(sequence=self.heartbeats.current_heartbeat()[0].sequence, **offer, **fields))
        )
        self.guard.arm()

    def suspends(self, *lost, within_s=60):
        """With no answer from the watchdog, and each round as slow as it can be."""
        self.lost, self.probed, end_s = set(lost), [], self.now_s + within_s
        while (now_s := self.now_s + PROBE_TIMEOUT_S) <= end_s:
            self.guard.arm()
            self.guard.probe()
            self.now_s = now_s
        return self.suspension.suspend.called


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("peers", "lost", "expected"),
    [
        ("abc", "ctl", False),
        ("abc", "ctl a", False),
        ("abc", "a b c", False),
        ("abc", "ctl a b", True),
        ("ab", "ctl a", False),
        ("ab", "ctl a b", True),
        ("", "ctl", False),
    ],
)
def test_it_takes_the_loss_of_the_watchdogs_host_and_of_most_peers(node, peers, lost, expected):
    node.answer(peers)
    assert node.suspends(*lost.split()) == expected


def test_it_has_suspended_before_its_peers_can_say_so(node):
    node.answer()
    assert not node.suspends(within_s=20)
    assert set(node.probed) == {"ctl"}
    assert node.suspends("ctl", *"abc", within_s=SPAN_S - 2 * PROBE_TIMEOUT_S)


def test_a_peer_behind_a_firewall_is_left_out_of_the_promise(node):
    node.lost = {"a", "b"}
    node.answer()
    assert node.heartbeats.current_heartbeat()[0].isolation_promise == IsolationPromise("ctl", ("c",))
    assert not node.suspends("ctl", "a", "b")


@pytest.mark.parametrize("is_heard", [False, True])
def test_the_old_promise_holds_until_the_watchdog_has_heard_of_the_new(node, is_heard):
    node.answer("abc")
    node.answer("cde")
    if is_heard:
        node.answer("cde")
    assert node.suspends("ctl", "a", "b") != is_heard


def test_a_restarted_agent_keeps_the_promise(node):
    node.answer()
    node.restart()
    assert node.suspends("ctl", *"abc")


def test_with_no_watchdog_the_promise_is_withdrawn_and_much_later_lapses(node):
    node.answer()
    node.suspends(within_s=PROMISED_S + 5)
    assert node.heartbeats.current_heartbeat()[0].isolation_promise is None
    node.suspends(within_s=ARMED_S)
    assert (node.suspends("ctl", *"abc"), node.probed) == (False, [])


def test_a_stall_and_the_watchdogs_report_of_a_silence_each_count_as_an_absence(node):
    node.answer()
    assert node.guard.absences == 0
    node.now_s += 5
    assert node.guard.absences == 1
    node.answer(was_silent=True)
    assert node.guard.absences == 2


def reports(node, peer, *rounds):
    said = []
    for is_lost in rounds:
        node.lost = {"e"} if is_lost else set()
        peer.probe()
        said.append(node.heartbeats.current_heartbeat()[0].unreachable.get("e 1"))
        node.now_s += SPAN_S / 5
    return said


def test_a_peer_reports_a_loss_only_after_an_unbroken_span_and_never_once_it_has_reached_the_node(node):
    peer = PeerProber(node.heartbeats)
    node.answer(suspects={"e 1": endpoint("e")})
    assert reports(node, peer, *[True] * 6) == [*[None] * 5, True]
    node.now_s += 20
    assert reports(node, peer, True) == [None]
    assert reports(node, peer, False, *[True] * 9) == [False] * 10
