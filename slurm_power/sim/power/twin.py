"""Runs each strategy, and the optimum, on the same jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from slurm_power.curves.curve import Curve, Floats
from slurm_power.curves.measured import MEASURED
from slurm_power.errors import SlurmPowerError
from slurm_power.sim.power import hardware
from slurm_power.sim.power.hall import Hall, LoadPattern, ScheduledJob, jobs_by_second, schedule, training_load
from slurm_power.sim.power.hardware import Gpus
from slurm_power.sim.power.strategies import DimmerStrategy, FixedStrategy, PerNodeStrategy, Strategy
from slurm_power.units import Amount

DURATION_S = 1800
MAX_GPU_HOURS = 20_000  # of one seed

STRATEGIES: dict[str, Callable[[Hall, np.random.Generator], Strategy]] = {
    "dimmer": DimmerStrategy,
    "static": lambda hall, rng: FixedStrategy(hall.safe_cap_w),
    "per-node": PerNodeStrategy,
    "uncapped": lambda hall, rng: FixedStrategy(hall.max_w),
}
WITH_CURVES = "dimmer+curves"
SMOOTHED = ("dimmer", "static")


class Overload(NamedTuple):
    seconds: int
    from_s: int
    rating: str


@dataclass(frozen=True, eq=False)
class StrategyResult:
    """How one strategy did. Its arrays have a value for each second."""

    work_gpu_s: Floats
    mean_limit_w: Floats  # of the GPUs that have a job
    fullest: Floats  # the highest average load of any rating, as a share of its budget
    hall_w: Floats  # of all nodes
    trips_s: dict[str, int]  # by device
    overload: Overload  # the longest
    held_node_s: int
    dimmed_share: float  # of the time for which GPUs have a job


@dataclass(frozen=True, eq=False)
class SeedResult:
    seed: int
    jobs: int
    optimum_gpu_s: Floats
    results: dict[str, StrategyResult]
    smoothed: dict[tuple[str, Amount], StrategyResult]  # by strategy and floor

    def share_of_optimum(self, name: str) -> float:
        return float(self.results[name].work_gpu_s.sum() / self.optimum_gpu_s.sum())


def simulate(
    hall: Hall,
    seed: int,
    duration_s: int = DURATION_S,
    curves: Sequence[Curve] = MEASURED,
    load: LoadPattern = training_load,
    floors: Sequence[Amount] = (),
    *,
    known_curves: bool = False,
) -> SeedResult:
    if (gpu_hours := hall.gpus.sum() * duration_s / 3600) > MAX_GPU_HOURS:
        problem = f"{hall.gpus.sum():,.0f} GPUs for {duration_s:,} s make {gpu_hours:,.0f} GPU-hours"
        raise SlurmPowerError(f"{problem}, and the twin takes {MAX_GPU_HOURS:,}; shorten --duration")
    jobs = schedule(hall, curves, load, duration_s, np.random.default_rng([seed, 0]))
    return compare(hall, jobs, seed, duration_s, floors, known_curves=known_curves)


def compare(
    hall: Hall, jobs: list[ScheduledJob], seed: int, duration_s: int, floors: Sequence[Amount], *, known_curves: bool
) -> SeedResult:
    """With `known_curves`, dimmerd runs once more, with each job's curve in its config."""
    from slurm_power.sim.power.optimum import Optimum  # The node package has no solver, but lists every command.

    optimum = Optimum(hall, jobs)
    best_gpu_s = np.array([optimum.work_gpu_s(moment) for moment in jobs_by_second(hall, jobs, duration_s)])
    if not best_gpu_s.any():
        raise SlurmPowerError(f"with seed {seed}, no job computes in the {duration_s} s; lengthen --duration")

    strategies = dict(STRATEGIES)
    if known_curves:
        strategies[WITH_CURVES] = partial(DimmerStrategy, known=jobs)

    def run(name: str, floor: Amount | None = None) -> StrategyResult:
        return run_strategy(hall, jobs, strategies[name](hall, np.random.default_rng([seed, 1])), duration_s, floor)

    smoothed = {(name, floor): run(name, floor) for name in SMOOTHED for floor in dict.fromkeys(floors)}
    return SeedResult(seed, len(jobs), best_gpu_s, {name: run(name) for name in strategies}, smoothed)


def run_strategy(
    hall: Hall, jobs: Sequence[ScheduledJob], strategy: Strategy, duration_s: int, floor: Amount | None = None
) -> StrategyResult:
    gpus = Gpus(hall, jobs, floor)
    # A limit that never moves is the job's own cap, so it dims nobody.
    cap_w = None if isinstance(strategy, FixedStrategy) else hall.max_w
    work_gpu_s, mean_limit_w, hall_w = np.zeros((3, duration_s))
    dimmed_gpu_s = busy_gpu_s = 0.0
    loads = np.zeros((len(hall.ratings), duration_s))
    second = gpus.run(next(jobs_by_second(hall, jobs, 1)), hall.safe_cap_w, cap_w)
    for moment in jobs_by_second(hall, jobs, duration_s):
        second = gpus.run(moment, strategy.limits_w(moment, second), cap_w)
        busy = hall.gpus * (moment.job >= 0)
        work_gpu_s[moment.time_s] = second.work_gpu_s
        dimmed_gpu_s, busy_gpu_s = dimmed_gpu_s + second.dimmed_gpus, busy_gpu_s + float(busy.sum())
        hall_w[moment.time_s] = second.node_w.sum()
        mean_limit_w[moment.time_s] = busy @ second.limit_w / busy.sum() if busy.any() else np.nan
        loads[:, moment.time_s] = hall.loads.total_w(second.node_w) / hall.budget_w
    parents = {device.parent for device in hall.config.device}
    trips_s: dict[str, int] = {}
    overloads = []
    for rating, row in zip(hall.ratings, loads, strict=True):
        name = rating.device.name
        overloads.append(Overload(*hardware.longest_overload(row), rating.name))
        if time_s := hardware.trip_time_s(row, hardware.SWITCHBOARD if name in parents else hardware.PANEL):
            trips_s[name] = min(time_s, trips_s.get(name, time_s))
    fullest = np.max([hardware.averaged(row) for row in loads], axis=0)
    longest, dimmed = max(overloads), dimmed_gpu_s / max(busy_gpu_s, 1)
    return StrategyResult(work_gpu_s, mean_limit_w, fullest, hall_w, trips_s, longest, strategy.held_node_s, dimmed)
