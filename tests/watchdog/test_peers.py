"""The choice of peers, and when their word shows that a silent node's jobs cannot write."""

import socket
from collections import Counter

import pytest

from slurm_power.slurm.probe import probe
from slurm_power.watchdog.nodes.liveness import Liveness
from slurm_power.watchdog.nodes.peers import Ring
from slurm_power.wire.isolation import ALONE_S, EVIDENCE_S, FRESH_S
from slurm_power.wire.messages import Heartbeat, IsolationPromise

SILENT_S = 13
ARMING = IsolationPromise("ctl", ("a", "b", "c"))
FLEET = [f"n{number}" for number in range(400)]


def peers(ring):
    return {node: ring.peers_of(node) for node in FLEET}


def test_peers_are_far_apart_share_the_load_and_stay_until_one_is_lost():
    ring = Ring(FLEET)
    ring.choose_among(set(FLEET))
    before = peers(ring)
    assert before["n9"] == ["n109", "n209", "n309"]
    assert set(Counter(peer for chosen in before.values() for peer in chosen).values()) == {3}
    ring.choose_among(set(FLEET) - {"n109"})
    assert {node for node, chosen in peers(ring).items() if chosen != before[node]} == {"n9", "n209", "n309"}


@pytest.mark.parametrize("count", range(6))
def test_a_small_cluster_has_as_many_peers_as_it_can(count):
    ring = Ring(FLEET)
    ring.choose_among(set(FLEET[:count]))
    for node, chosen in peers(ring).items():
        assert (len(set(chosen)), node in chosen) == (min(3, len(set(FLEET[:count]) - {node})), False)


def silence(*answers, words=(True, True, None), arming=ARMING, at_s=30, age_s=1, liveness=None):
    """Of n1, last heard at 0, once its probes have had these answers and its peers have said these words."""
    if not liveness:
        liveness = Liveness()
        liveness.hear(Heartbeat(node="n1", boot_id="", arming=arming), "", 0, 0)
    key = next((suspect.key for suspect in liveness.suspects(at_s - SILENT_S)), "")
    for peer, word in zip(ARMING.peers, words, strict=False):
        liveness.hear(Heartbeat(node=peer, boot_id="", unreachable={} if word is None else {key: word}), "", at_s, at_s)
    for answer in answers:
        liveness.note_probe("n1", answer, at_s - age_s)
    liveness.weigh("ctl", at_s - SILENT_S, at_s)
    found = liveness.silences(at_s - SILENT_S)["n1"]
    return "isolated" if found.is_isolated else "awaited" if found.awaits_peers else "no evidence"


GONE = ("unreachable", "unreachable")


@pytest.mark.parametrize(
    ("answers", "terms", "expected"),
    [
        (GONE, {}, "isolated"),
        (GONE[:1], {}, "awaited"),
        (GONE, {"words": (True, None, False)}, "awaited"),
        (GONE, {"age_s": FRESH_S + 1}, "awaited"),
        (GONE, {"words": (True, False, False)}, "no evidence"),
        (GONE, {"words": (True,)}, "no evidence"),
        (GONE, {"arming": None}, "no evidence"),
        (GONE, {"arming": IsolationPromise("another host", ARMING.peers)}, "no evidence"),
        (GONE, {"at_s": SILENT_S + EVIDENCE_S + 1}, "no evidence"),
        *(((first, *GONE), {}, "no evidence") for first in ("refused", "silent", "answers")),
    ],
)
def test_what_counts_as_isolated(answers, terms, expected):
    assert silence(*answers, **terms) == expected


def test_evidence_lasts_while_it_is_renewed_and_the_wait_for_it_ends():
    watchers = Liveness(), Liveness()
    for liveness, words in zip(watchers, [(True, True), (None, None)], strict=True):
        liveness.hear(Heartbeat(node="n1", boot_id="", arming=ARMING), "", 0, 0)
        silence(*GONE, words=words, liveness=liveness)
    assert silence(*GONE, at_s=600, liveness=watchers[0]) == "isolated"
    assert silence(*GONE, at_s=75, words=(None, None), liveness=watchers[1]) == "no evidence"
    assert 2 * FRESH_S < ALONE_S


@pytest.mark.parametrize(("gap_s", "expected"), [(20, "isolated"), (EVIDENCE_S, "no evidence")])
def test_a_new_watchdog_counts_on_a_promise_from_when_it_was_made(gap_s, expected):
    liveness = Liveness()
    liveness.inherit({"n1": 5000}, 0, 5000 + gap_s, {"n1": ARMING})
    assert silence(*GONE, liveness=liveness) == expected


def test_a_word_about_an_earlier_silence_does_not_count():
    liveness = Liveness()
    liveness.hear(Heartbeat(node="n1", boot_id="", arming=ARMING), "", 0, 0)
    (earlier,) = liveness.suspects(1)
    liveness.hear(Heartbeat(node="n1", boot_id="", arming=ARMING), "", 5, 5)
    for peer in ARMING.peers:
        liveness.hear(Heartbeat(node=peer, boot_id="", unreachable={earlier.key: True}), "", 30, 30)
    assert silence(*GONE, words=(), liveness=liveness) == "awaited"


def test_a_host_that_ignores_a_connection_is_unreachable_and_one_that_accepts_is_not():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        answers = [probe(*server.getsockname(), 0.2) for _ in range(2)]  # The first fills its queue.
    assert answers == ["silent", "unreachable"]
