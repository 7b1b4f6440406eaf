"""The history's SQLite database: its schema, its queries and the deletion of old rows. Only the recorder writes it."""

import contextlib
import functools
import math
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder
from slurm_power.history.period import Period
from slurm_power.history.records import Event, PowerMinute, Record, RunSummary, Usage
from slurm_power.slurm.records import Job

MAX_BYTES = 512 * 10**6
_ROW_BYTES = 64  # what SQLite adds, so that a small tree's rows count too
_STEP_MINUTES = 200
_INDEX = "power INDEXED BY power_sizes"  # It spares reading the large rows.
_PAGE_BYTES = 4 * 2**20  # The recorder does nothing else while it reads a page.


class PowerTable:
    def __init__(self, db: sqlite3.Connection, max_bytes: int = MAX_BYTES) -> None:
        self._db, self._max_bytes = db, max_bytes

    def put(self, record: PowerMinute) -> None:
        """Within the caller's transaction. A second record of a minute replaces the first."""
        found = self._db.execute("SELECT id FROM power_names WHERE names = ?", (record.names,)).fetchone()
        size = len(record.figures) + len(record.limits) + _ROW_BYTES
        if found:
            names_id = found[0]
        else:
            names_id = self._db.execute("INSERT INTO power_names (names) VALUES (?)", (record.names,)).lastrowid
            size += len(record.names)
        row = record.minute, names_id, size, record.version, record.figures, record.limits
        self._db.execute("INSERT OR REPLACE INTO power VALUES (?, ?, ?, ?, ?, ?)", row)

    def oldest_at(self) -> float:
        (minute,) = self._db.execute("SELECT min(minute) FROM power").fetchone()
        return math.inf if minute is None else 60.0 * minute

    def forget_before(self, cutoff: float) -> bool:
        """Delete one batch of the minutes that are too old or beyond the size limit. Return whether more may remain."""
        sizes = f"SELECT minute, sum(size) OVER (ORDER BY minute DESC) AS newer FROM {_INDEX}"
        surplus = self._db.execute(f"SELECT coalesce(max(minute), -1) FROM ({sizes}) WHERE newer > {self._max_bytes}")
        first_kept = max(cutoff // 60, surplus.fetchone()[0] + 1)
        oldest = f"SELECT minute FROM power WHERE minute < ? ORDER BY minute LIMIT {_STEP_MINUTES}"
        with self._db:
            count = self._db.execute(f"DELETE FROM power WHERE minute IN ({oldest})", (first_kept,)).rowcount
            self._db.execute(f"DELETE FROM power_names WHERE id NOT IN (SELECT names_id FROM {_INDEX})")
        return count == _STEP_MINUTES

    def page(self, first: int, end: int) -> dict[str, Any]:
        """The next minutes, all with the same names. `minutes` counts these and all that follow before `end`."""
        span = (first, end)
        (count,) = self._db.execute(f"SELECT count(*) FROM {_INDEX} WHERE minute >= ? AND minute < ?", span).fetchone()
        rows: list[tuple[int, int, bytes]] = []
        page_id, page_bytes, following = None, 0, None
        found = self._db.execute("SELECT * FROM power WHERE minute >= ? AND minute < ? ORDER BY minute", span)
        for minute, names_id, size, version, figures, _ in found:
            if rows and (names_id != page_id or page_bytes > _PAGE_BYTES):
                following = minute
                break
            page_id, page_bytes = names_id, page_bytes + size
            rows.append((minute, version, figures))
        found.close()
        names = self._db.execute("SELECT names FROM power_names WHERE id = ?", (page_id,)).fetchone()
        return {"names": names[0] if names else b"", "rows": rows, "minutes": count, "following": following}

    def minutes(self, first: int, end: int) -> Iterator[PowerMinute]:
        """The minutes in the format that this release reads."""
        sql = "SELECT minute, names, figures, limits FROM power JOIN power_names ON id = names_id WHERE version = 1"
        rows = self._db.execute(f"{sql} AND minute >= ? AND minute < ? ORDER BY minute", (first, end))
        for minute, names, figures, limits in rows:
            yield PowerMinute(minute=minute, names=names, figures=figures, limits=limits)


T = TypeVar("T")

SCHEMA_VERSION = 7  # The first release has this one. A change needs a new version, and a migration in `Store`.
_MIGRATE_FIRST = "before the first release; run that release's recorder on it once, which migrates it, or move it aside"
_SCHEMA = """
CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, time REAL NOT NULL,
    node TEXT, job_id INTEGER, record TEXT NOT NULL);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX events_by_job ON events (job_id) WHERE job_id IS NOT NULL;
-- With the time in it, the newest events of thousands of nodes are found without reading the older ones.
CREATE INDEX events_by_node ON events (node, time) WHERE node IS NOT NULL;
CREATE INDEX events_by_incident ON events (json_extract(record, '$.incident'))
    WHERE json_extract(record, '$.incident') IS NOT NULL;

CREATE TABLE usage (
    job_id INTEGER NOT NULL, node TEXT NOT NULL, started_at REAL NOT NULL, sequence INTEGER NOT NULL,
    open_since REAL, record TEXT NOT NULL, PRIMARY KEY (job_id, node, started_at));
CREATE INDEX usage_open ON usage (open_since) WHERE open_since IS NOT NULL;
CREATE INDEX usage_by_time ON usage (started_at);
-- The longest attempt tells a report how far before its period to begin.
CREATE INDEX usage_by_length ON usage (json_extract(record, '$.seconds'));

CREATE TABLE jobs (
    job_id INTEGER PRIMARY KEY, label TEXT NOT NULL, parent_id INTEGER, uid INTEGER NOT NULL, seen_at REAL NOT NULL);
CREATE INDEX jobs_by_label ON jobs (label);
CREATE INDEX jobs_by_parent ON jobs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX jobs_by_time ON jobs (seen_at);

CREATE TABLE runs (
    job_id INTEGER NOT NULL, attempt INTEGER NOT NULL, started_at REAL NOT NULL, uid INTEGER NOT NULL,
    record TEXT NOT NULL, PRIMARY KEY (job_id, attempt, started_at));
CREATE INDEX runs_by_time ON runs (started_at);

-- The ratings' names change only with the config, so minutes share them.
CREATE TABLE power_names (id INTEGER PRIMARY KEY, names BLOB NOT NULL);
CREATE TABLE power (
    minute INTEGER PRIMARY KEY, names_id INTEGER NOT NULL, size INTEGER NOT NULL, version INTEGER NOT NULL,
    figures BLOB NOT NULL, limits BLOB NOT NULL DEFAULT x'');
CREATE INDEX power_sizes ON power (minute, size, names_id);

-- The table of PendingComments.
CREATE TABLE unsummed (job_id INTEGER PRIMARY KEY, ended_at REAL NOT NULL, due_at REAL NOT NULL);
CREATE INDEX unsummed_by_time ON unsummed (ended_at);
CREATE INDEX unsummed_by_turn ON unsummed (due_at);
"""
_PUT_EVENT = """INSERT INTO events (id, time, node, job_id, record) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET record = excluded.record WHERE ? > json_extract(record, '$.revision')"""
_PUT_USAGE = """INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (job_id, node, started_at)
    DO UPDATE SET sequence = excluded.sequence, open_since = excluded.open_since, record = excluded.record
    WHERE excluded.sequence > sequence OR (excluded.sequence = sequence AND excluded.open_since IS NULL)"""
_INCIDENT = "json_extract(record, '$.incident')"
_INCIDENT_EVENTS = f"FROM events INDEXED BY events_by_incident WHERE {_INCIDENT} IS NOT NULL"
_OF_INCIDENT = f"sequence IN (SELECT sequence {_INCIDENT_EVENTS} AND {_INCIDENT} = ?)"
_OF_LAST_INCIDENTS = (
    f"sequence IN (SELECT sequence {_INCIDENT_EVENTS} AND {_INCIDENT} IN "
    f"(SELECT DISTINCT {_INCIDENT} {_INCIDENT_EVENTS} ORDER BY 1 DESC LIMIT ?))"
)
_EXPOSURE_ROWS = 100_000  # The recorder does nothing else while it sums these.
_LOCK_WAIT_S = 0.5  # The recorder answers nobody meanwhile, and producers send again what it could not write.
_MAX_LOG_BYTES = 16 * 2**20  # The write-ahead log grows while a backup reads, and would otherwise stay that large.
# The indexed column by which each table's rows expire. dimmerd's minutes have their own limits, in `PowerTable`.
_TIMES = {"events": "time", "usage": "started_at", "runs": "started_at", "jobs": "seen_at", "unsummed": "ended_at"}
DELETE_STEP_ROWS = 500  # per table; few enough that the recorder goes on answering

_RESTORE = "stop the recorder, and restore it from a backup or move it aside"  # Only damage is a reason for that.
_ADVICE = {
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED), "close the other program that has it open"),
    **dict.fromkeys((sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR), "check that its disk is sound and has free space"),
    **dict.fromkeys((sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY), "check its folder's rights and free space"),
    **dict.fromkeys((sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB), _RESTORE),
}


def explain_error(path: Path, error: Exception) -> Exception:
    """Add the next step to an SQLite error that an admin can fix. Any other is our bug, and keeps its traceback."""
    advice = _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
    return SlurmPowerError(f"cannot use the history {path}: {error}; {advice}") if advice else error


@contextlib.contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise explain_error(path, error) from None


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class PendingComments:
    """The ended jobs whose summaries have not reached sacct yet. They are stored so that a restart loses none."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, raw_ids: Iterable[int], now: float, delay_s: float) -> None:
        with self._db:
            self._db.executemany("REPLACE INTO unsummed VALUES (?, ?, ?)", [(i, now, now + delay_s) for i in raw_ids])

    def take_due(self, count: int, now: float, delay_s: float) -> dict[int, float]:
        """Return each due job's end time. One that is not removed comes due again, ever less often, for a week."""
        sql = "SELECT job_id, ended_at FROM unsummed WHERE due_at <= ? ORDER BY due_at LIMIT ?"
        due = dict(self._db.execute(sql, (now, count)))
        with self._db:
            for raw_id, ended_at in due.items():
                retry_s = max(delay_s, min((now - ended_at) / 2, 3600))
                self._db.execute("UPDATE unsummed SET due_at = ? WHERE job_id = ?", (now + retry_s, raw_id))
        self.remove({raw_id: ended_at for raw_id, ended_at in due.items() if now - ended_at > 7 * 86_400})
        return due

    def remove(self, taken: Mapping[int, float]) -> None:
        """A job that has ended again since it was taken stays."""
        with self._db:
            self._db.executemany("DELETE FROM unsummed WHERE job_id = ? AND ended_at = ?", taken.items())


class Store:
    def __init__(self, path: Path) -> None:
        make_folder(path.parent, 0o700)
        # Closing a descriptor of a database that this process has open would drop SQLite's locks on it.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
        with explaining_errors(path):
            self._db = sqlite3.connect(path, timeout=_LOCK_WAIT_S)
            version = self._value("PRAGMA user_version")
            if version not in (0, SCHEMA_VERSION):
                advice = "a newer slurm-power; upgrade" if version > SCHEMA_VERSION else _MIGRATE_FIRST
                raise SlurmPowerError(f"{path} has format version {version}, from {advice}")
            self._db.executescript(f"PRAGMA journal_mode=WAL; PRAGMA journal_size_limit={_MAX_LOG_BYTES};")
            if version == 0:
                self._db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version={SCHEMA_VERSION}; COMMIT;")
        self.power, self.pending_comments = PowerTable(self._db), PendingComments(self._db)
        self.period = functools.partial(Period, self._db)

    def _value(self, sql: str, *parameters: object) -> Any:
        return self._db.execute(sql, parameters).fetchone()[0]

    def _records(self, kind: type[T], sql: str, *parameters: object) -> list[T]:
        return [msgspec.json.decode(record, type=kind) for (record,) in self._db.execute(sql, parameters)]

    def close(self) -> None:
        self._db.close()

    def add(self, records: Iterable[Record]) -> None:
        with self._db:
            for r in records:
                if isinstance(r, Event):
                    self._db.execute(_PUT_EVENT, (r.id, r.time, r.node, r.job_id, _json(r), r.revision))
                elif isinstance(r, Usage):
                    open_since = None if r.has_ended else r.started_at + r.seconds  # a running job's latest record
                    self._db.execute(_PUT_USAGE, (r.job_id, r.node, r.started_at, r.sequence, open_since, _json(r)))
                else:
                    self.power.put(r)

    def silent_usage(self, since: float) -> list[Usage]:
        """The records of running jobs whose nodes have sent no update since then."""
        return self._records(Usage, "SELECT record FROM usage WHERE open_since < ?", since)

    def add_jobs(self, jobs: Iterable[Job], now: float) -> None:
        """Remember whose each job is, and the id that its user knows it by."""
        rows = [(j.id.raw, str(j.id), j.id.array_id or j.id.het_id, j.uid, now) for j in jobs]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", rows)

    def raw_ids(self, label: str) -> list[int]:
        """The jobs behind `12`, `12_3` or `12+0`. As in Slurm, an array's id means all its tasks."""
        number = int(label) if label.isdigit() else None
        sql = "SELECT job_id FROM jobs WHERE label = ? OR parent_id = ? UNION SELECT ? ORDER BY 1"
        return [raw_id for (raw_id,) in self._db.execute(sql, (label, number, number)) if raw_id is not None]

    def label(self, raw_id: int) -> str:
        return str(self._value("SELECT max(label) FROM jobs WHERE job_id = ?", raw_id) or raw_id)

    def owners(self, raw_ids: Collection[int]) -> dict[int, tuple[str, int]]:
        """The label and uid of each known job, in the order given."""
        sql = "SELECT job_id, label, uid FROM json_each(?) JOIN jobs ON job_id = value ORDER BY key"
        return {raw_id: (label, uid) for raw_id, label, uid in self._db.execute(sql, (_json(list(raw_ids)),))}

    def usage(self, raw_id: int) -> list[Usage]:
        return self._records(Usage, "SELECT record FROM usage WHERE job_id = ? ORDER BY started_at", raw_id)

    def attempt_began_at(self, raw_id: int, attempt: int, uid: int) -> float:
        """Infinity unless an agent saw this user's job run."""
        theirs = "json_extract(record, '$.attempt') = ? AND json_extract(record, '$.uid') = ?"
        sql = f"SELECT coalesce(min(started_at), ?) FROM usage WHERE job_id = ? AND {theirs}"
        return float(self._value(sql, math.inf, raw_id, attempt, uid))

    def add_run(self, run: RunSummary, uid: int) -> None:
        """A summary that arrives again does not replace the first."""
        row = run.job_id, run.attempt, run.started_at, uid, _json(run)
        with self._db:
            self._db.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", row)

    def runs(self, raw_id: int) -> list[RunSummary]:
        return self._records(RunSummary, "SELECT record FROM runs WHERE job_id = ? ORDER BY started_at", raw_id)

    def exposure(self, since: float) -> tuple[int, float]:
        """The node faults that hit a job, and the GPU-seconds that jobs ran. A busy cluster gets a shorter window."""
        gpu_s, first_at, count = self._db.execute(
            "SELECT total(json_extract(record, '$.seconds') * json_array_length(record, '$.gpus')), min(started_at), "
            "count(*) FROM (SELECT record, started_at FROM usage WHERE started_at >= ? "
            "ORDER BY started_at DESC LIMIT ?)",
            (since, _EXPOSURE_ROWS),
        ).fetchone()
        (failures,) = self._db.execute(
            "SELECT count(DISTINCT json_extract(record, '$.incident')) FROM events WHERE time >= ? "
            "AND job_id IS NOT NULL AND json_extract(record, '$.kind') IN ('requeue', 'job_held', 'not_requeued')",
            (first_at if count == _EXPOSURE_ROWS else since,),
        ).fetchone()
        return failures, gpu_s

    def last_sequence(self) -> int:
        return int(self._value("SELECT coalesce(max(sequence), 0) FROM events"))

    def events(
        self,
        *,
        limit: int,
        nodes: Collection[str] | None = None,
        raw_ids: Collection[int] | None = None,
        since: float | None = None,
        after_sequence: int | None = None,
        owner_uid: int | None = None,
        jobs_only: bool = False,
        incident: int | None = None,
        last_incidents: int | None = None,
    ) -> list[tuple[int, Event]]:
        """In order of time: the newest `limit`, or the next `limit` to arrive after `after_sequence`.

        `owner_uid` hides the events of other people's jobs, and `jobs_only` those that concern no job.
        """
        conditions: list[tuple[str, object]] = [
            ("node IN (SELECT value FROM json_each(?))", None if nodes is None else _json(list(nodes))),
            ("job_id IN (SELECT value FROM json_each(?))", None if raw_ids is None else _json(list(raw_ids))),
            ("time >= ?", since),
            ("sequence > ?", after_sequence),
            ("(job_id IS NULL OR job_id IN (SELECT job_id FROM jobs WHERE uid = ?))", owner_uid),
            ("(job_id IS NOT NULL) = ?", jobs_only or None),
            (_OF_INCIDENT, incident),
            (_OF_LAST_INCIDENTS, last_incidents),
        ]
        given = {sql: value for sql, value in conditions if value is not None}
        order = "time DESC" if after_sequence is None else "sequence"
        sql = f"SELECT sequence, record FROM events WHERE {' AND '.join(given) or 1} ORDER BY {order} LIMIT ?"
        rows = self._db.execute(sql, (*given.values(), limit))
        found = [(sequence, msgspec.json.decode(record, type=Event)) for sequence, record in rows]
        return sorted(found, key=lambda row: (row[1].time, row[0]))

    def oldest_at(self, skipped_rows: int = 0) -> float:
        """The earliest time in any table, once so many of each table's oldest rows are skipped. Infinity if none."""
        queries = (f"SELECT {column} FROM {table} ORDER BY 1 LIMIT 1 OFFSET ?" for table, column in _TIMES.items())
        return min((at for sql in queries for (at,) in self._db.execute(sql, (skipped_rows,))), default=math.inf)

    def used_bytes(self) -> int:
        """The file never shrinks, but SQLite fills its free pages first."""
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        return int(pages * self._value("PRAGMA page_size"))

    def forget_before(self, cutoff: float) -> bool:
        """Delete one batch of the rows that are older. Return whether there may be more."""
        counts = []
        with self._db:
            for table, column in _TIMES.items():
                oldest = f"SELECT rowid FROM {table} WHERE {column} < ? ORDER BY {column} LIMIT {DELETE_STEP_ROWS}"
                counts.append(self._db.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})", (cutoff,)).rowcount)
        return DELETE_STEP_ROWS in counts

    def forget_beyond(self, max_bytes: int) -> bool:
        """If the history is too large, delete one batch of the oldest rows. Return whether it did."""
        # One cutoff for all tables, so that they reach equally far back.
        if self.used_bytes() <= max_bytes or (cutoff := self.oldest_at(DELETE_STEP_ROWS)) == math.inf:
            return False
        self.forget_before(cutoff + 0.001)
        return True
