"""Cuts nodes off from the emulated network, and reconnects them. network.c enforces the cuts."""

import contextlib
import json
import socket
from pathlib import Path

from slurm_power.files import write_atomically
from slurm_power.lab.layout import NODE_NETWORK, Lab
from slurm_power.setup.files import build_library

_HOSTS = 256
_LINKS = "state/links"


def library_path(lab: Lab) -> Path:
    return lab.folder / "lib/network.so"


def build_network(lab: Lab) -> None:
    write_atomically(lab.folder / _LINKS, bytes(_HOSTS), mode=0o644)
    defines = (
        f"-DLINKS={json.dumps(str(lab.folder / _LINKS), ensure_ascii=False)}",
        f"-DNODE_NETWORK={int(NODE_NETWORK)}u",
        f"-DBLACK_HOLE_PORT={lab.spec.ports['black-hole']}",
    )
    build_library(Path(__file__).with_name("network.c"), library_path(lab), *defines, "-ldl")


class Network:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._holes: dict[tuple[str, str], contextlib.ExitStack] = {}  # by node, and the port's name

    def block(self, node: str, port: str = "black-hole") -> None:
        """Open a port whose queue is full. The kernel then ignores new connections, as a host that is gone would.

        With the default port, network.c cuts the node off. The user's own commands do not load that library, so a node
        that is off needs the port of its slurmd, which has the node's name, blocked too.
        """
        if (node, port) not in self._holes:
            address = (self._lab.spec.address(node), self._lab.spec.ports[port])
            with contextlib.ExitStack() as sockets:
                sockets.enter_context(socket.create_server(address, backlog=0))
                filler = sockets.enter_context(socket.socket())
                filler.setblocking(False)
                filler.connect_ex(address)
                self._holes[node, port] = sockets.pop_all()
            self._publish()

    def unblock(self, node: str, port: str = "black-hole") -> None:
        if hole := self._holes.pop((node, port), None):
            self._publish()
            hole.close()

    def _publish(self) -> None:
        """Write the cuts to the links file. It is written in place, since every process has it mapped."""
        are_cut = [(node, "black-hole") in self._holes for node in self._lab.spec.node_names]
        with (self._lab.folder / _LINKS).open("r+b", buffering=0) as file:
            file.write(bytes([any(are_cut), *are_cut]))
