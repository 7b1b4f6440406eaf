"""Curtailments: a device's budget lowered by hand. No I/O."""

import difflib
import math
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from slurm_power.config.schema import Config
from slurm_power.config.tree import PowerTree
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event
from slurm_power.text import quoted
from slurm_power.units import format_duration, format_instant, format_power, parse_amount
from slurm_power.wire.messages import Curtailment, Curtailments, CurtailRequest
from slurm_power.wire.status import lost_curtailment

ORDERS_FILE = "curtailments.json"
MAX_CURTAILMENTS = 100  # Every report and lease carries them all.
_MAX_OWN_REVISIONS = 10_000


class SavedCurtailments(Struct, frozen=True):
    """The orders, and those that the clock has ended: it may only have leapt, and be set back."""

    revision: float = 0
    curtailments: tuple[Curtailment, ...] = ()
    ended: tuple[Curtailment, ...] = ()
    lost: tuple[str, ...] = ()  # the curtailed devices that the config lacks

    @property
    def orders(self) -> Curtailments:
        return Curtailments(self.revision, self.curtailments)

    def at(self, now: float) -> "SavedCurtailments":
        """With no new revision: a dimmerd that has been away must not outrank what the other was told meanwhile."""
        known = dict.fromkeys(self.curtailments + self.ended)
        lasting = [order for order in known if not order.ends_at or order.ends_at > now]
        ended = sorted((order for order in known if order.ends_at and order.ends_at <= now), key=_end)
        return replace(self, curtailments=_by_start(lasting), ended=tuple(ended[-MAX_CURTAILMENTS:]))

    def with_orders(self, orders: Curtailments, cleared: CurtailRequest | None = None) -> "SavedCurtailments":
        ended = (order for order in self.ended if not cleared or cleared.device not in (None, order.device))
        return SavedCurtailments(orders.revision, orders.curtailments, tuple(ended), self.lost)

    def placed_on(self, tree: PowerTree) -> "SavedCurtailments":
        lasting, ended = (
            Curtailments(0, some).placed_on(tree).curtailments for some in (self.curtailments, self.ended)
        )
        lost = sorted({order.device for order in lasting if order.device not in tree.devices})
        return SavedCurtailments(self.revision, lasting, ended, tuple(lost))


class Revisions:
    """Tells the orders that this dimmerd has missed from those that it has changed since.

    It misses some when it starts without its file, and when a standby takes them. A change that it makes before it has
    heard of those has the later revision, and must not erase them.
    """

    def __init__(self, known: float) -> None:
        self._known = known  # Up to this one, nothing is news.
        self._own: dict[float, CurtailRequest] = {}  # the later ones that were made here, oldest first

    def note_own(self, revision: float, request: CurtailRequest) -> None:
        self._own[revision] = request
        if len(self._own) > _MAX_OWN_REVISIONS:
            del self._own[oldest := next(iter(self._own))]
            self._known = max(self._known, oldest)

    def learn(self, ours: Curtailments, theirs: Curtailments, config: Config, now: float) -> Curtailments:
        """What holds, now that an agent has shown its copy."""
        if theirs.revision <= self._known or theirs.revision in self._own:
            return ours
        self._known = theirs.revision
        if theirs.revision > ours.revision:
            return theirs
        cleared = {own.device for revision, own in self._own.items() if own.clear and revision > theirs.revision}
        known = set(map(_as_ordered, ours.curtailments))
        placed = theirs.placed_on(config.tree).curtailments
        missed = [order for order in placed if _as_ordered(order) not in known and not cleared & {None, order.device}]
        if not missed:
            return ours
        merged = _revised(ours, [*ours.curtailments, *missed], config, now)
        self.note_own(merged.revision, CurtailRequest())
        return merged


def _as_ordered(order: Curtailment) -> Curtailment:
    """Without the start of its ramp, which other orders move."""
    return replace(order, from_w=None)


def _end(order: Curtailment) -> float:
    return order.ends_at or math.inf


def _by_start(curtailments: Iterable[Curtailment]) -> tuple[Curtailment, ...]:
    return tuple(sorted(curtailments, key=lambda order: order.starts_at))


def budgets_w(orders: Curtailments, config: Config, now: float) -> dict[str, float]:
    """Each curtailed device's budget at this moment, part of the way down a ramp if it is on one."""
    budgets: dict[str, float] = {}
    for order in orders.curtailments:
        if order.is_in_force(now) and (device := config.tree.devices.get(order.device)):
            progress = (now - order.starts_at) / order.ramp_s if 0 <= now - order.starts_at < order.ramp_s else 1
            from_w = min(device.budget, order.from_w or device.budget)
            budgets[order.device] = min(
                budgets.get(order.device, device.budget), from_w + (order.to_w - from_w) * progress
            )
    return budgets


def _ramp_start_w(order: Curtailment, others: Iterable[Curtailment], config: Config, now: float) -> float:
    # Just before, so that one which follows another without a gap does not begin by lifting it.
    before_w = budgets_w(Curtailments(0, tuple(others)), config, max(now, order.starts_at - 1))
    return max(order.to_w, min(before_w.get(order.device, math.inf), order.from_w or order.full_w))


def _revised(orders: Curtailments, curtailments: Iterable[Curtailment], config: Config, now: float) -> Curtailments:
    """A planned ramp starts from the budget that it follows, whichever of them was ordered first."""
    linked: list[Curtailment] = []
    for order in _by_start(curtailments):
        is_fixed = order.has_begun(now)
        linked.append(order if is_fixed else replace(order, from_w=_ramp_start_w(order, linked, config, now)))
    # Later than the last revision even if the clock has stepped back.
    return Curtailments(max(now, orders.revision + 0.001), tuple(linked))


def amend(orders: Curtailments, request: CurtailRequest, config: Config, user: str, now: float) -> Curtailments:
    """A new one never lifts another: the lowest in force holds, whichever came last."""
    devices = config.tree.devices
    is_known = request.device in devices or any(order.device == request.device for order in orders.curtailments)
    if request.device is not None and not (is_known if request.clear else request.device in devices):
        known = difflib.get_close_matches(request.device.lower(), devices, n=5, cutoff=0)
        step = f"try {' or '.join(known)}" if known else "the config has no [[device]] yet"
        raise SlurmPowerError(f"{quoted(request.device)} is not a device of the power tree; {step}")
    if request.clear:
        others = (order for order in orders.curtailments if request.device not in (None, order.device))
        return _revised(orders, others, config, now)
    order = _order(request, orders, config, user, now)
    kept = [old for old in orders.curtailments if not _covers(order, old, now)]
    if len(kept) >= MAX_CURTAILMENTS:
        raise SlurmPowerError(f"there are {len(kept)} curtailments, which is the most; clear some, or curtail a parent")
    return _revised(orders, [*kept, order], config, now)


def _covers(new: Curtailment, old: Curtailment, now: float) -> bool:
    """Whether the new one is at least as low for all of the time that the old one has left."""
    if new.device != old.device or new.to_w > old.to_w or _end(new) < _end(old):
        return False
    if new.has_begun(now) and old.has_begun(now):
        return not new.ramp_s or old.starts_at + old.ramp_s <= now  # The new ramp starts from the present budget.
    return new.starts_at == old.starts_at and new.ramp_s <= old.ramp_s


def lower_than(order: Curtailment, orders: Curtailments, now: float) -> Curtailment | None:
    """The lowest that holds in its place, now or when it begins."""
    at = now if order.has_begun(now) else order.starts_at
    others = (o for o in orders.curtailments if o.device == order.device and o.to_w < order.to_w and o.is_in_force(at))
    return min(others, key=lambda other: other.to_w, default=None)


def _order(request: CurtailRequest, orders: Curtailments, config: Config, user: str, now: float) -> Curtailment:
    if request.device is None or request.to is None:
        raise SlurmPowerError("name a device and its new budget, as in: curtail rpp1 --to 80%")
    full_w = config.tree.devices[request.device].budget
    try:
        to_w = parse_amount(request.to).watts(full_w)
    except ValueError as error:
        raise SlurmPowerError(f"--to: {error}") from None
    if not 0 < to_w <= full_w:
        raise SlurmPowerError(
            f"--to: {quoted(request.to)} is outside {request.device}'s budget; give up to {format_power(full_w)}"
        )
    starts_at = max(now, request.starts_at or now)
    order = Curtailment(
        device=request.device,
        to_w=to_w,
        starts_at=starts_at,
        ramp_s=request.ramp_s,
        ends_at=starts_at + request.for_s if request.for_s else None,
        set_by=user,
        is_immediate=starts_at <= now,
        node_digest=config.tree.node_digests[request.device],
        full_w=full_w,
    )
    return replace(order, from_w=_ramp_start_w(order, orders.curtailments, config, now))


def _terms(order: Curtailment, config: Config) -> str:
    device = config.tree.devices.get(order.device)
    full = f" from {format_power(device.budget)}" if device else ""
    ramp = f" over {format_duration(order.ramp_s)}" if order.ramp_s else ""
    until = f" until {format_instant(order.ends_at)}" if order.ends_at else ""
    return f"curtailed{full} to {format_power(order.to_w)}{ramp}{until}, by {order.set_by}"


def tell(
    before: Curtailments, then: float, after: Curtailments, now: float, config: Config, by: str
) -> Iterator[Event]:
    """What has changed between two moments. `by` is who changed the orders."""
    before, after = (Curtailments(0, tuple(map(_as_ordered, orders.curtailments))) for orders in (before, after))
    known, kept = set(before.curtailments), set(after.curtailments)
    was = {order for order in known if order.is_in_force(then)}
    for order in after.curtailments:
        details = {"device": order.device, "to_w": order.to_w, "starts_at": order.starts_at}
        if order.is_in_force(now) and order not in was:
            summary = f"{order.device} {_terms(order, config)}"
            if lower := lower_than(order, after, now):
                summary += f"; its curtailment to {format_power(lower.to_w)} still holds"
            yield Event(kind="curtail", summary=summary, details=details)
        elif order not in known:
            summary = f"at {format_instant(order.starts_at)}, {order.device} will be {_terms(order, config)}"
            yield Event(kind="curtail_planned", summary=summary, details=details)
    begun = {order.device for order in after.curtailments if order.is_in_force(now) and order not in was}
    lasting = {order.device for order in after.curtailments if order.is_in_force(now)}
    for order in before.curtailments:
        if order not in kept and order.device not in begun:
            if order in was and order.device not in lasting:
                summary = f"{order.device} has its full budget again, by {by}"
            else:
                what = f"{order.device}'s curtailment to {format_power(order.to_w)}"
                summary = f"{what} from {format_instant(order.starts_at)} is dropped, by {by}"
            yield Event(kind="uncurtail", summary=summary, details={"device": order.device})


def tell_placing(before: SavedCurtailments, after: SavedCurtailments, tree: PowerTree) -> Iterator[Event]:
    """What a change to the config has done to the curtailments."""
    for order in before.curtailments:
        for placed in order.placed_on(tree):
            if placed.device != order.device:
                what = f"{order.device}'s curtailment to {format_power(order.to_w)}"
                summary = f"{what} holds for {placed.device}, which has its nodes in the config now"
                details = {"device": placed.device, "to_w": order.to_w, "starts_at": order.starts_at}
                yield Event(kind="curtail", summary=summary, details=details)
    for device in after.lost:
        if device not in before.lost:
            summary = "; ".join(lost_curtailment(device))
            yield Event(kind="curtail_lost", summary=summary, details={"device": device})
    for device in before.lost:
        if device not in after.lost:
            summary = f"{device}'s curtailment holds again, or is over"
            yield Event(kind="curtail_lost_ended", summary=summary, details={"device": device})
