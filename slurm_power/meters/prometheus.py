"""Reads a meter through Prometheus, and checks the age and the number of the series behind the value.

Prometheus serves a sample for five minutes, stamped with the time of the query, and sum() leaves out a series that is
gone. Either would look like headroom. timestamp() is accurate only for a bare selector, so each selector in the query
is checked separately.
"""

import contextlib
import json
import re
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from slurm_power.config.meters import PrometheusMeter
from slurm_power.meters.http import HttpClient, Response
from slurm_power.meters.reading import MeterError, MeterReading, measured
from slurm_power.meters.source import Source
from slurm_power.text import quoted

_STRING = r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | `[^`]*` """
_MATCHERS = rf"""\{{ (?: {_STRING} | [^}}"'`] )* \}}"""
_NAME = r"[A-Za-z_:][\w:]*+"
# The first alternative that fits wins, so a name counts as a selector only where it can be nothing else.
_TOKEN = re.compile(
    rf"""
    {_STRING} | \#[^\n]* | \[[^\]]*\] | [0-9.][\w.]*
    | (?P<shift> @ | offset(?![\w:]) )
    | (?: by | without | on | ignoring | group_left | group_right ) \s* \( [^)]* \)
    | (?: and | or | unless | atan2 | bool | group_left | group_right | inf | nan ) (?![\w:])
    | {_NAME} (?= \s* \( | \s+ (?: by | without ) \s* \( )
    | (?P<selector> {_NAME} (?: \s* {_MATCHERS} )? | {_MATCHERS} )
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LABEL = "slurm_power_part"
_API_PATH = "/api/v1/query"


def selectors_in(query: str) -> list[str]:
    """The selectors of the stored series that a PromQL query reads."""
    tokens = list(_TOKEN.finditer(query))
    if any(token["shift"] for token in tokens):
        raise MeterError(f"{quoted(query)} reads the past; remove its offset or @")
    if not (selectors := [token["selector"] for token in tokens if token["selector"]]):
        raise MeterError(f"{quoted(query)} reads no series; name the meter's metric in it")
    return list(dict.fromkeys(selectors))


class _Sample(NamedTuple):
    value: float
    scraped_at: float  # on Prometheus's clock, of the oldest series behind it
    age_s: float


class _CheckedQuery:
    """A query and its checks, combined into one request so that all see the same moment."""

    def __init__(self, query: str, series_key: str, settings: PrometheusMeter) -> None:
        self._quoted = quoted(query).replace("; ", ", ")
        self._selectors = selectors_in(query)
        self._series = getattr(settings, series_key) or len(self._selectors)
        self._series_key = series_key
        self._max_age_s = settings.max_age_s
        parts = {"value": query}
        for index, selector in enumerate(self._selectors):
            parts |= {f"scraped{index}": f"min(timestamp({selector}))", f"count{index}": f"count({selector})"}
        labelled = (f'label_replace(({text}\n), "{_LABEL}", "{name}", "", "")' for name, text in parts.items())
        server = urlsplit(settings.url)
        path = server.path.rstrip("/").removesuffix(_API_PATH) + _API_PATH
        arguments = "&".join(filter(None, [server.query, urlencode({"query": " or ".join(labelled)})]))
        self.url = server._replace(path=path, query=arguments).geturl()

    def sample(self, response: Response) -> _Sample:
        answer, now_at = response.json(), 0.0
        parts: defaultdict[str, list[float]] = defaultdict(list)
        try:
            for series in answer["data"]["result"]:
                now_at, value = map(float, series["value"])
                parts[series["metric"][_LABEL]].append(value)
        except (LookupError, TypeError, ValueError):
            raise MeterError("its reply is not that of Prometheus's query API; check url") from None
        if not parts["value"]:
            raise MeterError(f"{self._quoted} gives no series; check the query, and that its target is up")
        if len(parts["value"]) > 1:
            raise MeterError(f"{self._quoted} gives {len(parts['value'])} series; narrow it to one, or sum() them")
        for index, selector in enumerate(self._selectors):
            if not parts[f"scraped{index}"]:
                raise MeterError(f"{quoted(selector)} has no current series; check that its target is up")
        indices = range(len(self._selectors))
        if (count := sum(sum(parts[f"count{index}"]) for index in indices)) != self._series:
            raise MeterError(
                f"{self._quoted} reads {count:g} series and not {self._series}; "
                f"check that every target is up, and if so set {self._series_key} = {count:g}"
            )
        scraped_at = min(parts[f"scraped{index}"][0] for index in indices)
        if not now_at - scraped_at <= self._max_age_s:
            raise MeterError(f"{self._quoted} has a sample older than {self._max_age_s:g} s; check its scrapes")
        return _Sample(parts["value"][0], scraped_at, max(0.0, now_at - scraped_at))


class Prometheus(HttpClient, Source):
    def __init__(self, settings: PrometheusMeter) -> None:
        HttpClient.__init__(self, settings, settings.token_file)
        Source.__init__(self, settings.timeout_s)
        self._watts = _CheckedQuery(settings.query, "series", settings) if settings.query else None
        self._amps = [_CheckedQuery(query, "amps_series", settings) for query in settings.amps_queries or ()]
        self._last_sample: tuple[float, float] | None = None  # its scraped_at and taken_s

    async def _read(self, started_s: float) -> MeterReading:
        watts = [await self._fetch(self._watts)] if self._watts else []
        amps = [await self._fetch(query) for query in self._amps]
        oldest = min(watts + amps, key=lambda sample: sample.scraped_at)
        # A sample that is read twice keeps its time, so that it does not count as a new one.
        if not self._last_sample or self._last_sample[0] != oldest.scraped_at:
            self._last_sample = oldest.scraped_at, started_s - oldest.age_s
        return measured(watts[0].value if watts else None, self._last_sample[1], [sample.value for sample in amps])

    async def _fetch(self, query: _CheckedQuery) -> _Sample:
        response = await self.request("GET", query.url)
        if response.status in (400, 422):
            with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
                reason = self.redact(str(json.loads(response.body)["error"]))
                raise MeterError(f"it refuses the query ({reason}); correct it in Prometheus's own page first")
        return query.sample(response)
