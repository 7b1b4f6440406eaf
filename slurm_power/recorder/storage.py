"""Keeps the history: stores the records that agents and daemons send, looks up their jobs, and deletes old rows."""

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from slurm_power.config.schema import Recorder
from slurm_power.history.records import Event, Record, Usage
from slurm_power.history.store import Store
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.sacct_comments import CommentWriter
from slurm_power.recorder.status.cache import StatusCache
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.records import Job, SlurmError
from slurm_power.wire.spooled_sender import Inbox

log = logging.getLogger(__name__)

# The slower slurmctld answers, the less often it is asked, but always before it forgets a finished job (MinJobAge).
_PAUSE_FACTOR = 20
_MAX_PAUSE_S = 60.0
_LOOKUP_POLL_S = 0.05
_RECORDS_EVERY_S = 60.0
_MINUTES_EVERY_S = 3600.0
_BETWEEN_STEPS_S = 0.02
_WARN_EVERY_S = 3600.0
_JUMP_S = 3600.0  # of the wall clock, between two steps
_OVERDUE_S = 86_400.0
_DISTRUST_S = 86_400.0


class Ingest:
    def __init__(
        self, daemon: Daemon, inbox: Inbox, store: Store, status: StatusCache, comments: CommentWriter, senders: Senders
    ) -> None:
        self._daemon, self._inbox, self._store = daemon, inbox, store
        self._status, self._comments, self._senders = status, comments, senders
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._to_look_up: set[int] = set()
        self._lookup: tuple[Future[dict[int, Job]], set[int], float] | None = None  # with its ids and its start
        self._silent_usage: list[Usage] = []
        self._lookup_due_s = self._sweep_due_s = -math.inf

    def step(self) -> float:
        """Return how long it can wait for the next step, unless a message comes."""
        envelopes = self._inbox.collect()
        self._status.receive(envelope.message for envelope in envelopes)
        records = [envelope.message for envelope in envelopes if isinstance(envelope.message, Record)]
        self._save(records)
        self._inbox.confirm(envelopes)
        events = [record for record in records if isinstance(record, Event)]
        if events:
            self._senders.wake()
        first_or_last = [r for r in records if isinstance(r, Usage) and (r.sequence == 1 or r.has_ended)]
        self._to_look_up |= {raw_id for raw_id in (r.job_id for r in events + first_or_last) if raw_id}
        if time.monotonic() >= self._sweep_due_s:
            settings = self._daemon.config.agent
            self._sweep_due_s = time.monotonic() + settings.sweep_interval_s
            self._silent_usage = self._store.silent_usage(time.time() - 3 * settings.usage_interval_s)
            self._to_look_up |= {usage.job_id for usage in self._silent_usage}
        self._look_up_jobs()
        return _LOOKUP_POLL_S if self._lookup or self._to_look_up else math.inf

    def _save(self, records: list[Record]) -> None:
        self._store.add(records)
        self._comments.queue_ended_jobs(records, self._daemon.config)

    def _look_up_jobs(self) -> None:
        """Nodes know only raw ids. Another thread asks Slurm for the ids that users know, such as 12_3."""
        if self._lookup and self._lookup[0].done():
            (future, raw_ids, began_s), self._lookup = self._lookup, None
            self._lookup_due_s = time.monotonic() + min((time.monotonic() - began_s) * _PAUSE_FACTOR, _MAX_PAUSE_S)
            try:
                jobs = future.result()
                self._store.add_jobs(jobs.values(), time.time())
                self._close_silent_usage(raw_ids, jobs)
            except SlurmError as error:
                self._to_look_up |= raw_ids
                self._daemon.log_error(error)
        if self._to_look_up and not self._lookup and time.monotonic() >= self._lookup_due_s:
            raw_ids, self._to_look_up = self._to_look_up, set()
            future = self._executor.submit(self._daemon.config.slurm.client(may_use_pyslurm=True).jobs, raw_ids)
            self._lookup = future, raw_ids, time.monotonic()

    def _close_silent_usage(self, looked_up: set[int], jobs: dict[int, Job]) -> None:
        """A node that died or rebooted sends no last record. If one comes after all, it replaces this one."""
        closed: list[Record] = []
        for usage in self._silent_usage:
            is_running = usage.job_id in jobs and jobs[usage.job_id].is_on(usage.node)
            if usage.job_id in looked_up and not is_running:
                closed.append(replace(usage, has_ended=True, energy_is_estimate=True))
        self._save(closed)


class Retention:
    """Keeps the history within its age and size limits, in steps so short that the recorder goes on answering."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._records_due_s = self._minutes_due_s = self._warning_due_s = self._jumped_s = -math.inf
        self._clock_offset_s: float | None = None  # the wall clock less the monotonic one, at the last step

    def step(self, settings: Recorder) -> float:
        """Return the time until the next step. A step that fails is not retried at once."""
        now_s = time.monotonic()
        if now_s >= self._records_due_s:
            self._records_due_s = now_s + _RECORDS_EVERY_S
            cutoff = self._trusted_now(settings) - settings.keep_days * 86_400
            if self._store.forget_before(cutoff) or self._shrink_to(settings.keep_gb):
                self._records_due_s = time.monotonic() + _BETWEEN_STEPS_S
        elif now_s >= self._minutes_due_s:
            self._minutes_due_s = now_s + _MINUTES_EVERY_S
            if self._store.power.forget_before(self._trusted_now(settings) - settings.keep_power_days * 86_400):
                self._minutes_due_s = time.monotonic() + _BETWEEN_STEPS_S
        return max(0.0, min(self._records_due_s, self._minutes_due_s) - time.monotonic())

    def _trusted_now(self, settings: Recorder) -> float:
        """A clock that has jumped ahead would make the whole history look old, so for a day this returns 0."""
        now_s, now = time.monotonic(), time.time()
        if self._clock_offset_s is None:
            # Only the oldest rows show a jump before start-up. The wrong clock may have dated the newest ones.
            kept = (self._store, settings.keep_days), (self._store.power, settings.keep_power_days)
            has_jumped = any(now - rows.oldest_at() > days * 86_400 + _OVERDUE_S for rows, days in kept)
        else:
            has_jumped = now - now_s - self._clock_offset_s > _JUMP_S
        if has_jumped:
            self._jumped_s = now_s
            log.warning(
                "the history looks older than it should, so nothing is deleted by age for a day; "
                "check the clock, unless [recorder] keep_days or keep_power_days was just lowered"
            )
        self._clock_offset_s = now - now_s
        return now if now_s - self._jumped_s > _DISTRUST_S else 0

    def _shrink_to(self, size_gb: int) -> bool:
        has_deleted = self._store.forget_beyond(size_gb * 10**9)
        if has_deleted and time.monotonic() >= self._warning_due_s:
            self._warning_due_s = time.monotonic() + _WARN_EVERY_S
            log.warning(
                "the history has reached %d GB, so its oldest records go early; raise [recorder] keep_gb", size_gb
            )
        return has_deleted
