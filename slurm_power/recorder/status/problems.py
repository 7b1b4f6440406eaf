"""Puts an overview's problems into words for the person on call: what is wrong, what was done, what to do. No I/O.

The next steps are those of docs/runbook.md.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from slurm_power.history.alerts import SEVERITIES, Severity
from slurm_power.recorder.status.model import CurtailmentView, DeviceView, IncidentView, Overview, Problem, RecoveryView
from slurm_power.slurm import hostlist
from slurm_power.text import counted, printable
from slurm_power.units import format_instant, format_power
from slurm_power.wire.status import lost_curtailment

T = TypeVar("T")

_MAX_NAMED = 3  # in one sentence
_MAX_SEPARATE = 3  # problems of one kind; more are folded into one
_HOSTLIST_CHARACTERS = 40
_RECENT_S = 600.0
_JOB_OUTCOMES = {
    "moving": "being moved",
    "requeued": "requeued",
    "restarted": "running again",
    "held": "held",
    "stays": "left on the node",
    "ended": "not restarted",
}
_WHILE_SILENT: dict[str, tuple[Severity, str]] = {
    "dimmerd": ("critical", "enforced nodes fall to their safe caps by themselves"),
    "watchdog": ("critical", "no node is drained and no job moved until it is back"),
    "a standby": ("warning", "the one on another host is at work"),
    "prioritizer": ("warning", "Slurm goes on scheduling without it"),
}


def _problem(severity: Severity, kind: str, what: str, done: str = "", step: str = "", **more: Any) -> Problem:
    what, done, step = (printable(text, 400) for text in (what, done, step))
    return Problem(severity=severity, kind=kind, what=what, done=done, next=step, **more)


def _is_or_are(items: Sequence[object]) -> str:
    return "is" if len(items) == 1 else "are"


def _name_some(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MAX_NAMED])
    return f"{text} and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else text


def _name_nodes(nodes: Sequence[str]) -> str:
    folded = hostlist.fold(nodes)
    if len(nodes) <= _MAX_NAMED:
        return folded
    if len(folded) > _HOSTLIST_CHARACTERS:
        folded = hostlist.fold(sorted(nodes, key=lambda name: (len(name), name))[:_MAX_NAMED]) + ",..."
    return f"{len(nodes):,} nodes ({folded})"


def _group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In the order of their first members."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _at_level(overview: Overview, *levels: str) -> list[DeviceView]:
    return sorted((device for device in overview.devices if device.level in levels), key=lambda d: -(d.load or 0))


def _with_load(device: DeviceView) -> str:
    if device.load is None:
        return device.name
    return f"{device.rating or device.name} ({'~' if device.is_estimate else ''}{device.load:.0%})"


def _loads(devices: Sequence[DeviceView]) -> str:
    return _name_some([_with_load(device) for device in devices])


def _over_at_floors(devices: Sequence[DeviceView], held_nodes: str) -> Problem:
    what = f"dimming is not enough to keep {_loads(devices)} within budget"
    if all(device.load is not None and device.load < 1 for device in devices):
        what += " at full load"
    done = "the caps there went to their floors"
    if held_nodes:
        done += f"; no new job starts on {_name_nodes(hostlist.expand(held_nodes))}"
    step = "shed other load or cancel jobs there"
    if any(device.effective_w < round(device.budget_w) for device in devices):
        step += ", or ease the curtailment"
    return _problem("critical", "over_budget", what, done, step, nodes=held_nodes)


def _power(overview: Overview) -> Iterator[Problem]:
    if short := _at_level(overview, "short"):
        yield _over_at_floors(short, overview.nodes.get("held", ""))
    if over := _at_level(overview, "over"):
        is_estimate = all(device.is_estimate for device in over)
        what = f"{_loads(over)} {'may be' if is_estimate else _is_or_are(over)} over budget"
        if overview.mode == "enforce" or any(not job.is_observed for job in overview.dimmed):
            yield _problem("warning", "overload", what, "dimmerd lowers the caps there", "shed load if this lasts")
        else:
            severity: Severity = "warning" if is_estimate else "critical"
            done = f"nothing, since the mode is {overview.mode}"
            yield _problem(severity, "overload", what, done, "shed load or cancel jobs")
    if lost := [device for device in overview.devices if device.meter == "lost"]:
        what = f"no meter for {_name_some([device.name for device in lost])}: {lost[0].meter_trouble}"
        done = "the draw is estimated on the safe side, so jobs may be dimmed more"
        yield _problem("warning", "meter_lost", what, done, "check the meter and its network: slurm-power doctor")
    if near := _at_level(overview, "limiting", "near"):
        yield _problem("info", "near_budget", f"near budget: {_loads(near)}")


def _dimmed(overview: Overview) -> Iterator[Problem]:
    for jobs in _group_by(overview.dimmed, lambda job: job.is_observed):
        devices = [name for name, _ in Counter(job.device for job in jobs if job.device).most_common()]
        why = f", for {_name_some(devices)}" if devices else ""
        count = len(jobs) + overview.left_out.get("dimmed", 0)
        if jobs[0].is_observed:
            what = f"{counted(len(jobs), 'job')} would be dimmed{why} (observe mode)"
        elif overview.power.is_stale:
            what = f"{counted(count, 'job')} {'was' if count == 1 else 'were'} dimmed{why}"
        else:
            what = f"{counted(count, 'job')} {'is' if count == 1 else 'are'} dimmed{why}"
        yield _problem("info", "dimmed", what, since=min(job.since for job in jobs))


def _curtailment_problem(curtailment: CurtailmentView) -> Problem:
    device, to_w, starts_at = curtailment.device, format_power(curtailment.to_w), curtailment.starts_at
    if curtailment.is_in_force:
        what, since = f"{device} is curtailed to {to_w}", starts_at
    else:
        what, since = f"{device} will be curtailed to {to_w} from {format_instant(starts_at)}", None
    if curtailment.ends_at:
        what += f" until {format_instant(curtailment.ends_at)}"
    return _problem("info", "curtail", f"{what}, by {curtailment.set_by}", since=since)


def _curtailments(overview: Overview) -> Iterator[Problem]:
    for device in dict.fromkeys(c.device for c in overview.curtailments if c.is_lost):
        what, step = lost_curtailment(device)
        yield _problem("critical", "curtail_lost", what, step=step)
    for group in _group_by((c for c in overview.curtailments if not c.is_lost), lambda c: c.is_in_force):
        if len(group) > _MAX_SEPARATE:
            what = f"{_name_some([c.device for c in group])} {'are' if group[0].is_in_force else 'will be'} curtailed"
            yield _problem("info", "curtail", what, step="slurm-power curtail lists them")
        else:
            yield from map(_curtailment_problem, group)


def _incident_fields(incidents: Sequence[IncidentView]) -> dict[str, Any]:
    return {
        "since": min(incident.since for incident in incidents),
        "nodes": hostlist.fold(incident.node for incident in incidents),
        "events": tuple(incident.event for incident in incidents[:100]),
    }


def _cause(incidents: Sequence[IncidentView]) -> str:
    if len(incidents) == 1:
        return f"{incidents[0].summary} (event {incidents[0].event})"
    if len({incident.summary for incident in incidents}) == 1:
        return incidents[0].summary
    codes = Counter(incident.code for incident in incidents).most_common()
    return _name_some([f"{code} on {count:,}" if len(codes) > 1 else code for code, count in codes])


def _jobs_done(incidents: Sequence[IncidentView]) -> str:
    outcomes = sum((Counter(incident.jobs) for incident in incidents), Counter[str]())
    return (
        ", ".join(f"{counted(n, 'job')} {_JOB_OUTCOMES.get(outcome, outcome)}" for outcome, n in outcomes.items())
        or "no job moved"
    )


def _repair_step(incidents: Sequence[IncidentView]) -> str:
    first, nodes = incidents[0], hostlist.fold(incident.node for incident in incidents)
    if len(incidents) == 1:
        return first.next
    if len(nodes) <= _HOSTLIST_CHARACTERS and all(one.next.startswith("scontrol reboot") for one in incidents):
        return f"scontrol reboot {nodes}"
    return f"slurm-power node {first.node}, and so on for each"


def _incident_stage(incident: IncidentView) -> str:
    if incident.drain != "ours":
        return incident.drain
    if incident.is_kept_out:
        return "kept_out"
    return "probation" if incident.returns_at else "drain"


def _incident_problem(incidents: Sequence[IncidentView], overview: Overview) -> Problem:
    first, fields = incidents[0], _incident_fields(incidents)
    who = f"{_name_nodes([incident.node for incident in incidents])} {_is_or_are(incidents)}"
    cause, jobs = _cause(incidents), _jobs_done(incidents)
    match _incident_stage(first):
        case "withheld":
            if "drains" in overview.brakes:
                done = "not drained, because of the brake on drains"
                step = "look for a common cause: slurm-power events -S now-1hours; drain the truly broken by hand"
            else:
                done, step = "not drained, because of a pause", "slurm-power unpause watchdog, or drain by hand"
            return _problem("critical", "brake", f"{who} faulty and in service: {cause}", done, step, **fields)
        case "due":
            step = "if this lasts: journalctl -u slurm-power-watchdog"
            return _problem("warning", "draining", f"{who} faulty: {cause}", "the drain is on its way", step, **fields)
        case "theirs":
            what = f"{who} faulty, and out for somebody else's reason: {cause}"
            return _problem("warning", "fault", what, jobs, f"slurm-power node {first.node}", **fields)
        case "kept_out":
            step = f"test it under load or send it back; then slurm-power release {first.node}"
            return _problem(
                "warning", "kept_out", f"{who} kept out after repeated faults: {cause}", jobs, step, **fields
            )
        case "probation":
            back = format_instant(max(incident.returns_at or 0 for incident in incidents))
            return _problem("info", "probation", f"{who} mended after {cause}, and due back by {back}", **fields)
    jobs += "; back in service by itself once mended" if first.returns_by_itself else "; out until it is released"
    return _problem("warning", "drain", f"{who} drained: {cause}", jobs, _repair_step(incidents), **fields)


def _incidents(overview: Overview) -> Iterator[Problem]:
    for incidents in _group_by(overview.incidents, _incident_stage):
        by_code = _group_by(incidents, lambda incident: incident.code)
        if len(by_code) > _MAX_SEPARATE:
            yield _incident_problem(incidents, overview)
        else:
            yield from (_incident_problem(group, overview) for group in by_code)
    if faults := overview.observed_faults:
        nodes, codes = list(faults), [code for code, _ in Counter(faults.values()).most_common()]
        what = f"{_name_nodes(nodes)} {_is_or_are(nodes)} faulty and in service: {_name_some(codes)}"
        step = f"slurm-power node {nodes[0]}; drain by hand if need be"
        yield _problem("warning", "would_drain", what, "nothing, in observe mode", step, nodes=hostlist.fold(nodes))
    if "dead_nodes" in overview.brakes:
        done = "drained, but their jobs are left to Slurm, in case the network is at fault"
        step = "check the network and power; once off, one by one: scontrol update NodeName=N State=DOWN Reason=dead"
        yield _problem("critical", "brake", "several nodes stopped answering at once", done, step)


def _recovery_problem(jobs: Sequence[RecoveryView]) -> Problem:
    first = jobs[0]
    who = f"{'jobs' if len(jobs) > 1 else 'job'} {_name_some([job.job for job in jobs])} {_is_or_are(jobs)}"
    where = f"{_name_some(list(dict.fromkeys(j.cause for j in jobs)))} on {_name_nodes(sorted({j.node for j in jobs}))}"
    events = tuple(dict.fromkeys(job.event for job in jobs[:100]))
    fields: dict[str, Any] = {"since": min(job.since for job in jobs), "events": events}
    if first.stage == "stays":
        what, done = f"{who} left on a failed node, after {where}", f"not requeued, since {first.why}"
        return _problem("critical", "not_requeued", what, done, first.next, **fields)
    if first.stage == "held":
        step = f"once its user agrees: scontrol release {first.job}"
        return _problem("critical", "job_held", f"{who} held after {where}", f"held, since {first.why}", step, **fields)
    done = "requeued, at the head of the queue" if first.stage == "requeued" else "the requeue is under way"
    if first.is_stuck:
        step = f"scontrol show job {first.job} has the reason; for Resources, return or free a node"
        return _problem("critical", "recovery_stuck", f"{who} still not running after {where}", done, step, **fields)
    step = "nothing yet; Slurm starts it once there are nodes for it"
    return _problem("warning", "recovery", f"{who} being restarted after {where}", done, step, **fields)


def _recoveries(overview: Overview) -> Iterator[Problem]:
    return map(_recovery_problem, _group_by(overview.recoveries, lambda job: (job.stage, job.is_stuck, job.why)))


def _daemons(overview: Overview) -> Iterator[Problem]:
    sources = {"dimmerd": overview.power, "watchdog": overview.health}
    for instances in _group_by(overview.daemons, lambda daemon: daemon.part):
        part, states = instances[0].part, {daemon.state for daemon in instances}
        is_covered = "up" in states and not (part in sources and sources[part].is_stale)
        for daemon in (daemon for daemon in instances if daemon.state == "silent"):
            severity, done = _WHILE_SILENT["a standby" if is_covered else part]
            step = f"on {daemon.host}: systemctl status slurm-power-{part}"
            what = f"{part} on {daemon.host} is silent"
            yield _problem(severity, "daemon_silent", what, done, step, since=daemon.heard_at)
        if is_covered or "silent" in states:
            continue
        if "awaited" in states:
            yield _problem("warning", "awaited", f"the recorder has just started, and has yet to hear from {part}")
        elif "absent" in states and part == "dimmerd":  # It is off where there is no power tree.
            what = "the config has a power tree, but dimmerd has never been heard, so the draw is unknown"
            yield _problem("warning", "absent", what, step="on the controller: systemctl status slurm-power-dimmerd")
        elif states & {"up", "standby"}:
            what = f"{part} runs, but {'sends no figures' if 'up' in states else 'only as a standby'}"
            yield _problem("warning", "stale", what, step=f"if this lasts: journalctl -u slurm-power-{part}")


def _nodes(overview: Overview) -> Iterator[Problem]:
    if overview.slurm.error:
        done = "caps and budgets are kept without it; drains and requeues wait for it"
        since = overview.slurm.age_s and overview.time - overview.slurm.age_s
        what = f"Slurm cannot be asked: {overview.slurm.error}"
        yield _problem("critical", "slurm", what, done, "scontrol ping", since=since)
    if folded := overview.nodes.get("silent"):
        nodes = hostlist.expand(folded)
        what = f"no word from the agent on {_name_nodes(nodes)}, so nothing watches the GPUs there"
        step = f"on {nodes[0]}: systemctl status slurm-power-agent"
        yield _problem("warning", "agent_silent", what, step=step, nodes=folded)
    if folded := overview.nodes.get("unknown"):
        what = f"no fresh word on the health of {_name_nodes(hostlist.expand(folded))}"
        yield _problem("warning", "unknown", what, step="if this lasts: slurm-power doctor", nodes=folded)
    for groups in _group_by(overview.out_of_service, lambda group: group.is_down):
        nodes, is_down = [node for group in groups for node in hostlist.expand(group.nodes)], groups[0].is_down
        reasons = _name_some([printable(group.reason or "no reason", 60) for group in groups])
        what = f"{_name_nodes(nodes)} {_is_or_are(nodes)} {'down' if is_down else 'drained'} in Slurm: {reasons}"
        severity: Severity = "warning" if is_down or reasons.startswith("pwr:") else "info"
        yield _problem(severity, "out_of_service", what, step="sinfo -R" if is_down else "", nodes=hostlist.fold(nodes))


def _pauses(overview: Overview) -> Iterator[Problem]:
    for pauses in _group_by(overview.pauses, lambda pause: (pause.set_by, pause.set_at, pause.ends_at)):
        first, step = pauses[0], "when its reason is gone: slurm-power unpause"
        if len(pauses) == 1:
            what, step = first.summary, f"{step} {first.part}"
        else:
            what = f"{_name_some([pause.part for pause in pauses])} are paused by {first.set_by}"
            if first.ends_at:
                what += f" until {format_instant(first.ends_at)}"
            if first.reason:
                what += f": {first.reason}"
        yield _problem("warning", "pause", what, "breakers stay protected", step, since=first.set_at)


def _plugins(overview: Overview) -> Iterator[Problem]:
    if hosts := overview.outdated_plugins:
        what = f"Slurm has been upgraded on {_name_nodes(hostlist.expand(hosts))}, and ignores the SPANK plugin there"
        step = "there, and on each upgraded login host: slurm-power install"
        yield _problem("warning", "plugin_outdated", what, "--gpu-power does not work", step, nodes=hosts)


def _warnings(overview: Overview) -> Iterator[Problem]:
    """No event resolves these, so they become notes as they age."""
    for warning in overview.warnings:
        nodes, what = hostlist.expand(warning.nodes), warning.kind
        if nodes:
            what += f" on {_name_nodes(nodes)}"
        elif warning.count > 1:
            what += f" ({warning.count:,} times)"
        last = f"last on {warning.node}" if len(nodes) > 1 and warning.node else "last"
        what += f", {last} at {format_instant(warning.time)}: {warning.summary}"
        if overview.time - warning.time < _RECENT_S:
            step = "slurm-power events -S now-1hours" + (f" -w {warning.node}" if warning.node else "")
            yield _problem("warning", warning.kind, what, step=step, nodes=warning.nodes)
        else:
            yield _problem("info", warning.kind, what, nodes=warning.nodes)


def _omissions(overview: Overview) -> Iterator[Problem]:
    if overview.left_out:
        counts = ", ".join(f"{count:,} of {name}" for name, count in overview.left_out.items())
        yield _problem("info", "left_out", f"too many to list, so the mildest are left out: {counts}")
    if overview.hidden:
        kinds = {"jobs": "other users' jobs", "nodes": "nodes and power", "events": "nodes' warnings"}
        what = f"PrivateData hides {', and '.join(kinds[kind] for kind in overview.hidden)}; root sees all"
        yield _problem("info", "hidden", what)


def problems(overview: Overview) -> list[Problem]:
    """Worst first. Within a severity, a silent daemon leads, since it casts doubt on the rest."""
    finders = (
        _daemons,
        _power,
        _recoveries,
        _incidents,
        _nodes,
        _pauses,
        _dimmed,
        _curtailments,
        _plugins,
        _warnings,
        _omissions,
    )
    found = [problem for find in finders for problem in find(overview)]
    return sorted(found, key=lambda problem: -SEVERITIES.index(problem.severity))
