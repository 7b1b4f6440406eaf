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

import anyio
import httpx

from slurm_power.config.meters import HttpServer, RedfishMeter
from slurm_power.meters import redfish_resources as resources
from slurm_power.meters.credentials import read_secret
from slurm_power.meters.http import HttpClient, Response
from slurm_power.meters.reading import MeterError, MeterReading, measured
from slurm_power.meters.source import Source

_SESSIONS_PATH = "/redfish/v1/SessionService/Sessions"
_LOGIN_TIMEOUT_S = 30.0
_LOGIN_RETRY_S = 1800.0  # A login whose response we missed holds a session for about this long.
_REFUSED = (401, 403)


class Redfish(Source):
    def __init__(self, settings: RedfishMeter) -> None:
        super().__init__(settings.timeout_s)
        self._settings = settings
        self._http = _SessionClient(settings)
        self._found_url: str | None = None  # of the resource that gave the last reading

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _read(self, started_s: float) -> MeterReading:
        settings = self._settings
        if self._found_url and settings.password_file:
            self._http.session.open_in_background()
        url = self._found_url or settings.url
        self._found_url = None  # After a failure, the search starts again from the configured URL.
        resource = (await self._http.request("GET", url)).json()
        sensor = resources.suggest_total_sensor(url, resource)
        fix = f"check the meter, or point url at {self._http.redact(sensor)}" if sensor else "check the meter"
        if settings.pointer:
            watts: float | None = resources.number_at_pointer(resource, settings.pointer) * settings.scale
        else:
            watts = resources.watts_in(resource, fix)
        amps = resources.amps_in(resource)
        if watts is None and amps is None:
            url, watts = await self._follow_links(url, resource, fix)
            if watts is None:
                suggestion = self._http.redact(sensor or resources.suggest_resource(resource))
                raise MeterError(f"its reply has no power reading; point url at {suggestion}")
        self._found_url = url
        return measured(watts, started_s, amps, fix)

    async def _follow_links(self, url: str, resource: Any, fix: str) -> tuple[str, float | None]:
        for link in resources.power_links(resource):
            linked_url = self._http.resolve_link(url, link)
            response = await self._http.request("GET", linked_url)
            if response.status != 404 and (watts := resources.watts_in(response.json(), fix)) is not None:
                return linked_url, watts
        return url, None


class _SessionClient(HttpClient):
    """Sends the shared session's token, or the password when there is no session or the token is refused."""

    def __init__(self, server: HttpServer) -> None:
        super().__init__(server)
        key = urljoin(server.url, "/"), server.username, server.password_file
        self.session = sessions.setdefault(key, Session(server))
        self._token = ""

    def redact(self, text: str) -> str:
        return super().redact(text.replace(self._token, "***") if self._token else text)

    def _auth_headers(self) -> dict[bytes, bytes]:
        return {b"X-Auth-Token": self._token.encode()} if self._token else self._login

    async def _send(self, method: str, url: httpx.URL, body: object = None) -> Response:
        token = self._token = self.session.token
        response = await super()._send(method, url, body)
        if token and response.status in _REFUSED:
            self._token = ""
            response = await super()._send(method, url, body)
        if token and response.status not in _REFUSED:  # If the password fails too, the session may still be good.
            self.session.record_use(token, was_accepted=bool(self._token))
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

    def _auth_headers(self) -> dict[bytes, bytes]:
        return {b"X-Auth-Token": self._opened[0].encode()} if self._opened else {}

    async def _delete_session(self) -> bool:
        """Return whether the server still had it."""
        if not self._opened:
            return False
        response = await self._send("DELETE", httpx.URL(self._opened[1]))
        self._opened = None
        return response.status not in (401, 404)

    async def _log_in(self) -> None:
        async with contextlib.aclosing(self):
            with contextlib.suppress(MeterError, OSError, UnicodeError), anyio.fail_after(_LOGIN_TIMEOUT_S):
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
