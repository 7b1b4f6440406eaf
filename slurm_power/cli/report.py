"""`slurm-power report`: its options, and its output as an overview, one table, CSV, JSON or a page."""

import csv
import functools
import importlib
import math
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from slurm_power.cli import options as shared
from slurm_power.cli.options import Parsed, given_config, instant_type
from slurm_power.cli.output import Table, print_json
from slurm_power.errors import SlurmPowerError
from slurm_power.reports.model import DAY_S, Selection
from slurm_power.text import printable, quoted
from slurm_power.units import format_instant, parse_duration_s

if TYPE_CHECKING:
    from slurm_power.reports.history import AskPage
    from slurm_power.reports.layout import Layout

F = TypeVar("F", bound=Callable[..., None])
_FILE = click.Path(path_type=Path, dir_okay=False, allow_dash=True)
_RUN_SACCT = "(run)"
_FLOPS_PER_UNIT = {"": 1, "g": 1e9, "t": 1e12, "p": 1e15}
# Where the semicolon is the separator, a spreadsheet begins a new cell there, whatever the quotes.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_INSTANTS = ("started_at", "since", "until")
_OVERVIEW_ROWS = 10


def _names(text: str) -> tuple[str, ...]:
    if not (names := tuple(filter(None, map(str.strip, text.split(","))))):
        raise ValueError(f"{quoted(text)} names nothing; write it like ada,grace")
    return names


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 1e-6 <= (value := float(text)) <= 1e5:
            return value
    raise ValueError(f"{quoted(text)} is not a number above 0 and up to 100000; write it like 348 or 6.5")


def _sizes(text: str) -> list[int]:
    # 16,384 would otherwise be two sizes.
    if not re.fullmatch(r"[1-9][0-9]{0,7}(,[1-9][0-9]{0,7}){0,49}", text) or re.fullmatch(r"..?.?,...", text):
        raise ValueError(f"{quoted(text)} is not a clear number of GPUs; write 16384, or give --gpus for each size")
    return list(map(int, text.split(",")))


def _duration_s(text: str, least_s: float = 0) -> float:
    if not least_s <= (seconds := parse_duration_s(text)) <= 365 * DAY_S:
        raise ValueError(f"{quoted(text)} is out of range; give {least_s:g}s to 365d")
    return seconds


def _flops(text: str) -> float:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?) ?([gtp]?)(?:f|flops?|flop/s)?", text.strip().lower())
    flops = float(match[1]) * _FLOPS_PER_UNIT[match[2]] if match else math.nan
    if not 1e6 <= flops <= 1e21:
        raise ValueError(f"{quoted(text)} is not a GPU's peak FLOP/s; write it like 989T or 9.89e14")
    return flops


def _shared_options(*tables: str) -> Callable[[F], F]:
    instant, names = instant_type, Parsed("names", _names)
    options = (
        click.option("-S", "--starttime", "since", type=instant, help="Like 2026-03-01, 03/01, today or now-30days."),
        click.option("-E", "--endtime", "until", type=instant, help="Default: now."),
        click.option("-u", "--user", "users", type=names, help="Only these users' jobs."),
        click.option("-A", "--account", "--accounts", "accounts", type=names, help="Only these accounts' jobs."),
        click.option("--by", type=click.Choice(tables, case_sensitive=False), help="Print this one table, in full."),
        click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N rows of a table."),
        click.option("--csv", "as_csv", is_flag=True, help="Print one table as CSV."),
        click.option("--html", type=_FILE, help="Write a self-contained page with plots."),
        shared.json_option,
        shared.noheader_option,
        shared.parsable_option,
        shared.config_option,
    )
    return lambda command: functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), command)


def _csv_cell(key: str, value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and key in _INSTANTS:
        return format_instant(value)
    return f"{value:.12g}" if isinstance(value, float) else value


def _summary(report: dict[str, Any]) -> dict[str, Any]:
    """The report's single values, flattened into one row."""
    row: dict[str, Any] = {}
    for key, value in report.items():
        if isinstance(value, dict):
            row |= {f"{key}.{name}": inner for name, inner in value.items()}
        elif not isinstance(value, list):
            row[key] = value
    return row


def _paragraphs(*texts: str, err: bool = False) -> None:
    width = min(shutil.get_terminal_size((120, 24)).columns, 120)
    for text in filter(None, texts):
        click.echo(textwrap.fill(printable(text), width, break_long_words=False, break_on_hyphens=False), err=err)


@dataclass(frozen=True, kw_only=True)
class _Request:
    """The options that both reports share. They are checked before the work, so that nobody waits for a refusal."""

    since: float | None
    until: float | None
    users: tuple[str, ...] | None
    accounts: tuple[str, ...] | None
    by: str | None
    limit: int | None
    as_json: bool
    as_csv: bool
    html: Path | None
    noheader: bool
    parsable: bool

    def __post_init__(self) -> None:
        if self.since is not None and self.since >= (time.time() if self.until is None else self.until):
            raise click.UsageError("-S is not before -E, or now; swap them, or give an earlier -S")
        wanted = {"--json": self.as_json, "--csv": self.as_csv, "-P": self.parsable, "--html -": str(self.html) == "-"}
        if len(given := [name for name, is_given in wanted.items() if is_given]) > 1:
            raise click.UsageError(f"{given[0]} and {given[1]} both print the report; choose one")
        if self.html and not self.html.parent.is_dir():
            raise SlurmPowerError(f"cannot write {self.html}, since there is no folder {self.html.parent}; make it")
        if self.html:
            importlib.import_module("matplotlib")  # `main` words the error where it is missing.

    @property
    def selection(self) -> Selection:
        return Selection(self.since, self.until, self.users or (), self.accounts or ())

    def show(self, report: dict[str, Any], layout: "Layout", default_table: str) -> None:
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
            _overview(layout, self.limit or _OVERVIEW_ROWS)

    def _one_table(self, report: dict[str, Any], layout: "Layout", name: str) -> None:
        section = layout.sections.get(name)
        rows = section.rows[: self.limit] if section else [_summary(report)]
        if self.as_csv:  # It has the JSON's keys and raw numbers. An unknown value is an empty cell.
            keys = section.keys if section and not rows else list(rows[0])
            writer = csv.writer(click.open_file("-", "w"), lineterminator="\n")  # UTF-8, even in an ASCII locale
            if not self.noheader:
                writer.writerow(keys)
            writer.writerows([_csv_cell(key, row[key]) for key in keys] for row in rows)
        elif section:
            headings, cells = section.table(self.limit, keeps_empty_columns=True)
            Table(headings, noheader=self.noheader, parsable=self.parsable).print(cells)
        else:
            Table(("KEY", "VALUE"), noheader=self.noheader, parsable=self.parsable).print(rows[0].items())
        _paragraphs(section.text if section and rows else "", *layout.notes, err=True)


def _overview(layout: "Layout", limit: int) -> None:
    _paragraphs(f"{layout.title}. {layout.scope}.")
    click.echo()
    Table(("", "", ""), noheader=True).print(layout.figures)
    for name, section in layout.sections.items():
        if section.rows:
            click.secho(f"\n{section.title}", bold=True)
            _paragraphs(section.text)
            headings, cells = section.table(limit)
            Table(headings).print(cells)
        if len(section.rows) > limit:
            click.echo(f"... and {len(section.rows) - limit:,} more: --by {name}")
    click.echo()
    _paragraphs(*layout.notes)


def _recorder() -> "AskPage":
    from slurm_power.config.load import load_contact
    from slurm_power.recorder.client import ask_recorder

    return functools.partial(ask_recorder, load_contact(given_config()))


@click.group()
def report() -> None:
    """Show what failures and power cost."""


@report.command()
@_shared_options("job", "user", "account", "summary")
def energy(**options: Any) -> None:
    """Show GPU energy and time dimmed, by job, user and account."""
    from slurm_power.reports.energy import energy_report
    from slurm_power.reports.history import fetch_history
    from slurm_power.reports.layout import energy_layout

    request = _Request(**options)
    found = energy_report(fetch_history(_recorder(), request.selection))
    request.show(found, energy_layout(found), "job")


@report.command()
@click.option("--faults", type=_FILE, help="Read this fault trace, JSON or CSV, in place of the history.")
@click.option("--sacct", is_flag=False, flag_value=_RUN_SACCT, metavar="[FILE]", help="Run sacct, or read its output.")
@click.option("--failure-rate", "rate", type=Parsed("rate", _positive), help="Only project: per 1,000 node-days.")
@click.option("--fleet", type=click.IntRange(1, 10**6), metavar="N", help="All the nodes, even those that never fail.")
@click.option("--days", type=Parsed("days", _positive), help="The length of the period.")
@click.option("--gpus", "sizes", type=Parsed("N", _sizes), multiple=True, help="Project to this job size; repeatable.")
@click.option("--gpus-per-node", type=click.IntRange(1, 1024), metavar="N", help="Default: the most seen, else 8.")
@click.option(
    "--checkpoint-interval",
    "checkpoint_interval_s",
    type=Parsed("duration", functools.partial(_duration_s, least_s=1)),
    help="Assumed of a job that was not measured. Default: 1h.",
)
@click.option("--save-time", "save_s", type=Parsed("duration", _duration_s), help="A save blocks it. Default: 10s.")
@click.option("--restart-time", "restart_s", type=Parsed("duration", _duration_s), help="Default: 5m.")
@click.option("--peak-flops", type=Parsed("flops", _flops), help="Of one GPU, like 989T. MFU needs it.")
@_shared_options("summary", "size", "cause", "category", "node", "recovery", "ending", "job")
def reliability(faults: Path | None, sacct: str | None, rate: float | None, fleet: int | None, **options: Any) -> None:
    """Show MTTF, ETTR, recovery times, causes and lemon nodes.

    It reads the recorder's history, unless --faults, --sacct or --failure-rate is given.
    """
    from slurm_power.reports import accounting, fault_trace, history
    from slurm_power.reports import reliability as reports
    from slurm_power.reports.layout import reliability_layout

    days, names = options.pop("days"), [field.name for field in fields(reports.Assumptions)]
    options["sizes_gpus"] = sorted({gpus for sizes in options.pop("sizes") for gpus in sizes}) or None
    assumed = reports.Assumptions(**{name: value for name in names if (value := options.pop(name)) is not None})
    request = _Request(**options)
    selection, html, source = request.selection, request.html, Path(faults or sacct or "")
    bounds, filters_jobs = sum(v is not None for v in (request.since, request.until, days)), selection.filters_jobs
    sources, selects_records = sum(map(bool, (faults, sacct, rate))), bounds or fleet or filters_jobs
    for message, is_wrong in {
        "--faults, --sacct and --failure-rate are each a source; choose one": sources > 1,
        "a fault trace lists only the nodes that failed; give the number of all with --fleet": faults and not fleet,
        "a fault trace has no jobs; leave out -u and -A": faults and filters_jobs,
        "--failure-rate reads no records; leave out -S, -E, -u, -A, --days and --fleet": rate and selects_records,
        "with --sacct, -u or -A, only the time under jobs counts; leave out --fleet": fleet and (sacct or filters_jobs),
        "-S, -E and --days may disagree; give at most two": bounds > 2,
    }.items():
        if is_wrong:
            raise click.UsageError(message)
    if html and html.is_file() and source.is_file() and html.samefile(source):
        raise click.UsageError(f"--html would overwrite {html}, which the report reads; name another file")
    if rate:
        found = reports.from_rate(rate, assumed)
        request.show(found, reliability_layout(found), "size")
        return
    if faults:
        data = fault_trace.read_fault_trace(faults, fleet or 0, days, selection)
    elif sacct == _RUN_SACCT:
        data = accounting.run_sacct(given_config(), selection.with_days(days, time.time()))
    elif sacct:
        data = accounting.read_sacct_file(source, selection, days)
    else:
        data = history.fetch_failures(_recorder(), selection.with_days(days, time.time()), fleet)
    found = reports.reliability(data, assumed)
    request.show(found, reliability_layout(found), "summary")
