"""`slurm-power backup`."""

import os
import signal
import time
from pathlib import Path

import click

from slurm_power.cli.options import config_option, given_config, json_option
from slurm_power.cli.output import print_json, showing_progress
from slurm_power.errors import SlurmPowerError
from slurm_power.history.backup import back_up
from slurm_power.text import printable


@click.command()
@click.argument("target", metavar="FILE|FOLDER", type=click.Path(readable=False))
@json_option
@config_option
def backup(target: str, as_json: bool) -> None:
    """Copy the history while the recorder runs, and verify the copy.

    Run it as root on the recorder's host. It overwrites nothing; in a folder, the file is named for the time.

    To restore: stop the recorder, move history.sqlite and any history.sqlite-wal and -shm out of its folder, copy the
    backup there as history.sqlite, and start it.
    """
    from slurm_power.config.load import load_config

    if target.endswith("/") and not os.path.isdir(target):
        raise SlurmPowerError(f"there is no folder {printable(target)}; make it first")
    history = load_config(given_config()).paths.state / "recorder/history.sqlite"
    file = Path(target, time.strftime("history-%Y%m%dT%H%M%S.sqlite")) if Path(target).is_dir() else Path(target)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the unfinished copy is removed
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with showing_progress("Copying") as show_progress:
        counts = back_up(history, file, show_progress)
    if as_json:
        print_json({"file": str(file), **counts})
    else:
        sizes = f"{counts['events']:,} events, {counts['jobs']:,} jobs, {counts['size_bytes'] / 1e6:,.1f} MB"
        click.echo(f"Wrote and verified {printable(str(file))}: {sizes}.")
