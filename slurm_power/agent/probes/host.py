"""The probes of the host's mounts, disks and memory, and of its InfiniBand and RoCE ports."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from slurm_power.agent.probes.program import Program
from slurm_power.agent.probes.symptoms import ProbeResult, Symptom, cannot_tell, inconclusive, symptom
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


_PCI = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_COUNT = "ib-ports"
_RATE = "ib-gbps "
_MAX_DROPS = 255  # The counter has 8 bits, and stays there.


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


@dataclass
class _LinkHistory:
    drops: int | None = None
    dropped_s: list[float] = field(default_factory=list)
    troubled_s: float = -math.inf
    has_been_up: bool = False

    def note(self, port: Port, window_s: float, now_s: float) -> None:
        new = 0 if port.drops is None or self.drops is None else port.drops - self.drops
        if new < 0:  # Somebody cleared the counters, as one does after changing the cable.
            self.dropped_s = []
        self.dropped_s = [at_s for at_s in self.dropped_s if now_s - at_s < window_s]
        self.dropped_s += [now_s] * min(new, _MAX_DROPS)
        if port.drops is not None:
            self.drops = port.drops
        self.has_been_up |= port.is_active
        if new > 0 or not port.is_active:
            self.troubled_s = now_s


class PortChecker:
    """Judges the ports against those that the node is expected to have. No I/O."""

    def __init__(self) -> None:
        self._links: dict[str, _LinkHistory] = {}

    def judge(self, ports: Sequence[Port], expected: Inventory, checks: Checks, now_s: float) -> ProbeResult:
        for port in ports:
            self._links.setdefault(port.address, _LinkHistory()).note(port, checks.infiniband.flap_window_s, now_s)
        usual_gbps = {key.removeprefix(_RATE): gbps for key, gbps in expected.items() if key.startswith(_RATE)}
        known = [port for port in ports if port.address in usual_gbps]
        symptoms = [found for port in known for found in self._degraded(port, usual_gbps[port.address], checks)]
        # With as many up as ever, a card or a cable has only been moved.
        if sum(port.is_active for port in ports) < expected.get(_COUNT, 0):
            found = {port.address: port for port in ports}
            for address in usual_gbps:
                symptoms += self._down(address, found.get(address), checks)
        # A spare port that comes up for a moment must not be expected from then on.
        steady = [p for p in ports if now_s - self._links[p.address].troubled_s >= checks.timing.settle_s]
        inventory = {_RATE + port.address: port.rate_gbps or 1 for port in steady}
        listing = "".join(f"{port}, link_downed {port.drops}\n" for port in ports)
        diagnostics = {"infiniband.txt": listing} if ports else {}
        return ProbeResult(symptoms, inventory | {_COUNT: len(steady)} if steady else {}, diagnostics=diagnostics)

    def _degraded(self, port: Port, usual_gbps: int, checks: Checks) -> Iterator[Symptom]:
        timing, settings, drops = checks.timing, checks.infiniband, len(self._links[port.address].dropped_s)
        if port.is_active and (port.rate_gbps or usual_gbps) < usual_gbps:
            slow = symptom("ib-slow", f"{port}; the baseline has {usual_gbps} Gb/sec", port.address)
            yield slow.lasting(timing.confirm_s, timing.settle_s)
        if drops > settings.max_flaps:
            evidence = f"{port}; it dropped {drops} times in {settings.flap_window_s:g} s"
            yield symptom("ib-flapping", evidence, port.address).lasting(0, timing.settle_s)
        if port.drops == _MAX_DROPS:
            evidence = f"{port}; link_downed is full, so drops go unseen until `perfquery -R` clears it"
            yield cannot_tell("infiniband", evidence, port.address)

    def _down(self, address: str, port: Port | None, checks: Checks) -> Iterator[Symptom]:
        if port and port.is_active:
            return
        timing, link = checks.timing, self._links.get(address)
        # A port takes a while to come up after a boot, and one in INIT only waits for the subnet manager.
        has_dropped = bool(link and link.has_been_up and not (port and port.state.startswith(("2:", "3:"))))
        down = symptom("ib-down", str(port) if port else f"sysfs has no adapter with the port {address}", address)
        confirm_s = timing.confirm_s + (0 if has_dropped else timing.hang_s)
        yield down.lasting(confirm_s, timing.settle_s, is_urgent=has_dropped)
