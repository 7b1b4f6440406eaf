"""Decides about silent nodes: when one counts as dead, and when it may be marked DOWN. No I/O.

DOWN makes Slurm restart the node's jobs elsewhere. That needs proof that their old runs cannot write any more: the
node is *fenced* (powered off), or it is *isolated* (its peers cannot reach it, so it is off or has suspended its jobs).
"""

from slurm_power.config.checks import DEAD_NODE
from slurm_power.slurm import hostlist
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, Job, Node
from slurm_power.watchdog.apply import Command
from slurm_power.watchdog.cycle import POLL_S, Cycle, is_empty, is_out_of_service
from slurm_power.watchdog.jobs.slurm_workarounds import manual_down_command
from slurm_power.watchdog.journal import DEAD, Incident
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.watchdog.rate_limits import DeadNodeLimit
from slurm_power.wire.messages import Finding

_SILENT_STATES = ("POWER", "REBOOT", "MAINT", "FUTURE", "DOWN")
# Heartbeats are out of step with each other, and a rack's nodes may not lose their power in the same instant.
_SAME_FAILURE_S = 20
_LAUNCH_TIMEOUT_S = 30  # slurmctld tries a launch for at most this long, or for MessageTimeout.
_LAUNCH_SLACK_S = 2


def _is_expected_silent(node: Node) -> bool:
    return any(state.startswith(_SILENT_STATES) for state in node.states)


def needs_no_watching(node: Node) -> bool:
    """Whether Slurm or an admin expects no answer from it."""
    return _is_expected_silent(node) or (is_out_of_service(node) and is_empty(node))


def dead_finding(node: str, since: float, boot_id: str = "") -> Finding:
    return Finding(
        id=f"{DEAD}-{node}-{since:.0f}",
        node=node,
        time=since,
        check=DEAD_NODE,
        code=DEAD,
        meaning="no answer from agent or slurmd",
        action="requeue",
        is_node_wide=True,
        is_persistent=True,
        boot_id=boot_id,
        remedy="power-cycle",
        advice="Look at its console and its switch port, and power-cycle it through its BMC.",
        evidence="the agent fell silent with no goodbye, and slurmd failed two probes that another node passed",
    )


def watched_silences(cycle: Cycle) -> dict[str, Silence]:
    nodes = cycle.snapshot.nodes
    return {
        name: silence
        for name, silence in cycle.snapshot.silences.items()
        if name in nodes and not needs_no_watching(nodes[name]) and cycle.mode(nodes[name]) != "off"
    }


def find_dead_nodes(cycle: Cycle) -> list[Finding]:
    """Return a finding for each dead node. A node of which only the agent is silent just gets an alert."""
    journal, snapshot, silences = cycle.journal, cycle.snapshot, watched_silences(cycle)
    for name in list(journal.silent_agents):
        if name in snapshot.heartbeats or name not in snapshot.nodes:
            journal.silent_agents.remove(name)
            cycle.emit("agent_back", f"the agent on {name} is back", node=name)
    alerted = set(journal.silent_agents)
    for name, silence in silences.items():
        if silence.verdict in ("answers", "unknown") and name not in alerted:
            journal.silent_agents.append(name)
            slurmd = "slurmd answers" if silence.verdict == "answers" else "a probe of slurmd proves nothing"
            summary = (
                f"the agent on {name} is silent, but {slurmd}, so nothing was done; its GPUs are not watched. "
                f"On {name}: systemctl status slurm-power-agent"
            )
            cycle.emit("agent_silent", summary, node=name, id=f"silent-{name}-{silence.since:.0f}")
    return [dead_finding(name, s.since, s.boot_id) for name, s in silences.items() if s.verdict == "dead"]


def note_death(cycle: Cycle, incident: Incident, since: float) -> None:
    """Drop any proof from an earlier death, and group the node with those that died at about the same time."""
    incident.proof = ""
    incident.group, incident.died_with_others = incident.number, False
    for other in cycle.open_incidents.values():
        cause = other.causes.get(DEAD)
        if cause and other is not incident and abs(cause.finding.time - since) < _SAME_FAILURE_S:
            incident.group = other.group
            incident.died_with_others = other.died_with_others = True
            return


def has_rebooted_under(cycle: Cycle, incident: Incident, started_at: float) -> bool:
    """Whether the dead node is back from a reboot that ended a run which began then. Slurm may not notice that."""
    cause, heartbeat = incident.causes.get(DEAD), cycle.fresh_heartbeat(incident)
    if not (cause and heartbeat) or cause.finding.boot_id in ("", heartbeat.boot_id):
        return False
    return started_at <= cause.finding.time + cycle.settings.pulse_s


def may_still_write(cycle: Cycle, raw_ids: set[int]) -> bool:
    """Whether an old run of these jobs may be alive on a dead node."""
    return any(
        not incident.proof and not raw_ids.isdisjoint(incident.old_runs) and cycle.is_still_dead(incident)
        for incident in cycle.open_incidents.values()
    )


def _jobs_on(cycle: Cycle, name: str) -> list[Job]:
    return [job for job in cycle.snapshot.jobs.values() if job.is_on(name)]


def mark_dead_nodes_down(cycle: Cycle) -> None:
    """Only DOWN makes Slurm stop waiting for a dead node to end its jobs, and only proof allows that."""
    limit = DeadNodeLimit(cycle, watched_silences(cycle))
    unproven = {}  # by node: why there is no proof
    for incident in cycle.open_incidents.values():
        _note_fence_result(cycle, incident)
        if not cycle.is_still_dead(incident):
            continue
        node = cycle.snapshot.nodes[incident.node]
        if "DOWN" in node.states:
            cycle.add_missed_jobs(node.name, incident.old_runs)
        if _is_expected_silent(node):
            continue
        jobs = _jobs_on(cycle, node.name)
        incident.old_runs = sorted({*incident.old_runs, *(job.id.raw for job in jobs)})
        would_kill = any(job.state in HOLDS_NODES and not job.can_requeue for job in jobs)
        if would_kill and not cycle.settings.down_may_kill:
            continue
        if incident.phase not in ("drained", "theirs") or not cycle.may_act(node.name):
            continue
        if why := _seek_proof(cycle, incident, limit, has_jobs=bool(jobs)):
            unproven[node.name] = why
    limit.finish()
    _alert_on_unfenced(cycle, unproven)


def _note_fence_result(cycle: Cycle, incident: Incident) -> None:
    fence, cause = cycle.snapshot.fences.get(incident.node), incident.causes.get(DEAD)
    heartbeat = cycle.fresh_heartbeat(incident)
    if cause and heartbeat and incident.proof == "fenced" and heartbeat.boot_id == cause.finding.boot_id:
        summary = (
            f"{incident.node} is back with no reboot, although its fence said that it was off, so its jobs may have "
            "run twice, and another machine may be off; correct its [[fence]]"
        )
        cycle.emit_once("fence_failed", incident, summary, cause="no reboot")
    if not (fence and cause) or fence.ended_at is None or fence.ended_at < cause.finding.time:
        return
    if fence.error:
        cycle.emit_once("fence_failed", incident, f"{incident.node} could not be powered off: {fence.error}")
    elif incident.proof != "fenced":
        incident.proof, incident.proof_at = "fenced", cycle.now
        summary = f"{incident.node} was powered off, so that its jobs' old runs cannot write; power it on once well"
        cycle.emit_once("fenced", incident, summary)


def _seek_proof(cycle: Cycle, incident: Incident, limit: DeadNodeLimit, *, has_jobs: bool) -> str:
    """Mark the node DOWN if there is proof, or else fence it. Return why no proof can be had, if none can."""
    name = incident.node
    silence = cycle.snapshot.silences.get(name)
    if incident.proof == "fenced":
        _set_down(cycle, incident)
        return ""
    if incident.proof and has_jobs and not silence:  # A crash of slurmctld has undone our DOWN.
        cycle.plan.to_probe_again.append(name)
    if not silence or silence.verdict != "dead" or not limit.admit(incident, silence):
        return ""
    fence, has_fence = cycle.snapshot.fences.get(name), cycle.config.fence_of(name) is not None
    cycle.wake_in(POLL_S)
    if not has_jobs:
        _set_down(cycle, incident)
    elif silence.is_isolated:
        incident.proof, incident.proof_at = "isolated", cycle.now
        _set_down(cycle, incident)
    elif silence.awaits_peers and limit.are_many_silent:
        pass  # A rack whose switch is rebooting comes back by itself, unless it has been powered off.
    elif has_fence and not (fence and fence.error):
        cycle.plan.to_fence.append(name)
    elif not silence.awaits_peers:
        return "its fence has failed" if has_fence else "it has no fence"
    return ""


def _set_down(cycle: Cycle, incident: Incident) -> None:
    """Not during a launch: when slurmctld gives up on that, it requeues the job, even if it runs elsewhere by then."""
    name, timeout_s = incident.node, max(_LAUNCH_TIMEOUT_S, cycle.snapshot.slurm.message_timeout_s)
    earliest = max(int(incident.causes[DEAD].finding.time), cycle.now - timeout_s - _LAUNCH_SLACK_S)
    details = (cycle.detail(job) for job in _jobs_on(cycle, name) if job.state == "RUNNING")
    if any(d and d.batch_host == name and (d.started_at or 0) >= earliest for d in details):
        cycle.wake_in(POLL_S)
    else:
        cycle.add_missed_jobs(name, incident.old_runs)
        cycle.issue(Command(Slurm.set_down, name, cycle.snapshot.nodes[name].reason))


def _alert_on_unfenced(cycle: Cycle, unproven: dict[str, str]) -> None:
    """Page once for the nodes that died together. The alert ends once none of them can hold an old run."""
    journal, incidents = cycle.journal, cycle.open_incidents
    for name, why in unproven.items():
        incident = incidents[name]
        if incident.group not in journal.unfenced_groups:
            journal.unfenced_groups.append(incident.group)
            names = [other.node for other in incidents.values() if other.group == incident.group]
            nodes = hostlist.fold(names)
            summary = (
                f"no answer from {nodes}, where jobs may still be writing, and {why}; they wait for Slurm's timeout. "
                f"To move them sooner, power off, and then: {manual_down_command(cycle.snapshot.slurm, names)}"
            )
            details = {"group": incident.group, "nodes": nodes}
            cycle.emit("not_fenced", summary, node=name, incident=incident.number, details=details)
    waiting = {
        incident.group
        for name, incident in incidents.items()
        if cycle.is_still_dead(incident) and not incident.proof and not needs_no_watching(cycle.snapshot.nodes[name])
    }
    for group in list(journal.unfenced_groups):
        if group not in waiting:
            journal.unfenced_groups.remove(group)
            summary = f"no job waits any more for the dead node of event {group}"
            cycle.emit("not_fenced_ended", summary, details={"group": group})
