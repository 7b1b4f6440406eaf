"""Collects the probes' results into the node's open faults and its hardware inventory."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.caps.state import Claim
from slurm_power.agent.health.findings import DueFinding, ProbedFaults
from slurm_power.agent.probes import gpu_readings
from slurm_power.agent.probes.runner import ExpectedInventory, Probe, ProbeRunner
from slurm_power.agent.probes.symptoms import ProbeResult
from slurm_power.config.checks import KERNEL_LOG
from slurm_power.config.schema import Config
from slurm_power.wire.messages import Inventory

# After a change of mode, open faults are sent again. The pause lets the watchdog take up the same change.
_RELOAD_S = 3.0
# These probes need no thread, since their readings are taken anyway. By name, with their checks.
_THREADLESS = {
    KERNEL_LOG: (KERNEL_LOG,),
    "(driver)": ("nvml",),
    "(gpus)": ("gpu-count", "gpu-recovery"),
    "(fabric)": ("fabric",),
}
_NVML_HANG = "nvml-hang"


@dataclass
class _Stall:
    began_at: float
    runs: set[tuple[int, int]]  # the jobs that were there then, with their restart counts
    excused_s: float = 0


class NvmlStalls:
    """Tells a driver that hangs from one that a job is holding up.

    While a job pins host memory, the driver answers nobody: 700 GB have taken 12 minutes.
    """

    def __init__(self) -> None:
        self._stalls: dict[str, _Stall] = {}  # by the probe that NVML does not answer

    def allow_for(
        self, probe: str, result: ProbeResult, claims: Iterable[Claim], asked_at: float, stall_s: float
    ) -> ProbeResult:
        """The result, with up to `stall_s` allowed before a hang counts as a fault.

        Only the jobs that were there when the stall began excuse it, or a stream of new ones would for ever.
        The usual time follows their end: a job that is cancelled ends with its stall, before NVML has answered.
        """
        if not any(symptom.rule.code == _NVML_HANG for symptom in result.symptoms):
            self._stalls.pop(probe, None)
            return result
        started_at = {(claim.usage.job_id, claim.usage.attempt): claim.usage.started_at for claim in claims}
        present = {run for run, at in started_at.items() if at <= asked_at}
        stall = self._stalls.setdefault(probe, _Stall(asked_at, present))
        excused_s = stall.excused_s
        if not stall.runs.isdisjoint(started_at):
            excused_s, stall.excused_s = stall_s, asked_at - stall.began_at
        symptoms = []
        for symptom in result.symptoms:
            if symptom.rule.code == _NVML_HANG:
                symptom = symptom.lasting(max(symptom.confirm_s, min(stall_s, excused_s + symptom.confirm_s)))
            symptoms.append(symptom)
        return result._replace(symptoms=symptoms)


class NodeChecks:
    """It has no lock of its own; the monitor's covers it."""

    def __init__(self, node: str, config: Config) -> None:
        self.runner = ProbeRunner()
        self.diagnostics: dict[str, str] = {}  # the probes' latest raw readings, by file name
        self._node = node
        self._config = config
        self._faults = ProbedFaults(node)
        self._stalls = NvmlStalls()
        self._has_joined_fabric = False
        # These three are by probe.
        self._checks = dict(_THREADLESS)
        self._results: dict[str, ProbeResult] = {}
        self._inventories: dict[str, Inventory] = {}

    def configure(self, config: Config, probes: Sequence[Probe]) -> None:
        is_reload, self._config = config is not self._config, config
        self.runner.set_probes([probe for probe in probes if not set(probe.checks) <= set(config.checks.off)])
        self._checks = _THREADLESS | {probe.name: probe.checks for probe in self.runner.probes}
        self._results = {name: result for name, result in self._results.items() if name in self._checks}
        self._inventories = {name: counts for name, counts in self._inventories.items() if name in self._checks}
        self._faults.keep_only(self._checks, config.checks.off)
        if is_reload:
            self._faults.repeat_by(time.monotonic() + _RELOAD_S)

    def is_enforced(self, check: str) -> bool:
        return self._config.checks.mode_of(check) == "enforce"

    def add_result(self, probe: str, result: ProbeResult, *, at_epilog: bool = False) -> None:
        if not result.symptoms and result == self._results.get(probe) and self._faults.is_empty:
            return  # A healthy node comes here several times a second.
        symptoms = [symptom for symptom in result.symptoms if symptom.check not in self._config.checks.off]
        self._faults.update(probe, result._replace(symptoms=symptoms), time.monotonic(), at_epilog=at_epilog)
        self._results[probe] = result
        self.diagnostics.update(result.diagnostics)
        if result.is_conclusive:
            self._inventories[probe] = dict(result.inventory)

    def expected_gpus(self, expected: ExpectedInventory | None) -> int:
        hardware = self._config.tree.hardware.get(self._node)
        return max(hardware.gpus if hardware else 0, expected.counts.get(gpu_readings.COUNT, 0) if expected else 0)

    def run(self, view: NodeSnapshot, expected: ExpectedInventory | None, *, at_epilog: bool) -> list[DueFinding]:
        """Judge the latest readings, start the probes that are due, and return the findings to send."""
        timing, gpu_count, now_s = self._config.checks.timing, self.expected_gpus(expected), time.monotonic()

        def allowing_stalls(probe: str, result: ProbeResult, timeout_s: float) -> ProbeResult:
            return self._stalls.allow_for(probe, result, view.claims, time.time() - timeout_s, timing.stall_s)

        driver = gpu_readings.judge_driver(view, gpu_count, timing)
        self.add_result("(driver)", allowing_stalls("(driver)", driver, self._config.agent.nvml_timeout_s))
        self.add_result(
            "(fabric)", gpu_readings.judge_fabric(view, gpu_count, timing, has_joined=self._has_joined_fabric)
        )
        self._has_joined_fabric |= bool(view.gpus) and all(gpu.fabric == "ready" for gpu in view.gpus)
        self.add_result("(gpus)", gpu_readings.judge_gpus(view, gpu_count, timing), at_epilog=at_epilog)
        for probe, result, is_for_epilog in self.runner.collect(now_s):
            self.add_result(probe.name, allowing_stalls(probe.name, result, probe.timeout_s), at_epilog=is_for_epilog)
        if view.read_at:
            self.runner.start_due(expected, now_s, is_idle=not view.claims)
        return list(self._faults.findings(view, time.time(), now_s))

    def awaits_fabric(self) -> bool:
        """Whether it is still unknown if CUDA can start here. A driver that fails shows nothing of the fabric."""
        return self._faults.has_unconfirmed(lambda check: check in ("fabric", "nvml") and self.is_enforced(check))

    def open_faults(self) -> tuple[str, ...]:
        return self._faults.open_keys(self.is_enforced)

    def is_checked(self, expected: ExpectedInventory | None) -> bool:
        """Whether every enforced check has a firm result, so that no open fault means a healthy node."""
        if not expected or not self.runner.has_compared_with(expected, self.is_enforced):
            return False
        for probe, checks in self._checks.items():
            result = self._results.get(probe)
            if any(map(self.is_enforced, checks)) and not (result and result.is_conclusive):
                return False
        return not self._faults.has_unconfirmed(self.is_enforced)

    def inventory_to_report(self, expected: ExpectedInventory | None) -> Inventory | None:
        """What the probes have counted, or None if the watchdog already expects all of it."""
        inventory = {key: count for part in self._inventories.values() for key, count in part.items()}
        if expected and all(count <= expected.counts.get(key, 0) for key, count in inventory.items()):
            return None
        return inventory
