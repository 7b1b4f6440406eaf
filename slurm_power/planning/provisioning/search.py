"""Finds the cap with the highest total throughput: the GPUs that fit, times the throughput of each. No I/O."""

import bisect
import heapq
import itertools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from slurm_power.config.power import Hardware
from slurm_power.curves.mix import Mix
from slurm_power.errors import SlurmPowerError
from slurm_power.planning.provisioning.packing import Packer, Packing
from slurm_power.planning.provisioning.site import PowerLimit, Site
from slurm_power.units import format_power

_MAX_ROWS = 12


@dataclass(frozen=True, kw_only=True)
class PlanProblem:
    name: str = ""  # of a GPU generation
    site: Site
    mix: Mix
    speed: float = 1  # of one GPU at the mix's highest cap, against the other generations
    min_cap_w: float = 0
    max_cap_w: float | None = None
    hardware: Hardware | None = None  # the tree's, where that is what is planned for
    baseline_w: float | None = None
    idle_w: float | None = None  # None if every installed node must run
    by_draw: bool = False


@dataclass(frozen=True)
class Candidate:
    """One cap, the throughput of one GPU under it, and the GPUs that fit."""

    cap_w: int
    per_gpu: float
    packing: Packing

    @property
    def throughput(self) -> float:
        """In GPUs at the highest cap of the curves, times the generation's speed."""
        return self.packing.gpus * self.per_gpu

    @property
    def bound_by(self) -> PowerLimit | None:
        """The widest limit with no room for one more rack or node. If all nodes run, the one that holds the cap."""
        packing = self.packing
        if packing.site.is_installed and not packing.idle_nodes:
            higher = replace(packing, gpu_w=packing.gpu_w + 1)
            return None if higher.fits else min(packing.site.limits, key=lambda x: higher.room_w(x) / x.budget_w)

        def rank(limit: PowerLimit) -> tuple[int, float]:
            step_w = min(share * packing.rack_size * packing.node_w(group) for group, share in limit.shares.items())
            is_full = packing.room_w(limit) < step_w * (1 + limit.cooling)
            return len(limit.shares) if is_full else 0, packing.load_w(limit) / limit.budget_w

        return max(packing.site.limits, key=rank)


@dataclass(frozen=True, kw_only=True)
class CapPlan:
    problem: PlanProblem
    best: Candidate
    baseline: Candidate
    candidates: tuple[Candidate, ...]  # by cap: the best, the baseline, and the curves' own points
    edge: Literal["lowest", "highest"] | None  # of the curves, if the best might lie beyond it
    is_exact: bool

    def gain(self, candidate: Candidate) -> float:
        return candidate.throughput / self.baseline.throughput - 1


class CapSearch:
    """It searches every whole watt, since that is the unit in which a limit is set."""

    def __init__(self, problem: PlanProblem) -> None:
        self.problem, mix = problem, problem.mix
        lowest_w = max(mix.lowest_w, int(np.ceil(problem.min_cap_w)))
        highest_w = min(mix.highest_w, int(problem.max_cap_w or mix.highest_w))
        if lowest_w > highest_w:
            allowed = f"{problem.min_cap_w:g} W or more"
            if problem.max_cap_w:
                allowed = f"{problem.min_cap_w:g} to {problem.max_cap_w:g} W"
            raise SlurmPowerError(
                f"the curves cover {mix.lowest_w} to {mix.highest_w} W, but the cap must be {allowed}; "
                "measure a curve in that range with `slurm-power profile`"
            )
        self.caps_w = range(lowest_w, highest_w + 1)
        self._per_gpu = problem.speed * mix.throughput(self.caps_w)
        # Noise aside, a higher cap never draws less, and the search relies on that.
        self._gpu_w = np.maximum.accumulate(mix.draw_w(self.caps_w)) if problem.by_draw else np.array(self.caps_w)
        self._packer = Packer(problem.site, problem.idle_w or 0)
        self._packed: dict[float, Packing] = {}
        self._check_room()

    def candidate(self, cap_w: int) -> Candidate:
        gpu_w = self._counted_w(cap_w)
        if gpu_w not in self._packed:
            self._packed[gpu_w] = self._packer.pack(gpu_w)
        return Candidate(cap_w, float(self._per_gpu[cap_w - self.caps_w.start]), self._packed[gpu_w])

    def sample(self, most: int) -> list[Candidate]:
        """For a plot. It has fewer points if the solver runs out of time."""
        caps_w = sorted({round(cap_w) for cap_w in np.linspace(self.caps_w[0], self.caps_w[-1], most)})
        return [self.candidate(cap_w) for cap_w in caps_w if not self._packer.is_out_of_time]

    def plan(self) -> CapPlan:
        allowed = self._allowed_caps_w()
        best, is_complete = self._best(allowed)
        if not best.packing.gpus:
            raise SlurmPowerError(self._why_nothing_fits())
        if (even := self._packer.pack(best.packing.gpu_w, evenly=True)).gpus >= best.packing.gpus:
            best = replace(best, packing=even)
        baseline, is_exact = self._baseline(), is_complete and self._packer.is_exact
        measured = [cap_w for cap_w in self.problem.mix.measured_caps_w if cap_w in self.caps_w]
        shown = {self.caps_w[0], *measured[:: len(measured) // _MAX_ROWS + 1], self.caps_w[-1]}
        candidates = {cap_w: self.candidate(cap_w) for cap_w in shown} | {baseline.cap_w: baseline, best.cap_w: best}
        return CapPlan(
            problem=self.problem,
            best=best,
            baseline=baseline,
            candidates=tuple(candidates[cap_w] for cap_w in sorted(candidates)),
            edge=self._edge(best),
            is_exact=is_exact,
        )

    def _counted_w(self, cap_w: int) -> float:
        return float(self._gpu_w[cap_w - self.caps_w.start])

    def _check_room(self) -> None:
        site, idle_w = self.problem.site, self.problem.idle_w
        least_w = min(group.overhead_w + group.gpus * self._gpu_w[0] for group in site.groups)
        if idle_w and idle_w >= least_w:
            raise SlurmPowerError(
                f"--idle-power {idle_w:g}W is no less than a node at work draws ({least_w:g} W); give one node's figure"
            )
        if overloaded := self._packer.overloaded():
            limit, load_w = overloaded
            raise SlurmPowerError(
                f"{limit.name} has {format_power(site.usable_w(limit))} to use, but carries {format_power(load_w)} "
                "before any planned GPU works; check its limit and the other loads"
            )

    def _allowed_caps_w(self) -> range:
        site = self.problem.site
        if not site.is_installed or self.problem.idle_w is not None:
            return self.caps_w

        def is_too_high(cap_w: int) -> bool:
            return not self._packer.all_running(self._counted_w(cap_w)).fits

        if count := bisect.bisect_left(self.caps_w, True, key=is_too_high):
            return self.caps_w[:count]
        packing = self._packer.all_running(self._counted_w(self.caps_w[0]))
        limit = min(site.limits, key=packing.room_w)
        raise SlurmPowerError(
            f"at {self.caps_w[0]} W, the lowest cap that can be planned for, all {site.installed_gpus:,} GPUs put "
            f"{format_power(packing.load_w(limit))} on {limit.name}, which has {format_power(site.usable_w(limit))} "
            "to use; let some nodes idle with --idle-power, or measure lower caps"
        )

    def _best(self, caps_w: range) -> tuple[Candidate, bool]:
        """Branch and bound: while racks keep their size, no cap of a span fits more GPUs than its lowest does.

        Of equally good caps it finds the lowest, which uses the least energy. Also returns whether it finished.
        """

        def bounded(low_w: int, high_w: int) -> tuple[float, int, int]:
            per_gpu = self._per_gpu[low_w - self.caps_w.start : high_w - self.caps_w.start + 1].max()
            return -float(f"{self.candidate(low_w).packing.gpus * per_gpu:.12g}"), low_w, high_w

        by_size = itertools.groupby(caps_w, lambda cap_w: self._packer.rack_size(self._counted_w(cap_w)))
        spans = sorted(bounded(run[0], run[-1]) for run in (list(group) for _, group in by_size))
        while not self._packer.is_out_of_time:
            _, low_w, high_w = heapq.heappop(spans)
            if low_w == high_w:
                return self.candidate(low_w), True
            middle_w = (low_w + high_w) // 2
            heapq.heappush(spans, bounded(low_w, middle_w))
            heapq.heappush(spans, bounded(middle_w + 1, high_w))
        return max((self.candidate(low_w) for _, low_w, _ in spans), key=lambda candidate: candidate.throughput), False

    def _baseline(self) -> Candidate:
        """The cap that was asked for, else the highest at which anything fits."""
        asked_w = self.problem.baseline_w
        if asked_w is None:
            if (highest := self.candidate(self.caps_w[-1])).packing.gpus:
                return highest
            count = bisect.bisect_left(self.caps_w, True, key=lambda cap_w: not self.candidate(cap_w).packing.gpus)
            return self.candidate(self.caps_w[count - 1])
        if round(asked_w) not in self.caps_w:
            span = f"{self.caps_w[0]}W to {self.caps_w[-1]}W"
            raise SlurmPowerError(f"--baseline {asked_w:g}W is outside the caps that can be planned for; give {span}")
        if not (candidate := self.candidate(round(asked_w))).packing.gpus:
            raise SlurmPowerError(f"nothing fits at --baseline {asked_w:g}W, so there is no gain over it; lower it")
        return candidate

    def _edge(self, best: Candidate) -> Literal["lowest", "highest"] | None:
        """A bound that the hardware or the user has set is no edge: nothing beyond it could be chosen."""
        problem, mix = self.problem, self.problem.mix
        if best.cap_w == mix.highest_w and mix.highest_w < (problem.max_cap_w or np.inf):
            return "highest"
        could_add_more = not problem.site.is_installed or best.packing.idle_nodes
        # Whole nodes leave watts over, which lift the best cap a little off the edge.
        is_lowest = best.packing.gpus == self.candidate(self.caps_w[0]).packing.gpus
        return "lowest" if could_add_more and is_lowest and mix.lowest_w > problem.min_cap_w else None

    def _why_nothing_fits(self) -> str:
        site, cap_w = self.problem.site, self.caps_w[0]
        packing = self.candidate(cap_w).packing
        if not packing.rack_size:
            return f"even at {cap_w} W per GPU, --rack-budget is too small for its nodes; check it and their overhead"
        unit = "rack" if site.design.has_racks and not site.is_installed else "node"
        return (
            f"even at {cap_w} W per GPU, no {unit} of {format_power(packing.rack_size * packing.node_w(0))} fits "
            f"within {min(site.limits, key=packing.room_w).name}; check the units of the budget and the overheads"
        )
