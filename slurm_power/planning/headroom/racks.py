"""The racks that could be fed from elsewhere, the places for them, and what each adds to which rating. No I/O."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slurm_power.config.power import LINES, Dimmer
from slurm_power.config.tree import Rating, line_share
from slurm_power.inputs.series.series import Array
from slurm_power.planning.headroom.devices import TreeIndex

# By a rating's row: the share of a rack's draw, on that rating's phase, that the rating carries.
RatingWeights = dict[int, float]
ALL_LINES = len(LINES)


@dataclass(frozen=True, eq=False)
class FeedPoint:
    """Where a rack can be connected."""

    parents: tuple[str, ...]  # one for each feed
    kind: tuple[object, ...]  # A rack may go only to a place of its own kind.
    weights_by_row: RatingWeights


@dataclass(frozen=True, eq=False)
class Rack:
    """A device with nodes and no children, or one on each feed for the same nodes."""

    devices: tuple[str, ...]
    place: FeedPoint
    index: TreeIndex
    settings: Dimmer

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.index.tree.devices[self.devices[0]].nodes

    def draw_w(self, by_rating_w: Array) -> Array:
        """The rack's draw in each minute: a row for each phase, and a last one for the whole."""
        ratings, own = self.index.tree.ratings, [row for name in self.devices for row in self.index.rows[name]]
        whole_w = np.fmax.reduce(
            [by_rating_w[row] / max(ratings[row].shares.values()) for row in own if ratings[row].line is None]
        )
        rows_w = np.outer([*self._line_shares, 1], whole_w).astype(np.float32)
        for row in own:
            if len(self.devices) == 1 and (line := ratings[row].line) is not None:
                np.copyto(rows_w[line], by_rating_w[row], where=~np.isnan(by_rating_w[row]))
        return rows_w

    @cached_property
    def floor_w(self) -> Array:
        """The rack's draw on each phase and as a whole, with every GPU at the floor."""
        tree = self.index.tree
        other_w = max(tree.devices[name].other_load for name in self.devices)
        whole_w = other_w + sum(node_floor_w(self.index, self.settings, node) for node in self.nodes)
        return np.array([share * whole_w for share in (*self._line_shares, 1)])

    @cached_property
    def _line_shares(self) -> list[float]:
        tree = self.index.tree
        wirings = [{n: lines for lines, nodes in tree.devices[d].phases.items() for n in nodes} for d in self.devices]
        kinds = [tree.hardware[node] for node in self.nodes]
        weights = [kind.gpus * kind.gpu_max + kind.overhead + 1e-9 for kind in kinds]
        return [
            float(np.average([max(line_share(w.get(node), line) for w in wirings) for node in self.nodes], 0, weights))
            for line in range(len(LINES))
        ]


def node_floor_w(index: TreeIndex, settings: Dimmer, node: str) -> float:
    kind = index.tree.hardware[node]
    return kind.overhead + kind.gpus * max(kind.gpu_min, settings.floor_w("flexible", kind.gpu_max))


def line_of(rating: Rating) -> int:
    return ALL_LINES if rating.line is None else rating.line


def find_racks(index: TreeIndex, settings: Dimmer) -> tuple[list[Rack], list[FeedPoint]]:
    """The places are those that have a rack, and empty devices beside them."""
    tree, alike = index.tree, defaultdict(list)
    for name, device in tree.devices.items():
        if device.nodes and device.parent and not index.children[name]:
            alike[frozenset(device.nodes)].append(name)
    places: dict[tuple[str, ...], FeedPoint] = {}
    racks = []
    for nodes, names in alike.items():
        # A node with a cord to some other device cannot move with the rack.
        if all(len(tree.paths[node]) == len(names) for node in nodes):
            names.sort(key=lambda name: _feed(index, name))
            parents = tuple(index.paths[name][1] for name in names)
            if parents not in places:
                places[parents] = FeedPoint(parents, _kind(index, parents), _rating_weights(index, parents, min(nodes)))
            racks.append(Rack(tuple(names), places[parents], index, settings))
    for name, device in tree.devices.items():
        if not (device.nodes or index.children[name] or device.other_load):
            places[name,] = FeedPoint((name,), _kind(index, (name,)), _rating_weights(index, (name,), None))
    return racks, list(places.values())


def _feed(index: TreeIndex, name: str) -> str:
    return next((feed.upper() for above in index.paths[name] if (feed := index.tree.devices[above].feed)), "")


def _kind(index: TreeIndex, parents: tuple[str, ...]) -> tuple[object, ...]:
    return tuple((_feed(index, name), index.tree.devices[name].volts, len(index.paths[name])) for name in parents)


def _rating_weights(index: TreeIndex, parents: tuple[str, ...], node: str | None) -> RatingWeights:
    """`node` hangs there already, so the tree has worked out its share of each device after each loss of a feed."""
    ratings = index.tree.ratings
    weights_by_row: RatingWeights = {}
    for name in {above for parent in parents for above in index.paths[parent]}:
        rows = index.rows[name]
        by_loss = {ratings[r].without: ratings[r].shares[node] if node else 1 for r in rows if ratings[r].line is None}
        weights_by_row |= {row: by_loss[ratings[row].without] for row in rows}
    return weights_by_row
