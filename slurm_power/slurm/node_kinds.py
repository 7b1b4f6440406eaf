"""What each partition's nodes have for a job to use."""

import re
from typing import NamedTuple

from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.tres import gpu_count

_FIELDS = ("PartitionName", "CPUs", "MaxCPUsPerNode", "Sockets", "Cores", "Memory", "Gres")
_LINE = re.compile(r"(?ma)^([^|\n]+)\|(\d+)\|(\w+)\|(\d+)\|(\d+)\|(\d+)\|(.*)\|$")


class NodeKind(NamedTuple):
    gpus: int
    cpus: int
    sockets: int = 1
    threads_per_core: int = 1
    memory_mb: int = 0  # 0 where Slurm does not schedule memory
    tasks_per_core: int = 0  # for a job that does not say; 0 for any number


def parse_node_kinds(lines: str, config: str) -> dict[str, frozenset[NodeKind]]:
    """By partition, those with GPUs. Read `sinfo -O` of _FIELDS, and `scontrol show config`."""
    selection = "".join(re.findall(r"(?m)^SelectTypeParameters *= (.*)$", config)).upper()
    kinds: dict[str, frozenset[NodeKind]] = {}
    for partition, cpus, allowed, sockets, socket_cores, memory_mb, gres in _LINE.findall(lines):
        kind = NodeKind(
            gpus=gpu_count(gres),
            cpus=min(int(cpus), int(allowed if allowed.isdigit() else cpus)),
            sockets=int(sockets),
            threads_per_core=max(1, int(cpus) // max(1, int(sockets) * int(socket_cores))),
            memory_mb=int(memory_mb) if "MEMORY" in selection else 0,
            tasks_per_core=1 if "ONE_TASK_PER_CORE" in selection else 0,
        )
        if kind.gpus:
            kinds[partition] = kinds.get(partition, frozenset()) | {kind}
    return kinds


def read_node_kinds(slurm: Slurm) -> dict[str, frozenset[NodeKind]]:
    lines = slurm.run("sinfo", "--all", "--exact", "--noheader", "-O", ":|,".join(_FIELDS) + ":|")
    config = slurm.run("scontrol", "show", "config")
    return parse_node_kinds(lines.decode(errors="replace"), config.decode(errors="replace"))
