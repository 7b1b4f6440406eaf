"""`slurm-power headroom`."""

import functools
import time
from datetime import tzinfo
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import config_option, given_config, instant_type
from slurm_power.cli.output import print_json
from slurm_power.cli.series_options import (
    FILE,
    POWER,
    Output,
    dates_option,
    output_options,
    print_notes,
    read_series,
    timezone_option,
)
from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.labels import device_named
from slurm_power.planning.headroom.from_history import fetch_draws
from slurm_power.planning.headroom.from_series import draws_of, with_own_budgets
from slurm_power.planning.headroom.report import headroom_report
from slurm_power.recorder.client import ask_power
from slurm_power.text import printable
from slurm_power.units import format_duration, format_power

_USUAL_PERIOD_S = 7 * 86_400


@click.command()
@click.argument("device", required=False)
@click.option("--csv", "path", type=FILE, help="Read devices' or nodes' watts from this file, not from the history.")
@click.option("--budget", "budget_w", type=POWER, help="In place of a config: that of each series in --csv.")
@click.option("-S", "--starttime", "since", type=instant_type, help="Default: a week before -E, or all of --csv.")
@click.option("-E", "--endtime", "until", type=instant_type, help="Default: now.")
@click.option("--moves", type=click.IntRange(0, 50), default=5, show_default=True, help="The most moves to suggest.")
@timezone_option
@dates_option
@output_options
@config_option
def headroom(
    device: str | None,
    path: Path | None,
    budget_w: float | None,
    since: float | None,
    until: float | None,
    moves: int,
    zone: tzinfo | None,
    dates: str | None,
    output: Output,
) -> None:
    """Show each power device's draw and stranded power, and rack moves that would free some.

    With DEVICE, only it and those below it.
    """
    if not path and (budget_w or zone or dates):
        raise click.UsageError("--budget, --timezone and --dates describe a file; give it with --csv")
    if since is not None and until is not None and since >= until:
        raise click.UsageError("-S is not before -E; swap them")
    recording = None
    if path and budget_w:
        recording, config = with_own_budgets(read_series(path, zone, dates), budget_w)
    else:
        if not (config := load_config(given_config())).device:
            raise SlurmPowerError("the config has no [[device]]; describe the power tree, or give --csv and --budget")
        recording = read_series(path, zone, dates, {*config.tree.devices, *config.tree.hardware}) if path else None
    only = device_named(config.tree, device) if device else None
    if recording:
        draws = draws_of(recording, config.tree, since, until)
    else:
        until = time.time() if until is None else until
        since = until - _USUAL_PERIOD_S if since is None else since
        draws = fetch_draws(functools.partial(ask_power, config), config.tree, since, until)
    report = headroom_report(config, draws, moves if output.as_json or output.is_for_people else 0, only)
    if output.as_json:
        print_json(report)
        return
    print_notes(report["notes"])
    header = ("DEVICE", "BUDGET", "P70", "PEAK", "LOAD", "HEADROOM", "STRANDED", "SOURCE", "BINDS")
    output.print_table(header, (_device_cells(row, "" if output.parsable else "  ") for row in report["devices"]))
    output.echo(_site(report))
    if report["moves"]:
        click.echo("\nMoves, in this order:")
        header = ("RACK", "FROM", "TO", "FREES", "LOAD", "TARGET_LOAD", "GROWTH", "STRANDED", "RELIEVES")
        output.print_table(header, map(_move_cells, report["moves"]))


def _kw(watts: float | None) -> str | None:
    return None if watts is None else f"{watts / 1000:z.1f}kW"


def _device_cells(row: dict[str, Any], indent: str) -> list[str | None]:
    source = {row["minutes"]: "estimate", 0: "meter"}.get(row["estimated_minutes"], "mixed") if row["minutes"] else None
    load = None if row["load"] is None else f"{row['load']:.0%}"
    draws = [_kw(row[key]) for key in ("budget_w", "p70_w", "peak_w")]
    room = [_kw(row[key]) for key in ("headroom_w", "stranded_w")]
    return [indent * row["depth"] + row["device"], *draws, load, *room, source, row["binds"]]


def _move_cells(move: dict[str, Any]) -> list[str | None]:
    devices = [",".join(move[key]) for key in ("racks", "from_devices", "to_devices")]
    loads = f"{move['load_before']:.0%}->{move['load_after']:.0%}", f"{move['target_load']:.0%}"
    return [
        *devices,
        _kw(move["freed_w"]),
        *loads,
        f"{move['growth']:+z.1%}",
        _kw(move["stranded_w"]),
        move["relieves"],
    ]


def _site(report: dict[str, Any]) -> str:
    site = report["site"]
    outlook = f"is full once all load grows by {site['growth']:.1%}"
    if site["growth"] < 0:
        outlook = f"passes its limit, unless all load falls by {-site['growth']:.1%}"
    return (
        f"\nOver {format_duration(60 * report['minutes'])}, {printable(site['binds'])} binds: it {outlook}. "
        f"That strands {format_power(site['stranded_w'])} of {format_power(site['budget_w'])} "
        f"({site['stranded_w'] / max(1, site['budget_w']):.1%})."
    )
