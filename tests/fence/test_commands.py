"""Commands and fence agents on their bad days."""

import psutil
import pytest

from slurm_power.fence.power import is_off, power_off
from slurm_power.lab.services import is_alive
from slurm_power.watchdog.nodes.probes import Fences
from tests.fence.fences import PASSWORD, failure, fenced
from tests.meters.servers import until

OFF = "echo Chassis Power is off"


def commands(off, status, timeout_s=20):
    return fenced("command", off_command=["sh", "-c", off], status_command=["sh", "-c", status], timeout_s=timeout_s)


def agent(tmp_path, script, **keys):
    (program := tmp_path / "agent").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return fenced("fence-agent", program=program, **keys)


def test_it_waits_for_the_power_and_not_for_the_command(tmp_path):
    log = tmp_path / "log"
    status = f"echo status >> {log}; case $(wc -l < {log}) in 2) echo Chassis Power is on;; 3) exit 1;; *) {OFF};; esac"
    power_off(commands(f"echo off %n >> {log}", status), "gpu01")
    assert log.read_text().splitlines() == ["off gpu01", "status", "status", "status"]


@pytest.mark.parametrize(
    ("off", "status", "said"),
    [
        ("true", "echo Chassis Power is on", "does not read as off"),
        ("true", "echo Not so: Chassis Power is off", "does not read as off"),
        ("true", f"{OFF}; exit 1", "status_command exited with 1"),
        ("true", "sleep 60", "status_command did not end in 1 s"),
        ("printf 'no\\033route'; exit 3", "echo on", "off_command exited with 3 (no\\x1broute)"),
        ("yes", OFF, "off_command did not end in 1 s"),
    ],
)
def test_anything_short_of_proof_is_a_failure(off, status, said):
    assert said in failure(commands(off, status, timeout_s=1))


def test_a_node_that_is_off_already_may_refuse():
    config = commands("exit 1", "echo '  chassis power is OFF'")
    power_off(config, "gpu01")
    assert is_off(config, "gpu01")


def test_words_reach_the_program_as_they_are(tmp_path):
    name = "$(id) *; %n"
    power_off(fenced("command", off_command=["touch", f"{tmp_path}/{name}"], status_command=OFF.split()), "gpu01")
    assert [path.name for path in tmp_path.iterdir()] == ["$(id) *; gpu01"]


def test_a_missing_program_is_named():
    assert "cannot run /no/off" in failure(fenced("command", off_command=["/no/off"], status_command=["/no/status"]))


@pytest.mark.parametrize("hangs", [False, True])
def test_nothing_is_left_to_cut_the_power_later(tmp_path, hangs):
    leave = f"trap '' TERM; sleep 60 & echo $! > {tmp_path}/pid"
    if hangs:
        assert "did not end" in failure(commands(f"{leave}; wait", OFF, timeout_s=1))
    else:
        power_off(commands(leave, OFF), "gpu01")

    def is_gone():
        try:
            return not is_alive(psutil.Process(int((tmp_path / "pid").read_text())))
        except psutil.NoSuchProcess:
            return True

    until("the child to die", is_gone, 10)


def test_an_agents_secret_goes_only_to_its_input(tmp_path, password_file):
    script = f'{{ echo "$@"; env; }} >> {tmp_path}/public; tee -a {tmp_path}/input; exit 1'
    config = agent(tmp_path, script, options={"ip": "%n-bmc"}, secret_files={"password": password_file})
    assert "(ip=gpu01-bmc password=*** action=off)" in failure(config)
    assert (tmp_path / "input").read_text().startswith(f"ip=gpu01-bmc\npassword={PASSWORD}\naction=off\n")
    assert PASSWORD not in (tmp_path / "public").read_text()


@pytest.mark.parametrize("status", ["echo Status: ON", "echo bad option; exit 2", "echo Status: OFF; exit 1"])
def test_an_agent_must_read_back_off(tmp_path, status):
    failure(agent(tmp_path, f"grep -q action=off && exit; {status}", timeout_s=0.4))


def test_the_watchdog_calls_off_a_fence_that_it_no_longer_wants(tmp_path):
    config, fences = commands(f"echo $$ > {tmp_path}/pid; sleep 60", "echo on"), Fences()
    fences.follow(config, ["gpu01"])
    until("its command", lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    fences.follow(config, [])
    until("its end", lambda: not fences.states())
    until("no process", lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
    assert not fences.has_news()
