"""The data behind the page. It polls the recorder at its own pace, however many viewers there are."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from slurm_power.errors import SlurmPowerError
from slurm_power.history.power_packing import SeriesPoint, whole_w
from slurm_power.recorder.client import read_overview
from slurm_power.recorder.status.model import Health, Overview
from slurm_power.slurm import hostlist
from slurm_power.text import quoted
from slurm_power.wire.messages import EventsQuery, OverviewQuery, SeriesQuery
from slurm_power.wire.rpc import Gate

log = logging.getLogger(__name__)

Ask = Callable[[OverviewQuery | EventsQuery | SeriesQuery], dict[str, Any]]
EventJson = Mapping[str, Any]  # as `events --json` has it

SCHEMA = 1
POLL_S = 2.0
KEPT_S = 900  # of samples
MAX_WAITING = 4  # viewers' requests for the recorder
_SAMPLE_S = 8  # Samples over twice as far apart are not joined.
_GAP_FACTOR = 9  # After a request, the recorder is left alone for this many times as long as it took.
_MIN_FETCH_GAP_S, _MAX_FETCH_GAP_S = 0.05, 5.0
_MAX_POLL_GAP_S = 6.0  # well below the age at which the page shows its data as stale
_MINUTES_LIFE_S = 20.0
_MAX_CACHED = 128
_MAX_EVENTS = _MAX_INCIDENTS = 30
_MAX_STEPS = 1000
# Details are never passed on whole: for root they hold lines of the kernel log.
_PUBLIC_FIELDS = ("time", "kind", "severity", "node", "job", "event", "summary")


def _public_fields(event: EventJson) -> dict[str, Any]:
    return {key: event.get(key) for key in _PUBLIC_FIELDS}


def _report(events: Sequence[EventJson]) -> EventJson | None:
    """The event that the watchdog keeps up to date with the whole incident."""
    return next((event for event in reversed(events) if "stages" in event["details"]), None)


def _headline(events: Sequence[EventJson]) -> dict[str, Any]:
    """Summarise one incident from its events, which come oldest first."""
    first, report = events[0], _report(events)
    details = report["details"] if report else {}
    stages = details.get("stages", {})
    subject = details.get("subject") if details.get("gpu_index") is None else f"gpu{details['gpu_index']}"
    what = " ".join(filter(None, (details.get("code"), subject, details.get("meaning"))))
    return {
        "event": first["event"],
        "node": first["node"],
        "what": what or first["details"].get("cause") or first["summary"],
        "since": min(first["time"], report["time"] - (stages.get("drained_s") or 0)) if report else first["time"],
        "returned_at": next((event["time"] for event in events if event["kind"] == "undrain"), None),
        "restarted_s": stages.get("restarted_s"),
    }


def _headlines(events: Iterable[EventJson]) -> list[dict[str, Any]]:
    """One for each incident, newest first."""
    by_number = defaultdict(list)
    for event in events:
        by_number[event["event"]].append(event)
    return [_headline(by_number[number]) for number in sorted(by_number, reverse=True)]


def _timeline(events: Sequence[EventJson]) -> dict[str, Any]:
    head, report = _headline(events), _report(events)
    steps = [_public_fields(event) for event in events]
    details = report["details"] if report else {}
    if report:
        # The fault has no event of its own.
        seen_s = details["stages"].get("detected_s")
        seen = "" if seen_s is None else f"; the watchdog knew after {seen_s:g} s"
        fault = {"time": head["since"], "kind": "fault", "severity": "warning", "summary": head["what"] + seen}
        steps.insert(0, _public_fields(fault))
    return head | {"steps": steps, **{key: details.get(key) for key in ("advice", "next", "gpu_serial", "pci")}}


class _Sample(NamedTuple):
    time: float
    rows: dict[str, int]
    watts: NDArray[Any]


class RecentSamples:
    """Every device's samples of the last 15 minutes."""

    def __init__(self) -> None:
        self._samples: tuple[_Sample, ...] = ()  # Replaced and never changed, so that readers need no lock.

    def add(self, overview: Overview) -> None:
        kept = tuple(sample for sample in self._samples if 0 <= overview.time - sample.time <= KEPT_S)
        # A sample is dated by when dimmerd sent it, however often the recorder repeats it.
        measured_at = overview.time - (overview.power.age_s or 0)
        if not overview.power.is_stale and (not kept or measured_at > kept[-1].time + 0.5):
            rows = {device.name: row for row, device in enumerate(overview.devices)}
            if kept and kept[-1].rows == rows:
                rows = kept[-1].rows  # Shared, to save memory.
            watts = np.array([(d.draw_w, d.effective_w, d.cap_w) for d in overview.devices], np.float32)
            kept += (_Sample(measured_at, rows, watts),)
        self._samples = kept

    def points(self, device: str) -> list[SeriesPoint]:
        points = []
        for sample in self._samples:
            if device in sample.rows:
                draw_w, budget_w, cap_w = map(whole_w, sample.watts[sample.rows[device]])
                points.append(SeriesPoint(sample.time, draw_w, draw_w, budget_w, cap_w))
        return points


def join_series(
    minutes: Sequence[SeriesPoint], samples: Sequence[SeriesPoint], *, is_close_up: bool
) -> list[SeriesPoint]:
    """Each point holds until the next, and one with no values begins a gap. In a close-up, samples replace minutes."""
    if is_close_up:
        sampled = {sample.time // 60 for sample in samples}
        if samples and minutes and minutes[0].time // 60 < samples[0].time // 60:
            sampled.remove(samples[0].time // 60)  # Only the history has the first part of that minute.
        minutes = [minute for minute in minutes if minute.time // 60 not in sampled]
    elif minutes:
        samples = [sample for sample in samples if sample.time >= minutes[-1].time + 60]
    with_durations = [(point, 60) for point in minutes] + [(point, _SAMPLE_S) for point in samples]
    points: list[SeriesPoint] = []
    ends_at = None
    for point, duration_s in sorted(with_durations, key=lambda pair: pair[0].time):
        allowed_gap_s = _SAMPLE_S if duration_s == _SAMPLE_S else 0
        if ends_at is not None and point.time > ends_at + allowed_gap_s:
            points.append(SeriesPoint(ends_at, None, None, None, None))
        points.append(point)
        ends_at = point.time + duration_s
    return points if ends_at is None else [*points, SeriesPoint(ends_at, None, None, None, None)]


class _Cache:
    """Keeps the recorder's responses and spaces out requests, since it handles one at a time for all viewers."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[float, Any]] = {}  # when each expires, and its value or error
        # A recorder that hangs must not take all the server's threads, or the page could not say so.
        self._gate = Gate(max_active=1, max_callers=MAX_WAITING, timeout_s=2)
        self._next_fetch_s = 0.0

    def get(self, key: Hashable, life_s: float, fetch: Callable[[], Any]) -> Any:
        if not (entry := self._fresh(key)):
            with self._gate.entered("other questions are waiting for the recorder; try again in a moment"):
                entry = self._fresh(key) or self._fetch(key, life_s, fetch)
        if isinstance(value := entry[1], SlurmPowerError):
            raise SlurmPowerError(str(value))
        return value

    def _fresh(self, key: Hashable) -> tuple[float, Any] | None:
        entry = self._entries.get(key)
        return entry if entry and time.monotonic() < entry[0] else None

    def _fetch(self, key: Hashable, life_s: float, fetch: Callable[[], Any]) -> tuple[float, Any]:
        time.sleep(max(0, self._next_fetch_s - time.monotonic()))
        began_s = time.monotonic()
        try:
            value = fetch()
        except SlurmPowerError as error:
            value, life_s = error, POLL_S
        now_s = time.monotonic()
        self._next_fetch_s = now_s + min(max(_GAP_FACTOR * (now_s - began_s), _MIN_FETCH_GAP_S), _MAX_FETCH_GAP_S)
        self._entries.pop(key, None)
        entry = self._entries[key] = now_s + life_s, value
        if len(self._entries) > _MAX_CACHED:
            del self._entries[next(iter(self._entries))]
        return entry


class NotFoundError(SlurmPowerError):
    pass


class OverviewJson(NamedTuple):
    body: bytes
    updated_s: float | None  # on the monotonic clock


def _as_json(data: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode({"schema": SCHEMA, **data})


def _in_name_order(nodes: Mapping[Health, str]) -> list[tuple[str, Health]]:
    """Nodes with neighbouring names are mostly neighbours in the hall, so a rack's faults show side by side."""

    def key(node: tuple[str, Health]) -> list[str]:
        return [part.zfill(12) if part.isdigit() else part for part in re.split(r"([0-9]+)", node[0])]

    return sorted(((name, health) for health, names in nodes.items() for name in hostlist.expand(names)), key=key)


class PageData:
    def __init__(self, ask: Ask, title: str, *, shows_private: bool = False) -> None:
        self._ask = ask
        self._settings = {"title": title, "shows_private": shows_private}
        self._cache, self._samples = _Cache(), RecentSamples()
        self._overview: Overview | None = None
        self._content: dict[str, Any] = {"overview": None}
        self._error: str | None = None
        self.overview_json = OverviewJson(_as_json(self._settings | self._content | {"error": None}), None)

    def poll_forever(self) -> None:
        while True:
            began_s = time.monotonic()
            self.poll()
            time.sleep(min(max(POLL_S, _GAP_FACTOR * (time.monotonic() - began_s)), _MAX_POLL_GAP_S))

    def poll(self) -> None:
        """After a failure, the last data stays, with its age and the cause."""
        updated_s, cause = self.overview_json.updated_s, None
        try:
            self._fetch_overview()
            updated_s = time.monotonic()
        except SlurmPowerError as error:
            cause = str(error)
        except Exception:
            log.exception("failed to read the recorder's answer")
            cause = "the recorder's answer cannot be read; see the log of `slurm-power web`"
        if cause != self._error:
            log.log(logging.WARNING if cause else logging.INFO, cause or "the recorder answers again")
        self._error = cause
        self.overview_json = OverviewJson(_as_json(self._settings | self._content | {"error": cause}), updated_s)

    def _fetch_overview(self) -> None:
        overview = read_overview(self._ask(OverviewQuery()))
        events = self._ask(EventsQuery(limit=_MAX_EVENTS))["events"]
        of_incidents = self._ask(EventsQuery(last_incidents=_MAX_INCIDENTS, limit=_MAX_STEPS))["events"]
        has_same_nodes = self._overview is not None and self._overview.nodes == overview.nodes
        self._content = {
            "overview": overview,
            "nodes": self._content["nodes"] if has_same_nodes else _in_name_order(overview.nodes),
            "reasons": {node: out.reason for out in overview.out_of_service for node in hostlist.expand(out.nodes)},
            "events": [_public_fields(event) for event in reversed(events)],
            "incidents": _headlines(of_incidents),
        }
        self._overview = overview
        self._samples.add(overview)

    def series(self, device: str, minutes: int) -> bytes:
        overview = self._overview
        if overview is None or all(known.name != device for known in overview.devices):
            raise NotFoundError(f"{quoted(device)} is not a device of the power tree; choose one from it")
        end = int(overview.time // 60) + 1
        query = SeriesQuery(device=device, first=max(0, end - minutes - 1), end=end)
        stored = self._cache.get(
            (device, minutes), _MINUTES_LIFE_S, lambda: [SeriesPoint(*point) for point in self._ask(query)["points"]]
        )
        points = join_series(stored, self._samples.points(device), is_close_up=60 * minutes <= KEPT_S)
        return _as_json({"device": device, "minutes": minutes, "time": overview.time, "points": points})

    def incident(self, number: int) -> bytes:
        answer = self._cache.get(number, POLL_S, lambda: self._ask(EventsQuery(incident=number, limit=_MAX_STEPS)))
        if not answer["events"]:
            raise NotFoundError(f"there is nothing of event {number}; it may be too old, or hidden by PrivateData")
        return _as_json(_timeline(answer["events"]) | {"is_cut": answer["is_cut"]})
