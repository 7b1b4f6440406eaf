"""A period of the history, for reports. Each page scans a fixed number of rows, whatever the filters."""

import sqlite3
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct

from slurm_power.history.records import DIMMED_SOURCES, Event, RunSummary, Usage

PAGE_ROWS = 4000
_MOST_SUMMARIES = 4 * PAGE_ROWS  # in a page
_SLACK_S = 600  # for nodes' clocks, slow prologs, and the time since a running job's last news
Cursor = tuple[float, int]  # the time and the row id of the last row that was scanned

# The kinds of event that tell of a node's fault, of a job that it hit, or of its repair.
_FAULT_KINDS = ("drain", "would_drain", "fault", "brake", "undrain")
_HIT_KINDS = ("requeue", "job_held", "not_requeued", "recovery_ended", "restart")


class JobRun(Struct, array_like=True, gc=False):
    """One attempt of one job, on those of its nodes that are in this page."""

    job_id: int
    attempt: int
    uid: int
    label: str
    account: str
    nodes: list[str]
    started_at: float
    ended_at: float  # or its last news
    has_ended: bool = True
    gpus: int = 0
    gpu_s: float = 0.0
    energy_j: float | None = None
    metered_gpu_s: float = 0.0  # the part of gpu_s whose energy is known
    is_estimate: bool = False
    dimmed_s: float = 0.0  # on its worst-off node
    cap_w: int | None = None
    summaries: tuple[RunSummary, ...] = ()

    def absorb(self, other: "JobRun") -> None:
        """Take in more nodes of the same attempt. They run side by side, so their seconds do not add up."""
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


class EventRow(Struct, array_like=True, gc=False):
    """An event without its prose and its evidence."""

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


def gather(stints: Iterable[JobRun]) -> list[JobRun]:
    """Join the parts of each attempt, given oldest first. Slurm's ids wrap round, so one id can be several jobs."""
    joined: list[JobRun] = []
    latest: dict[tuple[int, int, int], JobRun] = {}
    for stint in stints:
        key = stint.job_id, stint.attempt, stint.uid
        if (earlier := latest.get(key)) and stint.started_at <= earlier.ended_at + _SLACK_S:
            earlier.absorb(stint)
        else:
            joined.append(stint)
            latest[key] = stint
    return joined


def _stint(usage: Usage, label: str | None) -> JobRun:
    gpu_s = usage.seconds * len(usage.gpus)
    return JobRun(
        usage.job_id,
        usage.attempt,
        usage.uid,
        label or str(usage.job_id),
        usage.account,
        [usage.node],
        usage.started_at,
        usage.started_at + usage.seconds,
        usage.has_ended,
        len(usage.gpus),
        gpu_s,
        usage.energy_j,
        0.0 if usage.energy_j is None else gpu_s,
        usage.energy_is_estimate,
        sum(span.seconds for span in usage.limits if span.source in DIMMED_SOURCES),
        usage.cap_w,
    )


def _mark(event: Event) -> EventRow:
    details = event.details
    return EventRow(
        kind=event.kind,
        time=event.time,
        node=event.node or "",
        incident=event.incident,
        job_id=event.job_id,
        attempt=details.get("attempt"),
        code=details.get("code") or details.get("cause") or "",
        meaning=details.get("meaning") or "",
        action=details.get("action") or "",
        after_s=details.get("seconds"),
        detected_s=details.get("stages", {}).get("detected_s"),
        # Older events say so only in words.
        is_job_suspect=event.kind == "job_held" and details.get("is_job_suspect", "may be the cause" in event.summary),
    )


class Period:
    def __init__(self, db: sqlite3.Connection, since: float, until: float) -> None:
        self._db = db
        self._since, self._until = since, until

    def first_record_at(self) -> float | None:
        """Of the whole history."""
        firsts = self._db.execute("SELECT (SELECT min(time) FROM events), (SELECT min(started_at) FROM usage)")
        return min((at for at in firsts.fetchone() if at is not None), default=None)

    def stints(self, after: Cursor | None, is_wanted: Callable[[Usage], bool]) -> tuple[list[JobRun], Cursor | None]:
        """The attempts that overlap the period, and where to go on from."""
        if after is None:
            (longest_s,) = self._db.execute("SELECT max(json_extract(record, '$.seconds')) FROM usage").fetchone()
            after = self._since - (longest_s or 0), -1
        rows, following = self._page(
            "SELECT started_at, usage.rowid, record, label FROM usage "
            "LEFT JOIN jobs ON jobs.job_id = usage.job_id AND jobs.uid = json_extract(record, '$.uid') "
            "WHERE (started_at, usage.rowid) > (?, ?) AND started_at < ? ORDER BY started_at, usage.rowid LIMIT ?",
            after,
        )
        decoder = msgspec.json.Decoder(Usage)
        records = ((decoder.decode(record), label) for _, _, record, label in rows)
        stints = gather(
            _stint(usage, label)
            for usage, label in records
            if (usage.started_at + usage.seconds >= self._since or not usage.has_ended) and is_wanted(usage)
        )
        self._add_summaries(stints)
        return stints, following

    def _add_summaries(self, stints: list[JobRun]) -> None:
        """The jobs take turns, so that one with very many loses its own and not the others'."""
        by_attempt = {(stint.job_id, stint.attempt, stint.uid): stint for stint in stints}
        rows = self._db.execute(
            "SELECT job_id, attempt, uid, started_at, record FROM runs "
            "WHERE job_id IN (SELECT value FROM json_each(?)) "
            "ORDER BY row_number() OVER (PARTITION BY job_id ORDER BY attempt, started_at) LIMIT ?",
            (msgspec.json.encode([stint.job_id for stint in stints]).decode(), _MOST_SUMMARIES),
        )
        for job_id, attempt, uid, started_at, record in rows:
            stint = by_attempt.get((job_id, attempt, uid))
            if stint and stint.started_at - _SLACK_S <= started_at <= stint.ended_at + _SLACK_S:
                stint.summaries += (msgspec.json.decode(record, type=RunSummary),)

    def marks(
        self, after: Cursor | None, owner_uid: int | None, *, jobs_only: bool
    ) -> tuple[list[EventRow], Cursor | None]:
        """`owner_uid` hides the events of other people's jobs, and `jobs_only` those that concern no job."""
        rows, following = self._page(
            "SELECT time, sequence, json_extract(record, '$.kind'), record, uid FROM events "
            "LEFT JOIN jobs USING (job_id) "
            "WHERE (time, sequence) > (?, ?) AND time < ? ORDER BY time, sequence LIMIT ?",
            after or (self._since, -1),
        )
        marks = []
        for _, _, kind, record, uid in rows:
            if kind in _FAULT_KINDS + _HIT_KINDS:
                event = msgspec.json.decode(record, type=Event)
                is_hidden = jobs_only if event.job_id is None else owner_uid not in (None, uid)
                # A fault with no incident is a notice, such as an application's own Xid.
                if event.node and (event.incident or kind == "would_drain") and not is_hidden:
                    marks.append(_mark(event))
        return marks, following

    def _page(self, sql: str, after: Cursor) -> tuple[list[Any], Cursor | None]:
        rows = self._db.execute(sql, (*after, self._until, PAGE_ROWS)).fetchall()
        return rows, (rows[-1][0], rows[-1][1]) if len(rows) == PAGE_ROWS else None
