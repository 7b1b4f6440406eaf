"""Finds what is wrong with a valid config, such as budgets that no cap can keep, for `config check` and `doctor`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from slurm_power.config.schema import Config
from slurm_power.config.tree import Rating, SafeCap
from slurm_power.config.types import TIERS
from slurm_power.slurm import hostlist
from slurm_power.units import format_power

_CHECK = "check its limit, other_load and its nodes' overhead, or move nodes off it"
# By code, the cases in which a device must stay within its budget, and the fix. The most serious comes first.
_CASES = {
    "overhead": ("with its GPUs left out", _CHECK),
    "gpu_min": ("with every GPU at its minimum", _CHECK),
    "floor": ("with every GPU at the floor", f"lower dimmer.floor, or {_CHECK}"),
    "partly_enforced": (
        "with enforced nodes at the floor and the others at their maximum",
        "enforce the dimmer on all its nodes, or on none",
    ),
    "normal_floor": ("full of normal jobs at their floor", "lower dimmer.normal_floor, or mix in lower tiers"),
    "critical_floor": ("full of critical jobs at their floor", "lower dimmer.critical_floor, or mix in lower tiers"),
}


@dataclass(frozen=True)
class ConfigProblem:
    """The daemons run in spite of it. With a `fault`, they cannot keep every budget."""

    level: Literal["warning", "fault"]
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
        tree, problems = self._tree, []
        if tree.devices and (nodes := hostlist.fold(tree.hardware.keys() - tree.feeds.keys())):
            message = f"{nodes} is in no [[device]], so dimmerd cannot dim it"
            problems.append(ConfigProblem("fault", "on_no_device", message, "add it to its panel", {"nodes": nodes}))
        problems += filter(None, map(self._shortfall, tree.devices))
        return sorted(problems, key=lambda problem: problem.level != "fault")

    def _shortfall(self, name: str) -> ConfigProblem | None:
        """A device's one problem: the most serious case that it fails, on the rating that fails it by most."""
        loads_w = {rating: self._loads_w(rating) for rating in self._tree.ratings_of(name)}
        usable_w = {rating: rating.budget_w({}) * self._config.dimmer.trigger_percent / 100 for rating in loads_w}
        for code in _CASES:
            if code == "partly_enforced" and self._enforced.isdisjoint(self._tree.nodes_under[name]):
                continue
            worst = max(loads_w, key=lambda rating: round(loads_w[rating][code] / usable_w[rating], 4))
            if (excess_w := loads_w[worst][code] - usable_w[worst]) > 1e-6:
                return self._describe(worst, loads_w[worst][code], excess_w, code)
        return None

    def _loads_w(self, rating: Rating) -> dict[str, float]:
        """What the rating carries in each case."""
        counts: dict[tuple[float, float, bool], float] = defaultdict(float)
        for node, share in rating.shares.items():
            kind = self._tree.hardware[node]
            counts[kind.gpu_min, kind.gpu_max, node in self._enforced] += share * kind.gpus
        loads_w = dict.fromkeys(_CASES, rating.overhead_w)
        for (min_w, max_w, is_enforced), gpus in counts.items():
            floor_w, *higher_floors_w = (max(min_w, self._config.dimmer.floor_w(tier, max_w)) for tier in TIERS)
            limits_w = (0, min_w, floor_w, floor_w if is_enforced else max_w, *higher_floors_w)
            for code, limit_w in zip(_CASES, limits_w, strict=True):
                loads_w[code] += gpus * limit_w
        return loads_w

    def _describe(self, rating: Rating, load_w: float, excess_w: float, code: str) -> ConfigProblem:
        dimmer, (case, fix) = self._config.dimmer, _CASES[code]
        facts: dict[str, object] = {"device": rating.device.name, "rating": rating.name}
        if rating.line is None:
            facts["excess_w"] = math.ceil(round(excess_w, 6))
            load, excess, limit = map(format_power, (load_w, max(1, excess_w), rating.device.budget))
        else:
            facts["excess_a"] = excess_a = math.ceil(round(10 * excess_w / rating.w_per_amp, 6)) / 10
            load, excess, limit = (f"{a:.1f} A" for a in (load_w / rating.w_per_amp, excess_a, rating.device.amps))
        message = f"{rating.name} carries {load} {case}, {excess} more than {dimmer.trigger_percent:g}% of its {limit}"
        faults = ("overhead", "gpu_min") if dimmer.below_floors else ("overhead", "gpu_min", "floor", "partly_enforced")
        return ConfigProblem("fault" if code in faults else "warning", code, message, fix, facts)
