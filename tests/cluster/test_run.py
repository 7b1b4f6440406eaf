"""`slurm-power run` on real Slurm. Jobs run side by side, since most of their time goes in waiting."""

import os
import shutil

from slurm_power.config.load import load_config
from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.wire.messages import JobStateQuery, RequeueRequest, RestartRequest
from slurm_power.wire.rpc import ask
from tests.cluster.wrapped import STEPPER, TWO_NODES, noting_commands, start, steps_in, summaries, tell

SPEC = {"first_job_id": 31_000}
AROUND = f"slurm-power run {{}} -- srun {STEPPER}; echo the script went on"
UNDER = f"srun --kill-on-bad-exit slurm-power run {{}} -- {STEPPER} && echo the script went on"


def test_before_its_time_limit_every_rank_saves_the_same_step_and_the_job_goes_on_from_there(site, monkeypatch):
    # As if a restarted task of an array had submitted it. With --export, 24.11 needs a namespace that Docker refuses.
    inherited = {"SLURM_RESTART_COUNT": "2", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    # In turn: where Slurm 22.05 skips a prolog, so short a run could end before the agent has made up for it.
    for script in (AROUND, UNDER):
        with monkeypatch.context() as patch:
            patch.setattr(site, "environment", site.environment | inherited)
            job = start(site, script.format("--margin 56s"), *TWO_NODES, "--time=1", doing=("", "finish"))
        site.wait_state(job, "COMPLETED", attempt=1)  # well within Slurm's own delay
        output = site.output(job)
        first, second = steps_in(output, r"saved step (\d+)")
        assert first == second
        assert f"at step {first}, job {job} stopped for its time limit; requeueing it\n" in output
        assert (output.count("the script went on"), f"job {job} finished" in output) == (1, True)
        assert "; 1 restart (time limit)" in output
        stopped, finished = summaries(site, job)
        assert (stopped.ending, stopped.steps, stopped.lost_s) == ("time_limit", first, 0)
        assert (stopped.flops_per_step, finished.ending, finished.attempt) == (1e12, "finished", 1)
        assert not (site.folder / f".slurm-power/job-{job}").exists()


def test_a_job_heeds_a_lowered_time_limit_and_restarts_with_no_request_of_its_own(site):
    prefix, commands = noting_commands(site)
    script = f"{prefix} slurm-power run --poll-every 1s --margin 119s -- {STEPPER}"
    job = start(site, script, "--time=600", doing=("", "finish"))
    site.wait_output(job, "began attempt 0")
    site.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    site.wait_state(job, "COMPLETED", attempt=1)
    assert ("stopped for its time limit" in site.output(job), commands.read_text()) == (True, "")


def test_the_watchdog_serves_a_crowd_of_wrappers_while_its_loop_waits_for_slurm(site, tmp_path):
    real, hold, held = os.path.dirname(shutil.which("squeue")), tmp_path / "hold", tmp_path / "held"
    for name in ("sinfo", "scontrol", "sprio"):
        (tmp_path / name).symlink_to(f"{real}/{name}")
    # Only the loop asks about that job.
    wait = f'case "$*" in *--jobs=999999*) while [ -e {hold} ]; do touch {held}; sleep 0.1; done 2>&- ;; esac'
    (tmp_path / "squeue").write_text(f'#!/bin/sh\n{wait}\nexec {real}/squeue "$@"\n')
    (tmp_path / "squeue").chmod(0o755)
    site.configure(site.first_config.replace(f'bin = "{real}"', f'bin = "{tmp_path}"'))
    config, job = load_config(site.lab.config_path), site.start()

    def put(question):
        return ask("the watchdog", config.controller.hosts, config.controller.control_port, config, question)

    hold.touch()
    try:
        put(RestartRequest(job_id=999_999, attempt=0))
        site.until("the loop to wait", held.exists)
        assert [put(RestartRequest(job_id=999_999, attempt=0)) for _ in range(20)] == [{}] * 20
        assert site.until("an answer", lambda: put(JobStateQuery(job, 0, 30)))["standing"]["user_jobs"] == 1
        assert site.until("the requeue", lambda: put(RequeueRequest(job, 0))) == {"is_done": True}
    finally:
        hold.unlink()


def test_a_hang_is_restarted_and_a_bug_is_not(site):
    script = f"slurm-power run --hang-after 3s -- srun {STEPPER}"
    hung, vanished = (start(site, script, *TWO_NODES, doing=(order, "finish")) for order in ("hang", "vanish"))
    raised = start(site, script, "--gres=gpu:1", doing=("raise", "finish"))

    site.wait_state(raised, "FAILED", attempt=0)
    assert "exit status 1: rank 0 raised ZeroDivisionError; no node's fault shows" in site.output(raised)
    site.wait_state(vanished, "FAILED", attempt=0)
    assert "was stuck after a task had ended" in site.output(vanished)
    site.wait_state(hung, "COMPLETED", attempt=1)
    stacks = [path.read_text() for path in sorted(site.folder.glob(f".slurm-power/job-{hung}/stacks-0-*/*"))]
    assert ["in stuck_in_a_collective" in text for text in stacks] == [False, True]
    assert [run.ending for run in summaries(site, hung)] == ["hang", "finished"]


def test_a_drain_moves_one_task_of_an_array_and_a_gpu_fault_restarts_a_job_once(site):
    array = start(site, AROUND.format("--poll-every 1s"), "--array=0-1", "--gres=gpu:4")
    job = start(site, AROUND.format("--poll-every 1s"), "--gres=gpu:4", doing=("", "finish"))
    for name in (f"{array}_0", f"{array}_1", job):
        site.wait_output(name, "began attempt 0")
    last = site.status(array)  # Its raw id is the whole array's.
    site.run("scontrol", "update", f"NodeName={last.nodes[0]}", "State=DRAIN", "Reason=firmware")
    (step,) = steps_in(site.wait_output(last.id, "stopped for a drain"), r"saved step (\d+)")
    site.wait_output(last.id, f"began attempt 1 after step {step}")
    assert "began attempt 1" not in site.output(f"{array}_0")

    site.run("scancel", str(array))
    site.cli("lab", "fault", site.status(job).nodes[0], "xid79")
    site.wait_state(job, "COMPLETED", attempt=1)
    assert "1 restart (xid79)" in site.output(job) or "1 restart (gpu-lost)" in site.output(job)
    assert [run.attempt for run in summaries(site, job)] == [0, 1]
    site.wait_state(array, "CANCELLED", attempt=1)


def test_the_program_learns_that_it_is_dimmed_and_needs_no_daemon(site):
    job = start(site, AROUND.format(""), "-wn1", "--gres=gpu:4", "--gpu-power=600W")
    dimmed = site.folder / f"state-{job}/dimmed"
    site.wait_limits("n1", [600] * 4)
    site.until("the wrapper's word", lambda: "is_dimmed" in "".join(p.read_text() for p in orders(site, job)))
    assert not dimmed.exists()
    site.cli("lab", "kill", "recorder")
    GpuBoard(site.lab.node_dir("n1")).load(range(4), 60)
    site.cli("curtail", "rpp1", "--to", "40%")
    site.until("the program to know", dimmed.exists)
    tell(site, job, 0, "finish")
    site.wait_state(job, "COMPLETED")
    assert "GPU energy and time dimmed unknown" in site.output(job)


def orders(site, job):
    return site.folder.glob(f".slurm-power/job-{job}/*/orders.json")
