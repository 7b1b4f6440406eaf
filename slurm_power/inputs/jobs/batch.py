"""What every layout's reader hands on: some hundreds of rows, by column, not yet judged."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_power.inputs.jobs.trace import Floats, Ints
from slurm_power.text import printable, quoted

Mask = NDArray[np.bool_]
Measure = Literal["submit", "eligible", "start", "end", "run", "limit", "gpus", "nodes"]
Label = Literal["user", "name", "array", "id", "het", "job", "cluster", "account", "state", "nodes", "failed_node"]

BATCH_ROWS = 512  # few enough lists to stay under the garbage collector's threshold, which saves a third of the time
MISSING = math.nan
UNREADABLE = -math.inf  # below every range, so that one test finds it and a negative number alike


class Numbers(NamedTuple):
    """A column in seconds or as a count, with what was typed, for messages."""

    heading: str
    values: Floats
    texts: Sequence[object]

    def shown(self, row: int) -> str:
        return f"{printable(self.heading, 60)} {quoted(str(self.texts[row]))}"


class Stray(NamedTuple):
    """A row that does not even divide into the columns."""

    place: int
    reason: str
    text: str
    step: str | None  # what to do about it; None if nothing is wrong


@dataclass(kw_only=True)
class Batch:
    places: Ints  # lines, or positions in a list
    numbers: dict[Measure, Numbers]
    labels: dict[Label, Sequence[str]]  # empty texts stand for none
    pools: list[Sequence[str]]  # each column that names one
    unstarted: Mask
    unfinished: Mask
    strays: list[Stray] = field(default_factory=list)

    def values(self, measure: Measure) -> Floats:
        return self.numbers[measure].values if measure in self.numbers else np.full(len(self.places), MISSING)


def each(texts: Sequence[str], read: Callable[[str], float]) -> Floats:
    """Most columns repeat a few texts, so each is read once."""
    values = {text: read(text) for text in dict.fromkeys(texts)}
    return np.fromiter(map(values.__getitem__, texts), np.float64, len(texts))


def where(texts: Sequence[str], test: Callable[[str], bool]) -> Mask:
    return each(texts, test).astype(np.bool_)
