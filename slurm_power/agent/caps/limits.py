"""Decides each GPU's limit: the lowest of its job's cap, its lease and its hardware's maximum. No I/O."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slurm_power.agent.caps.state import Claim, HeldLease
from slurm_power.config.caps import Bounds, Caps
from slurm_power.config.job_options import GPU_POWER, POWER_TIER
from slurm_power.config.power import JobCurve
from slurm_power.config.schema import Config
from slurm_power.config.types import TIERS, ModeName, TierName
from slurm_power.gpu.records import Gpu
from slurm_power.text import quoted

# After its lease ends, a GPU below the safe cap stays there for this many lease periods. A dimmerd that is
# alive but cut off needs that long to take its watts back from other GPUs.
_PERIODS_BEFORE_RISING = 3
# Healthy GPUs have been measured a fifth above a low limit.
_FAR_ABOVE = 1.25
_CONFIRM_S = 5.0
# A GPU that ignored its limit stays suspect this long, since a checkpoint also lowers its draw.
_REMEMBER_S = 300.0


class Limit(NamedTuple):
    watts: int
    source: str  # flag, bound, default, site, shared, dimmer, safe_cap
    device: str | None = None
    is_lapsed: bool = False  # It is from a lease that has ended, and the other dimmerd has yet to take it over.

    @property
    def is_leased(self) -> bool:
        """If it is not leased, a dimmerd starts from this limit and not from its own last lease."""
        return self.source == "dimmer" and not self.is_lapsed


class GpuRange(NamedTuple):
    """One GPU's limits: its hardware's, and the one that the site had set."""

    min_w: int
    max_w: int
    original_limit_w: int

    def clamp(self, watts: float) -> int:
        return max(self.min_w, min(self.max_w, int(watts + 1e-6)))


class Grant(NamedTuple):
    cap: Limit
    tier: TierName
    correction: str | None = None


class Target(NamedTuple):
    limit: Limit  # that the GPU should have now
    cap_w: int  # without dimmerd
    is_ours: bool  # False once the GPU is back in the site's hands
    dimmer_mode: ModeName
    grants: dict[int, Grant]  # by job, as decided; in observe mode they are not in `limit`


def _grant(claim: Claim, bounds: Bounds, gpu: GpuRange, uncapped_w: int) -> Grant:
    default_w = bounds.default.watts(uncapped_w) if bounds.default else 0
    top_w = min(bounds.max_w or max(uncapped_w, default_w), gpu.max_w)
    bottom_w = min(bounds.min_w or 0, top_w)
    corrections = []

    cap = Limit(gpu.clamp(min(top_w, uncapped_w)), "bound" if top_w < uncapped_w else "site")
    if bounds.default:
        cap = Limit(gpu.clamp(max(bottom_w, min(top_w, bounds.default.watts(top_w)))), "default")
    if claim.asked_power is not None:
        try:
            asked_w = int(GPU_POWER.parse(claim.asked_power).watts(top_w) + 1e-6)
            watts = gpu.clamp(max(bottom_w, min(top_w, asked_w)))
            cap = Limit(watts, "flag" if watts == asked_w else "bound")
        except ValueError:
            asked_w = None
        if cap.watts != asked_w:
            corrections.append(f"asked for --{GPU_POWER.flag}={quoted(claim.asked_power)} and gets {cap.watts} W")

    tier = min(bounds.default_tier, bounds.max_tier, key=TIERS.index)
    if claim.asked_tier is not None:
        try:
            asked_tier = POWER_TIER.parse(claim.asked_tier)
            tier = min(asked_tier, bounds.max_tier, key=TIERS.index)
        except ValueError:
            asked_tier = None
        if tier != asked_tier:
            corrections.append(f"asked for --{POWER_TIER.flag}={quoted(claim.asked_tier)} and gets {tier}")
    return Grant(cap, tier, "; ".join(corrections) or None)


def grant(claim: Claim, caps: Caps, gpu: GpuRange, uncapped_w: int) -> Grant:
    """`uncapped_w` is how high a job may go where the config sets no `max`."""
    # While the QOS is unknown, the job gets the least that any QOS would give it.
    names = [claim.qos] if claim.qos is not None else ["", *sorted(caps.qos_names)]
    grants = [_grant(claim, caps.bounds(claim.partition, qos, claim.account), gpu, uncapped_w) for qos in names]
    least = min(grants, key=lambda grant: grant.cap.watts)
    tier = min((grant.tier for grant in grants), key=TIERS.index)
    return Grant(least.cap, tier, least.correction if len(grants) == 1 else None)


def curve_name(claims: Sequence[Claim], curves: Sequence[JobCurve], node: str, gpu_max_w: int) -> str:
    """Empty unless the config gives all of a GPU's jobs the same curve. Nothing that a user wrote counts."""

    def name_for(claim: Claim) -> str:
        for curve in reversed(curves):
            # While the QOS is unknown, so is whether this curve or an earlier one is the job's.
            qos = curve.qos[0] if curve.qos and claim.qos is None else claim.qos or ""
            if curve.suits(node, gpu_max_w) and curve.matches(claim.partition, qos, claim.account):
                return "" if curve.qos and claim.qos is None else curve.name
        return ""

    names = set(map(name_for, claims))
    return names.pop() if len(names) == 1 else ""


def allowance(uuid: str, leases: Iterable[HeldLease], safe_cap_w: int, now_s: float) -> Limit:
    """What the power tree allows a GPU now."""
    held = [lease for lease in leases if uuid in lease.limits_w]

    def watts(lease: HeldLease) -> int:
        return lease.limits_w[uuid]

    recent = [lease for lease in held if now_s < lease.expires_s + _PERIODS_BEFORE_RISING * lease.lease_s]
    if not (live := [lease for lease in held if now_s < lease.expires_s]):
        return Limit(min([safe_cap_w, *map(watts, recent)]), "safe_cap")
    # A dimmerd that is gone may have been the only one to see an overload. So its lower lease holds until the other
    # dimmerd has answered a report that was sent after that lease ended, and has therefore seen the lower limit.
    answered_s = max(lease.expires_s - lease.lease_s for lease in live)
    lowest = min([*live, *(lease for lease in recent if answered_s < lease.expires_s)], key=watts)
    return Limit(watts(lowest), "dimmer", lowest.causes.get(uuid), is_lapsed=now_s >= lowest.expires_s)


def target(gpu: GpuRange, claims: Sequence[Claim], allowed: Limit | None, config: Config, node: str) -> Target:
    """`allowed` is None on a node that is in no power tree."""
    dimmer_mode = config.mode_of("dimmer", node, [claim.partition for claim in claims]) if allowed else "off"
    # Under dimmerd the lease takes the place of the site's static limit: lending watts is its purpose.
    uncapped_w = gpu.max_w if dimmer_mode == "enforce" else gpu.original_limit_w
    uncapped = Limit(uncapped_w, "site")

    grants = {claim.usage.job_id: grant(claim, config.caps, gpu, uncapped_w) for claim in claims}
    caps = [
        grants[claim.usage.job_id].cap if config.mode_of("caps", node, [claim.partition]) == "enforce" else uncapped
        for claim in claims
    ]
    # A GPU has one limit. Jobs that share it get the highest of their caps, so that none can slow another.
    cap = max(caps, key=lambda cap: cap.watts, default=uncapped)

    limit = cap
    if allowed and dimmer_mode == "enforce" and gpu.clamp(allowed.watts) < cap.watts:
        limit = Limit(gpu.clamp(allowed.watts), allowed.source, allowed.device)
    is_ours = dimmer_mode == "enforce" or limit.source != "site"
    return Target(limit, cap.watts, is_ours, dimmer_mode, grants)


def ignores_limit(gpu: Gpu, over_limit_s: dict[str, tuple[float, float]], now_s: float) -> bool:
    """`over_limit_s` is the memory between calls: by UUID, when it was first and last seen far above."""
    first_s, last_s = over_limit_s.pop(gpu.uuid, (now_s, now_s))
    if gpu.draw_w and gpu.limit_w and gpu.draw_w > _FAR_ABOVE * gpu.limit_w:
        last_s = now_s
    elif last_s - first_s < _CONFIRM_S or now_s - last_s > _REMEMBER_S:
        return False
    over_limit_s[gpu.uuid] = first_s, last_s
    return last_s - first_s >= _CONFIRM_S
