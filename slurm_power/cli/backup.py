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


def _file_or_folder(_context: click.Context, _parameter: click.Parameter, text: str) -> Path:
    if text.endswith("/") and not os.path.isdir(text):  # A Path forgets the slash.
        raise SlurmPowerError(f"there is no folder {printable(text)}; make it first")
    return Path(text)


@click.command()
@click.argument("target", metavar="FILE|FOLDER", type=click.Path(readable=False), callback=_file_or_folder)
@json_option
@config_option
def backup(target: Path, as_json: bool) -> None:
    """Copy the history while the recorder runs, and verify the copy.

    Run it as root on the recorder's host. It overwrites nothing; in a folder, the file is named for the time.

    To restore: stop the recorder, move history.sqlite and any history.sqlite-wal and -shm out of its folder, copy the
    backup there as history.sqlite, and start it.
    """
    from slurm_power.config.load import load_config

    history = load_config(given_config()).paths.state / "recorder/history.sqlite"
    if target.is_dir():
        target /= time.strftime("history-%Y%m%dT%H%M%S.sqlite")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the unfinished copy is removed
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with showing_progress("Copying") as show_progress:
        counts = back_up(history, target, show_progress)
    if as_json:
        print_json({"file": str(target), **counts})
    else:
        sizes = f"{counts['events']:,} events, {counts['jobs']:,} jobs, {counts['size_bytes'] / 1e6:,.1f} MB"
        click.echo(f"Wrote and verified {printable(str(target))}: {sizes}.")
