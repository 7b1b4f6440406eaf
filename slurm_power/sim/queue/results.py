"""Replays the same jobs under several policies, and measures and plots what each schedule was like."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slurm_power.inputs.jobs.trace import JobTrace
from slurm_power.inputs.skipped import Skipped
from slurm_power.prioritizer.policies import POLICIES, Floats
from slurm_power.sim.queue.replay import ReplayResult, SchedulerRules, replay
from slurm_power.sim.queue.workload import ClusterShape, Workload, prepare

STARVED_S = 1800
SLOWDOWN_BOUND_S = 10
SIZES = {"1": 1, "2-4": 2, "5-8": 5, "9-32": 9, "33+": 33}  # each class of job, with its fewest GPUs

QueueMetrics = dict[str, Any]


def waits_s(workload: Workload, schedule: ReplayResult) -> Floats:
    return schedule.start_s - workload.submit_s


def _waits(wait_s: Floats) -> QueueMetrics:
    return {
        "jobs": len(wait_s),
        "wait_mean_s": float(wait_s.mean()),
        "wait_median_s": float(np.median(wait_s)),
        "wait_p99_s": float(np.quantile(wait_s, 0.99, method="higher")),
        "wait_max_s": float(wait_s.max()),
    }


def measure(workload: Workload, schedule: ReplayResult) -> QueueMetrics:
    """Rates and shares are over the time from the first submission to the last end."""
    run_s, wait_s = workload.run_s, waits_s(workload, schedule)
    span_s = float((schedule.start_s + run_s).max() - workload.submit_s[0])
    offered_gpu_s = workload.shape.gpus * span_s or 1
    size = np.searchsorted(list(SIZES.values()), workload.gpus, side="right") - 1
    return {
        **_waits(wait_s),
        "utilization": float((workload.gpus * run_s).sum() / offered_gpu_s),
        "jobs_per_hour": len(run_s) * 3600 / (span_s or 1),
        "starved": int((wait_s > STARVED_S).sum()),
        "bounded_slowdown": float(np.maximum((wait_s + run_s) / np.maximum(run_s, SLOWDOWN_BOUND_S), 1).mean()),
        "fairness_variance_s2": float(wait_s.var()),
        "fragmentation": schedule.stranded_gpu_s / offered_gpu_s,
        "makespan_s": span_s,
        "by_size": [{"gpus": name, **_waits(wait_s[size == n])} for n, name in enumerate(SIZES) if n in size],
    }


def average(runs: list[QueueMetrics]) -> QueueMetrics:
    """The mean of each figure over several workloads."""
    if len(runs) == 1:
        return runs[0]

    def means(rows: list[QueueMetrics]) -> QueueMetrics:
        return {key: float(np.mean([row[key] for row in rows])) for key in rows[0] if key not in ("gpus", "by_size")}

    sizes = {name: [row for run in runs for row in run["by_size"] if row["gpus"] == name] for name in SIZES}
    by_size = [{"gpus": name, **means(rows)} for name, rows in sizes.items() if rows]
    return {**means(runs), "jobs": runs[0]["jobs"], "by_size": by_size}


@dataclass(frozen=True)
class Comparison:
    policies: list[QueueMetrics]
    waits_s: dict[str, Floats]  # by policy, for the first trace
    load: float | None  # None if all jobs came at once
    skipped: list[Skipped]
    notes: list[str]


def compare(
    traces: Sequence[JobTrace],
    shape: ClusterShape,
    names: Sequence[str],
    rules: SchedulerRules,
    progress: Callable[[int], None],
) -> Comparison:
    """Figures are means over the traces. `progress` is as for `replay`."""
    workloads = [prepare(trace, shape) for trace in traces]
    policies, first_waits_s = [], {}
    for name in names:
        schedules = [replay(workload, POLICIES[name], rules, progress) for workload in workloads]
        policies.append({"name": name, **average(list(map(measure, workloads, schedules)))})
        first_waits_s[name] = waits_s(workloads[0], schedules[0])
        progress(sum(map(len, traces)) - sum(map(len, workloads)))
    first, notes = workloads[0], list(workloads[0].notes)
    span_s = float(np.ptp(first.submit_s))
    load = float((first.gpus * first.run_s).sum()) / (shape.gpus * span_s) if span_s else None
    if load and load > 1:
        notes.append(f"The jobs ask for {load:.0%} of the cluster, so waits grow with the trace; is --nodes right?")
    return Comparison(policies, first_waits_s, load, first.skipped, notes)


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
