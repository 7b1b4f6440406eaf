"""Probes the silent nodes that have this one for a peer, and tells the watchdog whether they can be reached."""

import time
from concurrent.futures import ThreadPoolExecutor

from slurm_power.agent.health.heartbeat import HeartbeatSender
from slurm_power.slurm.probe import REACHED, Answer, probe_first
from slurm_power.wire.isolation import EVIDENCE_S, PROBE_EVERY_S, PROBE_TIMEOUT_S, SPAN_S
from slurm_power.wire.messages import Endpoint

_AT_ONCE = 128
_IDLE_S = 0.5
# With a longer gap between two probes, the node may have reached us in between.
_MAX_GAP_S = PROBE_TIMEOUT_S + 2 * PROBE_EVERY_S


def _probe(suspect: Endpoint) -> Answer:
    return probe_first(suspect.hosts, suspect.port, PROBE_TIMEOUT_S, waits=False)


class Witness:
    def __init__(self, heartbeats: HeartbeatSender) -> None:
        self._heartbeats = heartbeats
        self._since_s: dict[str, float] = {}  # by key: since when every probe has found it unreachable
        self._probed_s = 0.0

    def probe(self) -> float:
        heartbeats, began_s = self._heartbeats, time.monotonic()
        # A watchdog that is busy with Slurm answers late, and must not break the span by that.
        suspects = heartbeats.reply.suspects if began_s - heartbeats.answered_s < EVIDENCE_S else {}
        # One that was reached once was up, perhaps with no agent to suspend anything. That stands for this silence.
        reached = {key for key in heartbeats.reply.suspects if heartbeats.unreachable.get(key) is False}
        asked = {key: suspect for key, suspect in suspects.items() if key not in reached}
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            answers = dict(zip(asked, pool.map(_probe, asked.values()), strict=True))
        known = self._since_s if began_s - self._probed_s < _MAX_GAP_S else {}
        self._since_s = {key: known.get(key, began_s) for key, answer in answers.items() if answer == "unreachable"}
        self._probed_s = began_s
        words = {key: True for key, since_s in self._since_s.items() if began_s - since_s >= SPAN_S}
        words |= dict.fromkeys(reached | {key for key, answer in answers.items() if answer in REACHED}, False)
        if words != heartbeats.unreachable:
            heartbeats.unreachable = words
            heartbeats.nudge()
        return max(0, began_s + PROBE_EVERY_S - time.monotonic()) if asked else _IDLE_S
