"""The history in SQLite. Only the recorder writes it."""

import contextlib
import os
import sqlite3
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder
from slurm_power.history import retention
from slurm_power.history.pending_comments import Unsummed
from slurm_power.history.period import Period
from slurm_power.history.power import PowerTable
from slurm_power.history.records import Event, PowerMinute, Record, RunSummary, Usage
from slurm_power.history.trouble import explaining
from slurm_power.slurm.records import JobStatus

# Each script takes the database to the next version. Released scripts never change.
_MIGRATIONS = (
    """
    CREATE TABLE events (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, time REAL NOT NULL,
        node TEXT, job_id INTEGER, record TEXT NOT NULL);
    CREATE INDEX events_by_time ON events (time);
    CREATE INDEX events_by_job ON events (job_id) WHERE job_id IS NOT NULL;
    CREATE INDEX events_by_node ON events (node) WHERE node IS NOT NULL;
    CREATE TABLE usage (
        job_id INTEGER NOT NULL, node TEXT NOT NULL, started_at REAL NOT NULL, sequence INTEGER NOT NULL,
        open_since REAL, record TEXT NOT NULL, PRIMARY KEY (job_id, node, started_at));
    CREATE INDEX usage_open ON usage (open_since) WHERE open_since IS NOT NULL;
    CREATE INDEX usage_by_time ON usage (started_at);
    CREATE TABLE jobs (
        job_id INTEGER PRIMARY KEY, label TEXT NOT NULL, parent_id INTEGER, uid INTEGER NOT NULL,
        seen_at REAL NOT NULL);
    CREATE INDEX jobs_by_label ON jobs (label);
    CREATE INDEX jobs_by_parent ON jobs (parent_id) WHERE parent_id IS NOT NULL;
    """,
    # The longest attempt tells a report how far before its period to begin.
    "CREATE INDEX usage_by_length ON usage (json_extract(record, '$.seconds'))",
    """
    CREATE TABLE runs (
        job_id INTEGER NOT NULL, attempt INTEGER NOT NULL, started_at REAL NOT NULL, uid INTEGER NOT NULL,
        record TEXT NOT NULL, PRIMARY KEY (job_id, attempt, started_at));
    CREATE INDEX runs_by_time ON runs (started_at);
    """,
    # The names change only with the config, so minutes share them.
    """
    CREATE TABLE power_names (id INTEGER PRIMARY KEY, names BLOB NOT NULL);
    CREATE TABLE power (
        minute INTEGER PRIMARY KEY, names_id INTEGER NOT NULL, size INTEGER NOT NULL, version INTEGER NOT NULL,
        figures BLOB NOT NULL);
    CREATE INDEX power_sizes ON power (minute, size, names_id);
    """,
    """
    ALTER TABLE power ADD COLUMN limits BLOB NOT NULL DEFAULT x'';
    CREATE INDEX events_by_incident ON events (json_extract(record, '$.incident'))
        WHERE json_extract(record, '$.incident') IS NOT NULL;
    """,
    # With the time in it, the newest events of thousands of nodes are found without reading the older ones.
    """
    DROP INDEX events_by_node;
    CREATE INDEX events_by_node ON events (node, time) WHERE node IS NOT NULL;
    """,
    """
    CREATE INDEX jobs_by_time ON jobs (seen_at);
    CREATE TABLE unsummed (job_id INTEGER PRIMARY KEY, ended_at REAL NOT NULL, due_at REAL NOT NULL);
    CREATE INDEX unsummed_by_time ON unsummed (ended_at);
    CREATE INDEX unsummed_by_turn ON unsummed (due_at);
    """,
)
_INCIDENT = "json_extract(record, '$.incident')"
_NUMBERED = f"FROM events INDEXED BY events_by_incident WHERE {_INCIDENT} IS NOT NULL"
_OF_INCIDENT = f"sequence IN (SELECT sequence {_NUMBERED} AND {_INCIDENT} = ?)"
_OF_LAST_INCIDENTS = (
    f"sequence IN (SELECT sequence {_NUMBERED} AND {_INCIDENT} IN "
    f"(SELECT DISTINCT {_INCIDENT} {_NUMBERED} ORDER BY 1 DESC LIMIT ?))"
)
_EXPOSURE_ROWS = 100_000  # The recorder does nothing else while it sums them.
_LOCK_WAIT_S = 0.5  # The recorder answers nobody meanwhile, and producers send again what it could not write.
_MAX_LOG_BYTES = 16 * 2**20  # The log grows while a backup reads, and would otherwise stay that large.
SCHEMA_VERSION = len(_MIGRATIONS)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Store:
    def __init__(self, path: Path) -> None:
        make_folder(path.parent, 0o700)
        # Closing a descriptor of a database that this process has open would drop SQLite's locks on it.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
        with explaining(path):
            self._db = sqlite3.connect(path, timeout=_LOCK_WAIT_S)
            self._migrate(path)
            self.power = PowerTable(self._db)
            self.unsummed = Unsummed(self._db)

    def _migrate(self, path: Path) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > SCHEMA_VERSION:
            raise SlurmPowerError(f"{path} has format version {version}, from a newer slurm-power; upgrade")
        self._db.execute("PRAGMA journal_mode=WAL")
        self._db.execute(f"PRAGMA journal_size_limit={_MAX_LOG_BYTES}")
        for reached, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version={reached}; COMMIT;")

    def close(self) -> None:
        self._db.close()

    def add(self, records: Iterable[Record]) -> None:
        with self._db:
            for record in records:
                if isinstance(record, Event):
                    self._db.execute(
                        "INSERT INTO events (id, time, node, job_id, record) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) "
                        "DO UPDATE SET record = excluded.record "
                        "WHERE ? > coalesce(json_extract(record, '$.revision'), 0)",
                        (record.id, record.time, record.node, record.job_id, _json(record), record.revision),
                    )
                elif isinstance(record, PowerMinute):
                    self.power.put(record)
                else:
                    self._put_usage(record)

    def _put_usage(self, usage: Usage) -> None:
        # open_since is the time of a running job's last news.
        open_since = None if usage.has_ended else usage.started_at + usage.seconds
        self._db.execute(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (job_id, node, started_at) DO UPDATE SET "
            "sequence = excluded.sequence, open_since = excluded.open_since, record = excluded.record "
            "WHERE excluded.sequence > sequence OR (excluded.sequence = sequence AND excluded.open_since IS NULL)",
            (usage.job_id, usage.node, usage.started_at, usage.sequence, open_since, _json(usage)),
        )

    def silent_usage(self, since: float) -> list[Usage]:
        """The records of running jobs whose nodes have sent no news since then."""
        rows = self._db.execute("SELECT record FROM usage WHERE open_since < ?", (since,))
        return [msgspec.json.decode(record, type=Usage) for (record,) in rows]

    def add_jobs(self, jobs: Iterable[JobStatus], now: float) -> None:
        """Remember whose each job is, and the id that its user knows it by."""
        rows = [(j.id.raw, str(j.id), j.id.array_id or j.id.het_id, j.uid, now) for j in jobs]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", rows)

    def raw_ids(self, label: str) -> list[int]:
        """The jobs behind `12`, `12_3` or `12+0`. As in Slurm, an array's id means all its tasks."""
        number = int(label) if label.isdigit() else None
        rows = self._db.execute("SELECT job_id FROM jobs WHERE label = ? OR parent_id = ?", (label, number))
        return sorted({raw for (raw,) in rows} | ({number} if number is not None else set()))

    def label(self, raw_id: int) -> str:
        row = self._db.execute("SELECT label FROM jobs WHERE job_id = ?", (raw_id,)).fetchone()
        return str(row[0] if row else raw_id)

    def owners(self, raw_ids: Collection[int]) -> dict[int, tuple[str, int]]:
        """The label and uid of each that is known, in the order given."""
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
        """The first word stands."""
        with self._db:
            self._db.execute(
                "INSERT INTO runs VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                (run.job_id, run.attempt, run.started_at, uid, _json(run)),
            )

    def runs(self, raw_id: int) -> list[RunSummary]:
        rows = self._db.execute("SELECT record FROM runs WHERE job_id = ? ORDER BY started_at", (raw_id,))
        return [msgspec.json.decode(record, type=RunSummary) for (record,) in rows]

    def exposure(self, since: float) -> tuple[int, float]:
        """The nodes' faults that hit a job, and the GPU-seconds that jobs ran: since then, or later if busy."""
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
        return retention.oldest_at(self._db)

    def forget_before(self, cutoff: float) -> bool:
        """One short step of it. Return whether there may be more."""
        return retention.forget_step(self._db, cutoff)

    def forget_beyond(self, max_bytes: int) -> bool:
        """One short step, oldest first. Return whether it took one."""
        if retention.used_bytes(self._db) <= max_bytes or (cutoff := retention.next_cutoff(self._db)) is None:
            return False
        retention.forget_step(self._db, cutoff)
        return True
