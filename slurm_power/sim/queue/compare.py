"""Replays the same jobs under several policies, and measures what each schedule was like."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.jobs.trace import JobTrace
from slurm_power.inputs.skipped import Skipped
from slurm_power.prioritizer.policies import POLICIES, Floats
from slurm_power.sim.queue.replay import ReplayResult, SchedulerRules, replay
from slurm_power.sim.queue.workload import LIMITS_H, ClusterShape, Workload, prepare

STARVED_S = 1800
SLOWDOWN_BOUND_S = 10
SIZES = {"1": 1, "2-4": 2, "5-8": 5, "9-32": 9, "33+": 33}  # each class of job, with its fewest GPUs

QueueMetrics = dict[str, Any]


def waits_s(workload: Workload, schedule: ReplayResult) -> Floats:
    return schedule.start_s - workload.requests.submit_s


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
    requests, run_s, wait_s = workload.requests, workload.run_s, waits_s(workload, schedule)
    span_s = float((schedule.start_s + run_s).max() - requests.submit_s[0])
    offered_gpu_s = workload.shape.gpus * span_s or 1
    size = np.searchsorted(list(SIZES.values()), requests.gpus, side="right") - 1
    return {
        **_waits(wait_s),
        "utilization": float((requests.gpus * run_s).sum() / offered_gpu_s),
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


def _load(workload: Workload) -> float | None:
    requests = workload.requests
    span_s = float(requests.submit_s[-1] - requests.submit_s[0])
    return float((requests.gpus * workload.run_s).sum()) / (workload.shape.gpus * span_s) if span_s else None


def _notes(workload: Workload) -> Iterator[str]:
    if workload.without_limit:
        hours = ", ".join(map(str, LIMITS_H[:-1]))
        yield (
            f"{workload.without_limit:,} jobs have no time limit, so each got the next of {hours} and "
            f"{LIMITS_H[-1]} hours at or above its run time."
        )
    if (load := _load(workload)) and load > 1:
        yield f"The jobs ask for {load:.0%} of the cluster, so waits grow with the trace's length; is --nodes right?"


def _prepared(trace: JobTrace, shape: ClusterShape) -> Workload:
    if trace.gpus.min() > shape.gpus:
        raise SlurmPowerError(
            f"{trace.source}: its smallest job needs {trace.gpus.min():,} GPUs, and the cluster has {shape.gpus:,}; "
            "raise --nodes or --gpus-per-node"
        )
    return prepare(trace, shape)


def compare(
    traces: Sequence[JobTrace],
    shape: ClusterShape,
    names: Sequence[str],
    rules: SchedulerRules,
    progress: Callable[[int], None],
) -> Comparison:
    """Figures are means over the traces. `progress` is as for `replay`."""
    workloads = [_prepared(trace, shape) for trace in traces]
    policies = []
    first_waits_s: dict[str, Floats] = {}
    for name in names:
        runs = []
        for workload in workloads:
            schedule = replay(workload, POLICIES[name], rules, progress)
            progress(workload.too_large)
            runs.append(measure(workload, schedule))
            first_waits_s.setdefault(name, waits_s(workload, schedule))
        policies.append({"name": name, **average(runs)})
    trace, workload = traces[0], workloads[0]
    largest = f"the largest needs {trace.gpus.max():,}"
    too_large = Skipped(f"need more than the cluster's {shape.gpus:,} GPUs", workload.too_large, largest)
    skipped = [*trace.skipped, too_large] if too_large.count else trace.skipped
    return Comparison(policies, first_waits_s, _load(workload), skipped, [*trace.notes, *_notes(workload)])
