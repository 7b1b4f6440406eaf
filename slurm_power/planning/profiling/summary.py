"""A profile as JSON. No I/O."""

from collections.abc import Sequence
from typing import Any

from slurm_power.config.schema import Config
from slurm_power.planning.profiling.caps import gpu_max_w
from slurm_power.planning.profiling.curve import Profile, profile_of
from slurm_power.planning.profiling.run_store import Notebook
from slurm_power.planning.profiling.trial import Trial
from slurm_power.slurm import hostlist


def summarize(notebook: Notebook, missing_caps_w: Sequence[int], config: Config) -> dict[str, Any]:
    profile, runs = profile_of(notebook.trials), [_run(trial) for trial in notebook.trials]
    sound = [run for run in runs if run["outcome"] == "ok"]
    nodes = {node for run in sound for node in hostlist.expand(run["nodes"])}
    is_curve = len(profile.points) > 1 and not profile.falls
    return {
        "file": str(notebook.path) if profile.points else None,
        "unit": profile.unit,
        "points": _points(profile, sound[-1]["gpus"] if sound else 0),
        "runs": runs,
        "missing_caps_w": sorted(set(missing_caps_w)),
        "config": profile.config_lines(notebook.path.stem, gpu_max_w(config, nodes)) if is_curve else None,
        "notes": profile.notes,
        "problem": _problem(profile, sorted(set(missing_caps_w))),
    }


def _points(profile: Profile, gpus: int) -> list[dict[str, Any]]:
    """`energy_j` is that of all the job's GPUs, for one step or one run."""
    best, unit_s = max((point.throughput for point in profile.points), default=0), 1 if profile.is_by_steps else 3600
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
        for point in profile.points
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


def _problem(profile: Profile, missing_caps_w: Sequence[int]) -> str | None:
    if missing_caps_w:
        caps = ", ".join(map(str, missing_caps_w))
        return f"a sound run is missing at {caps} W; once the cause is mended, the same command runs only those"
    if profile.falls:
        return "the job got slower as its cap rose, so this is no curve; make each run do the same work, and start anew"
    if len(profile.points) < 2:
        return "a curve needs two caps or more; run the same command with more --caps"
    return None
