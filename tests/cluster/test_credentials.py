"""A cluster whose munged or slurmctld has died."""

import contextlib
import json
import signal
import time

import psutil
import pytest

from slurm_power.lab import cluster
from tests.cluster.test_people import as_nobody, needs_root

SPEC = {"nodes": 1}


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("dead", ["munged", "slurmctld"])
def test_root_pauses_releases_and_sees_status_without(site, dead):
    site.cli("lab", "fault", "n1", "xid48")
    site.wait_event("drain", node="n1")
    site.until("the watchdog's next bulletin", lambda: "xid48" in site.attempt("slurm-power", "status").stdout)
    site.cli("lab", "repair", "n1")
    cluster.tell_keeper(site.lab, "kill", dead)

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
    site.cli("lab", "fault", "n1", "xid48")
    site.wait_event("drain", node="n1")
    slurmctld = cluster.processes(site.lab)["slurmctld"]
    slurmctld.send_signal(signal.SIGSTOP)
    try:
        site.cli("lab", "repair", "n1")  # The watchdog asks Slurm at this news, and waits as long as the command does.
        site.until("the watchdog's try", lambda: "sinfo" in children_of(site, "watchdog"))
        assert "n1 returns to service once Slurm answers" in site.cli("release", "n1")
        assert "n1 returns" in site.attempt("slurm-power", "release", "m1,m2,n1").stdout  # after two refusals
        for _ in range(3):
            assert "Slurm does not answer" in site.attempt("slurm-power", "node", "n1").stderr
    finally:
        slurmctld.send_signal(signal.SIGCONT)
    assert site.wait_event("undrain", node="n1")["summary"] == "n1 was returned to service by root"


@needs_root
@pytest.mark.slow
def test_a_kept_release_does_not_return_a_node_that_has_failed_again(site):
    site.configure(site.first_config.replace("probation_s = ", "probation_s = 600  # ", 1))
    site.cli("lab", "fault", "n1", "xid79")
    site.wait_event("drain", node="n1")
    site.cli("lab", "repair", "n1")
    site.wait_event("probation", node="n1")
    slurmctld = cluster.processes(site.lab)["slurmctld"]
    slurmctld.send_signal(signal.SIGSTOP)
    try:
        assert "once Slurm answers" in site.cli("release", "n1")
        site.until("the end of its probation in status", lambda: is_due_back(site))
        site.cli("lab", "fault", "n1", "xid79")
        site.until(
            "the watchdog to hear", lambda: "does not answer" in site.attempt("slurm-power", "release", "n1").stderr
        )
    finally:
        slurmctld.send_signal(signal.SIGCONT)
    site.until(
        "a decision", lambda: not any(one.returned_by for one in site.journal().incidents.values() if one.is_open)
    )
    assert site.node("n1").is_drained
    assert len(site.journal().strikes.get("n1", ())) == 0  # A new drain would be a strike.
    assert site.new_events("undrain") == []


def is_due_back(site):
    incidents = json.loads(site.attempt("slurm-power", "status", "--json").stdout)["incidents"]
    return [incident["returns_at"] < time.time() for incident in incidents] == [True]


def children_of(site, daemon):
    names = []
    for child in cluster.processes(site.lab)[daemon].children():
        with contextlib.suppress(psutil.NoSuchProcess):
            names.append(child.name())
    return names
