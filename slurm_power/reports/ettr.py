"""The effective training time ratio (ETTR): the share of a job's time that went on work that was kept. No I/O."""

import math
from dataclasses import dataclass
from typing import Any

from slurm_power.reports.model import Job, JobRun, WrapperMeasurements

_UNMEASURED = WrapperMeasurements()
LOSSES = ("startup_s", "blocked_s", "lost_s", "queued_s")


@dataclass(frozen=True)
class JobAssumptions:
    """What is assumed of a job that has not been measured."""

    checkpoint_interval_s: float = 3600
    save_s: float = 10
    restart_s: float = 300


def expected_ettr(mttf_s: float, assumed: JobAssumptions) -> float:
    """The ETTR of a long job that never queues. Exact for random failures, even those during a save or a restart."""
    tries = (assumed.checkpoint_interval_s + assumed.save_s) / mttf_s
    # Written with negative exponents, which cannot overflow.
    progress = math.exp(-assumed.restart_s / mttf_s - tries) / -math.expm1(-tries)
    return assumed.checkpoint_interval_s / mttf_s * progress


def first_order_ettr(mttf_s: float, assumed: JobAssumptions) -> float:
    """Meta's formula (arXiv 2410.21680). It holds while the MTTF is several checkpoint intervals long."""
    lost = (assumed.restart_s + assumed.checkpoint_interval_s / 2) / mttf_s
    return max(0.0, (1 - lost) / (1 + assumed.save_s / assumed.checkpoint_interval_s))


def best_interval_s(mttf_s: float, save_s: float) -> float | None:
    return math.sqrt(2 * save_s * mttf_s) if save_s else None


def _losses_s(run: JobRun, assumed: JobAssumptions, *, is_cut_short: bool) -> tuple[float, float, float]:
    """Start-up, time blocked on saves, and work that was done again. Together they never pass the run's length."""
    measured, left_s = run.measured or _UNMEASURED, run.ended_at - run.started_at
    assumed_startup_s = assumed.restart_s if run.is_restart else 0
    startup_s = min(left_s, assumed_startup_s if measured.startup_s is None else measured.startup_s)
    left_s -= startup_s
    saves = left_s // (assumed.checkpoint_interval_s + assumed.save_s)
    blocked_s = min(left_s, saves * assumed.save_s if measured.blocked_s is None else measured.blocked_s)
    left_s -= blocked_s
    if measured.lost_s is not None:
        lost_s = measured.lost_s
    elif is_cut_short:
        lost_s = assumed.checkpoint_interval_s / 2 if saves else left_s
    else:
        lost_s = 0
    return startup_s, blocked_s, min(left_s, lost_s)


def _basis(job: Job) -> str:
    known = [run.measured is not None and run.measured.startup_s is not None for run in job.runs]
    if all(known):
        return "measured"
    return "mixed" if any(known) else "assumed"


def _flops_per_gpu_s(job: Job) -> float | None:
    measured = [run.measured for run in job.runs if run.measured]
    gpu_s = sum(part.training_gpu_s for part in measured)
    return sum(part.flops for part in measured) / gpu_s if gpu_s else None


def job_row(job: Job, assumed: JobAssumptions, peak_flops: float | None) -> dict[str, Any]:
    """From its first start to its last end: the wait for that first start is no cost of failures."""
    runs = job.runs
    ran_s = startup_s = blocked_s = lost_s = queued_s = 0.0
    ended_at = runs[0].started_at
    for run in runs:
        startup, blocked, lost = _losses_s(run, assumed, is_cut_short=run.is_interrupted or run is not runs[-1])
        startup_s, blocked_s, lost_s = startup_s + startup, blocked_s + blocked, lost_s + lost
        ran_s += run.ended_at - run.started_at
        queued_s += max(0.0, run.started_at - ended_at)
        ended_at = run.ended_at
    wall_s, wasted_s = ran_s + queued_s, startup_s + blocked_s + lost_s + queued_s
    gpus, rate = max(run.gpus for run in runs), _flops_per_gpu_s(job)
    return {
        "job_id": job.label,
        "user": job.user,
        "account": job.account or None,
        "nodes": len(runs[-1].nodes),
        "gpus": gpus,
        "attempts": len(runs),
        "interruptions": sum(run.is_interrupted for run in runs),
        "wall_s": wall_s,
        "startup_s": startup_s,
        "blocked_s": blocked_s,
        "lost_s": lost_s,
        "queued_s": queued_s,
        "wasted_gpu_s": wasted_s * gpus,
        "ettr": max(0.0, 1 - wasted_s / wall_s) if wall_s else None,
        "basis": _basis(job),
        "flops_per_gpu_s": rate,
        "mfu": rate / peak_flops if rate and peak_flops else None,
    }


def overall(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each job counts by its GPUs and its time. Where no job has a GPU on record, by its nodes."""
    size = "gpus" if any(row["gpus"] for row in rows) else "nodes"
    whole = sum(row["wall_s"] * row[size] for row in rows)
    shares = {
        loss.replace("_s", "_share"): sum(row[loss] * row[size] for row in rows) / whole if whole else None
        for loss in LOSSES
    }
    rated = [
        (row["mfu"], (row["wall_s"] - row["queued_s"]) * row["gpus"]) for row in rows if 0 < (row["mfu"] or 0) <= 1
    ]
    return {
        "ettr": max(0.0, 1 - sum(share or 0 for share in shares.values())) if whole else None,
        **shares,
        "wasted_gpu_s": sum(row["wasted_gpu_s"] for row in rows),
        "jobs_measured": sum(row["basis"] != "assumed" for row in rows),
        "mfu": sum(mfu * gpu_s for mfu, gpu_s in rated) / sum(gpu_s for _, gpu_s in rated) if rated else None,
    }
