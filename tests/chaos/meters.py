"""Emulated Redfish meters that can hang and lie."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LIES = {
    "zero": lambda watts, first: 0,
    "nan": lambda watts, first: float("nan"),
    "negative": lambda watts, first: -watts,
    "stuck": lambda watts, first: first,
    "triple": lambda watts, first: watts * 3,
    "text": lambda watts, first: "<html>",
}
LOW = {f"{percent}%-low": 1 - percent / 100 for percent in (10, 20, 30, 50)}


class Meters(ThreadingHTTPServer):
    def __init__(self, draw_w):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.draw_w = draw_w
        self.troubles = {}  # by panel: `hang` or a lie, and the draw when it began
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reading(self, panel):
        while self.troubles.get(panel, ("",))[0] == "hang":
            time.sleep(0.1)
        lie, first_w = self.troubles.get(panel, (None, 0))
        return LIES[lie](self.draw_w(panel), first_w) if lie in LIES else self.draw_w(panel) * LOW.get(lie, 1)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with contextlib.suppress(OSError):  # dimmerd has given up, or the lab is gone
            super().handle()

    def do_GET(self):
        reading = self.server.reading(self.path.split("/")[-2])
        kind = "#PowerDistributionMetrics.v1_3_0.PowerDistributionMetrics"
        body = json.dumps({"@odata.type": kind, "PowerWatts": {"Reading": reading}}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
