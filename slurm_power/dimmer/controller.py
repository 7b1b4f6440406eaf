"""dimmerd without its sockets and clocks: reports and meter readings go in, and leases come out. No I/O.

The daemon and the simulator both run this. `now_s` is always the monotonic clock, and `now` the wall clock.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
from msgspec import Struct

from slurm_power.config.schema import Config
from slurm_power.dimmer import curtail
from slurm_power.dimmer.arrays import TreeArrays, TreeChange
from slurm_power.dimmer.decide import decide
from slurm_power.dimmer.estimate.fleet import OBSERVE, Fleet, learn_peaks
from slurm_power.dimmer.estimate.meter_readings import SavedLevels
from slurm_power.dimmer.estimate.meter_state import DeviceEstimator, PlanFeedback
from slurm_power.dimmer.estimate.snapshot import FleetView
from slurm_power.dimmer.events import JobEvents, MeterEvents
from slurm_power.dimmer.load_shedding import LoadShedder, Requeue
from slurm_power.dimmer.model import NO_CAUSE, NodeStates, Plan, Snapshot
from slurm_power.history.records import Event
from slurm_power.meters.reading import MeterReading
from slurm_power.wire.messages import Curtailments, Lease, PowerReport

_EARLY_GAP_S = 1.0  # between a decision and an early one after it
_FIRST_READING_S = 30.0  # A thousand TLS handshakes take a while.


class _LazyLeases(Mapping[str, Lease]):
    """Builds each lease as it is read, so that the first can be sent before the last is built."""

    def __init__(self, nodes: Collection[str], build: Callable[[str], Lease]) -> None:
        self._nodes, self._build = nodes, build

    def __getitem__(self, node: str) -> Lease:
        if node not in self._nodes:
            raise KeyError(node)
        return self._build(node)

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


@dataclass(frozen=True, kw_only=True)
class Decision:
    at_s: float
    snapshot: Snapshot
    plan: Plan
    dry_run: tuple[Snapshot, Plan] | None  # if any GPU is in observe mode
    leases: Mapping[str, Lease]  # by node, those that have changed; read them before the next report is taken
    events: Iterator[Event]
    held: frozenset[str]  # the nodes that should take no new job
    requeues: list[Requeue]


class SavedState(Struct, frozen=True, kw_only=True):
    """What outlasts a restart: the open alerts, and what the meters have shown and proven. Keys are ratings' names."""

    short: dict[str, str] = {}  # the device of each rating that is over its budget
    lost_meters: list[str] = []  # devices
    unlisted_w: dict[str, int] = {}
    proven_overhead_w: dict[str, int] = {}
    failed_meter_shares: dict[str, float] = {}
    meter_levels: dict[str, SavedLevels] = {}
    frozen_meters_w: dict[str, float] = {}


class Controller:
    def __init__(self, config: Config, started_s: float) -> None:
        self.config, self.curtailments = config, Curtailments()
        self.tree = TreeArrays(config)
        self.fleet, self.devices = Fleet(self.tree), DeviceEstimator(self.tree)
        self.last: Decision | None = None
        # Whether most agents hold a lease from a dimmerd that is listed before this one. None until any has reported.
        self.is_standby: bool | None = None
        self.may_requeue = True  # False during a pause
        self.asleep: Collection[str] = ()  # the nodes that Slurm has powered down; one that reports is awake anyway
        self._started_s = self._polled_s = self._decided_s = self._configured_s = started_s
        self._next_regular_s = self._next_early_s = -math.inf  # when the next decision of each kind may be made
        self._wants_early = self._must_send_all = False
        self._final_budgets_w: dict[str, float] = {}  # by curtailed device, at the end of its ramp
        self._safe_w, self._budget_w = self.tree.full_safe_w, self.tree.full_budget_w
        self._meter_events = MeterEvents()
        self._job_events, self._dry_run_job_events = JobEvents(), JobEvents()
        self._shedder, self._dry_run_shedder = LoadShedder(), LoadShedder()

    def take_report(self, report: PowerReport, now_s: float) -> Lease | None:
        """Store the report and renew the node's lease. If decisions have been failing, the lease is left to expire."""
        if report.node not in self.tree.node_rows or not report.gpus:
            return None
        self._wants_early |= self.fleet.take(report, now_s, is_starting=self.is_starting(now_s))
        return self._lease(report) if now_s - self._decided_s <= 2 * self.config.dimmer.interval_s else None

    def is_due(self, readings: Mapping[str, MeterReading], now_s: float) -> bool:
        """A decision is due every interval, and early after an overshoot, a job's start or a change of budget."""
        if now_s - self._polled_s > self.config.dimmer.lease_s:
            # After a freeze every lease has run out, and the first reports to arrive are as old as the freeze.
            self._started_s = now_s
            self._next_regular_s = self._next_early_s = now_s + _EARLY_GAP_S
        self._polled_s = now_s
        self._wants_early |= self.devices.meters.windows.take(readings, self._budget_w)
        return now_s >= self._next_regular_s or (self._wants_early and now_s >= self._next_early_s)

    def tick(
        self, readings: Mapping[str, MeterReading], now_s: float, now: float, errors: Mapping[str, str] | None = None
    ) -> Decision:
        """Make one decision. `readings` is by device, and `errors` says why each meter that failed did so."""
        tree, fleet, settings = self.tree, self.fleet, self.config.dimmer
        is_starting, is_early = self.is_starting(now_s), now_s < self._next_regular_s
        if not is_early:  # A late decision does not shift the later ones, unless it has nearly reached the next.
            self._next_regular_s = max(self._next_regular_s + settings.interval_s, now_s + settings.interval_s / 2)
        self._wants_early, self._next_early_s = False, now_s + min(_EARLY_GAP_S, settings.interval_s / 2)
        self._apply_curtailments(now)

        # Estimate what the GPUs want and what the devices draw.
        nodes = self._node_states(now_s)
        learn_peaks(fleet, tree.slopes, settings, max(1e-3, now_s - self._decided_s))
        view = FleetView(fleet, nodes, settings, is_starting=is_starting)
        self.devices.meters.windows.take(readings, self._budget_w)
        reading = self.devices.read(view.telemetry(self._budget_w, now_s), self._feedback())
        snapshot = view.snapshot(reading, self._budget_w, is_early=is_early)

        # Share the watts out, and lease them.
        plan = decide(snapshot, settings)
        must_send = view.store_leases(plan)
        if self._must_send_all:
            must_send |= nodes.is_live
        recipients = dict.fromkeys(tree.nodes[row] for row in np.flatnonzero(must_send).tolist())
        self._decided_s, self._must_send_all = now_s, False

        # Report, and shed load where caps are not enough.
        alerts: list[Event] = []
        requeues: list[Requeue] = []
        if not is_starting and self.config.ever_acts("dimmer"):
            problems, errors = reading.meter_problems, errors or {}
            if now_s - self._configured_s < _FIRST_READING_S:
                problems = {device: why for device, why in problems.items() if device in readings or device in errors}
            alerts += self._meter_events.changes(problems, errors, now_s)
            alerts += self._meter_events.unlisted_load(self.devices.overhead.unlisted_w(), now_s)
            alerts += self._shedder.alerts(snapshot, plan, settings, now_s)
            if self.may_requeue:
                requeues = self._shedder.requeues(snapshot, plan, settings, now_s)
        events = chain(alerts, self._job_events.changes(snapshot, plan))
        if dry_run := self._dry_run(snapshot):
            dry_run_alerts = self._dry_run_shedder.alerts(*dry_run, settings, now_s)
            events = chain(events, dry_run_alerts, self._dry_run_job_events.changes(*dry_run))

        self.last = Decision(
            at_s=now_s,
            snapshot=snapshot,
            plan=plan,
            dry_run=dry_run,
            leases=_LazyLeases(recipients, lambda node: self._lease(fleet.reports[node])),
            events=events,
            held=self._shedder.held_nodes(tree),
            requeues=requeues,
        )
        return self.last

    def configure(self, config: Config, now: float) -> None:
        tree, self._configured_s = TreeArrays(config), self._decided_s
        self.fleet.resize(tree)
        old, self.devices = self.devices, DeviceEstimator(tree)
        self.devices.inherit(old, TreeChange(self.tree, tree))
        self._next_regular_s = min(self._next_regular_s, self._decided_s + config.dimmer.interval_s)
        if [rating.name for rating in tree.ratings] != [rating.name for rating in self.tree.ratings]:
            self.fleet.leases.cause[:] = self.fleet.dry_run_leases.cause[:] = NO_CAUSE
        self.config, self.tree, self._final_budgets_w, self._safe_w = config, tree, {}, tree.full_safe_w
        self.set_curtailments(self.curtailments, now)

    def set_curtailments(self, curtailments: Curtailments, now: float) -> None:
        self.curtailments = curtailments
        self._wants_early, self._next_early_s, self._must_send_all = True, -math.inf, True
        self._apply_curtailments(now)

    def saved_state(self) -> SavedState:
        meters = self.devices.meters
        return SavedState(
            short=self._shedder.short,
            lost_meters=self.lost_meters,
            unlisted_w=self.devices.overhead.unlisted_w(),
            proven_overhead_w=meters.proven_overhead_w(),
            failed_meter_shares=meters.failed_shares(),
            meter_levels=meters.levels.saved(),
            frozen_meters_w=meters.windows.frozen_w(),
        )

    def restore(self, saved: SavedState) -> None:
        meters = self.devices.meters
        self._shedder.restore(saved.short, self._started_s)
        self._meter_events.restore(saved.lost_meters, self._started_s)
        self.devices.overhead.restore(saved.unlisted_w)
        meters.restore(saved.proven_overhead_w, saved.failed_meter_shares)
        meters.levels.restore(saved.meter_levels)
        meters.windows.restore(saved.frozen_meters_w)

    @property
    def short_devices(self) -> set[str]:
        """The devices that are over their budgets with every job at its floor."""
        return set(self._shedder.short.values())

    @property
    def lost_meters(self) -> list[str]:
        return self._meter_events.lost

    def is_starting(self, now_s: float) -> bool:
        return now_s - self._started_s < self.config.dimmer.lease_s

    def safe_cap_w(self, node: str) -> int:
        return int(self._safe_w[self.tree.node_rows[node]])

    def _apply_curtailments(self, now: float) -> None:
        """Budgets follow a curtailment's ramp. Safe caps go straight to its end."""
        config = self.config
        self._budget_w = self.tree.budgets_w(curtail.budgets_w(self.curtailments, config, now))
        if (final_w := self.curtailments.lowest_budgets_w(config.tree.devices, now)) != self._final_budgets_w:
            self._final_budgets_w, self._safe_w, self._must_send_all = final_w, self.tree.full_safe_w.copy(), True
            nodes = {node for device in final_w for node in config.tree.nodes_under[device]}
            for node, cap_w in config.safe_caps_w(final_w, nodes).items():
                self._safe_w[self.tree.node_rows[node]] = cap_w

    def _node_states(self, now_s: float) -> NodeStates:
        """This also works out whether this dimmerd is a standby."""
        rows, nodes = self.tree.node_rows, self.fleet.nodes
        is_live = now_s - nodes.reported_s < self.config.dimmer.lease_s
        is_asleep = np.zeros(len(is_live), bool)
        for name in self.asleep:
            if name in rows and not is_live[rows[name]]:
                is_asleep[rows[name]] = True
                self.fleet.forget(name)  # It will boot with no jobs, at its safe cap.
        if is_live.any():
            was_standby, self.is_standby = self.is_standby, bool(2 * nodes.has_primary[is_live].sum() > is_live.sum())
            if was_standby and not self.is_standby:
                self._shedder = LoadShedder()  # A standby's alerts are dropped, so those that still hold are due now.
        return NodeStates(
            is_live=is_live,
            is_asleep=is_asleep,
            is_taken_over=is_live & nodes.is_to_standby & ~nodes.has_primary,
            safe_w=self._safe_w,
            fallback_w=np.where(nodes.revision >= self.curtailments.revision, self._safe_w, self.tree.full_safe_w),
        )

    def _feedback(self) -> PlanFeedback:
        is_limiting = np.zeros(len(self.tree.ratings), bool)
        if not self.last or self.last.snapshot.tree is not self.tree:
            return PlanFeedback(is_limiting, np.full(len(is_limiting), math.inf))
        plan = self.last.plan
        is_limiting[plan.cause[plan.cause >= 0].astype(int)] = True
        return PlanFeedback(is_limiting, self.last.snapshot.reading.overhead_w + plan.spare_w)

    def _dry_run(self, real: Snapshot) -> tuple[Snapshot, Plan] | None:
        if not (self.fleet.gpus.mode == OBSERVE).any():
            return None
        settings = self.config.dimmer
        view = FleetView(self.fleet, real.nodes, settings, is_starting=real.is_starting, is_dry_run=True)
        snapshot = view.snapshot(real.reading, self._budget_w, is_early=real.is_early)
        plan = decide(snapshot, settings)
        view.store_leases(plan)
        return snapshot, plan

    def _lease(self, report: PowerReport) -> Lease:
        row, leases = self.tree.node_rows[report.node], self.fleet.leases
        limits_w, causes = {}, {}
        leases_w, cause_rows = leases.lease_w[row].tolist(), leases.cause[row].tolist()
        for gpu, lease_w, cause in zip(report.gpus, leases_w, cause_rows, strict=False):
            if gpu.mode == "enforce":
                limits_w[gpu.uuid] = int(lease_w)
                if cause >= 0 and lease_w < gpu.cap_w:
                    causes[gpu.uuid] = self.tree.ratings[int(cause)].name
        return Lease(
            report_sent_s=report.sent_s,
            lease_s=self.config.dimmer.lease_s,
            limits_w=limits_w,
            safe_cap_w=int(self._safe_w[row]),
            curtailments=self.curtailments,
            causes=causes,
        )
