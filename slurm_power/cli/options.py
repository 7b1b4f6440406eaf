"""Options, arguments and value types that several commands share."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import click
from click.shell_completion import CompletionItem

from slurm_power.slurm import hostlist
from slurm_power.text import quoted
from slurm_power.units import parse_instant

T = TypeVar("T")
_YEAR_2200 = 7.3e9
_MAX_NODES_NAMED = 1000

# By the name of a Parsed type, the Slurm command that lists the values to offer on a Tab.
_COMPLETION_COMMANDS = {
    **dict.fromkeys(("nodes", "hostlist"), ("sinfo", "--noheader", "--Node", "--format=%N")),
    **dict.fromkeys(("job", "jobs"), ("squeue", "--noheader", "--me", "--format=%A")),
}
_TAB_TIMEOUT_S = 2  # A slurmctld that is down must not hang the prompt.


def _remember_config(context: click.Context, _option: click.Parameter, path: Path | None) -> None:
    if path:
        context.meta["config"] = path


def given_config() -> Path | None:
    """Return the value of --config, which may come before or after the command's name."""
    path: Path | None = click.get_current_context().meta.get("config")
    return path


config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    callback=_remember_config,
    expose_value=False,
    help="Read this config file. The default is $SLURM_POWER_CONF, or else /etc/slurm/slurm-power.toml.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
noheader_option = click.option("-h", "--noheader", is_flag=True, help="Leave out the header line.")
parsable_option = click.option(
    "-P", "--parsable2", "parsable", is_flag=True, help="Separate the columns with | instead of aligning them."
)


# Older releases of click that we support take no type arguments here.
class Parsed(click.ParamType, Generic[T]):  # type: ignore[type-arg]
    """A value that `parse` reads, raising ValueError if it is bad. `examples` are offered on a Tab."""

    def __init__(self, name: str, parse: Callable[[str], T], examples: tuple[str, ...] = ()) -> None:
        self.name = name
        self.examples = examples
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> T:
        try:
            value.encode()
            return self._parse(value)
        except UnicodeEncodeError:
            self.fail("it is not UTF-8 text; type it again", param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        import subprocess  # Only a Tab needs it.

        values = list(self.examples)
        if argv := _COMPLETION_COMMANDS.get(self.name):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                values = subprocess.run(argv, capture_output=True, text=True, timeout=_TAB_TIMEOUT_S).stdout.split()
        return [CompletionItem(value) for value in dict.fromkeys(values) if value.startswith(incomplete)]


def _parse_instant(text: str) -> float:
    at = parse_instant(text, time.time())
    if not 0 <= at < _YEAR_2200:
        raise ValueError(f"{quoted(text)} is out of range; give a time from 1970 to 2200")
    return at


instant_type = Parsed("time", _parse_instant)


def _parse_nodes(text: str) -> list[str]:
    names = list(dict.fromkeys(map(hostlist.check_name, hostlist.expand(text))))
    if not 0 < len(names) <= _MAX_NODES_NAMED:
        raise ValueError(f"that is {len(names)} nodes; name 1 to {_MAX_NODES_NAMED}")
    return names


# For a command that deals with each node in turn.
nodes_argument = click.argument("nodes", type=Parsed("nodes", _parse_nodes))
folded_nodes_type = Parsed("nodes", lambda text: hostlist.fold(hostlist.expand(text)))
