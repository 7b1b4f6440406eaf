"""Turns a run of plans into events: one when something begins, and one when it ends. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slurm_power.config.tree import Rating
from slurm_power.dimmer.estimate.meter_state import PROBATION_S
from slurm_power.dimmer.model import NO_CAUSE, SILENT_PEER, Array, Panels, Plan, Snapshot
from slurm_power.history.records import Event
from slurm_power.units import format_power

# A job that is dimmed already gets another event only for a further cut of this much.
_NEWSWORTHY_W = 25


def amount(rating: Rating, watts: float) -> str:
    return format_power(watts) if rating.line is None else f"{watts / rating.w_per_amp:.1f} A"


def _why(rating: Rating, panels: Panels, panel: int) -> tuple[str, dict[str, Any]]:
    budget_w, latest_w, average_w = (float(w[panel]) for w in (panels.budget_w, panels.latest_w, panels.average_w))
    budget = amount(rating, budget_w)
    if panels.test_w[panel]:
        state = "is full, and its meter is being tested for about half a minute, which may free more of its budget"
    elif average_w >= panels.usable_w[panel] or latest_w > budget_w:
        draws = "would draw" if rating.without else "may draw" if panels.is_estimate[panel] else "draws"
        state = f"{draws} {amount(rating, latest_w)} (average {amount(rating, average_w)}) of its {budget}"
    else:
        state = f"has no room for more within its {budget}, once its jobs are at full load"
    return f"{rating.name} {state}", {"device": rating.device.name, "rating": rating.name, "budget_w": budget_w}


class JobNarrator:
    def __init__(self, *, is_pretending: bool) -> None:
        self._is_pretending = is_pretending
        # The dimmed loads in order, and the cap that each was last said to have. The last row matches no job.
        self._job_ids, self._told_w = np.array([np.inf]), np.array([np.nan])

    def tell(
        self,
        snapshot: Snapshot,
        plan: Plan,
        ratings: Sequence[Rating],
        members: Mapping[int, Sequence[int]],
        chosen: Array,
    ) -> Iterator[Event]:
        """The events are worded only as they are read, so that thousands of them delay no lease."""
        loads = snapshot.loads
        row = np.searchsorted(self._job_ids, loads.job_id)
        told_w = np.where(self._job_ids[row] == loads.job_id, self._told_w[row], np.nan)
        is_dimmed, is_untold = chosen & (plan.lease_w < loads.cap_w), np.isnan(told_w)
        # At the start, what is not being cut now was told before the restart.
        is_news = is_dimmed & (is_untold | (plan.cause != NO_CAUSE) & (plan.target_w <= told_w - _NEWSWORTHY_W))
        is_news &= (plan.lease_w < loads.lease_w) | (not snapshot.is_starting)
        to_w = np.where(plan.cause == NO_CAUSE, plan.lease_w, plan.target_w)
        self._job_ids = np.append(loads.job_id[is_dimmed], np.inf)
        self._told_w = np.append(np.where(is_news, to_w, np.fmax(told_w, plan.lease_w))[is_dimmed], np.nan)

        from_w = np.where(loads.lease_w > to_w, np.minimum(loads.cap_w, loads.lease_w), loads.cap_w)
        table = np.array(
            [loads.job_id, is_dimmed, loads.cap_w, from_w, to_w, plan.cause, loads.curve, plan.even_w], int
        ).T
        return self._word(table[is_news | (chosen & ~is_dimmed & ~is_untold)], snapshot, ratings, members)

    def _word(
        self, table: Array, snapshot: Snapshot, ratings: Sequence[Rating], members: Mapping[int, Sequence[int]]
    ) -> Iterator[Event]:
        for job_id, is_dimmed, cap_w, from_w, to_w, cause, curve, even_w in table.tolist():
            jobs, details = members.get(job_id) or [job_id], {"device": None, "from_w": from_w, "to_w": to_w}
            what = f"dimmed from {from_w} W to {to_w} W per GPU"
            if not is_dimmed:
                yield from self._events("restore", jobs, f"back at {cap_w} W", {"to_w": cap_w})
            elif cause == NO_CAUSE:
                what = f"held to {to_w} W per GPU for now, from its GPUs' last lease; it climbs from there"
                yield from self._events("dim", jobs, what, details)
            elif cause == SILENT_PEER:
                yield from self._events("dim", jobs, f"{what}: one of its nodes is silent, at its safe cap", details)
            else:
                why, more = _why(ratings[cause], snapshot.panels, cause)
                if to_w != even_w:
                    more |= {"curve": snapshot.worths.names[curve], "even_w": even_w}
                    why += f"; that is by its curve {more['curve']}, and an even share would be {even_w} W"
                yield from self._events("dim", jobs, f"{what}: {why}", details | more)

    def _events(self, kind: str, jobs: Sequence[int], what: str, details: dict[str, Any]) -> Iterator[Event]:
        for job_id in jobs:
            if self._is_pretending:
                summary = f"observe mode: job {job_id} would be {what}"
                yield Event(kind=f"would_{kind}", job_id=job_id, summary=summary, details=details)
            else:
                yield Event(kind=kind, job_id=job_id, summary=f"job {job_id} {what}", details=details)


class MeterNarrator:
    def __init__(self) -> None:
        self._failed_s: dict[str, float] = {}
        self._unlisted_s: dict[str, tuple[float, bool]] = {}  # since when, and whether that was told

    @property
    def lost(self) -> list[str]:
        return sorted(self._failed_s)

    def recall(self, lost: Sequence[str], now_s: float) -> None:
        self._failed_s = dict.fromkeys(lost, now_s)

    def tell_unlisted(self, unlisted_w: Mapping[str, int], now_s: float) -> Iterator[Event]:
        """Once for each rating while dimmerd runs."""
        self._unlisted_s = {name: at for name, at in self._unlisted_s.items() if name in unlisted_w or at[1]}
        for name, watts in unlisted_w.items():
            since_s, is_told = self._unlisted_s.setdefault(name, (now_s, False))
            if not is_told and now_s - since_s > PROBATION_S:
                self._unlisted_s[name] = since_s, True
                summary = (
                    f"{name} carries {format_power(watts)} more than the config accounts for, so its safe caps are "
                    "too high; add that to other_load or to its nodes' overhead"
                )
                yield Event(kind="unlisted_load", summary=summary, details={"rating": name, "unlisted_w": watts})

    def tell(self, troubles: Mapping[str, str], errors: Mapping[str, str], now_s: float) -> Iterator[Event]:
        for device, trouble in troubles.items():
            if device not in self._failed_s:
                summary = (
                    f"{device}'s meter is not used: {errors.get(device, trouble)}. "
                    "Its draw is taken as its GPUs' own readings plus the most that its other loads draw"
                )
                yield Event(kind="meter_lost", summary=summary, details={"device": device})
            self._failed_s[device] = now_s
        for device in [device for device, at_s in self._failed_s.items() if now_s - at_s > PROBATION_S]:
            del self._failed_s[device]
            yield Event(kind="meter_back", summary=f"{device}'s meter is used again", details={"device": device})
