"""The rarer cases of `slurm-power run` on real Slurm: `make test-jobs`."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from slurm_power.lab.cluster import wait_for
from slurm_power.lab.gpu_board import GpuBoard
from tests.cluster.wrapped import STEPPER, TWO_NODES, noting_commands, start, steps_in, summaries, tell

SPEC = {"first_job_id": 33_000}
WATCHDOG = "max_drains = 100\nmax_strikes = 100"
PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=low Nodes=n[1-4] PriorityTier=0 GraceTime=90 State=UP
"""
TRAPPER = """\
[ "$SLURM_RESTART_COUNT" ] && exit
trap 'sleep $SLURM_PROCID; echo task $SLURM_PROCID saved; exit 138' USR1
while :; do sleep 0.1; done 2>/dev/null
"""


@pytest.fixture(scope="module")
def preempting(shared_site):
    shared_site.edit_slurm_conf(lambda text: text + PREEMPTION)


@pytest.mark.parametrize("script", ["slurm-power run -- srun {}", "srun slurm-power run -- {}"])
def test_a_preempted_program_outlives_sigterm_to_save_but_a_cancelled_one_does_not(preempting, site, script):
    job = start(site, script.format(STEPPER), "-plow", "-wn[1-2]", "--gres=gpu:4")

    def wait_armed(attempt):
        links = site.folder / f".slurm-power/job-{job}"
        site.until(
            "the handler", lambda: sum(str(p.readlink())[-1] == "1" for p in links.glob(f"{attempt}-*/dec*/*")) > 1
        )

    wait_armed(0)
    urgent = site.submit("-N4", "--gres=gpu:4", "--wrap", "true")
    site.wait_state(urgent, "COMPLETED")  # well within the grace time
    first, second = steps_in(site.wait_output(job, "stopped for a preemption"), r"saved step (\d+)")
    assert first == second
    site.wait_output(job, f"began attempt 1 after step {first}")
    wait_armed(1)
    site.run("scancel", str(job))
    site.wait_state(job, "CANCELLED", attempt=1, timeout_s=20)  # well within KillWait


@pytest.mark.parametrize("script", ["slurm-power run {} -- srun {}", "srun -K slurm-power run {} -- {}"])
def test_a_signal_asks_every_task_of_a_program_without_the_api(site, script):
    (site.folder / "trapper.sh").write_text(TRAPPER)
    job = start(site, script.format("--signal usr1 --margin 55s", "bash trapper.sh"), *TWO_NODES, "--time=1")
    site.wait_state(job, "COMPLETED", attempt=1)
    assert sorted(steps_in(site.output(job), r"task (\d) saved")) == [0, 1]
    assert "cannot signal" not in site.output(job)


@pytest.mark.parametrize(("groups", "tasks"), [("1", [0, 1]), ("0,1", [0, 1, 2, 3])])
def test_a_signal_reaches_a_step_in_whichever_components_it_runs(site, groups, tasks):
    (site.folder / "trapper.sh").write_text(TRAPPER)
    wrapper = "slurm-power run --signal usr1 --margin 115s --max-restarts 0"
    (site.folder / "parts.sh").write_text(f"#!/bin/sh\nsrun --het-group={groups} {wrapper} -- bash trapper.sh\n")
    job = site.submit("-wn1", "-n2", "--time=2", ":", "-wn2", "-n2", "--time=2", str(site.folder / "parts.sh"))
    site.wait_state(job, "FAILED", attempt=0, timeout_s=90)
    assert sorted(steps_in(site.output(job), r"task (\d) saved")) == tasks
    assert "cannot signal" not in site.output(job)


def test_only_a_program_that_can_resume_is_requeued_at_its_time_limit(site):
    sleeper = "sh -c '[ $SLURM_RESTART_COUNT ] || sleep 600'"
    plain, resumes = (start(site, f"slurm-power run {flag} -- {sleeper}", "--time=1") for flag in ("", "--resumes"))
    pinned = start(site, f"slurm-power run --margin 56s -- {STEPPER}", "--time=1", "--no-requeue")
    site.wait_output(pinned, "asking for a checkpoint, but no requeue: it is interactive or has --no-requeue")
    site.wait_output(pinned, "saved step")
    site.wait_state(resumes, "COMPLETED", attempt=1, timeout_s=120)
    for job in (plain, pinned):
        site.wait_state(job, "TIMEOUT", attempt=0, timeout_s=120)


@pytest.mark.parametrize("away", [["recorder"], ["watchdog"], ["recorder", "watchdog"]])
def test_a_raised_limit_and_a_drain_are_heeded_whichever_daemons_are_away(site, away):
    for name in away:
        site.cli("lab", "kill", name)
    prefix, commands = noting_commands(site)
    job = start(site, f"{prefix} slurm-power run --poll-every 2s --margin 100s -- {STEPPER}", "--time=2")
    began_s = site.wait_state(job, "RUNNING") and time.monotonic()
    site.run("scontrol", "update", f"JobId={job}", "TimeLimit=600")
    site.until("the old limit's margin", lambda: time.monotonic() > began_s + 25)
    site.run("scontrol", "update", f"NodeName={site.status(job).nodes[0]}", "State=DRAIN", "Reason=firmware")
    site.until("the requeue", lambda: site.status(job).attempt == 1)
    assert ("stopped for a drain" in site.output(job), "time limit" in site.output(job)) == (True, False)
    assert bool(commands.read_text()) == (len(away) == 2)


def test_with_no_daemon_answers_that_take_a_quarter_of_a_minute_lose_no_requeue(site):
    for name in ("recorder", "watchdog"):
        site.cli("lab", "kill", name)
    prefix, _ = noting_commands(site, before="sleep 15")
    job = start(site, f"{prefix} slurm-power run --resumes -- sleep 600", "--time=3")
    site.wait_state(job, "PENDING", attempt=1, timeout_s=240)


def test_a_job_is_requeued_though_slurmctld_stands_still_until_after_its_time_limit(site):
    job = start(site, "slurm-power run --resumes -- sh -c '[ $SLURM_RESTART_COUNT ] || sleep 600'", "--time=1")
    began_s = site.wait_state(job, "RUNNING") and time.monotonic()
    site.until("its last half minute", lambda: time.monotonic() > began_s + 35)
    pid = int((site.lab.run_dir / "slurmctld.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        site.until("the limit to have passed", lambda: time.monotonic() > began_s + 85)
    finally:
        os.kill(pid, signal.SIGCONT)
    site.until("the requeue", lambda: site.status(job).attempt == 1)


def test_a_command_that_finishes_while_its_requeue_waits_for_slurmctld_has_finished(site):
    program = f"{sys.executable} -Sc \"import api, os, time; api.step(1); print('begun', flush=True)\n"
    program += "while not os.path.exists('finish'): time.sleep(0.1)\""
    job = start(site, f"slurm-power run --hang-after 20s -- {program} && echo the script went on")
    site.wait_output(job, "begun")
    site.wait_saved(job)
    site.cli("lab", "kill", "slurmctld")
    try:
        wait_for("the wish to requeue", lambda: "hung; requeueing it" in site.output(job), 180)
        time.sleep(1)
        (site.folder / "finish").touch()
        wait_for("the script's end", lambda: "the script went on" in site.output(job), 180)
    finally:
        site.cli("lab", "start", "slurmctld")
    site.wait_state(job, "COMPLETED", attempt=0, timeout_s=120)


def test_hangs_end_after_three_attempts_with_no_checkpoint_or_at_the_limit(site):
    script = f"srun slurm-power run --hang-after 2s {{}} -- {STEPPER}"
    stubborn = start(site, script.format(""), *TWO_NODES, doing=["hang"] * 4)
    limited = start(site, script.format("--max-restarts 1"), "-n2", "-N1", "--gpus-per-task=1", doing=["hang"] * 4)
    site.wait_state(limited, "FAILED", attempt=1)
    assert "hung; no requeue: it has reached --max-restarts=1" in site.output(limited)
    site.wait_state(stubborn, "FAILED", attempt=2)
    assert "hung; no requeue: 3 attempts in a row" in site.output(stubborn)


def test_without_the_api_a_hang_needs_gpus_that_were_busy_and_are_now_idle_on_every_node(site):
    script = "slurm-power run --hang-after 2s -- srun sh -c '[ $SLURM_RESTART_COUNT ] || sleep 25'"
    for node, seconds in (("n1", 5), ("n2", 5), ("n3", 5), ("n4", 60)):
        GpuBoard(site.lab.node_dir(node)).load(range(2), seconds)
    hung, working = (start(site, script, f"-w{nodes}", "--gres=gpu:2") for nodes in ("n[1-2]", "n[3-4]"))
    site.wait_state(working, "RUNNING")
    starting = start(site, script, "-wn1", "--gres=gpu:2")
    site.wait_state(hung, "COMPLETED", attempt=1)
    for job in (working, starting):
        site.wait_state(job, "COMPLETED", attempt=0)
    GpuBoard(site.lab.node_dir("n4")).load(range(2), 0)


@pytest.mark.parametrize("has_watchdog", [True, False])
def test_a_crash_on_a_broken_gpu_is_requeued_once_though_the_script_would_end_well(site, has_watchdog):
    crasher = (
        "import pynvml as n, time; n.nvmlInit(); print('begun', flush=True)\n"
        "while True: n.nvmlDeviceGetPowerUsage(n.nvmlDeviceGetHandleByIndex(0)); time.sleep(0.01)"
    )
    (site.folder / "crasher.py").write_text(crasher)
    if not has_watchdog:
        site.cli("lab", "kill", "watchdog")
    job = start(site, f"slurm-power run -- srun {sys.executable} crasher.py; echo went on", "--gres=gpu:4")
    site.wait_output(job, "begun")
    site.cli("lab", "fault", site.status(job).nodes[0], "xid79", "--gpu", 0)
    site.wait_state(job, "RUNNING" if has_watchdog else "PENDING", attempt=1)
    assert "went on" not in site.output(job)
    if not has_watchdog:
        assert "is broken; requeueing it, to start in two minutes or later" in site.output(job)
        assert [run.ending for run in summaries(site, job)] == ["node_fault"]


def test_a_job_that_is_cancelled_while_it_saves_stays_cancelled(site):
    (site.folder / "canceller.sh").write_text("trap 'scancel $SLURM_JOB_ID; exit' USR1\nwhile :; do sleep 0.1; done\n")
    job = start(site, "exec slurm-power run --signal USR1 --margin 57s -- bash canceller.sh", "--time=1")
    site.wait_state(job, "CANCELLED", attempt=0)
    assert "requeueing" not in site.output(job)


def test_a_job_that_outlives_its_users_sigterm_is_not_requeued_however_much_later(site):
    wrapper = "import slurm_power.job.ending as f, slurm_power.cli.main as m; f._SIGNAL_LASTS_S = 0; m.main()"
    program = "import api, os, signal; signal.signal(15, lambda *_: 0); api.step(1); "
    program += "os.system('exec scancel --batch --signal=TERM $SLURM_JOB_ID'); import time; time.sleep(600)"
    (site.folder / "deaf.py").write_text(program)
    job = start(site, f"exec {sys.executable} -c '{wrapper}' run --hang-after 5s {sys.executable} -S deaf.py")
    site.wait_state(job, "FAILED", attempt=0)
    assert "no requeue: it has been sent SIGTERM" in site.output(job)


def probes(site, job):
    """The number of the job's latest step, which shows for as long as that runs."""
    steps = site.run("squeue", "--steps", "--noheader", "--format=%i")
    return max(map(int, re.findall(rf"(?m)^{job}(?:\+0)?\.(\d+)", steps)), default=0)


def test_a_job_that_its_user_has_paused_does_not_hang(site):
    job = start(site, f"slurm-power run --hang-after 4s -- srun {STEPPER}", *TWO_NODES)
    site.wait_output(job, "began attempt 0")
    site.run("scancel", "--signal=STOP", str(job))
    site.until("several looks", lambda: probes(site, job) > 4)
    site.run("scancel", "--signal=CONT", str(job))
    tell(site, job, 0, "finish")
    site.wait_state(job, "COMPLETED", attempt=0)
    assert "no progress" not in site.output(job)


def test_a_hang_in_a_heterogeneous_job_is_seen_on_every_component(site):
    script = f"slurm-power run --hang-after 3s --max-restarts 0 -- srun {STEPPER} : {STEPPER}"
    site.wait_state(start(site, "true"), "COMPLETED")  # It puts the stepper in place.
    (site.folder / "mixed.sh").write_text(
        f"#!/bin/sh\nmkdir state-$SLURM_JOB_ID; printf hang > state-$SLURM_JOB_ID/do-0\n{script}\n"
    )
    for node in ("n2", "n3"):  # Only the second task's GPU works.
        GpuBoard(site.lab.node_dir(node)).load([1], 600)
    job = site.submit(
        "-wn1", ":", "-wn[2-3]", "--ntasks-per-node=2", "-n4", "--gpus-per-task=1", str(site.folder / "mixed.sh")
    )
    site.wait_state(job, "RUNNING", timeout_s=120)
    site.until("several looks", lambda: probes(site, job) > 6)
    assert "no progress" not in site.output(job)
    for node in ("n2", "n3"):
        GpuBoard(site.lab.node_dir(node)).load([1], 0)
    site.wait_state(job, "FAILED", attempt=0)
    stacks = [path.read_text() for path in site.folder.glob(f".slurm-power/job-{job}/stacks-0-*/*")]
    assert sum("in stuck_in_a_collective" in text for text in stacks) == 1
    assert len(stacks) >= 2


@pytest.mark.parametrize(
    ("other", "state"), [("exec sleep 600", "FAILED"), ("sleep 1", "COMPLETED"), ("kill -9 $WRAPPER", "FAILED")]
)
def test_the_hang_watch_lasts_as_long_as_any_task(site, other, state):
    first = f"{sys.executable} -Sc 'import api; api.step(1)'"
    (site.folder / "uneven.sh").write_text(f'if [ "$SLURM_PROCID" = 0 ]; then {first}; else {other}; fi')
    job = start(site, "srun sh -c 'WRAPPER=$$ exec slurm-power run --hang-after 4s -- sh uneven.sh'", *TWO_NODES)
    site.wait_state(job, state, attempt=0)
    assert ("was stuck after a task had ended" in site.output(job)) == ("600" in other)


def test_the_next_wrapper_removes_a_cancelled_jobs_folder_but_not_a_waiting_ones(site):
    jobs = cancelled, waiting = [start(site, f"slurm-power run -- srun {STEPPER}") for _ in range(2)]
    for job in jobs:
        site.wait_output(job, "began attempt 0")
    site.cancel(cancelled)
    site.run("scontrol", "requeuehold", str(waiting))
    site.wait_state(waiting, "PENDING", attempt=1)
    for path in site.folder.glob(".slurm-power/job-*/*/run.json"):
        os.utime(path, (time.time() - 100,) * 2)
    site.wait_output(start(site, f"slurm-power run -- {STEPPER}"), "began attempt 0")
    site.until("the sweep", lambda: not (site.folder / f".slurm-power/job-{cancelled}").exists())
    assert (site.folder / f".slurm-power/job-{waiting}").exists()


def test_the_guides_trap_resubmits_a_job_that_ends_but_not_one_that_is_requeued(site):
    guide = (Path(__file__).parents[3] / "docs/jobs.md").read_text()
    (recipe,) = re.findall(r"(?s)```sh\n(#!/bin/bash\nrestarts.*?)```", guide)
    (site.folder / "chain.sh").write_text(recipe.replace("python train.py", "sh -c 'echo begun; sleep 600'"))

    def chain():
        return site.run("squeue", "--noheader", "--states=all", "--name=chain.sh", "--format=%i").split()

    job = site.submit(str(site.folder / "chain.sh"))
    site.wait_output(job, "begun")
    site.run("scontrol", "requeue", str(job))
    site.wait_state(job, "PENDING", attempt=1)
    assert chain() == [str(job)]
    site.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    site.until("the restart", lambda: site.output(job).count("begun") == 2)
    site.run("scancel", "--batch", "--signal=TERM", str(job))
    site.until("the next job", lambda: len(chain()) == 2)
    site.run("scancel", "--full", "--signal=KILL", "--name=chain.sh")


def test_a_wrapper_inside_another_leaves_all_to_that(site):
    job = start(site, f"slurm-power run --checkpoint-every 1s -- srun slurm-power run -- {STEPPER}", *TWO_NODES)
    site.wait_output(job, "rank 1 saved")
    site.run("scancel", f"{job}.0")
    site.wait_state(job, "FAILED", attempt=0)
    assert site.output(job).count("no restarts") == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_an_ordinary_user_needs_no_root(site):
    nobody = {"user": 65534, "group": 65534, "extra_groups": [], "env": site.environment, "cwd": site.folder}
    if subprocess.run(["sh", "-c", "slurm-power -V"], capture_output=True, **nobody).returncode:
        pytest.skip("this Python is not for other users")
    site.wait_state(start(site, "true"), "COMPLETED")  # It puts the stepper in place.
    script = (
        "mkdir -p state-$SLURM_JOB_ID; cd state-$SLURM_JOB_ID; printf hang > do-0; printf finish > do-1; cd ..; "
        f"slurm-power run --dir nobodys --hang-after 2s -- srun {STEPPER}"
    )
    job = int(subprocess.check_output(["sbatch", "--parsable", *TWO_NODES, "--wrap", script], **nobody))
    site.wait_state(job, "COMPLETED", attempt=1)
    assert [run.ending for run in summaries(site, job)] == ["hang", "finished"]
    assert "in stuck_in_a_collective" in "".join(p.read_text() for p in site.folder.glob("nobodys/*/stacks-*/*"))
