"""Plots the waits under each policy of a comparison."""

from pathlib import Path

import numpy as np

from slurm_power.sim.queue.compare import Comparison

_COLORS = {
    "fifo": "#bbbbbb",
    "backfill": "#444444",
    "sjf": "#ddcc77",
    "shortest": "#88ccee",
    "shortest-gpu": "#44aa99",
    "hps": "#d55e00",
    "pbs": "#cc79a7",
    "sbs": "#999933",
    "balanced": "#0072b2",
}
_BARS = {"wait_mean_s": "Mean wait", "wait_p99_s": "99th percentile", "wait_max_s": "Longest wait"}
_POINTS = 400


def draw(comparison: Comparison, title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    rows = comparison.policies
    names = [row["name"] for row in rows]
    unit, unit_s = ("hours", 3600) if max(row["wait_max_s"] for row in rows) > 7200 else ("minutes", 60)
    figure = Figure(figsize=(12, 8), layout="constrained")
    axes = figure.subplot_mosaic([[key for key in _BARS for _ in "12"], [*["tail"] * 3, *["size"] * 3]])
    for key, label in _BARS.items():
        bars = axes[key].barh(names, [row[key] / unit_s for row in rows], color=[_COLORS[name] for name in names])
        axes[key].bar_label(bars, fmt="%.1f", padding=2)
        axes[key].set_title(f"{label}, in {unit}", loc="left")
        axes[key].invert_yaxis()
        axes[key].margins(x=0.15)
    tail, size = axes["tail"], axes["size"]
    for row in rows:
        name = row["name"]
        color, width = _COLORS[name], 2.2 if name in ("balanced", "backfill") else 1.1
        longest_first = np.sort(comparison.waits_s[name])[::-1]
        counts = np.unique(np.geomspace(1, len(longest_first), _POINTS).round().astype(int))
        tail.plot(longest_first[counts - 1] / unit_s, counts / len(longest_first), color=color, lw=width, label=name)
        means = [part["wait_mean_s"] / unit_s for part in row["by_size"]]
        size.plot([part["gpus"] for part in row["by_size"]], means, "o-", color=color, lw=width)
    tail.set(yscale="log", xlabel=unit, xlim=0)
    tail.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    tail.set_title("Jobs that waited at least this long", loc="left")
    tail.legend(frameon=False)
    size.set(xlabel="GPUs", ylim=0)
    size.set_title(f"Mean wait by job size, in {unit}", loc="left")
    for one in axes.values():
        one.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)
