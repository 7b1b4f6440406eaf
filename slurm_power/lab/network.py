"""Cuts nodes off from the emulated network, and reconnects them. network.c describes that network, and enforces the
cuts.
"""

import contextlib
import json
import socket
from pathlib import Path

from slurm_power.files import write_atomically
from slurm_power.lab.layout import NODE_NETWORK, Lab
from slurm_power.setup.files import build_library

_HOSTS = 256


def library_path(lab: Lab) -> Path:
    return lab.folder / "lib/network.so"


def _links_path(lab: Lab) -> Path:
    return lab.folder / "state/links"


def build_network(lab: Lab) -> None:
    write_atomically(_links_path(lab), bytes(_HOSTS), mode=0o644)
    defines = (
        f"-DLINKS={json.dumps(str(_links_path(lab)), ensure_ascii=False)}",
        f"-DNODE_NETWORK={int(NODE_NETWORK)}u",
        f"-DBLACK_HOLE_PORT={lab.spec.ports['black-hole']}",
    )
    build_library(Path(__file__).with_name("network.c"), library_path(lab), *defines, "-ldl")


def _black_hole(address: tuple[str, int]) -> contextlib.ExitStack:
    """Open a port whose queue is full. The kernel then ignores new connections, as a host that is gone would."""
    with contextlib.ExitStack() as sockets:
        sockets.enter_context(socket.create_server(address, backlog=0))
        filler = sockets.enter_context(socket.socket())
        filler.setblocking(False)
        filler.connect_ex(address)
        return sockets.pop_all()


class Network:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._unreachable: dict[str, contextlib.ExitStack] = {}
        self._slurmd_ports: dict[str, contextlib.ExitStack] = {}

    def disconnect(self, node: str) -> None:
        if node not in self._unreachable:
            self._unreachable[node] = _black_hole((self._lab.spec.address(node), self._lab.spec.ports["black-hole"]))
            self._publish()

    def connect(self, node: str) -> None:
        if hole := self._unreachable.pop(node, None):
            self._publish()
            hole.close()

    def take_slurmd_port(self, node: str) -> None:
        """Make a node that is off silent to a user's own commands too, which do not load network.c."""
        with contextlib.suppress(OSError):
            self._slurmd_ports[node] = _black_hole((self._lab.spec.address(node), self._lab.spec.ports[node]))

    def free_slurmd_port(self, node: str) -> None:
        if hole := self._slurmd_ports.pop(node, None):
            hole.close()

    def _publish(self) -> None:
        """Write the cuts to the links file. It is written in place, since every process has it mapped."""
        flags = [bool(self._unreachable), *(node in self._unreachable for node in self._lab.spec.node_names)]
        with _links_path(self._lab).open("r+b", buffering=0) as file:
            file.write(bytes(flags))
