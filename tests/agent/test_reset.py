"""A real agent resets an emulated GPU, on a host whose nvidia-smi and systemctl are stand-ins."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from slurm_power.agent import reset_helper
from slurm_power.agent.reset_helper import is_resetting
from tests.agent.test_slow_driver import has_nvml_open

# Like the driver, it refuses a reset while persistence mode or a service has the GPU open.
NVIDIA_SMI = """#!/bin/sh
cd {folder}; echo "nvidia-smi $*" >> calls
case "$1 $2" in
"-pm 0") rm -f persistent ;;
"-pm 1") touch persistent ;;
*)  if [ -e persistent ] || [ -n "$(ls running)" ]; then echo In use by another client; exit 255; fi
    while [ -e stalled ]; do sleep 0.05; done
    exec {python} -m slurm_power.lab.reset n1 "$3" ;;
esac
"""
SYSTEMCTL = """#!/bin/sh
cd {folder}/running; verb=$1; shift
case $verb in
is-active) [ -e "$1" ] || {{ echo inactive; exit 3; }} ;;
show) [ "$3" != nvidia-dcgm ] || echo multi-user.target agent-of-the-site.service idle.service ;;
stop) rm "$@" ;;
start) [ ! -e ../no-start ] && touch "$@" ;;
esac
"""
RUNNING = {"nvidia-dcgm", "dcgm-exporter", "agent-of-the-site.service"}


@pytest.fixture
def host(watched, monkeypatch):
    folder = watched.folder
    for name, text in (("vendor/nvidia-smi", NVIDIA_SMI), ("bin/systemctl", SYSTEMCTL)):
        (folder / name).parent.mkdir()
        (folder / name).write_text(text.format(folder=folder, python=sys.executable))
        (folder / name).chmod(0o755)
    (folder / "running").mkdir()
    for path in (folder / "persistent", *(folder / "running" / name for name in RUNNING)):
        path.touch()
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("INVOCATION_ID", raising=False)
    watched.set(1, limit_mw=600_000)  # the site's own
    configure(watched)
    yield watched
    (folder / "stalled").unlink(missing_ok=True)


def configure(host, more=""):
    argv = [f"{host.folder}/vendor/nvidia-smi", "--gpu-reset", "-i", "%u"]
    host.configure(f"[checks.gpu]\nreset_command = {json.dumps(argv)}\n{more}")


def order_reset(host):
    host.set(1, recovery_action=1)
    host.order = {"reset_uuids": (host.uuid(1),), "reset_id": "a"}


def calls(host):
    path = host.folder / "calls"
    return path.read_text().splitlines() if path.exists() else []


def stall_a_reset(host):
    (host.folder / "stalled").touch()
    host.start().well()
    order_reset(host)
    host.until("the reset's start", lambda: len(calls(host)) == 2)


def is_restored(host):
    return (host.folder / "persistent").exists() and set(os.listdir(host.folder / "running")) == RUNNING


def test_dcgm_and_persistence_make_way_and_come_back(host, monkeypatch):
    monkeypatch.setenv("PATH", f"{host.folder}/vendor:{os.environ['PATH']}")
    host.configure()
    host.set(1, has_old_driver=1)  # Once it needs a reset, it gives no readings.
    host.start().well()
    order_reset(host)
    host.heartbeat(lambda heartbeat: heartbeat.reset_at, is_checked=True, faults=())
    assert calls(host) == [f"nvidia-smi {words} -i {host.uuid(1)}" for words in ("-pm 0", "--gpu-reset", "-pm 1")]
    assert is_restored(host)
    assert host.board.read()[1].limit_mw == 600_000
    assert host.events("remedy_failed") == []


def test_persistence_that_was_off_stays_off_and_a_service_that_stays_down_is_named(host):
    host.set(1, lacks_persistence=1)
    (host.folder / "persistent").unlink()
    (host.folder / "no-start").touch()
    host.start().well()
    order_reset(host)
    [event] = host.until("an event", lambda: host.events("remedy_failed"))
    assert "run `systemctl start dcgm-exporter nvidia-dcgm agent-of-the-site.service`" in event.summary
    assert calls(host) == [f"nvidia-smi --gpu-reset -i {host.uuid(1)}"]
    assert list(host.well().reset_at) == [host.uuid(1)]


def test_all_gpus_are_reset_by_hand_in_one_stop_of_the_services(host):
    host.start().well()
    argv = [sys.executable, "-m", "slurm_power", "reset", "all", "--config", host.folder / "c.toml"]
    subprocess.run(argv, env=os.environ | {"SLURM_CONF": str(host.folder / "slurm.conf")}, check=True)
    assert [call.split()[1] for call in calls(host)] == ["-pm"] * 4 + ["--gpu-reset"] * 4 + ["-pm"] * 4
    assert (len(host.events("remedy")), is_restored(host)) == (4, True)


def test_a_reset_that_hangs_is_undone(host):
    configure(host, "reset_timeout_s = 1")
    stall_a_reset(host)
    [event] = host.until("an event", lambda: host.events("remedy_failed"))
    assert "did not end in 1 s; reboot" in event.summary
    assert is_restored(host)


def test_a_reset_that_is_stopped_is_undone(host):
    stall_a_reset(host)
    [helper] = [child for child in psutil.Process(host.agent.pid).children() if "reset_helper" in str(child.cmdline())]
    helper.send_signal(signal.SIGTERM)
    host.until("an event", lambda: host.events("remedy_failed"))
    assert is_restored(host)


def test_a_reset_outlives_its_agent_and_nothing_opens_the_gpus_meanwhile(host):
    stall_a_reset(host)
    host.kill()
    agent = [sys.executable, "-m", "slurm_power", "agent", "--node", "n1", "--config", host.folder / "c.toml"]
    subprocess.run([*agent, "--safe-cap"], capture_output=True)  # as its unit does
    host.start().heartbeat(is_goodbye=False)
    assert is_resetting(host.folder / "run/node/n1")
    (host.folder / "stalled").unlink()
    host.heartbeat(lambda heartbeat: heartbeat.reset_at, is_checked=True, faults=())
    assert is_restored(host)
    assert host.board.read()[1].limit_mw == 600_000
    assert (len(calls(host)), host.events("remedy_failed")) == (3, [])


def test_with_every_part_off_a_reset_by_hand_keeps_a_limit_that_the_site_has_set_since(host):
    config, ledger = host.folder / "c.toml", host.folder / "run/node/n1/ledger.json"
    config.write_text(config.read_text().replace('mode = "enforce"', 'mode = "off"'))
    host.start()
    host.until("the agent", (host.folder / "run/node/n1/last-good.toml").exists)
    host.until("NVML to be closed", lambda: '"uuid"' in ledger.read_text() and not has_nvml_open(host))
    host.set(1, limit_mw=550_000, recovery_action=1)
    subprocess.run([sys.executable, "-m", "slurm_power", "reset", "1", "--config", config], check=True)
    assert not host.board.read()[1].recovery_action
    host.until("the site's limit", lambda: host.board.read()[1].limit_mw == 550_000 and not has_nvml_open(host))


def test_a_helper_whose_request_was_taken_back_does_nothing(tmp_path):
    reset_helper.main(tmp_path)
    assert list(tmp_path.iterdir()) == []
