"""`slurm-power simulate power` and `slurm-power simulate queue`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import click
from click.core import ParameterSource

from slurm_power.cli.options import Parsed, given_config
from slurm_power.cli.output import print_json, showing_progress
from slurm_power.cli.series_options import FILE, Output, output_options, print_notes, ranged
from slurm_power.config.load import load_config
from slurm_power.curves.measured import MEASURED
from slurm_power.curves.mix import find_curves
from slurm_power.dimmer.curve_tables import as_curve
from slurm_power.inputs.jobs.read import read_trace
from slurm_power.inputs.jobs.trace import JobTrace
from slurm_power.job.smoother.core import parse_floor
from slurm_power.prioritizer.policies import POLICIES
from slurm_power.sim.pictures import check_can_draw
from slurm_power.sim.power import results as power_plot
from slurm_power.sim.power import twin
from slurm_power.sim.power.hall import Hall, example_config, training_load
from slurm_power.sim.power.hardware import AVERAGE_S
from slurm_power.sim.power.results import TREND_S, summarize
from slurm_power.sim.power.trace import read_load_trace
from slurm_power.sim.queue import results as queue_plot
from slurm_power.sim.queue import workload
from slurm_power.sim.queue.replay import SchedulerRules
from slurm_power.sim.queue.results import STARVED_S, Comparison, QueueMetrics, compare
from slurm_power.sim.queue.workload import ClusterShape
from slurm_power.text import printable, quoted
from slurm_power.units import Amount, format_duration, parse_duration_s

_FILE = click.Path(path_type=Path, dir_okay=False)
_DURATION = ranged("duration", parse_duration_s, 60, 6 * 3600, "1m to 6h")
_OVERHEAD = ranged("duration", parse_duration_s, 0, 3600, "up to 1h")
_MAX_GENERATED = 5_000_000
_ONLY_GENERATED = ("seed", "seeds", "jobs", "load")
_STRATEGIES = {"STRATEGY": "{name}", "OF_OPTIMUM": "{share_of_optimum:.1%}", "TRIPS": "{breaker_trips}"}
_STRATEGIES |= {"LONGEST_OVERLOAD": "{longest_overload_s}s", "PEAK_LOAD": "{peak_share_of_budget:.0%}"}


@click.group()
def simulate() -> None:
    """Try the suite's decisions on a model. It needs no Slurm and no GPU."""


@simulate.command()
@click.option("--seed", type=click.IntRange(0, 2**32), default=1, show_default=True, help="Chooses jobs and noise.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="Run this many seeds, from --seed up.")
@click.option("--duration", "duration_s", type=_DURATION, help="Of each seed. Default: 30m.")
@click.option("--config", "config_path", type=_FILE, help="Run this config's power tree. Default: an example hall.")
@click.option("--trace", type=FILE, help="A CSV file of time and watts: the shape of every job's load.")
@click.option("--curve", "curves", metavar="CURVE", multiple=True, help="A curve's file or built-in name; repeatable.")
@click.option("--known-curves", is_flag=True, help="Also show dimmerd with every job's curve in its config.")
@click.option(
    "--smoother",
    "floors",
    type=Parsed("floor", parse_floor),
    multiple=True,
    help="Also show the power smoother with this floor, like 80% or 500W; repeatable.",
)
@click.option("--plot", "plot_path", type=_FILE, help="Draw the first seed into a .png, .svg or .pdf file.")
@output_options
def power(
    seed: int,
    seeds: int,
    duration_s: float | None,
    config_path: Path | None,
    trace: Path | None,
    curves: tuple[str, ...],
    known_curves: bool,
    floors: tuple[Amount, ...],
    plot_path: Path | None,
    output: Output,
) -> None:
    """Compare dimmerd with other ways of capping, in a twin of a hall."""
    if plot_path:
        check_can_draw(plot_path)
    config_path = config_path or given_config()
    site = load_config(config_path) if config_path else example_config()
    hall = Hall(site, str(config_path))
    recorded = read_load_trace(trace) if trace else None
    if recorded:
        print_notes(recorded.notes)
    load = recorded.load if recorded else training_load
    given = [curve for name in curves for curve in find_curves(name)]
    workloads = given or list(map(as_curve, site.dimmer.curve)) or MEASURED
    known_curves, duration_s = known_curves or bool(site.dimmer.curve), round(duration_s or twin.DURATION_S)
    with click.progressbar(range(seed, seed + seeds), file=sys.stderr, hidden=not sys.stderr.isatty()) as numbers:
        runs = [twin.simulate(hall, n, duration_s, workloads, load, floors, known_curves=known_curves) for n in numbers]
    summary = summarize(hall, runs)
    if output.as_json:
        print_json(summary)
    else:
        _print_strategies(summary, output)
        _print_smoother(summary["smoother"], output)
    if plot_path:
        power_plot.draw(runs[0], _describe(summarize(hall, runs[:1])), plot_path)


def _describe(summary: dict[str, Any]) -> str:
    first, *others = summary["seeds"]
    seeds = f"seeds {first} to {others[-1]}" if others else f"seed {first}"
    return (
        f"{summary['gpus']:,} GPUs under {summary['devices']:,} power devices, "
        f"{format_duration(summary['duration_s'])}, {seeds}, {summary['jobs']:,} jobs"
    )


def _print_strategies(summary: dict[str, Any], output: Output) -> None:
    output.echo(f"{_describe(summary)}\n", err=True)
    output.print_formatted(_STRATEGIES, summary["strategies"])
    legend = f"Overload and peak are of a device's {AVERAGE_S} s average, against its budget."
    output.echo(f"\n{legend} Throughput is counted as if tripped breakers had held.", err=True)
    for row in summary["strategies"]:
        if row["held_node_s"]:
            held = f"{row['name']} would have kept new jobs off nodes for {row['held_node_s']:,} node-seconds"
            click.echo(f"warning: {held}; the twin started them all the same", err=True)


def _print_smoother(rows: list[dict[str, Any]], output: Output) -> None:
    note = "Add --smoother 80% to see how much swing the power smoother would remove, and for how much energy."
    if rows:
        note = f"\nSwing is the hall's distance from its {TREND_S} s average (RMS). "
        note += "Every job marks every gap, and fills none while it is dimmed."
        click.echo()
        header = ("STRATEGY", "FLOOR", "DIMMED", "SWING_BEFORE", "SWING", "REMOVED", "ENERGY", "THROUGHPUT", "TRIPS")
        output.print_table(header, map(_smoother_cells, rows))
    output.echo(note, err=True)


def _smoother_cells(row: dict[str, Any]) -> list[object]:
    floor = f"{row['floor_w']:g}W" if row["floor_w"] else f"{row['floor_share'] * 100:g}%"
    swings = [f"{row[key] / 1000:.1f}kW" for key in ("swing_without_w", "swing_w")]
    effects = f"{row['swing_removed']:z.0%}", f"{row['extra_energy']:+z.1%}", f"{row['throughput_change']:+z.1%}"
    return [row["strategy"], floor, f"{row['dimmed_share']:.0%}", *swings, *effects, row["breaker_trips"]]


def _policies(text: str) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in text.split(",")]
    for name in names:
        if name not in (*POLICIES, "all"):
            raise ValueError(f"{quoted(name)} is not a policy; choose from {', '.join(POLICIES)}, or all")
    return list(POLICIES) if "all" in names else names


def _load(text: str) -> float:
    try:
        load = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        load = 0
    if not 0.01 <= load <= 10:
        raise ValueError(f"{quoted(text)} is not a load; give 0.01 to 10, or a percentage like 90%")
    return load


def _check_usage(has_trace: bool, nodes: int | None, pools: Sequence[str], generated: int) -> None:
    context = click.get_current_context()
    given = [name for name in _ONLY_GENERATED if context.get_parameter_source(name) != ParameterSource.DEFAULT]
    if has_trace and nodes is None:
        raise click.UsageError("a trace does not tell the cluster's size; give --nodes and --gpus-per-node")
    if has_trace and set(given) - {"seed"}:
        raise click.UsageError(f"--{given[-1]} is for the generated workload; leave out it or the trace")
    if pools and not has_trace:
        raise click.UsageError("--partition chooses jobs from a trace; name one")
    if generated > _MAX_GENERATED:
        raise click.UsageError(f"--jobs times --seeds is {generated:,}; keep it within {_MAX_GENERATED:,}")


@simulate.command()
@click.argument("trace_path", metavar="[TRACE]", type=click.Path(path_type=Path, allow_dash=True), required=False)
@click.option("--nodes", type=click.IntRange(1, 1_000_000), help="The cluster's. Default without a trace: 8.")
@click.option("--gpus-per-node", type=click.IntRange(1, 1024), default=8, show_default=True, help="1 makes one pool.")
@click.option("--policy", "policies", type=Parsed("names", _policies), multiple=True, help="A list. Default: all.")
@click.option("-p", "--partition", "pools", metavar="NAMES", multiple=True, help="Replay only these partitions' jobs.")
@click.option("--overhead", "overhead_s", type=_OVERHEAD, help="Added to each job, like 30s.")
@click.option(
    "--backfill",
    type=click.Choice(("easy", "slurm", "none"), case_sensitive=False),
    default="easy",
    show_default=True,
    help="Keep room for the first waiting job; place and backfill as Slurm does (slower); or start none behind it.",
)
@click.option("--no-prediction", is_flag=True, help="Rank by time limits instead of predicted run times.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=1, show_default=True, help="Of the generated jobs.")
@click.option("--seeds", type=click.IntRange(1, 1000), default=1, help="Average this many seeds, from --seed up.")
@click.option("--jobs", type=click.IntRange(1), default=workload.JOBS, show_default=True, help="How many to generate.")
@click.option("--load", type=Parsed("share", _load), default="90%", show_default=True, help="That they ask for.")
@click.option("--plot", "plot_path", type=_FILE, help="A .png, .svg or .pdf file.")
@output_options
def queue(
    trace_path: Path | None,
    nodes: int | None,
    gpus_per_node: int,
    policies: tuple[list[str], ...],
    pools: tuple[str, ...],
    overhead_s: float | None,
    backfill: Literal["easy", "slurm", "none"],
    no_prediction: bool,
    seed: int,
    seeds: int,
    jobs: int,
    load: float,
    plot_path: Path | None,
    output: Output,
) -> None:
    """Replay a history of jobs under each queue policy.

    TRACE is sacct's parsable or JSON output, an SWF file or a CSV file, gzipped or not; - is standard input.
    With none, it generates a mix of training, inference and research jobs.
    """
    _check_usage(trace_path is not None, nodes, pools, jobs * seeds)
    if plot_path:
        check_can_draw(plot_path)
    shape = ClusterShape(nodes or workload.SHAPE.nodes, gpus_per_node)
    names = list(dict.fromkeys(name for some in policies for name in some) or POLICIES)
    if trace_path:
        with showing_progress(f"Reading {printable(trace_path.name, 40)}") as show:
            pool_names = [name.strip() for text in pools for name in text.split(",")]
            traces = [read_trace(trace_path, pools=pool_names, progress=show)]
    else:
        traces = [workload.generate(number, jobs, shape, load) for number in range(seed, seed + seeds)]
    rules = SchedulerRules(backfill=backfill, predicts=not no_prediction, overhead_s=overhead_s or 0)
    done, total = 0, len(names) * sum(map(len, traces))
    with showing_progress("Replaying") as show:

        def count(more: int) -> None:
            nonlocal done
            done += more
            show(done / total)

        result = compare(traces, shape, names, rules, count)
    title = _title(traces, shape, result, seed)
    if output.as_json:
        facts = {"trace": traces[0].source, "layout": traces[0].layout, **asdict(shape), "load": result.load}
        facts |= {"seeds": None if trace_path else list(range(seed, seed + seeds)), **asdict(rules)}
        facts |= {"skipped": list(map(asdict, result.skipped)), "notes": result.notes}
        print_json({**facts, "policies": result.policies})
    else:
        _print_policies(result.policies, title, output)
    for skipped in result.skipped:
        click.echo(f"skipped: {skipped.count:,} rows {skipped.reason} ({skipped.first})", err=True)
    print_notes(result.notes)
    if plot_path:
        queue_plot.draw(result, title, plot_path)


def _title(traces: Sequence[JobTrace], shape: ClusterShape, result: Comparison, seed: int) -> str:
    source = printable(traces[0].source)
    if traces[0].layout == "generated":
        source += f", seed {seed}" if len(traces) == 1 else f", the mean of {len(traces)} seeds"
    cluster = f"{shape.nodes:,} nodes of {shape.gpus_per_node}" if shape.gpus_per_node > 1 else f"{shape.gpus:,}"
    load = "" if result.load is None else f", load {result.load:.2f}"
    return f"{source}: {result.policies[0]['jobs']:,} jobs on {cluster} GPUs{load}"


def _print_policies(rows: Sequence[QueueMetrics], title: str, output: Output) -> None:
    def wait(seconds: float) -> str:
        return f"{seconds:.1f}" if output.parsable else format_duration(seconds).replace(" ", "")

    def cells(row: QueueMetrics) -> list[object]:
        usage = f"{row['utilization']:.1%}", f"{row['jobs_per_hour']:.1f}"
        waits = [wait(row[key]) for key in ("wait_mean_s", "wait_p99_s", "wait_max_s")]
        fairness = (
            round(row["starved"]),
            f"{row['bounded_slowdown']:.1f}",
            f"{row['fairness_variance_s2'] / 3600**2:.2f}",
        )
        return [row["name"], *usage, *waits, *fairness, f"{row['fragmentation']:.1%}"]

    output.echo(title + "\n")
    header = ("POLICY", "UTILIZATION", "JOBS/H", "WAIT_MEAN", "WAIT_P99", "WAIT_MAX", "STARVED", "SLOWDOWN")
    output.print_table((*header, "VARIANCE_H2", "FRAGMENTED"), map(cells, rows))
    if output.is_for_people:
        click.echo("\nMean wait by the job's GPUs:")
        by_size = ((row["name"], *(wait(size["wait_mean_s"]) for size in row["by_size"])) for row in rows)
        output.print_table(("POLICY", *(size["gpus"] for size in rows[0]["by_size"])), by_size)
        click.echo(f"\nA starved job waited over {STARVED_S // 60} minutes. The variance is of waits.", err=True)
