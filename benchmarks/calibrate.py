"""Times `calibrate` on ten million samples beside a plain numpy script, and dimmerd's minutes at 3,000 devices.

Times are CPU time, for `calibrate` the whole process's, so that a busy machine changes little.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from triage import measure

from slurm_power.config.load import parse_config
from slurm_power.dimmer.reporting import MinuteSummarizer
from slurm_power.history.power_packing import MinuteDraws, pack_draws, pack_names
from slurm_power.history.records import PowerMinute
from slurm_power.history.store import Store
from slurm_power.planning.headroom.from_history import fetch_draws
from slurm_power.planning.headroom.report import headroom_report
from slurm_power.wire.messages import RpcResponse, decode, encode

SAMPLES = 10_000_000
TARGET_S, TARGET_MB = 30, 1000
BIAS, OFFSET_S, START = 0.06, 17, 1_772_352_000
# It is told the offset, takes only clean numbers on one beat, and fits only P70.
BASELINE = """
import sys, numpy as np
nodes = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, usecols=(1, 2))
meter = np.loadtxt(sys.argv[2], delimiter=",", skiprows=1)
total = np.bincount((nodes[:, 0] - nodes[0, 0]).astype(int), nodes[:, 1])
p70 = np.percentile(total[: len(total) // 60 * 60].reshape(-1, 60), 70, axis=1)
print(p70.mean() / meter[: len(p70) * 20, 1].mean() - 1)
"""
# Nodes, whether the file is wide, and whether its times are dates.
CASES = {
    "100 nodes, long": (100, False, False),
    "100 nodes, long, dates": (100, False, True),
    "2,500 nodes, wide": (2500, True, False),
    "1 node, 116 days": (1, False, False),
}


def write(folder: Path, nodes: int, is_wide: bool, has_dates: bool) -> None:
    rng, seconds = np.random.default_rng(1), SAMPLES // nodes
    levels = np.repeat(rng.uniform(0.8, 1, seconds // 20), rng.integers(20, 60, seconds // 20))[:seconds]
    true_w = 7000 * levels * np.where(np.repeat(rng.random(seconds // 4), 4) < 0.1, 0.8, 1)
    names, times_s = [f"gpu{n:04}" for n in range(nodes)], START + np.arange(seconds)
    with (folder / "nodes.csv").open("w") as file:
        file.write(f"time,{','.join(names)}\n" if is_wide else "node,time,watts\n")
        for part in np.array_split(np.arange(seconds), 100):
            watts = (true_w[part, None] * rng.normal(1 + BIAS, 0.01, (len(part), nodes))).round(1).tolist()
            times = np.datetime_as_string(times_s[part].astype("M8[s]"), "ms", "UTC") if has_dates else times_s[part]
            rows = zip(times.tolist(), watts, strict=True)
            if is_wide:
                file.writelines(f"{at},{','.join(map(str, row))}\n" for at, row in rows)
            else:
                file.writelines(f"{n},{at},{w}\n" for at, row in rows for n, w in zip(names, row, strict=True))
    meter_w = nodes * true_w[: seconds // 3 * 3].reshape(-1, 3).mean(axis=1) * rng.normal(1, 0.005, seconds // 3)
    rows = zip((times_s[1::3] + OFFSET_S).tolist(), meter_w.round().tolist(), strict=False)
    (folder / "meter.csv").write_text("time,watts\n" + "".join(f"{at},{w}\n" for at, w in rows))


def calibrations(folder: Path) -> list[str]:
    print(f"{'SAMPLES':24}{'CALIBRATE':>17}{'BASELINE':>17}  BIAS   OFFSET")
    files, misses = (folder / "nodes.csv", folder / "meter.csv"), []
    for name, (nodes, is_wide, has_dates) in CASES.items():
        # In a process of its own, since a child's peak memory starts at its parent's.
        writer = multiprocessing.Process(target=write, args=(folder, nodes, is_wide, has_dates))
        writer.start()
        writer.join()
        output, cpu_s, peak_mb = measure("-m", "slurm_power", "calibrate", *files, "--json")
        report = json.loads(output)
        bias, offset_s = report["best"]["bias"], report["offset_s"]
        plain = "" if is_wide or has_dates else "{1:8.1f} s{2:4.0f} MB".format(*measure("-c", BASELINE, *files))
        print(f"{name:24}{cpu_s:8.1f} s{peak_mb:4.0f} MB{plain:>17}  {bias:.2%}  {offset_s} s", flush=True)
        is_right = report["samples"] == SAMPLES and abs(bias - BIAS) < 0.002 and abs(offset_s - OFFSET_S) <= 1
        if cpu_s > TARGET_S or peak_mb > TARGET_MB or not is_right:
            misses.append(name)
    return misses


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began_s = time.process_time()
    return work(), time.process_time() - began_s


def hall_text(rack_panels: list[int]) -> str:
    text = '[[hardware]]\nnodes = "n[0-11119]"\ngpus = 8\ngpu_max = 700\noverhead = 2000\n'
    text += "".join(f'[[device]]\nname = "msb{n}"\nbudget = "4MW"\n' for n in range(20))
    text += "".join(f'[[device]]\nname = "rpp{n}"\nparent = "msb{n // 10}"\nbudget = "460kW"\n' for n in range(200))
    rack = '[[device]]\nname = "rack{}"\nparent = "rpp{}"\nbudget = "40kW"\nnodes = "n[{}-{}]"\n'
    return text + "".join(rack.format(n, panel, 4 * n, 4 * n + 3) for n, panel in enumerate(rack_panels))


def minutes(folder: Path) -> None:
    rng = np.random.default_rng(1)
    panels = np.sort(rng.permutation(np.arange(3400) % 200)[:2780])
    config, usual_w = parse_config(hall_text(panels.tolist())), rng.uniform(22_000, 28_000, len(panels))

    def draws_w() -> np.ndarray:
        racks_w = usual_w * rng.uniform(0.8, 1, len(panels))
        return np.concatenate([np.bincount(panels // 10, racks_w), np.bincount(panels, racks_w), racks_w])

    ratings, summer, costs_s = config.tree.ratings, MinuteSummarizer(), []
    for second in range(0, 600, 3):
        reading = SimpleNamespace(latest_w=(watts := draws_w()), shown_w=watts, is_estimate=watts < 0)
        devices = SimpleNamespace(ratings=ratings, reading=reading)
        costs_s.append(timed(lambda devices=devices, now=START + second: summer.note(devices, now))[1])
    usual_ms, most_ms = 1e3 * np.percentile(costs_s, (50, 100))
    print(f"\ndimmerd, {len(ratings):,} devices: {usual_ms:.2f} ms a decision, {most_ms:.1f} ms at most")

    store, names, week = Store(folder / "history.sqlite"), pack_names([rating.name for rating in ratings]), 7 * 1440
    for minute in range(week):
        figures = pack_draws(MinuteDraws(0.97 * (watts := draws_w()), watts, watts < 0))
        store.add([PowerMinute(minute=minute, names=names, figures=figures)])
    pruning_s = timed(lambda: store.power.forget_before(0))[1]
    page_s = timed(lambda: encode(RpcResponse(data=store.power.page(0, week))))[1]
    size_mb = (folder / "history.sqlite").stat().st_size / 1e6
    print(f"the recorder: {size_mb / 7:.1f} MB a day, {1e3 * page_s:.0f} ms a page, {1e3 * pruning_s:.0f} ms to prune")

    def ask(query: Any) -> dict[str, Any]:
        return decode(encode(RpcResponse(data=store.power.page(query.first, query.end))), RpcResponse).data

    report, cpu_s = timed(lambda: headroom_report(config, fetch_draws(ask, config.tree, 0, 60 * week), 5))
    print(f"headroom, a week with {len(report['moves'])} moves: {cpu_s:.1f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        misses = calibrations(Path(folder))
        minutes(Path(folder))
    if misses:
        sys.exit(f"wrong, or over {TARGET_S} s or {TARGET_MB} MB: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
