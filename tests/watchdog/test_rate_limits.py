from dataclasses import replace

import pytest

from slurm_power.history.alerts import dedup_key, resolved_keys
from slurm_power.service.pause import Pause
from tests.watchdog.world import World

DOUBTFUL = {"code": "check-failed"}  # a site's own check, which may fire everywhere by mistake


def test_the_fleet_limit_holds_drains_and_their_requeues_back_for_its_window():
    world = World("max_drains = 2\nmax_drained_percent = 100")
    world.run_job(7, "n3")
    world.settle(*(world.finding(node, is_node_wide=True, **DOUBTFUL) for node in world.nodes))
    assert (world.command_names, world.kinds.count("brake")) == (["drain", "drain"], 1)
    world.heartbeat("n4", boot_id="second")
    world.wait(600)
    assert world.drained == ["n1", "n2", "n3"], "https://github.com/NVIDIA/NVSentinel/issues/450"
    assert resolved_keys(world.event("brake_released")) == [dedup_key(world.event("brake"))]
    assert world.jobs[7].attempt == 1


def test_a_logged_fault_outlasts_a_long_pause():
    world = World()
    world.pause = Pause(set_by="root", set_at=0)
    world.settle(world.finding())
    world.wait(86_400)
    world.pause = None
    world.settle()
    assert world.drained == ["n1"]


def test_the_page_stays_open_while_any_limit_holds_a_node_back():
    world = World("max_drains = 1")
    world.settle(world.finding("n1", **DOUBTFUL), world.finding("n2", **DOUBTFUL))
    world.configure("max_drains = 1\nmax_drained_percent = 90")
    world.settle()
    assert (world.kinds.count("brake"), "brake_released" in world.kinds) == (1, False)


def test_a_dead_node_does_not_wait_for_the_limit_on_drains():
    world = World("max_drains = 0")
    world.fall_silent("n1")
    world.settle()
    assert world.command_names == ["drain", "set_down"]


def test_a_fault_on_half_the_fleet_pages_once_and_takes_no_more_nodes_as_hours_pass():
    """https://github.com/NVIDIA/NVSentinel/pull/1668"""
    world = World(nodes=288)
    for _ in range(24):
        world.step(*(world.finding(f"n{n}", "drain", "power-brake", is_persistent=True) for n in range(1, 145)))
        world.step()
        world.now += 300
    assert (len(world.drained), world.kinds.count("brake")) == (6, 1)
    world.settle(world.finding("n200", "drain", "ib-down"))
    assert "n200" in world.drained, "another kind of fault is still acted on"


def test_faults_that_come_slowly_cannot_take_the_whole_fleet():
    world = World(nodes=50)
    for node in world.nodes:
        world.step(world.finding(node, **DOUBTFUL))
        world.step()
        world.now += 200
    assert len(world.drained) == 10


def test_raising_the_limit_resets_it():
    world = World("max_drains = 1")
    world.settle(world.finding("n1", **DOUBTFUL), world.finding("n2", **DOUBTFUL))
    world.configure("max_drains = 2")
    world.settle()
    assert world.drained == ["n1", "n2"]


def test_a_drain_by_hand_moves_the_jobs_that_the_rate_limit_held_back():
    world = World("max_drains = 0")
    world.run_job(7, "n1")
    world.settle(world.finding(is_node_wide=True, **DOUBTFUL))
    assert not world.commands
    world.set_node("n1", "DRAIN", reason="by hand")
    world.settle()
    assert world.jobs[7].attempt == 1


def fail_in_turn(world, codes, gap_s=0):
    for attempt, (node, code) in enumerate(zip(world.nodes, codes, strict=False)):
        world.run_job(7, node, attempt=attempt)
        world.settle()
        world.settle(world.finding(node, code=code, attempts={7: attempt}))
        world.change(7, reason="")  # Any hold is released.
        world.settle()
        world.now += gap_s
    return [is_held for _, is_held in world.did("requeue")]


def test_a_job_is_restarted_only_so_often():
    world = World("max_requeues = 2")
    assert fail_in_turn(world, ["xid48", "xid79", "xid95", "xid48"]) == [False, False, True, False]
    assert "max_requeues" in world.event("job_held").summary
    assert world.event("job_held").details["is_job_suspect"] is False


def test_the_same_fault_on_node_after_node_holds_the_job_unless_hours_lie_between():
    """https://github.com/ROCm/spur/issues/243"""
    assert fail_in_turn(World(), ["xid119"] * 3) == [False, False, True]
    assert fail_in_turn(World(), ["xid119"] * 3, gap_s=7200) == [False] * 3


def test_one_failure_of_many_nodes_is_not_the_jobs_fault():
    world = World()
    world.run_job(7, "n1", "n2", "n3")
    world.settle(*(world.finding(node, attempts={7: 0}) for node in ("n1", "n2", "n3")))
    assert [is_held for _, is_held in world.did("requeue")] == [False]


def test_an_array_is_not_blamed_for_one_failure_under_several_of_its_tasks():
    world = World()
    for raw, node in enumerate(world.nodes, start=7):
        world.run_job(raw, node, array_id=7)
    for raw, node in enumerate(world.nodes, start=7):
        world.settle(world.finding(node, attempts={raw: 0}))
    assert ([is_held for _, is_held in world.did("requeue")], world.did("hold_waiting_tasks")) == ([False] * 4, [])


@pytest.mark.parametrize(("code", "action"), [("xid63", "drain"), ("xid48", "requeue")])
def test_an_array_is_not_blamed_for_the_hardware_faults_that_its_tasks_meet_in_turn(code, action):
    world = World(nodes=6)
    for raw, node in enumerate(world.nodes, start=7):
        world.run_job(raw, node, array_id=7)
        world.settle(world.finding(node, action, code, attempts={raw: 0}))
    assert (world.did("hold_waiting_tasks"), "job_held" in world.kinds, len(world.drained)) == ([], False, 6)


@pytest.mark.parametrize(("how", "drained"), [("again", 2), ("under other names", 4), ("side by side", 4)])
def test_a_job_that_is_submitted_again_carries_on_its_count(how, drained):
    world = World()
    for raw, node in enumerate(world.nodes, start=7):
        world.run_job(raw, node)
        name = f"bug{raw}" if how == "under other names" else "bug"
        world.suspects[raw] = replace(
            world.jobs[raw], submitted_at=0 if how == "side by side" else world.now, name=name
        )
        world.settle(world.finding(node, "drain", "xid109", attempts={raw: 0}))
    assert len(world.drained) == drained


def test_an_array_that_logs_a_fault_wherever_it_runs_is_held_and_drains_no_more_nodes():
    world = World(nodes=6)
    for raw, node in enumerate(world.nodes, start=7):
        world.run_job(raw, node, array_id=7)
        world.settle(world.finding(node, "drain", "xid109", attempts={raw: 0}))
    assert (world.drained, world.did("hold_waiting_tasks")) == (["n1", "n2"], [(7,)] * 4)


@pytest.mark.parametrize("code", ["xid79", "gpu-lost", "xid48", "sxid12028"])
def test_a_node_that_is_certainly_broken_takes_no_new_job_whatever_the_rate_limit_says(code):
    world = World(nodes=8)
    broken = [f"n{number}" for number in range(1, 8)]
    for raw, node in enumerate(broken, start=1):
        world.run_job(raw, node)
    world.settle(*(world.finding(f"n{raw}", code=code, attempts={raw: 0}) for raw in world.jobs))
    assert (world.drained, [job.attempt for job in world.jobs.values()]) == (broken, [1] * 7)
    assert world.kinds.count("brake") == 1


def test_past_the_limit_jobs_on_the_other_gpus_run_on_until_they_crash_or_the_rate_limit_ends():
    world = World("max_drains = 0")
    for raw in (7, 8, 9):
        world.run_job(raw, "n1")
    on_node = {"attempts": {7: 0}, "node_attempts": {7: 0, 8: 0, 9: 0}}
    world.settle(world.finding(code="xid79", is_node_wide=True, **on_node))
    world.end_job(8, "FAILED")
    world.settle()
    assert [job.attempt for job in world.jobs.values()] == [1, 1, 0]
    world.configure("max_drains = 1")
    world.settle()
    assert (world.jobs[9].attempt, "brake_released" in world.kinds) == (1, True)


def test_a_pause_stops_even_a_certain_drain():
    world = World()
    world.pause = Pause(set_by="root", set_at=0)
    world.settle(world.finding(code="xid79"))
    assert not world.commands


def test_the_limit_does_not_count_nodes_that_are_repaired():
    world = World("max_drains = 1\nmax_drained_percent = 100")
    world.settle(world.finding("n1", **DOUBTFUL))
    world.heartbeat(boot_id="second")
    world.settle()
    world.settle(world.finding("n2", **DOUBTFUL))
    assert (world.drained, "brake" in world.kinds) == (["n1", "n2"], False)


def logged_everywhere(action, code, *, gap_steps):
    world = World(nodes=8)
    world.run_job(7, *world.nodes)
    for node in list(world.nodes):
        world.heartbeat(node, faults=("nvml-hang",) if node == "n2" else ())
        world.step(world.finding(node, action, code, attempts={7: 0}))
        for _ in range(gap_steps):
            world.step()
    world.settle()
    world.settle()
    return world


@pytest.mark.parametrize("gap_steps", [0, 1, 2])
@pytest.mark.parametrize(("action", "code"), [("drain", "xid109"), ("requeue", "xid119")])
def test_one_jobs_xids_on_many_nodes_blame_the_job_and_sound_nodes_come_straight_back(action, code, gap_steps):
    world = logged_everywhere(action, code, gap_steps=gap_steps)
    assert (world.drained, list(world.journal.strikes), "brake" in world.kinds) == (["n2"], ["n2"], False)
    assert (world.details[7].nice, world.reservations) == (0, set())
    assert world.details[7].is_held == ("job_held" in world.kinds) == (action == "requeue")


@pytest.mark.parametrize("code", ["xid74", "xid48", "xid154"])
def test_a_fault_of_the_hardware_on_many_nodes_is_never_the_jobs_doing(code):
    world = logged_everywhere("requeue", code, gap_steps=0)
    assert (len(world.drained), world.details[7].is_held) == (8, False)
