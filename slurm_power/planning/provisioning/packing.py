"""Finds the most GPUs that keep every limit of a site, at a given draw per GPU. No I/O."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from slurm_power.planning.provisioning.site import PowerLimit, Site

SOLVER_S = 30.0  # for all of one plan's integer programs
_ONE_SOLVE_S = 3.0
_HURRIED_SOLVE_S = 0.25
_SLACK_W = 1e-6


@dataclass(frozen=True)
class Packing:
    """How many nodes of each group run, and the load that they put on each limit."""

    site: Site
    gpu_w: float  # what each GPU counts for
    idle_w: float  # of a node that is installed and does not run
    rack_size: int
    nodes: tuple[int, ...]  # by group, those that run

    @cached_property
    def gpus(self) -> int:
        return sum(group.gpus * nodes for group, nodes in zip(self.site.groups, self.nodes, strict=True))

    @cached_property
    def idle_nodes(self) -> int:
        if not self.site.is_installed:
            return 0
        return sum(group.installed or 0 for group in self.site.groups) - sum(self.nodes)

    def node_w(self, group: int) -> float:
        """With its part of the rack's overhead, where that comes with the node."""
        kind = self.site.groups[group]
        rack_w = 0 if self.site.is_installed else self.site.design.rack_overhead_w / max(1, self.rack_size)
        return kind.gpus * self.gpu_w + kind.overhead_w + rack_w

    def group_w(self, group: int) -> float:
        idle = max(0, (self.site.groups[group].installed or 0) - self.nodes[group])
        return self.nodes[group] * self.node_w(group) + idle * self.idle_w

    def load_w(self, limit: PowerLimit) -> float:
        return limit.fixed_w + (1 + limit.cooling) * sum(s * self.group_w(i) for i, s in limit.shares.items())

    def room_w(self, limit: PowerLimit) -> float:
        return self.site.usable_w(limit) - self.load_w(limit)

    @property
    def fits(self) -> bool:
        return all(self.room_w(limit) >= -_SLACK_W for limit in self.site.limits)


class Packer:
    """Where limits nest and nodes are alike, filling up is exact. Phases and crossed feeds take an integer program."""

    def __init__(self, site: Site, idle_w: float) -> None:
        self._site, self._idle_w = site, idle_w
        self._empty = Packing(site, 0, idle_w, 1, (0,) * len(site.groups))
        self._rooms_w = [self._empty.room_w(limit) / (1 + limit.cooling) for limit in site.limits]
        self._limits_of: list[list[int]] = [[] for _ in site.groups]
        for row, limit in enumerate(site.limits):
            for group in limit.shares:
                self._limits_of[group].append(row)
        self._is_nested = _is_nested(site)
        self._solver_s = 0.0
        self._solved: list[Packing] = []
        self.is_exact = True

    @property
    def is_out_of_time(self) -> bool:
        return self._solver_s > SOLVER_S

    def overloaded(self) -> tuple[PowerLimit, float] | None:
        """A limit that is passed before any node runs, and its load."""
        limit = min(self._site.limits, key=self._empty.room_w)
        return (limit, self._empty.load_w(limit)) if self._empty.room_w(limit) < -_SLACK_W else None

    def rack_size(self, gpu_w: float) -> int:
        return 1 if self._site.is_installed else self._site.design.rack_size(gpu_w, 1 - self._site.supply.reserve)

    def all_running(self, gpu_w: float) -> Packing:
        """Whether or not they fit."""
        return Packing(self._site, gpu_w, self._idle_w, 1, tuple(group.installed or 0 for group in self._site.groups))

    def pack(self, gpu_w: float, *, evenly: bool = False) -> Packing:
        """`evenly` takes longer, and spreads the same number over the groups."""
        size = self.rack_size(gpu_w)
        empty = Packing(self._site, gpu_w, self._idle_w, size, self._empty.nodes)
        if not size:
            return empty
        if self._is_nested:
            units = self._fill(size * (empty.node_w(0) - self._idle_w), evenly=evenly)
            return replace(empty, nodes=tuple(size * count for count in units))
        if known := self._reuse_solution(empty):
            return known
        units = self._solve([size * (empty.node_w(i) - self._idle_w) for i in range(len(empty.nodes))])
        self._solved.append(replace(empty, nodes=tuple(size * count for count in units)))
        return self._solved[-1]

    def _reuse_solution(self, empty: Packing) -> Packing | None:
        """No more fit than at a lower draw. So an earlier answer that has that many, and still fits, is the best."""
        alike = [packing for packing in self._solved if packing.rack_size == empty.rack_size]
        most = min((packing.gpus for packing in alike if packing.gpu_w <= empty.gpu_w), default=math.inf)
        again = (replace(empty, nodes=packing.nodes) for packing in alike if packing.gpus >= most)
        return next((packing for packing in again if packing.fits), None)

    def _fill(self, unit_w: float, *, evenly: bool) -> list[int]:
        """Return the racks, or single nodes, of each group. With `evenly`, groups that share a limit grow in turns."""
        groups = self._site.groups
        left = [
            math.floor((room_w + _SLACK_W) / (unit_w * next(iter(limit.shares.values()))))
            for limit, room_w in zip(self._site.limits, self._rooms_w, strict=True)
        ]
        units, growing = [0] * len(groups), list(range(len(groups)))
        while growing:
            fair_shares = left
            if evenly:
                sharers = Counter(row for group in growing for row in self._limits_of[group])
                fair_shares = [max(1, left[row] // (sharers[row] or 1)) for row in range(len(left))]
            grown = []
            for group in growing:
                rows, installed = self._limits_of[group], groups[group].installed
                more = min(min(left[row], fair_shares[row]) for row in rows)
                if installed is not None:
                    more = min(more, installed - units[group])
                if more:
                    units[group] += more
                    grown.append(group)
                    for row in rows:
                        left[row] -= more
            growing = grown if evenly else []
        return units

    def _solve(self, units_w: Sequence[float]) -> list[int]:
        """Like `_fill`, by an integer program."""
        import highspy

        began_s, groups = time.monotonic(), self._site.groups
        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.setOptionValue("mip_rel_gap", 0.0)
        solver.setOptionValue("mip_heuristic_run_feasibility_jump", False)  # It takes longer than a small solve.
        solver.setOptionValue("mip_feasibility_tolerance", 1e-9)
        solver.setOptionValue("time_limit", _HURRIED_SOLVE_S if self.is_out_of_time else _ONE_SOLVE_S)
        count, columns = len(groups), np.arange(len(groups), dtype=np.int32)
        solver.addVars(count, np.zeros(count), np.array([group.installed or math.inf for group in groups], dtype=float))
        solver.changeColsCost(count, columns, np.array([-group.gpus for group in groups], dtype=float))
        solver.changeColsIntegrality(count, columns, np.ones(count, dtype=np.uint8))
        for limit, room_w in zip(self._site.limits, self._rooms_w, strict=True):
            loads_w = np.array([share * units_w[group] for group, share in limit.shares.items()])
            rows = np.array(list(limit.shares), dtype=np.int32)
            solver.addRow(-math.inf, (room_w + _SLACK_W) / loads_w.max(), len(rows), rows, loads_w / loads_w.max())
        solver.run()
        self.is_exact &= solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
        solution = solver.getSolution()
        units = [round(value) for value in solution.col_value] if solution.value_valid else [0] * count
        self._solver_s += time.monotonic() - began_s
        return self._topped_up(units, units_w)

    def _topped_up(self, units: list[int], units_w: Sequence[float]) -> list[int]:
        """A solver that ran out of time may leave room, or give no answer at all."""
        limits = self._site.limits
        left_w = [
            room_w + _SLACK_W - sum(share * units_w[group] * units[group] for group, share in limit.shares.items())
            for limit, room_w in zip(limits, self._rooms_w, strict=True)
        ]
        for group, rows in enumerate(self._limits_of):
            more = max(0, min(math.floor(left_w[row] / (limits[row].shares[group] * units_w[group])) for row in rows))
            if installed := self._site.groups[group].installed:
                more = min(more, installed - units[group])
            units[group] += more
            for row in rows:
                left_w[row] -= more * limits[row].shares[group] * units_w[group]
        return units


def _is_nested(site: Site) -> bool:
    """Whether each limit is a plain count of nodes, and any two cover separate groups or one covers the other's."""
    if not _are_alike((group.gpus, group.overhead_w) for group in site.groups):
        return False
    narrowest: dict[int, int] = {}  # by group, among the limits seen so far
    for row, limit in enumerate(sorted(site.limits, key=lambda limit: -len(limit.shares))):
        if not _are_alike((share, narrowest.get(group)) for group, share in limit.shares.items()):
            return False
        narrowest |= dict.fromkeys(limit.shares, row)
    return True


def _are_alike(values: Iterable[object]) -> bool:
    return len(set(values)) == 1
