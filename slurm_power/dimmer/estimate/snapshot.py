"""Adds the fleet's GPUs up by rating and by load into a `Snapshot`, and stores a plan's leases. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.config.types import TIERS
from slurm_power.dimmer import model
from slurm_power.dimmer.arrays import Array
from slurm_power.dimmer.curve_tables import draw_at, pinned
from slurm_power.dimmer.decide import DEADBAND_W
from slurm_power.dimmer.estimate.fleet import ENFORCE, NO_REPORT, OBSERVE, Fleet, peak_w, seen_peak_w
from slurm_power.dimmer.model import NO_CAUSE, NO_CURVE

_FLEXIBLE, _NORMAL, _CRITICAL = map(TIERS.index, ("flexible", "normal", "critical"))
_WORKING = 0.25  # A node is working if its GPUs draw this share of their maximum.


def _by_node(combine: np.ufunc, by_gpu: Array) -> Array:
    """Several times faster than numpy's own reduction along so short an axis."""
    combined: Array = reduce(combine, by_gpu.T.astype(float, copy=False))
    return combined


def _floor_w(settings: Dimmer, tier: Array, min_w: Array, max_w: Array) -> Array:
    floor_w = min_w
    for position, name in enumerate(TIERS):
        for floor in settings.floors(name):
            watts = max_w * floor.value / 100 if floor.is_percent else floor.value
            floor_w = np.where(tier == position, np.maximum(floor_w, np.ceil(watts)), floor_w)
    return np.minimum(floor_w, max_w)


def _leaders(linked_jobs: Iterable[tuple[int, ...]]) -> dict[int, int]:
    """For each job, the lowest of those that it is linked with, directly or through others."""
    leader: dict[int, int] = {}

    def find(job_id: int) -> int:
        while leader.setdefault(job_id, job_id) != job_id:
            job_id = leader[job_id]
        return job_id

    for job_ids in linked_jobs:
        roots = [find(job_id) for job_id in job_ids]
        leader.update(dict.fromkeys(roots, min(roots)))
    return {job_id: find(job_id) for job_id in list(leader)}


class _GpuGroups:
    """The busy GPUs, as groups of like neighbours on one node. Groups are several times faster to work on than GPUs."""

    def __init__(self, fleet: Fleet, is_busy: Array, live_linked_nodes: list[str]) -> None:
        gpus = fleet.gpus
        self.cells = np.flatnonzero(is_busy)  # the GPUs' places in the fleet's arrays
        nodes = self.cells // is_busy.shape[1]
        traits = [nodes, *(column.take(self.cells) for column in (gpus.job_id, gpus.cap_w, gpus.obeys, gpus.mode))]
        begins = np.ones(len(nodes), bool)
        begins[1:] = np.any([trait[1:] != trait[:-1] for trait in traits], axis=0)
        self._starts = np.flatnonzero(begins)
        self._first_cells = self.cells[self._starts]
        # A row for each group.
        self.size, self.node = np.diff(self._starts, append=len(nodes)), nodes[self._starts]
        self.job_id = self.first(gpus.job_id).astype(int)

        # The parts of a heterogeneous job make one load. So do jobs that share a GPU, since it has one limit.
        leaders = _leaders({job_ids for name in live_linked_nodes for job_ids in fleet.linked_jobs[name]})
        keys = [leaders.get(job_id, job_id) for job_id in self.job_id.tolist()] if leaders else self.job_id
        self.load_job_ids, self.load = np.unique(keys, return_inverse=True)
        self.members: dict[int, list[int]] = defaultdict(list)
        job_ids = {job_id for name in live_linked_nodes for gpu in fleet.reports[name].gpus for job_id in gpu.job_ids}
        for job_id in sorted(job_ids):
            self.members[leaders.get(job_id, job_id)].append(job_id)

    def first(self, by_gpu: Array) -> Array:
        """Each group's first GPU's value."""
        return by_gpu.take(self._first_cells)

    def combine(self, function: np.ufunc, by_gpu: Array) -> Array:
        combined: Array = function.reduceat(by_gpu.take(self.cells).astype(float, copy=False), self._starts)
        return combined

    def mean(self, by_gpu: Array) -> Array:
        means: Array = self.combine(np.add, by_gpu) / self.size
        return means

    def load_sum(self, by_group: Array) -> Array:
        return np.bincount(self.load, by_group, len(self.load_job_ids))

    def load_max(self, by_group: Array, among: Array | bool = True) -> Array:
        highest = np.full(len(self.load_job_ids), -np.inf)
        np.maximum.at(highest, self.load, np.where(among, by_group, -np.inf))
        return highest

    def load_min(self, by_group: Array, among: Array | bool = True) -> Array:
        return -self.load_max(-by_group, among)


class FleetView:
    """The fleet as one decision sees it. In a dry run, GPUs in observe mode count as if they had obeyed every lease."""

    def __init__(
        self, fleet: Fleet, nodes: model.NodeStates, settings: Dimmer, *, is_starting: bool, is_dry_run: bool = False
    ) -> None:
        tree = fleet.tree
        self._tree, self._fleet, self._nodes, self._settings = tree, fleet, nodes, settings
        self._is_starting, self._is_dry_run = is_starting, is_dry_run
        self._leases = fleet.dry_run_leases if is_dry_run else fleet.leases

        # By GPU.
        gpus = fleet.gpus
        self._is_live = nodes.is_live[:, None] & (gpus.mode != NO_REPORT)
        is_leased = self._is_live & (gpus.mode >= (OBSERVE if is_dry_run else ENFORCE))
        self._is_busy, self._is_idle = is_leased & (gpus.job_id > 0), is_leased & (gpus.job_id == 0)
        self._is_resting = self._is_idle & gpus.obeys
        self._lease_w, self._held_w = fleet.leases.lease_w, np.fmax(gpus.limit_w, fleet.leases.lease_w)
        if is_dry_run:
            is_observed = gpus.mode == OBSERVE
            self._lease_w = np.where(is_observed, np.fmin(self._leases.lease_w, gpus.max_w), self._lease_w)
            self._held_w = np.where(is_observed, np.minimum(self._lease_w, gpus.limit_w), self._held_w)
        self._peak_w = peak_w(fleet.history)
        self._pinned = pinned(self._peak_w, gpus.limit_w)
        self._least_w = np.maximum(gpus.limit_w, self._peak_w) * ~(is_leased & gpus.obeys)
        self._is_known = self._is_live & ~np.isnan(gpus.draw_w)
        self._draw_w = np.where(self._is_known, gpus.draw_w, 0)
        # What a GPU counts for where no job's lease decides that: its draw if it rests, and otherwise its most.
        most_w = np.maximum(np.maximum(self._held_w, self._draw_w), self._peak_w * (gpus.job_id > 0))
        self._counted_w = np.where(self._is_resting & self._is_known, self._draw_w, most_w)

        # By node. A silent one counts at the most that it could draw. If its agent was killed, it kept its limits.
        self._unseen_gpus = np.maximum(0, tree.gpus - _by_node(np.add, self._is_live)) * ~nodes.is_asleep
        kept_w = np.maximum(nodes.fallback_w, _by_node(np.maximum, self._held_w))
        self._node_unseen_w = self._unseen_gpus * np.where(tree.is_enforced & ~nodes.is_live, kept_w, tree.gpu_max_w)

        # By rating.
        self._unseen_w = tree.total(self._node_unseen_w)
        self._fixed_w = self._total(self._counted_w, self._is_live & ~self._is_busy) + self._unseen_w
        self._declared_w = tree.overhead_w - tree.total(tree.node_overhead_w * nodes.is_asleep)

        live_linked_nodes = [name for name in fleet.linked_jobs if nodes.is_live[tree.node_rows[name]]]
        self._groups = _GpuGroups(fleet, self._is_busy, live_linked_nodes)

    def snapshot(self, reading: model.DeviceReading, budget_w: Array, *, is_early: bool) -> model.Snapshot:
        idle = self._idle()
        return model.Snapshot(
            tree=self._tree,
            nodes=self._nodes,
            reading=reading,
            ratings=self._ratings(reading, budget_w, idle),
            loads=self._loads(),
            demand=self._demand(),
            idle=idle,
            members=self._groups.members,
            is_starting=self._is_starting,
            is_early=is_early,
            is_dry_run=self._is_dry_run,
        )

    def store_leases(self, plan: model.Plan) -> Array:
        """Return, by node, whether a lease has changed."""
        leases, cells, load = self._leases, self._groups.cells, np.repeat(self._groups.load, self._groups.size)
        before_w = leases.lease_w.copy()
        leases.lease_w.put(cells, plan.lease_w[load])
        np.copyto(leases.lease_w, plan.idle_w[:, None], where=self._is_idle)
        # A job that is on its way back up is still below its cap for the old reason.
        has_cause = (plan.cause != NO_CAUSE)[load]
        leases.cause.put(cells[has_cause], plan.cause[load[has_cause]])
        np.copyto(leases.cause, plan.idle_cause[:, None], where=self._is_idle)
        leases.is_new.put(cells[(plan.lease_w > plan.target_w - DEADBAND_W)[load]], False)
        return _by_node(np.add, (leases.lease_w != before_w) & (self._is_busy | self._is_idle)) > 0

    def _total(self, by_gpu: Array, chosen: Array) -> Array:
        """Each rating's sum over the chosen GPUs."""
        return self._tree.total(_by_node(np.add, by_gpu * chosen))

    def telemetry(self, budget_w: Array, now_s: float) -> model.Telemetry:
        tree, gpus, is_asleep = self._tree, self._fleet.gpus, self._nodes.is_asleep
        draw_w, is_known, is_busy = self._draw_w, self._is_known, self._is_busy
        allowed_w = np.minimum(self._held_w, gpus.cap_w)
        peaking_w = draw_at(allowed_w, gpus.limit_w, self._peak_w, self._pinned, self._pinned / 2)
        # An agent reads a GPU before it raises its limit.
        unreported_w = (gpus.limit_w - gpus.old_limit_w) * self._pinned
        if self._is_starting:
            # Any job may be about to begin its work, and there are too few samples to outvote that moment's.
            unreported_w = gpus.limit_w - draw_w

        # By node.
        known_w, overhead_w = _by_node(np.add, draw_w), tree.node_overhead_w * ~is_asleep
        working_from_w = _WORKING * tree.gpus * tree.gpu_max_w
        is_due = _by_node(np.add, np.maximum(draw_w, self._peak_w * is_busy)) > working_from_w
        used = _by_node(np.add, draw_w * (gpus.job_id > 0)) / np.maximum(1, _by_node(np.add, gpus.limit_w * is_known))
        return model.Telemetry(
            now_s=now_s,
            settings=self._settings,
            budget_w=budget_w,
            known_w=tree.total(known_w),
            unreported_w=self._total(np.maximum(0, unreported_w), is_busy & is_known),
            unknown_w=self._total(self._held_w, self._is_live & ~is_known) + self._unseen_w,
            expected_w=self._total(np.maximum(np.maximum(peaking_w, self._least_w), draw_w), is_busy) + self._fixed_w,
            declared_w=self._declared_w,
            working_w=tree.total(overhead_w * (known_w > working_from_w)),
            due_w=tree.total(overhead_w * is_due),
            resting_w=tree.total(overhead_w * np.maximum(0, 1 - used)),
            moved_w=tree.moved(known_w + overhead_w),
        )

    def _ratings(self, reading: model.DeviceReading, budget_w: Array, idle: model.IdleGpus) -> model.Ratings:
        tree, history = self._tree, self._fleet.history
        usable_w = budget_w * self._settings.trigger_percent / 100
        average_w = np.fmax(reading.average_w, reading.least_average_w)
        latest_w = np.fmax(reading.latest_w, reading.least_latest_w)
        has_just_ended = self._is_resting & (history.job_s < self._settings.window_s)
        # Idle nodes are taken to be the ones whose overhead is below what was declared.
        resting_share = np.minimum(1, _by_node(np.add, self._is_resting) / np.maximum(1, tree.gpus))
        idle_overhead_w = tree.total(tree.node_overhead_w * resting_share)
        # Where a standby leases alone, the first dimmerd may be alive, and raising the nodes that are silent here.
        # Nor does the standby know what the first one's meter has shown.
        is_taken_over = tree.total(self._nodes.is_taken_over) > 0
        raised_w = np.maximum(0, tree.total(self._unseen_gpus * tree.gpu_max_w - self._node_unseen_w))
        return model.Ratings(
            budget_w=budget_w,
            usable_w=usable_w,
            is_hot=(average_w >= usable_w) | (latest_w > budget_w),
            fixed_w=self._fixed_w + reading.overhead_w,
            sag_w=self._total(np.maximum(0, seen_peak_w(history) - history.usual_w), self._is_busy),
            idle_draw_w=self._total(self._counted_w, self._is_resting),
            ending_w=self._total(np.maximum(0, self._counted_w - idle.floor_w[:, None]), has_just_ended),
            waking_w=np.clip(self._declared_w - reading.overhead_w, 0, idle_overhead_w),
            contested_w=np.where(is_taken_over, np.where(reading.is_unread, np.inf, raised_w), 0),
            has_silent=self._unseen_w > 0,
        )

    def _loads(self) -> model.Loads:
        groups, gpus, history, settings = self._groups, self._fleet.gpus, self._fleet.history, self._settings
        count = groups.load_sum(groups.size)
        tier = groups.load_max(groups.combine(np.maximum, gpus.tier))
        is_flexible, is_normal = tier == _FLEXIBLE, tier == _NORMAL
        tier[is_normal & (count >= (settings.critical_from_gpus or np.inf))] = _CRITICAL
        tier[is_normal & (count <= (settings.flexible_up_to_gpus or 0))] = _FLEXIBLE
        # A GPU that cannot be read or set says nothing about the others, so it counts only if all are like that.
        obeys = groups.first(gpus.obeys)
        counts = obeys | (groups.load_sum(obeys) == 0)[groups.load]
        cap_w = groups.load_max(groups.first(gpus.cap_w), counts)
        max_w = groups.load_max(groups.combine(np.maximum, gpus.max_w), counts)
        min_w = np.minimum(cap_w, groups.load_max(groups.combine(np.maximum, gpus.min_w), counts))
        silent_safe_w = self._silent_safe_w()
        has_silent = np.isfinite(silent_safe_w)
        dipping = groups.load_sum(groups.combine(np.add, (history.dipped_s > 0) & history.has_worked))
        is_observed = groups.load_sum(groups.first(gpus.mode) == OBSERVE) > 0
        return model.Loads(
            job_id=groups.load_job_ids,
            gpus=count,
            tier=tier.astype(int),
            is_flexible=is_flexible,
            curve=self._curves(max_w),
            min_w=min_w,
            floor_w=np.minimum(cap_w, _floor_w(settings, tier, min_w, max_w)),
            cap_w=cap_w,
            max_w=np.maximum(1, max_w),
            safe_w=np.where(has_silent, silent_safe_w, groups.load_min(self._nodes.safe_w[groups.node], counts)),
            lease_w=groups.load_min(groups.combine(np.minimum, self._lease_w), counts),
            has_silent=has_silent,
            is_dipping=dipping > count / 2,
            is_new=groups.load_sum(groups.combine(np.add, self._leases.is_new)) > 0,
            is_reported=is_observed if self._is_dry_run else np.ones(len(count), bool),
        )

    def _curves(self, max_w: Array) -> Array:
        """By load. A node with an older config may name a curve that is now for another GPU model."""
        groups, curves, named = self._groups, self._tree.marginal_throughput, self._fleet.gpus.curve
        if not curves.names:
            return np.full(len(max_w), NO_CURVE)
        curve = groups.load_max(groups.combine(np.maximum, named)).astype(int)
        is_agreed = curve == groups.load_min(groups.combine(np.minimum, named))
        return np.where(is_agreed & (abs(curves.max_w[curve] - max_w) < 1), curve, NO_CURVE)

    def _silent_safe_w(self) -> Array:
        """By load, the lowest safe cap of its silent nodes, or infinity if it has none."""
        groups, gpus = self._groups, self._fleet.gpus
        safe_w = np.full(len(groups.load_job_ids), np.inf)
        node, gpu = np.nonzero(~self._is_live & (gpus.mode == ENFORCE) & (gpus.job_id > 0))
        if len(node):
            # The attempt must match too: a job that was requeued has left that node, though the node never said so.
            attempts = zip(groups.job_id.tolist(), groups.first(gpus.attempt).tolist(), strict=True)
            load_of = dict(zip(attempts, groups.load.tolist(), strict=True))
            silent = zip(gpus.job_id[node, gpu].tolist(), gpus.attempt[node, gpu].tolist(), strict=True)
            load = np.array([load_of.get(attempt, -1) for attempt in silent])
            np.minimum.at(safe_w, load[load >= 0], self._nodes.fallback_w[node[load >= 0]])
        return safe_w

    def _demand(self) -> model.Demand:
        tree, groups, gpus = self._tree, self._groups, self._fleet.gpus
        limit_w, peaks_w = groups.mean(gpus.limit_w), groups.mean(self._peak_w)
        # A new job has not confirmed its curve yet, and may be raised a long way at once.
        is_confirmed = groups.first(self._fleet.history.has_worked) & ~groups.first(self._leases.is_new)
        curve = np.where(is_confirmed, groups.first(gpus.curve), NO_CURVE)
        rise, fall = tree.slopes.at(curve, limit_w, peaks_w, groups.mean(self._pinned))
        group, links = tree.links_of(groups.node)
        return model.Demand(
            load=groups.load[group],
            rating=tree.link_rating[links],
            gpus=tree.link_share[links] * groups.size[group],
            cap_w=groups.first(gpus.cap_w)[group],
            limit_w=limit_w[group],
            held_w=groups.combine(np.maximum, self._held_w)[group],
            peak_w=peaks_w[group],
            rise=rise[group],
            fall=fall[group],
            least_w=groups.mean(self._least_w)[group],
        )

    def _idle(self) -> model.IdleGpus:
        tree, gpus, is_idle = self._tree, self._fleet.gpus, self._is_idle
        # One that refuses its lease counts here too. Without it the lease would rise, and it would seem to obey.
        count = _by_node(np.add, is_idle)
        links = np.flatnonzero(count[tree.link_node])
        min_w = np.maximum(1, _by_node(np.maximum, gpus.min_w * is_idle))
        max_w = np.maximum(1, _by_node(np.maximum, gpus.max_w * is_idle))
        return model.IdleGpus(
            node=tree.link_node[links],
            rating=tree.link_rating[links],
            gpus=tree.link_share[links] * count[tree.link_node[links]],
            floor_w=_floor_w(self._settings, np.full(len(min_w), _FLEXIBLE), min_w, max_w),
            max_w=max_w,
            lease_w=_by_node(np.minimum, np.where(is_idle, self._lease_w, np.inf)),
        )
