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


def is_certainly_broken(incident: Incident) -> bool:
    return any(is_certain(cause.finding.code, cause.finding.action) for cause in incident.causes.values())


def is_under_drain_limit(incident: Incident) -> bool:
    """Dead nodes have a limit of their own, and nodes whose faults are blamed on a job soon come back."""
    return DEAD not in incident.causes and not all(cause.blamed_job for cause in incident.causes.values())


class _Limit:
    """It lasts for one cycle."""

    def __init__(self, cycle: Cycle, name: LimitName) -> None:
        self._cycle, self._name, self._has_refused = cycle, name, False

    def _is_in_window(self, incident: Incident) -> bool:
        admitted_at, window_s = incident.admitted_at, self._cycle.settings.drain_window_s
        return admitted_at is not None and not incident.is_repaired and self._cycle.now - admitted_at < window_s

    def _trip(self, incident: Incident, summary: str, **details: Any) -> bool:
        """Page once, however many nodes the limit holds back. Return whether this call paged."""
        self._has_refused, details["brake"] = True, self._name
        if self._name in self._cycle.journal.tripped_limits:
            return False
        self._cycle.journal.tripped_limits.append(self._name)
        self._cycle.emit("brake", summary, node=incident.node, incident=incident.number, details=details)
        return True

    def finish(self) -> None:
        cycle, name = self._cycle, self._name
        if name in cycle.journal.tripped_limits and not (self._has_refused or cycle.snapshot.pause):
            cycle.journal.tripped_limits.remove(name)
            summary = f"the brake on {name.replace('-', ' ')} holds nothing back any more"
            cycle.emit("brake_released", summary, details={"brake": name})


class DrainLimit(_Limit):
    """`max_drains` and `max_drained_percent`."""

    def __init__(self, cycle: Cycle) -> None:
        super().__init__(cycle, "drains")
        ours = [i for i in cycle.open_incidents.values() if is_under_drain_limit(i) and i.drain != "theirs"]
        self._in_window = sum(map(self._is_in_window, ours))
        self._drained = sum(incident.admitted_at is not None for incident in ours)
        held_back = [i for i in ours if i.admitted_at is None and i.phase in ("withheld", "drained")]
        self._held_back_by_code = Counter(incident.finding.code for incident in held_back)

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
        code, fault = incident.finding.code, describe(incident.finding)
        summary = f"{incident.node} was not drained for {fault}: {why}"
        if is_certainly_broken(incident):
            summary = f"{incident.node} takes no new job after {fault}, but jobs on its other GPUs run on: {why}"
        step = "look for a common cause, and then act by hand or raise the limit under [watchdog]"
        has_paged = self._trip(incident, f"{summary}; {step}", code=code)
        if not has_paged and incident.phase == "due" and not is_certainly_broken(incident):
            self._cycle.emit_once("fault", incident, summary, code=code)


class DeadNodeLimit(_Limit):
    """`max_downs`. Nodes that die together form a group, which counts once."""

    def __init__(self, cycle: Cycle, silences: Mapping[str, Silence]) -> None:
        super().__init__(cycle, "dead-nodes")
        incidents = cycle.open_incidents
        self._admitted_groups = {i.group for i in incidents.values() if DEAD in i.causes and self._is_in_window(i)}
        self._silent = {name for name, silence in silences.items() if silence.verdict in ("dead", "suspect")}
        # Those that are DOWN, or drained and empty, are no longer probed, but have failed with the others all the same.
        groups = {incidents[name].group for name in self._silent & incidents.keys()}
        self._silent |= {i.node for i in incidents.values() if i.group in groups and cycle.is_still_dead(i)}
        self.are_many_silent = len(self._silent) > cycle.settings.max_downs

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
        nodes = hostlist.fold(self._silent)
        summary = f"no answer from {nodes}, {why}, so jobs there are left to Slurm; check the network and the power"
        self._trip(incident, summary, nodes=nodes)
        return False
