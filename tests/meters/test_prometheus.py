"""Against a real Prometheus that scrapes a page of ours."""

import json
import subprocess
import time

import pytest

from slurm_power.meters.prometheus import selectors_in
from tests.meters.manual import doctor, example
from tests.meters.servers import Web, failure, free_port, meter, read, reader, running, secret_file, until

LIVE = """\
panel_watts{panel="a"} 1500
pdu_kilowatts{rack="r1",feed="A"} 2
pdu_kilowatts{rack="r1",feed="B"} 3.5
panel_amps{line="1"} 10
panel_amps{line="2"} 0
panel_amps{line="3"} 12.5
odd_watts{is="nan"} NaN
odd_watts{is="zero"} 0
odd_watts{is="infinite"} +Inf
""" + "".join(f'pdu_watts{{row="1",pdu="{n}"}} 15000\n' for n in range(16))


class Server:
    def __init__(self, web):
        self.url, self.web = f"http://127.0.0.1:{free_port()}", web
        self.stopped_at = time.time() - 60
        self.export("")

    def export(self, more):
        def answer(handler):
            # A scrape that times out on a busy machine ends every series that has no times of its own.
            live = "".join(f"{line} {int(time.time() * 1000)}\n" for line in LIVE.splitlines() if line)
            text = f"{live}{more}stopped_watts 900 {self.stopped_at * 1000:.0f}\n"
            handler.answer(text.encode(), **{"Content-Type": "text/plain"})

        self.web.pages["/metrics"] = answer

    def meter(self, query=None, **keys):
        return meter("prometheus", url=self.url, query=query, **keys)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with Web() as web:
        server = Server(web)
        job = {"job_name": "pdus", "static_configs": [{"targets": [f"127.0.0.1:{web.server_port}"]}]}
        (folder / "c.yml").write_text(json.dumps({"scrape_configs": [job | {"scrape_interval": "300ms"}]}))
        options = [f"--config.file={folder}/c.yml", f"--storage.tsdb.path={folder}/data"]
        address = server.url.removeprefix("http://")
        with running("prometheus", *options, f"--web.listen-address={address}", stderr=subprocess.DEVNULL):
            until("the first scrape", lambda: read(server.meter("panel_watts")))
            yield server


def test_a_series_a_sum_and_currents(server):
    assert read(server.meter('panel_watts{panel="a"} # the east wall')).watts == 1500
    assert read(server.meter("sum by (rack) (pdu_kilowatts) * 1e3", series=2)).watts == 5500
    assert read(server.meter('panel_watts + on () 1000 * pdu_kilowatts{feed="A"}')).watts == 3500
    reading = read(server.meter(amps_queries=[f'panel_amps{{line="{n}"}}' for n in (1, 2, 3)]))
    assert (reading.watts, reading.amps) == (None, (10, 0, 12.5))


def test_doctor_reads_the_manuals_example(server):
    text = example("prometheus", {"http://prometheus:9090": server.url})
    assert doctor(text) == [("ok", "row1's meter reads 240000 W")]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("nothing_watts", '"nothing_watts" gives no series'),
        ("pdu_kilowatts", "gives 2 series"),
        ("sum(pdu_kilowatts)", "reads 2 series and not 1; check that every target is up, and if so set series = 2"),
        ('odd_watts{is="nan"}', "reads nan W"),
        ('odd_watts{is="zero"}', "reads 0 W"),
        ('odd_watts{is="infinite"}', "reads inf W"),
        ("-panel_watts", "reads -1500 W"),
        ("stopped_watts", "older than 20 s"),
        ("sum(stopped_watts) + sum(panel_watts)", "older than 20 s"),
        ("nothing_watts or vector(1)", '"nothing_watts" has no current series'),
        ("vector(1)", "reads no series"),
        ("panel_watts offset 1m", "reads the past"),
        ("sum(panel_watts", "refuses the query"),
    ],
)
def test_what_is_no_reading(server, query, message):
    assert message in failure(server.meter(query))


def test_a_reading_is_dated_by_its_sample(server):
    with reader(server.meter("sum(stopped_watts)", max_age_s=280)) as read_once:
        before_s = time.monotonic()
        first = read_once()
        assert first.watts == 900
        assert first.taken_s < before_s - 59
        assert read_once() == first


def test_a_sum_that_loses_a_member_is_not_headroom(server):
    settings = server.meter("sum(row_watts)", series=2)
    server.export('row_watts{n="1"} 100\nrow_watts{n="2"} 200\n')
    assert until("both", lambda: read(settings)).watts == 300
    server.export('row_watts{n="1"} 100\n')
    until("one to go", lambda: read(server.meter("count(row_watts)")))
    assert "reads 1 series and not 2" in failure(settings)


def test_a_token_is_sent_and_not_repeated(web, tmp_path):
    web.login = "Bearer hunter2"
    web.pages["/prom/api/v1/query"] = lambda handler: handler.answer(b'{"error": "no tenant hunter2"}', 400)
    settings = meter("prometheus", url=web.url + "/prom/", query="w", token_file=secret_file(tmp_path / "t", "hunter2"))
    assert "refuses the query (no tenant ***)" in failure(settings)
    web.pages["/prom/api/v1/query"] = {"data": []}
    assert "not that of Prometheus" in failure(settings)


@pytest.mark.parametrize(
    ("query", "selectors"),
    [
        ('sum without(a, b) (x {k=~"a}|b\\"", j=`@`}) by (c)', ['x {k=~"a}|b\\"", j=`@`}']),
        ("avg_over_time(rack:watts:sum[10s:1s]) * 1.5e3 > bool Inf", ["rack:watts:sum"]),
        ('a * ON(x) group_left(y) {__name__="b"} unless order_w or a', ["a", '{__name__="b"}', "order_w"]),
        ('label_replace(offset_w, "to", "$1", "from", "(.*)") # offset', ["offset_w"]),
    ],
)
def test_the_selectors_of_a_query(query, selectors):
    assert selectors_in(query) == selectors
