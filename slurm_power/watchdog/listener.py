"""The watchdog's end of the agents' connections: heartbeats, findings, hardware baselines and diagnostics."""

import math
import time
from pathlib import Path

from msgspec import Struct, field

from slurm_power.config.checks import DEAD_NODE
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.history.records import new_id
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.hostlist import check_name
from slurm_power.watchdog.cycle import CyclePlan
from slurm_power.watchdog.journal import Journal
from slurm_power.watchdog.nodes.liveness import Liveness, ReceivedHeartbeat, Silence
from slurm_power.watchdog.nodes.probes import Peers, Prober
from slurm_power.wire import messages
from slurm_power.wire.messages import Diagnostics, Finding, HealthMessage, Heartbeat, HeartbeatReply, IsolationPromise
from slurm_power.wire.spooled_sender import Envelope, Inbox

_STALL_S = 2.0  # A longer gap between our own turns does not count towards any agent's silence.
_SAVE_EVERY_S = 10.0
_DIAGNOSTICS_KEPT = 3
_COMPARE_SILENCES_EVERY_S = 0.4
_ROSTER_LASTS_S = 60.0  # After a longer gap, too many agents may have said goodbye with no watchdog to receive it.


class _Roster(Struct):
    """The watched agents, saved so that a node which dies while the watchdog restarts is still noticed."""

    at: float = 0
    alive_at: dict[str, float] = {}  # by node
    promises: dict[str, IsolationPromise] = field(default_factory=dict, name="armings")


class HardwareBaseline(Struct):
    """The most that a node has ever had of each part."""

    revision: str = field(default_factory=new_id)
    inventory: messages.Inventory = field(default_factory=dict, name="shape")


class NodeRecords:
    """Each node has its own files, or a fleet's first heartbeats would rewrite one large file thousands of times."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._baselines: dict[str, HardwareBaseline] = {}

    def _path(self, kind: str, node: str) -> Path:
        try:
            return self._folder / kind / f"{check_name(node)}.json"
        except ValueError as error:
            raise SlurmPowerError(str(error)) from None

    def _baseline_file(self, node: str) -> StateFile[HardwareBaseline]:
        return StateFile(self._path("baselines", node), HardwareBaseline, HardwareBaseline, durable=False)

    def baseline(self, node: str) -> HardwareBaseline:
        return self._baselines.get(node) or self._baseline_file(node).load()

    def grow_baseline(self, heartbeat: Heartbeat) -> HardwareBaseline:
        """A baseline never shrinks, so a part that dies while its node is off shows as missing at the next boot."""
        node, reported = heartbeat.node, heartbeat.shape or {}
        baseline = self._baselines[node] = self.baseline(node)
        if more := {part: count for part, count in reported.items() if count > baseline.inventory.get(part, -1)}:
            baseline = self._baselines[node] = HardwareBaseline(new_id(), baseline.inventory | more)
            self._baseline_file(node).save(baseline)
        return baseline

    def forget_baseline(self, node: str) -> None:
        file, empty = self._baseline_file(node), HardwareBaseline()
        if not file.save(empty):
            raise SlurmPowerError(f"cannot write {file.path}; free some space there")
        self._baselines[node] = empty

    def _diagnostics_file(self, node: str) -> StateFile[list[Diagnostics]]:
        return StateFile(self._path("evidence", node), list[Diagnostics], list, durable=False)

    def diagnostics(self, node: str) -> list[Diagnostics]:
        return self._diagnostics_file(node).load()

    def add_diagnostics(self, new: Diagnostics) -> None:
        earlier = [other for other in self.diagnostics(new.node) if other.time != new.time]
        self._diagnostics_file(new.node).save([*earlier, new][-_DIAGNOSTICS_KEPT:])


class Listener:
    def __init__(self, daemon: Daemon) -> None:
        controller = daemon.config.controller
        self._daemon = daemon
        self._folder = daemon.config.paths.shared_dir / "watchdog"
        self.inbox = Inbox(controller.listen_address, controller.watchdog_port, daemon.key, HealthMessage)
        self.records = NodeRecords(self._folder)
        self.liveness = Liveness()
        self.changed_nodes: set[str] = set()  # those whose heartbeat has changed
        self.unread: list[Envelope] = []  # taken from the inbox, and left for the next `receive`
        self._plan = CyclePlan(Journal())  # the latest, whose requests to the agents go out with our replies
        self._prober = Prober(self.liveness)
        self._peers = Peers(self.liveness)
        self._roster = StateFile(self._folder / "roster.json", _Roster, _Roster, durable=False)
        self._peer_news: set[tuple[str, bool, bool]] = set()  # on the silent nodes, when it was last compared
        self._listened_s = time.monotonic()
        self._saved_s = self._compared_s = -math.inf

    def take_over(self) -> None:
        self.records = NodeRecords(self._folder)
        self._plan = CyclePlan(self._plan.journal)
        roster = self._roster.load()
        if time.time() - roster.at < _ROSTER_LASTS_S:
            self.liveness.inherit(roster.alive_at, time.monotonic(), time.time(), roster.promises)

    def adopt(self, plan: CyclePlan) -> None:
        self._plan = plan
        for node in plan.to_probe_again:
            self.liveness.watch_again(node)  # Only a fresh verdict marks it DOWN again.

    def receive(self, *, is_leader: bool) -> list[Envelope]:
        """Return the findings, which the caller must confirm. A standby only notes the heartbeats."""
        now_s, now = time.monotonic(), time.time()
        if now_s - self._listened_s > _STALL_S:
            self.liveness.allow_for_stall(now_s - self._listened_s)
        self._listened_s = now_s
        envelopes = [*self.unread, *self.inbox.collect()]
        self.unread = []
        for envelope in envelopes:
            message = envelope.message
            was_silent = isinstance(message, Heartbeat) and self._note_heartbeat(message, envelope.peer, now)
            if is_leader and not isinstance(message, Finding):
                try:
                    self._handle(envelope, was_silent=was_silent)
                except Exception as error:  # One node's records must not cost another node its findings.
                    self._daemon.log_error(error)
        if not is_leader:
            return []
        self._daemon.attempt(lambda: self._peers.update(self._daemon.config, self._cutoff_s(), now_s))
        self.inbox.confirm(envelope for envelope in envelopes if not isinstance(envelope.message, Finding))
        if now_s - self._saved_s >= _SAVE_EVERY_S:
            self._saved_s = now_s
            self._roster.save(_Roster(now, self.liveness.alive_at(), self.liveness.promises()))
        return [envelope for envelope in envelopes if isinstance(envelope.message, Finding)]

    def nodes_with_new_findings(self) -> set[str]:
        """Since the last `receive`. Nothing is answered, since an agent takes a reply to mean that we have acted."""
        self.unread += self.inbox.collect()
        return {e.message.node for e in self.unread if isinstance(e.message, Finding) and e.message.action != "ignore"}

    def _note_heartbeat(self, heartbeat: Heartbeat, peer: bytes, now: float) -> bool:
        """Return whether it ends a silence."""
        was_silent = self.liveness.was_silent(heartbeat.node, self._cutoff_s())
        if self.liveness.note_heartbeat(heartbeat, self.inbox.address_of(peer), self._listened_s, now):
            self.changed_nodes.add(heartbeat.node)
            self._saved_s = min(self._saved_s, self._listened_s - _SAVE_EVERY_S + 1)  # Save the roster within 1 s.
        return was_silent

    def _handle(self, envelope: Envelope, *, was_silent: bool) -> None:
        message = envelope.message
        if isinstance(message, Diagnostics):
            self.records.add_diagnostics(message)
        elif not message.is_goodbye:
            node, plan, baseline = message.node, self._plan, self.records.grow_baseline(message)
            reset_id, uuids = plan.resets.get(node, ("", ()))
            reply = HeartbeatReply(
                baseline=baseline.inventory if baseline.revision != message.baseline else None,
                revision=baseline.revision,
                reset_uuids=uuids,
                reset_id=reset_id,
                stranded={job_id: time.time() - at for job_id, at in plan.stranded.get(node, {}).items()},
                missed_jobs=tuple(plan.journal.missed_jobs.get(node, ())),
                sequence=message.sequence,
                was_silent=was_silent,
                watchdog=self._peers.watchdog,
                peers=self._peers.of(node),
                suspects=self._peers.suspects_for(node),
            )
            self.inbox.reply(envelope.peer, reply)

    def probe_silent_nodes(self) -> bool:
        """Return whether anything new is known about a silent node."""
        if not self._is_watching():
            return False
        has_answers = self._prober.update(self._daemon.config, time.monotonic())
        if not has_answers and self._listened_s - self._compared_s < _COMPARE_SILENCES_EVERY_S:
            return False
        before, self._compared_s = self._peer_news, self._listened_s
        silences = self.silences().items()
        self._peer_news = {(n, s.is_isolated, s.awaits_peers) for n, s in silences if s.is_isolated or s.awaits_peers}
        return has_answers or self._peer_news != before

    def _is_watching(self) -> bool:
        config = self._daemon.config
        return config.ever_acts("watchdog") and config.checks.mode_of(DEAD_NODE) != "off"

    def _cutoff_s(self) -> float:
        """It counts from when we last listened, so that a slow turn of ours makes no agent silent."""
        return self._listened_s - self._daemon.config.watchdog.silent_s

    def heartbeats(self) -> dict[str, ReceivedHeartbeat]:
        return self.liveness.heartbeats(self._cutoff_s())

    def silences(self) -> dict[str, Silence]:
        if not self._is_watching():
            return {}
        if watchdog := self._peers.watchdog:
            self.liveness.update_isolation(watchdog.name, self._cutoff_s(), time.monotonic())
        return self.liveness.silences(self._cutoff_s())
