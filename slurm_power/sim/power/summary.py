"""Summarizes the results of several seeds, as `simulate power --json` prints them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from slurm_power.sim.power.hall import Hall
from slurm_power.sim.power.smoothing import smoother_rows
from slurm_power.sim.power.twin import SeedResult


def summarize(hall: Hall, runs: Sequence[SeedResult]) -> dict[str, Any]:
    return {
        "nodes": len(hall.nodes),
        "gpus": int(hall.gpus.sum()),
        "devices": len(hall.config.device),
        "duration_s": len(runs[0].optimum_gpu_s),
        "seeds": [run.seed for run in runs],
        "jobs": sum(run.jobs for run in runs),
        "strategies": [_strategy_row(name, runs) for name in runs[0].results],
        "smoother": smoother_rows(runs),
    }


def _strategy_row(name: str, runs: Sequence[SeedResult]) -> dict[str, Any]:
    shares = [run.share_of_optimum(name) for run in runs]
    results = {run.seed: run.results[name] for run in runs}
    seed = max(results, key=lambda seed: results[seed].overload.seconds)
    worst = results[seed].overload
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
        "longest_overload_at": {"seed": seed, "device": worst.rating, "time_s": worst.from_s}
        if worst.seconds
        else None,
        "peak_share_of_budget": max(float(result.fullest.max()) for result in results.values()),
        "held_node_s": sum(result.held_node_s for result in results.values()),
        "trips": trips,
    }
