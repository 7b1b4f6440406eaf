"""Breaks and repairs a node of the lab: its hardware, and its processes."""

from slurm_power.errors import SlurmPowerError
from slurm_power.lab import cluster, hardware
from slurm_power.lab.gpu_board import OUTDATED_LAB_MESSAGE, GpuBoard
from slurm_power.lab.layout import Lab


def inject(lab: Lab, node: str, kind: str, index: int | None = None) -> int | None:
    """Cause a fault. Return the GPU's index if the fault concerns one GPU."""
    if kind in (*hardware.MACHINE_KINDS, "reboot") and not (lab.spec.in_containers or "bmc" in lab.spec.ports):
        raise SlurmPowerError(OUTDATED_LAB_MESSAGE)  # Its service manager would ignore the command.
    if kind in hardware.MACHINE_KINDS:
        if lab.spec.in_containers:
            raise SlurmPowerError(f"{kind} is not emulated in containers; use `docker kill` or `docker network`")
        if kind == "bmc-down" and not lab.spec.has_fence:
            raise SlurmPowerError("this lab has no BMCs; start one without --no-fence")
        cluster.ask_service_manager(lab, kind, f"slurmd:{node}")
        return None
    with GpuBoard(lab.node_dir(node)).edit() as state:
        index = hardware.inject_fault(lab, node, state, kind, index)
    if kind in ("freeze", "reboot"):
        cluster.ask_service_manager(lab, kind, f"slurmd:{node}")
    if kind == "reboot":
        cluster.start(lab, f"slurmd:{node}")
    return index


def repair(lab: Lab, node: str) -> None:
    """Repair the node, as a technician would. The watchdog must notice that by itself."""
    with GpuBoard(lab.node_dir(node)).edit() as state:
        hardware.repair_hardware(state)
    for command in ("thaw", "reconnect"):
        cluster.ask_service_manager(lab, command, f"slurmd:{node}")
    if is_off(lab, node):
        cluster.start(lab, f"slurmd:{node}")


def is_off(lab: Lab, node: str) -> bool:
    return not GpuBoard(lab.node_dir(node)).read()[0].has_power
