"""Summarizes the runs with the power smoother."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from slurm_power.curves.curve import Floats
from slurm_power.sim.power.twin import SeedResult, StrategyResult
from slurm_power.units import Amount

TREND_S = 31  # longer than a checkpoint's dip


def swing_w(power_w: Floats) -> float:
    """The root mean square of the power's distance from its own moving average."""
    trend_w = np.convolve(power_w, np.ones(TREND_S) / TREND_S, mode="valid")
    return float(np.sqrt(np.mean((power_w[TREND_S // 2 : -(TREND_S // 2)] - trend_w) ** 2)))


def smoother_rows(runs: Sequence[SeedResult]) -> list[dict[str, Any]]:
    """What the power smoother gains and costs: each strategy with it, against the same strategy without."""
    return [_smoother_row(name, floor, runs) for name, floor in runs[0].smoothed]


def _smoother_row(name: str, floor: Amount, runs: Sequence[SeedResult]) -> dict[str, Any]:
    results = [run.smoothed[name, floor] for run in runs]
    swing_before_w, energy_before_j, work_before = _totals([run.results[name] for run in runs])
    swing_after_w, energy_j, work = _totals(results)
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


def _totals(results: Sequence[StrategyResult]) -> tuple[float, float, float]:
    return (
        fmean(swing_w(result.hall_w) for result in results),
        sum(float(result.hall_w.sum()) for result in results),
        sum(float(result.work_gpu_s.sum()) for result in results),
    )
