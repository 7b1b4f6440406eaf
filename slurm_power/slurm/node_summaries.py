"""Two cheap views of all nodes, for which sinfo gives similar nodes one line: their states, and their hardware."""

import re
from typing import Literal, NamedTuple

from slurm_power.slurm import hostlist
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.parse_text import gpu_count, node_reason

Service = Literal["in", "drained", "down", "asleep"]
_GROUP_LINE = re.compile(r"(?m)^([a-z_+]+)([*~#!%$@^-]?)\|([\w.,\[\]-]+)\|(.*)$")
_KIND_FIELDS = ("PartitionName", "CPUs", "MaxCPUsPerNode", "Sockets", "Cores", "Memory", "Gres")
_KIND_LINE = re.compile(r"(?ma)^([^|\n]+)\|(\d+)\|(\w+)\|(\d+)\|(\d+)\|(\d+)\|(.*)\|$")


class NodeGroup(NamedTuple):
    service: Service
    nodes: list[str]
    reason: str


def _service(state: str, mark: str) -> Service:
    if state.startswith(("down", "inval")) or (mark == "*" and not state.startswith(("drain", "fail"))):
        return "down"
    if state.startswith(("drain", "fail")):
        return "drained"
    return "asleep" if mark in ("~", "#", "%", "^") or state.startswith(("future", "power")) else "in"


def parse_groups(output: bytes) -> list[NodeGroup]:
    """Only admins write reasons. If a reason has several lines, only the first is kept."""
    return [
        NodeGroup(_service(state, mark), hostlist.expand(nodes), node_reason(reason))
        for state, mark, nodes, reason in _GROUP_LINE.findall(output.decode(errors="replace"))
    ]


def node_groups(slurm: Slurm) -> list[NodeGroup]:
    """The states of the nodes that are in a partition."""
    return parse_groups(slurm.run("sinfo", "--all", "--noheader", "--format=%T|%N|%E"))


class NodeKind(NamedTuple):
    gpus: int
    cpus: int
    sockets: int = 1
    threads_per_core: int = 1
    memory_mb: int = 0  # 0 where Slurm does not schedule memory
    tasks_per_core: int = 0  # for a job that does not say; 0 for any number


def parse_node_kinds(lines: str, select_parameters: str) -> dict[str, frozenset[NodeKind]]:
    """The kinds of GPU node in each partition, from `sinfo -O` of _KIND_FIELDS."""
    selection = select_parameters.upper()
    kinds: dict[str, frozenset[NodeKind]] = {}
    for partition, cpus, allowed, sockets, socket_cores, memory_mb, gres in _KIND_LINE.findall(lines):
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
    return parse_node_kinds(slurm.sinfo(_KIND_FIELDS, "--exact"), slurm.config().get("SelectTypeParameters"))
