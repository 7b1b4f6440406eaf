"""Silent agents and dead nodes. No I/O."""

from slurm_power.config.checks import DEAD_NODE
from slurm_power.slurm import hostlist
from slurm_power.slurm.records import HOLDS_NODES, Node
from slurm_power.watchdog.commands import SetDown
from slurm_power.watchdog.journal import Incident
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.watchdog.turn import Turn, is_empty, is_taken_out
from slurm_power.wire.messages import Finding

DEAD = "dead"
_EXCUSED_STATES = ("POWER", "REBOOT", "MAINT", "FUTURE", "DOWN")
# An older verdict is not acted on: a watchdog that has just started must find the node dead itself.
_VERDICT_LASTS_S = 30


def is_excused(node: Node) -> bool:
    """Slurm or an admin expects no answer from it."""
    return any(state.startswith(_EXCUSED_STATES) for state in node.states) or (is_taken_out(node) and is_empty(node))


def dead_finding(node: str, silence: Silence) -> Finding:
    return Finding(
        id=f"{DEAD}-{node}-{silence.since:.0f}",
        node=node,
        time=silence.since,
        check=DEAD_NODE,
        code=DEAD,
        meaning="no answer from agent or slurmd",
        action="requeue",
        is_node_wide=True,
        is_standing=True,
        remedy="power-cycle",
        advice="Look at its console and its switch port, and power-cycle it through its BMC.",
        evidence="the agent fell silent with no goodbye, and slurmd failed two probes that another node passed",
    )


def find_dead(turn: Turn) -> list[Finding]:
    nodes = turn.snapshot.nodes
    silences = {
        name: silence
        for name, silence in turn.snapshot.silences.items()
        if name in nodes and not is_excused(nodes[name]) and turn.mode(nodes[name]) != "off"
    }
    _alert(turn, silences)
    dead = [name for name, silence in silences.items() if silence.verdict == "dead"]
    begun = {name for name, incident in turn.open.items() if incident.is_down_counted}
    suspects = {name for name, silence in silences.items() if silence.verdict in ("dead", "suspect")} - begun
    is_too_many = len(suspects) + len(turn.journal.downed_at) > turn.limits.max_downs
    acts = turn.config.checks.mode_of(DEAD_NODE) == "enforce"
    _doubt_network(turn, suspects, acts and is_too_many and any(n in suspects and turn.may_act(n) for n in dead))
    return [dead_finding(name, silences[name]) for name in dead if name in begun or not is_too_many]


def _alert(turn: Turn, silences: dict[str, Silence]) -> None:
    journal = turn.journal
    for name in [
        name for name in journal.silent if name in turn.snapshot.heartbeats or name not in turn.snapshot.nodes
    ]:
        journal.silent.remove(name)
        turn.say("agent_back", f"the agent on {name} is back", node=name)
    told = set(journal.silent)
    for name, silence in silences.items():
        if silence.verdict in ("answers", "unknown") and name not in told:
            journal.silent.append(name)
            slurmd = "slurmd answers" if silence.verdict == "answers" else "a probe of slurmd proves nothing"
            summary = (
                f"the agent on {name} is silent, but {slurmd}, so nothing was done; its GPUs are not watched. "
                f"On {name}: systemctl status slurm-power-agent"
            )
            turn.say("agent_silent", summary, node=name, id=f"silent-{name}-{silence.since:.0f}")


def _doubt_network(turn: Turn, suspects: set[str], is_doubted: bool) -> None:
    details = {"brake": "dead-nodes"}
    if is_doubted and not turn.journal.is_network_doubted:
        summary = (
            f"no answer from {hostlist.fold(suspects)}, which makes more than {turn.limits.max_downs} dead nodes in "
            f"{turn.limits.drain_window_s:g} s, so none is marked DOWN; check the network and the power"
        )
        turn.say("brake", summary, details=details | {"nodes": hostlist.fold(suspects)})
        turn.journal.is_network_doubted = True
    elif turn.journal.is_network_doubted and not is_doubted and not (suspects and turn.snapshot.pause):
        turn.say("brake_released", "dead nodes are marked DOWN again", details=details)
        turn.journal.is_network_doubted = False


def mark_down(turn: Turn, incident: Incident) -> None:
    """Only DOWN makes Slurm stop waiting for a dead node to end its jobs."""
    node, cause = turn.snapshot.nodes[incident.node], incident.causes.get(DEAD)
    if not cause or incident.drain not in ("ours", "theirs") or not turn.may_act(node.name):
        return
    is_current = turn.now - cause.heard_at < _VERDICT_LASTS_S and node.name not in turn.snapshot.heartbeats
    if not is_current or any(state.startswith(_EXCUSED_STATES) for state in node.states):
        return
    jobs = [job for job in turn.snapshot.jobs.values() if job.state in HOLDS_NODES and node.name in job.nodes]
    if turn.limits.down_may_kill or all(job.can_requeue for job in jobs):
        turn.do(SetDown(node.name, node.reason))
