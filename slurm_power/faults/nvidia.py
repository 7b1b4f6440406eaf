"""Recognizes the kernel log lines of NVIDIA's drivers: Xid, SXid, and a GPU that is gone without either. No I/O."""

import re
from functools import lru_cache

from slurm_power.faults.rules import LOG_RULES, NVLINK5_XIDS, LogMatch, Rule

_RECOVERY_VARIANTS = {0: "none", 1: "reset", 2: "reboot", 3: "peers", 4: "idle", 5: "imex", 6: "bus", 7: "reboot"}

_PCI = r"((?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
# MIG adds " GPU-I:05 GPU-CI:00" inside the brackets.
_XID = re.compile(rf"NVRM: +Xid +\((?:PCI:)?{_PCI}[^)]{{0,80}}\): +0*([0-9]{{1,4}})\b")
_SXID = re.compile(
    rf"nvidia-nvswitch\d*: +SXid +\((?:PCI:)?{_PCI}(\.[0-7])?\): +([0-9]{{1,5}})\b,? *"
    r"((?i:fatal|non-?fatal)\b|Severity\b|Data\b)?"
)
_GPU = re.compile(
    rf"NVRM: +GPU (?:at )?(?:PCI:)?{_PCI}(?:\.[0-7])?:? +"
    r"(?:(?:GPU )?has (fallen) off the bus|RmInitAdapter failed)"
)
RESET_REQUIRED = "gpu-reset-required"
# Its prefix may hold a file, a line, a function, a time and "GPU0", a number that is not nvidia-smi's. It admits
# no "[", which follows a process's name in the lines that users can bring about. A mismatch quotes a user's version.
_RESET_REQUIRED = re.compile(
    rf"(?:NVRM:? +(?:GPU {_PCI}\.[0-7]: )?|nvidia-uvm: [\w./-]+:\d+ \w+\[pid:\d+\] )"
    r"(?!.*API mismatch)[\w ./:,;()=!-]{0,200}?\[NV_ERR_RESET_REQUIRED\]"
)
_ANNOUNCEMENT = re.compile(rf"NVRM: +The NVIDIA GPU {_PCI}")

# A process's name is its user's text, so words in it must not change the rule.
_PROCESS = re.compile(r", pid=[^,]*, name=.{0,15}, ", re.DOTALL)
_NEW_RECOVERY = re.compile(r".* to 0x([0-9a-fA-F]{1,8})\b", re.DOTALL)
_FIRST_REGISTER_ONLY = re.compile(r" link \d+ ?\(0x([0-9a-fA-F]{1,8})(?:, 0x0+)+\)")
_HARMLESS_XID74_BITS = 1 << 0 | 1 << 23 | 1 << 30
_INTERRUPT_INFO = re.compile(r" Link +-?\d+ +[(\[]0x([0-9a-fA-F]{8})")
_HARMLESS_LINK_DOWN_REASONS = (38, 40)
_NUMBERS_WITH_VARIANTS = frozenset(map(str, (74, 154, *NVLINK5_XIDS)))


def recovery_rule(recovery_action: int) -> Rule:
    """For NVML's recovery action, which is the value that Xid 154 announces."""
    rule = LOG_RULES[f"xid154-{_RECOVERY_VARIANTS.get(recovery_action, 'other')}"]
    return rule._replace(code="gpu-recovery", check="gpu-recovery")


def _address(text: str) -> str:
    *domain, bus, device = text.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{device}"


@lru_cache(maxsize=4096)
def _xid_match(pci: str, number: str, variant: str) -> LogMatch:
    return LogMatch(f"xid{int(number)}", _address(pci), variant)


@lru_cache(maxsize=4096)
def _sxid_match(pci: str, function: str | None, number: str, word: str | None) -> LogMatch:
    variant = "fatal" if word and word.lower() == "fatal" else "nonfatal"
    return LogMatch(f"sxid{int(number)}", _address(pci) + (function or ""), variant, word in ("Severity", "Data"))


def _is_harmless(number: str, text: str) -> bool:
    """The cases that NVIDIA's catalog says to ignore, though the line calls them fatal."""
    if number == "149" and (match := _INTERRUPT_INFO.search(text)):
        bits = int(match[1], 16)
        # The bits that mean "link down" moved with driver 575.
        return bits >> 20 & 0x3F in _HARMLESS_LINK_DOWN_REASONS and (bits & 0x3FF == 0x1C6 or bits & 0x7F == 0x11)
    if number == "74" and (match := _FIRST_REGISTER_ONLY.search(text)):
        bits = int(match[1], 16)
        return bits != 0 and not bits & ~_HARMLESS_XID74_BITS
    return False


def _variant(number: str, text: str) -> str:
    if number == "154":
        new = _NEW_RECOVERY.match(text)
        return _RECOVERY_VARIANTS.get(int(new[1], 16), "other") if new else "other"
    if process := _PROCESS.match(text):
        text = text[process.end() :]
    # A storm's lines differ only in their later registers.
    return _variant_by_head(number, text.partition(" 0x")[0]) or _link_variant(number, text)


@lru_cache(maxsize=4096)
def _variant_by_head(number: str, head: str) -> str | None:
    """None if the rest of the line could change it."""
    is_complete = number != "74" and "fatal" in head.lower() and _INTERRUPT_INFO.search(head)
    return _link_variant(number, head) if is_complete else None


def _link_variant(number: str, text: str) -> str:
    if _is_harmless(number, text):
        return "harmless"
    before, fatal, _ = text.lower().partition("fatal")
    return "fatal" if fatal and not before.endswith(("non", "non-", "non ", "_")) else "nonfatal"


def read_gpu(line: str, start: int) -> LogMatch | None:
    if match := _XID.match(line, start):
        pci, number = match.groups()
        variant = _variant(number, line[match.end() :]) if number in _NUMBERS_WITH_VARIANTS else ""
        return _xid_match(pci, number, variant)
    if match := _GPU.match(line, start):
        return _xid_match(match[1], "79", "") if match[2] else LogMatch("gpu-init", _address(match[1]))
    return None


def read_reset_required(line: str, start: int) -> LogMatch | None:
    """A call has failed with that status. Without the brackets, it is only a name in an assertion's source."""
    match = _RESET_REQUIRED.match(line, start)
    return LogMatch(RESET_REQUIRED, match[1] and _address(match[1])) if match else None


def read_module(line: str, start: int) -> LogMatch | None:
    """A line of the NVSwitch or the UVM module."""
    match = _SXID.match(line, start)
    return _sxid_match(*match.groups()) if match else read_reset_required(line, start)


def announced_gpu(line: str, start: int) -> str | None:
    """The address on the first line of a message that takes several lines to say what is wrong."""
    match = _ANNOUNCEMENT.match(line, start)
    return _address(match[1]) if match else None
