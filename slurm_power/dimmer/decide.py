"""dimmerd's decision. Caps go down at once, and up slowly, and only into watts that are free. No I/O.

`decide` works out how many watts each rating has for its jobs, and how fast caps may move. `share_out` shares those
watts evenly within each tier, and `shift_by_curves` then moves some among the jobs that have throughput curves.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.config.types import TIERS
from slurm_power.dimmer.arrays import Array
from slurm_power.dimmer.curve_tables import MarginalThroughput, draw_at
from slurm_power.dimmer.model import NO_CAUSE, NO_CURVE, SILENT_PEER, Demand, Loads, Plan, Snapshot

# Smaller changes would only follow a meter's noise.
DEADBAND_W = 5
_IDLE_STEP_W = 10
# The average draw is held at the trigger (97%). Peaks may use this share of the gap from there to the budget.
_SWING_SHARE = 0.8


def decide(snapshot: Snapshot, settings: Dimmer) -> Plan:
    ratings, loads, demand = snapshot.ratings, snapshot.loads, snapshot.demand

    # How many watts does each rating have for its jobs? `at_..._w` is what they would draw at those caps.
    peak_allowance_w = np.minimum(ratings.sag_w, _SWING_SHARE * (ratings.budget_w - ratings.usable_w))
    room_w = ratings.usable_w + peak_allowance_w - ratings.fixed_w
    lowest_cap_w = loads.min_w if settings.below_floors else loads.floor_w
    lease_w = np.minimum(loads.lease_w, loads.cap_w)
    at_floor_w = demand.total_w(loads.floor_w, len(room_w))
    test_w = np.clip(room_w - at_floor_w, 0, snapshot.reading.test_w)  # A meter's test takes no job below its floor.
    contested_w = _contested_w(snapshot, room_w)
    limits_jobs = _limits_jobs(snapshot, lease_w) | (contested_w > 0)
    # The watts to share under each rating, which are infinite where it limits no job.
    binding_w = np.where(limits_jobs, room_w - np.maximum(test_w, contested_w), np.inf)

    # Share them out, and move each lease towards its share.
    at_lowest_w = demand.total_w(lowest_cap_w, len(room_w)) if settings.below_floors else at_floor_w
    even_w, cause = _even_w(snapshot, lowest_cap_w, binding_w - at_lowest_w)
    target_w = shift_by_curves(snapshot, even_w, cause, binding_w, settings)
    lease_w = _lowered_w(snapshot, lease_w, target_w)
    if not snapshot.is_starting:
        lease_w = _raised_w(snapshot, _lifted_to_floor_w(snapshot, lease_w, lowest_cap_w), target_w, room_w, settings)

    # Watts that a job is on its way to taking are not there for idle GPUs.
    spare_w = room_w - contested_w - _counted_w(snapshot, np.maximum(lease_w, target_w))
    idle_w, idle_cause = _idle_leases_w(snapshot, spare_w)
    needs_floors = ratings.is_hot | _ratings_above(snapshot, target_w < loads.floor_w)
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
        short_w=needs_floors * np.maximum(0, at_floor_w - most_room_w),
        stuck_w=ratings.is_hot * np.maximum(0, at_lowest_w - most_room_w),
    )


def _contested_w(snapshot: Snapshot, room_w: Array) -> Array:
    """The watts to leave free for nodes that another dimmerd may be raising. Ours need not go below their safe caps."""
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


def _limits_jobs(snapshot: Snapshot, lease_w: Array) -> Array:
    """Which ratings limit their jobs.

    The share-out assumes that every job peaks at once. So it applies only where the measured average has reached the
    trigger, or where room must be made: for a job that is held back already, or for a silent node.
    """
    ratings, demand, count = snapshot.ratings, snapshot.demand, len(snapshot.ratings.budget_w)
    if snapshot.is_starting:
        drawn_w = np.maximum(snapshot.reading.measured_w, snapshot.reading.least_latest_w)
        return np.greater(drawn_w, ratings.budget_w)
    holds_back = demand.total_w(_top_w(snapshot.loads), count) > demand.total_w(lease_w, count)
    limits_jobs: Array = ratings.is_hot | ratings.has_silent | holds_back
    return limits_jobs


def _even_w(snapshot: Snapshot, lowest_cap_w: Array, spare_w: Array) -> tuple[Array, Array]:
    """Each load's even share, and its cause. Every job gets its floor before any gets more."""
    loads, demand, top_w = snapshot.loads, snapshot.demand, _top_w(snapshot.loads)
    stages_w = [lowest_cap_w, loads.floor_w, top_w] if (lowest_cap_w < loads.floor_w).any() else [lowest_cap_w, top_w]
    even_w, cause = share_out(loads, demand, stages_w, spare_w)
    return even_w, np.where((cause == NO_CAUSE) & (top_w < loads.cap_w), SILENT_PEER, cause)


def _lowered_w(snapshot: Snapshot, lease_w: Array, target_w: Array) -> Array:
    # A watt from each GPU of a large job may be all that a small one is waiting for.
    needs_every_watt = snapshot.ratings.is_hot | _ratings_above(snapshot, target_w >= lease_w + DEADBAND_W)
    is_exact = _loads_below(snapshot, needs_every_watt)
    return np.where(target_w <= lease_w - np.where(is_exact, 0, DEADBAND_W), target_w, lease_w)


def _lifted_to_floor_w(snapshot: Snapshot, lease_w: Array, lowest_cap_w: Array) -> Array:
    """A floor is due whether or not there is room, but only once the cuts that make room have been made."""
    if not (lease_w < lowest_cap_w).any():
        return lease_w
    count = len(snapshot.ratings.budget_w)
    is_cutting = _counted_w(snapshot, lease_w) > snapshot.demand.total_w(lease_w, count)
    return np.where(_loads_below(snapshot, is_cutting), lease_w, np.maximum(lease_w, lowest_cap_w))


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


# More rounds find better prices, but a market of very many jobs has time only for the fewest.
_FEWEST_ROUNDS, _MOST_ROUNDS, _JOB_ROUNDS = 30, 60, 60_000
# A step of 0.5 cannot overshoot, even along a curve's straight stretch. The longer ones before it save rounds.
_FIRST_STEP, _LAST_STEP = 4, 0.5
_MOMENTUM = 0.8
_FIT_ROUNDS = 3


def shift_by_curves(snapshot: Snapshot, even_w: Array, cause: Array, room_w: Array, settings: Dimmer) -> Array:
    """Move watts to the dimmed jobs that gain most by their curves. `room_w` is infinite where a rating binds nothing.

    It moves only what the even share gave to these jobs or to nobody. So a job with no curve keeps its cap, and no
    tier gives watts to another.
    """
    loads = snapshot.loads
    trades = (loads.curve != NO_CURVE) & (cause >= 0) & (even_w > loads.floor_w) & ~loads.has_silent
    if trades.sum() < 2:
        return even_w
    market, caps_w = _Market(snapshot, trades, even_w, room_w, settings), even_w.copy()
    caps_w[trades] = market.fitted_w(market.priced_w(snapshot.tree.marginal_throughput))
    return caps_w


class _Market:
    """Each tier has a *pool* of watts on each rating, and each pool has a price.

    A job takes watts for as long as they are worth more to it than the prices of its pools, and each price moves
    until its pool is just used. In `demand`, a `load` is a job that trades and a `rating` is a pool.
    """

    def __init__(self, snapshot: Snapshot, trades: Array, even_w: Array, room_w: Array, settings: Dimmer) -> None:
        loads, demand, curves = snapshot.loads, snapshot.demand, snapshot.tree.marginal_throughput
        spare_w = np.maximum(0, room_w - demand.total_w(even_w, len(room_w)))
        rows = demand.only(trades[demand.load] & np.isfinite(room_w)[demand.rating] & (demand.gpus > 0))
        pool = rows.rating * len(TIERS) + loads.tier[rows.load]
        is_used = np.bincount(pool, minlength=len(room_w) * len(TIERS)) > 0
        rating = np.flatnonzero(is_used) // len(TIERS)
        self.spare_w = np.where(np.diff(rating, append=-1) != 0, spare_w[rating], 0)  # It goes to the highest tier.
        self.demand = replace(rows, load=(np.cumsum(trades) - 1)[rows.load], rating=(np.cumsum(is_used) - 1)[pool])

        # A row for each job. A curve says nothing of the caps beyond its ends.
        self.curve, self.gpus, self.even_w = loads.curve[trades], loads.gpus[trades], even_w[trades]
        low_w = np.ceil(np.maximum(self.even_w * settings.curve_floor_percent / 100, curves.lowest_w[self.curve]))
        self.low_w: Array = np.minimum(self.even_w, np.maximum(low_w, loads.floor_w[trades]))
        top_w = np.minimum(loads.cap_w[trades], np.floor(curves.highest_w[self.curve]))
        self.top_w: Array = np.maximum(self.even_w, top_w)

    def priced_w(self, curves: MarginalThroughput) -> Array:
        """Find the prices, and return the cap that each job wants at them.

        Nothing is timed or remembered, so a standby comes to the same caps.
        """
        rows, jobs, pools = self.demand, len(self.curve), len(self.spare_w)
        job, pool, gpus_in_pool = _gpus_by_pool(rows, pools)

        def by_job(by_pool: Array) -> Array:
            return np.bincount(job, gpus_in_pool * by_pool.take(pool), jobs) / self.gpus

        def by_pool(by_job: Array) -> Array:
            return np.bincount(pool, gpus_in_pool * by_job.take(job), pools)

        depth = by_job(np.ones(pools))  # how many pools each of a job's GPUs draws from
        # Each job's mean GPU, in the terms of `draw_at`.
        mean_gpu = [
            np.bincount(rows.load, rows.gpus * column, jobs) / (depth * self.gpus)
            for column in (rows.limit_w, rows.peak_w, rows.rise, rows.fall)
        ]

        def wanted_w(paid: Array) -> Array:
            return np.minimum(np.maximum(curves.cap_w(self.curve, paid), self.low_w), self.top_w)

        room_w = self.spare_w + by_pool(draw_at(self.even_w, *mean_gpu))
        worth, gpus = curves.worth(self.curve, self.even_w), by_pool(np.ones(jobs))
        price = before = by_pool(worth / depth) / gpus
        reach_w, least_paid = depth * curves.max_w[self.curve], curves.worth(self.curve, self.top_w)
        rounds = min(max(_JOB_ROUNDS // jobs, _FEWEST_ROUNDS), _MOST_ROUNDS)
        # Nesterov's descent. Without its momentum, a price takes hundreds of rounds to reach a rating's parent.
        for step in np.geomspace(_FIRST_STEP, _LAST_STEP, rounds):
            ahead = np.maximum(0, price + _MOMENTUM * (price - before))
            paid = by_job(ahead)
            excess_w = by_pool(draw_at(wanted_w(paid), *mean_gpu)) - room_w
            # A cap follows the logarithm of the price, so a step that suits a high price would shake a low one.
            price_per_w = 1 / by_pool(reach_w / np.maximum(paid, least_paid))
            price, before = np.maximum(0, ahead + step * price_per_w * excess_w), price
        return wanted_w(by_job(price))

    def fitted_w(self, wanted_w: Array) -> Array:
        """Prices are never exact, so jobs rise only by what others have given up, and get back what nobody took."""
        rows, pools = self.demand, len(self.spare_w)
        room_w = self.spare_w + rows.total_w(self.even_w, pools) + _ROUNDING_W
        caps_w = np.minimum(self.even_w, np.floor(wanted_w))
        for goal_w in (wanted_w, wanted_w, np.maximum(wanted_w, self.even_w)):
            caps_w = _raised_in_pools_w(rows, caps_w, np.maximum(caps_w, goal_w), room_w)
        return caps_w


def _gpus_by_pool(rows: Demand, pools: int) -> tuple[Array, Array, Array]:
    """Columns of a job, a pool, and the job's GPUs in it. That is fewer rows than `Demand`, which has each node."""
    keys = rows.load * pools + rows.rating
    order = keys.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(keys.take(order), prepend=-1))
    first = order.take(starts)
    return rows.load.take(first), rows.rating.take(first), np.add.reduceat(rows.gpus.take(order), starts)


def _raised_in_pools_w(rows: Demand, from_w: Array, to_w: Array, room_w: Array) -> Array:
    """Raise each job as far towards `to_w` as its fullest pool allows."""
    before_w, pools = rows.total_w(from_w, len(room_w)), len(room_w)
    for _ in range(_FIT_ROUNDS):
        more_w = rows.total_w(np.floor(to_w), pools) - before_w
        if not (is_over := (more_w > 0) & (before_w + more_w > room_w)).any():
            return np.floor(to_w)
        share = np.ones(len(from_w))
        over = np.flatnonzero(is_over[rows.rating])
        pool = rows.rating[over]
        np.minimum.at(share, rows.load[over], np.maximum(0, room_w - before_w)[pool] / more_w[pool])
        to_w = from_w + share * (np.floor(to_w) - from_w)
    return np.where(share < 1, from_w, np.floor(to_w))
