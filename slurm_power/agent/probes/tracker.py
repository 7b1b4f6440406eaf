"""From symptoms to standing faults: when one begins, when it is told again, and when it is over. No I/O."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from slurm_power.agent.caps.node import View
from slurm_power.agent.findings import finding_of
from slurm_power.agent.probes.symptoms import Outcome, Symptom
from slurm_power.wire.messages import Finding

REPEAT_S = 300.0
ALERT_REPEAT_S = 6 * 3600.0

_Key = tuple[str, str, str]  # the probe, the code and the place


@dataclass
class _Fault:
    symptom: Symptom
    since_s: float
    is_confirmed: bool = False
    gone_since_s: float | None = None
    due_s: float = -math.inf
    key: str = ""  # its findings'
    jobs: set[tuple[int, int]] = field(default_factory=set)


class Tracker:
    def __init__(self, node: str) -> None:
        self._node = node
        self._faults: dict[_Key, _Fault] = {}
        self._repeat_by_s = -math.inf
        self._alerted_s: dict[_Key, float] = {}  # It outlasts the symptom, so that one that comes and goes is quiet.

    @property
    def is_empty(self) -> bool:
        return not self._faults

    def take(self, probe: str, outcome: Outcome, now_s: float, *, at_epilog: bool = False) -> None:
        seen = {(probe, s.verdict.code, s.place or (s.gpu and s.gpu.pci) or ""): s for s in outcome.symptoms}
        for key, symptom in seen.items():
            fault = self._faults.setdefault(key, _Fault(symptom, now_s))
            if symptom.verdict != fault.symptom.verdict:
                fault.due_s = -math.inf
            fault.symptom, fault.gone_since_s = symptom, None
            fault.is_confirmed |= now_s - fault.since_s >= symptom.confirm_s or (at_epilog and symptom.is_urgent)
        for key, fault in list(self._faults.items()):
            if key[0] != probe or key in seen or (fault.symptom.is_serious and not outcome.is_conclusive):
                continue
            if fault.gone_since_s is None:
                fault.gone_since_s = now_s
            if not fault.is_confirmed or now_s - fault.gone_since_s >= fault.symptom.settle_s:
                del self._faults[key]

    def keep_only(self, probes: Collection[str], checks_off: Collection[str]) -> None:
        self._faults = {k: f for k, f in self._faults.items() if k[0] in probes and f.symptom.check not in checks_off}

    def repeat_by(self, due_s: float) -> None:
        """The faults that are first found before then, too."""
        self._repeat_by_s = due_s
        for fault in self._faults.values():
            fault.due_s = min(fault.due_s, due_s)

    def findings(self, view: View, now: float, now_s: float) -> Iterator[tuple[Finding, bool]]:
        """Those that are due, each with whether it is the first of its fault."""
        for key, fault in self._faults.items():
            symptom = fault.symptom
            if not fault.is_confirmed:
                continue
            if not symptom.is_serious:
                fault.key = ""
                if now_s - self._alerted_s.get(key, -math.inf) >= ALERT_REPEAT_S:
                    self._alerted_s[key] = now_s
                    yield self._finding(symptom, view, now), True
                continue
            gpu = None if symptom.verdict.is_node_wide else symptom.gpu
            jobs = {(c.usage.job_id, c.usage.attempt) for c in view.claims if not gpu or gpu.uuid in c.usage.gpus}
            is_due, fault.jobs = now_s >= fault.due_s or bool(jobs - fault.jobs), jobs
            if is_due:
                finding, is_first = self._finding(symptom, view, now), not fault.key
                fault.due_s = self._repeat_by_s if now_s < self._repeat_by_s else now_s + REPEAT_S
                fault.key = finding.key
                yield finding, is_first

    def _finding(self, symptom: Symptom, view: View, now: float) -> Finding:
        finding = finding_of(self._node, symptom.verdict, symptom.gpu, symptom.evidence, view, now)
        return replace(finding, check=symptom.check, subject=symptom.place, is_standing=symptom.is_serious)

    def keys(self, counts: Callable[[str], bool]) -> tuple[str, ...]:
        """Of the serious faults that have been told, in the checks that count."""
        return tuple(sorted({f.key for f in self._faults.values() if f.key and counts(f.symptom.check)}))

    def is_in_doubt(self, counts: Callable[[str], bool]) -> bool:
        faults = self._faults.values()
        return any(not f.is_confirmed and f.symptom.is_serious and counts(f.symptom.check) for f in faults)
