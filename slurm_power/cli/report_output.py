"""Prints a report in the form that was asked for: an overview, one table, CSV, JSON or a page."""

import csv
import importlib
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click

from slurm_power.cli.output import Table, print_json
from slurm_power.errors import SlurmPowerError
from slurm_power.reports.layout import Layout, Row, Section, grouped
from slurm_power.text import printable
from slurm_power.units import format_instant

# Where the semicolon is the separator, a spreadsheet begins a new cell there, whatever the quotes.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_INSTANTS = ("started_at", "since", "until")

_OVERVIEW_ROWS = 10


def _csv_cell(key: str, value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and key in _INSTANTS:
        return format_instant(value)
    return f"{value:.12g}" if isinstance(value, float) else value


def _write_csv(file: IO[str], keys: Sequence[str], rows: Iterable[Row], *, noheader: bool = False) -> None:
    """The JSON's keys and raw numbers. An unknown value is an empty cell."""
    writer = csv.writer(file, lineterminator="\n")
    if not noheader:
        writer.writerow(keys)
    writer.writerows([_csv_cell(key, row[key]) for key in keys] for row in rows)


@dataclass(frozen=True, kw_only=True)
class ReportOutput:
    by: str | None
    limit: int | None
    as_json: bool
    as_csv: bool
    html: Path | None
    noheader: bool
    parsable: bool

    def check(self) -> None:
        """Call this before the work, so that nobody waits for a refusal."""
        wanted = {"--json": self.as_json, "--csv": self.as_csv, "-P": self.parsable, "--html -": str(self.html) == "-"}
        if len(given := [name for name, is_given in wanted.items() if is_given]) > 1:
            raise click.UsageError(f"{given[0]} and {given[1]} both print the report; choose one")
        if self.html and not self.html.parent.is_dir():
            raise SlurmPowerError(f"cannot write {self.html}, since there is no folder {self.html.parent}; make it")
        if self.html:
            importlib.import_module("matplotlib")  # `main` words the error where it is missing.

    def check_not_overwriting(self, source: Path | str | None) -> None:
        if self.html and source and self.html.is_file() and Path(source).is_file() and self.html.samefile(source):
            raise click.UsageError(f"--html would overwrite {self.html}, which the report reads; name another file")

    def show(self, report: dict[str, Any], lay_out: Callable[[dict[str, Any]], Layout], default_table: str) -> None:
        layout = lay_out(report)
        if self.html:
            from slurm_power.reports.page import render

            if str(self.html) == "-":
                sys.stdout.buffer.write(render(layout, self.limit).encode())
                return
            self.html.write_text(render(layout, self.limit), encoding="utf-8")
            click.echo(f"slurm-power: wrote {printable(str(self.html))}", err=True)
        if self.as_json:
            print_json(report | {"jobs": report["jobs"][: self.limit]})
        elif self.by or self.as_csv or self.parsable or self.noheader:
            self._one_table(report, layout, self.by or default_table)
        elif not self.html:
            _overview(layout, self.limit)

    def _one_table(self, report: dict[str, Any], layout: Layout, name: str) -> None:
        section = next((section for section in layout.sections if section.name == name), None)
        stdout = click.open_file("-", "w")  # It writes UTF-8 where the locale is plain ASCII.
        table_options = {"noheader": self.noheader, "parsable": self.parsable}
        if section is None:
            row = _summary(report)
            if self.as_csv:
                _write_csv(stdout, list(row), [row], noheader=self.noheader)
            else:
                Table(("KEY", "VALUE"), **table_options).print(row.items())
        elif self.as_csv:
            keys = list(section.rows[0]) if section.rows else [column.key for column in section.columns]
            _write_csv(stdout, keys, section.rows[: self.limit], noheader=self.noheader)
        else:
            cells = ([column.cell(row) for column in section.columns] for row in section.rows[: self.limit])
            Table([column.heading for column in section.columns], **table_options).print(cells)
        notes = [*section.text, *layout.notes] if section else layout.notes
        for note in notes:
            _paragraph(note, err=True)


def _summary(report: dict[str, Any]) -> dict[str, Any]:
    """The report's single values, flattened into one row."""
    row: dict[str, Any] = {}
    for key, value in report.items():
        if isinstance(value, dict):
            row |= {f"{key}.{name}": inner for name, inner in value.items()}
        elif not isinstance(value, list):
            row[key] = value
    return row


def _paragraph(text: str, *, err: bool = False) -> None:
    width = min(shutil.get_terminal_size((120, 24)).columns, 120)
    click.echo(textwrap.fill(printable(text), width, break_long_words=False, break_on_hyphens=False), err=err)


def _overview(layout: Layout, limit: int | None) -> None:
    _paragraph(f"{layout.title}. {layout.scope}.")
    click.echo()
    figures = [(figure.label, grouped(figure.value), grouped(figure.detail)) for figure in layout.figures]
    Table(("", "", ""), noheader=True).print(figures)
    for section in layout.sections:
        if section.rows:
            _section(section, limit or max(_OVERVIEW_ROWS, section.urgent_rows))
    if layout.notes:
        click.echo()
    for note in layout.notes:
        _paragraph(note)


def _section(section: Section, limit: int) -> None:
    click.echo()
    click.secho(section.title, bold=True)
    for text in section.text:
        _paragraph(text)
    columns = section.filled_columns()
    Table([column.heading for column in columns]).print([c.cell(row) for c in columns] for row in section.rows[:limit])
    if len(section.rows) > limit:
        click.echo(f"... and {len(section.rows) - limit:,} more: --by {section.name}")
