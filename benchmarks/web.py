"""The web page in headless Chromium at 10,000 nodes, beside 100; and what its questions cost the recorder."""

import json
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from slurm_power.history.power_packing import (
    MinuteDraws,
    MinuteLimits,
    device_series,
    pack_draws,
    pack_limits,
    pack_names,
)
from slurm_power.history.records import Event, PowerMinute
from slurm_power.history.store import Store
from slurm_power.web.page_data import POLL_S
from tests.web.browser import chromium, visit
from tests.web.campus import Campus
from tests.web.serving import serving

ROUNDS = 7
TARGETS_MS = {"open, to the chart": 2000, "a refresh": 500, "find a device": 200, "point at a node": 200}
VIEWERS, VIEWING_S = 200, 10
# Each runs until the frame after the one that shows it.
TIMED = """async (name) => {
  const actions = {
    "a refresh": () => document.dispatchEvent(new Event("visibilitychange")),
    "find a device": () => {
      const box = document.querySelector("input[name=device]");
      box.value = "r";
      box.dispatchEvent(new Event("input", {bubbles: true}));
    },
    "point at a node": () => {
      const map = document.getElementById("map"), box = map.getBoundingClientRect();
      const at = {clientX: box.left + 50, clientY: box.top + 5};
      map.dispatchEvent(new PointerEvent("pointermove", {bubbles: true, pointerType: "mouse", ...at}));
    },
  };
  const watched = {subtree: true, childList: true, characterData: true, attributes: true};
  const changed = new Promise((done) => new MutationObserver(done).observe(document.body, watched));
  const began = performance.now();
  actions[name]();
  await changed;
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - began;
}"""


def timed_ms(work):
    began_s = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began_s)


def in_browser(browser, campus):
    times_ms = {name: [] for name in TARGETS_MS}
    with serving(campus) as served:
        for _ in range(ROUNDS):
            page = visit(browser, served.url)
            page.wait_for_function("() => document.getElementById('plot') && (window.at = performance.now())")
            times_ms["open, to the chart"].append(page.evaluate("window.at"))
            served.data.poll()
            for name in list(TARGETS_MS)[1:]:
                times_ms[name].append(page.evaluate(TIMED, name))
            assert not page.faults, page.faults
            elements = page.locator("*").count()
            page.context.close()
        size_kb = len(served.data.overview_json.body.gzipped) / 1000
        nodes = json.loads(served.data.overview_json.body.plain)["nodes"]
    print(f"{len(nodes):,} nodes: {elements:,} elements, {size_kb:.0f} kB a refresh")
    for name, runs_ms in times_ms.items():
        print(f"  {name:22}{statistics.median(runs_ms):6.0f} ms, at worst {max(runs_ms):.0f} ms")
    return [name for name, limit_ms in TARGETS_MS.items() if statistics.median(times_ms[name]) > limit_ms]


def viewers(count):
    """Each does what the page does."""

    def view(number):
        line, waits_ms = HTTPConnection("127.0.0.1", served.port), []

        def get(path):
            line.request("GET", path, headers={"Accept-Encoding": "gzip"})
            (answer := line.getresponse()).read()
            assert answer.status == 200 or (answer.status == 429 and "series" in path)

        time.sleep(POLL_S * number / count)
        for _ in range(int(VIEWING_S / POLL_S)):
            waits_ms.append(timed_ms(lambda: get("/api/overview")))
            get("/api/series?device=msb1")
            time.sleep(POLL_S)
        return waits_ms

    def poll():
        for _ in range(int(VIEWING_S / POLL_S)):
            served.data.poll()
            time.sleep(POLL_S)

    with serving(Campus()) as served, ThreadPoolExecutor(count) as pool:
        served.campus.asked.clear()
        (poller := threading.Thread(target=poll)).start()
        waits_ms = [wait_ms for found in pool.map(view, range(count)) for wait_ms in found]
        poller.join()
        print(
            f"{count} viewers for {VIEWING_S} s: {len(served.campus.asked)} questions to the recorder; "
            f"an answer takes {statistics.median(waits_ms):.0f} ms, at worst {max(waits_ms):.0f} ms"
        )


def history(folder):
    store, draw = Store(folder / "history.sqlite"), np.random.default_rng(1)
    names, budgets_w = pack_names([f"rack{number}" for number in range(3000)]), np.full(3000, 32_000.0)
    for minute in range(1440):
        watts, caps_w = draw.uniform(20_000, 31_000, 3000), draw.uniform(500, 700, 3000)
        figures, limits = pack_draws(MinuteDraws(watts, watts, watts < 0)), pack_limits(MinuteLimits(budgets_w, caps_w))
        store.add([PowerMinute(minute=minute, names=names, figures=figures, limits=limits)])
    store.add(Event(kind="dim", summary="x", time=n, incident=None if n % 50 else n // 200) for n in range(10**6))
    print(f"A minute of 3,000 devices: {len(figures):,} bytes of draw, and {len(limits):,} of limits that all differ")
    for name, ask in {
        "15 minutes of a device": lambda: device_series(store.power.minutes(1425, 1440), "rack2999"),
        "a day of a device": lambda: device_series(store.power.minutes(0, 1440), "rack2999"),
        "an incident among 1,000,000 events": lambda: store.events(limit=1000, incident=7),
        "the last 30 incidents": lambda: store.events(limit=1000, last_incidents=30),
    }.items():
        assert ask()
        print(f"  {name:36}{statistics.median(timed_ms(ask) for _ in range(ROUNDS)):6.1f} ms")


def main():
    with chromium() as browser:
        in_browser(browser, Campus(nodes=100, devices=30, dimmed=5, incidents=4))
        missed = in_browser(browser, Campus())
    for count in (1, VIEWERS):
        viewers(count)
    with tempfile.TemporaryDirectory() as folder:
        history(Path(folder))
    if missed:
        sys.exit("too slow: " + ", ".join(missed))


if __name__ == "__main__":
    main()
