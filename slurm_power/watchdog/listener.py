"""The watchdog's end of the agents' connections: their heartbeats, and what they are told in return."""

import math
import time
from collections.abc import Mapping

from msgspec import Struct

from slurm_power.config.checks import DEAD_NODE
from slurm_power.files import StateFile
from slurm_power.service.daemon import Daemon
from slurm_power.watchdog.nodes.inventory import NodeRecords
from slurm_power.watchdog.nodes.liveness import Heard, Roll, Silence
from slurm_power.watchdog.nodes.prober import Knocker
from slurm_power.wire.courier import Inbox, Parcel
from slurm_power.wire.messages import Dossier, Finding, Heartbeat, HeartbeatReply, News

_STALL_S = 2.0
_SAVE_EVERY_S = 10.0
# After a longer gap, too many agents may have said goodbye to nobody.
_ROSTER_LASTS_S = 60.0


class _Roster(Struct):
    at: float = 0
    alive_at: dict[str, float] = {}  # by node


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
        self._roll = Roll()
        self._knocker = Knocker(self._roll)
        self._roster = StateFile(self._folder / "roster.json", _Roster, _Roster, durable=False)
        self._listened_s, self._saved_s = time.monotonic(), -math.inf

    def take_over(self) -> None:
        """A node that dies while the watchdog restarts is still noticed."""
        self.records, self.resets, self.stranded = NodeRecords(self._folder), {}, {}
        roster = self._roster.load()
        if time.time() - roster.at < _ROSTER_LASTS_S:
            self._roll.inherit(roster.alive_at, time.monotonic(), time.time())

    def collect(self, *, is_acting: bool) -> list[Parcel]:
        """Return the findings, which are the caller's to confirm. A standby only listens."""
        now_s, now = time.monotonic(), time.time()
        if now_s - self._listened_s > _STALL_S:
            self._roll.excuse(now_s - self._listened_s)
        self._listened_s, parcels = now_s, self.inbox.collect()
        for parcel in parcels:
            news = parcel.message
            if isinstance(news, Heartbeat) and self._roll.hear(news, self.inbox.address_of(parcel.peer), now_s, now):
                self.changed.add(news.node)
                self._saved_s = min(self._saved_s, now_s - _SAVE_EVERY_S + 1)
            if is_acting and not isinstance(news, Finding):
                try:
                    self._answer(parcel)
                except Exception as error:  # One node's records must not cost another node its findings.
                    self._daemon.complain(error)
        if not is_acting:
            return []
        self.inbox.confirm(parcel for parcel in parcels if not isinstance(parcel.message, Finding))
        if now_s - self._saved_s >= _SAVE_EVERY_S:
            self._saved_s = now_s
            self._roster.save(_Roster(now, self._roll.alive_at()))
        return [parcel for parcel in parcels if isinstance(parcel.message, Finding)]

    def _answer(self, parcel: Parcel) -> None:
        news = parcel.message
        if isinstance(news, Dossier):
            self.records.keep(news)
        elif not news.is_goodbye:
            baseline, (reset_id, uuids) = self.records.learn(news), self.resets.get(news.node, ("", ()))
            stranded = {job_id: time.time() - at for job_id, at in self.stranded.get(news.node, {}).items()}
            missed_jobs = self.missed_jobs.get(news.node, ())
            if baseline.revision != news.baseline or uuids or stranded or missed_jobs or news.cleared_jobs:
                briefing = HeartbeatReply(
                    baseline=baseline.shape,
                    revision=baseline.revision,
                    reset_uuids=uuids,
                    reset_id=reset_id,
                    stranded=stranded,
                    missed_jobs=missed_jobs,
                )
                self.inbox.reply(parcel.peer, briefing)

    def knock(self) -> bool:
        """Return whether there are new answers."""
        return self._is_watching() and self._knocker.follow(self._daemon.config, time.monotonic())

    def _is_watching(self) -> bool:
        config = self._daemon.config
        return config.ever_acts("watchdog") and config.checks.mode_of(DEAD_NODE) != "off"

    def _since_s(self) -> float:
        """From when we last listened, so that our own slow turn is nobody's silence."""
        return self._listened_s - self._daemon.config.watchdog.silent_s

    def alive(self) -> dict[str, Heard]:
        return self._roll.alive(self._since_s())

    def silences(self) -> dict[str, Silence]:
        return self._roll.silences(self._since_s()) if self._is_watching() else {}

    def forget(self, node: str) -> None:
        self._roll.forget(node)

    def recall(self, node: str) -> None:
        self._roll.recall(node)
