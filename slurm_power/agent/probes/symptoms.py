"""What a probe reports."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from slurm_power.agent.probes.codes import INCONCLUSIVE, RULES
from slurm_power.faults.verdict import Verdict
from slurm_power.gpu.records import Gpu
from slurm_power.wire.messages import Inventory

_CHECKS = {code: check for check, rules in RULES.items() for code in rules}


class Symptom(NamedTuple):
    """Something that is wrong in one reading."""

    check: str
    verdict: Verdict
    evidence: str
    subject: str = ""
    gpu: Gpu | None = None
    confirm_s: float = 0  # It is a fault once it has been in every reading for this long,
    settle_s: float = 0  # and until it has been in none for this long.
    is_urgent: bool = False  # An epilog takes one reading for proof, since the next job is about to land.

    @property
    def place(self) -> str:
        """The subject, which for a GPU is needed only if its address is unknown."""
        return self.subject or (f"gpu{self.gpu.index}" if self.gpu and not self.gpu.pci else "")

    @property
    def is_serious(self) -> bool:
        return self.verdict.action != "ignore"

    def lasting(self, confirm_s: float, settle_s: float = 0, *, is_urgent: bool = False) -> "Symptom":
        return self._replace(confirm_s=confirm_s, settle_s=settle_s, is_urgent=is_urgent)


def symptom(code: str, evidence: str, subject: str = "", gpu: Gpu | None = None) -> Symptom:
    check = _CHECKS[code]
    return Symptom(check, Verdict(code, *RULES[check][code]), evidence, subject, gpu)


def doubt(check: str, evidence: str, subject: str = "") -> Symptom:
    return Symptom(check, Verdict("inconclusive", *INCONCLUSIVE), evidence, subject or check)


class Outcome(NamedTuple):
    """One run of one probe."""

    symptoms: Sequence[Symptom] = ()
    shape: Mapping[str, int] = {}
    is_conclusive: bool = True  # If not, what it does not mention may still be there.
    notes: Mapping[str, str] = {}  # for the dossier, by file name


def inconclusive(*symptoms: Symptom) -> Outcome:
    return Outcome(symptoms, is_conclusive=False)


class Probe(NamedTuple):
    """A reading that may hang, and so is taken in a thread of its own."""

    name: str
    checks: tuple[str, ...]
    run: Callable[[Inventory], Outcome]  # It is given the baseline.
    interval_s: float
    timeout_s: float
    when_hung: Outcome
    epilog_wait_s: float = 0  # With none, it does not run at the epilog.
    uses_baseline: bool = False
    only_when_idle: bool = False
