import pytest

from slurm_power.lab.cluster import ask_service_manager, processes
from slurm_power.lab.redfish import panel_draw_w
from tests.cluster.dimming import curtail, even_cap_w, prove_meters, training
from tests.cluster.site import TRAIN


@pytest.fixture(scope="module", autouse=True)
def _proven_meters(shared_site):
    prove_meters(shared_site)


def test_a_full_panel_is_not_dimmed_until_it_is_curtailed(site):
    job_id = training(site, "-N4")
    site.wait_output(job_id, "step 100:")
    assert set(site.limits_w()) == {700}
    assert not site.new_events("dim")


def test_a_job_under_both_panels_is_dimmed_evenly_and_restored_in_steps(site):
    job_id = training(site, "-N3")
    curtailment = curtail(site, "75%")
    cap_w = site.until("one cap on all three nodes", lambda: even_cap_w(site, "n1", "n2", "n3"))
    site.until(
        "the panel just under its trigger", lambda: 0.94 < panel_draw_w(site.lab, "rpp1") / curtailment["to_w"] <= 0.97
    )
    assert site.limits_w("n4") == [700] * 4
    assert site.wait_event("dim", job_id=job_id)["details"]["device"] == "rpp1"

    site.cli("curtail", "--clear")
    seen_w = []
    site.until("the full limit", lambda: seen_w.append(min(site.limits_w())) or seen_w[-1] == 700)
    assert seen_w == sorted(seen_w)
    assert any(cap_w < watts < 700 for watts in seen_w)
    site.wait_event("restore", job_id=job_id)
    site.cancel(job_id)
    report = site.ended_report(job_id)
    assert report["dimmed_s"] > 0
    assert {(limit["source"], limit["device"]) for limit in report["limits"]} == {("site", None), ("dimmer", "rpp1")}
    assert "dimmerd, to keep rpp1 within its budget" in site.cli("job", job_id)


def test_the_configs_curves_decide_who_gives_and_a_bad_one_changes_nothing(site):
    curves = (
        '\n[[dimmer.curve]]\nname = "steep"\ncap_w = [200, 700]\nthroughput = [3, 10]\n'
        '[[dimmer.curve]]\nname = "flat"\naccount = "serving"\ncap_w = [200, 700]\nthroughput = [9, 10]\n'
    )
    site.add_config(curves)
    job_ids = [site.start("--gres=gpu:4", *where, script=TRAIN) for where in (["-wn1"], ["-wn2", "-Aserving"])]
    for job_id in job_ids:
        site.wait_output(job_id, "step 10:")
    curtailment = curtail(site, "75%")

    def has_traded():
        return min(site.limits_w("n1")) > max(site.limits_w("n2")) + 150

    site.until("the steep job well above the flat one", has_traded)
    assert panel_draw_w(site.lab, "rpp1") <= curtailment["to_w"]
    event = site.until(
        "the event", lambda: [e for e in site.new_events("dim", job_id=job_ids[1]) if "flat" in e["summary"]]
    )[0]
    assert event["details"]["to_w"] < event["details"]["even_w"]

    site.lab.config_path.write_text(site.first_config + curves.replace("[9, 10]", "[9]"))
    site.until("the refusal", lambda: "keeping the old config" in (site.lab.logs / "dimmerd.log").read_text())
    assert has_traded()


def test_a_half_idle_panel_lends_its_watts_until_dimmerd_dies(site):
    safe_w = curtail(site)["safe_cap_w"]
    assert safe_w < 490
    job_id = training(site, "-wn1")
    site.wait_limits("n1", [700] * 4)
    site.until("a low lease for the idle node", lambda: max(site.limits_w("n2")) < safe_w)

    site.cli("lab", "kill", "dimmerd")
    site.wait_limits("n1", [safe_w] * 4)
    assert max(site.limits_w("n2")) < safe_w, "an idle GPU may rise to the safe cap only later"
    assert site.limits_w("n3") == [700] * 4
    site.wait_event("lease_expired", node="n1")

    # Without its own file, dimmerd learns of the curtailment from the agents.
    (site.lab.folder / "state/slurm-power/dimmerd/curtailments.json").unlink()
    site.cli("lab", "start", "dimmerd")
    site.until("the curtailment", lambda: site.json("curtail")["curtailments"])
    site.wait_limits("n1", [700] * 4)
    site.cancel(job_id)
    assert "safe_cap" in {limit["source"] for limit in site.ended_report(job_id)["limits"]}


@pytest.mark.slow
def test_a_curtailment_follows_a_renamed_panel_and_pages_if_it_cannot(site):
    training(site, "-wn[1-2]")
    curtailment = curtail(site)
    renamed = site.first_config.replace('name = "rpp1"', 'name = "panel1"')
    site.configure(renamed)
    site.until("the new name", lambda: [o["device"] for o in site.json("curtail")["curtailments"]] == ["panel1"])
    site.until("the budget", lambda: panel_draw_w(site.lab, "rpp1") <= curtailment["to_w"])
    site.until("the same on the screen", lambda: "panel1 is curtailed" in site.attempt("slurm-power", "status").stdout)
    assert not site.new_events("uncurtail")

    site.configure(site.first_config.replace('"n[1-2]"', '"n1"').replace('"n[3-4]"', '"n[2-4]"'))
    assert site.wait_event("curtail_lost")["details"] == {"device": "panel1"}
    assert site.json("curtail")["lost"] == ["panel1"]
    assert "curtail_lost" in [problem["code"] for problem in site.json("config", "check")["problems"]]
    site.until("the page on the screen", lambda: "does not hold" in site.attempt("slurm-power", "status").stdout)
    site.cli("curtail", "panel1", "--clear")
    site.wait_event("curtail_lost_ended")
    site.configure(site.first_config)
    prove_meters(site)  # The panels' proofs went with their names and nodes.


@pytest.mark.slow
def test_a_clear_that_failed_at_a_frozen_dimmerd_is_not_carried_out_when_it_wakes(site):
    curtailment, dimmerd = curtail(site), processes(site.lab)["dimmerd"]
    dimmerd.suspend()
    try:
        assert "does not answer" in site.attempt("slurm-power", "curtail", "--clear").stderr
    finally:
        dimmerd.resume()
    site.cli("curtail", "rpp2", "--to", "99%")
    assert site.json("curtail")["curtailments"][0]["to_w"] == curtailment["to_w"]


def test_an_agent_that_ends_falls_to_the_safe_cap_and_does_not_blame_dimmerd(site):
    safe_w = curtail(site)["safe_cap_w"]
    training(site, "-wn1")
    site.wait_limits("n1", [700] * 4)
    site.cli("lab", "kill", "agent:n1")
    site.cli("agent", "--node", "n1", "--safe-cap")
    assert site.limits_w("n1") == [safe_w] * 4
    site.cli("lab", "start", "agent:n1")
    site.wait_limits("n1", [700] * 4)
    assert site.new_events("lease_expired", node="n1") == []


def test_a_node_that_boots_on_a_broken_config_gets_its_safe_cap_and_its_jobs_caps(site):
    safe_w = curtail(site)["safe_cap_w"]
    job_id = training(site, "-wn1")
    site.wait_limits("n1", [700] * 4)  # The lease has carried the curtailment to the node.
    site.cli("lab", "kill", "agent:n1")
    (site.lab.run_dir / "slurm-power/node/n1/last-good.toml").unlink()  # as a reboot does
    site.lab.config_path.write_text(site.first_config + "\n[caps\n")
    try:
        started = site.attempt("slurm-power", "agent", "--node", "n1", "--safe-cap")
        assert (started.returncode, "not TOML" in started.stderr) == (0, True)
        assert site.limits_w("n1") == [safe_w] * 4
        site.cancel(job_id)
        site.start("-wn1", "--gres=gpu:1", "--gpu-power=210W")
        assert site.limits_w("n1") == [210, *[safe_w] * 3]
    finally:
        site.lab.config_path.write_text(site.first_config)


def test_observe_mode_changes_no_limit(site):
    site.set_mode("observe")
    seen_w = set()

    def watching(probe):
        return lambda: seen_w.update(site.limits_w()) or probe()

    job_id = training(site, "-N2")
    assert "not in enforce mode" in site.attempt("slurm-power", "curtail", "rpp1", "--to", "70%").stderr
    site.until("the decision", watching(lambda: site.new_events("would_dim", job_id=job_id)))
    site.cli("lab", "kill", "dimmerd")
    steps = site.output(job_id).count("checkpoint")
    # Ten steps take a second or more, so by then any lease has run out.
    site.until("eleven more checkpoints", watching(lambda: site.output(job_id).count("checkpoint") > steps + 11))
    assert seen_w == {700}
    assert not site.new_events("dim")


def test_a_newcomer_gets_its_share_and_flexible_jobs_give_way_first(site):
    curtail(site)
    training(site, "-wn1")
    site.wait_limits("n1", [700] * 4)
    second = training(site, "-wn2")
    site.until("equal shares", lambda: all(480 < watts < 500 for watts in site.limits_w("n1", "n2")))
    site.cancel(second)
    training(site, "-wn2", "--power-tier=flexible")
    site.wait_limits("n1", [700] * 4)
    assert site.until("the flexible job's cap", lambda: even_cap_w(site, "n2")) < 300


def test_panels_are_guarded_while_slurmctld_is_down(site):
    site.kill_slurmctld(training(site, "-N2"))
    curtail(site, "80%")
    site.until("a cap", lambda: even_cap_w(site, "n1", "n2"))


def test_with_a_silent_meter_the_declared_overhead_counts(site):
    safe_w = curtail(site)["safe_cap_w"]
    training(site, "-N2", "-wn[1-2]")
    site.until("the measured headroom in use", lambda: (even_cap_w(site, "n1", "n2") or 0) > safe_w + 15)
    site.configure(site.first_config.replace("FloorPDUs/rpp1", "FloorPDUs/nowhere"))
    site.wait_limits("n1", [safe_w] * 4)
    assert "HTTP 404" in site.wait_event("meter_lost")["summary"]


def test_a_stopping_agent_leaves_the_safe_cap(site):
    safe_w = curtail(site)["safe_cap_w"]
    training(site, "-wn1")
    site.wait_limits("n1", [700] * 4)
    processes(site.lab)["agent:n1"].terminate()
    site.until("the agent to stop", lambda: "agent:n1" not in ask_service_manager(site.lab, "list"))
    assert site.limits_w("n1") == [safe_w] * 4


def test_a_slip_in_the_config_keeps_nobody_from_the_daemons(site):
    curtail(site)
    site.lab.config_path.write_text(site.first_config + "bogus = 1\n")
    assert site.json("curtail", "--clear")["curtailments"] == []


def test_a_higher_curtailment_lifts_no_lower_one_and_says_so(site):
    curtail(site, "70%")
    done = site.attempt("slurm-power", "curtail", "rpp1", "--to", "90%")
    assert (done.returncode, "curtailment to 4480 W still holds in place of 5760 W" in done.stderr) == (0, True)
    assert [curtailment["held_lower_to_w"] for curtailment in site.json("curtail")["curtailments"]] == [None, 4480]


def test_a_curtailment_ends_by_itself(site):
    curtail(site, "70%", "--for", "2s")
    assert "by the clock" in site.wait_event("uncurtail")["summary"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("rpp9", "--to", "80%"), 1, '"rpp9" is not a device of the power tree; try rpp'),
        (("rpp1", "--to", "1MW"), 1, "outside rpp1's budget; give up to 6400 W"),
        (("rpp1", "--to", "80"), 2, '"80" is not a budget with a unit; write it like 80% or 150kW'),
        (("rpp1", "--to", "80%", "--at", "2020-01-01T08:00"), 2, "is past; give a time within the next year"),
        (("rpp1",), 2, "name a device and its new budget"),
    ],
)
def test_a_bad_curtailment_changes_nothing(site, arguments, status, message):
    done = site.attempt("slurm-power", "curtail", *arguments)
    assert done.returncode == status
    assert message in done.stderr
    assert site.json("curtail")["curtailments"] == []
