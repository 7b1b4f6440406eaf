"""A cluster whose munged or slurmctld has died."""

import contextlib
import json
import shutil
import signal
import time

import psutil
import pytest

from slurm_power.config.load import load_config
from slurm_power.lab import cluster
from tests.cluster.test_people import as_nobody, needs_root

SPEC = {"nodes": 1}


def drain_for_xid48(site):
    """A check reports it too, a moment after the log. A finding that is first read after a release would undo that."""
    site.cli("lab", "fault", "n1", "xid48")
    site.wait_event("drain", node="n1")
    site.until(
        "both findings", lambda: any(i.is_open and len(i.causes) == 2 for i in site.journal().incidents.values())
    )


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("dead", ["munged", "slurmctld"])
def test_root_pauses_releases_and_sees_status_without(site, dead):
    drain_for_xid48(site)
    site.until("the watchdog's next status", lambda: "xid48" in site.attempt("slurm-power", "status").stdout)
    site.cli("lab", "repair", "n1")
    cluster.ask_service_manager(site.lab, "kill", dead)

    site.cli("pause", "--reason", "outage")
    assert {pause["set_by"] for pause in site.json("pause", "--list")["pauses"]} == {"root"}
    assert "n1" in site.attempt("slurm-power", "status").stdout
    site.cli("unpause")
    if dead == "munged":
        assert "start munged" in as_nobody(site, "pause").stderr
    assert "n1 returns to service once Slurm answers" in site.cli("release", "n1")

    cluster.start(site.lab, dead)
    assert site.wait_event("undrain", node="n1")["summary"] == "n1 was returned to service by root"


@needs_root
@pytest.mark.slow
def test_the_watchdog_answers_every_question_while_slurmctld_stands_still(site):
    drain_for_xid48(site)
    with slurmctld_frozen(site):
        site.cli("lab", "repair", "n1")  # The watchdog asks Slurm at this news, and waits as long as the command does.
        site.until("the watchdog's try", lambda: "sinfo" in children_of(site, "watchdog"))
        assert "n1 returns to service once Slurm answers" in site.cli("release", "n1")
        assert "n1 returns" in site.attempt("slurm-power", "release", "m1,m2,n1").stdout  # after two refusals
        for _ in range(3):
            assert "Slurm does not answer" in site.attempt("slurm-power", "node", "n1").stderr
    assert site.wait_event("undrain", node="n1")["summary"] == "n1 was returned to service by root"


@needs_root
@pytest.mark.slow
def test_a_kept_release_does_not_return_a_node_that_has_failed_again(site):
    put_on_probation(site, 600)
    with slurmctld_frozen(site):
        assert "once Slurm answers" in site.cli("release", "n1")
        site.until("the end of its probation in status", lambda: is_due_back(site))
        site.cli("lab", "fault", "n1", "xid79")
        site.until(
            "the watchdog to hear", lambda: "does not answer" in site.attempt("slurm-power", "release", "n1").stderr
        )
    site.until(
        "a decision", lambda: not any(one.returned_by for one in site.journal().incidents.values() if one.is_open)
    )
    assert site.node("n1").is_drained
    assert len(site.journal().strikes.get("n1", ())) == 0  # A new drain would be a strike.
    assert site.new_events("undrain") == []


def is_due_back(site):
    incidents = json.loads(site.attempt("slurm-power", "status", "--json").stdout)["incidents"]
    return [incident["returns_at"] < time.time() for incident in incidents] == [True]


@pytest.mark.slow
def test_a_fault_that_comes_while_slurm_is_slow_to_answer_ends_a_probation(site):
    put_on_probation(site, 7)
    ends_s = time.monotonic() + 7
    with slurmctld_frozen(site):
        site.until("the watchdog's try", lambda: "sinfo" in children_of(site, "watchdog"))
        site.cli("lab", "fault", "n1", "xid79")
        site.until("the probation's end", lambda: time.monotonic() > ends_s + 1)
    site.until("a decision", lambda: not any(one.is_repaired for one in site.journal().incidents.values()))
    assert site.node("n1").is_drained
    assert site.new_events("undrain") == []


@needs_root
@pytest.mark.slow
def test_a_finding_that_its_node_cannot_store_outlasts_an_outage(site):
    put_on_probation(site, 600)
    spool = load_config(site.lab.config_path).paths.run / "node/n1/findings"
    shutil.rmtree(spool)
    spool.touch()
    try:
        with slurmctld_frozen(site):
            assert "once Slurm answers" in site.cli("release", "n1")
            site.cli("lab", "fault", "n1", "xid48")
            site.until("the watchdog to hear", lambda: site.attempt("slurm-power", "release", "n1").stderr)
        site.until("the finding", lambda: "xid48" in str([one.causes for one in site.journal().incidents.values()]))
    finally:
        spool.unlink()
        spool.mkdir()


def put_on_probation(site, seconds):
    site.configure(site.first_config.replace("probation_s = ", f"probation_s = {seconds}  # ", 1))
    site.cli("lab", "fault", "n1", "xid79")
    site.wait_event("drain", node="n1")
    site.cli("lab", "repair", "n1")
    site.wait_event("probation", node="n1")


@contextlib.contextmanager
def slurmctld_frozen(site):
    slurmctld = cluster.processes(site.lab)["slurmctld"]
    slurmctld.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        slurmctld.send_signal(signal.SIGCONT)


def children_of(site, daemon):
    names = []
    for child in cluster.processes(site.lab)[daemon].children():
        with contextlib.suppress(psutil.NoSuchProcess):
            names.append(child.name())
    return names
