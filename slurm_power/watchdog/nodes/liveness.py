"""Which agents are alive, and what the probes and the peers have found out about the silent ones. No I/O."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from slurm_power.slurm.probe import REACHED, Answer
from slurm_power.wire.isolation import EVIDENCE_S, FRESH_S
from slurm_power.wire.messages import Heartbeat, IsolationPromise

# Two probes must fail this far apart, which outlasts a restart of slurmd.
_SECOND_PROBE_S = 5.0
_PROBE_AGAIN_S = 10.0
_AWAIT_PEERS_S = 40.0

Verdict = Literal["suspect", "dead", "answers", "unknown"]


class Heard(NamedTuple):
    heartbeat: Heartbeat
    at: float


class Silence(NamedTuple):
    verdict: Verdict
    since: float  # the last sign of life
    is_isolated: bool = False  # Its peers cannot reach it either, so it is off or has suspended its jobs.
    awaits_peers: bool = False  # Their word may still come.
    boot_id: str = ""  # in its last heartbeat


class Suspect(NamedTuple):
    """A silent node that its peers are to probe."""

    node: str
    key: str
    address: str  # that its agent last spoke from
    peers: tuple[str, ...]


@dataclass(slots=True)
class _Watched:
    heard_s: float
    heard_at: float
    heartbeat: Heartbeat | None  # None if only an earlier watchdog heard it
    address: str = ""
    arming: IsolationPromise | None = None  # None too once its host has been found up, with perhaps no agent on it
    verdict: Verdict = "suspect"
    alive_s: float = 0  # from then to its last sign of life: slurmd's answer, or what an earlier watchdog knew
    failed_s: float | None = None
    probe_due_s: float = -math.inf
    excused_s: float = 0  # the part of `heard_s` that makes up for time in which no watchdog listened
    asked_s: float | None = None  # when its peers were asked
    unreachable_s: float = -math.inf  # when the latest probe began, if it found that
    has_suspended: bool = False
    is_isolated: bool = False
    awaits_peers: bool = False

    @property
    def alive_at(self) -> float:
        return self.heard_at + self.alive_s

    def key(self, node: str) -> str:
        return f"{node} {self.heard_at!r}"


class Liveness:
    """An agent that has said goodbye, or was never heard, is not watched, and nothing follows from its silence."""

    def __init__(self) -> None:
        self._watched: dict[str, _Watched] = {}  # the longest silent first
        self._forgotten: dict[str, _Watched] = {}

    def alive_at(self) -> dict[str, float]:
        return {node: watched.alive_at for node, watched in self._watched.items()}

    def armings(self) -> dict[str, IsolationPromise]:
        return {node: watched.arming for node, watched in self._watched.items() if watched.arming}

    def inherit(
        self,
        alive_at: Mapping[str, float],
        now_s: float,
        now: float,
        armings: Mapping[str, IsolationPromise] | None = None,
    ) -> None:
        """Each gets its full time to speak. But a death dates from before the gap, in which jobs may have crashed."""
        for node, at in alive_at.items():
            age_s, arming = max(0, now - at), (armings or {}).get(node)
            self._watched.setdefault(node, _Watched(now_s, now, None, "", arming, alive_s=-age_s, excused_s=age_s))

    def was_silent(self, node: str, since_s: float) -> bool:
        watched = self._watched.get(node)
        return watched.heard_s < since_s if watched else node in self._forgotten

    def hear(self, heartbeat: Heartbeat, address: str, now_s: float, now: float) -> bool:
        """Return whether it differs from the node's last."""
        before = self._watched.pop(heartbeat.node, None)
        self._forgotten.pop(heartbeat.node, None)
        if not heartbeat.is_goodbye:
            self._watched[heartbeat.node] = _Watched(now_s, now, heartbeat, address, heartbeat.arming)
        return not before or before.heartbeat != heartbeat or before.probe_due_s > -math.inf

    def forget(self, node: str) -> None:
        if watched := self._watched.pop(node, None):
            self._forgotten[node] = watched

    def recall(self, node: str) -> None:
        """It is as silent as it was, and its slurmd is tried anew."""
        if watched := self._forgotten.pop(node, None):
            watched.verdict, watched.failed_s, watched.probe_due_s = "suspect", None, -math.inf
            watched.asked_s, watched.is_isolated = None, False
            self._watched = {node: watched} | self._watched

    def excuse(self, stalled_s: float) -> None:
        """While we were not listening, nobody was silent."""
        for watched in self._watched.values():
            watched.heard_s += stalled_s
            watched.excused_s += stalled_s

    def _silent(self, since_s: float) -> list[tuple[str, _Watched]]:
        return list(takewhile(lambda entry: entry[1].heard_s < since_s, self._watched.items()))

    def alive(self, since_s: float) -> dict[str, Heard]:
        return {
            n: Heard(w.heartbeat, w.heard_at) for n, w in self._watched.items() if w.heartbeat and w.heard_s >= since_s
        }

    def present(self, since_s: float) -> Collection[str]:
        """Those that are not silent, though only an earlier watchdog may have heard them."""
        return self._watched.keys() - {node for node, _ in self._silent(since_s)}

    def silences(self, since_s: float) -> dict[str, Silence]:
        return {
            node: Silence(
                w.verdict,
                w.alive_at,
                w.is_isolated,
                w.awaits_peers,
                w.heartbeat.boot_id if w.heartbeat else "",
            )
            for node, w in self._silent(since_s)
        }

    def suspects(self, since_s: float) -> Iterator[Suspect]:
        for node, watched in self._silent(since_s):
            if watched.arming:
                yield Suspect(node, watched.key(node), watched.address, watched.arming.peers)

    def weigh(self, watchdog: str, since_s: float, now_s: float) -> None:
        """Bring each silence's evidence up to date. `watchdog` is the name by which the agents know this host."""
        for node, watched in self._silent(since_s):
            watched.is_isolated = watched.awaits_peers = False
            # A node that can reach the host that it is armed against suspends nothing, whatever this one finds.
            if not (arming := watched.arming) or arming.watchdog != watchdog:
                continue
            watched.asked_s = now_s if watched.asked_s is None else watched.asked_s
            words = list(self._words(watched.key(node), arming.peers, since_s))
            is_in_time = since_s - watched.heard_s + watched.excused_s < EVIDENCE_S
            is_confirmed = words.count(True) >= arming.majority
            watched.has_suspended |= is_confirmed and is_in_time
            is_fresh = watched.verdict == "dead" and now_s - watched.unreachable_s < FRESH_S
            watched.is_isolated = watched.has_suspended and is_confirmed and is_fresh
            is_possible = len(words) - words.count(False) >= arming.majority and (is_in_time or watched.has_suspended)
            watched.awaits_peers = is_possible and not watched.is_isolated and now_s - watched.asked_s < _AWAIT_PEERS_S

    def _words(self, key: str, peers: Collection[str], since_s: float) -> Iterator[bool | None]:
        """Of each peer that is not silent itself: whether it finds the node unreachable, or None if it has not said."""
        for peer in peers:
            if (watched := self._watched.get(peer)) and watched.heard_s >= since_s:
                yield watched.heartbeat.unreachable.get(key) if watched.heartbeat else None

    def to_probe(self, since_s: float, now_s: float, most: int) -> dict[str, str]:
        """With the address that each agent last spoke from."""
        due = sorted((w.probe_due_s, n, w.address) for n, w in self._silent(since_s) if w.probe_due_s <= now_s)
        return {node: address for _, node, address in due[:most]}

    def note_probe(self, node: str, answer: Answer, began_s: float) -> None:
        watched = self._watched.get(node)
        if not watched or watched.heard_s - watched.excused_s > began_s:
            return
        if answer in REACHED:
            watched.arming = None
        watched.unreachable_s = began_s if answer == "unreachable" else -math.inf
        # Its goodbye may have come while no watchdog ran, and a refusal shows that the host is up.
        if answer == "refused" and not watched.heartbeat:
            answer = "unknown"
        watched.probe_due_s = began_s + (_SECOND_PROBE_S if watched.arming else _PROBE_AGAIN_S)
        if answer == "answers":
            watched.alive_s = began_s - watched.heard_s
        if answer in ("answers", "unknown"):
            watched.verdict, watched.failed_s = "answers" if answer == "answers" else "unknown", None
        elif watched.failed_s is None:
            watched.verdict, watched.failed_s, watched.probe_due_s = "suspect", began_s, began_s + _SECOND_PROBE_S
        else:
            watched.verdict = "dead"
