"""The recorder's main loop, its metrics, and the events of pauses that begin or end with no request."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slurm_power.config.types import PartName
from slurm_power.errors import SlurmPowerError
from slurm_power.history.alerts import RULES, rule_of
from slurm_power.history.records import Event, Hello, Record
from slurm_power.history.store import Store, explain_error, explaining_errors
from slurm_power.recorder.client import ask_liveness
from slurm_power.recorder.notify.backlog import Backlog, backlog_folder
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.queries import QueryHandler
from slurm_power.recorder.sacct_comments import CommentWriter
from slurm_power.recorder.status.cache import SlurmPoller, StatusCache
from slurm_power.recorder.status.liveness import silence_limit_s
from slurm_power.recorder.storage import Ingest, Retention
from slurm_power.service import pause as pauses
from slurm_power.service.access import Access
from slurm_power.service.daemon import LEVELS, Daemon, watch_plugin
from slurm_power.service.exporter import Exporter
from slurm_power.service.job_relay import JobRelay
from slurm_power.service.metrics import Metric, gauge, gauge_by
from slurm_power.service.pause import PAUSABLE_PARTS, Pause, last_pause, pause_event, pause_of, unpause_event
from slurm_power.text import printable
from slurm_power.wire.messages import PauseRequest, RecorderRequest, RelayRequest
from slurm_power.wire.rpc import Caller, RpcServer
from slurm_power.wire.spooled_sender import Inbox
from slurm_power.wire.status import DaemonStatus

# A file server that is slow for a moment is not worth an alert.
_PRESUMED_GRACE_S = 30.0
_PAUSES_EVERY_S = 2.0


class PauseWatch:
    """Makes the events for a pause that runs out, and for one that is presumed since its file cannot be read."""

    def __init__(self) -> None:
        self._presumed_at: dict[PartName, float] = {}
        self._alerted: set[PartName] = set()
        self._ended: dict[PartName, Pause] = {}

    def tell(self, part: PartName, pause: Pause | None, now: float) -> Iterator[Event]:
        """The events that are due. `pause` is the part's latest pause, in force or not."""
        if pause and pause.is_presumed:
            if now - self._presumed_at.setdefault(part, now) >= _PRESUMED_GRACE_S and part not in self._alerted:
                self._alerted.add(part)
                yield pause_event(part, pause)
            return
        self._presumed_at.pop(part, None)
        if part in self._alerted:
            self._alerted.remove(part)
            if not (pause and pause.is_in_force(now)):
                yield unpause_event(part, "the shared folder can be read again")
        if pause and pause.ends_at and not pause.is_in_force(now) and self._ended.get(part) != pause:
            self._ended[part] = pause
            event = unpause_event(part, f"the pause by {pause.set_by} has run out")
            # The file stays, so after a restart this comes again; with the same id it counts once.
            yield replace(event, time=pause.ends_at, id=f"{part}-pause-{pause.set_at}")


class Recorder:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("recorder", config_path)
        self._pauses = PauseWatch()
        self._pauses_due_s = -math.inf
        self._event_counts = dict.fromkeys((*RULES, "other"), 0)  # From zero, or Prometheus would miss each first one.

    def run(self) -> None:
        daemon, config = self._daemon, self._daemon.config
        controller = config.controller
        self._history = history = daemon.state_dir / "history.sqlite"
        daemon.explain = partial(explain_error, history)
        with daemon.running(), explaining_errors(history), closing(Store(history)) as self._store:
            self._senders = Senders(backlog_folder(config), history, daemon.log_error)
            self._access = Access(config.slurm.client(may_use_pyslurm=True))
            poller = SlurmPoller(daemon)
            poller.start()
            status = StatusCache(daemon, self._store, poller)
            self._queries = QueryHandler(self._store, self._access, status.liveness, daemon.live, status)
            self._retention = Retention(self._store)
            self._comments = CommentWriter(self._store, daemon.log_error, daemon.stopping)
            inbox = Inbox(
                controller.listen_address, controller.recorder_port, daemon.key, Record | Hello | DaemonStatus
            )
            self._ingest = Ingest(daemon, inbox, self._store, status, self._comments, self._senders)
            immediate_handlers = {RelayRequest: JobRelay(daemon, self._access).answer}
            self._server = RpcServer(
                config, controller.query_port, RecorderRequest | PauseRequest | RelayRequest, immediate_handlers
            )
            self._liveness, self._counted_sequence = status.liveness, self._store.last_sequence()
            watch_plugin(daemon)
            daemon.loop(Exporter(daemon, self._metrics).wrap_cycle(self._cycle), [inbox, self._server])

    def _cycle(self) -> float:
        """Each step that writes fails on its own, so that a full disk does not stop the answers."""
        daemon = self._daemon
        # First, so that a new target misses nothing.
        daemon.attempt(lambda: self._senders.follow(daemon.config.notify, self._store))
        ingest_wait_s = daemon.attempt(self._ingest.step)
        self._server.serve(self._answer)
        self._record_pauses()
        comments_wait_s = daemon.attempt(lambda: self._comments.step(daemon.config))
        retention_wait_s = daemon.attempt(lambda: self._retention.step(daemon.config.recorder))
        return min((s for s in (ingest_wait_s, comments_wait_s, retention_wait_s) if s is not None), default=math.inf)

    def _answer(self, caller: Caller, question: RecorderRequest | PauseRequest) -> dict[str, Any]:
        if isinstance(question, PauseRequest):
            return pauses.handle_pause_request(self._daemon.config, self._access, caller, question, self._daemon.record)
        with explaining_errors(self._history):
            return self._queries(caller, question)

    def _record_pauses(self) -> None:
        if time.monotonic() >= self._pauses_due_s:
            self._pauses_due_s, now = time.monotonic() + _PAUSES_EVERY_S, time.time()
            for part in PAUSABLE_PARTS:
                for event in self._pauses.tell(part, last_pause(self._daemon.config, part, now), now):
                    self._daemon.record(event)

    def _metrics(self) -> Iterator[Metric]:
        # Counted from the history, where an event that arrived twice is stored once.
        for sequence, event in self._store.events(limit=2000, after_sequence=self._counted_sequence):
            self._counted_sequence = max(self._counted_sequence, sequence)
            self._event_counts[event.kind if event.kind in RULES else "other"] += 1
        counts, config = self._event_counts, self._daemon.config
        labels = {"kind": list(counts), "severity": [str(rule_of(kind).severity) for kind in counts]}
        help_text = "Events that the history has taken, from daemons and agents."
        yield Metric("events_total", help_text, list(counts.values()), labels, "counter")
        paused = {str(part): pause_of(config, part, time.time()) is not None for part in PAUSABLE_PARTS}
        yield gauge_by("part", "paused", "1 while that part is paused.", paused)
        since_s = time.monotonic() - 3 * config.agent.usage_interval_s
        digests = [hello.config for hello, at_s in self._liveness.hellos() if hello.part == "agent" and at_s > since_s]
        same = digests.count(self._daemon.live.digest)
        help_text = "Agents heard lately, by whether their config is the recorder's."
        yield gauge_by("config", "recorder_agents", help_text, {"same": same, "different": len(digests) - same})
        size = sum(path.stat().st_size for path in self._history.parent.glob(f"{self._history.name}*"))
        yield gauge("recorder_history_bytes", "The size of the history's files.", size)
        yield from _target_metrics(self._senders.backlogs())


def _target_metrics(backlogs: Mapping[str, Backlog]) -> Iterator[Metric]:
    failing = {name: backlog.trouble is not None for name, backlog in backlogs.items()}
    yield gauge_by("target", "notify_failing", "1 if the last message to that target failed.", failing)
    # A copy of the lines, since the target's own thread may add one.
    waiting = {name: sum(map(len, backlog.lines.copy().values())) for name, backlog in backlogs.items()}
    yield gauge_by("target", "notify_waiting_messages", "Messages that it is still owed.", waiting)
    dropped, labels = [backlog.dropped for backlog in backlogs.values()], {"target": list(backlogs)}
    yield Metric("notify_dropped_messages_total", "Messages that it will never get.", dropped, labels, "counter")


log = logging.getLogger(__name__)

_PROBES_PER_SILENCE_LIMIT = 9
_READ_JOURNAL = "journalctl -p warning -u 'slurm-power*'"


class Pager:
    """Its events stay in a history of its own, or the recorder would page for them again on its return."""

    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("pager", config_path)
        self._answered_s = self._due_s = time.monotonic()

    def run(self) -> None:
        daemon = self._daemon
        history = daemon.state_dir / "history.sqlite"
        with daemon.running(), closing(Store(history)) as self._store:
            self._senders = Senders(daemon.state_dir / "notify", history, daemon.log_error)
            self._has_paged = any(event.kind == "recorder_lost" for _, event in self._store.events(limit=1))
            daemon.loop(self._cycle)

    def _cycle(self) -> float:
        config, host = self._daemon.config, self._daemon.host
        self._senders.follow(config.notify, self._store)
        if time.monotonic() >= self._due_s:
            limit_s = silence_limit_s(config, "recorder")
            self._due_s = time.monotonic() + limit_s / _PROBES_PER_SILENCE_LIMIT
            try:
                ask_liveness(config)
            except SlurmPowerError as error:
                if not self._has_paged and time.monotonic() - self._answered_s > limit_s:
                    summary = f"nothing else can page, since {error}; meanwhile, on {host}: {_READ_JOURNAL}"
                    self._page(Event(kind="recorder_lost", summary=summary))
            else:
                self._answered_s = time.monotonic()
                if self._has_paged:
                    self._page(Event(kind="recorder_back", summary="the recorder answers again"))
        return max(0, self._due_s - time.monotonic())

    def _page(self, event: Event) -> None:
        log.log(LEVELS[rule_of(event.kind).severity], "%s: %s", event.kind, printable(event.summary))
        self._store.add([event])
        self._has_paged = event.kind == "recorder_lost"
        self._senders.wake()
