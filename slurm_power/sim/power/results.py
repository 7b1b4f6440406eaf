"""Summarizes the results of several seeds, as `simulate power --json` prints them, and plots one seed."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from slurm_power.curves.curve import Floats
from slurm_power.sim.power.hall import Hall
from slurm_power.sim.power.hardware import AVERAGE_S
from slurm_power.sim.power.twin import SeedResult
from slurm_power.units import Amount


def summarize(hall: Hall, runs: Sequence[SeedResult]) -> dict[str, Any]:
    return {
        "nodes": len(hall.nodes),
        "gpus": int(hall.gpus.sum()),
        "devices": len(hall.config.device),
        "duration_s": len(runs[0].optimum_gpu_s),
        "seeds": [run.seed for run in runs],
        "jobs": sum(run.jobs for run in runs),
        "strategies": [_strategy_row(name, runs) for name in runs[0].results],
        "smoother": [_smoother_row(name, floor, runs) for name, floor in runs[0].smoothed],
    }


def _strategy_row(name: str, runs: Sequence[SeedResult]) -> dict[str, Any]:
    shares = [run.share_of_optimum(name) for run in runs]
    results = {run.seed: run.results[name] for run in runs}
    seed = max(results, key=lambda seed: results[seed].overload.seconds)
    worst = results[seed].overload
    worst_at = {"seed": seed, "device": worst.rating, "time_s": worst.from_s}
    trips = [
        {"seed": seed, "device": device, "time_s": time_s}
        for seed, result in results.items()
        for device, time_s in result.trips_s.items()
    ]
    return {
        "name": name,
        "share_of_optimum": fmean(shares),
        "lowest_share_of_optimum": min(shares),
        "breaker_trips": len(trips),
        "longest_overload_s": worst.seconds,
        "longest_overload_at": worst_at if worst.seconds else None,
        "peak_share_of_budget": max(float(result.fullest.max()) for result in results.values()),
        "held_node_s": sum(result.held_node_s for result in results.values()),
        "trips": trips,
    }


TREND_S = 31  # longer than a checkpoint's dip


def swing_w(power_w: Floats) -> float:
    """The root mean square of the power's distance from its own moving average."""
    trend_w = np.convolve(power_w, np.ones(TREND_S) / TREND_S, mode="valid")
    return float(np.sqrt(np.mean((power_w[TREND_S // 2 : -(TREND_S // 2)] - trend_w) ** 2)))


def _smoother_row(name: str, floor: Amount, runs: Sequence[SeedResult]) -> dict[str, Any]:
    """What the power smoother gains and costs: a strategy with it, against the same strategy without."""
    results = [run.smoothed[name, floor] for run in runs]
    both = [run.results[name] for run in runs], results
    swing_before_w, swing_after_w = (fmean(swing_w(result.hall_w) for result in side) for side in both)
    energy_before_j, energy_j = (sum(float(result.hall_w.sum()) for result in side) for side in both)
    work_before, work = (sum(float(result.work_gpu_s.sum()) for result in side) for side in both)
    return {
        "strategy": name,
        "floor_share": floor.value / 100 if floor.is_percent else None,
        "floor_w": None if floor.is_percent else floor.value,
        "dimmed_share": fmean(result.dimmed_share for result in results),
        "swing_without_w": swing_before_w,
        "swing_w": swing_after_w,
        "swing_removed": 1 - swing_after_w / swing_before_w if swing_before_w >= 1 else 0.0,
        "energy_without_j": energy_before_j,
        "energy_j": energy_j,
        "extra_energy": energy_j / energy_before_j - 1,
        "throughput_change": work / work_before - 1,
        "breaker_trips": sum(len(result.trips_s) for result in results),
        "longest_overload_s": max(result.overload.seconds for result in results),
    }


_SMOOTHING_S = 30


def draw(run: SeedResult, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 9), layout="constrained")
    load, limit, work = figure.subplots(3, sharex=True)
    minutes = np.arange(len(run.optimum_gpu_s)) / 60
    window = np.ones(_SMOOTHING_S)
    best = np.convolve(run.optimum_gpu_s, window)[: len(minutes)]
    best[best <= 0] = np.nan
    for position, (name, result) in enumerate(run.results.items()):
        width, layer = (1.5, 3) if name.startswith("dimmer") else (0.9, 2)
        label = f"{name}: {run.share_of_optimum(name):.1%} of the optimum, {len(result.trips_s)} trips"
        share = np.convolve(result.work_gpu_s, window)[: len(minutes)] / best
        load.plot(minutes, 100 * result.fullest, color=f"C{position}", linewidth=width, zorder=layer, label=label)
        limit.plot(minutes, result.mean_limit_w, color=f"C{position}", linewidth=width, zorder=layer)
        work.plot(minutes, 100 * share, color=f"C{position}", linewidth=width, zorder=layer)
        if trips := [time_s - 1 for time_s in result.trips_s.values()]:
            load.plot(minutes[trips], 100 * result.fullest[trips], "x", color="red", zorder=4)
    for axes in (load, work):
        axes.axhline(100, color="black", linestyle="--", linewidth=0.8)
    load.set(title=f"The fullest device, averaged over {AVERAGE_S} s (x: a breaker trips)", ylabel="% of its budget")
    limit.set(title="The mean limit of the GPUs that have a job", ylabel="W")
    work.set(title=f"Throughput, averaged over {_SMOOTHING_S} s", ylabel="% of the optimum", xlabel="minutes")
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
