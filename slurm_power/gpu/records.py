"""A GPU as NVML reports it. None means that the figure is unknown."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

# Why NVML as a whole gives no readings. `other` may well be our own fault, like a library that we cannot find.
FailureKind = Literal["hang", "starting", "mismatch", "no-driver", "paused", "other"]
# A GPU's place in an NVLink fabric. Until it is ready, CUDA does not start.
FabricState = Literal["ready", "pending", "failed"]


class ClockReason(IntEnum):
    """NVML's bits for what holds a GPU's clocks down."""

    IDLE = 0x1
    CLOCK_SETTING = 0x2
    POWER_CAP = 0x4
    HARDWARE = 0x8  # It comes with each of the last two.
    DRIVER_THERMAL = 0x20
    HARDWARE_THERMAL = 0x40
    POWER_BRAKE = 0x80


def slowdown_cause(reasons: int) -> Literal["power_brake", "thermal", "hardware"] | None:
    """The most specific cause other than a limit or a setting."""
    if reasons & ClockReason.POWER_BRAKE:
        return "power_brake"
    if reasons & (ClockReason.DRIVER_THERMAL | ClockReason.HARDWARE_THERMAL):
        return "thermal"
    return "hardware" if reasons & ClockReason.HARDWARE else None


class Clocks(Struct, frozen=True, kw_only=True):
    mhz: int | None = None  # of the SMs
    top_mhz: int | None = None
    reasons: int | None = None  # ClockReason bits
    utilization: int | None = None  # percent


class MigSlice(Struct, frozen=True, kw_only=True):
    """What Slurm's autodetection names and orders a slice by."""

    name: str
    gpu_slices: int
    compute_slices: int
    memory_mb: int
    caps: tuple[int, int]  # the numbers of its two files in /dev/nvidia-caps


class Gpu(Struct, frozen=True, kw_only=True):
    index: int  # NVML's, which follows PCI order and is what nvidia-smi shows
    uuid: str = ""
    minor: int | None = None
    pci: str | None = None
    serial: str | None = None
    model: str | None = None
    mig_uuids: tuple[str, ...] = ()
    mig_slices: tuple[MigSlice, ...] = ()  # in the same order, or empty if anything about them is unknown
    min_w: int | None = None
    max_w: int | None = None
    limit_w: int | None = None  # as requested
    external_w: int | None = None  # a lower limit that the GPU was seen to enforce, as a BMC can set
    draw_w: float | None = None
    energy_j: float | None = None  # since the driver was loaded
    clocks: Clocks | None = None  # read only while the node has a job
    recovery_action: int = 0
    fabric: FabricState | None = None  # None too where there is no fabric
    is_persistent: bool | None = None
    is_lost: bool = False
    is_forbidden: bool = False  # to us, as a device cgroup can make it
    error: str | None = None

    @property
    def enforced_w(self) -> int | None:
        return self.limit_w and min(self.limit_w, self.external_w or self.limit_w)

    def identity(self) -> "Gpu":
        """This GPU without its readings: what stays true after it stops answering."""
        names = ("uuid", "minor", "pci", "serial", "model", "mig_uuids", "mig_slices", "min_w", "max_w")
        return Gpu(index=self.index, is_persistent=self.is_persistent, **{name: getattr(self, name) for name in names})


class WriteResult(Struct, frozen=True):
    """The outcome of setting a limit: what the GPU then reported, or NVML's refusal."""

    limit_w: int | None = None
    error: str | None = None


class CallTime(Struct, frozen=True):
    name: str
    median_ms: float
    max_ms: float
    error: str | None  # if it never worked


class GpuHealth(Struct, frozen=True, kw_only=True):
    """The figures that are slow to get, and that only the health checks need."""

    uuid: str
    model: str | None = None
    vbios: str | None = None
    is_split: bool = False  # by MIG
    uncorrected: int | None = None  # ECC errors, since the driver was loaded
    corrected: int | None = None
    is_sram_failing: bool | None = None
    remapped_rows: int | None = None
    is_remap_pending: bool | None = None  # or, on older GPUs, a page's retirement
    has_remap_failed: bool | None = None
    retired_pages: int | None = None
    nvlinks: int | None = None  # those that are up
    pcie_width: int | None = None
    clock_reasons: int | None = None
    temperature_c: int | None = None


class HealthReading(Struct, frozen=True, kw_only=True):
    gpus: tuple[GpuHealth, ...] = ()  # without those that cannot be read
    driver_version: str | None = None
    new_library: str = ""  # The inode and time of the library's file, if it is no longer the one that was loaded.
