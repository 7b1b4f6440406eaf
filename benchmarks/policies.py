"""The queue policies' figures on public traces and the generated workload, and the simulator's speed.

The traces are in `jobs` under $SAMPLE_DATA; without them, only the generated workload runs.
"""

import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from slurm_power.inputs.jobs.read import read_trace
from slurm_power.prioritizer.policies import POLICIES
from slurm_power.sim.queue.replay import SchedulerRules, replay
from slurm_power.sim.queue.results import compare, measure
from slurm_power.sim.queue.workload import SHAPE, ClusterShape, Workload, generate, prepare

FOLDER = Path(os.environ.get("SAMPLE_DATA") or Path(__file__).parents[2] / "shared/data") / "jobs"
HELIOS = "helios_venus_2vc_sept_fleetsim.csv"
TRACES = {  # the file, its pools, and its nodes of 8 GPUs
    "ITP 02": ("itp_cluster02.csv.gz", (), 13),
    "ITP 04": ("itp_cluster04.csv.gz", (), 72),
    "ITP 06": ("itp_cluster06.csv.gz", (), 13),
    "Helios vcvGl": (HELIOS, ("vcvGl",), 20),
    "Helios vcvlY": (HELIOS, ("vcvlY",), 2),
    "Philly": ("philly_pollux.csv.gz", (), 64),
}
SEEDS = 20
MEAN, P99, LONGEST, JOBS_PER_S = 0.40, 1.0, 1.8, 20_000


def waits_s(workload: Workload, name: str, rules: SchedulerRules) -> np.ndarray:
    figures = measure(workload, replay(workload, POLICIES[name], rules))
    return np.array([figures[f"wait_{key}_s"] for key in ("mean", "p99", "max")])


def shown(values: np.ndarray, form: str) -> str:
    return ", ".join(format(value, form) for value in values)


def public_traces() -> Iterator[str]:
    traces = {name: read_trace(FOLDER / file, pools=pools) for name, (file, pools, _) in TRACES.items()}
    for gpus_per_node, rules in ((1, SchedulerRules()), (8, SchedulerRules()), (8, SchedulerRules(backfill="slurm"))):
        print(f"\n{gpus_per_node} GPUs to a node, backfill {rules.backfill}. Mean, p99 and longest wait")
        names = ("balanced", "hps", "pbs", "sbs") if gpus_per_node == 1 else ("balanced", "hps")
        itp = []
        for name, trace in traces.items():
            if name == "Philly" and rules.backfill == "slurm":
                continue  # Its queue is thousands long, and would take an hour.
            workload = prepare(trace, ClusterShape(TRACES[name][2] * 8 // gpus_per_node, gpus_per_node))
            base_s = waits_s(workload, "backfill", rules)
            ratios = {policy: waits_s(workload, policy, rules) / base_s for policy in names}
            cells = (f"{policy} {shown(ratio, '.2f')}" for policy, ratio in ratios.items())
            print(f"{name:14}backfill {shown(base_s / 3600, '.1f'):22}" + "   ".join(cells), flush=True)
            itp += [ratios["balanced"]] * name.startswith("ITP")
        mean, (_, p99, longest) = np.prod(itp, axis=0)[0] ** (1 / len(itp)), np.max(itp, axis=0)
        print(f"balanced on ITP: geometric mean {mean:.3f}; at worst, p99 {p99:.2f} and longest {longest:.2f}")
        if gpus_per_node == 1 and (mean > MEAN or p99 > P99 or longest > LONGEST):
            yield f"balanced ({MEAN}, {P99}, {LONGEST})"


def generated() -> None:
    traces = [generate(seed) for seed in range(1, SEEDS + 1)]
    for backfill in ("easy", "none"):
        print(f"\nGenerated, {SEEDS} seeds, backfill {backfill}")
        for row in compare(traces, SHAPE, list(POLICIES), SchedulerRules(backfill=backfill), lambda _: None).policies:
            print(
                f"{row['name']:14}{row['utilization']:7.1%}{row['jobs_per_hour']:6.1f} jobs/h"
                f"{row['starved']:6.0f} starved{row['wait_mean_s'] / 60:6.0f} min mean"
                f"{row['wait_max_s'] / 3600:6.1f} h longest"
                f"{row['fairness_variance_s2'] / 3600**2:7.1f} h2{row['bounded_slowdown']:6.1f} slowdown",
                flush=True,
            )


def jobs_per_s(label: str, workload: Workload, name: str) -> float:
    began_s = time.process_time()
    replay(workload, POLICIES[name])
    rate = len(workload.run_s) / (time.process_time() - began_s)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{label:32}{name:10}{rate:9,.0f} jobs/s; peak so far {peak_mb:.0f} MB", flush=True)
    return rate


def speed() -> Iterator[str]:
    print("\nSpeed; fifo, which neither ranks nor backfills, is the baseline")
    for shape in (ClusterShape(576, 1), ClusterShape(72, 8)) if FOLDER.is_dir() else ():
        workload = prepare(read_trace(FOLDER / TRACES["ITP 04"][0]), shape)
        for name in ("fifo", "backfill", "balanced"):
            rate = jobs_per_s(f"ITP 04, {shape.gpus_per_node} GPUs to a node", workload, name)
            if name == "backfill" and rate < JOBS_PER_S:
                yield f"{JOBS_PER_S:,} jobs a second"
    shape = ClusterShape(64, 8)
    workload = prepare(generate(1, 1_000_000, shape), shape)
    for name in ("backfill", "balanced"):
        jobs_per_s("1,000,000 jobs, 64 nodes of 8", workload, name)


def main() -> None:
    missed = list(public_traces()) if FOLDER.is_dir() else []
    generated()
    if missed := [*missed, *speed()]:
        sys.exit("missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
