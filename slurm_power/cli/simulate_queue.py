"""`slurm-power simulate queue`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import click
from click.core import ParameterSource

from slurm_power.cli.options import Parsed
from slurm_power.cli.output import print_json, showing_progress
from slurm_power.cli.series_options import Output, output_options, print_notes
from slurm_power.inputs.jobs.read import read_trace
from slurm_power.inputs.jobs.trace import JobTrace
from slurm_power.prioritizer.policies import POLICIES
from slurm_power.sim.pictures import check_can_draw
from slurm_power.sim.queue import plot, workload
from slurm_power.sim.queue.compare import STARVED_S, Comparison, QueueMetrics, compare
from slurm_power.sim.queue.replay import SchedulerRules
from slurm_power.sim.queue.workload import ClusterShape
from slurm_power.text import printable, quoted
from slurm_power.units import format_duration, parse_duration_s

_MAX_GENERATED = 5_000_000
_ONLY_GENERATED = ("seed", "seeds", "jobs", "load")


def _policies(text: str) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in text.split(",")]
    for name in names:
        if name not in (*POLICIES, "all"):
            raise ValueError(f"{quoted(name)} is not a policy; choose from {', '.join(POLICIES)}, or all")
    return list(POLICIES) if "all" in names else names


def _overhead_s(text: str) -> float:
    if (seconds := parse_duration_s(text)) > 3600:
        raise ValueError(f"{quoted(text)} is out of range; give up to 1h")
    return seconds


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


@click.command()
@click.argument("trace_path", metavar="[TRACE]", type=click.Path(path_type=Path, allow_dash=True), required=False)
@click.option("--nodes", type=click.IntRange(1, 1_000_000), help="The cluster's. Default without a trace: 8.")
@click.option("--gpus-per-node", type=click.IntRange(1, 1024), default=8, show_default=True, help="1 makes one pool.")
@click.option("--policy", "policies", type=Parsed("names", _policies), multiple=True, help="A list. Default: all.")
@click.option("-p", "--partition", "pools", metavar="NAMES", multiple=True, help="Replay only these partitions' jobs.")
@click.option("--overhead", "overhead_s", type=Parsed("duration", _overhead_s), help="Added to each job, like 30s.")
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
@click.option("--plot", "plot_path", type=click.Path(path_type=Path, dir_okay=False), help="A .png, .svg or .pdf file.")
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
        _print(result.policies, title, output)
    for skipped in result.skipped:
        click.echo(f"skipped: {skipped.count:,} rows {skipped.reason} ({skipped.first})", err=True)
    print_notes(result.notes)
    if plot_path:
        plot.draw(result, title, plot_path)


def _title(traces: Sequence[JobTrace], shape: ClusterShape, result: Comparison, seed: int) -> str:
    source = printable(traces[0].source)
    if traces[0].layout == "generated":
        source += f", seed {seed}" if len(traces) == 1 else f", the mean of {len(traces)} seeds"
    cluster = f"{shape.nodes:,} nodes of {shape.gpus_per_node}" if shape.gpus_per_node > 1 else f"{shape.gpus:,}"
    load = "" if result.load is None else f", load {result.load:.2f}"
    return f"{source}: {result.policies[0]['jobs']:,} jobs on {cluster} GPUs{load}"


def _print(rows: Sequence[QueueMetrics], title: str, output: Output) -> None:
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
