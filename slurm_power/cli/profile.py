"""`slurm-power profile`."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import Table, print_json
from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.job.folder import ProgressReader
from slurm_power.planning.profiling.curve import summarize
from slurm_power.planning.profiling.options import ProfileOptions, check_arguments, choose_caps_w, parse_caps
from slurm_power.planning.profiling.run_store import RunStore
from slurm_power.planning.profiling.sweep import Sweep
from slurm_power.recorder.client import ask_events, ask_job
from slurm_power.text import printable, quoted
from slurm_power.units import Amount, parse_duration_s
from slurm_power.wire.messages import EventsQuery

_INTERRUPTED = 130


def _duration_s(text: str) -> float:
    if (seconds := parse_duration_s(text)) < 1:
        raise ValueError(f"{quoted(text)} is too short; give 1s or more")
    return seconds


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
    type=Parsed("duration", _duration_s),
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
    try:
        check_arguments(values["arguments"])
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    config = load_config(given_config())
    options, store = ProfileOptions(caps_w=choose_caps_w(caps, config), **values), RunStore(output)
    ask_events(config, EventsQuery(limit=1))  # Without the recorder, every run would be wasted.
    with store.opened(options.arguments), _catching_signals() as caught:
        if kept := sum(not trial.result or trial.result.outcome == "ok" for trial in store.trials):
            _log(f"going on from {kept} {'run' if kept == 1 else 'runs'} in {store.folder}")
        sweep = Sweep(options, config, store, ask_job=partial(ask_job, config), step_source=ProgressReader, log=_log)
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


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """They are only listed, so that none can fall between submitting a job and noting its id."""
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored.
        numbers.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, lambda which, _: caught.append(which)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _print(summary: dict[str, Any]) -> None:
    if points := summary["points"]:
        unit = summary["unit"].upper()
        energy = "J/STEP" if summary["unit"] == "steps/s" else "J/RUN"
        _log("")
        Table(("CAP", unit, "OF_BEST", "DRAW", energy, "RUNS")).print(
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
        click.echo(
            f"An admin gives it to dimmerd with these lines in slurm-power.toml:\n\n{summary['config']}", nl=False
        )
