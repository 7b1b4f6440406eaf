"""The probe that has NVML's slow queries made."""

import time
from collections.abc import Callable

from slurm_power.agent.caps.node import NodeCaps
from slurm_power.agent.health.diagnostics import as_json
from slurm_power.agent.probes.gpu_health import Examiner
from slurm_power.agent.probes.gpu_history import PastFile
from slurm_power.agent.probes.gpus import is_without_gpus
from slurm_power.agent.probes.symptoms import Outcome, Symptom, doubt, inconclusive, symptom
from slurm_power.config.schema import Config, for_node
from slurm_power.gpu.driver import Driver, NvmlUnavailableError
from slurm_power.gpu.records import Exam
from slurm_power.wire.messages import Inventory


class GpuProbe:
    def __init__(self, caps: NodeCaps, past: PastFile, expected_gpus: Callable[[], int]) -> None:
        self._caps = caps
        self._past = past
        self._expected_gpus = expected_gpus
        self._last: dict[str, Exam] = {}  # kept for a GPU that is lost, which is when the vendor asks for it
        self._newcomer: Driver | None = None
        self._mismatch: tuple[str, str | None] = ("", None)  # the library that was tried, and its refusal

    def run(self, config: Config, baseline: Inventory) -> Outcome:
        """When NVML fails as a whole, the readings of every second say so, and this says nothing."""
        view = self._caps.view
        if not view.gpus:
            return Outcome(is_conclusive=is_without_gpus(view, self._expected_gpus()))
        began_at, began_s = time.time(), time.monotonic()  # so that a reset during the queries mends what they found
        try:
            found = self._caps.examine()
        except NvmlUnavailableError:
            return inconclusive()
        with self._past.editing() as past:
            now_s = time.monotonic()
            examiner = Examiner(config.checks, baseline, began_at, now_s, now_s - began_s)
            outcome = examiner.judge(found.gpus, view.gpus, past)
        self._last |= {exam.uuid: exam for exam in found.gpus}
        notes = {"gpu-health.json": as_json({"driver": found.driver_version, "gpus": list(self._last.values())})}
        return outcome._replace(symptoms=[*outcome.symptoms, *self._upgrade(found.new_library, config)], notes=notes)

    def _upgrade(self, library: str, config: Config) -> list[Symptom]:
        """Our process keeps the old library, and can still set caps. Only a new one meets what a new job would."""
        if not library:
            return []
        if library != self._mismatch[0]:
            path = config.agent.nvml_library and for_node(config.agent.nvml_library, self._caps.name)
            self._newcomer = self._newcomer or Driver(path, config.agent.nvml_timeout_s)
            try:
                self._newcomer.read()
                self._mismatch = library, None
            except NvmlUnavailableError as error:
                if error.kind != "mismatch":
                    return [doubt("nvml", f"the library has changed, and a new process gets: {error}")]
                self._mismatch = library, str(error)
            finally:
                self._newcomer.close()
        refusal = self._mismatch[1]
        return [symptom("nvml-mismatch", refusal).lasting(config.checks.timing.confirm_s)] if refusal else []
