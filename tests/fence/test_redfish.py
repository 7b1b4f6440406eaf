"""The Redfish fence on a BMC's bad days."""

import json
import socket
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurm_power.fence.power import FenceError, is_off, power_off
from slurm_power.setup.doctor import endpoints as doctor
from tests.fence.fences import PASSWORD, failure, fenced
from tests.meters.servers import Handler, Web, certificate, free_port, trickle

SYSTEMS = "/redfish/v1/Systems"


class PostHandler(Handler):
    def do_POST(self):  # noqa: N802
        self.server.posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.do_GET()


class Bmc(Web):
    def __init__(self, certificate_file=None):
        super().__init__(certificate_file)
        self.RequestHandlerClass, self.posted = PostHandler, []
        self.pages |= {"/redfish/v1/": {"Systems": {"@odata.id": SYSTEMS}}, SYSTEMS: {"Members": []}}
        self.system = self.add("1")

    def add(self, name):
        path = f"{SYSTEMS}/{name}"
        system = self.pages[path] = {"PowerState": "On", "Actions": {"#ComputerSystem.Reset": {"target": f"/{name}"}}}
        self.pages[SYSTEMS]["Members"].append({"@odata.id": path})
        self.pages[f"/{name}"] = answering(204, system, "Off")
        return system


def answering(status, system, state, body=b""):
    def page(handler):
        system["PowerState"] = state
        handler.answer(body, status)

    return page


def hang_up(handler):
    handler.close_connection = True


@pytest.fixture
def bmc():
    with Bmc() as server:
        yield server


def test_it_finds_the_system_and_asks_only_a_node_that_is_on(bmc):
    config = fenced("redfish", url=bmc.url)
    assert (is_off(config, "gpu01"), bmc.posted) == (False, [])
    for _ in range(2):
        power_off(config, "gpu01")
        assert (bmc.system["PowerState"], bmc.posted) == ("Off", [{"ResetType": "ForceOff"}])


def test_it_does_not_guess_among_systems(bmc):
    other = bmc.add("HGX")
    assert f"several systems ({SYSTEMS}/1, {SYSTEMS}/HGX)" in failure(fenced("redfish", url=bmc.url))
    power_off(fenced("redfish", url=f"{bmc.url}{SYSTEMS}/HGX"), "gpu01")
    assert (bmc.system["PowerState"], other["PowerState"]) == ("On", "Off")


@pytest.mark.parametrize("state", ["On", "PoweringOff", "Paused"])
def test_a_request_that_is_taken_proves_nothing(bmc, state):
    bmc.pages["/1"] = answering(204, bmc.system, state)
    assert f"PowerState is still {state} after 1.5 s" in failure(fenced("redfish", url=bmc.url, timeout_s=1.5))
    assert len(bmc.posted) == 1


def test_only_a_systems_power_state_counts(bmc):
    bmc.pages["/chassis"] = {"@odata.type": "#Chassis.v1_0_0.Chassis", "PowerState": "Off"}
    assert "not a ComputerSystem" in failure(fenced("redfish", url=bmc.url + "/chassis"))


@pytest.mark.parametrize(
    ("path", "page", "said"),
    [
        ("/redfish/v1/", b"<html>", "not JSON"),
        ("/redfish/v1/", [], "lists no system"),
        (SYSTEMS, {"Members": [{"@odata.id": f"{SYSTEMS}/1"}], "Members@odata.nextLink": "/2"}, "several systems"),
        (SYSTEMS, {"Members": [{"@odata.id": "http://127.0.0.1:1/"}]}, "another server"),
        (f"{SYSTEMS}/1", {"@odata.type": "#ComputerSystem.v1", "PowerState": "On"}, "offers no ForceOff"),
        (f"{SYSTEMS}/1", {"@odata.type": "#ComputerSystem.v1", "PowerState": None}, "no PowerState"),
        (f"{SYSTEMS}/1", trickle(b"HTTP/1.1 200 OK\r\n\r\n"), "no whole answer in 1 s"),
        ("/1", trickle(b"HTTP/1.1 200 OK\r\n\r\n"), "no whole answer in 1 s"),
        ("/1", lambda handler: handler.answer(b"", 503), "HTTP 503"),
    ],
)
def test_a_bad_answer_is_named_in_time(bmc, path, page, said):
    bmc.pages[path] = page
    assert said in failure(fenced("redfish", url=bmc.url, timeout_s=1))


@pytest.mark.parametrize("stumble", [hang_up, lambda handler: handler.answer(b"", 503)])
def test_a_busy_bmc_is_asked_again(bmc, stumble):
    pages = [stumble, stumble, bmc.pages["/1"]]
    bmc.pages["/1"] = lambda handler: pages.pop(0)(handler)
    power_off(fenced("redfish", url=bmc.url), "gpu01")
    assert bmc.system["PowerState"] == "Off"


def test_a_refusal_is_no_failure_if_the_node_has_gone_off(bmc):
    bmc.pages["/1"] = answering(409, bmc.system, "Off")
    power_off(fenced("redfish", url=bmc.url), "gpu01")
    assert len(bmc.posted) == 1


def test_a_refused_login_is_tried_once_and_never_shown(bmc, password_file):
    config = fenced("redfish", url=bmc.url, username="admin", password_file=password_file)
    bmc.login = "Basic other"
    assert "HTTP 401" in failure(config)
    assert len(bmc.requests) == 1

    bmc.login = "Basic " + b64encode(f"admin:{PASSWORD}".encode()).decode()
    bmc.pages["/1"] = answering(403, bmc.system, "On", json.dumps({"error": {"message": f"{PASSWORD}\n?"}}).encode())
    assert "HTTP 403 (***\\n?)" in failure(config)
    password_file.chmod(0o644)
    assert "chmod 600" in failure(config)


def test_an_untrusted_certificate_fails_at_once(tmp_path):
    with Bmc(certificate(tmp_path, "127.0.0.1", certificate(tmp_path, "ca"))) as bmc:
        assert "set ca_file" in failure(fenced("redfish", url=bmc.url, timeout_s=600))
        assert bmc.requests == []


def test_a_closed_port_and_a_hung_name_server(monkeypatch):
    assert "Connection refused" in failure(fenced("redfish", url=f"http://127.0.0.1:{free_port()}", timeout_s=1))
    answered = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: answered.wait(60) and [])
    try:
        assert "no whole answer" in failure(fenced("redfish", url="http://localhost", timeout_s=0.2))
    finally:
        answered.set()


def test_many_nodes_at_once(bmc):
    systems = {f"n{number}": bmc.add(f"n{number}") for number in range(8)}
    config = fenced("redfish", "n[0-7]", url=f"{bmc.url}{SYSTEMS}/%n")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(power_off, [config] * 4, list(systems)[::2]))
    assert [system["PowerState"] for system in systems.values()] == ["Off", "On"] * 4


def test_doctor_only_reads_and_keeps_its_report_short(bmc, monkeypatch):
    monkeypatch.setattr(doctor, "_AT_ONCE", 2)
    bmc.add("n01")
    bmc.add("n02")["PowerState"] = "Off"
    config = fenced("redfish", "n[01-20]", url=f"{bmc.url}{SYSTEMS}/%n")
    found = list(doctor.read_fences(config, answering=["n01", "n02"]))
    assert [finding.level for finding in found] == ["fault"] * 11 + ["warning", "ok"]
    assert found[0].message == "n03's fence: it answered HTTP 404"
    assert "n[13-20] fail too" in found[10].message
    assert "reads n02 as off" in found[11].message
    assert bmc.posted == []


def test_doctor_gives_up_on_a_big_fleet_of_silent_bmcs(monkeypatch):
    monkeypatch.setattr(doctor, "_START_WITHIN_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}{SYSTEMS}/%n"
        *_, last = doctor.read_fences(fenced("redfish", "n[1-5000]", url=url, timeout_s=0.3))
    assert (last.level, "more nodes could not be tried" in last.message) == ("skipped", True)


def test_a_fence_that_is_called_off_while_its_bmc_is_busy_leaves_the_node_on(bmc):
    called_off, root = threading.Event(), bmc.pages["/redfish/v1/"]

    def busy_once(handler):
        called_off.set()
        bmc.pages["/redfish/v1/"] = root
        handler.answer(b"", 503)

    bmc.pages["/redfish/v1/"] = busy_once
    with pytest.raises(FenceError, match="called off"):
        power_off(fenced("redfish", url=bmc.url), "gpu01", called_off)
    assert bmc.posted == []
