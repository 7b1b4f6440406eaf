"""dimmerd's decision: down at once, up slowly, and only into watts that are free. No I/O."""

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.allocate.curves import traded_w
from slurm_power.dimmer.allocate.fair_share import share_out
from slurm_power.dimmer.model import NO_CAUSE, SILENT_PEER, Array, Loads, Plan, Snapshot

# Smaller changes would only follow a meter's noise.
DEADBAND_W = 5
_IDLE_STEP_W = 10
# The average is held at the trigger. Peaks may take this much of what lies between it and the budget.
_SWING_SHARE = 0.8


def decide(snapshot: Snapshot, settings: Dimmer) -> Plan:
    panels, loads, demand = snapshot.panels, snapshot.loads, snapshot.demand
    swing_w = np.minimum(panels.sag_w, _SWING_SHARE * (panels.budget_w - panels.usable_w))
    room_w = panels.usable_w + swing_w - panels.fixed_w
    least_w = loads.min_w if settings.below_floors else loads.floor_w
    lease_w = np.minimum(loads.lease_w, loads.cap_w)

    at_floor_w = demand.total_w(loads.floor_w, len(room_w))
    test_w = np.clip(room_w - at_floor_w, 0, panels.test_w)  # A meter's test takes no job below its floor.
    contested_w = _contested_w(snapshot, room_w)
    is_tight = _is_tight(snapshot, lease_w) | (contested_w > 0)
    binding_w = np.where(is_tight, room_w - np.maximum(test_w, contested_w), np.inf)
    at_least_w = demand.total_w(least_w, len(room_w)) if settings.below_floors else at_floor_w
    even_w, cause = _even_w(snapshot, least_w, binding_w - at_least_w)
    target_w = traded_w(snapshot, even_w, cause, binding_w, settings)
    lease_w = _lowered_w(snapshot, lease_w, target_w)
    if not snapshot.is_starting:
        lease_w = _raised_w(snapshot, _floored_w(snapshot, lease_w, least_w), target_w, room_w, settings)

    # Watts that a job is on its way to taking are not there for idle GPUs.
    spare_w = room_w - contested_w - _counted_w(snapshot, np.maximum(lease_w, target_w))
    idle_w, idle_cause = _idle_leases_w(snapshot, spare_w)
    is_pressed = panels.is_hot | _under(snapshot, target_w < loads.floor_w)
    most_room_w = room_w + panels.ending_w  # A GPU's reading lags its job's end.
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
        stuck_w=panels.is_hot * np.maximum(0, at_least_w - most_room_w),
    )


def _contested_w(snapshot: Snapshot, room_w: Array) -> Array:
    """Another dimmerd counts our nodes at their safe caps, so they need give up nothing below those."""
    panels, loads = snapshot.panels, snapshot.loads
    if snapshot.is_starting or not panels.contested_w.any():
        return np.zeros(len(room_w))
    at_safe_w = snapshot.demand.total_w(np.clip(loads.safe_w, loads.floor_w, loads.cap_w), len(room_w))
    contested_w: Array = np.clip(room_w - at_safe_w, 0, panels.contested_w)
    return contested_w


def _under(snapshot: Snapshot, chosen_loads: Array) -> Array:
    """The panels above any of the loads."""
    demand = snapshot.demand
    return demand.by_panel(chosen_loads[demand.load], len(snapshot.panels.budget_w)) > 0


def _below(snapshot: Snapshot, chosen_panels: Array) -> Array:
    """The loads below any of the panels."""
    demand = snapshot.demand
    return np.bincount(demand.load, chosen_panels[demand.panel], len(snapshot.loads.tier)) > 0


def _counted_w(snapshot: Snapshot, lease_w: Array) -> Array:
    demand = snapshot.demand
    drawn_w = demand.draw_w(np.maximum(demand.held_w, lease_w[demand.load]))
    return demand.by_panel(drawn_w, len(snapshot.panels.budget_w))


def _top_w(loads: Loads) -> Array:
    """A synchronous job gains nothing from running ahead of a node that has fallen to its safe cap."""
    return np.where(loads.has_silent, np.clip(loads.safe_w, loads.floor_w, loads.cap_w), loads.cap_w)


def _is_tight(snapshot: Snapshot, lease_w: Array) -> Array:
    """The share-out assumes that every job peaks at once.

    So it binds only where the measured average has reached the trigger, or where room must be made: for a job that
    is held back already, or for a silent node.
    """
    panels, demand, count = snapshot.panels, snapshot.demand, len(snapshot.panels.budget_w)
    if snapshot.is_starting:
        return np.greater(np.maximum(panels.shown_w, panels.least_latest_w), panels.budget_w)
    holds_back = demand.total_w(_top_w(snapshot.loads), count) > demand.total_w(lease_w, count)
    is_tight: Array = panels.is_hot | panels.has_silent | holds_back
    return is_tight


def _even_w(snapshot: Snapshot, least_w: Array, spare_w: Array) -> tuple[Array, Array]:
    loads, demand, top_w = snapshot.loads, snapshot.demand, _top_w(snapshot.loads)
    rungs_w = [least_w, loads.floor_w, top_w] if (least_w < loads.floor_w).any() else [least_w, top_w]
    even_w, cause = share_out(loads, demand, rungs_w, spare_w)
    return even_w, np.where((cause == NO_CAUSE) & (top_w < loads.cap_w), SILENT_PEER, cause)


def _lowered_w(snapshot: Snapshot, lease_w: Array, target_w: Array) -> Array:
    # A watt from each GPU of a large job may be all that a small one is waiting for.
    needs_every_watt = snapshot.panels.is_hot | _under(snapshot, target_w >= lease_w + DEADBAND_W)
    is_exact = _below(snapshot, needs_every_watt)
    return np.where(target_w <= lease_w - np.where(is_exact, 0, DEADBAND_W), target_w, lease_w)


def _floored_w(snapshot: Snapshot, lease_w: Array, least_w: Array) -> Array:
    """A floor is due whether or not there is room, but only once the cuts that make room have been made."""
    if not (lease_w < least_w).any():
        return lease_w
    count = len(snapshot.panels.budget_w)
    is_cutting = _counted_w(snapshot, lease_w) > snapshot.demand.total_w(lease_w, count)
    return np.where(_below(snapshot, is_cutting), lease_w, np.maximum(lease_w, least_w))


def _raised_w(snapshot: Snapshot, lease_w: Array, target_w: Array, room_w: Array, settings: Dimmer) -> Array:
    loads = snapshot.loads
    step_w = 0 if snapshot.is_early else max(DEADBAND_W, round(settings.raise_w_per_s * settings.interval_s))
    top_w = np.clip(target_w, lease_w, lease_w + np.where(loads.is_new, np.inf, step_w))

    def worthwhile_w(to_w: Array) -> Array:
        return np.where(((to_w >= lease_w + DEADBAND_W) | (to_w >= loads.cap_w)) & ~loads.is_dipping, to_w, lease_w)

    spare_w = np.maximum(0, room_w - _counted_w(snapshot, lease_w))
    return worthwhile_w(share_out(loads, snapshot.demand, [lease_w, worthwhile_w(top_w)], spare_w)[0])


def _idle_leases_w(snapshot: Snapshot, spare_w: Array) -> tuple[Array, Array]:
    """What each panel could spare if all its idle GPUs started at once."""
    panels, idle = snapshot.panels, snapshot.idle
    full_w = np.bincount(idle.panel, idle.gpus * idle.max_w[idle.node], len(spare_w))
    shares = (spare_w + panels.idle_draw_w - panels.waking_w)[idle.panel] / full_w[idle.panel]
    share, cause = np.ones(len(idle.max_w)), np.full(len(idle.max_w), NO_CAUSE)
    np.minimum.at(share, idle.node, shares)
    binds = shares == share[idle.node]
    cause[idle.node[binds]] = idle.panel[binds]
    # In coarse steps, or every idle GPU's limit would be written at each decision.
    lease_w = np.where(share < 1 - 1e-9, share * idle.max_w // _IDLE_STEP_W * _IDLE_STEP_W, idle.max_w)
    lease_w = np.maximum(lease_w, idle.floor_w)
    if snapshot.is_starting:
        return np.where(panels.has_silent[cause], idle.lease_w, np.minimum(lease_w, idle.lease_w)), cause
    may_rise = (lease_w > idle.lease_w + _IDLE_STEP_W) | (lease_w >= idle.max_w)
    return np.where(may_rise, lease_w, np.minimum(lease_w, np.maximum(idle.lease_w, idle.floor_w))), cause
