"""The limits on drains and on marking dead nodes DOWN, which events and metrics call brakes. No I/O.

They count different nodes, and not those that look repaired.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from slurm_power.faults.rules import is_certain
from slurm_power.slurm import hostlist
from slurm_power.watchdog.cycle import Cycle
from slurm_power.watchdog.events import describe
from slurm_power.watchdog.journal import DEAD, Incident, LimitName
from slurm_power.watchdog.nodes.liveness import Silence

_MIN_COMMON_CAUSE_NODES = 3  # So few nodes with one fault are never taken for a common cause.


def _is_in_window(cycle: Cycle, incident: Incident) -> bool:
    if incident.admitted_at is None or incident.is_repaired:
        return False
    return cycle.now - incident.admitted_at < cycle.settings.drain_window_s


def _trip(cycle: Cycle, limit: LimitName, summary: str, incident: Incident, **details: Any) -> bool:
    """Page once, however many nodes the limit holds back. Return whether this call paged."""
    if limit in cycle.journal.tripped_limits:
        return False
    cycle.journal.tripped_limits.append(limit)
    cycle.emit("brake", summary, node=incident.node, incident=incident.number, details=details | {"brake": limit})
    return True


def _reset(cycle: Cycle, limit: LimitName, summary: str) -> None:
    if limit in cycle.journal.tripped_limits and not cycle.snapshot.pause:
        cycle.journal.tripped_limits.remove(limit)
        cycle.emit("brake_released", summary, details={"brake": limit})


def is_certainly_broken(incident: Incident) -> bool:
    return any(is_certain(cause.finding.code, cause.finding.action) for cause in incident.causes.values())


def is_under_drain_limit(incident: Incident) -> bool:
    """Dead nodes have a limit of their own, and nodes whose faults are blamed on a job soon come back."""
    return DEAD not in incident.causes and not all(cause.blamed_job for cause in incident.causes.values())


class DrainLimit:
    """`max_drains` and `max_drained_percent`, for one cycle."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        ours = [i for i in cycle.open_incidents.values() if is_under_drain_limit(i) and i.drain != "theirs"]
        self._in_window = sum(_is_in_window(cycle, incident) for incident in ours)
        self._drained = sum(incident.admitted_at is not None for incident in ours)
        held_back = [i for i in ours if i.admitted_at is None and i.phase in ("withheld", "drained")]
        self._held_back_by_code = Counter(incident.finding.code for incident in held_back)
        self._has_refused = False

    def admit(self, incident: Incident) -> bool:
        """Count one more drain and return True, or hold it back."""
        if incident.admitted_at is not None or not is_under_drain_limit(incident):
            return True
        if why := self._why_not(incident.finding.code):
            self._refuse(incident, why)
            return False
        self._in_window += 1
        self._drained += 1
        incident.admitted_at = self._cycle.now
        return True

    def _why_not(self, code: str) -> str | None:
        settings, node_count = self._cycle.settings, self._cycle.snapshot.slurm.node_count
        max_drained = max(settings.max_drains, node_count * settings.max_drained_percent // 100)
        if self._in_window >= settings.max_drains:
            return f"the limit of {settings.max_drains} drains in {settings.drain_window_s:g} s is reached"
        if self._drained >= max_drained:
            return f"{max_drained} nodes are drained already, which is max_drained_percent"
        # A common cause would otherwise take a few more nodes in every window.
        if self._held_back_by_code[code] > max(_MIN_COMMON_CAUSE_NODES, settings.max_drains):
            return f"{self._held_back_by_code[code]} nodes show {code}, which is more than max_drains"
        return None

    def _refuse(self, incident: Incident, why: str) -> None:
        self._has_refused = True
        code, fault = incident.finding.code, describe(incident.finding)
        if is_certainly_broken(incident):
            summary = f"{incident.node} takes no new job after {fault}, but jobs on its other GPUs run on: {why}"
            _trip(self._cycle, "drains", f"{summary}; look for a common cause", incident, code=code)
            return
        summary = f"{incident.node} was not drained for {fault}: {why}"
        step = "look for a common cause; drain by hand, or raise the limit under [watchdog]"
        has_paged = _trip(self._cycle, "drains", f"{summary}; {step}", incident, code=code)
        if not has_paged and incident.phase == "due":
            self._cycle.emit_once("fault", incident, summary, code=code)

    def finish(self) -> None:
        if not self._has_refused:
            _reset(self._cycle, "drains", "the brake on drains holds nothing back any more")


class DeadNodeLimit:
    """`max_downs`, for one cycle. Nodes that die together form a group, which counts once."""

    def __init__(self, cycle: Cycle, silences: Mapping[str, Silence]) -> None:
        self._cycle = cycle
        incidents = cycle.open_incidents
        self._admitted_groups = {i.group for i in incidents.values() if DEAD in i.causes and _is_in_window(cycle, i)}
        self._silent = {name for name, silence in silences.items() if silence.verdict in ("dead", "suspect")}
        # Those that are DOWN, or drained and empty, are no longer probed, but have failed with the others all the same.
        groups = {incidents[name].group for name in self._silent & incidents.keys()}
        self._silent |= {i.node for i in incidents.values() if i.group in groups and cycle.is_still_dead(i)}
        self.are_many_silent = len(self._silent) > cycle.settings.max_downs
        self._has_refused = False

    def admit(self, incident: Incident, silence: Silence) -> bool:
        cycle, settings = self._cycle, self._cycle.settings
        are_most_silent = self.are_many_silent and len(self._silent) > len(cycle.snapshot.heartbeats)
        is_new_failure = incident.admitted_at is None and incident.group not in self._admitted_groups
        if are_most_silent and not silence.is_isolated:
            if silence.awaits_peers:
                return False
            why = "which is most of the cluster"
        elif is_new_failure and len(self._admitted_groups) >= settings.max_downs:
            why = f"which makes more than {settings.max_downs} separate failures in {settings.drain_window_s:g} s"
        else:
            self._admitted_groups.add(incident.group)
            incident.admitted_at = incident.admitted_at or cycle.now
            return True
        self._has_refused = True
        nodes = hostlist.fold(self._silent)
        summary = f"no answer from {nodes}, {why}, so jobs there are left to Slurm; check the network and the power"
        _trip(cycle, "dead-nodes", summary, incident, nodes=nodes)
        return False

    def finish(self) -> None:
        if not self._has_refused:
            _reset(self._cycle, "dead-nodes", "the brake on dead nodes holds nothing back any more")
