"""Runs the twin's example hall over 20 seeds, and fails if dimmerd misses a target."""

import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from slurm_power.curves.curve import Curve
from slurm_power.curves.measured import MEASURED
from slurm_power.sim.power import twin
from slurm_power.sim.power.hall import Hall, ScheduledJob, example_config, job_size
from slurm_power.sim.power.results import summarize
from slurm_power.sim.power.strategies import FixedStrategy

SEEDS = range(1, 21)
LEAST_SHARE = 0.95
LEAST_LEAD = 0.02
LEAST_GAP_CLOSED = 1 / 3  # of what lies between dimmer and the optimum
LONGEST_OVERLOAD_S = 10
LONGEST_RUN_S = 30
SETTLING_S = 150


def steady_schedule(
    hall: Hall, curves: Sequence[Curve], duration_s: int, rng: np.random.Generator
) -> list[ScheduledJob]:
    """Every node under full load throughout."""
    jobs = []
    for partition in hall.partitions():
        free = partition
        while len(free):
            nodes, free = np.split(free, [job_size(partition, rng)])
            curve = curves[int(rng.integers(len(curves)))].scaled_to(hall.max_w[nodes[0]])
            jobs.append(ScheduledJob(nodes, 0, np.ones(duration_s), curve))
    return jobs


def steady_shares(hall: Hall, seed: int) -> dict[str, float]:
    """For scale: every node under constant full load, counted once the caps have settled."""
    duration_s = SETTLING_S + 30
    jobs = steady_schedule(hall, MEASURED, duration_s, np.random.default_rng(seed))
    run = twin.compare(hall, jobs, seed, duration_s, (), known_curves=True)
    one_cap = twin.run_strategy(hall, jobs, FixedStrategy(np.full(len(hall.nodes), hall.safe_cap_w.min())), duration_s)
    best_gpu_s = run.optimum_gpu_s[SETTLING_S:].sum()
    results = run.results | {"one cap": one_cap}
    return {name: result.work_gpu_s[SETTLING_S:].sum() / best_gpu_s for name, result in results.items()}


def safety_targets(row: dict[str, Any]) -> dict[str, bool]:
    return {
        f"{row['name']} should trip no breaker: {row['trips']}": not row["trips"],
        f"no overload of {row['name']} should outlast {LONGEST_OVERLOAD_S} s: {row['longest_overload_at']}": (
            row["longest_overload_s"] <= LONGEST_OVERLOAD_S
        ),
    }


def main() -> None:
    hall, began_s = Hall(example_config()), time.process_time()
    runs = [twin.simulate(hall, seed, known_curves=True) for seed in SEEDS]
    run_s = (time.process_time() - began_s) / len(runs)
    rows = {row["name"]: row for row in summarize(hall, runs)["strategies"]}
    steady = [steady_shares(hall, seed) for seed in SEEDS]

    print(f"{'STRATEGY':14}{'MEAN':>8}{'LOWEST':>8}{'TRIPS':>7}{'OVERLOAD':>10}{'PEAK':>8}")
    for name, row in rows.items():
        shares = f"{row['share_of_optimum']:8.2%}{row['lowest_share_of_optimum']:8.2%}"
        overload = f"{row['longest_overload_s']:8} s{row['peak_share_of_budget']:8.1%}"
        print(f"{name:14}{shares}{row['breaker_trips']:7}{overload}")
    means = (f"{name} {statistics.fmean(shares[name] for shares in steady):.1%}" for name in steady[0])
    print(f"Under steady load: {', '.join(means)}")
    print(f"One seed takes {run_s:.1f} CPU-seconds")

    dimmer, curved = rows["dimmer"], rows[twin.WITH_CURVES]
    gap_closed = 1 - (1 - curved["share_of_optimum"]) / (1 - dimmer["share_of_optimum"])
    print(f"Known curves close {gap_closed:.1%} of dimmer's gap to the optimum")
    targets = {
        f"dimmer should get {LEAST_SHARE:.0%} of the optimum": dimmer["share_of_optimum"] >= LEAST_SHARE,
        f"dimmer should lead static by {LEAST_LEAD * 100:.0f} points": (
            dimmer["share_of_optimum"] - rows["static"]["share_of_optimum"] >= LEAST_LEAD
        ),
        f"known curves should close {LEAST_GAP_CLOSED:.0%} of dimmer's gap": gap_closed >= LEAST_GAP_CLOSED,
        **safety_targets(dimmer),
        **safety_targets(curved),
        "known curves should bring no longer or higher overload": (
            curved["longest_overload_s"] <= dimmer["longest_overload_s"]
            and curved["peak_share_of_budget"] <= max(1, dimmer["peak_share_of_budget"])
        ),
        "uncapped should trip a breaker": bool(rows["uncapped"]["trips"]),
        f"one seed should take under {LONGEST_RUN_S} s": run_s < LONGEST_RUN_S,
    }
    if missed := [target for target, is_met in targets.items() if not is_met]:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
