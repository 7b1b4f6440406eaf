"""`slurm-power profile`."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import Table, print_json
from slurm_power.cli.run import PERIOD
from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.job.folder import prepare_folder, read_steps
from slurm_power.planning.profiling.curve import choose_caps_w, summarize
from slurm_power.planning.profiling.sweep import RunStore, Sweep
from slurm_power.recorder.client import ask_events, ask_job
from slurm_power.text import counted, printable, quoted
from slurm_power.units import Amount, parse_amount, parse_duration_s
from slurm_power.wire.messages import EventsQuery

_INTERRUPTED = 130
MAX_CAPS = 50


def check_arguments(arguments: Sequence[str]) -> None:
    """Refuse arguments of sbatch that would defeat a profile."""
    if not arguments[0].startswith("-") and not os.path.isfile(arguments[0]):
        example = "-- --gres=gpu:8 --wrap 'srun python train.py'"
        raise click.UsageError(f"{quoted(arguments[0])} is not a batch script here; for a command, write {example}")
    for word in arguments:
        name = word.partition("=")[0]
        if name == "--gpu-power":
            raise click.UsageError("the profile sets --gpu-power itself; choose the caps with --caps")
        if name in ("--wait", "--test-only", "--clusters"):
            raise click.UsageError(f"with sbatch's {name}, the job cannot be followed; leave it out")
        if not word.startswith("-") and os.path.isfile(word):
            return  # The rest are the script's own.


def parse_caps(text: str) -> tuple[Amount, ...]:
    amounts = tuple(parse_amount(part) for part in text.split(",") if part.strip())
    if not 1 <= len(amounts) <= MAX_CAPS or min(amount.value for amount in amounts) < 1:
        raise ValueError(f"{quoted(text)} is not 1 to {MAX_CAPS} caps above zero; write it like 400W,550W,700W")
    return amounts


def _log(text: str) -> None:
    with suppress(OSError):  # If the terminal is gone, the jobs must still be cancelled.
        click.echo(printable(text), err=True)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--caps", type=Parsed("caps", parse_caps), help="Like 400W,550W,700W or 60%,100%. Default: five, from 40%."
)
@click.option(
    "--output",
    type=click.Path(path_type=Path, dir_okay=False),
    default="curve.csv",
    show_default=True,
    help="The curve's file, in a folder that the nodes see. Runs that it has already are not repeated.",
)
@click.option(
    "--repeats", type=click.IntRange(1, 20), default=1, help="Runs at each cap; the median counts. Default: 1."
)
@click.option("--parallel", type=click.IntRange(1, 50), default=1, help="Jobs in the queue at a time. Default: 1.")
@click.option(
    "--warm-up",
    "warm_up_s",
    type=Parsed("duration", parse_duration_s),
    help="Leave out this long after the first step. Default: a fifth of the run.",
)
@click.option(
    "--duration",
    "duration_s",
    type=PERIOD,
    help="End a job that reports steps once this much of it is measured. Default: it runs to its end.",
)
@json_option
@config_option
@click.argument("arguments", metavar="-- SBATCH_ARGUMENTS...", nargs=-1, required=True, type=click.UNPROCESSED)
def profile(caps: Sequence[Amount] | None, output: Path, as_json: bool, **values: Any) -> None:
    """Measure a job's throughput and draw at several power caps.

    Write what you would give to sbatch: `slurm-power profile -- --gres=gpu:8 train.sh`. The job must do the same work
    each time, or report its steps. Ctrl-C cancels the jobs and keeps what is measured; the same command goes on from
    there.
    """
    check_arguments(values["arguments"])
    config = load_config(given_config())
    values["caps_w"], store = choose_caps_w(caps, config), RunStore(output)
    ask_events(config, EventsQuery(limit=1))  # Without the recorder, every run would be wasted.
    caught: list[int] = []  # Signals are only listed, so none can fall between submitting a job and noting its id.
    with store.opened(values["arguments"]):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup has it ignored.
                signal.signal(number, lambda which, _: caught.append(which))
        if kept := sum(bool(trial.ok_result or not trial.result) for trial in store.trials):
            _log(f"going on from {counted(kept, 'run')} in {store.folder}")
        sweep = Sweep(
            **values,
            slurm=config.slurm.client(),
            store=store,
            ask_job=partial(ask_job, config),
            log=_log,
            prepare_folder=prepare_folder,
            read_steps=read_steps,
        )
        sweep.run(lambda: bool(caught))
        is_saved = store.save()
    summary = summarize(store.trials, store.path, sweep.missing_caps_w(), config)
    if as_json:
        print_json(summary)
    else:
        _print(summary)
    if caught:
        _log("interrupted; the same command goes on from here")
        click.get_current_context().exit(_INTERRUPTED)
    if not is_saved:
        raise SlurmPowerError(f"cannot write {output}; free some space, and copy it from above")
    if summary["problem"]:
        raise SlurmPowerError(summary["problem"])


def _print(summary: dict[str, Any]) -> None:
    if points := summary["points"]:
        energy = "J/STEP" if summary["unit"] == "steps/s" else "J/RUN"
        _log("")
        Table(("CAP", summary["unit"].upper(), "OF_BEST", "DRAW", energy, "RUNS")).print(
            (
                f"{point['cap_w']}W",
                f"{point['throughput']:.4g}",
                f"{point['share_of_best']:.1%}",
                point["draw_w"] and f"{point['draw_w']:.0f}W",
                point["energy_j"] and f"{point['energy_j']:.0f}",
                point["runs"],
            )
            for point in points
        )
    for note in summary["notes"]:
        _log(f"note: {note}")
    if summary["config"]:
        click.echo(f"\nWrote {printable(summary['file'])}, for `slurm-power plan --curve`.")
        click.echo(f"An admin gives it to dimmerd with these lines:\n\n{summary['config']}", nl=False)
