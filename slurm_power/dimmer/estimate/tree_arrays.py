"""The power tree as arrays. No I/O."""

from collections.abc import Mapping

import numpy as np

from slurm_power.config.corrections import device_corrections
from slurm_power.config.schema import Config
from slurm_power.dimmer.allocate.marginal_throughput import Worths
from slurm_power.dimmer.estimate.slopes import Slopes
from slurm_power.dimmer.model import Array


class TreeArrays:
    """`node`, `panel` and `share` have a row for each rating above each node, in the order of the nodes."""

    def __init__(self, config: Config) -> None:
        tree = config.tree
        self.ratings = tree.ratings
        self.corrections = device_corrections(tree)
        self.panels_of: dict[str, list[int]] = {name: [] for name in tree.devices}
        for position, rating in enumerate(self.ratings):
            self.panels_of[rating.device.name].append(position)
        self._full_w = np.array([rating.budget_w({}) for rating in self.ratings], float)
        self.nodes = list(tree.feeds)
        self.rows = {name: row for row, name in enumerate(self.nodes)}
        links = sorted(
            (self.rows[name], panel, share, rating.moved.get(name, 0))
            for panel, rating in enumerate(self.ratings)
            for name, share in rating.shares.items()
        )
        node, panel, self.share, self._moved = np.array(links).reshape(-1, 4).T.copy()
        self.node, self.panel = node.astype(int), panel.astype(int)
        self._counts = np.bincount(self.node, minlength=len(self.nodes))
        self._starts = np.cumsum(self._counts) - self._counts

        kinds = [tree.hardware[name] for name in self.nodes]
        self.gpus = np.array([kind.gpus for kind in kinds], int)
        self.gpu_max_w = np.array([kind.gpu_max for kind in kinds], float)
        self.node_overhead_w = np.array([kind.overhead for kind in kinds], float)
        self.overhead_w = np.array([rating.overhead_w for rating in self.ratings], float)
        self.other_load_w = self.overhead_w - self.total(self.node_overhead_w)
        self.full_safe_w = self.by_node(config.safe_caps_w())
        self.is_enforced = np.array([config.mode_of("dimmer", name) == "enforce" for name in self.nodes], bool)
        self.has_enforced = self.total(self.is_enforced) > 0  # by rating
        self.worths, self.slopes = Worths(config.dimmer.curve), Slopes(config.dimmer.curve)

    def by_node(self, values: Mapping[str, float]) -> Array:
        return np.array([values[name] for name in self.nodes], float)

    def budgets_w(self, curtailed_w: Mapping[str, float]) -> Array:
        budgets_w = self._full_w.copy()
        for panel in (panel for device in curtailed_w for panel in self.panels_of[device]):
            budgets_w[panel] = self.ratings[panel].budget_w(curtailed_w)
        return budgets_w

    def total(self, by_node: Array) -> Array:
        """Each rating's sum."""
        return np.bincount(self.panel, self.share * by_node[self.node], len(self.ratings)).astype(float)

    def moved(self, by_node: Array) -> Array:
        """The part of each rating's sum that is on another feed for now."""
        return np.bincount(self.panel, self._moved * by_node[self.node], len(self.ratings)).astype(float)

    def carried(self, old: "TreeArrays", rows: Array, blank: float) -> Array:
        """Rows that have a column for each of `old`'s ratings, rearranged for ours."""
        columns = {rating.name: column for column, rating in enumerate(old.ratings)}
        padded = np.append(rows, np.full((len(rows), 1), blank), axis=1)
        return padded[:, np.array([columns.get(rating.name, -1) for rating in self.ratings], int)].copy(order="C")

    def has_other_nodes(self, old: "TreeArrays") -> Array:
        """By rating, whether its nodes are not those that it had in `old`."""
        shares = {rating.name: rating.shares for rating in old.ratings}
        return np.array([shares.get(rating.name) != rating.shares for rating in self.ratings], bool)

    def has_other_meter(self, old: "TreeArrays") -> Array:
        """By rating, whether its meter is set up otherwise than in `old`."""
        meters = {rating.name: rating.device.meter for rating in old.ratings}
        return np.array([meters.get(rating.name) != rating.device.meter for rating in self.ratings], bool)

    def above(self, nodes: Array) -> tuple[Array, Array]:
        """For each rating above each of `nodes`: the position in `nodes`, and the row here."""
        counts = self._counts[nodes]
        which = np.repeat(np.arange(len(nodes)), counts)
        return which, np.arange(len(which)) + (self._starts[nodes] - (np.cumsum(counts) - counts))[which]
