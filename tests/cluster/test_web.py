"""The web page in Chromium, against the lab."""

import http.client
import json
import socket
import subprocess

import pytest
from playwright.sync_api import expect

from tests.cluster.site import TRAIN
from tests.web.browser import chromium, visit

SPEC = {"nodes": 3, "gpus": 2, "has_web": True}
NAMES = ("<script>", "<img src=x onerror=alert(1)>")


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def busy(shared_site):
    """Two jobs that are dimmed for rpp1, and a spare node."""
    site = shared_site
    for name in NAMES:
        site.submit("-J", name, "--gres=gpu:2", "--wrap", TRAIN)
    site.cli("curtail", "rpp1", "--to", "70%")
    return site


def test_the_page_follows_a_dimming_and_a_fault(busy, browser):
    page = visit(browser, busy.lab.web_url, permissions=["clipboard-read", "clipboard-write"])
    for name in NAMES:
        expect(page.locator("#dimmed").get_by_text(name, exact=True)).to_be_visible()
    expect(page.locator("#tree .chosen")).to_contain_text("curtailed from")
    # Caps move as the jobs start and while the meter is tested, so both sides are read afresh each time.
    legend = page.locator("#history .legend")
    busy.until("the chart to show the cap", lambda: f"GPU cap {busy.limits_w('n1')[0]}\xa0W" in legend.text_content())
    assert page.locator("main :is(script, img)").count() == 0

    busy.cli("lab", "fault", "n1", "xid79")
    drain = page.locator("#problems li", has_text="n1 is drained: xid79")
    expect(drain.locator("code")).to_have_text("scontrol reboot n1")
    expect(page.locator("#nodes .tiles a").first).to_have_attribute("title", "Drained by us")
    drain.get_by_role("link").click()
    page.get_by_role("button", name="Copy link").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()

    afresh = visit(browser, page.evaluate("navigator.clipboard.readText()"))
    expect(afresh.locator("h1")).to_have_text("n1: xid79 gpu0 off the bus (event 1)")
    expect(afresh.locator(".timeline .kind")).to_have_text(["fault", "drain", "requeue", "restart"])
    assert "NVRM" in busy.wait_event("drain")["details"]["evidence"]
    for path in ("overview", "incident?event=1"):
        assert "NVRM" not in afresh.evaluate(f"fetch('api/{path}').then(answer => answer.text())")
    assert page.faults + afresh.faults == []
    page.close()
    afresh.close()


def overview_on(path):
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(path))
    connection.request("GET", "/api/overview")
    return json.load(connection.getresponse())["overview"]


def test_private_data_holds_on_a_port_though_the_slurm_user_runs_the_page(busy, browser):
    path = busy.lab.run_dir / "web.sock"
    command = ["slurm-power", "web", "--listen", path, "--show-private"]
    with subprocess.Popen(command, env=busy.environment, stdout=subprocess.PIPE, text=True) as private:
        try:
            busy.cli("lab", "kill", "recorder")  # It would take half a minute to notice the setting.
            busy.lab.slurm_conf.write_text(busy.lab.slurm_conf.read_text() + "PrivateData=jobs\n")
            busy.run("scontrol", "reconfigure")
            busy.cli("lab", "start", "recorder")

            page = visit(browser, busy.lab.web_url)
            expect(page.locator("#dimmed")).to_contain_text("None that this page may show")
            expect(page.locator("#hidden")).to_contain_text("PrivateData hides people's jobs from this page")
            assert str(path) in private.stdout.readline()
            busy.until("a private job", lambda: NAMES[1] in str(overview_on(path)))
            assert "onerror" not in page.evaluate("fetch('api/overview').then(answer => answer.text())")
        finally:
            private.terminate()
    assert (private.returncode, path.exists()) == (0, False)
