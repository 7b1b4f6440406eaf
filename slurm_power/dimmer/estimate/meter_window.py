"""Stores the meters' recent readings by rating, and notices a meter that is frozen. No I/O."""

import math
from collections import deque
from collections.abc import Mapping
from operator import itemgetter
from typing import Self

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.config.tree import Rating
from slurm_power.dimmer.estimate.tree_arrays import RatingTable, TreeArrays, TreeChange
from slurm_power.dimmer.model import Telemetry
from slurm_power.dimmer.tables import Array, column
from slurm_power.meters.reading import MeterReading

# A meter whose value stays exactly the same while its GPUs move by this share of its budget is frozen.
_MISSED_CHANGE = 0.05
# A reading this many times what the device could draw is a fault of the meter, such as a register full of ones.
_IMPOSSIBLE = 2
_WATTS = itemgetter(1)


def _watts(rating: Rating, reading: MeterReading) -> float:
    """NaN if the reading says nothing about this rating. One phase may carry nothing, but a whole device never does."""
    if rating.line is not None:
        return reading.amps[rating.line] * rating.w_per_amp if reading.amps else math.nan
    watts = sum(reading.amps or ()) * rating.w_per_amp if reading.watts is None else reading.watts
    return watts or math.nan


class MeterWindows(RatingTable):
    is_frozen = column(False)
    _value_w = column(0)  # the meter's latest
    _changed_s = column(0)  # when that last changed
    _gpus_then_w = column(0)  # what the GPUs drew at that time
    _unknown_w = column(0)
    _agreed_s = column(0)  # when the GPUs last drew about the same as then

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        full_draw_w = tree.overhead_w + tree.total(tree.gpus * tree.gpu_max_w)
        self._impossible_w = _IMPOSSIBLE * np.maximum(tree.full_budget_w, full_draw_w)
        self._metered = {device: rows for device, rows in tree.rating_rows.items() if tree.has_meter[rows[0]]}
        self._newest: dict[str, MeterReading] = {}  # by device
        # By row, the time and the watts of each reading.
        self._windows: dict[int, deque[tuple[float, float]]] = {
            row: deque(maxlen=256) for row in np.flatnonzero(tree.has_meter).tolist()
        }

    def inherit(self, old: Self, change: TreeChange) -> None:
        super().inherit(old, change)
        self._newest = old._newest
        for row, old_row in zip(change.rows, change.old_rows, strict=True):
            if row in self._windows and not change.has_other_meter[row]:
                self._windows[row] = old._windows[old_row]

    def take(self, readings: Mapping[str, MeterReading], budget_w: Array) -> bool:
        """Store the readings that are new. Return whether one of them is over its budget."""
        tree, is_over = self._tree, False
        for device, reading in readings.items():
            if self._newest.get(device) == reading or device not in self._metered:
                continue
            self._newest[device] = reading
            for row in self._metered[device]:
                rating = tree.ratings[row]
                if 0 <= (watts := _watts(rating, reading)) < self._impossible_w[row]:
                    if rating.device.meter_sums_nodes:
                        watts = watts * tree.correction.item(row) + tree.other_load_w.item(row)
                    self._windows[row].append((reading.taken_s, watts))
                    is_over |= watts > budget_w[row] and not self.is_frozen[row]
        return is_over

    def read(self, since_s: float) -> tuple[Array, Array]:
        """The average and the latest of the readings since then, with NaN where there are none."""
        average_w, latest_w = np.full((2, len(self._tree.ratings)), math.nan)
        for row, window in self._windows.items():
            while window and window[0][0] < since_s:
                window.popleft()
            if window:
                average_w[row], latest_w[row] = sum(map(_WATTS, window)) / len(window), window[-1][1]
        return average_w, latest_w

    def detect_frozen(self, latest_w: Array, telemetry: Telemetry, settings: Dimmer, now_s: float) -> None:
        has_changed = ~np.isnan(latest_w) & (latest_w != self._value_w)
        self._value_w[has_changed], self._changed_s[has_changed] = latest_w[has_changed], now_s
        # The agents may report a step after the meter has. A node that comes or goes changes our sum alone.
        is_catching_up = now_s - self._changed_s <= max(settings.window_s, 2 * settings.interval_s)
        np.copyto(self._gpus_then_w, telemetry.known_w, where=is_catching_up | (telemetry.unknown_w != self._unknown_w))
        self._unknown_w[:] = telemetry.unknown_w
        agrees = np.abs(telemetry.known_w - self._gpus_then_w) < _MISSED_CHANGE * self._tree.full_budget_w
        self._agreed_s[agrees | np.isnan(latest_w)] = now_s
        self.is_frozen = (self.is_frozen | (now_s - self._agreed_s > settings.window_s)) & ~has_changed

    def frozen_w(self) -> dict[str, float]:
        """By rating, the value at which its meter is frozen."""
        return self._by_name(self._value_w, self.is_frozen)

    def restore(self, frozen_w: Mapping[str, float]) -> None:
        """To a new dimmerd, a value that froze at a high load would look like overhead."""
        for row, watts in self._metered_rows(frozen_w):
            self._value_w[row], self.is_frozen[row] = watts, True
