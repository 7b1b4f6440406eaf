"""The data behind the page. It polls the recorder at its own pace, however many viewers there are."""

import gzip
import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from slurm_power.errors import SlurmPowerError
from slurm_power.history.power_packing import SeriesPoint
from slurm_power.recorder.client import read_overview
from slurm_power.recorder.status.model import Health, Overview
from slurm_power.slurm import hostlist
from slurm_power.text import quoted
from slurm_power.web import timelines
from slurm_power.web.cache import GAP_FACTOR, Cache
from slurm_power.web.recent_samples import KEPT_S, RecentSamples, join_series
from slurm_power.wire.messages import EventsQuery, OverviewQuery, SeriesQuery

log = logging.getLogger(__name__)

Ask = Callable[[OverviewQuery | EventsQuery | SeriesQuery], dict[str, Any]]

SCHEMA = 1
POLL_S = 2.0
_MAX_GAP_S = 6.0  # well below the age at which the page shows its data as stale
_MINUTES_LIFE_S = 20.0
_MAX_EVENTS = 30
_MAX_INCIDENTS = 30
_MAX_STEPS = 1000


class NotFoundError(SlurmPowerError):
    pass


class Body(NamedTuple):
    plain: bytes
    gzipped: bytes


def with_gzip(data: bytes) -> Body:
    return Body(data, gzip.compress(data, 1))


def as_json(data: Mapping[str, Any]) -> Body:
    return with_gzip(msgspec.json.encode({"schema": SCHEMA, **data}))


class OverviewJson(NamedTuple):
    body: Body
    updated_s: float | None  # on the monotonic clock


def _in_name_order(nodes: Mapping[Health, str]) -> list[tuple[str, Health]]:
    """Nodes with neighbouring names are mostly neighbours in the hall, so a rack's faults show side by side."""

    def key(node: tuple[str, Health]) -> list[str]:
        return [part.zfill(12) if part.isdigit() else part for part in re.split(r"([0-9]+)", node[0])]

    return sorted(((name, health) for health, names in nodes.items() for name in hostlist.expand(names)), key=key)


class PageData:
    def __init__(self, ask: Ask, title: str, *, shows_private: bool = False) -> None:
        self._ask = ask
        self._settings = {"title": title, "shows_private": shows_private}
        self._cache, self._samples = Cache(), RecentSamples()
        self._overview: Overview | None = None
        self._content: dict[str, Any] = {"overview": None}
        self._error: str | None = None
        self.overview_json = OverviewJson(as_json(self._settings | self._content | {"error": None}), None)

    def poll_forever(self) -> None:
        while True:
            began_s = time.monotonic()
            self.poll()
            time.sleep(min(max(POLL_S, GAP_FACTOR * (time.monotonic() - began_s)), _MAX_GAP_S))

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
        self.overview_json = OverviewJson(as_json(self._settings | self._content | {"error": cause}), updated_s)

    def _fetch_overview(self) -> None:
        overview = read_overview(self._ask(OverviewQuery()))
        events = self._ask(EventsQuery(limit=_MAX_EVENTS))["events"]
        of_incidents = self._ask(EventsQuery(last_incidents=_MAX_INCIDENTS, limit=_MAX_STEPS))["events"]
        has_same_nodes = self._overview is not None and self._overview.nodes == overview.nodes
        self._content = {
            "overview": overview,
            "nodes": self._content["nodes"] if has_same_nodes else _in_name_order(overview.nodes),
            "reasons": {node: out.reason for out in overview.out_of_service for node in hostlist.expand(out.nodes)},
            "events": [timelines.public_fields(event) for event in reversed(events)],
            "incidents": timelines.headlines(of_incidents),
        }
        self._overview = overview
        self._samples.add(overview)

    def series(self, device: str, minutes: int) -> Body:
        overview = self._overview
        if overview is None or all(known.name != device for known in overview.devices):
            raise NotFoundError(f"{quoted(device)} is not a device of the power tree; choose one from it")
        end = int(overview.time // 60) + 1
        query = SeriesQuery(device=device, first=max(0, end - minutes - 1), end=end)
        stored = self._cache.get(
            (device, minutes), _MINUTES_LIFE_S, lambda: [SeriesPoint(*point) for point in self._ask(query)["points"]]
        )
        points = join_series(stored, self._samples.points(device), is_close_up=60 * minutes <= KEPT_S)
        return as_json({"device": device, "minutes": minutes, "time": overview.time, "points": points})

    def incident(self, number: int) -> Body:
        def ask() -> Body | None:
            answer = self._ask(EventsQuery(incident=number, limit=_MAX_STEPS))
            if not answer["events"]:
                return None
            return as_json(timelines.timeline(answer["events"]) | {"is_cut": answer["is_cut"]})

        body: Body | None = self._cache.get(number, POLL_S, ask)
        if body is None:
            raise NotFoundError(
                f"the history has nothing of event {number} that this page may show; "
                "it may be too old, or hidden by PrivateData"
            )
        return body
