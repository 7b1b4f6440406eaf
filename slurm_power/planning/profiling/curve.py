"""The caps to try, and the curve that the valid trials make: as CSV, as config lines and as JSON. No I/O."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slurm_power.config.power import JobCurve
from slurm_power.config.schema import Config
from slurm_power.curves.sheet import MAX_FALL
from slurm_power.errors import SlurmPowerError
from slurm_power.planning.profiling.trial import Trial
from slurm_power.slurm import hostlist
from slurm_power.units import Amount

_DEFAULT_COUNT = 5
_DEFAULT_LOWEST_SHARE = 0.4  # Measured jobs lose pace faster than they save power below about this.
_SHORT_RUN_S = 60


def gpu_max_w(config: Config, nodes: Collection[str] | None = None) -> float | None:
    """The GPUs' highest limit on these nodes or on all, if the config lists them and they agree."""
    kinds = [kind for kind in config.hardware if kind.gpus and (nodes is None or set(nodes) & set(kind.nodes))]
    found = {kind.gpu_max for kind in kinds}
    return found.pop() if len(found) == 1 else None


def choose_caps_w(asked: Sequence[Amount] | None, config: Config) -> tuple[int, ...]:
    if asked and not any(amount.is_percent for amount in asked):
        return tuple(sorted({int(amount.value) for amount in asked}))
    is_mixed = any(kind.gpus for kind in config.hardware) and not gpu_max_w(config)
    top_w = None if is_mixed else min(filter(None, (config.caps.max, gpu_max_w(config))), default=None)
    if not top_w:
        raise SlurmPowerError("the config does not tell the GPUs' highest cap; give --caps in watts, like 400W,700W")
    if asked:
        return tuple(sorted({max(1, int(amount.watts(top_w) + 1e-6)) for amount in asked}))
    low_w = min(top_w, max(_DEFAULT_LOWEST_SHARE * top_w, config.caps.min or 0, *(k.gpu_min for k in config.hardware)))
    return tuple(sorted({round(low_w + (top_w - low_w) * i / (_DEFAULT_COUNT - 1)) for i in range(_DEFAULT_COUNT)}))


class CurvePoint(NamedTuple):
    cap_w: int
    throughput: float
    draw_w: float | None
    runs: int
    spread: float  # between the slowest and the fastest run, as a share of the middle one


class MeasuredCurve:
    """All runs are measured alike. Steps are the better measure, unless some run has none and all have a run time."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        results = [trial.ok_result for trial in trials if trial.ok_result]
        self.is_by_steps = all(r.steps_per_s for r in results) or not all(r.run_s for r in results)
        self.valid: list[Trial] = []
        runs: dict[int, list[tuple[float, float | None]]] = defaultdict(list)  # by cap: throughput and draw
        for trial in trials:
            result = trial.ok_result
            if result and (rate := result.steps_per_s if self.is_by_steps else 3600 / (result.run_s or 1)):
                self.valid.append(trial)
                runs[trial.cap_w].append((rate, result.draw_w))
        self.points: list[CurvePoint] = []
        for cap_w in sorted(runs):
            rates, draws_w = zip(*runs[cap_w], strict=True)
            middle = statistics.median(rates)
            draw_w = statistics.median(filter(None, draws_w)) if any(draws_w) else None
            self.points.append(CurvePoint(cap_w, middle, draw_w, len(rates), (max(rates) - min(rates)) / middle))
        self.has_draws = all((point.draw_w or 0) >= 1 for point in self.points)
        # No reader of curves takes one that ends clearly lower than it begins.
        self.falls = bool(runs) and self.points[-1].throughput < self.points[0].throughput * (1 - MAX_FALL)

    def csv(self) -> str:
        lines = ["cap_w,throughput,draw_w" if self.has_draws else "cap_w,throughput"]
        for point in self.points:
            # Never three decimals, since 1.234 is a thousand times as much in half the world.
            rate = f"{point.throughput:.{4 if point.throughput >= 1 else 8}f}"
            lines.append(f"{point.cap_w},{rate}" + (f",{point.draw_w:.1f}" if self.has_draws else ""))
        return "\n".join(lines) + "\n"

    def config_lines(self, name: str, gpu_max_w: float | None) -> str:
        """The config takes no curve that ends lower than it begins, so a dip from noise is levelled."""
        job_curve = JobCurve(
            name=re.sub(r"[^A-Za-z0-9_.+-]+", "-", name).strip(".+-")[:60] or "profiled",
            gpu_max=max(gpu_max_w or 0, self.points[-1].cap_w),
            cap_w=tuple(point.cap_w for point in self.points),
            throughput=tuple(itertools.accumulate((float(f"{point.throughput:.4g}") for point in self.points), max)),
            draw_w=tuple(round(point.draw_w or 0, 1) for point in self.points) if self.has_draws else None,
        )
        advice = "# Add the partition, qos or account of the jobs that it stands for; with none, it is every job's.\n"
        if not gpu_max_w:
            advice += "# gpu_max is the highest cap that was measured; put in the GPU's own maximum.\n"
        return job_curve.toml() + advice

    def notes(self) -> Iterator[str]:
        results = [trial.result for trial in self.valid if trial.result]
        reports = [trial.report for trial in self.valid if trial.report]
        if not self.is_by_steps:
            yield "not every run reported steps, so throughput is from run times, and start-up counts as work"
            if any((result.run_s or 0) < _SHORT_RUN_S for result in results):
                yield f"a run took under {_SHORT_RUN_S} s, so start-up flattens the curve; give the job more work"
        elif not all(result.is_draw_steady for result in results):
            yield "some runs had too few energy reports after the warm-up, so their draw is the whole run's average"
        if not self.has_draws:
            yield "the energy of some runs is unknown, so draw_w is left out"
        elif any(report["energy_is_estimate"] for report in reports):
            yield "the energy of some runs is an estimate, since a GPU was shared or could not be read"
        if len(counts := {report["attempts"][0]["gpus"] for report in reports}) > 1:
            yield f"the runs had {min(counts)} to {max(counts)} GPUs, so they cannot be compared; ask for one number"
        if noisy := ", ".join(f"{p.spread:.0%} at {p.cap_w} W" for p in self.points if p.spread > MAX_FALL):
            yield f"the runs differ by {noisy}; run for longer, or on the same nodes"
        for low, high in itertools.pairwise(self.points):
            if high.throughput < low.throughput * (1 - MAX_FALL):
                yield (
                    f"the job was {low.throughput / high.throughput - 1:.0%} faster at {low.cap_w} W than at "
                    f"{high.cap_w} W; did it resume from a checkpoint, find a warm cache, or get other GPUs?"
                )


def summarize(trials: Sequence[Trial], path: Path, missing_caps_w: Sequence[int], config: Config) -> dict[str, Any]:
    curve, runs, missing_w = MeasuredCurve(trials), list(map(_run, trials)), sorted(set(missing_caps_w))
    valid = [run for run in runs if run["outcome"] == "ok"]
    max_w = gpu_max_w(config, {node for run in valid for node in hostlist.expand(run["nodes"])})
    problem = None
    if missing_w:
        caps = ", ".join(map(str, missing_w))
        problem = f"a valid run is missing at {caps} W; once the cause is fixed, the same command runs only those"
    elif curve.falls:
        problem = "the job got slower as its cap rose, so this is no curve; make each run do the same work"
    elif len(curve.points) < 2:
        problem = "a curve needs two caps or more; run the same command with more --caps"
    unit, unit_s = ("steps/s", 1) if curve.is_by_steps else ("runs/h", 3600)
    points = [
        {
            "cap_w": point.cap_w,
            "throughput": float(f"{point.throughput:.6g}"),
            "share_of_best": round(point.throughput / max(other.throughput for other in curve.points), 4),
            "draw_w": point.draw_w and round(point.draw_w, 1),
            # of all the job's GPUs, for one step or one run
            "energy_j": point.draw_w and round(point.draw_w * valid[-1]["gpus"] * unit_s / point.throughput, 1),
            "runs": point.runs,
            "spread": round(point.spread, 4),
        }
        for point in curve.points
    ]
    return {
        "file": str(path) if points else None,
        "unit": unit,
        "points": points,
        "runs": runs,
        "missing_caps_w": missing_w,
        "config": curve.config_lines(path.stem, max_w) if len(points) > 1 and not curve.falls else None,
        "notes": list(curve.notes()),
        "problem": problem,
    }


def _run(trial: Trial) -> dict[str, Any]:
    attempt = trial.report["attempts"][0] if trial.report else {}
    return {
        "cap_w": trial.cap_w,
        "job_id": trial.job_id,
        "outcome": trial.result.outcome if trial.result else "open",
        "why": (trial.result and trial.result.why) or None,
        "steps_per_s": trial.result and trial.result.steps_per_s,
        "nodes": hostlist.fold(attempt.get("nodes", ())),
        **{key: attempt.get(key) for key in ("gpus", "seconds", "energy_j")},
    }
