"""The entry point of `slurm-power`: the table of commands, and the one place where errors become messages."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click
from click import shell_completion
from click.shell_completion import CompletionItem, ShellComplete, add_completion_class

from slurm_power import __version__
from slurm_power.cli.options import config_option
from slurm_power.errors import SlurmPowerError
from slurm_power.libraries import OPTIONAL, how_to_get
from slurm_power.text import printable

# For each command, its module in this package and its one-line summary. Importing every module takes about a second, so
# `--help` and the completion of command names read this table and import nothing.
COMMANDS = {
    "run": ("run", "Run a job's command so that it survives time limits, faults and hangs."),
    "job": ("job", "Show a job's slowdowns, energy and restarts, or explain its place in the queue."),
    "status": ("status", "Show what is wrong, what was done about it, and what to do next."),
    "top": ("status", "Show the status live, with the latest events."),
    "web": ("web", "Serve a read-only web page of problems, power, nodes and incidents."),
    "events": ("events", "List drains, requeues, power cuts and other events, oldest first."),
    "node": ("node", "Show a node's health, its open incident and its latest events."),
    "release": ("node", "Return nodes that the watchdog drained to service, and clear their record."),
    "reset": ("reset", "Reset a GPU of this node, which must be drained and empty."),
    "notify": ("notify", "Show or test the targets of notifications."),
    "triage": ("triage", "Explain the faults in a saved kernel log, and what to do about them."),
    "pause": ("pause", "Stop automatic drains, requeues and queue reordering."),
    "unpause": ("pause", "End a pause."),
    "curtail": ("curtail", "Lower a power device's budget, or list the budgets that are lowered."),
    "plan": ("plan", "Find the GPU cap that gets the most throughput out of a power budget."),
    "profile": ("profile", "Measure a job's throughput and power draw at several caps."),
    "simulate": ("simulate", "Try power control or queue ordering on a model of a cluster."),
    "calibrate": ("calibrate", "Compare the nodes' power readings with a meter, and propose a correction."),
    "headroom": ("headroom", "Show each power device's draw and unused power, and how to free some."),
    "report": ("report", "Report what failures and power have cost."),
    "install": ("install", "Install slurm-power's files and services on this host or in an image."),
    "uninstall": ("install", "Remove slurm-power from this host or from an image."),
    "doctor": ("doctor", "Check the installation, and say how to fix each problem."),
    "config": ("config", "Check, import or fetch the config, and make the files that depend on it."),
    "backup": ("backup", "Copy the history while the recorder runs, and verify the copy."),
    "completion": ("manuals", "Print the completion script for a shell."),
    "manual": ("manuals", "Print the source of the man pages."),
    "demo": ("demo", "Watch slurm-power at work on a private Slurm cluster."),
    "lab": ("lab", "Run a private Slurm cluster with emulated GPUs and meters."),
    "agent": ("daemons", "Run a node's agent, which sets GPU limits and watches the node's health."),
    "dimmerd": ("daemons", "Run dimmerd, which keeps each power panel under its budget."),
    "watchdog": ("daemons", "Run the watchdog, which drains failing nodes and restarts their jobs."),
    "prioritizer": ("daemons", "Run the prioritizer, which orders the pending jobs."),
    "recorder": ("daemons", "Run the recorder, which keeps the history and sends notifications."),
    "pager": ("daemons", "Run a backup controller's pager, which alerts when the recorder is gone."),
}


class _LazyGroup(click.Group):
    """A group that imports a command's module only when the command is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, summary = COMMANDS[cmd_name]
        command: click.Command = getattr(importlib.import_module(f"slurm_power.cli.{module}"), cmd_name)
        command.short_help = summary
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=COMMANDS[name][1]) for name in names), *options]


class _Completer(ShellComplete):
    """click's completion, which by itself mangles `--option=value` and offers no files for a job's command."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        # bash passes the `=` as a word of its own. zsh and fish pass one word, and replace all of it.
        items = super().get_completions([word for word in args if word != "="], incomplete)
        if incomplete.startswith("--") and "=" in incomplete:
            option = incomplete.partition("=")[0]
            items = [CompletionItem(f"{option}={item.value}", item.type) for item in items]
        return items or [CompletionItem(incomplete, type="file")]


COMPLETERS: dict[str, type[ShellComplete]] = {
    shell.name: add_completion_class(type(shell.__name__, (_Completer, shell), {}))
    for shell in (shell_completion.BashComplete, shell_completion.ZshComplete, shell_completion.FishComplete)
}


@click.group(cls=_LazyGroup, context_settings={"max_content_width": 110})
@click.version_option(__version__, "-V", "--version", message="slurm-power %(version)s")
@config_option
@click.pass_context
def cli(context: click.Context) -> None:
    """GPU power caps, power-panel protection, fast fault recovery and queue ordering for Slurm."""
    if os.environ.get("NO_COLOR"):
        context.color = False


def _fail(message: str) -> NoReturn:
    for line in message.splitlines():
        click.echo(f"slurm-power: {printable(line)}", err=True)
    sys.exit(1)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        status = cli.main(arguments, prog_name="slurm-power", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except BrokenPipeError:  # as in `slurm-power events | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except SlurmPowerError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        if module not in OPTIONAL:
            raise
        _fail(f"this command needs {module}; {how_to_get(OPTIONAL[module])}")
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}; check that path" if error.filename else str(error))
    sys.exit(status or 0)


def dimmerd() -> NoReturn:
    main(["dimmerd", *sys.argv[1:]])
