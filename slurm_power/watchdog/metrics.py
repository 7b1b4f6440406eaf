"""The watchdog's metrics. No I/O."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from slurm_power.config.schema import Config
from slurm_power.service.metrics import Metric, by
from slurm_power.watchdog.jobs.recovery import is_stuck
from slurm_power.watchdog.journal import DrainState, Journal, Recovery

MAX_CODES = 20
_STAYING = {"held": "held", "stays": "not_requeued"}


def _state(recovery: Recovery, stuck_s: float, now: float) -> str:
    return _STAYING.get(recovery.outcome) or ("stuck" if is_stuck(recovery, stuck_s, now) else "moving")


def figures(journal: Journal, alive: int, config: Config, now: float) -> Iterator[Metric]:
    """`alive` is the number of agents whose heartbeats are heard."""
    incidents = [incident for incident in journal.incidents.values() if incident.is_open]
    drains = Counter(dict.fromkeys(get_args(DrainState), 0))
    drains.update(incident.drain for incident in incidents)
    yield by("drain", "watchdog_incidents", "Nodes with an open incident, by the state of their drain.", drains)

    codes = dict(Counter(incident.finding.code for incident in incidents).most_common(MAX_CODES))
    if rest := len(incidents) - sum(codes.values()):
        codes["other"] = rest
    yield by("code", "watchdog_faults", f"The same nodes, by the {MAX_CODES} commonest causes.", codes)

    states = Counter(dict.fromkeys(("moving", "stuck", *_STAYING.values()), 0))
    states.update(_state(r, config.watchdog.stuck_s, now) for _, r in journal.recoveries if r.is_under_way)
    yield by("state", "watchdog_recoveries", "Jobs that a fault has hit, and that do not yet run again.", states)

    brakes = {name: name in journal.brakes for name in ("drains", "dead-nodes")}
    yield by("brake", "watchdog_braked", "1 while a brake holds the watchdog back.", brakes)
    agents = {"alive": alive, "silent": len(journal.silent)}
    yield by("state", "watchdog_agents", "Agents that are heard, and silent ones on nodes that may be at work.", agents)
