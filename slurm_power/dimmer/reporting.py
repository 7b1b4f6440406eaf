"""Reports a decision after its leases have gone out: for `status`, as metrics, and as minutes of history. No I/O."""

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np
from prometheus_client import Histogram

from slurm_power.config.tree import Rating
from slurm_power.config.types import TIERS
from slurm_power.dimmer.arrays import Array, TreeArrays
from slurm_power.dimmer.controller import Controller, Decision
from slurm_power.dimmer.estimate.fleet import NO_REPORT, Fleet
from slurm_power.dimmer.estimate.meter_state import DeviceEstimator
from slurm_power.dimmer.model import NO_CAUSE, Plan, Snapshot
from slurm_power.history.power_packing import MinuteDraws, MinuteLimits, pack_draws, pack_limits, pack_names
from slurm_power.history.records import PowerMinute
from slurm_power.percentiles import percentiles
from slurm_power.service.metrics import PREFIX, Metric, gauge, gauge_by
from slurm_power.wire.status import CurtailmentRow, DeviceRow, DimmedJobRow, PowerStatus, cut_to_fit


class StatusBuilder:
    """Builds each `PowerStatus`. It remembers since when, and for which device, each job has been dimmed."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._dimmed: dict[int, DimmedJobRow] = {}

    def write(self, controller: Controller, decision: Decision, errors: Mapping[str, str], now: float) -> PowerStatus:
        dimmed = list(self._dimmed_jobs(decision.snapshot, decision.plan, now))
        if decision.dry_run:
            dimmed += self._dimmed_jobs(*decision.dry_run, now)
        self._dimmed = {line.job_id: line for line in dimmed}
        problems, devices = decision.snapshot.reading.meter_problems, controller.config.tree.devices
        status = PowerStatus(
            host=self._host,
            is_standby=bool(controller.is_standby),
            devices=_devices(decision.snapshot),
            dimmed=sorted(self._dimmed.values(), key=lambda job: job.gpus * (job.limit_w - job.cap_w)),
            short=sorted(controller.short_devices),
            lost_meters=[
                (device, errors.get(device) or problems.get(device) or "it reads again, on probation")
                for device in controller.lost_meters
            ],
            held=list(decision.held),
            curtailments=[
                CurtailmentRow(c.device, c.to_w, c.starts_at, c.ends_at, c.set_by, c.device not in devices)
                for c in controller.curtailments.curtailments
            ],
        )
        return cut_to_fit(status)

    def _dimmed_jobs(self, snapshot: Snapshot, plan: Plan, now: float) -> Iterator[DimmedJobRow]:
        loads = snapshot.loads
        is_dimmed = loads.is_reported & (plan.lease_w < loads.cap_w)
        table = np.array([loads.job_id, loads.gpus, loads.cap_w, plan.lease_w, plan.cause], int).T
        for load_job_id, gpus, cap_w, limit_w, cause in table[is_dimmed].tolist():
            for job_id in snapshot.jobs_of(load_job_id):
                before, device = self._dimmed.get(job_id), None
                if cause >= 0:
                    device = snapshot.tree.ratings[cause].device.name
                elif cause == NO_CAUSE and before:  # On its way back up, it is still below its cap for the old reason.
                    device = before.device
                since = before.since if before else now
                yield DimmedJobRow(job_id, gpus, cap_w, limit_w, device, since, snapshot.is_dry_run)


def _highest(tree: TreeArrays, by_rating: Array) -> Array:
    """For each device, the row of its rating with the highest value."""
    return np.lexsort((-by_rating, tree.device_of_rating)).take(tree.first_rating)


def _devices(snapshot: Snapshot) -> list[DeviceRow]:
    """The fullest device comes first."""
    tree, reading, budget_w = snapshot.tree, snapshot.reading, snapshot.ratings.budget_w
    # A phase that a working meter does not report is estimated, and can dim jobs all the same. So it is shown too.
    is_shown = ~np.isnan(reading.shown_w)[tree.first_rating][tree.device_of_rating]
    draw_w = np.where(is_shown, reading.latest_w, np.nan)
    load = draw_w / budget_w
    fullest, watts = _highest(tree, load), _highest(tree, np.where(tree.is_phase, np.nan, draw_w))
    is_plain = ~tree.is_phase & ~tree.assumes_lost_feed
    columns = (
        budget_w[watts].round().tolist(),
        draw_w[watts].round().tolist(),
        load[fullest].round(3).tolist(),
        [None if is_plain[row] else tree.ratings[row].name for row in fullest.tolist()],
        reading.is_estimate[fullest].tolist(),
        snapshot.demand.mean_limit_w(len(load))[watts].round().tolist(),
    )
    lines = list(map(DeviceRow, tree.devices, *columns))
    return [lines[device] for device in np.argsort(-load[fullest], kind="stable").tolist()]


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


# Decisions come faster while a device is hot. Keeping one for each slot weighs all parts of the minute alike.
_SLOTS = 20


class MinuteSummarizer:
    """Summarizes each minute of every rating's draw, budget and caps, for the history."""

    def __init__(self) -> None:
        self._ratings: list[Rating] = []
        self._names = b""
        self._minute = -1
        self._slots: dict[int, Array] = {}
        self._peak_w = self._is_estimate = self._limits_w = np.zeros(0)

    def note(self, devices: DeviceEstimator, now: float, snapshot: Snapshot | None = None) -> list[PowerMinute]:
        """Add a decision. Return any minute that has ended, and for a new set of ratings the one that has begun."""
        reading = devices.reading
        if reading is None or not devices.ratings:
            return []
        minute, second = divmod(math.floor(now), 60)
        names = self._names if devices.ratings is self._ratings else pack_names([r.name for r in devices.ratings])
        done, is_first = [], names != self._names
        if is_first or minute != self._minute:
            done = [self._summary()] if self._slots else []
            self._names, self._minute, self._slots = names, minute, {}
            self._peak_w, self._is_estimate = np.full(len(devices.ratings), math.nan), np.zeros(len(devices.ratings))
            self._limits_w = np.full((len(MinuteLimits._fields), len(devices.ratings)), math.nan)
        self._ratings = devices.ratings
        draw_w = reading.shown_w
        self._slots.setdefault(second * _SLOTS // 60, draw_w)
        self._peak_w = np.fmax(self._peak_w, draw_w)
        self._is_estimate = np.maximum(self._is_estimate, reading.is_estimate)
        if snapshot:
            limits = MinuteLimits(snapshot.ratings.budget_w, snapshot.demand.mean_limit_w(len(devices.ratings)))
            self._limits_w = np.fmin(self._limits_w, limits)
        return [*done, self._summary()] if is_first else done

    def _summary(self) -> PowerMinute:
        p70_w = np.fmin(percentiles(np.array(list(self._slots.values())).T, [70])[:, 0], self._peak_w)
        figures = pack_draws(MinuteDraws(p70_w, self._peak_w, self._is_estimate > 0))
        limits = pack_limits(MinuteLimits(*self._limits_w))
        return PowerMinute(minute=self._minute, names=self._names, figures=figures, limits=limits)
