"""Moves watts among the dimmed jobs that have throughput curves, to those that gain most from them. No I/O.

It starts from the even share, and moves only what that gave to these jobs or to nobody. So a job with no curve keeps
its cap, and no tier gives watts to another.

The method is a market. Each tier has a *pool* of watts on each rating, and each pool has a price. A job takes watts
for as long as they are worth more to it than the prices of its pools, and each price moves until its pool is just used.
"""

from dataclasses import dataclass, replace

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.config.types import TIERS
from slurm_power.dimmer.allocate.marginal_throughput import MarginalThroughput
from slurm_power.dimmer.estimate.slopes import draw_at
from slurm_power.dimmer.model import NO_CURVE, Demand, Snapshot
from slurm_power.dimmer.tables import Array

# More rounds find better prices, but a market of very many jobs has time only for the fewest.
_FEWEST_ROUNDS, _MOST_ROUNDS, _JOB_ROUNDS = 30, 60, 60_000
# A step of 0.5 cannot overshoot, even along a curve's straight stretch. The longer ones before it save rounds.
_FIRST_STEP, _LAST_STEP = 4, 0.5
_MOMENTUM = 0.8
_FIT_ROUNDS = 3
_ROUNDING_W = 1e-6


@dataclass(frozen=True, kw_only=True)
class _Market:
    """The jobs that trade. In `demand`, a `load` is one of these jobs and a `rating` is a pool."""

    # A row for each job.
    curve: Array
    gpus: Array
    low_w: Array
    even_w: Array
    top_w: Array
    demand: Demand
    spare_w: Array  # by pool, with every job at its even cap


def shift_by_curves(snapshot: Snapshot, even_w: Array, cause: Array, room_w: Array, settings: Dimmer) -> Array:
    """Each load's cap. `room_w` is infinite on the ratings that bind nothing."""
    loads = snapshot.loads
    trades = (loads.curve != NO_CURVE) & (cause >= 0) & (even_w > loads.floor_w) & ~loads.has_silent
    if trades.sum() < 2:
        return even_w
    market, caps_w = _market(snapshot, trades, even_w, room_w, settings), even_w.copy()
    caps_w[trades] = _fitted_w(market, _priced_w(market, snapshot.tree.marginal_throughput))
    return caps_w


def _market(snapshot: Snapshot, trades: Array, even_w: Array, room_w: Array, settings: Dimmer) -> _Market:
    loads, demand, curves = snapshot.loads, snapshot.demand, snapshot.tree.marginal_throughput
    spare_w = np.maximum(0, room_w - demand.total_w(even_w, len(room_w)))
    rows = demand.only(trades[demand.load] & np.isfinite(room_w)[demand.rating] & (demand.gpus > 0))
    pool = rows.rating * len(TIERS) + loads.tier[rows.load]
    is_used = np.bincount(pool, minlength=len(room_w) * len(TIERS)) > 0
    rating = np.flatnonzero(is_used) // len(TIERS)
    is_highest_tier = np.diff(rating, append=-1) != 0

    curve, even_w = loads.curve[trades], even_w[trades]
    # A curve says nothing of the caps beyond its ends.
    low_w = np.ceil(np.maximum(even_w * settings.curve_floor_percent / 100, curves.lowest_w[curve]))
    top_w = np.minimum(loads.cap_w[trades], np.floor(curves.highest_w[curve]))
    return _Market(
        curve=curve,
        gpus=loads.gpus[trades],
        low_w=np.minimum(even_w, np.maximum(low_w, loads.floor_w[trades])),
        even_w=even_w,
        top_w=np.maximum(even_w, top_w),
        demand=replace(rows, load=(np.cumsum(trades) - 1)[rows.load], rating=(np.cumsum(is_used) - 1)[pool]),
        spare_w=np.where(is_highest_tier, spare_w[rating], 0),
    )


def _priced_w(market: _Market, curves: MarginalThroughput) -> Array:
    """Find the prices, and return the cap that each job wants at them.

    Nothing is timed or remembered, so a standby comes to the same caps.
    """
    rows, jobs, pools = market.demand, len(market.curve), len(market.spare_w)
    job, pool, gpus_in_pool = _gpus_by_pool(rows, pools)

    def by_job(by_pool: Array) -> Array:
        return np.bincount(job, gpus_in_pool * by_pool.take(pool), jobs) / market.gpus

    def by_pool(by_job: Array) -> Array:
        return np.bincount(pool, gpus_in_pool * by_job.take(job), pools)

    depth = by_job(np.ones(pools))  # how many pools each of a job's GPUs draws from
    # Each job's mean GPU, in the terms of `draw_at`.
    mean_gpu = [
        np.bincount(rows.load, rows.gpus * column, jobs) / (depth * market.gpus)
        for column in (rows.limit_w, rows.peak_w, rows.rise, rows.fall)
    ]

    def wanted_w(paid: Array) -> Array:
        return np.minimum(np.maximum(curves.cap_w(market.curve, paid), market.low_w), market.top_w)

    room_w = market.spare_w + by_pool(draw_at(market.even_w, *mean_gpu))
    worth, gpus = curves.worth(market.curve, market.even_w), by_pool(np.ones(jobs))
    price = before = by_pool(worth / depth) / gpus
    reach_w, least_paid = depth * curves.max_w[market.curve], curves.worth(market.curve, market.top_w)
    rounds = min(max(_JOB_ROUNDS // jobs, _FEWEST_ROUNDS), _MOST_ROUNDS)
    # Nesterov's descent. Without its momentum, a price takes hundreds of rounds to move from a rating to its parent.
    for step in np.geomspace(_FIRST_STEP, _LAST_STEP, rounds):
        ahead = np.maximum(0, price + _MOMENTUM * (price - before))
        paid = by_job(ahead)
        excess_w = by_pool(draw_at(wanted_w(paid), *mean_gpu)) - room_w
        # A cap follows the logarithm of what its job pays, so a step that suits a high price would shake a low one.
        price_per_w = 1 / by_pool(reach_w / np.maximum(paid, least_paid))
        price, before = np.maximum(0, ahead + step * price_per_w * excess_w), price
    return wanted_w(by_job(price))


def _gpus_by_pool(rows: Demand, pools: int) -> tuple[Array, Array, Array]:
    """Columns of a job, a pool, and the job's GPUs in it. That is fewer rows than `Demand`, which has each node."""
    keys = rows.load * pools + rows.rating
    order = keys.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(keys.take(order), prepend=-1))
    first = order.take(starts)
    return rows.load.take(first), rows.rating.take(first), np.add.reduceat(rows.gpus.take(order), starts)


def _fitted_w(market: _Market, wanted_w: Array) -> Array:
    """The prices are never exact, so jobs rise only by what others have given up, and get back what nobody took."""
    rows, pools = market.demand, len(market.spare_w)
    room_w = market.spare_w + rows.total_w(market.even_w, pools) + _ROUNDING_W
    caps_w = np.minimum(market.even_w, np.floor(wanted_w))
    for goal_w in (wanted_w, wanted_w, np.maximum(wanted_w, market.even_w)):
        caps_w = _raised_w(rows, caps_w, np.maximum(caps_w, goal_w), room_w)
    return caps_w


def _raised_w(rows: Demand, from_w: Array, to_w: Array, room_w: Array) -> Array:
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
