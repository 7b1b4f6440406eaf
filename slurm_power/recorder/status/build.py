"""Makes the overview, within what PrivateData lets its asker see. No I/O."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from slurm_power.config.power import Device
from slurm_power.config.schema import Config
from slurm_power.config.types import PartName
from slurm_power.recorder.node_health import node_health, out_of_service
from slurm_power.recorder.status import model as view
from slurm_power.recorder.status.cache_data import WARNINGS_LAST_S, Tidings, patience_s
from slurm_power.recorder.status.problems import problems
from slurm_power.recorder.status.slurm_poller import JobName, NodesSeen
from slurm_power.service.pause import Pause
from slurm_power.slurm import hostlist
from slurm_power.wire.status import DeviceLine

NEAR = 0.9  # of a budget
MAX_REASONS = 1000
_SLURM_STALE_S = 60.0
# A host that has been quiet for this long, while another runs its daemon, has been retired.
_RETIRED_S = 7 * 86_400
_PARTS: dict[str, PartName] = {"dimmerd": "dimmer", "watchdog": "watchdog", "prioritizer": "prioritizer"}


@dataclass(frozen=True)
class Sight:
    """What an asker may see."""

    owner_uid: int | None = None  # only this user's jobs
    hides_nodes: bool = False
    hides_events: bool = False


@dataclass(frozen=True, kw_only=True)
class Survey:
    config: Config
    tidings: Tidings
    seen: NodesSeen
    names: Mapping[int, JobName]
    pauses: Mapping[PartName, Pause]
    sight: Sight
    now_s: float
    now: float

    def overview(self) -> view.Overview:
        """The problems are worded from what is left for the asker, so they can give nothing away."""
        tidings, sight, seen = self.tidings, self.sight, self.seen
        slurm_age_s = None if seen.at_s is None else round(self.now_s - seen.at_s, 1)
        hidden: dict[view.Hidden, bool] = {
            "jobs": sight.owner_uid is not None,
            "nodes": sight.hides_nodes,
            "events": sight.hides_events,
        }
        facts = view.Overview(
            time=self.now,
            mode=self.config.mode,
            power=tidings.freshness(self.config, "dimmerd", self.now_s),
            health=tidings.freshness(self.config, "watchdog", self.now_s),
            slurm=view.Freshness(
                age_s=slurm_age_s,
                is_stale=bool(seen.error) or slurm_age_s is None or slurm_age_s > _SLURM_STALE_S,
                error=seen.error,
            ),
            dimmed=list(self._dimmed()),
            recoveries=list(self._recoveries()),
            pauses=[self._pause(part, pause) for part, pause in self.pauses.items()],
            daemons=[daemon for part in _PARTS for daemon in self._daemons(part)],
            warnings=sorted(self._warnings(), key=lambda warning: -warning.time),
            hidden=[kind for kind, is_hidden in hidden.items() if is_hidden],
        )
        if not sight.hides_nodes:
            outdated = hostlist.fold({host for _, host in tidings.outdated_plugins})
            facts = replace(self._with_nodes(facts), outdated_plugins=outdated)
        return replace(facts, problems=problems(facts))

    def _with_nodes(self, facts: view.Overview) -> view.Overview:
        power, health, groups = self.tidings.power, self.tidings.health, self.seen.groups
        agents = self.tidings.attendance.of("agent", patience_s(self.config, "agent"), self.now_s, self.now)
        nodes = node_health(
            self.config,
            agents,
            groups,
            health,
            [] if facts.power.is_stale else power.held,
            is_blind=facts.health.is_stale and facts.slurm.is_stale,
        )
        out, observed = out_of_service(groups, health), dict(health.observed)
        left_out = power.left_out | health.left_out | {"out_of_service": len(out) - MAX_REASONS}
        return replace(
            facts,
            devices=self._devices(is_stale=facts.power.is_stale or not self.config.ever_acts("dimmer")),
            curtailments=[
                view.CurtailmentView(**asdict(order), is_in_force=order.starts_at <= self.now and not order.is_lost)
                for order in power.curtailments
                if order.ends_at is None or order.ends_at > self.now
            ],
            nodes={word: hostlist.fold(names) for word, names in nodes.items()},
            node_counts={word: len(names) for word, names in nodes.items()},
            incidents=[
                view.IncidentView(
                    **asdict(one), returns_by_itself=self.config.watchdog.auto_return and not one.is_kept_out
                )
                for one in health.incidents
            ],
            observed_faults={
                node: code
                for node in sorted(set(nodes.get("faulty", ())) - {one.node for one in health.incidents})
                if (code := observed.get(node))
            },
            brakes=list(health.brakes),
            out_of_service=out[:MAX_REASONS],
            left_out={name: count for name, count in left_out.items() if count > 0},
        )

    def _devices(self, *, is_stale: bool) -> list[view.DeviceView]:
        power = self.tidings.power
        lines, lost = {line.name: line for line in power.devices}, dict(power.lost_meters)
        levels: dict[str | None, view.DeviceLevel] = {j.device: "limiting" for j in power.dimmed if not j.is_observed}
        levels |= dict.fromkeys(power.short, "short")
        return [
            _device(device, lines.get(device.name), levels.get(device.name), lost.get(device.name), is_stale=is_stale)
            for device in self.config.device
        ]

    def _who(self, raw_id: int) -> dict[str, Any]:
        name = self.names.get(raw_id)
        return {"name": name.name, "user": name.user} if name else {"name": None, "user": None}

    def _may_see(self, raw_id: int) -> bool:
        name = self.names.get(raw_id)
        return self.sight.owner_uid is None or (name is not None and name.uid == self.sight.owner_uid)

    def _dimmed(self) -> Iterator[view.DimmedJob]:
        for job in self.tidings.power.dimmed:
            if self._may_see(job.job_id):
                label = name.label if (name := self.names.get(job.job_id)) else str(job.job_id)
                yield view.DimmedJob(**asdict(job), job=label, **self._who(job.job_id))

    def _recoveries(self) -> Iterator[view.RecoveryView]:
        for recovery in self.tidings.health.recoveries:
            fields = asdict(recovery)
            if self.sight.owner_uid in (None, fields.pop("uid")):
                yield view.RecoveryView(**fields, **self._who(recovery.job_id))

    def _pause(self, part: PartName, pause: Pause) -> view.PauseView:
        terms = {name: getattr(pause, name) for name in ("set_by", "set_at", "ends_at", "reason")}
        return view.PauseView(part=part, summary=pause.describe(part), **terms)

    def _daemons(self, part: str) -> Iterator[view.DaemonView]:
        config, tidings = self.config, self.tidings
        is_off = not config.ever_acts(_PARTS[part]) or (part == "dimmerd" and not config.device)
        hosts = tidings.attendance.of(part, patience_s(config, part), self.now_s, self.now)
        if any(heard.presence == "up" for heard in hosts.values()):
            hosts = {host: heard for host, heard in hosts.items() if self.now - heard.at < _RETIRED_S}
        for host, heard in sorted(hosts.items()):
            state: view.DaemonState = "off" if is_off else heard.presence
            if state == "up" and (part, host) in tidings.standbys:
                state = "standby"
            version = tidings.versions.get((part, host))
            yield view.DaemonView(part=part, host=host, state=state, heard_at=heard.at, version=version)
        if not hosts:
            yield view.DaemonView(
                part=part, host=None, state="off" if is_off else "absent", heard_at=None, version=None
            )

    def _warnings(self) -> Iterator[view.WarningView]:
        sight = self.sight
        if sight.hides_events or sight.hides_nodes:
            return
        health = self.tidings.health
        in_hand = {incident.node for incident in health.incidents} | {node for node, _ in health.observed}
        for kind, alike in self.tidings.warnings.items():
            events = [
                event
                for event in alike.values()
                if self.now - event.time < WARNINGS_LAST_S
                and (event.job_id is None or sight.owner_uid is None)
                and not (kind == "would_drain" and event.node in in_hand)
            ]
            if last := max(events, key=lambda event: event.time, default=None):
                nodes = hostlist.fold(event.node for event in events if event.node)
                yield view.WarningView(
                    kind=kind, count=len(events), nodes=nodes, time=last.time, node=last.node, summary=last.summary
                )


def _device(
    device: Device, line: DeviceLine | None, level: view.DeviceLevel | None, trouble: str | None, *, is_stale: bool
) -> view.DeviceView:
    line = line or DeviceLine(device.name, device.budget, math.nan, math.nan, None, is_estimate=True)
    is_read = not math.isnan(line.load)
    if is_stale or not (is_read or level):
        level = "unknown"
    elif level != "short":
        level = "over" if line.load > 1 else level or ("near" if line.load >= NEAR else "ok")
    meter: view.MeterState = "lost" if trouble else "ok" if is_read else "unknown"
    return view.DeviceView(
        name=device.name,
        parent=device.parent,
        budget_w=device.budget,
        effective_w=line.effective_w,
        draw_w=None if math.isnan(line.draw_w) else line.draw_w,
        load=line.load if is_read else None,
        rating=line.rating,
        is_estimate=line.is_estimate,
        meter="none" if not device.meter else "unknown" if is_stale else meter,
        meter_trouble=trouble,
        level=level or "unknown",
        cap_w=None if math.isnan(line.cap_w) else line.cap_w,
    )
