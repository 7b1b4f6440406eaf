"""Tables that keep each column in a numpy array, since one decision may cover 83,000 GPUs."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def column(blank: float) -> Array:
    """Declare a column of a `Table`, and the value of its empty rows. Anything but a bool is stored as a float."""
    return np.array(blank, bool if isinstance(blank, bool) else float)


class Table:
    """A subclass declares its columns as class attributes, with `column`. Those that are not given start blank."""

    blanks: ClassVar[dict[str, Array]]

    def __init_subclass__(cls) -> None:
        cls.blanks = {name: value for name, value in vars(cls).items() if isinstance(value, np.ndarray)}

    def __init__(self, shape: int | tuple[int, int], **columns: Array) -> None:
        for name, blank in self.blanks.items():
            setattr(self, name, columns[name] if name in columns else np.full(shape, blank))

    def clear(self, rows: Any) -> None:
        for name, blank in self.blanks.items():
            getattr(self, name)[rows] = blank

    def copy_rows(self, rows: Any, source: Self, source_rows: Any) -> None:
        for name in self.blanks:
            getattr(self, name)[rows] = getattr(source, name)[source_rows]

    def update(self, source: Self, where: Array) -> None:
        for name in self.blanks:
            np.copyto(getattr(self, name), getattr(source, name), where=where)

    def map(self, function: Callable[..., Array], *others: Self) -> Self:
        """Return a table of `function` applied to each column, and to the same column of the other tables."""
        result = copy.copy(self)
        for name in self.blanks:
            setattr(result, name, function(*(getattr(table, name) for table in (self, *others))))
        return result


def column_median(samples: Array) -> Array:
    """The upper median of each column's finite values, or NaN. It is several times faster than `np.nanmedian`."""
    count = np.isfinite(samples).sum(axis=0)
    median: Array = np.sort(samples, axis=0)[count // 2, np.arange(len(count))]  # NaN sorts last.
    return median
