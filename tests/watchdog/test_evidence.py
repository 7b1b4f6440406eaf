"""Which jobs run again."""

import signal

import pytest

from slurm_power.history.alerts import rule_of
from slurm_power.service.pause import Pause
from slurm_power.slurm.parse_text import job_detail
from slurm_power.slurm.records import JobSize
from slurm_power.watchdog.nodes.probes import FenceState
from slurm_power.wire.messages import PastRun
from tests.watchdog.world import World


@pytest.mark.parametrize("state", ["RUNNING", "FAILED"])
@pytest.mark.parametrize(
    ("fault", "moves"),
    [
        ({"code": "xid79"}, False),
        ({"code": "sxid12028", "gpu_uuid": None}, False),
        ({"code": "check-failed", "gpu_uuid": None}, True),
    ],
)
def test_a_gpus_fault_never_reruns_a_job_that_has_no_gpu(state, fault, moves):
    world = World()
    world.run_job(7, "n1", has_gpus=False)
    finding = world.finding(is_node_wide=True, **fault)
    world.step(finding)
    world.now += 1
    world.end_job(7, state)
    world.settle()
    assert bool(world.did("requeue")) == moves


def test_the_agent_knows_of_gpus_that_the_jobs_request_does_not_show():
    world = World()
    world.run_job(7, "n1", has_gpus=False)
    world.settle(world.finding(code="xid79", is_node_wide=True, node_attempts={7: 0}))
    assert world.jobs[7].attempt == 1


@pytest.mark.parametrize("clock_s", [-45, 0, 45])
@pytest.mark.parametrize(
    ("before_s", "has_claim", "moves"), [(0.2, True, True), (0.2, False, False), (2, False, False)]
)
def test_a_job_that_had_ended_before_the_fault_stays_ended_whatever_the_nodes_clock(
    clock_s, before_s, has_claim, moves
):
    world = World()
    world.run_job(7, "n1")
    world.end_job(7, "FAILED", exit=(3, 0))
    world.now += before_s
    world.settle(world.finding(time=world.now + clock_s, is_node_wide=True, attempts={7: 0} if has_claim else {}))
    assert bool(world.did("requeue")) == moves


def test_a_job_that_crashed_while_its_agent_was_down_runs_again():
    world = World()
    world.run_job(7, "n1")
    world.now += 2
    world.end_job(7, "FAILED", exit=(1, 0))
    world.now += 28
    world.settle(world.finding(time=world.now - 30, unread_s=30, is_node_wide=True))
    assert world.jobs[7].attempt == 1


@pytest.mark.parametrize(
    ("ending", "after_s", "moves"),
    [
        ((0, signal.SIGTERM), 0, False),
        ((0, signal.SIGINT), 0, False),
        ((143, 0), -1, False),
        ((143, 0), 60, False),
        pytest.param((143, 0), 1, True, id="srun ended the other tasks"),
        ((0, signal.SIGABRT), 0, True),
        ((1, 0), 60, True),
    ],
)
def test_a_job_that_its_user_stopped_with_a_signal_stays_stopped(ending, after_s, moves):
    world = World()
    world.run_job(7, "n1")
    finding = world.finding(attempts={7: 0})
    world.now += after_s
    world.end_job(7, "FAILED", exit=ending)
    world.now = max(world.now, finding.time)
    world.settle(finding)
    assert bool(world.did("requeue")) == moves


@pytest.mark.parametrize(
    ("state", "batch_host", "moves"), [("COMPLETING", "n2", True), ("COMPLETING", "n1", False), ("FAILED", "n2", False)]
)
def test_a_job_whose_end_the_node_lived_to_see_is_not_rerun_for_its_death(state, batch_host, moves):
    world = World()
    world.run_job(7, "n1", "n2")
    world.end_job(7, state, "NonZeroExitCode", batch_host=batch_host)
    world.fall_silent("n1")
    world.settle()
    assert bool(world.did("requeue")) == moves


@pytest.mark.parametrize("has_timed_out", [False, True])
@pytest.mark.parametrize("is_back", [False, True])
def test_after_a_short_outage_only_a_job_whose_launch_timed_out_runs_again(is_back, has_timed_out):
    world = World()
    world.run_job(7, "n1", "n2")
    world.fall_silent("n2", verdict="suspect")
    world.settle()
    if is_back:
        world.heartbeat("n2")
        world.settle()
    world.end_job(7, "FAILED", exit=(140, 0), has_unanswered_launch=has_timed_out)
    world.settle()
    assert (len(world.did("requeue")), world.drained) == (has_timed_out, [])
    world.heartbeat("n2")
    world.restart(7, "n1", "n2")
    world.settle()
    world.wait(60)
    world.wait(60)
    assert not world.journal.has_work


@pytest.mark.parametrize("could_not_connect", [True, False])
@pytest.mark.parametrize("then", ["ends", "is fenced"])
def test_a_job_whose_node_may_miss_its_end_is_requeued_once_slurm_need_not_ask_again(then, could_not_connect):
    world = World()
    world.set_node("n2", "COMPLETING")
    world.run_job(7, "n2")
    world.fall_silent("n2", verdict="suspect")
    world.settle()
    unreached = {"has_unanswered_launch": True, "could_not_connect": could_not_connect}
    world.end_job(7, "COMPLETING", "NonZeroExitCode", exit=(1, 0), **unreached)
    world.settle()
    assert world.did("requeue") == []
    if then == "ends":
        world.heartbeat("n2")
        world.set_state(7, "FAILED")
    else:
        world.fall_silent("n2")
    world.settle()
    assert world.order_of("requeue", "set_down") == ["requeue", "set_down"][: 1 + (then != "ends")]


def suspended():
    world = World()
    world.set_node("n1", "ALLOCATED")
    world.run_job(7, "n1", has_no_priority=True)
    world.set_state(7, "SUSPENDED")
    return world


def test_a_suspended_job_pages_and_moves_once_it_is_resumed():
    world = suspended()
    world.settle(world.finding(attempts={7: 0}))
    assert (world.command_names, "scontrol resume 7" in world.event("not_requeued").summary) == (["drain"], True)
    world.set_state(7, "RUNNING")
    world.change(7, has_no_priority=False)
    world.settle()
    assert (world.jobs[7].attempt, world.command_names[-1]) == (1, "clear_requeue_delay")


def test_a_suspended_job_that_slurm_holds_after_its_node_died_pages():
    world = suspended()
    world.fall_silent("n1")
    world.settle()
    page = world.event("job_held")
    assert ("scontrol release 7" in page.summary, rule_of(page.kind).severity) == (True, "critical")


@pytest.mark.parametrize(("job", "step"), [("35840", "5004"), ("140:0", "0:12"), ("35840", "1001"), ("140:0", "0:105")])
def test_a_launch_that_timed_out_reads_the_same_on_old_and_new_releases(job, step):
    line = f"7|0|(null)|gpu|1|900|1000|{job}|{step}|n1|cpu=4,mem=1G,node=2|N/A|gres/gpu:2|N/A|N/A|a | b|"
    detail = job_detail(line)
    assert (detail.exit, detail.has_unanswered_launch) == ((140, 0), True)
    assert detail.size == JobSize(2, 4, "tres-per-node=gres/gpu:2")


@pytest.mark.parametrize("ending", [(0, signal.SIGUSR2), (143, 0)])
def test_a_job_that_its_user_stops_in_an_outage_stays_stopped(ending):
    world = World()
    world.run_job(7, "n1", "n2")
    world.fall_silent("n2", verdict="suspect")
    world.end_job(7, "FAILED", exit=ending, has_unanswered_launch=True)
    world.settle()
    assert not world.commands


@pytest.mark.parametrize("lost_step", range(6))
def test_a_crashed_jobs_dependents_are_rechecked_whichever_step_is_lost(lost_step):
    world = World()
    world.run_job(7, "n1")
    world.end_job(7, "FAILED")
    finding = world.finding(attempts={7: 0})
    for step in range(16):
        world.step(finding, obeys=step != lost_step)
    assert world.command_names == ["drain", "requeue", "revive", "boost", "clear_requeue_delay"]


@pytest.mark.parametrize(("gpu", "is_reset", "moves"), [(0, False, True), (1, False, False), (0, True, False)])
def test_a_job_that_starts_on_the_failed_gpu_before_the_drain_moves_too(gpu, is_reset, moves):
    world = World()
    world.pause = Pause(set_by="root", set_at=0)
    world.settle(world.finding(code="xid119", gpu_index=0))
    world.run_job(7, "n1")
    world.heartbeat(runs=((7, 0, (gpu,)),), reset_at={"GPU-a": world.now} if is_reset else {})
    world.settle()
    world.pause = None
    world.settle()
    assert len(world.did("requeue")) == moves


def test_a_job_that_a_gpu_fault_crashes_just_after_its_frozen_node_has_woken_runs_again():
    world = World()
    world.run_job(7, "n1", "n2", batch_host="n1")
    world.fences["n1"] = FenceState()  # While its BMC is silent, the node's heartbeats are void.
    world.fall_silent("n1")
    world.settle()
    world.heartbeat("n1")
    world.end_job(7, "COMPLETING", "NonZeroExitCode", exit=(1, 0))
    world.settle(world.finding(attempts={7: 0}))
    world.set_state(7, "FAILED")
    world.fences.clear()
    world.settle()
    assert len(world.did("requeue")) == 1


@pytest.mark.parametrize(
    ("fault", "run", "ending", "node", "moves"),
    [
        ({}, {}, {}, {}, True),
        pytest.param({"is_node_wide": True}, {"gpu_indices": (1,)}, {}, {}, True, id="a fault of all GPUs"),
        pytest.param({}, {"gpu_indices": (1,)}, {}, {}, False, id="on another GPU"),
        pytest.param({}, {"ended_s": 49}, {}, {}, False, id="before the fault"),
        pytest.param({}, {"attempt": 1}, {}, {}, False, id="another run"),
        pytest.param({}, {}, {"exit": (0, signal.SIGTERM)}, {}, False, id="stopped by its user"),
        pytest.param({}, {}, {}, {"reset_s": {"GPU-a": 52}}, False, id="after a reset"),
        pytest.param({"remedy": "replace"}, {}, {}, {"boot_id": "second"}, False, id="by another boot's clock"),
        pytest.param({"code": "xid94"}, {}, {}, {}, False, id="a contained error"),
    ],
)
def test_a_job_that_began_and_crashed_between_a_logged_fault_and_its_drain_runs_again(fault, run, ending, node, moves):
    world = World()
    finding = world.finding(gpu_index=0, time_s=50, **fault)
    world.now += 6
    world.run_job(7, "n1", started_at=int(world.now))
    world.now += 2
    world.end_job(7, "FAILED", "NonZeroExitCode", **{"exit": (1, 0)} | ending)
    past_run = PastRun(**{"job_id": 7, "attempt": 0, "gpu_indices": (0,), "ended_s": 58} | run)
    world.heartbeat("n1", past_runs=(past_run,), **node)
    world.settle(finding)
    assert len(world.did("requeue")) == moves


def test_a_later_line_of_the_same_fault_does_not_hide_a_job_that_came_and_went_before_it():
    world = World()
    first = world.finding(gpu_index=0, time_s=50)
    world.now += 6
    world.run_job(7, "n1", started_at=int(world.now))
    world.end_job(7, "FAILED", exit=(1, 0))
    world.now += 20
    world.heartbeat("n1", past_runs=(PastRun(7, 0, (0,), 56),))
    world.settle(first, world.finding(gpu_index=0, time_s=76))
    assert len(world.did("requeue")) == 1


def test_an_earlier_runs_timeout_is_no_evidence_for_a_run_that_began_as_the_outage_ended():
    world = World()
    world.fall_silent("n2", verdict="suspect")
    world.step()
    world.heartbeat("n2")
    world.run_job(7, "n1", "n2", attempt=1, started_at=int(world.now))
    world.now += 3
    world.end_job(7, "FAILED", exit=(3, 0), has_unanswered_launch=True)
    world.settle()
    assert not world.commands


def test_a_step_that_ends_like_a_timeout_well_after_an_outage_is_none():
    world = World()
    world.run_job(7, "n1", "n2")
    world.fall_silent("n2", verdict="suspect")
    world.step()
    world.heartbeat("n2")
    world.now += 10
    world.end_job(7, "FAILED", exit=(140, 0), has_unanswered_launch=True)
    world.settle()
    assert not world.commands


@pytest.mark.parametrize(("faults", "moves"), [((), False), (("gpu-lost",), True)])
def test_a_job_that_began_after_an_old_finding_moves_only_if_the_node_says_that_it_is_still_broken(faults, moves):
    world = World()
    world.pause = Pause(set_by="root", set_at=0)
    world.settle(world.finding(code="gpu-lost", gpu_index=0, is_node_wide=True, is_persistent=True))
    world.run_job(7, "n1", started_at=int(world.now))
    world.heartbeat(is_checked=False, runs=((7, 0, (0,)),))
    world.pause = None
    world.settle()
    assert (world.drained, world.did("requeue")) == (["n1"], [])
    world.heartbeat(faults=faults)
    world.settle()
    assert len(world.did("requeue")) == moves


def test_a_later_finding_does_not_hide_a_crash_that_came_after_the_first():
    world = World()
    world.step(world.finding(code="xid79", is_node_wide=True), obeys=False)
    world.run_job(7, "n1")
    world.now += 3
    world.end_job(7, "FAILED")
    world.now += 2
    world.settle(world.finding(code="gpu-lost", is_node_wide=True, is_persistent=True))
    assert world.jobs[7].attempt == 1


def test_dependents_are_rechecked_until_slurm_has_taken_and_saved_that():
    world = World()
    world.run_job(7, "n1")
    world.end_job(7, "FAILED")
    world.refuses = ("revive",)
    world.settle(world.finding(attempts={7: 0}))
    world.restart(7, "n2")
    world.wait(600)
    assert (world.did("revive"), world.jobs[7].attempt) == ([], 1)
    world.refuses = ()
    for _ in range(3):
        world.wait(15)
    assert (world.did("revive"), world.journal.rechecks) == ([(("7",),)] * 2, {})


@pytest.mark.parametrize(("ended", "moves"), [([(7,)], False), ([(), (7,)], True)])
def test_a_job_whose_script_had_ended_before_the_first_finding_stays_ended_however_late_slurm_hears(ended, moves):
    world = World()
    world.run_job(7, "n1")
    world.end_job(7, "FAILED")
    world.settle(*(world.finding(is_node_wide=True, attempts={7: 0}, ended_jobs=jobs) for jobs in ended))
    assert bool(world.did("requeue")) == moves


@pytest.mark.parametrize(("state", "moves"), [("COMPLETED", False), ("FAILED", True)])
def test_a_job_whose_script_has_ended_on_another_node_waits_until_slurm_knows_how(state, moves):
    world = World()
    world.run_job(7, "n1", "n2", batch_host="n2")
    world.heartbeat("n2", ended_runs=((7, 0),))
    world.settle(world.finding(attempts={7: 0}))
    assert not world.did("requeue")
    world.end_job(7, state)
    world.settle()
    assert bool(world.did("requeue")) == moves


def test_a_job_that_its_user_has_paused_moves_once_it_goes_on():
    world = World()
    world.run_job(7, "n1")
    world.set_state(7, "STOPPED")
    world.settle(world.finding(attempts={7: 0}))
    assert (world.jobs[7].attempt, "--signal=CONT 7" in world.event("not_requeued").summary) == (0, True)
    world.set_state(7, "RUNNING")
    world.settle()
    assert world.jobs[7].attempt == 1


def test_a_job_that_was_told_to_quit_is_not_taken_for_a_victim():
    world = World()
    world.run_job(7, "n1")
    world.end_job(7, "FAILED", exit=(0, 3))
    world.settle(world.finding(attempts={7: 0}))
    assert world.jobs[7].attempt == 0
