"""Puts an overview's problems into words for the person on call: what is wrong, what was done, what to do. No I/O.

The next steps are those of docs/runbook.md.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from slurm_power.history.alerts import SEVERITIES, Severity
from slurm_power.recorder.status.model import DeviceView, IncidentView, Overview, Problem, RecoveryView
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


def _is_or_are(items: Sequence[object]) -> str:
    return "is" if len(items) == 1 else "are"


def _name_some(items: Iterable[str]) -> str:
    names = list(items)
    text = ", ".join(names[:_MAX_NAMED])
    return f"{text} and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else text


def _name_nodes(nodes: Sequence[str]) -> str:
    folded = hostlist.fold(nodes)
    if len(nodes) <= _MAX_NAMED:
        return folded
    if len(folded) > _HOSTLIST_CHARACTERS:
        folded = hostlist.fold(sorted(nodes, key=lambda name: (len(name), name))[:_MAX_NAMED]) + ",..."
    return f"{len(nodes):,} nodes ({folded})"


def _until(ends_at: float | None) -> str:
    return f" until {format_instant(ends_at)}" if ends_at else ""


def _group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In the order of their first members."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _with_load(device: DeviceView) -> str:
    about = "~" if device.is_estimate else ""
    return device.name if device.load is None else f"{device.rating or device.name} ({about}{device.load:.0%})"


def _power(overview: Overview) -> Iterator[Problem]:
    devices, held = sorted(overview.devices, key=lambda device: -(device.load or 0)), overview.nodes.get("held", "")
    if short := [device for device in devices if device.level == "short"]:
        what = f"dimming is not enough to keep {_name_some(map(_with_load, short))} within budget"
        done, step = "the caps there went to their floors", "shed other load or cancel jobs there"
        if all(device.load is not None and device.load < 1 for device in short):
            what += " at full load"
        if held:
            done += f"; no new job starts on {_name_nodes(hostlist.expand(held))}"
        if any(device.effective_w < round(device.budget_w) for device in short):
            step += ", or ease the curtailment"
        yield Problem("critical", "over_budget", what, done, step, nodes=held)
    if over := [device for device in devices if device.level == "over"]:
        is_estimate = all(device.is_estimate for device in over)
        what = f"{_name_some(map(_with_load, over))} {'may be' if is_estimate else _is_or_are(over)} over budget"
        if overview.mode == "enforce" or any(not job.is_observed for job in overview.dimmed):
            yield Problem("warning", "overload", what, "dimmerd lowers the caps there", "shed load if this lasts")
        else:
            done = f"nothing, since the mode is {overview.mode}"
            yield Problem("warning" if is_estimate else "critical", "overload", what, done, "shed load or cancel jobs")
    if lost := [device for device in overview.devices if device.meter == "lost"]:
        what = f"no meter for {_name_some(device.name for device in lost)}: {lost[0].meter_trouble}"
        done = "the draw is estimated on the safe side, so jobs may be dimmed more"
        yield Problem("warning", "meter_lost", what, done, "check the meter and its network: slurm-power doctor")
    if near := [device for device in devices if device.level in ("limiting", "near")]:
        yield Problem("info", "near_budget", f"near budget: {_name_some(map(_with_load, near))}")


def _dimmed(overview: Overview) -> Iterator[Problem]:
    for jobs in _group_by(overview.dimmed, lambda job: job.is_observed):
        devices = [name for name, _ in Counter(job.device for job in jobs if job.device).most_common()]
        why = f", for {_name_some(devices)}" if devices else ""
        count = len(jobs) + overview.left_out.get("dimmed", 0)
        singular, plural = ("was", "were") if overview.power.is_stale else ("is", "are")
        what = f"{counted(count, 'job')} {singular if count == 1 else plural} dimmed{why}"
        if jobs[0].is_observed:
            what = f"{counted(len(jobs), 'job')} would be dimmed{why} (observe mode)"
        yield Problem("info", "dimmed", what, since=min(job.since for job in jobs))


def _curtailments(overview: Overview) -> Iterator[Problem]:
    for device in dict.fromkeys(c.device for c in overview.curtailments if c.is_lost):
        what, step = lost_curtailment(device)
        yield Problem("critical", "curtail_lost", what, next=step)
    for group in _group_by((c for c in overview.curtailments if not c.is_lost), lambda c: c.is_in_force):
        if len(group) > _MAX_SEPARATE:
            what = f"{_name_some([c.device for c in group])} {'are' if group[0].is_in_force else 'will be'} curtailed"
            yield Problem("info", "curtail", what, next="slurm-power curtail lists them")
            continue
        for c in group:
            start = "" if c.is_in_force else f" from {format_instant(c.starts_at)}"
            what = f"{c.device} {'will be' if start else 'is'} curtailed to {format_power(c.to_w)}{start}"
            what += f"{_until(c.ends_at)}, by {c.set_by}"
            yield Problem("info", "curtail", what, since=c.starts_at if c.is_in_force else None)


def _cause(incidents: Sequence[IncidentView]) -> str:
    if len(incidents) == 1:
        return f"{incidents[0].summary} (event {incidents[0].event})"
    if len({incident.summary for incident in incidents}) == 1:
        return incidents[0].summary
    codes = Counter(incident.code for incident in incidents).most_common()
    return _name_some([f"{code} on {count:,}" if len(codes) > 1 else code for code, count in codes])


def _incident_stage(incident: IncidentView) -> str:
    if incident.drain != "ours":
        return incident.drain
    if incident.is_kept_out:
        return "kept_out"
    return "probation" if incident.returns_at else "drain"


def _incident_problem(incidents: Sequence[IncidentView], overview: Overview) -> Problem:
    first, nodes, cause = incidents[0], [incident.node for incident in incidents], _cause(incidents)
    who, folded = f"{_name_nodes(nodes)} {_is_or_are(nodes)}", hostlist.fold(nodes)
    events = tuple(incident.event for incident in incidents[:100])
    problem = partial(Problem, since=min(incident.since for incident in incidents), nodes=folded, events=events)
    outcomes = sum((Counter(incident.jobs) for incident in incidents), Counter[str]())
    jobs = ", ".join(f"{counted(n, 'job')} {_JOB_OUTCOMES.get(k, k)}" for k, n in outcomes.items()) or "no job moved"
    match _incident_stage(first):
        case "withheld":
            done, step = "not drained, because of a pause", "slurm-power unpause watchdog, or drain by hand"
            if "drains" in overview.brakes:
                done = "not drained, because of the brake on drains"
                step = "look for a common cause: slurm-power events -S now-1hours; drain the truly broken by hand"
            return problem("critical", "brake", f"{who} faulty and in service: {cause}", done, step)
        case "due":
            step = "if this lasts: journalctl -u slurm-power-watchdog"
            return problem("warning", "draining", f"{who} faulty: {cause}", "the drain is on its way", step)
        case "theirs":
            what = f"{who} faulty, and out for somebody else's reason: {cause}"
            return problem("warning", "fault", what, jobs, f"slurm-power node {first.node}")
        case "kept_out":
            step = f"test it under load or send it back; then slurm-power release {first.node}"
            return problem("warning", "kept_out", f"{who} kept out after repeated faults: {cause}", jobs, step)
        case "probation":
            back = format_instant(max(incident.returns_at or 0 for incident in incidents))
            return problem("info", "probation", f"{who} repaired after {cause}, and due back by {back}")
    jobs += "; back in service by itself once repaired" if first.returns_by_itself else "; out until it is released"
    all_reboot = len(folded) <= _HOSTLIST_CHARACTERS and all(i.next.startswith("scontrol reboot") for i in incidents)
    step = f"scontrol reboot {folded}" if all_reboot else f"slurm-power node {first.node}, and so on for each"
    return problem("warning", "drain", f"{who} drained: {cause}", jobs, step if len(nodes) > 1 else first.next)


def _incidents(overview: Overview) -> Iterator[Problem]:
    for incidents in _group_by(overview.incidents, _incident_stage):
        by_code = _group_by(incidents, lambda incident: incident.code)
        for group in [incidents] if len(by_code) > _MAX_SEPARATE else by_code:
            yield _incident_problem(group, overview)
    if faults := overview.observed_faults:
        nodes, codes = list(faults), [code for code, _ in Counter(faults.values()).most_common()]
        what = f"{_name_nodes(nodes)} {_is_or_are(nodes)} faulty and in service: {_name_some(codes)}"
        step = f"slurm-power node {nodes[0]}; drain by hand if need be"
        yield Problem("warning", "would_drain", what, "nothing, in observe mode", step, nodes=hostlist.fold(nodes))
    if "dead_nodes" in overview.brakes:
        done = "drained, but their jobs are left to Slurm, in case the network is at fault"
        step = "check the network and power; once off, one by one: scontrol update NodeName=N State=DOWN Reason=dead"
        yield Problem("critical", "brake", "several nodes stopped answering at once", done, step)


def _recovery_problem(jobs: Sequence[RecoveryView]) -> Problem:
    first = jobs[0]
    who = f"{'jobs' if len(jobs) > 1 else 'job'} {_name_some([job.job for job in jobs])} {_is_or_are(jobs)}"
    where = f"{_name_some(list(dict.fromkeys(j.cause for j in jobs)))} on {_name_nodes(sorted({j.node for j in jobs}))}"
    events = tuple(dict.fromkeys(job.event for job in jobs[:100]))
    problem = partial(Problem, since=min(job.since for job in jobs), events=events)
    if first.stage == "stays":
        what, done = f"{who} left on a failed node, after {where}", f"not requeued, since {first.why}"
        return problem("critical", "not_requeued", what, done, first.next)
    if first.stage == "held":
        step = f"once its user agrees: scontrol release {first.job}"
        return problem("critical", "job_held", f"{who} held after {where}", f"held, since {first.why}", step)
    done = "requeued, at the head of the queue" if first.stage == "requeued" else "the requeue is under way"
    if first.is_stuck:
        step = f"scontrol show job {first.job} has the reason; for Resources, return or free a node"
        return problem("critical", "recovery_stuck", f"{who} still not running after {where}", done, step)
    step = "nothing yet; Slurm starts it once there are nodes for it"
    return problem("warning", "recovery", f"{who} being restarted after {where}", done, step)


def _daemons(overview: Overview) -> Iterator[Problem]:
    sources = {"dimmerd": overview.power, "watchdog": overview.health}
    for instances in _group_by(overview.daemons, lambda daemon: daemon.part):
        part, states = instances[0].part, {daemon.state for daemon in instances}
        is_covered = "up" in states and not (part in sources and sources[part].is_stale)
        for daemon in (daemon for daemon in instances if daemon.state == "silent"):
            severity, done = _WHILE_SILENT["a standby" if is_covered else part]
            step = f"on {daemon.host}: systemctl status slurm-power-{part}"
            what = f"{part} on {daemon.host} is silent"
            yield Problem(severity, "daemon_silent", what, done, step, since=daemon.heard_at)
        if is_covered or "silent" in states:
            continue
        if "awaited" in states:
            yield Problem("warning", "awaited", f"the recorder has just started, and has yet to hear from {part}")
        elif "absent" in states and part == "dimmerd":  # It is off where there is no power tree.
            what = "the config has a power tree, but dimmerd has never been heard, so the draw is unknown"
            yield Problem("warning", "absent", what, next="on the controller: systemctl status slurm-power-dimmerd")
        elif states & {"up", "standby"}:
            what = f"{part} runs, but {'sends no figures' if 'up' in states else 'only as a standby'}"
            yield Problem("warning", "stale", what, next=f"if this lasts: journalctl -u slurm-power-{part}")


def _nodes(overview: Overview) -> Iterator[Problem]:
    if overview.slurm.error:
        done = "caps and budgets are kept without it; drains and requeues wait for it"
        since = overview.slurm.age_s and overview.time - overview.slurm.age_s
        what = f"Slurm cannot be asked: {overview.slurm.error}"
        yield Problem("critical", "slurm", what, done, "scontrol ping", since=since)
    if folded := overview.nodes.get("silent"):
        nodes = hostlist.expand(folded)
        what = f"no word from the agent on {_name_nodes(nodes)}, so nothing watches the GPUs there"
        step = f"on {nodes[0]}: systemctl status slurm-power-agent"
        yield Problem("warning", "agent_silent", what, next=step, nodes=folded)
    if folded := overview.nodes.get("unknown"):
        what = f"no fresh word on the health of {_name_nodes(hostlist.expand(folded))}"
        yield Problem("warning", "unknown", what, next="if this lasts: slurm-power doctor", nodes=folded)
    for groups in _group_by(overview.out_of_service, lambda group: group.is_down):
        nodes, is_down = [node for group in groups for node in hostlist.expand(group.nodes)], groups[0].is_down
        reasons = _name_some([printable(group.reason or "no reason", 60) for group in groups])
        what = f"{_name_nodes(nodes)} {_is_or_are(nodes)} {'down' if is_down else 'drained'} in Slurm: {reasons}"
        severity: Severity = "warning" if is_down or reasons.startswith("pwr:") else "info"
        yield Problem(severity, "out_of_service", what, next="sinfo -R" if is_down else "", nodes=hostlist.fold(nodes))


def _pauses(overview: Overview) -> Iterator[Problem]:
    for pauses in _group_by(overview.pauses, lambda pause: (pause.set_by, pause.set_at, pause.ends_at)):
        first, step = pauses[0], "when its reason is gone: slurm-power unpause"
        if len(pauses) == 1:
            what, step = first.summary, f"{step} {first.part}"
        else:
            what = f"{_name_some(pause.part for pause in pauses)} are paused by {first.set_by}{_until(first.ends_at)}"
            if first.reason:
                what += f": {first.reason}"
        yield Problem("warning", "pause", what, "breakers stay protected", step, since=first.set_at)


def _warnings(overview: Overview) -> Iterator[Problem]:
    if hosts := overview.outdated_plugins:
        what = f"Slurm has been upgraded on {_name_nodes(hostlist.expand(hosts))}, and ignores the SPANK plugin there"
        step = "there, and on each upgraded login host: slurm-power install"
        yield Problem("warning", "plugin_outdated", what, "--gpu-power does not work", step, nodes=hosts)
    for warning in overview.warnings:  # No event resolves these, so they become notes as they age.
        nodes, what = hostlist.expand(warning.nodes), warning.kind
        if nodes:
            what += f" on {_name_nodes(nodes)}"
        elif warning.count > 1:
            what += f" ({warning.count:,} times)"
        last = f"last on {warning.node}" if len(nodes) > 1 and warning.node else "last"
        what += f", {last} at {format_instant(warning.time)}: {warning.summary}"
        if overview.time - warning.time < _RECENT_S:
            step = "slurm-power events -S now-1hours" + (f" -w {warning.node}" if warning.node else "")
            yield Problem("warning", warning.kind, what, next=step, nodes=warning.nodes)
        else:
            yield Problem("info", warning.kind, what, nodes=warning.nodes)
    if overview.left_out:
        counts = ", ".join(f"{count:,} of {name}" for name, count in overview.left_out.items())
        yield Problem("info", "left_out", f"too many to list, so the mildest are left out: {counts}")
    if overview.hidden:
        kinds = {"jobs": "other users' jobs", "nodes": "nodes and power", "events": "nodes' warnings"}
        what = f"PrivateData hides {', and '.join(kinds[kind] for kind in overview.hidden)}; root sees all"
        yield Problem("info", "hidden", what)


def problems(overview: Overview) -> list[Problem]:
    """Worst first. Within a severity, a silent daemon leads, since it casts doubt on the rest."""
    recoveries = _group_by(overview.recoveries, lambda job: (job.stage, job.is_stuck, job.why))
    found = [*_daemons(overview), *_power(overview), *map(_recovery_problem, recoveries)]
    for find in (_incidents, _nodes, _pauses, _dimmed, _curtailments, _warnings):
        found += find(overview)
    return [
        replace(p, what=printable(p.what, 400), done=printable(p.done, 400), next=printable(p.next, 400))
        for p in sorted(found, key=lambda problem: -SEVERITIES.index(problem.severity))
    ]
