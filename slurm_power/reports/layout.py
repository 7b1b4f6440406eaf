"""Lays each report's JSON out as key figures, tables and charts, the same for a terminal and for a page. No I/O."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from slurm_power.reports.failure_statistics import FALSE_DISCOVERY_RATE
from slurm_power.reports.model import DAY_S
from slurm_power.text import counted
from slurm_power.units import format_instant

Row = Mapping[str, Any]
KeyFigure = tuple[str, str, str]  # a label, a value and a remark
_J_PER_KWH = 3.6e6


def number(value: float) -> str:
    """Three or four figures, so that nothing small looks like zero."""
    if value >= 10:
        return f"{value:.0f}" if value >= 1000 else f"{value:.1f}"
    return f"{value:.3g}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def span(seconds: float) -> str:
    for unit, unit_s, from_s in (("d", DAY_S, 2 * DAY_S), ("h", 3600, 3600), ("m", 60, 120)):
        if seconds >= from_s:
            return number(seconds / unit_s).removesuffix(".0") + unit
    return f"{round(seconds, 1):g}s"


def hours(seconds: float) -> str:
    return number(seconds / 3600)


# By JSON key, for every table. Any other heading is its key, and any other value is shown as it is.
_HEADINGS = {
    "job_id": "JOB",
    "gpu_s": "GPU_HOURS",
    "energy_j": "KWH",
    "node_out_s": "NODE_HOURS_OUT",
    "wasted_gpu_s": "GPU_HOURS_LOST",
}
_FORMATS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("gpu_s", "node_out_s", "wasted_gpu_s"), hours),
    **dict.fromkeys(("dimmed_s", "wall_s", "median_s", "p90_s", "max_s"), span),
    **dict.fromkeys(("mttf_s", "mttf_low_s", "mttf_high_s", "best_interval_s"), span),
    **dict.fromkeys(("share", "dimmed_share", "ettr", "ettr_low", "ettr_at_best", "mfu"), percent),
    **dict.fromkeys(("expected", "exposure_days", "q_value"), number),
    "mean_gpu_w": "{:.0f}".format,
    "is_lemon": lambda is_lemon: "yes" if is_lemon else "no",
}


def _cell(row: Row, key: str) -> str:
    if row[key] is None:
        return "-"
    if key != "energy_j":
        return _FORMATS.get(key, str)(row[key])
    kwh = number(row[key] / _J_PER_KWH)
    if row["unmetered_gpu_s"]:
        return f">{kwh}"
    return f"~{kwh}" if row["energy_is_estimate"] else kwh


class Chart(NamedTuple):
    """Bars stand over labels, `time` and `share` are lines over job sizes, and `steps` is a share over seconds."""

    title: str
    x: Sequence[Any]
    series: Mapping[str, Sequence[Any]]  # None is unknown
    kind: Literal["bars", "time", "share", "steps"] = "bars"
    band: Sequence[tuple[float, float]] = ()  # the confidence interval of the first series


class Section(NamedTuple):
    title: str
    rows: Sequence[Row] = ()
    keys: Sequence[str] = ()  # of the table's columns
    text: str = ""
    charts: Sequence[Chart] = ()

    def table(self, limit: int | None, *, keeps_empty_columns: bool = False) -> tuple[list[str], list[list[str]]]:
        """The headings, which have no spaces for the sake of awk, and the cells of the first rows."""
        keys = [key for key in self.keys if keeps_empty_columns or any(row[key] is not None for row in self.rows)]
        headings = [_HEADINGS.get(key, key.removesuffix("_s").upper()) for key in keys]
        return headings, [[_cell(row, key) for key in keys] for row in self.rows[:limit]]


@dataclass(frozen=True)
class Layout:
    title: str
    scope: str
    figures: Sequence[KeyFigure]
    sections: Mapping[str, Section]  # by the name that --by takes
    notes: Sequence[str]


def _scope(report: Row) -> str:
    if report["since"] is None:
        return f"From {report['source']}"
    return f"From {report['source']}; {format_instant(report['since'])} to {format_instant(report['until'])}"


def _over_time(report: Row, *units: tuple[str, str, float]) -> Section:
    """A chart for each name, key and divisor, unless it would be empty."""
    rows, step, charts = report["timeline"], report["timeline_step"], []
    if report["since"] is None:
        labels = [f"day {round(row['after_s'] / DAY_S, 1):g}" for row in rows]
    else:
        labels = [format_instant(row["at"])[slice(5, 16) if step == "hour" else slice(10)] for row in rows]
    for name, key, divisor in units:
        if any(values := [row[key] and row[key] / divisor for row in rows]):
            charts.append(Chart(f"{name} per {step}", labels, {name: values}))
    return Section("Over time", charts=charts)


def energy_layout(report: Row) -> Layout:
    energy = "unknown" if report["energy_j"] is None else f"{_cell(report, 'energy_j')} kWh"
    dimmed = f"{percent(report['dimmed_share'] or 0)} of the GPU time was below the job's own cap"
    figures = [
        ("Energy", energy, f"{report['mean_gpu_w']:.0f} W a GPU on average" if report["mean_gpu_w"] else ""),
        ("GPU time", f"{hours(report['gpu_s'])} hours", f"in {counted(report['job_count'], 'job')} that you may see"),
        ("Dimmed", f"{hours(report['dimmed_gpu_s'])} GPU-hours", dimmed),
    ]
    usage = ("gpu_s", "energy_j", "mean_gpu_w", "dimmed_s", "dimmed_share")
    sections = {
        "timeline": _over_time(report, ("kWh", "energy_j", _J_PER_KWH), ("GPU-hours dimmed", "dimmed_gpu_s", 3600)),
        "account": Section("By account", report["accounts"], ("account", "jobs", *usage)),
        "user": Section("By user", report["users"], ("user", "jobs", *usage)),
        "job": Section("By job", report["jobs"], ("job_id", "user", "account", "gpus", *usage)),
    }
    note = "This is the energy of the GPUs while jobs held them: not of idle GPUs, hosts or cooling."
    marks = "~ marks an estimate, and > a sum of which a part is unknown."
    return Layout("GPU energy", _scope(report), figures, sections, [*report["notes"], note, marks])


def reliability_layout(report: Row) -> Layout:
    scope, endings = _scope(report), "Only node_fault counts against the hardware."
    if report["fleet"]:
        scope += f"; {counted(report['fleet'], 'node')} for {span(report['days'] * DAY_S)}"
    cost = ("failures", "share", "nodes", "runs_interrupted", "node_out_s")
    sections = {
        "timeline": _over_time(report, ("Failures", "failures", 1)),
        "size": _sizes(report),
        "category": Section("Categories", report["categories"], (*cost, "category")),
        "cause": Section("Causes", report["causes"], (*cost, "cause")),
        "node": _nodes(report),
        "recovery": _recovery(report),
        "ending": Section("How runs ended", report["endings"], ("runs", "share", "ending"), endings),
        "job": _jobs(report),
    }
    return Layout("Reliability", scope, list(_reliability_figures(report)), sections, report["notes"])


def _days(days: float) -> str:
    return f"{number(days)} days" if days >= 1 else span(days * DAY_S)


def _mean_time(label: str, row: Row, name: str, basis: str) -> KeyFigure:
    mean, low, high = (row[f"{name}{bound}_days"] for bound in ("", "_low", "_high"))
    if mean and low:
        return label, _days(mean), f"95% interval {_days(low)} to {_days(high)}; {basis}"
    if low:
        return label, f"over {_days(low)}", f"the low end of its 95% interval; {basis}"
    return label, _days(mean) if mean else "unknown", "" if mean else "no time is on record"


def _reliability_figures(report: Row) -> Iterator[KeyFigure]:
    rate, mttf = report["failures_per_1000_node_days"], report["mttf"]
    yield _mean_time("Node MTBF", report, "node_mtbf", f"{number(report['node_days'] or 0)} node-days")
    if mttf is None:
        return
    yield "Failures", f"{report['failures']:,}", f"{number(rate)} per 1,000 node-days" if rate else ""
    failure, state = ("interruption", "under jobs") if mttf["basis"] == "jobs" else ("outage", "in service")
    basis = f"{counted(mttf['failures'], failure)} in {number(mttf['node_days'])} node-days {state}"
    yield _mean_time("Node MTTF", mttf, "node_mttf", basis)
    if report["down_share"] is not None:
        yield "Nodes out", percent(report["down_share"]), "of the fleet's time"
    if report["ettr"] is not None:
        measured = f"measured for {report['jobs_measured']:,} of {counted(len(report['jobs']), 'job')}"
        yield "ETTR", percent(report["ettr"]), f"{hours(report['wasted_gpu_s'])} GPU-hours lost; {measured}"
    if report["mfu"] is not None:
        peak = number(report["assumptions"]["peak_flops_per_gpu_s"] / 1e12)
        yield "MFU", percent(report["mfu"]), f"of {peak} TFLOP/s a GPU, in the jobs that report FLOPs"


def _assumptions(report: Row) -> str:
    keys = ("checkpoint_interval_s", "save_s", "restart_s")
    interval, save, restart = (span(report["assumptions"][key]) for key in keys)
    return f"a checkpoint every {interval} that blocks for {save}, and {restart} to restart"


def _series(rows: Sequence[Row], **keys: str) -> dict[str, list[Any]]:
    return {name.replace("_", " "): [r[key] for r in rows] for name, key in keys.items() if rows[0][key] is not None}


def _sizes(report: Row) -> Section:
    rows, charts = [row for row in report["projections"] if row["mttf_s"] or row["mttf_low_s"]], []
    if len(rows) > 1 and rows[0]["mttf_s"]:
        gpus, bounded = [row["gpus"] for row in rows], [row for row in rows if row["mttf_high_s"]]
        mttf, ettr = _series(rows, MTTF="mttf_s"), _series(rows, as_assumed="ettr", at_best="ettr_at_best")
        charts = [
            Chart("MTTF by GPUs", gpus, mttf, "time", [(r["mttf_low_s"], r["mttf_high_s"]) for r in bounded]),
            Chart("ETTR by GPUs", gpus, ettr, "share", [(r["ettr_low"], r["ettr_high"]) for r in bounded]),
        ]
    keys = ("mttf_s", "mttf_low_s", "mttf_high_s", "ettr", "ettr_low", "best_interval_s", "ettr_at_best")
    text = (
        "For a long job that stops when any of its nodes fails. Low and high bound the 95% interval. "
        f"Assumed: {counted(report['assumptions']['gpus_per_node'], 'GPU')} to a node, independent failures, "
        f"no wait in the queue, {_assumptions(report)}."
    )
    return Section("Projected to a job's size", rows, ("gpus", "nodes", *keys), text, charts)


def _nodes(report: Row) -> Section:
    keys, charts = ("node", "failures", "expected", "exposure_days", "q_value", "is_lemon", "main_cause"), []
    if rows := report["failures_per_node"]:
        labels = [f"{row['failures']}" for row in rows[:-1]] + [f"{rows[-1]['failures']}+"]
        charts = [Chart("Nodes, by how often they failed", labels, _series(rows, seen="nodes", by_chance="by_chance"))]
    text = (
        f"{len(report['lemons']) or 'None'} of {counted(report['nodes_tested'], 'node')} failed more often than chance "
        f"explains, given each one's time at risk. The test allows {FALSE_DISCOVERY_RATE:.0%} of its finds to be false."
    )
    return Section("Nodes that failed, lemons first", report["nodes"], keys, text, charts)


def _recovery(report: Row) -> Section:
    keys, charts = ("stage", "count", "unfinished", "median_s", "p90_s", "max_s"), []
    if len(points := [point for point in report["repair_curve"] if point["after_s"] >= 1]) > 2:
        after_s, shares = [point["after_s"] for point in points], _series(points, still_out="share_out")
        charts = [Chart("Failed nodes that are still out, by the time since the fault", after_s, shares, "steps")]
    text = "From the fault until the watchdog saw it (detection), the job ran (restart) and the node was back (repair)."
    return Section("Recovery times", report["recovery"], keys, text, charts)


def _jobs(report: Row) -> Section:
    keys = ("job_id", "user", "gpus", "attempts", "interruptions", "wall_s", "wasted_gpu_s", "ettr", "basis", "mfu")
    shares = ("startup_share", "blocked_share", "lost_share", "queued_share")
    startup, blocked, lost, queued = (percent(report[key] or 0) for key in shares)
    text = (
        f"Of the jobs' time, {startup} went on starting, {blocked} on saving, {lost} on work done again, and {queued} "
        f"on waiting to restart. Assumed where slurm-power run has not measured a job: {_assumptions(report)}."
    )
    return Section("Jobs, by time lost", report["jobs"], keys, text)
