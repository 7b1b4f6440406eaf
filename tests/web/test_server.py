import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest

from slurm_power.service import wsgi
from slurm_power.web import app
from slurm_power.web.page_data import MAX_WAITING
from slurm_power.wire.messages import SeriesQuery
from tests.web.campus import EVIDENCE, Campus
from tests.web.serving import serving

PATHS = ("", "main.js", "api/overview", "api/series?device=msb1", "api/incident?event=2")


def get(served, path="", method="GET", **headers):
    return httpx.request(method, served.url + path, headers=headers, timeout=30, trust_env=False)


def raw(served, request):
    with socket.create_connection(("127.0.0.1", served.port), 30) as connection:
        connection.sendall(request)
        return int(connection.recv(4096).split()[1])


def test_every_answer_forbids_other_sources_and_has_no_kernel_log(served):
    for path in (*PATHS, "nothing"):
        answer = get(served, path)
        policy = answer.headers["Content-Security-Policy"]
        assert (answer.is_success, policy.startswith("default-src 'none'"), "unsafe" in policy) == (
            path in PATHS,
            True,
            False,
        )
        assert EVIDENCE not in answer.text
    assert get(served, "api/overview", **{"Accept-Encoding": "identity"}).json()["schema"] == 1


def test_only_its_own_names_and_get_are_answered(served):
    def status(host):
        return get(served, "api/overview", Host=host).status_code

    assert {status(host) for host in ("localhost:9", "[::1]:80", "POWER.example.org.:443")} == {200}
    assert {status(host) for host in ("other.example.org", "localhost.example.org", "127.0.0.1.example.org")} == {421}
    assert {status(host) for host in ("localhost@example.org", "localhost:x", "")} == {400}
    assert raw(served, b"GET / HTTP/1.0\r\n\r\n") == 400
    assert {get(served, method=method).status_code for method in ("POST", "PUT", "DELETE", "HEAD", "OPTIONS")} == {405}


def test_bad_requests_are_told_why(served):
    for path, status, words in (
        ("api/series?device=<b>", 404, '"<b>" is not a device'),
        ("api/series?device=msb1&minutes=7", 400, "give one of 15, 120, 1440"),
        ("api/incident?event=-1", 400, "the number after `event`"),
        ("api/incident?event=²", 400, "is no incident"),
        ("api/incident?event=" + "9" * 5000, 400, "is no incident"),
        ("api/incident?event=99", 404, "nothing of event 99"),
        ("power/main.js", 404, "a proxy must take its own prefix off"),
        ("..%2fapp.py", 404, "there is nothing at"),
    ):
        answer = get(served, path)
        assert (answer.status_code, answer.headers["Content-Type"][:10]) == (status, "text/plain")
        assert words in answer.text
    assert raw(served, b"GET / HTTP/1.1\r\nHost: localhost\r\nCookie: " + b"x" * app.MAX_HEADER_BYTES) == 431
    assert raw(served, b"GET / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n\r\n") == 413


def test_idle_connections_are_closed_and_those_past_the_limit_wait(monkeypatch):
    monkeypatch.setattr(app, "MAX_CONNECTIONS", 4)  # waitress counts two of its own
    monkeypatch.setattr(wsgi, "IDLE_TIMEOUT_S", 1)
    with serving(Campus(nodes=20, devices=1, dimmed=0, incidents=0)) as served:
        idle = [socket.create_connection(("127.0.0.1", served.port), 30) for _ in range(2)]
        assert get(served).is_success
        idle[0].setblocking(False)
        assert idle[0].recv(1) == b""


def test_many_viewers_cost_the_recorder_what_one_does(served):
    served.campus.asked.clear()
    for path in ("api/overview", "api/series?device=msb1") * 15:
        assert get(served, path).is_success
    assert [type(query) for query in served.campus.asked] == [SeriesQuery]


def test_a_recorder_that_hangs_does_not_take_the_page_with_it():
    class Hanging(Campus):
        def __call__(self, query):
            assert not isinstance(query, SeriesQuery) or released.wait(30)
            return super().__call__(query)

    released = threading.Event()
    with serving(Hanging(nodes=20, devices=30, dimmed=0, incidents=0)) as served, ThreadPoolExecutor(20) as pool:
        answers = as_completed([pool.submit(get, served, "api/series?device=msb1") for _ in range(20)])
        assert {next(answers).result().status_code for _ in range(20 - MAX_WAITING)} == {429}
        assert get(served, "api/overview").is_success
        released.set()


@pytest.mark.parametrize("trouble", ["is_down", "changes"])
def test_the_last_overview_stays_with_its_age_and_the_cause(served, trouble):
    updated_s = served.data.overview_json.updated_s
    setattr(served.campus, trouble, {"devices": 7})
    served.data.poll()
    answer = get(served, "api/overview")
    assert (served.data.overview_json.updated_s, len(answer.json()["nodes"])) == (updated_s, 300)
    assert "the recorder" in answer.json()["error"]
    assert float(answer.headers["X-Age-Seconds"]) >= 0
