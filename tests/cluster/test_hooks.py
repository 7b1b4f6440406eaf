"""Per-job caps alone, with no power tree: each case runs with the agent and without it."""

import json
import time

import pytest

from slurm_power.lab.cluster import ask_service_manager
from tests.cluster.hooks import no_hook
from tests.cluster.site import TRAIN

SPEC = {"has_tree": False, "gres_layouts": ("pci", "minor", "shard", "mig")}
FREE = [700] * 4


@pytest.fixture(params=["agent", "no agent"])
def either(site, request):
    if request.param == "no agent":
        for node in site.lab.spec.node_names:
            ask_service_manager(site.lab, "kill", f"agent:{node}")
    return site


def test_two_jobs_on_one_node_keep_their_own_caps(either):
    first = either.start("-wn1", "--gres=gpu:1", "--gpu-power=250W")
    either.start("-wn1", "--gres=gpu:2", "--gpu-power=450W")
    assert either.limits_w("n1") == [250, 450, 450, 700]
    either.cancel(first)
    assert either.limits_w("n1") == [700, 450, 450, 700]


def test_a_cpu_only_job_touches_no_gpu(either):
    either.start("-wn1", "--gres=gpu:1", "--gpu-power=250W")
    cpu_only = either.start("-wn1", "--gpu-power=300W")
    assert either.limits_w("n1") == [250, 700, 700, 700]
    either.cancel(cpu_only)
    assert either.limits_w("n1") == [250, 700, 700, 700]


def test_the_capped_gpus_are_those_that_work_when_minors_differ_from_pci_order(either):
    job_id = either.start("-wn2", "--gres=gpu:1", "--gpu-power=300W", script=TRAIN)
    either.wait_output(job_id, "step 10")
    gpus = [gpu for gpu in either.json("lab", "gpus")["gpus"] if gpu["node"] == "n2"]
    assert [(g["index"], g["minor"], g["draw_w"]) for g in gpus if g["limit_w"] == 300] == [(2, 0, 300)]


@pytest.mark.parametrize(
    ("node", "request_", "during"), [("n3", "shard:1", [700, 700, 0, 700]), ("n4", "gpu:1", [0, 700, 700, 700])]
)
@pytest.mark.slow
def test_jobs_that_share_a_gpu_get_the_highest_of_their_caps(either, node, request_, during):
    def limits_at(watts):
        return [limit or watts for limit in during]

    low = either.start(f"-w{node}", f"--gres={request_}", "--gpu-power=300W")
    assert either.limits_w(node) == limits_at(300)
    high = either.start(f"-w{node}", f"--gres={request_}", "--gpu-power=500W")
    assert either.limits_w(node) == limits_at(500)
    either.cancel(high)
    assert either.limits_w(node) == limits_at(300)
    either.cancel(low)
    assert either.limits_w(node) == FREE
    report = either.ended_report(low)
    assert {(limit["watts"], limit["source"]) for limit in report["limits"]} == {(300, "flag"), (500, "shared")}
    assert report["energy_is_estimate"]


def test_the_sites_own_limit_comes_back(either):
    either.set_limit_by_hand("n1", 0, 520)
    either.cancel(either.start("-wn1", "--gres=gpu:2", "--gpu-power=300W"))
    assert either.limits_w("n1") == [520, 700, 700, 700]
    either.set_limit_by_hand("n1", 0, 700)


def test_a_requeued_job_is_capped_again_on_its_new_node(either):
    job_id = either.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
    either.run("scontrol", "requeue", str(job_id))
    either.wait_state(job_id, "PENDING", attempt=1)
    assert either.limits_w("n1") == FREE
    revoked_at = int(time.time())
    either.until("a later second for the new credential", lambda: time.time() >= revoked_at + 2)
    either.run("scontrol", "update", f"JobId={job_id}", "ReqNodeList=n2", "StartTime=now")
    either.until("the second run", lambda: either.output(job_id).count("begun") == 2)
    assert either.limits_w("n1", "n2") == [*FREE, 700, 700, 300, 700]
    either.cancel(job_id)
    assert [attempt["nodes"] for attempt in either.ended_report(job_id)["attempts"]] == [["n1"], ["n2"]]


@pytest.mark.slow
def test_energy_matches_the_hardwares_own_counters(either):
    script = f"slurm-power lab gpus --json; {TRAIN} --steps 30; slurm-power lab gpus --json"
    job_id = either.submit("-wn1", "--gres=gpu:2", "--gpu-power=400W", "--wrap", script)
    either.wait_state(job_id, "COMPLETED")
    lines = [json.loads(line) for line in either.output(job_id).splitlines() if line.startswith("{")]
    before_j, after_j = (sum(gpu["energy_j"] for gpu in line["gpus"][:2]) for line in lines)
    report = either.ended_report(job_id)
    assert after_j - before_j > 2 * 400 * 3
    assert after_j - before_j <= report["energy_j"] <= 2 * 400 * (report["attempts"][0]["seconds"] + 0.1)
    assert (report["cap_w"], report["dimmed_s"], report["energy_is_estimate"]) == (400, 0, False)


@pytest.mark.parametrize("kind", ["uncappable", "ignores-cap"])
def test_a_gpu_that_takes_no_cap_costs_neither_the_job_nor_the_node(either, kind):
    either.cli("lab", "fault", "n1", kind, "--gpu", 1)
    job_id = either.start("-wn1", "--gres=gpu:2", "--gpu-power=300W")
    assert either.limits_w("n1") == [300, 700, 700, 700]
    assert "gpu1 did not take 300 W" in either.wait_event("cap_failed", job_id=job_id)["summary"]
    either.cancel(job_id)
    assert either.ended_report(job_id)["limits"][0]["source"] == "uncapped"
    assert len(either.new_events("cap_failed")) == 1
    assert not either.node("n1").is_drained


@pytest.mark.slow
@pytest.mark.parametrize(
    # A hook starts NVML anew, so it cannot tell a hang from a slow start.
    ("either", "told"),
    [("agent", "gave no answer in 3 s"), ("no agent", "has not started in 4.5 s")],
    indirect=["either"],
)
def test_a_hung_nvml_call_costs_neither_the_job_nor_the_node(either, told):
    either.cli("lab", "fault", "n1", "nvml-hang")
    job_id = either.submit("-wn1", "--gres=gpu:1", "--gpu-power=300W", "--wrap", "true")
    either.wait_state(job_id, "COMPLETED")
    assert not either.node("n1").is_drained
    either.cli("lab", "repair", "n1")
    either.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
    either.wait_limits("n1", [300, 700, 700, 700])
    if "agent:n1" not in ask_service_manager(either.lab, "list"):
        either.cli("lab", "start", "agent:n1")  # It sends what a hook could not in its 0.3 s.
    assert told in either.wait_event("nvml_unavailable", node="n1")["summary"]
    assert not either.node("n1").is_drained


def test_a_broken_config_leaves_no_gpu_capped(either):
    job_id = either.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
    either.lab.config_path.write_text("mode = enforce")
    either.cancel(job_id)
    assert either.limits_w("n1") == FREE


def test_a_job_with_only_shards_is_picked_up_with_no_prolog(site):
    with no_hook(site, "prolog"):
        site.start("-wn3", "--gres=gpu:1", "--gpu-power=500W")
        site.start("-wn3", "--gres=shard:1", "--gpu-power=300W")
        site.wait_limits("n3", [700, 700, 500, 300])
