"""Fetches the overview and prints it once."""

import os
import sys

import click
from rich.console import Console
from rich.text import Text

from slurm_power.cli.screen import Frame, screen
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.recorder.client import ask_overview
from slurm_power.recorder.status.model import Overview
from slurm_power.wire.rpc import NoAnswerError

_LEAST_HEIGHT = 24


def fetch(config: Config) -> Overview:
    try:
        return ask_overview(config)
    except NoAnswerError:
        host, port = config.controller.hosts[0], config.controller.query_port
        raise SlurmPowerError(
            f"the recorder does not answer at {host} port {port}, so the cluster's state is unknown\n"
            "caps, drains and requeues do not need it, but no notification goes out until it is back\n"
            f"on {host}: systemctl status slurm-power-recorder\n"
            "meanwhile these work: sinfo -R; slurm-power node NAME, curtail, pause --list"
        ) from None


def terminal() -> Console:
    """Plain in a pipe or with NO_COLOR, whatever else the environment says."""
    if hasattr(sys.stdout, "reconfigure"):  # A job's name may be in any script.
        sys.stdout.reconfigure(errors="replace")
    is_plain = not sys.stdout.isatty() or bool(os.environ.get("NO_COLOR"))
    return Console(force_terminal=sys.stdout.isatty(), color_system=None if is_plain else "auto", highlight=False)


def is_ascii(console: Console) -> bool:
    return not console.encoding.startswith("utf")


def show(config: Config, *, is_whole: bool = False) -> None:
    overview, console = fetch(config), terminal()
    if not console.is_terminal:
        click.echo("\n".join(line.plain for line in screen(overview, Frame(is_whole=is_whole))))
        return
    height = max(_LEAST_HEIGHT, console.height) - 2  # for the prompts
    frame = Frame(width=console.width, height=height, is_whole=is_whole, is_ascii=is_ascii(console))
    console.print(Text("\n").join(screen(overview, frame)), soft_wrap=True)
