"""The choice of peers, and when their reports show that a silent node's jobs cannot write."""

import socket
from collections import Counter

import pytest

from slurm_power.slurm.slurmd import probe
from slurm_power.watchdog.nodes.liveness import Liveness
from slurm_power.watchdog.nodes.probes import PeerChooser
from slurm_power.wire.isolation import ALONE_S, EVIDENCE_S, FRESH_S
from slurm_power.wire.messages import Heartbeat, IsolationPromise

SILENT_S = 13
PROMISE = IsolationPromise("ctl", ("a", "b", "c"))
FLEET = [f"n{number}" for number in range(400)]


def peers(chooser):
    return {node: chooser.peers_of(node) for node in FLEET}


def test_peers_are_far_apart_share_the_load_and_stay_until_one_is_lost():
    chooser = PeerChooser(FLEET)
    chooser.choose_among(set(FLEET))
    before = peers(chooser)
    assert before["n9"] == ["n109", "n209", "n309"]
    assert set(Counter(peer for chosen in before.values() for peer in chosen).values()) == {3}
    chooser.choose_among(set(FLEET) - {"n109"})
    assert {node for node, chosen in peers(chooser).items() if chosen != before[node]} == {"n9", "n209", "n309"}


@pytest.mark.parametrize("count", range(6))
def test_a_small_cluster_has_as_many_peers_as_it_can(count):
    chooser = PeerChooser(FLEET)
    chooser.choose_among(set(FLEET[:count]))
    for node, chosen in peers(chooser).items():
        assert (len(set(chosen)), node in chosen) == (min(3, len(set(FLEET[:count]) - {node})), False)


def silence(*answers, reports=(True, True, None), isolation_promise=PROMISE, at_s=30, age_s=1, liveness=None):
    """Of n1, last heard at 0, once its probes have had these answers and its peers have sent these reports."""
    if not liveness:
        liveness = Liveness()
        liveness.note_heartbeat(Heartbeat(node="n1", boot_id="", isolation_promise=isolation_promise), "", 0, 0)
    key = next((suspect.key for suspect in liveness.suspects(at_s - SILENT_S)), "")
    for peer, report in zip(PROMISE.peers, reports, strict=False):
        unreachable = {} if report is None else {key: report}
        liveness.note_heartbeat(Heartbeat(node=peer, boot_id="", unreachable=unreachable), "", at_s, at_s)
    for answer in answers:
        liveness.note_probe("n1", answer, at_s - age_s)
    liveness.update_isolation("ctl", at_s - SILENT_S, at_s)
    found = liveness.silences(at_s - SILENT_S)["n1"]
    return "isolated" if found.is_isolated else "awaited" if found.awaits_peers else "no evidence"


GONE = ("unreachable", "unreachable")


@pytest.mark.parametrize(
    ("answers", "terms", "expected"),
    [
        (GONE, {}, "isolated"),
        (GONE[:1], {}, "awaited"),
        (GONE, {"reports": (True, None, False)}, "awaited"),
        (GONE, {"age_s": FRESH_S + 1}, "awaited"),
        (GONE, {"reports": (True, False, False)}, "no evidence"),
        (GONE, {"reports": (True,)}, "no evidence"),
        (GONE, {"isolation_promise": None}, "no evidence"),
        (GONE, {"isolation_promise": IsolationPromise("another host", PROMISE.peers)}, "no evidence"),
        (GONE, {"at_s": SILENT_S + EVIDENCE_S + 1}, "no evidence"),
        *(((first, *GONE), {}, "no evidence") for first in ("refused", "silent", "answers")),
    ],
)
def test_what_counts_as_isolated(answers, terms, expected):
    assert silence(*answers, **terms) == expected


def test_evidence_lasts_while_it_is_renewed_and_the_wait_for_it_ends():
    watchers = Liveness(), Liveness()
    for liveness, reports in zip(watchers, [(True, True), (None, None)], strict=True):
        liveness.note_heartbeat(Heartbeat(node="n1", boot_id="", isolation_promise=PROMISE), "", 0, 0)
        silence(*GONE, reports=reports, liveness=liveness)
    assert silence(*GONE, at_s=600, liveness=watchers[0]) == "isolated"
    assert silence(*GONE, at_s=75, reports=(None, None), liveness=watchers[1]) == "no evidence"
    assert 2 * FRESH_S < ALONE_S


@pytest.mark.parametrize(("gap_s", "expected"), [(20, "isolated"), (EVIDENCE_S, "no evidence")])
def test_a_new_watchdog_counts_on_a_promise_from_when_it_was_made(gap_s, expected):
    liveness = Liveness()
    liveness.inherit({"n1": 5000}, 0, 5000 + gap_s, {"n1": PROMISE})
    assert silence(*GONE, liveness=liveness) == expected


def test_a_report_about_an_earlier_silence_does_not_count():
    liveness = Liveness()
    liveness.note_heartbeat(Heartbeat(node="n1", boot_id="", isolation_promise=PROMISE), "", 0, 0)
    (earlier,) = liveness.suspects(1)
    liveness.note_heartbeat(Heartbeat(node="n1", boot_id="", isolation_promise=PROMISE), "", 5, 5)
    for peer in PROMISE.peers:
        liveness.note_heartbeat(Heartbeat(node=peer, boot_id="", unreachable={earlier.key: True}), "", 30, 30)
    assert silence(*GONE, reports=(), liveness=liveness) == "awaited"


def test_a_host_that_ignores_a_connection_is_unreachable_and_one_that_accepts_is_not():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        answers = [probe(*server.getsockname(), 0.2) for _ in range(2)]  # The first fills its queue.
    assert answers == ["silent", "unreachable"]
