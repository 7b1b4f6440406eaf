"""Judges the driver, the GPUs and their NVLink fabric by the reading that the caps take every second. No I/O."""

from collections.abc import Iterator

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.probes.symptoms import ProbeResult, Symptom, cannot_tell, inconclusive, symptom
from slurm_power.config.checks import Timing
from slurm_power.faults.nvidia import recovery_rule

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
