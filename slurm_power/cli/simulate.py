"""`slurm-power simulate`."""

import sys
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import Parsed, given_config
from slurm_power.cli.output import print_json
from slurm_power.cli.series_options import FILE, Output, output_options, print_notes
from slurm_power.cli.simulate_queue import queue
from slurm_power.config.load import load_config
from slurm_power.curves.measured import MEASURED
from slurm_power.curves.mix import find_curves
from slurm_power.dimmer.allocate.marginal_throughput import as_curve
from slurm_power.job.smoother.pacing import parse_floor
from slurm_power.sim.pictures import check_can_draw
from slurm_power.sim.power import plot, twin
from slurm_power.sim.power.breakers import AVERAGE_S
from slurm_power.sim.power.hall import Hall, example_config
from slurm_power.sim.power.jobs import training_load
from slurm_power.sim.power.summary import TREND_S, summarize
from slurm_power.sim.power.trace import read_load_trace
from slurm_power.text import quoted
from slurm_power.units import Amount, format_duration, parse_duration_s

_FILE = click.Path(path_type=Path, dir_okay=False)
_STRATEGIES = {"STRATEGY": "{name}", "OF_OPTIMUM": "{share_of_optimum:.1%}", "TRIPS": "{breaker_trips}"}
_STRATEGIES |= {"LONGEST_OVERLOAD": "{longest_overload_s}s", "PEAK_LOAD": "{peak_share_of_budget:.0%}"}


def _duration_s(text: str) -> int:
    if not 60 <= (seconds := parse_duration_s(text)) <= 6 * 3600:
        raise ValueError(f"{quoted(text)} is out of range; give 1m to 6h")
    return round(seconds)


@click.group(commands=[queue])
def simulate() -> None:
    """Try the suite's decisions on a model. It needs no Slurm and no GPU."""


@simulate.command()
@click.option("--seed", type=click.IntRange(0, 2**32), default=1, show_default=True, help="Chooses jobs and noise.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="Run this many seeds, from --seed up.")
@click.option("--duration", "duration_s", type=Parsed("duration", _duration_s), help="Of each seed. Default: 30m.")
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
    duration_s: int | None,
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
    known_curves, duration_s = known_curves or bool(site.dimmer.curve), duration_s or twin.DURATION_S
    with click.progressbar(range(seed, seed + seeds), file=sys.stderr, hidden=not sys.stderr.isatty()) as numbers:
        runs = [twin.simulate(hall, n, duration_s, workloads, load, floors, known_curves=known_curves) for n in numbers]
    summary = summarize(hall, runs)
    if output.as_json:
        print_json(summary)
    else:
        _print(summary, output)
        _print_smoother(summary["smoother"], output)
    if plot_path:
        plot.draw(runs[0], _describe(summarize(hall, runs[:1])), plot_path)


def _describe(summary: dict[str, Any]) -> str:
    first, *others = summary["seeds"]
    seeds = f"seeds {first} to {others[-1]}" if others else f"seed {first}"
    return (
        f"{summary['gpus']:,} GPUs under {summary['devices']:,} power devices, "
        f"{format_duration(summary['duration_s'])}, {seeds}, {summary['jobs']:,} jobs"
    )


def _print(summary: dict[str, Any], output: Output) -> None:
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
