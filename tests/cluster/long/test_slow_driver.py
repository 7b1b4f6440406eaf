"""A real driver's delays at their full length, with the checks' default times."""

import re
import time

from slurm_power.lab.cluster import wait_for
from slurm_power.lab.gpu_board import GpuBoard

SPEC = {"nodes": 2}


def use_default_times(site):
    text, count = re.subn(r"\[checks\.timing\]\n(\w+ = \d+\n)+", "", site.lab.config_path.read_text())
    assert count == 1
    site.configure(text)


def test_a_stall_of_twelve_minutes_under_a_healthy_job_drains_nothing(site):
    use_default_times(site)
    job_id = site.start("-N2", "--gres=gpu:4", "--gpu-power=400W", script="srun slurm-power lab train --steps 100000")
    site.cli("lab", "fault", "n1", "nvml-busy")
    with GpuBoard(site.lab.node_dir("n1")).edit() as state:
        until_ns = state.busy_until_ns
    site.wait_event("nvml_unavailable", node="n1")
    wait_for("the stall to end", lambda: site.node("n1").is_drained or time.monotonic_ns() > until_ns, 800, every_s=5)
    assert (site.status(job_id).state, site.status(job_id).attempt) == ("RUNNING", 0)
    site.cancel(job_id)
    site.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
    site.wait_limits("n1", [300, 700, 700, 700])
    assert not site.node("n1").is_drained
    assert site.new_events("drain") == site.new_events("lease_expired") == []


def test_a_node_whose_nvml_takes_25_s_to_start_gets_its_caps(site):
    use_default_times(site)
    site.cli("lab", "fault", "n1", "slow-start")
    site.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
    site.wait_limits("n1", [300, 700, 700, 700])
    assert site.new_events("drain") == []
