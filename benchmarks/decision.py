"""Times one decision of dimmerd at 83,000 GPUs, with no curves and with one for every job, beside a tenth of that.

A decision is all of `Controller.tick`: from the agents' last reports and the meters to every GPU's new lease.
Writing the leases out as messages and wording the events come after it, and are timed beside it.
The target is for the clock. The CPU times show whether a miss was only a busy machine.
"""

import random
import statistics
import sys
import time
from collections.abc import Sequence

from big_hall import GPU_MAX_W, GPUS, JOBS, NODE_W, NODES, Node, place_jobs, start_job, tree_toml

from slurm_power.config.load import parse_config
from slurm_power.curves.curve import Curve
from slurm_power.curves.measured import MEASURED
from slurm_power.dimmer.controller import Controller
from slurm_power.dimmer.daemon import settle_heap
from slurm_power.meters.reading import MeterReading
from slurm_power.sim.power.strategies import for_config

TARGET_MS = 100
MAX_GROWTH = 15  # for ten times the size
ROUNDS = 40
METER = 'meter = { type = "redfish", url = "https://meter.invalid/" }'


def measure(count: int, jobs: int, curves: Sequence[Curve]) -> list[float]:
    known = "".join(for_config(curve.name, curve).toml() for curve in curves)
    config, rng = parse_config('mode = "enforce"\n' + tree_toml(count, METER) + known), random.Random(2)
    names = tuple(curve.name for curve in curves) or ("",)
    nodes = {f"n{number}": Node(f"n{number}", curves=names) for number in range(count)}
    placed = place_jobs(list(nodes.values()), jobs, rng)
    controller, times_ms = Controller(config, started_s=-config.dimmer.lease_s), []
    writing_ms, cpu_ms = [], []
    settle_heap()  # as the daemon does
    for number in range(ROUNDS):
        now_s = number * config.dimmer.interval_s
        for held in rng.sample(placed, jobs // 200):
            jobs += 1
            start_job(jobs, held, rng)
        for node in nodes.values():
            controller.take_report(node.report(now_s), now_s)
        draws_w = {name: NODE_W * 0.9 + GPUS * min(node.wants_w, node.limit_w) for name, node in nodes.items()}
        readings = {
            device.name: MeterReading(
                sum(map(draws_w.get, config.tree.nodes_under[device.name])) * rng.gauss(1, 0.005), now_s
            )
            for device in config.device
            if device.meter
        }
        began_s, began_cpu_s = time.perf_counter(), time.process_time()
        decision = controller.tick(readings, now_s, now_s)
        times_ms.append((time.perf_counter() - began_s) * 1000)
        cpu_ms.append((time.process_time() - began_cpu_s) * 1000)
        leases, _ = dict(decision.leases), list(decision.events)
        writing_ms.append((time.perf_counter() - began_s) * 1000 - times_ms[-1])
        for name, lease in leases.items():
            nodes[name].obey(lease)
        del decision  # Or the next decision's time would include freeing this one's.
    dimmed = sum(node.limit_w < node.wants_w for node in nodes.values()) / count
    print(
        f"{count * GPUS:7}{len(config.device):9}{len(placed):6}{len(curves):8}{dimmed:8.0%}"
        f"{statistics.median(times_ms):7.1f} ms{max(times_ms):7.1f} ms{statistics.median(writing_ms):7.1f} ms"
        f"{statistics.median(cpu_ms):9.1f} ms{max(cpu_ms):8.1f} ms"
    )
    return times_ms


def main() -> None:
    sizes = f"{'GPUS':>7}{'DEVICES':>9}{'JOBS':>6}{'CURVES':>8}{'DIMMED':>8}"
    print(f"{sizes}{'MEDIAN':>10}{'WORST':>10}{'WRITING':>10}{'CPU_MEDIAN':>12}{'CPU_WORST':>11}")
    is_slow = False
    for curves in ([], [curve.scaled_to(GPU_MAX_W) for curve in MEASURED]):
        small_ms, large_ms = measure(NODES // 10, JOBS // 10, curves), measure(NODES, JOBS, curves)
        growth = statistics.median(large_ms) / statistics.median(small_ms)
        print(f"Ten times the size costs {growth:.1f} times as much.")
        is_slow |= max(large_ms) > TARGET_MS or growth > MAX_GROWTH
    if is_slow:
        sys.exit(f"too slow: the targets are {TARGET_MS} ms and {MAX_GROWTH} times")


if __name__ == "__main__":
    main()
