import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_power.job import api
from slurm_power.job.folder import RunFolder


class Clock:
    now_s = 0.0

    def monotonic(self):
        return self.now_s

    time = monotonic

    def sleep(self, seconds):
        self.now_s += seconds


@pytest.fixture(scope="module")
def clock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "time", fake := Clock())
        yield fake


def new_folder(parent):
    folder = RunFolder(parent / "job-1/0-pid1")
    folder.create()
    return folder


def answers(session, step):
    session.step(step)
    return session.is_checkpoint, session.should_stop()


@settings(max_examples=15)
@given(st.randoms(use_true_random=False), st.integers(0, 60))
def test_ranks_agree_though_they_drift_apart_and_their_caches_are_stale(clock, tmp_path_factory, chance, stop_at):
    folder = new_folder(tmp_path_factory.mktemp("run"))
    folder.write("orders", {"interval_s": 3})
    sessions, answered = [api.Session(folder.path, rank, 3) for rank in range(3)], [[], [], []]
    read_mark, read_json, denied = api.read_mark, api.read_json, set()

    def stale_mark(path):
        """A link may be denied once, when it is there."""
        if (rank, path) not in denied and chance.random() < 0.5:
            return denied.add((rank, path))
        return read_mark(path)

    def stale_json(path):
        """Rank 2 never sees the orders change."""
        return {"version": 1, "interval_s": 3} if rank == 2 else read_json(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "read_mark", stale_mark)
        patch.setattr(api, "read_json", stale_json)
        for turn in range(90):
            if turn == stop_at:
                folder.write("orders", {"interval_s": 3, "request": 1, "is_stop": True})
            rank = chance.randrange(3)
            clock.sleep(chance.choice((0.01, 0.2, 1)))
            answered[rank].append(answers(sessions[rank], 100 + len(answered[rank])))
    shortest = min(map(len, answered))
    assert answered[0][:shortest] == answered[1][:shortest] == answered[2][:shortest]


def test_a_request_is_answered_once_and_soon_with_few_files(clock, tmp_path):
    folder = new_folder(tmp_path)
    session, answered = api.Session(folder.path, 0, 2), []
    for step in range(1, 3001):
        clock.sleep(0.01)
        if step in (1000, 2000):
            folder.write("orders", {"request": step // 1000, "is_stop": step == 2000})
        answered.append(answers(session, step))
    first, second = (step for step, (is_checkpoint, _) in enumerate(answered, 1) if is_checkpoint)
    assert (1000 <= first < 1100, 2000 <= second < 2100) == (True, True)
    assert [is_stop for _, is_stop in answered].index(True) + 1 == second
    assert len(os.listdir(folder.path / "decisions")) < 60
    assert folder.progress().is_stopping


def test_a_second_program_under_one_wrapper_does_not_replay_the_firsts_decisions(clock, tmp_path, monkeypatch):
    folder = new_folder(tmp_path)
    first = api.Session(folder.path)
    for step in range(1, 100):
        first.step(step)
    monkeypatch.delattr(sys, "last_value", raising=False)  # pytest sets it when a test fails.
    first.close()
    assert folder.progress().has_ended
    ranks = [api.Session(folder.path, rank, 2) for rank in range(2)]
    folder.write("orders", {"request": 1, "is_stop": True})
    assert [answers(session, 1) for session in ranks] == [(True, True)] * 2


@pytest.mark.parametrize("after_step", [0, 1])
def test_an_exception_is_forgotten_only_once_a_new_start_has_outlived_it(clock, tmp_path, after_step):
    folder = new_folder(tmp_path)
    session = api.Session(folder.path, 0, 2)
    for step in range(3):
        if step == after_step:
            folder.mark("raised", "rank 1 raised OSError")
        session.step(step + 1)
    assert bool(folder.read_mark("raised")) == bool(after_step)


def test_the_interval_runs_from_the_end_of_the_last_save(clock, tmp_path):
    clock.now_s = 0.0  # Earlier tests leave a fraction, with which six times 10 s may fall short of 60 s.
    folder = new_folder(tmp_path)
    folder.write("orders", {"interval_s": 60})
    session, saves = api.Session(folder.path), []
    for step in range(1, 21):
        clock.sleep(10)
        if answers(session, step)[0]:
            clock.sleep(100)
            session.note_save(100)
            saves.append(step)
    assert saves == [7, 13, 19]
    assert (folder.progress().save_s, folder.progress().longest_gap_s) == (100, 110)


def test_a_rank_that_cannot_see_the_folder_says_so_but_a_lone_one_goes_on(clock, tmp_path, capsys):
    with pytest.raises(RuntimeError, match=r"rank 1 cannot read .*--dir"):
        api.Session(tmp_path / "unmounted", 1, 2).step(1)
    assert answers(api.Session(tmp_path / "unmounted"), 1) == (False, False)
    assert "--dir" in capsys.readouterr().err


def test_it_goes_on_when_the_disk_is_full_and_when_the_wrapper_has_gone(clock, tmp_path, capsys, monkeypatch):
    folder = new_folder(tmp_path)
    session = api.Session(folder.path, 1, 2)
    monkeypatch.setattr(api, "set_mark", lambda *_: None)
    assert not any(answers(session, step)[0] for step in range(1, 200))
    assert capsys.readouterr().err.count("free some space") == 1
    folder.discard()
    assert not any(answers(session, step)[0] for step in range(200, 400))
    assert session.folder is None


@pytest.mark.parametrize("inherited", [False, True])
def test_alone_and_outside_its_wrapper_it_writes_nothing(tmp_path, inherited):
    (tmp_path / "api.py").write_text(Path(api.__file__).read_text())
    script = """
import api
api.configure(every_steps=2)
for step in (1, 2):
    api.step(step)
    with api.saving():
        print(api.should_checkpoint(), api.should_stop(), api.is_dimmed(), api.latest_checkpoint("none"))
"""
    other_job = {api.FOLDER_VARIABLE: str(tmp_path), api.JOB_VARIABLE: "1", "SLURM_JOB_ID": "2"} if inherited else {}
    python = os.environ.get("OLD_PYTHON", sys.executable)
    printed = subprocess.check_output([python, "-SBc", script], cwd=tmp_path, env=other_job, stderr=subprocess.STDOUT)
    assert printed == b"False False False None\nTrue False False None\n"
    assert os.listdir(tmp_path) == ["api.py"]


def test_it_has_the_syntax_of_python_3_8_and_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(api.__file__).read_text(), feature_version=(3, 8))))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


def test_the_latest_checkpoint_is_the_last_whole_one_of_the_last_run(tmp_path):
    def put(name, size=3, version=1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_bytes(b"abc")
        (tmp_path / name / "checkpoint.json").write_text(json.dumps({"version": version, "files": {"weights": size}}))

    put("run-9-save-50-step-900")
    put("run-10-save-9-step-30")
    put("run-10-save-10-step-40")
    put("run-10-save-11-step-50", size=4)
    put(".run-10-save-12-step-60")
    (tmp_path / "run-10-save-13-step-70").mkdir()
    assert api.latest_checkpoint(tmp_path) == (tmp_path / "run-10-save-10-step-40", 40)
    put("run-11-save-1-step-1", version=2)
    with pytest.raises(RuntimeError, match="format version 2"):
        api.latest_checkpoint(tmp_path)
