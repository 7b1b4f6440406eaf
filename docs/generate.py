"""Writes the generated pages of docs/reference/ from the code. `make docs` runs it."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from slurm_power.cli.main import cli
from slurm_power.cli.manuals import tables
from slurm_power.faults.rules import LOG_RULES
from slurm_power.faults.rules import RULES as FAULT_RULES
from slurm_power.history.alerts import RULES as EVENT_RULES

FOLDER = Path(__file__).with_name("reference")

_COMMANDS = """# Commands

These are the texts of `--help`. [Values on the command line](README.md#values-on-the-command-line) explains the forms
of durations, times and hostlists."""

_CONFIGURATION = """# Configuration

The config is one TOML file: that of `--config`, or else `SLURM_POWER_CONF`, or else `/etc/slurm/slurm-power.toml`.
[Installing](../install.md#edit-the-config) says how to edit it, and [a sample](../../etc/slurm-power.toml) comes with
the source. Write power as `450W`, `190kW` or `2.5MW`."""

_FAULT_CODES = """# Fault codes

`ignore` records an event, `drain` drains the node, and `requeue` also requeues the jobs on that GPU. `requeue all`
requeues every GPU job on the node. The meanings of Xids follow NVIDIA's catalog. The actions are model-labelled, and
have not been tried on failing hardware.

## From the kernel log

`xid` stands for every Xid that is not listed, and `sxid` for every SXid. A suffix comes from the rest of the line, such
as its severity. Xids 63 and 94 drain because only a reset remaps the memory row that they retire. Other health checkers
disagree on Xids 32, 38, 44, 61, 63, 68, 69, 92, 94, 109 and 121."""

_CHECKS = """## From health checks

A check's name goes in the lists of `[checks]`, as do `kernel-log`, `dead-node` and the names of your own commands.
The check `gpu-recovery` reports the recovery action that the driver asks for, and acts as `xid154` does.
[The faults reference](faults.md#health-checks) has each check's threshold."""

_EVENTS = """# Events

An event's key is its kind and those of the listed fields that it has, as in `drain/n7`. Kinds that start with `would_`
say what observe mode would have done. [The runbook](../runbook.md#pages) says what to do about pages and warnings."""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _command(command: click.Command, context: click.Context) -> Iterator[str]:
    yield f"## {context.command_path}"
    yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b"):  # click's mark for text that must keep its layout
            yield f"```text{paragraph[1:]}\n```"
        else:
            yield paragraph
    records = filter(None, (param.get_help_record(context) for param in command.params))
    if rows := [(f"`{flags}`", " ".join(meaning.split())) for flags, meaning in records]:
        yield _table(("Option", "Meaning"), rows)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if (inner := command.get_command(context, name)) and not inner.hidden:
                yield from _command(inner, click.Context(inner, context, name))


def _configuration() -> Iterator[str]:
    yield _CONFIGURATION
    for table in tables():
        yield from (f"## {table.heading}", table.about)
        yield _table(("Key", "Default", "Meaning"), ((f"`{key}`", *rest) for key, *rest in table.rows))


def _fault_codes() -> Iterator[str]:
    logged: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    probed = []
    for code, rule in FAULT_RULES.items():
        action = "requeue all" if rule.action == "requeue" and rule.is_node_wide else rule.action
        if code in LOG_RULES:
            logged[action, rule.meaning, rule.advice].append(code)
        else:
            probed.append((f"`{rule.check}`" if rule.check else "any", f"`{code}`", action, rule.meaning, rule.advice))
    headings = ("Code", "Action", "Meaning", "What to do")
    yield from (_FAULT_CODES, _table(headings, ((_code(codes), *cells) for cells, codes in logged.items())))
    yield from (_CHECKS, _table(("Check", *headings), probed))


def _events() -> Iterator[str]:
    kinds: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for kind, rule in EVENT_RULES.items():
        kinds[rule.severity, _code(rule.about), _code(rule.resolved_by)].append(kind)
    rows = [(_code(names), *cells) for cells, names in kinds.items()]
    rows.sort(key=lambda row: ("critical", "warning", "info").index(row[1]))
    yield from (_EVENTS, _table(("Kind", "Severity", "Key", "Resolved by"), rows))


def pages() -> dict[Path, str]:
    blocks = {
        "commands.md": [_COMMANDS, *_command(cli, click.Context(cli, info_name="slurm-power"))],
        "configuration.md": list(_configuration()),
        "fault-codes.md": list(_fault_codes()),
        "events.md": list(_events()),
    }
    mark = "<!-- `make docs` generates this page. -->"
    return {FOLDER / name: "\n\n".join([mark, *filter(None, page)]) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
