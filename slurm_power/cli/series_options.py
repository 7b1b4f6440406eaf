"""The options and the reading of power series, which `headroom` and `calibrate` share."""

from collections.abc import Collection, Iterable
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slurm_power.cli.options import Parsed
from slurm_power.cli.output import showing_progress
from slurm_power.text import printable, quoted
from slurm_power.units import parse_power_w

if TYPE_CHECKING:
    from slurm_power.inputs.series.series import Recording


def _zone(text: str) -> tzinfo:
    from slurm_power.inputs.dates import parse_zone

    return parse_zone(text)


def _positive_w(text: str) -> float:
    if not 1 <= (watts := parse_power_w(text)) <= 1e10:
        raise ValueError(f"{quoted(text)} is out of range; give 1W to 10000MW")
    return watts


FILE = click.Path(path_type=Path, dir_okay=False, allow_dash=True)
ZONE = Parsed("zone", _zone)
POWER = Parsed("power", _positive_w)
timezone_option = click.option(
    "--timezone", "zone", type=ZONE, help="Of dates that name none, like Europe/Berlin or UTC. Default: this host's."
)
dates_option = click.option(
    "--dates", type=click.Choice(["dmy", "mdy"], case_sensitive=False), help="The order in dates like 03/04/2026."
)


def read_series(
    path: Path, zone: tzinfo | None, dates: str | None, known_names: Collection[str] = (), *, wants_total: bool = False
) -> "Recording":
    from slurm_power.inputs.series.read import SeriesOptions, read_recording

    is_day_first = None if dates is None else dates == "dmy"
    options = SeriesOptions(zone=zone, is_day_first=is_day_first, known_names=known_names, wants_total=wants_total)
    with showing_progress(f"reading {printable(str(path))}") as progress:
        return read_recording(path, options, progress)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(f"note: {printable(note)}", err=True)
