"""Adds each cycle's energy and time to the jobs that held the GPUs. No I/O."""

from collections import Counter
from collections.abc import Sequence

from slurm_power.agent.caps.state import Claim, Ledger
from slurm_power.agent.caps.throttling import add_paces
from slurm_power.gpu.records import Gpu
from slurm_power.history.records import Span

_MAX_LATE_S = 4.0  # A reading of the clocks cannot speak for a longer gap, as when only the hooks run.


def _spent_j(gpu: Gpu, before_j: float | None, elapsed_s: float) -> tuple[float | None, bool]:
    """The energy since the last tally, and whether that is exact."""
    if gpu.energy_j is None:
        return None if gpu.draw_w is None else gpu.draw_w * elapsed_s, False
    if before_j is None:
        return None, False
    if gpu.energy_j < before_j:  # A driver reload restarts the counter.
        return gpu.energy_j, False
    return gpu.energy_j - before_j, True


def _add_time(claim: Claim, elapsed_s: float) -> Span | None:
    claim.usage.seconds += elapsed_s
    span = None
    if now := claim.in_force:
        spans = claim.usage.limits
        span = next((s for s in spans if (s.watts, s.source, s.device) == (now.watts, now.source, now.device)), None)
        if not span:
            spans.append(span := Span(now.watts, now.source, device=now.device))
        span.seconds += elapsed_s
    return span


def tally(ledger: Ledger, gpus: Sequence[Gpu], now_s: float, interval_s: float = 1) -> None:
    """With no GPUs, because NVML is silent, only time is added; the counters catch up later."""
    elapsed_s = max(0.0, now_s - ledger.tallied_s)
    ledger.tallied_s = now_s
    holders = Counter(uuid for claim in ledger.claims.values() for uuid in claim.usage.gpus)
    spent = {gpu.uuid: _spent_j(gpu, ledger.counters_j.get(gpu.uuid), elapsed_s) for gpu in gpus}
    ledger.counters_j.update({gpu.uuid: gpu.energy_j for gpu in gpus if gpu.energy_j is not None})

    for claim in ledger.claims.values():
        span = _add_time(claim, elapsed_s)
        if elapsed_s <= interval_s + _MAX_LATE_S:
            add_paces(claim, span, gpus, elapsed_s)
        usage = claim.usage
        usage.energy_is_estimate |= not gpus
        for uuid in usage.gpus:
            joules, is_exact = spent.get(uuid, (None, False))
            usage.energy_is_estimate |= not is_exact or holders[uuid] > 1
            if joules is not None:
                # NVML cannot tell the jobs on one GPU apart, so they split its energy evenly.
                usage.energy_j = (usage.energy_j or 0) + joules / holders[uuid]
