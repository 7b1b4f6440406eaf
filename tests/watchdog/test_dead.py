import socket
import threading
from dataclasses import replace

import pytest

from slurm_power.slurm.knock import knock
from slurm_power.watchdog import commands as c
from slurm_power.watchdog.nodes.liveness import Roll
from slurm_power.wire.messages import Heartbeat
from tests.watchdog.world import World


def test_a_dead_nodes_job_keeps_its_other_nodes_and_slurm_does_the_requeue():
    world = World()
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", "n2")
    world.fall_silent("n1")
    world.settle()
    assert world.deeds == ["Drain", "KeepNodes", "SetDown", "Place", "ClearDelay"]
    assert world.nodes["n1"].reason.startswith("pwr:dead")
    world.heartbeat()
    world.wait(1)
    world.wait(300)
    assert world.did(c.Return) == [c.Return("n1", is_down=True)]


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


def test_many_silent_nodes_suggest_the_network_so_none_is_marked_down():
    world = World()
    world.fall_silent("n1")
    world.fall_silent("n2", "n3", verdict="suspect")
    world.settle()
    assert (world.commands, world.kinds) == ([], ["brake"])
    world.heartbeat("n2")
    world.heartbeat("n3")
    world.settle()
    assert (world.drained, "brake_released" in world.kinds) == (["n1"], True)


def test_nodes_that_die_one_by_one_meet_the_same_limit():
    world = World()
    for node in ("n1", "n2", "n3"):
        world.fall_silent(node)
        world.settle()
    assert (world.drained, world.kinds.count("brake")) == (["n1", "n2"], 1)


@pytest.mark.parametrize("may_kill", [False, True])
def test_killing_a_job_for_good_is_opt_in(may_kill):
    world = World(f"down_may_kill = {str(may_kill).lower()}")
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", can_requeue=False)
    world.fall_silent("n1")
    world.settle()
    assert (world.drained, bool(world.did(c.SetDown)), "not_requeued" in world.kinds) == (["n1"], may_kill, True)
    world.end_job(7, "CANCELLED")
    world.settle()
    assert len(world.did(c.SetDown)) == 1


def verdicts(roll, *answers):
    found = []
    for number, answer in enumerate(answers):
        roll.note_knock("n1", answer, began_s=20 + 10 * number)
        found.append(roll.silences(since_s=10)["n1"].verdict)
    return found


def test_two_knocks_in_a_row_must_fail():
    roll = Roll()
    roll.hear(Heartbeat(node="n1", boot_id=""), "", 0, 0)
    expected = ["suspect", "answers", "suspect", "unknown", "suspect", "dead"]
    assert verdicts(roll, "silent", "answers", "refused", "unknown", "silent", "refused") == expected


def test_a_refusal_does_not_count_against_a_node_whose_goodbye_may_have_been_missed():
    roll = Roll()
    roll.inherit({"n1": 0}, 0, 0)
    assert verdicts(roll, "refused", "refused", "silent", "silent") == ["unknown", "unknown", "suspect", "dead"]


def test_a_death_dates_from_the_last_sign_of_life_that_any_watchdog_had():
    first, second, third = Roll(), Roll(), Roll()
    for node, at in (("n1", 1000), ("n2", 1000), ("ahead", 5000)):
        first.hear(Heartbeat(node=node, boot_id=""), "", 0, at)
    second.inherit(first.alive_at(), 0, 1020)
    third.inherit(second.alive_at(), 0, 1040)
    assert not third.silences(since_s=-1)
    third.note_knock("n2", "answers", 15)
    assert {node: s.since for node, s in third.silences(since_s=1).items()} == {"n1": 1000, "n2": 1055, "ahead": 1020}


def test_nothing_follows_a_goodbye_or_our_own_stall():
    roll = Roll()
    for node in ("n1", "n2"):
        roll.hear(Heartbeat(node=node, boot_id=""), "", 0, 0)
    roll.hear(Heartbeat(node="n1", boot_id="", is_goodbye=True), "", 1, 1)
    assert list(roll.silences(since_s=50)) == ["n2"]
    roll.excuse(60)
    assert not roll.silences(since_s=50)


def test_a_knock_tells_a_live_server_from_a_frozen_and_a_stopped_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert knock("127.0.0.1", port, 0.1) == "silent"
        server.accept()[0].close()
        threading.Thread(target=lambda: server.accept()[0].close()).start()
        assert knock("127.0.0.1", port, 30) == "answers"
    assert knock("127.0.0.1", port, 30) == "refused"


@pytest.mark.parametrize(("batch_host", "is_rescued"), [("n1", False), ("n2", True)])
def test_a_job_whose_failure_the_node_lived_to_report_is_not_rescued(batch_host, is_rescued):
    world = World()
    world.run_job(7, "n1", "n2")
    world.end_job(7, "FAILED")
    world.details[7] = replace(world.details[7], batch_host=batch_host)
    world.fall_silent("n1")
    world.settle()
    assert bool(world.did(c.Requeue)) == is_rescued


def test_a_node_dies_when_its_slurmd_last_answers_and_not_when_its_agent_does():
    roll = Roll()
    roll.hear(Heartbeat(node="n1", boot_id=""), "", 0, 5000)
    verdicts(roll, "answers", "answers", "silent", "silent")
    assert roll.silences(since_s=10)["n1"][:3] == ("dead", 5030, True)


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


def moved_off_a_node_that_woke(after_s):
    world = World("probation_s = 1")
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", "n2")
    world.fall_silent("n1")
    world.settle()
    world.run_job(7, "n2", "n3", attempt=1)
    world.wait(100)
    world.heartbeat()
    world.step()
    world.wait(after_s)
    return world


@pytest.mark.parametrize(("after_s", "requeues"), [(0, 1), (20, 1), (90, 0)])
def test_a_job_that_fails_as_its_old_node_wakes_is_rescued_once(after_s, requeues):
    world = moved_off_a_node_that_woke(after_s)
    world.end_job(7, "FAILED")
    world.settle()
    assert len(world.did(c.Requeue)) == requeues
    world.run_job(7, "n2", "n3", attempt=2)
    world.settle()
    world.end_job(7, "FAILED")
    world.wait(60)
    assert (len(world.did(c.Requeue)), world.journal.incidents) == (requeues, {})


def test_a_job_that_moves_twice_is_one_job_in_the_drain_event():
    world = moved_off_a_node_that_woke(0)
    world.end_job(7, "FAILED")
    world.settle()
    assert "jobs: 1 requeued;" in world.event("drain").summary


def test_a_thawed_node_is_not_returned_while_its_old_runs_may_still_be_ending():
    world = World("probation_s = 1")
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", "n2")
    world.fall_silent("n1")
    world.settle()
    world.heartbeat()
    world.settle()
    assert (world.journal.incidents[1].well_since < world.now - 2, world.did(c.Return)) == (True, [])
    world.wait(35)
    assert len(world.did(c.Return)) == 1


def completing_on_a_dead_node(release, *, nodes=("n1",), can_requeue=True):
    world = World()
    world.release = release
    for node in nodes:
        world.set_node(node, "COMPLETING")
    world.run_job(7, *nodes, attempt=1, can_requeue=can_requeue)
    world.jobs[7] = replace(world.jobs[7], state="COMPLETING")
    world.fall_silent(*nodes)
    while not world.did(c.SetDown):
        world.step()
        assert world.now < 2000
    return world


@pytest.mark.parametrize(
    ("release", "state", "renewals"), [((23, 2), "PENDING", 1), ((23, 11), "PENDING", 0), ((23, 2), "CANCELLED", 0)]
)
def test_a_requeue_that_an_old_slurm_leaves_unfinished_is_renewed_once(release, state, renewals):
    world = completing_on_a_dead_node(release)
    world.jobs[7] = replace(world.jobs[7], state=state)
    world.settle()
    assert (len(world.did(c.Renew)), world.journal.renewals) == (renewals, {})


@pytest.mark.parametrize("away_s", [0, 3600])
def test_a_renewal_that_was_cut_short_after_the_cancellation_is_finished(away_s):
    world = completing_on_a_dead_node((22, 5))
    world.step(obeys=False)
    world.jobs[7] = replace(world.jobs[7], state="CANCELLED")
    world.wait(away_s)
    assert (world.jobs[7].state, world.jobs[7].attempt) == ("PENDING", 2)


def test_a_job_that_slurm_would_not_let_us_requeue_is_not_cancelled():
    world = completing_on_a_dead_node((22, 5), can_requeue=False)
    world.settle()
    assert world.did(c.Renew) == []


def test_a_job_whose_last_two_nodes_go_down_together_is_renewed():
    world = completing_on_a_dead_node((22, 5), nodes=("n1", "n2"))
    world.settle()
    assert len(world.did(c.Renew)) == 1


def test_a_crashed_job_that_is_requeued_as_its_node_goes_down_is_renewed_and_can_still_be_rescued():
    world = World()
    world.release, world.kills_hang = (22, 5), True
    world.set_node("n1", "COMPLETING")
    world.run_job(7, "n1")
    world.end_job(7, "COMPLETING", "NonZeroExitCode")
    world.fall_silent("n1")
    world.settle()
    order = [c.Requeue, c.Postpone, c.SetDown, c.Renew]
    assert [type(command) for command in world.did(*order)] == order
    world.run_job(7, "n2", attempt=2)
    world.wait(100)
    world.heartbeat()
    world.step()
    world.end_job(7, "FAILED")
    world.settle()
    assert len(world.did(c.Requeue)) == 2
