"""Reports of what really happened in a lab."""

import json
import sys

import pytest

from slurm_power.lab import cluster
from tests.cluster.test_people import AS_NOBODY, needs_root, nobodys_job

SPEC = {"nodes": 2}


def test_a_fault_under_two_jobs_and_their_energy(site):
    jobs = [site.start("--gres=gpu:1", "--nodelist=n1", "--account=ml", "--exclude=n2") for _ in range(2)]
    crashed = site.submit("--gres=gpu:1", "--nodelist=n2", "--account=ops", "--wrap", "exit 3")
    site.ended_report(crashed)
    site.cli("lab", "fault", "n1", "xid79")
    for job in jobs:
        site.wait_event("requeue", job_id=job)
    site.run("scancel", *map(str, jobs))
    energy_j = sum(site.ended_report(job)["energy_j"] for job in jobs)

    report = site.json("report", "reliability")
    assert (report["failures"], report["fleet"], report["mttf"]["failures"]) == (1, 2, 1)
    assert report["node_mtbf_days"] == pytest.approx(2 * report["days"])
    assert [(row["cause"], row["runs_interrupted"]) for row in report["causes"]] == [("xid79 off the bus", 2)]
    assert {int(job["job_id"]): job["ettr"] for job in report["jobs"]} == {**dict.fromkeys(jobs, 0), crashed: 1}

    (account,) = site.json("report", "energy", "-A", "ml", "-S", "now-1hour")["accounts"]
    assert (account["account"], account["jobs"]) == ("ml", 2)
    assert account["energy_j"] == pytest.approx(energy_j, abs=0.2)


@needs_root
def test_a_user_gets_a_report_over_munge_within_private_data(site):
    def users():
        done = site.attempt(sys.executable, "-c", AS_NOBODY, "report", "energy", "--json")
        assert done.returncode == 0, done.stderr
        return {row["user"] for row in json.loads(done.stdout)["users"]}

    roots = site.submit("--gres=gpu:1", "--wrap", "true")
    nobodys_job(site)
    site.ended_report(roots)
    assert users() == {"root", "nobody"}
    site.edit_slurm_conf(lambda text: text + "PrivateData=jobs\n")
    cluster.ask_service_manager(site.lab, "kill", "recorder")
    cluster.start(site.lab, "recorder")
    assert users() == {"nobody"}


def test_headroom_shows_what_a_meter_read(site):
    def rooms():
        done = site.attempt("slurm-power", "headroom", "--json")
        assert done.returncode == 0 or "the history has no power" in done.stderr, done.stderr
        return done.returncode == 0 and {room["device"]: room for room in json.loads(done.stdout)["devices"]}

    room = site.until("dimmerd's first minute", rooms)["rpp2"]
    gpus_w = sum(gpu["draw_w"] for gpu in site.json("lab", "gpus")["gpus"] if gpu["node"] == "n2")
    assert gpus_w < room["peak_w"] < room["budget_w"] / 2
    assert room["headroom_w"] == pytest.approx(room["budget_w"] - room["peak_w"], abs=1)


def test_a_backup_is_restored_as_the_manual_says(site, tmp_path):
    site.cli("pause", "watchdog")
    site.wait_event("pause")
    made = site.json("backup", tmp_path)
    site.cli("unpause")
    site.wait_event("unpause")
    cluster.ask_service_manager(site.lab, "kill", "recorder")
    folder = site.lab.folder / "state/slurm-power/recorder"
    restore = 'cd "$0"; mkdir aside; mv history.sqlite* aside/; install -m 600 "$1" history.sqlite'
    site.run("sh", "-ec", restore, folder, made["file"])
    cluster.start(site.lab, "recorder")
    assert (len(site.new_events("pause")), site.new_events("unpause")) == (1, [])
    site.cli("curtail", "rpp1", "--to", "90%")
    site.wait_event("curtail")
