"""Finds the racks that could be fed from elsewhere, and the moves that relieve the fullest devices. No I/O.

Moves are judged minute by minute. A rack adds its peak of each minute where it goes, and takes only its P70 from where
it was: within a minute, its peak and its parent's need not have been at the same second.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slurm_power.config.power import LINES, Dimmer
from slurm_power.config.tree import Rating, line_share
from slurm_power.inputs.series.series import Array
from slurm_power.planning.headroom.devices import MinuteDraws, TreeIndex, peaks_w
from slurm_power.slurm import hostlist

MIN_GAIN = 0.01  # of a limit; less is not worth an electrician's visit
_KNOWN_SHARE = 0.9  # of the minutes, for a rack and for whatever takes it
_RATINGS_TRIED = 20  # of the fullest ratings, before the search gives up


@dataclass(frozen=True, eq=False)
class FeedPoint:
    """Where a rack can be connected."""

    parents: tuple[str, ...]  # one for each feed
    kind: tuple[object, ...]  # A rack may go only to a place of its own kind.
    # By a rating's row: the share of a rack's draw, on that rating's phase, that the rating carries.
    weights: dict[int, float]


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
    return len(LINES) if rating.line is None else rating.line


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
                places[parents] = _feed_point(index, parents, min(nodes))
            racks.append(Rack(tuple(names), places[parents], index, settings))
    for name, device in tree.devices.items():
        if not (device.nodes or index.children[name] or device.other_load):
            places[name,] = _feed_point(index, (name,), None)
    return racks, list(places.values())


def _feed(index: TreeIndex, name: str) -> str:
    return next((feed.upper() for above in index.paths[name] if (feed := index.tree.devices[above].feed)), "")


def _feed_point(index: TreeIndex, parents: tuple[str, ...], node: str | None) -> FeedPoint:
    """`node` hangs there already, so the tree has worked out its share of each device after each loss of a feed."""
    ratings = index.tree.ratings
    weights: dict[int, float] = {}
    for name in {above for parent in parents for above in index.paths[parent]}:
        rows = index.rows[name]
        by_loss = {ratings[r].without: ratings[r].shares[node] if node else 1 for r in rows if ratings[r].line is None}
        weights |= {row: by_loss[ratings[row].without] for row in rows}
    kind = tuple((_feed(index, name), index.tree.devices[name].volts, len(index.paths[name])) for name in parents)
    return FeedPoint(parents, kind, weights)


class _Candidate(NamedTuple):
    load: float  # the higher of the relieved rating's and `target_load`
    target_load: float
    rack: Rack
    place: FeedPoint


class MovePlanner:
    """Each move that it gives assumes that those before it were made."""

    def __init__(self, index: TreeIndex, draws: MinuteDraws, settings: Dimmer) -> None:
        self._index, self._draws, self._settings = index, draws, settings
        self._ratings, self._limits_w = index.tree.ratings, index.limits_w
        racks, places = find_racks(index, settings)
        self._places = defaultdict(list)
        for place in places:
            self._places[place.kind].append(place)
        self._changed_w: dict[int, Array] = {}
        self._highest_w = peaks_w(draws.peak_w)
        known = np.array([np.count_nonzero(~np.isnan(row_w)) for row_w in draws.peak_w])
        self._is_known = known >= max(1, _KNOWN_SHARE * known.max())
        for row, rating in enumerate(self._ratings):
            if not (known[row] or index.tree.nodes_under[rating.device.name] or rating.overhead_w):
                self._changed_w[row], self._is_known[row] = np.zeros_like(draws.peak_w[row]), True  # a spare panel
        self._racks = [rack for rack in racks if any(self._is_known[index.rows[name][0]] for name in rack.devices)]
        self._floors_w: dict[int, float] = {}
        self._peak_at: dict[int, int] = {}
        self._sources: set[FeedPoint] = set()

    def _row_w(self, row: int) -> Array:
        return self._changed_w.get(row, self._draws.peak_w[row])

    def _floor_w(self, row: int) -> float:
        if row not in self._floors_w:
            rating, hardware = self._ratings[row], self._index.tree.hardware
            self._floors_w[row] = rating.overhead_w + sum(
                share * (node_floor_w(self._index, self._settings, node) - hardware[node].overhead)
                for node, share in rating.shares.items()
            )
        return self._floors_w[row]

    def next_move(self) -> dict[str, Any] | None:
        loads = np.nan_to_num(self._highest_w / self._limits_w)
        above_racks = {row for place in {rack.place for rack in self._racks} for row in place.weights}
        fullest = sorted(above_racks, key=lambda row: (-loads[row], row))
        for row in fullest[:_RATINGS_TRIED]:
            # Below one that no move can relieve, more room would only be stranded.
            if loads[row] < min(loads[fullest[0]], self._settings.trigger_percent / 100) - 5 * MIN_GAIN:
                break
            if option := self._best_option(row, loads):
                return self._apply(option, row)
        return None

    def _best_option(self, relieved: int, loads: Array) -> _Candidate | None:
        best: _Candidate | None = None
        max_load = loads[relieved] - MIN_GAIN
        racks = [rack for rack in self._racks if relieved in rack.place.weights]
        reliefs = [(self._load_without(relieved, r.place.weights[relieved], self._usual_w(r)), r) for r in racks]
        for least, rack in sorted(reliefs, key=lambda relief: relief[0]):
            if least >= max_load:
                break
            if (option := self._best_place(rack, self._peak_w(rack), relieved, max_load)) and option.load < max_load:
                best, max_load = option, option.load
        return best

    def _best_place(self, rack: Rack, peak_w: Array, relieved: int, max_load: float) -> _Candidate | None:
        """The place that leaves the lowest load, and of those the one with the most room."""
        best: _Candidate | None = None
        usual_w = self._usual_w(rack)
        for place in self._places[rack.place.kind]:
            changes = _changes(rack.place, place)
            if place in self._sources or changes.get(relieved, 0) >= 0:
                continue
            to_beat = min(max_load, best.load + 1e-9) if best else max_load
            if (target_load := self._target_load(rack, peak_w, changes, to_beat)) is not None:
                load = max(target_load, self._load_without(relieved, -changes[relieved], usual_w))
                if not best or (load, target_load) < best[:2]:
                    best = _Candidate(load, target_load, rack, place)
        return best

    def _target_load(self, rack: Rack, peak_w: Array, changes: dict[int, float], max_load: float) -> float | None:
        """None if any rating would pass `max_load` or the trigger, or could not be kept with every GPU at the floor."""
        trigger = self._settings.trigger_percent / 100
        max_load, gains = min(max_load, trigger), [(row, weight) for row, weight in changes.items() if weight > 0]
        for row, weight in gains:
            line, limit_w = line_of(self._ratings[row]), self._limits_w[row]
            if not self._is_known[row] or self._floor_w(row) + weight * rack.floor_w[line] > trigger * limit_w:
                return None
            # One minute rules out most places, at a ten-thousandth of the cost of a week.
            if (at := self._peak_at.get(row)) is None:
                at = self._peak_at[row] = int(np.nanargmax(self._row_w(row)))
            if self._row_w(row)[at] + weight * peak_w[line, at] > max_load * limit_w:
                return None
        loads = (np.fmax.reduce(self._draw_with(row, weight, peak_w)) / self._limits_w[row] for row, weight in gains)
        return float(load) if (load := max(loads, default=0)) <= max_load else None

    def _peak_w(self, rack: Rack) -> Array:
        """The rack's peak in each minute. An unknown minute counts at the highest of all."""
        peak_w = rack.draw_w(self._draws.peak_w)
        return np.where(np.isnan(peak_w), np.fmax.reduce(peak_w, axis=1, keepdims=True), peak_w)

    def _usual_w(self, rack: Rack) -> Array:
        return np.nan_to_num(rack.draw_w(self._draws.p70_w))

    def _draw_with(self, row: int, weight: float, rack_w: Array) -> Array:
        return np.asarray(np.maximum(0, self._row_w(row) + np.float32(weight) * rack_w[line_of(self._ratings[row])]))

    def _load_without(self, row: int, weight: float, usual_w: Array) -> float:
        return float(np.fmax.reduce(self._draw_with(row, -weight, usual_w)) / self._limits_w[row])

    def _apply(self, option: _Candidate, relieved: int) -> dict[str, Any]:
        rack, before_w = option.rack, self._highest_w[relieved]
        peak_w, usual_w = self._peak_w(rack), self._usual_w(rack)
        for row, weight in _changes(rack.place, option.place).items():
            self._changed_w[row] = self._draw_with(row, weight, peak_w if weight > 0 else usual_w)
            self._highest_w[row] = np.fmax.reduce(self._changed_w[row])
            self._floors_w[row] = self._floor_w(row) + weight * rack.floor_w[line_of(self._ratings[row])]
            self._peak_at.pop(row, None)
        self._racks.remove(rack)
        self._sources.add(rack.place)
        site = self._index.site(self._highest_w)
        assert site
        return {
            "racks": rack.devices,
            "nodes": hostlist.fold(rack.nodes),
            "from_devices": rack.place.parents,
            "to_devices": option.place.parents,
            "relieves": self._ratings[relieved].name,
            "load_before": round(float(before_w / self._limits_w[relieved]), 4),
            "load_after": round(float(self._highest_w[relieved] / self._limits_w[relieved]), 4),
            "target_load": round(option.target_load, 4),  # of the fullest rating that takes the rack
            "freed_w": round(before_w - self._highest_w[relieved]),
            "growth": site["growth"],
            "stranded_w": site["stranded_w"],
        }


def _changes(old: FeedPoint, new: FeedPoint) -> dict[int, float]:
    """By rating, the weight that it gains. Devices above both places see no change."""
    gains = {row: new.weights.get(row, 0) - old.weights.get(row, 0) for row in old.weights.keys() | new.weights.keys()}
    return {row: weight for row, weight in gains.items() if abs(weight) > 1e-9}
