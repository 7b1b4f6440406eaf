"""Words an overview's troubles for the person on call: what is wrong, what was done, and what to do. No I/O.

The next steps are those of docs/runbook.md.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from slurm_power.history.alerts import SEVERITIES, Severity
from slurm_power.recorder.status.model import DeviceView, IncidentView, Overview, Problem, RecoveryView
from slurm_power.slurm import hostlist
from slurm_power.text import counted, printable
from slurm_power.units import format_instant, format_power
from slurm_power.wire.status import lost_curtailment

T = TypeVar("T")

_NAMED = 3  # in one sentence
_APART = 3  # problems of one kind, before the rest become one
_HOSTLIST_CHARACTERS = 40
_RECENT_S = 600.0
_FATES = {
    "moving": "being moved",
    "requeued": "requeued",
    "restarted": "running again",
    "held": "held",
    "stays": "left on the node",
    "ended": "not restarted",
}
_WITHOUT: dict[str, tuple[Severity, str]] = {
    "dimmerd": ("critical", "enforced nodes fall to their safe caps by themselves"),
    "watchdog": ("critical", "no node is drained and no job moved until it is back"),
    "a spare": ("warning", "the one on another host is at work"),
    "prioritizer": ("warning", "Slurm goes on scheduling without it"),
}


def _say(severity: Severity, kind: str, what: str, done: str = "", step: str = "", **more: Any) -> Problem:
    what, done, step = (printable(text, 400) for text in (what, done, step))
    return Problem(severity=severity, kind=kind, what=what, done=done, next=step, **more)


def _is(things: Sequence[object]) -> str:
    return "is" if len(things) == 1 else "are"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def some_nodes(nodes: Sequence[str]) -> str:
    folded = hostlist.fold(nodes)
    if len(folded) <= _HOSTLIST_CHARACTERS or len(nodes) <= _NAMED:
        return folded if len(nodes) <= _NAMED else f"{len(nodes):,} nodes ({folded})"
    return f"{len(nodes):,} nodes ({hostlist.fold(sorted(nodes, key=lambda name: (len(name), name))[:_NAMED])},...)"


def _groups(things: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In the order of their first members."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return list(groups.values())


def _at_level(overview: Overview, *levels: str) -> list[DeviceView]:
    return sorted((device for device in overview.devices if device.level in levels), key=lambda d: -(d.load or 0))


def _loads(devices: Sequence[DeviceView]) -> str:
    return _some(
        [d.name if d.load is None else f"{d.rating or d.name} ({'~' * d.is_estimate}{d.load:.0%})" for d in devices]
    )


def _power(overview: Overview) -> Iterator[Problem]:
    if short := _at_level(overview, "short"):
        held = overview.nodes.get("held", "")
        done = "the caps there went to their floors"
        done += f"; no new job starts on {some_nodes(hostlist.expand(held))}" if held else ""
        is_curtailed = any(device.effective_w < round(device.budget_w) for device in short)
        step = "shed other load or cancel jobs there" + ", or ease the curtailment" * is_curtailed
        what = f"dimming is not enough to keep {_loads(short)} within budget"
        what += " at full load" * all(device.load is not None and device.load < 1 for device in short)
        yield _say("critical", "over_budget", what, done, step, nodes=held)
    if over := _at_level(overview, "over"):
        is_guess = all(device.is_estimate for device in over)
        what = f"{_loads(over)} {'may be' if is_guess else _is(over)} over budget"
        if overview.mode == "enforce" or any(not job.is_observed for job in overview.dimmed):
            yield _say("warning", "overload", what, "dimmerd lowers the caps there", "shed load if this lasts")
        else:
            severity: Severity = "warning" if is_guess else "critical"
            yield _say(
                severity, "overload", what, f"nothing, since the mode is {overview.mode}", "shed load or cancel jobs"
            )
    if lost := [device for device in overview.devices if device.meter == "lost"]:
        what = f"no meter for {_some([device.name for device in lost])}: {lost[0].meter_trouble}"
        done = "the draw is estimated on the safe side, so jobs may be dimmed more"
        yield _say("warning", "meter_lost", what, done, "check the meter and its network: slurm-power doctor")
    if near := _at_level(overview, "limiting", "near"):
        yield _say("info", "near_budget", f"near budget: {_loads(near)}")


def _dimmed(overview: Overview) -> Iterator[Problem]:
    for jobs in _groups(overview.dimmed, lambda job: job.is_observed):
        devices = [name for name, _ in Counter(job.device for job in jobs if job.device).most_common()]
        count = len(jobs) + overview.left_out.get("dimmed", 0) * (not jobs[0].is_observed)
        verb = "would be" if jobs[0].is_observed else "was" if overview.power.is_stale else "is"
        verb = verb if count == 1 else {"was": "were", "is": "are"}.get(verb, verb)
        what = f"{counted(count, 'job')} {verb} dimmed" + f", for {_some(devices)}" * bool(devices)
        what += " (observe mode)" * jobs[0].is_observed
        yield _say("info", "dimmed", what, since=min(job.since for job in jobs))


def _curtailments(overview: Overview) -> Iterator[Problem]:
    for device in dict.fromkeys(order.device for order in overview.curtailments if order.is_lost):
        what, step = lost_curtailment(device)
        yield _say("critical", "curtail_lost", what, step=step)
    for orders in _groups(
        [order for order in overview.curtailments if not order.is_lost], lambda order: order.is_in_force
    ):
        first = orders[0]
        if len(orders) > _APART:
            what = f"{_some([order.device for order in orders])} {'are' if first.is_in_force else 'will be'} curtailed"
            yield _say("info", "curtail", what, step="slurm-power curtail lists them")
            continue
        for order in orders:
            what = f"{order.device} {'is' if order.is_in_force else 'will be'} curtailed to {format_power(order.to_w)}"
            what += f" from {format_instant(order.starts_at)}" * (not order.is_in_force)
            what += f" until {format_instant(order.ends_at)}" if order.ends_at else ""
            since = order.starts_at if order.is_in_force else None
            yield _say("info", "curtail", f"{what}, by {order.set_by}", since=since)


def _about(incidents: Sequence[IncidentView]) -> dict[str, Any]:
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
    return _some([f"{code} on {count:,}" if len(codes) > 1 else code for code, count in codes])


def _jobs_done(incidents: Sequence[IncidentView]) -> str:
    fates = sum((Counter(incident.jobs) for incident in incidents), Counter[str]())
    return ", ".join(f"{counted(n, 'job')} {_FATES.get(fate, fate)}" for fate, n in fates.items()) or "no job moved"


def _mending(incidents: Sequence[IncidentView]) -> str:
    first, nodes = incidents[0], hostlist.fold(incident.node for incident in incidents)
    if len(incidents) == 1:
        return first.next
    if len(nodes) <= _HOSTLIST_CHARACTERS and all(one.next.startswith("scontrol reboot") for one in incidents):
        return f"scontrol reboot {nodes}"
    return f"slurm-power node {first.node}, and so on for each"


def _incident_stage(incident: IncidentView) -> str:
    if incident.drain != "ours":
        return incident.drain
    return "kept_out" if incident.is_kept_out else "probation" if incident.returns_at else "drain"


def _incident_problem(incidents: Sequence[IncidentView], overview: Overview) -> Problem:
    first, about = incidents[0], _about(incidents)
    who = f"{some_nodes([incident.node for incident in incidents])} {_is(incidents)}"
    cause, jobs = _cause(incidents), _jobs_done(incidents)
    match _incident_stage(first):
        case "withheld":
            is_braked = "drains" in overview.brakes
            done = f"not drained, because of {'the brake on drains' if is_braked else 'a pause'}"
            step = "look for a common cause: slurm-power events -S now-1hours; drain the truly broken by hand"
            step = step if is_braked else "slurm-power unpause watchdog, or drain by hand"
            return _say("critical", "brake", f"{who} faulty and in service: {cause}", done, step, **about)
        case "due":
            step = "if this lasts: journalctl -u slurm-power-watchdog"
            return _say("warning", "draining", f"{who} faulty: {cause}", "the drain is on its way", step, **about)
        case "theirs":
            what = f"{who} faulty, and out for somebody else's reason: {cause}"
            return _say("warning", "fault", what, jobs, f"slurm-power node {first.node}", **about)
        case "kept_out":
            step = f"test it under load or send it back; then slurm-power release {first.node}"
            return _say("warning", "kept_out", f"{who} kept out after repeated faults: {cause}", jobs, step, **about)
        case "probation":
            back = format_instant(max(incident.returns_at or 0 for incident in incidents))
            return _say("info", "probation", f"{who} mended after {cause}, and due back by {back}", **about)
    jobs += "; back in service by itself once mended" if first.returns_by_itself else "; out until it is released"
    return _say("warning", "drain", f"{who} drained: {cause}", jobs, _mending(incidents), **about)


def _incidents(overview: Overview) -> Iterator[Problem]:
    for incidents in _groups(overview.incidents, _incident_stage):
        by_code = _groups(incidents, lambda incident: incident.code)
        for alike in by_code if len(by_code) <= _APART else [incidents]:
            yield _incident_problem(alike, overview)
    if faults := overview.observed_faults:
        nodes, codes = list(faults), [code for code, _ in Counter(faults.values()).most_common()]
        what = f"{some_nodes(nodes)} {_is(nodes)} faulty and in service: {_some(codes)}"
        step = f"slurm-power node {nodes[0]}; drain by hand if need be"
        yield _say("warning", "would_drain", what, "nothing, in observe mode", step, nodes=hostlist.fold(nodes))
    if "dead_nodes" in overview.brakes:
        done = "drained, but their jobs are left to Slurm, in case the network is at fault"
        step = "check the network and power; once off, one by one: scontrol update NodeName=N State=DOWN Reason=dead"
        yield _say("critical", "brake", "several nodes stopped answering at once", done, step)


def _recovery_problem(jobs: Sequence[RecoveryView]) -> Problem:
    first = jobs[0]
    who = f"job{'s' * (len(jobs) > 1)} {_some([job.job for job in jobs])} {_is(jobs)}"
    where = f"{_some(list(dict.fromkeys(j.cause for j in jobs)))} on {some_nodes(sorted({j.node for j in jobs}))}"
    events = tuple(dict.fromkeys(job.event for job in jobs[:100]))
    about: dict[str, Any] = {"since": min(job.since for job in jobs), "events": events}
    if first.stage == "stays":
        what, done = f"{who} left on a failed node, after {where}", f"not requeued, since {first.why}"
        return _say("critical", "not_requeued", what, done, first.next, **about)
    if first.stage == "held":
        step = f"once its user agrees: scontrol release {first.job}"
        return _say("critical", "job_held", f"{who} held after {where}", f"held, since {first.why}", step, **about)
    done = "requeued, at the head of the queue" if first.stage == "requeued" else "the requeue is under way"
    if first.is_stuck:
        step = f"scontrol show job {first.job} has the reason; for Resources, return or free a node"
        return _say("critical", "recovery_stuck", f"{who} still not running after {where}", done, step, **about)
    step = "nothing yet; Slurm starts it once there are nodes for it"
    return _say("warning", "recovery", f"{who} being restarted after {where}", done, step, **about)


def _recoveries(overview: Overview) -> Iterator[Problem]:
    return map(_recovery_problem, _groups(overview.recoveries, lambda job: (job.stage, job.is_stuck, job.why)))


def _daemons(overview: Overview) -> Iterator[Problem]:
    sources = {"dimmerd": overview.power, "watchdog": overview.health}
    for copies in _groups(overview.daemons, lambda daemon: daemon.part):
        part, states = copies[0].part, {daemon.state for daemon in copies}
        is_covered = "up" in states and not (part in sources and sources[part].is_stale)
        for daemon in (daemon for daemon in copies if daemon.state == "silent"):
            severity, done = _WITHOUT["a spare" if is_covered else part]
            step = f"on {daemon.host}: systemctl status slurm-power-{part}"
            yield _say(
                severity, "daemon_silent", f"{part} on {daemon.host} is silent", done, step, since=daemon.heard_at
            )
        if is_covered or "silent" in states:
            continue
        if "awaited" in states:
            yield _say("warning", "awaited", f"the recorder has just started, and has yet to hear from {part}")
        elif "absent" in states and part == "dimmerd":  # It is off where there is no power tree.
            what = "the config has a power tree, but dimmerd has never been heard, so the draw is unknown"
            yield _say("warning", "absent", what, step="on the controller: systemctl status slurm-power-dimmerd")
        elif states & {"up", "standby"}:
            what = f"{part} runs, but {'sends no figures' if 'up' in states else 'only as a standby'}"
            yield _say("warning", "stale", what, step=f"if this lasts: journalctl -u slurm-power-{part}")


def _nodes(overview: Overview) -> Iterator[Problem]:
    if overview.slurm.error:
        done = "caps and budgets are kept without it; drains and requeues wait for it"
        since = overview.slurm.age_s and overview.time - overview.slurm.age_s
        yield _say(
            "critical", "slurm", f"Slurm cannot be asked: {overview.slurm.error}", done, "scontrol ping", since=since
        )
    if folded := overview.nodes.get("silent"):
        nodes = hostlist.expand(folded)
        what = f"no word from the agent on {some_nodes(nodes)}, so nothing watches the GPUs there"
        step = f"on {nodes[0]}: systemctl status slurm-power-agent"
        yield _say("warning", "agent_silent", what, step=step, nodes=folded)
    if folded := overview.nodes.get("unknown"):
        what = f"no fresh word on the health of {some_nodes(hostlist.expand(folded))}"
        yield _say("warning", "unknown", what, step="if this lasts: slurm-power doctor", nodes=folded)
    for groups in _groups(overview.out_of_service, lambda group: group.is_down):
        nodes, is_down = [node for group in groups for node in hostlist.expand(group.nodes)], groups[0].is_down
        reasons = _some([printable(group.reason or "no reason", 60) for group in groups])
        what = f"{some_nodes(nodes)} {_is(nodes)} {'down' if is_down else 'drained'} in Slurm: {reasons}"
        severity: Severity = "warning" if is_down or reasons.startswith("pwr:") else "info"
        yield _say(severity, "out_of_service", what, step="sinfo -R" * is_down, nodes=hostlist.fold(nodes))


def _pauses(overview: Overview) -> Iterator[Problem]:
    for pauses in _groups(overview.pauses, lambda pause: (pause.set_by, pause.set_at, pause.ends_at)):
        first, what = pauses[0], pauses[0].summary
        if len(pauses) > 1:
            what = f"{_some([pause.part for pause in pauses])} are paused by {first.set_by}"
            what += f" until {format_instant(first.ends_at)}" if first.ends_at else ""
            what += f": {first.reason}" * bool(first.reason)
        step = "when its reason is gone: slurm-power unpause" + f" {first.part}" * (len(pauses) == 1)
        yield _say("warning", "pause", what, "breakers stay protected", step, since=first.set_at)


def _plugins(overview: Overview) -> Iterator[Problem]:
    if hosts := overview.outdated_plugins:
        what = f"Slurm has been upgraded on {some_nodes(hostlist.expand(hosts))}, and ignores the SPANK plugin there"
        step = "there, and on each upgraded login host: slurm-power install"
        yield _say("warning", "plugin_outdated", what, "--gpu-power does not work", step, nodes=hosts)


def _warnings(overview: Overview) -> Iterator[Problem]:
    """No event ends these, so they fade."""
    for warning in overview.warnings:
        nodes, is_recent = hostlist.expand(warning.nodes), overview.time - warning.time < _RECENT_S
        where = f" on {some_nodes(nodes)}" if nodes else f" ({warning.count:,} times)" * (warning.count > 1)
        last = f"last on {warning.node}" if len(nodes) > 1 and warning.node else "last"
        what = f"{warning.kind}{where}, {last} at {format_instant(warning.time)}: {warning.summary}"
        step = "slurm-power events -S now-1hours" + f" -w {warning.node}" * bool(warning.node)
        yield _say("warning" if is_recent else "info", warning.kind, what, step=step * is_recent, nodes=warning.nodes)


def _gaps(overview: Overview) -> Iterator[Problem]:
    if overview.left_out:
        counts = ", ".join(f"{count:,} of {name}" for name, count in overview.left_out.items())
        yield _say("info", "left_out", f"too many to list, so the mildest are left out: {counts}")
    if overview.hidden:
        kinds = {"jobs": "other users' jobs", "nodes": "nodes and power", "events": "nodes' warnings"}
        what = f"PrivateData hides {', and '.join(kinds[kind] for kind in overview.hidden)}; root sees all"
        yield _say("info", "hidden", what)


def problems(overview: Overview) -> list[Problem]:
    """Worst first. Within a severity, a silent daemon leads, since it casts doubt on the rest."""
    tellers = (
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
        _gaps,
    )
    found = [problem for tell in tellers for problem in tell(overview)]
    return sorted(found, key=lambda problem: -SEVERITIES.index(problem.severity))
