"""Finds the faults in kernel log lines and counts them, and sums up a whole log for `triage`. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from slurm_power.faults import linux, nvidia
from slurm_power.faults.rules import ACTIONS, Action, Actions, LogMatch, rule_for

# _PREFIX matches what dmesg, the journal and syslog put before the kernel's own text. Users can get their text into the
# kernel's lines (a file's name in a segfault or an audit record) and into syslog. So a driver's tag counts only
# straight after this prefix, and no part of the prefix may match free text.
_KMSG = r"\d++,\d++,\d++,[^;\s]{1,80}+;"
# Uptime, dmesg -T in any language, -H, -d, and a caller's id. "[Hardware Error]" is none of them.
_STAMP = r"\[[^][]{1,60}+(?<=[\d>])\] *+"
_DATE = (
    r"(?:(?:\w{3} )?\d{4}-\d\d-\d\d[T ]\d\d:[\d:.,+Z-]++(?: [A-Z]{3,5}(?= \S+ kernel: )| [+-]\d++)?"
    r"|[^\W\d]{3,5}+\.? ++\d\d?+ (?:\d{4} )?\d\d:[\d:.]++"
    # journalctl names the month in its user's language, which may take digits, marks and several words.
    r"|[^][:;<>=]{1,30}? \d\d?+ \d\d:[\d:.]++(?= (?:\S++ )?kernel: )"
    r"|\d{9,10}+\.\d++)\s++"
)
_LEVEL = r"(?:kern|user|daemon) *+: ?[a-z]++ *+: "
_HOST = r"[\w.-]{1,255}+"
# What pdsh, clush, grep -H and grep -n add. Syslog never starts a line with its sender, so a time must follow.
_LABEL = rf"(?P<label>[\w./-]{{1,255}}+):(?:\d++:)? ?(?={_STAMP}|{_DATE}|{_LEVEL}|{_KMSG}|<\d++>)"
_SENDER = rf"(?:(?P<host>{_HOST})\s(?:kern\.[a-z]++ )?)?kernel(?::| - - -) ++"
# Beside a date, the priority is syslog's, and from 8 up its sender is not the kernel, whatever name it gives.
_PRIORITY = rf"<[0-7]>(?:1 )?|<\d++>(?!{_DATE})"

_UPTIME = r"\[ *+\d++\.\d++\] "

# The first two branches are there for speed: they take the commonest forms, which the last would also match.
_PREFIX = re.compile(
    rf"{_UPTIME}(?![\w.-]*+ ?(?:kernel|(?<=kernel):)|\[)"
    rf"|(?:[A-Z][a-z][a-z] [ \d]\d |\d\d\d\d-\d\d-\d\dT)[\d:.+Z-]++ (?P<usual_host>{_HOST}) kernel: "
    rf"(?:{_UPTIME}|)(?![\[ ]|message)"
    rf"|{_KMSG}"
    rf"|\s*+(?:{_LEVEL}|{_LABEL}(?:{_LEVEL})?|)(?:{_KMSG}|(?:{_PRIORITY}|)(?:{_DATE}|{_STAMP}|)"
    rf"(?:{_SENDER}(?:message repeated (?P<repeats>\d{{1,9}}) times: \[ *+|)|)(?:{_STAMP}(?:{_STAMP}|)|))",
)


MAX_EVIDENCE_CHARS = 500
MAX_MATCHES = 10_000
MAX_HOSTS = 20
# dmesg and journalctl indent the later lines of a record by the width of their prefix.
_CONTINUATION = " " * 12
_ANNOUNCEMENT_LINES = 4


@dataclass(slots=True)
class MatchedLines:
    """All the lines that report the same fault on the same device."""

    first_line: int
    evidence: str
    last_line: int = 0
    count: int = 0
    hosts: set[str] = field(default_factory=set)


@dataclass
class Scan:
    matches: dict[LogMatch, MatchedLines] = field(default_factory=dict)
    lines: int = 0
    doubted: MatchedLines | None = None  # lines that quote an Xid, but not as the kernel's own text

    def add_match(self, match: LogMatch, number: int, line: str) -> MatchedLines:
        """Past the limit, new devices and then new mild codes share an entry, so the worst action stays right."""
        if len(self.matches) >= MAX_MATCHES:
            match = match._replace(pci=None)
        if len(self.matches) >= 2 * MAX_MATCHES and match.code.startswith("sxid"):
            match = match._replace(code="sxid")
        if match not in self.matches:
            self.matches[match] = MatchedLines(number, line[:MAX_EVIDENCE_CHARS].rstrip())
        return self.matches[match]

    def add_quoted_xid(self, number: int, line: str) -> None:
        self.doubted = self.doubted or MatchedLines(number, line[:MAX_EVIDENCE_CHARS].rstrip())
        self.doubted.count += 1


def _is_continuation(line: str, start: int) -> bool:
    return line.startswith(_CONTINUATION) and line[:start].isspace()


def _is_quoted(match: LogMatch, line: str, start: int) -> bool:
    """A later line of a record may be the rest of a user's text, unless the driver's own first line announced it."""
    was_announced = match.code == "xid79" and match.pci and not nvidia.read_gpu(line, start)
    return _is_continuation(line, start) and not was_announced


class LogParser:
    """Parses lines in order. It remembers a message that spans lines from one `scan` to the next."""

    def __init__(self) -> None:
        self._readers = {**linux.READERS, "NVR": self._read_gpu, "nvi": nvidia.read_module}
        self._pcie = linux.PcieReader()
        self._announced: str | None = None
        self._lines_to_wait = 0

    def scan(self, lines: Iterable[str]) -> Scan:
        scan, number = Scan(), 0
        find_prefix, find_reader, find_matched = _PREFIX.match, self._readers.get, scan.matches.get
        for number, line in enumerate(lines, start=1):
            prefix = find_prefix(line)
            assert prefix  # Every part of it is optional.
            start = prefix.end()
            read = find_reader(line[start : start + 3])
            match = read(line, start) if read else None
            if match is None and ("PCIe Bus" in line or "AER: " in line or " DPC" in line):
                match = self._pcie.read(line, start)
            if match is None or (line[0] == " " and _is_quoted(match, line, start)):
                if "Xid (" in line:
                    scan.add_quoted_xid(number, line)
                continue
            matched = find_matched(match) or scan.add_match(match, number, line)
            matched.last_line = number
            matched.count += 1
            if prefix.lastindex:
                usual_host, label, host, repeats = prefix.groups()
                if repeats:
                    matched.count += max(int(repeats) - 1, 0)
                if (host := usual_host or host or label) and len(matched.hosts) < MAX_HOSTS:
                    matched.hosts.add(host)
        scan.lines = number
        return scan

    def _read_gpu(self, line: str, start: int) -> LogMatch | None:
        if match := nvidia.read_gpu(line, start) or nvidia.read_reset_required(line, start):
            return match
        if (pci := nvidia.announced_gpu(line, start)) and not _is_continuation(line, start):
            self._announced, self._lines_to_wait = pci, _ANNOUNCEMENT_LINES
        is_announced = self._lines_to_wait > 0
        if is_announced:
            self._lines_to_wait -= 1
        # Without its first line, as grep leaves it, the message still says that some GPU is gone.
        if line.startswith("NVRM: fallen off the bus and", start) or (is_announced and "fallen off the bus" in line):
            self._lines_to_wait = 0
            return LogMatch("xid79", self._announced if is_announced else None)
        return None


@dataclass(frozen=True, slots=True)
class Fault:
    """Its fields are the keys of `triage --json`."""

    code: str
    pci: str | None
    action: Action
    count: int
    meaning: str
    advice: str
    is_node_wide: bool
    is_overridden: bool
    hosts: list[str]
    first_line: int
    last_line: int
    evidence: str


def faults_in(scan: Scan, actions: Actions) -> list[Fault]:
    events = {(match.code, match.pci) for match in scan.matches if not match.is_detail}
    faults = []
    for match, seen in scan.matches.items():
        if match.is_detail and (match.code, match.pci) in events:
            continue
        rule = rule_for(match, actions)
        faults.append(
            Fault(
                code=match.code,
                pci=match.pci,
                action=rule.action,
                count=1 if match.is_detail else seen.count,
                meaning=rule.meaning,
                advice=rule.advice,
                is_node_wide=rule.is_node_wide or not match.pci or not match.code.startswith(("xid", "gpu")),
                is_overridden=rule.action != rule_for(match, {}).action,
                hosts=sorted(seen.hosts),
                first_line=seen.first_line,
                last_line=seen.last_line,
                evidence=seen.evidence,
            )
        )
    return sorted(faults, key=lambda fault: (-ACTIONS.index(fault.action), fault.first_line))


def worst_action(faults: list[Fault]) -> Action:
    return faults[0].action if faults else "ignore"


def conclusion(faults: list[Fault]) -> str:
    if not faults:
        return "No known fault is in this log."
    if faults[0].action == "ignore":
        return "Nothing here is a reason to take the node out of service."
    if faults[0].action == "drain":
        return "Drain the node. Its running jobs may finish."
    moving = [fault for fault in faults if fault.action == "requeue"]
    if any(fault.is_node_wide for fault in moving):
        return "Drain the node, and requeue every job on it."
    gpus = sorted({fault.pci or "" for fault in moving})
    which = f"the GPU at {gpus[0]}" if len(gpus) == 1 else f"the {len(gpus)} GPUs marked requeue"
    return f"Drain the node, and requeue the jobs on {which}."
