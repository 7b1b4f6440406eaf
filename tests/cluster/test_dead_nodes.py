"""Nodes that fall silent, and their way back into service."""

import json
import math
import os
import re
import signal
import socket
import tarfile
import time
from contextlib import suppress

import pytest

from slurm_power.config.load import load_config
from slurm_power.lab import cluster, faults
from slurm_power.lab.service_manager import started_file
from slurm_power.slurm.dependencies import dependents
from slurm_power.watchdog.nodes.probes import Fences

SPEC = {"first_job_id": 22_000}
WATCHDOG = "pulse_s = 1\nsilent_s = 3\nmax_drains = 100\nmax_downs = 100"


def binds(holder, port):
    with suppress(OSError):
        holder.bind(("127.0.0.1", port))
        return True
    return False


def wait_heard(site, *nodes):
    site.until("a heartbeat", lambda: all(site.json("node", node)["is_checked"] for node in nodes))


def test_a_frozen_nodes_job_runs_again_once_the_node_is_off_and_that_returns_once_it_boots(site):
    job = site.start("-N2", "--gres=gpu:4", script="srun sh -c 'echo task $SLURMD_NODENAME; sleep 600'")
    bystander = site.start("-wn2", script="srun sleep 600")
    waiting = site.submit("-N3", "--time=5", "--gres=gpu:4", "--wrap", "sleep 600")
    for name in ("n1", "n2"):
        site.wait_output(job, f"task {name}")
    wait_heard(site, "n1")
    site.cli("lab", "fault", "n1", "freeze")
    assert "n1" not in site.wait_state(job, "RUNNING", attempt=1).nodes
    # Its step on n2 would have gone on reporting to n1 for over a minute.
    assert re.findall(r"ended step (\S+),", (site.lab.logs / "agent-n2.log").read_text()) == [f"{job}.0"]
    assert faults.is_off(site.lab, "n1")
    assert site.wait_event("fenced", node="n1")["time"] <= site.wait_event("requeue", job_id=job)["time"]
    assert (site.status(bystander).state, site.status(bystander).attempt) == ("RUNNING", 0)
    node = site.node("n1")
    assert (node.states >= {"DOWN", "DRAIN"}, node.reason.startswith("pwr:dead")) == (True, True)
    assert site.status(waiting).state == "PENDING"
    site.wait_output(job, "restarted because node n1 failed (dead")

    site.cli("lab", "repair", "n1")
    assert "after a repair" in site.wait_event("undrain", node="n1")["summary"]
    assert site.node("n1").reason == ""
    site.cancel(job)
    site.wait_state(waiting, "RUNNING")


def test_a_node_that_has_woken_since_its_verdict_is_not_powered_off(site):
    fences = Fences()
    fences.follow(load_config(site.lab.config_path), ["n1"])
    site.until("the fence's end", fences.has_news)
    assert (fences.states(), faults.is_off(site.lab, "n1")) == ({}, False)


@pytest.mark.slow
@pytest.mark.parametrize("silent_s", [3, 13])  # The node is found dead as its launch times out, or well after.
def test_a_job_that_is_sent_to_a_frozen_node_runs_elsewhere_and_outlives_the_nodes_return(site, silent_s):
    site.configure(site.first_config.replace("silent_s = 3", f"silent_s = {silent_s}"))
    site.cli("release", "n[1-4]")
    wait_heard(site, "n1")
    site.cli("lab", "fault", "n1", "freeze")
    job = site.submit("-N2", "--gres=gpu:4", "--wrap", "srun sh -c 'echo task of $SLURM_RESTART_COUNT.; sleep 600'")
    assert "n1" in site.wait_state(job, "RUNNING").nodes
    site.wait_output(job, "task of")  # Slurm's own delay would outlast the deadline.
    moved = site.status(job).attempt

    site.cli("lab", "repair", "n1")
    site.wait_event("undrain", node="n1")
    assert (site.status(job).state, site.status(job).attempt) == ("RUNNING", moved)
    assert site.run("squeue", "--noheader", f"--jobs={job}", "--format=%y").strip() == "0"


@pytest.mark.slow
def test_jobs_that_ended_after_a_lost_launch_stay_ended_and_their_dependents_wait_for_that(site):
    site.configure(site.first_config.replace("silent_s = 3", "silent_s = 13"))  # so that the launch times out first
    site.cli("release", "n[1-4]")
    wait_heard(site, "n1")
    site.cli("lab", "fault", "n1", "freeze")
    script = "echo begun; until [ -e go-$SLURM_JOB_ID ]; do sleep 0.1; done"
    cancelled, done = jobs = [site.submit("-N2", "--wrap", script) for _ in range(2)]
    after = [
        site.submit("-xn1", f"--dependency={kind}:{done}", "--kill-on-invalid-dep=yes", "--wrap", "true")
        for kind in ("afterany", "afterok")
    ]
    for job in jobs:
        site.wait_output(job, "begun")
    waits = site.run("squeue", "--noheader", "--states=PENDING", "--sort=i", "--format=%E").split()
    assert waits == [f"{kind}:{done}(unfulfilled)" for kind in ("afterany", "afterok")]
    site.run("scancel", str(cancelled))
    (site.folder / f"go-{done}").touch()
    site.cli("lab", "repair", "n1")
    site.wait_event("undrain", node="n1")
    for job in after:
        site.wait_state(job, "COMPLETED")
    assert [(site.status(job).state, site.output(job).count("begun")) for job in jobs] == [
        ("CANCELLED", 1),
        ("COMPLETED", 1),
    ]


@pytest.mark.slow
def test_a_job_whose_srun_gave_up_in_a_short_outage_runs_again(site):
    site.configure(site.first_config.replace("silent_s = 3", "silent_s = 13"))
    site.cli("release", "n[1-4]")
    site.run("scontrol", "update", "NodeName=n[3-4]", "State=DRAIN", "Reason=test")
    script = "until [ -e go-$SLURM_JOB_ID ]; do sleep 0.1; done; srun true"
    job = site.start("-N2", "--gres=gpu:4", script=script)
    wait_heard(site, "n2")
    site.cli("pause", "watchdog")  # So that the outage is a short one, however slow this machine is.
    site.cli("lab", "fault", "n2", "freeze")
    (site.folder / f"go-{job}").touch()
    site.wait_state(job, "COMPLETING", attempt=0)
    site.wait_event("would_drain", node="n2")
    site.cli("lab", "repair", "n2")
    site.until("the node to answer", lambda: not site.json("node", "n2")["incident"])
    site.cli("unpause")
    site.wait_state(job, "COMPLETED", attempt=1)
    assert not site.new_events("drain")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["freeze", "xid79"])
def test_a_drain_that_slurmctld_loses_in_a_crash_is_made_again(site, fault):
    job = site.start("-N2", "--gres=gpu:4", script="srun sh -c 'echo task $SLURMD_NODENAME; sleep 600'")
    for name in ("n1", "n2"):
        site.wait_output(job, f"task {name}")
    # With no restart here, after which the requeue would wait until the drain is too old for any crash to lose it.
    site.wait_saved(job)
    saved = {path: path.read_bytes() for path in (site.lab.folder / "state/slurmctld").glob("*_state")}
    wait_heard(site, "n2")
    site.cli("lab", "fault", "n2", fault)
    site.until("the requeue", lambda: site.status(job).attempt == 1)
    site.cli("lab", "kill", "slurmctld")
    for path, data in saved.items():  # as if it had crashed before its next save
        path.write_bytes(data)
    cluster.start(site.lab, "slurmctld")

    site.until("a run on other nodes", lambda: (run := site.status(job)).state == "RUNNING" and "n2" not in run.nodes)
    number = site.wait_event("drain", node="n2")["event"]
    assert site.node("n2").reason.endswith(f"event {number}")
    assert not site.new_events("undrain")


@pytest.mark.slow
def test_a_job_runs_again_whose_frozen_node_is_power_cycled_before_there_is_proof(site):
    script = '[ "$SLURM_RESTART_COUNT" ] && exec srun true; srun sh -c "echo task \\$SLURMD_NODENAME; sleep 600"'
    job = site.start("-N2", "--gres=gpu:4", script=script)
    site.wait_output(job, "task n2")
    wait_heard(site, "n2")
    for fault in ("bmc-down", "freeze"):
        site.cli("lab", "fault", "n2", fault)
    site.wait_event("drain", node="n2")
    site.cli("lab", "fault", "n2", "reboot")
    site.wait_state(job, "COMPLETED", attempt=1)


def test_a_job_that_was_requeued_just_as_its_node_died_can_use_its_gpus_again(site):
    job = site.start("-N2", "--gres=gpu:4", script='[ "$SLURM_RESTART_COUNT" ] && exec srun true; sleep 600')
    follower = site.submit(f"--dependency=afterok:{job}", "--wrap", "true")
    wait_heard(site, dead := site.status(job).nodes[1])
    site.cli("lab", "fault", dead, "freeze")
    site.run("scontrol", "requeue", str(job))
    site.wait_state(job, "PENDING", attempt=2 if site.slurm.version() < (23, 11) else 1)
    time.sleep(2)  # An earlier start is refused as "Job credential revoked".
    site.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    site.wait_state(follower, "COMPLETED")


@pytest.mark.slow
def test_a_heterogeneous_job_that_was_requeued_just_as_a_node_died_can_use_its_gpus_again(site):
    script = 'echo begun; [ "$SLURM_RESTART_COUNT" ] && srun true && exec srun --het-group=1 true; sleep 600'
    job = site.submit("--gres=gpu:4", ":", "--gres=gpu:4", "--wrap", script)
    site.wait_output(job, "begun")
    follower = site.submit(f"--dependency=afterok:{job}", "--wrap", "true")
    wait_heard(site, dead := site.status(job + 1).nodes[0])
    site.cli("lab", "fault", dead, "freeze")
    site.run("scontrol", "requeue", str(job))
    site.wait_state(job + 1, "PENDING", attempt=2 if site.slurm.version() < (23, 11) else 1)
    time.sleep(2)  # An earlier start is refused as "Job credential revoked".
    for part in (0, 1):
        site.run("scontrol", "update", f"JobId={job}+{part}", "StartTime=now")
    site.wait_state(follower, "COMPLETED")


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--gres=gpu:1",), ("--gres=gpu:1", "--time=5")])
def test_an_array_whose_tasks_were_requeued_just_as_their_node_died_counts_as_a_success(site, options):
    array = site.submit("--array=1-2", *options, "--wrap", '[ "$SLURM_RESTART_COUNT" ] && exec srun true; sleep 600')
    tasks = (array + 1, array)
    wait_heard(site, dead := site.wait_state(array, "RUNNING").nodes[0])
    assert site.status(array + 1).nodes == (dead,)
    follower = site.submit(f"--dependency=afterok:{array}", "--wrap", "true")
    site.cli("lab", "fault", dead, "freeze")
    site.run("scontrol", "requeue", str(array))
    site.until("the node to be DOWN", lambda: "DOWN" in site.node(dead).states)
    time.sleep(3)  # An earlier start is refused as "Job credential revoked".
    site.until(
        "their end",
        lambda: (
            site.attempt("scontrol", "update", f"JobId={array}", "StartTime=now")
            and all(site.status(task).state == "COMPLETED" for task in tasks)
        ),
    )
    site.wait_state(follower, "COMPLETED")


@pytest.mark.slow
def test_a_task_that_is_cancelled_after_its_requeue_on_a_dead_node_stays_cancelled(site):
    array = site.submit("--array=1", "--gres=gpu:1", "--wrap", "sleep 600")
    wait_heard(site, dead := site.wait_state(array, "RUNNING").nodes[0])
    site.cli("lab", "fault", dead, "freeze")
    site.run("scontrol", "requeue", str(array))
    assert (site.slurm.job_detail(array).ended_at or math.inf) > time.time()
    site.run("scancel", str(array))
    assert site.slurm.job_detail(array).ended_at <= time.time()
    site.until("the node to be DOWN", lambda: "DOWN" in site.node(dead).states)
    site.until("the watchdog to let go", lambda: array not in site.journal().second_requeues)
    assert (site.status(array).state, site.status(array).attempt) == ("CANCELLED", 1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--array=1",)])
def test_a_second_requeue_keeps_an_admins_hold_and_the_dependencies_of_each_task(site, options):
    job = site.submit(*options, "--gres=gpu:1", "--wrap", "sleep 600")
    site.wait_state(job, "RUNNING")
    never = site.submit("--hold", "--wrap", "true")
    array = site.submit("--array=1-4", "--hold", "--wrap", "true")  # squeue would show all four in one line.
    for task, parent in ((1, never), (2, job)):
        site.run("scontrol", "update", f"JobId={array}_{task}", f"Dependency=afterok:{parent}")
    before = sorted(dependents(site.slurm))
    wait_heard(site, dead := site.status(job).nodes[0])
    site.cli("lab", "fault", dead, "freeze")
    site.run("scontrol", "requeue", str(job))
    site.run("scontrol", "hold", str(job))
    site.wait_state(job, "PENDING", attempt=2 if site.slurm.version() < (23, 11) else 1)
    site.until("the watchdog to let go", lambda: job not in site.journal().second_requeues)
    assert (site.slurm.job_detail(job).reason, len(before), sorted(dependents(site.slurm))) == (
        "JobHeldAdmin",
        2,
        before,
    )


@pytest.mark.slow
def test_a_job_that_would_survive_the_loss_of_its_script_is_requeued(site):
    job = site.start(
        "-N2", "--no-kill", "--gres=gpu:4", script='[ "$SLURM_RESTART_COUNT" ] && exec srun true; sleep 600'
    )
    wait_heard(site, dead := site.status(job).nodes[0])
    site.cli("lab", "fault", dead, "freeze")
    site.wait_state(job, "COMPLETED", attempt=1)


@pytest.mark.slow
def test_a_job_that_is_held_as_its_node_is_marked_down_can_use_gpus_once_released(site):
    site.configure(site.with_watchdog("max_nodes_per_job = 1"))
    job = site.start("--gres=gpu:4", script='[ "$SLURM_RESTART_COUNT" ] && exec srun true; sleep 600')
    wait_heard(site, dead := site.status(job).nodes[0])
    site.cli("lab", "fault", dead, "freeze")
    site.wait_event("job_held", job_id=job)
    assert "held" in site.run("squeue", "--noheader", f"--jobs={job}", "--format=%r").lower()
    time.sleep(2)  # An earlier start is refused as "Job credential revoked".
    site.run("scontrol", "release", str(job))
    site.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    site.wait_state(job, "COMPLETED", attempt=1)
    site.cli("lab", "repair", dead)  # Or its agent could not take up the next test's config.


@pytest.mark.slow
def test_a_job_that_failed_to_launch_on_a_dead_node_while_the_watchdog_was_down_is_requeued(site):
    site.cli("release", "n[1-2]")
    wait_heard(site, "n2")
    roster = site.lab.folder / "state/slurm-power/watchdog/roster.json"
    site.until("the roster", lambda: roster.exists() and "n2" in roster.read_text())
    site.cli("lab", "kill", "watchdog")
    site.cli("lab", "fault", "n2", "freeze")
    job = site.submit("-wn[1-2]", "--gres=gpu:4", "--wrap", "srun --msg-timeout=3 true")
    site.wait_state(job, "COMPLETING", attempt=0)
    # On newer releases that takes 50 s, and a watchdog forgets a roster that is a minute old.
    saved = json.loads(roster.read_text())
    saved["data"]["at"] = time.time()
    roster.write_text(json.dumps(saved))
    site.cli("lab", "start", "watchdog")
    assert "had crashed" in site.wait_event("requeue", job_id=job)["summary"]
    site.cli("lab", "repair", "n2")
    site.until("the job to complete", lambda: site.status(job).state == "COMPLETED")


def test_a_killed_agent_only_alerts(site):
    job = site.start("-wn2", "--gres=gpu:1")
    wait_heard(site, "n2")
    site.cli("lab", "kill", "agent:n2")
    alert = site.wait_event("agent_silent", node="n2")
    assert "slurmd answers" in alert["summary"]
    site.cli("lab", "start", "agent:n2")
    assert alert["key"] in site.wait_event("agent_back", node="n2")["resolves"]
    assert (site.node("n2").is_drained, site.status(job).attempt) == (False, 0)


@pytest.mark.slow
def test_a_node_whose_agent_said_goodbye_is_left_to_slurm(site):
    wait_heard(site, "n3", "n4")
    os.kill(started_file(site.lab).load()["agent:n3"][0], signal.SIGTERM)
    site.until("the goodbye", lambda: site.json("node", "n3")["agent_age_s"] is None)
    for name in ("slurmd:n3", "agent:n4", "slurmd:n4"):
        site.cli("lab", "kill", name)
    site.until("the other node to be DOWN", lambda: "DOWN" in site.node("n4").states)
    assert site.node("n3").states == {"IDLE"}


@pytest.mark.slow
def test_a_job_that_cannot_be_requeued_keeps_its_dead_node_from_being_marked_down(site):
    job = site.start("-wn2", "--no-requeue", "--gres=gpu:1")
    wait_heard(site, "n2")
    site.cli("lab", "fault", "n2", "freeze")
    site.wait_event("not_requeued", job_id=job)
    assert (site.status(job).state, "DOWN" in site.node("n2").states) == ("RUNNING", False)
    site.run("scancel", str(job))
    site.wait_state(job, "CANCELLED")


def test_a_repeat_offender_stays_out_until_its_release(site):
    site.configure(site.with_watchdog("max_strikes = 1"))
    site.cli("lab", "fault", "n3", "xid79", "--gpu", 2)
    site.until("the standing fault", lambda: site.json("node", "n3")["faults"])
    refusal = site.attempt("slurm-power", "release", "n3", "--new-baseline")
    assert (refusal.returncode, "still shows gpu-lost" in refusal.stderr) == (1, True)

    def bundle():
        path = site.json("node", "n3", "--bundle")["bundle"]
        with tarfile.open(path) as archive:
            files = {entry.name.split("/", 1)[1]: archive.extractfile(entry).read().decode() for entry in archive}
        site.run("rm", path)
        return len(files) > 2 and files

    files = site.until("the agent's evidence", bundle)
    assert json.loads(files.pop("node.json"))["incident"]["gpu_serial"] in files.pop("summary.txt")
    assert any("GPU has fallen off the bus" in text for text in files.values())

    site.cli("lab", "repair", "n3")
    site.wait_event("kept_out", node="n3")
    assert "stays out until: slurm-power release n3" in site.cli("node", "n3")
    assert "back in service" in site.cli("release", "n3")
    assert (site.node("n3").is_drained, site.json("node", "n3")["strikes"]) == (False, 0)


@pytest.mark.slow
def test_a_dead_nodes_drain_that_never_reached_the_journal_is_taken_up_after_a_restart(site):
    site.cli("release", "n4")
    site.until("no incident", lambda: not site.json("node", "n4")["incident"])
    site.cli("lab", "kill", "watchdog")
    (site.lab.folder / "state/slurm-power/watchdog/journal.json").unlink(missing_ok=True)
    reason = "pwr:dead no answer from agent or slurmd; power-cycle; event 99"
    site.run("scontrol", "update", "NodeName=n4", "State=DRAIN", f"Reason={reason}")
    site.cli("lab", "start", "watchdog")
    assert "after a repair" in site.wait_event("undrain", node="n4")["summary"]


def test_release_leaves_an_admins_drain_alone(site):
    site.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=fan swap")
    assert "somebody else's reason" in site.attempt("slurm-power", "release", "n1").stderr
    assert 'no node "n9"' in site.attempt("slurm-power", "node", "n9").stderr
    assert site.node("n1").is_drained


def test_an_empty_node_is_reset_or_rebooted_and_returns_with_no_person(site):
    site.configure(site.with_watchdog('remedies = ["reset", "reboot"]'))
    site.cli("release", "n[1-2]")
    site.cli("lab", "fault", "n1", "xid48")
    site.cli("lab", "fault", "n2", "xid79")
    for node, remedy in (("n1", "reset"), ("n2", "reboot")):
        site.wait_event("undrain", node=node)
        assert [event["details"]["remedy"] for event in site.new_events("remedy", node=node)] == [remedy]
        site.wait_state(site.submit(f"-w{node}", "--gres=gpu:4", "--wrap", "true"), "COMPLETED")


def test_a_drains_next_command_resets_the_gpu_that_the_agent_has_open(site):
    site.cli("release", "n1")
    assert "drain it first" in site.attempt("slurm-power", "reset", "0", "--node", "n1").stderr
    job = site.start("-wn1", "--gres=gpu:1", script="sleep 600")
    site.cli("lab", "fault", "n1", "xid63")
    ssh, node, *command = site.wait_event("drain", node="n1")["details"]["next"].split()
    assert (ssh, node) == ("ssh", "n1")
    assert "jobs still hold GPUs" in site.attempt(*command, "--node", node).stderr
    assert "no agent of" in site.attempt(*command, "--node", "n9").stderr
    assert 'no GPU "--all" (it has 0, 1' in site.attempt(*command[:2], "--node", node, "--", "--all").stderr
    site.run("scancel", str(job))
    site.until("an empty node", lambda: not site.run("squeue", "--noheader"))
    assert site.node("n1").is_drained
    site.run(*command, "--node", node)
    site.wait_event("undrain", node="n1")
    assert "was reset by hand" in site.wait_event("remedy", node="n1")["summary"]


@pytest.mark.slow
def test_one_node_that_dies_three_times_is_marked_down_each_time_and_returns_with_no_reason(site):
    site.configure(site.first_config.replace("max_downs = 100", "max_downs = 2\nmax_strikes = 100"))
    site.cli("release", "n2")
    for attempt in range(3):
        wait_heard(site, "n2")
        job = site.start("-wn2", "--gres=gpu:1")
        site.cli("lab", "fault", "n2", "freeze")
        site.wait_state(job, "PENDING", attempt=1)
        site.run("scancel", str(job))
        site.cli("lab", "repair", "n2")
        site.until("the return", lambda attempt=attempt: len(site.new_events("undrain", node="n2")) > attempt)
        assert site.node("n2").reason == ""
    assert not site.new_events("brake")


def test_a_slurmd_is_found_on_a_port_that_sinfo_would_shorten(site):
    """It is the last of this file, since it leaves a node in the lab."""
    with socket.socket() as holder:
        port = next(port for port in range(40 * 1024, 60 * 1024, 1024) if binds(holder, port))
        node = f"NodeName=kilo NodeAddr=127.0.0.1 Port={port} State=DOWN\nPartitionName=kilo Nodes=kilo\n"
        site.edit_slurm_conf(lambda conf: conf + node)
        assert site.slurm.slurmd_addresses(["kilo"]) == {"kilo": ("127.0.0.1", port)}
