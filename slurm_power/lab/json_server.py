"""The lab's emulated Redfish services, over real HTTP: a meter on each panel, and a BMC for each node.

They run on threads of the service manager. The BMCs share a port, as the blades of a chassis do.
"""

import contextlib
import json
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class JsonHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The daemon that asked was killed.
            super().handle()

    def do_GET(self) -> None:
        self.get()

    def do_POST(self) -> None:
        self.post()

    def get(self) -> None:
        self.send_error(HTTPStatus.METHOD_NOT_ALLOWED)

    post = get

    def reply(self, status: HTTPStatus, document: object = None) -> None:
        body = b"" if document is None else json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object, **__: object) -> None:
        """Two lines a second would bury everything else in the service manager's log."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # Every node may be asked for at once.


def serve(address: str, port: int, handler: Callable[..., JsonHandler]) -> None:
    threading.Thread(target=_Server((address, port), handler).serve_forever, daemon=True).start()
