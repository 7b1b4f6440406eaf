"""Drains and recoveries. Each URL is a public bug report against another health checker."""

import pytest
from msgspec.structs import replace

from slurm_power.service.pause import Pause
from slurm_power.watchdog.events import no_action_events
from tests.watchdog.world import World


@pytest.mark.parametrize("lost", ["obeys", "saves"])
@pytest.mark.parametrize("lost_step", range(16))
def test_one_drain_then_one_requeue_whichever_step_is_lost(lost_step, lost):
    world = World()
    fault = world.finding(attempts={7: 0})
    world.run_job(7, "n1", "n2")
    world.run_job(8, "n1")
    for step in range(24):
        if step == 12:
            world.restart(7, "n2", "n3")
        world.step(fault, **{lost: step != lost_step})
    steps = ["drain", "keep_for_job", "requeue", "boost", "clear_requeue_delay", "set_nice", "delete_for_job"]
    assert list(dict.fromkeys(world.command_names))[:7] == steps
    assert (world.command_names.count("drain"), world.command_names.count("requeue")) == (1, 1)
    assert world.command_names.count("notify") in ((1, 2) if lost == "saves" else (1,))
    assert sorted(world.kinds) == ["drain", "requeue", "restart"]
    world.wait(15)
    assert (world.journal.recoveries, world.journal.placements) == ([], {})


def test_the_delay_is_cleared_only_in_a_later_second_than_the_revocation():
    world = World()
    world.run_job(7, "n1")
    world.step(world.finding(is_node_wide=True))
    world.step()
    requeued_at = world.now
    world.settle()
    assert requeued_at + 1 < world.jobs[7].eligible_at < requeued_at + 3


def test_a_job_on_two_failing_nodes_is_requeued_once():
    world = World()
    world.run_job(7, "n1", "n2", "n3")
    world.settle(world.finding("n1", is_node_wide=True), world.finding("n2", is_node_wide=True))
    assert (world.drained, len(world.did("requeue"))) == (["n1", "n2"], 1)
    assert [nodes for _, nodes, *_ in world.did("keep_for_job")] == [("n1", "n2", "n3")]


def test_a_job_in_the_sites_reservation_stays_in_it():
    world = World()
    world.run_job(7, "n1", "n2", reservation="project")
    world.settle(world.finding(is_node_wide=True))
    assert (world.did("keep_for_job"), world.did("boost")[0][1]) == ([], None)


def test_a_second_fault_just_after_a_restart_keeps_the_jobs_own_nice():
    world = World()
    world.run_job(7, "n1", "n2", nice=5)
    world.settle(world.finding(is_node_wide=True))
    world.restart(7, "n3", "n2")
    world.settle(world.finding("n3", is_node_wide=True))
    world.restart(7, "n4", "n2")
    world.settle()
    assert (world.jobs[7].attempt, world.details[7].nice, world.reservations) == (2, 5, set())


@pytest.mark.parametrize(
    ("state", "reason", "age_s", "is_rescued"),
    [
        ("FAILED", "NonZeroExitCode", 0, True),
        ("COMPLETING", "NonZeroExitCode", 0, True),
        ("COMPLETING", "None", 0, False),
        ("FAILED", "NonZeroExitCode", 60, False),
        *((state, "None", 0, False) for state in ("CANCELLED", "COMPLETED", "TIMEOUT", "OUT_OF_MEMORY")),
    ],
)
def test_only_a_job_that_crashed_from_the_fault_is_rescued(state, reason, age_s, is_rescued):
    world = World()
    world.run_job(7, "n1")
    world.end_job(7, state, reason)
    world.now += age_s
    world.settle(world.finding(is_node_wide=True, attempts={7: 0}))
    assert bool(world.did("requeue")) == is_rescued


def test_a_contained_memory_error_moves_only_the_job_that_it_kills():
    world = World()
    for raw in (7, 8):
        world.run_job(raw, "n1")
    world.settle(world.finding(code="xid94", attempts={7: 0, 8: 0}))
    world.end_job(7, "FAILED")
    world.settle()
    assert [job.id.raw for job, _ in world.did("requeue")] == [7]


@pytest.mark.parametrize("doubt", [None, "slurmd", "agent"])
def test_a_process_that_outlives_sigkill_does_not_hold_its_job_if_it_was_sent_that_signal(doubt):
    world = World()
    world.run_job(7, "n1", "n2")
    world.kills_hang = True
    if doubt == "slurmd":
        world.set_node("n1", "NOT_RESPONDING")
    if doubt != "agent":
        world.heartbeat()
    world.settle(world.finding(is_node_wide=True))
    world.wait(25)
    assert not world.did("set_down"), "a job may take all of KillWait to save its state"
    world.wait(15)
    assert world.command_names[3:] == ([] if doubt else ["set_down", "boost", "clear_requeue_delay"])


def test_a_worse_fault_replaces_our_own_reason():
    world = World()
    world.run_job(7, "n1")
    world.settle(world.finding(action="drain", code="xid63"))
    world.settle(world.finding(code="xid79", is_node_wide=True))
    assert world.nodes["n1"].reason == "pwr:xid79 bad; reset; event 1"
    assert (world.jobs[7].attempt, len(world.journal.strikes["n1"])) == (1, 1)


def test_a_storm_is_one_incident_with_a_count():
    """https://github.com/NVIDIA/NVSentinel/issues/1120"""
    world = World()
    first = world.finding()
    world.settle(first)
    world.settle(replace(first, count=800_000), replace(first, count=800_000))
    assert world.event("drain").details["count"] == 800_000
    world.set_node("n1", "IDLE")
    world.settle(replace(first, count=800_001))
    assert not world.drained, "a later count is no new fault"


@pytest.mark.parametrize("state", ["DRAIN", "FAIL", "DOWN"])
def test_an_admins_drain_is_neither_reworded_nor_lifted_but_its_jobs_move(state):
    """https://github.com/mej/nhc/issues/134, https://github.com/NVIDIA/NVSentinel/issues/1424"""
    world = World()
    world.run_job(7, "n1")
    world.set_node("n1", state, reason="ticket 12")
    world.settle(world.finding(is_node_wide=True))
    world.heartbeat(boot_id="second")
    world.wait(1)
    world.wait(86_400)
    assert (world.jobs[7].attempt, world.nodes["n1"].reason, world.did("drain", "resume")) == (1, "ticket 12", [])


@pytest.mark.parametrize("states", [("MIXED", "PLANNED"), ("ALLOCATED", "COMPLETING"), ("A_STATE_OF_2030",)])
def test_no_state_keeps_a_node_from_its_drain(states):
    """https://github.com/mej/nhc/issues/170"""
    world = World()
    world.set_node("n1", *states)
    world.settle(world.finding())
    assert world.drained == ["n1"]


def test_an_admins_resume_cancels_what_was_still_to_come():
    """https://github.com/NVIDIA/NVSentinel/issues/141"""
    world = World('remedies = "reboot"')
    world.run_job(7, "n1")
    world.step(world.finding(is_node_wide=True))
    world.step(obeys=False)
    world.set_node("n1", "MIXED")
    world.heartbeat()
    world.settle()
    assert (world.did("requeue", "reboot"), world.kinds) == ([], ["drain", "undrain", "recovery_ended"])
    world.settle(world.finding())
    assert world.nodes["n1"].reason.endswith("event 2")


def test_a_resume_waives_a_standing_fault_until_it_clears_or_a_job_lands_on_it():
    world = World()

    def standing(**more):
        return world.finding(code="gpu-recovery", is_persistent=True, **more)

    def resume():
        world.set_node("n1", "IDLE")
        world.settle()
        world.settle(standing())
        assert not world.drained

    world.heartbeat(faults=("gpu-recovery",))
    world.settle(standing())
    resume()
    world.run_job(7, "n1")
    world.settle(standing(attempts={7: 0}))
    assert world.drained == ["n1"]
    resume()
    world.heartbeat()
    world.settle()
    world.heartbeat(faults=("gpu-recovery",))
    world.settle(standing())
    assert world.drained == ["n1"]


@pytest.mark.parametrize("changes", [{"node": "elsewhere"}, {"time": 0}, {"boot_id": "an earlier one"}])
def test_a_finding_that_no_longer_holds_is_only_noted(changes):
    """https://github.com/NVIDIA/NVSentinel/issues/1280"""
    world = World()
    world.heartbeat()
    world.settle(world.finding(**changes))
    assert (world.commands, world.kinds) == ([], ["fault"])


def test_a_check_in_observe_mode_says_once_what_it_would_do():
    """https://github.com/NVIDIA/NVSentinel/issues/1663"""
    world = World('[checks]\nobserve = "kernel-log"')
    for _ in range(3):
        world.settle(world.finding(is_persistent=True))
    assert (world.commands, world.kinds) == ([], ["would_drain"])


def test_a_pause_stops_a_recovery_before_its_requeue():
    world = World()
    world.run_job(7, "n1")
    world.step(world.finding(is_node_wide=True))
    world.pause = Pause(set_by="root", set_at=0)
    world.wait(3600)
    assert world.command_names == ["drain"]
    world.pause = None
    world.settle()
    assert world.jobs[7].attempt == 1


@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_node_whose_other_drain_is_lifted_gets_ours_unless_it_is_repaired(is_repaired):
    world = World()
    world.set_node("n1", "DRAIN", reason="NHC: /tmp is full")
    world.settle(world.finding())
    world.set_node("n1", "IDLE")
    world.step()
    world.heartbeat(boot_id="second" if is_repaired else "first")
    world.settle()
    assert (world.drained, world.kinds) == (([], ["fault"]) if is_repaired else (["n1"], ["fault", "drain"]))


@pytest.mark.parametrize(
    ("reason", "is_slurms"),
    [
        ("Kill task failed (JobId=7 StepId=0)", True),
        ("gres/gpu count reported lower than configured (3 < 4)", True),
        ("gres/gpu:h100 count too low (7 < 8)", True),
        ("gres/gpu count changed and jobs are using them (8 != 7)", True),
        ("Low RealMemory (reported:1 < 100.00% of configured:2)", True),
        ("GPU count too low, ticket 12", False),
        ("fan swap", False),
    ],
)
def test_a_reason_that_slurm_writes_over_ours_does_not_take_the_node_from_us(reason, is_slurms):
    world = World()
    world.settle(world.finding())
    ours = world.nodes["n1"].reason
    world.set_node("n1", "DRAIN", "INVALID_REG", reason=reason)
    world.settle()
    assert world.nodes["n1"].reason == (ours if is_slurms else reason)


def test_a_drain_that_an_admin_took_over_does_not_become_ours_when_slurm_replaces_their_reason():
    world = World()
    world.settle(world.finding(action="drain"))
    for reason in ("fan swap", "Low CPUs"):
        world.set_node("n1", "DRAIN", reason=reason)
        world.settle()
    world.settle(world.finding(code="xid79", is_node_wide=True))
    assert world.nodes["n1"].reason == "Low CPUs"


def test_a_check_that_could_not_tell_says_where_its_cause_is_and_keeps_it_from_other_users():
    (event,) = no_action_events(World().finding(action="ignore", code="inconclusive", evidence="cannot run /secret"))
    summary = event.summary
    assert ("slurm-power events --json" in summary, "secret" in summary) == (True, False)
