"""dimmerd without its sockets and clocks. The daemon and the simulator both run this."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
from msgspec import Struct

from slurm_power.config.schema import Config
from slurm_power.dimmer import curtail
from slurm_power.dimmer.allocate.decide import decide
from slurm_power.dimmer.estimate import demand
from slurm_power.dimmer.estimate.devices import DeviceReading, Devices
from slurm_power.dimmer.estimate.fleet import OBSERVE, Fleet
from slurm_power.dimmer.estimate.meter_levels import SavedLevels
from slurm_power.dimmer.estimate.meter_state import Pressure
from slurm_power.dimmer.estimate.snapshot import Presence, Survey
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.load_shedding import Relief, Requeue
from slurm_power.dimmer.model import NO_CAUSE, Array, Plan, Snapshot
from slurm_power.dimmer.output.events import JobNarrator, MeterNarrator
from slurm_power.history.records import Event
from slurm_power.meters.reading import Reading
from slurm_power.wire.messages import Curtailments, Lease, Report

_EARLY_GAP_S = 1.0
_FIRST_READING_S = 30.0  # A thousand TLS handshakes take a while.


class _Leases(Mapping[str, Lease]):
    """Each is written out as it is read, so the first is on its way while the last is not yet made."""

    def __init__(self, nodes: Collection[str], answer: Callable[[str], Lease]) -> None:
        self._nodes, self._answer = nodes, answer

    def __getitem__(self, node: str) -> Lease:
        if node not in self._nodes:
            raise KeyError(node)
        return self._answer(node)

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


@dataclass(frozen=True)
class Scene:
    """A decision, and the loads that it is for."""

    snapshot: Snapshot
    plan: Plan
    members: Mapping[int, list[int]]
    chosen: Array
    is_pretending: bool = False


@dataclass(frozen=True)
class Outcome:
    leases: Mapping[str, Lease]  # by node, those that have changed; read them before the next report is taken
    events: Iterator[Event]
    held: frozenset[str]  # the nodes that should take no new job
    requeues: list[Requeue]
    snapshot: Snapshot  # what was decided from
    scenes: list[Scene]  # the real decision, and then observe mode's


@dataclass(frozen=True)
class Decision:
    """For those who look on."""

    at_s: float
    grid: TreeArrays
    presence: Presence
    reading: DeviceReading
    snapshot: Snapshot
    plan: Plan


class SavedState(Struct, frozen=True, kw_only=True):
    """What should outlast a restart: alerts that still need their end, and what the meters have shown and proven."""

    short: dict[str, str] = {}
    lost_meters: list[str] = []
    unlisted_w: dict[str, int] = {}
    proven_overhead_w: dict[str, int] = {}
    failed_meter_shares: dict[str, float] = {}
    meter_levels: dict[str, SavedLevels] = {}
    frozen_meters_w: dict[str, float] = {}


class Controller:
    def __init__(self, config: Config, started_s: float) -> None:
        self.config, self.orders = config, Curtailments()
        # Whether most agents hold a lease from a dimmerd that is listed before this one. None until any is heard.
        self.is_standby: bool | None = None
        self.has_silent_nodes = False
        self.may_requeue = True  # False during a pause
        self.last: Decision | None = None
        self._grid = TreeArrays(config)
        self._fleet, self.devices = Fleet(self._grid), Devices(self._grid)
        self._started_s = self._looked_s = self._ticked_s = self._configured_s = started_s
        self._regular_s = self._early_s = -math.inf  # when the next decision of each kind may be made
        self._has_news = self._must_tell_all = False
        self._asleep: Collection[str] = ()
        self._bottoms_w: dict[str, float] = {}
        self._safe_w, self._budget_w = self._grid.full_safe_w, self._grid.budgets_w({})
        self._narrator, self._pretender = JobNarrator(is_pretending=False), JobNarrator(is_pretending=True)
        self._meters, self._relief = MeterNarrator(), Relief()
        self._pretended_relief = Relief(is_pretending=True)

    @property
    def fleet(self) -> Fleet:
        return self._fleet

    @property
    def short_devices(self) -> set[str]:
        """Those that are over their budgets with every job at its floor."""
        return set(self._relief.short.values())

    @property
    def lost_meters(self) -> list[str]:
        return self._meters.lost

    def configure(self, config: Config, now: float) -> None:
        grid, self._configured_s = TreeArrays(config), self._ticked_s
        self._fleet.fit(grid)
        self.devices = Devices(grid, self.devices)
        self._regular_s = min(self._regular_s, self._ticked_s + config.dimmer.interval_s)
        if [rating.name for rating in grid.ratings] != [rating.name for rating in self._grid.ratings]:
            self._fleet.real.cause[:] = self._fleet.pretended.cause[:] = NO_CAUSE
        self.config, self._grid, self._bottoms_w, self._safe_w = config, grid, {}, grid.full_safe_w
        self.obey(self.orders, now)

    def obey(self, orders: Curtailments, now: float) -> None:
        self.orders, self._has_news, self._must_tell_all, self._early_s = orders, True, True, -math.inf
        self._follow_orders(now)

    def saved_state(self) -> SavedState:
        return SavedState(
            short=self._relief.short,
            lost_meters=self._meters.lost,
            unlisted_w=self.devices.overhead.unlisted_w(),
            proven_overhead_w=self.devices.meters.proven_overhead_w(),
            failed_meter_shares=self.devices.meters.failed_shares(),
            meter_levels=self.devices.meters.levels.saved(),
            frozen_meters_w=self.devices.meters.windows.frozen_w(),
        )

    def recall(self, kept: SavedState) -> None:
        self._relief.recall(kept.short, self._started_s)
        self._meters.recall(kept.lost_meters, self._started_s)
        self.devices.overhead.recall(kept.unlisted_w)
        self.devices.meters.recall(kept.proven_overhead_w, kept.failed_meter_shares)
        self.devices.meters.levels.recall(kept.meter_levels)
        self.devices.meters.windows.recall(kept.frozen_meters_w)

    def let_sleep(self, nodes: Collection[str]) -> None:
        """These are powered down, by Slurm's word. One that reports is awake all the same."""
        self._asleep = nodes

    def is_starting(self, now_s: float) -> bool:
        return now_s - self._started_s < self.config.dimmer.lease_s

    def safe_cap_w(self, node: str) -> int:
        return int(self._safe_w[self._grid.rows[node]])

    def take_report(self, report: Report, now_s: float) -> Lease | None:
        """Renew the node's lease, unless decisions have been failing: then it had better run out."""
        if report.node not in self._grid.rows or not report.gpus:
            return None
        self._has_news |= self._fleet.take(report, now_s, is_starting=self.is_starting(now_s))
        return self._lease(report) if now_s - self._ticked_s <= 2 * self.config.dimmer.interval_s else None

    def is_due(self, readings: Mapping[str, Reading], now_s: float) -> bool:
        """Each interval, and early for an overshoot, a new job or a new budget."""
        if now_s - self._looked_s > self.config.dimmer.lease_s:
            # After a freeze every lease has run out, and the first reports to arrive are as old as the freeze.
            self._started_s = now_s
            self._regular_s = self._early_s = now_s + _EARLY_GAP_S
        self._looked_s = now_s
        self._has_news |= self.devices.meters.windows.take(readings, self._budget_w)
        return now_s >= self._regular_s or (self._has_news and now_s >= self._early_s)

    def tick(
        self, readings: Mapping[str, Reading], now_s: float, now: float, errors: Mapping[str, str] | None = None
    ) -> Outcome:
        """`errors` has the cause for each meter that has failed."""
        grid, fleet, settings = self._grid, self._fleet, self.config.dimmer
        is_early = now_s < self._regular_s
        if not is_early:
            # On the beat, however late this decision is, unless a whole beat was missed.
            self._regular_s = max(self._regular_s + settings.interval_s, now_s + settings.interval_s / 2)
        self._has_news, self._early_s = False, now_s + min(_EARLY_GAP_S, settings.interval_s / 2)
        self._follow_orders(now)
        presence = self._presence(now_s)
        demand.learn(fleet, grid.slopes, settings, max(1e-3, now_s - self._ticked_s))
        survey = Survey(grid, fleet, presence, settings, is_pretending=False)
        self.devices.meters.windows.take(readings, self._budget_w)
        reading = self.devices.read(survey.telemetry, self._budget_w, self._pressure(), settings, now_s)

        snapshot = self._snapshot(survey, reading, now_s, is_early=is_early)
        plan = decide(snapshot, settings)
        told = np.flatnonzero(survey.grant(plan) | (presence.is_live & self._must_tell_all)).tolist()
        self._ticked_s, self._must_tell_all = now_s, False
        self.last = Decision(now_s, grid, presence, reading, snapshot, plan)
        leases = _Leases(dict.fromkeys(map(grid.nodes.__getitem__, told)), lambda n: self._lease(fleet.reports[n]))

        dims = self._narrator.tell(snapshot, plan, grid.ratings, survey.members, np.array(True))
        scenes = [Scene(snapshot, plan, survey.members, np.array(True))]
        pretended = self._pretend(presence, reading, now_s, scenes, is_early=is_early)
        events: list[Event] = []
        requeues = []
        if not snapshot.is_starting and self.config.ever_acts("dimmer"):
            is_patient, errors = now_s - self._configured_s < _FIRST_READING_S, errors or {}
            troubles = {d: why for d, why in reading.troubles.items() if d in readings or d in errors or not is_patient}
            events += self._meters.tell(troubles, errors, now_s)
            events += self._meters.tell_unlisted(self.devices.overhead.unlisted_w(), now_s)
            events += self._relief.alerts(grid, plan.short_w * grid.has_enforced, plan.stuck_w, settings, now_s)
            for requeue in self._relief.requeues(grid, snapshot, plan, settings, now_s) if self.may_requeue else ():
                job_ids = survey.members.get(requeue.job_id) or [requeue.job_id]
                requeues += [Requeue(job_id, requeue.device) for job_id in job_ids]
        return Outcome(leases, chain(events, dims, pretended), self._relief.held(grid), requeues, snapshot, scenes)

    def _follow_orders(self, now: float) -> None:
        config = self.config
        self._budget_w = self._grid.budgets_w(curtail.budgets_w(self.orders, config, now))
        if (bottoms_w := self.orders.bottoms_w(config.tree.devices, now)) != self._bottoms_w:
            self._bottoms_w, self._safe_w, self._must_tell_all = bottoms_w, self._grid.full_safe_w.copy(), True
            nodes = {node for device in bottoms_w for node in config.tree.nodes_under[device]}
            for node, cap_w in config.safe_caps_w(bottoms_w, nodes).items():
                self._safe_w[self._grid.rows[node]] = cap_w

    def _pressure(self) -> Pressure:
        is_limiting = np.zeros(len(self._grid.ratings), bool)
        if not self.last or self.last.grid is not self._grid:
            return Pressure(is_limiting, np.full(len(is_limiting), math.inf))
        plan = self.last.plan
        is_limiting[plan.cause[plan.cause >= 0].astype(int)] = True
        return Pressure(is_limiting, self.last.reading.other_w + plan.spare_w)

    def _presence(self, now_s: float) -> Presence:
        grid, nodes = self._grid, self._fleet.nodes
        is_live = now_s - nodes.heard_s < self.config.dimmer.lease_s
        is_asleep = np.zeros(len(is_live), bool)
        for name in self._asleep:
            if name in grid.rows and not is_live[grid.rows[name]]:
                is_asleep[grid.rows[name]] = True
                self._fleet.forget(name)  # It will boot with no jobs, at its safe cap.
        self.has_silent_nodes = not is_live.all()
        if is_live.any():
            was_standby, self.is_standby = self.is_standby, bool(2 * nodes.has_primary[is_live].sum() > is_live.sum())
            if was_standby and not self.is_standby:
                self._relief = Relief()  # Its alerts went unsaid, and those that still hold are due now.
        fallback_w = np.where(nodes.revision >= self.orders.revision, self._safe_w, grid.full_safe_w)
        is_taken_over = is_live & (nodes.is_to_standby > nodes.has_primary)
        return Presence(
            is_live=is_live,
            is_asleep=is_asleep,
            is_taken_over=is_taken_over,
            safe_w=self._safe_w,
            fallback_w=fallback_w,
            is_starting=self.is_starting(now_s),
        )

    def _snapshot(self, survey: Survey, reading: DeviceReading, now_s: float, *, is_early: bool) -> Snapshot:
        return Snapshot(
            panels=survey.panels(reading, self._budget_w),
            loads=survey.loads(),
            demand=survey.demand(),
            idle=survey.idle(),
            worths=self._grid.worths,
            is_starting=self.is_starting(now_s),
            is_early=is_early,
        )

    def _pretend(
        self, presence: Presence, reading: DeviceReading, now_s: float, scenes: list[Scene], *, is_early: bool
    ) -> Iterator[Event]:
        if not (self._fleet.gpus.mode == OBSERVE).any():
            return iter(())
        survey = Survey(self._grid, self._fleet, presence, self.config.dimmer, is_pretending=True)
        snapshot = self._snapshot(survey, reading, now_s, is_early=is_early)
        plan = decide(snapshot, self.config.dimmer)
        survey.grant(plan)
        scenes.append(Scene(snapshot, plan, survey.members, survey.is_observed, is_pretending=True))
        short_w = plan.short_w * ~self._grid.has_enforced * (not snapshot.is_starting)
        alerts = list(self._pretended_relief.alerts(self._grid, short_w, plan.stuck_w, self.config.dimmer, now_s))
        return chain(
            alerts, self._pretender.tell(snapshot, plan, self._grid.ratings, survey.members, survey.is_observed)
        )

    def _lease(self, report: Report) -> Lease:
        row, lane, ratings = self._grid.rows[report.node], self._fleet.real, self._grid.ratings
        limits_w, causes = {}, {}
        for gpu, watts, cause in zip(report.gpus, lane.lease_w[row].tolist(), lane.cause[row].tolist(), strict=False):
            if gpu.mode == "enforce":
                limits_w[gpu.uuid] = int(watts)
                if cause >= 0 and watts < gpu.cap_w:
                    causes[gpu.uuid] = ratings[int(cause)].name
        return Lease(
            report_sent_s=report.sent_s,
            lease_s=self.config.dimmer.lease_s,
            limits_w=limits_w,
            safe_cap_w=int(self._safe_w[row]),
            orders=self.orders,
            causes=causes,
        )
