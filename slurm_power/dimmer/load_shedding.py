"""What to do when the floors are not enough: alert, keep new jobs off, and perhaps requeue. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.config.tree import Rating
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array, Plan, Snapshot
from slurm_power.dimmer.output.events import amount
from slurm_power.history.records import Event

# A device counts as short for this long after it last was, so that a checkpoint dip lets no new job in.
_CALM_S = 30.0
# Caps, and then each round of requeues, get this long to show on the meter.
_PATIENCE_S = 15.0
# A job that is still there this long after its requeue was asked for is not on its way out.
_LEAVING_S = 60.0
_RETRY_S = 600.0


@dataclass(frozen=True)
class Requeue:
    job_id: int
    device: str


class Relief:
    """Its memory is keyed by the names of ratings, which outlast a reload."""

    def __init__(self, *, is_pretending: bool = False) -> None:
        self._is_pretending = is_pretending
        self._short_s: dict[str, tuple[str, float]] = {}  # the device, and when it was last short
        self._stuck_s: dict[str, float] = {}
        self._asked_s: dict[int, float] = {}  # by job
        self._held: tuple[TreeArrays, frozenset[str], frozenset[str]] | None = None

    @property
    def short(self) -> dict[str, str]:
        """The device of each rating that has an alert open."""
        return {name: device for name, (device, _) in self._short_s.items()}

    def recall(self, short: Mapping[str, str], now_s: float) -> None:
        self._short_s = {name: (device, now_s) for name, device in short.items()}

    def alerts(
        self, grid: TreeArrays, short_w: Array, stuck_w: Array, settings: Dimmer, now_s: float
    ) -> Iterator[Event]:
        for panel in np.flatnonzero(short_w).tolist():
            rating = grid.ratings[panel]
            if rating.name not in self._short_s:
                has_hope = settings.below_floors and not stuck_w[panel]
                yield self._alert(grid, rating, short_w[panel], has_hope=has_hope)
            self._short_s[rating.name] = rating.device.name, now_s
        for name, (device, at_s) in list(self._short_s.items()):
            if now_s - at_s > _CALM_S:
                del self._short_s[name]
                if not self._is_pretending:
                    details = {"device": device, "rating": name}
                    yield Event(kind="within_budget", summary=f"{name} has room again", details=details)

    def _alert(self, grid: TreeArrays, rating: Rating, short_w: float, *, has_hope: bool) -> Event:
        details = {"device": rating.device.name, "rating": rating.name}
        over = f"{amount(rating, short_w)} over its target with every job that dimmerd controls at its floor"
        if self._is_pretending:
            return Event(kind="would_overload", summary=f"observe mode: {rating.name} would be {over}", details=details)
        step = "jobs go below their floors" if has_hope else "shed other load or cancel jobs"
        if uncontrolled := sum(not grid.is_enforced[grid.rows[node]] for node in rating.shares):
            step += f" ({uncontrolled} of its nodes are not in enforce mode, and count at their limits)"
        return Event(kind="over_budget", summary=f"{rating.name} is {over}; {step}", details=details)

    def held(self, grid: TreeArrays) -> frozenset[str]:
        """The nodes that should take no new job."""
        short = frozenset(self._short_s)
        if not self._held or self._held[:2] != (grid, short):
            nodes = {node for rating in grid.ratings if rating.name in short for node in rating.shares}
            self._held = grid, short, frozenset(node for node in nodes if grid.is_enforced[grid.rows[node]])
        return self._held[2]

    def requeues(
        self, grid: TreeArrays, snapshot: Snapshot, plan: Plan, settings: Dimmer, now_s: float
    ) -> list[Requeue]:
        """The newest flexible jobs first, since they have the least to lose."""
        panels, loads, demand = snapshot.panels, snapshot.loads, snapshot.demand
        # Only for an overload that is both foreseen and measured: either alone may be wrong.
        excess_w = np.fmin(plan.stuck_w, panels.shown_w - panels.usable_w) * (panels.shown_w > panels.budget_w)
        stuck = {grid.ratings[panel].name: panel for panel in np.flatnonzero(excess_w > 0).tolist()}
        self._stuck_s = {name: self._stuck_s.get(name, now_s) for name in stuck}
        self._asked_s = {job_id: at_s for job_id, at_s in self._asked_s.items() if now_s - at_s < _RETRY_S}
        due = [name for name in stuck if now_s - self._stuck_s[name] >= _PATIENCE_S and settings.requeue_flexible]
        if not due:
            return []
        leaving = [job_id for job_id, at_s in self._asked_s.items() if now_s - at_s < _LEAVING_S]
        excess_w -= demand.only(np.isin(loads.job_id, leaving)[demand.load]).total_w(plan.lease_w, len(excess_w))
        is_free = loads.is_flexible & ~np.isin(loads.job_id, list(self._asked_s))
        chosen: list[Requeue] = []
        for name in due:
            panel, self._stuck_s[name] = stuck[name], now_s
            for load in np.unique(demand.load[(demand.panel == panel) & is_free[demand.load]])[::-1]:
                if excess_w[panel] <= 0 or len(leaving) + len(chosen) >= settings.max_requeues_per_minute:
                    break
                excess_w -= demand.only(demand.load == load).total_w(plan.lease_w, len(excess_w))
                job_id, is_free[load] = int(loads.job_id[load]), False
                self._asked_s[job_id] = now_s
                chosen.append(Requeue(job_id, grid.ratings[panel].device.name))
        return chosen
