"""Our updates leave a job's shape alone, and get through, whichever way its tasks were asked for."""

import pytest

from slurm_power.slurm.records import boosted

pytestmark = pytest.mark.slow
SPEC = {"nodes": 3, "has_tree": False, "first_job_id": 540_000}
WATCHDOG = "max_drains = 100\nmax_strikes = 100"
REQUESTS = {"-n8 --ntasks-per-gpu=1": 8, "-N2 -n5 --ntasks-per-node=4 --gres=gpu:4": 5, "-n64 --gres=gpu:4": 64}


@pytest.mark.parametrize("array", [(), ("--array=1-2",)])
def test_a_site_factor_leaves_a_job_its_tasks(site, array):
    site.cli("lab", "kill", "prioritizer")
    site.start("-N3", "--gres=gpu:4")
    wanted = {site.submit(*words.split(), *array, "--wrap", "true"): tasks for words, tasks in REQUESTS.items()}
    site.until("all to be eligible", lambda: site.slurm.site_factors().keys() == wanted.keys())
    before = {str(job): factor for job, factor in site.slurm.site_factors().items()}
    assert site.slurm.set_site_factors(dict.fromkeys(before, 7), before) == dict.fromkeys(wanted, 7)
    assert {job.id.raw: job.launched_tasks for job in site.slurm.job_requests() if job.state == "PENDING"} == wanted


@pytest.mark.parametrize(("words", "tasks"), REQUESTS.items())
def test_a_restarted_job_has_its_favours_and_then_its_tasks(site, words, tasks):
    job = site.start(*words.split(), script="echo run ${SLURM_RESTART_COUNT:-0} has $SLURM_NTASKS.; sleep 600")
    bad, _ = site.status(job).nodes
    blocker = site.start("--gres=gpu:4")
    site.cli("lab", "fault", bad, "xid79")
    site.until("its favours", lambda: (now := site.slurm.job_detail(job)).nice == boosted(0) and now.reservation)
    site.cancel(blocker)
    assert f"run 1 has {tasks}." in site.wait_output(job, "run 1 has")
    site.until("their end", lambda: (now := site.slurm.job_detail(job)).nice == 0 and not now.reservation)
