"""Times dimmerd's metrics at 83,000 GPUs, and a decision that begins while a scrape is being answered.

The baselines are a decision with no scrape, and one beside a scrape that does not give way to the loop.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from big_hall import GPUS, JOBS, NODE_W, NODES, Node, place_jobs, tree_toml
from decision import METER
from prometheus_client import generate_latest

from slurm_power.dimmer.controller import Controller
from slurm_power.dimmer.daemon import settle_heap
from slurm_power.dimmer.reporting import DimmerMetrics
from slurm_power.meters.reading import MeterReading
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.wire.key import create_key

ROUNDS = 20
MAX_ADDED_MS = 10
CASES = ("no scrape", "a scrape", "a scrape that does not give way")


class Hall:
    def __init__(self, folder: Path) -> None:
        paths = "".join(f'{name} = "{folder}/{name}"\n' for name in ("key", "state", "run"))
        (folder / "c.toml").write_text(f'mode = "enforce"\n[paths]\n{paths}{tree_toml(NODES, METER)}')
        create_key(folder / "key")
        self.daemon = Daemon("dimmerd", folder / "c.toml")
        self.daemon.stopping.set()  # So that it opens no port.
        self.nodes = {f"n{number}": Node(f"n{number}") for number in range(NODES)}
        place_jobs(list(self.nodes.values()), JOBS, random.Random(2))
        self.controller, self.now_s = Controller(self.daemon.config, -self.daemon.config.dimmer.lease_s), 0.0
        self.metrics = DimmerMetrics(self.controller)

    def report(self) -> None:
        config = self.daemon.config
        self.now_s += config.dimmer.interval_s
        for node in self.nodes.values():
            self.controller.take_report(node.report(self.now_s), self.now_s)
        draws_w = {name: NODE_W * 0.9 + GPUS * min(node.wants_w, node.limit_w) for name, node in self.nodes.items()}
        metered = (device.name for device in config.device if device.meter)
        self.readings = {
            d: MeterReading(sum(map(draws_w.get, config.tree.nodes_under[d])), self.now_s) for d in metered
        }

    def decide(self) -> float:
        began_s = time.perf_counter()
        outcome = self.controller.tick(self.readings, self.now_s, self.now_s)
        self.decided_ms = (time.perf_counter() - began_s) * 1000
        for name, lease in outcome.leases.items():
            self.nodes[name].obey(lease)
        return 0


def timed_ms(work) -> float:
    began_s = time.thread_time()
    work()
    return (time.thread_time() - began_s) * 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as scraper:
        hall, times_ms = Hall(Path(folder)), defaultdict(list)
        settle_heap()
        for case in CASES * ROUNDS:
            # A new one, since each keeps its page for a while.
            exporter = Exporter(hall.daemon, lambda: hall.metrics.figures(hall.now_s), [hall.metrics.decisions])
            hall.report()
            exporter.wrap_cycle(lambda: 0)()
            cycle = exporter.wrap_cycle(hall.decide)
            # Called directly, the exporter does not wait for the loop.
            scrape = dict(zip(CASES, (bytes, exporter.page, lambda e=exporter: generate_latest(e)), strict=True))[case]
            answer = scraper.submit(timed_ms, scrape)
            time.sleep(0.005)
            cycle()
            times_ms[case].append(hall.decided_ms)
            times_ms[f"page, {case}"].append(answer.result())
            times_ms["taking"].append(timed_ms(lambda: list(hall.metrics.figures(hall.now_s))))
        page = generate_latest(exporter)
    series = sum(not line.startswith(b"#") for line in page.splitlines())
    median = {key: statistics.median(values) for key, values in times_ms.items()}
    print(f"{NODES} nodes and {len(hall.daemon.config.device)} devices: {series} series, {len(page) / 1000:.0f} kB")
    print(f"CPU: {median['taking']:.1f} ms to take the snapshot, {median['page, a scrape']:.0f} ms to write a page")
    print(f"{'A DECISION BESIDE':34}{'MEDIAN':>10}{'WORST':>10}")
    for case in CASES:
        print(f"{case:34}{median[case]:7.1f} ms{max(times_ms[case]):7.1f} ms")
    if median["a scrape"] > median["no scrape"] + MAX_ADDED_MS:
        sys.exit(f"a scrape adds over {MAX_ADDED_MS} ms to a decision")


if __name__ == "__main__":
    main()
