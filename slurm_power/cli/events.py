"""`slurm-power events`."""

import time
from typing import Any

import click

from slurm_power.cli import options
from slurm_power.cli.options import Parsed, given_config
from slurm_power.cli.output import Table, print_json
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm.records import check_job_label
from slurm_power.units import format_instant, parse_instant
from slurm_power.wire.limits import MAX_EVENTS

_FOLLOW_EVERY_S = 0.5
_JOBS = Parsed("jobs", lambda text: tuple(map(check_job_label, text.split(","))))
_TIME = Parsed("time", lambda text: parse_instant(text, time.time()))


@click.command()
@click.option("-w", "--nodelist", "nodes", type=options.folded_nodes_type, help="Only these nodes.")
@click.option("-j", "--jobs", type=_JOBS, help="Only these jobs.")
@click.option("-S", "--starttime", "since", type=_TIME, help="Only since then: 2026-03-01T08:00, today, now-2hours.")
@click.option("--limit", type=click.IntRange(1, MAX_EVENTS), default=1000, show_default=True, help="The newest N.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new events; with --json, one object a line.")
@options.noheader_option
@options.parsable_option
@options.json_option
@options.config_option
def events(follow: bool, noheader: bool, parsable: bool, as_json: bool, **filters: Any) -> None:
    """List drains, requeues, dims and other events, oldest first."""
    from msgspec.structs import replace

    from slurm_power.config.load import load_contact
    from slurm_power.recorder.client import ask_recorder
    from slurm_power.wire.messages import EventsQuery

    config, query = load_contact(given_config()), EventsQuery(**filters)
    table = Table(("TIME", "KIND", "NODE", "JOB", "EVENT", "SUMMARY"), noheader=noheader, parsable=parsable)

    def show(found: list[dict[str, Any]]) -> None:
        if as_json:
            print_json({"events": found})
        else:
            table.print(
                (format_instant(e["time"]), e["kind"], e["node"], e["job"], e["event"], e["summary"]) for e in found
            )

    answer = ask_recorder(config, query)
    if answer["is_cut"]:
        click.echo(f"slurm-power: these are the newest {query.limit}; narrow the search, or raise --limit", err=True)
    show(answer["events"])
    last_error = None
    while follow:
        time.sleep(_FOLLOW_EVERY_S)
        try:
            answer, last_error = ask_recorder(config, replace(query, after_sequence=answer["sequence"])), None
            if answer["events"]:
                show(answer["events"])
        except SlurmPowerError as error:  # --follow outlasts a restart of the recorder.
            if str(error) != last_error:
                click.echo(f"slurm-power: {error}; still trying", err=True)
            last_error = str(error)
