"""A calibration's correction of what a device is estimated to draw, from its GPUs and declared overhead. No I/O.

It is laid on the part that is not a GPU, so that the GPUs' limits and readings stay in their own watts.
"""

from typing import NamedTuple

import numpy as np

from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array


class Declared(NamedTuple):
    """By rating, the declared load that is not a GPU, and what it takes to correct it."""

    watts: Array
    factor: Array
    exempt_w: Array  # the part of `watts` that is not corrected
    unknown_w: Array  # GPUs with no reading

    def beside(self, known_w: Array) -> Array:
        """While the GPUs report this much."""
        nodes_w = np.maximum(0, known_w) + self.watts - self.exempt_w + self.unknown_w * (self.factor > 1)
        return self._corrected_w(nodes_w)

    def when_full(self, usable_w: Array) -> Array:
        """While the device is at its limit. Caps are set from this, so they do not follow the load's own swings."""
        return self._corrected_w(
            np.maximum(0, usable_w - self.exempt_w - self.unknown_w * (self.factor < 1)) / self.factor
        )

    def _corrected_w(self, nodes_w: Array) -> Array:
        # GPUs never count for less than they report.
        corrected_w: Array = np.maximum(0, self.watts + (self.factor - 1) * nodes_w)
        return corrected_w


class Correction:
    def __init__(self, grid: TreeArrays) -> None:
        self._factor = np.array([grid.corrections[rating.device.name] for rating in grid.ratings], float)
        self._other_load_w = grid.other_load_w

    def of(self, declared_w: Array, working_w: Array, unknown_w: Array) -> Declared:
        # A node that is silent earns nothing. With one about, only nodes that are seen at work do.
        exempt_w = np.where((unknown_w > 0) & (self._factor < 1), declared_w - working_w, self._other_load_w)
        return Declared(declared_w, self._factor, exempt_w, unknown_w)
