import socket
import threading

import pytest

from slurm_power.history.alerts import dedup_key, resolved_keys, rule_of
from slurm_power.service.pause import Pause
from slurm_power.slurm.records import JobId
from slurm_power.slurm.slurmd import probe
from slurm_power.watchdog.nodes.liveness import Liveness
from slurm_power.watchdog.nodes.probes import FenceState
from slurm_power.wire.messages import Heartbeat
from tests.watchdog.world import World


def test_a_dead_nodes_job_keeps_its_other_nodes_and_slurm_does_the_requeue():
    world = World()
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", "n2")
    world.fall_silent("n1")
    world.settle()
    assert world.command_names == ["drain", "keep_for_job", "set_down", "boost", "clear_requeue_delay"]
    assert world.nodes["n1"].reason.startswith("pwr:dead")
    assert (world.fenced, world.event("drain").details["proof"]) == (["n1"], "fenced")
    world.heartbeat(boot_id="second", cleared_jobs=(7,))
    world.wait(1)
    world.wait(300)
    assert world.did("resume") == [("n1",)]


@pytest.mark.parametrize("verdict", ["answers", "unknown"])
def test_a_silent_agent_alone_only_alerts(verdict):
    world = World()
    world.fall_silent("n1", verdict=verdict)
    world.settle()
    world.heartbeat()
    world.settle()
    assert (world.commands, world.kinds) == ([], ["agent_silent", "agent_back"])


@pytest.mark.parametrize(
    "state",
    ["POWERED_DOWN", "POWERING_DOWN", "POWERING_UP", "REBOOT_ISSUED", "REBOOT_REQUESTED", "MAINTENANCE", "DRAIN"],
)
def test_no_answer_is_expected_of_a_node_that_sleeps_reboots_or_is_being_worked_on(state):
    world = World()
    world.set_node("n1", "IDLE", state)
    world.fall_silent("n1")
    world.settle()
    assert (world.commands, world.kinds) == ([], [])


def dead_under_a_job(*, has_fence=False, **silence):
    world = World(has_fence=has_fence)
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", "n2")
    world.fall_silent("n1", **silence)
    return world


@pytest.mark.parametrize("has_fence", [False, True])
def test_with_no_proof_a_dead_node_is_drained_and_pages_and_its_job_goes_on_when_it_wakes(has_fence):
    world = dead_under_a_job(has_fence=has_fence)
    world.fence_error = "its BMC gives no answer"
    world.settle()
    world.wait(200)
    page = world.event("not_fenced")
    assert (world.command_names, rule_of(page.kind).severity) == (["drain"], "critical")
    assert world.event("drain").details["jobs"][0]["fate"] == "stays"
    assert ("fence_failed" in world.kinds, "State=DOWN" in page.summary) == (has_fence, True)
    world.heartbeat()
    world.settle()
    assert (world.command_names, world.jobs[7].attempt) == (["drain"], 0)
    assert resolved_keys(world.event("not_fenced_ended")) == [dedup_key(page)]


@pytest.mark.parametrize("has_fence", [False, True])
def test_its_peers_reports_are_proof_where_there_is_no_fence_or_it_has_failed(has_fence):
    world = dead_under_a_job(has_fence=has_fence, awaits_peers=True)
    world.fence_error = "its BMC gives no answer"
    world.settle()
    assert (world.command_names, "not_fenced" in world.kinds) == (["drain"], False)
    world.silences["n1"] = world.silences["n1"]._replace(is_isolated=True, awaits_peers=False)
    world.settle()
    assert world.command_names == ["drain", "keep_for_job", "set_down", "boost", "clear_requeue_delay"]


def test_a_job_that_slurms_own_timeout_requeues_keeps_slurms_delay_until_the_node_is_back():
    world = dead_under_a_job()
    world.settle()
    world.obey("set_down", "n1", world.nodes["n1"].reason)
    world.settle()
    assert (world.command_names, "not_fenced_ended" in world.kinds, world.journal.missed_jobs) == (
        ["drain"],
        True,
        {"n1": [7]},
    )
    world.heartbeat()
    world.settle()
    assert world.command_names == ["drain", "clear_requeue_delay"]


def test_a_job_that_crashes_as_its_dead_node_wakes_is_requeued_once_it_has_ended():
    world = dead_under_a_job()
    world.settle()
    world.end_job(7, "COMPLETING", "NonZeroExitCode", batch_host="n2")
    world.heartbeat()
    world.settle()
    assert not world.did("requeue"), "Slurm would lose count of the nodes that have ended it"
    world.set_state(7, "FAILED")
    world.settle()
    assert len(world.did("requeue")) == 1


def test_a_node_that_is_heard_while_it_is_being_fenced_still_has_its_job_moved():
    world = dead_under_a_job(has_fence=True)
    world.fences["n1"] = FenceState()
    world.settle()
    world.heartbeat()
    world.settle()
    del world.heartbeats["n1"]
    world.fences["n1"] = FenceState(world.now)
    world.settle()
    assert (world.jobs[7].attempt, "recovery_ended" in world.kinds) == (1, False)


def test_a_pause_or_an_empty_node_calls_for_no_fence():
    world = dead_under_a_job(has_fence=True)
    world.pause = Pause(set_by="root", set_at=0)
    world.settle()
    world.end_job(7, "COMPLETED")
    world.pause = None
    world.settle()
    assert (world.fenced, world.command_names) == ([], ["drain", "set_down"])


def test_a_node_returns_only_once_its_slurmd_knows_of_the_jobs_that_ended_without_it():
    world = dead_under_a_job(has_fence=True)
    world.configure("probation_s = 1")
    world.settle()
    world.heartbeat()
    world.wait(30)
    assert (world.journal.missed_jobs, world.drained) == ({"n1": [7]}, ["n1"])
    world.heartbeat(cleared_jobs=(7,))
    world.settle()
    assert (world.journal.missed_jobs, world.drained) == ({}, [])


def rack(*names, nodes=8, has_fence=True, **silence):
    world = World(nodes=nodes, has_fence=has_fence)
    for raw, name in enumerate(names, start=7):
        world.set_node(name, "ALLOCATED")
        world.run_job(raw, name)
    world.fall_silent(*names, **silence)
    world.settle()
    return world


@pytest.mark.parametrize(("silence", "fenced"), [({}, 4), ({"is_isolated": True}, 0)])
def test_a_rack_that_fails_together_counts_once_and_is_powered_off_only_for_want_of_other_proof(silence, fenced):
    world = rack("n1", "n2", "n3", "n4", **silence)
    assert ([job.attempt for job in world.jobs.values()], len(world.fenced)) == ([1] * 4, fenced)
    assert {event.details["group"] for event in world.events.values() if event.kind == "drain"} == {1}
    assert "brake" not in world.kinds


def test_a_rack_with_no_proof_pages_once_and_comes_straight_back():
    world = rack("n1", "n2", "n3", has_fence=False)
    assert (world.drained, "n[1-3]" in world.event("not_fenced").summary) == (["n1", "n2", "n3"], True)
    for name in ("n1", "n2", "n3"):
        world.heartbeat(name)
    world.settle()
    assert (world.drained, world.journal.strikes) == ([], {})


def test_most_of_the_cluster_is_never_powered_off():
    world = rack("n1", "n2", "n3", nodes=4)
    assert (world.fenced, world.command_names, world.kinds.count("brake")) == ([], ["drain"] * 3, 1)
    world.heartbeat("n2")
    world.heartbeat("n3")
    world.settle()
    assert (world.fenced, world.drained, "brake_released" in world.kinds) == (["n1"], ["n1"], True)


def test_idle_nodes_count_towards_most_of_the_cluster_even_once_they_are_drained():
    world = World(nodes=8)
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1")
    world.fall_silent(*(f"n{number}" for number in range(1, 8)))
    world.settle()
    assert (world.fenced, world.kinds.count("brake")) == ([], 1)


def test_the_last_of_a_rack_wait_for_their_peers_too():
    world = rack("n1", "n2", "n3", "n4", awaits_peers=True)
    for names in (("n1", "n2"), ("n3", "n4")):
        for name in names:
            world.silences[name] = world.silences[name]._replace(is_isolated=True, awaits_peers=False)
        world.settle()
    assert (world.fenced, len(world.did("set_down"))) == ([], 4)


@pytest.mark.parametrize("boot_id", ["first", "second"])
def test_a_fence_that_has_not_powered_its_node_off_is_found_out(boot_id):
    world = dead_under_a_job(has_fence=True, boot_id="first")
    world.settle()
    world.heartbeat(boot_id=boot_id)
    world.settle()
    assert ("fence_failed" in world.kinds) == (boot_id == "first")


def test_nodes_that_die_one_by_one_meet_the_limit_but_take_no_new_job():
    world = World(nodes=8)
    for node in ("n1", "n2", "n3"):
        world.fall_silent(node)
        world.wait(30)
    assert (world.drained, len(world.did("set_down")), world.kinds.count("brake")) == (["n1", "n2", "n3"], 2, 1)


def test_a_node_that_dies_again_and_again_trips_no_rate_limit():
    world = World("probation_s = 1\nmax_strikes = 9")
    for _ in range(4):
        world.fall_silent("n1")
        world.wait(30)
        world.heartbeat()
        world.settle()
        world.wait(30)
    assert (len(world.did("set_down")), "brake" in world.kinds) == (4, False)


@pytest.mark.parametrize("may_kill", [False, True])
def test_killing_a_job_for_good_is_opt_in(may_kill):
    world = World(f"down_may_kill = {str(may_kill).lower()}")
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", can_requeue=False)
    world.fall_silent("n1")
    world.settle()
    assert (world.drained, bool(world.did("set_down")), "not_requeued" in world.kinds) == (["n1"], may_kill, True)
    world.end_job(7, "CANCELLED")
    world.settle()
    assert (len(world.did("set_down")), world.fenced) == (1, ["n1"] if may_kill else [])


def verdicts(liveness, *answers):
    found = []
    for number, answer in enumerate(answers):
        liveness.note_probe("n1", answer, began_s=20 + 10 * number)
        found.append(liveness.silences(cutoff_s=10)["n1"].verdict)
    return found


def test_two_probes_in_a_row_must_fail():
    liveness = Liveness()
    liveness.note_heartbeat(Heartbeat(node="n1", boot_id=""), "", 0, 0)
    expected = ["suspect", "answers", "suspect", "unknown", "suspect", "dead"]
    assert verdicts(liveness, "silent", "answers", "refused", "unknown", "silent", "refused") == expected


def test_a_refusal_does_not_count_against_a_node_whose_goodbye_may_have_been_missed():
    liveness = Liveness()
    liveness.inherit({"n1": 0}, 0, 0, {})
    assert verdicts(liveness, "refused", "refused", "silent", "silent") == ["unknown", "unknown", "suspect", "dead"]


def test_a_death_dates_from_the_last_sign_of_life_that_any_watchdog_had():
    first, second, third = Liveness(), Liveness(), Liveness()
    for node, at in (("n1", 1000), ("n2", 1000), ("ahead", 5000)):
        first.note_heartbeat(Heartbeat(node=node, boot_id=""), "", 0, at)
    second.inherit(first.alive_at(), 0, 1020, {})
    third.inherit(second.alive_at(), 0, 1040, {})
    assert not third.silences(cutoff_s=-1)
    third.note_probe("n2", "answers", 15)
    assert {node: s.since for node, s in third.silences(cutoff_s=1).items()} == {"n1": 1000, "n2": 1055, "ahead": 1020}


def test_nothing_follows_a_goodbye_or_our_own_stall():
    liveness = Liveness()
    for node in ("n1", "n2"):
        liveness.note_heartbeat(Heartbeat(node=node, boot_id=""), "", 0, 0)
    liveness.note_heartbeat(Heartbeat(node="n1", boot_id="", is_goodbye=True), "", 1, 1)
    assert list(liveness.silences(cutoff_s=50)) == ["n2"]
    liveness.allow_for_stall(60)
    assert not liveness.silences(cutoff_s=50)


def test_a_probe_tells_a_live_server_from_a_frozen_and_a_stopped_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert probe("127.0.0.1", port, 0.1) == "silent"
        server.accept()[0].close()
        threading.Thread(target=lambda: server.accept()[0].close()).start()
        assert probe("127.0.0.1", port, 30) == "answers"
    assert probe("127.0.0.1", port, 30) == "refused"


def test_a_node_dies_when_its_slurmd_last_answers_and_not_when_its_agent_does():
    liveness = Liveness()
    liveness.note_heartbeat(Heartbeat(node="n1", boot_id=""), "", 0, 5000)
    verdicts(liveness, "answers", "answers", "silent", "silent")
    assert liveness.silences(cutoff_s=10)["n1"][:2] == ("dead", 5030)


def test_a_node_that_answers_again_ends_its_recoveries_and_hides_no_other_fault():
    world = World()
    world.set_node("n1", "MIXED")
    world.run_job(7, "n1", "n2")
    world.run_job(8, "n1", can_requeue=False)
    world.fall_silent("n1")
    world.settle()
    world.settle(world.finding("n2", is_node_wide=True))
    world.heartbeat()
    world.settle()
    assert (world.jobs[7].attempt, world.jobs[8].state, world.kinds.count("recovery_ended")) == (1, "RUNNING", 2)


@pytest.mark.parametrize(("batch_host", "age_s", "waits"), [("n1", 5, True), ("n2", 5, False), ("n1", 25, False)])
def test_down_waits_until_slurmctld_has_given_up_on_a_launch_that_it_sent_to_the_dead_node(batch_host, age_s, waits):
    world = World()
    world.run_job(7, "n1", "n2", batch_host=batch_host, started_at=int(world.now - age_s))
    world.fall_silent("n1")
    world.settle()
    assert (world.fenced, not world.did("set_down")) == (["n1"], waits)
    world.wait(21)
    assert world.jobs[7].attempt == 1


@pytest.mark.parametrize(
    ("boot_id", "age_s", "moves"), [("second", 60, True), ("first", 60, False), ("second", 1, False)]
)
def test_a_node_that_is_back_before_any_proof_costs_only_the_runs_that_its_reboot_has_ended(boot_id, age_s, moves):
    world = World(has_fence=False)
    world.run_job(7, "n1", "n2", batch_host="n2", started_at=int(world.now - age_s))
    world.fall_silent("n1")
    world.silences["n1"] = world.silences["n1"]._replace(boot_id="first")
    world.settle()
    world.heartbeat("n1", boot_id=boot_id)
    world.settle()
    assert (world.jobs[7].attempt, world.did("set_down")) == (moves, [])


@pytest.mark.parametrize(("batch_host", "is_requeued"), [("n1", True), ("n2", True), ("n3", False)])
def test_a_job_that_survives_its_dead_nodes_is_requeued_if_one_of_them_had_its_script(batch_host, is_requeued):
    world = World(nodes=20)
    world.refuses = ("set_down",)
    world.run_job(7, "n1", "n2", "n3", batch_host=batch_host)
    world.fall_silent("n1", "n2")
    world.settle()
    for node, left in (("n1", ("n2", "n3")), ("n2", ("n3",))):  # as DOWN does under --no-kill
        world.set_node(node, "DOWN", "DRAIN", reason=world.nodes[node].reason)
        if world.jobs[7].state == "RUNNING":
            world.set_state(7, "RUNNING", nodes=left)
        world.settle()
    assert (len(world.did("requeue")), "recovery_ended" in world.kinds) == (is_requeued, not is_requeued)


def test_a_job_that_fails_with_no_proof_of_its_nodes_death_is_not_run_again_later():
    world = World(has_fence=False)
    world.set_node("n2", "ALLOCATED")
    world.run_job(7, "n1", "n2", batch_host="n1")
    world.fall_silent("n2")
    world.settle()
    world.end_job(7, "COMPLETING", "NonZeroExitCode", exit=(1, 0))
    world.settle()
    world.heartbeat("n2")
    world.set_state(7, "FAILED")
    world.settle()
    assert (world.did("requeue"), "scontrol requeue 7" in world.event("recovery_ended").summary) == ([], True)


def test_a_heterogeneous_job_is_requeued_as_a_whole_before_down():
    world = World()
    for offset, node in enumerate(("n1", "n2")):
        world.run_job(7 + offset, node)
        world.set_state(7 + offset, "RUNNING", id=JobId(raw=7 + offset, het_id=7, het_offset=offset))
    world.fall_silent("n1")
    world.settle()
    assert world.order_of("requeue", "set_down") == ["requeue", "set_down"]
