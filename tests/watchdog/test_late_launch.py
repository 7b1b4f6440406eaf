"""Jobs whose launch a dead node has missed."""

from dataclasses import replace

import pytest

from slurm_power.service.pause import Pause
from slurm_power.watchdog import commands as c
from tests.watchdog.world import World

LAUNCH_HOLD = "launch failed requeued held"


def ending_on_a_dead_node(reason):
    world = World()
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", attempt=1)
    world.end_job(7, "COMPLETING", reason)
    world.jobs[7] = replace(world.jobs[7], eligible_at=world.now + 121)
    world.fall_silent("n1")
    return world


@pytest.mark.parametrize(("reason", "restarts"), [("Prolog", 1), ("None", 0)])
def test_a_job_that_slurm_has_requeued_for_a_lost_launch_does_not_wait_out_the_delay(reason, restarts):
    world = ending_on_a_dead_node(reason)
    world.settle()
    world.settle()
    assert (len(world.did(c.ClearDelay)), world.kinds.count("requeue")) == (restarts, restarts)
    assert not world.did(c.Requeue)


def test_a_job_that_was_cancelled_in_its_launch_is_not_said_to_be_requeued():
    world = ending_on_a_dead_node("Prolog")
    while not world.did(c.SetDown) and world.now < 1100:
        world.step()
    world.end_job(7, "CANCELLED")
    world.settle()
    assert ("requeue" in world.kinds, "it is CANCELLED" in world.event("recovery_ended").summary) == (False, True)


def moved_off(reason="Prolog", dead=("n1",)):
    world = World("probation_s = 1")
    for node in dead:
        world.set_node(node, "ALLOCATED")
    world.run_job(7, "n1", "n2", reason=reason)
    world.fall_silent(*dead)
    world.settle()
    world.run_job(7, "n3", "n4", attempt=1)
    world.wait(1000)
    world.commands.clear()
    return world


def hold(world, attempt=2, reason=LAUNCH_HOLD):
    world.jobs[7] = replace(world.jobs[7], attempt=attempt, eligible_at=world.now + 121)
    world.end_job(7, "PENDING", reason)


def outcome(world):
    return len(world.did(c.LiftHold)), world.kinds.count("recovery_stuck")


@pytest.mark.parametrize("attempt", [2, 3])
@pytest.mark.parametrize("heard_after_s", [0, 60])
def test_the_hold_that_a_waking_node_brings_is_lifted_once(attempt, heard_after_s):
    world = moved_off()
    hold(world, attempt)
    world.wait(heard_after_s)
    world.heartbeat()
    world.settle()
    assert (outcome(world), len(world.did(c.ClearDelay))) == ((1, 0), 1)
    world.run_job(7, "n3", "n4", attempt=attempt)
    world.settle()
    hold(world, attempt + 1)  # by the site's prolog on the new nodes
    world.wait(200)
    assert (outcome(world), world.journal.incidents) == ((1, 0), {})


def test_a_run_may_take_kill_wait_to_end_before_its_hold_is_lifted():
    world = moved_off()
    world.heartbeat()
    world.end_job(7, "COMPLETING", LAUNCH_HOLD)
    for _ in range(6):
        world.wait(2)
    hold(world)
    world.settle()
    assert outcome(world) == (1, 0)


@pytest.mark.parametrize("waking", ["n1", "n2"])
def test_either_of_two_dead_nodes_may_bring_the_hold(waking):
    world = moved_off(dead=("n1", "n2"))
    hold(world)
    world.heartbeat(waking)
    world.settle()
    assert outcome(world) == (1, 0)


@pytest.mark.parametrize("before", ["CANCELLED", "COMPLETED", "COMPLETING", "unseen", "paused"])
def test_a_job_that_may_have_ended_stays_held_with_a_page(before):
    world = moved_off()
    if before == "unseen":
        world.now += 60
    elif before == "paused":
        world.pause = Pause(set_by="root", set_at=world.now)
    else:
        world.end_job(7, before)
        world.step()
    hold(world)
    world.heartbeat()
    world.settle()
    assert outcome(world) == (0, 1)
    assert "scontrol release 7; otherwise: scancel 7" in world.event("recovery_stuck").summary


@pytest.mark.parametrize(
    ("at_death", "reason", "heard_after_s"),
    [("None", LAUNCH_HOLD, 0), ("Prolog", "JobHeldAdmin", 0), ("Prolog", LAUNCH_HOLD, 700)],
)
def test_any_other_hold_is_left_alone(at_death, reason, heard_after_s):
    world = moved_off(at_death)
    hold(world, reason=reason)
    world.wait(heard_after_s)
    world.heartbeat()
    world.settle()
    assert outcome(world) == (0, 0)
