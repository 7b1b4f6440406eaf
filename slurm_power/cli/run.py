"""`slurm-power run`."""

import os
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import Parsed, config_option, given_config
from slurm_power.job import run as wrapper
from slurm_power.job.environment import HANG_AFTER_S, MAX_RESTARTS, POLL_EVERY_S, RunOptions, parse_signal
from slurm_power.text import quoted
from slurm_power.units import parse_duration_s


def _period_s(text: str) -> float:
    if (seconds := parse_duration_s(text)) < 1:
        raise ValueError(f"{quoted(text)} is too short; give 1s or more")
    return seconds


def _period_or_never_s(text: str) -> float:
    return 0 if text.strip().lower() in ("never", "off", "0", "unlimited", "infinite") else _period_s(text)


PERIOD, _PERIOD_OR_NEVER = Parsed("duration", _period_s), Parsed("duration", _period_or_never_s)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--margin",
    "margin_s",
    type=PERIOD,
    help="Ask for a checkpoint this long before the time limit. Default: 5m, plus what steps and saves take.",
)
@click.option(
    "--checkpoint-every",
    "checkpoint_every_s",
    type=_PERIOD_OR_NEVER,
    help="Or `never`. Default: the best for the measured save time and this cluster's failure rate.",
)
@click.option(
    "--hang-after",
    "hang_after_s",
    type=_PERIOD_OR_NEVER,
    help="Restart after this long with no progress and idle GPUs. Default: only warn and save stacks, after 5m.",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    metavar="N",
    default=MAX_RESTARTS,
    help=f"Do not requeue a job that has been restarted this often, by anybody. Default: {MAX_RESTARTS}.",
)
@click.option("--signal", type=Parsed("name", parse_signal), help="Ask for a checkpoint and an exit with this signal.")
@click.option("--resumes", is_flag=True, help="It saves and resumes by itself, so requeue it at the time limit.")
@click.option("--stay-on-drain", "stays_on_drain", is_flag=True, help="Do not leave a node that is draining.")
@click.option(
    "--poll-every",
    "poll_every_s",
    type=PERIOD,
    default=f"{POLL_EVERY_S:g}s",
    help=f"Ask Slurm about the job this often. Default: {POLL_EVERY_S:g}s.",
)
@click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path, readable=False),
    metavar="FOLDER",
    envvar="SLURM_POWER_RUN_DIR",
    help="A folder that all ranks see under the same name. Default: $SLURM_POWER_RUN_DIR, else ./.slurm-power.",
)
@click.option("-q", "--quiet", "is_quiet", is_flag=True, help="Print no summary unless the wrapper has stepped in.")
@config_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], hang_after_s: float | None, **options: Any) -> None:
    """Run a job's command so that it survives time limits, faults and hangs.

    Write `slurm-power run -- srun python train.py` in a batch script. Streams, signals and the exit status are the
    command's own; 75 means that it was stopped unfinished. A duration is 90s, 5m or 2h; a bare number is minutes.
    """
    options["ends_hangs"] = bool(hang_after_s)
    if hang_after_s is None:
        hang_after_s = 0 if os.isatty(0) else HANG_AFTER_S  # A debugger's prompt looks like a hang.
    wrapper.run(command, RunOptions(config=given_config(), hang_after_s=hang_after_s, **options))
