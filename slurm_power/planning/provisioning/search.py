"""Finds the cap with the highest total throughput: the GPUs that fit, times the throughput of each. No I/O."""

import bisect
import heapq
import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from slurm_power.errors import SlurmPowerError
from slurm_power.planning.provisioning.site import PowerLimit, Site
from slurm_power.units import format_power

SOLVER_S = 30.0  # for all of one plan's integer programs
_ONE_SOLVE_S, _HURRIED_SOLVE_S = 3.0, 0.25
_SLACK_W = 1e-6
_MAX_ROWS = 12


@dataclass(frozen=True)
class Packing:
    """How many nodes of each group run under one cap, and the load that they put on each limit."""

    site: Site
    cap_w: int
    gpu_w: float  # what each GPU counts for
    per_gpu: float  # its throughput, against one at the curves' highest cap, times the generation's speed
    nodes: tuple[int, ...]

    @cached_property
    def gpus(self) -> int:
        return sum(group.gpus * nodes for group, nodes in zip(self.site.groups, self.nodes, strict=True))

    @cached_property
    def rack_size(self) -> int:
        return self.site.rack_size(self.gpu_w)

    @property
    def throughput(self) -> float:
        return self.gpus * self.per_gpu

    @property
    def idle_nodes(self) -> int:
        return max(0, sum(group.installed for group in self.site.groups) - sum(self.nodes))

    @property
    def fits(self) -> bool:
        return all(self.room_w(limit) >= -_SLACK_W for limit in self.site.limits)

    def node_w(self, group: int) -> float:
        """With its part of the rack's overhead, where that comes with the node."""
        kind = self.site.groups[group]
        rack_w = 0 if self.site.is_installed else self.site.options.rack_overhead_w / max(1, self.rack_size)
        return kind.gpus * self.gpu_w + kind.overhead_w + rack_w

    def idle_w(self, group: int) -> float:
        return max(0, self.site.groups[group].installed - self.nodes[group]) * (self.site.options.idle_w or 0)

    def load_w(self, limit: PowerLimit) -> float:
        nodes_w = sum(share * (self.nodes[i] * self.node_w(i) + self.idle_w(i)) for i, share in limit.shares.items())
        return limit.fixed_w + (1 + limit.cooling) * nodes_w

    def room_w(self, limit: PowerLimit) -> float:
        return self.site.usable_w(limit) - self.load_w(limit)

    def describe_fullest(self) -> str:
        limit = min(self.site.limits, key=self.room_w)
        return f"{limit.name} carries {format_power(self.load_w(limit))} of {format_power(self.site.usable_w(limit))}"

    def bound_by(self) -> str | None:
        """The widest limit with no room for one more rack or node. If all nodes run, the one that holds the cap."""
        if not self.rack_size:
            return "the rack budget"
        if self.site.is_installed and not self.idle_nodes:
            higher = replace(self, gpu_w=self.gpu_w + 1)
            return None if higher.fits else min(self.site.limits, key=lambda x: higher.room_w(x) / x.budget_w).name

        def rank(limit: PowerLimit) -> tuple[int, float]:
            step_w = min(share * self.rack_size * self.node_w(group) for group, share in limit.shares.items())
            is_full = self.room_w(limit) < step_w * (1 + limit.cooling)
            return len(limit.shares) if is_full else 0, self.load_w(limit) / limit.budget_w

        return max(self.site.limits, key=rank).name


class Packer:
    """Where limits nest and nodes are alike, filling up is exact. Phases and crossed feeds take an integer program.

    A unit is what is added at a time: a rack, or a single node.
    """

    def __init__(self, empty: Packing) -> None:
        self._site = site = empty.site
        self._rooms_w = [empty.room_w(limit) / (1 + limit.cooling) + _SLACK_W for limit in site.limits]
        self._shares_of: list[dict[int, float]] = [{} for _ in site.groups]  # by group, then limit
        for row, limit in enumerate(site.limits):
            for group, share in limit.shares.items():
                self._shares_of[group][row] = share
        self._is_nested = _is_nested(site)
        self._solved: list[Packing] = []
        self.time_left_s, self.is_exact = SOLVER_S, True

    def pack(self, empty: Packing, *, evenly: bool = False) -> Packing:
        """`evenly` takes longer, and spreads the same number over the groups."""
        size, units = empty.rack_size, [0] * len(empty.nodes)
        if not size:
            return empty
        units_w = [size * (empty.node_w(i) - (self._site.options.idle_w or 0)) for i in range(len(units))]
        if not self._is_nested:
            if known := self._reuse_solution(empty):
                return known
            units = self._solve(units_w) or units
        self._fill(units, units_w, evenly=evenly)  # Even a solver leaves room, if it runs out of time.
        self._solved.append(replace(empty, nodes=tuple(size * count for count in units)))
        return self._solved[-1]

    def _reuse_solution(self, empty: Packing) -> Packing | None:
        """No more fit than at a lower draw. So an earlier answer that has that many, and still fits, is the best."""
        alike = [packing for packing in self._solved if packing.rack_size == empty.rack_size]
        most = min((packing.gpus for packing in alike if packing.gpu_w <= empty.gpu_w), default=math.inf)
        again = (replace(empty, nodes=packing.nodes) for packing in alike if packing.gpus >= most)
        return next((packing for packing in again if packing.fits), None)

    def _fill(self, units: list[int], units_w: list[float], *, evenly: bool) -> None:
        """Add units until no more fit. With `evenly`, groups that share a limit grow in turns."""
        left_w = list(self._rooms_w)

        def take(group: int, count: int) -> None:
            for row, share in self._shares_of[group].items():
                left_w[row] -= count * share * units_w[group]

        for group, count in enumerate(units):
            take(group, count)
        growing = list(range(len(units)))
        while growing:
            sharers = Counter(row for group in growing for row in self._shares_of[group]) if evenly else {}
            fair_w, grown = {row: left_w[row] / count for row, count in sharers.items()}, []
            for group in growing:
                installed, unit_w = self._site.groups[group].installed, units_w[group]
                most = installed - units[group] if installed else math.inf
                for row, share in self._shares_of[group].items():
                    most = min(most, left_w[row] / (share * unit_w))
                    if evenly:
                        most = min(most, max(1, fair_w[row] / (share * unit_w)))
                if most >= 1:
                    units[group] += int(most)
                    take(group, int(most))
                    grown.append(group)
            growing = grown if evenly else []

    def _solve(self, units_w: list[float]) -> list[int] | None:
        import highspy

        began_s, groups = time.monotonic(), self._site.groups
        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.setOptionValue("mip_rel_gap", 0.0)
        solver.setOptionValue("mip_heuristic_run_feasibility_jump", False)  # It takes longer than a small solve.
        solver.setOptionValue("mip_feasibility_tolerance", 1e-9)
        solver.setOptionValue("time_limit", _ONE_SOLVE_S if self.time_left_s > 0 else _HURRIED_SOLVE_S)
        count, columns = len(groups), np.arange(len(groups), dtype=np.int32)
        solver.addVars(count, np.zeros(count), np.array([group.installed or math.inf for group in groups], dtype=float))
        solver.changeColsCost(count, columns, np.array([-group.gpus for group in groups], dtype=float))
        solver.changeColsIntegrality(count, columns, np.ones(count, dtype=np.uint8))
        for limit, room_w in zip(self._site.limits, self._rooms_w, strict=True):
            loads_w = np.array([share * units_w[group] for group, share in limit.shares.items()])
            rows = np.array(list(limit.shares), dtype=np.int32)
            solver.addRow(-math.inf, room_w / loads_w.max(), len(rows), rows, loads_w / loads_w.max())
        solver.run()
        self.is_exact &= solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
        self.time_left_s -= time.monotonic() - began_s
        solution = solver.getSolution()
        return [round(value) for value in solution.col_value] if solution.value_valid else None


def _is_nested(site: Site) -> bool:
    """Whether each limit is a plain count of nodes, and any two cover separate groups or one covers the other's."""
    narrowest: dict[int, int] = {}  # by group, among the limits seen so far
    for row, limit in enumerate(sorted(site.limits, key=lambda limit: -len(limit.shares))):
        if len({(share, narrowest.get(group)) for group, share in limit.shares.items()}) != 1:
            return False
        narrowest |= dict.fromkeys(limit.shares, row)
    return len({(group.gpus, group.overhead_w) for group in site.groups}) == 1


class CapPlan:
    """The best cap, and those to show beside it. It searches every whole watt, the unit in which a limit is set."""

    def __init__(self, site: Site) -> None:
        self.site, mix = site, site.mix
        self.caps_w = caps_w = range(
            max(mix.lowest_w, math.ceil(site.min_cap_w)), int(min(mix.highest_w, site.max_cap_w)) + 1
        )
        if not caps_w:
            raise SlurmPowerError(
                f"the curves cover {mix.lowest_w} to {mix.highest_w} W, but the cap must be {site.min_cap_w:g} to "
                f"{site.max_cap_w:g} W; measure a curve in that range with `slurm-power profile`"
            )
        self._per_gpu = site.options.speed * mix.throughput(caps_w)
        # Noise aside, a higher cap never draws less, and the search relies on that.
        self._gpu_w = np.maximum.accumulate(mix.draw_w(caps_w)) if site.options.by_draw else np.array(caps_w)
        self._packer = Packer(self._empty(caps_w[0]))
        self._packed: dict[int, Packing] = {}
        self._check_room()
        self.best = self._search(self._allowed_caps_w())
        self.baseline, self.is_exact = self._find_baseline(), self._packer.is_exact
        measured = [cap_w for cap_w in mix.measured_caps_w if cap_w in caps_w]
        shown = {caps_w[0], *measured[:: len(measured) // _MAX_ROWS + 1], caps_w[-1]}
        self.shown = [self.at(cap_w) for cap_w in sorted({*shown, self.baseline.cap_w, self.best.cap_w})]

    def at(self, cap_w: int) -> Packing:
        if cap_w not in self._packed:
            self._packed[cap_w] = self._packer.pack(self._empty(cap_w))
        return self._packed[cap_w]

    def sample(self, most: int) -> list[Packing]:
        """For a plot. It has fewer points if the solver runs out of time."""
        caps_w = {round(cap_w) for cap_w in np.linspace(self.caps_w[0], self.caps_w[-1], most)}
        caps_w |= {packing.cap_w for packing in self.shown}
        return [self.at(cap_w) for cap_w in sorted(caps_w) if cap_w in self._packed or self._packer.time_left_s > 0]

    def gain(self, packing: Packing) -> float:
        return packing.throughput / self.baseline.throughput - 1

    @property
    def edge(self) -> str | None:
        """The end of the curves beyond which a better cap might lie. A bound of the hardware or the user is none."""
        site, best = self.site, self.best
        if best.cap_w == site.mix.highest_w < site.max_cap_w:
            return "highest"
        could_add_more = not site.is_installed or best.idle_nodes
        # Whole nodes leave watts over, which lift the best cap a little off the edge.
        is_lowest = best.gpus == self.shown[0].gpus
        return "lowest" if could_add_more and is_lowest and site.mix.lowest_w > site.min_cap_w else None

    def _empty(self, cap_w: int) -> Packing:
        i = cap_w - self.caps_w.start
        return Packing(self.site, cap_w, float(self._gpu_w[i]), float(self._per_gpu[i]), (0,) * len(self.site.groups))

    def _check_room(self) -> None:
        empty, idle_w = self._empty(self.caps_w[0]), self.site.options.idle_w
        if idle_w and idle_w >= min(map(empty.node_w, range(len(empty.nodes)))):
            raise SlurmPowerError(f"--idle-power {idle_w:g}W is no less than a node at work draws; give one node's")
        if not empty.fits:
            raise SlurmPowerError(f"before any planned GPU works, {empty.describe_fullest()}; check the other loads")
        if not empty.rack_size:
            raise SlurmPowerError(f"even at {empty.cap_w} W, --rack-budget is too small for its nodes; check it")

    def _allowed_caps_w(self) -> range:
        if not self.site.must_all_run:
            return self.caps_w

        def all_running(cap_w: int) -> Packing:
            return replace(self._empty(cap_w), nodes=tuple(group.installed for group in self.site.groups))

        if count := bisect.bisect_left(self.caps_w, True, key=lambda cap_w: not all_running(cap_w).fits):
            return self.caps_w[:count]
        raise SlurmPowerError(
            f"with all GPUs at {self.caps_w[0]} W, {all_running(self.caps_w[0]).describe_fullest()}; "
            "let some nodes idle with --idle-power, or measure lower caps"
        )

    def _search(self, caps_w: range) -> Packing:
        """Branch and bound: while racks keep their size, no cap of a span fits more GPUs than its lowest does.

        Of equally good caps it finds the lowest, which uses the least energy.
        """

        def bounded(low_w: int, high_w: int) -> tuple[float, int, int]:
            per_gpu = self._per_gpu[low_w - self.caps_w.start : high_w - self.caps_w.start + 1].max()
            return -float(f"{self.at(low_w).gpus * per_gpu:.12g}"), low_w, high_w

        by_size = itertools.groupby(caps_w, lambda cap_w: self._empty(cap_w).rack_size)
        spans = sorted(bounded(run[0], run[-1]) for run in (list(group) for _, group in by_size))
        while self._packer.time_left_s > 0:
            _, low_w, high_w = heapq.heappop(spans)
            if low_w == high_w:
                best = self.at(low_w)
                break
            middle_w = (low_w + high_w) // 2
            heapq.heappush(spans, bounded(low_w, middle_w))
            heapq.heappush(spans, bounded(middle_w + 1, high_w))
        else:
            self._packer.is_exact = False
            best = max((self.at(low_w) for _, low_w, _ in spans), key=lambda packing: packing.throughput)
        if not best.gpus:
            raise SlurmPowerError(
                f"even at {best.cap_w} W, no rack or node of {format_power(best.rack_size * best.node_w(0))} fits "
                f"within {min(self.site.limits, key=best.room_w).name}; check the units of the budget and the overheads"
            )
        if (even := self._packer.pack(self._empty(best.cap_w), evenly=True)).gpus >= best.gpus:
            self._packed[best.cap_w] = even
        return self.at(best.cap_w)

    def _find_baseline(self) -> Packing:
        """The cap that was asked for, else the highest at which anything fits."""
        asked_w, top_w = self.site.options.baseline_w, self.caps_w[-1]
        if not self.at(top_w).gpus:
            top_w = self.caps_w[bisect.bisect_left(self.caps_w, True, key=lambda cap_w: not self.at(cap_w).gpus) - 1]
        if asked_w and not (round(asked_w) in self.caps_w and self.at(round(asked_w)).gpus):
            raise SlurmPowerError(f"there is no plan at --baseline {asked_w:g}W; give {self.caps_w[0]}W to {top_w}W")
        return self.at(round(asked_w or top_w))
