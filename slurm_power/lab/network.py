"""Builds network.c, which enforces the cuts in the emulated network."""

import json
from pathlib import Path

from slurm_power.files import write_atomically
from slurm_power.lab.layout import NODE_NETWORK, Lab
from slurm_power.setup.files import build_library

_HOSTS = 256


def library_path(lab: Lab) -> Path:
    return lab.folder / "lib/network.so"


def build_network(lab: Lab) -> None:
    write_atomically(lab.links_path, bytes(_HOSTS), mode=0o644)
    defines = (
        f"-DLINKS={json.dumps(str(lab.links_path), ensure_ascii=False)}",
        f"-DNODE_NETWORK={int(NODE_NETWORK)}u",
        f"-DBLACK_HOLE_PORT={lab.spec.ports['black-hole']}",
    )
    build_library(Path(__file__).with_name("network.c"), library_path(lab), *defines, "-ldl")
