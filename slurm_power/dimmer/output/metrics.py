"""dimmerd's metrics, from its last decision. No I/O."""

import math
import time
from collections.abc import Iterator

import numpy as np
from prometheus_client import Histogram

from slurm_power.config.types import TIERS
from slurm_power.dimmer.arrays import Array
from slurm_power.dimmer.controller import Controller
from slurm_power.dimmer.estimate.fleet import NO_REPORT, Fleet
from slurm_power.dimmer.model import Plan, Snapshot
from slurm_power.service.metrics import PREFIX, Metric, gauge, gauge_by

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 3)


class DimmerMetrics:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._started_s = controller, time.monotonic()
        name = f"{PREFIX}dimmer_decision_duration_seconds"
        self.decisions = Histogram(name, "Time taken by one decision.", buckets=_BUCKETS_S, registry=None)

    def figures(self, now_s: float | None = None) -> Iterator[Metric] | None:
        if self._controller.is_standby:
            return None
        return self._all(time.monotonic() if now_s is None else now_s)

    def _all(self, now_s: float) -> Iterator[Metric]:
        config, last = self._controller.config, self._controller.last
        age_s = now_s - (last.at_s if last else self._started_s)
        yield gauge("dimmer_decision_age_seconds", "Time since the last decision.", age_s)
        yield gauge("dimmer_lease_seconds", "How long a lease lasts.", config.dimmer.lease_s)
        # Just after its start, dimmerd takes the agents and meters that have not answered yet for silent.
        if not last or age_s > config.dimmer.lease_s or last.snapshot.is_starting:
            return
        if last.snapshot.tree.ratings and config.ever_acts("dimmer"):
            trigger = config.dimmer.trigger_percent / 100
            yield gauge("dimmer_trigger_ratio", "The load that it keeps devices to.", trigger)
            yield from _device_metrics(last.snapshot, last.plan, self._controller.short_devices)
            yield from _job_metrics(last.snapshot, last.plan)
            if last.snapshot.tree is self._controller.tree:  # Otherwise a reload has moved the fleet's rows.
                yield from _node_metrics(last.snapshot, self._controller.fleet)


def _device_metrics(snapshot: Snapshot, plan: Plan, short: set[str]) -> Iterator[Metric]:
    """A device's ratings are folded into one value, so that phases and feeds add no series."""
    tree, reading, loads, first = snapshot.tree, snapshot.reading, snapshot.loads, snapshot.tree.first_rating

    def by_device(name: str, about: str, values: Array, only: Array | bool = True) -> Metric:
        return Metric(f"device_{name}", about, np.where(only, values, math.nan).tolist(), {"device": tree.devices})

    draw_w, budget_w = reading.certain_w, snapshot.ratings.budget_w
    watts = np.fmax.reduceat(np.where(tree.is_phase, math.nan, draw_w), first).round()
    ratio = np.fmax.reduceat(draw_w / np.maximum(1, budget_w), first).round(4)
    is_up, has_meter = reading.is_metered[first], tree.has_meter[first]
    yield by_device("draw_watts", "The draw; with two feeds, as it would be with the other lost.", watts)
    yield by_device("budget_watts", "The budget, under any curtailment.", budget_w[first])
    yield by_device("load_ratio", "Draw over budget, or a phase's amps over its limit if that is higher.", ratio)
    yield by_device("meter_up", "1 if its meter is believed; absent if it has none.", is_up, has_meter)

    is_dimmed = (plan.lease_w < loads.cap_w) & (plan.cause >= 0)
    gpus = np.bincount(tree.device_of_rating[plan.cause[is_dimmed].astype(int)], loads.gpus[is_dimmed], len(first))
    cut_w, is_short = (tree.full_budget_w - budget_w)[first], np.array([name in short for name in tree.devices], bool)
    yield by_device("dimmed_gpus", "GPUs dimmed for it, while there are any.", gpus, gpus > 0)
    yield by_device("curtailed_watts", "What a curtailment takes off its budget, while one does.", cut_w, cut_w > 0)
    yield by_device("short", "1 while it is over its target with every job at its floor.", is_short, is_short)


def _job_metrics(snapshot: Snapshot, plan: Plan) -> Iterator[Metric]:
    loads = snapshot.loads
    lost_w = np.maximum(0, loads.cap_w - plan.lease_w)

    def by_tier(name: str, about: str, values: Array) -> Metric:
        return Metric(f"dimmer_{name}", about, np.bincount(loads.tier, values, len(TIERS)).tolist(), {"tier": TIERS})

    yield by_tier("jobs", "Jobs under leases; those that must share a cap count as one.", np.ones(len(lost_w)))
    yield by_tier("dimmed_jobs", "Those whose lease is below their own cap.", lost_w > 0)
    yield by_tier("withheld_watts", "How far their leases are below their caps, over all GPUs.", lost_w * loads.gpus)


def _node_metrics(snapshot: Snapshot, fleet: Fleet) -> Iterator[Metric]:
    nodes, gpus = snapshot.nodes, fleet.gpus
    is_silent = ~nodes.is_live & ~nodes.is_asleep & (snapshot.tree.gpus > 0)
    counts = {"reporting": nodes.is_live.sum(), "silent": is_silent.sum(), "asleep": nodes.is_asleep.sum()}
    yield gauge_by("state", "dimmer_nodes", "The power tree's GPU nodes.", counts)
    is_live = nodes.is_live[:, None] & (gpus.mode != NO_REPORT)
    obeys, is_read = is_live & gpus.obeys, is_live & ~np.isnan(gpus.draw_w)
    is_busy = obeys & (gpus.job_id > 0)
    is_dimmed = is_busy & (fleet.leases.lease_w < gpus.cap_w)
    live, obeying, busy, dimmed = (int(np.count_nonzero(mask)) for mask in (is_live, obeys, is_busy, is_dimmed))
    states = {"uncontrolled": live - obeying, "dimmed": dimmed, "busy": busy - dimmed, "idle": obeying - busy}
    yield gauge_by("state", "dimmer_gpus", "The GPUs of the nodes that report.", states)
    if is_read.any():
        yield gauge("dimmer_gpu_draw_watts", "The sum over the GPUs that can be read.", gpus.draw_w[is_read].sum())
        yield gauge("dimmer_gpu_limit_watts", "The sum of those GPUs' limits.", gpus.limit_w[is_read].sum())
