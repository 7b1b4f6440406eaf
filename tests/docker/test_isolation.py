"""Hosts that die, stand still or lose their network, in a cluster with no fence."""

import json
import time

import pytest

from slurm_power.history.alerts import rule_of
from tests.docker.hosts import BASES, cluster

RESTART_S = 60
OUTAGE_S = 30  # twice what a node takes to suspend its jobs
WRITE = 'srun sh -c "while :; do echo run \\${SLURM_RESTART_COUNT:-0}.; sleep 0.2; done"'


@pytest.fixture(scope="module", params=BASES)
def running(request):
    with cluster(request.param, suite="yes") as hosts:
        hosts.lift_brakes()
        yield hosts


@pytest.fixture
def hosts(running):
    running.cancel_all()
    running.wait_idle()
    running.wait_armed()
    return running


def start_writer(hosts, nodes):
    job = hosts.start(f"-N{nodes} --gres=gpu:4", WRITE)
    hosts.wait_output(job, "run 0.")
    return job


def output(hosts, job):
    return hosts.run("login", f"cat slurm-{job}.out")


def state(hosts, job):
    return hosts.run("login", f"squeue -hj {job} -t all -O State,RestartCnt").split()


def events(hosts, since):
    found = json.loads(hosts.run("login", "slurm-power events --json"))["events"]
    return [event for event in found if event["time"] >= since]


def wait_writing(hosts, job):
    size = len(output(hosts, job))
    hosts.until(f"job {job} to write", lambda: len(output(hosts, job)) > size + 100)


@pytest.mark.parametrize("place", [0, 1], ids=["the script's node", "the other node"])
@pytest.mark.parametrize("way", ["kill", "disconnect"])
def test_a_lost_nodes_job_runs_again_with_one_writer(hosts, way, place):
    job = start_writer(hosts, 2)
    node, began_s = hosts.nodes_of(job)[place], time.monotonic()
    with hosts.out(node, way):
        hosts.wait_output(job, "run 1.")
        assert time.monotonic() - began_s < RESTART_S
    hosts.until("its return", lambda: hosts.run("login", f"sinfo -hn {node} -o %t") == "idle\n")
    wait_writing(hosts, job)
    assert "run 0." not in output(hosts, job).partition("run 1.")[2]
    assert (state(hosts, job), hosts.attempt(node, "pgrep -u user1").stdout) == (["RUNNING", "1"], "")


def test_a_paused_nodes_job_is_left_to_slurm_with_a_drain_and_a_page(hosts):
    job, since = start_writer(hosts, 1), time.time()
    (node,) = hosts.nodes_of(job)
    with hosts.out(node, "pause"):
        hosts.until("a page", lambda: "critical" in {rule_of(e["kind"]).severity for e in events(hosts, since)})
        assert hosts.run("login", f"sinfo -hn {node} -o %E").startswith("pwr:dead")
        time.sleep(OUTAGE_S)
    wait_writing(hosts, job)
    assert state(hosts, job) == ["RUNNING", "0"]


@pytest.mark.parametrize("way", ["pause", "disconnect", "kill"])
def test_an_outage_of_the_controller_suspends_nothing(hosts, way):
    job, since = start_writer(hosts, 4), time.time()
    time.sleep(6)  # slurmctld saves a new job within 5 s.
    with hosts.out("controller", way):
        time.sleep(OUTAGE_S)
        wait_writing(hosts, job)
    hosts.until("the recorder", lambda: hosts.attempt("login", "slurm-power events").returncode == 0)
    hosts.wait_armed()
    assert not {"jobs_suspended", "old_run_ended", "drain"} & {event["kind"] for event in events(hosts, since)}
    assert state(hosts, job) == ["RUNNING", "0"]
