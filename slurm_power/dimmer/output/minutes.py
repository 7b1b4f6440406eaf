"""Summarizes each minute of every rating's draw, budget and caps, for the history. No I/O."""

import math

import numpy as np

from slurm_power.config.tree import Rating
from slurm_power.dimmer.arrays import Array
from slurm_power.dimmer.estimate.meter_state import DeviceEstimator
from slurm_power.dimmer.model import Snapshot
from slurm_power.history.power_packing import MinuteDraws, MinuteLimits, pack_draws, pack_limits, pack_names
from slurm_power.history.records import PowerMinute
from slurm_power.percentiles import percentiles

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
