"""The watchdog's metrics. No I/O."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from slurm_power.config.schema import Config
from slurm_power.service.metrics import Metric, by
from slurm_power.watchdog.journal import DrainState, Journal, LimitName, Recovery

MAX_CODES = 20


def _state_label(recovery: Recovery, stuck_s: float, now: float) -> str:
    if recovery.outcome == "held":
        return "held"
    if recovery.outcome == "stays":
        return "not_requeued"
    return "stuck" if recovery.is_stuck(stuck_s, now) else "moving"


def figures(journal: Journal, live_agents: int, config: Config, now: float) -> Iterator[Metric]:
    incidents = journal.open_incidents
    drains = Counter(dict.fromkeys(get_args(DrainState), 0))
    drains.update(incident.drain for incident in incidents)
    yield by("drain", "watchdog_incidents", "Nodes with an open incident, by the state of their drain.", drains)

    codes = dict(Counter(incident.finding.code for incident in incidents).most_common(MAX_CODES))
    if rest := len(incidents) - sum(codes.values()):
        codes["other"] = rest
    yield by("code", "watchdog_faults", f"The same nodes, by the {MAX_CODES} commonest causes.", codes)

    states = Counter(dict.fromkeys(("moving", "stuck", "held", "not_requeued"), 0))
    states.update(_state_label(r, config.watchdog.stuck_s, now) for _, r in journal.recoveries if r.is_under_way)
    yield by("state", "watchdog_recoveries", "Jobs that a fault has hit, and that do not yet run again.", states)

    tripped = {name: name in journal.tripped_limits for name in get_args(LimitName)}
    yield by("brake", "watchdog_braked", "1 while a brake holds the watchdog back.", tripped)
    agents = {"alive": live_agents, "silent": len(journal.silent_agents)}
    yield by("state", "watchdog_agents", "Agents that are heard, and silent ones on nodes that may be at work.", agents)
