"""dimmerd through restarts, a standby, reloads and a GPU that misbehaves."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from slurm_power.lab.cluster import processes
from slurm_power.lab.layout import NODE_DRAW_W
from slurm_power.lab.redfish import panel_draw_w
from tests.cluster.dimming import curtail, even_cap_w, limits_during, prove_meters, save_proof, training

SPEC = {"first_job_id": 600_000}


@pytest.fixture(scope="module", autouse=True)
def _proven_meters(shared_site):
    prove_meters(shared_site)


def settled_cap_w(site, budget_w):
    """A new job's first cap may be lower, until the meter has shown what its nodes draw at work."""
    site.until("the panel at its trigger", lambda: 0.96 < panel_draw_w(site.lab, "rpp1") / budget_w <= 0.97)
    return site.until("one cap", lambda: even_cap_w(site, "n1", "n2"))


def dimmed(site):
    """To a cap above the safe one and below the job's own, so that a jump either way would show."""
    curtailment = curtail(site)
    cap_w = settled_cap_w(site, curtailment["to_w"])
    assert cap_w > curtailment["safe_cap_w"]
    return cap_w


@contextmanager
def standby(site):
    both = site.first_config.replace('hosts = "127.0.0.1"', 'hosts = "127.0.0.1,127.0.0.2"\nlisten = "127.0.0.1"')
    site.configure(both)
    for node in site.lab.spec.node_names:
        site.cli("lab", "kill", f"agent:{node}")
        site.cli("lab", "start", f"agent:{node}")
    own = re.sub(r'(?m)^(state|run) = "(.*)"', r'\1 = "\2-standby"', both)
    save_proof(site, "slurm-power-standby")
    config = site.folder / "standby.toml"
    config.write_text(own.replace('listen = "127.0.0.1"', 'listen = "127.0.0.2"'))
    log, command = site.lab.logs / "standby.log", [sys.executable, "-m", "slurm_power", "dimmerd", "--config", config]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            site.until("the standby", lambda: "metrics on" in log.read_text())
            yield
        finally:
            process.kill()


def test_a_restart_moves_no_cap(site):
    job_id = training(site, "-N2", "-wn[1-2]")
    cap_w = dimmed(site)
    site.wait_event("dim", job_id=job_id)
    site.cli("lab", "kill", "dimmerd")
    site.cli("lab", "start", "dimmerd")
    assert limits_during(site, job_id, 14, "n1", "n2") == {cap_w}
    assert len(site.new_events("dim")) == 1


def test_a_standby_takes_over_with_no_cap_moving(site):
    with standby(site):
        job_id = training(site, "-N2", "-wn[1-2]")
        cap_w = dimmed(site)
        assert limits_during(site, job_id, 10, "n1", "n2") == {cap_w}
        assert len(site.new_events("dim", job_id=job_id)) == 1, "the standby keeps quiet"
        site.cli("lab", "kill", "dimmerd")
        assert limits_during(site, job_id, 11, "n1", "n2") == {cap_w}
        site.wait_event("takeover")
        site.cli("curtail", "--clear")
        site.wait_limits("n1", [700] * 4)


@pytest.mark.slow
def test_a_standby_guards_the_panel_while_the_first_dimmerd_is_frozen_and_when_it_wakes(site):
    with standby(site):
        job_id = training(site, "-N2", "-wn[1-2]")
        cap_w, first = dimmed(site), processes(site.lab)["dimmerd"]
        first.suspend()
        try:
            assert limits_during(site, job_id, 11, "n1", "n2") == {cap_w}
            site.wait_event("takeover")
            # Both wait at the frozen one, and go on to the standby.
            site.cli("curtail", "rpp1", "--clear")
            curtailment = curtail(site, "60%")
            site.until("the lower budget", lambda: panel_draw_w(site.lab, "rpp1") <= curtailment["to_w"])
        finally:
            first.resume()
        highest_w = max(limits_during(site, job_id, 12, "n1", "n2"))
        assert 8 * highest_w + 2 * NODE_DRAW_W <= curtailment["to_w"]
        assert [kept["to_w"] for kept in site.json("curtail")["curtailments"]] == [curtailment["to_w"]]


def test_sighup_takes_a_new_budget_and_a_bad_file_keeps_the_old(site):
    job_id, log = training(site, "-N2", "-wn[1-2]"), site.lab.logs / "dimmerd.log"
    site.configure(site.first_config.replace('"6400W"', '"5000W"', 1))
    cap_w = settled_cap_w(site, 5000)
    reloads = log.read_text().count("reloaded")
    processes(site.lab)["dimmerd"].send_signal(signal.SIGHUP)
    site.until("the reload", lambda: log.read_text().count("reloaded") > reloads)
    site.lab.config_path.write_text(site.first_config + "bogus = 1\n")
    processes(site.lab)["dimmerd"].send_signal(signal.SIGHUP)
    site.until("the refusal", lambda: "keeping the old config" in log.read_text())
    assert limits_during(site, job_id, 3, "n1", "n2") == {cap_w}


def test_others_make_room_for_a_gpu_that_draws_past_its_limit(site):
    training(site, "-N2", "-wn[1-2]")
    site.cli("lab", "fault", "n1", "overdraws")
    curtailment = curtail(site)
    assert "gpu0 draws 700 W under a limit of" in site.wait_event("cap_ignored", node="n1")["summary"]
    site.until("the panel at its trigger", lambda: 0.95 < panel_draw_w(site.lab, "rpp1") / curtailment["to_w"] <= 0.97)


def test_nodes_keep_a_planned_curtailment_with_no_dimmerd(site):
    curtailment = curtail(site, "70%", "--at", "now+14", "--for", "4s")
    assert not curtailment["is_in_force"]
    standing = site.lab.folder / "state/slurm-power/node/n1/standing.json"
    site.until("the node to learn of it", lambda: "rpp1" in standing.read_text())
    site.cli("lab", "kill", "dimmerd")
    assert site.limits_w("n1") == [700] * 4
    site.wait_limits("n1", [curtailment["safe_cap_w"]] * 4)
    site.wait_limits("n1", [700] * 4)
