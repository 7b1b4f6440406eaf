"""Runs each probe when it is due, in a thread that nobody has to wait for. A probe that hangs is not started again."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slurm_power.agent.probes.symptoms import ProbeResult, cannot_tell, inconclusive
from slurm_power.errors import SlurmPowerError
from slurm_power.wire.messages import Inventory

log = logging.getLogger(__name__)


class ExpectedInventory(NamedTuple):
    """The most hardware that the watchdog has seen in this node. The manual calls it the node's baseline."""

    revision: str
    counts: Inventory


class Probe(NamedTuple):
    """A reading that may hang, and so is taken in a thread of its own."""

    name: str
    checks: tuple[str, ...]
    run: Callable[[Inventory], ProbeResult]  # It is given the expected counts.
    interval_s: float
    timeout_s: float
    when_hung: ProbeResult
    epilog_wait_s: float = 0  # With none, it does not run at the epilog.
    uses_inventory: bool = False
    only_when_idle: bool = False


class ProbeRun:
    def __init__(self, probe: Probe, expected: ExpectedInventory | None, now_s: float) -> None:
        self.probe = probe
        self.expected = expected
        self.began_s = now_s
        self.is_for_epilog = False
        self.result: ProbeResult | None = None
        self.thread = threading.Thread(target=self._run, name=probe.name, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        probe = self.probe
        try:
            self.result = probe.run(self.expected.counts if self.expected else {})
        except Exception as error:
            if not isinstance(error, SlurmPowerError | OSError):
                log.exception("the probe %s failed", probe.name)
            self.result = inconclusive(cannot_tell(probe.checks[0], f"{probe.name}: {error}"))

    def is_overdue(self, now_s: float) -> bool:
        return self.result is None and now_s - self.began_s > self.probe.timeout_s


@dataclass
class _Slot:
    run: ProbeRun | None = None  # until its result is collected
    due_s: float = -math.inf
    compared_with: ExpectedInventory | None = None  # in the last run


class ProbeRunner:
    """It has no lock of its own; the monitor's covers it."""

    def __init__(self) -> None:
        self.probes: Sequence[Probe] = ()
        self._slots: dict[str, _Slot] = {}

    def set_probes(self, probes: Sequence[Probe]) -> None:
        self.probes = probes
        # A run that hangs keeps its slot even if its probe is dropped, in case that comes back.
        self._slots = {name: _Slot(slot.run) for name, slot in self._slots.items() if slot.run}
        for probe in probes:
            self._slots.setdefault(probe.name, _Slot())

    def has_results(self) -> bool:
        runs = (self._slots[probe.name].run for probe in self.probes)
        return any(run and run.result for run in runs)

    def collect(self, now_s: float) -> Iterator[tuple[Probe, ProbeResult, bool]]:
        """Each new result, with whether an epilog asked for it. A run that is overdue gives `when_hung` each time."""
        for probe in self.probes:
            slot = self._slots[probe.name]
            if not (run := slot.run):
                continue
            if run.result:
                slot.run, slot.compared_with = None, run.expected
                if run.probe is probe:  # If not, it ran with settings that are gone.
                    yield probe, run.result, run.is_for_epilog
            elif run.is_overdue(now_s):
                yield probe, probe.when_hung, False

    def start_due(self, expected: ExpectedInventory | None, now_s: float, *, is_idle: bool) -> None:
        for probe in self.probes:
            slot = self._slots[probe.name]
            if now_s >= slot.due_s or (probe.uses_inventory and slot.compared_with != expected):
                self._start(probe, expected, now_s, is_idle)

    def start_for_epilog(self, expected: ExpectedInventory | None, now_s: float, *, is_idle: bool) -> list[ProbeRun]:
        """Return the runs that the epilog should wait for."""
        runs = []
        for probe in self.probes:
            if probe.epilog_wait_s and (run := self._start(probe, expected, now_s, is_idle)):
                run.is_for_epilog = True
                runs.append(run)
        return runs

    def _start(self, probe: Probe, expected: ExpectedInventory | None, now_s: float, is_idle: bool) -> ProbeRun | None:
        slot = self._slots[probe.name]
        if not slot.run and (is_idle or not probe.only_when_idle):
            slot.run, slot.due_s = ProbeRun(probe, expected, now_s), now_s + probe.interval_s
        return slot.run

    def read_hardware_again(self) -> None:
        for probe in self.probes:
            if probe.uses_inventory:
                self._slots[probe.name].due_s = -math.inf

    def has_compared_with(self, expected: ExpectedInventory, is_enforced: Callable[[str], bool]) -> bool:
        probes = (probe for probe in self.probes if probe.uses_inventory and any(map(is_enforced, probe.checks)))
        return all(self._slots[probe.name].compared_with == expected for probe in probes)
