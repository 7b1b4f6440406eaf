"""One word for each node, from Slurm, the watchdog, dimmerd and the agents. No I/O."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

from slurm_power.config.schema import Config
from slurm_power.recorder.status.liveness import Heard
from slurm_power.recorder.status.model import Health, OutOfService
from slurm_power.slurm import hostlist
from slurm_power.slurm.node_groups import NodeGroup
from slurm_power.wire.status import HealthStatus

_OF_AGENT: dict[str, Health] = {"up": "ok", "silent": "silent", "awaited": "unknown"}


def _is_left_alone(config: Config, node: str) -> bool:
    return config.mode_of("caps", node) == config.mode_of("dimmer", node) == config.mode_of("watchdog", node) == "off"


def _by_agents(
    config: Config, agents: Mapping[str, Heard], groups: Sequence[NodeGroup], pulseless: Sequence[str]
) -> dict[str, Health]:
    in_slurm = [node for group in groups for node in group.nodes]
    health: dict[str, Health] = dict.fromkeys([*config.tree.feeds, *in_slurm], "unwatched")
    for node, heard in agents.items():
        if heard.presence == "up" or node in health or not groups:  # Or else it has left the cluster.
            health[node] = _OF_AGENT[heard.presence]
    health |= dict.fromkeys(pulseless, "silent")
    return health | {n: "unwatched" for n, word in health.items() if word == "silent" and _is_left_alone(config, n)}


def node_health(
    config: Config,
    agents: Mapping[str, Heard],
    groups: Sequence[NodeGroup],
    bulletin: HealthStatus,
    held: Sequence[str],
    *,
    is_blind: bool,
) -> dict[Health, list[str]]:
    """Worst first. `is_blind` if neither Slurm nor the watchdog can vouch for a node."""
    health = _by_agents(config, agents, groups, bulletin.silent)
    health |= {node: "held" for node in held if health.get(node) != "silent"}
    health |= {node: "faulty" for node, _ in bulletin.observed}
    for group in groups:
        if group.service == "drained":
            health |= dict.fromkeys(group.nodes, "drained" if group.reason.startswith("pwr:") else "out")
        elif group.service == "down":
            health |= dict.fromkeys(group.nodes, "down")
        elif group.service == "asleep":  # One whose agent speaks is awake all the same.
            health |= {node: "asleep" for node in group.nodes if health[node] not in ("ok", "held")}
    for incident in bulletin.incidents:
        if health.get(incident.node) != "down":
            by_drain: dict[str, Health] = {"ours": "drained", "theirs": "out"}
            health[incident.node] = by_drain.get(incident.drain, "faulty")
    nodes: dict[Health, list[str]] = {word: [] for word in get_args(Health)}
    for node, word in health.items():
        nodes["unknown" if is_blind and word == "ok" else word].append(node)
    return {word: names for word, names in nodes.items() if names}


def out_of_service(groups: Sequence[NodeGroup], bulletin: HealthStatus) -> list[OutOfService]:
    """Those that are down first, and then the largest groups."""
    explained = {incident.node for incident in bulletin.incidents}
    alike: dict[tuple[bool, str], set[str]] = defaultdict(set)
    for group in groups:
        if group.service in ("drained", "down") and (nodes := set(group.nodes) - explained):
            alike[group.service == "down", group.reason] |= nodes
    return [
        OutOfService(nodes=hostlist.fold(nodes), reason=reason[:200] or None, is_down=is_down)
        for (is_down, reason), nodes in sorted(alike.items(), key=lambda item: (not item[0][0], -len(item[1])))
    ]
