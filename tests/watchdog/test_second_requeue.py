from dataclasses import replace

import pytest

from slurm_power.slurm.dependencies import Dependent, without_failed
from slurm_power.slurm.records import SLURM_SAVES_S
from tests.watchdog.world import World


def completing_on_a_dead_node(release, *, nodes=("n1",), can_requeue=True):
    world = World()
    world.slurm_version = release
    for node in nodes:
        world.set_node(node, "COMPLETING")
    world.run_job(7, *nodes, attempt=1, can_requeue=can_requeue)
    world.jobs[7] = replace(world.jobs[7], state="COMPLETING")
    world.fall_silent(*nodes)
    while not world.did("set_down"):
        world.step()
        assert world.now < 2000
    return world


@pytest.mark.parametrize(
    ("release", "state", "second_requeues"),
    [((23, 2), "PENDING", 1), ((23, 11), "PENDING", 0), ((23, 2), "CANCELLED", 0)],
)
def test_a_requeue_that_an_old_slurm_leaves_unfinished_is_made_again_once(release, state, second_requeues):
    world = completing_on_a_dead_node(release)
    world.jobs[7] = replace(world.jobs[7], state=state)
    world.settle()
    world.wait(SLURM_SAVES_S)
    assert (len(world.did("cancel_and_requeue")), world.journal.second_requeues) == (second_requeues, {})


@pytest.mark.parametrize("away_s", [0, 3600])
def test_a_second_requeue_that_was_cut_short_after_the_cancellation_is_finished(away_s):
    world = completing_on_a_dead_node((22, 5))
    world.step(obeys=False)
    world.jobs[7] = replace(world.jobs[7], state="CANCELLED")
    world.wait(away_s)
    assert (world.jobs[7].state, world.jobs[7].attempt) == ("PENDING", 2)


def test_a_job_that_slurm_would_not_let_us_requeue_is_not_cancelled():
    world = completing_on_a_dead_node((22, 5), can_requeue=False)
    world.settle()
    assert world.did("cancel_and_requeue") == []


def test_a_job_whose_last_two_nodes_go_down_together_is_requeued_twice():
    world = completing_on_a_dead_node((22, 5), nodes=("n1", "n2"))
    world.settle()
    assert len(world.did("cancel_and_requeue")) == 1


def test_a_crashed_job_that_is_requeued_as_its_node_goes_down_is_requeued_twice():
    world = World()
    world.slurm_version, world.kills_hang = (22, 5), True
    world.set_node("n1", "COMPLETING")
    world.run_job(7, "n1")
    world.end_job(7, "COMPLETING", "NonZeroExitCode", batch_host="n2")
    world.fall_silent("n1")
    world.settle()
    order = ["requeue", "postpone", "set_down", "cancel_and_requeue"]
    assert world.order_of(*order) == order
    assert (world.jobs[7].attempt, world.command_names[-1]) == (2, "clear_requeue_delay")


def test_a_cancellation_that_came_just_before_ours_stands():
    world = completing_on_a_dead_node((22, 5))
    world.step()
    world.set_state(7, "CANCELLED", attempt=1)  # The second requeue found it so, and left it.
    world.settle()
    assert (world.jobs[7].state, len(world.did("cancel_and_requeue"))) == ("CANCELLED", 1)


def requeued_task_on_a_dead_node(*, has_fence=True, **detail):
    world = World(has_fence=has_fence)
    world.slurm_version = (22, 5)
    world.set_node("n1", "COMPLETING")
    world.run_job(7, "n1", attempt=1, array_id=5, **detail)
    world.set_state(7, "COMPLETING")
    world.dependents = [Dependent(8, 1, "afterok:5")]
    world.fall_silent("n1")
    return world


@pytest.mark.parametrize("ended_at", [None, 5000])
@pytest.mark.parametrize("reason", ["", "JobHeldUser"])
def test_an_arrays_task_is_cancelled_before_its_node_goes_down(ended_at, reason):
    world = requeued_task_on_a_dead_node(ended_at=ended_at, reason=reason)
    world.settle()
    ((jobs, dependents, downs),) = world.did("cancel_and_requeue")
    assert [(job.state, is_held) for job, is_held in jobs] == [("COMPLETING", bool(reason))]
    assert dependents == ((8, "5_7"),)
    assert world.command_names.index("cancel_and_requeue") < world.command_names.index("set_down")
    assert [down.arguments for down in downs] == world.did("set_down")
    world.wait(SLURM_SAVES_S)
    assert (world.jobs[7].attempt, world.journal.second_requeues, len(world.did("restore"))) == (2, {}, 1)


def test_all_the_tasks_of_a_node_are_cancelled_before_it_goes_down():
    world = requeued_task_on_a_dead_node()
    world.run_job(9, "n1", attempt=1, array_id=5)
    world.set_state(9, "COMPLETING")
    world.settle()
    ((jobs, _, downs),) = world.did("cancel_and_requeue")
    assert ([job.id.raw for job, _ in jobs], len(downs)) == ([7, 9], 1)


def test_down_waits_for_a_snapshot_that_knows_a_newly_requeued_task():
    world = requeued_task_on_a_dead_node()
    world.set_state(7, "RUNNING")
    world.refuses = ("set_down",)
    world.settle()
    world.set_state(7, "COMPLETING")
    world.refuses = ()
    world.step()
    assert (len(world.did("postpone")), world.did("cancel_and_requeue", "set_down")) == (1, [])
    world.step()
    assert world.order_of("cancel_and_requeue", "set_down") == ["cancel_and_requeue", "set_down"]


def test_a_task_that_has_ended_on_a_dead_node_is_not_requeued_again():
    world = requeued_task_on_a_dead_node(ended_at=990)
    while not world.did("set_down"):
        world.step()
        assert world.now < 2000
    world.set_state(7, "CANCELLED")
    world.settle()
    assert (world.did("cancel_and_requeue"), world.journal.second_requeues) == ([], {})


@pytest.mark.parametrize("away_s", [0, 90, 3600])
def test_a_task_that_we_have_cancelled_is_requeued_however_late_its_node_goes_down(away_s):
    world = requeued_task_on_a_dead_node()
    world.refuses = ("cancel_and_requeue", "set_down")
    world.settle()
    world.change(7, ended_at=990)
    world.wait(away_s)
    world.set_state(7, "CANCELLED", nodes=())
    world.refuses = ()
    world.settle()
    assert (world.jobs[7].state, world.jobs[7].attempt) == ("PENDING", 2)


def test_after_anothers_down_an_arrays_task_is_left_to_slurm():
    world = requeued_task_on_a_dead_node(has_fence=False)
    world.settle()
    world.set_node("n1", "DOWN", "DRAIN", reason="dead")
    world.set_state(7, "PENDING", nodes=())
    world.change(7, batch_host="n1")
    world.settle()
    assert (world.did("cancel_and_requeue"), world.journal.second_requeues) == ([], {})


@pytest.mark.parametrize(("reason", "is_users"), [("JobHeldAdmin", False), ("JobHeldUser", True)])
def test_an_admins_hold_does_not_become_one_that_its_user_may_undo(reason, is_users):
    world = completing_on_a_dead_node((22, 5))
    world.change(7, reason=reason)
    world.settle()
    assert [is_held for _, is_held in world.did("cancel_and_requeue")[0][0]] == [is_users]


@pytest.mark.parametrize("array_id", [None, 5])
@pytest.mark.parametrize("nodes", [("n1", "n2"), ("n1", "n2", "n3")])
def test_the_last_dead_node_of_a_running_job_goes_down_once_the_job_is_watched(nodes, array_id):
    world = World(nodes=20)
    world.slurm_version, world.refuses = (22, 5), ("set_down",)
    world.run_job(7, *nodes, array_id=array_id)
    world.fall_silent(*nodes)
    world.settle()
    assert [down.arguments[0] for down in world.refused] == list(nodes[:-1])
    for node in nodes[:-1]:
        world.set_node(node, "DOWN", "DRAIN", reason=world.nodes[node].reason)
    world.set_state(7, "COMPLETING", attempt=1, nodes=nodes[-1:])
    world.refuses = ()
    world.settle()
    assert world.command_names.index("postpone") < world.command_names.index("set_down")
    assert (world.jobs[7].attempt, len(world.did("cancel_and_requeue")), world.command_names[-1]) == (
        2,
        1,
        "clear_requeue_delay",
    )


@pytest.mark.parametrize(("release", "is_one_by_one"), [((22, 5), True), ((23, 11), False)])
def test_the_page_has_an_old_slurms_nodes_marked_down_one_by_one(release, is_one_by_one):
    world = World(has_fence=False)
    world.slurm_version = release
    for node in ("n1", "n2"):
        world.set_node(node, "ALLOCATED")
    world.run_job(7, "n1", "n2")
    world.fall_silent("n1", "n2")
    world.settle()
    assert ("NodeName=n[1-2]" not in world.event("not_fenced").summary) == is_one_by_one


@pytest.mark.parametrize("state", ["COMPLETING", "PENDING", "CANCELLED"])
def test_a_second_requeue_that_a_crash_of_slurmctld_has_undone_is_made_again(state):
    world = completing_on_a_dead_node((22, 5))
    world.dependents = [Dependent(8, 1, "afterok:7")]
    world.settle()
    world.set_state(7, state, attempt=1, nodes=("n1",) if state == "COMPLETING" else ())
    world.change(7, batch_host="n1")
    if state == "COMPLETING":
        world.set_node("n1", "COMPLETING", "DRAIN", reason=world.nodes["n1"].reason)
    world.dependents = [Dependent(8, 1, "after:7+99999")]
    world.wait(60)
    assert (world.jobs[7].state, world.jobs[7].attempt, len(world.did("cancel_and_requeue"))) == ("PENDING", 2, 2)
    assert world.dependents == [Dependent(8, 1, "afterok:7")]


def test_a_dependency_whose_return_a_crash_of_slurmctld_has_undone_is_given_back_again():
    world = completing_on_a_dead_node((22, 5))
    world.dependents = [Dependent(8, 1, "afterok:7")]
    world.settle()
    world.dependents = [Dependent(8, 1, "after:7+99999")]
    world.wait(60)
    assert world.dependents == [Dependent(8, 1, "afterok:7")]


def test_its_dependents_wait_for_something_else_meanwhile():
    world = completing_on_a_dead_node((22, 5))
    waits = {8: "afterany:7", 9: "afterok:3:7,after:4", 10: "singleton", 11: "afterany:77", 12: "afterany:7_2"}
    world.dependents = [Dependent(raw, 1, text) for raw, text in waits.items()]
    world.settle()
    assert world.did("cancel_and_requeue")[0][1] == ((8, "7"), (9, "7"), (10, "7"))
    assert world.did("restore") == [(tuple(waits.items())[:3],)]


@pytest.mark.parametrize(("batch_host", "second_requeues"), [("n2", 1), ("", 0)])
def test_whoever_marks_the_node_down_a_job_is_requeued_again_just_if_slurm_has_left_its_requeue_unfinished(
    batch_host, second_requeues
):
    world = World(has_fence=False)
    world.slurm_version = (22, 5)
    world.set_node("n1", "COMPLETING")
    world.run_job(7, "n1", "n2", attempt=1)
    world.set_state(7, "COMPLETING")
    world.fall_silent("n1")
    world.settle()
    world.wait(60)
    assert (len(world.did("postpone")), world.did("set_down")) == (2, [])
    world.set_node("n1", "DOWN", "DRAIN", reason="dead")
    world.set_state(7, "PENDING", nodes=())
    world.change(7, batch_host=batch_host)
    world.settle()
    world.wait(SLURM_SAVES_S)
    assert (len(world.did("cancel_and_requeue")), world.journal.second_requeues) == (second_requeues, {})


@pytest.mark.parametrize(
    ("shown", "anew"),
    [
        ("afterok:3(failed),afterok:7(unfulfilled)", None),
        ("afterok:3_*(failed),afterok:7(failed)", None),
        ("afterok:3(failed)?afterok:7(failed)", "afterok:7"),
        ("afterok:3_1(failed)?afterok:4(failed)", None),
        ("afterok:7(failed),after:8_*+5(unfulfilled)", "afterok:7,after:8+5"),
    ],
)
def test_a_dependency_on_a_forgotten_job_that_failed_is_never_set_anew(shown, anew):
    assert without_failed(shown, lambda job: job != "7") == anew
