"""Rack moves that relieve the fullest devices, judged minute by minute. No I/O.

A rack adds its peak of each minute where it goes, and takes only its P70 from where it was: within a minute, its peak
and its parent's need not have been at the same second.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.inputs.series.series import Array
from slurm_power.planning.headroom.devices import MinuteDraws, TreeIndex, peaks_w
from slurm_power.planning.headroom.racks import FeedPoint, Rack, find_racks, line_of, node_floor_w
from slurm_power.slurm import hostlist

MIN_GAIN = 0.01  # of a limit; less is not worth an electrician's visit
_KNOWN_SHARE = 0.9  # of the minutes, for a rack and for whatever takes it
_RATINGS_TRIED = 20  # of the fullest ratings, before the search gives up


@dataclass(frozen=True, kw_only=True)
class Move:
    racks: tuple[str, ...]  # one device for each feed
    nodes: str
    from_devices: tuple[str, ...]
    to_devices: tuple[str, ...]
    relieves: str
    load_before: float
    load_after: float
    target_load: float  # of the fullest rating that takes the rack
    freed_w: int  # how far the relieved rating's peak falls
    growth: float  # the whole site's, after this move and those before it
    stranded_w: int  # likewise


class _Candidate(NamedTuple):
    load: float  # the higher of the relieved rating's and `target_load`
    target_load: float
    rack: Rack
    place: FeedPoint


def suggest_moves(index: TreeIndex, draws: MinuteDraws, settings: Dimmer, count: int) -> list[Move]:
    """Up to `count` moves, each of which assumes that those before it were made."""
    planner = _MovePlanner(index, draws, settings)
    moves: list[Move] = []
    while len(moves) < count and (move := planner.next_move()):
        moves.append(move)
    return moves


class _MovePlanner:
    def __init__(self, index: TreeIndex, draws: MinuteDraws, settings: Dimmer) -> None:
        self._survey, self._draws, self._settings = index, draws, settings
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
            rating, hardware = self._ratings[row], self._survey.tree.hardware
            self._floors_w[row] = rating.overhead_w + sum(
                share * (node_floor_w(self._survey, self._settings, node) - hardware[node].overhead)
                for node, share in rating.shares.items()
            )
        return self._floors_w[row]

    def next_move(self) -> Move | None:
        loads = np.nan_to_num(self._highest_w / self._limits_w)
        above_racks = {row for place in {rack.place for rack in self._racks} for row in place.weights_by_row}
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
        racks = [rack for rack in self._racks if relieved in rack.place.weights_by_row]
        reliefs = [
            (self._load_without(relieved, rack.place.weights_by_row[relieved], self._usual_w(rack)), rack)
            for rack in racks
        ]
        for least, rack in sorted(reliefs, key=lambda relief: relief[0]):
            if least >= max_load:
                break
            if (option := self._best_place(rack, self._peak_w(rack), relieved, max_load)) and option.load < max_load:
                best, max_load = option, option.load
        return best

    def _best_place(self, rack: Rack, peak_w: Array, relieved: int, max_load: float) -> _Candidate | None:
        """The place that leaves the lowest load, and of those the one with the most room."""
        best: _Candidate | None = None
        usual_w, left = self._usual_w(rack), dict[float, float]()
        for place in self._places[rack.place.kind]:
            changes = _changes(rack.place, place)
            if place in self._sources or changes.get(relieved, 0) >= 0:
                continue
            target_load = self._target_load(
                rack, peak_w, changes, min(max_load, best.load + 1e-9) if best else max_load
            )
            if target_load is not None:
                if (weight := -changes[relieved]) not in left:
                    left[weight] = self._load_without(relieved, weight, usual_w)
                option = _Candidate(max(target_load, left[weight]), target_load, rack, place)
                best = option if not best or option[:2] < best[:2] else best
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
        load = max(
            (np.fmax.reduce(self._draw_with(row, weight, peak_w)) / self._limits_w[row] for row, weight in gains),
            default=0,
        )
        return float(load) if load <= max_load else None

    def _peak_w(self, rack: Rack) -> Array:
        """The rack's peak in each minute. An unknown minute counts at the highest of all."""
        peak_w = rack.draw_w(self._draws.peak_w)
        return np.where(np.isnan(peak_w), np.fmax.reduce(peak_w, axis=1, keepdims=True), peak_w)

    def _usual_w(self, rack: Rack) -> Array:
        return np.nan_to_num(rack.draw_w(self._draws.p70_w))

    def _draw_with(self, row: int, weight: float, rack_w: Array) -> Array:
        watts: Array = np.maximum(0, self._row_w(row) + np.float32(weight) * rack_w[line_of(self._ratings[row])])
        return watts

    def _load_without(self, row: int, weight: float, usual_w: Array) -> float:
        return float(np.fmax.reduce(self._draw_with(row, -weight, usual_w)) / self._limits_w[row])

    def _apply(self, option: _Candidate, relieved: int) -> Move:
        rack, before_w = option.rack, self._highest_w[relieved]
        peak_w, usual_w = self._peak_w(rack), self._usual_w(rack)
        for row, weight in _changes(rack.place, option.place).items():
            self._changed_w[row] = self._draw_with(row, weight, peak_w if weight > 0 else usual_w)
            self._highest_w[row] = np.fmax.reduce(self._changed_w[row])
            self._floors_w[row] = self._floor_w(row) + weight * rack.floor_w[line_of(self._ratings[row])]
            self._peak_at.pop(row, None)
        self._racks.remove(rack)
        self._sources.add(rack.place)
        site = self._survey.site(self._highest_w)
        assert site
        return Move(
            racks=rack.devices,
            nodes=hostlist.fold(rack.nodes),
            from_devices=rack.place.parents,
            to_devices=option.place.parents,
            relieves=self._ratings[relieved].name,
            load_before=round(float(before_w / self._limits_w[relieved]), 4),
            load_after=round(float(self._highest_w[relieved] / self._limits_w[relieved]), 4),
            target_load=round(option.target_load, 4),
            freed_w=round(before_w - self._highest_w[relieved]),
            growth=site.growth,
            stranded_w=site.stranded_w,
        )


def _changes(old: FeedPoint, new: FeedPoint) -> dict[int, float]:
    """By rating, the weight that it gains. Devices above both places see no change."""
    weights = {
        row: new.weights_by_row.get(row, 0) - old.weights_by_row.get(row, 0)
        for row in old.weights_by_row.keys() | new.weights_by_row.keys()
    }
    return {row: weight for row, weight in weights.items() if abs(weight) > 1e-9}
