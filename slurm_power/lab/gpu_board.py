"""Reads and changes one node's emulated hardware directly: its GPUs, InfiniBand adapters and scratch mount.

The GPUs' state is the file `board` in the node's folder, whose structures must have the same layout as in nvml.c.
"""

import ctypes
import fcntl
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char, c_double, c_int64, c_uint32
from pathlib import Path
from typing import Any

from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically
from slurm_power.lab.layout import GPU_IDLE_W, GPU_MAX_W, GPU_MIN_W, MAX_GPUS, Lab
from slurm_power.setup.files import link_atomically

LIBRARY = "libnvidia-ml.so.1"
OUTDATED_LAB_MESSAGE = "an older slurm-power started this lab; run `slurm-power lab down`, and then `lab up`"
NVLINKS, PCIE_LANES = 18, 16
FABRIC_IN_PROGRESS, FABRIC_COMPLETED = 2, 3
TRANSIENT_ACTIONS = {"drain-peers": 3, "imex-lost": 5}  # the recovery actions that clear with no reset
WRITE_US = 15_000
_VERSION = 5
_GPU_UINT_FIELDS = (
    "minor pci_bus slices recovery_action min_mw max_mw idle_mw limit_mw load_mw draw_mw "
    "is_lost refuses_limits ignores_limits lacks_persistence overdraws "
    "uncorrected corrected_per_s lifetime_errors is_sram_failing is_remap_pending has_remap_failed "
    "retires_pages retired_pages nvlinks pcie_width slowdown has_old_driver fabric_state fabric_status external_mw"
)


class GpuState(ctypes.Structure):
    _fields_ = (
        ("uuid", c_char * 48),
        ("energy_mj", c_double),
        ("corrected", c_double),
        ("load_until_ns", c_int64),
        *((name, c_uint32) for name in _GPU_UINT_FIELDS.split()),
        ("action_until_ns", c_int64),
        ("since_mj", c_double * 11),
    )

    @property
    def has_power(self) -> bool:
        return bool(self.idle_mw)

    @property
    def condition(self) -> str:
        if not self.has_power:
            return "off"
        if self.is_lost:
            return "lost"
        return "needs-reset" if self.recovery_action not in (0, *TRANSIENT_ACTIONS.values()) else "ok"


class BoardState(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("version", "count", "is_hung", "driver_loads", "is_stalled", "is_mismatched")),
        ("settled_ns", c_int64),
        ("busy_until_ns", c_int64),
        *((name, c_uint32) for name in ("start_ms", "read_us", "write_us")),
        ("slots", GpuState * MAX_GPUS),
    )
    folder: Path  # the node's, which holds the rest of its hardware

    @property
    def gpus(self) -> list[GpuState]:
        return list(self.slots[: self.count])


class GpuBoard:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "board"
        self._library = ctypes.CDLL(str(folder / LIBRARY))
        self._library.emulated_speed.restype = c_double

    @classmethod
    def create(cls, folder: Path, library: Path, minors: Sequence[int], *, first_is_split: bool = False) -> "GpuBoard":
        shutil.copy(library, make_folder(folder) / LIBRARY)
        state = BoardState(version=_VERSION, count=len(minors), write_us=WRITE_US)
        for index, (gpu, minor) in enumerate(zip(state.gpus, minors, strict=True)):
            gpu.uuid, gpu.minor, gpu.pci_bus = f"GPU-{uuid.uuid4()}".encode(), minor, 0x18 + 0x0E * index
            gpu.min_mw, gpu.max_mw, gpu.idle_mw = GPU_MIN_W * 1000, GPU_MAX_W * 1000, GPU_IDLE_W * 1000
            gpu.limit_mw, gpu.nvlinks, gpu.pcie_width = gpu.max_mw, NVLINKS, PCIE_LANES
            gpu.fabric_state = FABRIC_COMPLETED
            gpu.slices = 2 if first_is_split and index == 0 else 0
        # Any user's job may load a GPU.
        write_atomically(folder / "board", bytes(state), mode=0o666)
        restore_host(folder)
        board = cls(folder)
        with board.edit():  # This starts the energy counters.
            return board

    @contextmanager
    def edit(self) -> Iterator[BoardState]:
        """Yield the state, brought up to the present and locked, and write it back afterwards."""
        with self._path.open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if len(data := file.read()) != ctypes.sizeof(BoardState):
                raise SlurmPowerError(OUTDATED_LAB_MESSAGE)
            state = BoardState.from_buffer_copy(data)
            state.folder = self._path.parent
            self._library.emulated_settle(ctypes.byref(state))
            yield state
            file.seek(0)
            file.write(bytes(state))

    def read(self) -> list[GpuState]:
        with self.edit() as state:
            return state.gpus

    def speed(self, gpu: GpuState) -> float:
        """The GPU's speed under load, as a fraction of its speed at full power."""
        return float(self._library.emulated_speed(ctypes.byref(gpu)))

    def load(self, indices: Iterable[int], for_s: float) -> list[GpuState]:
        """Have these GPUs draw all that their limits allow, for a while."""
        with self.edit() as state:
            gpus = [state.gpus[index] for index in indices]
            for gpu in gpus:
                gpu.load_mw, gpu.load_until_ns = gpu.max_mw, time.monotonic_ns() + int(for_s * 1e9)
            return gpus


def read_gpus(lab: Lab) -> list[dict[str, Any]]:
    return [
        {
            "node": node,
            "index": index,
            "minor": gpu.minor,
            "limit_w": gpu.limit_mw // 1000,
            "draw_w": gpu.draw_mw // 1000,
            "energy_j": round(gpu.energy_mj / 1000, 1),
            "state": gpu.condition,
            "uuid": gpu.uuid.decode(errors="replace"),
        }
        for node in lab.spec.node_names
        for index, gpu in enumerate(GpuBoard(lab.node_dir(node)).read())
    ]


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
