"""Finds the faults in kernel log lines and counts them, for the agent and for `triage`. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from slurm_power.faults import linux, nvidia
from slurm_power.faults.log_prefix import PREFIX
from slurm_power.faults.verdict import Sign

MAX_EVIDENCE_CHARS = 500
MAX_SIGNS = 10_000
MAX_HOSTS = 20
# dmesg and journalctl indent the later lines of a record by the width of their prefix.
_CONTINUATION = " " * 12
_ANNOUNCEMENT_LINES = 4


@dataclass(slots=True)
class Sighting:
    """All the lines that say the same."""

    first_line: int
    evidence: str
    last_line: int = 0
    count: int = 0
    hosts: set[str] = field(default_factory=set)


@dataclass
class Scan:
    sightings: dict[Sign, Sighting] = field(default_factory=dict)
    lines: int = 0
    doubted: Sighting | None = None  # lines that quote an Xid, but not as the kernel's own text

    def open(self, sign: Sign, number: int, line: str) -> Sighting:
        """Past the limit, new devices and then new mild codes share an entry, so the worst action stays right."""
        if len(self.sightings) >= MAX_SIGNS:
            sign = sign._replace(pci=None)
        if len(self.sightings) >= 2 * MAX_SIGNS and sign.code.startswith("sxid"):
            sign = sign._replace(code="sxid")
        if sign not in self.sightings:
            self.sightings[sign] = Sighting(number, line[:MAX_EVIDENCE_CHARS].rstrip())
        return self.sightings[sign]

    def doubt(self, number: int, line: str) -> None:
        self.doubted = self.doubted or Sighting(number, line[:MAX_EVIDENCE_CHARS].rstrip())
        self.doubted.count += 1


def _is_continuation(line: str, start: int) -> bool:
    return line.startswith(_CONTINUATION) and line[:start].isspace()


def _is_quoted(sign: Sign, line: str, start: int) -> bool:
    """A later line of a record may be the rest of a user's text, unless the driver's own first line announced it."""
    return _is_continuation(line, start) and not (
        sign.code == "xid79" and sign.pci and not nvidia.read_gpu(line, start)
    )


def _read_module(line: str, start: int) -> Sign | None:
    return nvidia.read_switch(line, start) or nvidia.read_reset_required(line, start)


class Classifier:
    """It remembers a message that spans lines from one `scan` to the next."""

    def __init__(self) -> None:
        self._readers = {**linux.READERS, "NVR": self._read_gpu, "nvi": _read_module}
        self._pcie = linux.PcieReader()
        self._announced: str | None = None
        self._lines_to_wait = 0

    def scan(self, lines: Iterable[str]) -> Scan:
        scan, number = Scan(), 0
        find_prefix, find_reader, find_sighting = PREFIX.match, self._readers.get, scan.sightings.get
        for number, line in enumerate(lines, start=1):
            prefix = find_prefix(line)
            assert prefix  # Every part of it is optional.
            start = prefix.end()
            read = find_reader(line[start : start + 3])
            sign = read(line, start) if read else None
            if sign is None and ("PCIe Bus" in line or "AER: " in line or " DPC" in line):
                sign = self._pcie.read(line, start)
            if sign is None or (line[0] == " " and _is_quoted(sign, line, start)):
                if "Xid (" in line:
                    scan.doubt(number, line)
                continue
            sighting = find_sighting(sign) or scan.open(sign, number, line)
            sighting.last_line = number
            sighting.count += 1
            if prefix.lastindex:
                usual_host, label, host, repeats = prefix.groups()
                if repeats:
                    sighting.count += max(int(repeats) - 1, 0)
                if (host := usual_host or host or label) and len(sighting.hosts) < MAX_HOSTS:
                    sighting.hosts.add(host)
        scan.lines = number
        return scan

    def _read_gpu(self, line: str, start: int) -> Sign | None:
        if sign := nvidia.read_gpu(line, start) or nvidia.read_reset_required(line, start):
            return sign
        if (pci := nvidia.announced_gpu(line, start)) and not _is_continuation(line, start):
            self._announced, self._lines_to_wait = pci, _ANNOUNCEMENT_LINES
        is_announced = self._lines_to_wait > 0
        self._lines_to_wait -= is_announced
        # Without its first line, as grep leaves it, the message still says that some GPU is gone.
        if line.startswith("NVRM: fallen off the bus and", start) or (is_announced and "fallen off the bus" in line):
            self._lines_to_wait = 0
            return Sign("xid79", self._announced if is_announced else None)
        return None
