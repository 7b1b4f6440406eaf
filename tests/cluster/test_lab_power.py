"""The lab's BMCs, power switches and cables. The suite is off, so that only these tests act."""

import json
import select
import socket
import ssl
import sys
import threading
import urllib.error
import urllib.request
from base64 import b64encode
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import psutil
import pytest

from slurm_power.config.load import load_config, parse_config
from slurm_power.fence.power import FenceError, is_off, power_off
from slurm_power.lab import cluster, faults, redfish
from slurm_power.lab.build import library_path
from slurm_power.lab.gpu_board import read_gpus
from slurm_power.lab.redfish import panel_draw_w
from slurm_power.lab.services import is_alive, job_steps, with_descendants
from tests.cluster.site import site_of
from tests.fence.fences import fenced, installed
from tests.meters.servers import certificate

CONNECT = """
import socket, sys
for target in sys.argv[1:]:
    host, port = target.split(":")
    try:
        socket.create_connection((host, int(port)), 0.3).close()
        print("accepted")
    except TimeoutError:
        print("silent")
    except ConnectionRefusedError:
        print("refused")
"""
# It writes to the file in its arguments whether a line comes back from the other node, several times a second.
TALK = """
import os, socket, sys, time
address, port, report = sys.argv[1], int(sys.argv[2]), sys.argv[3]
if os.environ["SLURMD_NODENAME"] == "n2":
    line = socket.create_server((address, port)).accept()[0]
    while data := line.recv(1):
        line.send(data)
while (line := socket.socket()).connect_ex((address, port)):
    time.sleep(0.05)
line.settimeout(0.2)
while True:
    try:
        line.send(b"x")
        state = "heard" if line.recv(99) else "closed"
    except TimeoutError:
        state = "quiet"
    except OSError:
        state = "closed"
    print(state, file=open(report, "a"))
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def shared_site():
    with site_of(nodes=2, gpus=1, mode="off", has_tree=False) as site:
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    for node in shared_site.lab.spec.node_names:
        faults.repair(shared_site.lab, node)


def config_of(site, timeout_s=20):
    return parse_config(site.first_config.replace("[[fence]]\n", f"[[fence]]\ntimeout_s = {timeout_s}\n"))


def connects(site, host, *targets):
    """What a daemon on that host meets. A target is a node, for its slurmd, or one of the controller's ports."""
    spec = site.lab.spec
    places = [
        f"{spec.address(name) if name in spec.node_names else '127.0.0.1'}:{spec.ports[name]}" for name in targets
    ]
    identity = [] if host == "controller" else [f"EMULATED_ADDRESS={spec.address(host)}"]
    preload = f"LD_PRELOAD={library_path(site.lab)}"
    return site.run("env", preload, *identity, sys.executable, "-c", CONNECT, *places).split()


def post(site, node, reset_type, password=None):
    password = password or redfish.password_path(site.lab).read_text().strip()
    url = f"http://127.0.0.1:{site.lab.spec.ports['bmc']}{redfish.SYSTEMS}/{node}/Actions/ComputerSystem.Reset"
    login = {"Authorization": "Basic " + b64encode(f"admin:{password}".encode()).decode()}
    request = urllib.request.Request(url, json.dumps({"ResetType": reset_type}).encode(), login)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@contextmanager
def behind_tls(port, certificate_file):
    """Gives a port that leads to that one, for a client that speaks only HTTPS."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_file, certificate_file.with_suffix(".key"))

    class Relay(BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as outer,
                socket.create_connection(("127.0.0.1", port)) as inner,
            ):
                while data := (source := select.select([outer, inner], [], [])[0][0]).recv(65_536):
                    (inner if source is outer else outer).sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_power_off_leaves_no_process_and_a_boot_keeps_the_spool(site):
    lab, config = site.lab, load_config(site.lab.config_path)
    job = site.start(
        "-w", "n1", "--no-requeue", script="(setsid sleep 600 & echo stray $!); srun sh -c 'echo up; sleep 600'"
    )
    stray = psutil.Process(int(site.wait_output(job, "up").split("stray")[1].split()[0]))
    doomed = with_descendants([stray, cluster.processes(lab)["agent:n1"], *job_steps(lab, ["n1"])])
    boot_id, kept = (lab.node_dir("n1") / "boot_id").read_text(), lab.run_dir / "spool-n1/kept"
    kept.touch()
    cluster.ask_service_manager(lab, "kill", "slurmd:n1")
    assert connects(site, "controller", "n1") == ["refused"]
    faults.inject(lab, "n1", "freeze")

    power_off(config, "n1")
    assert len(doomed) >= 6
    assert [process for process in doomed if is_alive(process)] == []
    assert [(gpu["state"], gpu["draw_w"]) for gpu in read_gpus(lab)] == [("off", 0), ("ok", 70)]
    assert panel_draw_w(lab, "rpp1") == 10
    assert connects(site, "controller", "n1", "n2") == connects(site, "n2", "n1", "n2") == ["silent", "accepted"]
    power_off(config, "n1")

    site.cli("lab", "start", "slurmd:n1")
    site.cli("lab", "start", "agent:n1")
    started = cluster.processes(lab)
    assert started["agent:n1"].create_time() < started["slurmd:n1"].create_time()
    assert "-c" not in started["slurmd:n1"].cmdline()
    assert kept.exists()
    assert (lab.node_dir("n1") / "boot_id").read_text() != boot_id
    assert not is_off(config, "n1")
    assert read_gpus(lab)[0]["draw_w"] == 70
    site.cancel(job)


def test_the_bmc_wants_its_password_and_can_boot_the_node(site):
    assert [post(site, "n2", "ForceOff", "guess"), post(site, "n2", "Nmi"), post(site, "n3", "On")] == [401, 400, 404]
    assert not faults.is_off(site.lab, "n2")
    assert post(site, "n2", "ForceOff") == 204
    assert faults.is_off(site.lab, "n2")
    assert post(site, "n2", "On") == 204
    site.until("slurmd", lambda: connects(site, "controller", "n2") == ["accepted"])


@pytest.mark.slow
def test_fence_redfish_drives_the_emulated_bmc(site, tmp_path, monkeypatch):
    authority = certificate(tmp_path, "ca")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authority))
    with behind_tls(site.lab.spec.ports["bmc"], certificate(tmp_path, "127.0.0.1", authority)) as port:
        options = {
            "ip": "127.0.0.1",
            "ipport": port,
            "username": redfish.USERNAME,
            "systems_uri": f"{redfish.SYSTEMS}/%n",
        }
        keys = {"options": options, "secret_files": {"password": redfish.password_path(site.lab)}}
        power_off(fenced("fence-agent", "n[1-2]", program=installed("fence_redfish"), **keys), "n2")
    assert [faults.is_off(site.lab, node) for node in ("n1", "n2")] == [False, True]


@pytest.mark.slow
def test_slurm_reaches_a_cut_node_only_once_it_is_repaired(site):
    site.reset()
    faults.inject(site.lab, "n2", "cable-cut")
    cut = site.submit("-w", "n2", "--wrap", "echo begun")
    site.wait_state(cut, "RUNNING")
    site.start("-w", "n1", script="true")
    assert site.output(cut) == ""
    faults.repair(site.lab, "n2")
    site.run("scancel", str(cut))
    site.start("-w", "n2", script="true")


@pytest.mark.parametrize(("kind", "slurmd"), [("power-loss", "silent"), ("bmc-down", "accepted")])
def test_a_silent_bmc_proves_nothing(site, kind, slurmd):
    site.cli("lab", "fault", "n2", kind)
    with pytest.raises(FenceError, match="n2's fence: no whole answer"):
        power_off(config_of(site, timeout_s=0.5), "n2")
    assert connects(site, "n1", "n2") == [slurmd]
    faults.repair(site.lab, "n2")
    assert not is_off(config_of(site), "n2")


def test_a_cut_node_reaches_only_itself_and_a_frozen_one_still_accepts(site):
    faults.inject(site.lab, "n1", "cable-cut")
    faults.inject(site.lab, "n2", "freeze")
    assert connects(site, "n1", "n1", "n2", "slurmctld", "watchdog") == ["accepted", "silent", "silent", "silent"]
    assert connects(site, "controller", "n1", "n2") == ["silent", "accepted"]
    assert connects(site, "n2", "n1", "slurmctld") == ["silent", "accepted"]
    assert not is_off(config_of(site), "n1")
    faults.repair(site.lab, "n1")
    assert connects(site, "n1", "n2", "slurmctld") == ["accepted", "accepted"]


@pytest.mark.slow
def test_a_jobs_connection_goes_quiet_and_comes_back(site):
    lab, report = site.lab, site.folder / "heard"
    site.reset()
    (site.folder / "talk.py").write_text(TALK)
    target = f"{lab.spec.address('n2')} {lab.spec.ports['web']}"  # This lab has no web page.
    site.start("-N2", "--no-requeue", script=f"srun {sys.executable} talk.py {target} {report}")

    def wait_for(word):
        site.until(word, lambda: report.exists() and report.read_text().split()[-3:] == [word] * 3)

    for node, kind in (("n1", "cable-cut"), ("n2", "cable-cut"), ("n2", "power-loss")):
        faults.repair(lab, "n1")
        faults.repair(lab, "n2")
        wait_for("heard")
        faults.inject(lab, node, kind)
        wait_for("quiet")
    assert "closed" not in report.read_text()
