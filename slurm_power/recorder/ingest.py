"""Stores the records that agents and daemons send, and looks up their jobs in Slurm."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.history.records import Event, Record, Usage
from slurm_power.history.store import Store
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.sacct_comments import CommentWriter
from slurm_power.recorder.status.cache import StatusCache
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.records import Job, SlurmError
from slurm_power.wire.spooled_sender import Inbox

# The slower slurmctld answers, the less often it is asked, but always before it forgets a finished job (MinJobAge).
_PAUSE_FACTOR = 20
_MAX_PAUSE_S = 60.0
_LOOKUP_POLL_S = 0.05


class _Lookup(NamedTuple):
    raw_ids: set[int]
    began_s: float
    jobs: Future[dict[int, Job]]


def _needs_lookup(usage: Usage) -> bool:
    """A job's first and last records are enough."""
    return usage.sequence == 1 or usage.has_ended


class Ingest:
    def __init__(
        self, daemon: Daemon, inbox: Inbox, store: Store, status: StatusCache, comments: CommentWriter, senders: Senders
    ) -> None:
        self._daemon, self._inbox, self._store = daemon, inbox, store
        self._status, self._comments, self._senders = status, comments, senders
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._to_look_up: set[int] = set()
        self._lookup: _Lookup | None = None
        self._silent_usage: list[Usage] = []
        self._lookup_due_s = self._sweep_due_s = -math.inf

    def step(self) -> float:
        """Return how long it can wait for the next step, unless a message comes."""
        self._receive()
        self._find_silent_usage()
        self._look_up_jobs()
        return _LOOKUP_POLL_S if self._lookup or self._to_look_up else math.inf

    def _receive(self) -> None:
        envelopes = self._inbox.collect()
        self._status.receive(envelope.message for envelope in envelopes)
        records = [envelope.message for envelope in envelopes if isinstance(envelope.message, Record)]
        self._save(records)
        self._inbox.confirm(envelopes)
        events = [record for record in records if isinstance(record, Event)]
        if events:
            self._senders.wake()
        self._to_look_up |= {event.job_id for event in events if event.job_id}
        self._to_look_up |= {r.job_id for r in records if isinstance(r, Usage) and r.job_id and _needs_lookup(r)}

    def _save(self, records: list[Record]) -> None:
        self._store.add(records)
        self._comments.queue_ended_jobs(records, self._daemon.config)

    def _find_silent_usage(self) -> None:
        settings = self._daemon.config.agent
        if time.monotonic() >= self._sweep_due_s:
            self._sweep_due_s = time.monotonic() + settings.sweep_interval_s
            self._silent_usage = self._store.silent_usage(time.time() - 3 * settings.usage_interval_s)
            self._to_look_up |= {usage.job_id for usage in self._silent_usage}

    def _look_up_jobs(self) -> None:
        """Nodes know only raw ids. Another thread asks Slurm for the ids that users know, such as 12_3."""
        if self._lookup and self._lookup.jobs.done():
            lookup, self._lookup = self._lookup, None
            took_s = time.monotonic() - lookup.began_s
            self._lookup_due_s = time.monotonic() + min(took_s * _PAUSE_FACTOR, _MAX_PAUSE_S)
            try:
                jobs = lookup.jobs.result()
                self._store.add_jobs(jobs.values(), time.time())
                self._close_silent_usage(lookup.raw_ids, jobs)
            except SlurmError as error:
                self._to_look_up |= lookup.raw_ids
                self._daemon.log_error(error)
        if self._to_look_up and not self._lookup and time.monotonic() >= self._lookup_due_s:
            raw_ids, self._to_look_up = self._to_look_up, set()
            future = self._executor.submit(self._daemon.config.slurm.client(may_use_pyslurm=True).jobs, raw_ids)
            self._lookup = _Lookup(raw_ids, time.monotonic(), future)

    def _close_silent_usage(self, looked_up: set[int], jobs: dict[int, Job]) -> None:
        """A node that died or rebooted sends no last record. If one comes after all, it replaces this one."""
        closed: list[Record] = []
        for usage in self._silent_usage:
            is_running = usage.job_id in jobs and jobs[usage.job_id].is_on(usage.node)
            if usage.job_id in looked_up and not is_running:
                closed.append(replace(usage, has_ended=True, energy_is_estimate=True))
        self._save(closed)
