"""Runs the application under waitress, which reads whole requests before a thread is spent on them."""

import logging
import socket
import threading
from collections.abc import Collection

from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer, create_server

from slurm_power.web.app import App
from slurm_power.web.cache import MAX_WAITING
from slurm_power.web.source import Source

MAX_CONNECTIONS = 500
MAX_HEADER_BYTES = 32_768  # A sign-on proxy passes on large cookies.
_IDLE_S = 10


class _Channel(HTTPChannel):
    def writable(self) -> bool:
        """waitress 3.1.0 polls an idle connection that it has just closed, and resets the next one with its number."""
        return self.socket is not None and super().writable()


def create(listener: socket.socket, source: Source, hosts: Collection[str]) -> BaseWSGIServer:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns whenever a request waits for a thread.
    server = create_server(
        App(source, hosts),
        sockets=[listener],
        threads=2 * MAX_WAITING,
        connection_limit=MAX_CONNECTIONS,
        max_request_header_size=MAX_HEADER_BYTES,
        max_request_body_size=1024,
        channel_timeout=_IDLE_S,
        cleanup_interval=1,
        asyncore_use_poll=True,
        log_socket_errors=False,
        ident="slurm-power",
    )
    assert isinstance(server, BaseWSGIServer)  # It has one socket.
    server.channel_class = _Channel
    return server


def serve(listener: socket.socket, source: Source, hosts: Collection[str]) -> None:
    """Until KeyboardInterrupt."""
    threading.Thread(target=source.follow, name="source", daemon=True).start()
    create(listener, source, hosts).run()
