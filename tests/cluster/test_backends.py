"""One contract for both back ends. `site.slurm`, the command back end, is the witness of what each one did."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from slurm_power.lab import cluster
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import Job, JobId, Node, Settings, SlurmError

SPEC = {"nodes": 2, "has_tree": False}
SLEEP = ("--wrap", 'touch "begun-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}"; sleep 600')
NOT_UTF8 = os.fsdecode(b"caf\xe9|\nJobId=9")
UNKNOWN = Job(
    id=JobId(raw=999_999), state="RUNNING", attempt=0, uid=0, qos="", nodes=(), can_requeue=True, eligible_at=None
)


@cache
def pyslurm_imports():
    # In another process, since importing it changes how this one loads libraries.
    environment = os.environ | {"PYSLURM_DISABLE_AUTO_INIT": "1"}
    return (
        subprocess.run([sys.executable, "-c", "import pyslurm"], env=environment, capture_output=True).returncode == 0
    )


@pytest.fixture(scope="module")
def quiet_site(shared_site):
    """Without the daemons that write to Slurm, and with both of its schedulers running every second."""
    for name in ("prioritizer", "watchdog"):
        shared_site.cli("lab", "kill", name)
    quicker = "PrivateData=jobs,usage\nSchedulerParameters=bf_interval=1,sched_interval=1,"
    shared_site.edit_slurm_conf(lambda text: text.replace("SchedulerParameters=", quicker))
    return shared_site


def resume_nodes(site):
    """Return whether all were idle already. One that comes back by itself meanwhile refuses the update."""
    nodes = site.slurm.nodes().values()
    for node in nodes:
        if node.states & {"DRAIN", "DOWN"}:
            site.attempt("scontrol", "update", f"NodeName={node.name}", "State=RESUME")
    return all(node.states == {"IDLE"} for node in nodes)


@pytest.fixture
def site(quiet_site):
    site = quiet_site
    if jobs := site.run("squeue", "--noheader", "--format=%F").split():
        site.attempt("scancel", *set(jobs))
    site.until("an empty queue", lambda: not site.run("squeue", "--noheader"))
    site.until("idle nodes", lambda: resume_nodes(site))
    return site


@pytest.fixture(params=["commands", "pyslurm"])
def name(request):
    if request.param == "pyslurm" and not pyslurm_imports():
        pytest.skip("pyslurm does not import")
    return request.param


@pytest.fixture
def slurm(name, site):
    return Slurm(site.lab.slurm_conf, None, 60, name)


def running(site, slurm, count):
    """By their labels, once their scripts have begun, so that no test ends a job in the middle of its launch."""

    def found():
        jobs = [job for job in slurm.jobs().values() if job.state == "RUNNING"]
        have_begun = all(
            (site.folder / f"begun-{job.id.raw}-{job.attempt}").exists() for job in jobs if not job.id.het_offset
        )
        return len(jobs) == count and have_begun and {str(job.id): job for job in jobs}

    return site.until(f"{count} running jobs", found)


def restart(site, slurm, job):
    """Clear a requeued job's delay, and see it run again."""
    waiting = site.wait_state(job.id.raw, "PENDING", attempt=1)
    assert slurm.jobs([job.id.raw]) == {job.id.raw: waiting}
    # Slurm rejects a credential from the second in which it revoked the last one.
    seen_at = int(time.time())
    site.until("the next second", lambda: int(time.time()) > seen_at)
    slurm.clear_requeue_delay(waiting)
    assert site.status(job.id.raw).eligible_at < waiting.eligible_at
    site.wait_state(job.id.raw, "RUNNING", attempt=1)


def test_settings(slurm):
    assert slurm.settings() == Settings(slurm_uid=os.geteuid(), private_data=frozenset({"jobs", "usage"}))


def test_nodes(site, slurm):
    idle = partial(Node, states=frozenset({"IDLE"}), reason="", partitions=("gpu",), gpus=4)
    assert slurm.nodes() == {"n1": idle(name="n1"), "n2": idle(name="n2")}
    assert slurm.nodes(["n2", "n9"]) == {"n2": idle(name="n2")}
    assert slurm.nodes([]) == {}


def test_drain_and_resume(site, slurm):
    reason = "pwr:xid79 gpu3 é; State=DOWN $(id) 'a'"
    slurm.drain("n1", reason)
    assert slurm.nodes() == site.slurm.nodes()
    assert (site.node("n1").states, site.node("n1").reason) == ({"IDLE", "DRAIN"}, reason)
    assert not site.node("n2").is_drained
    slurm.resume("n1")
    assert (site.node("n1").is_drained, site.node("n1").reason) == (False, "")
    # Slurm 25.11 calls the node NOT_RESPONDING until it has pinged it.
    site.until("n1 to be idle", lambda: slurm.nodes()["n1"].states == {"IDLE"})


def test_resume_revives_a_down_node_and_leaves_no_reason(site, slurm):
    site.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=fan")
    site.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=" + os.fsdecode(b"caf\xe9"))
    assert slurm.nodes()["n2"].reason.startswith("caf")
    slurm.resume("n2")
    assert (slurm.nodes()["n2"].states - {"NOT_RESPONDING"}, slurm.nodes()["n2"].reason) == ({"IDLE"}, "")


@pytest.mark.parametrize(("state", "shown"), [("DRAIN", {"IDLE", "DRAIN"}), ("DOWN", {"DOWN"})])
def test_a_node_that_is_asked_for_alone_is_empty_once_its_job_has_gone(site, slurm, state, shown):
    job = site.start("-wn1", "--no-requeue")
    assert slurm.nodes()["n1"].states == {"MIXED"}
    site.cancel(job)
    site.until("the epilog", lambda: "COMPLETING" not in slurm.nodes(["n1"])["n1"].states)
    site.wait_replies()
    site.run("scontrol", "update", "NodeName=n1", f"State={state}", "Reason=fan")
    assert slurm.nodes(["n1"])["n1"].states == shown


def test_a_job_from_request_to_end(site, slurm):
    raw = site.submit("--hold", "--nodes=2", "--gres=gpu:3", "--time=90", "--job-name=train", *SLEEP)
    shown = site.status(raw)
    held = Job(id=JobId(raw=raw), state="PENDING", uid=os.geteuid(), qos=shown.qos, submitted_at=shown.submitted_at)
    assert time.time() - 600 < held.submitted_at <= time.time()
    assert slurm.jobs([raw]) == {raw: held}
    site.run("scontrol", "release", str(raw))
    running(site, slurm, 1)
    status = site.status(raw)
    assert slurm.jobs([raw]) == {raw: status}
    assert status.nodes == ("n1", "n2")
    assert ("ALLOCATED" if site.slurm.version() == (23, 2) else "MIXED") in slurm.nodes()["n1"].states
    (job,) = [job for job in slurm.job_requests() if job.id.raw == raw]
    assert (job.name, job.state, job.partitions, job.gpus, job.time_limit_s) == ("train", "RUNNING", ("gpu",), 6, 5400)
    assert job.submitted_at <= job.eligible_at <= job.started_at
    site.cancel(raw)
    assert slurm.jobs()[raw] == site.status(raw)


def test_gpus_of_waiting_jobs(site, slurm):
    requests = {"": 0, "--gpus=3": 3, "--nodes=2 --gpus-per-node=2": 4, "--ntasks=5 --gpus-per-task=1": 5}
    wanted = {site.submit("--hold", *options.split(), *SLEEP): gpus for options, gpus in requests.items()}
    assert {job.id.raw: job.gpus for job in slurm.job_requests() if job.state == "PENDING"} == wanted


def test_a_name_with_invalid_utf8_hides_nothing(site, slurm):
    raw = site.submit(f"--job-name={NOT_UTF8}", f"--comment={NOT_UTF8}", *SLEEP)
    running(site, slurm, 1)
    status = site.status(raw)
    assert slurm.jobs([raw])[raw] == slurm.jobs()[raw] == status
    (job,) = [job for job in slurm.job_requests() if job.state == "RUNNING"]
    assert job.id.raw == raw
    assert job.name.startswith("caf")
    assert job.name.encode()


def test_unknown_ids(site, slurm):
    raw = site.submit("--hold", *SLEEP)
    assert slurm.jobs([]) == slurm.jobs([UNKNOWN.id.raw]) == {}
    assert list(slurm.jobs([raw, UNKNOWN.id.raw])) == [raw]
    for write in (slurm.requeue, slurm.clear_requeue_delay):
        with pytest.raises(SlurmError, match="Invalid job id"):
            write(UNKNOWN)
    for write in (partial(slurm.drain, reason="pwr:test"), slurm.resume):
        with pytest.raises(SlurmError, match="Invalid node name"):
            write("n9")


def test_a_name_whose_number_overflows_is_just_unknown(slurm):
    assert slurm.nodes(["n" + "9" * 20]) == {}


def test_refused_writes_change_nothing(site, slurm):
    raw = site.submit("--no-requeue", *SLEEP)
    job = running(site, slurm, 1)[str(raw)]
    assert not job.can_requeue
    with pytest.raises(SlurmError, match="disabled"):
        slurm.requeue(job)
    with pytest.raises(SlurmError, match="reason"):
        slurm.drain("n1", "")
    assert site.status(job.id.raw) == job
    assert (site.node("n1").is_drained, site.node("n1").reason) == (False, "")


def test_the_last_task_of_an_array_restarts_alone(site, slurm):
    array = site.submit("--array=0-1", *SLEEP)
    tasks = running(site, slurm, 2)
    first, last = tasks[f"{array}_0"], tasks[f"{array}_1"]
    assert last.id == JobId(raw=array, array_id=array, array_task=1)
    assert slurm.jobs([array]) == {array: site.status(array)}
    slurm.requeue(last)
    restart(site, slurm, last)
    assert running(site, slurm, 2)[f"{array}_0"] == first


def test_the_waiting_tasks_of_an_array_are_one_record(site, slurm):
    array, lone = site.submit("--array=0-3%1", *SLEEP), site.submit("--array=7", "--hold", *SLEEP)
    assert str(slurm.jobs([lone])[lone].id) == f"{lone}_7"
    assert list(running(site, slurm, 1)) == [f"{array}_0"]
    assert slurm.jobs([array])[array].id == JobId(raw=array, array_id=array)
    assert slurm.jobs() == site.slurm.jobs()
    site.run("scancel", str(array), str(lone))
    site.until("an empty queue", lambda: not site.run("squeue", "--noheader"))
    assert slurm.jobs() == site.slurm.jobs()


def test_a_heterogeneous_job_requeues_whole_through_any_part(site, slurm):
    leader = site.submit("--gres=gpu:1", "--nodelist=n1", *SLEEP, ":", "--gres=gpu:2", "--nodelist=n2")
    parts = running(site, slurm, 2)
    assert parts[f"{leader}+0"].id == JobId(raw=leader, het_id=leader, het_offset=0)
    for part in parts.values():
        assert slurm.jobs([part.id.raw]) == {part.id.raw: site.status(part.id.raw)}
    gpus = {str(job.id): job.gpus for job in slurm.job_requests() if job.id.het_id == leader}
    assert gpus == {f"{leader}+0": 1, f"{leader}+1": 2}
    slurm.requeue(parts[f"{leader}+1"])
    for part in parts.values():
        waiting = site.wait_state(part.id.raw, "PENDING", attempt=1)
        slurm.clear_requeue_delay(waiting)
        assert site.status(part.id.raw).eligible_at < waiting.eligible_at


def test_site_factors(site, slurm):
    for node in ("n1", "n2"):
        site.slurm.drain(node, "so that jobs wait")
    plain, array = site.submit(*SLEEP), site.submit("--array=0-3", *SLEEP)
    site.until("both to be eligible", lambda: slurm.site_factors().keys() == {plain, array})
    after = slurm.set_site_factors({str(UNKNOWN.id): 1, str(plain): 700, str(array): 30})
    assert after == slurm.site_factors() == {plain: 700, array: 30}
    assert slurm.set_site_factors({str(plain): 0}) == {plain: 0, array: 30}


def test_a_missing_slurm_conf(name, tmp_path):
    with pytest.raises(SlurmError, match="does not exist; set SLURM_CONF"):
        Slurm(tmp_path / "slurm.conf", None, 60, name).jobs()


def assert_every_call_fails(name, site):
    slurm = Slurm(site.lab.slurm_conf, None, 1, name)
    calls = [slurm.settings, slurm.job_requests, slurm.jobs, slurm.nodes, slurm.site_factors]
    calls += [partial(slurm.drain, "n9", "pwr:test"), partial(slurm.resume, "n9")]
    calls += [partial(slurm.requeue, UNKNOWN), partial(slurm.clear_requeue_delay, UNKNOWN)]
    calls += [partial(slurm.jobs, [UNKNOWN.id.raw]), partial(slurm.set_site_factors, {str(UNKNOWN.id): 1})]
    with ThreadPoolExecutor(len(calls)) as threads:
        for future in [threads.submit(call) for call in calls]:
            with pytest.raises(SlurmError, match=r"is slurmctld up\?|Unable to contact"):
                future.result()


def test_slurmctld_frozen(name, site, slurm):
    before = slurm.nodes()
    slurmctld = cluster.processes(site.lab)["slurmctld"]
    slurmctld.suspend()
    try:
        assert_every_call_fails(name, site)
    finally:
        slurmctld.resume()
    assert slurm.nodes() == before


def test_slurmctld_down(name, site, slurm):
    before = slurm.settings()
    site.cli("lab", "kill", "slurmctld")
    try:
        assert_every_call_fails(name, site)
    finally:
        cluster.start(site.lab, "slurmctld")
    assert slurm.settings() == before
