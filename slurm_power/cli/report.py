"""`slurm-power report`. Each command imports its work only when it runs, so that --help stays quick."""

import functools
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from slurm_power.cli.options import (
    Parsed,
    config_option,
    given_config,
    instant_type,
    json_option,
    noheader_option,
    parsable_option,
)
from slurm_power.cli.report_output import ReportOutput
from slurm_power.reports.ettr import JobAssumptions
from slurm_power.reports.model import DAY_S, FailureData, Selection
from slurm_power.text import quoted
from slurm_power.units import parse_duration_s

if TYPE_CHECKING:
    from slurm_power.reports.history import AskPage

F = TypeVar("F", bound=Callable[..., None])
_FILE = click.Path(path_type=Path, dir_okay=False, allow_dash=True)
_RUN_SACCT = "(run)"
_FLOPS_PER_UNIT = {"": 1, "g": 1e9, "t": 1e12, "p": 1e15}


def _names(text: str) -> tuple[str, ...]:
    if not (names := tuple(filter(None, map(str.strip, text.split(","))))):
        raise ValueError(f"{quoted(text)} names nothing; write it like ada,grace")
    return names


def _positive(text: str) -> float:
    try:
        if 1e-6 <= (value := float(text)) <= 1e5:
            return value
    except ValueError:
        pass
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
        json_option,
        noheader_option,
        parsable_option,
        config_option,
    )
    return lambda command: functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), command)


def _pop_shared_options(options: dict[str, Any]) -> tuple[Selection, ReportOutput]:
    since, until, users, accounts = (options.pop(name) for name in ("since", "until", "users", "accounts"))
    if since is not None and since >= (time.time() if until is None else until):
        raise click.UsageError("-S is not before " + ("now; give a past time" if until is None else "-E; swap them"))
    output = ReportOutput(**options)
    output.check()
    return Selection(since, until, users or (), accounts or ()), output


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
    from slurm_power.reports.energy import energy_layout, energy_report
    from slurm_power.reports.history import fetch_history

    selection, output = _pop_shared_options(options)
    output.show(energy_report(fetch_history(_recorder(), selection)), energy_layout, "job")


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
def reliability(**options: Any) -> None:
    """Show MTTF, ETTR, recovery times, causes and lemon nodes.

    It reads the recorder's history, unless --faults, --sacct or --failure-rate is given.
    """
    from slurm_power.reports import reliability as reports
    from slurm_power.reports.reliability_layout import reliability_layout

    source = {name: options.pop(name) for name in ("faults", "sacct", "rate", "fleet", "days")}
    assumed = {name: options.pop(name) for name in ("checkpoint_interval_s", "save_s", "restart_s")}
    settings = reports.ReliabilityOptions(
        assumed=JobAssumptions(**{name: seconds for name, seconds in assumed.items() if seconds is not None}),
        sizes_gpus=sorted({gpus for sizes in options.pop("sizes") for gpus in sizes}) or reports.DEFAULT_SIZES_GPUS,
        gpus_per_node=options.pop("gpus_per_node"),
        peak_flops=options.pop("peak_flops"),
    )
    selection, output = _pop_shared_options(options)
    _check_source(selection, **source)
    output.check_not_overwriting(source["faults"] or source["sacct"])
    if rate := source.pop("rate"):
        output.show(reports.from_rate(rate, settings), reliability_layout, "size")
    else:
        output.show(reports.reliability(_read_source(selection, **source), settings), reliability_layout, "summary")


def _check_source(
    selection: Selection,
    faults: Path | None,
    sacct: str | None,
    rate: float | None,
    fleet: int | None,
    days: float | None,
) -> None:
    bounds = sum(value is not None for value in (selection.since, selection.until, days))
    if sum(map(bool, (faults, sacct, rate))) > 1:
        raise click.UsageError("--faults, --sacct and --failure-rate are each a source; choose one")
    if faults and not fleet:
        raise click.UsageError("a fault trace lists only the nodes that failed; give the number of all with --fleet")
    if faults and selection.filters_jobs:
        raise click.UsageError("a fault trace has no jobs; leave out -u and -A")
    if rate and (bounds or fleet or selection.filters_jobs):
        raise click.UsageError("--failure-rate reads no records; leave out -S, -E, -u, -A, --days and --fleet")
    if fleet and (sacct or selection.filters_jobs):
        raise click.UsageError("with --sacct, -u or -A, only the nodes' time under jobs counts; leave out --fleet")
    if bounds > 2:
        raise click.UsageError("-S, -E and --days may disagree; give at most two")


def _read_source(
    selection: Selection, faults: Path | None, sacct: str | None, fleet: int | None, days: float | None
) -> FailureData:
    from slurm_power.reports import accounting, fault_trace, history

    if faults:
        return fault_trace.read_fault_trace(faults, fleet or 0, days, selection)
    if sacct == _RUN_SACCT:
        return accounting.run_sacct(given_config(), selection.with_days(days, time.time()))
    if sacct:
        return accounting.read_sacct_file(Path(sacct), selection, days)
    ask, selection = _recorder(), selection.with_days(days, time.time())
    found = history.fetch_history(ask, selection)
    return history.failure_data(found, history.fetch_fault_events(ask, found.until), selection, fleet)
