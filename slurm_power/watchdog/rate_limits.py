"""The brakes on drains and on dead nodes. They count different nodes, and not those that are mended. No I/O."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from slurm_power.faults.rules import is_certain
from slurm_power.slurm import hostlist
from slurm_power.watchdog.cycle import Cycle
from slurm_power.watchdog.journal import DEAD, Incident
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.watchdog.report import describe

_SEVERAL = 3


def _is_recent(cycle: Cycle, incident: Incident) -> bool:
    if incident.admitted_at is None or incident.is_mended:
        return False
    return cycle.now - incident.admitted_at < cycle.limits.drain_window_s


def _page(cycle: Cycle, brake: Literal["drains", "dead-nodes"], summary: str, first: Incident, **details: Any) -> bool:
    """However many nodes it holds back, a brake pages once. Return whether this was that once."""
    if brake in cycle.journal.brakes:
        return False
    cycle.journal.brakes.append(brake)
    cycle.say("brake", summary, node=first.node, incident=first.number, details=details | {"brake": brake})
    return True


def _release(cycle: Cycle, brake: Literal["drains", "dead-nodes"], summary: str) -> None:
    if brake in cycle.journal.brakes and not cycle.snapshot.pause:
        cycle.journal.brakes.remove(brake)
        cycle.say("brake_released", summary, details={"brake": brake})


def is_certainly_broken(incident: Incident) -> bool:
    return any(is_certain(cause.finding.code, cause.finding.action) for cause in incident.causes.values())


def is_limited(incident: Incident) -> bool:
    """Whether the limit on drains is concerned. Dead nodes have their own, and a blamed job's nodes come back."""
    return DEAD not in incident.causes and not all(cause.blamed_job for cause in incident.causes.values())


class DrainLimit:
    """For one cycle."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        ours = [incident for incident in cycle.open.values() if is_limited(incident) and incident.drain != "theirs"]
        self._recent = sum(_is_recent(cycle, incident) for incident in ours)
        self._out = sum(incident.admitted_at is not None for incident in ours)
        braked = [i for i in ours if i.admitted_at is None and i.phase in ("withheld", "drained")]
        self._waiting = Counter(incident.finding.code for incident in braked)
        self._holds_any = False

    def admits(self, incident: Incident) -> bool:
        """Count one more drain, or hold it back."""
        if incident.admitted_at is not None or not is_limited(incident):
            return True
        if why := self._objection(incident.finding.code):
            self._hold_back(incident, why)
            return False
        self._recent, self._out, incident.admitted_at = self._recent + 1, self._out + 1, self._cycle.now
        return True

    def _objection(self, code: str) -> str | None:
        limits = self._cycle.limits
        most_out = max(limits.max_drains, self._cycle.snapshot.fleet_size * limits.max_drained_percent // 100)
        if self._recent >= limits.max_drains:
            return f"the limit of {limits.max_drains} drains in {limits.drain_window_s:g} s is reached"
        if self._out >= most_out:
            return f"{most_out} nodes are drained already, which is max_drained_percent"
        # A common cause would otherwise take a few more nodes in every window.
        if self._waiting[code] > max(_SEVERAL, limits.max_drains):
            return f"{self._waiting[code]} nodes show {code}, which is more than max_drains"
        return None

    def _hold_back(self, incident: Incident, why: str) -> None:
        self._holds_any, code, fault = True, incident.finding.code, describe(incident.finding)
        if is_certainly_broken(incident):
            summary = f"{incident.node} takes no new job after {fault}, but jobs on its other GPUs run on: {why}"
            _page(self._cycle, "drains", f"{summary}; look for a common cause", incident, code=code)
            return
        summary = f"{incident.node} was not drained for {fault}: {why}"
        step = "look for a common cause; drain by hand, or raise the limit under [watchdog]"
        if not _page(self._cycle, "drains", f"{summary}; {step}", incident, code=code) and incident.phase == "due":
            self._cycle.tell("fault", incident, summary, code=code)

    def finish(self) -> None:
        if not self._holds_any:
            _release(self._cycle, "drains", "the brake on drains holds nothing back any more")


class DeadNodeLimit:
    """For one cycle. Nodes that die together count once."""

    def __init__(self, cycle: Cycle, silences: Mapping[str, Silence]) -> None:
        self._cycle = cycle
        self._groups = {i.group for i in cycle.open.values() if DEAD in i.causes and _is_recent(cycle, i)}
        self._silent = {name for name, silence in silences.items() if silence.verdict in ("dead", "suspect")}
        # Those that are DOWN, or drained and empty, are no longer probed, but have failed with the others all the same.
        groups = {cycle.open[name].group for name in self._silent & cycle.open.keys()}
        self._silent |= {
            incident.node
            for incident in cycle.open.values()
            if DEAD in incident.causes and incident.group in groups and not cycle.heartbeat_since(incident)
        }
        self.is_many = len(self._silent) > cycle.limits.max_downs
        self._holds_any = False

    def admits(self, incident: Incident, silence: Silence) -> bool:
        cycle, limits = self._cycle, self._cycle.limits
        is_most = self.is_many and len(self._silent) > len(cycle.snapshot.heartbeats)
        if is_most and not silence.is_isolated:
            if silence.awaits_peers:
                return False
            why = "which is most of the cluster"
        elif (
            incident.admitted_at is None
            and incident.group not in self._groups
            and len(self._groups) >= limits.max_downs
        ):
            why = f"which makes more than {limits.max_downs} separate failures in {limits.drain_window_s:g} s"
        else:
            self._groups.add(incident.group)
            incident.admitted_at = incident.admitted_at or cycle.now
            return True
        self._holds_any, nodes = True, hostlist.fold(self._silent)
        summary = f"no answer from {nodes}, {why}, so jobs there are left to Slurm; check the network and the power"
        _page(cycle, "dead-nodes", summary, incident, nodes=nodes)
        return False

    def finish(self) -> None:
        if not self._holds_any:
            _release(self._cycle, "dead-nodes", "the brake on dead nodes holds nothing back any more")
