"""A job that comes back to a node that was DOWN when its last run ended gets its prolog there."""

import signal
from contextlib import contextmanager
from unittest import mock

import pytest

from slurm_power.agent.health.missed_jobs import MissedJobs
from slurm_power.config.load import load_config
from slurm_power.lab import services
from slurm_power.slurm import slurmd
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError
from tests.cluster.hooks import hook_beginning_with, logging_hook

SPEC = {"has_tree": False, "nodes": 1, "first_job_id": 510_000}
SCRIPT = "echo run ${SLURM_RESTART_COUNT:-0} at $SLURM_POWER_CAP_W W; sleep 600"


@pytest.fixture
def hooks(site):
    """What the site's own lines in the hooks have seen. With no watchdog, a test decides when the node is DOWN."""
    site.cli("lab", "kill", "watchdog")
    log = site.folder / "hooks.log"
    log.write_text("")
    with logging_hook(site, "prolog", log), logging_hook(site, "epilog", log):
        yield lambda job: [line.split()[0] for line in log.read_text().splitlines() if line.endswith(f" {job}")]


def start(site):
    job = site.start("--gres=gpu:2", "--gpu-power=300W", script=f"srun true; {SCRIPT}")  # A step saves slurmd's state.
    site.wait_output(job, "run 0 at 300 W")
    return job


def mark_down(site, job, fault):
    site.cli("lab", "fault", "n1", fault)
    site.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    site.run("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=test")
    site.wait_state(job, "PENDING", attempt=1)
    site.wait_replies()  # slurmctld tries for 10 s to tell a node that is DOWN of the job's end.


def cut_off_and_return(site, job, *, are_steps_lost=True):
    mark_down(site, job, "cable-cut")
    if are_steps_lost:
        services.send_signal(services.with_descendants(services.job_steps(site.lab, ["n1"])), signal.SIGKILL)
    site.cli("lab", "repair", "n1")


def resume(site, job):
    site.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    site.run("scontrol", "update", "NodeName=n1", "State=RESUME")


def resume_before_the_abort(site, job):
    """The partition is down, so that the job does not start before the agent's first look."""
    cut_off_and_return(site, job)
    site.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    resume(site, job)


def missed_jobs(site, tmp_path):
    config = load_config(site.lab.config_path)
    return MissedJobs("n1", lambda: config, tmp_path)


def assert_restarted_with_its_prolog(site, hooks, job):
    assert "run 1 at 300 W" in site.wait_output(job, "run 1")
    assert hooks(job) == ["prolog", "epilog", "prolog"]


def wait_until_cleared(site, missed, job):
    site.until("slurmd to hear of the job's end", lambda: missed.clear([job]) == (job,))


@pytest.mark.slow
def test_after_a_boot_even_if_an_admin_resumes_the_node_before_it_is_up(site, hooks):
    job = start(site)
    mark_down(site, job, "power-loss")
    resume(site, job)
    site.cli("lab", "repair", "n1")
    assert "run 1 at 300 W" in site.wait_output(job, "run 1")
    assert hooks(job) == ["prolog", "prolog"]


@pytest.mark.slow
@pytest.mark.parametrize("are_steps_lost", [True, False])
def test_with_the_same_slurmd_still_running(site, hooks, tmp_path, are_steps_lost):
    job, missed = start(site), missed_jobs(site, tmp_path)
    cut_off_and_return(site, job, are_steps_lost=are_steps_lost)
    assert hooks(job) == ["prolog"]
    wait_until_cleared(site, missed, job)
    assert (hooks(job), services.job_steps(site.lab, ["n1"])) == (["prolog", "epilog"], [])
    resume(site, job)
    assert_restarted_with_its_prolog(site, hooks, job)
    assert not list(missed.learn_settings().spool_dir.glob("*.4294967280"))


def let_slurm_abort(site):
    """slurmd registers now, as it would at slurmctld's next ping."""
    slurmd.find_process(load_config(site.lab.config_path).slurm.client(), "n1").send_signal(signal.SIGHUP)
    site.until("Slurm to abort the old run", lambda: not services.job_steps(site.lab, ["n1"]))


def return_with_the_old_run_alive(site, job):
    site.cli("lab", "kill", "agent:n1")  # It would kill that run.
    cut_off_and_return(site, job, are_steps_lost=False)


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [True, False])
def test_an_old_run_that_is_slow_to_end_gets_one_epilog(site, hooks, tmp_path, is_killed):
    job, missed = start(site), missed_jobs(site, tmp_path)
    return_with_the_old_run_alive(site, job)
    assert missed.clear([job]) == ()
    if is_killed:
        services.send_signal(services.with_descendants(services.job_steps(site.lab, ["n1"])), signal.SIGKILL)
    wait_until_cleared(site, missed, job)
    assert (hooks(job), services.job_steps(site.lab, ["n1"])) == (["prolog", "epilog"], [])


@pytest.mark.slow
@pytest.mark.parametrize("epilog_s", [0, 6])
def test_an_old_run_that_slurm_aborts_by_itself_gets_one_epilog(site, hooks, tmp_path, epilog_s):
    job, missed = start(site), missed_jobs(site, tmp_path)
    with hook_beginning_with(site, "epilog", f"sleep {epilog_s}"):
        return_with_the_old_run_alive(site, job)
        let_slurm_abort(site)
        wait_until_cleared(site, missed, job)
    assert hooks(job) == ["prolog", "epilog"]
    resume(site, job)
    assert_restarted_with_its_prolog(site, hooks, job)


@pytest.mark.slow
def test_an_epilog_that_exits_before_it_calls_ours_runs_once(site, hooks, tmp_path, request):
    job, missed = start(site), missed_jobs(site, tmp_path)
    if missed.learn_settings().tells_runs_apart:
        reason = "nothing tells the agent that this epilog has run, so its stand-in step gets a second one"
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    with hook_beginning_with(site, "epilog", f"echo epilog $SLURM_JOB_ID >> {site.folder / 'hooks.log'}; exit 0"):
        return_with_the_old_run_alive(site, job)
        wait_until_cleared(site, missed, job)
    assert hooks(job) == ["prolog", "epilog"]


@pytest.mark.slow
def test_a_job_waits_for_its_abort_on_a_node_that_is_in_service_already(site, hooks, tmp_path):
    job, missed = start(site), missed_jobs(site, tmp_path)
    resume_before_the_abort(site, job)
    missed.clear([job])
    site.run("scontrol", "update", "PartitionName=gpu", "State=UP")
    wait_until_cleared(site, missed, job)
    assert site.status(job).state == "PENDING"
    assert "run 1 at 300 W" in site.wait_output(job, "run 1")


def clear_on_a_busy_cluster(site, missed, jobs):
    def is_cleared():
        site.run("scontrol", "update", "PartitionName=gpu", "State=UP")  # It starts the scheduler.
        return missed.clear(jobs) == tuple(jobs)

    site.until("slurmd to hear of the jobs' ends", is_cleared)


@contextmanager
def a_failed_first_abort(site, missed, job):
    with mock.patch.object(slurmd.StandInSteps, "listening") as first_try:  # as if a real step had ended just too soon
        assert (missed.clear([job]), first_try.call_count) == ((), 1)
    yield


@contextmanager
def a_slow_epilog(site, missed, job):
    with hook_beginning_with(site, "epilog", "sleep 28"):  # longer than one postponement
        missed.clear([job])
        yield


@pytest.mark.slow
@pytest.mark.parametrize("delay", [a_failed_first_abort, a_slow_epilog])
def test_a_job_is_put_off_until_its_abort_is_over(site, hooks, tmp_path, delay):
    job, missed = start(site), missed_jobs(site, tmp_path)
    resume_before_the_abort(site, job)
    with delay(site, missed, job):
        clear_on_a_busy_cluster(site, missed, [job])
    assert_restarted_with_its_prolog(site, hooks, job)


@pytest.mark.slow
def test_a_job_that_cannot_be_put_off_still_gets_its_abort(site, hooks, tmp_path, mocker, caplog):
    job, missed = start(site), missed_jobs(site, tmp_path)
    resume_before_the_abort(site, job)
    mocker.patch.object(Slurm, "update_job", side_effect=SlurmError("refused by the site's filter"))
    wait_until_cleared(site, missed, job)
    assert f"could not put off job {job}" in caplog.text
    site.run("scontrol", "update", "PartitionName=gpu", "State=UP")
    assert_restarted_with_its_prolog(site, hooks, job)


@pytest.mark.slow
def test_a_job_whose_abort_never_comes_is_not_put_off_for_ever(site, hooks, tmp_path, mocker, caplog):
    job, missed = start(site), missed_jobs(site, tmp_path)
    resume_before_the_abort(site, job)
    mocker.patch.object(slurmd.StandInSteps, "listening")  # With no step to report, slurmd gets no abort.
    mocker.patch("slurm_power.agent.health.missed_jobs._MAX_POSTPONEMENTS", 1)
    assert missed.clear([job]) == ()
    clear_on_a_busy_cluster(site, missed, [job])
    assert f"slurmd still holds job {job}'s old run" in caplog.text
    # As without the agent, some releases run it, and others refuse its launch and requeue it.
    site.until("Slurm to launch the job", lambda: "run 1" in site.output(job) or site.status(job).attempt > 1)


@pytest.mark.slow
def test_a_job_is_put_off_while_another_ones_epilog_is_slow(site, hooks, tmp_path):
    slow = start(site)
    lost, missed = start(site), missed_jobs(site, tmp_path)
    return_with_the_old_run_alive(site, lost)
    steps = [step for step in services.job_steps(site.lab, ["n1"]) if str(lost) in " ".join(step.cmdline())]
    services.send_signal(services.with_descendants(steps), signal.SIGKILL)
    with hook_beginning_with(site, "epilog", f"[ $SLURM_JOB_ID = {lost} ] || sleep 10"):
        let_slurm_abort(site)
        site.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
        resume(site, lost)
        missed.clear([slow, lost])
        clear_on_a_busy_cluster(site, missed, [slow, lost])
    assert "run 1 at 300 W" in site.wait_output(lost, "run 1")
    assert (hooks(slow), hooks(lost)) == (["prolog", "epilog"], ["prolog", "epilog", "prolog"])


def test_a_job_that_runs_on_the_node_is_left_alone_while_another_is_aborted(site, hooks, tmp_path):
    running, missed = start(site), missed_jobs(site, tmp_path)
    forgotten = running + 1000
    site.until("both to be cleared", lambda: missed.clear([running, forgotten]) == (running, forgotten))
    assert (hooks(running), hooks(forgotten)) == (["prolog"], ["epilog"])
    assert (site.status(running).state, site.status(running).attempt) == ("RUNNING", 0)
    site.run("srun", f"--jobid={running}", "--overlap", "true")


def test_slurmds_state_is_kept_if_the_agent_first_starts_beside_running_jobs(site, tmp_path):
    start(site)
    state = missed_jobs(site, tmp_path).learn_settings().spool_dir / "cred_state"
    missed_jobs(site, tmp_path).clear_at_boot(may_act=True)
    assert state.exists()
