"""Reads a meter over Redfish: a PDU, shelf, circuit, sensor or chassis, or the deprecated Power resource.

All meters of one server share a session, because a BMC may log each use of a password. A BMC has few sessions to give,
and its admins and the fence need some. So none is opened for a single reading, and each is closed at the end.
A reading never waits for a session: it sends the password until one is open.
"""

import asyncio
import contextlib
import math
import re
import time
from typing import Any
from urllib.parse import urljoin
from weakref import WeakValueDictionary

from yarl import URL

from slurm_power.config.meters import HttpServer, RedfishMeter
from slurm_power.meters.http import HttpClient, Response
from slurm_power.meters.reading import MeterError, MeterReading, measured, usable_amps
from slurm_power.meters.source import Source, read_secret
from slurm_power.text import quoted

_LINES = ("Line1", "Line2", "Line3")
_LOADS = ("Line1ToNeutral", "Line2ToNeutral", "Line3ToNeutral", "Line1ToLine2", "Line2ToLine3", "Line3ToLine1")
_NOT_MEASURING = ("Absent", "Disabled", "UnavailableOffline")
_WATTS_PER_UNIT = {"w": 1, "watt": 1, "watts": 1, "kw": 1000, "kilowatts": 1000, "milliwatts": 0.001}
_WATTS_PATHS = (("PowerWatts", "Reading"), ("PowerControl", "0", "PowerConsumedWatts"))
_TOTAL_LINKS = ("Metrics", "EnvironmentMetrics", "Power")  # where a PDU or a chassis keeps its total, best first
_FIX = (
    "check the meter, set pointer, or point url at a PDU's Metrics, a Circuit, a chassis's EnvironmentMetrics or "
    "Power, or the sensor of the total, which on a DGX is /redfish/v1/Chassis/DGX/Sensors/PWR_SYSTEM"
)
_SESSIONS_PATH = "/redfish/v1/SessionService/Sessions"
_LOGIN_TIMEOUT_S = 30.0
_LOGIN_RETRY_S = 1800.0  # A login whose response we missed holds a session for about this long.
_REFUSED = (401, 403)


def value_at(value: Any, *path: str) -> Any:
    """The value at this path of keys and list indices, or None."""
    for step in path:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _sum_of_loads(resource: Any) -> float | None:
    """Add up a circuit's loads. Those between two lines are separate from those to neutral, so all six count."""
    loads = value_at(resource, "PolyPhasePowerWatts")
    names = [name for name in _LOADS if isinstance(loads, dict) and name in loads]
    watts = {name: _number(value_at(loads, name, "Reading")) for name in names}
    # A part that is left out would make the sum look like headroom.
    if unread := [name for name, value in watts.items() if value is None or value < 0]:
        raise MeterError(f"PolyPhasePowerWatts has no reading for {unread[0]}; check the meter, or set pointer")
    is_complete = any(set(names) <= set(watts) for names in (_LOADS[:3], _LOADS[3:]))
    if watts and not is_complete and str(value_at(resource, "PhaseWiringType")).startswith("ThreePhase"):
        raise MeterError(f"a three-phase circuit gives only {', '.join(watts)}; point url at the PDU's Metrics")
    return sum(filter(None, watts.values())) if watts else None


def _watts_in(resource: Any) -> float | None:
    """None if this kind of resource has no power reading."""
    for part in (resource, value_at(resource, "PowerControl", "0")):
        if (state := value_at(part, "Status", "State")) in _NOT_MEASURING:
            raise MeterError(f"its state is {state}; {_FIX}")
    scales: dict[tuple[str, ...], float] = dict.fromkeys(_WATTS_PATHS, 1)
    # A sensor's unit counts before its type, since some BMCs give watts the type Current.
    unit = str(value_at(resource, "ReadingUnits")).strip().replace("mW", "milliwatts").lower()
    if unit in _WATTS_PER_UNIT or value_at(resource, "ReadingType") == "Power":
        if (basis := value_at(resource, "ReadingBasis")) in ("Delta", "Headroom"):
            raise MeterError(f"its ReadingBasis is {basis}, which is not the draw; point url at another sensor")
        scales[("Reading",)] = _WATTS_PER_UNIT.get(unit, 1)
    for path, scale in scales.items():
        if (watts := _number(value_at(resource, *path))) is not None:
            return watts * scale
    if (watts := _sum_of_loads(resource)) is not None:
        return watts
    for path in scales:
        if isinstance(parent := value_at(resource, *path[:-1]), dict) and path[-1] in parent:
            raise MeterError(f"/{'/'.join(path)} holds no number; {_FIX}")
    return None


def _number_at_pointer(resource: Any, pointer: str) -> float:
    value = value_at(resource, *(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]))
    try:
        return float(str(value))  # Some vendors quote their numbers.
    except ValueError:
        raise MeterError(f"its reply has no number at {quoted(pointer)}; correct pointer") from None


class Redfish(HttpClient, Source):
    """Sends the shared session's token, or the password when there is no session or the token is refused."""

    def __init__(self, settings: RedfishMeter) -> None:
        HttpClient.__init__(self, settings)
        Source.__init__(self, settings.timeout_s)
        self._settings = settings
        self._found_url: str | None = None  # of the resource that gave the last reading
        key = urljoin(settings.url, "/"), settings.username, settings.password_file
        self._session = sessions.setdefault(key, Session(settings))
        self._token = ""

    async def _read(self, started_s: float) -> MeterReading:
        settings = self._settings
        if self._found_url and settings.password_file:
            self._session.open_in_background()
        url = self._found_url or settings.url
        self._found_url = None  # After a failure, the search starts again from the configured URL.
        resource = (await self.request("GET", url)).json()
        pointer = settings.pointer
        watts = _number_at_pointer(resource, pointer) * settings.scale if pointer else _watts_in(resource)
        amps = usable_amps([_number(value_at(resource, "PolyPhaseCurrentAmps", line, "Reading")) for line in _LINES])
        if watts is None and amps is None:
            url, watts = await self._follow_links(url, resource)
        self._found_url = url
        return measured(watts, started_s, amps, _FIX)

    async def _follow_links(self, url: str, resource: Any) -> tuple[str, float]:
        for name in _TOTAL_LINKS:
            if isinstance(link := value_at(resource, name, "@odata.id"), str):
                linked_url = self.resolve_link(url, link)
                response = await self.request("GET", linked_url)
                if response.status != 404 and (watts := _watts_in(response.json())) is not None:
                    return linked_url, watts
        raise MeterError(f"its reply has no power reading; {_FIX}")

    def redact(self, text: str) -> str:
        return super().redact(text.replace(self._token, "***") if self._token else text)

    def _auth_headers(self) -> dict[str, str]:
        return {"X-Auth-Token": self._token} if self._token else self._login

    async def _send(self, method: str, url: URL, body: object = None) -> Response:
        token = self._token = self._session.token
        response = await super()._send(method, url, body)
        if token and response.status in _REFUSED:
            self._token = ""
            response = await super()._send(method, url, body)
        if token and response.status not in _REFUSED:  # If the password fails too, the session may still be good.
            self._session.record_use(token, was_accepted=bool(self._token))
        return response


class Session(HttpClient):
    """Opens and closes one server's session, over a connection of its own."""

    def __init__(self, server: HttpServer) -> None:
        super().__init__(server)
        self.token = ""  # for readings to send, while it is accepted
        self._opened: tuple[str, str] | None = None  # the last session's token and URL, with which to delete it
        self._login_task: asyncio.Task[None] | None = None
        self._next_login_s = -math.inf

    def open_in_background(self) -> None:
        if not self.token and time.monotonic() >= self._next_login_s:
            self._next_login_s = time.monotonic() + _LOGIN_RETRY_S
            self._login_task = asyncio.create_task(self._log_in())

    def record_use(self, token: str, *, was_accepted: bool) -> None:
        """A session that has worked is replaced as soon as it expires.

        One that never worked is not worth an early login. Nor is one with no URL, since we cannot check that it ended.
        """
        if token != self.token:
            return
        if not was_accepted:
            self.token = ""
        elif self._opened:
            self._next_login_s = -math.inf

    async def log_out(self) -> None:
        if self._login_task:
            await self._login_task
        async with contextlib.aclosing(self):
            with contextlib.suppress(MeterError, OSError):
                await self._delete_session()

    def _auth_headers(self) -> dict[str, str]:
        return {"X-Auth-Token": self._opened[0]} if self._opened else {}

    async def _delete_session(self) -> bool:
        """Return whether the server still had it."""
        if not self._opened:
            return False
        response = await self._send("DELETE", URL(self._opened[1]))
        self._opened = None
        return response.status not in (401, 404)

    async def _log_in(self) -> None:
        async with contextlib.aclosing(self):
            with contextlib.suppress(MeterError, OSError, UnicodeError):
                async with asyncio.timeout(_LOGIN_TIMEOUT_S):
                    # If the old session was alive, some resource refuses tokens, and would refuse the next one too.
                    if not await self._delete_session():
                        await self._create_session()

    async def _create_session(self) -> None:
        assert self._server.password_file
        url = urljoin(self._server.url, _SESSIONS_PATH)
        password = (await read_secret(self._server.password_file, "password_file")).decode()
        response = await self.request("POST", url, {"UserName": self._server.username, "Password": password})
        token = response.headers.get("x-auth-token", "")
        if response.status in (200, 201, 204) and re.fullmatch(r"[!-~]+", token):
            # Only the path is used, since a BMC may call itself by another name than ours.
            if path := re.sub(r"^\w*:?//[^/]*", "", response.headers.get("location", "")):
                self._opened = token, self.resolve_link(url, path)
            self.token = token


sessions: WeakValueDictionary[tuple[object, ...], Session] = WeakValueDictionary()  # by server and login
