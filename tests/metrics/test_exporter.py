"""A real Daemon's loop, on a thread, with real sockets."""

import math
import socket
import threading
from contextlib import ExitStack

import pytest

from slurm_power.config.load import ConfigError, parse_config
from slurm_power.errors import SlurmPowerError
from slurm_power.service import exporter, wsgi
from slurm_power.service.daemon import Daemon
from slurm_power.service.metrics import gauge_by
from tests.meters.servers import free_port, until
from tests.metrics.tools import get, values_in


class Served:
    def __init__(self, folder, port):
        self.folder, self.port, self.cycles, self.work = folder, port, 0, lambda: None
        self.metrics = lambda: [gauge_by("device", "watts", "About.", {"a": 5, "b": math.nan, 'c"\n': 0})]
        self.configure(f"watchdog_port = {port}")
        self.daemon = Daemon("watchdog", folder / "c.toml")

    def configure(self, lines):
        paths = "".join(f'{name} = "{self.folder}/{name}"\n' for name in ("key", "state", "run"))
        (self.folder / "c.toml").write_text(f"[paths]\n{paths}[metrics]\n{lines}")

    def start(self):
        cycle = exporter.Exporter(self.daemon, lambda: self.metrics()).wrap_cycle(self._cycle)
        threading.Thread(target=self.daemon.loop, args=(cycle,), daemon=True).start()

    def _cycle(self):
        self.work()
        self.cycles += 1
        return 0.01

    def shows(self, holds):
        def probe():
            values = values_in(get(self.port))
            return values if values and holds(values) else None

        return until("the page", probe)

    def goes_on(self):
        before = self.cycles
        until("more cycles", lambda: self.cycles > before + 10)


@pytest.fixture
def served(tmp_path, key, port, monkeypatch):
    for name in ("_MIN_SNAPSHOT_GAP_S", "_MIN_PAGE_LIFE_S", "_MAX_WAIT_FOR_LOOP_S", "_CHECK_CONFIG_S"):
        monkeypatch.setattr(exporter, name, 0.01)
    served = Served(tmp_path, port)
    yield served
    served.daemon.stopping.set()


def test_unknown_is_absent_and_a_standby_says_only_that(served):
    served.start()
    values = served.shows(lambda values: "standby" in values)
    assert {key: value for key, value in values.items() if "watts" in key} == {"watts a": 5, 'watts c"\n': 0}
    assert (values["standby"], values["mode observe"], get(served.port, "/other")) == (0, 1, None)
    served.metrics = lambda: None
    assert "watts a" not in served.shows(lambda values: values["standby"] == 1)


def test_a_stuck_loop_shows_its_age_and_then_no_old_metrics(served, monkeypatch):
    served.start()
    served.shows(lambda values: "watts a" in values)
    monkeypatch.setattr(exporter, "_STALE_S", 0.3)
    served.work = served.daemon.stopping.wait
    assert "watts a" not in served.shows(lambda values: values["loop_age_seconds"] > 0.5)


def test_a_failure_of_the_snapshot_is_counted_and_stops_nothing(served):
    def fail():
        raise SlurmPowerError("no figures")

    served.metrics = fail
    served.start()
    served.shows(lambda values: values["errors_total"] > 0)
    served.goes_on()


def test_a_port_in_use_is_said_once_and_taken_when_it_is_free(served, caplog):
    with socket.create_server(("127.0.0.1", served.port)):
        served.start()
        until("the warning", lambda: caplog.messages)
        served.goes_on()
    served.shows(bool)
    (message,) = caplog.messages
    assert f"port {served.port}: Address already in use; free it, or change" in message


def test_silent_scrapers_hold_no_thread_and_keep_nobody_out(served):
    served.start()
    served.shows(bool)
    with ExitStack() as stack:
        before = threading.active_count()
        for _ in range(21):
            stack.enter_context(socket.create_connection(("127.0.0.1", served.port)))
        assert get(served.port)
        assert threading.active_count() <= before
        served.goes_on()


def test_connections_past_the_limit_wait_until_silent_ones_are_closed(served, monkeypatch):
    monkeypatch.setattr(exporter, "MAX_CONNECTIONS", 4)  # waitress counts two of its own
    monkeypatch.setattr(wsgi, "IDLE_TIMEOUT_S", 1)
    served.start()
    served.shows(bool)
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", served.port))) for _ in range(2)]
        served.shows(bool)
        assert silent[0].recv(1, socket.MSG_DONTWAIT) == b""


def test_an_oversized_request_gets_no_page(served):
    served.start()
    served.shows(bool)
    with socket.create_connection(("127.0.0.1", served.port), timeout=30) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\nA: " + b"a" * 20_000 + b"\r\n\r\n")
        assert connection.recv(4096).split()[1] == b"431"


def test_it_follows_the_config_and_says_when_an_edit_is_refused(served):
    served.start()
    served.configure("enabled = 7")
    served.shows(lambda values: values["config_refused"])
    old_port, served.port = served.port, free_port()
    served.configure(f"watchdog_port = {served.port}")
    served.shows(lambda values: not values["config_refused"])
    assert get(old_port) is None
    served.configure(f"watchdog_port = {served.port}\nenabled = false")
    until("the port to close", lambda: get(served.port) is None)


def test_the_default_is_loopback():
    assert parse_config('[controller]\nhosts = "head1"').metrics.listen.is_loopback


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[metrics]\ndimmerd_port = 6834", r":2: metrics.dimmerd_port: port 6834 is also \[controller\] query_port"),
        ("[metrics]\nrecorder_port = 7831", r"port 7831 is also \[metrics\] dimmerd_port"),
        ("[controller]\nquery_port = 7834", r"metrics.prioritizer_port: port 7834 is also \[controller\] query_port"),
    ],
)
def test_a_port_is_not_used_twice(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(text)
