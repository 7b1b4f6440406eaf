"""dimmerd's decision. Caps go down at once, and up slowly, and only into watts that are free. No I/O."""

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.allocate.curves import shift_by_curves
from slurm_power.dimmer.allocate.fair_share import share_out
from slurm_power.dimmer.model import NO_CAUSE, SILENT_PEER, Loads, Plan, Snapshot
from slurm_power.dimmer.tables import Array

# Smaller changes would only follow a meter's noise.
DEADBAND_W = 5
_IDLE_STEP_W = 10
# The average is held at the trigger. Peaks may take this much of what lies between it and the budget.
_SWING_SHARE = 0.8


def decide(snapshot: Snapshot, settings: Dimmer) -> Plan:
    ratings, loads, demand = snapshot.ratings, snapshot.loads, snapshot.demand

    # How many watts does each rating have for its jobs?
    swing_w = np.minimum(ratings.sag_w, _SWING_SHARE * (ratings.budget_w - ratings.usable_w))
    room_w = ratings.usable_w + swing_w - ratings.fixed_w
    least_w = loads.min_w if settings.below_floors else loads.floor_w
    lease_w = np.minimum(loads.lease_w, loads.cap_w)
    at_floor_w = demand.total_w(loads.floor_w, len(room_w))
    test_w = np.clip(room_w - at_floor_w, 0, snapshot.reading.test_w)  # A meter's test takes no job below its floor.
    contested_w = _contested_w(snapshot, room_w)
    is_tight = _is_tight(snapshot, lease_w) | (contested_w > 0)
    binding_w = np.where(is_tight, room_w - np.maximum(test_w, contested_w), np.inf)

    # Share them out, and move each lease towards its share.
    at_least_w = demand.total_w(least_w, len(room_w)) if settings.below_floors else at_floor_w
    even_w, cause = _even_w(snapshot, least_w, binding_w - at_least_w)
    target_w = shift_by_curves(snapshot, even_w, cause, binding_w, settings)
    lease_w = _lowered_w(snapshot, lease_w, target_w)
    if not snapshot.is_starting:
        lease_w = _raised_w(snapshot, _lifted_to_floor_w(snapshot, lease_w, least_w), target_w, room_w, settings)

    # Watts that a job is on its way to taking are not there for idle GPUs.
    spare_w = room_w - contested_w - _counted_w(snapshot, np.maximum(lease_w, target_w))
    idle_w, idle_cause = _idle_leases_w(snapshot, spare_w)
    is_pressed = ratings.is_hot | _ratings_above(snapshot, target_w < loads.floor_w)
    most_room_w = room_w + ratings.ending_w  # A GPU's reading lags its job's end.
    return Plan(
        # The next job on these GPUs starts on this lease, and should not inherit this job's own low cap.
        lease_w=np.where(lease_w < loads.cap_w, lease_w, np.maximum(loads.cap_w, loads.safe_w)),
        target_w=target_w,
        even_w=even_w,
        cause=np.where(target_w < loads.cap_w, cause, NO_CAUSE),
        idle_w=idle_w,
        idle_cause=idle_cause,
        spare_w=room_w - at_floor_w,
        short_w=is_pressed * np.maximum(0, at_floor_w - most_room_w),
        stuck_w=ratings.is_hot * np.maximum(0, at_least_w - most_room_w),
    )


def _contested_w(snapshot: Snapshot, room_w: Array) -> Array:
    """Another dimmerd counts our nodes at their safe caps, so they need give up nothing below those."""
    ratings, loads = snapshot.ratings, snapshot.loads
    if snapshot.is_starting or not ratings.contested_w.any():
        return np.zeros(len(room_w))
    at_safe_w = snapshot.demand.total_w(np.clip(loads.safe_w, loads.floor_w, loads.cap_w), len(room_w))
    contested_w: Array = np.clip(room_w - at_safe_w, 0, ratings.contested_w)
    return contested_w


def _ratings_above(snapshot: Snapshot, chosen_loads: Array) -> Array:
    """The ratings above any of the loads."""
    demand = snapshot.demand
    return demand.by_rating(chosen_loads[demand.load], len(snapshot.ratings.budget_w)) > 0


def _loads_below(snapshot: Snapshot, chosen_ratings: Array) -> Array:
    """The loads below any of the ratings."""
    demand = snapshot.demand
    return np.bincount(demand.load, chosen_ratings[demand.rating], len(snapshot.loads.tier)) > 0


def _counted_w(snapshot: Snapshot, lease_w: Array) -> Array:
    """Each rating's watts under these leases. A cut counts only once its agent has acknowledged it."""
    demand = snapshot.demand
    drawn_w = demand.draw_w(np.maximum(demand.held_w, lease_w[demand.load]))
    return demand.by_rating(drawn_w, len(snapshot.ratings.budget_w))


def _top_w(loads: Loads) -> Array:
    """The highest useful cap. A job gains nothing from running ahead of a node that has fallen to its safe cap."""
    return np.where(loads.has_silent, np.clip(loads.safe_w, loads.floor_w, loads.cap_w), loads.cap_w)


def _is_tight(snapshot: Snapshot, lease_w: Array) -> Array:
    """Which ratings limit their jobs.

    The share-out assumes that every job peaks at once. So it applies only where the measured average has reached the
    trigger, or where room must be made: for a job that is held back already, or for a silent node.
    """
    ratings, demand, count = snapshot.ratings, snapshot.demand, len(snapshot.ratings.budget_w)
    if snapshot.is_starting:
        drawn_w = np.maximum(snapshot.reading.measured_w, snapshot.reading.least_latest_w)
        return np.greater(drawn_w, ratings.budget_w)
    holds_back = demand.total_w(_top_w(snapshot.loads), count) > demand.total_w(lease_w, count)
    is_tight: Array = ratings.is_hot | ratings.has_silent | holds_back
    return is_tight


def _even_w(snapshot: Snapshot, least_w: Array, spare_w: Array) -> tuple[Array, Array]:
    """Each load's even share, and its cause. Every job gets its floor before any gets more."""
    loads, demand, top_w = snapshot.loads, snapshot.demand, _top_w(snapshot.loads)
    stages_w = [least_w, loads.floor_w, top_w] if (least_w < loads.floor_w).any() else [least_w, top_w]
    even_w, cause = share_out(loads, demand, stages_w, spare_w)
    return even_w, np.where((cause == NO_CAUSE) & (top_w < loads.cap_w), SILENT_PEER, cause)


def _lowered_w(snapshot: Snapshot, lease_w: Array, target_w: Array) -> Array:
    # A watt from each GPU of a large job may be all that a small one is waiting for.
    needs_every_watt = snapshot.ratings.is_hot | _ratings_above(snapshot, target_w >= lease_w + DEADBAND_W)
    is_exact = _loads_below(snapshot, needs_every_watt)
    return np.where(target_w <= lease_w - np.where(is_exact, 0, DEADBAND_W), target_w, lease_w)


def _lifted_to_floor_w(snapshot: Snapshot, lease_w: Array, least_w: Array) -> Array:
    """A floor is due whether or not there is room, but only once the cuts that make room have been made."""
    if not (lease_w < least_w).any():
        return lease_w
    count = len(snapshot.ratings.budget_w)
    is_cutting = _counted_w(snapshot, lease_w) > snapshot.demand.total_w(lease_w, count)
    return np.where(_loads_below(snapshot, is_cutting), lease_w, np.maximum(lease_w, least_w))


def _raised_w(snapshot: Snapshot, lease_w: Array, target_w: Array, room_w: Array, settings: Dimmer) -> Array:
    """Raise leases by one step, into watts that are known to be free. A new job may go all the way at once."""
    loads = snapshot.loads
    step_w = 0 if snapshot.is_early else max(DEADBAND_W, round(settings.raise_w_per_s * settings.interval_s))
    top_w = np.clip(target_w, lease_w, lease_w + np.where(loads.is_new, np.inf, step_w))

    def worthwhile_w(to_w: Array) -> Array:
        return np.where(((to_w >= lease_w + DEADBAND_W) | (to_w >= loads.cap_w)) & ~loads.is_dipping, to_w, lease_w)

    spare_w = np.maximum(0, room_w - _counted_w(snapshot, lease_w))
    return worthwhile_w(share_out(loads, snapshot.demand, [lease_w, worthwhile_w(top_w)], spare_w)[0])


def _idle_leases_w(snapshot: Snapshot, spare_w: Array) -> tuple[Array, Array]:
    """By node, what its ratings could spare if all their idle GPUs started at once; and the rating that binds."""
    ratings, idle = snapshot.ratings, snapshot.idle
    full_w = np.bincount(idle.rating, idle.gpus * idle.max_w[idle.node], len(spare_w))
    shares = (spare_w + ratings.idle_draw_w - ratings.waking_w)[idle.rating] / full_w[idle.rating]
    share, cause = np.ones(len(idle.max_w)), np.full(len(idle.max_w), NO_CAUSE)
    np.minimum.at(share, idle.node, shares)
    binds = shares == share[idle.node]
    cause[idle.node[binds]] = idle.rating[binds]
    # In coarse steps, or every idle GPU's limit would be written at each decision.
    lease_w = np.where(share < 1 - 1e-9, share * idle.max_w // _IDLE_STEP_W * _IDLE_STEP_W, idle.max_w)
    lease_w = np.maximum(lease_w, idle.floor_w)
    if snapshot.is_starting:
        return np.where(ratings.has_silent[cause], idle.lease_w, np.minimum(lease_w, idle.lease_w)), cause
    may_rise = (lease_w > idle.lease_w + _IDLE_STEP_W) | (lease_w >= idle.max_w)
    return np.where(may_rise, lease_w, np.minimum(lease_w, np.maximum(idle.lease_w, idle.floor_w))), cause
