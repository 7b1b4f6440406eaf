"""`slurm-power job`: a job's limits and attempts, why it was slow, and why a pending job ranks where it does."""

from collections.abc import Iterator
from typing import Any

import click

from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import Table, print_json
from slurm_power.slurm import hostlist
from slurm_power.slurm.records import check_job_label
from slurm_power.text import counted, printable
from slurm_power.units import format_duration, format_energy, format_instant

_FACTOR_SETTERS = {
    "prioritizer": "set by the prioritizer, out of {strength:,}",
    "another": "not the prioritizer's to change; an admin or a plugin may have set it",
    "observe": "the prioritizer only observes this partition",
    "off": "the prioritizer is off in this partition",
    "paused": "the prioritizer is paused",
}
_PREDICTION_BASES = {
    "similar jobs": "from its user's finished jobs of this name, size and time limit",
    "the user's jobs": "from its user's finished jobs of this size and time limit",
    "time limit": "which is its time limit",
}


def describe_queue_position(job_id: str, queue: dict[str, Any]) -> Iterator[str]:
    """Why a pending job ranks where it does."""
    reason, as_of = printable(queue["reason"] or "None"), format_instant(queue["time"])[-8:]
    if not queue["place"]:
        yield f"Job {job_id} is pending, and gets a place in the queue once it is eligible; Slurm's reason is {reason}."
        return
    limit = format_duration(queue["time_limit_s"]) if queue["time_limit_s"] else "none"
    setter = _FACTOR_SETTERS.get(queue["set_by"], "").format_map(queue)
    basis = _PREDICTION_BASES.get(queue["predicted_from"], "")
    if queue["predicted_from"] == "time limit" and not queue["time_limit_s"]:
        basis = "as it has no time limit"
    rest = queue["priority"] - queue["site_factor"]
    pool = printable(",".join(queue["partitions"]), 80)
    yield f"Job {job_id} is pending: number {queue['place']:,} of {queue['jobs']:,} in {pool}, as of {as_of}"
    yield f"Policy    {queue['policy']}: {queue['rule']}; by that alone it is number {queue['policy_place']:,}"
    yield f"Size      {counted(queue['gpus'], 'GPU')}; time limit {limit}"
    yield f"Expected  to run {format_duration(queue['predicted_s'])}, {basis}"
    yield f"Waited    {format_duration(queue['waited_s'])}, against a backlog of {format_duration(queue['backlog_s'])}"
    yield f"Factor    {queue['site_factor']:,}: {setter}"
    yield f"Priority  {queue['priority']:,}, of which {rest:,} is from Slurm's other factors; see `sprio`"
    yield f"Reason    {reason}, says Slurm; backfill may start a job out of turn if it fits a gap"


# What set a limit, and the user's next step.
_SOURCES = {
    "flag": ("--gpu-power", "A higher --gpu-power would run faster, and use more power."),
    "default": ("the site's default", "Ask for more with --gpu-power."),
    "bound": ("the site's bounds", "That is the most that this partition, QOS and account allow."),
    "site": ("the GPU's own limit", "That is usual for a GPU at full load."),
    "shared": ("another job on the same GPU", "Ask for whole GPUs to choose the limit yourself."),
    "external": ("a limit from outside the node, as by its BMC", "No --gpu-power can lift it; ask your admins."),
    "dimmer": ("dimmerd", "That device was near its power budget. Jobs of a higher --power-tier are dimmed later."),
    "safe_cap": ("the safe cap (no dimmerd)", "Those nodes had no word from dimmerd; tell your admins."),
    "uncapped": ("a GPU that took no cap", ""),
}
_SLOWDOWNS = {"thermal": "heat", "power_brake": "the power supply's brake", "hardware": "the hardware's own protection"}
_LAG_CAUSES = _SLOWDOWNS | {"limit": "a lower power limit", "setting": "its clock setting", "unknown": "not known"}
_MAX_NAMED = 3


def _name_gpus(found: dict[str, Any]) -> str:
    names = ", ".join(f"{gpu['node']} gpu{gpu['index']}" for gpu in found["gpus"][:_MAX_NAMED])
    return f"{names} and {found['count'] - _MAX_NAMED:,} more" if found["count"] > _MAX_NAMED else names


def _describe_limit(limit: dict[str, Any], tier: str) -> tuple[str, str]:
    source, time = limit["source"], format_duration(limit["seconds"])
    if cause := _SLOWDOWNS.get(source):
        return f"{_name_gpus(limit)} slowed for {time}, by {cause}.", "  Tell your admins; the job is not at fault."
    by, advice = _SOURCES.get(source, (source, ""))
    if limit["device"]:
        by += f" for {limit['device']}"
    if source == "dimmer" and not limit["device"]:
        advice = "dimmerd lends power in steps, at a job's start and after dimming."
    elif source == "dimmer" and tier == "critical":
        advice = "That device was near its power budget, even with every lower tier dimmed."
    watts = _watts_range([limit["min_w"], limit["max_w"]])
    return f"Held at {watts} for {time} on {limit['nodes']}, by {by}.", f"  {advice}"


def describe_slowness(report: dict[str, Any]) -> Iterator[str]:
    """Why the job was slow: a line for each finding, and an indented one for its next step."""
    for limit in report["bound_by"]:
        yield from _describe_limit(limit, report["tier"])
    count, lagging = report["lagging"]["count"], report["lagging"]["gpus"]
    for gpu in lagging[:_MAX_NAMED]:
        own, usual, cause = gpu["clock_mhz"], gpu["others_mhz"], _LAG_CAUSES.get(gpu["cause"], gpu["cause"])
        lag = f"lagged by {1 - own / usual:.0%}, at {own} MHz against the others' {usual}"
        yield f"{gpu['node']} gpu{gpu['index']} {lag}. The cause: {cause}."
    if count > _MAX_NAMED:
        yield f"So did {count - _MAX_NAMED:,} more."
    if nodes := ",".join(dict.fromkeys(gpu["node"] for gpu in lagging if gpu["cause"] != "limit")):
        yield f"  A synchronous job runs at its slowest GPU's pace. Tell your admins; until then, use --exclude={nodes}"
    if (busy_share := report["busy_share"]) is None:
        yield "The GPUs' clocks were not read for most of the job, so what held it back is not known."
        return
    if not report["bound_by"]:
        yield "No limit held it back" + ("." if count else ", and no GPU lagged.")
    if report["unused"]["count"]:
        yield f"{_name_gpus(report['unused'])} did no work."
        yield "  Ask for fewer GPUs, or check that the job starts a rank on each."
    elif busy_share < 0.5:
        yield f"Its GPUs were at work for {busy_share:.0%} of the time."
        yield "  Look at its start-up, data loading and checkpoints."


def _watts_range(values: list[int]) -> str:
    low, high = min(values), max(values)
    return f"{low} W" if low == high else f"{low}-{high} W"


def _limit_rows(limits: list[dict[str, Any]]) -> Iterator[tuple[str | None, ...]]:
    """One row for each source and device, since a restore passes through many limits."""
    for source, device in dict.fromkeys((limit["source"], limit["device"]) for limit in limits):
        spans = [limit for limit in limits if (limit["source"], limit["device"]) == (source, device)]
        seconds = sum(span["seconds"] for span in spans)
        why = _SOURCES.get(source, (source,))[0] + (f", to keep {device} within its budget" if device else "")
        known_s = [span["bound_s"] for span in spans if span["bound_s"] is not None]
        bound = format_duration(sum(known_s)) if known_s else None
        yield _watts_range([span["watts"] for span in spans]), format_duration(seconds), bound, why


def _attempt_row(attempt: dict[str, Any]) -> tuple[object, ...]:
    outcome = attempt["cause"] or ("ended" if attempt["has_ended"] else "running")
    if attempt["cause"] and attempt["event"]:
        outcome += f", event {attempt['event']}"
    times = format_instant(attempt["started_at"]), format_duration(attempt["seconds"])
    return attempt["job_id"], *times, hostlist.fold(attempt["nodes"]), attempt["gpus"], outcome


def _print_report(report: dict[str, Any]) -> None:
    attempts = report["attempts"]
    caps_w = [attempt["cap_w"] for attempt in attempts if attempt["cap_w"]]
    cap = f"cap {_watts_range(caps_w)} per GPU" if caps_w else "no cap"
    unapplied = "" if report["mode"] == "enforce" else f" (not applied: the mode is {report['mode']})"
    energy = "unknown" if report["energy_j"] is None else format_energy(report["energy_j"])
    about = "about " if report["energy_is_estimate"] and report["energy_j"] is not None else ""
    parts = len({attempt["job_id"] for attempt in attempts})
    summed = f" (times are summed over its {parts} parts)" if parts > 1 else ""
    click.echo(f"Job {report['job_id']}: {cap}{unapplied}, tier {report['tier']}")
    click.echo(f"GPU energy {about}{energy}; dimmed for {format_duration(report['dimmed_s'])}{summed}\n")
    click.echo("\n".join(map(printable, describe_slowness(report))) + "\n")
    if report["limits"]:
        Table(("LIMIT", "TIME", "REACHED", "SET BY")).print(_limit_rows(report["limits"]))
        click.echo()
    Table(("JOB", "START", "TIME", "NODES", "GPUS", "OUTCOME")).print(map(_attempt_row, attempts))


@click.command()
@click.argument("job_id", metavar="JOBID", type=Parsed("job", check_job_label))
@json_option
@config_option
def job(job_id: str, as_json: bool) -> None:
    """Show what slowed a job, its energy and its restarts, or why a pending one ranks where it does.

    JOBID is 1234, 1234_7 or 1234+0. The id of a whole array or heterogeneous job sums its parts.
    """
    from slurm_power.config.load import load_contact
    from slurm_power.recorder.client import ask_job

    report = ask_job(load_contact(given_config()), job_id)
    if as_json:
        print_json(report)
        return
    if report["attempts"]:
        _print_report(report)
    if queue := report["queue"]:
        click.echo("\n".join(describe_queue_position(job_id, queue)))
