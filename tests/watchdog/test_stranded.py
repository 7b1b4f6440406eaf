from dataclasses import replace

import pytest

from slurm_power.slurm.records import JobId
from tests.watchdog.world import World


def completing_on_n2(settings=""):
    world = World(settings)
    world.run_job(1, "n2", "n1")
    world.kills_hang = True
    return world


@pytest.mark.parametrize(("settings", "nodes"), [("", ["n2"]), ("end_stranded_steps = false", [])])
def test_agents_are_told_of_a_run_that_waits_for_a_dead_node(settings, nodes, monkeypatch):
    world = completing_on_n2(settings)
    requeue = world._requeue
    monkeypatch.setattr(world, "_requeue", lambda job: (setattr(world, "kills_hang", True), requeue(job)))
    world.fall_silent("n1")
    world.settle()
    assert (world.jobs[1].state, list(world.stranded)) == ("COMPLETING", nodes)


def test_after_another_fault_steps_get_their_kill_wait_first():
    world = completing_on_n2()
    world.settle(world.finding(is_node_wide=True))
    assert (world.jobs[1].state, world.stranded) == ("COMPLETING", {})
    world.wait(30)
    assert list(world.stranded["n2"]) == [1]


@pytest.mark.parametrize(("settings", "jobs"), [("", [7]), ("end_stranded_steps = false", [])])
def test_a_node_that_wakes_ends_its_old_steps_until_it_returns_to_service(settings, jobs):
    world = World(f"probation_s = 1\n{settings}")
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n2", "n1")
    world.fall_silent("n1")
    world.settle()
    world.run_job(7, "n2", "n3", attempt=1)
    world.settle()
    assert not world.stranded
    world.heartbeat()
    world.settle()
    assert list(world.stranded.get("n1", ())) == jobs
    world.wait(100)
    assert not world.stranded


def test_a_node_that_wakes_ends_the_old_steps_of_every_part_of_a_heterogeneous_job():
    world = World("probation_s = 1")
    world.set_node("n1", "ALLOCATED")
    for offset, node in enumerate(("n2", "n1")):
        world.run_job(7 + offset, node)
        world.jobs[7 + offset] = replace(world.jobs[7 + offset], id=JobId(raw=7 + offset, het_id=7, het_offset=offset))
    world.fall_silent("n1")
    world.settle()
    for raw, job in world.jobs.items():
        world.jobs[raw] = replace(job, state="RUNNING", attempt=1, nodes=(f"n{raw - 5}",))
    world.settle()
    world.heartbeat()
    world.settle()
    assert set(world.stranded["n1"]) == {7, 8}
