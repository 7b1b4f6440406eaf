"""A node's emulated InfiniBand adapters and scratch mount: files in the formats of sysfs, and a link."""

from pathlib import Path

from slurm_power.files import make_folder, write_atomically
from slurm_power.setup.files import link_atomically

ADAPTERS = {"mlx5_0": "0000:0c:00.0", "mlx5_1": "0000:0d:00.0", "mlx5_2": "0000:0d:00.1"}
_UNCABLED = "mlx5_2"
_UP = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}
_DOWN = {"state": "1: DOWN", "phys_state": "2: Polling", "rate": "10 Gb/sec (4X SDR)"}
_DROPS = "counters/link_downed"
# The one mount point that every Linux host has besides the root.
_A_REAL_MOUNT = "/proc"


def set_port(folder: Path, adapter: str, files: dict[str, str]) -> None:
    for name, text in files.items():
        path = folder / "infiniband" / adapter / "ports/1" / name
        make_folder(path.parent)
        write_atomically(path, f"{text}\n".encode(), mode=0o644)


def restore_host(folder: Path) -> None:
    """Create the files, or put them back to their healthy state."""
    for adapter, pci in ADAPTERS.items():
        set_port(folder, adapter, (_DOWN if adapter == _UNCABLED else _UP) | {_DROPS: "0"})
        make_folder(folder / "pci" / pci)
        link_atomically(folder / "infiniband" / adapter / "device", f"../../pci/{pci}")
    link_atomically(folder / "scratch", _A_REAL_MOUNT)


def break_host(folder: Path, kind: str) -> None:
    drops = int((folder / "infiniband/mlx5_0/ports/1" / _DROPS).read_text())
    if kind == "ib-down":
        set_port(folder, "mlx5_0", _DOWN | {_DROPS: str(drops + 1)})
    elif kind == "ib-flap":
        set_port(folder, "mlx5_0", {_DROPS: str(drops + 5)})
    elif kind == "ib-slow":
        set_port(folder, "mlx5_0", {"rate": "100 Gb/sec (1X NDR)"})
    else:
        link_atomically(folder / "scratch", make_folder(folder / "unmounted").name)
