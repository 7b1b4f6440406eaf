"""Reads a period of the history in pages, for reports. Each page scans a fixed number of rows, whatever the filters."""

import sqlite3
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct

from slurm_power.history.records import Event, RunSummary, Usage

PAGE_ROWS = 4000
_MAX_SUMMARIES = 4 * PAGE_ROWS  # in a page
_SLACK_S = 600  # for nodes' clocks, slow prologs, and the time since a running job's latest record
Cursor = tuple[float, int]  # the time and the row id of the last row that was scanned

# The kinds of event that report a node's fault or its repair, and those about a job that the fault hit.
_FAULT_KINDS = ("drain", "would_drain", "fault", "brake", "undrain")
_HIT_KINDS = ("requeue", "job_held", "not_requeued", "recovery_ended", "restart")


class AttemptUsage(Struct, array_like=True, gc=False):
    """One attempt of one job, on those of its nodes that are in this page."""

    job_id: int
    attempt: int
    uid: int
    label: str
    account: str
    nodes: list[str]
    started_at: float
    ended_at: float  # or its latest record
    has_ended: bool = True
    gpus: int = 0
    gpu_s: float = 0.0
    energy_j: float | None = None
    metered_gpu_s: float = 0.0  # the part of gpu_s whose energy is known
    is_estimate: bool = False
    dimmed_s: float = 0.0  # on the node that was dimmed longest
    cap_w: int | None = None
    summaries: tuple[RunSummary, ...] = ()

    def merge(self, other: "AttemptUsage") -> None:
        """Add more nodes of the same attempt. They run side by side, so their seconds do not add up."""
        self.nodes += other.nodes
        self.account = self.account or other.account
        self.started_at, self.ended_at = min(self.started_at, other.started_at), max(self.ended_at, other.ended_at)
        self.has_ended &= other.has_ended
        self.gpus += other.gpus
        self.gpu_s += other.gpu_s
        if other.energy_j is not None:
            self.energy_j = (self.energy_j or 0) + other.energy_j
        self.metered_gpu_s += other.metered_gpu_s
        self.is_estimate |= other.is_estimate
        self.dimmed_s = max(self.dimmed_s, other.dimmed_s)
        self.summaries += tuple(summary for summary in other.summaries if summary not in self.summaries)
        if other.cap_w:
            self.cap_w = min(self.cap_w or other.cap_w, other.cap_w)


class FaultEvent(Struct, array_like=True, gc=False):
    """An event about a fault, reduced to what a report needs."""

    kind: str
    time: float
    node: str
    incident: int | None
    job_id: int | None
    attempt: int | None
    code: str
    meaning: str
    action: str
    after_s: float | None  # since the fault
    detected_s: float | None
    is_job_suspect: bool  # The job met this fault on one node after another.


def join_attempts(parts: Iterable[AttemptUsage]) -> list[AttemptUsage]:
    """Join the parts of each attempt, given oldest first. Slurm's ids wrap round, so one id can be several jobs."""
    joined: list[AttemptUsage] = []
    latest: dict[tuple[int, int, int], AttemptUsage] = {}
    for part in parts:
        key = part.job_id, part.attempt, part.uid
        if (earlier := latest.get(key)) and part.started_at <= earlier.ended_at + _SLACK_S:
            earlier.merge(part)
        else:
            joined.append(part)
            latest[key] = part
    return joined


def _attempt_usage(usage: Usage, label: str | None) -> AttemptUsage:
    gpus, gpu_s = len(usage.gpus), usage.seconds * len(usage.gpus)
    job = usage.job_id, usage.attempt, usage.uid, label or str(usage.job_id), usage.account
    times = usage.started_at, usage.started_at + usage.seconds, usage.has_ended
    energy = usage.energy_j, 0.0 if usage.energy_j is None else gpu_s, usage.energy_is_estimate
    return AttemptUsage(*job, [usage.node], *times, gpus, gpu_s, *energy, usage.dimmed_s, usage.cap_w)


def _fault_event(event: Event) -> FaultEvent:
    get = event.details.get
    subject = event.node or "", event.incident, event.job_id, get("attempt")
    fault = get("code") or get("cause") or "", get("meaning") or "", get("action") or ""
    times = get("seconds"), get("stages", {}).get("detected_s")
    return FaultEvent(event.kind, event.time, *subject, *fault, *times, get("is_job_suspect", False))


class Period:
    def __init__(self, db: sqlite3.Connection, since: float, until: float) -> None:
        self._db = db
        self._since, self._until = since, until

    def first_record_at(self) -> float | None:
        """The start of the whole history, whatever the period."""
        firsts = self._db.execute("SELECT (SELECT min(time) FROM events), (SELECT min(started_at) FROM usage)")
        return min((at for at in firsts.fetchone() if at is not None), default=None)

    def attempts(
        self, after: Cursor | None, is_wanted: Callable[[Usage], bool]
    ) -> tuple[list[AttemptUsage], Cursor | None]:
        """One page of the attempts that overlap the period, and the cursor of the next page."""
        if after is None:
            (longest_s,) = self._db.execute("SELECT max(json_extract(record, '$.seconds')) FROM usage").fetchone()
            after = self._since - (longest_s or 0), -1
        rows, next_cursor = self._page(
            "SELECT started_at, usage.rowid, record, label FROM usage "
            "LEFT JOIN jobs ON jobs.job_id = usage.job_id AND jobs.uid = json_extract(record, '$.uid') "
            "WHERE (started_at, usage.rowid) > (?, ?) AND started_at < ? ORDER BY started_at, usage.rowid LIMIT ?",
            after,
        )
        decoder = msgspec.json.Decoder(Usage)
        records = ((decoder.decode(record), label) for _, _, record, label in rows)
        parts = join_attempts(
            _attempt_usage(usage, label)
            for usage, label in records
            if (usage.started_at + usage.seconds >= self._since or not usage.has_ended) and is_wanted(usage)
        )
        self._add_summaries(parts)
        return parts, next_cursor

    def _add_summaries(self, parts: list[AttemptUsage]) -> None:
        """Rows are taken from each job in turn, so a job with very many summaries cannot push out another's."""
        by_attempt = {(part.job_id, part.attempt, part.uid): part for part in parts}
        rows = self._db.execute(
            "SELECT job_id, attempt, uid, started_at, record FROM runs "
            "WHERE job_id IN (SELECT value FROM json_each(?)) "
            "ORDER BY row_number() OVER (PARTITION BY job_id ORDER BY attempt, started_at) LIMIT ?",
            (msgspec.json.encode([part.job_id for part in parts]).decode(), _MAX_SUMMARIES),
        )
        for job_id, restart_count, uid, started_at, record in rows:
            part = by_attempt.get((job_id, restart_count, uid))
            if part and part.started_at - _SLACK_S <= started_at <= part.ended_at + _SLACK_S:
                part.summaries += (msgspec.json.decode(record, type=RunSummary),)

    def fault_events(
        self, after: Cursor | None, owner_uid: int | None, *, jobs_only: bool
    ) -> tuple[list[FaultEvent], Cursor | None]:
        """`owner_uid` hides the events of other people's jobs, and `jobs_only` those that concern no job."""
        rows, next_cursor = self._page(
            "SELECT time, sequence, json_extract(record, '$.kind'), record, uid FROM events "
            "LEFT JOIN jobs USING (job_id) "
            "WHERE (time, sequence) > (?, ?) AND time < ? ORDER BY time, sequence LIMIT ?",
            after or (self._since, -1),
        )
        found = []
        for _, _, kind, record, uid in rows:
            if kind in _FAULT_KINDS + _HIT_KINDS:
                event = msgspec.json.decode(record, type=Event)
                is_hidden = jobs_only if event.job_id is None else owner_uid not in (None, uid)
                # A fault with no incident is a notice, such as an application's own Xid.
                if event.node and (event.incident or kind == "would_drain") and not is_hidden:
                    found.append(_fault_event(event))
        return found, next_cursor

    def _page(self, sql: str, after: Cursor) -> tuple[list[Any], Cursor | None]:
        rows = self._db.execute(sql, (*after, self._until, PAGE_ROWS)).fetchall()
        return rows, (rows[-1][0], rows[-1][1]) if len(rows) == PAGE_ROWS else None
