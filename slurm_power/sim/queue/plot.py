"""Plots the waits under each policy of a comparison."""

from pathlib import Path

import numpy as np

from slurm_power.prioritizer.policies import POLICIES
from slurm_power.sim.queue.compare import Comparison

_COLORS = {name: f"C{position}" for position, name in enumerate(POLICIES)}
_BARS = {"wait_mean_s": "Mean wait", "wait_p99_s": "99th percentile", "wait_max_s": "Longest wait"}
_POINTS = 400


def draw(comparison: Comparison, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = comparison.policies
    names = [row["name"] for row in rows]
    unit, unit_s = ("hours", 3600) if max(row["wait_max_s"] for row in rows) > 7200 else ("minutes", 60)
    figure = Figure(figsize=(12, 8), layout="constrained")
    axes = figure.subplot_mosaic([[key for key in _BARS for _ in "12"], [*["tail"] * 3, *["size"] * 3]])
    for key, label in _BARS.items():
        bars = axes[key].barh(names, [row[key] / unit_s for row in rows], color=[_COLORS[name] for name in names])
        axes[key].bar_label(bars, fmt="%.1f", padding=2)
        axes[key].set(title=f"{label}, in {unit}", xmargin=0.15)
        axes[key].invert_yaxis()
    tail, size = axes["tail"], axes["size"]
    for row in rows:
        name = row["name"]
        color, width = _COLORS[name], 2.2 if name in ("balanced", "backfill") else 1.1
        longest_first = np.sort(comparison.waits_s[name])[::-1]
        counts = np.unique(np.geomspace(1, len(longest_first), _POINTS).round().astype(int))
        tail.plot(longest_first[counts - 1] / unit_s, counts / len(longest_first), color=color, lw=width, label=name)
        means = [part["wait_mean_s"] / unit_s for part in row["by_size"]]
        size.plot([part["gpus"] for part in row["by_size"]], means, "o-", color=color, lw=width)
    tail.set(title="Jobs that waited at least this long", yscale="log", xlabel=unit, xlim=0)
    tail.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    tail.legend(frameon=False)
    size.set(title=f"Mean wait by job size, in {unit}", xlabel="GPUs", ylim=0)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)
