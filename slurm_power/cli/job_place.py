"""Why a pending job ranks where it does, in words."""

from collections.abc import Iterator
from typing import Any

from slurm_power.text import printable
from slurm_power.units import format_duration, format_instant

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


def describe_place(job_id: str, queue: dict[str, Any]) -> Iterator[str]:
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
    yield f"Size      {queue['gpus']} {'GPU' if queue['gpus'] == 1 else 'GPUs'}; time limit {limit}"
    yield f"Expected  to run {format_duration(queue['predicted_s'])}, {basis}"
    yield f"Waited    {format_duration(queue['waited_s'])}, against a backlog of {format_duration(queue['backlog_s'])}"
    yield f"Factor    {queue['site_factor']:,}: {setter}"
    yield f"Priority  {queue['priority']:,}, of which {rest:,} is from Slurm's other factors; see `sprio`"
    yield f"Reason    {reason}, says Slurm; backfill may start a job out of turn if it fits a gap"
