"""The page's WSGI application and server: a fixed set of static files, and three JSON endpoints."""

import socket
import threading
import time
from collections.abc import Collection, Iterable
from http import HTTPStatus
from importlib import resources
from typing import NamedTuple
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

from waitress.server import BaseWSGIServer

from slurm_power.errors import SlurmPowerError
from slurm_power.service.wsgi import wsgi_server
from slurm_power.text import quoted
from slurm_power.web.cache import MAX_WAITING, CacheBusyError
from slurm_power.web.listen import host_name
from slurm_power.web.page_data import Body, NotFoundError, PageData, with_gzip

MAX_CONNECTIONS = 500
MAX_HEADER_BYTES = 32_768  # A sign-on proxy passes on large cookies.
SPANS_MINUTES = ("15", "120", "1440")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_JSON = "application/json"
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
    ("Vary", "Accept-Encoding"),
)


class _Response(NamedTuple):
    body: Body
    content_type: str = _JSON
    status: HTTPStatus = HTTPStatus.OK
    headers: tuple[tuple[str, str], ...] = ()


def _error(status: HTTPStatus, text: str, *headers: tuple[str, str]) -> _Response:
    return _Response(with_gzip(f"{text}\n".encode()), "text/plain", status, headers)


def _static_files() -> dict[str, _Response]:
    files = {
        f"/{file.name}": _Response(with_gzip(file.read_bytes()), _TYPES[suffix])
        for file in (resources.files("slurm_power.web") / "static").iterdir()
        if (suffix := file.name.rpartition(".")[2]) in _TYPES
    }
    return files | {"/": files["/index.html"]}


class App:
    def __init__(self, data: PageData, hosts: Collection[str] = ()) -> None:
        self._data = data
        self._hosts = {*_LOOPBACK_NAMES, *hosts}
        self._static_files = _static_files()

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        response = self._check_request(request) or self._route(request)
        is_gzipped = "gzip" in request.get("HTTP_ACCEPT_ENCODING", "")
        body = response.body.gzipped if is_gzipped else response.body.plain
        headers = [
            ("Content-Type", f"{response.content_type}; charset=utf-8"),
            ("Content-Length", str(len(body))),
        ]
        if is_gzipped:
            headers.append(("Content-Encoding", "gzip"))
        start_response(f"{response.status.value} {response.status.phrase}", [*headers, *_HEADERS, *response.headers])
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    def _check_request(self, request: WSGIEnvironment) -> _Response | None:
        # Another site can point a name of its own at 127.0.0.1, and would then read this through a viewer's browser.
        try:
            host = host_name(request.get("HTTP_HOST", ""))
        except ValueError as error:
            return _error(HTTPStatus.BAD_REQUEST, f"Host: {error}")
        if host not in self._hosts:
            text = f"this page is not served as {quoted(host)}; if it should be, start it with --allow-host"
            return _error(HTTPStatus.MISDIRECTED_REQUEST, text)
        if request["REQUEST_METHOD"] != "GET":
            return _error(HTTPStatus.METHOD_NOT_ALLOWED, "this page is read-only; use GET", ("Allow", "GET"))
        return None

    def _route(self, request: WSGIEnvironment) -> _Response:
        path = request["PATH_INFO"]
        try:
            return self._static_files.get(path) or self._api(path, dict(parse_qsl(request.get("QUERY_STRING", ""))))
        except NotFoundError as error:
            return _error(HTTPStatus.NOT_FOUND, str(error))
        except CacheBusyError as error:
            return _error(HTTPStatus.TOO_MANY_REQUESTS, str(error), ("Retry-After", "2"))
        except SlurmPowerError as error:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    def _api(self, path: str, query: dict[str, str]) -> _Response:
        if path == "/api/overview":
            # The age goes in a header, since all viewers share one body. A viewer's own clock may be wrong.
            body, updated_s = self._data.overview_json
            age = () if updated_s is None else (("X-Age-Seconds", f"{time.monotonic() - updated_s:.1f}"),)
            return _Response(body, headers=age)
        if path == "/api/series":
            if (minutes := query.get("minutes", SPANS_MINUTES[0])) not in SPANS_MINUTES:
                text = f"minutes: {quoted(minutes)} is not offered; give one of {', '.join(SPANS_MINUTES)}"
                return _error(HTTPStatus.BAD_REQUEST, text)
            return _Response(self._data.series(query.get("device", ""), int(minutes)))
        if path == "/api/incident":
            number = query.get("event", "")
            if not (number.isascii() and number.isdigit() and len(number) <= 15):
                text = f"{quoted(number)} is no incident; give the number after `event` in a drain reason"
                return _error(HTTPStatus.BAD_REQUEST, text)
            return _Response(self._data.incident(int(number)))
        raise NotFoundError(f"there is nothing at {quoted(path)}; a proxy must take its own prefix off the path")


def create_server(listener: socket.socket, data: PageData, hosts: Collection[str]) -> BaseWSGIServer:
    return wsgi_server(
        App(data, hosts),
        listener,
        threads=2 * MAX_WAITING,
        connection_limit=MAX_CONNECTIONS,
        max_request_header_size=MAX_HEADER_BYTES,
    )


def serve(listener: socket.socket, data: PageData, hosts: Collection[str]) -> None:
    """Run until KeyboardInterrupt."""
    threading.Thread(target=data.poll_forever, name="poll", daemon=True).start()
    create_server(listener, data, hosts).run()
