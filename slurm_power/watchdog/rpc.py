"""The watchdog's answers to `slurm-power node`, to `slurm-power release`, and to jobs that requeue themselves.

Such a job, as `slurm-power run` at a time limit, is spared Slurm's two-minute delay. It gets no boost and no
reservation, so there is nothing to undo or to journal. If we die, it only waits longer.
"""

import math
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.hostlist import check_name
from slurm_power.slurm.records import HOLDS_NODES, Job, Node
from slurm_power.text import printable, quoted
from slurm_power.watchdog.cycle import is_out_of_service
from slurm_power.watchdog.events import describe, incident_details
from slurm_power.watchdog.jobs.recovery import RESTART_DELAY_S, has_requeue_delay
from slurm_power.watchdog.journal import REASON_PREFIX, Incident, Journal
from slurm_power.watchdog.listener import Listener
from slurm_power.watchdog.nodes.incident import has_our_reason
from slurm_power.watchdog.nodes.return_to_service import is_fault_repaired, probation_s, registration_advice
from slurm_power.watchdog.observe import SlurmWait
from slurm_power.wire.messages import Heartbeat, NodeQuery, ReleaseRequest, RestartRequest
from slurm_power.wire.rpc import Caller

# These faults only say that a node has less than its baseline.
_BELOW_BASELINE = ("gpu-missing", "nvlink-down", "pcie-narrow", "ib-down", "ib-slow", "memory-missing")


def find_node(config: Config, name: str, slurm_wait: SlurmWait, caller: Caller) -> Node:
    try:  # It may come from any user, and sinfo would take it for a hostlist.
        check_name(name)
    except ValueError as error:
        raise SlurmPowerError(str(error)) from None
    if slurm_wait.is_slurm_away(caller.deadline_s):
        raise SlurmPowerError(f"this needs Slurm's view of {name}, and Slurm does not answer; see `scontrol ping`")
    node = config.slurm.client(may_use_pyslurm=True).nodes([name]).get(name)
    if not node:
        raise SlurmPowerError(f"Slurm has no node {quoted(name)}; `sinfo -N` lists them")
    return node


def _open_incident(journal: Journal, node: str) -> Incident | None:
    return next((incident for incident in journal.open_incidents if incident.node == node), None)


class NodeRequests:
    def __init__(self, daemon: Daemon, access: Access, listener: Listener, slurm_wait: SlurmWait) -> None:
        self._daemon, self._access, self._listener, self._slurm_wait = daemon, access, listener, slurm_wait

    def show(self, caller: Caller, query: NodeQuery, journal: Journal) -> dict[str, Any]:
        config, records = self._daemon.config, self._listener.records
        is_admin = self._access.is_admin(caller.uid)
        if self._access.hides("nodes", caller.uid) or (query.with_evidence and not is_admin):
            raise SlurmPowerError(f"{caller.name} may not see that; run this as root")
        node = find_node(config, query.node, self._slurm_wait, caller)
        received = self._listener.heartbeats().get(node.name)
        heartbeat = received.heartbeat if received else None
        details = None
        if incident := _open_incident(journal, node.name):
            details = incident_details(incident) | {
                "event": incident.number,
                "time": incident.finding.time,
                "summary": describe(incident.finding),
                "drain": incident.drain,
                "way_back": _way_back(config, journal, incident, node, heartbeat),
            }
            if not is_admin:
                details["evidence"] = None
                if self._access.hides("jobs", caller.uid):
                    details["jobs"] = []
        view: dict[str, Any] = {
            "node": node.name,
            "states": sorted(node.states),
            "reason": node.reason or None,
            "mode": config.mode_of("watchdog", node.name, node.partitions),
            "agent_age_s": round(max(0, time.time() - received.at), 1) if received else None,
            "is_checked": heartbeat.is_checked if heartbeat else None,
            "faults": list(heartbeat.faults) if heartbeat else None,
            "waived": journal.waived.get(node.name, []),
            "strikes": journal.strike_count(node.name),
            "baseline": records.baseline(node.name).inventory,
            "incident": details,
        }
        if query.with_evidence:
            view["dossiers"] = [msgspec.structs.asdict(diagnostics) for diagnostics in records.diagnostics(node.name)]
        return view

    def release(self, caller: Caller, request: ReleaseRequest, journal: Journal) -> dict[str, Any]:
        """Return a node with no evidence of a repair and no probation, and wipe its strikes."""
        if not self._access.is_admin(caller.uid):
            raise SlurmPowerError(f"{caller.name} may not release a node; run this as root or the Slurm user")
        incident = _open_incident(journal, request.node)
        received = self._listener.heartbeats().get(request.node)
        faults = received.heartbeat.faults if received else ()
        # Only a healthy node's release can wait for Slurm: a failing check's next report would undo any other.
        can_wait = received is not None and not faults and not request.new_baseline
        is_waiting = False
        if incident and incident.drain == "ours" and can_wait:
            self._slurm_wait.begin()
            if is_waiting := self._slurm_wait.is_slurm_away(caller.deadline_s):
                incident.enter("returning", time.time())
        is_returned = not is_waiting and self._resume(caller, request, incident, faults)
        if incident and (is_returned or is_waiting or incident.drain == "withheld"):
            incident.returned_by = caller.name
        result = {
            "node": request.node,
            "is_returned": is_returned,
            "is_waiting": is_waiting,
            "strikes": len(journal.strikes.pop(request.node, ())),
            "is_new_baseline": request.new_baseline,
        }
        summary = f"{caller.name} released {request.node}{' with a new baseline' if request.new_baseline else ''}"
        self._daemon.record(Event(kind="release", node=request.node, summary=summary, details=result))
        return result

    def _resume(
        self, caller: Caller, request: ReleaseRequest, incident: Incident | None, faults: tuple[str, ...]
    ) -> bool:
        """Return whether the node had a drain of ours to lift."""
        config = self._daemon.config
        node = find_node(config, request.node, self._slurm_wait, caller)
        is_out = is_out_of_service(node)
        is_ours = node.reason.startswith(REASON_PREFIX) or (incident is not None and has_our_reason(node, incident))
        if is_out and not is_ours and not request.new_baseline:
            raise SlurmPowerError(
                f'{node.name} is out of service for somebody else\'s reason ("{printable(node.reason, 80)}"); '
                f"if that is settled: scontrol update NodeName={node.name} State=RESUME"
            )
        left = [fault for fault in faults if not (request.new_baseline and fault.startswith(_BELOW_BASELINE))]
        if left and not request.force:
            step = "repair that, or add --force, or --new-baseline if a part was taken out on purpose"
            raise SlurmPowerError(f"{node.name} still shows {printable(', '.join(left))}; {step}")
        has_our_drain = is_out and is_ours
        if has_our_drain and (advice := registration_advice(node)):
            raise SlurmPowerError(f"{node.name} cannot return yet: {advice}")
        if request.new_baseline:
            self._listener.records.forget_baseline(node.name)
        if has_our_drain:
            config.slurm.client(may_use_pyslurm=True).resume(node.name)
        return has_our_drain


def _way_back(config: Config, journal: Journal, incident: Incident, node: Node, heartbeat: Heartbeat | None) -> str:
    """Say what the node's return to service is waiting for."""
    settings, release = config.watchdog, f"slurm-power release {node.name}"
    if incident.drain == "theirs":
        return "it has somebody else's reason; if that is lifted before a repair, the watchdog drains it"
    if incident.drain != "ours":
        return "it is still in service: a pause or a brake holds its drain back, or else see the watchdog's log"
    if incident.phase == "returning" and not (heartbeat and heartbeat.is_checked):
        return f"it returns once its agent has run its checks; to return it anyway: {release}"
    if (strikes := journal.strike_count(node.name)) >= settings.max_strikes:
        return f"it was drained {strikes} times in 30 days, and stays out until: {release}"
    if not settings.auto_return:
        return f"auto_return is off; once it is repaired: {release}"
    if incident.is_repaired:
        left_s = max(0, incident.phase_at + probation_s(journal, node.name, settings.probation_s) - time.time())
        return f"it shows a repair; {registration_advice(node) or f'it returns in {left_s:.0f} s if it stays well'}"
    if not heartbeat and incident.proof == "fenced":
        return "it was powered off, and returns once you have powered it on and it shows a repair"
    if not heartbeat:
        return f"it returns once its agent is back and shows a repair, or with: {release}"
    findings = [cause.finding for cause in incident.causes.values() if not cause.blamed_job]
    faults = [describe(f) for f in findings if not is_fault_repaired(f, heartbeat)] or heartbeat.faults
    waits_for = f"a repair of {', '.join(faults)}" if faults else "its checks to finish"
    return f"it waits for {waits_for}; to return it anyway: {release}"


_MAX_PER_USER = 500  # at a time
_REQUEUE_TIMEOUT_S = 60
_GIVE_UP_S = 180  # By then the delay is over anyway.
_POLL_S = 1.0
_MAX_PER_POLL = 100  # A fault must not wait for a whole array.


@dataclass
class _Request:
    asked_at: float
    pending_at: float | None = None


class SelfRequeues:
    """Any thread may add a request while the loop works on them, so each iteration is over a copy."""

    def __init__(self) -> None:
        self._requests: dict[tuple[int, int, int], _Request] = {}  # by uid, raw id and attempt
        self._due_at = -math.inf

    def add(self, caller: Caller, request: RestartRequest, now: float) -> None:
        """That the job is the caller's is checked later, in one call to Slurm for all requests."""
        if sum(uid == caller.uid for uid, _, _ in self._requests.copy()) >= _MAX_PER_USER:
            raise SlurmPowerError(f"{caller.name} has {_MAX_PER_USER} restarts under way; this one waits for Slurm")
        self._requests.setdefault((caller.uid, request.job_id, request.attempt), _Request(now))

    def has_work(self) -> bool:
        return bool(self._requests)

    def clear_due_delays(self, slurm: Slurm, now: float) -> float:
        """Clear the delays that are due, and return the seconds until the next poll."""
        if now < self._due_at:
            return self._due_at - now
        self._due_at = now + _POLL_S
        for key, request in self._requests.copy().items():
            if now - request.asked_at >= _GIVE_UP_S:
                del self._requests[key]
        requests = self._requests.copy()
        jobs = slurm.jobs({raw_id for _, raw_id, _ in requests})
        due: list[Job] = []
        for key, request in requests.items():
            uid, raw_id, attempt = key
            job = jobs.get(raw_id)
            if not (job and job.uid == uid and _is_being_requeued(job, attempt, now - request.asked_at)):
                del self._requests[key]
                continue
            if job.state == "PENDING":
                request.pending_at = request.pending_at or now
            if request.pending_at and now >= int(request.pending_at) + RESTART_DELAY_S and len(due) < _MAX_PER_POLL:
                del self._requests[key]
                if has_requeue_delay(job, now):
                    due.append(job)
        if due:
            slurm.clear_requeue_delays(due)
        return _POLL_S


def _is_being_requeued(job: Job, attempt: int, waited_s: float) -> bool:
    if job.attempt == attempt:  # Its requeue may come just after its time limit.
        return job.state in {*HOLDS_NODES, "COMPLETING", "TIMEOUT"} and waited_s < _REQUEUE_TIMEOUT_S
    return job.attempt == attempt + 1 and job.state in ("COMPLETING", "REQUEUED", "PENDING")
