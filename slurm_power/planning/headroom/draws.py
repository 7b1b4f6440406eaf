"""What each rating of the power tree drew, minute by minute."""

from dataclasses import dataclass

import numpy as np

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.series import Array

MAX_FIGURES = 140_000_000  # ratings times minutes, at 8 bytes each


@dataclass(frozen=True, eq=False)
class Draws:
    """A row for each of the tree's ratings and a column for each minute, with NaN where nothing is known."""

    source: str
    times_s: Array
    p70_w: Array
    peak_w: Array
    estimated: Array  # by rating, its minutes that no meter of its own vouches for
    notes: list[str]

    @classmethod
    def blank(cls, source: str, ratings: int, minutes: int) -> "Draws":
        if ratings * minutes > MAX_FIGURES:
            days = MAX_FIGURES / ratings / 1440
            raise SlurmPowerError(f"with {ratings:,} ratings, at most {days:.1f} days fit in memory; give a later -S")
        p70_w, peak_w = np.full((2, ratings, minutes), np.nan, np.float32)
        return cls(source, np.zeros(minutes), p70_w, peak_w, np.zeros(ratings, int), [])
