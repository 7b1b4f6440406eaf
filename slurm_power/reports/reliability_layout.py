"""Lays the reliability report out as sentences, tables and charts. No I/O."""

from collections.abc import Iterator

from slurm_power.reports.failure_statistics import FALSE_DISCOVERY_RATE
from slurm_power.reports.layout import (
    Bars,
    Chart,
    Column,
    Curve,
    KeyFigure,
    Layout,
    Row,
    Section,
    hours,
    number,
    percent,
    period,
    span,
    step_labels,
)
from slurm_power.reports.model import DAY_S
from slurm_power.text import counted

_STAGES = {"detection": "the watchdog saw it", "restart": "the job ran again", "repair": "the node was back in service"}
_SHARE = (Column("FAILURES", "failures", str), Column("SHARE", "share", percent, has_bar=True))
_COST = (
    Column("NODES", "nodes", str),
    Column("RUNS_ENDED", "runs_interrupted", str),
    Column("NODE_HOURS_OUT", "node_out_s", hours),
)


def reliability_layout(report: Row) -> Layout:
    parts = [report["source"]]
    if report["since"] is not None:
        parts.append(period(report))
    if report["fleet"]:
        parts.append(f"{counted(report['fleet'], 'node')} for {span(report['days'] * DAY_S)}")
    sections = (_failures, _sizes, _categories, _causes, _nodes, _recovery, _endings, _jobs)
    return Layout(
        title="Reliability",
        scope="From " + "; ".join(parts),
        figures=list(_key_figures(report)),
        sections=[section(report) for section in sections],
        notes=report["notes"],
    )


def _days(days: float) -> str:
    return f"{number(days)} days" if days >= 1 else span(days * DAY_S)


def _mean_time(label: str, row: Row, name: str, basis: str) -> KeyFigure:
    mean, low, high = (row[f"{name}{bound}_days"] for bound in ("", "_low", "_high"))
    if mean and low:
        return KeyFigure(label, _days(mean), f"95% interval {_days(low)} to {_days(high)}; {basis}")
    if low:
        return KeyFigure(label, f"over {_days(low)}", f"the low end of its 95% interval; {basis}")
    return KeyFigure(label, _days(mean) if mean else "unknown", "" if mean else "no time is on record")


def _key_figures(report: Row) -> Iterator[KeyFigure]:
    rate, mttf = report["failures_per_1000_node_days"], report["mttf"]
    if mttf is None:
        yield _mean_time("Node MTBF", report, "node_mtbf", "")
        return
    yield KeyFigure("Failures", f"{report['failures']:,}", f"{number(rate)} per 1,000 node-days" if rate else "")
    basis = f"{number(report['node_days'])} node-days"
    if report["fleet"] is None:
        basis += " under jobs"
    yield _mean_time("Node MTBF", report, "node_mtbf", basis)
    if mttf["basis"] == "jobs":
        basis = f"{counted(mttf['failures'], 'interruption')} in {number(mttf['node_days'])} node-days under jobs"
        basis += f", {mttf['censored_runs']:,} of {counted(mttf['runs'], 'run')} censored"
    else:
        basis = f"{counted(mttf['failures'], 'outage')} in {number(mttf['node_days'])} node-days in service"
    yield _mean_time("Node MTTF", mttf, "node_mttf", basis)
    if report["down_share"] is not None:
        yield KeyFigure("Nodes out", percent(report["down_share"]), "of the fleet's time")
    if report["ettr"] is not None:
        measured = f"measured for {report['jobs_measured']:,} of {counted(len(report['jobs']), 'job')}"
        yield KeyFigure("ETTR", percent(report["ettr"]), f"{hours(report['wasted_gpu_s'])} GPU-hours lost; {measured}")
    if report["mfu"] is not None:
        peak = number(report["assumptions"]["peak_flops_per_gpu_s"] / 1e12)
        yield KeyFigure("MFU", percent(report["mfu"]), f"of {peak} TFLOP/s a GPU, in the jobs that report FLOPs")


def _failures(report: Row) -> Section:
    if not report["failures"]:
        return Section(title="Failures over time")
    series = {"failures": [row["failures"] for row in report["timeline"]]}
    chart = Bars(f"Failures per {report['timeline_step']}", step_labels(report), series, is_wide=True)
    return Section(title="Failures over time", charts=[chart])


def _describe_assumptions(report: Row) -> str:
    assumed = report["assumptions"]
    return (
        f"a checkpoint every {span(assumed['checkpoint_interval_s'])} that blocks for {span(assumed['save_s'])}, "
        f"and {span(assumed['restart_s'])} to restart"
    )


def _size_charts(rows: list[Row]) -> list[Chart]:
    rows = [row for row in rows if row["mttf_s"]]
    if len(rows) < 2:
        return []
    gpus = [row["gpus"] for row in rows]

    def band(low: str, high: str) -> list[tuple[float, float]]:
        return [(row[low], row[high]) for row in rows] if rows[0][high] is not None else []

    mttf = {"MTTF": [row["mttf_s"] for row in rows]}
    ettr = {"as assumed": [row["ettr"] for row in rows]}
    if rows[0]["ettr_at_best"] is not None:
        ettr["at best"] = [row["ettr_at_best"] for row in rows]
    return [
        Curve("A job's MTTF", "GPUs", gpus, mttf, band("mttf_low_s", "mttf_high_s"), y_scale="time"),
        Curve("Its ETTR", "GPUs", gpus, ettr, band("ettr_low", "ettr_high")),
    ]


def _sizes(report: Row) -> Section:
    rows = [row for row in report["projections"] if row["mttf_s"] or row["mttf_low_s"]]
    gpus = counted(report["assumptions"]["gpus_per_node"], "GPU")
    text = (
        f"For a long job that stops when any of its nodes fails. Assumed: {gpus} to a node, "
        f"independent failures, no wait in the queue, {_describe_assumptions(report)}."
    )
    columns = (
        Column("GPUS", "gpus", str),
        Column("NODES", "nodes", str),
        Column("MTTF", "mttf_s", span),
        Column("95%_LOW", "mttf_low_s", span),
        Column("95%_HIGH", "mttf_high_s", span),
        Column("ETTR", "ettr", percent),
        Column("ETTR_LOW", "ettr_low", percent),
        Column("BEST_INTERVAL", "best_interval_s", span),
        Column("ETTR_AT_BEST", "ettr_at_best", percent),
    )
    return Section(
        name="size",
        title="Projected to a job's size",
        text=[text] if rows else [],
        columns=columns,
        rows=rows,
        charts=_size_charts(rows),
    )


def _categories(report: Row) -> Section:
    columns = (*_SHARE, *_COST, Column("CATEGORY", "category"))
    return Section(name="category", title="Categories", columns=columns, rows=report["categories"])


def _causes(report: Row) -> Section:
    columns = (*_SHARE, *_COST, Column("CAUSE", "cause"))
    return Section(name="cause", title="Causes", columns=columns, rows=report["causes"])


def _nodes(report: Row) -> Section:
    columns = (
        Column("NODE", "node"),
        Column("FAILURES", "failures", str, has_bar=True),
        Column("EXPECTED", "expected", number),
        Column("DAYS", "exposure_days", number),
        Column("Q_VALUE", "q_value", "{:.2g}".format),
        Column("LEMON", "is_lemon", lambda is_lemon: "yes" if is_lemon else "no"),
        Column("MAIN_CAUSE", "main_cause"),
    )
    title = "Nodes that failed, lemons first"
    if not report["nodes"]:
        return Section(name="node", title=title, columns=columns)
    lemons, rows = len(report["lemons"]), report["failures_per_node"]
    text = (
        f"{lemons or 'None'} of {counted(report['nodes_tested'], 'node')} failed more often than chance explains, "
        f"given each one's time at risk. The test allows {FALSE_DISCOVERY_RATE:.0%} of its finds to be false."
    )
    labels = [f"{row['failures']}" for row in rows[:-1]] + [f"{rows[-1]['failures']}+"]
    series = {"seen": [row["nodes"] for row in rows], "by chance": [row["by_chance"] for row in rows]}
    chart = Bars("Nodes, by how often they failed", labels, series, is_wide=True)
    return Section(
        name="node",
        title=title,
        text=[text],
        columns=columns,
        rows=report["nodes"],
        charts=[chart],
        urgent_rows=lemons,
    )


def _recovery(report: Row) -> Section:
    rows, points = report["recovery"], [point for point in report["repair_curve"] if point["after_s"] >= 1]
    columns = (
        Column("STAGE", "stage"),
        Column("COUNT", "count", str),
        Column("UNFINISHED", "unfinished", str),
        Column("MEDIAN", "median_s", span),
        Column("P90", "p90_s", span),
        Column("LONGEST", "max_s", span),
    )
    ends = "; ".join(f"{_STAGES[row['stage']]} ({row['stage']})" for row in rows)
    after_s, shares = [point["after_s"] for point in points], {"still out": [point["share_out"] for point in points]}
    chart = Curve("Failed nodes that are still out", "after the fault", after_s, shares, is_steps=True, is_wide=True)
    return Section(
        name="recovery",
        title="Recovery times",
        text=[f"From the fault until {ends}."] if rows else [],
        columns=columns,
        rows=rows,
        charts=[chart] if len(points) > 2 else [],
    )


def _endings(report: Row) -> Section:
    rows = report["endings"]
    return Section(
        name="ending",
        title="How runs ended",
        text=["Only node_fault counts against the hardware."] if rows else [],
        columns=(Column("RUNS", "runs", str), _SHARE[1], Column("ENDING", "ending")),
        rows=rows,
    )


def _jobs(report: Row) -> Section:
    columns = (
        Column("JOB", "job_id"),
        Column("USER", "user"),
        Column("GPUS", "gpus", str),
        Column("RUNS", "attempts", str),
        Column("FAULTS", "interruptions", str),
        Column("WALL", "wall_s", span),
        Column("GPU_HOURS_LOST", "wasted_gpu_s", hours, has_bar=True),
        Column("ETTR", "ettr", percent),
        Column("BASIS", "basis"),
        Column("MFU", "mfu", percent),
    )
    text = []
    if report["ettr"] is not None:
        losses = {"startup": "went on starting", "blocked": "on saving", "lost": "on work done again"}
        losses["queued"] = "on waiting to restart"
        shares = ", ".join(f"{percent(report[f'{key}_share'])} {loss}" for key, loss in losses.items())
        text.append(f"Of the jobs' time, {shares}.")
    if any(job["basis"] != "measured" for job in report["jobs"]):
        text.append(f"Assumed where `slurm-power run` has not measured a job: {_describe_assumptions(report)}.")
    return Section(name="job", title="Jobs, by time lost", text=text, columns=columns, rows=report["jobs"])
