"""From scores to site factors. No I/O."""

from typing import NamedTuple

import numpy as np

from slurm_power.prioritizer.queue import Floats

# Slurm logs every update, and finer steps would only reorder jobs that are about alike.
_STEPS = 250
_MARK = 7
_MARKED_FROM = 1000


class Scale(NamedTuple):
    """Maps scores from 0 to 1 onto site factors up to `strength`."""

    strength: int

    @property
    def is_marked(self) -> bool:
        """Whether all its factors end in 7, which tells one that the filter gave from one that an admin typed."""
        return self.strength >= _MARKED_FROM

    @property
    def step(self) -> int:
        grain = 10 if self.is_marked else 1
        return grain * max(1, self.strength // (grain * _STEPS))

    def factors(self, scores: Floats) -> list[int]:
        least = _MARK if self.is_marked else 1
        steps = np.floor(scores * ((self.strength - least) // self.step)).astype(np.int64)
        factors: list[int] = (least + self.step * steps).tolist()
        return factors

    def marked_factors(self) -> range:
        return range(_MARK, self.strength + 1, self.step) if self.is_marked else range(0)
