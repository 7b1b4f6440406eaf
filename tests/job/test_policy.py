import os
import signal
import time
from dataclasses import replace

import pytest

from slurm_power.history.records import failure_rate_per_gpu_s
from slurm_power.job import policy
from slurm_power.job.attempts import earlier_attempts, summarize, summary_lines
from slurm_power.job.environment import RunOptions, read_environment
from slurm_power.job.folder import Progress, RunFolder, sweep
from slurm_power.job.policy import CheckpointRequest, CommandExit
from slurm_power.slurm.own_job import JobState

STEPPING = Progress(steps=9, first_step_at=1030, saves=2, saved_at=1500, saved_at_steps=5, blocked_s=40, at=1600)
STOPPED = replace(STEPPING, is_stopping=True, saved_at_steps=9)
STOP = CheckpointRequest("time_limit", "")
DAY = JobState(started_at=0, ends_at=86_400)


def test_the_interval_is_youngs_within_bounds():
    failures_per_s = 1024 * failure_rate_per_gpu_s()
    assert policy.best_interval_s(17, failures_per_s) == pytest.approx(1879, abs=1)
    assert [policy.best_interval_s(save_s, failures_per_s) for save_s in (None, 0, 10**5)] == [300, 60, 14_400]


def test_the_margin_allows_for_saves_but_never_takes_the_whole_limit():
    assert [policy.margin_s(RunOptions(), STEPPING, limit_s) for limit_s in (86_400, 60)] == [360, 30]
    assert policy.margin_s(RunOptions(margin_s=600), STEPPING, 600) == 300
    assert policy.find_request(RunOptions(), DAY, STEPPING, 86_039) is None
    assert policy.find_request(RunOptions(), DAY, STEPPING, 86_040).deadline_at == 86_385


@pytest.mark.parametrize("state", [DAY, JobState()])
def test_a_preemption_is_acted_on_with_or_without_a_time_limit(state):
    assert policy.find_request(RunOptions(), replace(state, is_preempted=True), STEPPING, 0).reason == "preempted"


def test_only_a_program_that_can_be_asked_leaves_a_draining_node():
    drained = replace(DAY, drained=("n1",))
    assert policy.find_request(RunOptions(), drained, STEPPING, 0).reason == "drain"
    assert policy.find_request(RunOptions(resumes=True), drained, None, 0) is None
    assert policy.find_request(RunOptions(stays_on_drain=True), drained, STEPPING, 0) is None


@pytest.mark.parametrize(
    ("end", "ending", "is_requeue"),
    [
        (CommandExit(status=0), "finished", False),
        (CommandExit(status=0, stop=STOP, progress=STEPPING), "finished", False),
        (CommandExit(status=0, stop=STOP, progress=STOPPED), "time_limit", True),
        (CommandExit(status=-signal.SIGABRT, stop=STOP, progress=STOPPED), "time_limit", True),
        (CommandExit(status=0, stop=STOP, progress=STOPPED, raised="rank 0 raised OSError"), "time_limit", True),
        (CommandExit(status=1, stop=STOP, progress=STOPPED), "failed", False),
        (CommandExit(status=134, stop=STOP, progress=STOPPED, raised="rank 3 raised OSError"), "failed", False),
        (CommandExit(status=1, state=JobState(drained=("n1",))), "failed", False),
        (CommandExit(status=-signal.SIGKILL), "failed", False),
        (CommandExit(status=1, fault="n1 is down"), "node_fault", True),
        (CommandExit(status=143, fault="a GPU is broken"), "node_fault", False),
        (CommandExit(status=-signal.SIGKILL, fault="a GPU is broken"), "node_fault", False),
        (CommandExit(status=143, fault="a GPU is broken", raised="rank 1 raised RuntimeError"), "node_fault", True),
        (CommandExit(status=1, fault="n1 is down", state=JobState(is_running=False)), "node_fault", False),
        (CommandExit(status=0, stop=STOP, progress=STOPPED, state=JobState(is_running=False)), "stopped", False),
        (CommandExit(status=0, stop=STOP, progress=STOPPED, signals={signal.SIGTERM}), "stopped", False),
        (CommandExit(status=143, progress=STEPPING, state=JobState(is_preempted=True)), "preempted", True),
        (CommandExit(status=143, state=JobState(is_preempted=True)), "preempted", False),
        (
            CommandExit(status=143, progress=STEPPING, state=JobState(is_preempted=True, is_running=False)),
            "preempted",
            False,
        ),
    ],
)
def test_what_an_exit_means(end, ending, is_requeue):
    outcome = policy.judge(RunOptions(), end)
    assert (outcome.ending, outcome.wants_requeue) == (ending, is_requeue)


def test_after_a_signal_an_exception_is_still_a_bug():
    options = RunOptions(signal=signal.SIGUSR1)
    endings = [policy.judge(options, CommandExit(status=status, stop=STOP)).ending for status in (0, 75, -10, 138, 1)]
    assert endings == ["time_limit"] * 4 + ["failed"]


def test_the_limits_on_requeues():
    assert policy.why_not_requeue(RunOptions(), 49, DAY, [True, True, False, True, True]) is None
    assert "--max-restarts=50" in policy.why_not_requeue(RunOptions(), 50, DAY, [False])
    assert "3 attempts in a row" in policy.why_not_requeue(RunOptions(), 2, DAY, [True] * 3)
    assert "--no-requeue" in policy.why_not_requeue(RunOptions(), 0, JobState(can_requeue=False), [False])


def test_a_job_that_was_told_to_end_is_never_requeued_unless_that_was_its_preemption():
    assert policy.why_not_requeue(RunOptions(), 0, DAY, [False], {10, 15}) == "it has been sent SIGTERM"
    assert policy.why_not_requeue(RunOptions(), 0, DAY, [False], {signal.SIGUSR1, signal.SIGCONT}) is None
    assert policy.why_not_requeue(RunOptions(), 0, replace(DAY, is_preempted=True), [False], {15}) is None


@pytest.mark.parametrize(("job_id", "parts"), [("7", [(1, 0), (2, 1)]), ("9", [(4, None)])])
def test_the_components_of_a_heterogeneous_job_are_not_those_of_a_job_that_it_submits(job_id, parts):
    groups = {"SLURM_JOB_NUM_NODES_HET_GROUP_0": "1", "SLURM_JOB_NUM_NODES_HET_GROUP_1": "2", "SLURM_HET_SIZE": "2"}
    env = read_environment(
        {"SLURM_JOB_ID": job_id, "SLURM_JOB_ID_HET_GROUP_0": "7", "SLURM_JOB_NUM_NODES": "4"} | groups
    )
    assert [(part.nodes, part.het_group) for part in env.components] == parts


@pytest.mark.parametrize(("per_task", "tasks", "gpus"), [("1", "2(x12)", 2), ("a100:2", "1,3(x4)", 6), ("", "8", None)])
def test_a_probe_asks_for_every_gpu_that_a_node_of_the_job_may_have(per_task, tasks, gpus):
    shape = {"SLURM_GPUS_PER_TASK": per_task, "SLURM_TASKS_PER_NODE": tasks, "SLURM_GPUS_ON_NODE": "2"}
    assert read_environment({"SLURM_JOB_ID": "7"} | shape).components[0].gpus_per_node == gpus


def test_only_the_folders_of_jobs_that_are_surely_over_are_swept(tmp_path):
    day_s, asked = 86_400, []
    jobs = {
        "job-1": ("here", 99),  # cancelled
        "job-2": ("here", 99),  # waits to restart
        "job-3": ("here", 0),
        "job-4": ("elsewhere", day_s),
        "job-5": ("elsewhere", 31 * day_s),
        "process-1": ("here", day_s),
        "job-6": ("here", 99),  # cancelled after a hang
    }
    for name, (cluster, silent_s) in jobs.items():
        folder = RunFolder(tmp_path / name / "0-pid1")
        folder.create()
        folder.write("run", {"cluster": cluster})
        os.utime(folder.path / "run.json", (time.time() - silent_s,) * 2)
    stacks = folder.save_stacks({"n1": "stuck"})
    sweep(RunFolder(tmp_path / "job-9/0-pid1"), "here", lambda job_ids: asked.extend(job_ids) or [1, 6])
    assert sorted(asked) == [1, 2, 6]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job-2", "job-3", "job-4", "job-6", "process-1"]
    assert list((tmp_path / "job-6").iterdir()) == [stacks]


@pytest.mark.parametrize(
    ("environment", "role", "tasks"),
    [
        ({"SLURM_PROCID": "0"}, "leader", 1),
        ({"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "4"}, "leader", 1),
        ({"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}, "follower", 4),
        ({"SLURM_POWER_RUN": "/x", "SLURM_POWER_RUN_JOB": "7"}, "nested", 1),
        ({"SLURM_POWER_RUN": "/x", "SLURM_POWER_RUN_JOB": "6"}, "leader", 1),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "per_rank", 1),
    ],
)
def test_who_leads(environment, role, tasks):
    env = read_environment({"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"} | environment)
    assert (env.role, env.tasks, env.label) == (role, tasks, "7_0")


def test_an_attempt_that_saved_no_summary_is_found_and_its_time_counts_as_lost(tmp_path):
    dead, other, ours = (RunFolder(tmp_path / "job-7" / name) for name in ("0-pid1", "0-pid2", "1-pid3"))
    for folder, program in ((dead, "train"), (other, "prepare"), (ours, "train")):
        folder.create()
        folder.write("run", {"program": program, "started_at": 1000})
    dead.write("progress", vars(STEPPING))
    os.utime(dead.path / "run.json", (1590, 1590))
    (found,) = earlier_attempts(ours, "train", 7)
    lost = found.summary
    assert (lost.ending, lost.seconds, lost.startup_s, lost.lost_s) == ("lost", 600, 30, 100)

    last = summarize(7, 1, 1620, 2000, "finished", Progress(steps=4, first_step_at=1630))
    report = {"energy_j": 7.2e6, "dimmed_s": 12, "attempts": [{"attempt": 0, "cause": "xid79"}]}
    assert list(summary_lines([lost, last], report, has_gpus=True)) == [
        "GPU energy about 2.00 kWh; dimmed for 12.0 s; 1 restart (xid79)",
        "time lost 2.8 min: 100.0 s of unsaved work, 10.0 s starting again, 20.0 s between attempts, 40.0 s in saves",
    ]


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "steps": "9"}', '{"version": 1, "steps": NaN}', "[" * 9999])
def test_a_damaged_report_of_progress_is_none(tmp_path, text):
    (tmp_path / "progress.json").write_text(text)
    assert RunFolder(tmp_path).progress() is None


@pytest.mark.parametrize("is_superseded", [True, False])
def test_a_later_attempts_folder_is_cleared_away_unless_that_attempt_is_real(tmp_path, is_superseded):
    ours, later = (RunFolder(tmp_path / "job-7" / name) for name in ("0-pid1", "1-pid2"))
    later.create()
    ours.create(lambda: is_superseded)
    assert (ours.path.exists(), later.path.exists()) == (True, is_superseded)
