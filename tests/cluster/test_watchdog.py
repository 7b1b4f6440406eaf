import re

import pytest

from slurm_power.config.load import load_config
from tests.cluster.site import TRAIN

WATCHDOG = "max_drains = 100"


def test_a_job_resumes_from_its_checkpoint_on_other_nodes(site):
    job_id = site.start("-N2", "--gres=gpu:4", "--gpu-power=500W", script=TRAIN)
    site.wait_output(job_id, "step 20:")
    site.cli("lab", "fault", "n1", "xid79", "--gpu", 3)

    # Slurm's own requeue delay is longer than this wait's deadline.
    again = site.wait_state(job_id, "RUNNING", attempt=1)
    drain = site.wait_event("drain", node="n1")
    assert site.node("n1").reason == f"pwr:xid79 gpu3 off the bus; reboot; event {drain['event']}"
    assert "GPU has fallen off the bus" in drain["details"]["evidence"]
    assert "n1" not in again.nodes
    resumed = re.search(r"resumed from checkpoint at step (\d+)", site.wait_output(job_id, "resumed"))
    assert int(resumed[1]) >= 20
    assert site.limits_w(*again.nodes) == [500] * 8

    site.wait_event("restart", job_id=job_id)
    assert [event["kind"] for event in site.new_events(event=drain["event"])] == ["drain", "requeue", "restart"]
    first, second = site.json("job", job_id)["attempts"]
    assert (first["nodes"], first["cause"], first["event"]) == (["n1", "n2"], "xid79", drain["event"])
    assert (second["nodes"], second["cause"]) == (list(again.nodes), None)

    site.cli("lab", "repair", "n1")
    site.wait_event("undrain", node="n1")
    assert (site.node("n1").is_drained, site.node("n1").reason) == (False, "")


def test_an_application_fault_leaves_only_an_event(site):
    job_id = site.start("-wn1", "--gres=gpu:1")
    site.cli("lab", "fault", "n1", "xid13")
    site.cli("lab", "log", "n1", 'audit: name="1 NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus."')
    site.cli("lab", "log", "n1", "NVRM: Xid (PCI:0000:18:00): 31, pid=1, name=a, MMU Fault")
    site.until("both events", lambda: len(site.new_events("fault", job_id=job_id)) == 2)
    assert {event["kind"] for event in site.new_events(node="n1")} == {"fault"}
    assert not site.node("n1").is_drained
    assert (site.status(job_id).state, site.status(job_id).attempt) == ("RUNNING", 0)


def test_a_fault_of_one_gpu_moves_only_the_array_task_on_it(site):
    site.run("scontrol", "update", "NodeName=n[3-4]", "State=DRAIN", "Reason=test")
    array = site.submit("--array=1-2", "--gres=gpu:1", "--wrap", "sleep 600")
    last, first = array, array + 1  # The last task keeps the array's own id.
    node = site.wait_state(last, "RUNNING").nodes[0]
    site.until("the last task's claim", lambda: site.attempt("slurm-power", "job", f"{array}_2").returncode == 0)
    site.cli("lab", "fault", node, "xid48", "--gpu", int(site.status(first).nodes == (node,)))
    assert site.wait_state(last, "RUNNING", attempt=1).nodes != (node,)
    assert (site.status(first).state, site.status(first).attempt) == ("RUNNING", 0)
    assert site.node(node).reason.startswith("pwr:xid48")


def test_a_requeued_task_is_seen_among_its_arrays_waiting_ones(site):
    array = site.submit("--array=0-5%1", "--gres=gpu:1", "--wrap", "sleep 600")
    task = site.until("a task", lambda: [job for job in site.slurm.jobs().values() if job.state == "RUNNING"])[0]
    site.slurm.requeue(task)
    site.wait_state(task.id.raw, "PENDING", attempt=1)
    assert str(site.slurm.jobs()[task.id.raw].id) == f"{array}_0"


def test_nvml_alone_finds_a_lost_gpu(site):
    job_id = site.start("--gres=gpu:1")
    node = site.status(job_id).nodes[0]
    site.cli("lab", "fault", node, "gpu-lost")
    site.wait_state(job_id, "RUNNING", attempt=1)
    assert site.node(node).reason.startswith("pwr:gpu-lost gpu0 off the bus")


def test_a_retired_row_drains_but_lets_the_job_finish(site):
    job_id = site.start("-wn1", "--gres=gpu:1")
    site.cli("lab", "fault", "n1", "xid63")
    site.wait_event("drain", node="n1")
    assert (site.status(job_id).state, site.status(job_id).attempt) == ("RUNNING", 0)


def test_an_admins_reason_stays_but_the_job_still_moves(site):
    job_id = site.start("--gres=gpu:1")
    node = site.status(job_id).nodes[0]
    site.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=fan swap")
    site.cli("lab", "fault", node, "xid79")
    site.wait_state(job_id, "RUNNING", attempt=1)
    assert site.node(node).reason == "fan swap"


def test_a_no_requeue_job_is_left_alone_with_an_event(site):
    job_id = site.start("-wn1", "--no-requeue", "--gres=gpu:1")
    site.cli("lab", "fault", "n1", "xid79")
    assert "--no-requeue" in site.wait_event("not_requeued", job_id=job_id)["summary"]
    assert site.status(job_id).state == "RUNNING"


@pytest.mark.parametrize("name", ["watchdog", "slurmctld", "agent:{node}"])
def test_a_fault_is_handled_once_a_dead_daemon_is_back(site, name):
    job_id = site.start("--gres=gpu:1")
    (node,) = site.status(job_id).nodes
    name = name.format(node=node)
    if name == "slurmctld":
        site.kill_slurmctld(job_id)
    site.cli("lab", "kill", name)
    site.cli("lab", "fault", node, "xid79")
    site.cli("lab", "start", name)
    site.wait_event("restart", job_id=job_id)
    assert site.status(job_id).attempt == 1
    assert site.node(node).reason.startswith("pwr:xid79")


def test_observe_mode_only_says_what_enforce_mode_then_does(site):
    site.set_mode("observe")
    job_id = site.start("-wn4", "--gres=gpu:1")
    site.cli("lab", "fault", "n4", "xid79")
    assert "1 of its jobs requeued" in site.wait_event("would_drain", node="n4")["summary"]
    assert not site.node("n4").is_drained
    assert site.status(job_id).attempt == 0

    site.configure(site.first_config)
    site.wait_event("drain", node="n4")


@pytest.mark.slow
def test_a_job_that_begins_and_fails_on_a_gpu_whose_fault_is_yet_to_be_heard_of_runs_again(site):
    site.cli("lab", "kill", "watchdog")
    site.cli("lab", "log", "n2", "NVRM: Xid (PCI:0000:18:00): 119, pid=1, name=a, Timeout waiting for RPC from GSP!")
    spool = load_config(site.lab.config_path).paths.run / "node/n2/findings"
    site.until("the agent's finding", lambda: any(spool.glob("[0-9]*")))
    script = "while [ ! -e fail-$SLURM_JOB_ID ]; do sleep 0.1; done; exit 1"
    hit, spared = (site.start("-wn2", "--gres=gpu:1", script=script) for _ in range(2))
    for job in (hit, spared):
        (site.folder / f"fail-{job}").touch()
    for job in (hit, spared):
        site.wait_state(job, "FAILED")
    site.cli("lab", "start", "watchdog")
    site.wait_event("requeue", job_id=hit)
    assert (site.status(hit).attempt, site.status(spared).state) == (1, "FAILED")


@pytest.mark.slow
def test_a_node_that_registers_with_too_few_gpus_stays_ours_and_returns_once_it_has_registered_properly(site):
    def restart_slurmd(gres):
        gres_conf.write_text(gres)
        site.cli("lab", "kill", "slurmd:n3")
        site.cli("lab", "start", "slurmd:n3")

    gres_conf = site.lab.etc / "gres.conf"
    whole = gres_conf.read_text()
    site.cli("lab", "fault", "n3", "xid79")
    site.wait_event("drain", node="n3")
    ours = site.node("n3").reason
    try:
        restart_slurmd(re.sub(r"NodeName=n3 .*\n", "", whole, count=1))
        site.until("the refusal", lambda: "INVALID_REG" in site.node("n3").states)
        site.until("our reason", lambda: site.node("n3").reason == ours)
        site.cli("lab", "repair", "n3")
        assert "restart slurmd" in site.wait_event("kept_out", node="n3")["summary"]
        assert "restart slurmd" in site.attempt("slurm-power", "release", "n3").stderr
        site.cli("pause", "watchdog")  # Slurm's reason now stays, and outlasts the refusal.
        restart_slurmd(re.sub(r"NodeName=n3 .*\n", "", whole, count=2))
    finally:
        restart_slurmd(whole)
    site.until("the registration", lambda: "INVALID_REG" not in site.node("n3").states)
    site.cli("unpause")
    assert "after a repair" in site.wait_event("undrain", node="n3")["summary"]
    assert (site.node("n3").is_drained, site.node("n3").reason) == (False, "")
