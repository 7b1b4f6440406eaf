"""What each fault does to the emulated hardware. The log lines have the driver's formats."""

import time

from slurm_power.errors import SlurmPowerError
from slurm_power.files import write_atomically
from slurm_power.lab import sysfs
from slurm_power.lab.gpu_board import (
    FABRIC_COMPLETED,
    FABRIC_IN_PROGRESS,
    LIBRARY,
    NVLINKS,
    PCIE_LANES,
    TRANSIENT_ACTIONS,
    WRITE_US,
    BoardState,
    GpuState,
)
from slurm_power.lab.layout import GPU_IDLE_W, Lab

KINDS = {
    "xid79": "the GPU falls off the bus",
    "xid48": "an uncorrectable memory error; the GPU needs a reset",
    "xid63": "a memory row is retired; running jobs are safe",
    "xid13": "an application's own fault",
    "gpu-lost": "the GPU falls off the bus with no line in the kernel log",
    "nvml-hang": "NVML calls never return",
    "freeze": "every process on the node stops",
    "reboot": "every process on the node dies, limits reset, and the node comes back",
    "power-loss": "the node loses power: every process on it dies, and its BMC is silent too",
    "cable-cut": "the node's processes run on, but nothing passes between them and other hosts",
    "bmc-down": "the node's BMC stops answering",
    "driver-reload": "limits and energy counters reset, and open NVML sessions end",
    "limit-reset": "another tool sets the GPU to its maximum",
    "uncappable": "the GPU refuses new limits",
    "ignores-cap": "the GPU accepts new limits but keeps its old one",
    "overdraws": "the GPU shows its new limits but draws as if it had none",
    "no-persistence": "persistence mode goes off",
    "ecc": "the count of uncorrected memory errors rises, with no line in the kernel log",
    "ecc-storm": "corrected memory errors come by the thousand",
    "ecc-sram": "the GPU passes its threshold of SRAM errors",
    "remap-pending": "a memory row awaits a reset",
    "remap-failed": "a memory row cannot be remapped",
    "nvlink-down": "one of the GPU's NVLinks goes down",
    "pcie-narrow": "the GPU's PCIe link falls to half its lanes",
    "hw-slowdown": "the GPU overheats and slows itself",
    "hot": "the GPU runs hot, and its driver lowers its clock",
    "slow-clock": "somebody has left the GPU's clock set low",
    "power-brake": "the power supply slows the GPU",
    "nvml-stall": "NVML's ECC queries never return, but its other calls do",
    "nvml-busy": "every NVML call waits for 12 minutes, as while a job pins much memory",
    "nvml-slow": "each NVML reading takes 1 ms, and each new limit 20 ms",
    "slow-start": "the driver is reloaded without persistence mode, and NVML takes 25 s to start",
    "fabric-pending": "the GPUs wait to join the NVLink fabric, as when Fabric Manager has not started",
    "fabric-failed": "Fabric Manager refuses the GPU",
    "drain-peers": "the driver wants the GPU's peer traffic stopped, for 15 s and then until the GPU is idle",
    "imex-lost": "the IMEX domain needs recovery, for the 15 s until its daemon is back",
    "external-limit": "the BMC holds the GPU at 500 W, whatever its own limit",
    "nvml-mismatch": "NVML is upgraded under the running driver",
    "ib-down": "an InfiniBand port goes down",
    "ib-slow": "an InfiniBand port falls to a quarter of its rate",
    "ib-flap": "an InfiniBand link drops five times",
    "mount-lost": "the scratch file system is unmounted",
}
# These leave the GPUs alone, and the service manager carries them out.
MACHINE_KINDS = ("power-loss", "cable-cut", "bmc-down")
_XID_TEXT = {
    "xid79": "GPU has fallen off the bus.",
    "xid48": "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition 2",
    "xid63": "Row Remapper: New row (0x00000000012a4c00) marked for remapping, reset gpu to activate.",
    "xid13": "Graphics Exception: ESR 0x504648=0x102000e 0x504650=0x0 0x504644=0xd3eff2",
}
_GPU_EFFECTS = {
    "xid79": ("is_lost", 1),
    "gpu-lost": ("is_lost", 1),
    "xid48": ("recovery_action", 1),
    "uncappable": ("refuses_limits", 1),
    "ignores-cap": ("ignores_limits", 1),
    "overdraws": ("overdraws", 1),
    "no-persistence": ("lacks_persistence", 1),
    "fabric-failed": ("fabric_status", 999),
    "external-limit": ("external_mw", 500_000),
    "ecc-storm": ("corrected_per_s", 50_000),
    "ecc-sram": ("is_sram_failing", 1),
    "remap-pending": ("is_remap_pending", 1),
    "remap-failed": ("has_remap_failed", 1),
    "nvlink-down": ("nvlinks", NVLINKS - 1),
    "pcie-narrow": ("pcie_width", PCIE_LANES // 2),
    "hw-slowdown": ("slowdown", 0x48),
    "hot": ("slowdown", 0x20),
    "slow-clock": ("slowdown", 0x2),
    "power-brake": ("slowdown", 0x88),
}
_HOST_KINDS = ("ib-down", "ib-slow", "ib-flap", "mount-lost")
_DRIVER_KINDS = (
    "nvml-hang",
    "nvml-stall",
    "nvml-busy",
    "nvml-slow",
    "nvml-mismatch",
    "driver-reload",
    "slow-start",
    "fabric-pending",
)
_NODE_KINDS = (*_DRIVER_KINDS, "freeze", "reboot", *_HOST_KINDS)
_TRANSIENT_ACTION_NS = 15 * 10**9
_BUSY_NS = 720 * 10**9


def write_log(lab: Lab, node: str, line: str) -> None:
    with (lab.node_dir(node) / "kernel.log").open("ab") as log:
        log.write(line.rstrip("\n").encode(errors="surrogateescape") + b"\n")


def _choose_gpu(state: BoardState, index: int | None) -> int:
    """The GPU to break. The default is one that is at work, since that is where a fault matters."""
    if index is None:
        return next((i for i, gpu in enumerate(state.gpus) if gpu.draw_mw > gpu.idle_mw), 0)
    if not 0 <= index < state.count:
        raise SlurmPowerError(f"--gpu {index} is not on this node; it has {state.count}, counted from 0")
    return index


def _restart_counters(gpu: GpuState) -> None:
    gpu.energy_mj = gpu.corrected = gpu.uncorrected = gpu.corrected_per_s = gpu.is_remap_pending = 0
    gpu.nvlinks = NVLINKS


def reset(gpu: GpuState) -> None:
    _restart_counters(gpu)
    gpu.is_lost = gpu.recovery_action = gpu.action_until_ns = gpu.load_until_ns = 0
    gpu.limit_mw = gpu.max_mw


def _install_library(state: BoardState, *, is_mismatched: bool) -> None:
    """Replace the NVML library as a package manager does: processes that have the old file keep it."""
    if state.is_mismatched != is_mismatched:
        state.is_mismatched = is_mismatched
        write_atomically(state.folder / LIBRARY, (state.folder / LIBRARY).read_bytes(), mode=0o755)


def _reload_driver(state: BoardState) -> None:
    state.driver_loads += 1
    state.is_hung = state.is_stalled = state.is_mismatched = state.busy_until_ns = 0
    for gpu in state.gpus:
        reset(gpu)


def inject_fault(lab: Lab, node: str, state: BoardState, kind: str, index: int | None) -> int | None:
    """Apply a fault, and log it as the driver would. Return the GPU's index if the fault concerns one GPU."""
    index = _choose_gpu(state, index)
    gpu = state.gpus[index]
    if kind in _XID_TEXT:
        prefix = f"[{time.monotonic():12.6f}] NVRM: Xid (PCI:0000:{gpu.pci_bus:02x}:00): {kind[3:]}"
        write_log(lab, node, f"{prefix}, pid='<unknown>', name=<unknown>, {_XID_TEXT[kind]}")
    apply_fault(state, kind, gpu)
    return None if kind in _NODE_KINDS else index


def apply_fault(state: BoardState, kind: str, gpu: GpuState) -> None:
    """Apply a fault to the hardware, without logging it."""
    if kind in _GPU_EFFECTS:
        setattr(gpu, *_GPU_EFFECTS[kind])
    elif kind in TRANSIENT_ACTIONS and not gpu.recovery_action:  # The driver shows only the most serious.
        gpu.recovery_action, gpu.action_until_ns = TRANSIENT_ACTIONS[kind], time.monotonic_ns() + _TRANSIENT_ACTION_NS
    elif kind in _DRIVER_KINDS:
        _apply_driver_fault(state, kind)
    elif kind in _HOST_KINDS:
        sysfs.apply_fault(state.folder, kind)
    elif kind == "ecc":
        gpu.uncorrected += 1
    elif kind == "limit-reset":
        gpu.limit_mw = gpu.max_mw
    elif kind == "reboot":
        _reload_driver(state)
        for each in state.gpus:
            each.pcie_width = PCIE_LANES


def _apply_driver_fault(state: BoardState, kind: str) -> None:
    if kind == "nvml-hang":
        state.is_hung = True
    elif kind == "nvml-stall":
        state.is_stalled = True
    elif kind == "nvml-busy":
        state.busy_until_ns = time.monotonic_ns() + _BUSY_NS
    elif kind == "nvml-slow":
        state.read_us, state.write_us = 1000, 20_000
    elif kind == "fabric-pending":
        for gpu in state.gpus:
            gpu.fabric_state = FABRIC_IN_PROGRESS
    elif kind == "nvml-mismatch":
        _install_library(state, is_mismatched=True)
    else:
        _reload_driver(state)
    if kind == "slow-start":
        state.start_ms = 25_000
        for gpu in state.gpus:
            gpu.lacks_persistence = True


def cut_power(state: BoardState) -> None:
    for gpu in state.gpus:
        gpu.idle_mw = gpu.draw_mw = gpu.load_until_ns = 0


def restore_power(state: BoardState) -> None:
    for gpu in state.gpus:
        gpu.idle_mw = GPU_IDLE_W * 1000
    apply_fault(state, "reboot", state.gpus[0])


def repair_hardware(state: BoardState) -> None:
    """Undo every fault. All counters restart, which is how an agent sees a reset. A healthy GPU keeps its limit."""
    state.is_hung = state.is_stalled = state.busy_until_ns = state.start_ms = state.read_us = 0
    state.write_us = WRITE_US
    _install_library(state, is_mismatched=False)
    sysfs.restore(state.folder)
    for gpu in state.gpus:
        gpu.refuses_limits = gpu.ignores_limits = gpu.lacks_persistence = gpu.overdraws = False
        gpu.is_sram_failing = gpu.has_remap_failed = gpu.slowdown = 0
        gpu.pcie_width = PCIE_LANES
        gpu.fabric_state, gpu.fabric_status, gpu.external_mw = FABRIC_COMPLETED, 0, 0
        _restart_counters(gpu)
        if gpu.is_lost or gpu.recovery_action:
            reset(gpu)
