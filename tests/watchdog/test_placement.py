"""The boost and the reservation end with their reason."""

import pytest

from slurm_power.slurm.records import JobSize, boosted
from tests.watchdog.world import World

KEPT = "slurm-power-job-7"


def placed():
    world = World()
    world.run_job(7, "n1", "n2", nice=5)
    world.settle(world.finding(attempts={7: 0}))
    assert (world.details[7].nice, world.details[7].reservation) == (boosted(5), KEPT)
    return world


@pytest.mark.parametrize(("state", "nodes"), [("CANCELLED", ()), ("FAILED", ("n2", "n3")), ("COMPLETED", ("n2", "n3"))])
def test_a_boost_on_a_job_that_has_ended_is_taken_back_when_its_user_requeues_it(state, nodes):
    world = placed()
    world.set_state(7, state, nodes=nodes)
    world.settle()
    world.wait(250)
    assert (world.reservations, world.did("set_nice")) == (set(), [])
    world.set_state(7, "PENDING", attempt=2, eligible_at=world.now + 121)
    world.step()
    assert world.details[7].nice == 5
    world.step()
    world.wait(15)
    assert (world.details[7].nice, world.command_names[-1], world.journal.placements) == (5, "set_nice", {})


def test_a_boost_is_forgotten_once_slurm_forgets_the_job():
    world = placed()
    del world.jobs[7]
    world.settle()
    world.wait(15)
    assert (world.journal.placements, world.reservations) == ({}, set())


def test_a_job_that_ran_and_was_requeued_while_the_watchdog_was_away_gets_no_second_boost():
    world = placed()
    world.commands = []
    world.set_state(7, "PENDING", attempt=2, eligible_at=world.now + 121)
    world.settle()
    assert world.command_names == ["set_nice", "delete_for_job"]


@pytest.mark.parametrize(
    ("size", "keeps"),
    [
        (JobSize(4, 2, "gpu:1"), False),
        (JobSize(2, 8, "gpu:1"), False),
        (JobSize(2, 2, "gpu:4"), False),
        (JobSize(1, 1, "gpu:1"), True),
    ],
)
def test_a_job_that_grows_loses_its_boost_and_reservation(size, keeps):
    world = placed()
    world.change(7, size=size)
    world.settle()
    assert (world.details[7].nice != 5, bool(world.reservations)) == (keeps, keeps)


def test_another_job_is_taken_out_of_the_reservation():
    world = placed()
    world.run_job(8, reservation=KEPT)
    world.step()
    assert (world.details[8].reservation, world.details[7].reservation) == ("", KEPT)


def test_a_nice_that_somebody_has_set_since_is_left_alone():
    world = placed()
    world.change(7, nice=-20)
    world.settle()
    world.restart(7, "n2", "n3")
    world.settle()
    assert world.details[7].nice == -20


def test_a_boost_that_a_crash_of_slurmctld_brings_back_is_taken_back_again():
    world = placed()
    world.restart(7, "n2", "n3")
    world.settle()
    world.change(7, nice=boosted(5))
    world.wait(120)
    assert world.details[7].nice == 5


def test_a_job_that_could_be_preempted_gets_no_reservation():
    world = World()
    world.preemptible = {"scavenger"}
    world.run_job(7, "n1", "n2", partition="scavenger")
    world.settle(world.finding(attempts={7: 0}))
    assert world.command_names == ["drain", "requeue", "boost", "clear_requeue_delay"]


def test_the_reservation_ends_when_its_job_leaves_it():
    world = placed()
    world.change(7, reservation="")
    world.step()
    assert not world.reservations


def test_there_is_no_boost_where_it_would_put_the_job_last():
    world = World()
    world.can_boost = False
    world.run_job(7, "n1", "n2")
    world.settle(world.finding(attempts={7: 0}))
    assert (world.details[7].nice, world.details[7].reservation) == (0, KEPT)


def test_two_jobs_that_each_lack_a_node_do_not_keep_their_healthy_ones_from_each_other():
    world = World()
    world.run_job(7, "n1", "n2")
    world.run_job(8, "n3", "n4")
    world.settle(world.finding("n1", attempts={7: 0}), world.finding("n3", attempts={8: 0}))
    assert len(world.reservations) == 2
    world.settle()
    assert (world.reservations, world.details[8].nice) == ({KEPT}, boosted(0))


def test_a_job_that_was_cancelled_with_its_boost_keeps_no_later_job_from_reserving_its_nodes():
    world = placed()
    world.set_state(7, "CANCELLED")
    world.settle()
    world.run_job(8, "n2", "n3")
    world.settle(world.finding("n3", attempts={8: 0}))
    assert world.reservations == {"slurm-power-job-8"}


@pytest.mark.parametrize(
    ("reason", "keeps"), [("Resources", True), ("JobArrayTaskLimit", False), ("QOSGrpGRES", False)]
)
def test_a_job_that_could_not_start_even_with_a_spare_keeps_no_nodes(reason, keeps):
    world = World()
    world.run_job(7, "n1", "n2")
    world.settle(world.finding(is_node_wide=True))
    world.change(7, reason=reason)
    world.wait(10)
    assert (bool(world.reservations), world.details[7].nice < 0) == (keeps, True)


def test_a_job_gets_no_reservation_from_which_it_could_take_others_cores():
    world = World()
    world.has_core_reservation = True
    world.run_job(7, "n1", "n2")
    world.settle(world.finding(is_node_wide=True))
    assert (world.did("keep_for_job"), world.details[7].nice < 0) == ([], True)
