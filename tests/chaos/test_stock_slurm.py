"""The losses that the checker allows, or that the run steps around, happen with none of our parts running."""

import pytest

from slurm_power.lab import cluster
from slurm_power.lab.layout import DAEMONS
from tests.cluster.site import site_of

pytestmark = pytest.mark.slow


@pytest.fixture
def stock():
    with site_of(has_tree=False, nodes=2, first_job_id=910_000) as site:
        site.set_mode("off")
        for service in {*DAEMONS, "agent:n1", "agent:n2"}.intersection(cluster.ask_service_manager(site.lab, "list")):
            site.cli("lab", "kill", service)
        yield site


def test_a_job_whose_launch_waits_on_a_frozen_node_comes_back_held_even_if_it_was_cancelled(stock):
    stock.cli("lab", "fault", "n1", "freeze")
    job = stock.submit("-wn1", "--wrap", "true")
    stock.wait_state(job, "RUNNING")
    stock.run("scancel", str(job))
    stock.until("the launch to time out", lambda: "*" in stock.run("sinfo", "--noheader", "--nodes=n1", "--format=%t"))
    stock.cli("lab", "repair", "n1")
    stock.wait_state(job, "PENDING", attempt=1)
    assert "launch_failed_requeued_held" in stock.run("scontrol", "show", "job", str(job))


def test_so_does_one_that_was_cancelled_after_slurm_had_requeued_it(stock):
    stock.cli("lab", "fault", "n1", "freeze")
    job = stock.submit("-wn1", "--wrap", "true")
    stock.wait_state(job, "COMPLETING", attempt=1)
    stock.run("scancel", str(job))
    stock.cli("lab", "repair", "n1")
    stock.wait_state(job, "PENDING", attempt=2)
    assert "launch_failed_requeued_held" in stock.run("scontrol", "show", "job", str(job))


def test_before_23_11_one_requeue_is_not_enough_for_a_job_that_is_ending_on_a_node_that_goes_down(stock):
    """This is why the watchdog requeues such a job a second time, and why the checker allows that restart."""
    job = stock.start("--gres=gpu:4", script='[ "$SLURM_RESTART_COUNT" ] && exec srun true; sleep 600')
    (node,) = stock.status(job).nodes
    stock.cli("lab", "fault", node, "freeze")
    stock.run("scontrol", "requeue", str(job))
    stock.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")  # An earlier start has its credential revoked.
    stock.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=dead")
    has_bug = stock.slurm.version() < (23, 11)
    stock.wait_state(job, "FAILED" if has_bug else "COMPLETED", attempt=1)
    assert ("Invalid generic resource" in stock.output(job)) == has_bug


def test_a_job_that_is_sent_to_a_node_in_a_short_outage_has_no_prolog_there(stock):
    prolog = stock.lab.etc / "slurm-power/prolog"
    prolog.write_text(f"#!/bin/sh\n: > {stock.folder}/prolog.$SLURMD_NODENAME\n")
    stock.cli("lab", "kill", "slurmd:n2")
    job = stock.submit("-N2", "--wrap", "srun true")
    stock.until("its launch on n1", lambda: f"StepId={job}.0" in (stock.lab.folder / "log/slurmd-n1.log").read_text())
    # slurmd skips the prolog if srun's next try comes before slurmctld's.
    slurmctld = cluster.processes(stock.lab)["slurmctld"]
    slurmctld.suspend()
    try:
        cluster.ask_service_manager(stock.lab, "start", "slurmd:n2")
        stock.until("its step", lambda: f"StepId={job}.0" in (stock.lab.folder / "log/slurmd-n2.log").read_text())
    finally:
        slurmctld.resume()
    stock.wait_state(job, "COMPLETED", attempt=0)
    assert [path.name for path in stock.folder.glob("prolog.*")] == ["prolog.n1"]


def test_a_crash_of_slurmctld_forgets_the_end_of_a_job(stock):
    job = stock.start(script="until [ -e go ]; do sleep 0.1; done")
    stock.kill_slurmctld(job)
    saved = {path: path.read_bytes() for path in (stock.lab.folder / "state/slurmctld").glob("*_state")}
    cluster.start(stock.lab, "slurmctld")
    (stock.folder / "go").touch()
    stock.wait_state(job, "COMPLETED")
    stock.cli("lab", "kill", "slurmctld")
    for path, data in saved.items():  # as if it had crashed before its next save
        path.write_bytes(data)
    cluster.start(stock.lab, "slurmctld")
    assert stock.status(job).state != "COMPLETED"


def test_just_after_its_own_start_slurmctld_does_not_miss_a_run_that_has_gone_with_its_node(stock):
    job = stock.start("-wn1")
    stock.kill_slurmctld(job)
    stock.cli("lab", "fault", "n1", "power-loss")
    cluster.start(stock.lab, "slurmctld")
    stock.cli("lab", "repair", "n1")
    stock.until(
        "the node to register", lambda: stock.run("sinfo", "--noheader", "--nodes=n1", "--format=%t").strip() == "mix"
    )
    assert (stock.status(job).state, stock.status(job).attempt) == ("RUNNING", 0)
