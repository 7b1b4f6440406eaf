"""Plots one seed of the twin: the fullest device, the mean limit and the throughput, over time."""

from pathlib import Path

import numpy as np

from slurm_power.sim.power.breakers import AVERAGE_S
from slurm_power.sim.power.twin import SeedResult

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
