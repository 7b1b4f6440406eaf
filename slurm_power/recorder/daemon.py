"""The recorder's main loop. It also records the pauses that begin or end with no request."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slurm_power.config.types import PartName
from slurm_power.history.records import Event, Hello, Record
from slurm_power.history.store import Store, explain_error, explaining_errors
from slurm_power.recorder.ingest import Ingest
from slurm_power.recorder.metrics import RecorderMetrics
from slurm_power.recorder.notify.backlog import backlog_folder
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.queries import QueryHandler
from slurm_power.recorder.retention import Retention
from slurm_power.recorder.sacct_comments import CommentWriter
from slurm_power.recorder.status.cache import SlurmPoller, StatusCache
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.job_relay import JobRelay
from slurm_power.service.pause import (
    PAUSABLE_PARTS,
    Pause,
    handle_pause_request,
    last_pause,
    pause_event,
    unpause_event,
)
from slurm_power.service.plugin_watch import watch_plugin
from slurm_power.wire.messages import PauseRequest, RecorderRequest, RelayRequest
from slurm_power.wire.rpc import Caller, RpcServer
from slurm_power.wire.spooled_sender import Inbox
from slurm_power.wire.status import DaemonStatus

# A file server that is slow for a moment is not worth an alert.
_PRESUMED_GRACE_S = 30.0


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


_PAUSES_EVERY_S = 2.0


class Recorder:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("recorder", config_path)
        self._pauses = PauseWatch()
        self._pauses_due_s = -math.inf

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
            metrics = RecorderMetrics(daemon, self._store, history, status.liveness, self._senders)
            watch_plugin(daemon)
            daemon.loop(Exporter(daemon, metrics.collect).wrap_cycle(self._cycle), [inbox, self._server])

    def _cycle(self) -> float:
        """Each step that writes fails on its own, so that a full disk does not stop the answers."""
        daemon = self._daemon
        daemon.attempt(self._update_notify_targets)  # First, so that a new target misses nothing.
        ingest_wait_s = daemon.attempt(self._ingest.step)
        self._server.serve(self._answer)
        self._record_pauses()
        comments_wait_s = daemon.attempt(lambda: self._comments.step(daemon.config))
        retention_wait_s = daemon.attempt(lambda: self._retention.step(daemon.config.recorder))
        return min((s for s in (ingest_wait_s, comments_wait_s, retention_wait_s) if s is not None), default=math.inf)

    def _update_notify_targets(self) -> float:
        self._senders.follow(self._daemon.config.notify, self._store)
        return math.inf

    def _answer(self, caller: Caller, question: RecorderRequest | PauseRequest) -> dict[str, Any]:
        if isinstance(question, PauseRequest):
            return handle_pause_request(self._daemon.config, self._access, caller, question, self._daemon.record)
        with explaining_errors(self._history):
            return self._queries(caller, question)

    def _record_pauses(self) -> None:
        if time.monotonic() >= self._pauses_due_s:
            self._pauses_due_s, now = time.monotonic() + _PAUSES_EVERY_S, time.time()
            for part in PAUSABLE_PARTS:
                for event in self._pauses.tell(part, last_pause(self._daemon.config, part, now), now):
                    self._daemon.record(event)
