import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.history.power_packing import device_series
from slurm_power.history.records import Event, Usage
from slurm_power.history.spool import Spool
from slurm_power.history.store import Store, explaining_errors


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "history.sqlite")


def usage(sequence):
    return Usage(job_id=1, attempt=0, node="n1", uid=1, started_at=5, sequence=sequence)


def test_records_may_arrive_twice_and_out_of_order(store, tmp_path):
    late, early = Event(kind="a", summary="", time=2), Event(kind="b", summary="", time=1)
    store.add([late, early, late, usage(3), usage(1)])
    reopened = Store(tmp_path / "history.sqlite")
    assert [event for _, event in reopened.events(limit=9)] == [early, late]
    assert reopened.usage(1) == [usage(3)]


def test_the_limit_keeps_the_newest_and_following_misses_none(store):
    store.add(Event(kind=str(n), summary="", time=n) for n in range(5))
    assert [event.kind for _, event in store.events(limit=2)] == ["3", "4"]
    assert [event.kind for _, event in store.events(limit=2, after_sequence=1)] == ["1", "2"]


def test_old_records_are_forgotten(store):
    store.add([Event(kind="old", summary="", time=1), Event(kind="new", summary="", time=9), usage(1)])
    store.forget_before(6)
    assert ([event.kind for _, event in store.events(limit=9)], store.usage(1)) == (["new"], [])


def test_a_newer_or_foreign_file_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version=99")
    with pytest.raises(SlurmPowerError, match="format version 99"):
        Store(tmp_path / "newer")
    (tmp_path / "text").write_text("not a database" * 100)
    with pytest.raises(SlurmPowerError, match="move it aside"):
        Store(tmp_path / "text")


@pytest.mark.parametrize("version", [1, 6])
def test_a_file_from_before_the_first_release_is_refused_and_left_alone(tmp_path, version):
    with closing(sqlite3.connect(tmp_path / "old")) as db:
        db.execute(f"PRAGMA user_version={version}")
    before = (tmp_path / "old").read_bytes()
    with pytest.raises(SlurmPowerError, match=f"format version {version}, from before the first release.*move it"):
        Store(tmp_path / "old")
    assert (tmp_path / "old").read_bytes() == before


def schema(store):
    rows = store._db.execute("SELECT name, coalesce(sql, '') FROM sqlite_schema")
    return store._value("PRAGMA user_version"), {name: "".join(sql.split()) for name, sql in rows}


def test_the_released_history_opens_whole_and_has_the_schema_of_a_new_one(store, tmp_path):
    with closing(sqlite3.connect(tmp_path / "released")) as db:
        db.executescript((Path(__file__).parents[1] / "stored/history.sql").read_text())
        dump = list(db.iterdump())
        stored = {
            table: [json.loads(record) for (record,) in db.execute(f"SELECT record FROM {table} ORDER BY rowid")]
            for table in ("events", "usage", "runs")
        }
    released = Store(tmp_path / "released")
    assert schema(released) == schema(store)
    assert list(released._db.iterdump()) == dump
    events = [event for _, event in released.events(limit=9)]
    opened = {"events": events, "usage": released.usage(7) + released.usage(8), "runs": released.runs(7)}
    assert json.loads(msgspec.json.encode(opened)) == stored
    assert released.owners(released.raw_ids("5")) == {7: ("5_2", 1000)}
    assert device_series(released.power.minutes(0, 2**31), "rpp1") == [(1_700_000_400, 4000, 4500, 8000, 400)]
    assert released.pending_comments.take_due(9, 1_700_001_000, 120) == {7: 1_700_000_600}


def test_a_full_spool_drops_its_oldest(tmp_path):
    spool = Spool(tmp_path, max_files=10)
    for n in range(201):
        spool.put(b"%d" % n)
    assert [int(spool.read(name)) for name in spool.names()] == list(range(191, 201))


def test_a_locked_or_full_history_is_not_called_damaged(tmp_path):
    store, path = Store(tmp_path / "history.sqlite"), tmp_path / "history.sqlite"
    events = [Event(kind="fault", summary="x" * 100_000)]
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(SlurmPowerError, match="locked; close the other program"), explaining_errors(path):
            store.add(events)
    store._db.execute("PRAGMA max_page_count=1")
    with pytest.raises(SlurmPowerError, match=r"full; check .* free space"), explaining_errors(path):
        store.add(events)
    with pytest.raises(sqlite3.OperationalError), explaining_errors(path):
        store._db.execute("a bug of ours")
