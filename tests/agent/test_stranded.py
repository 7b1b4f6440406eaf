"""Which steps the agent ends."""

import time

import psutil
import pytest

from slurm_power.agent import steps
from slurm_power.agent.health import old_runs
from slurm_power.agent.health.old_runs import StrandedSteps
from slurm_power.lab.cluster import wait_for
from tests.agent.stepd import stepds


@pytest.fixture
def step(monkeypatch):
    monkeypatch.setattr(old_runs, "_EMPTY_S", 0)
    monkeypatch.setattr(old_runs, "_STRANDED_POLL_S", 0)
    with stepds() as start:
        yield start


def survivors(*processes):
    """Those that end by themselves when their input does."""
    for process in processes:
        process.stdin.close()
    return [process.wait() == 0 for process in processes]


def test_only_the_named_jobs_empty_steps_on_this_node_are_ended(step):
    empty, het, busy = step("unit_7.0"), step("unit_7.1.0"), step("unit_7.2", state="busy")
    others = step("unit_7.batch"), step("unit_8.0"), step("other_7.5"), step("unit_7.3", name="impostor")
    stuck = step("unit_7.4", state="half dead")
    StrandedSteps(step.on_node).end_empty({7: -5}, time.monotonic())
    assert survivors(empty, het, busy, stuck, *others) == [False, False, *[True] * 6]


def test_a_step_of_the_next_run_and_an_old_order_are_left_alone(step):
    process = step("unit_7.0")
    StrandedSteps(step.on_node).end_empty({7: 600}, time.monotonic())
    StrandedSteps(step.on_node).end_empty({7: -60}, time.monotonic() - 30)
    assert survivors(process) == [True]


@pytest.mark.parametrize(
    ("own", "orphans"),
    [
        ("0::/scope/job_7/step_0/slurm", "0::/scope/job_7/step_0/user/task_1"),
        ("0::/scope/sABC/step_0/slurm", "0::/scope/sABC/step_0/user/task_1"),
        ("5:freezer:/slurm/uid_1/job_7", "5:freezer:/slurm/uid_1/job_7/step_0\n0::/"),
    ],
)
def test_a_process_that_has_left_its_parent_still_counts(step, monkeypatch, own, orphans):
    process = step("unit_7.0")
    cgroups = {process.pid: own, psutil.Process().pid: orphans}
    monkeypatch.setattr(steps, "proc_text", lambda pid, _: cgroups.get(pid, "0::/scope/job_7/step_01/user"))
    StrandedSteps(step.on_node).end_empty({7: -5}, time.monotonic())
    assert survivors(process) == [True]


def test_an_ended_step_leaves_no_cgroup_and_another_slurmds_tasks_do_not_count(step, monkeypatch, tmp_path):
    process = step("unit_7.0")
    cgroups = {process.pid: "5:freezer:/slurm_unit/job_7", psutil.Process().pid: "5:freezer:/slurm_other/job_7/step_0"}
    monkeypatch.setattr(steps, "proc_text", lambda pid, _: cgroups.get(pid, ""))
    monkeypatch.setattr(steps, "_CGROUP_ROOT", tmp_path)
    for folder in ("step_0/task_0", "step_batch"):
        (tmp_path / "freezer/slurm_unit/job_7" / folder).mkdir(parents=True)
    StrandedSteps(step.on_node).end_empty({7: -5}, time.monotonic())
    assert survivors(process) == [False]
    job = tmp_path / "freezer/slurm_unit/job_7"
    wait_for("the removal", lambda: [path.name for path in job.iterdir()] == ["step_batch"], 30)
