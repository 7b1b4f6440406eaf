"""The probes of the host's mounts, disks and memory."""

import os
import re
from pathlib import Path

import psutil

from slurm_power.agent.probes.program import Program
from slurm_power.agent.probes.symptoms import ProbeResult, cannot_tell, inconclusive, symptom
from slurm_power.config.checks import Checks, Timing
from slurm_power.wire.messages import Inventory

_MEMORY, _CPU_MEMORY = "memory-mb", "cpu-memory-mb"
_NUMA_NODES = Path("/sys/devices/system/node")
# Not our own: the unit's sandbox binds folders such as /tmp, which then look mounted whether they are or not.
_HOSTS_MOUNTS = Path("/proc/1/mounts")
# A new kernel, firmware or crashkernel= moves the total by less. One module of 48 is 2%.
_MEMORY_SLACK_MB, _MEMORY_SLACK = 4096, 0.015


def statfs_program(path: Path, node: str) -> Program:
    """statfs reaches the server, where stat may be answered from a cache, and it sets off the automounter.

    Another process makes the call, since a thread that a mount holds could keep the agent from ever ending.
    """
    return Program(["stat", "-f", "-c", "%t", str(path)], node, LC_ALL="C")


def hung_mount(path: Path, timing: Timing) -> ProbeResult:
    evidence = f"{path} gave no answer in {timing.timeout_s:g} s"
    hung = symptom("mount-hung", evidence, str(path)).lasting(timing.hang_s, timing.settle_s)
    return inconclusive(cannot_tell("mounts", evidence, str(path)), hung)


def _mount_points() -> set[str]:
    rows = (line.split(b" ") for line in _HOSTS_MOUNTS.read_bytes().splitlines())
    escaped = (point for _, point, kind, *_ in rows if kind != b"autofs")
    return {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)) for point in escaped}


def check_mount(path: Path, statfs: Program, timing: Timing) -> ProbeResult:
    result = statfs.run(timing.timeout_s)
    if result.is_timeout:
        return hung_mount(path, timing)
    if result.status not in (0, 1) or "Permission denied" in result.output:
        return inconclusive(cannot_tell("mounts", result.summary, str(path)))
    mounted = _mount_points()
    if str(path) not in mounted and os.path.realpath(path) not in mounted:
        found = symptom("mount-missing", f"nothing is mounted on {path}", str(path))
    elif result.status:
        found = symptom("mount-broken", result.summary, str(path))
    else:
        return ProbeResult()
    return ProbeResult([found.lasting(timing.confirm_s, timing.settle_s)])


def check_disk(path: Path, statfs: Program, checks: Checks) -> ProbeResult:
    result = statfs.run(checks.timing.timeout_s)
    if result.status != 0:
        return inconclusive(cannot_tell("disk", result.summary, str(path)))
    space, status = psutil.disk_usage(str(path)), os.statvfs(path)
    # Some file systems have no fixed number of inodes, and give zero.
    for what, free, total in (("space", space.free, space.total), ("inodes", status.f_favail, status.f_files)):
        if 100 * free < checks.storage.min_free_percent * total:
            full = symptom("disk-full", f"{path} has {free / total:.1%} of its {what} free", str(path))
            return ProbeResult([full.lasting(checks.timing.confirm_s)])
    return ProbeResult()


def _memory_mb(expected: Inventory) -> tuple[str, int]:
    """The installed memory, and its key in the inventory.

    On Grace systems each GPU's memory is a NUMA node with no CPU, which comes and goes with the driver. The sum
    without those has a key of its own, since a stored inventory may hold a total that counted them.
    """
    nodes = list(_NUMA_NODES.glob("node[0-9]*"))
    with_cpus = [node for node in nodes if (node / "cpulist").read_text().strip()]
    if len(with_cpus) == len(nodes) and not (nodes and _CPU_MEMORY in expected):
        return _MEMORY, psutil.virtual_memory().total // 2**20
    sizes_kb = (re.findall(r"MemTotal: +(\d+)", (node / "meminfo").read_text())[0] for node in with_cpus)
    return _CPU_MEMORY, sum(map(int, sizes_kb)) // 1024


def check_memory(expected: Inventory, timing: Timing) -> ProbeResult:
    """Only what is installed counts: how much of it jobs use is their business."""
    name, total_mb = _memory_mb(expected)
    usual_mb = expected.get(name, 0)
    if usual_mb - total_mb <= max(_MEMORY_SLACK_MB, _MEMORY_SLACK * usual_mb):
        return ProbeResult([], {name: total_mb})
    shrunk = symptom("memory-missing", f"the host has {total_mb} MB of memory; the baseline has {usual_mb} MB")
    return ProbeResult([shrunk.lasting(timing.confirm_s)], {name: total_mb})
