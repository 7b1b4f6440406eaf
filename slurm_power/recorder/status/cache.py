"""Keeps the latest data from the daemons and from Slurm in memory, and builds the overview from it without waiting."""

import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from msgspec.structs import asdict, replace

from slurm_power.config.schema import Config
from slurm_power.config.types import PartName
from slurm_power.files import StateFile
from slurm_power.history.alerts import rule_of
from slurm_power.history.records import Event, Hello, user_name
from slurm_power.history.store import Store
from slurm_power.recorder.status import model
from slurm_power.recorder.status.liveness import LastSeen, Liveness, SavedLiveness, silence_limit_s
from slurm_power.recorder.status.model import NODES_EVERY_S, Freshness, Health, Overview
from slurm_power.recorder.status.problems import problems
from slurm_power.service.daemon import Daemon
from slurm_power.service.pause import PAUSABLE_PARTS, Pause, pause_of
from slurm_power.slurm import hostlist
from slurm_power.slurm.node_summaries import NodeGroup, node_groups
from slurm_power.slurm.records import SlurmError
from slurm_power.wire.messages import MAX_EVENTS
from slurm_power.wire.status import DaemonStatus, DeviceRow, HealthStatus, PowerStatus

_IDLE_POLL_S = 30.0  # in place of NODES_EVERY_S, while nobody asks for the overview
_WATCHED_FOR_S = 60.0  # after a query
_NAMES_PER_POLL = 10

_SAVE_EVERY_S = 5.0
# An overview is reused for a multiple of the time that it took to build.
_REUSE_FACTOR, _MAX_REUSE_S = 10, 2.0
_WARNINGS_LAST_S = 3600.0
_MAX_WARNINGS = 20_000  # of one kind
# Kept beside the warnings that no later event resolves. In observe mode, the first two are the only sign of a broken
# node or an overload.
_OTHER_WARNINGS = ("would_drain", "would_overload", "remedy_failed")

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


class SlurmNodes(NamedTuple):
    groups: list[NodeGroup]
    read_s: float | None = None
    error: str | None = None  # of the last poll; the groups are then from the last one that worked

    def freshness(self, now_s: float) -> Freshness:
        if self.read_s is None:
            return Freshness(error=self.error)
        age_s = round(now_s - self.read_s, 1)
        return Freshness(age_s=age_s, is_stale=bool(self.error) or age_s > _SLURM_STALE_S, error=self.error)


def _pause_s(began_s: float, max_s: float) -> float:
    """Ten times as long as the poll took, so that a slow slurmctld is asked less often."""
    return min(max(0.5, 10 * (time.monotonic() - began_s)), max_s)


class SlurmPoller:
    """Reads the nodes' states on one thread, and the jobs' names on another."""

    def __init__(self, daemon: Daemon) -> None:
        self.nodes = SlurmNodes([])
        self.nodes_wakeup = threading.Event()
        # By raw id. Each is replaced and never changed, since both threads read them.
        self.owners: Mapping[int, tuple[str, int]] = {}  # the label and uid of the jobs to name, in that order
        self.names: Mapping[int, tuple[str | None, str]] = {}  # the job's name and its user's
        self._daemon = daemon
        self._watched_until_s = time.monotonic() + _WATCHED_FOR_S

    def start(self) -> None:
        self._daemon.repeat_on_thread("slurm-nodes", self._read_nodes, NODES_EVERY_S)
        self._daemon.repeat_on_thread("slurm-names", self._read_names, _IDLE_POLL_S)

    def mark_watched(self) -> None:
        """Slurm is asked often only while somebody looks at the overview."""
        if time.monotonic() > self._watched_until_s:
            self.nodes_wakeup.set()
        self._watched_until_s = time.monotonic() + _WATCHED_FOR_S

    def _read_nodes(self) -> float:
        self.nodes_wakeup.clear()
        began_s = time.monotonic()
        try:
            self.nodes = SlurmNodes(node_groups(self._daemon.config.slurm.client()), time.monotonic())
        except SlurmError as error:
            self.nodes = self.nodes._replace(error=str(error))
        time.sleep(pause_s := _pause_s(began_s, 20))
        every_s = NODES_EVERY_S if time.monotonic() < self._watched_until_s else _IDLE_POLL_S
        self.nodes_wakeup.wait(max(0, every_s - pause_s))
        return 0

    def _read_names(self) -> float:
        owners, began_s = self.owners, time.monotonic()
        self.names = {raw_id: names for raw_id, names in self.names.items() if raw_id in owners}
        for raw_id in [raw_id for raw_id in owners if raw_id not in self.names][:_NAMES_PER_POLL]:
            job = self._daemon.config.slurm.client().named_job(raw_id)
            self.names = {**self.names, raw_id: (job.name if job else None, user_name(owners[raw_id][1]))}
        return _pause_s(began_s, 300)


class StatusCache:
    def __init__(self, daemon: Daemon, store: Store, poller: SlurmPoller) -> None:
        self._daemon, self._store, self._poller = daemon, store, poller
        self._file = StateFile(daemon.state_dir / "attendance.json", SavedLiveness, SavedLiveness, durable=False)
        self.liveness = Liveness(time.monotonic(), self._file.load_or_last_saved())
        self._save_due_s = time.monotonic() + 1
        self._power, self._health = PowerStatus(host=""), HealthStatus(host="")
        self._received_s: dict[str, float] = {}  # when those two came, by part
        # By kind, the newest warning about each node and job.
        self._warnings: dict[str, dict[tuple[str | None, int | None], Event]] = defaultdict(dict)
        self._answers: dict[Visibility, tuple[float, dict[str, Any]]] = {}  # each with the time when it expires
        for _, event in store.events(since=time.time() - _WARNINGS_LAST_S, limit=MAX_EVENTS):
            self._add_warning(event)

    @property
    def _config(self) -> Config:
        return self._daemon.config

    def receive(self, messages: Iterable[object]) -> None:
        now_s = time.monotonic()
        for message in messages:
            if isinstance(message, Hello):
                self.liveness.add_hello(message, now_s)
            elif isinstance(message, DaemonStatus):
                part = "dimmerd" if isinstance(message, PowerStatus) else "watchdog"
                self.liveness.add_status(part, message.host, now_s, is_standby=message.is_standby)
                if not message.is_standby:
                    self._keep_status(part, message, now_s)
            elif isinstance(message, Event):
                self._add_warning(message)
        if now_s >= self._save_due_s:
            self._save_due_s = now_s + _SAVE_EVERY_S
            self._expire_warnings(time.time())
            self._file.save(self.liveness.to_saved(now_s, time.time()))

    def _keep_status(self, part: str, status: DaemonStatus, now_s: float) -> None:
        self._received_s[part] = now_s
        if isinstance(status, PowerStatus):
            self._power = status
        else:
            if status.incidents != self._health.incidents:
                self._poller.nodes_wakeup.set()
            self._health = status
        raw_ids = [job.job_id for job in self._health.recoveries] + [job.job_id for job in self._power.dimmed]
        self._poller.owners = self._store.owners(raw_ids)

    def _add_warning(self, event: Event) -> None:
        """An alert that a later event resolves is left out, since its daemon's status has it."""
        rule = rule_of(event.kind)
        if (rule.severity == "info" or rule.resolved_by) and event.kind not in _OTHER_WARNINGS:
            return
        latest, subject = self._warnings[event.kind], (event.node, event.job_id)
        if subject in latest:
            latest[subject] = max(event, latest[subject], key=lambda event: event.time)
        elif len(latest) < _MAX_WARNINGS:
            latest[subject] = event

    def _expire_warnings(self, now: float) -> None:
        for kind, latest in self._warnings.items():
            self._warnings[kind] = {subject: e for subject, e in latest.items() if now - e.time < _WARNINGS_LAST_S}

    def answer(self, visibility: Visibility) -> dict[str, Any]:
        """The overview as a dict. Callers who may see the same things share a recent one."""
        self._poller.mark_watched()
        began_s = time.monotonic()
        self._answers = {key: entry for key, entry in self._answers.items() if began_s < entry[0]}
        if visibility not in self._answers:
            answer = asdict(self._overview(visibility))
            now_s = time.monotonic()
            self._answers[visibility] = now_s + min(_REUSE_FACTOR * (now_s - began_s), _MAX_REUSE_S), answer
        return dict(self._answers[visibility][1])

    def _freshness(self, part: str) -> Freshness:
        if part not in self._received_s:
            return Freshness()
        age_s = time.monotonic() - self._received_s[part]
        return Freshness(age_s=round(age_s, 1), is_stale=age_s > silence_limit_s(self._config, part))

    def _overview(self, visibility: Visibility) -> Overview:
        """The problems are worded last, from what the caller may see, so they can give nothing away."""
        config, now, owner_uid = self._config, time.time(), visibility.owner_uid
        self._expire_warnings(now)
        pauses = {part: pause for part in PAUSABLE_PARTS if (pause := pause_of(config, part, now))}
        hides = (owner_uid is not None, visibility.hides_nodes, visibility.hides_events)
        warnings = () if visibility.hides_events or visibility.hides_nodes else self._warning_views(owner_uid)
        overview = Overview(
            time=now,
            mode=config.mode,
            power=self._freshness("dimmerd"),
            health=self._freshness("watchdog"),
            slurm=self._poller.nodes.freshness(time.monotonic()),
            dimmed=list(self._dimmed(owner_uid)),
            recoveries=list(self._recoveries(owner_uid)),
            pauses=[_pause_view(part, pause) for part, pause in pauses.items()],
            daemons=[daemon for part in _DAEMON_PARTS for daemon in self._daemons(part)],
            warnings=sorted(warnings, key=lambda warning: -warning.time),
            hidden=list(itertools.compress(get_args(model.Hidden), hides)),
        )
        if not visibility.hides_nodes:
            overview = self._add_nodes_and_power(overview)
        return replace(overview, problems=problems(overview))

    def _add_nodes_and_power(self, overview: Overview) -> Overview:
        power, health, now = self._power, self._health, overview.time
        nodes = self._nodes_by_health(overview)
        incident_nodes = {incident.node for incident in health.incidents}
        out_of_service, observed = self._out_of_service(incident_nodes), dict(health.observed)
        left_out = power.left_out | health.left_out | {"out_of_service": len(out_of_service) - _MAX_REASONS}
        auto_return = self._config.watchdog.auto_return
        return replace(
            overview,
            devices=list(self._devices()),
            curtailments=[
                model.CurtailmentView(**asdict(line), is_in_force=line.starts_at <= now and not line.is_lost)
                for line in power.curtailments
                if line.ends_at is None or line.ends_at > now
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
        return self.liveness.hosts(part, silence_limit_s(self._config, part), time.monotonic(), time.time())

    def _health_by_agents(self) -> dict[str, Health]:
        config, groups = self._config, self._poller.nodes.groups
        in_slurm = [node for group in groups for node in group.nodes]
        health: dict[str, Health] = dict.fromkeys([*config.tree.feeds, *in_slurm], "unwatched")
        for node, seen in self._hosts("agent").items():
            if seen.state == "up" or node in health or not groups:  # Otherwise it has left the cluster.
                health[node] = _HEALTH_BY_AGENT[seen.state]
        health |= dict.fromkeys(self._health.silent, "silent")
        for node, state in health.items():
            if state == "silent" and all(config.mode_of(part, node) == "off" for part in _NODE_PARTS):
                health[node] = "unwatched"
        return health

    def _nodes_by_health(self, overview: Overview) -> dict[Health, list[str]]:
        """Worst first. Each source overrides the one before."""
        health, is_unverified = self._health_by_agents(), overview.health.is_stale and overview.slurm.is_stale
        if not overview.power.is_stale:
            health |= {node: "held" for node in self._power.held if health.get(node) != "silent"}
        health |= {node: "faulty" for node, _ in self._health.observed}
        for group in self._poller.nodes.groups:
            if group.service == "drained":
                health |= dict.fromkeys(group.nodes, "drained" if group.reason.startswith("pwr:") else "out")
            elif group.service == "down":
                health |= dict.fromkeys(group.nodes, "down")
            elif group.service == "asleep":  # A node whose agent reports is awake all the same.
                health |= {node: "asleep" for node in group.nodes if health[node] not in ("ok", "held")}
        for incident in self._health.incidents:
            if health.get(incident.node) != "down":
                health[incident.node] = _HEALTH_BY_DRAIN.get(incident.drain, "faulty")
        nodes: dict[Health, list[str]] = {state: [] for state in get_args(Health)}
        for node, state in health.items():
            nodes["unknown" if is_unverified and state == "ok" else state].append(node)
        return {state: names for state, names in nodes.items() if names}

    def _out_of_service(self, incident_nodes: set[str]) -> list[model.OutOfService]:
        """The nodes that are down come first, and then the largest groups."""
        by_reason: dict[tuple[bool, str], set[str]] = defaultdict(set)
        for group in self._poller.nodes.groups:
            if group.service in ("drained", "down") and (nodes := set(group.nodes) - incident_nodes):
                by_reason[group.service == "down", group.reason] |= nodes
        return [
            model.OutOfService(nodes=hostlist.fold(nodes), reason=reason[:200] or None, is_down=is_down)
            for (is_down, reason), nodes in sorted(by_reason.items(), key=lambda item: (not item[0][0], -len(item[1])))
        ]

    def _devices(self) -> Iterator[model.DeviceView]:
        is_stale = self._freshness("dimmerd").is_stale or not self._config.ever_acts("dimmer")
        lines, meter_errors = {line.name: line for line in self._power.devices}, dict(self._power.lost_meters)
        short, limiting = set(self._power.short), {job.device for job in self._power.dimmed if not job.is_observed}
        for device in self._config.device:
            name = device.name
            line = lines.get(name) or DeviceRow(name, device.budget, math.nan, math.nan, None, is_estimate=True)
            meter: model.MeterState = "unknown" if is_stale or math.isnan(line.load) else "ok"
            if meter_errors.get(name) and not is_stale:
                meter = "lost"
            yield model.DeviceView(
                name=name,
                parent=device.parent,
                budget_w=device.budget,
                effective_w=line.effective_w,
                draw_w=_known(line.draw_w),
                load=_known(line.load),
                rating=line.rating,
                is_estimate=line.is_estimate,
                meter=meter if device.meter else "none",
                meter_trouble=meter_errors.get(name),
                level="unknown" if is_stale else _level(line, is_short=name in short, is_limiting=name in limiting),
                cap_w=_known(line.cap_w),
            )

    def _dimmed(self, owner_uid: int | None) -> Iterator[model.DimmedJob]:
        for line in self._power.dimmed:
            label, uid = self._poller.owners.get(line.job_id, (str(line.job_id), None))
            name, user = self._poller.names.get(line.job_id, (None, None))
            if owner_uid in (None, uid):
                yield model.DimmedJob(**asdict(line), job=label, name=name, user=user)

    def _recoveries(self, owner_uid: int | None) -> Iterator[model.RecoveryView]:
        for line in self._health.recoveries:
            fields, (name, user) = asdict(line), self._poller.names.get(line.job_id, (None, None))
            if owner_uid in (None, fields.pop("uid")):
                yield model.RecoveryView(**fields, name=name, user=user)

    def _daemons(self, part: str) -> Iterator[model.DaemonView]:
        is_off = not self._config.ever_acts(_DAEMON_PARTS[part]) or (part == "dimmerd" and not self._config.device)
        hosts = self._hosts(part)
        if any(seen.state == "up" for seen in hosts.values()):
            hosts = {host: seen for host, seen in hosts.items() if time.time() - seen.at < _RETIRED_S}
        for host, seen in sorted(hosts.items()):
            state: model.DaemonState = "off" if is_off else seen.state
            if state == "up" and seen.is_standby:
                state = "standby"
            version = seen.hello.version if seen.hello else None
            yield model.DaemonView(part=part, host=host, state=state, heard_at=seen.at, version=version)
        if not hosts:
            state = "off" if is_off else "absent"
            yield model.DaemonView(part=part, host=None, state=state, heard_at=None, version=None)

    def _warning_views(self, owner_uid: int | None) -> Iterator[model.WarningView]:
        shown_as_faulty = {line.node for line in self._health.incidents} | {node for node, _ in self._health.observed}
        for kind, latest in self._warnings.items():
            events = [event for event in latest.values() if event.job_id is None or owner_uid is None]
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


def _pause_view(part: PartName, pause: Pause) -> model.PauseView:
    fields = {name: getattr(pause, name) for name in ("set_by", "set_at", "ends_at", "reason")}
    return model.PauseView(part=part, summary=pause.describe(part), **fields)
