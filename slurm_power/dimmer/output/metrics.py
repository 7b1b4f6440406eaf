"""dimmerd's metrics, from its last decision. No I/O."""

import math
import time
from collections.abc import Iterator

import numpy as np
from prometheus_client import Histogram

from slurm_power.config.types import TIERS
from slurm_power.dimmer.controller import Controller, Decision
from slurm_power.dimmer.estimate.fleet import UNHEARD, Fleet
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array
from slurm_power.service.metrics import PREFIX, Metric, by, one

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 3)


class _Devices:
    """Folds a device's ratings into one figure, so that phases and feeds add no series."""

    def __init__(self, grid: TreeArrays) -> None:
        self.grid, self._names = grid, list(grid.panels_of)
        self.first = np.array([panels[0] for panels in grid.panels_of.values()], int)
        self.of_rating = np.repeat(np.arange(len(self._names)), [len(at) for at in grid.panels_of.values()])
        self.is_watts = np.array([rating.line is None for rating in grid.ratings], bool)
        self.has_meter = np.array([bool(grid.ratings[panel].device.meter) for panel in self.first], bool)
        self.full_w = grid.budgets_w({})[self.first]

    def worst(self, by_rating: Array) -> Array:
        worst: Array = np.fmax.reduceat(by_rating.astype(float), self.first)
        return worst

    def figure(self, name: str, about: str, values: Array, only: Array | bool = True) -> Metric:
        return Metric(f"device_{name}", about, np.where(only, values, math.nan).tolist(), {"device": self._names})


class DimmerMetrics:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._started_s = controller, time.monotonic()
        self._devices: _Devices | None = None
        name = f"{PREFIX}dimmer_decision_duration_seconds"
        self.decisions = Histogram(name, "Time taken by one decision.", buckets=_BUCKETS_S, registry=None)

    def figures(self, now_s: float | None = None) -> Iterator[Metric] | None:
        return None if self._controller.is_standby else self._all(time.monotonic() if now_s is None else now_s)

    def _all(self, now_s: float) -> Iterator[Metric]:
        config, last = self._controller.config, self._controller.last
        age_s = now_s - (last.at_s if last else self._started_s)
        yield one("dimmer_decision_age_seconds", "Time since the last decision.", age_s)
        yield one("dimmer_lease_seconds", "How long a lease lasts.", config.dimmer.lease_s)
        # Until it has heard from the agents and the meters, it takes them for silent.
        if not last or age_s > config.dimmer.lease_s or last.snapshot.is_starting:
            return
        if last.grid.ratings and config.ever_acts("dimmer"):
            if not self._devices or self._devices.grid is not last.grid:
                self._devices = _Devices(last.grid)
            yield one("dimmer_trigger_ratio", "The load that it keeps devices to.", config.dimmer.trigger_percent / 100)
            yield from _device_figures(self._devices, last, self._controller.short_devices)
            yield from _job_figures(last)
            if last.grid.ratings is self._controller.devices.ratings:  # Otherwise a reload has moved the fleet's rows.
                yield from _node_figures(last, self._controller.fleet)


def _device_figures(devices: _Devices, last: Decision, short: set[str]) -> Iterator[Metric]:
    panels, loads, plan, names = last.snapshot.panels, last.snapshot.loads, last.plan, last.grid.panels_of
    is_metered = devices.has_meter & np.array([name not in last.reading.troubles for name in names], bool)
    # With no meter, a sum that leaves out a silent node or an unreadable GPU is no reading.
    is_known = is_metered[devices.of_rating] | (panels.latest_w - panels.shown_w < 1)
    draw_w, budget_w = np.where(is_known, panels.shown_w, math.nan), panels.budget_w[devices.first]
    watts = devices.worst(np.where(devices.is_watts, draw_w, math.nan)).round()
    ratio = devices.worst(draw_w / np.maximum(1, panels.budget_w)).round(4)
    yield devices.figure("draw_watts", "The draw; with two feeds, as it would be with the other lost.", watts)
    yield devices.figure("budget_watts", "The budget, under any curtailment.", budget_w)
    yield devices.figure("load_ratio", "Draw over budget, or a phase's amps over its limit if that is higher.", ratio)
    yield devices.figure(
        "meter_up", "1 if its meter is believed; absent if it has none.", is_metered, devices.has_meter
    )

    is_held = (plan.lease_w < loads.cap_w) & (plan.cause >= 0)
    gpus = np.bincount(devices.of_rating[plan.cause[is_held].astype(int)], loads.gpus[is_held], len(names))
    cut_w, is_short = devices.full_w - budget_w, np.array([name in short for name in names], bool)
    yield devices.figure("dimmed_gpus", "GPUs dimmed for it, while there are any.", gpus, gpus > 0)
    yield devices.figure(
        "curtailed_watts", "What a curtailment takes off its budget, while one does.", cut_w, cut_w > 0
    )
    yield devices.figure("short", "1 while it is over its target with every job at its floor.", is_short, is_short)


def _job_figures(last: Decision) -> Iterator[Metric]:
    loads = last.snapshot.loads
    lost_w = np.maximum(0, loads.cap_w - last.plan.lease_w)

    def by_tier(name: str, about: str, values: Array) -> Metric:
        return Metric(f"dimmer_{name}", about, np.bincount(loads.tier, values, len(TIERS)).tolist(), {"tier": TIERS})

    yield by_tier("jobs", "Jobs under leases; those that must share a cap count as one.", np.ones(len(lost_w)))
    yield by_tier("dimmed_jobs", "Those whose lease is below their own cap.", lost_w > 0)
    yield by_tier("withheld_watts", "How far their leases are below their caps, over all GPUs.", lost_w * loads.gpus)


def _node_figures(last: Decision, fleet: Fleet) -> Iterator[Metric]:
    presence, gpus = last.presence, fleet.gpus
    is_silent = ~presence.is_live & ~presence.is_asleep & (last.grid.gpus > 0)
    nodes = {"reporting": presence.is_live.sum(), "silent": is_silent.sum(), "asleep": presence.is_asleep.sum()}
    yield by("state", "dimmer_nodes", "The power tree's GPU nodes.", nodes)
    is_heard = presence.is_live[:, None] & (gpus.mode != UNHEARD)
    obeys, is_read = is_heard & (gpus.obeys > 0), is_heard & ~np.isnan(gpus.draw_w)
    is_busy = obeys & (gpus.job_id > 0)
    is_dimmed = is_busy & (fleet.real.lease_w < gpus.cap_w)
    heard, obeying, busy, dimmed = (int(np.count_nonzero(mask)) for mask in (is_heard, obeys, is_busy, is_dimmed))
    states = {"uncontrolled": heard - obeying, "dimmed": dimmed, "busy": busy - dimmed, "idle": obeying - busy}
    yield by("state", "dimmer_gpus", "The GPUs of the nodes that report.", states)
    if is_read.any():
        yield one("dimmer_gpu_draw_watts", "The sum over the GPUs that can be read.", gpus.draw_w[is_read].sum())
        yield one("dimmer_gpu_limit_watts", "The sum of those GPUs' limits.", gpus.limit_w[is_read].sum())
