"""Stores the meters' recent readings, and the highest and lowest overhead that each has shown. No I/O."""

import math
from collections import deque
from collections.abc import Mapping
from operator import itemgetter
from typing import Self

import numpy as np
from msgspec import Struct

from slurm_power.config.tree import Rating
from slurm_power.dimmer.arrays import Array, RatingTable, TreeArrays, TreeChange, column
from slurm_power.dimmer.estimate.meter_gain import Plateau
from slurm_power.dimmer.model import Telemetry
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
        self._windows = {row: deque[tuple[float, float]](maxlen=256) for row in np.flatnonzero(tree.has_meter).tolist()}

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

    def read(self, telemetry: Telemetry) -> tuple[Array, Array]:
        """The average and the latest reading of the window, with NaN where there is none. It updates `is_frozen`."""
        settings, now_s = telemetry.settings, telemetry.now_s
        average_w, latest_w = np.full((2, len(self._tree.ratings)), math.nan)
        for row, window in self._windows.items():
            while window and window[0][0] < now_s - settings.window_s:
                window.popleft()
            if window:
                average_w[row], latest_w[row] = sum(map(_WATTS, window)) / len(window), window[-1][1]

        has_changed = ~np.isnan(latest_w) & (latest_w != self._value_w)
        self._value_w[has_changed], self._changed_s[has_changed] = latest_w[has_changed], now_s
        # The agents may report a step after the meter has. A node that comes or goes changes our sum alone.
        is_catching_up = now_s - self._changed_s <= max(settings.window_s, 2 * settings.interval_s)
        np.copyto(self._gpus_then_w, telemetry.known_w, where=is_catching_up | (telemetry.unknown_w != self._unknown_w))
        self._unknown_w[:] = telemetry.unknown_w
        agrees = np.abs(telemetry.known_w - self._gpus_then_w) < _MISSED_CHANGE * self._tree.full_budget_w
        self._agreed_s[agrees | np.isnan(latest_w)] = now_s
        self.is_frozen = (self.is_frozen | (now_s - self._agreed_s > settings.window_s)) & ~has_changed
        return average_w, latest_w

    def frozen_w(self) -> dict[str, float]:
        """By rating, the value at which its meter is frozen."""
        return self._by_name(self._value_w, self.is_frozen)

    def restore(self, frozen_w: Mapping[str, float]) -> None:
        """To a new dimmerd, a value that froze at a high load would look like overhead."""
        for row, watts in self._metered_rows(frozen_w):
            self._value_w[row], self.is_frozen[row] = watts, True


# These are shares of the load.
_LEAST_UNLISTED = 0.01  # Less than this may be a meter's noise.
_SAME_LEVEL = 0.025
_LASTING_S = 45.0  # While the GPUs swing, a meter that is late or stuck shows too much for a while.


class SavedLevels(Struct, frozen=True, omit_defaults=True):
    highest_w: int | None = None
    lowest_w: int | None = None
    fell_from_w: int | None = None


class MeterLevels(RatingTable):
    """The levels against which a fall is judged. Each is as it would be with every node powered up, or NaN."""

    _highest_w = column(math.nan)  # only if it is above the declared overhead
    _lowest_w = column(math.nan)
    _fell_from_w = column(math.nan)  # the level before a sudden fall from which it has not come back

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        # Since when the meter has shown unlisted load without a break, and its lowest level in that time.
        self._high_since_s, self._lasting_w = np.full((2, len(tree.ratings)), math.nan)
        # When it fell, for as long as that may be a node that has lost its power and whose last report still counts.
        self.fell_s = np.full(len(tree.ratings), math.nan)
        # A rating that assumes a lost feed can pass no test, so it goes by the plain rating of the same meter.
        plain = {(r.device.name, r.line): row for row, r in enumerate(tree.ratings) if not r.without}
        self._plain_row = np.array([plain.get((r.device.name, r.line), row) for row, r in enumerate(tree.ratings)], int)

    def inherit(self, old: Self, change: TreeChange) -> None:
        super().inherit(old, change)
        # A node that was listed under the wrong device showed as overhead there.
        self.clear(change.has_other_nodes | ~self._tree.has_meter)

    @property
    def unlisted_w(self) -> Array:
        """The most that the meter has shown beyond the declared overhead, unless a test has since shown it gone."""
        tree = self._tree
        can_be_tested = tree.has_enforced & ~tree.assumes_lost_feed
        unlisted_w: Array = np.fmax(0, self._highest_w - tree.overhead_w) * can_be_tested
        return unlisted_w.take(self._plain_row)

    @property
    def has_fallen(self) -> Array:
        """Whether it dropped by itself to less than was declared and than it had ever shown, and is still there.

        No test clears this, since a meter that has lost one of its circuits follows the GPUs on the others exactly.
        """
        has_fallen: Array = np.isfinite(self._fell_from_w)
        return has_fallen

    def update_highest(self, telemetry: Telemetry, metered_w: Array, proven_w: Array) -> None:
        """Take the overhead that the meter shows, and the most that it can be by its proof. Either may be NaN."""
        asleep_w, now_s = self._tree.overhead_w - telemetry.declared_w, telemetry.now_s
        np.copyto(self._highest_w, proven_w + asleep_w, where=proven_w + asleep_w < self._highest_w)
        # A meter that reads far too high for a while must not hold jobs down for good. Caps fit a real load in.
        is_plausible = metered_w + telemetry.known_w <= self._tree.full_budget_w
        is_high = (metered_w - telemetry.declared_w > _LEAST_UNLISTED * telemetry.load_w) & is_plausible
        np.fmin(self._lasting_w, metered_w + asleep_w, out=self._lasting_w)
        has_lasted = is_high & (now_s - self._high_since_s > _LASTING_S)
        np.fmax(self._highest_w, self._lasting_w, out=self._highest_w, where=has_lasted)
        restarts = has_lasted | ~is_high | np.isnan(self._high_since_s)
        self._high_since_s[restarts], self._lasting_w[restarts] = now_s, math.nan
        self._highest_w[self._highest_w <= self._tree.overhead_w] = math.nan

    def update_lowest(self, telemetry: Telemetry, plateau: Plateau, fall_w: Array) -> None:
        """`fall_w` is how far the reading has just dropped while the GPUs did not."""
        declared_w, margin_w, now_s = self._tree.overhead_w, _SAME_LEVEL * telemetry.load_w, telemetry.now_s
        level_w = np.where(plateau.exists, plateau.overhead_w + declared_w - telemetry.declared_w, math.nan)
        is_new_low = (fall_w > 0) & (level_w < np.fmin(declared_w, self._lowest_w) - margin_w)
        falls = is_new_low & ~self.has_fallen
        np.copyto(self._fell_from_w, level_w + fall_w, where=falls)
        self.fell_s[falls] = now_s
        has_silent_nodes = telemetry.unknown_w > 2 * margin_w  # more than a plateau allows
        self._fell_from_w[np.isfinite(self.fell_s) & has_silent_nodes] = math.nan
        self.fell_s[now_s - self.fell_s >= telemetry.settings.lease_s] = math.nan
        self._fell_from_w[level_w > np.minimum(declared_w, self._fell_from_w) - margin_w] = math.nan
        # What resting nodes draw says nothing about how little they can draw while they work.
        is_sound = ~self.has_fallen & ~has_silent_nodes
        np.fmin(self._lowest_w, level_w + plateau.resting_w, out=self._lowest_w, where=is_sound)

    def saved(self) -> dict[str, SavedLevels]:
        levels_w = np.column_stack([self._highest_w, self._lowest_w, self._fell_from_w]).tolist()
        return {
            rating.name: SavedLevels(*(None if math.isnan(watts) else round(watts) for watts in row))
            for rating, row in zip(self._tree.ratings, levels_w, strict=True)
            if rating.device.meter
        }

    def restore(self, saved: Mapping[str, SavedLevels]) -> None:
        for row, levels in self._metered_rows(saved):
            # numpy stores None as NaN.
            self._highest_w[row], self._lowest_w[row] = levels.highest_w, levels.lowest_w
            self._fell_from_w[row] = levels.fell_from_w
