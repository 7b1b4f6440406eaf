"""Finds GPUs that take a limit and then draw far more. No I/O."""

from slurm_power.gpu.records import Gpu

# Healthy GPUs have been measured a fifth above a low limit.
_FAR_ABOVE = 1.25
_CONFIRM_S = 5.0
# A GPU is not cured because its job pauses for a checkpoint.
_REMEMBER_S = 300.0


def ignores_limit(gpu: Gpu, over_limit_s: dict[str, tuple[float, float]], now_s: float) -> bool:
    """`over_limit_s` is the memory between calls: by UUID, when it was first and last seen far above."""
    first_s, last_s = over_limit_s.pop(gpu.uuid, (now_s, now_s))
    if gpu.draw_w and gpu.limit_w and gpu.draw_w > _FAR_ABOVE * gpu.limit_w:
        last_s = now_s
    elif last_s - first_s < _CONFIRM_S or now_s - last_s > _REMEMBER_S:
        return False
    over_limit_s[gpu.uuid] = first_s, last_s
    return last_s - first_s >= _CONFIRM_S
