"""`slurm-power curtail`: asks dimmerd to change or list the curtailments."""

import contextlib
import time
from functools import partial
from typing import Any

import click

from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import Table, print_json
from slurm_power.text import quoted
from slurm_power.units import format_duration, format_instant, format_power, parse_amount, parse_duration_s, parse_start

_DURATION = Parsed("duration", parse_duration_s)
_START = Parsed("time", lambda text: parse_start(text, time.time()))


def _budget(text: str) -> str:
    # A bare 80 would read as 80 W and put a whole panel at the floor.
    with contextlib.suppress(ValueError):
        if not text.strip()[-1:].isdigit():
            return str(parse_amount(text))
    raise ValueError(f"{quoted(text)} is not a budget with a unit; write it like 80% or 150kW")


def _print_curtailments(answer: dict[str, Any]) -> None:
    from slurm_power.wire.status import lost_curtailment

    for device in answer["lost"]:
        click.echo(f"warning: {'; '.join(lost_curtailment(device))}", err=True)
    rows = answer["curtailments"]
    if not rows:
        click.echo("No device is curtailed.")
        return
    Table(("DEVICE", "BUDGET", "CURTAILED TO", "SAFE CAP", "FROM", "RAMP", "UNTIL", "BY")).print(
        (
            row["device"],
            format_power(row["budget_w"]),
            format_power(row["to_w"]),
            None if row["safe_cap_w"] is None else f"{row['safe_cap_w']} W",
            format_instant(row["starts_at"]),
            format_duration(row["ramp_s"]) if row["ramp_s"] else None,
            format_instant(row["ends_at"]) if row["ends_at"] else None,
            row["set_by"],
        )
        for row in rows
    )
    warn = partial(click.echo, err=True)
    for row in rows:
        device, floor_w = row["device"], row["floor_w"]
        if (lower_w := row["held_lower_to_w"]) is not None:
            held = f"{format_power(lower_w)} still holds in place of {format_power(row['to_w'])}"
            step = f"To raise the budget, run `slurm-power curtail {device} --clear` and curtail it again"
            warn(f"note: {device}'s curtailment to {held}, since the lowest one counts. {step}")
        if count := row["nodes_not_enforced"]:
            warn(f"warning: {device} has nodes that are not in enforce mode ({count}); they keep their limits")
        if row["safe_cap_w"] is not None and row["safe_cap_w"] < floor_w:
            warn(f"warning: at full load {device} passes this even at the floor of {format_power(floor_w)} a GPU")


@click.command()
@click.argument("device", required=False, type=Parsed("device", str))
@click.option("--to", type=Parsed("power", _budget), help="The new budget: 80% or 150kW.")
@click.option(
    "--at", "--begin", "starts_at", type=_START, help="Begin then: 18:00, 2027-03-01T18:00, now+2hours. Default: now."
)
@click.option(
    "--for", "for_s", type=_DURATION, help="End it this long after it begins: 2h, 30m. Default: until --clear."
)
@click.option("--ramp", "ramp_s", type=_DURATION, help="Come down over this long. Default: at once.")
@click.option("--clear", is_flag=True, help="End DEVICE's curtailments, planned ones too, or all of them.")
@json_option
@config_option
def curtail(
    device: str | None,
    to: str | None,
    starts_at: float | None,
    for_s: float | None,
    ramp_s: float | None,
    clear: bool,
    as_json: bool,
) -> None:
    """Lower a power device's budget, or list what is curtailed."""
    from slurm_power.config.load import load_contact
    from slurm_power.wire.messages import CurtailRequest
    from slurm_power.wire.rpc import NoResponseError, ask

    if clear and (to, starts_at, for_s, ramp_s) != (None,) * 4:
        raise click.UsageError("--clear takes no --to, --at, --for or --ramp")
    if not clear and (device, to, starts_at, for_s, ramp_s) != (None,) * 5 and None in (device, to):
        raise click.UsageError("name a device and its new budget, as in: curtail rpp1 --to 80%")
    if for_s is not None and not (ramp_s or 0) < for_s <= 365 * 86_400:
        raise click.UsageError("--for must be above 0, longer than --ramp, and at most 365 days")
    if (ramp_s or 0) > 365 * 86_400:
        raise click.UsageError("--ramp must be at most 365 days")
    config = load_contact(given_config())
    request = CurtailRequest(device=device, to=to, starts_at=starts_at, for_s=for_s, ramp_s=ramp_s or 0, clear=clear)
    hosts, port = config.controller.hosts, config.controller.curtail_port
    try:
        answer = ask("dimmerd", hosts, port, config, request)
    except NoResponseError as error:
        if not (clear or device):
            raise
        doubt = "Nothing is changed unless it stopped in mid-answer; once it is back, `slurm-power curtail` shows that"
        raise NoResponseError(f"{error}. {doubt}") from None
    if as_json:
        print_json(answer)
    else:
        _print_curtailments(answer)
