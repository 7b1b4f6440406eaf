"""The long-running commands. Each imports only its own daemon, to keep the agent small."""

import socket
import time
from pathlib import Path

import click

from slurm_power.cli.options import Parsed, config_option, given_config
from slurm_power.config.location import find_config
from slurm_power.config.types import check_name
from slurm_power.text import counted


def _start() -> Path:
    from slurm_power.service.daemon import start_logging

    start_logging()
    return find_config(given_config())


@click.command()
@click.option(
    "--node", type=Parsed("name", check_name), help="Slurm's name for this node. Default: the short host name."
)
@click.option("--safe-cap", is_flag=True, help="Only give up dimmerd's leases and apply the safe cap, then exit.")
@config_option
def agent(node: str | None, safe_cap: bool) -> None:
    """Run a node's agent: it sets GPU limits and watches their health."""
    from slurm_power.agent.daemon import Agent
    from slurm_power.agent.standalone import apply_safe_cap

    node = node or socket.gethostname().split(".")[0]
    if safe_cap:
        apply_safe_cap(node, _start())
    else:
        Agent(_start(), node).run()


@click.command()
@config_option
def dimmerd() -> None:
    """Run dimmerd: it keeps each power panel under its budget."""
    from slurm_power.dimmer.daemon import Dimmerd

    Dimmerd(_start()).run()


@click.command()
@config_option
def watchdog() -> None:
    """Run the watchdog: it drains failing nodes and restarts their jobs."""
    from slurm_power.watchdog.daemon import Watchdog

    Watchdog(_start()).run()


@click.command()
@click.option("--clear", is_flag=True, help="Only take our site factors off all pending jobs, then exit.")
@config_option
def prioritizer(clear: bool) -> None:
    """Run the prioritizer: it orders the pending queue."""
    from slurm_power.config.load import load_config
    from slurm_power.prioritizer import daemon
    from slurm_power.prioritizer import daemon as passes
    from slurm_power.service.pause import pause_of

    if not clear:
        daemon.Prioritizer(_start()).run()
        return
    config = load_config(find_config(given_config()))
    click.echo(f"Cleared our site factors on {counted(passes.clear(config), 'pending job')}.")
    if config.ever_acts("prioritizer") and not pause_of(config, "prioritizer", time.time()):
        click.echo("A running prioritizer sets them again, unless you run: slurm-power pause prioritizer", err=True)


@click.command()
@config_option
def recorder() -> None:
    """Run the recorder: it keeps the history for `job` and `events`, and sends notifications."""
    from slurm_power.recorder.daemon import Recorder

    Recorder(_start()).run()


@click.command()
@config_option
def pager() -> None:
    """Run the pager on a backup controller: it pages when the recorder is gone."""
    from slurm_power.recorder.daemon import Pager

    Pager(_start()).run()
