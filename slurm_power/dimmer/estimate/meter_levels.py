"""The levels of overhead that each meter has shown, against which a later fall is judged. No I/O."""

import math
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from slurm_power.dimmer.estimate.plateaus import Plateau
from slurm_power.dimmer.estimate.telemetry import Telemetry
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array

# These are shares of the load.
_LEAST_UNLISTED = 0.01  # Less than this may be a meter's noise.
_SAME_LEVEL = 0.025
_LASTING_S = 45.0  # While the GPUs swing, a meter that is late or stuck shows too much for a while.


class SavedLevels(Struct, frozen=True, omit_defaults=True):
    highest_w: int | None = None
    lowest_w: int | None = None
    fell_from_w: int | None = None


class MeterLevels:
    """Each level is kept as it would be with every node powered up, and is NaN where there is none."""

    def __init__(self, grid: TreeArrays, old: "MeterLevels | None" = None) -> None:
        self._grid = grid
        self._state: Array = np.full((3, len(grid.ratings)), math.nan)
        if old:
            self._state = grid.carried(old._grid, old._state, math.nan)
            # A node that was listed under the wrong device showed as overhead there.
            self._state[:, grid.has_other_nodes(old._grid)] = math.nan
        self._state[:, [not rating.device.meter for rating in grid.ratings]] = math.nan
        self._highest_w, self._lowest_w, self._fell_from_w = self._state
        self._rated_w = grid.budgets_w({})
        # Since when it has shown unlisted load in this spell, and the least level that it has shown in that time.
        self._since_s, self._lasting_w = np.full((2, len(grid.ratings)), math.nan)
        self._fell_s = np.full(len(grid.ratings), math.nan)  # of a fall that is still new
        # A rating that allows for a lost feed can pass no test, so it goes by the plain one of the same meter.
        plain = {(r.device.name, r.line): panel for panel, r in enumerate(grid.ratings) if not r.without}
        self._plain = np.array([plain.get((r.device.name, r.line), p) for p, r in enumerate(grid.ratings)], int)
        self._can_be_tested = grid.has_enforced & np.array([not rating.without for rating in grid.ratings], bool)

    @property
    def unlisted_w(self) -> Array:
        """The most that it has shown beyond what the config declares, and that no test has since shown to be gone."""
        unlisted_w: Array = np.fmax(0, self._highest_w - self._grid.overhead_w) * self._can_be_tested
        return unlisted_w.take(self._plain)

    @property
    def has_fallen(self) -> Array:
        """Whether it dropped by itself to less than was declared and than it had ever shown, and is still there.

        No test clears it, since a meter that has lost one of its circuits follows the GPUs on the others exactly.
        """
        has_fallen: Array = np.isfinite(self._fell_from_w)
        return has_fallen

    @property
    def is_fall_new(self) -> Array:
        """A node that has lost its power looks the same, until its last report is too old to count."""
        is_new: Array = np.isfinite(self._fell_s)
        return is_new

    def follow_highest(self, seen: Telemetry, shown_w: Array, proven_w: Array, now_s: float) -> None:
        """`proven_w` is the most that the overhead can be by the meter's proof. Either may be NaN."""
        asleep_w, load_w = self._grid.overhead_w - seen.declared_w, seen.known_w + seen.declared_w
        np.copyto(self._highest_w, proven_w + asleep_w, where=proven_w + asleep_w < self._highest_w)
        # A meter that reads far too high for a while must not hold jobs down for good. Caps fit a real load in.
        shows_more = (shown_w - seen.declared_w > _LEAST_UNLISTED * load_w) & (shown_w + seen.known_w <= self._rated_w)
        np.fmin(self._lasting_w, shown_w + asleep_w, out=self._lasting_w)
        has_lasted = shows_more & (now_s - self._since_s > _LASTING_S)
        np.fmax(self._highest_w, self._lasting_w, out=self._highest_w, where=has_lasted)
        begins_anew = has_lasted | ~shows_more | np.isnan(self._since_s)
        self._since_s[begins_anew], self._lasting_w[begins_anew] = now_s, math.nan
        self._highest_w[self._highest_w <= self._grid.overhead_w] = math.nan

    def follow_lowest(self, seen: Telemetry, plateau: Plateau, fall_w: Array, lease_s: float, now_s: float) -> None:
        """`fall_w` is how far the reading has just dropped while the GPUs did not."""
        declared_w, margin_w = self._grid.overhead_w, _SAME_LEVEL * (seen.known_w + seen.declared_w)
        level_w = np.where(plateau.blocks > 0, plateau.overhead_w + declared_w - seen.declared_w, math.nan)
        is_new_low = (fall_w > 0) & (level_w < np.fmin(declared_w, self._lowest_w) - margin_w)
        falls = is_new_low & ~self.has_fallen
        np.copyto(self._fell_from_w, level_w + fall_w, where=falls)
        self._fell_s[falls] = now_s
        has_silent_nodes = seen.unknown_w > 2 * margin_w  # more than a plateau allows
        self._fell_from_w[self.is_fall_new & has_silent_nodes] = math.nan
        self._fell_s[now_s - self._fell_s >= lease_s] = math.nan
        self._fell_from_w[level_w > np.minimum(declared_w, self._fell_from_w) - margin_w] = math.nan
        # What resting nodes draw says nothing of how little they can draw at work.
        is_sound = ~self.has_fallen & ~has_silent_nodes
        np.fmin(self._lowest_w, level_w + plateau.resting_w, out=self._lowest_w, where=is_sound)

    def saved(self) -> dict[str, SavedLevels]:
        return {
            rating.name: SavedLevels(*(None if math.isnan(watts) else round(watts) for watts in levels_w))
            for rating, levels_w in zip(self._grid.ratings, self._state.T.tolist(), strict=True)
            if rating.device.meter
        }

    def recall(self, saved: Mapping[str, SavedLevels]) -> None:
        for panel, rating in enumerate(self._grid.ratings):
            if rating.device.meter and (levels := saved.get(rating.name)):
                self._state[:, panel] = np.array([levels.highest_w, levels.lowest_w, levels.fell_from_w], float)
