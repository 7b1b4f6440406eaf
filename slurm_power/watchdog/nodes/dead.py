"""Silent agents, dead nodes, and the proof that a dead node's old runs cannot write. No I/O."""

from slurm_power.config.checks import DEAD_NODE
from slurm_power.slurm import hostlist
from slurm_power.slurm.records import HOLDS_NODES, REQUEUE_FIXED_IN, JobStatus, Node
from slurm_power.watchdog.commands import SetDown
from slurm_power.watchdog.cycle import WATCHFUL_S, Cycle, is_empty, is_taken_out
from slurm_power.watchdog.journal import DEAD, Incident
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.watchdog.rate_limits import DeadNodeLimit
from slurm_power.wire.messages import Finding

_EXCUSED_STATES = ("POWER", "REBOOT", "MAINT", "FUTURE", "DOWN")
# Heartbeats are out of step with each other, and a rack's nodes may not lose their power in the same instant.
_TOGETHER_S = 20
_LAUNCH_TAKES_S, _LAUNCH_SLACK_S = 30, 2  # slurmctld tries for at most this long, or for MessageTimeout.


def _is_expected_silent(node: Node) -> bool:
    return any(state.startswith(_EXCUSED_STATES) for state in node.states)


def is_excused(node: Node) -> bool:
    """Slurm or an admin expects no answer from it."""
    return _is_expected_silent(node) or (is_taken_out(node) and is_empty(node))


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
        is_standing=True,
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
        if name in nodes and not is_excused(nodes[name]) and cycle.mode(nodes[name]) != "off"
    }


def find_dead(cycle: Cycle) -> list[Finding]:
    silences = watched_silences(cycle)
    _tell_of_silent_agents(cycle, silences)
    return [dead_finding(name, s.since, s.boot_id) for name, s in silences.items() if s.verdict == "dead"]


def _tell_of_silent_agents(cycle: Cycle, silences: dict[str, Silence]) -> None:
    journal, snapshot = cycle.journal, cycle.snapshot
    for name in [name for name in journal.silent if name in snapshot.heartbeats or name not in snapshot.nodes]:
        journal.silent.remove(name)
        cycle.say("agent_back", f"the agent on {name} is back", node=name)
    told = set(journal.silent)
    for name, silence in silences.items():
        if silence.verdict in ("answers", "unknown") and name not in told:
            journal.silent.append(name)
            slurmd = "slurmd answers" if silence.verdict == "answers" else "a probe of slurmd proves nothing"
            summary = (
                f"the agent on {name} is silent, but {slurmd}, so nothing was done; its GPUs are not watched. "
                f"On {name}: systemctl status slurm-power-agent"
            )
            cycle.say("agent_silent", summary, node=name, id=f"silent-{name}-{silence.since:.0f}")


def note_death(cycle: Cycle, incident: Incident, since: float) -> None:
    incident.group, incident.proof, incident.died_with_others = incident.number, "", False
    for other in cycle.open.values():
        cause = other.causes.get(DEAD)
        if cause and other is not incident and abs(cause.finding.time - since) < _TOGETHER_S:
            incident.group, incident.died_with_others, other.died_with_others = other.group, True, True
            return


def is_away(cycle: Cycle, incident: Incident) -> bool:
    """It was found dead, and has not been heard since."""
    return incident.is_open and DEAD in incident.causes and not cycle.heartbeat_since(incident)


def has_rebooted_under(cycle: Cycle, incident: Incident, started_at: float) -> bool:
    """Whether the node is back from a boot that has ended its part of a run, which Slurm may not notice."""
    cause, heartbeat = incident.causes.get(DEAD), cycle.heartbeat_since(incident)
    if not (cause and heartbeat) or cause.finding.boot_id in ("", heartbeat.boot_id):
        return False
    return started_at <= cause.finding.time + cycle.limits.pulse_s


def may_still_write(cycle: Cycle, raw_ids: set[int]) -> bool:
    """Whether an old run of that job may be alive on a dead node."""
    return any(
        not incident.proof and not raw_ids.isdisjoint(incident.old_runs) and is_away(cycle, incident)
        for incident in cycle.open.values()
    )


def _jobs_on(cycle: Cycle, name: str) -> list[JobStatus]:
    return [job for job in cycle.snapshot.jobs.values() if job.is_on(name)]


def stop_old_runs(cycle: Cycle) -> None:
    """Only DOWN makes Slurm stop waiting for a dead node to end its jobs, and only proof allows that."""
    limit, unfenced = DeadNodeLimit(cycle, watched_silences(cycle)), {}
    for incident in cycle.open.values():
        _note_fence(cycle, incident)
        node = cycle.snapshot.nodes[incident.node]
        if "DOWN" in node.states and is_away(cycle, incident):
            cycle.note_missed(node.name, incident.old_runs)
        if not is_away(cycle, incident) or _is_expected_silent(node):
            continue
        jobs = _jobs_on(cycle, node.name)
        incident.old_runs = sorted({*incident.old_runs, *(job.id.raw for job in jobs)})
        would_kill = any(job.state in HOLDS_NODES and not job.can_requeue for job in jobs)
        if would_kill and not cycle.limits.down_may_kill:
            continue
        is_out = incident.phase in ("drained", "theirs")
        if is_out and cycle.may_act(node.name) and (why := _mark_down(cycle, incident, limit, has_jobs=bool(jobs))):
            unfenced[node.name] = why
    limit.finish()
    _tell_of_unfenced(cycle, unfenced)


def _note_fence(cycle: Cycle, incident: Incident) -> None:
    fence, cause = cycle.snapshot.fences.get(incident.node), incident.causes.get(DEAD)
    heartbeat = cycle.heartbeat_since(incident)
    if cause and heartbeat and incident.proof == "fenced" and heartbeat.boot_id == cause.finding.boot_id:
        summary = (
            f"{incident.node} is back with no reboot, although its fence said that it was off, so its jobs may have "
            "run twice, and another machine may be off; correct its [[fence]]"
        )
        cycle.tell("fence_failed", incident, summary, cause="no reboot")
    if not (fence and cause) or fence.ended_at is None or fence.ended_at < cause.finding.time:
        return
    if fence.error:
        cycle.tell("fence_failed", incident, f"{incident.node} could not be powered off: {fence.error}")
    elif incident.proof != "fenced":
        incident.proof, incident.proof_at = "fenced", cycle.now
        summary = (
            f"{incident.node} was powered off, so that its jobs' old runs cannot write; power it on once it is well"
        )
        cycle.tell("fenced", incident, summary)


def _has_launch_under_way(cycle: Cycle, incident: Incident) -> bool:
    """When slurmctld gives up on a launch, it requeues that job, even if it has been restarted elsewhere meanwhile."""
    snapshot, silent_since = cycle.snapshot, int(incident.causes[DEAD].finding.time)
    earliest = max(silent_since, cycle.now - max(_LAUNCH_TAKES_S, snapshot.message_timeout_s) - _LAUNCH_SLACK_S)
    details = (snapshot.details.get(job.id.raw) for job in _jobs_on(cycle, incident.node) if job.state == "RUNNING")
    return any(d and d.batch_host == incident.node and (d.started_at or 0) >= earliest for d in details)


def _set_down(cycle: Cycle, incident: Incident, node: Node) -> None:
    if _has_launch_under_way(cycle, incident):
        cycle.wake_in(WATCHFUL_S)
        return
    cycle.note_missed(node.name, incident.old_runs)
    cycle.do(SetDown(node.name, node.reason))


def _mark_down(cycle: Cycle, incident: Incident, limit: DeadNodeLimit, *, has_jobs: bool) -> str:
    """Return why its jobs are left to Slurm for want of proof, if they are."""
    node, silence = cycle.snapshot.nodes[incident.node], cycle.snapshot.silences.get(incident.node)
    if incident.proof == "fenced":
        _set_down(cycle, incident, node)
        return ""
    if incident.proof and has_jobs and not silence:  # A crash of slurmctld has undone our DOWN.
        cycle.plan.recalled.append(node.name)
    if not silence or silence.verdict != "dead" or not limit.admits(incident, silence):
        return ""
    fence, has_fence = cycle.snapshot.fences.get(node.name), cycle.config.fence_of(node.name) is not None
    has_failed = fence is not None and bool(fence.error)
    cycle.wake_in(WATCHFUL_S)
    if silence.is_isolated or not has_jobs:
        if has_jobs:
            incident.proof, incident.proof_at = "isolated", cycle.now
        _set_down(cycle, incident, node)
    elif silence.awaits_peers and limit.is_many:
        pass  # A rack whose switch is rebooting comes back by itself, unless it has been powered off.
    elif has_fence and not has_failed:
        cycle.plan.fences.append(node.name)
    elif not silence.awaits_peers:
        return "its fence has failed" if has_fence else "it has no fence"
    return ""


def _down_by_hand(cycle: Cycle, names: list[str]) -> str:
    """An old Slurm breaks a job whose nodes go DOWN at once, unless the watchdog has seen it in between."""
    nodes = hostlist.fold(names)
    if len(names) < 2 or cycle.snapshot.release >= REQUEUE_FIXED_IN:
        return f"scontrol update NodeName={nodes} State=DOWN Reason=dead"
    one = "scontrol update NodeName=$n State=DOWN Reason=dead"
    return f"for n in $(scontrol show hostnames {nodes}); do {one}; sleep 3; done"


def _tell_of_unfenced(cycle: Cycle, unfenced: dict[str, str]) -> None:
    """One page for the nodes that died together. It ends once none of them holds a job's old run."""
    journal = cycle.journal
    for name, why in unfenced.items():
        incident = cycle.open[name]
        if incident.group not in journal.unfenced:
            journal.unfenced.append(incident.group)
            names = [other.node for other in cycle.open.values() if other.group == incident.group]
            nodes = hostlist.fold(names)
            summary = (
                f"no answer from {nodes}, where jobs may still be writing, and {why}; they wait for Slurm's timeout. "
                f"To move them sooner, power off, and then: {_down_by_hand(cycle, names)}"
            )
            details = {"group": incident.group, "nodes": nodes}
            cycle.say("not_fenced", summary, node=name, incident=incident.number, details=details)
    waiting = {incident.group for incident in cycle.open.values() if holds_old_runs(cycle, incident)}
    for group in [group for group in journal.unfenced if group not in waiting]:
        journal.unfenced.remove(group)
        cycle.say(
            "not_fenced_ended", f"no job waits any more for the dead node of event {group}", details={"group": group}
        )


def holds_old_runs(cycle: Cycle, incident: Incident) -> bool:
    return is_away(cycle, incident) and not incident.proof and not is_excused(cycle.snapshot.nodes[incident.node])
