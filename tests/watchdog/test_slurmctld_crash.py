"""slurmctld saves its state late, so a crash can undo what the watchdog has seen done."""

import pytest

from slurm_power.watchdog.nodes.liveness import Liveness
from slurm_power.wire.messages import Heartbeat
from tests.watchdog.world import World


def crash(world):
    world.slurmctld_started_at = int(world.now)
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", "n2")
    world.reservations.clear()


def lose_a_requeue(world, was_seen):
    world.run_job(7, "n1")
    world.step(world.finding(attempts={7: 0}))
    for _ in range(1 + was_seen):
        world.step()
    world.run_job(7, "n1")
    world.slurmctld_started_at = int(world.now)


@pytest.mark.parametrize("is_dead", [False, True])
def test_a_lost_drain_and_requeue_are_made_again_and_counted_once(is_dead):
    world = World()
    crash(world)
    world.wait(10)
    if is_dead:
        world.fall_silent("n1")
    world.settle(*[] if is_dead else [world.finding(attempts={7: 0})])
    first, world.commands = world.command_names, []
    crash(world)
    world.settle()
    assert sorted(world.command_names) == sorted([*first, "revive"])
    assert (world.drained, world.jobs[7].attempt, len(world.journal.strikes["n1"])) == (["n1"], 1, 1)
    assert [kind for kind in world.kinds if kind != "fenced"] == ["drain", "requeue"]
    assert len(world.journal.requeued_at[7]) == 1


def test_a_lost_requeue_is_made_again_although_the_drain_was_saved_and_the_job_ran_again():
    world = World()
    world.run_job(7, "n1", "n2")
    world.settle(world.finding(attempts={7: 0}))
    world.restart(7, "n2", "n3")
    world.settle()
    world.run_job(7, "n1", "n2")
    world.wait(120)
    assert (len(world.did("requeue")), world.jobs[7].attempt) == (2, 1)


@pytest.mark.parametrize("was_seen", [False, True])
def test_a_job_that_our_lost_requeue_has_killed_is_not_taken_for_one_that_its_user_stopped(was_seen):
    world = World()
    lose_a_requeue(world, was_seen)
    world.end_job(7, "FAILED", exit=(0, 15))
    world.settle()
    assert (world.jobs[7].state, world.jobs[7].attempt) == ("PENDING", 1)


@pytest.mark.parametrize("was_seen", [False, True])
def test_an_old_slurm_leaves_the_repeat_of_a_lost_requeue_unfinished_so_it_is_made_again(was_seen):
    world = World()
    world.slurm_version = (22, 5)
    lose_a_requeue(world, was_seen)
    world.leaves_requeues_unfinished = True
    world.settle()
    assert (len(world.did("cancel_and_requeue")), world.command_names[-1]) == (1, "clear_requeue_delay")


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_job_that_may_have_ended_while_slurmctld_was_away_gets_time_to_say_so(has_ended):
    world = World()
    world.run_job(7, "n1", started_at=900)
    world.slurmctld_started_at = int(world.now)
    world.settle(world.finding(attempts={7: 0}))
    assert world.command_names == ["drain"]
    if has_ended:
        world.end_job(7, "COMPLETED")
    world.wait(15)
    assert bool(world.did("requeue")) != has_ended


def test_a_lost_return_to_service_is_made_again():
    world = World("probation_s = 1")
    world.settle(world.finding())
    drained = world.nodes["n1"]
    world.heartbeat(boot_id="second")
    world.settle()
    world.nodes["n1"] = drained
    world.wait(120)
    assert (len(world.did("resume")), world.drained) == (2, [])


def test_a_drain_that_a_failover_loses_is_made_again():
    world = World()
    world.settle(world.finding())
    world.host = "backup"
    world.set_node("n1", "IDLE")
    world.settle()
    assert (len(world.did("drain")), "undrain" in world.kinds) == (2, False)


@pytest.mark.parametrize(("drained_s", "has_restarted"), [(0, False), (20, True)])
def test_an_admins_resume_stands_unless_a_crash_could_explain_it(drained_s, has_restarted):
    world = World()
    world.settle(world.finding())
    world.wait(drained_s)
    world.slurmctld_started_at = int(world.now) if has_restarted else 900
    world.set_node("n1", "IDLE")
    world.settle()
    assert len(world.did("drain")) == 1
    assert "by an admin" in world.event("undrain").summary


@pytest.mark.parametrize("steps", range(6))
def test_a_job_is_moved_again_however_soon_after_its_restart_the_crash_comes(steps):
    world = World()
    crash(world)
    world.wait(10)
    world.settle(world.finding(attempts={7: 0}))
    world.run_job(7, "n2", "n3", attempt=1)
    for _ in range(steps):
        world.step()
    crash(world)
    world.settle()
    assert (world.drained, world.jobs[7].state, world.jobs[7].attempt) == (["n1"], "PENDING", 1)


@pytest.mark.parametrize(("away_s", "boot_id"), [(300, "second"), (86_400, "first")])
def test_a_watchdog_that_was_away_does_not_drain_again_for_a_repaired_or_old_fault(away_s, boot_id):
    world = World()
    world.settle(world.finding(is_node_wide=True))
    world.now += away_s
    world.heartbeat(boot_id=boot_id)
    crash(world)
    world.settle()
    assert (world.command_names, world.jobs[7].attempt) == (["drain"], 0)


@pytest.mark.parametrize(("has_left", "verdicts"), [(False, {"n1": "suspect"}), (True, {})])
def test_a_recalled_node_must_be_found_dead_anew_unless_its_agent_has_spoken_since(has_left, verdicts):
    liveness = Liveness()
    liveness.note_heartbeat(Heartbeat(node="n1", boot_id="first"), "", 0, 0)
    liveness.note_heartbeat(Heartbeat(node="n2", boot_id="first"), "", 50, 50)
    for at_s in (20, 25):
        liveness.note_probe("n1", "refused", at_s)
    assert liveness.silences(40)["n1"].verdict == "dead"
    liveness.stop_watching("n1")
    if has_left:
        liveness.note_heartbeat(Heartbeat(node="n1", boot_id="first", is_goodbye=True), "", 30, 30)
    liveness.watch_again("n1")
    assert {node: silence.verdict for node, silence in liveness.silences(40).items()} == verdicts


def test_a_lost_down_is_made_again_on_fresh_reports_of_the_peers_and_is_no_restart():
    world = World(has_fence=False)
    world.run_job(7, "n1")
    world.fall_silent("n1", is_isolated=True)
    world.settle()
    del world.silences["n1"]  # A node that is DOWN is not watched.
    world.set_node("n1", "COMPLETING", "DRAIN", reason=world.nodes["n1"].reason)
    world.set_state(7, "COMPLETING", nodes=("n1",))
    world.step()
    assert (world.to_probe_again, len(world.did("set_down")), "restart" in world.kinds) == (["n1"], 1, False)
    world.fall_silent("n1", is_isolated=True)
    world.settle()
    assert (len(world.did("set_down")), world.jobs[7].state) == (2, "PENDING")


def test_an_earlier_reason_that_a_crash_brings_back_is_still_ours():
    world = World("probation_s = 1")
    world.settle(world.finding(id="first"))
    first_reason = world.nodes["n1"].reason
    world.heartbeat(boot_id="second")
    world.settle()
    assert world.drained == []
    world.settle(world.finding(id="second", code="xid79", boot_id="second"))
    world.set_node("n1", "IDLE", "DRAIN", reason=first_reason)
    world.settle()
    assert world.drained == ["n1"]
    world.heartbeat(boot_id="third")
    world.settle()
    assert world.drained == []
