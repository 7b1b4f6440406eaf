"""The fences with servers and agents that others wrote."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import bcrypt
import pytest

from slurm_power.fence.power import is_off, power_off
from tests.fence.fences import PASSWORD, documented, failure, fenced, installed
from tests.meters.servers import certificate, free_port, running, secret_file, until

SYSTEM_IDS = [f"00000000-0000-4000-8000-00000000000{number}" for number in (1, 2)]
# As many real ones do, it answers first and cuts the power a moment later.
IPMI_BMC = """
import sys, time
from pyghmi.ipmi.bmc import Bmc

class Node(Bmc):
    off_at = float("inf")
    def get_power_state(self):
        return "off" if time.monotonic() > self.off_at else "on"
    def power_off(self):
        self.off_at = min(self.off_at, time.monotonic() + 1)

node = Node({"fence": sys.argv[2]}, port=int(sys.argv[1]), address="127.0.0.1")
print("ready", flush=True)
node.listen()
"""


@contextlib.contextmanager
def sushy(folder, system_ids):
    """Gives its port. Its fake systems take from 1 to 11 s to go off."""
    port, own = free_port(), certificate(folder, "127.0.0.1", certificate(folder, "ca"))
    (folder / "users").write_text(f"fence:{bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()}\n")
    settings = {
        "STATE_DIR": str(folder),
        "AUTH_FILE": str(folder / "users"),
        "FAKE_SYSTEMS": [{"uuid": uuid, "name": uuid[-4:], "power_state": "On", "nics": []} for uuid in system_ids],
    }
    (folder / "sushy.conf").write_text(
        "".join(f"SUSHY_EMULATOR_{key} = {value!r}\n" for key, value in settings.items())
    )
    options = ["--fake", "--config", folder / "sushy.conf", "--interface", "127.0.0.1", "--port", port]
    options += ["--ssl-certificate", own, "--ssl-key", own.with_suffix(".key")]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running(str(Path(sys.executable).with_name("sushy-emulator")), *options):
        until("sushy-tools", is_listening)
        yield port


@pytest.fixture
def ipmi_port():
    installed("ipmitool")
    port = free_port(socket.SOCK_DGRAM)
    with running(sys.executable, "-c", IPMI_BMC, port, PASSWORD, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"ready\n"
        yield port


def assert_powers_off(config):
    assert not is_off(config, "gpu01")
    power_off(config, "gpu01")
    assert is_off(config, "gpu01")
    power_off(config, "gpu01")


def test_redfish_against_sushy_tools(tmp_path, password_file):
    with sushy(tmp_path, SYSTEM_IDS[:1]) as port:
        changes = {"%n-bmc": f"127.0.0.1:{port}", "/etc/slurm/bmc-ca.pem": tmp_path / "ca.pem"}
        wrong = secret_file(tmp_path / "wrong", "guess")
        assert "HTTP 401" in failure(documented("redfish", changes | {"/etc/slurm/bmc.password": wrong}))
        changes |= {"/etc/slurm/bmc.password": password_file, "username =": "timeout_s = 60\nusername ="}
        assert_powers_off(documented("redfish", changes))


@pytest.mark.slow
def test_fence_redfish_against_sushy_tools(tmp_path, password_file, monkeypatch):
    installed("fence_redfish")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with sushy(tmp_path, SYSTEM_IDS) as port:
        first, second = (f"/redfish/v1/Systems/{uuid}" for uuid in SYSTEM_IDS)
        changes = {'"%n-bmc"': f'"127.0.0.1", ipport = {port}', "/redfish/v1/Systems/1": first}
        changes |= {"/etc/slurm/bmc.password": password_file, "program =": "timeout_s = 60\nprogram ="}
        assert_powers_off(documented("fence-agent", changes))

        url, login = f"https://127.0.0.1:{port}", {"username": "fence", "password_file": password_file}
        login["ca_file"] = tmp_path / "ca.pem"
        assert "several systems" in failure(fenced("redfish", url=url, **login))
        assert [is_off(fenced("redfish", url=url + path, **login), "gpu01") for path in (first, second)] == [
            True,
            False,
        ]


def test_fence_dummy(tmp_path):
    (tmp_path / "gpu01").write_text("on")
    assert_powers_off(
        fenced("fence-agent", program=installed("fence_dummy"), options={"status_file": f"{tmp_path}/%n"})
    )
    assert (tmp_path / "gpu01").read_text() == "off"
    failing = {"type": "fail", "power_timeout": 1}
    assert "action=off exited with 1" in failure(
        fenced("fence-agent", program=installed("fence_dummy"), options=failing)
    )


def test_ipmitool_against_pyghmi(tmp_path, ipmi_port, password_file):
    changes = {'"%n-bmc"': f'"127.0.0.1", "-p", "{ipmi_port}"'}
    wrong = secret_file(tmp_path / "wrong", "guess")
    assert "Unable to establish" in failure(documented("command", changes | {"/etc/slurm/bmc.password": wrong}))
    assert_powers_off(documented("command", changes | {"/etc/slurm/bmc.password": password_file}))


def test_fence_ipmilan_against_pyghmi(ipmi_port, password_file):
    options = {"ip": "127.0.0.1", "ipport": ipmi_port, "username": "fence", "lanplus": True}
    secret_files = {"password": password_file}
    assert_powers_off(
        fenced("fence-agent", program=installed("fence_ipmilan"), options=options, secret_files=secret_files)
    )
