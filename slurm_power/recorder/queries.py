"""Answers to people's questions, within what Slurm's PrivateData lets the asker see."""

import hashlib
import os
import time
from typing import Any

from slurm_power.config.watch import LiveConfig
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event, RunSummary
from slurm_power.history.store import Store
from slurm_power.recorder.event_view import event_view
from slurm_power.recorder.job_report import job_report, latest_job, waiting_report
from slurm_power.recorder.pages import answer_page, answer_power, answer_series
from slurm_power.recorder.queue_positions import PositionReader
from slurm_power.recorder.roll import Roll
from slurm_power.recorder.runs import Runs
from slurm_power.recorder.status.cache import Noticeboard
from slurm_power.service.access import Access
from slurm_power.slurm import hostlist
from slurm_power.slurm.records import check_job_label
from slurm_power.wire import munge
from slurm_power.wire.messages import (
    MAX_EVENTS,
    AsAnyone,
    EventsQuery,
    FetchQuery,
    JobQuery,
    OverviewQuery,
    PageQuery,
    PowerQuery,
    RateQuery,
    RecorderQuestion,
    SeriesQuery,
)
from slurm_power.wire.rpc import Caller

_ANYONE = Caller(-1, "ordinary users")  # No job has this uid.


class Answers:
    def __init__(
        self, store: Store, access: Access, roll: Roll, live: LiveConfig, board: Noticeboard | None = None
    ) -> None:
        self._store = store
        self._access = access
        self._roll = roll
        self._live = live
        self._board = board
        self._runs = Runs(store)
        self._places = PositionReader()

    def __call__(self, asker: Caller, question: RecorderQuestion) -> dict[str, Any]:
        if isinstance(question, AsAnyone):
            return self(_ANYONE, question.question)
        if isinstance(question, OverviewQuery) and self._board:
            return self._board.answer(asker.uid)
        if isinstance(question, SeriesQuery):
            return answer_series(self._store, self._access, asker, question)
        return self._answer(asker, question)

    def _answer(self, asker: Caller, question: RecorderQuestion) -> dict[str, Any]:
        if isinstance(question, JobQuery):
            return self._job(asker.uid, question.job)
        if isinstance(question, EventsQuery):
            return self._events(asker.uid, question)
        if isinstance(question, PageQuery):
            return answer_page(self._store, self._access, self._roll, asker.uid, question)
        if isinstance(question, PowerQuery):
            return answer_power(self._store, self._access, asker, question)
        if isinstance(question, RunSummary):
            return self._runs.accept(asker, question)
        if isinstance(question, RateQuery):
            return self._runs.rate()
        if isinstance(question, FetchQuery):
            return self._fetch(asker, question)
        if self._access.hides("nodes", asker.uid):
            raise SlurmPowerError(f"PrivateData keeps the list of nodes from {asker.name}; run this as root")
        return self._roll.call(time.monotonic())

    def _fetch(self, asker: Caller, query: FetchQuery) -> dict[str, Any]:
        """Root on any host of the cluster can already be anybody to Slurm, so the key gives it nothing new."""
        config, text = self._live.current, self._live.text
        if asker.uid not in (0, os.geteuid()):
            raise SlurmPowerError(f"{asker.name} may not fetch the config or the key; run this as root")
        secret = hashlib.sha256(text.encode()).digest() + (config.paths.key.read_bytes() if query.with_key else b"")
        if asker.signers is not None:
            from slurm_power.wire.sealed import seal  # Its library takes much memory.

            return {"config": text, **seal(secret, query.public_key, asker.signers)}
        return {"config": text, "sealed": munge.seal(secret, config.slurm.munge_socket, only_for_uid=asker.uid)}

    def _raw_ids(self, label: str) -> list[int]:
        try:
            return self._store.raw_ids(check_job_label(label))
        except ValueError as error:
            raise SlurmPowerError(str(error)) from None

    def _job(self, uid: int, label: str) -> dict[str, Any]:
        raw_ids = self._raw_ids(label)
        records = [usage for raw_id in raw_ids for usage in latest_job(self._store.usage(raw_id))]
        if is_private := self._access.hides("jobs", uid):
            records = [usage for usage in records if usage.uid == uid]
        queue = self._places.of(self._live.current.paths, label.strip(), uid if is_private else None)
        if not records and queue:
            return waiting_report(label) | {"queue": queue}
        if not records:
            raise SlurmPowerError(
                f"there is no record of job {label} that you may see; "
                "a job has one once the prioritizer has seen it wait, or it has started on GPUs"
            )
        since = min(usage.started_at for usage in records)
        events = [event for _, event in self._store.events(raw_ids=raw_ids, since=since, limit=MAX_EVENTS)]
        labels = {raw_id: self._store.label(raw_id) for raw_id in raw_ids}
        # A job that has started since the prioritizer's pass no longer waits.
        has_started = queue and label in labels.values() and max(u.started_at for u in records) > queue["time"] - 1
        return job_report(label, records, events, labels) | {"queue": None if has_started else queue}

    def _events(self, uid: int, query: EventsQuery) -> dict[str, Any]:
        try:
            nodes = None if query.nodes is None else hostlist.expand(query.nodes)
        except ValueError as error:
            raise SlurmPowerError(f"--nodelist: {error}") from None
        limit = max(1, min(query.limit, MAX_EVENTS))
        hides_nodes = self._access.hides("events", uid) or self._access.hides("nodes", uid)
        rows = self._store.events(
            limit=limit,
            nodes=nodes,
            raw_ids=None if query.jobs is None else [raw for job in query.jobs for raw in self._raw_ids(job)],
            since=query.since,
            after_sequence=query.after_sequence,
            owner_uid=uid if self._access.hides("jobs", uid) else None,
            jobs_only=hides_nodes,
            incident=query.incident,
            last_incidents=query.last_incidents,
        )
        is_cut = len(rows) == limit
        has_more_to_follow = is_cut and query.after_sequence is not None
        return {
            "events": [self._shown(event, uid) for _, event in rows],
            "is_cut": is_cut,
            "sequence": max(row[0] for row in rows) if has_more_to_follow else self._store.last_sequence(),
        }

    def _shown(self, event: Event, uid: int) -> dict[str, Any]:
        job = None if event.job_id is None else self._store.label(event.job_id)
        view = event_view(
            event, with_evidence=self._access.is_admin(uid), with_jobs=not self._access.hides("jobs", uid)
        )
        return view | {"job": job}
