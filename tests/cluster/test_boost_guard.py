"""The filter's guard on a restarted job's boost and reservation, which are made here as the watchdog makes them."""

import os

import pytest

from slurm_power.slurm import reservations
from slurm_power.slurm.records import boosted
from slurm_power.slurm.reservations import JOB_RESERVATION_PREFIX

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")]
SPEC = {"nodes": 2, "has_tree": False}
NOBODY = 65534
AS_USER = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
JOB = ("--output=/dev/null", "--chdir=/", "--time=60", "--gres=gpu:1")
NOT_NOW, NO_ACCESS = "can not be altered now", "ccess denied to requested reservation"
ENLARGING = (
    *("NumNodes=2", "NumNodes=1-2", "NumTasks=8", "NumCPUs=8", "CPUsPerTask=4", "MinCPUsNode=4", "Gres=gpu:4"),
    *("ReqNodeList=n[1-2]", "TimeLimit=61", "TimeLimit=UNLIMITED", "Partition=gpu", "QOS=high", "Account=other"),
)
RESHAPING = ("MinMemoryNode=1000", "MinMemoryCPU=100", "Features=", "Licenses=", "StartTime=now+1day", "Dependency=")


@pytest.fixture
def site(site):
    """Nothing starts, and no watchdog takes a boost back."""
    site.cli("lab", "kill", "watchdog")
    site.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    yield site
    site.run("scancel", f"--user={NOBODY}")
    for name in reservations.names(site.slurm):
        reservations.delete(site.slurm, name)


def submit(site, *options):
    return int(site.run(*AS_USER, "sbatch", "--parsable", *JOB, *options, "--wrap", "true"))


def update(site, job, *changes, who=AS_USER):
    done = site.attempt(*who, "scontrol", "update", f"JobId={job}", *changes)
    return done.stdout + done.stderr


def shown(site, job, *fields):
    line = site.run("squeue", "-h", f"--jobs={job}", "-O", ",".join(f"{field}:|" for field in fields))
    return line.splitlines()[0].split("|")[:-1]


def restart(site, job):
    site.run("scancel", str(job))
    site.until("the requeue", lambda: site.attempt("scontrol", "requeue", str(job)).returncode == 0)
    return job


def boost(site, job, own_nice=0):
    site.run("scontrol", "update", f"JobId={job}", f"Nice={boosted(own_nice)}")
    return job


def reserve(site, name, node="n1"):
    terms = (f"Nodes={node}", f"Users={NOBODY}", "StartTime=now", "Duration=10", "Flags=FLEX,IGNORE_JOBS")
    site.run("scontrol", "create", f"ReservationName={name}", *terms)
    return name


def place(site, job):
    name = reserve(site, f"{JOB_RESERVATION_PREFIX}{job}")
    site.run("scontrol", "update", f"JobId={job}", f"Reservation={name}")
    return name


@pytest.mark.parametrize("mode", ["enforce", "off"])
def test_no_other_job_enters_our_reservations(site, mode):
    site.set_mode(mode)
    job, other = restart(site, submit(site)), submit(site)
    ours, theirs = place(site, job), reserve(site, "course", "n2")
    for names in (ours, f"{theirs},{ours}", f"{ours},{theirs}", ours.upper(), "slurm-power-hold"):
        for command in (("sbatch", "--wrap=true"), ("srun", "true"), ("salloc", "true")):
            said = site.attempt(*AS_USER, command[0], f"--reservation={names}", command[1]).stderr
            assert "do not ask for it" in said, (names, command)
        assert NO_ACCESS in update(site, other, f"Reservation={names}")
    assert NO_ACCESS in site.attempt(*AS_USER, "env", f"SBATCH_RESERVATION={ours}", "sbatch", "--wrap=true").stderr
    assert NO_ACCESS in update(site, other, f"Reservation={ours}", who=())
    assert shown(site, submit(site, f"--reservation={theirs}"), "Reservation") == [theirs]
    assert update(site, job, "Reservation=") == ""
    assert NO_ACCESS in update(site, job, f"Reservation={ours}")


def test_a_restarted_jobs_script_can_submit_with_its_own_environment(site):
    ours = place(site, restart(site, submit(site)))
    inside = (*AS_USER, "env", f"SLURM_JOB_RESERVATION={ours}", "sbatch", "--parsable", *JOB, "--wrap=true")
    for options in ((), (f"--reservation={ours}",), (f"--reservation={ours}", "--export=NONE")):
        assert shown(site, int(site.run(*inside, *options)), "Reservation") == ["(null)"]


def test_all_parts_of_a_heterogeneous_job_enter_its_reservation(site):
    job = submit(site, ":", *JOB)
    ours = reserve(site, f"{JOB_RESERVATION_PREFIX}{job}", "n[1-2]")
    for part in (f"{job}+0", f"{job}+1"):
        assert update(site, part, f"Reservation={ours}", who=()) == ""


def test_a_job_in_its_reservation_changes_only_once_it_has_given_its_boost_up(site):
    job = boost(site, restart(site, submit(site)))
    ours = place(site, job)
    for change in (*ENLARGING, *RESHAPING):
        assert NOT_NOW in update(site, job, change), change
    assert NOT_NOW in update(site, job, "NumNodes=2", who=())
    for change in ("Comment=x", "Name=y", "TimeLimit=50", "MailType=END", "ExcNodeList=n2"):
        assert update(site, job, change) == "", change
    for change in ("StartTime=now", "Dependency=", "SiteFactor=5"):
        assert update(site, job, change, who=()) == "", change
    assert shown(site, job, "Nice", "Reservation", "NumNodes") == [str(boosted(0)), ours, "1"]
    assert update(site, job, "Nice=0", "Reservation=") == update(site, job, "NumNodes=2") == ""


def test_a_change_ends_a_boost_or_is_refused(site):
    job = boost(site, restart(site, submit(site)), 100)
    # Slurm would apply the first, and stop at the second before it came to Nice.
    for changes in (*((change,) for change in ENLARGING), ("NumNodes=2", "Deadline=now+1day", "Nice=0")):
        assert NOT_NOW in update(site, job, *changes), changes
    for changes in (*((change,) for change in RESHAPING), ("MinMemoryNode=2000", f"Nice={boosted(100)}")):
        update(site, boost(site, job, 100), *changes)
        assert shown(site, job, "Nice") == ["100"], changes
    assert update(site, boost(site, job, 100), "NumNodes=2", who=()) == ""
    assert shown(site, job, "Nice", "NumNodes") == ["100", "2"]


def test_a_boost_that_outlives_a_cancellation_cannot_be_used(site):
    job = restart(site, boost(site, restart(site, submit(site))))
    assert update(site, job, "StartTime=now") == ""
    assert shown(site, job, "Nice") == ["0"]


def test_a_boosted_task_cannot_grow_with_its_array(site):
    array = submit(site, "--array=1-3")
    site.run("scontrol", "update", f"JobId={array}_1", "Comment=split")
    task = boost(site, restart(site, f"{array}_1"))
    assert NOT_NOW in update(site, array, "MinMemoryNode=1000")
    assert shown(site, task, "Nice", "MinMemory") != shown(site, f"{array}_2", "Nice", "MinMemory")
    assert shown(site, f"{array}_2", "Nice", "MinMemory") == ["0", "1000M"]


def test_an_admins_nice_is_not_taken_for_a_boost(site):
    restarted, fresh = restart(site, submit(site)), submit(site)
    for job, nice in ((restarted, -500), (restarted, -900_000_000), (restarted, -2_000_000_000), (fresh, boosted(0))):
        site.run("scontrol", "update", f"JobId={job}", f"Nice={nice}")
        assert update(site, job, "NumNodes=2", "StartTime=now") == ""
        assert shown(site, job, "Nice") == [str(nice)]
