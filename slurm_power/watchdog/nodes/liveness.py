"""Tracks which agents are alive, and what our probes and the peers have found out about the silent ones. No I/O.

An agent is silent if its last heartbeat came before `cutoff_s`. Times that end in `_s` are on the monotonic clock.
An agent's *promise* is to suspend its jobs when it is cut off; wire/isolation.py has the times that it keeps.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from slurm_power.slurm.slurmd import REACHED, ProbeResult
from slurm_power.wire.isolation import EVIDENCE_S, FRESH_S
from slurm_power.wire.messages import Heartbeat, IsolationPromise

_SECOND_PROBE_S = 5.0  # Two probes must fail this far apart, which outlasts a restart of slurmd.
_PROBE_AGAIN_S = 10.0
_AWAIT_PEERS_S = 40.0

Verdict = Literal[
    "suspect",  # slurmd has not been probed yet, or has failed once.
    "dead",  # It has failed twice.
    "answers",
    "unknown",  # The probe proves nothing.
]


class ReceivedHeartbeat(NamedTuple):
    heartbeat: Heartbeat
    at: float  # when it came


class Silence(NamedTuple):
    verdict: Verdict
    since: float  # the last sign of life
    is_isolated: bool = False  # Its peers cannot reach it either, so it is off or has suspended its jobs.
    awaits_peers: bool = False  # They may still confirm that.
    boot_id: str = ""  # in its last heartbeat


class Suspect(NamedTuple):
    """A silent node that its peers are to probe."""

    node: str
    key: str  # new for each silence, so that a report on an earlier one does not count
    address: str  # that its agent last connected from
    peers: tuple[str, ...]


@dataclass(slots=True)
class _Agent:
    received_s: float
    received_at: float
    heartbeat: Heartbeat | None  # None if only an earlier watchdog received one
    address: str = ""
    promise: IsolationPromise | None = None  # None too once its host has been found up, with perhaps no agent on it
    verdict: Verdict = "suspect"
    alive_offset_s: float = 0  # to its last sign of life: slurmd's answer, or what an earlier watchdog knew
    failed_s: float | None = None  # when the first failed probe began
    probe_due_s: float = -math.inf
    grace_s: float = 0  # the part of `received_s` that makes up for time in which no watchdog listened
    peers_asked_s: float | None = None
    unreachable_s: float = -math.inf  # when the latest probe began, if it found the host unreachable
    has_suspended: bool = False  # Its peers have confirmed that it is cut off, while its promise still held.
    is_isolated: bool = False
    awaits_peers: bool = False

    @property
    def alive_at(self) -> float:
        return self.received_at + self.alive_offset_s

    def silence_key(self, node: str) -> str:
        return f"{node} {self.received_at!r}"

    def silence(self) -> Silence:
        boot_id = self.heartbeat.boot_id if self.heartbeat else ""
        return Silence(self.verdict, self.alive_at, self.is_isolated, self.awaits_peers, boot_id)


class Liveness:
    """An agent that has said goodbye, or has never connected, is not watched, and nothing follows from its silence."""

    def __init__(self) -> None:
        self._watched: dict[str, _Agent] = {}  # the longest silent first
        self._unwatched: dict[str, _Agent] = {}  # silent, but Slurm expects no answer from their nodes

    def alive_at(self) -> dict[str, float]:
        return {node: agent.alive_at for node, agent in self._watched.items()}

    def promises(self) -> dict[str, IsolationPromise]:
        return {node: agent.promise for node, agent in self._watched.items() if agent.promise}

    def inherit(
        self, alive_at: Mapping[str, float], now_s: float, now: float, promises: Mapping[str, IsolationPromise]
    ) -> None:
        """Watch an earlier watchdog's agents.

        Each gets its full time to send a heartbeat. But a death dates from before the gap, in which jobs may have died.
        """
        for node, at in alive_at.items():
            age_s = max(0, now - at)
            agent = _Agent(now_s, now, None, promise=promises.get(node), alive_offset_s=-age_s, grace_s=age_s)
            self._watched.setdefault(node, agent)

    def was_silent(self, node: str, cutoff_s: float) -> bool:
        agent = self._watched.get(node)
        return agent.received_s < cutoff_s if agent else node in self._unwatched

    def note_heartbeat(self, heartbeat: Heartbeat, address: str, now_s: float, now: float) -> bool:
        """Return whether it differs from the node's last, or ends a silence in which the node was probed."""
        before = self._watched.pop(heartbeat.node, None)
        self._unwatched.pop(heartbeat.node, None)
        if not heartbeat.is_goodbye:
            self._watched[heartbeat.node] = _Agent(now_s, now, heartbeat, address, heartbeat.isolation_promise)
        return not before or before.heartbeat != heartbeat or before.probe_due_s > -math.inf

    def stop_watching(self, node: str) -> None:
        """Until its next heartbeat."""
        if agent := self._watched.pop(node, None):
            self._unwatched[node] = agent

    def watch_again(self, node: str) -> None:
        """The node is as silent as it was, and the probing of its slurmd starts over."""
        if agent := self._unwatched.pop(node, None):
            agent.verdict, agent.failed_s, agent.probe_due_s = "suspect", None, -math.inf
            agent.peers_asked_s, agent.is_isolated = None, False
            self._watched = {node: agent} | self._watched

    def allow_for_stall(self, stalled_s: float) -> None:
        """Time in which we were not listening is no agent's silence."""
        for agent in self._watched.values():
            agent.received_s += stalled_s
            agent.grace_s += stalled_s

    def _silent(self, cutoff_s: float) -> list[tuple[str, _Agent]]:
        return list(takewhile(lambda entry: entry[1].received_s < cutoff_s, self._watched.items()))

    def heartbeats(self, cutoff_s: float) -> dict[str, ReceivedHeartbeat]:
        return {
            node: ReceivedHeartbeat(agent.heartbeat, agent.received_at)
            for node, agent in self._watched.items()
            if agent.heartbeat and agent.received_s >= cutoff_s
        }

    def not_silent(self, cutoff_s: float) -> Collection[str]:
        """This includes the agents that only an earlier watchdog has had a heartbeat from."""
        return self._watched.keys() - {node for node, _ in self._silent(cutoff_s)}

    def silences(self, cutoff_s: float) -> dict[str, Silence]:
        return {node: agent.silence() for node, agent in self._silent(cutoff_s)}

    def suspects(self, cutoff_s: float) -> Iterator[Suspect]:
        for node, agent in self._silent(cutoff_s):
            if agent.promise:
                yield Suspect(node, agent.silence_key(node), agent.address, agent.promise.peers)

    def update_isolation(self, watchdog: str, cutoff_s: float, now_s: float) -> None:
        """Work out which silent nodes count as isolated. `watchdog` is the name by which the agents know this host."""
        for node, agent in self._silent(cutoff_s):
            agent.is_isolated = agent.awaits_peers = False
            promise = agent.promise
            # A node that can reach the host which its promise names suspends nothing, whatever this host finds.
            if not promise or promise.watchdog != watchdog:
                continue
            if agent.peers_asked_s is None:
                agent.peers_asked_s = now_s
            reports = list(self._peer_reports(agent.silence_key(node), promise.peers, cutoff_s))
            is_in_time = cutoff_s - agent.received_s + agent.grace_s < EVIDENCE_S
            is_confirmed = reports.count(True) >= promise.majority
            if is_confirmed and is_in_time:
                agent.has_suspended = True
            is_our_probe_fresh = agent.verdict == "dead" and now_s - agent.unreachable_s < FRESH_S
            agent.is_isolated = agent.has_suspended and is_confirmed and is_our_probe_fresh
            can_be_confirmed = len(reports) - reports.count(False) >= promise.majority
            if can_be_confirmed and (is_in_time or agent.has_suspended) and not agent.is_isolated:
                agent.awaits_peers = now_s - agent.peers_asked_s < _AWAIT_PEERS_S

    def _peer_reports(self, key: str, peers: Collection[str], cutoff_s: float) -> Iterator[bool | None]:
        """For each peer that is not silent itself: whether it finds the node unreachable, or None with no report."""
        for peer in peers:
            if (agent := self._watched.get(peer)) and agent.received_s >= cutoff_s:
                yield agent.heartbeat.unreachable.get(key) if agent.heartbeat else None

    def to_probe(self, cutoff_s: float, now_s: float, limit: int) -> dict[str, str]:
        """The nodes whose probe is due, with the address that each agent last connected from."""
        due = sorted((a.probe_due_s, node, a.address) for node, a in self._silent(cutoff_s) if a.probe_due_s <= now_s)
        return {node: address for _, node, address in due[:limit]}

    def note_probe(self, node: str, answer: ProbeResult, began_s: float) -> None:
        agent = self._watched.get(node)
        if not agent or agent.received_s - agent.grace_s > began_s:  # A heartbeat has come since.
            return
        if answer in REACHED:
            agent.promise = None
        agent.unreachable_s = began_s if answer == "unreachable" else -math.inf
        agent.probe_due_s = began_s + (_SECOND_PROBE_S if agent.promise else _PROBE_AGAIN_S)
        # Its goodbye may have come while no watchdog ran, and a refusal shows that the host is up.
        may_have_left = answer == "refused" and not agent.heartbeat
        if answer == "answers":
            agent.verdict, agent.failed_s = "answers", None
            agent.alive_offset_s = began_s - agent.received_s
        elif answer == "unknown" or may_have_left:
            agent.verdict, agent.failed_s = "unknown", None
        elif agent.failed_s is None:
            agent.verdict, agent.failed_s = "suspect", began_s
            agent.probe_due_s = began_s + _SECOND_PROBE_S
        else:
            agent.verdict = "dead"
