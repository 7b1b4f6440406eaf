"""Finds what is wrong with a valid config, such as budgets that no cap can keep, for `config check` and `doctor`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from slurm_power.config.safe_caps import SafeCap
from slurm_power.config.schema import Config
from slurm_power.config.tree import Rating
from slurm_power.config.types import TIERS, TierName
from slurm_power.slurm import hostlist
from slurm_power.units import format_power

Level = Literal["warning", "fault"]
_GpuCounts = dict[tuple[float, float, bool], float]  # by minimum, maximum, and whether they are enforced
_CHECK = "check its limit, other_load and its nodes' overhead, or move nodes off it"


@dataclass(frozen=True)
class ConfigProblem:
    """The daemons run in spite of it. With a `fault`, they cannot keep every budget."""

    level: Level
    code: str
    message: str
    fix: str
    facts: dict[str, object] = field(default_factory=dict)


def takeover_problems(config: Config) -> list[ConfigProblem]:
    hosts = config.controller.hosts
    if len(hosts) == 1 or config.paths.shared:
        return []
    message = f"with no shared folder, only the watchdog and prioritizer on {hosts[0]} act, and no standby sees a pause"
    fix = (
        "set `[paths] shared` to a folder that all controllers mount, and run `slurm-power install` on each, "
        "on a backup after `slurm-power config fetch`"
    )
    return [ConfigProblem("warning", "no_shared_folder", message, fix)]


def curve_problems(config: Config) -> Iterator[ConfigProblem]:
    for curve in config.dimmer.curve:
        kinds = [kind for kind in config.hardware if kind.gpus and curve.is_for(kind.gpu_max)]
        if not any(not curve.nodes or not curve.nodes.isdisjoint(kind.nodes) for kind in kinds):
            where = "none of its nodes has" if curve.nodes else "no [[hardware]] has"
            message = f"the curve {curve.name} is for GPUs of {curve.max_w:g} W, which {where}, so it is never used"
            fix = "set its gpu_max to the maximum of the GPUs that it was measured on"
            yield ConfigProblem("warning", "curve_unused", message, fix, {"curve": curve.name})


@dataclass(frozen=True)
class _Scenario:
    """A check that a device stays within its budget with every GPU at one limit."""

    level: Level
    code: str
    words: str
    fix: str
    limit_w: Callable[[float, float], float]  # from a GPU's minimum and maximum
    unenforced_at_max: bool = False

    def gpus_w(self, counts: _GpuCounts) -> float:
        return sum(
            count * (max_w if self.unenforced_at_max and not is_enforced else self.limit_w(min_w, max_w))
            for (min_w, max_w, is_enforced), count in counts.items()
        )


class TreeReview:
    def __init__(self, config: Config) -> None:
        self._config, self._tree = config, config.tree
        self._enforced = set(filter(config.always_dims, self._tree.feeds))

    def safe_caps(self) -> dict[SafeCap, list[str]]:
        """The nodes that have each safe cap, with the lowest cap first."""
        nodes = defaultdict(list)
        for node, cap in self._config.safe_caps().items():
            nodes[cap].append(node)
        return dict(sorted(nodes.items(), key=lambda item: item[0].cap_w))

    def problems(self) -> list[ConfigProblem]:
        """The power tree's problems, with the faults first."""
        scenarios = list(self._scenarios())
        shortfalls = filter(None, (self._shortfall(name, scenarios) for name in self._tree.devices))
        return sorted([*self._nodes_on_no_device(), *shortfalls], key=lambda problem: problem.level != "fault")

    def _usable_w(self, rating: Rating) -> float:
        return rating.budget_w({}) * self._config.dimmer.trigger_percent / 100

    def _nodes_on_no_device(self) -> Iterator[ConfigProblem]:
        tree = self._tree
        if tree.devices and (nodes := hostlist.fold(tree.hardware.keys() - tree.feeds.keys())):
            message = f"{nodes} is in no [[device]], so dimmerd cannot dim it"
            yield ConfigProblem("fault", "on_no_device", message, "add it to its panel", {"nodes": nodes})

    def _scenarios(self) -> Iterator[_Scenario]:
        """The most serious comes first."""
        dimmer = self._config.dimmer
        yield _Scenario("fault", "overhead", "with its GPUs left out", _CHECK, lambda *_: 0)
        yield _Scenario("fault", "gpu_min", "with every GPU at its minimum", _CHECK, lambda min_w, _: min_w)
        level: Level = "warning" if dimmer.below_floors else "fault"
        floor_w = self._floor_w("flexible")
        yield _Scenario(level, "floor", "with every GPU at the floor", f"lower dimmer.floor, or {_CHECK}", floor_w)
        words = "with enforced nodes at the floor and the others at their maximum"
        fix = "enforce the dimmer on all its nodes, or on none"
        yield _Scenario(level, "partly_enforced", words, fix, floor_w, unenforced_at_max=True)
        for tier in TIERS[1:]:
            words = f"when full of {tier} jobs at their floor"
            fix = f"lower dimmer.{tier}_floor, or leave part of it to lower tiers"
            yield _Scenario("warning", f"{tier}_floor", words, fix, self._floor_w(tier))

    def _floor_w(self, tier: TierName) -> Callable[[float, float], float]:
        return cache(lambda min_w, max_w: max(min_w, self._config.dimmer.floor_w(tier, max_w)))

    def _shortfall(self, name: str, scenarios: list[_Scenario]) -> ConfigProblem | None:
        """A device's one problem: the most serious scenario that it fails, on the rating that fails it by most."""
        gpus = {rating: self._gpus(rating) for rating in self._tree.ratings_of(name)}
        for scenario in scenarios:
            if scenario.unenforced_at_max and self._enforced.isdisjoint(self._tree.nodes_under[name]):
                continue
            loads_w = {rating: rating.overhead_w + scenario.gpus_w(counts) for rating, counts in gpus.items()}
            worst = max(loads_w, key=lambda rating: round(loads_w[rating] / self._usable_w(rating), 4))
            if loads_w[worst] > self._usable_w(worst) + 1e-6:
                return self._describe(worst, loads_w[worst], scenario)
        return None

    def _gpus(self, rating: Rating) -> _GpuCounts:
        counts: _GpuCounts = defaultdict(float)
        for node, share in rating.shares.items():
            kind = self._tree.hardware[node]
            counts[kind.gpu_min, kind.gpu_max, node in self._enforced] += share * kind.gpus
        return counts

    def _describe(self, rating: Rating, load_w: float, scenario: _Scenario) -> ConfigProblem:
        excess_w = load_w - self._usable_w(rating)
        facts: dict[str, object] = {"device": rating.device.name, "rating": rating.name}
        if rating.line is None:
            facts["excess_w"] = math.ceil(round(excess_w, 6))
            load, excess, limit = map(format_power, (load_w, max(1, excess_w), rating.device.budget))
        else:
            facts["excess_a"] = excess_a = math.ceil(round(10 * excess_w / rating.w_per_amp, 6)) / 10
            load, excess, limit = (f"{a:.1f} A" for a in (load_w / rating.w_per_amp, excess_a, rating.device.amps))
        percent = self._config.dimmer.trigger_percent
        message = f"{rating.name} carries {load} {scenario.words}, {excess} more than {percent:g}% of its {limit}"
        return ConfigProblem(scenario.level, scenario.code, message, scenario.fix, facts)
