"""What the overview costs slurmctld and the recorder's loop, and what outlasts a restart."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from slurm_power.config.load import parse_config
from slurm_power.history.records import Hello
from slurm_power.history.store import Store
from slurm_power.recorder.status import cache
from slurm_power.recorder.status.cache import SlurmPoller, StatusCache, Visibility
from slurm_power.recorder.status.liveness import Liveness
from slurm_power.recorder.status.model import Overview
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import JobId
from slurm_power.wire.status import DimmedJobRow, PowerStatus


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "history.sqlite")) as store:
        yield store


def squeue_line(raw_id, name):
    return f"{raw_id}|{raw_id}|N/A|N/A|N/A|RUNNING|0|1|1|1|1|1|1|2|N/A|n1|normal|".encode() + name + b"|\n"


def status_cache(store, folder):
    """Its poller is not started, so the test runs its steps."""
    daemon = SimpleNamespace(config=parse_config(f'[paths]\nstate = "{folder}"'), state_dir=folder)
    return StatusCache(daemon, store, SlurmPoller(daemon))


def test_names_are_asked_once_and_one_job_a_call_and_owners_need_no_call(store, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(Slurm, "run", lambda _, *argv: calls.append(argv[-3]) or squeue_line(argv[-3][7:], b"llama"))
    monkeypatch.setattr(cache, "_REUSE_FACTOR", 0)
    worst_first = range(15, 0, -1)
    store.add_jobs([SimpleNamespace(id=JobId(raw=n), uid=1000 + n) for n in worst_first], 0)
    status = status_cache(store, tmp_path)
    lines = [DimmedJobRow(n, 4, 700, 500, "a", 0, is_observed=False) for n in worst_first]
    status.receive([PowerStatus(host="ctl", dimmed=lines)])
    assert [(job.job, job.name) for job in status.answer(Visibility(1003))["dimmed"]] == [("3", None)]
    for asked in (10, 15, 15):
        status._poller._read_names()
        assert calls == [f"--jobs={n}" for n in worst_first[:asked]]
    assert [(job.job, job.name) for job in status.answer(Visibility(1003))["dimmed"]] == [("3", "llama")]


def test_a_name_is_its_own_jobs_first_line(monkeypatch):
    monkeypatch.setattr(Slurm, "run", lambda *_: squeue_line(70, b"kin") + squeue_line(7, b"a|b\xff\nmore"))
    assert (Slurm().named_job(7).name, Slurm().named_job(8)) == ("a|b\ufffd", None)


def test_only_those_who_may_see_the_same_share_an_answer(store, tmp_path, monkeypatch):
    clock = SimpleNamespace(now_s=0.0, time=time.time, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(cache, "time", clock)

    def slow_overview(_, visibility):
        clock.now_s += 0.1
        return Overview(time=round(clock.now_s, 1), mode=f"for {visibility.owner_uid}")

    monkeypatch.setattr(StatusCache, "_overview", slow_overview)
    status = status_cache(store, tmp_path)
    answers = [status.answer(Visibility(uid)) for uid in (None, 5, None)]
    assert [(a["mode"], a["time"]) for a in answers] == [("for None", 0.1), ("for 5", 0.2), ("for None", 0.1)]
    clock.now_s += 1
    assert status.answer(Visibility())["time"] == 1.3


def test_the_released_file_of_last_seen_times_is_read(store, tmp_path):
    (tmp_path / "attendance.json").write_text('{"version":1,"data":{"saved_at":9.0,"heard_at":{"agent":{"n1":5.5}}}}')
    hosts = status_cache(store, tmp_path).liveness.hosts("agent", 30, time.monotonic(), time.time())
    assert {host: (seen.state, seen.at) for host, seen in hosts.items()} == {"n1": ("awaited", 5.5)}


def test_the_liveness_report_has_the_age_of_each_hello_whatever_statuses_came():
    liveness = Liveness(0)
    liveness.add_status("watchdog", "ctl", 1, is_standby=False)
    liveness.add_status("dimmerd", "ctl", 1, is_standby=False)
    liveness.add_hello(Hello(part="dimmerd", host="ctl", version="1", config="abc"), 7)
    hello = {"part": "dimmerd", "host": "ctl", "version": "1", "config": "abc", "age_s": 3}
    assert liveness.report(10) == {"listening_s": 10, "heard": [hello]}
