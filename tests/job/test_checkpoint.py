import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slurm_power.job import api
from slurm_power.job.checkpoint import Checkpointer, CheckpointError, SupersededError, runs, storage
from slurm_power.job.checkpoint.storage import list_entries
from tests.job.checkpoint_kills import at_call, check_whole, writing

TOP = Path(__file__).parents[2]
NOTHING_TO_RESUME = {"resume_from": None, "unchecked": []}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in [*os.environ]:
        if name.startswith(("SLURM_", "PMI_", "PMIX_", "OMPI_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "local"))
    return tmp_path / "shared" / "run [1]"


@pytest.fixture
def quick_folder(folder):
    """In memory, for the tests that make thousands of fsyncs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else folder.parents[1]) as path:
        yield Path(path)


def saved(folder, *steps, **options):
    with Checkpointer(folder, **options) as saver:
        for step in steps:
            saver.save(step, writing(step))
    return saver


def steps_in(folder):
    return [check_whole(path) for path in sorted(folder.glob("run-*-step-*"))]


def meet(folder, ranks=2, **options):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(lambda rank: Checkpointer(folder, rank=rank, ranks=ranks, **options), range(ranks)))


def in_background(saver, step, write):
    return saver.save_snapshot(step, lambda: write, lambda write, part: write(part))


def held(gate, write):
    return lambda part: gate.wait(30) and write(part)


def fill_disk(part):
    (part / "begun").write_text("x")
    Path("/dev/full").write_bytes(b"x")


def python(*arguments, program=sys.executable):
    environment = {**os.environ, "PYTHONPATH": str(TOP)}
    return subprocess.run([program, "-S", *arguments], capture_output=True, text=True, timeout=100, env=environment)


def test_a_run_resumes_from_the_last_save_and_the_last_few_are_kept(folder):
    assert saved(folder, 10, 20).resume_from is None
    (folder / "notes.txt").write_text("mine")
    (folder / "run-1").mkdir()
    checkpoint = saved(folder, 30, 40).resume_from
    assert (checkpoint.step, checkpoint.ranks, (checkpoint.part(0) / "more/notes").read_text()) == (20, 1, "20")
    assert steps_in(folder) == [20, 30, 40]
    assert {path.name for path in folder.iterdir() if "step" not in path.name} == {
        ".claim-run-0002",
        "notes.txt",
        "run-1",
    }
    assert not list((folder.parents[1] / "local").iterdir())
    saved(folder, 50, 60, keep=None)
    assert steps_in(folder) == [20, 30, 40, 50, 60]


def test_the_format_is_the_documented_one(folder):
    saved(folder, 7)
    assert json.loads((folder / "run-0001-save-000001-step-7/checkpoint.json").read_text()) == {
        "version": 1,
        "step": 7,
        "ranks": 1,
        "files": {"rank-0/weights": 20_000, "rank-0/more/notes": 1},
        "crc32": {"rank-0/weights": zlib.crc32(b"7,0;" * 5000), "rank-0/more/notes": zlib.crc32(b"7")},
    }


def test_the_last_save_is_the_latest_whatever_its_step(folder):
    saved(folder, 9, 9, 4)
    assert Checkpointer(folder).resume_from.step == 4


def test_a_save_blocks_only_for_its_snapshot_or_for_the_save_before(folder, mocker):
    report = mocker.patch.object(api, "report_save")
    gate, saver, order = threading.Event(), Checkpointer(folder), []
    blocked_s = in_background(saver, 1, held(gate, writing(1)))
    report.assert_called_once_with(blocked_s)
    assert saver.is_saving
    assert api.latest_checkpoint(folder) is None
    threading.Timer(0.05, gate.set).start()
    saver.save_snapshot(2, lambda: order.append(steps_in(folder)), lambda _, part: writing(2)(part))
    saver.close()
    assert order == [[1]]
    assert steps_in(folder) == [1, 2]
    with pytest.raises(CheckpointError, match="after close"):
        saver.save(3, writing(3))


def test_everything_is_on_disk_before_it_has_its_name(folder, monkeypatch):
    saver, events, fsync, rename = Checkpointer(folder), [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append(Path(new).name), rename(old, new)))
    saver.save(1, writing(1))
    saver.wait()
    path = api.latest_checkpoint(folder).path
    named = events.index(path.name)
    assert {each.stat().st_ino for each in [path, *path.rglob("*")]} <= set(events[:named])
    assert folder.stat().st_ino in events[named:]


def test_the_quirks_of_network_file_systems_do_no_harm(folder, monkeypatch):
    fsync, rename = os.fsync, os.rename

    def no_folders(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", no_folders)
    monkeypatch.setattr(os, "rename", lambda old, new: (rename(old, new), rename(old, new)))  # a lost reply
    with Checkpointer(folder, keep=1) as saver:
        for step in (1, 2):
            in_background(saver, step, writing(step))
    assert steps_in(folder) == [2]


def test_a_checkpoint_counts_only_with_every_ranks_part(folder):
    gate, savers = threading.Event(), meet(folder, 3)
    for saver in savers[:2]:
        saver.save(1, writing(1, saver.rank))
    in_background(savers[2], 1, held(gate, writing(1, 2)))
    assert not savers[0]._writer.done.wait(0.1)
    assert api.latest_checkpoint(folder) is None
    gate.set()
    savers[1].wait()
    assert check_whole(api.latest_checkpoint(folder).path, 3) == 1
    assert {saver.resume_from for saver in meet(folder, 4)} == {(api.latest_checkpoint(folder).path, 1, 3)}


def test_ranks_can_agree_through_the_programs_own_broadcast(folder):
    saved(folder, 5)
    sent = []
    first = Checkpointer(folder, rank=0, ranks=2, broadcast=lambda value: sent.append(value) or value)
    second = Checkpointer(folder, rank=1, ranks=2, broadcast=lambda _: sent[0])
    assert first.resume_from == second.resume_from
    assert second.resume_from.step == 5


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, None)),
        ({"RANK": "3"}, (3, None)),
        ({"RANK": "16", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (1, 2)),
        ({"PMIX_RANK": "3", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}, (3, 4)),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "8"}, (3, 8)),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "9", "WORLD_SIZE": "16"}, (9, 16)),
    ],
)
def test_the_rank_comes_from_the_innermost_launcher(folder, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert api.find_rank() == expected
    saver = Checkpointer(folder, broadcast=lambda value: value or {"run": 1, "latest": None, **NOTHING_TO_RESUME})
    assert (saver.rank, saver.ranks) == (expected if expected[1] else (0, 1))


def test_a_rank_that_is_no_number_stops_a_checkpointer_but_not_the_api(folder, monkeypatch):
    monkeypatch.setenv("RANK", "first")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="RANK is 'first'; set it to a whole number"):
        Checkpointer(folder)
    assert python("-c", "from slurm_power.job import api; api.step(1)").returncode == 0


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk_reaches_every_rank_and_costs_only_that_save(folder, failing):
    savers = meet(folder, keep=1)
    for saver in savers:
        in_background(saver, 1, fill_disk if saver.rank == failing else writing(1, saver.rank))
    for saver in savers:
        with pytest.raises(CheckpointError, match=f"step 1 was not saved: rank {failing}: No space left.*; free some"):
            saver.save(2, writing(2, saver.rank))
    for saver in savers:
        saver.close()
    assert sorted(path.name for path in folder.iterdir()) == [".claim-run-0001", "run-0001-save-000002-step-2"]


def fail_on(saver, step):
    with pytest.raises(ZeroDivisionError):
        saver.save(step, lambda part: 1 / 0)


def test_a_rank_that_looks_while_another_writes_its_note_still_learns_the_reason(folder, monkeypatch):
    first, second = meet(folder)
    write, listed = Path.write_bytes, threading.Semaphore(0)

    def list_and_signal(folder):
        found = list_entries(folder)
        listed.release()
        return found

    def write_slowly(path, data):
        path.touch()
        monkeypatch.setattr("slurm_power.job.checkpoint.save.list_entries", list_and_signal)
        monkeypatch.setattr(Path, "write_bytes", write)
        first.save(1, writing(1))
        for _ in range(3):  # By its third listing, it has acted on the first two.
            while first.is_saving and not listed.acquire(timeout=0.01):
                pass
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_slowly)
    fail_on(second, 1)
    with pytest.raises(CheckpointError, match="rank 1: ZeroDivisionError"):
        first.wait()


@pytest.mark.parametrize("taken", [0, 5])
def test_a_disk_too_full_for_the_reason_gets_an_empty_note_and_nothing_else(folder, monkeypatch, taken):
    first, second = meet(folder)
    write = Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(
            Path, "write_bytes", lambda path, data: write(path, data[:taken]) + write(Path("/dev/full"), data)
        )
        fail_on(second, 1)
    assert sorted(path.name for path in folder.glob("*-save-*")) == [".failed-run-0001-save-000001-rank-1"]
    first.save(1, writing(1))
    with pytest.raises(CheckpointError, match="rank 1 failed; see its output, and check for a full disk"):
        first.wait()


def test_the_half_written_note_of_a_killed_rank_goes_with_the_next_run(folder, mocker):
    saver = Checkpointer(folder)
    mocker.patch.object(storage, "rename", side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        saver.save(1, lambda part: 1 / 0)
    mocker.stopall()
    assert list(folder.glob("*-save-*"))
    saved(folder, 2)
    assert [path.name for path in folder.glob("*-save-*")] == ["run-0002-save-000001-step-2"]


def test_a_rank_may_come_just_as_the_meeting_before_is_cleared_away(folder, monkeypatch):
    mkdir, refusals = os.mkdir, [FileExistsError(errno.EEXIST, "File exists")]

    def find_it_there_and_then_gone(path, *mode):
        if refusals and ".meeting-" in str(path):
            raise refusals.pop()
        mkdir(path, *mode)

    monkeypatch.setattr("os.mkdir", find_it_there_and_then_gone)
    with pytest.raises(CheckpointError, match="rank 0 did not come"):
        Checkpointer(folder, rank=1, ranks=2, patience_s=0.01)
    assert not refusals


def test_a_failed_fsync_publishes_nothing_and_prunes_nothing(folder, mocker):
    saved(folder, 1)
    saver = Checkpointer(folder, keep=1)
    mocker.patch("os.fsync", side_effect=OSError(errno.EDQUOT, "Disk quota exceeded"))
    saver.save(2, writing(2))
    with pytest.raises(CheckpointError, match="quota"):
        saver.wait()
    assert steps_in(folder) == [1]


def test_a_failed_snapshot_is_raised_at_once_and_the_other_ranks_learn_of_it(folder):
    first, second = meet(folder)
    first.save(1, writing(1))
    with pytest.raises(ZeroDivisionError):
        second.save(1, lambda part: 1 / 0)
    with pytest.raises(CheckpointError, match="rank 1: ZeroDivisionError"):
        first.wait()
    assert not list((folder.parents[1] / "local").iterdir())


def test_a_save_that_wrote_nothing_does_not_push_out_a_real_one(folder):
    saved(folder, 1)
    with pytest.raises(CheckpointError, match="no rank wrote a file"), Checkpointer(folder, keep=1) as saver:
        saver.save(2, lambda _: None)
    assert steps_in(folder) == [1]


def test_ranks_that_save_different_steps_publish_nothing(folder):
    savers = meet(folder)
    for saver in savers:
        saver.save(saver.rank, writing(1))
    for saver in savers:
        with pytest.raises(CheckpointError, match="rank 1 saved step 1; save at the same step"):
            saver.wait()
    assert steps_in(folder) == []


@pytest.mark.parametrize(("rank", "message"), [(0, "first that of rank 1"), (1, "rank 0 did not publish")])
def test_a_rank_that_never_saves_is_named(folder, rank, message):
    saver = meet(folder)[rank]
    saver._context = saver._context._replace(patience_s=0.02)
    saver.save(1, writing(1))
    with pytest.raises(CheckpointError, match=message):
        saver.wait()


@pytest.mark.parametrize("does_later_save", [False, True])
def test_an_earlier_run_does_no_harm_wherever_it_wakes_up(quick_folder, does_later_save):
    """The later run starts just before each of the earlier one's calls to the file system in turn."""
    resumed = set()
    for number in itertools.count():
        here, later = quick_folder / str(number), []
        saved(here, 1)
        earlier = Checkpointer(here, keep=1)

        def take_over(here=here, later=later):
            threading.setprofile(None)
            later.append(saved(here, *[3] * does_later_save, keep=2))

        threading.setprofile(at_call(number, take_over))
        try:
            in_background(earlier, 100, writing(100))
            error = earlier._join_writer()
        finally:
            threading.setprofile(None)
        if not later:
            break
        assert error is None or isinstance(error, SupersededError)
        loading = later[0].resume_from
        resumed.add(check_whole(loading.path))
        with pytest.raises(SupersededError, match=r"run 3 .* has taken over from this one, run 2"):  # noqa: PT012
            earlier.save(200, writing(200))
            earlier.wait()
        assert check_whole(loading.path) == loading.step
        assert steps_in(here)[-1] == api.latest_checkpoint(here).step == (3 if does_later_save else loading.step)
    assert resumed == {1, 100}


def test_an_earlier_runs_slow_rank_cannot_bring_a_swept_draft_back(folder):
    first, second = meet(folder)
    first.save(1, writing(1))
    later = Checkpointer(folder)
    second.save(1, writing(1, 1))
    for saver in (first, second):
        with pytest.raises(SupersededError):
            saver.wait()
    later.save(2, writing(2))
    later.close()
    assert sorted(path.name for path in folder.iterdir()) == [".claim-run-0002", "run-0002-save-000001-step-2"]


def test_runs_that_start_at_once_get_different_numbers(folder):
    folder.mkdir(parents=True)

    def begin(_):
        try:
            return runs.begin_run(folder, 30)
        except SupersededError:
            return None

    with ThreadPoolExecutor(8) as pool:
        numbers = [number for number in pool.map(begin, range(40)) if number]
    assert len(set(numbers)) == len(numbers) > 0


@pytest.fixture
def opener(folder, mocker):
    """Opens the folder as a process of that job and attempt on a host of its own."""
    mocker.patch.multiple(runs, _HEARTBEAT_S=0.01, _MAX_WAIT_S=0.2)
    pids = itertools.count(1)

    def open_as(job, restarts=0):
        mocker.patch.object(runs, "this_process", return_value=runs.Owner("n2", next(pids), job, restarts, ""))
        return Checkpointer(folder)

    return open_as


@pytest.mark.parametrize(("job", "restarts"), [("7@a", 0), ("7@a", 1), ("8@a", 0), ("8@a", 5), ("7@b", 2), ("", 0)])
def test_a_second_opener_is_refused_and_the_training_goes_on(folder, opener, job, restarts):
    with opener("7@a", 1) as live:
        live.save(1, writing(1))
        live.wait()
        with pytest.raises(SupersededError, match="is in use by job 7, process 1 on n2; end that first"):
            opener(job, restarts)
        live.save(2, writing(2))
    assert opener(job, restarts).resume_from.step == 2


def test_an_opener_that_its_program_has_dropped_keeps_nobody_out(opener):
    assert opener("7@a").resume_from is None
    with opener("8@a") as training:
        training.save(1, writing(1))
    assert opener("9@a").resume_from.step == 1


def test_a_dropped_opener_keeps_the_folder_until_its_save_is_published(opener, mocker):
    may_write = threading.Event()
    opener("7@a").save_snapshot(1, lambda: may_write, lambda event, path: event.wait(30) and writing(1)(path))
    with pytest.raises(SupersededError):
        opener("8@a")
    may_write.set()
    mocker.patch.object(runs, "_MAX_WAIT_S", 20)
    assert opener("8@a").resume_from.step == 1


@pytest.mark.parametrize(("job", "restarts"), [("7@a", 0), ("8@a", 0)])
def test_a_restarted_job_takes_over_from_its_old_run_or_from_what_has_never_saved(opener, job, restarts):
    earlier, later = opener(job, restarts), opener("7@a", 1)
    earlier.save(1, writing(1))
    with pytest.raises(SupersededError, match="has taken over"):
        earlier.close()
    later.close()


def test_a_run_that_is_silent_gives_way_even_if_it_had_inherited_a_higher_count(opener, mocker):
    mocker.patch.multiple(runs, _HEARTBEAT_S=600, _SILENT_S=0.05, _MAX_WAIT_S=30)
    silent = opener("7@a", 3)
    silent.save(1, writing(1))
    silent.wait()
    assert opener("7@a", 1).resume_from.step == 1


def test_the_next_job_of_a_chain_waits_for_the_last_save_of_the_one_before(opener, mocker):
    mocker.patch.object(runs, "_MAX_WAIT_S", 30)
    ending = opener("7@a")
    mocker.patch.object(runs.log, "warning", side_effect=lambda *_: (ending.save(9, writing(9)), ending.close()))
    assert opener("8@a").resume_from.step == 9


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"short"), flip_a_bit])
def test_a_damaged_checkpoint_is_passed_over_and_never_pushes_out_a_whole_one(folder, caplog, damage):
    saved(folder, 1, 2)
    damage(folder / "run-0001-save-000002-step-2/rank-0/weights")
    assert api.latest_checkpoint(folder).step == 1
    assert saved(folder, 3, keep=2).resume_from.step == 1
    assert "step-2 has a file missing, cut short or changed" in caplog.text
    assert check_whole(folder / "run-0001-save-000001-step-1") == 1


@pytest.mark.parametrize("damaged", range(3))
def test_the_ranks_share_the_check_of_a_large_checkpoint_and_agree(folder, mocker, damaged):
    savers = meet(folder, 3)
    for step in (1, 2):
        for saver in savers:
            saver.save(step, writing(step, saver.rank))
    for saver in savers:
        saver.close()
    mocker.patch.object(runs, "_MAX_BYTES_FOR_ONE_RANK", 0)
    reads = mocker.spy(api, "checksum")
    assert ([saver.resume_from.step for saver in meet(folder, 2)], reads.call_count) == ([2, 2], 6)
    flip_a_bit(folder / f"run-0001-save-000002-step-2/rank-{damaged}/weights")
    assert [saver.resume_from.step for saver in meet(folder, 4)] == [1] * 4
    reads.side_effect = OSError(errno.EIO, "Input/output error")
    with pytest.raises(CheckpointError, match="step-2 cannot be checked: rank 0: Input/output error"):
        meet(folder, 2)


def test_a_folder_from_before_checksums_and_heartbeats_opens_at_once(folder):
    part = folder / "run-0001-save-000001-step-7/rank-0"
    part.mkdir(parents=True)
    writing(7)(part)
    files = {"rank-0/weights": 20_000, "rank-0/more/notes": 1}
    part.with_name("checkpoint.json").write_text(json.dumps({"version": 1, "step": 7, "ranks": 1, "files": files}))
    (folder / ".claim-run-0001").mkdir()
    old_launch = {"host": "n1", "pid": 1, "job": "7@a", "restarts": 0, "age_s": 3.5}
    (folder / ".claim-run-0001/run.json").write_text(json.dumps({"version": 1, "launch": old_launch}))
    assert api.latest_checkpoint(folder).step == saved(folder, 8, patience_s=1).resume_from.step == 7
    assert steps_in(folder) == [7, 8]


def test_a_checkpoint_is_not_pruned_until_its_reader_moves_on_or_dies(folder):
    saved(folder, 1)
    program = "import sys; from slurm_power.job import api\n"
    program += "for _ in sys.stdin: print(api.latest_checkpoint(sys.argv[1]).step, flush=True)"
    with subprocess.Popen([sys.executable, "-c", program, folder], stdin=-1, stdout=-1, bufsize=0) as reader:
        for read, more in ((1, (2, 3)), (3, (4, 5))):
            reader.stdin.write(b"\n")
            assert int(reader.stdout.readline()) == read
            saved(folder, *more, keep=1)
            assert steps_in(folder) == [read, more[-1]]
        reader.kill()
    assert api.latest_checkpoint(folder).step == 5  # A training that asks keeps nothing from its own pruning.
    saved(folder, 6, keep=1)
    assert steps_in(folder) == [6]


def test_a_reader_that_a_save_overtakes_gets_the_new_checkpoint(folder, mocker):
    saved(folder, 1)
    listings, published = [api.list_checkpoints(folder)], api.list_checkpoints
    saved(folder, 2, keep=1)
    mocker.patch.object(api, "list_checkpoints", lambda path: listings.pop() if listings else published(path))
    assert api.latest_checkpoint(folder).step == 2


def test_training_does_not_start_afresh_over_damaged_or_newer_checkpoints(folder):
    saved(folder, 1)
    manifest = api.latest_checkpoint(folder).path / "checkpoint.json"
    manifest.write_text('{"version": 2}')
    with pytest.raises(CheckpointError, match="format version 2"):
        Checkpointer(folder)
    manifest.unlink()
    with pytest.raises(CheckpointError, match="restore one, or remove them all"):
        meet(folder)


def test_a_copy_without_the_hidden_files_carries_on(folder):
    saved(folder, 1)
    saved(folder, 2)
    copy = shutil.copytree(folder, folder.with_name("copy"), ignore=shutil.ignore_patterns(".*"))
    assert saved(copy, 3).resume_from.step == 2
    assert api.latest_checkpoint(copy).step == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep is 0; give 1 or more"),
        ({"keep": "3"}, "keep is '3'"),
        ({"rank": 1}, "give both"),
        ({"rank": 2, "ranks": 2}, "rank is 2 and ranks is 2"),
        ({"patience_s": 0}, "patience_s is 0"),
        ({"folder": "s3://bucket/x"}, "mounted file system"),
        ({"folder": ""}, "mounted file system"),
        ({"folder": __file__}, "choose a folder, not a file"),
        ({"rank": 0, "ranks": 3, "patience_s": 0.02}, "2 of 3 ranks did not come"),
        ({"rank": 1, "ranks": 3, "patience_s": 0.02}, "rank 0 did not come"),
    ],
)
def test_bad_options_are_named(folder, options, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(**{"folder": folder, **options})


@pytest.mark.parametrize("step", [-1, 1.5, "7", {}])
def test_a_bad_step_is_named(folder, step):
    with pytest.raises(CheckpointError, match="give a whole number"):
        Checkpointer(folder).save(step, writing(1))


@pytest.mark.parametrize(("target", "status", "steps"), [("part / 'x'", 0, [1]), ("'/dev/full'", 1, [])])
def test_exit_waits_for_the_writer_and_fails_with_it(folder, target, status, steps):
    program = f"""
import pathlib, sys, threading
from slurm_power.job.checkpoint import Checkpointer
def write(_, part):
    threading.main_thread().join()
    pathlib.Path({target}).write_text("x")
Checkpointer(sys.argv[1]).save_snapshot(1, dict, write)
print("done")
"""
    result = python("-c", program, folder)
    assert (result.returncode, result.stdout) == (status, "done\n")
    assert ("step 1 was not saved: rank 0: No space left" in result.stderr) == bool(status)
    assert [int(path.name[-1]) for path in folder.glob("run-*")] == steps


@pytest.mark.parametrize("start", ["for saver in [saver]:", "with saver:"])
def test_a_rank_that_crashes_does_not_wait_long_for_the_others(folder, start):
    program = f"""
import sys
from slurm_power.job.checkpoint import Checkpointer, save
save._TIMEOUT_AFTER_CRASH_S = 0.05
saver = Checkpointer(sys.argv[1], rank=0, ranks=2, broadcast=lambda value: value)
{start}
    saver.save(1, print)
    1 / 0
"""
    result = python("-c", program, folder)
    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr
    assert "step 1 was not saved" in result.stderr


@pytest.mark.parametrize(("mode", "fewest"), [("every-step", 60), ("random", 25)])
def test_kill_9_never_leaves_a_partial_checkpoint(folder, quick_folder, mode, fewest):
    result = python(Path(__file__).with_name("checkpoint_kills.py"), mode, folder if mode == "random" else quick_folder)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= fewest


def test_it_runs_on_python_3_8(folder):
    found = [shutil.which("python3.8"), *Path.home().glob(".pyenv/versions/3.8*/bin/python")]
    program = next((path for path in found if path and not python("-V", program=path).returncode), None)
    if not program:
        pytest.skip("needs python3.8")
    code = (
        "import pathlib, sys; from checkpoint_kills import *; finish(top := Path(sys.argv[1])); check_recovery(top, 1)"
    )
    result = python(
        "-c", f"import sys; sys.path.append({str(Path(__file__).parent)!r}); {code}", folder, program=program
    )
    assert (result.returncode, result.stderr) == (0, "")
