import pytest

from tests.watchdog.world import World


@pytest.mark.parametrize(
    ("release", "contains", "apart_s"), [((22, 5), True, 3), ((22, 5), False, 0), ((23, 2), True, 0)]
)
def test_jobs_that_shared_their_nodes_restart_apart_where_slurmd_would_skip_a_container(release, contains, apart_s):
    world = World()
    world.slurm_version, world.prolog_makes_container = release, contains
    for raw in (7, 8):
        world.run_job(raw, "n1", "n2")
    world.settle(world.finding(is_node_wide=True))
    world.settle()
    assert world.jobs[8].eligible_at - world.jobs[7].eligible_at == pytest.approx(apart_s, abs=0.5)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_job_that_would_fail_without_its_prolog_keeps_slurms_delay_beside_another(is_shared):
    world = World()
    world.slurm_version, world.prolog_makes_container = (22, 5), True
    world.run_job(7, "n1", "n2")
    world.run_job(8, "n2" if is_shared else "n3")
    world.settle(world.finding(is_node_wide=True))
    assert bool(world.did("clear_requeue_delay")) != is_shared
