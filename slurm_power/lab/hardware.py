"""What each fault does to the emulated hardware. The log lines have the driver's formats."""

import time

from slurm_power.errors import SlurmPowerError
from slurm_power.files import write_atomically
from slurm_power.lab import gpu_board
from slurm_power.lab.gpu_board import (
    FABRIC_COMPLETED,
    LIBRARY,
    NVLINKS,
    PCIE_LANES,
    WRITE_US,
    BoardState,
    GpuState,
    break_host,
    restore_host,
)
from slurm_power.lab.layout import GPU_IDLE_W, Lab

# By kind: what happens, and the fields that it sets on the GPU or on the node's board. `apply_fault` does the rest.
_GPU_FAULTS: dict[str, tuple[str, dict[str, int]]] = {
    "xid79": ("the GPU falls off the bus", {"is_lost": 1}),
    "xid48": ("an uncorrectable memory error; the GPU needs a reset", {"recovery_action": 1}),
    "xid63": ("a memory row is retired; running jobs are safe", {}),
    "xid13": ("an application's own fault", {}),
    "gpu-lost": ("the GPU falls off the bus with no line in the kernel log", {"is_lost": 1}),
    "limit-reset": ("another tool sets the GPU to its maximum", {}),
    "uncappable": ("the GPU refuses new limits", {"refuses_limits": 1}),
    "ignores-cap": ("the GPU accepts new limits but keeps its old one", {"ignores_limits": 1}),
    "overdraws": ("the GPU shows its new limits but draws as if it had none", {"overdraws": 1}),
    "no-persistence": ("persistence mode goes off", {"lacks_persistence": 1}),
    "ecc": ("the count of uncorrected memory errors rises, with no line in the kernel log", {}),
    "ecc-storm": ("corrected memory errors come by the thousand", {"corrected_per_s": 50_000}),
    "ecc-sram": ("the GPU passes its threshold of SRAM errors", {"is_sram_failing": 1}),
    "remap-pending": ("a memory row awaits a reset", {"is_remap_pending": 1}),
    "remap-failed": ("a memory row cannot be remapped", {"has_remap_failed": 1}),
    "nvlink-down": ("one of the GPU's NVLinks goes down", {"nvlinks": NVLINKS - 1}),
    "pcie-narrow": ("the GPU's PCIe link falls to half its lanes", {"pcie_width": PCIE_LANES // 2}),
    "hw-slowdown": ("the GPU overheats and slows itself", {"slowdown": 0x48}),
    "hot": ("the GPU runs hot, and its driver lowers its clock", {"slowdown": 0x20}),
    "slow-clock": ("somebody has left the GPU's clock set low", {"slowdown": 0x2}),
    "power-brake": ("the power supply slows the GPU", {"slowdown": 0x88}),
    "fabric-failed": ("Fabric Manager refuses the GPU", {"fabric_status": 999}),
    "drain-peers": ("the driver wants the GPU's peer traffic stopped, for 15 s and then until the GPU is idle", {}),
    "imex-lost": ("the IMEX domain needs recovery, for the 15 s until its daemon is back", {}),
    "external-limit": ("the BMC holds the GPU at 500 W, whatever its own limit", {"external_mw": 500_000}),
}
_NODE_FAULTS: dict[str, tuple[str, dict[str, int]]] = {
    "nvml-hang": ("NVML calls never return", {"is_hung": 1}),
    "freeze": ("every process on the node stops", {}),
    "reboot": ("every process on the node dies, limits reset, and the node comes back", {}),
    "power-loss": ("the node loses power: every process on it dies, and its BMC is silent too", {}),
    "cable-cut": ("the node's processes run on, but nothing passes between them and other hosts", {}),
    "bmc-down": ("the node's BMC stops answering", {}),
    "driver-reload": ("limits and energy counters reset, and open NVML sessions end", {}),
    "nvml-stall": ("NVML's ECC queries never return, but its other calls do", {"is_stalled": 1}),
    "nvml-busy": ("every NVML call waits for 12 minutes, as while a job pins much memory", {}),
    "nvml-slow": ("each NVML reading takes 1 ms, and each new limit 20 ms", {"read_us": 1000, "write_us": 20_000}),
    "slow-start": (
        "the driver is reloaded without persistence mode, and NVML takes 25 s to start",
        {"start_ms": 25_000},
    ),
    "fabric-pending": ("the GPUs wait to join the NVLink fabric, as when Fabric Manager has not started", {}),
    "nvml-mismatch": ("NVML is upgraded under the running driver", {}),
    "ib-down": ("an InfiniBand port goes down", {}),
    "ib-slow": ("an InfiniBand port falls to a quarter of its rate", {}),
    "ib-flap": ("an InfiniBand link drops five times", {}),
    "mount-lost": ("the scratch file system is unmounted", {}),
}
KINDS = {kind: meaning for kind, (meaning, _) in (_GPU_FAULTS | _NODE_FAULTS).items()}
# These leave the GPUs alone, and the service manager carries them out.
MACHINE_KINDS = ("power-loss", "cable-cut", "bmc-down")
_XID_TEXT = {
    "xid79": "GPU has fallen off the bus.",
    "xid48": "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition 2",
    "xid63": "Row Remapper: New row (0x00000000012a4c00) marked for remapping, reset gpu to activate.",
    "xid13": "Graphics Exception: ESR 0x504648=0x102000e 0x504650=0x0 0x504644=0xd3eff2",
}
_TRANSIENT_ACTION_NS = 15 * 10**9
_BUSY_NS = 720 * 10**9


def write_log(lab: Lab, node: str, line: str) -> None:
    with (lab.node_dir(node) / "kernel.log").open("ab") as log:
        log.write(line.rstrip("\n").encode(errors="surrogateescape") + b"\n")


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


def inject_fault(lab: Lab, node: str, state: BoardState, kind: str, index: int | None) -> int | None:
    """Apply a fault, and log it as the driver would. Return the GPU's index if the fault concerns one GPU."""
    if index is None:  # A GPU that is at work, since that is where a fault matters.
        index = next((i for i, gpu in enumerate(state.gpus) if gpu.draw_mw > gpu.idle_mw), 0)
    if not 0 <= index < state.count:
        raise SlurmPowerError(f"--gpu {index} is not on this node; it has {state.count}, counted from 0")
    gpu = state.gpus[index]
    if kind in _XID_TEXT:
        prefix = f"[{time.monotonic():12.6f}] NVRM: Xid (PCI:0000:{gpu.pci_bus:02x}:00): {kind[3:]}"
        write_log(lab, node, f"{prefix}, pid='<unknown>', name=<unknown>, {_XID_TEXT[kind]}")
    apply_fault(state, kind, gpu)
    return None if kind in _NODE_FAULTS else index


def apply_fault(state: BoardState, kind: str, gpu: GpuState) -> None:
    """Apply a fault to the hardware, without logging it."""
    target, faults = (gpu, _GPU_FAULTS) if kind in _GPU_FAULTS else (state, _NODE_FAULTS)
    for field, value in faults[kind][1].items():
        setattr(target, field, value)
    if kind in gpu_board.TRANSIENT_ACTIONS and not gpu.recovery_action:  # The driver shows only the most serious.
        gpu.recovery_action = gpu_board.TRANSIENT_ACTIONS[kind]
        gpu.action_until_ns = time.monotonic_ns() + _TRANSIENT_ACTION_NS
    elif kind == "ecc":
        gpu.uncorrected += 1
    elif kind == "limit-reset":
        gpu.limit_mw = gpu.max_mw
    elif kind in _NODE_FAULTS:
        _apply_node_fault(state, kind)


def _apply_node_fault(state: BoardState, kind: str) -> None:
    if kind in ("driver-reload", "slow-start", "reboot"):
        state.driver_loads += 1
        state.is_hung = state.is_stalled = state.is_mismatched = state.busy_until_ns = 0
        for gpu in state.gpus:
            reset(gpu)
    elif kind == "nvml-busy":
        state.busy_until_ns = time.monotonic_ns() + _BUSY_NS
    elif kind == "nvml-mismatch":
        _install_library(state, is_mismatched=True)
    elif kind.startswith(("ib-", "mount-")):
        break_host(state.folder, kind)
    for gpu in state.gpus:
        if kind == "fabric-pending":
            gpu.fabric_state = gpu_board.FABRIC_IN_PROGRESS
        elif kind == "slow-start":
            gpu.lacks_persistence = True
        elif kind == "reboot":
            gpu.pcie_width = PCIE_LANES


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
    restore_host(state.folder)
    for gpu in state.gpus:
        gpu.refuses_limits = gpu.ignores_limits = gpu.lacks_persistence = gpu.overdraws = False
        gpu.is_sram_failing = gpu.has_remap_failed = gpu.slowdown = 0
        gpu.pcie_width = PCIE_LANES
        gpu.fabric_state, gpu.fabric_status, gpu.external_mw = FABRIC_COMPLETED, 0, 0
        _restart_counters(gpu)
        if gpu.is_lost or gpu.recovery_action:
            reset(gpu)
