"""Brings the probes' outcomes together, into findings and the heartbeat."""

import time
from collections.abc import Sequence

from slurm_power.agent.caps.node import View
from slurm_power.agent.health.heartbeat import Baseline
from slurm_power.agent.probes import gpus
from slurm_power.agent.probes.runner import Runner
from slurm_power.agent.probes.stalls import Stalls
from slurm_power.agent.probes.symptoms import Outcome, Probe
from slurm_power.agent.probes.tracker import Tracker
from slurm_power.config.checks import KERNEL_LOG
from slurm_power.config.schema import Config
from slurm_power.wire.messages import Finding, Inventory

# After a change of mode, standing faults are told again. The pause lets the watchdog take up the same change.
_RELOAD_S = 3.0
# These need no thread, since their readings are taken anyway. By name, with their checks.
_AT_HAND = {
    KERNEL_LOG: (KERNEL_LOG,),
    "(driver)": ("nvml",),
    "(gpus)": ("gpu-count", "gpu-recovery"),
    "(fabric)": ("fabric",),
}


class Checker:
    """Callers take turns: it has no lock of its own."""

    def __init__(self, node: str, config: Config) -> None:
        self.runner = Runner()
        self.notes: dict[str, str] = {}
        self._node = node
        self._config = config
        self._tracker = Tracker(node)
        self._checks = dict(_AT_HAND)
        self._outcomes: dict[str, Outcome] = {}
        self._shapes: dict[str, Inventory] = {}
        self._stalls = Stalls()
        self._has_joined_fabric = False

    def configure(self, config: Config, probes: Sequence[Probe]) -> None:
        is_reload, self._config = config is not self._config, config
        self.runner.plan([probe for probe in probes if not set(probe.checks) <= set(config.checks.off)])
        self._checks = _AT_HAND | {probe.name: probe.checks for probe in self.runner.probes}
        self._outcomes = {name: outcome for name, outcome in self._outcomes.items() if name in self._checks}
        self._shapes = {name: shape for name, shape in self._shapes.items() if name in self._checks}
        self._tracker.keep_only(self._checks, config.checks.off)
        if is_reload:
            self._tracker.repeat_by(time.monotonic() + _RELOAD_S)

    def is_enforced(self, check: str) -> bool:
        return self._config.checks.mode_of(check) == "enforce"

    def take(self, name: str, outcome: Outcome, *, at_epilog: bool = False) -> None:
        if not outcome.symptoms and outcome == self._outcomes.get(name) and self._tracker.is_empty:
            return  # A healthy node comes here several times a second.
        symptoms = [symptom for symptom in outcome.symptoms if symptom.check not in self._config.checks.off]
        self._tracker.take(name, outcome._replace(symptoms=symptoms), time.monotonic(), at_epilog=at_epilog)
        self._outcomes[name] = outcome
        self.notes.update(outcome.notes)
        if outcome.is_conclusive:
            self._shapes[name] = dict(outcome.shape)

    def expected_gpus(self, baseline: Baseline | None) -> int:
        hardware = self._config.tree.hardware.get(self._node)
        return max(hardware.gpus if hardware else 0, baseline.shape.get(gpus.COUNT, 0) if baseline else 0)

    def step(self, view: View, baseline: Baseline | None, *, at_epilog: bool) -> list[tuple[Finding, bool]]:
        """The findings that are due, each with whether it is the first of its fault."""
        timing, expected, now_s = self._config.checks.timing, self.expected_gpus(baseline), time.monotonic()

        def patiently(name: str, outcome: Outcome, timeout_s: float) -> Outcome:
            return self._stalls.allow_for(name, outcome, view.claims, time.time() - timeout_s, timing.stall_s)

        driver = gpus.judge_driver(view, expected, timing)
        self.take("(driver)", patiently("(driver)", driver, self._config.agent.nvml_timeout_s))
        fabric = gpus.judge_fabric(view, expected, timing, has_joined=self._has_joined_fabric)
        self._has_joined_fabric |= bool(view.gpus) and all(gpu.fabric == "ready" for gpu in view.gpus)
        self.take("(fabric)", fabric)
        self.take("(gpus)", gpus.judge_gpus(view, expected, timing), at_epilog=at_epilog)
        for probe, outcome, is_for_epilog in self.runner.collect(now_s):
            self.take(probe.name, patiently(probe.name, outcome, probe.timeout_s), at_epilog=is_for_epilog)
        if view.read_at:
            self.runner.start_due(baseline, now_s, is_idle=not view.claims)
        return list(self._tracker.findings(view, time.time(), now_s))

    def awaits_fabric(self) -> bool:
        """Whether it is still open if CUDA can start here. A driver that fails tells nothing of the fabric."""
        return self._tracker.is_in_doubt(lambda check: check in ("fabric", "nvml") and self.is_enforced(check))

    def faults(self) -> tuple[str, ...]:
        return self._tracker.keys(self.is_enforced)

    def is_checked(self, baseline: Baseline | None) -> bool:
        if not baseline or not self.runner.has_used(baseline, self.is_enforced):
            return False
        needed = (self._outcomes.get(name) for name, of in self._checks.items() if any(map(self.is_enforced, of)))
        has_said = all(outcome and outcome.is_conclusive for outcome in needed)
        return has_said and not self._tracker.is_in_doubt(self.is_enforced)

    def new_shape(self, baseline: Baseline | None) -> Inventory | None:
        """The node's shape, unless the baseline has it all."""
        shape = {key: count for part in self._shapes.values() for key, count in part.items()}
        return None if baseline and all(n <= baseline.shape.get(key, 0) for key, n in shape.items()) else shape
