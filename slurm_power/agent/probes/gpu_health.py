"""What NVML's slow queries say of each GPU's memory, links and clocks. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slurm_power.agent.probes.gpu_history import GpuHistory, GpuPast
from slurm_power.agent.probes.symptoms import Outcome, Symptom, symptom
from slurm_power.config.checks import Checks
from slurm_power.gpu.records import Exam, Gpu
from slurm_power.wire.messages import Inventory

CHECKS = ("ecc", "remap", "nvlink", "pcie", "slowdown")
# Of the clock event reasons. 0x4 is a power cap, which is our own doing, and 0x20 the driver's thermal control.
_SLOWDOWN, _THERMAL_SLOWDOWN, _POWER_BRAKE = 0x8, 0x40, 0x80
_MAX_RETIRED_PAGES = 60  # The table holds 64.


@dataclass(frozen=True)
class Examiner:
    checks: Checks
    baseline: Inventory
    now: float  # when the queries began
    now_s: float  # on the monotonic clock, once the queries had ended
    took_s: float = 0

    def judge(self, exams: Sequence[Exam], gpus: Sequence[Gpu], past: GpuHistory) -> Outcome:
        """It brings `past` up to date."""
        by_uuid = {exam.uuid: exam for exam in exams}
        pairs = [(gpu, by_uuid[gpu.uuid]) for gpu in gpus if gpu.uuid in by_uuid]
        # MIG turns a GPU's links off, and with them the far ends on its neighbours.
        has_links = not any(exam.is_split for exam in exams)
        symptoms: list[Symptom] = []
        shape: Inventory = {}
        for gpu, exam in pairs:
            symptoms += [*self._ecc(gpu, exam, past.of(gpu.uuid)), *self._remaps(gpu, exam, past.of(gpu.uuid))]
            symptoms += self._clocks(gpu, exam)
            symptoms += self._compare(gpu, "nvlink-down", "nvlinks", exam.nvlinks if has_links else None, shape)
            symptoms += self._compare(gpu, "pcie-narrow", "pcie-lanes", exam.pcie_width or None, shape)
        return Outcome(symptoms, shape, is_conclusive=len(pairs) == len(gpus))

    def _ecc(self, gpu: Gpu, exam: Exam, past: GpuPast) -> Iterator[Symptom]:
        """Errors stop when the load does, so both kinds of count are held against the GPU until it is reset."""
        if exam.uncorrected is not None:
            if past.uncorrected is not None and exam.uncorrected > past.uncorrected:
                evidence = f"NVML: uncorrected ECC errors rose from {past.uncorrected} to {exam.uncorrected}"
                past.held["ecc-uncorrected"] = self.now, evidence
            past.uncorrected = exam.uncorrected
        if exam.corrected is not None:
            before, since_s = past.corrected or (exam.corrected, self.now_s)
            new, elapsed_s = exam.corrected - before, self.now_s - since_s
            if new > self.checks.gpu.max_corrected_per_min * max(1, elapsed_s / 60):
                past.held["ecc-rate"] = self.now, f"NVML: {new} corrected ECC errors in {elapsed_s:.0f} s"
            past.corrected = (exam.corrected, self.now_s) if new < 0 or elapsed_s >= 60 else (before, since_s)
        for code, (_, evidence) in past.held.items():
            yield symptom(code, evidence, gpu=gpu)
        if exam.is_sram_failing:
            yield symptom("ecc-sram", "NVML: the SRAM error threshold is exceeded", gpu=gpu)

    def _remaps(self, gpu: Gpu, exam: Exam, past: GpuPast) -> Iterator[Symptom]:
        if exam.is_remap_pending:
            past.remap_pending_at = self.now
            yield symptom("remap-pending", "NVML: a row's remap or a page's retirement is pending", gpu=gpu)
        elif exam.is_remap_pending is not None and past.remap_pending_at:
            if (past.reset_at or 0) < past.remap_pending_at:  # If not, the time of that reset is better known.
                past.note_reset(self.now, self.now_s - self.took_s)
            past.remap_pending_at = None
        if exam.has_remap_failed:
            yield symptom("remap-failed", f"NVML: a remap failed, with {exam.remapped_rows} rows remapped", gpu=gpu)
        if (exam.retired_pages or 0) >= _MAX_RETIRED_PAGES:
            yield symptom("pages-exhausted", f"NVML: {exam.retired_pages} pages are retired", gpu=gpu)

    def _clocks(self, gpu: Gpu, exam: Exam) -> Iterator[Symptom]:
        reasons, timing = exam.clock_reasons or 0, self.checks.timing
        if reasons & (_SLOWDOWN | _THERMAL_SLOWDOWN | _POWER_BRAKE):
            heat = "" if exam.temperature_c is None else f", at {exam.temperature_c} C"
            code = "power-brake" if reasons & _POWER_BRAKE else "hw-slowdown"
            found = symptom(code, f"NVML: clock event reasons {reasons:#x}{heat}", gpu=gpu)
            yield found.lasting(timing.confirm_s, timing.settle_s)

    def _compare(self, gpu: Gpu, code: str, what: str, count: int | None, shape: Inventory) -> Iterator[Symptom]:
        """By the slot and not the UUID, so that a new GPU is held to what the old one had."""
        if count is None or not gpu.pci:
            return
        key, timing = f"{what} {gpu.pci}", self.checks.timing
        if count:
            shape[key] = count
        if count < (usual := self.baseline.get(key, 0)):
            found = symptom(code, f"NVML: {count} {what} are up; the baseline has {usual}", gpu=gpu)
            yield found.lasting(timing.confirm_s, timing.settle_s)
