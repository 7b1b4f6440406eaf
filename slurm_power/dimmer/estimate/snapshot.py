"""Builds a snapshot from the fleet and the devices' readings, and writes a plan's leases back to the fleet. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.config.types import TIERS
from slurm_power.dimmer.allocate.decide import DEADBAND_W
from slurm_power.dimmer.estimate.demand import peak_w, seen_peak_w
from slurm_power.dimmer.estimate.devices import DeviceReading
from slurm_power.dimmer.estimate.fleet import ENFORCE, OBSERVE, UNHEARD, Fleet
from slurm_power.dimmer.estimate.slopes import pinned
from slurm_power.dimmer.estimate.telemetry import Telemetry
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import NO_CAUSE, NO_CURVE, Array, Demand, Idle, Loads, Panels, Plan, draw_at

_FLEXIBLE, _NORMAL, _CRITICAL = map(TIERS.index, ("flexible", "normal", "critical"))
_WORKING = 0.25  # of a node's GPUs' maximum


@dataclass(frozen=True, kw_only=True)
class Presence:
    """A row for each node."""

    is_live: Array
    is_asleep: Array
    is_taken_over: Array  # It has only this standby's lease.
    safe_w: Array
    fallback_w: Array  # the safe cap that it keeps to if it is silent: it may have missed a curtailment
    is_starting: bool


def _highest(size: int, index: Array, values: Array) -> Array:
    highest = np.full(size, -np.inf)
    np.maximum.at(highest, index, values)
    return highest


def _by_node(combine: np.ufunc, by_gpu: Array) -> Array:
    """Several times faster than numpy's own reduction along so short an axis."""
    combined: Array = reduce(combine, by_gpu.T.astype(float, copy=False))
    return combined


def _leaders(links: Iterable[tuple[int, ...]]) -> dict[int, int]:
    """The parts of a heterogeneous job go together. So do jobs that share a GPU, since it has one limit."""
    leader: dict[int, int] = {}

    def find(job_id: int) -> int:
        while leader.setdefault(job_id, job_id) != job_id:
            job_id = leader[job_id]
        return job_id

    for link in links:
        roots = [find(job_id) for job_id in link]
        leader.update(dict.fromkeys(roots, min(roots)))
    return {job_id: find(job_id) for job_id in list(leader)}


def _floor_w(settings: Dimmer, tier: Array, min_w: Array, max_w: Array) -> Array:
    floor_w = min_w
    for position, name in enumerate(TIERS):
        for floor in settings.floors(name):
            watts = max_w * floor.value / 100 if floor.is_percent else floor.value
            floor_w = np.where(tier == position, np.maximum(floor_w, np.ceil(watts)), floor_w)
    return np.minimum(floor_w, max_w)


class Survey:
    """One look at the fleet. When pretending, GPUs in observe mode count as if they had obeyed every lease."""

    def __init__(
        self, grid: TreeArrays, fleet: Fleet, presence: Presence, settings: Dimmer, *, is_pretending: bool
    ) -> None:
        self._grid, self._fleet, self._presence, self._settings = grid, fleet, presence, settings
        gpus = fleet.gpus
        self._lane = fleet.pretended if is_pretending else fleet.real
        self._is_live = presence.is_live[:, None] & (gpus.mode != UNHEARD)
        is_leased = self._is_live & (gpus.mode >= (OBSERVE if is_pretending else ENFORCE))
        self._is_busy, self._is_idle = is_leased & (gpus.job_id > 0), is_leased & (gpus.job_id == 0)
        self._obeys = is_leased & (gpus.obeys > 0)
        self._lease_w, self._held_w = fleet.real.lease_w, np.fmax(gpus.limit_w, fleet.real.lease_w)
        if is_pretending:
            observed = gpus.mode == OBSERVE
            self._lease_w = np.where(observed, np.fmin(self._lane.lease_w, gpus.max_w), self._lease_w)
            self._held_w = np.where(observed, np.minimum(self._lease_w, gpus.limit_w), self._held_w)
        self._peak_w = peak_w(fleet.memory)
        self._pinned = pinned(self._peak_w, gpus.limit_w)
        min_w, self._idle_max_w = (
            np.maximum(1, _by_node(np.maximum, column * self._is_idle)) for column in (gpus.min_w, gpus.max_w)
        )
        self._idle_floor_w = _floor_w(settings, np.full(len(min_w), _FLEXIBLE), min_w, self._idle_max_w)
        self._sum_nodes()
        self._find_loads()

    def _sum_nodes(self) -> None:
        grid, gpus, presence = self._grid, self._fleet.gpus, self._presence
        is_known = self._is_live & ~np.isnan(gpus.draw_w)
        draw_w = np.where(is_known, gpus.draw_w, 0)
        is_resting, is_moved = self._is_idle & self._obeys, self._is_busy
        most_w = np.maximum(self._held_w, draw_w)
        most_w = np.where(is_resting & is_known, draw_w, np.maximum(most_w, self._peak_w * (gpus.job_id > 0)))
        allowed_w = np.minimum(self._held_w, gpus.cap_w)
        peaking_w = draw_at(allowed_w, gpus.limit_w, self._peak_w, self._pinned, self._pinned / 2)
        self._least_w = np.maximum(gpus.limit_w, self._peak_w) * ~self._obeys

        # A silent node counts at the most that it could draw. If its agent was killed, it kept its limits.
        unseen = np.maximum(0, grid.gpus - _by_node(np.add, self._is_live)) * ~presence.is_asleep
        kept_w = np.maximum(presence.fallback_w, _by_node(np.maximum, self._held_w))
        unseen_w = unseen * np.where(grid.is_enforced & ~presence.is_live, kept_w, grid.gpu_max_w)

        def total(by_gpu: Array, chosen: Array) -> Array:
            return grid.total(_by_node(np.add, by_gpu * chosen))

        self._unseen_w = grid.total(unseen_w)
        self._unseen_more_w = grid.total(unseen * grid.gpu_max_w - unseen_w)
        self._fixed_w = total(most_w, self._is_live & ~is_moved) + self._unseen_w
        self._idle_draw_w = total(most_w, is_resting)
        has_just_ended = is_resting & (self._fleet.memory.job_s < self._settings.window_s)
        self._ending_w = total(np.maximum(0, most_w - self._idle_floor_w[:, None]), has_just_ended)
        self._sag_w = total(np.maximum(0, seen_peak_w(self._fleet.memory) - self._fleet.memory.usual_w), is_moved)
        self._resting = _by_node(np.add, is_resting)
        known_w, overhead_w = _by_node(np.add, draw_w), grid.node_overhead_w * ~presence.is_asleep
        is_working, is_due = (
            watts > _WORKING * grid.gpus * grid.gpu_max_w
            for watts in (known_w, _by_node(np.add, np.maximum(draw_w, self._peak_w * is_moved)))
        )
        used = _by_node(np.add, draw_w * (gpus.job_id > 0)) / np.maximum(1, _by_node(np.add, gpus.limit_w * is_known))
        if presence.is_starting:
            # Any job may be about to begin its work, and there are too few samples to outvote that moment's.
            unreported_w = gpus.limit_w - draw_w
        else:
            # An agent reads a GPU before it raises its limit.
            unreported_w = (gpus.limit_w - gpus.old_limit_w) * self._pinned
        self.telemetry = Telemetry(
            known_w=grid.total(known_w),
            unreported_w=total(np.maximum(0, unreported_w), is_moved & is_known),
            unknown_w=total(self._held_w, self._is_live & ~is_known) + self._unseen_w,
            expected_w=total(np.maximum(np.maximum(peaking_w, self._least_w), draw_w), is_moved) + self._fixed_w,
            declared_w=grid.overhead_w - grid.total(grid.node_overhead_w * presence.is_asleep),
            working_w=grid.total(overhead_w * is_working),
            due_w=grid.total(overhead_w * is_due),
            resting_w=grid.total(overhead_w * np.maximum(0, 1 - used)),
            moved_w=grid.moved(known_w + overhead_w),
        )

    def _find_loads(self) -> None:
        """A part is a run of like GPUs on one node. Working on parts is several times faster than on GPUs."""
        fleet, gpus = self._fleet, self._fleet.gpus
        self._busy = np.flatnonzero(self._is_busy)
        nodes = self._busy // gpus.mode.shape[1]
        begins = np.ones(len(nodes), bool)
        likeness = [nodes, *(column.take(self._busy) for column in (gpus.job_id, gpus.cap_w, gpus.obeys, gpus.mode))]
        begins[1:] = np.any([column[1:] != column[:-1] for column in likeness], axis=0)
        self._starts = np.flatnonzero(begins)
        self._sizes = np.diff(self._starts, append=len(nodes))
        self._first, self._part_node = self._busy[self._starts], nodes[self._starts]

        self._part_job = gpus.job_id.take(self._first).astype(int)
        live = [name for name in fleet.links if self._presence.is_live[self._grid.rows[name]]]
        leaders = _leaders({link for name in live for link in fleet.links[name]})
        keys = [leaders.get(job_id, job_id) for job_id in self._part_job.tolist()] if leaders else self._part_job
        self._job_ids, self._part_load = np.unique(keys, return_inverse=True)
        self.members: dict[int, list[int]] = defaultdict(list)  # by leader, where a load has several jobs
        for job_id in sorted({j for name in live for gpu in fleet.reports[name].gpus for j in gpu.job_ids}):
            self.members[leaders.get(job_id, job_id)].append(job_id)

    def _of_parts(self, combine: np.ufunc, by_gpu: Array) -> Array:
        combined: Array = combine.reduceat(by_gpu.take(self._busy).astype(float, copy=False), self._starts)
        return combined

    def _most(self, by_part: Array) -> Array:
        return _highest(len(self._job_ids), self._part_load, by_part)

    def _sum(self, by_part: Array) -> Array:
        return np.bincount(self._part_load, by_part, len(self._job_ids))

    @property
    def is_observed(self) -> Array:
        """By load."""
        return self._sum(self._fleet.gpus.mode.take(self._first) == OBSERVE) > 0

    def loads(self) -> Loads:
        gpus, memory, settings = self._fleet.gpus, self._fleet.memory, self._settings
        count = self._sum(self._sizes)
        tier = self._most(self._of_parts(np.maximum, gpus.tier))
        is_flexible, is_normal = tier == _FLEXIBLE, tier == _NORMAL
        tier[is_normal & (count >= (settings.critical_from_gpus or np.inf))] = _CRITICAL
        tier[is_normal & (count <= (settings.flexible_up_to_gpus or 0))] = _FLEXIBLE
        # A GPU that cannot be read or set says nothing about the others.
        obeys = gpus.obeys.take(self._first) > 0
        speaks = obeys | (self._sum(obeys) == 0)[self._part_load]

        def most(by_part: Array) -> Array:
            return self._most(np.where(speaks, by_part, -np.inf))

        cap_w, max_w = most(gpus.cap_w.take(self._first)), most(self._of_parts(np.maximum, gpus.max_w))
        min_w = np.minimum(cap_w, most(self._of_parts(np.maximum, gpus.min_w)))
        has_silent, silent_safe_w = self._silent_peers()
        return Loads(
            job_id=self._job_ids,
            gpus=count,
            tier=tier.astype(int),
            is_flexible=is_flexible,
            curve=self._curves(max_w),
            min_w=min_w,
            floor_w=np.minimum(cap_w, _floor_w(settings, tier, min_w, max_w)),
            cap_w=cap_w,
            max_w=np.maximum(1, max_w),
            safe_w=np.where(has_silent, silent_safe_w, -most(-self._presence.safe_w[self._part_node])),
            lease_w=-most(-self._of_parts(np.minimum, self._lease_w)),
            has_silent=has_silent,
            is_dipping=self._sum(self._of_parts(np.add, (memory.dipped_s > 0) & (memory.has_worked > 0))) > count / 2,
            is_new=self._sum(self._of_parts(np.add, self._lane.is_new)) > 0,
        )

    def _curves(self, max_w: Array) -> Array:
        """By load. A node with an older config may name a curve that is now for another GPU model."""
        worths, named = self._grid.worths, self._fleet.gpus.curve
        if not worths.names:
            return np.full(len(max_w), NO_CURVE)
        curve = self._most(self._of_parts(np.maximum, named)).astype(int)
        is_agreed = curve == -self._most(-self._of_parts(np.minimum, named))
        return np.where(is_agreed & (abs(worths.max_w[curve] - max_w) < 1), curve, NO_CURVE)

    def _silent_peers(self) -> tuple[Array, Array]:
        """By load, whether one of its nodes is silent, and that node's safe cap."""
        gpus, safe_w = self._fleet.gpus, np.full(len(self._job_ids), np.inf)
        node, column = np.nonzero(~self._is_live & (gpus.mode == ENFORCE) & (gpus.job_id > 0))
        if len(node):
            # A job that was requeued has left that node, though the node never said so.
            attempts = zip(self._part_job.tolist(), gpus.attempt.take(self._first).tolist(), strict=True)
            load_of = dict(zip(attempts, self._part_load.tolist(), strict=True))
            silent = zip(gpus.job_id[node, column].tolist(), gpus.attempt[node, column].tolist(), strict=True)
            load = np.array([load_of.get(attempt, -1) for attempt in silent])
            np.minimum.at(safe_w, load[load >= 0], self._presence.fallback_w[node[load >= 0]])
        return np.isfinite(safe_w), safe_w

    def demand(self) -> Demand:
        grid, gpus = self._grid, self._fleet.gpus
        part, rows = grid.above(self._part_node)

        def mean(by_gpu: Array) -> Array:
            means: Array = self._of_parts(np.add, by_gpu) / self._sizes
            return means

        limit_w, peaks_w = mean(gpus.limit_w), mean(self._peak_w)
        # A new job has not borne its curve out yet, and may be raised a long way at once.
        is_proven = self._fleet.memory.has_worked.take(self._first) > self._lane.is_new.take(self._first)
        curve = np.where(is_proven, gpus.curve.take(self._first), NO_CURVE)
        rise, fall = grid.slopes.at(curve, limit_w, peaks_w, mean(self._pinned))
        return Demand(
            load=self._part_load[part],
            panel=grid.panel[rows],
            gpus=grid.share[rows] * self._sizes[part],
            cap_w=gpus.cap_w.take(self._first)[part],
            limit_w=limit_w[part],
            held_w=self._of_parts(np.maximum, self._held_w)[part],
            peak_w=peaks_w[part],
            rise=rise[part],
            fall=fall[part],
            least_w=mean(self._least_w)[part],
        )

    def idle(self) -> Idle:
        grid, is_idle = self._grid, self._is_idle
        # One that refuses its lease counts here too. Without it the lease would rise, and it would seem to obey.
        count = _by_node(np.add, is_idle)
        rows = np.flatnonzero(count[grid.node])
        return Idle(
            node=grid.node[rows],
            panel=grid.panel[rows],
            gpus=grid.share[rows] * count[grid.node[rows]],
            floor_w=self._idle_floor_w,
            max_w=self._idle_max_w,
            lease_w=_by_node(np.minimum, np.where(is_idle, self._lease_w, np.inf)),
        )

    def panels(self, reading: DeviceReading, budget_w: Array) -> Panels:
        grid = self._grid
        # Idle nodes are taken to be the ones whose overhead is below what was declared.
        idle_overhead_w = grid.total(grid.node_overhead_w * np.minimum(1, self._resting / np.maximum(1, grid.gpus)))
        return Panels(
            budget_w=budget_w,
            usable_w=budget_w * self._settings.trigger_percent / 100,
            fixed_w=self._fixed_w + reading.other_w,
            sag_w=self._sag_w,
            idle_draw_w=self._idle_draw_w,
            ending_w=self._ending_w,
            waking_w=np.clip(self.telemetry.declared_w - reading.other_w, 0, idle_overhead_w),
            average_w=reading.average_w,
            latest_w=reading.latest_w,
            is_estimate=reading.is_estimate,
            shown_w=reading.shown_w,
            least_average_w=reading.least_average_w,
            least_latest_w=reading.least_latest_w,
            test_w=reading.test_w,
            contested_w=self._contested_w(reading),
            has_silent=self._unseen_w > 0,
        )

    def _contested_w(self, reading: DeviceReading) -> Array:
        """Where a standby leases alone, the first dimmerd may be alive, and raising the nodes that are silent here."""
        is_taken_over = self._grid.total(self._presence.is_taken_over) > 0
        # Nor does it know what the first one's meter has shown.
        return np.where(is_taken_over, np.where(reading.is_unread, np.inf, np.maximum(0, self._unseen_more_w)), 0)

    def grant(self, plan: Plan) -> Array:
        """Return, by node, whether a lease has changed."""
        lane, load = self._lane, np.repeat(self._part_load, self._sizes)
        before_w = lane.lease_w.copy()
        lane.lease_w.put(self._busy, plan.lease_w[load])
        np.copyto(lane.lease_w, plan.idle_w[:, None], where=self._is_idle)
        # A job that is on its way back up is still below its cap for the old reason.
        blamed = (plan.cause != NO_CAUSE)[load]
        lane.cause.put(self._busy[blamed], plan.cause[load[blamed]])
        np.copyto(lane.cause, plan.idle_cause[:, None], where=self._is_idle)
        lane.is_new.put(self._busy[(plan.lease_w > plan.target_w - DEADBAND_W)[load]], False)
        return _by_node(np.add, (lane.lease_w != before_w) & (self._is_busy | self._is_idle)) > 0
