"""The watchdog's end of the agents' connections: their heartbeats, and what they are told in return."""

import math
import time
from collections.abc import Mapping

from msgspec import Struct

from slurm_power.config.checks import DEAD_NODE
from slurm_power.files import StateFile
from slurm_power.service.daemon import Daemon
from slurm_power.watchdog.nodes.inventory import NodeRecords
from slurm_power.watchdog.nodes.liveness import Heard, Liveness, Silence
from slurm_power.watchdog.nodes.peers import Peers
from slurm_power.watchdog.nodes.prober import Prober
from slurm_power.wire.messages import Diagnostics, Finding, Heartbeat, HeartbeatReply, IsolationPromise, News
from slurm_power.wire.spooled_sender import Envelope, Inbox

_STALL_S = 2.0
_SAVE_EVERY_S = 10.0
_REVIEW_EVERY_S = 0.4
# After a longer gap, too many agents may have said goodbye to nobody.
_ROSTER_LASTS_S = 60.0


class _Roster(Struct):
    at: float = 0
    alive_at: dict[str, float] = {}  # by node
    armings: dict[str, IsolationPromise] = {}


def _evidence(silence: Silence | None) -> tuple[bool, bool]:
    return (silence.is_isolated, silence.awaits_peers) if silence else (False, False)


class Listener:
    def __init__(self, daemon: Daemon) -> None:
        controller = daemon.config.controller
        self._daemon = daemon
        self._folder = daemon.config.paths.shared_dir / "watchdog"
        self.inbox = Inbox(controller.listen_address, controller.watchdog_port, daemon.key, News)
        self.records = NodeRecords(self._folder)
        self.resets: Mapping[str, tuple[str, tuple[str, ...]]] = {}
        self.stranded: Mapping[str, Mapping[int, float]] = {}
        self.missed_jobs: Mapping[str, tuple[int, ...]] = {}
        self.changed: set[str] = set()  # the nodes with news in their heartbeats
        self.unread: list[Envelope] = []  # taken from the inbox, and left for the next `collect`
        self._liveness = Liveness()
        self._prober = Prober(self._liveness)
        self._peers = Peers(self._liveness)
        self._roster = StateFile(self._folder / "roster.json", _Roster, _Roster, durable=False)
        self._silences: dict[str, Silence] = {}
        self._listened_s, self._saved_s, self._reviewed_s = time.monotonic(), -math.inf, -math.inf

    def take_over(self) -> None:
        """A node that dies while the watchdog restarts is still noticed."""
        self.records, self.resets, self.stranded = NodeRecords(self._folder), {}, {}
        roster = self._roster.load()
        if time.time() - roster.at < _ROSTER_LASTS_S:
            self._liveness.inherit(roster.alive_at, time.monotonic(), time.time(), roster.armings)

    def collect(self, *, is_acting: bool) -> list[Envelope]:
        """Return the findings, which are the caller's to confirm. A standby only listens."""
        now_s, now = time.monotonic(), time.time()
        if now_s - self._listened_s > _STALL_S:
            self._liveness.excuse(now_s - self._listened_s)
        self._listened_s, parcels, self.unread = now_s, [*self.unread, *self.inbox.collect()], []
        for parcel in parcels:
            news = parcel.message
            was_silent = isinstance(news, Heartbeat) and self._hear(news, parcel.peer, now)
            if is_acting and not isinstance(news, Finding):
                try:
                    self._answer(parcel, was_silent=was_silent)
                except Exception as error:  # One node's records must not cost another node its findings.
                    self._daemon.complain(error)
        if not is_acting:
            return []
        self._daemon.attempt(self._follow_peers)
        self.inbox.confirm(parcel for parcel in parcels if not isinstance(parcel.message, Finding))
        if now_s - self._saved_s >= _SAVE_EVERY_S:
            self._saved_s = now_s
            self._roster.save(_Roster(now, self._liveness.alive_at(), self._liveness.armings()))
        return [parcel for parcel in parcels if isinstance(parcel.message, Finding)]

    def nodes_with_new_findings(self) -> set[str]:
        """Since the last `collect`. Nothing is answered, since an agent takes a reply to mean that it was heard."""
        self.unread += self.inbox.collect()
        news = (parcel.message for parcel in self.unread)
        return {one.node for one in news if isinstance(one, Finding) and one.action != "ignore"}

    def _hear(self, heartbeat: Heartbeat, peer: bytes, now: float) -> bool:
        """Return whether it ends a silence."""
        was_silent = self._liveness.was_silent(heartbeat.node, self._since_s())
        if self._liveness.hear(heartbeat, self.inbox.address_of(peer), self._listened_s, now):
            self.changed.add(heartbeat.node)
            self._saved_s = min(self._saved_s, self._listened_s - _SAVE_EVERY_S + 1)
        return was_silent

    def _follow_peers(self) -> float:
        self._peers.follow(self._daemon.config, self._since_s(), self._listened_s)
        return 0

    def _answer(self, parcel: Envelope, *, was_silent: bool) -> None:
        news = parcel.message
        if isinstance(news, Diagnostics):
            self.records.keep(news)
        elif not news.is_goodbye:
            baseline, (reset_id, uuids) = self.records.learn(news), self.resets.get(news.node, ("", ()))
            reply = HeartbeatReply(
                baseline=baseline.shape if baseline.revision != news.baseline else None,
                revision=baseline.revision,
                reset_uuids=uuids,
                reset_id=reset_id,
                stranded={job_id: time.time() - at for job_id, at in self.stranded.get(news.node, {}).items()},
                missed_jobs=self.missed_jobs.get(news.node, ()),
                ticket=news.ticket,
                was_silent=was_silent,
                watchdog=self._peers.watchdog,
                peers=self._peers.of(news.node),
                suspects=self._peers.suspects_for(news.node),
            )
            self.inbox.reply(parcel.peer, reply)

    def knock(self) -> bool:
        """Return whether anything new is known about a silent node."""
        if not self._is_watching():
            return False
        has_answers = self._prober.follow(self._daemon.config, time.monotonic())
        if has_answers or self._listened_s - self._reviewed_s >= _REVIEW_EVERY_S:
            before, self._silences, self._reviewed_s = self._silences, self.silences(), self._listened_s
            return has_answers or any(_evidence(before.get(n)) != _evidence(s) for n, s in self._silences.items())
        return False

    def _is_watching(self) -> bool:
        config = self._daemon.config
        return config.ever_acts("watchdog") and config.checks.mode_of(DEAD_NODE) != "off"

    def _since_s(self) -> float:
        """From when we last listened, so that our own slow turn is nobody's silence."""
        return self._listened_s - self._daemon.config.watchdog.silent_s

    def alive(self) -> dict[str, Heard]:
        return self._liveness.alive(self._since_s())

    def silences(self) -> dict[str, Silence]:
        if not self._is_watching():
            return {}
        if watchdog := self._peers.watchdog:
            self._liveness.weigh(watchdog.name, self._since_s(), time.monotonic())
        return self._liveness.silences(self._since_s())

    def forget(self, node: str) -> None:
        self._liveness.forget(node)

    def recall(self, node: str) -> None:
        self._liveness.recall(node)
