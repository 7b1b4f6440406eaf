"""Computes the reliability report, as the dict that --json prints. No I/O.

The effective training time ratio (ETTR) is the share of a job's time that went on work that was kept.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from slurm_power.reports import failure_statistics as stats
from slurm_power.reports.model import DAY_S, FailureData, Fault, Job, JobRun, WrapperMeasurements, timeline_steps

LOSSES = ("startup_s", "blocked_s", "lost_s", "queued_s")
_UNMEASURED = WrapperMeasurements()
_DEFAULT_GPUS_PER_NODE = 8
_SIMULTANEOUS_S = 60
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Assumptions:
    """What is assumed of a job that has not been measured, the job sizes to project to, and what no source knows."""

    checkpoint_interval_s: float = 3600
    save_s: float = 10
    restart_s: float = 300
    sizes_gpus: Sequence[int] = (8, 64, 256, 1024, 4096, 16_384)
    gpus_per_node: int | None = None
    peak_flops: float | None = None


def reliability(data: FailureData, assumed: Assumptions) -> dict[str, Any]:
    faults, period_s = data.faults, data.until - data.since
    busy_s = stats.busy_seconds(data.runs(), data.since, data.until)
    observed_days = (sum(busy_s.values()) if data.fleet is None else data.fleet * period_s) / DAY_S
    mtbf = stats.mean_time(observed_days, len(faults))
    down_days = sum(stats.down_seconds(data).values()) / DAY_S
    mttf = _mttf(data, busy_s, observed_days - down_days)
    jobs = [job_row(job, assumed) for job in data.jobs or ()]
    most_gpus = max((math.ceil(run.gpus / len(run.nodes)) for run in data.runs()), default=0)
    assumed = replace(assumed, gpus_per_node=assumed.gpus_per_node or most_gpus)
    endings = Counter("node_fault" if run.is_interrupted else run.ending for run in data.runs())
    step, starts = timeline_steps(data.since, data.until, is_dated=data.is_dated)
    by_step = Counter(max(0, bisect.bisect_right(starts, fault.at) - 1) for fault in faults)
    knows_repairs = data.fleet and any(fault.repaired_at is not None for fault in data.earlier + faults)
    return {
        "source": data.source,
        "since": data.since if data.is_dated else None,
        "until": data.until if data.is_dated else None,
        "days": period_s / DAY_S,
        "fleet": data.fleet,
        "node_days": observed_days,
        "failures": len(faults),
        "failures_per_1000_node_days": 1000 * len(faults) / observed_days if observed_days else None,
        "confidence": stats.CONFIDENCE,
        **_interval_fields("node_mtbf", "days", mtbf),
        "down_share": down_days / observed_days if knows_repairs and observed_days else None,
        "mttf": mttf,
        **_projection(stats.mean_time(mttf["node_days"], mttf["failures"]), assumed),
        **_overall(jobs),
        "jobs": sorted(jobs, key=itemgetter("wasted_gpu_s"), reverse=True),
        "endings": [{"ending": key, "runs": n, "share": n / endings.total()} for key, n in endings.most_common()],
        **_recovery(data),
        "categories": _group_faults(data, "category"),
        "causes": _group_faults(data, "cause"),
        **stats.find_lemons(data, busy_s),
        "timeline_step": step,
        "timeline": [{"at" if data.is_dated else "after_s": at, "failures": by_step[n]} for n, at in enumerate(starts)],
        "notes": data.notes + _caveats(faults, jobs, assumed),
    }


def from_rate(failures_per_1000_node_days: float, assumed: Assumptions) -> dict[str, Any]:
    """The projection alone, for a cluster that is known only by its failure rate."""
    mtbf = stats.MeanTime(1000 / failures_per_1000_node_days, None, None)
    empty = FailureData(source="a given failure rate", since=0, until=0, faults=[], is_dated=False)
    unknown = dict.fromkeys(("days", "node_days", "failures", "mttf", "wasted_gpu_s"))
    rate = {"failures_per_1000_node_days": failures_per_1000_node_days, "timeline": []}
    known = rate | _interval_fields("node_mtbf", "days", mtbf) | _projection(mtbf, assumed)
    return reliability(empty, assumed) | unknown | known


def _interval_fields(name: str, unit: str, time: stats.MeanTime) -> dict[str, float | None]:
    return {f"{name}_{unit}": time.mean, f"{name}_low_{unit}": time.low, f"{name}_high_{unit}": time.high}


def _mttf(data: FailureData, busy_s: Mapping[str, float], up_days: float) -> dict[str, Any]:
    """The MTTF over the time under jobs. A fault trace knows no jobs, so there every outage counts."""
    if data.jobs is None:
        basis, node_days, failures = "up-time", up_days, len(stats.outages(data))
        runs = censored = None
    else:
        basis, node_days, failures = "jobs", sum(busy_s.values()) / DAY_S, stats.count_interruptions(data.faults)
        runs = sum(len(job.runs) for job in data.jobs)
        censored = runs - len({id(run) for fault in data.faults for run in fault.runs})
    counts = {"basis": basis, "node_days": node_days, "failures": failures, "runs": runs, "censored_runs": censored}
    return counts | _interval_fields("node_mttf", "days", stats.mean_time(node_days, failures))


def _projection(node_days: stats.MeanTime, assumed: Assumptions) -> dict[str, Any]:
    """A synchronous job stops when any of its nodes does, so its MTTF is a node's divided by their number."""
    gpus_per_node, rows = assumed.gpus_per_node or _DEFAULT_GPUS_PER_NODE, []
    for gpus in assumed.sizes_gpus:
        nodes = math.ceil(gpus / gpus_per_node)
        mttf = stats.MeanTime(*(days and days / (nodes / DAY_S) for days in node_days))
        best_s = math.sqrt(2 * assumed.save_s * mttf.mean) if mttf.mean and assumed.save_s else None
        at_best = replace(assumed, checkpoint_interval_s=best_s or 1)
        means = {"ettr": mttf.mean, "ettr_low": mttf.low, "ettr_high": mttf.high}
        row: dict[str, Any] = {"gpus": gpus, "nodes": nodes, **_interval_fields("mttf", "s", mttf)}
        row |= {key: mean_s and expected_ettr(mean_s, assumed) for key, mean_s in means.items()}
        row |= {"ettr_first_order": mttf.mean and first_order_ettr(mttf.mean, assumed), "best_interval_s": best_s}
        rows.append(row | {"ettr_at_best": best_s and mttf.mean and expected_ettr(mttf.mean, at_best)})
    times = {name: getattr(assumed, name) for name in ("checkpoint_interval_s", "save_s", "restart_s")}
    assumptions = times | {"gpus_per_node": gpus_per_node, "peak_flops_per_gpu_s": assumed.peak_flops}
    return {"assumptions": assumptions, "projections": rows}


def _recovery(data: FailureData) -> dict[str, Any]:
    """The nodes that are still out count for as long as they have been, or the longest repairs would be missed."""
    until, faults = data.until, data.faults
    spans = [(fault.at, fault.repaired_at) for fault in faults if fault.repaired_at is not None]
    repaired_s = [end - at for at, end in spans if end <= until]
    still_out_s = [max(0, until - at) for at, end in spans if end > until]
    stages: dict[str, tuple[list[float], list[float]]] = {
        "detection": ([fault.detected_s for fault in faults if fault.detected_s is not None], []),
        "restart": ([seconds for fault in faults for seconds in fault.restarts_s], []),
        "repair": (repaired_s, still_out_s),
    }
    rows = []
    for stage, (ended_s, unfinished_s) in stages.items():
        if ended_s or unfinished_s:
            curve = stats.survival(ended_s, unfinished_s)
            counts = {"stage": stage, "count": len(ended_s), "unfinished": len(unfinished_s)}
            shares = {"median_s": 0.5, "p90_s": 0.9, "max_s": 1}
            rows.append(counts | {key: stats.quantile(curve, share) for key, share in shares.items()})
    after_s, shares_out = stats.survival(repaired_s, still_out_s)
    points = [{"after_s": float(s), "share_out": float(out)} for s, out in zip(after_s, shares_out, strict=True)]
    stride = len(points) // _CURVE_POINTS + 1
    return {"recovery": rows, "repair_curve": points[(len(points) - 1) % stride :: stride]}  # with the last point


def _group_faults(data: FailureData, name: str) -> list[dict[str, Any]]:
    groups: dict[str, list[Fault]] = defaultdict(list)
    for fault in data.faults:
        if value := getattr(fault, name):
            groups[value].append(fault)
    rows = []
    for value, group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        out_s = [max(0, min(f.repaired_at, data.until) - f.at) for f in group if f.repaired_at is not None]
        hit = None if data.jobs is None else len({run for fault in group for run in fault.runs})
        nodes = {fault.node for fault in group if fault.node}
        counts = {"failures": len(group), "share": len(group) / len(data.faults), "nodes": len(nodes) or None}
        cost = {"runs_interrupted": hit, "node_out_s": sum(out_s) if out_s else None}
        rows.append({name: value, **counts, **cost})
    return rows


def _caveats(faults: Sequence[Fault], jobs: list[dict[str, Any]], assumed: Assumptions) -> list[str]:
    notes = []
    together = sum(later.at - fault.at <= _SIMULTANEOUS_S for fault, later in itertools.pairwise(faults))
    if together >= max(3, len(faults) / 10):
        notes.append(
            f"{together:,} failures began within a minute of another node's. The intervals assume that failures are "
            "independent, so they are too narrow."
        )
    if not assumed.peak_flops and any(job["flops_per_gpu_s"] for job in jobs):
        notes.append("Some jobs report their FLOPs. For their MFU, give one GPU's peak, like --peak-flops 989T.")
    if impossible := sum((job["mfu"] or 0) > 1 for job in jobs):
        notes.append(
            f"Left out of the overall MFU, as over 100%: {impossible:,} jobs. Check --peak-flops and their FLOPs."
        )
    return notes


def expected_ettr(mttf_s: float, assumed: Assumptions) -> float:
    """The ETTR of a long job that never queues. Exact for random failures, even those during a save or a restart."""
    tries = (assumed.checkpoint_interval_s + assumed.save_s) / mttf_s
    # Written with negative exponents, which cannot overflow.
    progress = math.exp(-assumed.restart_s / mttf_s - tries) / -math.expm1(-tries)
    return assumed.checkpoint_interval_s / mttf_s * progress


def first_order_ettr(mttf_s: float, assumed: Assumptions) -> float:
    """Meta's formula (arXiv 2410.21680). It holds while the MTTF is several checkpoint intervals long."""
    lost = (assumed.restart_s + assumed.checkpoint_interval_s / 2) / mttf_s
    return max(0.0, (1 - lost) / (1 + assumed.save_s / assumed.checkpoint_interval_s))


def _losses_s(run: JobRun, assumed: Assumptions, *, is_cut_short: bool) -> tuple[float, float, float]:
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


def job_row(job: Job, assumed: Assumptions) -> dict[str, Any]:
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
    gpus, measured = max(run.gpus for run in runs), [run.measured for run in runs if run.measured]
    training_gpu_s = sum(part.training_gpu_s for part in measured)
    rate = sum(part.flops for part in measured) / training_gpu_s if training_gpu_s else None
    timed_runs = sum(part.startup_s is not None for part in measured)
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
        "basis": {0: "assumed", len(runs): "measured"}.get(timed_runs, "mixed"),
        "flops_per_gpu_s": rate,
        "mfu": rate / assumed.peak_flops if rate and assumed.peak_flops else None,
    }


def _overall(rows: list[dict[str, Any]]) -> dict[str, Any]:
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
