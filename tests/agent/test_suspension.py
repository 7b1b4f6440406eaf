"""Which processes the agent stops, continues and kills."""

import subprocess
import sys

import psutil
import pytest

from slurm_power.agent.health import isolation as module
from slurm_power.agent.health.isolation import Suspension, resume_abandoned
from slurm_power.agent.health.old_runs import is_old
from slurm_power.lab.cluster import wait_for
from slurm_power.lab.services import is_alive
from slurm_power.slurm.records import Job, JobId
from tests.agent.stepd import stepds


@pytest.fixture
def step(monkeypatch):
    monkeypatch.setattr(module, "_STARTING_S", 0)
    with stepds() as start:
        yield start
        resume_abandoned(start.folder)


def family(stepd):
    return [psutil.Process(stepd.pid), *psutil.Process(stepd.pid).children()]


def wait_stopped(processes, expected):
    wait_for(f"{expected}", lambda: [p.status() == psutil.STATUS_STOPPED for p in processes] == expected, 30, 0.01)


def test_only_this_nodes_steps_are_suspended_and_a_later_agent_resumes_them(step):
    events = []
    with stepds() as of_another_cluster:
        ours = family(step("unit_7.0", state="busy"))
        others = [*family(step("other_7.0")), *family(of_another_cluster("unit_7.0"))]
        suspension = Suspension(step.folder, step.on_node, events.append)
        suspension.suspend()
        wait_stopped(ours + others, [True, True, False, False])
        ours += family(step("unit_8.0"))
        suspension.suspend()
        wait_stopped(ours, [True] * 3)

        Suspension(step.folder, step.on_node, events.append).resume("it is back")
        wait_stopped(ours, [False] * 3)
    told = [(event.kind, event.details["job_ids"]) for event in events]
    assert told == [("jobs_suspended", [7]), ("jobs_resumed", [7, 8])]


def test_what_was_stopped_before_stays_so_and_nothing_is_suspended_after_the_end(step):
    stepd, task = family(step("unit_7.0", state="busy"))
    task.suspend()
    wait_stopped([task], [True])
    suspension = Suspension(step.folder, step.on_node, lambda _: None)
    suspension.suspend()
    wait_stopped([stepd], [True])
    suspension.close("the agent stops")
    suspension.suspend()
    wait_stopped([stepd, task], [False, True])
    assert not suspension.is_active
    task.resume()


def test_an_old_run_is_killed_with_its_slurmstepd_and_a_step_that_began_since_is_not(step):
    old = family(step("unit_7.0", state="busy"))
    listed = step.on_node.steps()
    new = family(step("unit_7.1", state="busy"))
    Suspension(step.folder, step.on_node, lambda _: None).kill(listed)
    wait_for("the old run to end", lambda: not any(map(is_alive, old)), 30, 0.01)
    wait_stopped(new, [False, False])
    assert all(map(is_alive, new))


def test_a_slurmstepd_that_is_still_starting_is_left_to_answer_slurmd(step, monkeypatch):
    monkeypatch.setattr(module, "_STARTING_S", 600)
    stepd, task = family(step("unit_7.0", state="busy"))
    Suspension(step.folder, step.on_node, lambda _: None).kill(step.on_node.steps())
    wait_for("the task to end", lambda: not is_alive(task), 30, 0.01)
    assert is_alive(stepd)


@pytest.mark.parametrize(
    ("state", "node", "expected"),
    [
        *((state, "n1", False) for state in ("RUNNING", "SUSPENDED", "COMPLETING", "STAGE_OUT", "NEW_IN_2030")),
        *((state, "n1", True) for state in ("PENDING", "CANCELLED", "NODE_FAIL", "COMPLETED")),
        *((state, "n2", True) for state in ("RUNNING", "COMPLETING")),
    ],
)
def test_a_run_is_old_only_if_slurm_has_surely_given_it_up(state, node, expected):
    terms = {"attempt": 1, "uid": 0, "qos": "", "can_requeue": True, "eligible_at": None}
    assert is_old(Job(id=JobId(raw=7), state=state, nodes=(node,), **terms), "n1") == expected


def test_a_step_that_has_the_pid_of_an_earlier_process_counts_as_running():
    """In a namespace of its own, so that the next pid can be chosen."""
    program = """if True:
        import subprocess, time, psutil
        from slurm_power.agent.steps import find_steps
        title = "slurmstepd: [7.0]"
        code = "open('/proc/self/comm', 'w').write('slurmstepd'); print(flush=True); input()"
        for _ in range(2):
            open("/proc/sys/kernel/ns_last_pid", "w").write("99")
            stepd = subprocess.Popen([title, "-c", code], executable=psutil.Process().exe(), stdin=-1, stdout=-1)
            stepd.stdout.readline()
            print([(step.stepd.pid, step.stepd.is_running()) for step in find_steps()])
            stepd.communicate(b"\\n")
            time.sleep(0.02)  # A process is known by the clock tick in which it started.
    """
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "test", "-w", "/proc/sys/kernel/ns_last_pid"]).returncode:
        pytest.skip("this machine allows no pid namespace")
    assert subprocess.check_output([*unshare, sys.executable, "-c", program], text=True) == "[(100, True)]\n" * 2
