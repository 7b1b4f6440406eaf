"""`slurm-power triage`."""

import io
import os
import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click

from slurm_power.cli.options import config_option, given_config, json_option
from slurm_power.cli.output import Table, print_json
from slurm_power.config.location import find_config
from slurm_power.errors import SlurmPowerError
from slurm_power.text import printable

if TYPE_CHECKING:
    from slurm_power.faults.log_parser import Fault, Scan
    from slurm_power.faults.rules import Actions
    from slurm_power.inputs.saved_log import SavedLog

_MAX_ROWS = 50
_MAX_EXPLAINED = 10


def _site_actions() -> "Actions":
    path = find_config(given_config())
    if not given_config() and not os.path.exists(path):
        return {}
    # Imported here, since pydantic takes longer to load than most logs take to read.
    from slurm_power.config.checks import KernelLogPolicy
    from slurm_power.config.load import parse_config
    from slurm_power.config.text import read_config_text

    text = read_config_text(path)
    try:  # A mistake elsewhere in the file must not stop someone who is looking at a broken node.
        return KernelLogPolicy.model_validate(tomllib.loads(text).get("kernel_log", {})).actions
    except (ValueError, RecursionError):
        return parse_config(text, str(path)).kernel_log.actions  # for its message


def _open(name: str) -> io.BufferedReader:
    if name == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise SlurmPowerError("nothing is piped in; try: dmesg | slurm-power triage -")
        return cast(io.BufferedReader, sys.stdin.buffer)
    path = Path(name)
    if path.is_char_device() and name != os.devnull:
        raise SlurmPowerError(f"{name} is a device, which has no end; try: dmesg | slurm-power triage -")
    return path.open("rb")


def _warnings(scan: "Scan", log: "SavedLog") -> list[str]:
    warnings = []
    if not scan.lines or log.has_no_entries:
        warnings.append("the log is empty; if dmesg or journalctl wrote it, run that as root")
    if log.unreadable:
        warnings.append(f"journal records that are not valid JSON were skipped: {log.unreadable:,}")
    if doubted := scan.doubted:
        warnings.append(
            f"lines that quote an Xid, but not as the kernel's own text, were not counted: {doubted.count:,}; "
            f"the first is line {doubted.first_line}: {doubted.evidence[:200]}"
        )
    return warnings


def _print(faults: list["Fault"], lines: int) -> None:
    from slurm_power.faults.log_parser import conclusion, worst_action

    click.echo(f"{worst_action(faults)}: {conclusion(faults)} Lines read: {lines:,}.")
    if not faults:
        return
    click.echo()
    Table(["ACTION", "CODE", "PCI", "COUNT", "FIRST", "LAST", "MEANING"]).print(
        (f.action, f.code, f.pci, f.count, f.first_line, f.last_line, f.meaning) for f in faults[:_MAX_ROWS]
    )
    if len(faults) > _MAX_ROWS:
        click.echo(f"and {len(faults) - _MAX_ROWS:,} more, none of them worse; --json lists them all")
    earliest = {(fault.code, fault.meaning): fault for fault in reversed(faults)}
    for fault in [fault for fault in faults if earliest[fault.code, fault.meaning] is fault][:_MAX_EXPLAINED]:
        where = f" at {fault.pci}" if fault.pci else ""
        hosts = f" on {', '.join(fault.hosts)}" if fault.hosts else ""
        source = f" ({fault.action} by the site's config)" if fault.is_overridden else ""
        click.echo("\n" + printable(f"{fault.code}{where}{hosts}: {fault.meaning}{source}"))
        click.echo(f"  Line {fault.first_line}: {printable(fault.evidence)}\n  To do: {fault.advice}")


@click.command()
@click.argument("kernel_log")
@json_option
@config_option
def triage(kernel_log: str, as_json: bool) -> None:
    """Say what went wrong in a saved kernel log, and what to do.

    KERNEL_LOG is the output of dmesg or journalctl, a copy of /dev/kmsg or a syslog file, packed or not.
    Give - to read a pipe. It needs no Slurm and no config, but follows the site's [kernel_log] table.
    """
    from slurm_power.faults.log_parser import Fault, LogParser, conclusion, faults_in, worst_action
    from slurm_power.inputs.saved_log import SavedLog

    actions = _site_actions()
    with _open(kernel_log) as stream:
        log = SavedLog(stream, "the input" if kernel_log == "-" else kernel_log)
        scan = LogParser().scan(log.lines())
    faults, warnings = faults_in(scan, actions), _warnings(scan, log)
    if as_json:
        findings = [{name: getattr(fault, name) for name in Fault.__dataclass_fields__} for fault in faults]
        summary = {"action": worst_action(faults), "summary": conclusion(faults), "lines": scan.lines}
        print_json({**summary, "findings": findings, "warnings": warnings})
        return
    _print(faults, scan.lines)
    for warning in warnings:
        click.echo(f"slurm-power: {printable(warning)}", err=True)
