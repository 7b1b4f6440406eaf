"""The HTTP client for meters and BMCs. It adds to httpx what those devices need.

The login goes only to the configured server, a refused login is not repeated at once, and a response's size is limited.
"""

import asyncio
import base64
import contextlib
import json
import ssl
import time
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from slurm_power.config.meters import HttpServer
from slurm_power.meters.reading import MeterError
from slurm_power.meters.source import BrokenResponseError, read_secret, tls_context
from slurm_power.text import printable

_MAX_BODY_BYTES = 2**20
_MAX_REDIRECTS = 3
# BMCs lock an account or an address out after a few failed logins.
_MAX_FAILED_LOGINS = 3
_LOGIN_BACK_OFF_S = 60.0
_LOGIN_REFUSED = "it answered HTTP 401; check the login"
_HEADERS = {b"User-Agent": b"slurm-power", b"Accept": b"application/json", b"Accept-Encoding": b"identity"}


class Response(NamedTuple):
    status: int
    headers: httpx.Headers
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


def network_cause(error: BaseException | None) -> OSError | None:
    """The system's own error behind one of httpx's, whose text is never shown because it may hold a secret."""
    while error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLWantReadError):
            return error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    return None


class HttpClient:
    """Keeps one connection open. A network failure raises OSError, and the caller sets the deadline."""

    def __init__(self, server: HttpServer, token_file: Path | None = None) -> None:
        self._server = server
        self._token_file = token_file
        # A transport and not a client, so that there are no cookies, no proxies from the environment and no log.
        self._transport: httpx.AsyncHTTPTransport | None = None
        self._tcp_stream: Any = None
        self._final_urls: dict[str, httpx.URL] = {}  # where each URL last led, after any redirects
        self._login: dict[bytes, bytes] = {}
        self._secrets: tuple[bytes, ...] = ()
        self._failed_logins = 0
        self._login_failed_s = 0.0

    async def aclose(self) -> None:
        opened = self._transport, self._tcp_stream
        self._transport = self._tcp_stream = None
        for resource in filter(None, opened):
            await resource.aclose()

    async def _remember_tcp_stream(self, event: str, info: dict[str, Any]) -> None:
        """httpx leaves its socket open when the deadline comes during a TLS handshake, so `aclose` needs it."""
        if event == "connection.connect_tcp.complete":
            self._tcp_stream = info["return_value"]

    def redact(self, text: str) -> str:
        """Make the server's own words safe to show. They may repeat the login that we sent."""
        for secret in self._secrets:
            text = text.replace(secret.decode(errors="replace"), "***")
        return printable(text, 200).replace("; ", ", ")

    def resolve_link(self, base_url: str, link: str) -> str:
        """Refuse a link to any other server, which would be sent our login."""
        with contextlib.suppress(httpx.InvalidURL, ValueError):
            target, server = httpx.URL(base_url).join(link), httpx.URL(self._server.url)
            if (target.scheme, target.host, target.port) == (server.scheme, server.host, server.port):
                return str(target)
        raise MeterError(f"it points to another server, {self.redact(link)}; if that is right, put it in url")

    async def request(self, method: str, url: str, body: object = None) -> Response:
        """Send `body` as JSON, and follow redirects. The request may reach the server twice."""
        try:
            target = self._final_urls.pop(url, None) or httpx.URL(url)
        except httpx.InvalidURL:
            raise MeterError("url has a host or a character that is not valid; correct it") from None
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
            target = httpx.URL(self.resolve_link(str(target), response.headers["location"]))
        raise MeterError(f"it redirects more than {_MAX_REDIRECTS} times; check url")

    def _auth_headers(self) -> dict[bytes, bytes]:
        return self._login

    async def _send(self, method: str, url: httpx.URL, body: object = None) -> Response:
        if self._transport:
            try:
                return await self._send_once(self._transport, method, url, body)
            except OSError:  # A server may close a kept connection at any moment.
                await self.aclose()
        await self._load_login()
        context = await asyncio.to_thread(tls_context, self._server.ca_file)
        self._transport = httpx.AsyncHTTPTransport(context, limits=httpx.Limits(keepalive_expiry=None))
        return await self._send_once(self._transport, method, url, body)

    async def _send_once(
        self, transport: httpx.AsyncHTTPTransport, method: str, url: httpx.URL, body: object
    ) -> Response:
        extensions = {"sni_hostname": self._server.tls_name, "trace": self._remember_tcp_stream}
        request = httpx.Request(method, url, headers=_HEADERS | self._auth_headers(), json=body, extensions=extensions)
        content = bytearray()
        try:
            response = await transport.handle_async_request(request)
            async for chunk in response.aiter_raw():  # Never decompressed, so that the limit bounds the memory.
                content += chunk
                if len(content) > _MAX_BODY_BYTES:
                    raise MeterError(f"its reply is over {_MAX_BODY_BYTES // 2**20} MB; check url")
        except httpx.RemoteProtocolError:
            raise BrokenResponseError from None
        except httpx.TransportError as error:
            raise network_cause(error) or ConnectionError() from None
        return Response(response.status_code, response.headers, bytes(content))

    async def _load_login(self) -> None:
        """The files are read again after each failure, so that a changed password needs no reload."""
        login = {}
        if self._token_file:
            token = (await read_secret(self._token_file, "token_file")).strip()
            self._secrets, login = (token,), {b"Authorization": b"Bearer " + token}
        elif self._server.password_file:
            password = await read_secret(self._server.password_file, "password_file")
            encoded = base64.b64encode(f"{self._server.username}:".encode() + password)
            self._secrets, login = (encoded, password), {b"Authorization": b"Basic " + encoded}
        if login != self._login:
            self._login, self._failed_logins = login, 0
        is_backing_off = time.monotonic() < self._login_failed_s + _LOGIN_BACK_OFF_S
        if login and self._failed_logins >= _MAX_FAILED_LOGINS and is_backing_off:
            raise MeterError(_LOGIN_REFUSED)
