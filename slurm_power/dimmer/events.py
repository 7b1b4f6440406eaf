"""Turns a series of decisions into events: one when something begins, and one when it ends. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slurm_power.config.tree import Rating
from slurm_power.dimmer.arrays import Array
from slurm_power.dimmer.estimate.meter_state import PROBATION_S
from slurm_power.dimmer.model import NO_CAUSE, SILENT_PEER, Plan, Snapshot
from slurm_power.history.records import Event
from slurm_power.units import format_power

# A job that is dimmed already gets another event only for a further cut of this much.
_FURTHER_CUT_W = 25


def format_draw(rating: Rating, watts: float) -> str:
    return format_power(watts) if rating.line is None else f"{watts / rating.w_per_amp:.1f} A"


class JobEvents:
    def __init__(self) -> None:
        # The dimmed loads in order, and the cap in each one's last event. The last row matches no job.
        self._job_ids, self._reported_w = np.array([np.inf]), np.array([np.nan])

    def changes(self, snapshot: Snapshot, plan: Plan) -> Iterator[Event]:
        """The events are built only as they are read, so that thousands of them delay no lease."""
        loads = snapshot.loads
        row = np.searchsorted(self._job_ids, loads.job_id)
        reported_w = np.where(self._job_ids[row] == loads.job_id, self._reported_w[row], np.nan)
        is_dimmed, was_dimmed = loads.is_reported & (plan.lease_w < loads.cap_w), ~np.isnan(reported_w)
        is_cut_further = (plan.cause != NO_CAUSE) & (plan.target_w <= reported_w - _FURTHER_CUT_W)
        needs_event = is_dimmed & (~was_dimmed | is_cut_further)
        if snapshot.is_starting:  # What is not being cut now was reported before the restart.
            needs_event &= plan.lease_w < loads.lease_w
        to_w = np.where(plan.cause == NO_CAUSE, plan.lease_w, plan.target_w)
        self._job_ids = np.append(loads.job_id[is_dimmed], np.inf)
        self._reported_w = np.append(np.where(needs_event, to_w, np.fmax(reported_w, plan.lease_w))[is_dimmed], np.nan)
        is_restored = loads.is_reported & was_dimmed & ~is_dimmed
        return _job_events(snapshot, plan, np.flatnonzero(needs_event | is_restored), is_dimmed, to_w)


def _job_events(snapshot: Snapshot, plan: Plan, changed: Array, is_dimmed: Array, to_w: Array) -> Iterator[Event]:
    loads = snapshot.loads
    for load in changed.tolist():
        if is_dimmed[load]:
            kind, (what, details) = "dim", _describe_dimming(snapshot, plan, load, int(to_w[load]))
        else:
            cap_w = int(loads.cap_w[load])
            kind, what, details = "restore", f"back at {cap_w} W", {"to_w": cap_w}
        for job_id in snapshot.jobs_of(int(loads.job_id[load])):
            if snapshot.is_dry_run:
                summary = f"observe mode: job {job_id} would be {what}"
                yield Event(kind=f"would_{kind}", job_id=job_id, summary=summary, details=details)
            else:
                yield Event(kind=kind, job_id=job_id, summary=f"job {job_id} {what}", details=details)


def _describe_dimming(snapshot: Snapshot, plan: Plan, load: int, to_w: int) -> tuple[str, dict[str, Any]]:
    loads, cause, even_w = snapshot.loads, int(plan.cause[load]), int(plan.even_w[load])
    cap_w, lease_w = loads.cap_w.item(load), loads.lease_w.item(load)
    from_w = int(min(cap_w, lease_w) if lease_w > to_w else cap_w)
    details: dict[str, Any] = {"device": None, "from_w": from_w, "to_w": to_w}
    if cause == NO_CAUSE:
        return f"held to {to_w} W per GPU for now, from its GPUs' last lease; it climbs from there", details
    if cause == SILENT_PEER:
        why = "one of its nodes is silent, at its safe cap"
    else:
        rating = snapshot.tree.ratings[cause]
        why = f"{rating.name} {_describe_rating(snapshot, cause)}"
        details.update(device=rating.device.name, rating=rating.name, budget_w=snapshot.ratings.budget_w.item(cause))
        if to_w != even_w:
            details.update(curve=snapshot.tree.marginal_throughput.names[loads.curve[load]], even_w=even_w)
            why += f"; that is by its curve {details['curve']}, and an even share would be {even_w} W"
    return f"dimmed from {from_w} W to {to_w} W per GPU: {why}", details


def _describe_rating(snapshot: Snapshot, row: int) -> str:
    rating, reading = snapshot.tree.ratings[row], snapshot.reading
    if reading.test_w[row]:
        return "is full, and its meter is being tested for about half a minute, which may free more of its budget"
    budget_w, latest_w, average_w = snapshot.ratings.budget_w[row], reading.latest_w[row], reading.average_w[row]
    budget = format_draw(rating, budget_w)
    if average_w < snapshot.ratings.usable_w[row] and latest_w <= budget_w:
        return f"has no room for more within its {budget}, once its jobs are at full load"
    draws = "may draw" if reading.is_estimate[row] else "draws"
    if rating.without:
        draws = "would draw"
    return f"{draws} {format_draw(rating, latest_w)} (average {format_draw(rating, average_w)}) of its {budget}"


class MeterEvents:
    def __init__(self) -> None:
        self._failed_s: dict[str, float] = {}  # by device, when its meter last had a problem
        self._unlisted_since_s: dict[str, float] = {}  # by rating
        self._unlisted_reported: set[str] = set()

    @property
    def lost(self) -> list[str]:
        return sorted(self._failed_s)

    def restore(self, lost: Sequence[str], now_s: float) -> None:
        self._failed_s = dict.fromkeys(lost, now_s)

    def changes(self, problems: Mapping[str, str], errors: Mapping[str, str], now_s: float) -> Iterator[Event]:
        for device, problem in problems.items():
            if device not in self._failed_s:
                summary = (
                    f"{device}'s meter is not used: {errors.get(device, problem)}. "
                    "Its draw is taken as its GPUs' own readings plus the most that its other loads draw"
                )
                yield Event(kind="meter_lost", summary=summary, details={"device": device})
            self._failed_s[device] = now_s
        for device in [device for device, at_s in self._failed_s.items() if now_s - at_s > PROBATION_S]:
            del self._failed_s[device]
            yield Event(kind="meter_back", summary=f"{device}'s meter is used again", details={"device": device})

    def unlisted_load(self, unlisted_w: Mapping[str, int], now_s: float) -> Iterator[Event]:
        """Each rating gets this event at most once while dimmerd runs."""
        self._unlisted_since_s = {name: self._unlisted_since_s.get(name, now_s) for name in unlisted_w}
        for name, watts in unlisted_w.items():
            if name not in self._unlisted_reported and now_s - self._unlisted_since_s[name] > PROBATION_S:
                self._unlisted_reported.add(name)
                summary = (
                    f"{name} carries {format_power(watts)} more than the config accounts for, so its safe caps are "
                    "too high; add that to other_load or to its nodes' overhead"
                )
                yield Event(kind="unlisted_load", summary=summary, details={"rating": name, "unlisted_w": watts})
