"""What dimmerd does when the floors are not enough: alert, keep new jobs off the nodes, and perhaps requeue. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.arrays import TreeArrays
from slurm_power.dimmer.events import format_draw
from slurm_power.dimmer.model import Plan, Snapshot
from slurm_power.history.records import Event

# A device counts as short for this long after it last was, so that a checkpoint's dip lets no new job in.
_STAYS_SHORT_S = 30.0
# Caps, and then each round of requeues, get this long to show on the meter.
_REQUEUE_AFTER_S = 15.0
# A job that is still there this long after its requeue was requested is not going to leave.
_LEAVING_S = 60.0
_RETRY_S = 600.0


class Requeue(NamedTuple):
    job_id: int
    device: str


class LoadShedder:
    """Its state is keyed by the ratings' names, which outlast a reload."""

    def __init__(self) -> None:
        self._short: dict[str, tuple[str, float]] = {}  # the device, and when the rating was last short
        self._stuck_since_s: dict[str, float] = {}
        self._requested_s: dict[int, float] = {}  # by job

    @property
    def short(self) -> dict[str, str]:
        """The device of each rating that has an open alert."""
        return {name: device for name, (device, _) in self._short.items()}

    def restore(self, short: Mapping[str, str], now_s: float) -> None:
        self._short = {name: (device, now_s) for name, device in short.items()}

    def alerts(self, snapshot: Snapshot, plan: Plan, settings: Dimmer, now_s: float) -> list[Event]:
        """The real decision alerts for the ratings that have an enforced node, and the dry run for the others."""
        tree, events = snapshot.tree, []
        is_covered = ~tree.has_enforced if snapshot.is_dry_run else tree.has_enforced
        if not snapshot.is_starting:
            for row in np.flatnonzero(plan.short_w * is_covered).tolist():
                rating = tree.ratings[row]
                if rating.name not in self._short:
                    events.append(_over_budget(snapshot, plan, row, settings))
                self._short[rating.name] = rating.device.name, now_s
        for name, (device, short_s) in list(self._short.items()):
            if now_s - short_s > _STAYS_SHORT_S:
                del self._short[name]
                if not snapshot.is_dry_run:
                    details = {"device": device, "rating": name}
                    events.append(Event(kind="within_budget", summary=f"{name} has room again", details=details))
        return events

    def held_nodes(self, tree: TreeArrays) -> frozenset[str]:
        """The nodes that should take no new job."""
        is_short = np.array([rating.name in self._short for rating in tree.ratings], bool)
        rows = np.unique(tree.link_node[is_short[tree.link_rating]])
        return frozenset(tree.nodes[row] for row in rows[tree.is_enforced[rows]].tolist())

    def requeues(self, snapshot: Snapshot, plan: Plan, settings: Dimmer, now_s: float) -> list[Requeue]:
        """Choose the newest flexible jobs first, since they have the least to lose."""
        tree, ratings, loads, demand = snapshot.tree, snapshot.ratings, snapshot.loads, snapshot.demand
        # The overload must be both predicted and measured, since either alone may be wrong.
        measured_w = snapshot.reading.measured_w
        excess_w = np.fmin(plan.stuck_w, measured_w - ratings.usable_w) * (measured_w > ratings.budget_w)
        stuck = {tree.ratings[row].name: row for row in np.flatnonzero(excess_w > 0).tolist()}
        self._stuck_since_s = {name: self._stuck_since_s.get(name, now_s) for name in stuck}
        self._requested_s = {job_id: at_s for job_id, at_s in self._requested_s.items() if now_s - at_s < _RETRY_S}
        due = [name for name in stuck if now_s - self._stuck_since_s[name] >= _REQUEUE_AFTER_S]
        if not (due and settings.requeue_flexible):
            return []

        leaving = [job_id for job_id, at_s in self._requested_s.items() if now_s - at_s < _LEAVING_S]
        excess_w -= demand.only(np.isin(loads.job_id, leaving)[demand.load]).total_w(plan.lease_w, len(excess_w))
        is_candidate = loads.is_flexible & ~np.isin(loads.job_id, list(self._requested_s))
        requeues: list[Requeue] = []
        for name in due:
            row, self._stuck_since_s[name] = stuck[name], now_s
            for load in np.unique(demand.load[(demand.rating == row) & is_candidate[demand.load]])[::-1]:
                if excess_w[row] <= 0 or len(leaving) >= settings.max_requeues_per_minute:
                    break
                excess_w -= demand.only(demand.load == load).total_w(plan.lease_w, len(excess_w))
                job_id, is_candidate[load] = int(loads.job_id[load]), False
                self._requested_s[job_id] = now_s
                leaving.append(job_id)
                requeues += [Requeue(member, tree.ratings[row].device.name) for member in snapshot.jobs_of(job_id)]
        return requeues


def _over_budget(snapshot: Snapshot, plan: Plan, row: int, settings: Dimmer) -> Event:
    tree, rating = snapshot.tree, snapshot.tree.ratings[row]
    details = {"device": rating.device.name, "rating": rating.name}
    over = f"{format_draw(rating, plan.short_w[row])} over its target with every job that dimmerd controls at its floor"
    if snapshot.is_dry_run:
        return Event(kind="would_overload", summary=f"observe mode: {rating.name} would be {over}", details=details)
    can_go_lower = settings.below_floors and not plan.stuck_w[row]
    step = "jobs go below their floors" if can_go_lower else "shed other load or cancel jobs"
    if uncontrolled := sum(not tree.is_enforced[tree.node_rows[node]] for node in rating.shares):
        step += f" ({uncontrolled} of its nodes are not in enforce mode, and count at their limits)"
    return Event(kind="over_budget", summary=f"{rating.name} is {over}; {step}", details=details)
