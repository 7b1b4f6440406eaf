"""`slurm-power status` and `top`. Each imports its work only when it runs, so that --help stays quick."""

import click

from slurm_power.cli.options import config_option, given_config, json_option
from slurm_power.cli.output import print_json


@click.command()
@click.option("-a", "--all", "is_whole", is_flag=True, help="Fold nothing: every device, job and drained node.")
@json_option
@config_option
def status(is_whole: bool, as_json: bool) -> None:
    """Show what is wrong, what was done about it, and what to do next."""
    import msgspec

    from slurm_power.cli.status_screen import fetch, show
    from slurm_power.config.load import load_contact

    config = load_contact(given_config())
    if as_json:
        print_json(msgspec.to_builtins(fetch(config)))
    else:
        show(config, is_whole=is_whole)


@click.command()
@click.option(
    "-i",
    "--iterate",
    "every_s",
    type=click.IntRange(1, 3600),
    default=2,
    show_default=True,
    metavar="SECONDS",
    help="The time between updates.",
)
@config_option
def top(every_s: int) -> None:
    """Show `status` live, with the latest events. In a pipe, print it once."""
    from slurm_power.cli.status_screen import follow
    from slurm_power.config.load import load_contact

    follow(load_contact(given_config()), every_s)
