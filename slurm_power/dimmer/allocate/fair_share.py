"""Shares the tree's watts evenly among the jobs of each tier, like water that fills connected vessels. No I/O."""

from collections.abc import Sequence

import numpy as np

from slurm_power.config.types import TIERS
from slurm_power.dimmer.model import NO_CAUSE, Demand, Loads
from slurm_power.dimmer.tables import Array

# Each round settles one link of a chain of ratings that jobs tie together. A longer chain wastes a few watts
# rather than delay a decision.
_MAX_ROUNDS = 16
_ROUNDING_W = 1e-6


def share_out(loads: Loads, demand: Demand, stages_w: Sequence[Array], spare_w: Array) -> tuple[Array, Array]:
    """Each load's cap, and the rating that set it. `spare_w` is what is left with all loads at the first stage.

    A stage has a cap for each load. Higher tiers rise to the next stage first. Within a tier all caps rise together,
    as a share of their GPUs' maximum, and each stops when a rating above the job is full. So watts that one job
    cannot use go to the others.
    """
    caps_w, cause, spare_w = stages_w[0], np.full(len(loads.tier), NO_CAUSE), spare_w.copy()
    for stage_w in stages_w[1:]:
        for tier in reversed(range(len(TIERS))):
            top_w = np.where((loads.tier == tier) & (cause == NO_CAUSE), stage_w, caps_w)
            if (top_w == caps_w).all():
                continue
            rising = demand.only((top_w > caps_w)[demand.load] & np.isfinite(spare_w)[demand.rating])
            before_w = rising.total_w(caps_w, len(spare_w))
            raised_w, stopped_by = _fill(rising, loads.max_w, caps_w, top_w, spare_w + before_w + _ROUNDING_W)
            spare_w -= rising.total_w(raised_w, len(spare_w)) - before_w
            # What rounding leaves on a full rating must not lift a lower tier.
            spare_w[stopped_by[stopped_by != NO_CAUSE]] = -1
            caps_w, cause = raised_w, np.maximum(cause, stopped_by)
    return caps_w, cause


def _fill(rising: Demand, max_w: Array, low_w: Array, top_w: Array, room_w: Array) -> tuple[Array, Array]:
    """Raise one tier's caps from `low_w` towards `top_w`. Return them, and the rating that stopped each."""
    caps_w, cause, ratings = top_w.copy(), np.full(len(top_w), NO_CAUSE), len(room_w)
    at_top_w = rising.draw_w(top_w[rising.load])
    is_left = np.ones(len(at_top_w), bool)
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        is_left &= (rising.by_rating(at_top_w * is_left, ratings) > room_w)[rising.rating]
        if not is_left.any():
            break
        rising, at_top_w = rising.only(is_left), at_top_w[is_left]
        load = rising.load
        allowed_w = _even_caps_w(rising, max_w[load], low_w[load], top_w[load], room_w)
        lowest_w = top_w.copy()
        np.minimum.at(lowest_w, load, allowed_w)
        binds = allowed_w == lowest_w[load]
        # A rating with a job that is held lower elsewhere will have more to give once that job has stopped.
        is_final = (rising.by_rating(~binds, ratings) == 0)[rising.rating] if rounds_left else binds
        stops = np.zeros(len(top_w), bool)
        stops[load[is_final]] = True
        caps_w[stops] = lowest_w[stops]
        is_cause = is_final & (allowed_w < top_w[load])
        cause[load[is_cause]] = rising.rating[is_cause]
        is_left = ~stops[load]
        room_w -= rising.by_rating(rising.draw_w(caps_w[load]) * ~is_left, ratings)
    return caps_w, cause


def _even_caps_w(rising: Demand, max_w: Array, low_w: Array, top_w: Array, room_w: Array) -> Array:
    """Each row's cap if its rating were the only one: a binary search on all ratings at once."""
    steps = int(max_w.max())
    w_per_step = max_w / steps
    has_one_model = max_w.min() == steps

    def caps_w(level: Array) -> Array:
        at_level_w: Array = level.take(rising.rating)
        if not has_one_model:
            at_level_w = np.floor(at_level_w * w_per_step)
        np.maximum(at_level_w, low_w, out=at_level_w)
        return np.minimum(at_level_w, top_w, out=at_level_w)

    level = np.zeros(len(room_w))
    for bit in reversed(range(steps.bit_length())):
        fits = rising.by_rating(rising.draw_w(caps_w(level + 2**bit)), len(room_w)) <= room_w
        level += fits * 2**bit
    return caps_w(level)
