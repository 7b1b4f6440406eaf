"""Remembers the highest and lowest overhead that each meter has shown, to judge a later fall against them. No I/O."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np
from msgspec import Struct

from slurm_power.dimmer.estimate.plateaus import Plateau
from slurm_power.dimmer.estimate.tree_arrays import RatingTable, TreeArrays, TreeChange
from slurm_power.dimmer.model import Telemetry
from slurm_power.dimmer.tables import Array, column

# These are shares of the load.
_LEAST_UNLISTED = 0.01  # Less than this may be a meter's noise.
_SAME_LEVEL = 0.025
_LASTING_S = 45.0  # While the GPUs swing, a meter that is late or stuck shows too much for a while.


class SavedLevels(Struct, frozen=True, omit_defaults=True):
    highest_w: int | None = None
    lowest_w: int | None = None
    fell_from_w: int | None = None


class MeterLevels(RatingTable):
    """Each level is stored as it would be with every node powered up, and is NaN where there is none."""

    _highest_w = column(math.nan)  # only if it is above the declared overhead
    _lowest_w = column(math.nan)
    _fell_from_w = column(math.nan)  # the level before a sudden fall from which it has not come back

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        # Since when the meter has shown unlisted load without a break, and its lowest level in that time.
        self._high_since_s, self._lasting_w = np.full((2, len(tree.ratings)), math.nan)
        self._fell_s = np.full(len(tree.ratings), math.nan)  # when it fell, while that is still recent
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

    @property
    def is_fall_recent(self) -> Array:
        """A node that has lost its power looks the same, until its last report is too old to count."""
        is_recent: Array = np.isfinite(self._fell_s)
        return is_recent

    def update_highest(self, telemetry: Telemetry, metered_w: Array, proven_w: Array, now_s: float) -> None:
        """Take the overhead that the meter shows, and the most that it can be by its proof. Either may be NaN."""
        asleep_w = self._tree.overhead_w - telemetry.declared_w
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

    def update_lowest(
        self, telemetry: Telemetry, plateau: Plateau, fall_w: Array, lease_s: float, now_s: float
    ) -> None:
        """`fall_w` is how far the reading has just dropped while the GPUs did not."""
        declared_w, margin_w = self._tree.overhead_w, _SAME_LEVEL * telemetry.load_w
        level_w = np.where(plateau.exists, plateau.overhead_w + declared_w - telemetry.declared_w, math.nan)
        is_new_low = (fall_w > 0) & (level_w < np.fmin(declared_w, self._lowest_w) - margin_w)
        falls = is_new_low & ~self.has_fallen
        np.copyto(self._fell_from_w, level_w + fall_w, where=falls)
        self._fell_s[falls] = now_s
        has_silent_nodes = telemetry.unknown_w > 2 * margin_w  # more than a plateau allows
        self._fell_from_w[self.is_fall_recent & has_silent_nodes] = math.nan
        self._fell_s[now_s - self._fell_s >= lease_s] = math.nan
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
