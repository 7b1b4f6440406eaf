"""`slurm-power demo`."""

import os
import select
import shutil
import signal
import sys
import tempfile
import termios
from pathlib import Path

import click

from slurm_power.errors import SlurmPowerError
from slurm_power.lab.demo import run_demo, tour
from slurm_power.lab.layout import Lab
from slurm_power.lab.machine import MachineError, check_machine, install_packages, typed_command


def _run_simulation_instead(reason: str) -> None:
    # Here, since the real demo has no use for the solver that it loads.
    from slurm_power.cli.simulate import power

    click.echo(f"The real demo cannot run here: {reason}\n")
    click.echo("Falling back to a simulation: dimmerd's own controller in a twin of an oversubscribed hall.")
    click.echo(f"\n$ {typed_command()} simulate power")
    with power.make_context("power", [], click.get_current_context()) as context:
        context.meta.pop("config", None)
        power.invoke(context)


def _is_interactive() -> bool:
    """Whether somebody can press Enter. In the background, reading the terminal would stop this process."""
    try:
        return sys.stdout.isatty() and not os.environ.get("CI") and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _wait_for_enter(timeout_s: float) -> None:
    termios.tcflush(0, termios.TCIFLUSH)  # An Enter from during the tour must not close the page.
    if select.select([0], [], [], timeout_s)[0]:
        os.read(0, 4096)


@click.command()
@click.option("--install", is_flag=True, help="First install the Debian packages that the demo needs.")
@click.option("--here", is_flag=True, help="Use the lab that is already up, instead of starting a new one.")
def demo(install: bool, here: bool) -> None:
    """Watch slurm-power at work on a private Slurm cluster.

    The demo starts real Slurm daemons with emulated GPUs. It shows a per-job cap, a panel being kept under its
    budget, the recovery from a GPU fault, and the reordering of the queue. If this machine has no Slurm, the demo
    runs `slurm-power simulate power` instead.
    """
    pause_s = 2 if sys.stdout.isatty() else 0
    if here:
        lab = Lab().require_up()
        if lab.spec.has_web:
            click.echo(f"Watch it in a browser at {lab.web_url}")
        tour(lab, click.echo, pause_s)
        return
    try:
        if install:
            install_packages()
        check_machine()
    except MachineError as error:
        _run_simulation_instead(str(error))
        return
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # A folder of its own, so that a lab that is up is left alone.
    lab = Lab(Path(tempfile.mkdtemp(prefix="slurm-power-demo-")))
    try:
        run_demo(lab, click.echo, pause_s, _wait_for_enter if _is_interactive() else None)
    except SlurmPowerError as error:
        raise SlurmPowerError(f"{error}\nthe demo's logs are kept in {lab.logs}") from None
    except (KeyboardInterrupt, BrokenPipeError):
        shutil.rmtree(lab.folder)
        raise
    shutil.rmtree(lab.folder)
