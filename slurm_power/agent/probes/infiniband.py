"""The probe of InfiniBand and RoCE ports, as sysfs shows them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PCI = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Port(NamedTuple):
    address: str  # 0000:5e:00.0/1, since names like mlx5_0 change with drivers and udev rules
    adapter: str
    state: str  # 4: ACTIVE
    physical: str  # 5: LinkUp
    rate: str  # 400 Gb/sec (4X NDR)
    drops: int | None

    @property
    def is_active(self) -> bool:
        return self.state.startswith(("4:", "5:"))  # 5 is ACTIVE_DEFER.

    @property
    def rate_gbps(self) -> int | None:
        match = re.match(r"[0-9]{1,6}", self.rate)
        return int(match[0]) if match else None

    def __str__(self) -> str:
        return f"{self.adapter} {self.address}: {self.state or 'unreadable'}, {self.physical}, {self.rate}"


def _text(path: str) -> str:
    """An adapter that has failed answers with errors, and one may lack a file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(100).decode(errors="replace").strip()
    except OSError:
        return ""


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def read_ports(sysfs: Path) -> Iterator[Port]:
    """Virtual functions and software adapters come and go, so they are left out."""
    for adapter in _names(str(sysfs)):
        device = f"{sysfs}/{adapter}/device"
        pci = os.path.basename(os.readlink(device)) if os.path.islink(device) else ""
        if not _PCI.fullmatch(pci) or os.path.lexists(f"{device}/physfn"):
            continue
        for number in _names(f"{sysfs}/{adapter}/ports"):
            files = ("state", "phys_state", "rate", "counters/link_downed")
            state, physical, rate, drops = (_text(f"{sysfs}/{adapter}/ports/{number}/{name}") for name in files)
            yield Port(f"{pci}/{number}", adapter, state, physical, rate, int(drops) if drops.isdecimal() else None)
