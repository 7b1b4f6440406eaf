"""Reports a decision after its leases have gone out: for `status`, as metrics, and as minutes of history. No I/O."""

from collections.abc import Iterator, Mapping

import numpy as np

from slurm_power.dimmer.arrays import Array, TreeArrays
from slurm_power.dimmer.controller import Controller, Decision
from slurm_power.dimmer.model import NO_CAUSE, Plan, Snapshot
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
