"""Each device's headroom, and what keeps it from being used. No I/O.

A job spans panels and its GPUs share one cap, so load grows about evenly. It stops when the first device is full, and
what the others have left then is stranded.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from slurm_power.config.tree import PowerTree, Rating
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.series import Array
from slurm_power.percentiles import percentiles

MAX_FIGURES = 140_000_000  # ratings times minutes, at 8 bytes each
_FIGURES = ("p70_w", "peak_w", "peak_at", "headroom_w", "stranded_w", "binds", "load")


@dataclass(frozen=True, eq=False)
class MinuteDraws:
    """A row for each of the tree's ratings and a column for each minute, with NaN where nothing is known."""

    source: str
    times_s: Array
    p70_w: Array
    peak_w: Array
    estimated: Array  # by rating, how many of its minutes are not from a meter of its own
    notes: list[str]

    @classmethod
    def blank(cls, source: str, ratings: int, minutes: int) -> "MinuteDraws":
        if ratings * minutes > MAX_FIGURES:
            days = MAX_FIGURES / ratings / 1440
            raise SlurmPowerError(f"with {ratings:,} ratings, at most {days:.1f} days fit in memory; give a later -S")
        p70_w, peak_w = np.full((2, ratings, minutes), np.nan, np.float32)
        return cls(source, np.zeros(minutes), p70_w, peak_w, np.zeros(ratings, int), [])


def peaks_w(peak_w: Array) -> Array:
    return np.asarray(np.fmax.reduce(peak_w, axis=1), float)


class TreeIndex:
    """The power tree, with each device's ratings, children and ancestors looked up once."""

    def __init__(self, tree: PowerTree) -> None:
        self.tree = tree
        self.limits_w = np.array([rating.budget_w({}) for rating in tree.ratings])
        self.rows: dict[str, list[int]] = {name: [] for name in tree.devices}
        for row, rating in enumerate(tree.ratings):
            self.rows[rating.device.name].append(row)
        self.children: dict[str | None, list[str]] = {name: [] for name in (None, *tree.devices)}
        for name, device in tree.devices.items():
            self.children[device.parent].append(name)
        self.paths: dict[str, tuple[str, ...]] = {}  # by device, in the tree's order: it and those above it
        waiting = self.children[None][::-1]
        while waiting:
            name = waiting.pop()
            self.paths[name] = (name, *self.paths.get(tree.devices[name].parent or "", ()))
            waiting += self.children[name][::-1]

    def headrooms(self, draws: MinuteDraws) -> list[dict[str, Any]]:
        """A device's figures are None if nothing is known of its draw. Its `load` is that of its own fullest rating."""
        highest_w = peaks_w(draws.peak_w)
        loads = np.nan_to_num(highest_w / self.limits_w, nan=-1)
        own = {name: max(rows, key=loads.__getitem__) for name, rows in self.rows.items()}
        fullest = {
            name: max((own[above] for above in path), key=loads.__getitem__) for name, path in self.paths.items()
        }
        for name, path in self.paths.items():
            for above in path[1:]:
                fullest[above] = max(fullest[above], own[name], key=loads.__getitem__)
        headrooms = []
        for name, path in self.paths.items():
            row = self._power_row(name, highest_w)
            device, peak_w = self.tree.devices[name], float(highest_w[row])
            headroom: dict[str, Any] = {"device": name, "parent": device.parent, "depth": len(path) - 1}
            headroom |= {"budget_w": device.budget, "minutes": 0, "estimated_minutes": 0, **dict.fromkeys(_FIGURES)}
            if not math.isnan(peak_w):
                p70_w = float(percentiles(draws.p70_w[[row]], [70])[0, 0])
                headroom.update(
                    minutes=int(np.count_nonzero(~np.isnan(draws.peak_w[row]))),
                    estimated_minutes=int(draws.estimated[row]),
                    p70_w=round(peak_w if math.isnan(p70_w) else p70_w),
                    peak_w=round(peak_w),
                    peak_at=float(draws.times_s[np.nanargmax(draws.peak_w[row])]),
                    headroom_w=round(device.budget - peak_w),
                    stranded_w=round(_stranded_w(device.budget, peak_w, float(loads[fullest[name]]))),
                    binds=self.tree.ratings[fullest[name]].name,
                    load=round(float(loads[own[name]]), 4),
                )
            headrooms.append(headroom)
        return headrooms

    def site(self, highest_w: Array) -> dict[str, Any] | None:
        """Sums over the topmost devices whose draw is known. All load could rise by `growth` until a rating is full."""
        loads = np.nan_to_num(highest_w / self.limits_w, nan=-1)
        if (load := float(loads.max())) <= 0:
            return None
        known = {name: row for name in self.paths if loads[row := self._power_row(name, highest_w)] >= 0}
        totals_w = np.zeros(3)
        for name, row in known.items():
            if known.keys().isdisjoint(self.paths[name][1:]):
                budget_w, peak_w = self.limits_w[row], highest_w[row]
                figures_w = np.array([budget_w, peak_w, _stranded_w(budget_w, peak_w, load)])
                totals_w += _usual_share(self.tree.ratings[row]) * figures_w
        binding = {"binds": self.tree.ratings[int(loads.argmax())].name, "growth": round(1 / load - 1, 4)}
        return binding | dict(zip(("budget_w", "peak_w", "stranded_w"), map(round, totals_w.tolist()), strict=True))

    def _power_row(self, name: str, highest_w: Array) -> int:
        """The row of the device's rating in watts, not of a phase, that is highest after the loss of a feed."""
        rows = [row for row in self.rows[name] if self.tree.ratings[row].line is None]
        return max(rows, key=lambda row: -1 if math.isnan(highest_w[row]) else highest_w[row])


def _stranded_w(budget_w: float, peak_w: float, binding_load: float) -> float:
    return max(0, budget_w - peak_w / min(1, binding_load)) if binding_load > 0 else 0


def _usual_share(rating: Rating) -> float:
    """Each of two feeds must be able to carry everything, but the site has that power only once."""
    return 1 - sum(rating.moved.values()) / sum(rating.shares.values()) if rating.moved else 1
