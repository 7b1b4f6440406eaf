"""What dimmerd asks of Slurm."""

import os

import pytest

from slurm_power.config.load import load_config
from slurm_power.lab.cluster import processes
from slurm_power.lab.redfish import panel_draw_w
from slurm_power.service.pause import pause_file
from slurm_power.slurm import reservations
from slurm_power.slurm.reservations import POWER_HOLD
from tests.cluster.dimming import curtail, training

SPEC = {"first_job_id": 700_000}


def test_when_floors_are_not_enough_nodes_are_held_and_flexible_jobs_requeued(site):
    site.configure(site.first_config.replace("[dimmer]", "[dimmer]\nrequeue_flexible = true"))
    normal, flexible = training(site, "-wn1"), training(site, "-wn2", "--power-tier=flexible")
    curtailment = curtail(site, "1700W")
    assert site.wait_event("hold")["details"]["nodes"] == "n[1-2]"
    assert "dimmerd keeps new jobs off n[1-2]" in site.attempt("slurm-power", "doctor").stdout
    assert "rpp1" in site.wait_event("over_budget")["summary"]
    assert "below the GPUs' minimum of 200 W" in site.wait_event("safe_cap_too_low", node="n1")["summary"]

    site.wait_event("requeue", job_id=flexible)
    site.wait_state(flexible, "PENDING", 1)
    site.until("the panel within its budget", lambda: panel_draw_w(site.lab, "rpp1") < curtailment["to_w"])
    assert (site.status(normal).state, site.status(normal).attempt) == ("RUNNING", 0)
    assert "no power on rpp1" in site.cli("job", flexible)

    waiting = site.submit("-wn2", "--gres=gpu:4", "--wrap", "true")
    site.start("-wn3", "--gres=gpu:4")
    assert site.status(waiting).state == "PENDING"
    site.cli("curtail", "--clear")
    site.wait_event("unhold")
    site.wait_state(waiting, "COMPLETED")


@pytest.mark.slow
def test_a_hung_shared_folder_stops_the_requeues_but_no_cap_or_hold(site):
    site.configure(site.first_config.replace("[dimmer]", "[dimmer]\nrequeue_flexible = true"))
    flexible = training(site, "-N2", "-wn[1-2]", "--power-tier=flexible")
    hung = pause_file(load_config(site.lab.config_path).paths.shared_dir, "dimmer")
    os.mkfifo(hung)  # Opening it waits for a writer.
    curtail(site, "1700W")
    site.wait_event("hold")
    site.wait_limits("n1", [200] * 4)
    # Its alert comes well after dimmerd would have requeued.
    assert "does not answer" in site.wait_event("pause")["summary"]
    assert (site.status(flexible).attempt, site.new_events("lease_expired")) == (0, [])
    with hung.open("wb"):
        hung.unlink()
    site.wait_event("requeue", job_id=flexible)


def test_a_hold_is_changed_in_place_and_one_that_was_left_behind_is_swept(site):
    site.cli("lab", "kill", "dimmerd")
    site.start("-wn2", "--gres=gpu:1")
    site.run("scontrol", "create", "ReservationName=admins", "Nodes=n3", "StartTime=now", "Duration=9", "Users=root")
    for nodes in ({"n1"}, {"n2", "n3"}):
        reservations.hold_nodes(site.slurm, POWER_HOLD, nodes, 10)
        assert reservations.nodes_of(site.slurm, POWER_HOLD) == nodes
    site.cli("lab", "start", "dimmerd")
    site.until("the sweep", lambda: reservations.names(site.slurm) == ["admins"])
    reservations.delete(site.slurm, "admins")


@pytest.mark.slow
def test_a_hold_that_comes_back_just_after_its_end_is_ended_again(site):
    training(site, "-N2", "-wn[1-2]")
    curtail(site, "1700W")
    site.wait_event("hold")
    site.cli("curtail", "--clear")
    site.wait_event("unhold")
    reservations.hold_nodes(
        site.slurm, POWER_HOLD, ["n1", "n2"], 10
    )  # as after a crash of slurmctld before its next save
    site.until("its second end", lambda: POWER_HOLD not in reservations.names(site.slurm))


@pytest.mark.slow
def test_a_hold_that_was_made_while_dimmerd_was_frozen_ends_after_it_wakes(site):
    dimmerd = processes(site.lab)["dimmerd"]
    training(site, "-wn1")
    dimmerd.suspend()
    try:
        site.wait_event("lease_expired")
        reservations.hold_nodes(site.slurm, POWER_HOLD, ["n1", "n2"], 10)  # as a standby would
    finally:
        dimmerd.resume()
    site.until("its end", lambda: POWER_HOLD not in reservations.names(site.slurm))


@pytest.mark.slow
def test_a_node_that_slurm_has_powered_down_lends_its_watts_until_it_wakes(site):
    """It comes last, since Slurm then waits for n2 to boot, which a lab's node never does."""
    saving = (
        "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=9999\nSuspendTimeout=1\nResumeTimeout=600\n"
    )
    site.edit_slurm_conf(lambda text: saving + "SlurmctldParameters=power_save_interval=1\n" + text)
    site.reset()
    curtail(site)
    site.cli("lab", "kill", "agent:n2")
    training(site, "-wn1")
    site.until("room for the silent node", lambda: max(site.limits_w("n1")) < 600)
    site.cli("lab", "kill", "slurmd:n2")
    site.run("scontrol", "update", "NodeName=n2", "State=POWER_DOWN")
    site.wait_limits("n1", [700] * 4)
    site.run("scontrol", "update", "NodeName=n2", "State=POWER_UP")
    site.until("room for the waking node", lambda: max(site.limits_w("n1")) < 600)
