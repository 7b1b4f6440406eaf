"""The page in Chromium, over a made-up cluster."""

from typing import get_args

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from slurm_power.recorder.status.model import DeviceLevel, Freshness, Health
from tests.web.browser import chromium, visit
from tests.web.campus import Campus
from tests.web.serving import serving


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def look_again(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def refresh(served, page):
    served.data.poll()
    look_again(page)


def test_a_large_cluster_opens_on_its_trouble_and_fits_a_phone(browser):
    with serving(Campus()) as served:
        page = visit(browser, served.url, width=360, color_scheme="dark")
        expect(page.locator("#plot")).to_have_attribute("aria-label", "The history of rpp15-7-r9")
        expect(page.locator("#tree .chosen")).to_contain_text("102%Over")
        assert page.locator("*").count() < 1500
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        page.get_by_label("Find among 3,000").fill("RPP29-3-r4")
        page.get_by_role("link", name="rpp29-3-r4").click()
        expect(page.locator("#plot")).to_have_attribute("aria-label", "The history of rpp29-3-r4")
        page.get_by_label("Find a node").fill("gpu10000")
        expect(page.locator("#nodes .about")).to_contain_text("gpu10000: drained by others · firmware")
        page.locator("#map").click(position={"x": 5, "y": 1})
        expect(page.locator("#nodes .about")).to_contain_text("gpu00002: well")
        assert (page.url, page.faults) == (f"{served.url}?device=rpp29-3-r4&node=gpu00002", [])
        page.close()


def test_it_says_when_a_daemon_the_recorder_or_the_server_has_gone_quiet(browser):
    with serving(Campus(nodes=20, devices=3, dimmed=1, incidents=1)) as served:
        page = visit(browser, served.url)
        served.campus.changes = {"power": Freshness(age_s=40)}
        page.locator("#incidents td").nth(1).select_text()
        refresh(served, page)
        expect(page.locator("#tree header")).to_contain_text("Stale: 40 s old")
        assert page.evaluate("String(getSelection())") == "xid79 gpu3 off the bus"

        served.campus.is_down = True
        refresh(served, page)
        expect(page.locator("#stale")).to_contain_text("Cause: the recorder does not answer")
        expect(page.locator("h1")).to_contain_text("Last known")
        assert page.title().startswith("Stale data")
        served.campus.is_down = False
        refresh(served, page)
        expect(page.locator("#stale")).to_have_count(0)

        # A question that hangs gives no error, only age.
        served.data.overview_json = served.data.overview_json._replace(
            updated_s=served.data.overview_json.updated_s - 300
        )
        look_again(page)
        expect(page.locator("#stale")).to_contain_text("as it was 5 min ago")
        assert page.faults == []
    refresh(served, page)
    expect(page.locator("#stale")).to_contain_text("slurm-power web does not answer")
    page.close()


def test_a_wrong_link_is_explained_as_text(browser, served):
    page = visit(browser, served.url + "?incident=<img src=x>")
    expect(page.locator("#incident")).to_contain_text('"<img src=x>" is no incident')
    page.goto(served.url + "?device=<img src=x>&node=<b>%E2%80%AE&minutes=x")
    expect(page.locator("#history")).to_contain_text('"<img src=x>" is not a device')
    expect(page.locator("#nodes")).to_contain_text("No node is named <b>\\u202e.")
    assert page.locator("main img").count() == 0
    page.close()


def test_every_state_has_a_shape_and_a_word_of_its_own(browser, served):
    states, levels = get_args(Health), get_args(DeviceLevel)
    served.campus.changes = {
        "nodes": {state: f"n{at}" for at, state in enumerate(states)},
        "node_counts": dict.fromkeys(states, 1),
        "devices": [replace(d, level=v) for d, v in zip(served.campus.overview().devices, levels, strict=False)],
    }
    served.data.poll()
    page = visit(browser, served.url)
    expect(page.locator("#nodes .tiles a")).to_have_count(len(states))
    shapes = page.locator("#nodes .tiles path").evaluate_all("paths => paths.map(path => path.getAttribute('d'))")
    assert (len(set(shapes)), len(set(page.locator("#nodes dt").all_inner_texts()))) == (len(states), len(states))
    assert (len(set(page.locator("#tree .device .badge").all_inner_texts())), page.faults) == (len(levels), [])
    page.close()
