import csv
import io
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import pytest

from slurm_power.reports.layout import Chart
from slurm_power.reports.page import draw
from tests.reports.records import usage

MARKUP = '</td><script src="//example.invalid/x">\x1b[2J'
TABLES = ("summary", "size", "cause", "category", "node", "recovery", "ending", "job")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def faults(tmp_path):
    with (tmp_path / "faults.csv").open("w") as file:
        rows = [(f"n{n % 3}", n, n + n / 200, MARKUP) for n in range(1, 20)]
        csv.writer(file).writerows([("node", "start_days", "end_days", "cause"), *rows])
    return "reliability", "--faults", tmp_path / "faults.csv", "--fleet", 50, "--days", 20


def check_page(html):
    page = Page(html)
    assert ({"svg", "path", "table"} <= page.tags, "script" in page.tags, page.links) == (True, False, ["data:,"])
    assert MARKUP.replace("\x1b", r"\x1b") in page.text
    assert not any(word in html for word in ("url(", "@import", "nan", "\x1b"))


def test_pages_have_plots_load_nothing_and_show_text_as_text(cli, faults, recorder, tmp_path):
    assert cli(*faults, "--html", tmp_path / "page.html") == ""
    check_page((tmp_path / "page.html").read_text())
    recorder.store.add(usage(1, "n1", 1.7e9, 60, account=MARKUP))
    check_page(cli("energy", "--html", "-"))
    assert "there is no folder" in cli("energy", "--html", tmp_path / "no/page.html", status=1)


def test_a_chart_has_its_labels_as_text_and_only_the_pages_colours():
    labels = [r"$\frac{$", "<b>&"]
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "red"}):  # as from a user's matplotlibrc
        html = draw(Chart("title", labels, {"kWh": [2.5, None]}))
    page = Page(html)
    assert all(text in page.text for text in (*labels, "?", "2.5 kWh"))
    assert ("b" in page.tags, "#" in html, " id=" in html, "var(--first)" in html) == (False, False, False, True)


def test_only_a_page_needs_matplotlib(cli, faults, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in cli(*faults, "--html", "-", status=1)
    assert cli(*faults, "--json")["failures"] == 19


def test_every_table_has_every_form(cli, faults):
    assert "\x1b" not in cli(*faults)
    for table in TABLES:
        lines = cli(*faults, "--by", table, "-P").splitlines()
        assert len({line.count("|") for line in lines}) == 1
        assert len({len(row) for row in csv.reader(io.StringIO(cli(*faults, "--by", table, "--csv")))}) == 1
    (summary,) = csv.DictReader(io.StringIO(cli(*faults, "--csv")))
    assert (summary["failures"], summary["ettr"], summary["assumptions.restart_s"]) == ("19", "", "300")
    assert len(cli(*faults, "--by", "node", "-h", "--limit", 2).splitlines()) == 2


@pytest.mark.parametrize(
    ("account", "cell"),
    [("=1+1", "'=1+1"), (" @SUM(A1)", "' @SUM(A1)"), ("a;-2", "a;'-2"), ("\t+1", r"\t+1"), ('a-b,"c"', 'a-b,"c"')],
)
def test_a_spreadsheet_gets_no_formula(cli, recorder, account, cell):
    recorder.store.add(usage(1, "n1", 1.7e9, 60, account=account, energy_j=None))
    (row,) = csv.DictReader(io.StringIO(cli("energy", "--csv")))
    assert (row["account"], row["energy_j"], row["started_at"]) == (cell, "", "2023-11-14T23:13:20")


def test_help_and_the_agent_import_no_scipy_and_no_matplotlib():
    code = (
        "import sys, slurm_power.agent.daemon; from slurm_power.cli.main import cli\n"
        "for words in ([], ['report', 'reliability']): cli.main([*words, '--help'], standalone_mode=False)\n"
        "sys.exit('scipy' in sys.modules or 'matplotlib' in sys.modules)"
    )
    assert b"--peak-flops" in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout


@pytest.mark.parametrize("source", [("--fleet", 4, "--days", 9, "--faults"), ("--sacct",)])
def test_the_page_never_overwrites_what_the_report_reads(cli, tmp_path, source):
    (path := tmp_path / "faults.csv").write_text(text := "node,start\nn1,2026-03-02\n")
    assert "would overwrite" in cli("reliability", *source, path, "--html", path, status=2)
    assert path.read_text() == text
