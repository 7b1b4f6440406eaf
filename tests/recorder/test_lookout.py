"""What the overview costs slurmctld and the recorder's loop."""

import time
from contextlib import closing
from types import SimpleNamespace

from slurm_power.config.load import parse_config
from slurm_power.history.store import Store
from slurm_power.recorder.status import cache
from slurm_power.recorder.status.cache import Noticeboard
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.names import job_name
from slurm_power.slurm.records import JobId
from slurm_power.wire.status import DimmedLine, PowerStatus

PRIVATE_JOBS = SimpleNamespace(hides=lambda kind, uid: kind == "jobs" and uid != 0)


def board_of(store, folder):
    """Its threads do nothing until the test runs their steps."""
    config = parse_config(f'[paths]\nstate = "{folder}"')
    return Noticeboard(SimpleNamespace(config=config, state_dir=folder, attempt=lambda _: 0), store, PRIVATE_JOBS)


def test_names_are_asked_once_and_one_job_a_call_and_owners_need_no_call(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(Slurm, "run", lambda _, *argv: calls.append(argv[4]) or f"{argv[4][7:]}|llama\n".encode())
    monkeypatch.setattr(cache, "_SHARE_FACTOR", 0)
    worst_first = range(15, 0, -1)
    with closing(Store(tmp_path / "history.sqlite")) as store:
        store.add_jobs([SimpleNamespace(id=JobId(raw=n), uid=1000 + n) for n in worst_first], 0)
        board = board_of(store, tmp_path)
        lines = [DimmedLine(n, 4, 700, 500, "a", 0, is_observed=False) for n in worst_first]
        board.take([PowerStatus(host="ctl", dimmed=lines)])
        assert [(job.job, job.name) for job in board.answer(1003)["dimmed"]] == [("3", None)]
        for asked in (10, 15, 15):
            board._lookout._read_names()
            assert calls == [f"--jobs={n}" for n in worst_first[:asked]]
        assert [(job.job, job.name) for job in board.answer(1003)["dimmed"]] == [("3", "llama")]


def test_a_name_is_its_own_jobs_first_line():
    slurm = SimpleNamespace(run=lambda *_: b"70|kin\n7|a|b\xff\nmore\n")
    assert (job_name(slurm, 7), job_name(slurm, 8)) == ("a|b\ufffd", None)


def test_only_those_who_may_see_the_same_share_an_answer(tmp_path, monkeypatch):
    clock = SimpleNamespace(now_s=0.0, time=time.time, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(cache, "time", clock)

    def slow_survey(_, sight):
        clock.now_s += 0.1
        return {"for": sight.owner_uid, "at": round(clock.now_s, 1)}

    monkeypatch.setattr(Noticeboard, "_survey", slow_survey)
    with closing(Store(tmp_path / "history.sqlite")) as store:
        board = board_of(store, tmp_path)
        assert [tuple(board.answer(uid).values()) for uid in (0, 5, 0)] == [(None, 0.1), (5, 0.2), (None, 0.1)]
        clock.now_s += 1
        assert board.answer(0)["at"] == 1.3
