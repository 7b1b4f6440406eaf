"""The history's limits, and its backups."""

import errno
import os
from contextlib import closing

import pytest

from slurm_power.config.schema import Recorder
from slurm_power.errors import SlurmPowerError
from slurm_power.history import backup
from slurm_power.history.backup import back_up
from slurm_power.history.records import Event, PowerMinute, RunSummary, Usage
from slurm_power.history.store import DELETE_STEP_ROWS, Store
from slurm_power.recorder.storage import Retention
from slurm_power.slurm.records import Job, JobId


def events(times):
    return [Event(kind="dim", summary="x" * 200, time=at) for at in times]


@pytest.fixture
def history(tmp_path):
    return tmp_path / "state/history.sqlite"


@pytest.fixture
def store(history):
    with closing(Store(history)) as store:
        store.add(events(range(1200)))
        yield store


def counts(store):
    tables = store._db.execute("SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
    return {name: store._db.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for (name,) in tables.fetchall()}


def test_every_table_is_emptied_by_age_in_bounded_steps(store, mocker):
    mocker.patch("slurm_power.recorder.storage.time.time", return_value=86_400 + 20_000)
    store.add([Usage(job_id=1, attempt=0, node="n1", uid=1, started_at=5)])
    store.add(PowerMinute(minute=minute, names=b"n", figures=b"f") for minute in range(250))
    store.add_run(RunSummary(job_id=1, attempt=0, started_at=5, seconds=1, ending="finished"), 1)
    job = Job(id=JobId(raw=1), state="", attempt=0, uid=1, qos="", nodes=(), can_requeue=True, eligible_at=None)
    store.add_jobs([job], 5)
    store.pending_comments.add([1], 5, 1)
    before, retention, steps = counts(store), Retention(store), 0
    assert all(before.values()), "give the new table a row here, and a time column in store.py"
    while retention.step(Recorder(keep_days=1, keep_power_days=1)) < 1:
        now = counts(store)
        assert max(before[name] - now[name] for name in now) <= DELETE_STEP_ROWS
        before, steps = now, steps + 1
    assert (any(counts(store).values()), steps > 2) == (False, True)


def test_past_its_size_the_oldest_go_and_the_file_stops_growing(store):
    limit, sizes = store.used_bytes(), []
    for first in range(1200, 12_000, 1200):
        store.add(events(range(first, first + 1200)))
        while store.forget_beyond(limit):
            pass
        sizes.append(store._db.execute("PRAGMA page_count").fetchone()[0])
    kept = [event.time for _, event in store.events(limit=9999)]
    assert (kept, 500 < len(kept) <= 1200) == (list(range(12_000 - len(kept), 12_000)), True)
    assert sizes[-1] < 1.1 * sizes[1]


def test_a_backup_is_private_and_of_one_moment_while_the_writer_goes_on(store, history, tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "_STEP_PAGES", 10)
    made = back_up(history, tmp_path / "a?b #.sqlite", lambda _: store.add(events([5000])))
    assert (made["events"], counts(store)["events"] > 1205) == (1200, True)
    assert (tmp_path / "a?b #.sqlite").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["a?b #.sqlite", "state"]
    assert Store(tmp_path / "a?b #.sqlite").events(limit=9999) == store.events(limit=9999)[:1200]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_backup_overwrites_nothing_even_if_it_appears_meanwhile(store, history, tmp_path, monkeypatch, has_links):
    def no_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", os.link if has_links else no_link)
    with pytest.raises(FileExistsError):
        back_up(history, tmp_path / "copy", lambda _: (tmp_path / "copy").write_text("theirs"))
    with pytest.raises(SlurmPowerError, match="overwrites nothing"):
        back_up(history, tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == "theirs"
    assert back_up(history, tmp_path / "other")["size_bytes"] == (tmp_path / "other").stat().st_size


def test_a_backup_that_fails_leaves_nothing(store, history, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        back_up(history, tmp_path / "copy", interrupt)
    with pytest.raises(SlurmPowerError, match="on the recorder's host"):
        back_up(tmp_path / "none", tmp_path / "copy")
    (page,) = store._db.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'events_by_time'").fetchone()
    store.close()
    with history.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    with pytest.raises(SlurmPowerError, match="may be damaged"):
        back_up(history, tmp_path / "copy")
    assert os.listdir(tmp_path) == ["state"]


def test_a_clock_that_jumps_ahead_costs_no_record(store, mocker):
    clock = mocker.patch("slurm_power.recorder.storage.time.time", return_value=2000)
    uptime = mocker.patch("slurm_power.recorder.storage.time.monotonic", return_value=0)
    retention = Retention(store)
    retention.step(Recorder())
    clock.return_value, uptime.return_value = 4e9, 60
    retention.step(Recorder())
    assert counts(store)["events"] == 1200


@pytest.mark.parametrize("ahead_days", [40, 4000])
def test_a_clock_that_is_ahead_from_the_start_costs_no_record_for_a_day(store, mocker, ahead_days):
    clock = mocker.patch("slurm_power.recorder.storage.time.time", return_value=ahead_days * 86_400)
    uptime = mocker.patch("slurm_power.recorder.storage.time.monotonic", return_value=0)
    store.add([PowerMinute(minute=1, names=b"n", figures=b"f"), *events([clock.return_value])])
    before, retention = counts(store), Retention(store)
    for _ in range(2):
        retention.step(Recorder())
    assert counts(store) == before
    clock.return_value, uptime.return_value = clock.return_value + 90_000, 90_000
    for _ in range(2):
        retention.step(Recorder())
    assert counts(store)["power"] == 0


def test_a_backup_removes_what_a_killed_one_left_but_not_the_draft_of_one_at_work(tmp_path):
    history, folder = tmp_path / "history.sqlite", tmp_path / "folder"
    Store(history).close()
    (folder / ".slurm-power-backup-killed").mkdir(parents=True)
    (folder / ".slurm-power-backup-killed/unfinished").touch()
    back_up(history, folder / "outer", lambda _: back_up(history, folder / "inner"))
    assert sorted(path.name for path in folder.iterdir()) == ["inner", "outer"]
