"""What an ordinary user can see and do."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import slurm_power
from slurm_power.lab import cluster
from tests.cluster.dimming import curtail, training
from tests.cluster.terminal import on_terminal

SPEC = {"nodes": 1}
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

# The code may lie under a folder that only root can enter, so it is reached through handles opened before the switch.
AS_NOBODY = f"""
import encodings.idna, os, sys
folders = filter(os.path.isdir, [{str(Path(slurm_power.__file__).parents[1])!r}, *sys.path])
sys.path[:] = [f"/proc/self/fd/{{os.open(folder, os.O_RDONLY)}}" for folder in folders]
from slurm_power.cli.main import main
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
lab = os.environ["SLURM_POWER_LAB"]
for secret in ("etc/slurm-power.key", "state/slurm-power/recorder/history.sqlite"):
    assert not os.access(f"{{lab}}/{{secret}}", os.R_OK), secret
main(sys.argv[1:])
"""


def as_nobody(site, *arguments):
    return site.attempt(sys.executable, "-c", AS_NOBODY, *map(str, arguments))


def nobodys_job(site):
    argv = ["sbatch", "--parsable", "--gres=gpu:1", "--gpu-power=300W", "--wrap", "printenv SLURM_POWER_CAP_W"]
    done = subprocess.run(
        argv, user=NOBODY, group=NOBODY, env=site.environment, cwd=site.folder, capture_output=True, check=True
    )
    site.wait_state(int(done.stdout), "COMPLETED")
    site.ended_report(int(done.stdout))
    return int(done.stdout)


@needs_root
def test_a_user_without_the_key_or_the_database_sees_a_jobs_energy(site):
    job_id = nobodys_job(site)
    assert site.output(job_id) == "300\n"
    done = as_nobody(site, "job", job_id, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["cap_w"], report["energy_j"] > 0) == (300, True)
    assert f"Job {job_id}: cap 300 W per GPU" in as_nobody(site, "job", job_id).stdout


@needs_root
def test_a_user_cannot_curtail(site):
    done = as_nobody(site, "curtail", "rpp1", "--to", "50%")
    assert (done.returncode, "may not change a budget" in done.stderr) == (1, True)
    assert site.json("curtail")["curtailments"] == []


@needs_root
def test_a_user_sees_a_pause_but_cannot_lift_it(site):
    site.cli("pause", "dimmerd", "--reason", "panel\x1b[2J work")
    done = as_nobody(site, "unpause")
    assert (done.returncode, "nobody may not unpause" in done.stderr) == (1, True)
    assert as_nobody(site, "pause", "--list").stdout.split()[-3:] == ["root", r"panel\x1b[2J", "work"]


@needs_root
def test_with_munged_dead_root_is_still_heard_and_a_user_is_told_why_not(site):
    cluster.ask_service_manager(site.lab, "kill", "munged")
    assert site.json("pause", "watchdog")["pauses"][0]["set_by"] == "root"
    assert site.cli("config", "fetch") == "Nothing changed.\n"
    assert "start munged" in as_nobody(site, "unpause").stderr


def test_events_are_filtered_and_escaped(site):
    job_id = site.start("--gres=gpu:1")
    site.cli("lab", "log", "n1", "NVRM: Xid (PCI:0000:18:00): 13, pid=1, name=\x1b[2Jevil, Graphics Exception")
    site.wait_event("fault", job_id=job_id)
    assert [event["kind"] for event in site.json("events", "-j", job_id, "-w", "n[1-2]", "-S", "today")["events"]] == [
        "fault"
    ]
    assert site.json("events", "-w", "n2")["events"] == []
    assert site.json("events", "-S", "2999-01-01")["events"] == []
    assert site.cli("events", "-h", "-P", "-j", job_id).split("|")[1:4] == ["fault", "n1", str(job_id)]
    assert "\x1b" not in site.cli("events", "--json")


def test_follow_prints_events_as_they_come(site):
    output = site.folder / "followed"
    with output.open("w") as file:
        follower = subprocess.Popen(
            ["slurm-power", "events", "--follow", "-S", "now"], stdout=file, env=site.environment
        )
    try:
        site.until("the header", lambda: "SUMMARY" in output.read_text())
        site.cli("curtail", "rpp1", "--to", "90%")
        site.until("the event", lambda: "rpp1 curtailed" in output.read_text())
        site.cli("curtail", "--clear")
        site.until("the next event", lambda: "full budget" in output.read_text())
        assert output.read_text().count("rpp1 curtailed") == 1
    finally:
        follower.kill()
        follower.wait()


NASTY = "a\x1b[2J\x1b]0;owned\x07\r\x9b5m\u202e[red]"
AS_TEXT = r"a\x1b[2J\x1b]0;owned\x07\r\x9b5m\u202e[red]"
LEAVES_PAGE, SHOWS_CURSOR = b"\x1b[?1049l", b"\x1b[?25h"


def dimmed_job(site, name):
    job_id = training(site, "--job-name", name)
    curtail(site)
    site.until("the job's name", lambda: [job["name"] for job in site.json("status")["dimmed"]] == [name])
    return job_id


def assert_harmless(terminal):
    assert terminal.screen.title == ""
    assert not re.search(rb"\x1b\[2J|\x1b\]|\x07|\r(?!\n)|\xc2\x9b|\xe2\x80\xae", terminal.raw)


def assert_restored(terminal):
    assert terminal.settings == terminal.first_settings
    assert terminal.raw.rfind(LEAVES_PAGE) > terminal.raw.rfind(b"\x1b[?1049h") >= 0
    assert terminal.raw.rfind(SHOWS_CURSOR) > terminal.raw.rfind(b"\x1b[?25l")


def test_a_job_named_with_terminal_escapes_is_harmless_in_status_and_top(site):
    dimmed_job(site, NASTY)
    for piped in site.run("env", "FORCE_COLOR=1", "slurm-power", "status", "--all"), site.cli("top"):
        assert (AS_TEXT[:30] in piped, piped.replace("\n", "").isprintable()) == (True, True)
    for no_color in ("", "1"):
        with on_terminal(site, "status", "--all", columns=120, rows=60, NO_COLOR=no_color) as status:
            site.until("status to end", lambda: status.status() == 0)
            assert (AS_TEXT in status.text, b"\x1b" in status.raw) == (True, not no_color)
            assert_harmless(status)
    with on_terminal(site, "top", rows=40) as top:
        site.until("the job in top", lambda: AS_TEXT[:30] in top.text)
        top.type(b"q")
        site.until("top to end", lambda: top.status() == 0)
        assert_harmless(top)
        assert_restored(top)


def test_top_follows_a_fault_through_a_resize_a_suspension_and_a_restart_of_the_recorder(site):
    with on_terminal(site, "top", "-i", "1") as top:
        site.until("the first screen", lambda: "rpp1" in top.text)
        top.resize(70, 20)
        site.until("the new size", lambda: top.text.splitlines()[-1].startswith("q quits"))
        top.type(b"\x1a")
        site.until("Ctrl-Z", lambda: top.text and psutil.Process(top.process.pid).status() == psutil.STATUS_STOPPED)
        site.until("the shell's screen", lambda: top.text and LEAVES_PAGE in top.raw)
        assert_restored(top)
        top.process.send_signal(signal.SIGCONT)

        cluster.ask_service_manager(site.lab, "kill", "recorder")
        site.until("the alarm", lambda: top.text.startswith("STALE"))
        down = site.attempt("slurm-power", "status")
        assert (down.returncode, "systemctl status slurm-power-recorder" in down.stderr) == (1, True)
        site.cli("lab", "fault", "n1", "xid79")
        cluster.start(site.lab, "recorder")
        site.until("the drain", lambda: "next: scontrol reboot n1" in top.text and "STALE:" not in top.text)
        assert "WARNING   n1 is drained: xid79" in top.text

        top.type(b"\x03")
        site.until("Ctrl-C", lambda: top.status() == 130)
        assert_restored(top)


@needs_root
def test_private_data_hides_other_peoples_jobs(site):
    roots = site.start("--gres=gpu:1")
    site.cli("lab", "log", "n1", "NVRM: Xid (PCI:0000:18:00): 31, pid=1, name=secret, MMU Fault")
    site.wait_event("fault", job_id=roots)
    seen = as_nobody(site, "events", "-j", roots, "--json").stdout
    assert ("xid31" in seen, "secret" in seen) == (True, False)
    assert as_nobody(site, "job", roots).returncode == 0
    site.cancel(roots)
    own = nobodys_job(site)

    site.edit_slurm_conf(lambda text: text + "PrivateData=jobs\n")
    cluster.ask_service_manager(site.lab, "kill", "recorder")
    cluster.start(site.lab, "recorder")
    assert "no record of job" in as_nobody(site, "job", roots).stderr
    assert json.loads(as_nobody(site, "events", "-j", roots, "--json").stdout)["events"] == []
    assert as_nobody(site, "job", own).returncode == 0
    dimmed_job(site, "secret")
    seen = json.loads(as_nobody(site, "status", "--json").stdout)
    assert (seen["dimmed"], seen["hidden"], seen["devices"][0]["name"]) == ([], ["jobs"], "rpp1")
