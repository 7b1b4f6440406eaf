"""The ratings' minutes from a file's series, which may be those of devices, phases or nodes. No I/O."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from slurm_power.config.power import LINES, Device
from slurm_power.config.schema import Config
from slurm_power.config.tree import DevicePath, PowerTree, Rating, node_corrections
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.labels import check_spelled_once, listed, matched
from slurm_power.inputs.series.series import Array, Recording, Series, TimeGrid
from slurm_power.percentiles import percentiles
from slurm_power.planning.headroom.devices import MinuteDraws, TreeIndex
from slurm_power.units import format_power

# Up to this share of a rating may be missing, and counts at its most. With more, the rating is unknown.
MAX_MISSING_SHARE = 0.05
_LEAST_PEAK_SHARE = 0.005  # Below this, the figures are surely in kW.


@dataclass
class _WeightedSum:
    """A rating as a weighted sum of series."""

    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    fixed_w: float = 0
    unsampled_w: float = 0  # nodes that no series covers, at their most


def with_own_budgets(recording: Recording, budget_w: float) -> tuple[Recording, Config]:
    """For a site with no config: each series is a device with this budget."""
    series = [replace(s, name=s.name or "total") for s in recording.series]
    breakdown = [replace(s, name=s.name or "total") for s in recording.breakdown]
    recording = replace(recording, series=series, breakdown=breakdown)
    # Not validated, since these names are only shown, and may be in any script.
    devices = tuple(Device.model_construct(name=name, budget=float(round(budget_w))) for name in recording.names)
    return recording, Config.model_construct(device=devices)


def draws_of(recording: Recording, tree: PowerTree, since: float | None, until: float | None) -> MinuteDraws:
    first_s, last_s = recording.span_s
    first_s, last_s = max(first_s, since or first_s), min(last_s, math.inf if until is None else until - 1e-3)
    if first_s > last_s:
        raise SlurmPowerError(f"{recording.describe_span()}, outside -S and -E; change them")
    parts, notes = _by_name(recording, tree)
    grid, formulas = TimeGrid.of(recording, (first_s, last_s)), _Formulas(tree, parts)
    if all(sum(s.watts.max() for s in own) < _LEAST_PEAK_SHARE * formulas.most_w(name) for name, own in parts.items()):
        peak = format_power(max(float(series.watts.max()) for series in recording.series))
        raise SlurmPowerError(f"{recording.source} never passes {peak}; if that is in kW, write (kW) in the heading")
    draws = MinuteDraws.blank(recording.source, len(tree.ratings), grid.cells * grid.step_s // 60)
    draws.times_s[:] = grid.start_s + 60 * np.arange(len(draws.times_s))
    sampled = {name: grid.summed(own) for name, own in parts.items()}
    for row, rating in enumerate(tree.ratings):
        # A phase may have no nodes, while its device has.
        if (formula := formulas.of(rating)).weights or (tree.nodes_under[rating.device.name] and not rating.shares):
            minutes_w = formulas.evaluate(formula, sampled).reshape(len(draws.times_s), -1)
            draws.p70_w[row], draws.peak_w[row] = percentiles(minutes_w, (70, 100)).T
            if rating.name not in parts:
                draws.estimated[row] = np.count_nonzero(~np.isnan(draws.peak_w[row]))
    draws.notes.extend([*recording.notes, *notes])
    if (slowest_s := max(series.period_s for series in recording.series)) > 15:
        draws.notes.append(f"With up to {slowest_s:.0f} s between samples, short peaks are missed.")
    return draws


def _metered_name(rating: Rating) -> str:
    """The name of the series that measures this rating while every feed is up."""
    return rating.device.name if rating.line is None else f"{rating.device.name} {LINES[rating.line]}"


def _by_name(recording: Recording, tree: PowerTree) -> tuple[dict[str, list[Series]], list[str]]:
    """By rating or node. A device's phases count both singly and together."""
    known = {_metered_name(rating) for rating in tree.ratings} | set(tree.paths)
    meant = matched(recording.names, known)
    tops = [device.name for device in tree.devices.values() if not device.parent]
    if recording.names == [""] and len(tops) == 1:
        meant = {"": tops[0]}
    if not meant:
        why = f"{recording.source} names no device or node of the config, only {listed(recording.names)}"
        raise SlurmPowerError(f"{why}; head its columns with the config's names, or give --budget")
    check_spelled_once(recording.source, meant)
    parts: dict[str, list[Series]] = defaultdict(list)
    for series in recording.series:
        if name := meant.get(series.name):
            parts[name].append(series)
    for series in (*recording.series, *recording.breakdown):
        for phase in {f"{meant.get(series.name)} {part}" for part in series.part.split("/")} & known:
            parts[phase].append(series)
    for name in set(tree.devices) - set(parts):
        phases = [f"{name} {line}" for line in LINES]
        if all(phase in parts for phase in phases):
            parts[name] = [series for phase in phases for series in parts[phase]]
    unmatched = set(recording.names) - set(meant)
    return dict(parts), [f"Left out, as not in the config: {listed(unmatched)}."] if unmatched else []


class _Formulas:
    """Works out each rating's weighted sum.

    A node's draw is taken from the highest device between it and the rating that has a series, or else from the
    node's own series.
    """

    def __init__(self, tree: PowerTree, parts: dict[str, list[Series]]) -> None:
        self._tree, self._given = tree, set(parts)
        self._factors = node_corrections(tree)
        self._node_w = {node: kind.gpus * kind.gpu_max + kind.overhead for node, kind in tree.hardware.items()}
        self._budgets_w = {_metered_name(rating): rating.budget_w({}) for rating in tree.ratings}
        self._children = TreeIndex(tree).children
        self._usual_w = {  # the most that its nodes draw through it, with every feed up
            name: sum((share - rating.moved.get(node, 0)) * self._node_w[node] for node, share in rating.shares.items())
            for name, rating in {_metered_name(rating): rating for rating in tree.ratings}.items()
            if name in self._given
        }

    def most_w(self, name: str) -> float:
        if name in self._tree.devices:
            return max(self._tree.devices[name].budget, self._usual_w.get(name, 0))
        return self._budgets_w.get(name) or self._node_w[name]

    def of(self, rating: Rating) -> _WeightedSum:
        formula, name = _WeightedSum(), rating.device.name
        if (own := _metered_name(rating)) in self._given:
            formula.weights[own] = 1
            for node, share in rating.moved.items():
                self._add(formula, node, share, self._other_sides(rating, node) or [own])
            return formula
        self._add_other_load(formula, name, 1 if rating.line is None else 1 / len(LINES))
        for node, share in rating.shares.items():
            cords = [path[: path.index(name) + 1] for path in self._tree.paths[node] if name in path]
            if sources := self._highest_given(cords):
                moved = rating.moved.get(node, 0)
                self._add(formula, node, share - moved, sources)
                self._add(formula, node, moved, self._other_sides(rating, node) or sources)
            elif node in self._given:
                formula.weights[node] += share * self._factors[node]
            else:
                formula.unsampled_w += share * self._node_w[node]
        return formula

    def evaluate(self, formula: _WeightedSum, sampled: dict[str, Array]) -> Array:
        cells, whole_w = len(next(iter(sampled.values()))), formula.unsampled_w
        watts, missing_w = np.full(cells, formula.fixed_w, np.float32), np.full(cells, formula.unsampled_w, np.float32)
        for name, weight in formula.weights.items():
            is_missing, most_w = np.isnan(sampled[name]), weight * self.most_w(name)
            np.add(watts, np.float32(weight) * sampled[name], out=watts, where=~is_missing)
            np.add(missing_w, most_w, out=missing_w, where=is_missing)
            whole_w += most_w
        return np.where(missing_w > MAX_MISSING_SHARE * whole_w, np.nan, watts + missing_w)

    def _add(self, formula: _WeightedSum, node: str, share: float, sources: list[str]) -> None:
        if not share:
            return
        for source in sources:
            formula.weights[source] += share * self._node_w[node] / self._usual_w[source] / len(sources)

    def _highest_given(self, cords: list[DevicePath]) -> list[str]:
        found = (next((above for above in reversed(cord) if above in self._usual_w), None) for cord in cords)
        return list(filter(None, found))

    def _other_sides(self, rating: Rating, node: str) -> list[str]:
        """Supplies share unevenly, so what a lost feed brings is best measured by that feed's own series."""
        paths, name = self._tree.paths[node], rating.device.name
        shared = {above for path in paths if name in path for above in path}
        cords = [[above for above in path if above not in shared] for path in paths if name not in path]
        sides = filter(None, (next((above for above in cord if above in self._usual_w), None) for cord in cords))
        line = _metered_name(rating).removeprefix(name)
        return [side + line if self._usual_w.get(side + line) else side for side in sides]

    def _add_other_load(self, formula: _WeightedSum, name: str, share: float) -> None:
        """A device's series includes its other load already."""
        if name not in self._usual_w:
            formula.fixed_w += share * self._tree.devices[name].other_load
            for child in self._children[name]:
                self._add_other_load(formula, child, share)
        elif not self._usual_w[name]:
            formula.weights[name] += share
