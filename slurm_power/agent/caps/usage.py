"""Adds each pass's time, energy and throttling to the jobs that held the GPUs, for `slurm-power job`. No I/O.

A reading of the clocks stands for the time since the last. NVML's own counters of throttled time are deprecated, and
their successors need a new driver.
"""

from collections import Counter
from collections.abc import Sequence

from slurm_power.agent.caps.state import BootState, Claim
from slurm_power.gpu.records import ClockReason, Clocks, Gpu, slowdown_cause
from slurm_power.history.records import LimitSpan, Throttling

_MAX_LATE_S = 4.0  # A reading of the clocks cannot speak for a longer gap, as when only the hooks run.
_BUSY_PERCENT = 10
_NEAR_LIMIT = 0.97


def _is_busy(clocks: Clocks) -> bool:
    """A GPU that MIG has split gives no utilization."""
    if clocks.utilization is not None:
        return clocks.utilization >= _BUSY_PERCENT
    return not (clocks.reasons or 0) & ClockReason.IDLE


def _is_at_limit(gpu: Gpu, clocks: Clocks) -> bool:
    is_near = bool(gpu.draw_w and gpu.enforced_w and gpu.draw_w >= _NEAR_LIMIT * gpu.enforced_w)
    return is_near if clocks.reasons is None else bool(clocks.reasons & ClockReason.POWER_CAP)


def _add_reading(throttling: Throttling, gpu: Gpu, clocks: Clocks, elapsed_s: float) -> None:
    throttling.watched_s = round(throttling.watched_s + elapsed_s, 3)
    if not _is_busy(clocks):
        return
    # A clock that could not be read counts as the others' mean, since zero would look like lag.
    mean_mhz = throttling.mhz_s / throttling.busy_s if throttling.mhz_s and throttling.busy_s else clocks.mhz or 0
    throttling.mhz_s = round(mean_mhz * throttling.busy_s + (clocks.mhz or mean_mhz) * elapsed_s)
    throttling.busy_s = round(throttling.busy_s + elapsed_s, 3)
    throttling.top_mhz = clocks.top_mhz or throttling.top_mhz
    throttling.limit_w_s += round((gpu.enforced_w or 0) * elapsed_s)
    reasons = clocks.reasons or 0
    at_limit, is_set = _is_at_limit(gpu, clocks), reasons & ClockReason.CLOCK_SETTING
    for name in filter(None, (slowdown_cause(reasons), "power" if at_limit else None, "setting" if is_set else None)):
        throttling.held_s[name] = round(throttling.held_s.get(name, 0) + elapsed_s, 3)


def _add_throttling(claim: Claim, span: LimitSpan | None, gpus: Sequence[Gpu], elapsed_s: float) -> None:
    usage = claim.usage
    read = [(gpu, gpu.clocks) for gpu in gpus if gpu.uuid in usage.gpus and gpu.clocks]
    for gpu, clocks in read:
        throttling = next((known for known in usage.paces if known.index == gpu.index), None)
        if not throttling:
            usage.paces.append(throttling := Throttling(gpu.index))
        _add_reading(throttling, gpu, clocks, elapsed_s)
    if span and read:
        span.watched_s += elapsed_s
        if any(_is_busy(clocks) and _is_at_limit(gpu, clocks) and gpu.enforced_w == span.watts for gpu, clocks in read):
            span.bound_s += elapsed_s


def _spent_j(gpu: Gpu, before_j: float | None, elapsed_s: float) -> tuple[float | None, bool]:
    """The energy since the last pass, and whether that is exact."""
    if gpu.energy_j is None:
        return None if gpu.draw_w is None else gpu.draw_w * elapsed_s, False
    if before_j is None:
        return None, False
    if gpu.energy_j < before_j:  # A driver reload restarts the counter.
        return gpu.energy_j, False
    return gpu.energy_j - before_j, True


def _add_time(claim: Claim, elapsed_s: float) -> LimitSpan | None:
    """Return the span of the limit that was in force."""
    claim.usage.seconds += elapsed_s
    if not (now := claim.in_force):
        return None
    spans = claim.usage.limits
    span = next((s for s in spans if (s.watts, s.source, s.device) == (now.watts, now.source, now.device)), None)
    if not span:
        spans.append(span := LimitSpan(now.watts, now.source, device=now.device))
    span.seconds += elapsed_s
    return span


def add_usage(boot_state: BootState, gpus: Sequence[Gpu], now_s: float, interval_s: float = 1) -> None:
    """With no GPUs, because NVML is silent, only time is added; the counters catch up later."""
    elapsed_s = max(0.0, now_s - boot_state.counted_s)
    boot_state.counted_s = now_s
    holders = Counter(uuid for claim in boot_state.claims.values() for uuid in claim.usage.gpus)
    spent = {gpu.uuid: _spent_j(gpu, boot_state.counters_j.get(gpu.uuid), elapsed_s) for gpu in gpus}
    boot_state.counters_j.update({gpu.uuid: gpu.energy_j for gpu in gpus if gpu.energy_j is not None})

    for claim in boot_state.claims.values():
        span = _add_time(claim, elapsed_s)
        if elapsed_s <= interval_s + _MAX_LATE_S:
            _add_throttling(claim, span, gpus, elapsed_s)
        usage = claim.usage
        usage.energy_is_estimate |= not gpus
        for uuid in usage.gpus:
            joules, is_exact = spent.get(uuid, (None, False))
            usage.energy_is_estimate |= not is_exact or holders[uuid] > 1
            if joules is not None:
                # NVML cannot tell the jobs on one GPU apart, so they split its energy evenly.
                usage.energy_j = (usage.energy_j or 0) + joules / holders[uuid]
