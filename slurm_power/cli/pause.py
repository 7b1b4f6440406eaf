"""`slurm-power pause` and `unpause`."""

from typing import Any

import click

from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import Table, print_json
from slurm_power.errors import SlurmPowerError
from slurm_power.units import format_instant, parse_duration_s

_PARTS = ("watchdog", "prioritizer", "dimmer")


def _part(text: str) -> str | None:
    word = text.strip().lower()
    return {"dimmerd": "dimmer", "all": None}.get(word, word)


_part_argument = click.argument("part", required=False, type=Parsed("part", _part, _PARTS))


def _row(pause: dict[str, Any]) -> tuple[str | None, ...]:
    since = None if pause["is_presumed"] else format_instant(pause["set_at"])
    until = format_instant(pause["ends_at"]) if pause["ends_at"] else None
    return pause["part"], since, until, pause["set_by"], pause["reason"] or None


def _send(as_json: bool, **fields: Any) -> None:
    from slurm_power.config.load import load_contact
    from slurm_power.service.pause import ask_pause, check_request
    from slurm_power.wire.messages import PauseRequest

    request = PauseRequest(**fields)
    try:
        check_request(request)
    except SlurmPowerError as error:
        raise click.UsageError(str(error)) from None
    answer = ask_pause(load_contact(given_config()), request)
    if as_json:
        print_json(answer)
    elif not answer["pauses"]:
        click.echo("Nothing is paused.")
    else:
        Table(("PART", "SINCE", "UNTIL", "BY", "REASON")).print(map(_row, answer["pauses"]))


@click.command()
@_part_argument
@click.option(
    "--for",
    "for_s",
    type=Parsed("duration", parse_duration_s),
    help="End it after this long: 2h, 30m. Default: until `unpause`.",
)
@click.option("--reason", type=Parsed("text", str.strip), default="", help="For whoever finds it paused.")
@click.option("--list", "only_list", is_flag=True, help="Show what is paused, and change nothing.")
@json_option
@config_option
def pause(part: str | None, for_s: float | None, reason: str, only_list: bool, as_json: bool) -> None:
    """Stop drains, requeues and reordering. Caps go on protecting the breakers.

    PART is watchdog, prioritizer, or dimmer (only its requeues). Default: all three.
    """
    if only_list and (part or reason or for_s is not None):
        raise click.UsageError("--list takes no PART, --for or --reason")
    _send(as_json, verb="list" if only_list else "pause", part=part, for_s=for_s, reason=reason)


@click.command()
@_part_argument
@json_option
@config_option
def unpause(part: str | None, as_json: bool) -> None:
    """End a pause.

    PART is watchdog, prioritizer or dimmer. Default: all three.
    """
    _send(as_json, verb="unpause", part=part)
