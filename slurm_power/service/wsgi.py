"""The HTTP server for metrics and the web page: waitress, which spends a thread only on a complete request."""

import functools
import gzip
import logging
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer, create_server

Response = tuple[int, dict[str, str], bytes]  # its status, headers and body
Responder = Callable[[WSGIEnvironment], Response]

IDLE_TIMEOUT_S = 10
_compress = functools.lru_cache(maxsize=4)(gzip.compress)  # Many clients get the same large page.


class _Channel(HTTPChannel):
    def writable(self) -> bool:
        """waitress 3.1.0 polls an idle connection that it has just closed, and resets the next one with its number."""
        return self.socket is not None and super().writable()


def http_server(respond: Responder, listener: socket.socket, **settings: Any) -> BaseWSGIServer:
    """It takes no request bodies. `settings` are waitress's own."""

    def app(request: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        status, headers, body = respond(request)
        if "gzip" in request.get("HTTP_ACCEPT_ENCODING", ""):
            headers, body = headers | {"Content-Encoding": "gzip"}, _compress(body, 1)
        start_response(f"{status} {HTTPStatus(status).phrase}", [*headers.items(), ("Content-Length", str(len(body)))])
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns whenever a request waits for a thread.
    server = create_server(
        app,
        sockets=[listener],
        max_request_body_size=1024,
        channel_timeout=IDLE_TIMEOUT_S,
        cleanup_interval=1,
        asyncore_use_poll=True,
        log_socket_errors=False,
        ident="slurm-power",
        **settings,
    )
    assert isinstance(server, BaseWSGIServer)  # It has one socket.
    server.channel_class = _Channel
    return server
