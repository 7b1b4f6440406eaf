"""The rules for curtailments, by which an admin lowers a device's budget for a while. No I/O.

All curtailments travel together under one revision. Every lease carries them to an agent and every report carries
them back, so that a dimmerd which has missed some learns of them. `amend` makes a change, `budgets_w` applies them,
and the rest turns changes into events.
"""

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

CURTAILMENTS_FILE = "curtailments.json"
MAX_CURTAILMENTS = 100  # Every report and lease carries them all.
_MAX_OWN_REVISIONS = 10_000


class SavedCurtailments(Struct, frozen=True):
    """The curtailments on disk. Ended ones are kept too, since the clock may only have jumped, and be set back."""

    revision: float = 0
    curtailments: tuple[Curtailment, ...] = ()
    ended: tuple[Curtailment, ...] = ()
    lost: tuple[str, ...] = ()  # the curtailed devices that the config lacks

    @property
    def current(self) -> Curtailments:
        return Curtailments(self.revision, self.curtailments)

    def at(self, now: float) -> "SavedCurtailments":
        """Sort them into lasting and ended ones at this time.

        That makes no new revision, or a dimmerd that has been away would outrank the other one's changes.
        """
        known = dict.fromkeys(self.curtailments + self.ended)
        lasting = [c for c in known if not c.ends_at or c.ends_at > now]
        ended = sorted((c for c in known if c.ends_at and c.ends_at <= now), key=_end)
        return replace(self, curtailments=_by_start(lasting), ended=tuple(ended[-MAX_CURTAILMENTS:]))

    def with_current(self, current: Curtailments, cleared: CurtailRequest | None = None) -> "SavedCurtailments":
        ended = (c for c in self.ended if not cleared or cleared.device not in (None, c.device))
        return SavedCurtailments(current.revision, current.curtailments, tuple(ended), self.lost)

    def matched_to(self, tree: PowerTree) -> "SavedCurtailments":
        lasting = self.current.matched_to(tree).curtailments
        ended = Curtailments(0, self.ended).matched_to(tree).curtailments
        lost = sorted({c.device for c in lasting if c.device not in tree.devices})
        return SavedCurtailments(self.revision, lasting, ended, tuple(lost))


class Revisions:
    """Distinguishes the curtailments that this dimmerd has missed from those that it has changed since.

    It misses some when it starts without its file, and when a standby accepts them. A change that it makes before it
    has learned of those has the later revision, and must not erase them.
    """

    def __init__(self, known: float) -> None:
        self._known = known  # Revisions up to this one hold nothing new.
        self._own: dict[float, CurtailRequest] = {}  # the later ones that were made here, oldest first

    def note_own(self, revision: float, request: CurtailRequest) -> None:
        self._own[revision] = request
        if len(self._own) > _MAX_OWN_REVISIONS:
            del self._own[oldest := next(iter(self._own))]
            self._known = max(self._known, oldest)

    def learn(self, ours: Curtailments, theirs: Curtailments, config: Config, now: float) -> Curtailments:
        """Merge an agent's copy into ours."""
        if theirs.revision <= self._known or theirs.revision in self._own:
            return ours
        self._known = theirs.revision
        if theirs.revision > ours.revision:
            return theirs
        cleared = {own.device for revision, own in self._own.items() if own.clear and revision > theirs.revision}
        known = set(map(_as_entered, ours.curtailments))
        placed = theirs.matched_to(config.tree).curtailments
        missed = [c for c in placed if _as_entered(c) not in known and not cleared & {None, c.device}]
        if not missed:
            return ours
        merged = _revised(ours, [*ours.curtailments, *missed], config, now)
        self.note_own(merged.revision, CurtailRequest())
        return merged


def _as_entered(curtailment: Curtailment) -> Curtailment:
    """Without the start of its ramp, which other curtailments move."""
    return replace(curtailment, from_w=None)


def _end(curtailment: Curtailment) -> float:
    return curtailment.ends_at or math.inf


def _by_start(curtailments: Iterable[Curtailment]) -> tuple[Curtailment, ...]:
    return tuple(sorted(curtailments, key=lambda c: c.starts_at))


def budgets_w(current: Curtailments, config: Config, now: float) -> dict[str, float]:
    """Each curtailed device's budget at this moment, part of the way down a ramp if it is on one."""
    budgets: dict[str, float] = {}
    for curtailment in current.curtailments:
        if curtailment.is_in_force(now) and (device := config.tree.devices.get(curtailment.device)):
            elapsed_s = now - curtailment.starts_at
            progress = elapsed_s / curtailment.ramp_s if 0 <= elapsed_s < curtailment.ramp_s else 1
            from_w = min(device.budget, curtailment.from_w or device.budget)
            budget_w = from_w + (curtailment.to_w - from_w) * progress
            budgets[device.name] = min(budgets.get(device.name, device.budget), budget_w)
    return budgets


def _ramp_start_w(curtailment: Curtailment, others: Iterable[Curtailment], config: Config, now: float) -> float:
    # Just before, so that one which follows another without a gap does not begin by lifting it.
    before_w = budgets_w(Curtailments(0, tuple(others)), config, max(now, curtailment.starts_at - 1))
    from_w = min(before_w.get(curtailment.device, math.inf), curtailment.from_w or curtailment.full_w)
    return max(curtailment.to_w, from_w)


def _revised(current: Curtailments, curtailments: Iterable[Curtailment], config: Config, now: float) -> Curtailments:
    """Make a new revision. A planned ramp starts from the budget before it, whichever was entered first."""
    linked: list[Curtailment] = []
    for curtailment in _by_start(curtailments):
        if not curtailment.has_begun(now):
            curtailment = replace(curtailment, from_w=_ramp_start_w(curtailment, linked, config, now))
        linked.append(curtailment)
    # Later than the last revision even if the clock has stepped back.
    return Curtailments(max(now, current.revision + 0.001), tuple(linked))


def amend(current: Curtailments, request: CurtailRequest, config: Config, user: str, now: float) -> Curtailments:
    """Add a curtailment, or clear some. A new one never lifts another: the lowest in force holds."""
    devices = config.tree.devices
    # A device that the config has lost can still be cleared.
    clears_lost = request.clear and any(c.device == request.device for c in current.curtailments)
    if request.device is not None and request.device not in devices and not clears_lost:
        known = difflib.get_close_matches(request.device.lower(), devices, n=5, cutoff=0)
        step = f"try {' or '.join(known)}" if known else "the config has no [[device]] yet"
        raise SlurmPowerError(f"{quoted(request.device)} is not a device of the power tree; {step}")
    if request.clear:
        others = (c for c in current.curtailments if request.device not in (None, c.device))
        return _revised(current, others, config, now)
    curtailment = _requested(request, current, config, user, now)
    kept = [old for old in current.curtailments if not _covers(curtailment, old, now)]
    if len(kept) >= MAX_CURTAILMENTS:
        raise SlurmPowerError(f"there are {len(kept)} curtailments, which is the most; clear some, or curtail a parent")
    return _revised(current, [*kept, curtailment], config, now)


def _covers(new: Curtailment, old: Curtailment, now: float) -> bool:
    """Whether the new one is at least as low for all of the time that the old one has left."""
    if new.device != old.device or new.to_w > old.to_w or _end(new) < _end(old):
        return False
    if new.has_begun(now) and old.has_begun(now):
        return not new.ramp_s or old.starts_at + old.ramp_s <= now  # The new ramp starts from the present budget.
    return new.starts_at == old.starts_at and new.ramp_s <= old.ramp_s


def lower_than(curtailment: Curtailment, current: Curtailments, now: float) -> Curtailment | None:
    """The lowest other curtailment that overrides this one, now or when it begins."""
    at = now if curtailment.has_begun(now) else curtailment.starts_at
    others = (c for c in current.curtailments if c.device == curtailment.device and c.is_in_force(at))
    return min((c for c in others if c.to_w < curtailment.to_w), key=lambda c: c.to_w, default=None)


def _requested(request: CurtailRequest, current: Curtailments, config: Config, user: str, now: float) -> Curtailment:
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
    curtailment = Curtailment(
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
    return replace(curtailment, from_w=_ramp_start_w(curtailment, current.curtailments, config, now))


def _describe(curtailment: Curtailment, config: Config) -> str:
    words = ["curtailed"]
    if device := config.tree.devices.get(curtailment.device):
        words.append(f"from {format_power(device.budget)}")
    words.append(f"to {format_power(curtailment.to_w)}")
    if curtailment.ramp_s:
        words.append(f"over {format_duration(curtailment.ramp_s)}")
    if curtailment.ends_at:
        words.append(f"until {format_instant(curtailment.ends_at)}")
    return f"{' '.join(words)}, by {curtailment.set_by}"


def change_events(
    before: Curtailments, then: float, after: Curtailments, now: float, config: Config, by: str
) -> Iterator[Event]:
    """The events for what has changed between two moments. `by` is who made the change."""
    old, new = list(map(_as_entered, before.curtailments)), list(map(_as_entered, after.curtailments))
    known, kept = set(old), set(new)
    was_in_force = {c for c in old if c.is_in_force(then)}
    in_force = {c for c in new if c.is_in_force(now)}
    begun = in_force - was_in_force
    for curtailment in new:
        device = curtailment.device
        details = {"device": device, "to_w": curtailment.to_w, "starts_at": curtailment.starts_at}
        if curtailment in begun:
            summary = f"{device} {_describe(curtailment, config)}"
            if lower := lower_than(curtailment, after, now):
                summary += f"; its curtailment to {format_power(lower.to_w)} still holds"
            yield Event(kind="curtail", summary=summary, details=details)
        elif curtailment not in known:
            summary = f"at {format_instant(curtailment.starts_at)}, {device} will be {_describe(curtailment, config)}"
            yield Event(kind="curtail_planned", summary=summary, details=details)
    for curtailment in old:
        device = curtailment.device
        if curtailment in kept or any(c.device == device for c in begun):
            continue
        if curtailment in was_in_force and not any(c.device == device for c in in_force):
            summary = f"{device} has its full budget again, by {by}"
        else:
            what = f"{device}'s curtailment to {format_power(curtailment.to_w)}"
            summary = f"{what} from {format_instant(curtailment.starts_at)} is dropped, by {by}"
        yield Event(kind="uncurtail", summary=summary, details={"device": device})


def reload_events(before: SavedCurtailments, after: SavedCurtailments, tree: PowerTree) -> Iterator[Event]:
    """The events for what a change to the config has done to the curtailments."""
    for curtailment in before.curtailments:
        for placed in curtailment.matched_to(tree):
            if placed.device != curtailment.device:
                what = f"{curtailment.device}'s curtailment to {format_power(curtailment.to_w)}"
                summary = f"{what} holds for {placed.device}, which has its nodes in the config now"
                details = {"device": placed.device, "to_w": curtailment.to_w, "starts_at": curtailment.starts_at}
                yield Event(kind="curtail", summary=summary, details=details)
    for device in sorted({*after.lost} - {*before.lost}):
        yield Event(kind="curtail_lost", summary="; ".join(lost_curtailment(device)), details={"device": device})
    for device in sorted({*before.lost} - {*after.lost}):
        summary = f"{device}'s curtailment holds again, or is over"
        yield Event(kind="curtail_lost_ended", summary=summary, details={"device": device})
