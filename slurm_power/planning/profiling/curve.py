"""The curve that the valid trials make: as a CSV file, as config lines and as the command's JSON. No I/O."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from slurm_power.config.job_curves import JobCurve
from slurm_power.config.schema import Config
from slurm_power.curves.sheet import MAX_FALL
from slurm_power.planning.profiling.options import gpu_max_w
from slurm_power.planning.profiling.trial import Trial, TrialResult
from slurm_power.slurm import hostlist

_SHORT_RUN_S = 60


class CurvePoint(NamedTuple):
    cap_w: int
    throughput: float
    draw_w: float | None
    runs: int
    spread: float  # between the slowest and the fastest run, as a share of the middle one


@dataclass(frozen=True)
class MeasuredCurve:
    points: list[CurvePoint]
    is_by_steps: bool
    notes: list[str]

    @property
    def unit(self) -> str:
        return "steps/s" if self.is_by_steps else "runs/h"

    @property
    def has_draws(self) -> bool:
        return all((point.draw_w or 0) >= 1 for point in self.points)

    @property
    def falls(self) -> bool:
        """Whether it ends clearly lower than it begins, so that no reader of curves would take it."""
        return bool(self.points) and self.points[-1].throughput < self.points[0].throughput * (1 - MAX_FALL)

    def csv(self) -> str:
        lines = ["cap_w,throughput,draw_w" if self.has_draws else "cap_w,throughput"]
        for point in self.points:
            # Never three decimals, since 1.234 is a thousand times as much in half the world.
            rate = f"{point.throughput:.{4 if point.throughput >= 1 else 8}f}"
            lines.append(f"{point.cap_w},{rate}" + (f",{point.draw_w:.1f}" if self.has_draws else ""))
        return "\n".join(lines) + "\n"

    def config_lines(self, name: str, gpu_max_w: float | None) -> str:
        """The config takes no curve that ends lower than it begins, so a dip from noise is levelled."""
        top_w = self.points[-1].cap_w
        job_curve = JobCurve(
            name=_config_name(name),
            gpu_max=max(gpu_max_w or 0, top_w),
            cap_w=tuple(point.cap_w for point in self.points),
            throughput=tuple(itertools.accumulate((float(f"{point.throughput:.4g}") for point in self.points), max)),
            draw_w=tuple(round(point.draw_w or 0, 1) for point in self.points) if self.has_draws else None,
        )
        advice = "# Add the partition, qos or account of the jobs that it stands for; with none, it is every job's.\n"
        if not gpu_max_w:
            advice += "# gpu_max is the highest cap that was measured; put in the GPU's own maximum.\n"
        return job_curve.toml() + advice


def _config_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text).strip(".+-")[:60] or "profiled"


def is_by_steps(trials: Sequence[Trial]) -> bool:
    """All runs are measured alike. Steps are the better measure, unless some run has none and all have a run time."""
    results = [trial.result for trial in trials if trial.result and trial.result.outcome == "ok"]
    return all(result.steps_per_s for result in results) or not all(result.run_s for result in results)


def throughput(result: TrialResult | None, *, by_steps: bool) -> float | None:
    if not result or result.outcome != "ok":
        return None
    if by_steps:
        return result.steps_per_s
    return 3600 / result.run_s if result.run_s else None


def curve_of(trials: Sequence[Trial]) -> MeasuredCurve:
    by_steps = is_by_steps(trials)
    valid = [trial for trial in trials if throughput(trial.result, by_steps=by_steps)]
    runs: dict[int, list[TrialResult]] = defaultdict(list)
    for trial in valid:
        assert trial.result
        runs[trial.cap_w].append(trial.result)
    points = [_point(cap_w, runs[cap_w], by_steps=by_steps) for cap_w in sorted(runs)]
    return MeasuredCurve(points, by_steps, [*_notes(valid, points, by_steps=by_steps), *_noise_warnings(points)])


def _point(cap_w: int, results: Sequence[TrialResult], *, by_steps: bool) -> CurvePoint:
    rates = [rate for result in results if (rate := throughput(result, by_steps=by_steps))]
    draws_w, middle = [result.draw_w for result in results if result.draw_w], statistics.median(rates)
    draw_w = statistics.median(draws_w) if draws_w else None
    return CurvePoint(cap_w, middle, draw_w, len(rates), (max(rates) - min(rates)) / middle)


def _notes(valid: Sequence[Trial], points: Sequence[CurvePoint], *, by_steps: bool) -> Iterator[str]:
    results = [trial.result for trial in valid if trial.result]
    reports = [trial.report for trial in valid if trial.report]
    if results and not by_steps:
        yield "not every run reported steps, so throughput is from run times, and start-up counts as work"
        if (shortest_s := min(result.run_s or 0 for result in results)) < _SHORT_RUN_S:
            yield f"a run took only {shortest_s:g} s, so start-up flattens the curve; give the job more work"
    elif not all(result.is_draw_steady for result in results):
        yield "some runs had too few energy reports after the warm-up, so their draw is the whole run's average"
    if not all(point.draw_w for point in points):
        yield "the energy of some runs is unknown, so draw_w is left out"
    elif any(report["energy_is_estimate"] for report in reports):
        yield "the energy of some runs is an estimate, since a GPU was shared or could not be read"
    if len(counts := sorted({report["attempts"][0]["gpus"] for report in reports})) > 1:
        yield f"the runs had {counts[0]} to {counts[-1]} GPUs, so they cannot be compared; ask for a fixed number"


def _noise_warnings(points: Sequence[CurvePoint]) -> Iterator[str]:
    for point in points:
        if point.spread > MAX_FALL:
            yield f"the runs at {point.cap_w} W differ by {point.spread:.0%}; run for longer, or on the same nodes"
    for low, high in itertools.pairwise(points):
        if high.throughput < low.throughput * (1 - MAX_FALL):
            yield (
                f"the job was {low.throughput / high.throughput - 1:.0%} faster at {low.cap_w} W than at "
                f"{high.cap_w} W; did it resume from another run's checkpoint, find a warm cache, or get other GPUs?"
            )


def summarize(trials: Sequence[Trial], path: Path, missing_caps_w: Sequence[int], config: Config) -> dict[str, Any]:
    curve, runs = curve_of(trials), [_run(trial) for trial in trials]
    valid = [run for run in runs if run["outcome"] == "ok"]
    nodes = {node for run in valid for node in hostlist.expand(run["nodes"])}
    is_curve = len(curve.points) > 1 and not curve.falls
    return {
        "file": str(path) if curve.points else None,
        "unit": curve.unit,
        "points": _points(curve, valid[-1]["gpus"] if valid else 0),
        "runs": runs,
        "missing_caps_w": sorted(set(missing_caps_w)),
        "config": curve.config_lines(path.stem, gpu_max_w(config, nodes)) if is_curve else None,
        "notes": curve.notes,
        "problem": _problem(curve, sorted(set(missing_caps_w))),
    }


def _points(curve: MeasuredCurve, gpus: int) -> list[dict[str, Any]]:
    """`energy_j` is that of all the job's GPUs, for one step or one run."""
    best = max((point.throughput for point in curve.points), default=0)
    unit_s = 1 if curve.is_by_steps else 3600
    return [
        {
            "cap_w": point.cap_w,
            "throughput": float(f"{point.throughput:.6g}"),
            "share_of_best": round(point.throughput / best, 4),
            "draw_w": point.draw_w and round(point.draw_w, 1),
            "energy_j": point.draw_w and round(point.draw_w * gpus * unit_s / point.throughput, 1),
            "runs": point.runs,
            "spread": round(point.spread, 4),
        }
        for point in curve.points
    ]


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


def _problem(curve: MeasuredCurve, missing_caps_w: Sequence[int]) -> str | None:
    if missing_caps_w:
        caps = ", ".join(map(str, missing_caps_w))
        return f"a valid run is missing at {caps} W; once the cause is fixed, the same command runs only those"
    if curve.falls:
        return "the job got slower as its cap rose, so this is no curve; make each run do the same work, and start anew"
    if len(curve.points) < 2:
        return "a curve needs two caps or more; run the same command with more --caps"
    return None
