"""Recognizes the lines in which Linux reports faults of adapters, memory, processors and disks. No I/O.

Each pattern starts where the kernel's own text does. Some messages begin with a process's name, which is 15
characters of a user's choice followed by `[pid]`, so a pattern that can drain must be longer and admit no `[` there.
"""

import re
from collections import deque
from collections.abc import Callable

from slurm_power.faults.rules import LogMatch

Reader = Callable[[str, int], LogMatch | None]

_PCI = r"(?P<pci>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])"
# Users can mount images on loop devices, and break them.
_DISK = r"(?:nvme|sd|vd|xvd|md|dm-)\w+"


def _reader(head: str, **codes: str) -> Reader:
    """`codes` are patterns for what follows `head`. The first to match names the fault."""
    pattern = re.compile(f"{head}(?:{'|'.join(f'(?:{text})(?P<{code}>)' for code, text in codes.items())})")

    def read(line: str, start: int) -> LogMatch | None:
        match = pattern.match(line, start)
        return LogMatch(str(match.lastgroup).replace("_", "-"), match.groupdict().get("pci")) if match else None

    return read


_MLX5 = _reader(
    rf"mlx5_core {_PCI}(?: [\w.-]+)?: (?:\w+:\d+:(?:\(pid \d+\):)? )?",
    mlx5_health=r"device's health compromised|Fatal error \d+ detected|health recovery (?:failed|flow aborted)"
    r"|(?:Health issue observed, |synd 0x\w+: )?(?:unrecoverable hardware|HW fatal) error"
    r"|Health issue observed, [\w ]+, severity\([0-2]\)|PCI slot is unavailable",
    # The adapter works on after these. If its firmware asks for a reset, the driver adds "Fatal error N detected".
    mlx5_firmware=r"Health issue observed, |synd 0x\w+: ",
    mlx5_timeout=r"(?:cmd\[\d+\]: )?\w[\w ]*\(0x\w+\) (?:timeout\. Will cause a leak|No done completion)"
    r"|Firmware over \d+ MS in (?:pre-)?initializing state",
    mlx5_queue=r"TX timeout|RX timeout|NETDEV WATCHDOG",
    mlx5_cable=r"Port module event(?:\[error\])?: module \d+, Cable (?:unplugged|error)|High temperature",
    mlx5_power=r"Detected insufficient power",
)
_EDAC = _reader(
    r"EDAC (?:\w+ )?MC\d+: (?:\d+ )?",
    memory_uncorrected=r"UE (?:(?:[^\[]* )?on |page 0x|row \d+, channel)",
    memory_corrected=r"CE ",
)
# At boot, Linux prints what the banks still hold, without "Exception". Healthy machines have such leftovers.
_MCE = _reader(
    r"(?:mce|MCE): ",
    mce_uncorrected=r"\[Hardware Error\]: (?:CPU \d+: Machine Check Exception: |Machine check: )",
    mce_logged=r"\[Hardware Error\]: (?:CPU \d+: Machine Check: |Machine check events logged)",
    memory_uncorrected=r"Uncorrected hardware memory error|Killing .{1,30} due to hardware memory corruption",
)
_DECODED_MCE = _reader(
    r"\[Hardware Error\]: +",
    mce_uncorrected=r"Uncorrected, software \w+ error|System Fatal error|CPU \d+: Machine Check Exception: ",
    # A severity with no number in braces before it is the firmware's record of an earlier boot.
    mce_logged=r"Corrected error|Deferred error|event severity: |Machine check events logged",
)
_FIRMWARE = _reader(
    r"\{\d+\}\[Hardware Error\]: +",
    mce_uncorrected=r"event severity: fatal",
    mce_logged=r"event severity: recoverable|It has been corrected",
)
_POISONED_PAGE = _reader(
    r"Memory failure: 0x[0-9a-f]+: ", memory_uncorrected=r"recovery action for |Sending SIGBUS to |Killing "
)
_NVME = _reader(
    r"nvme nvme\d+: ",
    nvme_down=r"controller is down|Device not ready; aborting|Disabling device after reset failure"
    r"|Removing after probe failure",
    nvme_io=r"I/O .{1,80} timeout",
)
_BLOCK = _reader(
    r"(?:blk_update_request: |print_req_error: )?",
    nvme_media=r"critical medium error, dev nvme\d",
    nvme_io=r"I/O error, dev nvme\d",
)
_RAID = _reader(
    r"md/raid\d*:md\w+: ",
    raid_failed=r"Disk failure on [\w-]+ detected, failing array|Cannot continue operation",
    raid_degraded=r"Disk failure on [\w-]+, disabling device",
)
_FILESYSTEM = _reader(
    rf"(?:EXT4-fs|XFS) \({_DISK}\): ",
    filesystem_down=r"Remounting filesystem read-only|Filesystem has been shut down due to log error"
    r"|(?:Corruption of in-memory data|(?:Log |Metadata )?I/O Error).{0,160}Shutting down filesystem",
)
_KERNEL = _reader(
    "",
    kernel_panic=r"Kernel panic - not syncing: ",
    cpu_lockup=r"(?:NMI )?watchdog: (?:BUG: soft lockup|(?:CPU\d+: )?Watchdog detected hard LOCKUP)|BUG: soft lockup -",
    host_oom=r"Out of memory: Kill(?:ed)? process \d",
    log_gap=r"\*\* \d+ printk messages dropped \*\*|\*\* log file replaced or cut short \*\*",
)

# Any driver's name can begin these. Linux 6.9 changed "Corrected" to "Correctable".
_PORT = rf"[\w-]+ {_PCI}(?::pcie\d+)?: +"
_SEVERITY = r"(?:AER: +)?PCIe Bus Error: severity="
# A port that contains an error takes its link down, and the kernel then cannot read that error to print it.
_CONTAINED = r"DPC:? (?:containment event, status:0x\w+[,:] )?"
_PCIE = _reader(
    _PORT,
    pcie_fatal=rf"(?:{_SEVERITY}|AER: (?:Multiple )?)Uncorrect(?:ed|able) \(Fatal\)|{_CONTAINED}ERR_FATAL ",
    pcie_nonfatal=rf"{_SEVERITY}Uncorrect(?:ed|able) \(Non-Fatal\)"
    rf"|{_CONTAINED}(?:ERR_NONFATAL|unmasked uncorrectable error|RP PIO error) ",
    pcie_corrected=rf"{_SEVERITY}Correct(?:ed|able)",
)
_RECOVERY = re.compile(rf"{_PORT}(?:DPC:? containment event|AER: [Dd]evice recovery (?P<outcome>failed|successful))")


class PcieReader:
    """A failed recovery leaves a contained link down. Elsewhere it may only mean that a driver has no handler."""

    def __init__(self) -> None:
        self._contained_ports: deque[str] = deque(maxlen=64)

    def read(self, line: str, start: int) -> LogMatch | None:
        if match := _RECOVERY.match(line, start):
            was_contained = match["pci"] in self._contained_ports
            if was_contained:
                self._contained_ports.remove(match["pci"])
            if not match["outcome"]:
                self._contained_ports.append(match["pci"])
            elif was_contained and match["outcome"] == "failed":
                return LogMatch("pcie-fatal", match["pci"])
        return _PCIE(line, start)


# By a message's first three characters, so that most lines meet no pattern at all.
READERS: dict[str, Reader] = {
    "mlx": _MLX5,
    "EDA": _EDAC,
    "[Ha": _DECODED_MCE,
    "Mem": _POISONED_PAGE,
    "nvm": _NVME,
    "md/": _RAID,
    **dict.fromkeys(("mce", "MCE"), _MCE),
    **dict.fromkeys([f"{{{number}}}"[:3] for number in range(100)], _FIRMWARE),
    **dict.fromkeys(("blk", "pri", "cri", "I/O"), _BLOCK),
    **dict.fromkeys(("EXT", "XFS"), _FILESYSTEM),
    **dict.fromkeys(("Ker", "NMI", "wat", "BUG", "Out", "** "), _KERNEL),
}
