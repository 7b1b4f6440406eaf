"""Which libraries a compute node does without, and how a host gets one that it lacks.

Run as a program, it prints what pip must install on a node. install.sh does that before any library is there, so this
module imports only the standard library.
"""

import re
import sys
from collections.abc import Collection
from pathlib import Path

# Only planning, simulation and reports use these. numpy stays on nodes, since `install` and `doctor` import it, and
# dimmerd must start even on a controller that has only the node package.
NOT_ON_NODES = ("scipy", "highspy", "matplotlib")
# The modules that a host may lack, and the extra, if any, that brings each.
OPTIONAL = dict.fromkeys(NOT_ON_NODES) | {"pymodbus": "modbus", "gufo": "snmp"}


def is_packaged() -> bool:
    """Whether we run from a deb or an RPM."""
    return (Path(sys.prefix) / "build-id").exists()


def is_from_install_sh() -> bool:
    return (Path(sys.prefix) / "made-by-install.sh").exists()


def how_to_get(extra: str | None) -> str:
    """The next step for a user who lacks an extra, or with None, one of NOT_ON_NODES."""
    if is_packaged():
        return "install the package slurm-power beside slurm-power-node"
    if extra:
        return f"run EXTRAS={extra} ./install.sh, or {sys.executable} -m pip install 'slurm-power[{extra}]'"
    return (
        "compute nodes are installed without it, so use a login host, or as root run `slurm-power install login` "
        "(for an image, with --root); after a plain pip install, install slurm-power again"
    )


def requirements(distribution: str = "slurm-power", extra: str | None = None) -> dict[str, str]:
    """An installed distribution's requirements by name: those of one extra, or else those that it always has."""
    from importlib import metadata  # It takes 20 ms, and every command imports this module.

    found = {}
    for line in metadata.requires(distribution) or ():
        requirement, _, marker = line.partition(";")
        needed_by = re.search(r"""extra == ['"](.+?)['"]""", marker)
        if extra == (needed_by[1] if needed_by else None):
            found[re.split(r"[^\w.-]", requirement)[0].lower()] = requirement.strip()
    return found


def node_requirements(extras: Collection[str] = ()) -> dict[str, str]:
    found = {name: requirement for name, requirement in requirements().items() if name not in NOT_ON_NODES}
    for extra in extras:
        if not (added := requirements(extra=extra)):
            sys.exit(f'slurm-power has no extra "{extra}"; correct EXTRAS')
        found |= added
    return found


if __name__ == "__main__":
    print(*node_requirements(sys.argv[1].replace(",", " ").split()).values(), sep="\n")
