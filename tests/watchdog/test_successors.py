"""A failed job is not restarted beside a job that its failure has let go ahead."""

import pytest

from slurm_power.slurm.dependencies import Dependent
from slurm_power.slurm.records import Job, JobId
from tests.watchdog.world import World

FAILS_AT = 1000


def named(raw_id, submitted_at, eligible_at, attempt, name):
    times = {"submitted_at": submitted_at, "eligible_at": eligible_at or None}
    return Job(id=JobId(raw=raw_id), state="PENDING", attempt=attempt, name=name, **times)


def crashed(state="COMPLETING"):
    world = World()
    world.run_job(7, "n1")
    world.end_job(7, state, "NonZeroExitCode", exit=(1, 0))
    world.user_jobs[7] = named(7, 900, 900, 0, "train")
    return world, world.finding(attempts={7: 0})


@pytest.mark.parametrize(
    ("other", "gives_way"),
    [
        pytest.param(named(8, 900, FAILS_AT, 0, "train"), True, id="a singleton that is freed"),
        pytest.param(named(8, 900, 0, 0, "train"), False, id="one that still waits"),
        pytest.param(named(8, 900, FAILS_AT, 0, "other"), False, id="another chain"),
        pytest.param(named(8, 900, FAILS_AT - 1, 0, "train"), False, id="freed before"),
        pytest.param(named(8, 900, FAILS_AT + 600, 0, "train"), False, id="with a start time"),
        pytest.param(named(8, FAILS_AT, FAILS_AT, 0, "train"), False, id="just submitted"),
        pytest.param(named(8, 997, FAILS_AT, 1, "train"), False, id="restarted"),
        pytest.param(named(7, 900, FAILS_AT, 0, "train"), False, id="the next task under a throttle"),
    ],
)
def test_only_a_freed_job_of_the_same_name_takes_a_crashed_jobs_place(other, gives_way):
    world, finding = crashed()
    world.user_jobs[8] = other
    world.settle(finding)
    assert (len(world.did("requeue")), world.did("cancel_waiting")) == (not gives_way, [])
    if gives_way:
        assert "job 8" in world.event("recovery_ended").summary


@pytest.mark.parametrize("is_node_back", [True, False])
@pytest.mark.parametrize(("waits_for", "gives_way"), [(7, True), (77, False)])
def test_a_job_that_must_end_first_stays_failed_once_its_dependent_is_freed(waits_for, gives_way, is_node_back):
    world = World()
    world.run_job(7, "n1", "n2")
    world.user_jobs = {7: named(7, 900, 900, 0, "train"), 8: named(8, 900, 0, 0, "clean up")}
    world.dependents = [Dependent(8, 1, f"afterany:{waits_for}")]
    world.fall_silent("n2", verdict="suspect")
    world.end_job(7, "COMPLETING", "NonZeroExitCode", exit=(140, 0), has_unanswered_launch=True)
    world.settle()
    if is_node_back:
        world.heartbeat("n2")
    world.set_state(7, "FAILED")
    world.dependents, world.user_jobs[8] = [], named(8, 900, int(world.now), 0, "clean up")
    for _ in range(10):
        world.settle()
    assert (len(world.did("requeue")), world.kinds.count("recovery_ended")) == (not gives_way, gives_way)


def test_a_requeue_that_crosses_with_the_successors_release_is_undone():
    world, finding = crashed()
    world.step(finding)
    while not world.did("requeue"):
        assert world.now < FAILS_AT + 5
        world.step()
    world.user_jobs[8] = named(8, 900, FAILS_AT, 0, "train")
    world.refuses = ("cancel_waiting",)
    world.settle()
    world.refuses = ()
    world.settle()
    assert (world.jobs[7].state, world.did("clear_requeue_delay"), world.reservations) == ("CANCELLED", [], set())
    assert "job 8" in world.event("recovery_ended").summary
