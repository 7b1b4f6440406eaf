"""The lab's emulated Redfish services, over real HTTP: a meter on each panel, and a BMC for each node.

They run on threads of the service manager. The BMCs share a port, as the blades of a chassis do.
"""

import base64
import contextlib
import hmac
import json
import threading
from collections.abc import Callable, Container
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Protocol

from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.lab.layout import NODE_DRAW_W, Lab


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


_BMC_DRAW_W = 10  # of a node that is off


def meter_path(panel: str) -> str:
    return f"/redfish/v1/PowerEquipment/FloorPDUs/{panel}/Metrics"


def panel_draw_w(lab: Lab, panel: str) -> float:
    boards = [GpuBoard(lab.node_dir(node)).read() for node in lab.spec.panels[panel]]
    draws_w = [NODE_DRAW_W + sum(gpu.draw_mw for gpu in gpus) / 1000 for gpus in boards if gpus[0].has_power]
    return float(sum(draws_w) + _BMC_DRAW_W * (len(boards) - len(draws_w)))


def serve_meters(lab: Lab) -> None:
    panels = {meter_path(panel): panel for panel in lab.spec.panels}

    class Handler(JsonHandler):
        def get(self) -> None:
            if self.path not in panels:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            reply = {
                "@odata.id": self.path,
                "@odata.type": "#PowerDistributionMetrics.v1_3_0.PowerDistributionMetrics",
                "Id": "Metrics",
                "Name": f"Emulated meter of {panels[self.path]}",
                "PowerWatts": {"Reading": panel_draw_w(lab, panels[self.path])},
            }
            self.reply(HTTPStatus.OK, reply)

    serve("controller" if lab.spec.in_containers else "127.0.0.1", lab.spec.ports["meters"], Handler)


USERNAME = "admin"
SYSTEMS = "/redfish/v1/Systems"
_RESET = "/Actions/ComputerSystem.Reset"
_MAX_BODY_BYTES = 4096


class Machines(Protocol):
    """What the BMCs need of the service manager."""

    @property
    def off(self) -> Container[str]: ...

    @property
    def silent_bmcs(self) -> Container[str]: ...

    def switch(self, node: str, *, on: bool) -> None: ...


def password_path(lab: Lab) -> Path:
    return lab.etc / "bmc.password"


def _system_resource(node: str, *, is_off: bool) -> dict[str, Any]:
    reset = {"target": f"{SYSTEMS}/{node}{_RESET}", "ResetType@Redfish.AllowableValues": ["On", "ForceOff"]}
    return {
        "@odata.id": f"{SYSTEMS}/{node}",
        "@odata.type": "#ComputerSystem.v1_13_0.ComputerSystem",
        "Id": node,
        "Name": f"Emulated node {node}",
        "PowerState": "Off" if is_off else "On",
        "Actions": {"#ComputerSystem.Reset": reset},
    }


class _BmcHandler(JsonHandler):
    def __init__(self, lab: Lab, machines: Machines, login: bytes, *connection: Any) -> None:
        self._machines, self._login = machines, login
        self._nodes = {f"{SYSTEMS}/{node}": node for node in lab.spec.node_names}
        super().__init__(*connection)

    def _refuse(self, status: HTTPStatus) -> None:
        self.close_connection = True
        self.reply(status, {"error": {"code": "Base.1.0.GeneralError", "message": status.phrase}})

    def _authorized_node(self, path: str) -> str | None:
        """The node that the request is for. If it may not be served, deal with it and return None."""
        if (node := self._nodes.get(path)) and node in self._machines.silent_bmcs:
            self.close_connection = True
            self.rfile.read()  # until the caller gives up
        elif not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self._login):
            self._refuse(HTTPStatus.UNAUTHORIZED)
        elif not node:
            self._refuse(HTTPStatus.NOT_FOUND)
        else:
            return node
        return None

    def get(self) -> None:
        indexes = {
            "/redfish/v1": {"@odata.id": "/redfish/v1/", "Systems": {"@odata.id": SYSTEMS}},
            SYSTEMS: {"@odata.id": SYSTEMS, "Members": [{"@odata.id": path} for path in self._nodes]},
        }
        if (path := self.path.rstrip("/")) in indexes:
            self.reply(HTTPStatus.OK, indexes[path])
        elif node := self._authorized_node(path):
            self.reply(HTTPStatus.OK, _system_resource(node, is_off=node in self._machines.off))

    def post(self) -> None:
        reset_type = None
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            size_bytes = min(int(self.headers.get("Content-Length", 0)), _MAX_BODY_BYTES)
            reset_type = json.loads(self.rfile.read(size_bytes))["ResetType"]
        if node := self._authorized_node(self.path.removesuffix(_RESET) if self.path.endswith(_RESET) else ""):
            if reset_type in ("On", "ForceOff"):
                self._machines.switch(node, on=reset_type == "On")
                self.reply(HTTPStatus.NO_CONTENT)
            else:
                self._refuse(HTTPStatus.BAD_REQUEST)


def serve_bmcs(lab: Lab, machines: Machines) -> None:
    login = b"Basic " + base64.b64encode(f"{USERNAME}:{password_path(lab).read_text().strip()}".encode())
    serve("127.0.0.1", lab.spec.ports["bmc"], partial(_BmcHandler, lab, machines, login))
