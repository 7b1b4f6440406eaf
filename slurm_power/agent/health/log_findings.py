"""Turns kernel log lines into findings, each said once. No I/O."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from slurm_power.agent.caps.node import View
from slurm_power.agent.findings import finding_of
from slurm_power.agent.health.kernel_log import Line
from slurm_power.faults.log_parser import Classifier, Sighting
from slurm_power.faults.nvidia import RESET_REQUIRED
from slurm_power.faults.rules import ACTIONS
from slurm_power.faults.verdict import Actions, Sign, Verdict, judge
from slurm_power.wire.messages import MAX_FINDING_AGE_S, Finding

# A storm is over after this long without a line. Briefly for a serious one, since the node may be resumed at once.
_QUIET_S = {"ignore": 60.0, "drain": 1.0, "requeue": 1.0}
_UPDATE_S = 60.0
_AFTERMATH_S = 600.0


@dataclass
class _Storm:
    """One fault can log the same line 800,000 times. Its finding goes out at once, and later again with the count."""

    finding: Finding
    jobs: set[tuple[int, int]]
    count: int
    told_at: float
    seen_at: float

    def is_over(self, now: float) -> bool:
        return not 0 <= now - self.seen_at < _QUIET_S[self.finding.action]

    def update(self, now: float) -> Iterator[Finding]:
        if self.count > self.finding.count and (self.is_over(now) or now - self.told_at >= _UPDATE_S):
            self.finding, self.told_at = replace(self.finding, count=self.count), now
            yield self.finding


class LogFindings:
    def __init__(self, node: str) -> None:
        self._node = node
        self._classifier = Classifier()
        self._storms: dict[tuple[object, ...], _Storm] = {}
        self._last_broken: tuple[str | None, float] = None, -math.inf  # a GPU's address, and when

    @property
    def has_storms(self) -> bool:
        return bool(self._storms)

    def from_log(
        self, lines: Iterable[Line], view: View, now: float, actions: Actions | None = None
    ) -> Iterator[Finding]:
        """The worst first. A finding that comes again with the same id only brings its count up to date."""
        for key, storm in list(self._storms.items()):
            yield from storm.update(now)
            if storm.is_over(now):
                del self._storms[key]
        new = []
        for is_history, group in groupby(lines, lambda line: line.age_s > MAX_FINDING_AGE_S):
            batch = list(group)
            sightings = self._classifier.scan(line.text for line in batch).sightings
            for sign, sighting in sorted(sightings.items(), key=lambda item: item[0].code == RESET_REQUIRED):
                if not sign.is_detail:
                    age_s, verdict = batch[sighting.last_line - 1].age_s, judge(sign, actions or {})
                    placed = self._placed(sign, verdict, view, now - age_s)
                    finding = self._logged(placed, sighting, verdict, view, now, age_s)
                    new += self._unless_told(finding, is_history, view, now)
        yield from sorted(new, key=lambda finding: (ACTIONS.index(finding.action), finding.is_node_wide), reverse=True)

    def _placed(self, sign: Sign, verdict: Verdict, view: View, at: float) -> Sign:
        """The driver seldom says which GPU needs its reset. Where a GPU is known to be broken, it is that one."""
        if sign.code == RESET_REQUIRED and not sign.pci:
            broken = [gpu.pci for gpu in view.gpus if gpu.recovery_action or len(view.inventory) == 1]
            last_pci, last_at = self._last_broken
            sign = sign._replace(pci=last_pci if at - last_at < _AFTERMATH_S else next(iter(broken), None))
        if sign.pci and sign.code.startswith(("xid", "gpu")) and verdict.action != "ignore":
            self._last_broken = sign.pci, at
        return sign

    def _logged(
        self, sign: Sign, sighting: Sighting, verdict: Verdict, view: View, now: float, age_s: float
    ) -> Finding:
        gpu = next((gpu for gpu in view.inventory if gpu.pci == (sign.pci or "").partition(".")[0]), None)
        finding = finding_of(self._node, verdict, gpu, sighting.evidence, view, now)
        finding = replace(finding, pci=sign.pci, count=sighting.count)
        if not age_s:
            return finding
        is_still_gone = sign.code == "xid79" and view.gpus and all(g.is_lost or g.pci != sign.pci for g in view.gpus)
        if age_s > MAX_FINDING_AGE_S and is_still_gone and finding.action != "ignore":
            return replace(finding, action="drain")  # Jobs that have run on since then may finish.
        later = {claim.usage.job_id for claim in view.claims if claim.usage.started_at > now - age_s}
        attempts = {job_id: attempt for job_id, attempt in finding.attempts.items() if job_id not in later}
        node_attempts = {job_id: attempt for job_id, attempt in finding.node_attempts.items() if job_id not in later}
        return replace(finding, time=now - age_s, unread_s=age_s, attempts=attempts, node_attempts=node_attempts)

    def _unless_told(self, finding: Finding, is_history: bool, view: View, now: float) -> list[Finding]:
        """A job that lands on the fault while its storm lasts makes it news again."""
        hits_all = finding.is_node_wide and finding.action == "requeue"
        jobs = {(c.usage.job_id, c.usage.attempt) for c in view.claims} if hits_all else set(finding.attempts.items())
        key = (finding.code, finding.meaning, finding.action, finding.pci, is_history)
        storm = self._storms.get(key)
        if storm and jobs <= storm.jobs:
            storm.finding = replace(storm.finding, time=finding.time)
            storm.count += finding.count
            storm.seen_at = now
            return []
        self._storms[key] = _Storm(finding, jobs, finding.count, told_at=now, seen_at=now)
        return [finding]
