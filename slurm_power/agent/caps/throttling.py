"""Adds each cycle's clocks to the jobs that hold the GPUs, for `job` to say what slowed them. No I/O.

A reading stands for the time since the last. NVML's own counters of such time are on the way out, or need a new driver.
"""

from collections.abc import Sequence

from slurm_power.agent.caps.state import Claim
from slurm_power.gpu.records import Clocks, Gpu
from slurm_power.history.records import Span, Throttling

# NVML's clock event reasons.
_IDLE, _CLOCK_SETTING, _POWER_CAP, _HARDWARE, _SOFT_HEAT, _HARD_HEAT, _POWER_BRAKE = (
    0x1,
    0x2,
    0x4,
    0x8,
    0x20,
    0x40,
    0x80,
)
# The hardware's bit comes with the two before it, so the first that matches counts.
_SLOWDOWNS = {"power_brake": _POWER_BRAKE, "thermal": _SOFT_HEAT | _HARD_HEAT, "hardware": _HARDWARE}
_BUSY_PERCENT = 10
_NEAR_LIMIT = 0.97


def _is_busy(clocks: Clocks) -> bool:
    """A GPU that MIG has split gives no utilization."""
    if clocks.utilization is not None:
        return clocks.utilization >= _BUSY_PERCENT
    return not (clocks.reasons or 0) & _IDLE


def _is_at_limit(gpu: Gpu, clocks: Clocks) -> bool:
    is_near = bool(gpu.draw_w and gpu.enforced_w and gpu.draw_w >= _NEAR_LIMIT * gpu.enforced_w)
    return is_near if clocks.reasons is None else bool(clocks.reasons & _POWER_CAP)


def _add(pace: Throttling, gpu: Gpu, clocks: Clocks, elapsed_s: float) -> None:
    pace.watched_s = round(pace.watched_s + elapsed_s, 3)
    if not _is_busy(clocks):
        return
    # A clock that could not be read counts as the others' mean, since zero would look like lag.
    mean_mhz = pace.mhz_s / pace.busy_s if pace.mhz_s and pace.busy_s else clocks.mhz or 0
    pace.mhz_s = round(mean_mhz * pace.busy_s + (clocks.mhz or mean_mhz) * elapsed_s)
    pace.busy_s = round(pace.busy_s + elapsed_s, 3)
    pace.top_mhz = clocks.top_mhz or pace.top_mhz
    pace.limit_w_s += round((gpu.enforced_w or 0) * elapsed_s)
    reasons = clocks.reasons or 0
    slowdown = next((name for name, bits in _SLOWDOWNS.items() if reasons & bits), None)
    for name in filter(
        None, (slowdown, "power" * _is_at_limit(gpu, clocks), "setting" * bool(reasons & _CLOCK_SETTING))
    ):
        pace.held_s[name] = round(pace.held_s.get(name, 0) + elapsed_s, 3)


def add_paces(claim: Claim, span: Span | None, gpus: Sequence[Gpu], elapsed_s: float) -> None:
    """`span` is that of the limit which was in force."""
    usage = claim.usage
    read = [(gpu, gpu.clocks) for gpu in gpus if gpu.uuid in usage.gpus and gpu.clocks]
    for gpu, clocks in read:
        if not (pace := next((pace for pace in usage.paces if pace.index == gpu.index), None)):
            usage.paces.append(pace := Throttling(gpu.index))
        _add(pace, gpu, clocks, elapsed_s)
    if span and read:
        span.watched_s += elapsed_s
        if any(_is_busy(clocks) and _is_at_limit(gpu, clocks) and gpu.enforced_w == span.watts for gpu, clocks in read):
            span.bound_s += elapsed_s
