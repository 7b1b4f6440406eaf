"""Where a fault becomes a Finding for the watchdog, and the only place on a node that holds back repeats.

A fault arrives in one of two ways, and both end in `_finding`:

- A kernel log line is an event. `LoggedFaults` reports it at once, and only counts its repeats.
- A probe's symptom is a state. `ProbedFaults` reports it once it has lasted, and lists it in heartbeats until it ends.

`Monitor.update` calls both, and posts what they return.
"""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.health.kernel_log import LogLine
from slurm_power.agent.probes.symptoms import ProbeResult, Symptom
from slurm_power.faults.log_parser import MAX_EVIDENCE_CHARS, LogParser
from slurm_power.faults.nvidia import RESET_REQUIRED
from slurm_power.faults.rules import ACTIONS, Actions, LogMatch, Rule, rule_for
from slurm_power.gpu.records import Gpu
from slurm_power.history.records import Usage
from slurm_power.wire.messages import MAX_FINDING_AGE_S, Finding, crash_lead_s

# A storm is over after this long without a line. Briefly for a serious one, since the node may be resumed at once.
_QUIET_S = {"ignore": 60.0, "drain": 1.0, "requeue": 1.0}
_UPDATE_COUNT_S = 60.0
_AFTERMATH_S = 600.0  # For this long after a GPU's fault, a call for a reset that names no GPU means that one.
_REPEAT_FAULT_S = 300.0
_REPEAT_ALERT_S = 6 * 3600.0


class DueFinding(NamedTuple):
    finding: Finding
    is_first: bool  # of its fault; the later ones are reminders, or new counts


def _finding(node: str, rule: Rule, gpu: Gpu | None, evidence: str, view: NodeSnapshot, now: float) -> Finding:
    rule = rule._replace(is_node_wide=rule.is_node_wide or gpu is None)  # If the GPU is unknown, any job may be on it.
    return Finding(
        **rule._asdict(),
        node=node,
        time=now,
        evidence=evidence[:MAX_EVIDENCE_CHARS],
        gpu_index=gpu.index if gpu else None,
        gpu_uuid=gpu.uuid if gpu else None,
        gpu_serial=gpu.serial if gpu else None,
        pci=gpu.pci if gpu else None,
        attempts={c.usage.job_id: c.usage.attempt for c in view.claims if gpu and gpu.uuid in c.usage.gpus},
        node_attempts={c.usage.job_id: c.usage.attempt for c in view.claims if c.usage.gpus},
    )


def _runs_on(view: NodeSnapshot, gpu: Gpu | None) -> set[tuple[int, int]]:
    """The id and restart count of each job on that GPU, or with None on the node."""
    return {(c.usage.job_id, c.usage.attempt) for c in view.claims if not gpu or gpu.uuid in c.usage.gpus}


@dataclass
class _Storm:
    """One fault can log the same line 800,000 times. Its finding goes out at once, and later again with the count."""

    finding: Finding
    runs: set[tuple[int, int]]
    count: int
    sent_at: float
    seen_at: float


class LoggedFaults:
    def __init__(self, node: str) -> None:
        self._node = node
        self._parser = LogParser()
        self._storms: dict[tuple[object, ...], _Storm] = {}
        self._last_broken: tuple[str | None, float] = None, -math.inf  # a GPU's address, and when

    def findings(self, lines: Iterable[LogLine], view: NodeSnapshot, now: float, actions: Actions) -> list[DueFinding]:
        """The new counts of earlier findings, under their old ids, and then the new findings, the worst first."""
        updates = [DueFinding(finding, is_first=False) for finding in self._count_updates(now)]
        new: list[Finding] = []
        for is_old, group in groupby(lines, lambda line: line.age_s > MAX_FINDING_AGE_S):
            parsed = self._parse(list(group), view, now, actions)
            new += [finding for finding in parsed if self._starts_storm(finding, is_old, view, now)]
        new.sort(key=lambda finding: (ACTIONS.index(finding.action), finding.is_node_wide), reverse=True)
        return updates + [DueFinding(finding, is_first=True) for finding in new]

    def _count_updates(self, now: float) -> Iterator[Finding]:
        for key, storm in list(self._storms.items()):
            is_over = not 0 <= now - storm.seen_at < _QUIET_S[storm.finding.action]
            if storm.count > storm.finding.count and (is_over or now - storm.sent_at >= _UPDATE_COUNT_S):
                storm.finding, storm.sent_at = replace(storm.finding, count=storm.count), now
                yield storm.finding
            if is_over:
                del self._storms[key]

    def _parse(self, lines: list[LogLine], view: NodeSnapshot, now: float, actions: Actions) -> Iterator[Finding]:
        matches = self._parser.scan(line.text for line in lines).matches
        # A call for a reset comes last, since it may be put down to the GPU of another line.
        for match in sorted(matches, key=lambda match: match.code == RESET_REQUIRED):
            if match.is_detail:
                continue
            matched, rule = matches[match], rule_for(match, actions)
            age_s = lines[matched.last_line - 1].age_s
            pci = self._address_of(match, rule, view, now - age_s)
            gpu = next((gpu for gpu in view.known_gpus if gpu.pci == (pci or "").partition(".")[0]), None)
            finding = _finding(self._node, rule, gpu, matched.evidence, view, now)
            finding = replace(finding, pci=pci, count=matched.count)
            yield _backdated(finding, view, age_s) if age_s else finding

    def _address_of(self, match: LogMatch, rule: Rule, view: NodeSnapshot, at: float) -> str | None:
        """The driver seldom says which GPU needs its reset. Where a GPU is known to be broken, it is that one."""
        pci = match.pci
        if match.code == RESET_REQUIRED and not pci:
            broken = [gpu.pci for gpu in view.gpus if gpu.recovery_action or len(view.known_gpus) == 1]
            last_pci, last_at = self._last_broken
            pci = last_pci if at - last_at < _AFTERMATH_S else next(iter(broken), None)
        if pci and match.code.startswith(("xid", "gpu")) and rule.action != "ignore":
            self._last_broken = pci, at
        return pci

    def _starts_storm(self, finding: Finding, is_old: bool, view: NodeSnapshot, now: float) -> bool:
        """If it does not, it is added to its storm's count. A job that lands on the fault starts a new storm."""
        hits_all = finding.is_node_wide and finding.action == "requeue"
        runs = _runs_on(view, None) if hits_all else set(finding.attempts.items())
        key = (finding.code, finding.meaning, finding.action, finding.pci, is_old)
        storm = self._storms.get(key)
        if storm and runs <= storm.runs:
            storm.finding = replace(storm.finding, time=finding.time)
            storm.count += finding.count
            storm.seen_at = now
            return False
        self._storms[key] = _Storm(finding, runs, finding.count, sent_at=now, seen_at=now)
        return True


def _backdated(finding: Finding, view: NodeSnapshot, age_s: float) -> Finding:
    """For a line that was logged while no agent was reading. It blames no job that has started since."""
    is_still_gone = view.gpus and all(gpu.is_lost or gpu.pci != finding.pci for gpu in view.gpus)
    if age_s > MAX_FINDING_AGE_S and finding.code == "xid79" and is_still_gone and finding.action != "ignore":
        return replace(finding, action="drain")  # Jobs that have run on since then may finish.
    logged_at = finding.time - age_s
    later = {claim.usage.job_id for claim in view.claims if claim.usage.started_at > logged_at}
    attempts = {job_id: attempt for job_id, attempt in finding.attempts.items() if job_id not in later}
    node_attempts = {job_id: attempt for job_id, attempt in finding.node_attempts.items() if job_id not in later}
    return replace(finding, time=logged_at, unread_s=age_s, attempts=attempts, node_attempts=node_attempts)


_FaultKey = tuple[str, str, str]  # the probe, the code, and the device or path


@dataclass
class _OpenFault:
    probe: str
    symptom: Symptom  # the latest
    since_s: float
    is_confirmed: bool = False
    gone_since_s: float | None = None
    due_s: float = -math.inf  # when its finding is sent again
    finding_key: str = ""  # empty until a serious finding has been sent
    runs: set[tuple[int, int]] = field(default_factory=set)


def _subject(symptom: Symptom) -> str:
    """A GPU needs one only if its PCI address is unknown."""
    if not symptom.subject and symptom.gpu and not symptom.gpu.pci:
        return f"gpu{symptom.gpu.index}"
    return symptom.subject


class ProbedFaults:
    def __init__(self, node: str) -> None:
        self._node = node
        self._faults: dict[_FaultKey, _OpenFault] = {}
        self._repeat_by_s = -math.inf
        self._alerted_s: dict[_FaultKey, float] = {}  # It outlasts the symptom, so one that comes and goes is quiet.

    def update(self, probe: str, result: ProbeResult, now_s: float, *, at_epilog: bool = False) -> None:
        """Open or confirm a fault for each symptom, and close the probe's faults that have been gone long enough."""
        seen = {}
        for symptom in result.symptoms:
            where = _subject(symptom) or (symptom.gpu and symptom.gpu.pci) or ""
            seen[probe, symptom.rule.code, where] = symptom
        for key, symptom in seen.items():
            fault = self._faults.setdefault(key, _OpenFault(probe, symptom, now_s))
            if symptom.rule != fault.symptom.rule:
                fault.due_s = -math.inf
            fault.symptom, fault.gone_since_s = symptom, None
            fault.is_confirmed |= now_s - fault.since_s >= symptom.confirm_s or (at_epilog and symptom.is_urgent)
        for key, fault in list(self._faults.items()):
            if fault.probe != probe or key in seen or (fault.symptom.is_serious and not result.is_conclusive):
                continue
            if fault.gone_since_s is None:
                fault.gone_since_s = now_s
            if not fault.is_confirmed or now_s - fault.gone_since_s >= fault.symptom.settle_s:
                del self._faults[key]

    def reconfigure(self, probes: Collection[str], checks_off: Collection[str], repeat_by_s: float) -> None:
        """Drop the faults of checks that have gone. Send the others again by then, even those first found meanwhile."""
        faults = self._faults.items()
        self._faults = {key: f for key, f in faults if f.probe in probes and f.symptom.check not in checks_off}
        self._repeat_by_s = repeat_by_s
        for fault in self._faults.values():
            fault.due_s = min(fault.due_s, repeat_by_s)

    def findings(self, view: NodeSnapshot, now: float, now_s: float) -> Iterator[DueFinding]:
        """A serious fault is due at first, when its rule changes, when a job lands on it, and every few minutes."""
        for key, fault in self._faults.items():
            symptom = fault.symptom
            if not fault.is_confirmed:
                continue
            if not symptom.is_serious:
                fault.finding_key = ""
                if now_s - self._alerted_s.get(key, -math.inf) >= _REPEAT_ALERT_S:
                    self._alerted_s[key] = now_s
                    yield DueFinding(self._from_symptom(symptom, view, now), is_first=True)
                continue
            runs = _runs_on(view, None if symptom.rule.is_node_wide else symptom.gpu)
            is_due = now_s >= fault.due_s or not runs <= fault.runs
            fault.runs = runs
            if is_due:
                due = DueFinding(self._from_symptom(symptom, view, now), is_first=not fault.finding_key)
                fault.due_s = self._repeat_by_s if now_s < self._repeat_by_s else now_s + _REPEAT_FAULT_S
                fault.finding_key = due.finding.key
                yield due

    def _from_symptom(self, symptom: Symptom, view: NodeSnapshot, now: float) -> Finding:
        finding = _finding(self._node, symptom.rule, symptom.gpu, symptom.evidence, view, now)
        return replace(finding, subject=_subject(symptom), is_persistent=symptom.is_serious)

    def open_keys(self, is_enforced: Callable[[str], bool]) -> tuple[str, ...]:
        """The keys of the serious findings that have been sent and still hold, in enforced checks."""
        faults = self._faults.values()
        return tuple(sorted({f.finding_key for f in faults if f.finding_key and is_enforced(f.symptom.check)}))

    def unconfirmed_checks(self) -> set[str]:
        """The checks that have a serious symptom which has yet to last long enough."""
        return {f.symptom.check for f in self._faults.values() if f.symptom.is_serious and not f.is_confirmed}


class EndedScripts:
    """Notices the batch scripts that have ended, of jobs that still hold their GPUs: slurmstepd removes their files.

    While slurmctld does not answer, such a job shows as running, so it would pass for the victim of a later fault.
    """

    def __init__(self) -> None:
        self._ended_s: dict[tuple[int, int], float] = {}  # by raw id and restart count; infinite while it runs

    def update(self, spool: Path, runs: Iterable[Usage], now_s: float) -> None:
        """A script that was never seen runs on another node, or has yet to begin."""
        known, self._ended_s = self._ended_s, {}
        for usage in runs:
            run = usage.job_id, usage.attempt
            if os.access(spool / f"job{usage.job_id:05}" / "slurm_script", os.F_OK):
                self._ended_s[run] = math.inf
            elif run in known:
                self._ended_s[run] = min(known[run], now_s)

    def before(self, fault_s: float, *, is_probed: bool) -> tuple[int, ...]:
        """The raw ids of the jobs that this fault came too late to end."""
        lead_s = crash_lead_s(is_probed=is_probed)
        ended = [run for run, at_s in self._ended_s.items() if at_s < fault_s - lead_s]
        self._ended_s |= dict.fromkeys(ended, -math.inf)  # A probe may yet report the fault that was just logged.
        return tuple(sorted(job_id for job_id, _ in ended))

    def ended_runs(self) -> tuple[tuple[int, int], ...]:
        return tuple(sorted(run for run, at_s in self._ended_s.items() if at_s < math.inf))
