"""The lab's emulated Redfish services, over real HTTP: a meter on each panel, and a BMC for each node.

They run on threads of the service manager. The BMCs share a port, as the blades of a chassis do.
"""

import base64
import contextlib
import hmac
import json
import threading
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Protocol

from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.lab.layout import NODE_DRAW_W, Lab

USERNAME = "admin"
SYSTEMS = "/redfish/v1/Systems"
METER_PATH = "/redfish/v1/PowerEquipment/FloorPDUs/{}/Metrics"
_RESET = "/Actions/ComputerSystem.Reset"
_MAX_BODY_BYTES = 4096
_BMC_DRAW_W = 10  # of a node that is off


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # Every node may be asked for at once.


class _JsonHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The daemon that asked was killed.
            super().handle()

    def reply(self, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object, **__: object) -> None:
        """Two lines a second would bury everything else in the service manager's log."""


def panel_draw_w(lab: Lab, panel: str) -> float:
    boards = [GpuBoard(lab.node_dir(node)).read() for node in lab.spec.panels[panel]]
    draws_w = [NODE_DRAW_W + sum(gpu.draw_mw for gpu in gpus) / 1000 for gpus in boards if gpus[0].has_power]
    return float(sum(draws_w) + _BMC_DRAW_W * (len(boards) - len(draws_w)))


def serve_meters(lab: Lab) -> None:
    panels = {METER_PATH.format(panel): panel for panel in lab.spec.panels}

    class Meters(_JsonHandler):
        def do_GET(self) -> None:
            if panel := panels.get(self.path):
                self.reply({"@odata.id": self.path, "PowerWatts": {"Reading": panel_draw_w(lab, panel)}})
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

    address = "controller" if lab.spec.in_containers else "127.0.0.1"
    threading.Thread(target=_Server((address, lab.spec.ports["meters"]), Meters).serve_forever, daemon=True).start()


class Machines(Protocol):
    """What the BMCs need of the service manager."""

    off: set[str]
    silent_bmcs: set[str]

    def switch(self, node: str, *, on: bool) -> None: ...


def password_path(lab: Lab) -> Path:
    return lab.etc / "bmc.password"


class _Bmcs(_JsonHandler):
    def __init__(self, lab: Lab, machines: Machines, login: bytes, *connection: Any) -> None:
        self._machines, self._login = machines, login
        self._nodes = {f"{SYSTEMS}/{node}": node for node in lab.spec.node_names}
        super().__init__(*connection)

    def _authorized_node(self, path: str) -> str | None:
        """The node that the request is for. If it may not be served, deal with it and return None."""
        if (node := self._nodes.get(path)) and node in self._machines.silent_bmcs:
            self.close_connection = True
            self.rfile.read()  # until the caller gives up
        elif not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self._login):
            self.send_error(HTTPStatus.UNAUTHORIZED)
        elif not node:
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            return node
        return None

    def do_GET(self) -> None:
        if (path := self.path.rstrip("/")) == "/redfish/v1":
            self.reply({"@odata.id": "/redfish/v1/", "Systems": {"@odata.id": SYSTEMS}})
        elif path == SYSTEMS:
            self.reply({"@odata.id": path, "Members": [{"@odata.id": member} for member in self._nodes]})
        elif node := self._authorized_node(path):
            reset = {"target": path + _RESET, "ResetType@Redfish.AllowableValues": ["On", "ForceOff"]}
            state = "Off" if node in self._machines.off else "On"
            self.reply({"@odata.id": path, "PowerState": state, "Actions": {"#ComputerSystem.Reset": reset}})

    def do_POST(self) -> None:
        reset_type = None
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            size_bytes = min(int(self.headers.get("Content-Length", 0)), _MAX_BODY_BYTES)
            reset_type = json.loads(self.rfile.read(size_bytes))["ResetType"]
        if node := self._authorized_node(self.path.removesuffix(_RESET) if self.path.endswith(_RESET) else ""):
            if reset_type in ("On", "ForceOff"):
                self._machines.switch(node, on=reset_type == "On")
                self.send_response(HTTPStatus.NO_CONTENT)
                self.end_headers()
            else:
                self.send_error(HTTPStatus.BAD_REQUEST)


def serve_bmcs(lab: Lab, machines: Machines) -> None:
    login = b"Basic " + base64.b64encode(f"{USERNAME}:{password_path(lab).read_text().strip()}".encode())
    server = _Server(("127.0.0.1", lab.spec.ports["bmc"]), partial(_Bmcs, lab, machines, login))
    threading.Thread(target=server.serve_forever, daemon=True).start()
