"""Tables with a numpy array for each column, since a decision may cover 83,000 GPUs; and the power tree as arrays."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from slurm_power.config.schema import Config
from slurm_power.config.tree import device_corrections
from slurm_power.dimmer.curve_tables import MarginalThroughput, Slopes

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


_Value = TypeVar("_Value")


class TreeArrays:
    def __init__(self, config: Config) -> None:
        tree = config.tree
        self.marginal_throughput, self.slopes = MarginalThroughput(config.dimmer.curve), Slopes(config.dimmer.curve)

        # A row for each node.
        self.nodes = list(tree.feeds)
        self.node_rows = {name: row for row, name in enumerate(self.nodes)}
        hardware, safe_caps_w = [tree.hardware[name] for name in self.nodes], config.safe_caps_w()
        self.gpus = np.array([kind.gpus for kind in hardware], int)
        self.gpu_max_w = np.array([kind.gpu_max for kind in hardware], float)
        self.node_overhead_w = np.array([kind.overhead for kind in hardware], float)
        self.full_safe_w = np.array([safe_caps_w[name] for name in self.nodes], float)  # with no curtailment
        self.is_enforced = np.array([config.mode_of("dimmer", name) == "enforce" for name in self.nodes], bool)

        # A row for each link, which joins a node to a rating above it. They are in the order of the nodes.
        self.ratings = ratings = tree.ratings
        links = sorted(
            (self.node_rows[name], row, share, rating.moved.get(name, 0))
            for row, rating in enumerate(ratings)
            for name, share in rating.shares.items()
        )
        link_node, link_rating, self.link_share, self._link_moved = np.array(links).reshape(-1, 4).T.copy()
        self.link_node, self.link_rating = link_node.astype(int), link_rating.astype(int)
        self._link_counts = np.bincount(self.link_node, minlength=len(self.nodes))
        self._first_links = np.cumsum(self._link_counts) - self._link_counts

        # A row for each rating.
        corrections = device_corrections(tree)
        self.correction = np.array([corrections[rating.device.name] for rating in ratings], float)
        self.full_budget_w = np.array([rating.budget_w({}) for rating in ratings], float)  # with no curtailment
        self.overhead_w = np.array([rating.overhead_w for rating in ratings], float)
        self.other_load_w = self.overhead_w - self.total(self.node_overhead_w)
        self.has_enforced = self.total(self.is_enforced) > 0
        self.has_meter = np.array([bool(rating.device.meter) for rating in ratings], bool)
        self.is_phase = np.array([rating.line is not None for rating in ratings], bool)
        self.assumes_lost_feed = np.array([bool(rating.without) for rating in ratings], bool)

        # A row for each device. A device's ratings are next to each other, and the first is for its watts.
        self.devices = list(tree.devices)
        self.rating_rows: dict[str, list[int]] = {name: [] for name in self.devices}
        for row, rating in enumerate(ratings):
            self.rating_rows[rating.device.name].append(row)
        self.first_rating = np.array([rows[0] for rows in self.rating_rows.values()], int)
        self.device_of_rating = np.repeat(np.arange(len(self.devices)), np.diff(self.first_rating, append=len(ratings)))

    def budgets_w(self, curtailed_w: Mapping[str, float]) -> Array:
        """Each rating's budget, given those of the curtailed devices."""
        budgets_w = self.full_budget_w.copy()
        for device in curtailed_w:
            for row in self.rating_rows[device]:
                budgets_w[row] = self.ratings[row].budget_w(curtailed_w)
        return budgets_w

    def total(self, by_node: Array) -> Array:
        """Each rating's sum over its nodes."""
        return np.bincount(self.link_rating, self.link_share * by_node[self.link_node], len(self.ratings)).astype(float)

    def moved(self, by_node: Array) -> Array:
        """The part of each rating's sum that is on another feed for as long as that feed is up."""
        moved = self._link_moved * by_node[self.link_node]
        return np.bincount(self.link_rating, moved, len(self.ratings)).astype(float)

    def links_of(self, nodes: Array) -> tuple[Array, Array]:
        """For each link of each of `nodes`: the node's position in `nodes`, and the link's row."""
        counts = self._link_counts[nodes]
        positions = np.repeat(np.arange(len(nodes)), counts)
        offsets = self._first_links[nodes] - (np.cumsum(counts) - counts)
        return positions, np.arange(len(positions)) + offsets[positions]


class TreeChange:
    """How the ratings after a reload relate to those before it. A rating is recognized by its name."""

    def __init__(self, old: TreeArrays, new: TreeArrays) -> None:
        old_rows = {rating.name: row for row, rating in enumerate(old.ratings)}
        # The ratings that are in both trees.
        self.rows = [row for row, rating in enumerate(new.ratings) if rating.name in old_rows]
        self.old_rows = [old_rows[new.ratings[row].name] for row in self.rows]
        # A row for each of the new tree's ratings.
        self.has_other_nodes, self.has_other_meter = np.ones((2, len(new.ratings)), bool)
        for row, old_row in zip(self.rows, self.old_rows, strict=True):
            before, after = old.ratings[old_row], new.ratings[row]
            self.has_other_nodes[row] = before.shares != after.shares
            self.has_other_meter[row] = before.device.meter != after.device.meter


class RatingTable(Table):
    """State with a row for each rating. Its columns and the tables in it outlast a reload; the rest starts afresh."""

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(len(tree.ratings))
        self._tree = tree

    def inherit(self, old: Self, change: TreeChange) -> None:
        self.copy_rows(change.rows, old, change.old_rows)
        for name, part in vars(self).items():
            if isinstance(part, RatingTable):
                part.inherit(getattr(old, name), change)
            elif isinstance(part, Table):
                part.copy_rows(change.rows, getattr(old, name), change.old_rows)

    def _by_name(self, values: Array, chosen: Array) -> dict[str, float]:
        """The chosen rows' values, by the ratings' names, as they are saved."""
        return {self._tree.ratings[row].name: values.item(row) for row in np.flatnonzero(chosen).tolist()}

    def _metered_rows(self, by_name: Mapping[str, _Value]) -> list[tuple[int, _Value]]:
        """The row for each saved value whose rating still exists and has a meter."""
        ratings = enumerate(self._tree.ratings)
        return [(row, by_name[r.name]) for row, r in ratings if r.device.meter and r.name in by_name]
