"""What a schedule was like, for the cluster and for its users."""

from typing import Any

import numpy as np

from slurm_power.prioritizer.queue import Floats
from slurm_power.sim.queue.replay import ReplayResult
from slurm_power.sim.queue.workload import Workload

STARVED_S = 1800
SLOWDOWN_BOUND_S = 10
SIZES = {"1": 1, "2-4": 2, "5-8": 5, "9-32": 9, "33+": 33}  # each class of job, with its fewest GPUs

Metrics = dict[str, Any]


def waits_s(workload: Workload, schedule: ReplayResult) -> Floats:
    return schedule.start_s - workload.requests.submit_s


def _waits(wait_s: Floats) -> Metrics:
    return {
        "jobs": len(wait_s),
        "wait_mean_s": float(wait_s.mean()),
        "wait_median_s": float(np.median(wait_s)),
        "wait_p99_s": float(np.quantile(wait_s, 0.99, method="higher")),
        "wait_max_s": float(wait_s.max()),
    }


def measure(workload: Workload, schedule: ReplayResult) -> Metrics:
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


def average(runs: list[Metrics]) -> Metrics:
    """The mean of each figure over several workloads."""
    if len(runs) == 1:
        return runs[0]

    def means(rows: list[Metrics]) -> Metrics:
        return {key: float(np.mean([row[key] for row in rows])) for key in rows[0] if key not in ("gpus", "by_size")}

    sizes = {name: [row for run in runs for row in run["by_size"] if row["gpus"] == name] for name in SIZES}
    by_size = [{"gpus": name, **means(rows)} for name, rows in sizes.items() if rows]
    return {**means(runs), "jobs": runs[0]["jobs"], "by_size": by_size}
