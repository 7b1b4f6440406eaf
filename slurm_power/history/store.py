"""The history's SQLite database: its schema, its queries and the deletion of old rows. Only the recorder writes it."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder
from slurm_power.history.period import Period
from slurm_power.history.power_table import PowerTable
from slurm_power.history.records import Event, PowerMinute, Record, RunSummary, Usage
from slurm_power.slurm.records import Job

SCHEMA_VERSION = 7  # The first release has this one. A change needs a new version, and a migration in `_prepare`.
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
_COMMENT_GIVE_UP_S = 7 * 86_400
_COMMENT_MAX_RETRY_S = 3600
# The indexed column by which each table's rows expire. dimmerd's minutes have their own limits, in `PowerTable`.
_TIME_COLUMNS = {
    "events": "time",
    "usage": "started_at",
    "runs": "started_at",
    "jobs": "seen_at",
    "unsummed": "ended_at",
}
DELETE_STEP_ROWS = 500  # per table; few enough that the recorder goes on answering

# Only damage is a reason to give up the file.
_ADVICE = {
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED), "close the other program that has it open"),
    **dict.fromkeys((sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR), "check that its disk is sound and has free space"),
    **dict.fromkeys((sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY), "check its folder's rights and free space"),
    **dict.fromkeys(
        (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB),
        "stop the recorder, and restore it from a backup or move it aside",
    ),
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
        """Return the end time of each due job. A job that is not removed comes due again, ever less often."""
        due = dict(
            self._db.execute(
                "SELECT job_id, ended_at FROM unsummed WHERE due_at <= ? ORDER BY due_at LIMIT ?", (now, count)
            )
        )
        with self._db:
            for raw_id, ended_at in due.items():
                retry_s = max(delay_s, min((now - ended_at) / 2, _COMMENT_MAX_RETRY_S))
                self._db.execute("UPDATE unsummed SET due_at = ? WHERE job_id = ?", (now + retry_s, raw_id))
        self.remove({raw_id: ended_at for raw_id, ended_at in due.items() if now - ended_at > _COMMENT_GIVE_UP_S})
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
            self._prepare(path)
            self.power = PowerTable(self._db)
            self.pending_comments = PendingComments(self._db)

    def _prepare(self, path: Path) -> None:
        version = self._pragma("user_version")
        if version > SCHEMA_VERSION:
            raise SlurmPowerError(f"{path} has format version {version}, from a newer slurm-power; upgrade")
        if version not in (0, SCHEMA_VERSION):
            raise SlurmPowerError(
                f"{path} has format version {version}, from before the first release; "
                "run the first release's recorder on it once, which migrates it, or move it aside"
            )
        self._db.execute("PRAGMA journal_mode=WAL")
        self._db.execute(f"PRAGMA journal_size_limit={_MAX_LOG_BYTES}")
        if version == 0:
            self._db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version={SCHEMA_VERSION}; COMMIT;")

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def close(self) -> None:
        self._db.close()

    def add(self, records: Iterable[Record]) -> None:
        with self._db:
            for record in records:
                if isinstance(record, Event):
                    self._db.execute(
                        "INSERT INTO events (id, time, node, job_id, record) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) "
                        "DO UPDATE SET record = excluded.record "
                        "WHERE ? > json_extract(record, '$.revision')",
                        (record.id, record.time, record.node, record.job_id, _json(record), record.revision),
                    )
                elif isinstance(record, PowerMinute):
                    self.power.put(record)
                else:
                    self._put_usage(record)

    def _put_usage(self, usage: Usage) -> None:
        # open_since is the time of a running job's latest record.
        open_since = None if usage.has_ended else usage.started_at + usage.seconds
        self._db.execute(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (job_id, node, started_at) DO UPDATE SET "
            "sequence = excluded.sequence, open_since = excluded.open_since, record = excluded.record "
            "WHERE excluded.sequence > sequence OR (excluded.sequence = sequence AND excluded.open_since IS NULL)",
            (usage.job_id, usage.node, usage.started_at, usage.sequence, open_since, _json(usage)),
        )

    def silent_usage(self, since: float) -> list[Usage]:
        """The records of running jobs whose nodes have sent no update since then."""
        rows = self._db.execute("SELECT record FROM usage WHERE open_since < ?", (since,))
        return [msgspec.json.decode(record, type=Usage) for (record,) in rows]

    def add_jobs(self, jobs: Iterable[Job], now: float) -> None:
        """Remember whose each job is, and the id that its user knows it by."""
        rows = [(j.id.raw, str(j.id), j.id.array_id or j.id.het_id, j.uid, now) for j in jobs]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", rows)

    def raw_ids(self, label: str) -> list[int]:
        """The jobs behind `12`, `12_3` or `12+0`. As in Slurm, an array's id means all its tasks."""
        number = int(label) if label.isdigit() else None
        rows = self._db.execute("SELECT job_id FROM jobs WHERE label = ? OR parent_id = ?", (label, number))
        raw_ids = {raw_id for (raw_id,) in rows}
        if number is not None:
            raw_ids.add(number)
        return sorted(raw_ids)

    def label(self, raw_id: int) -> str:
        row = self._db.execute("SELECT label FROM jobs WHERE job_id = ?", (raw_id,)).fetchone()
        return str(row[0] if row else raw_id)

    def owners(self, raw_ids: Collection[int]) -> dict[int, tuple[str, int]]:
        """The label and uid of each known job, in the order given."""
        rows = self._db.execute(
            "SELECT job_id, label, uid FROM json_each(?) JOIN jobs ON job_id = value ORDER BY key",
            (_json(list(raw_ids)),),
        )
        return {raw_id: (label, uid) for raw_id, label, uid in rows}

    def usage(self, raw_id: int) -> list[Usage]:
        rows = self._db.execute("SELECT record FROM usage WHERE job_id = ? ORDER BY started_at", (raw_id,))
        return [msgspec.json.decode(record, type=Usage) for (record,) in rows]

    def period(self, since: float, until: float) -> Period:
        return Period(self._db, since, until)

    def attempt_began_at(self, raw_id: int, attempt: int, uid: int) -> float | None:
        """None unless an agent saw this user's job run."""
        (began_at,) = self._db.execute(
            "SELECT min(started_at) FROM usage "
            "WHERE job_id = ? AND json_extract(record, '$.attempt') = ? AND json_extract(record, '$.uid') = ?",
            (raw_id, attempt, uid),
        ).fetchone()
        return None if began_at is None else float(began_at)

    def add_run(self, run: RunSummary, uid: int) -> None:
        """A summary that arrives again does not replace the first."""
        with self._db:
            self._db.execute(
                "INSERT INTO runs VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                (run.job_id, run.attempt, run.started_at, uid, _json(run)),
            )

    def runs(self, raw_id: int) -> list[RunSummary]:
        rows = self._db.execute("SELECT record FROM runs WHERE job_id = ? ORDER BY started_at", (raw_id,))
        return [msgspec.json.decode(record, type=RunSummary) for (record,) in rows]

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
        return int(self._db.execute("SELECT coalesce(max(sequence), 0) FROM events").fetchone()[0])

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
        rows = self._db.execute(
            f"SELECT sequence, record FROM events WHERE {' AND '.join(given) or 1} ORDER BY {order} LIMIT ?",
            (*given.values(), limit),
        )
        found = [(sequence, msgspec.json.decode(record, type=Event)) for sequence, record in rows]
        return sorted(found, key=lambda row: (row[1].time, row[0]))

    def oldest_at(self) -> float:
        """The time of the oldest row, or infinity for an empty history."""
        return self._earliest_time_after(0)

    def _earliest_time_after(self, skipped_rows: int) -> float:
        """The earliest time in any table, once so many of each table's oldest rows are skipped."""
        earliest = math.inf
        for table, column in _TIME_COLUMNS.items():
            query = f"SELECT {column} FROM {table} ORDER BY {column} LIMIT 1 OFFSET ?"
            if row := self._db.execute(query, (skipped_rows,)).fetchone():
                earliest = min(earliest, row[0])
        return earliest

    def used_bytes(self) -> int:
        """The file never shrinks, but SQLite fills its free pages first."""
        return (self._pragma("page_count") - self._pragma("freelist_count")) * self._pragma("page_size")

    def forget_before(self, cutoff: float) -> bool:
        """Delete one batch of the rows that are older. Return whether there may be more."""
        with self._db:
            counts = [
                self._db.execute(
                    f"DELETE FROM {table} WHERE rowid IN "
                    f"(SELECT rowid FROM {table} WHERE {column} < ? ORDER BY {column} LIMIT ?)",
                    (cutoff, DELETE_STEP_ROWS),
                ).rowcount
                for table, column in _TIME_COLUMNS.items()
            ]
        return DELETE_STEP_ROWS in counts

    def forget_beyond(self, max_bytes: int) -> bool:
        """If the history is too large, delete one batch of the oldest rows. Return whether it did."""
        if self.used_bytes() <= max_bytes:
            return False
        cutoff = self._earliest_time_after(DELETE_STEP_ROWS)  # One for all tables, so they reach equally far back.
        if cutoff == math.inf:
            return False
        self.forget_before(cutoff + 0.001)
        return True
