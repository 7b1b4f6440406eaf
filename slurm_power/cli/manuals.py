"""`slurm-power completion` and `manual`, and the same texts as files for `install` and the packages.

click writes the completion scripts and click-man the man pages, from the commands and the config's schema.
"""

import json
import re
from collections.abc import Iterator
from inspect import cleandoc
from pathlib import Path
from typing import NamedTuple, get_origin

import click
from click.shell_completion import ShellComplete
from click_man.man import ManPage
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from slurm_power import __version__
from slurm_power.cli.main import COMPLETERS, cli
from slurm_power.config.location import DEFAULT_PATH
from slurm_power.config.mistakes import sections_in, type_name
from slurm_power.config.schema import Config
from slurm_power.setup.files import PlannedFile


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, (), {}) else f"`{json.dumps(field.default, default=str)}`"


class Table(NamedTuple):
    """In Markdown."""

    heading: str
    about: str
    rows: list[tuple[str, str, str]]  # key, default, meaning


def tables(section: type[BaseModel] = Config, path: str = "", heading: str = "Top level") -> Iterator[Table]:
    inner = {key: sections_in(field.annotation) for key, field in section.model_fields.items()}
    rows = [(key, _default(f), f.description or "") for key, f in section.model_fields.items() if not inner[key]]
    yield Table(heading, " ".join(cleandoc(section.__doc__ or "").split()), rows)
    for key, choices in inner.items():
        for table in choices:
            name = f"{path}.{key}".removeprefix(".")
            is_list = get_origin(section.model_fields[key].annotation) is tuple
            choice = f' with `type = "{type_name(table)}"`' if len(choices) > 1 else ""
            yield from tables(table, name, (f"`[[{name}]]`" if is_list else f"`[{name}]`") + choice)


_SCRIPT_PATHS = {
    "bash": "bash-completion/completions/slurm-power",
    "zsh": "zsh/site-functions/_slurm-power",
    "fish": "fish/vendor_completions.d/slurm-power.fish",
}
_MAIN_PAGE_SECTIONS = {
    "JOB OPTIONS": "`sbatch`, `srun` and `salloc` take `--gpu-power=450W` (or `80%`), the limit of each of the job's "
    "GPUs, and `--power-tier=flexible`, `normal` or `critical`, which says which jobs are dimmed first.",
    "VALUES": "Nodes are a hostlist, like `gpu[01-04,07]`. Power is `450W`, `190kW` or `2.5MW`.\n\n"
    "A duration is `90s`, `5m`, `1h30m`, or as in Slurm: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.\n\n"
    "A time is as in `sacct`: `2026-03-01T08:00`, `03/01`, `08:00`, `today`, `midnight` or `now-2hours`.",
    "ENVIRONMENT": "`SLURM_POWER_CONF` names the config, `SLURM_CONF` names slurm.conf, and `SLURM_POWER_LAB` names "
    "the lab's folder. `NO_COLOR` turns colour off. Output to a pipe never has colour.",
    "EXIT STATUS": "The status is 0 for success, 1 for a failure, 2 for wrong usage, and 130 after an interrupt.",
    "SEE ALSO": "`slurm-power.toml`(5), `sbatch`(1), `sacct`(1)",
}
_CONFIG_INTRODUCTION = (
    f"The config is a TOML file. It is `{DEFAULT_PATH}`, unless `--config` or `SLURM_POWER_CONF` names another. The "
    "daemons reload it after an edit, and keep the last good config if the edit has a mistake. "
    "`slurm-power config check` reports every mistake."
)


def _roff(text: str) -> str:
    """Convert help text to roff, which click-man leaves to us. Markdown code becomes bold; links lose their URL."""
    text = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", text).replace("\\", r"\e").replace("-", r"\-")
    text = re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text)
    text = re.sub(r"(?m)^(?=[.'])", r"\\&", text)  # roff would take such a line for a request.
    return re.sub("\b\n((?:.+\n?)+)", r".nf\n\1\n.fi\n", text)  # click's mark for lines that must not be wrapped


def _page(name: str, summary: str) -> ManPage:
    page = ManPage(name)
    page.short_help, page.version = _roff(summary), __version__
    page.date = ""  # With today's date, `install` would find the pages changed every day.
    return page


def _command_pages(context: click.Context) -> Iterator[tuple[str, str]]:
    """Yield the name and text of the page of a command, and of each command below it."""
    command = context.command
    subcommands = {}
    if isinstance(command, click.Group):
        subcommands = {name: command.get_command(context, name) for name in command.list_commands(context)}
    shown = {name: child for name, child in subcommands.items() if child and not child.hidden}
    options = (p.get_help_record(context) for p in command.params if isinstance(p, click.Option))

    name = context.command_path.replace(" ", "-")
    page = _page(context.command_path, command.get_short_help_str(limit=200))
    page.synopsis = " ".join(command.collect_usage_pieces(context))
    page.description = _roff(f"{cleandoc(command.help or '')}\n\n{command.epilog or ''}".strip())
    page.options = [(usage, _roff(meaning)) for usage, meaning in filter(None, options)]
    page.commands = [(word, _roff(child.get_short_help_str(limit=200))) for word, child in shown.items()]
    text = str(page).replace(f"{context.command_path}-", f"{name}-")  # It refers to "slurm-power lab-up(1)".
    if command is cli:
        text += "".join(f".SH {title}\n{_roff(body)}\n" for title, body in _MAIN_PAGE_SECTIONS.items())
    yield name, text
    for word, child in shown.items():
        yield from _command_pages(click.Context(child, context, word))


def command_pages() -> dict[str, str]:
    return dict(_command_pages(click.Context(cli, info_name="slurm-power")))


def config_page() -> str:
    lines = [_roff(_CONFIG_INTRODUCTION), ".SH TABLES"]
    for table in tables():
        lines += [f".SS {_roff(table.heading)}", _roff(table.about)]
        for key, default, meaning in table.rows:
            suffix = {"": "", "required": " (required)"}.get(default, f" = {default}")
            lines += [".TP", _roff(f"`{key}`{suffix}"), _roff(meaning)]
    page = _page("slurm-power.toml", "the config of slurm-power")
    page.description = "\n".join([*lines, ".SH SEE ALSO", _roff("`slurm-power`(1)")])
    return str(page).replace('"1"', '"5"', 1).replace(".SH SYNOPSIS\n.B slurm-power.toml\n\n", "")


def completion_script(shell: str) -> str:
    # Not the subclass's own source(), which warns about this host's bash: the script may be for an image.
    return ShellComplete.source(COMPLETERS[shell](cli, {}, "slurm-power", "_SLURM_POWER_COMPLETE"))


def manual_files(share: Path) -> list[PlannedFile]:
    """The man pages and completion scripts, at the paths under `share` where man and each shell look for them."""
    texts = {f"man/man1/{name}.1": text for name, text in command_pages().items()}
    texts["man/man5/slurm-power.toml.5"] = config_page()
    texts |= {path: completion_script(shell) for shell, path in _SCRIPT_PATHS.items()}
    return [PlannedFile(share / path, text.encode()) for path, text in texts.items()]


@click.command()
@click.argument("shell", type=click.Choice(list(_SCRIPT_PATHS), case_sensitive=False))
def completion(shell: str) -> None:
    """Print the completion script for bash, zsh or fish.

    `slurm-power install` installs all three scripts. If you have only run `pip install`, save the script to a file and
    source that file from your shell's start-up file. The script needs `slurm-power` on your PATH.
    """
    click.echo(completion_script(shell), nl=False)


@click.command()
@click.argument("page", type=click.Choice(["commands", "config"], case_sensitive=False), default="commands")
def manual(page: str) -> None:
    """Print the source of the man pages of all commands, or of the config.

    `slurm-power install` installs these pages. If you have only run `pip install`, read them with
    `slurm-power manual | man -l -`.
    """
    click.echo(config_page() if page == "config" else "".join(command_pages().values()), nl=False)
