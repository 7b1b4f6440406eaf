"""The page's server: a fixed set of static files, and three JSON endpoints."""

import re
import socket
import threading
import time
from collections.abc import Collection, Mapping
from importlib import resources
from urllib.parse import parse_qsl
from wsgiref.types import WSGIEnvironment

from waitress.server import BaseWSGIServer

from slurm_power.errors import SlurmPowerError
from slurm_power.service.wsgi import Response, http_server
from slurm_power.text import quoted
from slurm_power.web.listen import host_name
from slurm_power.web.page_data import MAX_WAITING, NotFoundError, PageData
from slurm_power.wire.rpc import BusyError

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
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Vary": "Accept-Encoding",
}
_ERROR_HEADERS = {405: {"Allow": "GET"}, 429: {"Retry-After": "2"}}


def _response(body: bytes, content_type: str = _JSON, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return status, {"Content-Type": f"{content_type}; charset=utf-8", **_HEADERS, **headers}, body


def _error(status: int, cause: object) -> Response:
    return _response(f"{cause}\n".encode(), "text/plain", status, _ERROR_HEADERS.get(status, {}))


def _api(data: PageData, path: str, query: dict[str, str]) -> Response:
    if path == "/api/overview":
        # The age goes in a header, since all viewers share one body. A viewer's own clock may be wrong.
        body, updated_s = data.overview_json
        age = {} if updated_s is None else {"X-Age-Seconds": f"{time.monotonic() - updated_s:.1f}"}
        return _response(body, headers=age)
    if path == "/api/series":
        if (minutes := query.get("minutes", SPANS_MINUTES[0])) not in SPANS_MINUTES:
            return _error(400, f"minutes: {quoted(minutes)} is not offered; give one of {', '.join(SPANS_MINUTES)}")
        return _response(data.series(query.get("device", ""), int(minutes)))
    if path == "/api/incident":
        if not re.fullmatch("[0-9]{1,15}", number := query.get("event", "")):
            return _error(400, f"{quoted(number)} is no incident; give the number after `event` in a drain reason")
        return _response(data.incident(int(number)))
    return _error(404, f"there is nothing at {quoted(path)}; a proxy must take its own prefix off the path")


def create_server(listener: socket.socket, data: PageData, hosts: Collection[str]) -> BaseWSGIServer:
    files = {
        f"/{file.name}": _response(file.read_bytes(), _TYPES[suffix])
        for file in (resources.files("slurm_power.web") / "static").iterdir()
        if (suffix := file.name.rpartition(".")[2]) in _TYPES
    }
    files["/"] = files["/index.html"]

    def respond(request: WSGIEnvironment) -> Response:
        try:
            host = host_name(request.get("HTTP_HOST", ""))
        except ValueError as error:
            return _error(400, f"Host: {error}")
        # Another site can point a name of its own at 127.0.0.1, and would then read this through a viewer's browser.
        if host not in (*_LOOPBACK_NAMES, *hosts):
            return _error(421, f"this page is not served as {quoted(host)}; if it should be, add --allow-host")
        if request["REQUEST_METHOD"] != "GET":
            return _error(405, "this page is read-only; use GET")
        path, query = request["PATH_INFO"], dict(parse_qsl(request.get("QUERY_STRING", "")))
        try:
            return files.get(path) or _api(data, path, query)
        except SlurmPowerError as error:
            return _error({NotFoundError: 404, BusyError: 429}.get(type(error), 503), error)

    limits = {"connection_limit": MAX_CONNECTIONS, "max_request_header_size": MAX_HEADER_BYTES}
    return http_server(respond, listener, threads=2 * MAX_WAITING, **limits)


def serve(listener: socket.socket, data: PageData, hosts: Collection[str]) -> None:
    """Run until KeyboardInterrupt."""
    threading.Thread(target=data.poll_forever, name="poll", daemon=True).start()
    create_server(listener, data, hosts).run()
