"""An emulated meter on each panel, speaking real Redfish over HTTP."""

from http import HTTPStatus

from slurm_power.lab.board import Board
from slurm_power.lab.json_server import JsonHandler, serve
from slurm_power.lab.layout import NODE_DRAW_W, Lab

_BMC_DRAW_W = 10  # of a node that is off


def meter_path(panel: str) -> str:
    return f"/redfish/v1/PowerEquipment/FloorPDUs/{panel}/Metrics"


def panel_draw_w(lab: Lab, panel: str) -> float:
    boards = [Board(lab.node_dir(node)).read() for node in lab.spec.panels[panel]]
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
