"""Running jobs that hold no claim are picked up, with their own options."""

import shutil

import pytest

from tests.cluster.hooks import no_hook
from tests.cluster.site import TRAIN

SPEC = {"nodes": 2, "first_job_id": 520_000}


def wait_claimed(site, job, cap_w, tier):
    def is_recorded():
        report = site.attempt("slurm-power", "job", str(job)).stdout
        return f"cap {cap_w} W per GPU, tier {tier}" in report

    site.until(f"the record of job {job}", is_recorded)


@pytest.mark.parametrize("has_agent", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_jobs_that_began_under_off_are_capped_and_recorded_with_no_further_step(site, has_agent):
    site.set_mode("off")
    if not has_agent:
        site.cli("lab", "kill", "agent:n1")
    job = site.start(
        "-wn1", "--gres=gpu:2", "--gpu-power=450W", "--power-tier=flexible", script="exec env -i sleep 600"
    )
    site.run("salloc", "--no-shell", "-wn1", "--gres=gpu:1", "--gpu-power=300W")
    site.cancel(site.start("-wn1", "--gres=gpu:1", "--gpu-power=200W"))
    assert site.limits_w("n1") == [700] * 4
    site.set_mode("enforce")
    if not has_agent:
        site.cli("lab", "start", "agent:n1")
    site.wait_limits("n1", [450, 450, 300, 700])
    wait_claimed(site, job, 450, "flexible")
    assert not site.new_events("missed_prolog")


def test_a_step_announces_its_job_and_is_believed_only_for_options_within_the_bounds(site):
    site.add_config('[[caps.rule]]\naccount = "small"\nmax = "400W"\nmax_tier = "normal"\n')
    forged = "SLURM_JOB_ACCOUNT=big SLURM_JOB_GPUS=0,1,2,3 SLURMD_NODENAME=n1 srun"
    with no_hook(site, "prolog"):
        own = site.start("-N2", "--gres=gpu:1", "--gpu-power=250W", script=f"{forged} --gpu-power=700W sleep 600")
        site.until("its own cap", lambda: site.limits_w() == [250, 700, 700, 700] * 2)
        script = f"{forged} --gpu-power=700W --power-tier=critical sleep 600"
        greedy = site.start("-N2", "--gres=gpu:1", "--account=small", script=script)
        site.until("the site's bound", lambda: site.limits_w() == [250, 400, 700, 700] * 2)
    wait_claimed(site, greedy, 400, "normal")
    site.wait_event("missed_prolog", job_id=own, node="n2")
    site.run("scancel", str(own), str(greedy))
    site.until("no file", lambda: not list((site.lab.run_dir / "slurm-power/node").glob("*/announced/*")))


def test_a_job_from_before_the_hooks_and_the_plugin_is_found_when_the_agent_starts(site):
    site.cli("lab", "kill", "agent:n1")
    shutil.rmtree(site.lab.run_dir / "slurm-power/node/n1/announced")
    with no_hook(site, "prolog"):
        job = site.start("-wn1", "--gres=gpu:2", "--gpu-power=350W", "--power-tier=flexible")
        site.start("-wn1")
    site.cli("lab", "start", "agent:n1")
    site.wait_limits("n1", [350, 350, 700, 700])
    wait_claimed(site, job, 350, "flexible")
    assert not site.new_events("missed_prolog")


@pytest.mark.slow
def test_a_job_that_began_under_off_is_dimmed_and_moved_like_any_other(site):
    site.set_mode("off")
    job = site.start("--gres=gpu:4", "--gpu-power=450W", script=f"{TRAIN} --steps 99999")
    (node,) = site.status(job).nodes
    site.set_mode("enforce")
    site.wait_limits(node, [450] * 4)
    site.cli("curtail", {"n1": "rpp1", "n2": "rpp2"}[node], "--to", "1600W", "--for", "1h")
    site.until("dimmerd to be named", lambda: site.json("job", job)["dimmed_s"] > 5)
    assert not site.new_events("over_budget")
    site.cli("lab", "fault", node, "xid48")
    site.wait_state(job, "RUNNING", attempt=1)
    assert node not in site.status(job).nodes
