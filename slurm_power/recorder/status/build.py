"""Builds the overview from the cached data, leaving out what PrivateData hides from the caller. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, get_args

from msgspec.structs import asdict, replace

from slurm_power.config.power import Device
from slurm_power.config.schema import Config
from slurm_power.config.types import PartName
from slurm_power.history.records import Event
from slurm_power.recorder.status import model
from slurm_power.recorder.status.liveness import LastSeen, Liveness, silence_limit_s
from slurm_power.recorder.status.model import Freshness, Health, Overview
from slurm_power.recorder.status.problems import problems
from slurm_power.service.pause import Pause
from slurm_power.slurm import hostlist
from slurm_power.slurm.node_summaries import NodeGroup
from slurm_power.wire.status import DeviceRow, HealthStatus, PowerStatus

_NEAR_BUDGET = 0.9
_MAX_REASONS = 1000
_SLURM_STALE_S = 60.0
# A host that has been silent for this long, while another runs its daemon, has been retired.
_RETIRED_S = 7 * 86_400
_DAEMON_PARTS: dict[str, PartName] = {"dimmerd": "dimmer", "watchdog": "watchdog", "prioritizer": "prioritizer"}
_NODE_PARTS: tuple[PartName, ...] = ("caps", "dimmer", "watchdog")
_HEALTH_BY_AGENT: dict[str, Health] = {"up": "ok", "silent": "silent", "awaited": "unknown"}
_HEALTH_BY_DRAIN: dict[str, Health] = {"ours": "drained", "theirs": "out"}


class Visibility(NamedTuple):
    """What PrivateData lets a caller see."""

    owner_uid: int | None = None  # only this user's jobs
    hides_nodes: bool = False
    hides_events: bool = False

    def hidden(self) -> Iterator[model.Hidden]:
        if self.owner_uid is not None:
            yield "jobs"
        if self.hides_nodes:
            yield "nodes"
        if self.hides_events:
            yield "events"


class JobIdentity(NamedTuple):
    label: str
    uid: int | None = None
    name: str | None = None
    user: str | None = None


class SlurmNodes(NamedTuple):
    groups: list[NodeGroup]
    read_s: float | None = None
    error: str | None = None  # of the last poll; the groups are then from the last one that worked

    def freshness(self, now_s: float) -> Freshness:
        if self.read_s is None:
            return Freshness(error=self.error)
        age_s = round(now_s - self.read_s, 1)
        return Freshness(age_s=age_s, is_stale=bool(self.error) or age_s > _SLURM_STALE_S, error=self.error)


@dataclass(frozen=True, kw_only=True)
class OverviewBuilder:
    config: Config
    liveness: Liveness
    power: PowerStatus
    power_freshness: Freshness
    health: HealthStatus
    health_freshness: Freshness
    warnings: Mapping[str, Iterable[Event]]  # by kind
    slurm_nodes: SlurmNodes
    jobs: Mapping[int, JobIdentity]  # by raw id
    pauses: Mapping[PartName, Pause]
    visibility: Visibility
    now_s: float
    now: float

    def build(self) -> Overview:
        """The problems are worded last, from what the caller may see, so they can give nothing away."""
        overview = Overview(
            time=self.now,
            mode=self.config.mode,
            power=self.power_freshness,
            health=self.health_freshness,
            slurm=self.slurm_nodes.freshness(self.now_s),
            dimmed=list(self._dimmed()),
            recoveries=list(self._recoveries()),
            pauses=[_pause_view(part, pause) for part, pause in self.pauses.items()],
            daemons=[daemon for part in _DAEMON_PARTS for daemon in self._daemons(part)],
            warnings=sorted(self._warnings(), key=lambda warning: -warning.time),
            hidden=list(self.visibility.hidden()),
        )
        if not self.visibility.hides_nodes:
            overview = self._add_nodes_and_power(overview)
        return replace(overview, problems=problems(overview))

    def _add_nodes_and_power(self, overview: Overview) -> Overview:
        power, health = self.power, self.health
        nodes = self._nodes_by_health(is_unverified=overview.health.is_stale and overview.slurm.is_stale)
        incident_nodes = {incident.node for incident in health.incidents}
        out_of_service, observed = self._out_of_service(incident_nodes), dict(health.observed)
        left_out = power.left_out | health.left_out | {"out_of_service": len(out_of_service) - _MAX_REASONS}
        auto_return = self.config.watchdog.auto_return
        return replace(
            overview,
            devices=list(self._devices()),
            curtailments=[
                model.CurtailmentView(**asdict(line), is_in_force=line.starts_at <= self.now and not line.is_lost)
                for line in power.curtailments
                if line.ends_at is None or line.ends_at > self.now
            ],
            nodes={state: hostlist.fold(names) for state, names in nodes.items()},
            node_counts={state: len(names) for state, names in nodes.items()},
            incidents=[
                model.IncidentView(**asdict(line), returns_by_itself=auto_return and not line.is_kept_out)
                for line in health.incidents
            ],
            observed_faults={
                node: code
                for node in sorted(set(nodes.get("faulty", ())) - incident_nodes)
                if (code := observed.get(node))
            },
            brakes=list(health.brakes),
            out_of_service=out_of_service[:_MAX_REASONS],
            outdated_plugins=hostlist.fold({h.host for h, _ in self.liveness.hellos() if h.has_outdated_plugin}),
            left_out={name: count for name, count in left_out.items() if count > 0},
        )

    def _hosts(self, part: str) -> dict[str, LastSeen]:
        return self.liveness.hosts(part, silence_limit_s(self.config, part), self.now_s, self.now)

    def _health_by_agents(self) -> dict[str, Health]:
        config, groups = self.config, self.slurm_nodes.groups
        in_slurm = [node for group in groups for node in group.nodes]
        health: dict[str, Health] = dict.fromkeys([*config.tree.feeds, *in_slurm], "unwatched")
        for node, seen in self._hosts("agent").items():
            if seen.state == "up" or node in health or not groups:  # Otherwise it has left the cluster.
                health[node] = _HEALTH_BY_AGENT[seen.state]
        health |= dict.fromkeys(self.health.silent, "silent")
        for node, state in health.items():
            if state == "silent" and all(config.mode_of(part, node) == "off" for part in _NODE_PARTS):
                health[node] = "unwatched"
        return health

    def _nodes_by_health(self, *, is_unverified: bool) -> dict[Health, list[str]]:
        """Worst first. Each source overrides the one before. `is_unverified` if Slurm and the watchdog are stale."""
        health = self._health_by_agents()
        if not self.power_freshness.is_stale:
            health |= {node: "held" for node in self.power.held if health.get(node) != "silent"}
        health |= {node: "faulty" for node, _ in self.health.observed}
        for group in self.slurm_nodes.groups:
            if group.service == "drained":
                health |= dict.fromkeys(group.nodes, "drained" if group.reason.startswith("pwr:") else "out")
            elif group.service == "down":
                health |= dict.fromkeys(group.nodes, "down")
            elif group.service == "asleep":  # A node whose agent reports is awake all the same.
                health |= {node: "asleep" for node in group.nodes if health[node] not in ("ok", "held")}
        for incident in self.health.incidents:
            if health.get(incident.node) != "down":
                health[incident.node] = _HEALTH_BY_DRAIN.get(incident.drain, "faulty")
        nodes: dict[Health, list[str]] = {state: [] for state in get_args(Health)}
        for node, state in health.items():
            nodes["unknown" if is_unverified and state == "ok" else state].append(node)
        return {state: names for state, names in nodes.items() if names}

    def _out_of_service(self, incident_nodes: set[str]) -> list[model.OutOfService]:
        """The nodes that are down come first, and then the largest groups."""
        by_reason: dict[tuple[bool, str], set[str]] = defaultdict(set)
        for group in self.slurm_nodes.groups:
            if group.service in ("drained", "down") and (nodes := set(group.nodes) - incident_nodes):
                by_reason[group.service == "down", group.reason] |= nodes
        return [
            model.OutOfService(nodes=hostlist.fold(nodes), reason=reason[:200] or None, is_down=is_down)
            for (is_down, reason), nodes in sorted(by_reason.items(), key=lambda item: (not item[0][0], -len(item[1])))
        ]

    def _devices(self) -> Iterator[model.DeviceView]:
        is_stale = self.power_freshness.is_stale or not self.config.ever_acts("dimmer")
        lines, meter_errors = {line.name: line for line in self.power.devices}, dict(self.power.lost_meters)
        short, limiting = set(self.power.short), {job.device for job in self.power.dimmed if not job.is_observed}
        for device in self.config.device:
            name = device.name
            line = lines.get(name) or DeviceRow(name, device.budget, math.nan, math.nan, None, is_estimate=True)
            yield model.DeviceView(
                name=name,
                parent=device.parent,
                budget_w=device.budget,
                effective_w=line.effective_w,
                draw_w=_known(line.draw_w),
                load=_known(line.load),
                rating=line.rating,
                is_estimate=line.is_estimate,
                meter=_meter_state(device, line, meter_errors.get(name), is_stale=is_stale),
                meter_trouble=meter_errors.get(name),
                level="unknown" if is_stale else _level(line, is_short=name in short, is_limiting=name in limiting),
                cap_w=_known(line.cap_w),
            )

    def _job(self, raw_id: int) -> JobIdentity:
        return self.jobs.get(raw_id) or JobIdentity(str(raw_id))

    def _dimmed(self) -> Iterator[model.DimmedJob]:
        for line in self.power.dimmed:
            job = self._job(line.job_id)
            if self.visibility.owner_uid in (None, job.uid):
                yield model.DimmedJob(**asdict(line), job=job.label, name=job.name, user=job.user)

    def _recoveries(self) -> Iterator[model.RecoveryView]:
        for line in self.health.recoveries:
            fields, job = asdict(line), self._job(line.job_id)
            if self.visibility.owner_uid in (None, fields.pop("uid")):
                yield model.RecoveryView(**fields, name=job.name, user=job.user)

    def _daemons(self, part: str) -> Iterator[model.DaemonView]:
        is_off = not self.config.ever_acts(_DAEMON_PARTS[part]) or (part == "dimmerd" and not self.config.device)
        hosts = self._hosts(part)
        if any(seen.state == "up" for seen in hosts.values()):
            hosts = {host: seen for host, seen in hosts.items() if self.now - seen.at < _RETIRED_S}
        for host, seen in sorted(hosts.items()):
            state: model.DaemonState = "off" if is_off else seen.state
            if state == "up" and seen.is_standby:
                state = "standby"
            version = seen.hello.version if seen.hello else None
            yield model.DaemonView(part=part, host=host, state=state, heard_at=seen.at, version=version)
        if not hosts:
            state = "off" if is_off else "absent"
            yield model.DaemonView(part=part, host=None, state=state, heard_at=None, version=None)

    def _warnings(self) -> Iterator[model.WarningView]:
        if self.visibility.hides_events or self.visibility.hides_nodes:
            return
        shown_as_faulty = {line.node for line in self.health.incidents} | {node for node, _ in self.health.observed}
        for kind, candidates in self.warnings.items():
            events = [event for event in candidates if event.job_id is None or self.visibility.owner_uid is None]
            if kind == "would_drain":
                events = [event for event in events if event.node not in shown_as_faulty]
            if last := max(events, key=lambda event: event.time, default=None):
                nodes = hostlist.fold(event.node for event in events if event.node)
                yield model.WarningView(
                    kind=kind, count=len(events), nodes=nodes, time=last.time, node=last.node, summary=last.summary
                )


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _level(line: DeviceRow, *, is_short: bool, is_limiting: bool) -> model.DeviceLevel:
    if is_short:
        return "short"
    if line.load > 1:
        return "over"
    if is_limiting:
        return "limiting"
    if math.isnan(line.load):
        return "unknown"
    return "near" if line.load >= _NEAR_BUDGET else "ok"


def _meter_state(device: Device, line: DeviceRow, error: str | None, *, is_stale: bool) -> model.MeterState:
    if not device.meter:
        return "none"
    if is_stale:
        return "unknown"
    if error:
        return "lost"
    return "unknown" if math.isnan(line.load) else "ok"


def _pause_view(part: PartName, pause: Pause) -> model.PauseView:
    fields = {name: getattr(pause, name) for name in ("set_by", "set_at", "ends_at", "reason")}
    return model.PauseView(part=part, summary=pause.describe(part), **fields)
