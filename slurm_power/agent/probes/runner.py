"""Runs each probe when it is due, in a thread that nobody has to wait for. A probe that hangs is not started again."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from slurm_power.agent.health.heartbeat import Baseline
from slurm_power.agent.probes.symptoms import Outcome, Probe, doubt, inconclusive
from slurm_power.errors import SlurmPowerError

log = logging.getLogger(__name__)


class Run:
    def __init__(self, probe: Probe, baseline: Baseline | None, now_s: float) -> None:
        self.probe = probe
        self.baseline = baseline
        self.began_s = now_s
        self.is_for_epilog = False
        self.outcome: Outcome | None = None
        self.thread = threading.Thread(target=self._run, name=probe.name, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        probe = self.probe
        try:
            self.outcome = probe.run(self.baseline.shape if self.baseline else {})
        except Exception as error:
            if not isinstance(error, SlurmPowerError | OSError):
                log.exception("the probe %s failed", probe.name)
            self.outcome = inconclusive(doubt(probe.checks[0], f"{probe.name}: {error}"))

    def is_overdue(self, now_s: float) -> bool:
        return self.outcome is None and now_s - self.began_s > self.probe.timeout_s


@dataclass
class _Slot:
    run: Run | None = None
    due_s: float = -math.inf
    judged_by: Baseline | None = None


class Runner:
    """Callers take turns: it has no lock of its own."""

    def __init__(self) -> None:
        self.probes: Sequence[Probe] = ()
        self._slots: dict[str, _Slot] = {}

    def plan(self, probes: Sequence[Probe]) -> None:
        self.probes = probes
        # A run that hangs keeps its slot even if its probe is dropped, in case that comes back.
        self._slots = {name: _Slot(slot.run) for name, slot in self._slots.items() if slot.run}
        for probe in probes:
            self._slots.setdefault(probe.name, _Slot())

    def has_news(self) -> bool:
        runs = (self._slots[probe.name].run for probe in self.probes)
        return any(run and run.outcome for run in runs)

    def collect(self, now_s: float) -> Iterator[tuple[Probe, Outcome, bool]]:
        """Each outcome, with whether an epilog asked for it. A run that is overdue has one each time."""
        for probe in self.probes:
            slot = self._slots[probe.name]
            if not (run := slot.run):
                continue
            if run.outcome:
                slot.run, slot.judged_by = None, run.baseline
                if run.probe is probe:  # If not, it ran with settings that are gone.
                    yield probe, run.outcome, run.is_for_epilog
            elif run.is_overdue(now_s):
                yield probe, probe.when_hung, False

    def start_due(self, baseline: Baseline | None, now_s: float, *, is_idle: bool) -> None:
        for probe in self.probes:
            slot = self._slots[probe.name]
            if now_s >= slot.due_s or (probe.uses_baseline and slot.judged_by != baseline):
                self._start(probe, baseline, now_s, is_idle)

    def start_quick(self, baseline: Baseline | None, now_s: float, *, is_idle: bool) -> list[Run]:
        """Return the runs that an epilog should wait for."""
        started = (self._start(probe, baseline, now_s, is_idle) for probe in self.probes if probe.epilog_wait_s)
        runs = [run for run in started if run]
        for run in runs:
            run.is_for_epilog = True
        return runs

    def _start(self, probe: Probe, baseline: Baseline | None, now_s: float, is_idle: bool) -> Run | None:
        slot = self._slots[probe.name]
        if not slot.run and (is_idle or not probe.only_when_idle):
            slot.run, slot.due_s = Run(probe, baseline, now_s), now_s + probe.interval_s
        return slot.run

    def hurry(self) -> None:
        """Have the hardware read again now."""
        for probe in self.probes:
            if probe.uses_baseline:
                self._slots[probe.name].due_s = -math.inf

    def has_used(self, baseline: Baseline, counts: Callable[[str], bool]) -> bool:
        probes = (probe for probe in self.probes if probe.uses_baseline and any(map(counts, probe.checks)))
        return all(self._slots[probe.name].judged_by == baseline for probe in probes)
