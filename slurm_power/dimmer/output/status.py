"""Sums up a decision for `slurm-power status`, after its leases have gone out. No I/O."""

from collections.abc import Mapping, Sequence

import numpy as np

from slurm_power.config.tree import Rating
from slurm_power.dimmer.controller import Controller, Outcome, Scene
from slurm_power.dimmer.model import NO_CAUSE, Array, Snapshot
from slurm_power.wire.status import CurtailmentLine, DeviceLine, DimmedLine, PowerStatus, cut_to_fit


def _highest(values: Array, device: Array, firsts: Array) -> Array:
    """Of each device's ratings, the position of the one with the highest value."""
    return np.lexsort((-values, device))[firsts]


class Bulletins:
    def __init__(self, host: str) -> None:
        self._host = host
        self._ratings: Sequence[Rating] | None = None
        self._dimmed: dict[int, DimmedLine] = {}

    def write(self, controller: Controller, outcome: Outcome, errors: Mapping[str, str], now: float) -> PowerStatus:
        self._follow(controller.devices.ratings)
        self._dimmed = {line.job_id: line for scene in outcome.scenes for line in self._jobs(scene, now)}
        reading = controller.devices.reading
        troubles = reading.troubles if reading else {}
        lost = {d: errors.get(d) or troubles.get(d) or "it reads again, on probation" for d in controller.lost_meters}
        bulletin = PowerStatus(
            host=self._host,
            is_standby=bool(controller.is_standby),
            devices=self._devices(outcome.snapshot),
            dimmed=sorted(self._dimmed.values(), key=lambda job: job.gpus * (job.limit_w - job.cap_w)),
            short=sorted(controller.short_devices),
            lost_meters=list(lost.items()),
            held=list(outcome.held),
            curtailments=[
                CurtailmentLine(
                    order.device,
                    order.to_w,
                    order.starts_at,
                    order.ends_at,
                    order.set_by,
                    order.device not in controller.config.tree.devices,
                )
                for order in controller.orders.curtailments
            ],
        )
        return cut_to_fit(bulletin)

    def _follow(self, ratings: Sequence[Rating]) -> None:
        if ratings is not self._ratings:
            self._ratings = ratings
            self._names = np.array([rating.device.name for rating in ratings], object)
            self._titles = np.array([None if r.name == r.device.name else r.name for r in ratings], object)
            self._is_power = np.array([rating.line is None for rating in ratings], bool)
            numbers = {name: number for number, name in enumerate(dict.fromkeys(self._names))}
            self._device = np.array([numbers[name] for name in self._names], int)
            self._firsts = np.unique(self._device, return_index=True)[1]

    def _devices(self, snapshot: Snapshot) -> list[DeviceLine]:
        panels = snapshot.panels
        # Until a meter's first reading, dimmerd assumes the worst. That is no measurement. A phase that a working
        # meter does not report is estimated, and can dim jobs all the same.
        draw_w = np.where(np.isnan(panels.shown_w)[self._firsts[self._device]], np.nan, panels.latest_w)
        load = draw_w / panels.budget_w
        fullest = _highest(load, self._device, self._firsts)
        power = _highest(np.where(self._is_power, draw_w, np.nan), self._device, self._firsts)
        order = np.argsort(-load[fullest], kind="stable")
        fullest, power = fullest[order], power[order]
        watts = self._names[power], panels.budget_w[power].round(), draw_w[power].round()
        fill = load[fullest].round(3), self._titles[fullest], panels.is_estimate[fullest]
        cap_w = snapshot.demand.mean_limit_w(len(load))[power].round()
        return list(map(DeviceLine, *(column.tolist() for column in (*watts, *fill, cap_w))))

    def _jobs(self, scene: Scene, now: float) -> list[DimmedLine]:
        loads, plan, lines = scene.snapshot.loads, scene.plan, []
        table = np.array([loads.job_id, loads.gpus, loads.cap_w, plan.lease_w, plan.cause], int).T
        for leader, gpus, cap_w, limit_w, cause in table[scene.chosen & (plan.lease_w < loads.cap_w)].tolist():
            for job_id in scene.members.get(leader) or [leader]:
                before = self._dimmed.get(job_id)
                # A job that is on its way back up is still below its cap for the old reason.
                device = self._names[cause] if cause >= 0 else before.device if before and cause == NO_CAUSE else None
                since = before.since if before else now
                lines.append(DimmedLine(job_id, gpus, cap_w, limit_w, device, since, scene.is_pretending))
        return lines
