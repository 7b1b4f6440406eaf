"""The HTTP server for metrics and the web page: waitress, which spends a thread only on a complete request."""

import logging
import socket
from typing import Any
from wsgiref.types import WSGIApplication

from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer, create_server

IDLE_TIMEOUT_S = 10


class _Channel(HTTPChannel):
    def writable(self) -> bool:
        """waitress 3.1.0 polls an idle connection that it has just closed, and resets the next one with its number."""
        return self.socket is not None and super().writable()


def wsgi_server(app: WSGIApplication, listener: socket.socket, **settings: Any) -> BaseWSGIServer:
    """For an application that takes no request bodies. `settings` are waitress's own."""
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
