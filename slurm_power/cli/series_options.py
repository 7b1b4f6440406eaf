"""The options, the reading of power series and the printing that `headroom`, `calibrate` and `simulate` share."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import tzinfo
from pathlib import Path
from typing import Any, NamedTuple

import click

from slurm_power.cli.options import Parsed, json_option, noheader_option, parsable_option
from slurm_power.cli.output import Table, showing_progress
from slurm_power.inputs.dates import parse_zone
from slurm_power.inputs.series.read import SeriesOptions, read_recording
from slurm_power.inputs.series.series import Recording
from slurm_power.text import printable, quoted
from slurm_power.units import parse_power_w


def ranged(name: str, parse: Callable[[str], float], low: float, high: float, shown: str) -> Parsed[float]:
    """An option's type, which refuses values outside the range that `shown` gives in words."""

    def checked(text: str) -> float:
        if not low <= (value := parse(text)) <= high:
            raise ValueError(f"{quoted(text)} is out of range; give {shown}")
        return value

    return Parsed(name, checked)


FILE = click.Path(path_type=Path, dir_okay=False, allow_dash=True)
ZONE = Parsed("zone", parse_zone)
POWER = ranged("power", parse_power_w, 1, 1e10, "1W to 10000MW")
timezone_option = click.option(
    "--timezone", "zone", type=ZONE, help="Of dates that name none, like Europe/Berlin or UTC. Default: this host's."
)
dates_option = click.option(
    "--dates", type=click.Choice(["dmy", "mdy"], case_sensitive=False), help="The order in dates like 03/04/2026."
)


def read_series(
    path: Path, zone: tzinfo | None, dates: str | None, known_names: Collection[str] = (), *, wants_total: bool = False
) -> Recording:
    is_day_first = None if dates is None else dates == "dmy"
    options = SeriesOptions(zone=zone, is_day_first=is_day_first, known_names=known_names, wants_total=wants_total)
    with showing_progress(f"reading {printable(str(path))}") as progress:
        return read_recording(path, options, progress)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(f"note: {printable(note)}", err=True)


class Output(NamedTuple):
    as_json: bool
    noheader: bool
    parsable: bool

    @property
    def is_for_people(self) -> bool:
        return not (self.noheader or self.parsable)

    def echo(self, text: str, *, err: bool = False) -> None:
        """Prints what stands around a table, unless a program is to read that."""
        if self.is_for_people:
            click.echo(text, err=err)

    def print_table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        Table(header, noheader=self.noheader, parsable=self.parsable).print(rows)

    def print_formatted(self, columns: Mapping[str, str], rows: Iterable[Mapping[str, Any]]) -> None:
        """`columns` has each heading with the format of its cells."""
        self.print_table(list(columns), ([cell.format_map(row) for cell in columns.values()] for row in rows))


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --json, --noheader and --parsable2, which the command gets as `output`."""

    @functools.wraps(command)
    def with_output(as_json: bool, noheader: bool, parsable: bool, **options: Any) -> None:
        command(output=Output(as_json, noheader, parsable), **options)

    return json_option(noheader_option(parsable_option(with_output)))
