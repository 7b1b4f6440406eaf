"""With no fence: a node that is cut off suspends its jobs, and one that returns ends their old runs."""

import json
import os
import signal
import time

import psutil
import pytest

from slurm_power.lab import cluster, faults
from slurm_power.lab.service_manager import started_file
from slurm_power.lab.services import has_stopped, is_alive, job_steps, with_descendants
from slurm_power.wire.isolation import PROBE_TIMEOUT_S, SPAN_S

SPEC = {"first_job_id": 47_000, "has_fence": False, "gpus": 1, "has_tree": False}
WATCHDOG = "pulse_s = 1\nsilent_s = 4\nmax_drains = 100\nmax_strikes = 100"
WRITE = "while :; do echo run ${SLURM_RESTART_COUNT:-0}.; sleep 0.2; done"

pytestmark = pytest.mark.slow


def armings(site):
    roster = site.lab.folder / "state/slurm-power/watchdog/roster.json"
    return json.loads(roster.read_text())["data"]["armings"] if roster.exists() else {}


@pytest.fixture
def armed(site):
    site.until("every node to be armed", lambda: [len(peers) for _, peers in armings(site).values()] == [3] * 4)
    return site


def writer(site, *options, script=f"srun sh -c '{WRITE}'"):
    """A job with a script, an srun and a task; its first node; and its processes there."""
    job = site.start("--gres=gpu:1", *options, script=script)
    site.wait_output(job, "run 0.")
    node = site.status(job).nodes[0]
    return job, node, lasting(site, node)


def lasting(site, node):
    family = with_descendants(job_steps(site.lab, [node]))
    return [process for process in family if is_alive(process) and name_of(process) not in ("sleep", "")]


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def is_held_by_child(process):
    """A shell whose child was stopped between vfork and exec waits for it, and cannot take the signal."""
    return process.status() == psutil.STATUS_DISK_SLEEP and any(map(has_stopped, process.children()))


def are_stopped(processes):
    return all(has_stopped(process) or is_held_by_child(process) for process in processes)


def wait_writing(site, job):
    lines = site.output(job).count("\n")
    site.until(f"job {job} to write", lambda: site.output(job).count("\n") > lines + 2)


def pid_of(site, service):
    return started_file(site.lab).load()[service][0]


def assert_one_writer(site, job):
    wait_writing(site, job)
    assert "run 0." not in site.output(job).partition("run 1.")[2]


def mark_down(site, node, job):
    """As Slurm's own timeout would. The drain keeps the job away if the node's last reply undoes the DOWN."""
    site.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=by hand")
    site.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=by hand")
    site.wait_state(job, "PENDING", attempt=1)
    time.sleep(2)  # A credential must be younger than the last one's revocation.
    site.run("scontrol", "update", f"JobId={job}", "StartTime=now")


def test_the_jobs_of_a_rack_that_is_cut_off_run_again_with_one_writer(armed):
    site = armed
    jobs, nodes, families = zip(writer(site), writer(site), strict=True)
    for node in nodes:
        faults.inject(site.lab, node, "cable-cut")
    for job in jobs:
        site.wait_output(job, "run 1.")
    assert all(map(are_stopped, families))

    for node in nodes:
        faults.repair(site.lab, node)
    for job, node, family in zip(jobs, nodes, families, strict=True):
        assert site.wait_event("old_run_ended", job_id=job)["node"] == node
        site.until("the old run to end", lambda family=family: not any(map(is_alive, family)))
        site.wait_event("jobs_resumed", node=node)
        assert_one_writer(site, job)
        assert (site.status(job).state, site.status(job).attempt) == ("RUNNING", 1)


def test_the_job_of_a_node_that_loses_power_runs_again(armed):
    job, node, _ = writer(armed, "-N2")
    faults.inject(armed.lab, node, "power-loss")
    armed.wait_output(job, "run 1.")
    assert node not in armed.status(job).nodes


def test_a_job_that_was_not_moved_goes_on_and_what_its_user_had_stopped_stays_so(armed):
    site = armed
    job, node, family = writer(site)
    idle = site.start(f"-w{node}", script="sh -c 'kill -STOP $$'")
    stopped = site.until("the stop", lambda: [p for p in lasting(site, node) if are_stopped([p])])
    site.cli("lab", "kill", "watchdog")
    faults.inject(site.lab, node, "cable-cut")
    site.until("the suspension", lambda: are_stopped(family))
    site.cli("lab", "kill", f"agent:{node}")
    cluster.start(site.lab, f"agent:{node}")
    assert are_stopped(family)

    faults.repair(site.lab, node)
    cluster.start(site.lab, "watchdog")
    assert site.wait_event("jobs_resumed", node=node)["details"]["job_ids"] == [job, idle]
    wait_writing(site, job)
    assert (are_stopped(stopped), site.status(job).attempt, site.new_events("old_run_ended")) == (True, 0, [])


def test_a_restarted_agent_still_suspends_and_one_that_stops_resumes(armed):
    site = armed
    job, node, family = writer(site)
    site.cli("lab", "kill", "watchdog")
    site.cli("lab", "kill", f"agent:{node}")
    faults.inject(site.lab, node, "cable-cut")
    cluster.start(site.lab, f"agent:{node}")
    site.until("the suspension", lambda: are_stopped(family))
    os.kill(pid_of(site, f"agent:{node}"), signal.SIGTERM)
    site.until("the agent to end", lambda: f"agent:{node}" not in cluster.ask_service_manager(site.lab, "list"))
    wait_writing(site, job)


def test_with_no_watchdog_a_job_goes_on_once_slurm_has_answered_for_a_while(armed):
    site = armed
    job, node, family = writer(site)
    site.cli("lab", "kill", "watchdog")
    faults.inject(site.lab, node, "cable-cut")
    site.until("the suspension", lambda: are_stopped(family))
    faults.repair(site.lab, node)
    assert "Slurm has answered" in site.wait_event("jobs_resumed", node=node)["summary"]
    wait_writing(site, job)


def test_a_node_that_loses_its_cable_after_its_agent_is_left_to_slurm(armed):
    site = armed
    job, node, _ = writer(site)
    site.cli("lab", "kill", f"agent:{node}")
    site.wait_event("agent_silent", node=node)
    faults.inject(site.lab, node, "cable-cut")
    site.wait_event("drain", node=node)
    time.sleep(SPAN_S + 3 * PROBE_TIMEOUT_S)  # for a move that must not come
    assert (site.status(job).state, site.status(job).attempt) == ("RUNNING", 0)


def test_a_frozen_node_that_wakes_ends_its_old_run(armed):
    site = armed
    # Only the first run has a step: a waking srun can end the new run's before any agent is awake.
    job, node, family = writer(site, script=f"[ $SLURM_RESTART_COUNT ] || srun sleep 600 & {WRITE}")
    site.cli("pause", "watchdog")
    faults.inject(site.lab, node, "freeze")
    site.cli("lab", "kill", f"slurmd:{node}")  # It would find Slurm's order to end the run waiting.
    mark_down(site, node, job)
    site.wait_output(job, "run 1.")
    faults.repair(site.lab, node)
    site.wait_event("old_run_ended", job_id=job, node=node)
    site.until("the old run to end", lambda: not any(map(is_alive, family)))
    wait_writing(site, job)
    assert (site.status(job).state, site.status(job).attempt) == ("RUNNING", 1)


def test_an_ended_job_stays_ended_when_its_node_was_cut_off_in_the_launch(armed):
    site = armed
    faults.inject(site.lab, "n1", "cable-cut")
    job = site.submit("-N2", "--gres=gpu:1", "--wrap", "echo begun")
    assert "n1" in site.wait_state(job, "RUNNING").nodes
    site.wait_output(job, "begun")
    site.until("its end", lambda: site.status(job).state == "COMPLETED")
    faults.repair(site.lab, "n1")
    site.wait_event("undrain", node="n1")
    assert (site.status(job).state, site.output(job).count("begun")) == ("COMPLETED", 1)
