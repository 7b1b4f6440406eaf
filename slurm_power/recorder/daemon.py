"""The recorder's loop."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slurm_power.history.records import Event, Hello, Record, Usage
from slurm_power.history.store import Store
from slurm_power.history.trouble import explained, explaining
from slurm_power.recorder.metrics import RecorderMetrics
from slurm_power.recorder.notify.outbox import outbox_folder
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.pause_watch import PauseWatch
from slurm_power.recorder.pruner import Pruner
from slurm_power.recorder.queries import Answers
from slurm_power.recorder.roll import Roll
from slurm_power.recorder.sacct_comments import Scribe
from slurm_power.recorder.status.cache import Noticeboard
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.job_relay import JobRelay
from slurm_power.service.pause import STOPS, answer_pause, last_pause
from slurm_power.service.plugin_watch import watch_plugin
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import JobStatus
from slurm_power.wire.messages import PauseRequest, RecorderQuestion, RelayQuestion
from slurm_power.wire.rpc import Caller, RpcServer
from slurm_power.wire.spooled_sender import Inbox
from slurm_power.wire.status import DaemonStatus

_PAUSES_EVERY_S = 2.0
# The slower slurmctld answers, the less often it is asked, but before it forgets a finished job (MinJobAge).
_REST_FACTOR = 20
_MAX_REST_S = 60.0


class Recorder:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("recorder", config_path)
        self._roll = Roll(time.monotonic())
        self._helper = ThreadPoolExecutor(max_workers=1)
        self._unnamed: set[int] = set()
        self._lookup: tuple[set[int], Future[dict[int, JobStatus]]] | None = None
        self._silent: list[Usage] = []
        self._pauses = PauseWatch()
        self._asked_s = self._next_lookup_s = self._swept_s = self._pauses_read_s = -math.inf

    def run(self) -> None:
        daemon, config = self._daemon, self._daemon.config
        address, controller = config.controller.listen_address, config.controller
        self._history = history = daemon.state_dir / "history.sqlite"
        daemon.explain = partial(explained, history)
        with daemon.running(), explaining(history), closing(Store(history)) as self._store:
            self._senders = Senders(outbox_folder(config), history, daemon.complain)
            self._access = Access(config.slurm.client())
            self._board = Noticeboard(daemon, self._store, self._access)
            self._answers = Answers(self._store, self._access, self._roll, daemon.live, self._board)
            self._pruner = Pruner(self._store)
            self._scribe = Scribe(self._store, daemon.complain, daemon.stopping)
            self._inbox = Inbox(address, controller.recorder_port, daemon.key, Record | Hello | DaemonStatus)
            at_once = {RelayQuestion: JobRelay(daemon, self._access).answer}
            self._desk = RpcServer(
                config, controller.query_port, RecorderQuestion | PauseRequest | RelayQuestion, at_once
            )
            metrics = RecorderMetrics(daemon, self._store, history, self._roll, self._senders)
            watch_plugin(daemon)
            daemon.loop(Exporter(daemon, metrics.figures).around(self._cycle), [self._inbox, self._desk])

    def _cycle(self) -> float:
        self._daemon.attempt(self._follow_targets)  # First, so that a new target misses nothing.
        self._daemon.attempt(self._write)  # A full disk must not stop the answers.
        self._desk.serve(self._answer)
        self._follow_pauses()
        self._daemon.attempt(self._sum_up)
        rest_s = self._daemon.attempt(lambda: self._pruner.step(self._daemon.config.recorder))
        return min(0.05 if self._lookup or self._unnamed else math.inf, math.inf if rest_s is None else rest_s)

    def _sum_up(self) -> float:
        self._scribe.step(self._daemon.config)
        return 0

    def _answer(self, asker: Caller, question: RecorderQuestion | PauseRequest) -> dict[str, Any]:
        if isinstance(question, PauseRequest):
            return answer_pause(self._daemon.config, self._access, asker, question, self._daemon.record)
        with explaining(self._history):
            return self._answers(asker, question)

    def _follow_pauses(self) -> None:
        if time.monotonic() - self._pauses_read_s >= _PAUSES_EVERY_S:
            self._pauses_read_s, now = time.monotonic(), time.time()
            for part in STOPS:
                for event in self._pauses.tell(part, last_pause(self._daemon.config, part, now), now):
                    self._daemon.record(event)

    def _follow_targets(self) -> float:
        self._senders.follow(self._daemon.config.notify, self._store)
        return 0

    def _write(self) -> float:
        parcels = self._inbox.collect()
        self._board.take(parcel.message for parcel in parcels)
        records: list[Record] = []
        for parcel in parcels:
            if isinstance(parcel.message, Hello):
                self._roll.note(parcel.message, time.monotonic())
            elif not isinstance(parcel.message, DaemonStatus):
                records.append(parcel.message)
        self._store.add(records)
        self._scribe.note(records, self._daemon.config)
        self._inbox.confirm(parcels)
        if any(isinstance(record, Event) for record in records):
            self._senders.wake()
        # A usage record that is only a running job's news has had its lookup.
        self._unnamed |= {
            r.job_id
            for r in records
            if (isinstance(r, Event) or (isinstance(r, Usage) and (r.sequence == 1 or r.has_ended))) and r.job_id
        }
        settings = self._daemon.config.agent
        if time.monotonic() - self._swept_s >= settings.sweep_interval_s:
            self._swept_s = time.monotonic()
            self._silent = self._store.silent_usage(time.time() - 3 * settings.usage_interval_s)
            self._unnamed |= {usage.job_id for usage in self._silent}
        self._name_jobs()
        return 0

    def _name_jobs(self) -> None:
        """Nodes know only raw ids. Slurm is asked, off this thread, for the ids that users know."""
        if self._lookup and self._lookup[1].done():
            (asked, answer), self._lookup = self._lookup, None
            took_s = time.monotonic() - self._asked_s
            self._next_lookup_s = time.monotonic() + min(took_s * _REST_FACTOR, _MAX_REST_S)
            try:
                self._store.add_jobs(answer.result().values(), time.time())
                self._close_silent(asked, answer.result())
            except SlurmError as error:
                self._unnamed |= asked
                self._daemon.complain(error)
        if self._unnamed and not self._lookup and time.monotonic() >= self._next_lookup_s:
            asked, self._unnamed = self._unnamed, set()
            self._lookup = asked, self._helper.submit(self._daemon.config.slurm.client().statuses, asked)
            self._asked_s = time.monotonic()

    def _close_silent(self, asked: set[int], jobs: dict[int, JobStatus]) -> None:
        """A node that died or rebooted sends no last record. If one comes after all, it replaces ours."""
        closed = [
            replace(usage, has_ended=True, energy_is_estimate=True)
            for usage in self._silent
            if usage.job_id in asked and not (usage.job_id in jobs and jobs[usage.job_id].is_on(usage.node))
        ]
        self._store.add(closed)
        self._scribe.note(closed, self._daemon.config)
