"""The HTTP client for meters and BMCs. It adds to aiohttp what those devices need.

The login goes only to the configured server, a refused login is not repeated at once, and a response's size is limited.
"""

import asyncio
import base64
import contextlib
import json
import logging
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from slurm_power.config.meters import HttpServer
from slurm_power.meters.reading import MeterError
from slurm_power.meters.source import BrokenResponseError, read_secret, tls_context
from slurm_power.text import printable

_MAX_BODY_BYTES = 2**20
_MAX_HEADERS = 200
_MAX_HEADER_BYTES = 2**16
_MAX_REDIRECTS = 3
# BMCs lock an account or an address out after a few failed logins.
_MAX_FAILED_LOGINS = 3
_LOGIN_BACK_OFF_S = 60.0
_LOGIN_REFUSED = "it answered HTTP 401; check the login"
_HEADERS = {"User-Agent": "slurm-power", "Accept": "application/json", "Accept-Encoding": "identity"}
_BAD_URL = "url has a host or a character that is not valid; correct it"

logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # It logs the server's words, which may repeat the login.


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # A name's case does not matter.
    body: bytes

    @property
    def is_server_busy(self) -> bool:
        return self.status >= 500 or self.status == 429  # Prometheus sends 503 for a query that timed out.

    def json(self) -> Any:
        """The body of a successful response. Any other raises MeterError."""
        if self.status != 200:
            step = "if that lasts, check the server and its load" if self.is_server_busy else "check url and the login"
            raise MeterError(f"it answered HTTP {self.status}; {step}")
        try:
            return json.loads(self.body, parse_int=float)
        except (ValueError, RecursionError):
            raise MeterError("its reply is not JSON; check url") from None


def _network_error(error: Exception) -> OSError:
    """The system's own error behind one of aiohttp's, whose text is never shown because it may hold a secret."""
    if not isinstance(error, OSError):
        return BrokenResponseError()
    cause = error.__cause__ if isinstance(error, aiohttp.ClientError) else error
    return cause if isinstance(cause, OSError) else ConnectionError()


class HttpClient:
    """Keeps one connection open. A network failure raises OSError, and the caller sets the deadline."""

    def __init__(self, server: HttpServer, token_file: Path | None = None) -> None:
        self._server = server
        self._token_file = token_file
        self._client: aiohttp.ClientSession | None = None
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._final_urls: dict[str, URL] = {}  # where each URL last led, after any redirects
        self._login: dict[str, str] = {}
        self._secrets: tuple[bytes, ...] = ()
        self._failed_logins = 0
        self._login_failed_s = 0.0

    async def aclose(self) -> None:
        # After a timeout, aiohttp ends TLS politely, which holds the connection to a hung server for 30 s.
        for opened in self._sockets:
            with contextlib.suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)
        client, self._client = self._client, None
        if client:
            await client.close()

    def _new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        self._sockets.add(opened := socket.socket(*address[:3]))
        return opened

    def redact(self, text: str) -> str:
        """Make the server's own words safe to show. They may repeat the login that we sent."""
        for secret in self._secrets:
            text = text.replace(secret.decode(errors="replace"), "***")
        return printable(text, 200).replace("; ", ", ")

    def resolve_link(self, base_url: str, link: str) -> str:
        """Refuse a link to any other server, which would be sent our login."""
        with contextlib.suppress(ValueError):
            target, server = URL(base_url).join(URL(link)), URL(self._server.url)
            is_ours = (target.scheme, target.host, target.port) == (server.scheme, server.host, server.port)
            if is_ours and link.isprintable():  # yarl would silently drop a line break.
                return str(target.with_user(None))
        raise MeterError(f"it points to another server, {self.redact(link)}; if that is right, put it in url")

    async def request(self, method: str, url: str, body: object = None) -> Response:
        """Send `body` as JSON, and follow redirects. The request may reach the server more than once."""
        try:
            target = self._final_urls.pop(url, None) or URL(url)
        except ValueError:
            raise MeterError(_BAD_URL) from None
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._send(method, target, body)
            if response.status == 401:
                self._failed_logins += 1
                self._login_failed_s = time.monotonic()
                raise MeterError(_LOGIN_REFUSED)
            self._failed_logins = 0
            if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
                if response.status == 200:
                    self._final_urls[url] = target
                return response
            target = URL(self.resolve_link(str(target), response.headers["location"]))
        raise MeterError(f"it redirects more than {_MAX_REDIRECTS} times; check url")

    def _auth_headers(self) -> dict[str, str]:
        return self._login

    async def _send(self, method: str, url: URL, body: object = None) -> Response:
        if self._client:
            try:
                return await self._send_once(self._client, method, url, body)
            except OSError:  # A server may close a kept connection at any moment.
                await self.aclose()
        await self._load_login()
        context = await asyncio.to_thread(tls_context, self._server.ca_file)
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=context, keepalive_timeout=None, use_dns_cache=False, socket_factory=self._new_socket
            ),
            headers=_HEADERS,
            timeout=aiohttp.ClientTimeout(),  # none
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
            auto_decompress=False,  # so that the size limit bounds the memory
            max_headers=_MAX_HEADERS,
            max_field_size=_MAX_HEADER_BYTES,
        )
        return await self._send_once(self._client, method, url, body)

    async def _send_once(self, client: aiohttp.ClientSession, method: str, url: URL, body: object) -> Response:
        headers, tls_name, content = self._auth_headers(), self._server.tls_name, bytearray()
        try:
            async with client.request(
                method, url, headers=headers, json=body, allow_redirects=False, server_hostname=tls_name
            ) as response:
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > _MAX_BODY_BYTES:
                        raise MeterError(f"its reply is over {_MAX_BODY_BYTES // 2**20} MB; check url")
        except (aiohttp.InvalidURL, UnicodeError):
            raise MeterError(_BAD_URL) from None
        except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
            raise _network_error(error) from None
        return Response(response.status, response.headers, bytes(content))

    async def _load_login(self) -> None:
        """The files are read again after each failure, so that a changed password needs no reload."""
        login = {}
        if self._token_file:
            token = (await read_secret(self._token_file, "token_file")).strip()
            self._secrets, login = (token,), {"Authorization": "Bearer " + token.decode(errors="replace")}
        elif self._server.password_file:
            password = await read_secret(self._server.password_file, "password_file")
            encoded = base64.b64encode(f"{self._server.username}:".encode() + password)
            self._secrets, login = (encoded, password), {"Authorization": "Basic " + encoded.decode()}
        if login != self._login:
            self._login, self._failed_logins = login, 0
        is_backing_off = time.monotonic() < self._login_failed_s + _LOGIN_BACK_OFF_S
        if login and self._failed_logins >= _MAX_FAILED_LOGINS and is_backing_off:
            raise MeterError(_LOGIN_REFUSED)
