"""Keeps a restart from losing its container on Slurm 22.05. No I/O.

Before 23.02, slurmd remembers a job for two minutes after its end. It skips the prolog of a new run in that time if
any other job or step has started or ended on the node within 2 s. The plugin makes up for the site's prolog, but cannot
make the container that PrologFlags=Contain asks for.
"""

from slurm_power.watchdog.commands import ClearDelay
from slurm_power.watchdog.cycle import Cycle
from slurm_power.watchdog.journal import Incident, Recovery

PROLOG_FIXED_IN = (23, 2)
_REMEMBERED_S = 240  # two minutes, from an end that a node which was DOWN hears of late
_APART_S = 3  # for one job to be launched, and those 2 s to pass


def would_skip_prolog(cycle: Cycle, incident: Incident, recovery: Recovery) -> bool:
    """Whether the job must not start now, lest it meets another on a node that it had."""
    if cycle.snapshot.release >= PROLOG_FIXED_IN or not cycle.snapshot.prolog_makes_container:
        return False
    # A job of one node had only the one that has failed, unless it was moved off another just before.
    earlier = cycle.journal.requeued_at.get(recovery.job_id, {})
    has_just_moved = any(
        cycle.now - at < _REMEMBERED_S for attempt, at in earlier.items() if attempt != recovery.attempt
    )
    if recovery.node_count < 2 and not has_just_moved:
        return False
    others = (job for job in cycle.snapshot.jobs.values() if job.id.raw not in recovery.parts)
    healthy = set(recovery.old_nodes) - cycle.open.keys()
    is_unknown = has_just_moved or len(recovery.old_nodes) < recovery.node_count
    if is_unknown or any(job.is_on(name) for job in others for name in healthy):
        return True
    cleared = {command.job.id.raw for command in cycle.plan.commands if isinstance(command, ClearDelay)}
    for other_incident, other in cycle.journal.recoveries:
        has_shared = other_incident.node == incident.node or not set(other.old_nodes).isdisjoint(recovery.old_nodes)
        started_at = other.phase_at if other.phase == "pending" else other.restarted_at
        is_starting = other.job_id in cleared or (started_at is not None and 0 <= cycle.now - started_at < _APART_S)
        if other is not recovery and is_starting and has_shared:
            return True
    return False
