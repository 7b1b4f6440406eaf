"""A job's way back to running, among other jobs."""

import shutil
import signal
import time
from pathlib import Path

import pytest

from slurm_power.lab import cluster, faults
from slurm_power.slurm import reservations

SPEC = {"first_job_id": 21_000}
WATCHDOG = "max_drains = 100"
WHOLE = ("--gres=gpu:4",)


def field(site, job, name):
    return site.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "-O", f"{name}:|").strip("|\n")


def wait_tidy(site, job, nice="0"):
    site.until("no reservation", lambda: not reservations.names(site.slurm))
    site.until("the job's own nice", lambda: field(site, job, "Nice") == nice)
    assert field(site, job, "Reservation") == "(null)"


def test_a_job_keeps_its_healthy_nodes_from_a_full_queue_and_says_why_it_restarted(site):
    job = site.start("-N3", "--nice=50", "--time=10:00:00", *WHOLE)
    waiting = [site.submit("-N2", "--time=5", *WHOLE, "--wrap", "sleep 600") for _ in range(3)]
    site.cli("lab", "fault", "n2", "xid79", "--gpu", 1)

    assert site.wait_state(job, "RUNNING", attempt=1).nodes == ("n1", "n3", "n4")
    assert {site.status(other).state for other in waiting} == {"PENDING"}
    wait_tidy(site, job, nice="50")
    drain = site.wait_event("drain", node="n2")
    line = f"this job was restarted because node n2 failed (xid79 gpu1 off the bus; event {drain['event']})"
    output = site.wait_output(job, line)
    assert (output.count("begun"), output.count("slurm-power:")) == (2, 1)

    (drain,) = site.new_events("drain")
    details, (fate,) = drain["details"], drain["details"]["jobs"]
    assert (fate["job"], fate["fate"], fate["nodes"]) == (str(job), "restarted", "n[1,3-4]")
    assert list(details["stages"].values()) == sorted(details["stages"].values())
    assert (details["next"], details["gpu_serial"] in drain["summary"]) == ("scontrol reboot n2", True)
    assert "critical" not in {event["severity"] for event in site.new_events()}
    assert f"{job} restarted on n[1,3-4]" in site.cli("node", "n2")


def test_with_no_spare_it_takes_the_first_node_that_comes_free(site):
    job, other = site.start("-N3", "--time=10:00:00", *WHOLE), site.start(*WHOLE)
    small = site.submit("--time=5", *WHOLE, "--wrap", "sleep 600")
    site.cli("lab", "fault", "n1", "xid79")
    site.wait_state(job, "PENDING", attempt=1)
    site.until("the wait for a node", lambda: site.status(job).eligible_at < time.time() - 2)
    site.cancel(other)
    assert site.wait_state(job, "RUNNING", attempt=1).nodes == ("n2", "n3", "n4")
    assert site.status(small).state == "PENDING"


def test_a_maintenance_window_in_the_way_frees_its_nodes_and_pages_until_it_is_cancelled(site):
    site.configure(site.with_watchdog("keep_nodes_s = 4\nstuck_s = 6"))
    job = site.start("-N3", "--time=10:00:00", *WHOLE)
    terms = ("ReservationName=work", "StartTime=now+1hours", "Duration=60", "Nodes=ALL", "Users=root")
    site.run("scontrol", "create", *terms, "Flags=MAINT,IGNORE_JOBS")
    small = site.submit("-N2", "--time=5", *WHOLE, "--wrap", "sleep 600")
    site.cli("lab", "fault", "n1", "xid79")

    let_go = site.wait_event("nodes_let_go", job_id=job)
    site.wait_state(small, "RUNNING")
    assert int(site.run("date", "+%s", "-d", field(site, small, "StartTime"))) >= int(let_go["time"]) - 1
    stuck = site.wait_event("recovery_stuck", job_id=job)
    assert (site.status(job).state, stuck["severity"]) == ("PENDING", "critical")
    site.cancel(job)
    assert stuck["key"] in site.wait_event("recovery_ended", job_id=job)["resolves"]
    assert reservations.names(site.slurm) == ["work"]
    reservations.delete(site.slurm, "work")


def crashing_job(site, node):
    """Its first run logs the fault and dies in the same instant."""
    log = site.lab.node_dir(node) / "kernel.log"
    line = "NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus."
    script = (
        f'[ "$SLURM_RESTART_COUNT" ] && exit; until [ -e go-$SLURM_JOB_ID ]; do sleep 0.1; done; echo "{line}" >>{log}'
    )
    job = site.start(*WHOLE, script=f"{script}; exit 1")
    assert site.status(job).nodes == (node,)
    return job


def test_a_job_that_crashes_first_is_rescued_before_its_dependents_notice(site):
    job = crashing_job(site, "n1")
    show = f"squeue -h -t all -j {job} -O State,RestartCnt"
    after = [site.submit(f"--dependency={kind}:{job}", "--wrap", show) for kind in ("afterany", "afterok")]
    (site.folder / f"go-{job}").touch()
    for dependent in after:
        site.wait_state(dependent, "COMPLETED")
        assert site.output(dependent).split() == ["COMPLETED", "1"]
    assert "had crashed" in site.wait_event("requeue", job_id=job)["summary"]


def test_a_crashed_job_is_not_restarted_beside_the_singleton_that_took_its_place(site):
    job = crashing_job(site, "n1")
    successor = site.submit("--dependency=singleton", "-xn1", "--wrap", "sleep 600")
    submitted_at = int(time.time())
    site.cli("lab", "kill", "watchdog")
    site.until("the next second", lambda: time.time() > submitted_at + 1)
    (site.folder / f"go-{job}").touch()
    site.wait_state(successor, "RUNNING")
    site.cli("lab", "start", "watchdog")
    assert f"job {successor} go ahead" in site.wait_event("recovery_ended", job_id=job)["summary"]
    site.wait_state(job, "FAILED")


@pytest.mark.parametrize("is_partition_down", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job_that_failed_while_the_watchdog_was_away_is_rescued_with_its_afterok_dependent(site, is_partition_down):
    job = crashing_job(site, "n1")
    dependent = site.submit(f"--dependency=afterok:{job}", "--wrap", "true")
    site.cli("lab", "kill", "watchdog")
    (site.folder / f"go-{job}").touch()
    site.until("the dependent's despair", lambda: field(site, dependent, "Reason") == "DependencyNeverSatisfied")
    site.run("scontrol", "update", "PartitionName=gpu", f"State={'DOWN' if is_partition_down else 'UP'}")
    site.cli("lab", "start", "watchdog")
    site.until("the new dependency", lambda: "(failed)" not in field(site, dependent, "Dependency"))
    site.run("scontrol", "update", "PartitionName=gpu", "State=UP")
    site.wait_state(dependent, "COMPLETED")
    assert (site.status(job).state, site.status(job).attempt) == ("COMPLETED", 1)


@pytest.mark.slow
@pytest.mark.parametrize(("status", "state"), [(0, "COMPLETED"), (3, "FAILED")])
def test_a_job_that_ended_while_slurmctld_stood_still_is_no_victim_of_a_later_fault(site, status, state):
    job = site.start(
        *WHOLE, script=f"sleep 3; echo ready; until [ -e go-$SLURM_JOB_ID ]; do sleep 0.1; done; exit {status}"
    )
    site.wait_output(job, "ready")
    slurmctld = cluster.processes(site.lab)["slurmctld"]
    slurmctld.send_signal(signal.SIGSTOP)
    try:
        (site.folder / f"go-{job}").touch()
        time.sleep(4)  # the gap between its end and the fault
        faults.inject(site.lab, "n1", "xid48")
        time.sleep(2)  # and from then until slurmctld can date its end
    finally:
        slurmctld.send_signal(signal.SIGCONT)
    site.wait_event("drain", node="n1")
    site.wait_state(job, state)
    assert (site.status(job).attempt, site.new_events("requeue")) == (0, [])


def test_a_job_that_is_being_cancelled_is_not_brought_back(site):
    job = site.start(*WHOLE, script="trap '' TERM; until [ -e go-$SLURM_JOB_ID ]; do sleep 0.1; done; exit 1")
    site.run("scancel", str(job))
    site.cli("lab", "fault", "n1", "xid79")
    site.wait_event("drain", node="n1")
    (site.folder / f"go-{job}").touch()
    site.wait_state(job, "CANCELLED")
    assert not site.new_events(job_id=job, kind="requeue")


def test_a_gpus_fault_reruns_no_job_that_has_no_gpu_had_ended_or_was_stopped(site):
    script = "until [ -e go-$SLURM_JOB_ID ]; do sleep 0.1; done; exit 3"
    hit, failed, stopped = (site.start("-wn1", "--gres=gpu:1", script=script) for _ in range(3))
    cpu_only = site.start("-wn1", script=script)
    (site.folder / f"go-{failed}").touch()
    site.run("scancel", "--full", "--signal=TERM", str(stopped))
    for job in (failed, stopped):
        site.wait_state(job, "FAILED")
    site.cli("lab", "fault", "n1", "xid79")
    site.wait_state(hit, "PENDING", attempt=1)
    assert [site.status(job).attempt for job in (failed, stopped, cpu_only)] == [0, 0, 0]
    assert [job["job_id"] for job in site.json("node", "n1")["incident"]["jobs"]] == [hit]


@pytest.mark.slow
def test_a_suspended_job_pages_and_moves_once_it_is_resumed(site):
    job = site.start(*WHOLE)
    site.run("scontrol", "suspend", str(job))
    site.cli("lab", "fault", "n1", "xid79")
    page = site.wait_event("not_requeued", job_id=job)
    site.run(*page["summary"].partition("next: ")[2].split())
    assert page["key"] in site.wait_event("restart", job_id=job)["resolves"]


@pytest.mark.slow
def test_a_boost_is_taken_back_from_a_job_that_is_cancelled_and_then_requeued(site):
    job = site.start("-N4", "--nice=7", *WHOLE)
    site.cli("lab", "fault", "n1", "xid79")
    site.until("the boost", lambda: int(field(site, job, "Nice")) < 0)
    site.cancel(job)
    site.wait_event("recovery_ended", job_id=job)
    site.until("no reservation", lambda: not reservations.names(site.slurm))
    site.run("scontrol", "requeue", str(job))
    wait_tidy(site, job, nice="7")


@pytest.mark.slow
def test_one_jobs_xids_on_every_node_hold_the_job_and_the_nodes_come_back(site):
    job = site.start("-N4", *WHOLE)
    site.until("its claims", lambda: site.attempt("slurm-power", "job", str(job)).returncode == 0)
    site.cli("lab", "log", "n[1-4]", "NVRM: Xid (PCI:0000:18:00): 119, pid=1, name=python, Timeout waiting for RPC")
    assert site.wait_event("job_held", job_id=job)["details"]["is_job_suspect"]
    for node in site.lab.spec.node_names:
        assert f"job {job} is the likely cause" in site.wait_event("undrain", node=node)["summary"]
    wait_tidy(site, job)
    assert "held" in field(site, job, "Reason").lower()


@pytest.mark.slow
def test_nodes_that_have_lost_a_gpu_take_no_job_whatever_the_rate_limit_says(site):
    site.configure(site.first_config.replace("max_drains = 100", "max_drains = 1"))
    jobs = [site.start(*WHOLE, script='[ "$SLURM_RESTART_COUNT" ] || sleep 600') for _ in range(3)]
    site.cli("lab", "fault", "n[1-3]", "xid79")
    for job in jobs:
        assert site.wait_state(job, "COMPLETED", attempt=1).nodes == ("n4",)
    assert len(site.new_events("brake")) == 1


def test_a_job_that_is_cancelled_after_it_was_read_is_not_requeued(site):
    job = site.start(*WHOLE)
    running = site.status(job)
    site.cancel(job)
    for is_held in (False, True):
        site.slurm.requeue(running, is_held=is_held)
        assert site.status(job).state == "CANCELLED"


def test_a_second_requeue_knows_its_own_cancellation_from_the_users(site):
    job = site.submit("--hold", "--wrap", "true")
    assert [site.slurm.cancel_waiting(str(job)) for _ in range(2)] == [True, False]


def test_holding_an_array_leaves_its_running_tasks_and_an_admins_hold_alone(site):
    array = site.submit("--array=1-5%1", *WHOLE, "--wrap", "sleep 600")

    def running():
        return [str(job.id) for job in site.slurm.started_jobs().values() if job.state == "RUNNING"]

    site.until("a task", running)
    site.run("scontrol", "hold", f"{array}_3")
    site.slurm.hold_waiting_tasks(array)
    reasons = [field(site, f"{array}_{task}", "Reason") for task in range(2, 6)]
    assert reasons == ["JobHeldUser", "JobHeldAdmin", "JobHeldUser", "JobHeldUser"]
    assert field(site, f"{array}_1", "PriorityLong") != "0"
    assert running() == [f"{array}_1"]


@pytest.mark.parametrize("reason", ["a | b", "two\nlines"])
def test_a_few_nodes_read_like_all_of_them(site, reason):
    site.start("-wn1", "--exclusive")  # sinfo calls a draining node allocated, even if it is mixed.
    site.run("scontrol", "update", "NodeName=n1", "State=DRAIN", f"Reason={reason}")
    site.wait_replies()
    site.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=gone")
    everything = site.slurm.nodes()
    assert site.slurm.nodes(list(everything)) == everything
    assert site.slurm.nodes(["n3", "n9"]) == {"n3": everything["n3"]}


def test_the_user_of_an_interactive_job_is_told_and_the_alert_ends_with_the_job(site):
    srun = "srun -wn1 --gres=gpu:1 sh -c 'echo $SLURM_JOB_ID; sleep 600' >slurm-srun.out 2>&1 &"
    site.run("sh", "-c", srun)
    job = int(site.until("the job", lambda: site.output("srun").strip()))
    site.cli("lab", "fault", "n1", "xid79")
    site.wait_output("srun", "this job cannot be requeued, so end it and start it again")
    assert (site.status(job).state, site.status(job).attempt) == ("RUNNING", 0)
    site.cancel(job)
    assert site.wait_event("not_requeued")["key"] in site.wait_event("recovery_ended")["resolves"]


def test_a_job_that_breaks_node_after_node_is_held_until_its_release(site):
    """https://github.com/ROCm/spur/issues/243"""
    site.configure(site.with_watchdog("max_nodes_per_job = 2"))
    job = site.start(*WHOLE)
    for attempt in range(2):
        (node,) = site.wait_state(job, "RUNNING", attempt).nodes
        site.until("its script", lambda attempt=attempt: site.output(job).count("begun") > attempt)
        site.cli("lab", "fault", node, "xid48")
    assert f"scontrol release {job}" in site.wait_event("job_held", job_id=job)["summary"]
    site.wait_state(job, "PENDING", attempt=2)
    assert "held" in field(site, job, "Reason").lower()


def test_a_pause_holds_everything_back_and_its_end_acts_on_what_is_still_wrong(site):
    job = site.start(*WHOLE)
    site.cli("pause", "watchdog")
    for node in ("n1", "n2"):
        site.cli("lab", "fault", node, "xid79")
        assert "paused by" in site.wait_event("would_drain", node=node)["summary"]
    site.cli("lab", "repair", "n2")
    site.until("the repair to show", lambda: not site.json("node", "n2")["incident"])
    assert (site.node("n1").is_drained, site.status(job).attempt) == (False, 0)
    site.cli("unpause")
    site.wait_event("restart", job_id=job)
    assert [event["node"] for event in site.new_events("drain")] == ["n1"]


@pytest.mark.slow
def test_a_job_that_starts_on_a_failed_gpu_in_a_pause_moves_when_that_ends(site):
    site.cli("pause", "watchdog")
    site.cli("lab", "log", "n1", "NVRM: Xid (PCI:0000:18:00): 119, pid=1, name=python, Timeout waiting for RPC")
    site.wait_event("would_drain", node="n1")
    job = site.start(*WHOLE)
    assert site.status(job).nodes == ("n1",)
    site.cli("unpause")
    assert site.wait_state(job, "RUNNING", attempt=1).nodes == ("n2",)


@pytest.fixture
def deadly_scontrol(site):
    """It kills the watchdog just before each new command that changes something, and again just after it."""
    folder, real = site.lab.folder / "deadly", Path(shutil.which("scontrol", path=site.environment["PATH"])).parent
    folder.mkdir()
    for name in ("squeue", "sinfo", "sprio"):
        (folder / name).symlink_to(real / name)
    (folder / "scontrol").write_text(f"""#!/bin/sh
case "$1" in update|requeue|create|delete|notify) ;; *) exec {real}/scontrol "$@" ;; esac
echo "$*" >>{folder}/tried
tries=$(grep -cxF "$*" {folder}/tried)
[ "$tries" = 1 ] && kill -{signal.SIGKILL:d} $PPID && exit 1
{real}/scontrol "$@" && echo "$*" >>{folder}/done || exit
[ "$tries" != 2 ] || kill -{signal.SIGKILL:d} $PPID
""")
    (folder / "scontrol").chmod(0o755)
    site.configure(site.first_config.replace(f'bin = "{real}"', f'bin = "{folder}"'))
    return folder


def test_a_watchdog_that_is_killed_at_every_step_drains_once_and_requeues_once(site, deadly_scontrol):
    job = site.start("-N2", *WHOLE)
    site.cli("lab", "fault", "n1", "xid79")
    tried, kills = deadly_scontrol / "tried", []

    def revive_or_finish():
        if "watchdog" not in cluster.ask_service_manager(site.lab, "list"):
            kills.append(tried.read_text().splitlines()[-1])
            cluster.ask_service_manager(site.lab, "start", "watchdog")
            return False
        return site.output(job).count("restarted because") == 2  # The first one's receipt is lost with the watchdog.

    cluster.wait_for("the recovery", revive_or_finish, 150)
    done = (deadly_scontrol / "done").read_text()
    assert (done.count("State=DRAIN"), done.count("requeue")) == (1, 1)
    assert len(set(kills)) >= 9, "drain, reserve, requeue, enter, boost, start, unboost, leave, delete and notify"
    assert site.wait_state(job, "RUNNING", attempt=1).nodes == ("n2", "n3")
    wait_tidy(site, job)
    site.configure(site.first_config)
    number = site.wait_event("restart", job_id=job)["event"]
    assert [event["kind"] for event in site.new_events(event=number)] == ["drain", "requeue", "restart"]


@pytest.mark.slow
def test_an_urgent_job_gets_the_nodes_of_a_requeued_one_that_it_could_have_preempted(site):
    preempt = (
        "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nPartitionName=high Nodes=n[1-4] PriorityTier=9\n"
    )
    site.edit_slurm_conf(lambda text: text + preempt)
    site.reset()
    job = site.start("-N4", *WHOLE)
    site.cli("lab", "fault", "n1", "xid79")
    site.until("the boost", lambda: int(field(site, job, "Nice")) < 0)
    site.start("-phigh", "-N2", *WHOLE)
    assert not reservations.names(site.slurm)
    site.edit_slurm_conf(lambda text: text.replace(preempt, ""))


def test_a_heterogeneous_job_moves_as_a_whole(site):
    # Only backfill starts such a job. This test is last, since a quick backfill would cover for the others' faults.
    site.edit_slurm_conf(lambda text: text.replace("SchedulerParameters=", "SchedulerParameters=bf_interval=1,"))
    site.reset()
    leader = site.submit(*WHOLE, ":", *WHOLE, "--wrap", "echo begun; sleep 600")
    site.wait_output(leader, "begun")
    (node,) = site.status(leader + 1).nodes
    site.cli("lab", "fault", node, "xid79")
    assert all(node not in site.wait_state(part, "RUNNING", attempt=1).nodes for part in (leader, leader + 1))
    wait_tidy(site, leader + 1)
    assert len(site.new_events("requeue")) == 1
