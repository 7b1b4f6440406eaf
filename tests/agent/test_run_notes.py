"""When the hooks leave the note that has the plugin run the site's prolog, and what that prolog is told of GPUs."""

import os
import shutil

import pytest

from slurm_power.agent import run_notes
from slurm_power.agent.late_prolog import gpu_variables


@pytest.fixture
def hook(tmp_path, monkeypatch):
    def run(kind, job_id=7):
        monkeypatch.setenv("SLURM_JOB_ID", str(job_id))
        run_notes.note_hook(kind, str(tmp_path))
        return set(run_notes.ended_at(str(tmp_path)))

    return run


def test_a_job_that_our_prolog_is_not_called_for_gets_no_note(hook, tmp_path):
    hook("prolog", 7)
    (tmp_path / "announced").mkdir()
    (tmp_path / "announced/8").touch()
    assert (hook("epilog", 8), hook("epilog", 7)) == (set(), {7})
    assert run_notes.read_variables(f"{tmp_path}/ended/7")["SLURM_JOB_ID"] == "7"


def test_a_job_whose_launch_never_came_gets_a_note_even_as_the_first_since_a_boot(hook):
    assert hook("epilog", 8) == {8}


def test_an_epilog_after_a_boot_leaves_a_note_too(hook, tmp_path):
    hook("prolog")
    begun = run_notes.begun_since_boot(str(tmp_path))
    shutil.rmtree(tmp_path)
    run_notes.restore_begun(str(tmp_path), begun)
    assert (run_notes.begun_since_boot(str(tmp_path)), hook("epilog")) == ([], {7})


def test_only_the_newest_notes_are_kept(hook, tmp_path):
    (tmp_path / "ended").mkdir()
    for job_id in range(100, 1300):
        (tmp_path / f"ended/{job_id}").touch()
        os.utime(tmp_path / f"ended/{job_id}", (job_id, job_id))
    hook("prolog")
    assert hook("epilog") == {7, *range(301, 1300)}


@pytest.mark.parametrize(
    ("at_epilog", "lists"),
    [
        ({}, {"CUDA_VISIBLE_DEVICES": "2,3"}),
        ({"SLURM_JOB_GPUS": "0", "ROCR_VISIBLE_DEVICES": "0"}, {"ROCR_VISIBLE_DEVICES": "2,3"}),
        ({"SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}, {"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}),
        ({"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}, {}),
    ],
)
def test_a_late_prolog_is_never_told_of_the_earlier_runs_gpus(at_epilog, lists):
    assert gpu_variables(at_epilog, [2, 3]) == lists | {"SLURM_JOB_GPUS": "2,3"}
    assert gpu_variables(at_epilog, []) == {}
