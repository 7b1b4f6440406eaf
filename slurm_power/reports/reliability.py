"""Computes the reliability report, as the dict that --json prints. No I/O."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter, itemgetter
from typing import Any

from slurm_power.reports import ettr
from slurm_power.reports import failure_statistics as stats
from slurm_power.reports.model import DAY_S, FailureData, Fault, timeline_steps

DEFAULT_SIZES_GPUS = (8, 64, 256, 1024, 4096, 16_384)
DEFAULT_GPUS_PER_NODE = 8
_SIMULTANEOUS_S = 60
_CURVE_POINTS = 200


@dataclass(frozen=True)
class ReliabilityOptions:
    """The job sizes to project to, and the facts that no source has."""

    assumed: ettr.JobAssumptions = field(default_factory=ettr.JobAssumptions)
    sizes_gpus: Sequence[int] = DEFAULT_SIZES_GPUS
    gpus_per_node: int | None = None
    peak_flops: float | None = None


def reliability(data: FailureData, options: ReliabilityOptions) -> dict[str, Any]:
    faults, period_s = data.faults, data.until - data.since
    busy_s = stats.busy_seconds(data.runs(), data.since, data.until)
    observed_days = (sum(busy_s.values()) if data.fleet is None else data.fleet * period_s) / DAY_S
    mtbf = stats.mean_time(observed_days, len(faults))
    down_days = sum(stats.down_seconds(data).values()) / DAY_S
    mttf = _mttf(data, busy_s, observed_days - down_days)
    jobs = [ettr.job_row(job, options.assumed, options.peak_flops) for job in data.jobs or ()]
    options = replace(options, gpus_per_node=options.gpus_per_node or _most_gpus_per_node(data))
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
        **_projection(stats.mean_time(mttf["node_days"], mttf["failures"]), options),
        **ettr.overall(jobs),
        "jobs": sorted(jobs, key=itemgetter("wasted_gpu_s"), reverse=True),
        "endings": _endings(data),
        **_recovery(data),
        "categories": _group_faults([f for f in faults if f.category], "category", attrgetter("category"), data),
        "causes": _group_faults(faults, "cause", attrgetter("cause"), data),
        **stats.find_lemons(data, busy_s),
        **_timeline(data),
        "notes": data.notes + _caveats(faults, jobs, options),
    }


def from_rate(failures_per_1000_node_days: float, options: ReliabilityOptions) -> dict[str, Any]:
    """The projection alone, for a cluster that is known only by its failure rate."""
    mtbf = stats.MeanTime(1000 / failures_per_1000_node_days, None, None)
    nothing = reliability(
        FailureData(source="a given failure rate", since=0, until=0, faults=[], is_dated=False), options
    )
    unknown = dict.fromkeys(("days", "node_days", "failures", "mttf", "wasted_gpu_s"))
    rate = {"failures_per_1000_node_days": failures_per_1000_node_days, "timeline": []}
    return nothing | unknown | rate | _interval_fields("node_mtbf", "days", mtbf) | _projection(mtbf, options)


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


def _most_gpus_per_node(data: FailureData) -> int | None:
    return max((math.ceil(run.gpus / len(run.nodes)) for run in data.runs()), default=0) or None


def _projection(node_days: stats.MeanTime, options: ReliabilityOptions) -> dict[str, Any]:
    """A synchronous job stops when any of its nodes does, so its MTTF is a node's divided by their number."""
    assumed, gpus_per_node = options.assumed, options.gpus_per_node or DEFAULT_GPUS_PER_NODE
    rows = []
    for gpus in options.sizes_gpus:
        nodes = math.ceil(gpus / gpus_per_node)
        mttf = node_days.over(nodes / DAY_S)
        best_s = ettr.best_interval_s(mttf.mean, assumed.save_s) if mttf.mean else None
        at_best = replace(assumed, checkpoint_interval_s=best_s or 1)
        rows.append(
            {
                "gpus": gpus,
                "nodes": nodes,
                **_interval_fields("mttf", "s", mttf),
                "ettr": mttf.mean and ettr.expected_ettr(mttf.mean, assumed),
                "ettr_low": mttf.low and ettr.expected_ettr(mttf.low, assumed),
                "ettr_high": mttf.high and ettr.expected_ettr(mttf.high, assumed),
                "ettr_first_order": mttf.mean and ettr.first_order_ettr(mttf.mean, assumed),
                "best_interval_s": best_s,
                "ettr_at_best": best_s and mttf.mean and ettr.expected_ettr(mttf.mean, at_best),
            }
        )
    assumptions = asdict(assumed) | {"gpus_per_node": gpus_per_node, "peak_flops_per_gpu_s": options.peak_flops}
    return {"assumptions": assumptions, "projections": rows}


def _endings(data: FailureData) -> list[dict[str, Any]]:
    counts = Counter("node_fault" if run.is_interrupted else run.ending for run in data.runs())
    return [{"ending": ending, "runs": n, "share": n / counts.total()} for ending, n in counts.most_common()]


def _recovery(data: FailureData) -> dict[str, Any]:
    """The nodes that are still out count for as long as they have been, or the longest repairs would be missed."""
    until, faults = data.until, data.faults
    spans = [(fault.at, fault.repaired_at) for fault in faults if fault.repaired_at is not None]
    repairs_s = (
        [end - at for at, end in spans if end <= until],
        [max(0, until - at) for at, end in spans if end > until],
    )
    stages: dict[str, tuple[list[float], list[float]]] = {
        "detection": ([fault.detected_s for fault in faults if fault.detected_s is not None], []),
        "restart": ([seconds for fault in faults for seconds in fault.restarts_s], []),
        "repair": repairs_s,
    }
    rows = []
    for stage, (ended_s, unfinished_s) in stages.items():
        if ended_s or unfinished_s:
            curve = stats.survival(ended_s, unfinished_s)
            counts = {"stage": stage, "count": len(ended_s), "unfinished": len(unfinished_s)}
            quantiles = {
                "median_s": stats.quantile(curve, 0.5),
                "p90_s": stats.quantile(curve, 0.9),
                "max_s": stats.quantile(curve, 1),
            }
            rows.append(counts | quantiles)
    points = [
        {"after_s": float(s), "share_out": float(out)} for s, out in zip(*stats.survival(*repairs_s), strict=True)
    ]
    stride = len(points) // _CURVE_POINTS + 1
    return {"recovery": rows, "repair_curve": points[(len(points) - 1) % stride :: stride]}  # with the last point


def _group_faults(
    faults: Sequence[Fault], name: str, key: Callable[[Fault], str], data: FailureData
) -> list[dict[str, Any]]:
    groups: dict[str, list[Fault]] = defaultdict(list)
    for fault in faults:
        groups[key(fault)].append(fault)
    rows = []
    for value, group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        out_s = [max(0, min(f.repaired_at, data.until) - f.at) for f in group if f.repaired_at is not None]
        hit = {id(run) for fault in group for run in fault.runs}
        rows.append(
            {
                name: value,
                "failures": len(group),
                "share": len(group) / len(data.faults),
                "nodes": len({fault.node for fault in group if fault.node}) or None,
                "runs_interrupted": None if data.jobs is None else len(hit),
                "node_out_s": sum(out_s) if out_s else None,
            }
        )
    return rows


def _timeline(data: FailureData) -> dict[str, Any]:
    step, starts = timeline_steps(data.since, data.until, is_dated=data.is_dated)
    counts = Counter(max(0, bisect.bisect_right(starts, fault.at) - 1) for fault in data.faults)
    key = "at" if data.is_dated else "after_s"
    return {"timeline_step": step, "timeline": [{key: at, "failures": counts[n]} for n, at in enumerate(starts)]}


def _caveats(faults: Sequence[Fault], jobs: list[dict[str, Any]], options: ReliabilityOptions) -> list[str]:
    notes = []
    together = sum(later.at - fault.at <= _SIMULTANEOUS_S for fault, later in itertools.pairwise(faults))
    if together >= max(3, len(faults) / 10):
        notes.append(
            f"{together:,} failures began within a minute of another node's. The intervals assume that failures are "
            "independent, so they are too narrow."
        )
    if not options.peak_flops and any(job["flops_per_gpu_s"] for job in jobs):
        notes.append("Some jobs report their FLOPs. For their MFU, give one GPU's peak, like --peak-flops 989T.")
    if impossible := sum((job["mfu"] or 0) > 1 for job in jobs):
        notes.append(
            f"Left out of the overall MFU, as over 100%: {impossible:,} jobs. Check --peak-flops and their FLOPs."
        )
    return notes
