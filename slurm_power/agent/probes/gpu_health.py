"""Judges the driver, GPUs and fabric by each second's reading, and memory, links and clocks by NVML's slow queries."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from slurm_power.agent.caps.node import NodeCaps, NodeSnapshot
from slurm_power.agent.probes.gpu_history import GpuHistory, GpuHistoryFile, GpuRecord
from slurm_power.agent.probes.symptoms import ProbeResult, Symptom, as_json, cannot_tell, inconclusive, symptom
from slurm_power.config.checks import Checks, Timing
from slurm_power.config.schema import Config, for_node
from slurm_power.faults.nvidia import recovery_rule
from slurm_power.gpu.driver import Driver, NvmlUnavailableError
from slurm_power.gpu.records import ClockReason, Gpu, GpuHealth, slowdown_cause
from slurm_power.wire.messages import Inventory

COUNT = "gpus"  # its key in the inventory
# A driver that is being reloaded may list only some of its GPUs for a moment.
_VANISHED_S = 2.0


def is_without_gpus(view: NodeSnapshot, expected: int) -> bool:
    """Such a node has no NVML either, and that is no fault."""
    return view.read_at > 0 and not (view.known_gpus or expected)


def judge_driver(view: NodeSnapshot, expected: int, timing: Timing) -> ProbeResult:
    error = view.nvml_error
    if not view.read_at or (error and error.kind in ("paused", "starting")):
        return inconclusive()
    if error and error.kind == "mismatch":
        return ProbeResult([symptom("nvml-mismatch", str(error)).lasting(timing.confirm_s)])
    if not error or (error.kind != "hang" and is_without_gpus(view, expected)):
        return ProbeResult()
    alert = cannot_tell("nvml", str(error))
    if error.kind == "other":
        return inconclusive(alert)
    return ProbeResult([alert, symptom(f"nvml-{error.kind}", str(error)).lasting(timing.hang_s)])


def judge_gpus(view: NodeSnapshot, expected: int, timing: Timing) -> ProbeResult:
    if view.nvml_error or not view.read_at:
        return ProbeResult(is_conclusive=is_without_gpus(view, expected))
    symptoms = list(_symptoms_of_each_gpu(view, timing))
    if (count := len(view.known_gpus)) < expected:
        evidence = f"NVML lists {count} GPUs, but the node should have {expected}"
        symptoms.append(symptom("gpu-missing", evidence).lasting(timing.confirm_s))
    is_whole = not any(gpu.is_forbidden for gpu in view.gpus)
    return ProbeResult(symptoms, {COUNT: count} if count else {}, is_whole)


def _symptoms_of_each_gpu(view: NodeSnapshot, timing: Timing) -> Iterator[Symptom]:
    for gpu in view.gpus:
        if gpu.is_lost:
            yield symptom("gpu-lost", f"NVML: {gpu.error}", gpu=gpu)
        elif gpu.recovery_action:
            yield Symptom(recovery_rule(gpu.recovery_action), f"NVML: recovery action {gpu.recovery_action}", gpu=gpu)
        elif gpu.is_forbidden:
            yield cannot_tell("gpu-count", f"NVML, of gpu{gpu.index}: {gpu.error}")
        elif gpu.error:
            yield symptom("gpu-unreadable", f"NVML: {gpu.error}", gpu=gpu).lasting(timing.confirm_s)
    if len(view.gpus) < len(view.known_gpus) and not any(gpu.error for gpu in view.gpus):
        listed = {gpu.uuid for gpu in view.gpus}
        for gpu in view.known_gpus:
            if gpu.uuid not in listed:
                yield symptom("gpu-lost", "NVML no longer lists it", gpu=gpu).lasting(_VANISHED_S, is_urgent=True)


def judge_fabric(view: NodeSnapshot, expected: int, timing: Timing, *, has_joined: bool) -> ProbeResult:
    """`has_joined` is whether the GPUs have been ready before. If not, Fabric Manager may still be starting."""
    if view.nvml_error or not view.read_at:
        return ProbeResult(is_conclusive=is_without_gpus(view, expected))
    symptoms = []
    for state in ("pending", "failed"):
        if found := [str(gpu.index) for gpu in view.gpus if gpu.fabric == state]:
            evidence = f"NVML: the fabric registration of GPU {','.join(found)} is {state}"
            may_be_starting = state == "pending" and not has_joined and not view.claims
            grace_s = timing.confirm_s + timing.hang_s if may_be_starting else 0
            symptoms.append(symptom(f"fabric-{state}", evidence).lasting(grace_s))
    return ProbeResult(symptoms)


CHECKS = ("ecc", "remap", "nvlink", "pcie", "slowdown")
# A power cap is our own doing and the driver's thermal control is routine, so neither is a fault.
_FAULTY_CLOCKS = ClockReason.HARDWARE | ClockReason.HARDWARE_THERMAL | ClockReason.POWER_BRAKE
_MAX_RETIRED_PAGES = 60  # The table holds 64.


@dataclass(frozen=True)
class GpuHealthChecker:
    """Finds the symptoms in one round of queries. No I/O."""

    checks: Checks
    expected: Inventory
    now: float  # when the queries began
    now_s: float  # on the monotonic clock, once the queries had ended
    took_s: float = 0

    def judge(self, readings: Sequence[GpuHealth], gpus: Sequence[Gpu], history: GpuHistory) -> ProbeResult:
        """It also brings `history` up to date."""
        by_uuid = {health.uuid: health for health in readings}
        pairs = [(gpu, by_uuid[gpu.uuid]) for gpu in gpus if gpu.uuid in by_uuid]
        # MIG turns a GPU's links off, and with them the far ends on its neighbours.
        has_links = not any(health.is_split for health in readings)
        symptoms: list[Symptom] = []
        inventory: Inventory = {}
        for gpu, health in pairs:
            symptoms += self._ecc(gpu, health, history.of(gpu.uuid))
            symptoms += self._remaps(gpu, health, history.of(gpu.uuid))
            symptoms += self._clocks(gpu, health)
            symptoms += self._compare(gpu, "nvlink-down", "nvlinks", health.nvlinks if has_links else None, inventory)
            symptoms += self._compare(gpu, "pcie-narrow", "pcie-lanes", health.pcie_width or None, inventory)
        return ProbeResult(symptoms, inventory, is_conclusive=len(pairs) == len(gpus))

    def _ecc(self, gpu: Gpu, health: GpuHealth, record: GpuRecord) -> Iterator[Symptom]:
        """Errors stop when the load does, so both kinds of count are latched until the GPU is reset."""
        if health.uncorrected is not None:
            if record.uncorrected is not None and health.uncorrected > record.uncorrected:
                evidence = f"NVML: uncorrected ECC errors rose from {record.uncorrected} to {health.uncorrected}"
                record.latched["ecc-uncorrected"] = self.now, evidence
            record.uncorrected = health.uncorrected
        if health.corrected is not None:
            before, since_s = record.corrected or (health.corrected, self.now_s)
            new, elapsed_s = health.corrected - before, self.now_s - since_s
            if new > self.checks.gpu.max_corrected_per_min * max(1, elapsed_s / 60):
                record.latched["ecc-rate"] = self.now, f"NVML: {new} corrected ECC errors in {elapsed_s:.0f} s"
            is_window_over = new < 0 or elapsed_s >= 60
            record.corrected = (health.corrected, self.now_s) if is_window_over else (before, since_s)
        for code, (_, evidence) in record.latched.items():
            yield symptom(code, evidence, gpu=gpu)
        if health.is_sram_failing:
            yield symptom("ecc-sram", "NVML: the SRAM error threshold is exceeded", gpu=gpu)

    def _remaps(self, gpu: Gpu, health: GpuHealth, record: GpuRecord) -> Iterator[Symptom]:
        if health.is_remap_pending:
            record.remap_pending_at = self.now
            yield symptom("remap-pending", "NVML: a row's remap or a page's retirement is pending", gpu=gpu)
        elif health.is_remap_pending is not None and record.remap_pending_at:
            if (record.reset_at or 0) < record.remap_pending_at:  # If not, the time of that reset is better known.
                record.note_reset(self.now, self.now_s - self.took_s)
            record.remap_pending_at = None
        if health.has_remap_failed:
            yield symptom("remap-failed", f"NVML: a remap failed, with {health.remapped_rows} rows remapped", gpu=gpu)
        if (health.retired_pages or 0) >= _MAX_RETIRED_PAGES:
            yield symptom("pages-exhausted", f"NVML: {health.retired_pages} pages are retired", gpu=gpu)

    def _clocks(self, gpu: Gpu, health: GpuHealth) -> Iterator[Symptom]:
        reasons, timing = health.clock_reasons or 0, self.checks.timing
        if reasons & _FAULTY_CLOCKS:
            heat = "" if health.temperature_c is None else f", at {health.temperature_c} C"
            code = "power-brake" if slowdown_cause(reasons) == "power_brake" else "hw-slowdown"
            found = symptom(code, f"NVML: clock event reasons {reasons:#x}{heat}", gpu=gpu)
            yield found.lasting(timing.confirm_s, timing.settle_s)

    def _compare(self, gpu: Gpu, code: str, what: str, count: int | None, inventory: Inventory) -> Iterator[Symptom]:
        """Add `count` to `inventory`, and report a loss. By PCI slot, so that a new GPU must match the old one."""
        if count is None or not gpu.pci:
            return
        key, timing = f"{what} {gpu.pci}", self.checks.timing
        if count:
            inventory[key] = count
        if count < (usual := self.expected.get(key, 0)):
            found = symptom(code, f"NVML: {count} {what} are up; the baseline has {usual}", gpu=gpu)
            yield found.lasting(timing.confirm_s, timing.settle_s)


class GpuProbe:
    def __init__(self, caps: NodeCaps, history: GpuHistoryFile, expected_gpus: Callable[[], int]) -> None:
        self._caps = caps
        self._history = history
        self._expected_gpus = expected_gpus
        self._last: dict[str, GpuHealth] = {}  # kept for a GPU that is lost, which is when the vendor asks for it
        self._fresh_driver: Driver | None = None
        self._mismatch: tuple[str, str | None] = ("", None)  # the library that was tried, and its refusal

    def run(self, config: Config, expected: Inventory) -> ProbeResult:
        """When NVML fails as a whole, the readings of every second report that, so this one does not."""
        view = self._caps.view
        if not view.gpus:
            return ProbeResult(is_conclusive=is_without_gpus(view, self._expected_gpus()))
        began_at, began_s = time.time(), time.monotonic()  # so that a reset during the queries clears what they found
        try:
            found = self._caps.examine()
        except NvmlUnavailableError:
            return inconclusive()
        with self._history.editing() as history:
            now_s = time.monotonic()
            checker = GpuHealthChecker(config.checks, expected, began_at, now_s, now_s - began_s)
            result = checker.judge(found.gpus, view.gpus, history)
        self._last |= {health.uuid: health for health in found.gpus}
        diagnostics = {"gpu-health.json": as_json({"driver": found.driver_version, "gpus": list(self._last.values())})}
        symptoms = [*result.symptoms, *self._check_new_library(found.new_library, config)]
        return result._replace(symptoms=symptoms, diagnostics=diagnostics)

    def _check_new_library(self, library: str, config: Config) -> list[Symptom]:
        """Our process keeps the old library, and can still set caps. Only a new one meets what a new job would."""
        if not library:
            return []
        if library != self._mismatch[0]:
            path = config.agent.nvml_library and for_node(config.agent.nvml_library, self._caps.name)
            self._fresh_driver = self._fresh_driver or Driver(path, config.agent.nvml_timeout_s)
            try:
                self._fresh_driver.read()
                self._mismatch = library, None
            except NvmlUnavailableError as error:
                if error.kind != "mismatch":
                    return [cannot_tell("nvml", f"the library has changed, and a new process gets: {error}")]
                self._mismatch = library, str(error)
            finally:
                self._fresh_driver.close()
        refusal = self._mismatch[1]
        return [symptom("nvml-mismatch", refusal).lasting(config.checks.timing.confirm_s)] if refusal else []
