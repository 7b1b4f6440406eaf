"""Which agents are alive, and what has come of knocking at the others' slurmds. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from slurm_power.slurm.knock import Answer
from slurm_power.wire.messages import Heartbeat

# Two knocks must fail this far apart, which outlasts a restart of slurmd.
SECOND_KNOCK_S = 5.0
_KNOCK_AGAIN_S = 10.0

Verdict = Literal["suspect", "dead", "answers", "unknown"]


class Heard(NamedTuple):
    heartbeat: Heartbeat
    at: float


class Silence(NamedTuple):
    verdict: Verdict
    since: float  # the last sign of life
    has_failed_probe: bool = False
    is_isolated: bool = False  # Its peers cannot reach it either, so it is off or has suspended its jobs.
    awaits_peers: bool = False  # Their word may still come.


@dataclass
class _Watched:
    heard_s: float
    heard_at: float
    heartbeat: Heartbeat | None  # None if only an earlier watchdog heard it
    address: str = ""
    verdict: Verdict = "suspect"
    alive_s: float = 0  # from then to its last sign of life: slurmd's answer, or what an earlier watchdog knew
    failed_s: float | None = None
    knock_due_s: float = -math.inf

    @property
    def alive_at(self) -> float:
        return self.heard_at + self.alive_s


class Roll:
    """An agent that has said goodbye, or was never heard, is not on it, and nothing follows from its silence."""

    def __init__(self) -> None:
        self._watched: dict[str, _Watched] = {}  # the longest silent first
        self._forgotten: dict[str, _Watched] = {}

    def alive_at(self) -> dict[str, float]:
        return {node: watched.alive_at for node, watched in self._watched.items()}

    def inherit(self, alive_at: Mapping[str, float], now_s: float, now: float) -> None:
        """Each gets its full time to speak. But a death dates from before the gap, in which jobs may have crashed."""
        for node, at in alive_at.items():
            self._watched.setdefault(node, _Watched(now_s, now, None, alive_s=min(0, at - now)))

    def hear(self, heartbeat: Heartbeat, address: str, now_s: float, now: float) -> bool:
        """Return whether it differs from the node's last."""
        before = self._watched.pop(heartbeat.node, None)
        self._forgotten.pop(heartbeat.node, None)
        if not heartbeat.is_goodbye:
            self._watched[heartbeat.node] = _Watched(now_s, now, heartbeat, address)
        return not before or before.heartbeat != heartbeat or before.knock_due_s > -math.inf

    def forget(self, node: str) -> None:
        if watched := self._watched.pop(node, None):
            self._forgotten[node] = watched

    def recall(self, node: str) -> None:
        """It is as silent as it was, and its slurmd is tried anew."""
        if watched := self._forgotten.pop(node, None):
            watched.verdict, watched.failed_s, watched.knock_due_s = "suspect", None, -math.inf
            self._watched = {node: watched} | self._watched

    def excuse(self, stalled_s: float) -> None:
        """While we were not listening, nobody was silent."""
        for watched in self._watched.values():
            watched.heard_s += stalled_s

    def _silent(self, since_s: float) -> list[tuple[str, _Watched]]:
        return list(takewhile(lambda entry: entry[1].heard_s < since_s, self._watched.items()))

    def alive(self, since_s: float) -> dict[str, Heard]:
        return {
            n: Heard(w.heartbeat, w.heard_at) for n, w in self._watched.items() if w.heartbeat and w.heard_s >= since_s
        }

    def silences(self, since_s: float) -> dict[str, Silence]:
        return {node: Silence(w.verdict, w.alive_at, w.failed_s is not None) for node, w in self._silent(since_s)}

    def to_knock(self, since_s: float, now_s: float, most: int) -> dict[str, str]:
        """With the address that each agent last spoke from."""
        due = sorted((w.knock_due_s, n, w.address) for n, w in self._silent(since_s) if w.knock_due_s <= now_s)
        return {node: address for _, node, address in due[:most]}

    def note_knock(self, node: str, answer: Answer, began_s: float) -> None:
        watched = self._watched.get(node)
        if not watched or watched.heard_s > began_s:
            return
        # Its goodbye may have come while no watchdog ran, and a refusal shows that the host is up.
        if answer == "refused" and not watched.heartbeat:
            answer = "unknown"
        watched.knock_due_s = began_s + _KNOCK_AGAIN_S
        if answer == "answers":
            watched.alive_s = began_s - watched.heard_s
        if answer in ("answers", "unknown"):
            watched.verdict, watched.failed_s = "answers" if answer == "answers" else "unknown", None
        elif watched.failed_s is None:
            watched.verdict, watched.failed_s, watched.knock_due_s = "suspect", began_s, began_s + SECOND_KNOCK_S
        else:
            watched.verdict = "dead"
