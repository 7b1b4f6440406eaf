"""The lab itself, through its commands."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser, wait_for
from slurm_power.lab.layout import Lab
from slurm_power.lab.services import is_alive, with_descendants

COMMAND = (sys.executable, "-m", "slurm_power")


@pytest.fixture
def folder(tmp_path):
    # Too long for a socket's path.
    folder = tmp_path / ("deep" * 20)
    yield folder
    cluster.down(Lab(folder))


def lab_command(folder, *arguments, **environment):
    environment = os.environ | {"SLURM_POWER_LAB": str(folder)} | environment
    return subprocess.run([*COMMAND, "lab", *arguments], env=environment, capture_output=True, text=True, timeout=120)


def family(folder):
    return with_descendants(cluster.processes(Lab(folder)).values())


def up_with_a_job(folder):
    done = lab_command(folder, "up", "--nodes", "2", "--gpus", "2")
    assert done.returncode == 0, done.stderr
    user = LabUser(Lab(folder))
    job_id = user.submit("--gres=gpu:1", "--wrap", "trap '' TERM; echo begun; sleep 600")
    wait_for("the job", lambda: "begun" in user.output(job_id), 60)
    return family(folder)


def test_a_lab_listens_on_loopback_alone_and_leaves_nothing(folder):
    everything = up_with_a_job(folder)
    names, listening = set(), []
    for process in everything:
        with suppress(psutil.NoSuchProcess):  # such as a daemon's squeue
            names.add(process.name())
            listening += [line for line in process.net_connections("inet") if line.status == psutil.CONN_LISTEN]
    assert {"munged", "slurmctld", "slurmd", "slurmstepd", "sleep"} <= names
    assert len(listening) >= 9
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1", "127.0.7.1", "127.0.7.2"}

    shell = f'eval "$({" ".join(COMMAND)} lab env)"; sinfo -h -o "%P %N %G"; slurm-power lab gpus --json'
    done = subprocess.run(
        ["sh", "-c", shell], env=os.environ | {"SLURM_POWER_LAB": str(folder)}, capture_output=True, text=True
    )
    partition, gpus = done.stdout.splitlines()
    assert partition == "gpu* n[1-2] gpu:2"
    assert [(gpu["node"], gpu["index"]) for gpu in json.loads(gpus)["gpus"]] == [
        ("n1", 0),
        ("n1", 1),
        ("n2", 0),
        ("n2", 1),
    ]
    assert "is up in" in lab_command(folder, "up").stderr
    assert '"n9" is not a node of the lab; it has n[1-2]' in lab_command(folder, "fault", "n9", "xid79").stderr
    assert '"agent" is not a process of the lab' in lab_command(folder, "kill", "agent").stderr

    assert lab_command(folder, "fault", "n1", "freeze").returncode == 0
    frozen = {p.name() for p in everything if is_alive(p) and p.status() == psutil.STATUS_STOPPED}
    assert {"slurmd", "slurmstepd", "sleep"} <= frozen
    run_dir = Lab(folder).run_dir
    assert lab_command(folder, "down").stdout == "The lab is down.\n"
    assert not [process for process in everything if is_alive(process)]
    assert not run_dir.exists()
    assert "no lab is up" in lab_command(folder, "gpus").stderr


@pytest.mark.slow
def test_down_finds_the_processes_of_a_killed_service_manager(folder):
    everything = up_with_a_job(folder)
    cluster.processes(Lab(folder))["keeper"].kill()
    assert lab_command(folder, "down").returncode == 0
    wait_for("the last process to end", lambda: not any(map(is_alive, everything)), 10)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_start_leaves_no_process(folder, number):
    environment = os.environ | {"SLURM_POWER_LAB": str(folder)}
    # A shell starts a background command with SIGINT ignored, and a test run may be one.
    starting = subprocess.Popen(
        [*COMMAND, "lab", "up"], env=environment, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_for("the first slurmd", lambda: "slurmd:n1" in cluster.processes(Lab(folder)), 60, every_s=0.01)
    everything = family(folder)
    starting.send_signal(number)
    assert starting.wait(60) == (130 if number == signal.SIGINT else -number)
    wait_for("the last process to end", lambda: not any(map(is_alive, everything)) and not family(folder), 30)


def test_up_deletes_nothing_that_is_not_a_labs(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/precious").write_text("mine")
    done = lab_command(tmp_path, "up")
    assert (done.returncode, "is not a lab's, yet holds etc/" in done.stderr) == (1, True)
    assert (tmp_path / "etc/precious").read_text() == "mine"


def test_a_machine_without_slurm_is_told_what_it_needs(tmp_path):
    environment = {"PATH": str(tmp_path), "SLURM_POWER_LAB": str(tmp_path / "lab")}
    done = subprocess.run([*COMMAND, "lab", "up"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "lacks sbatch" in done.stderr
    assert "slurmctld slurmd slurm-client libslurm-dev munge" in done.stderr


def test_the_installer_names_the_packages_where_it_cannot_install(tmp_path):
    script = Path(cluster.__file__).with_name("install-packages.sh")
    (tmp_path / "id").symlink_to("/usr/bin/id")
    done = subprocess.run(["/bin/sh", script], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Have an admin install these, by Debian's names: slurm-client" in done.stderr
