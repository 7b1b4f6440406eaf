import pytest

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
