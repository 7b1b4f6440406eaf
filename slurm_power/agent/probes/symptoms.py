"""What a probe returns: the symptoms in one reading, and the hardware that it has counted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from slurm_power.faults.rules import RULES, Rule
from slurm_power.gpu.records import Gpu


class Symptom(NamedTuple):
    """Something that is wrong in one reading. health/findings.py decides when it counts as a fault."""

    rule: Rule
    evidence: str
    subject: str = ""  # the port, path or command, where it is not about a GPU
    gpu: Gpu | None = None
    confirm_s: float = 0  # It is a fault once it has been in every reading for this long,
    settle_s: float = 0  # and until it has been in none for this long.
    is_urgent: bool = False  # An epilog takes one reading for proof, since the next job is about to land.

    @property
    def check(self) -> str:
        return self.rule.check

    @property
    def is_serious(self) -> bool:
        return self.rule.action != "ignore"

    def lasting(self, confirm_s: float, settle_s: float = 0, *, is_urgent: bool = False) -> "Symptom":
        return self._replace(confirm_s=confirm_s, settle_s=settle_s, is_urgent=is_urgent)


def symptom(code: str, evidence: str, subject: str = "", gpu: Gpu | None = None) -> Symptom:
    return Symptom(RULES[code]._replace(code=code), evidence, subject, gpu)


def cannot_tell(check: str, evidence: str, subject: str = "") -> Symptom:
    """The check itself has failed. That raises an alert, and never drains."""
    return Symptom(RULES["inconclusive"]._replace(code="inconclusive", check=check), evidence, subject or check)


class ProbeResult(NamedTuple):
    """One run of one probe."""

    symptoms: Sequence[Symptom] = ()
    inventory: Mapping[str, int] = {}  # what it has counted, such as a GPU's NVLinks
    is_conclusive: bool = True  # If not, a fault that it does not mention may still be there.
    diagnostics: Mapping[str, str] = {}  # raw readings for the vendor, by file name


def as_json(value: object) -> str:
    """For a file of diagnostics."""
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def inconclusive(*symptoms: Symptom) -> ProbeResult:
    return ProbeResult(symptoms, is_conclusive=False)
