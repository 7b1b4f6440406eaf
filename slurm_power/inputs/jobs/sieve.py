"""Which rows of a batch are finished GPU jobs. The rules are the same for every layout."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slurm_power.inputs.jobs.batch import Batch, Mask, Measure, where
from slurm_power.inputs.jobs.tally import Tally
from slurm_power.inputs.jobs.trace import Floats

YEAR_S = 365 * 86_400
MAX_RUN_S = 5 * YEAR_S
MAX_GPUS = 10_000_000
NO_GPU = "used no GPU"
_MAX_INSTANT_S = 133 * YEAR_S
_TIME_STEP = "write seconds, or a date like 2026-03-01 08:00:05, and put any other unit in the heading, as in submit_ms"
_DURATION_STEP = "write it like 5400, 90m or 1:30:00, from 0 to 5 years"
_COUNT_STEP = f"write a whole number from 0 to {MAX_GPUS:,}"


class _Rule(NamedTuple):
    noun: str
    most: float
    step: str


_RULES: dict[Measure, _Rule] = {
    "submit": _Rule("submit time", _MAX_INSTANT_S, _TIME_STEP),
    "eligible": _Rule("eligible time", _MAX_INSTANT_S, _TIME_STEP),
    "start": _Rule("start time", _MAX_INSTANT_S, _TIME_STEP),
    "end": _Rule("end time", _MAX_INSTANT_S, _TIME_STEP),
    "run": _Rule("duration", MAX_RUN_S, _DURATION_STEP),
    "limit": _Rule("time limit", np.inf, _DURATION_STEP + ", or leave it empty"),
    "gpus": _Rule("GPU count", MAX_GPUS, _COUNT_STEP),
    "nodes": _Rule("node count", MAX_GPUS, _COUNT_STEP + ", or leave it empty"),
}


class Sieve:
    """Narrows `kept`, and counts each row under the first reason that applies to it."""

    def __init__(self, batch: Batch, kept: Mask, tally: Tally) -> None:
        self.kept = kept
        self._batch = batch
        self._tally = tally
        # Even a pending job has a submit time, so a row without one is no job at all.
        self._check("submit", is_needed=True)
        self._skip("never started", batch.unstarted)
        self._skip("had not ended", batch.unfinished)
        self._check("gpus", is_needed=True)
        # A part of a heterogeneous job is judged when the parts are joined.
        is_part = where(batch.labels["het"], bool) if "het" in batch.labels else np.False_
        self._skip(NO_GPU, (batch.values("gpus") == 0) & ~is_part)
        self.run_s = self._run_s()
        for measure in ("eligible", "limit", "nodes"):
            self._check(measure, is_needed=False)

    def _run_s(self) -> Floats:
        if "run" in self._batch.numbers:
            self._check("run", is_needed=True)
            return self._batch.values("run")
        self._check("start", is_needed=True)
        self._check("end", is_needed=True)
        start, end = self._batch.numbers["start"], self._batch.numbers["end"]
        run_s = np.where(self.kept, end.values, 0) - np.where(self.kept, start.values, 0)
        for reason, is_wrong in (("end before they start", run_s < 0), ("last over 5 years", run_s > MAX_RUN_S)):
            self._skip(reason, is_wrong, lambda row: f"{start.shown(row)}, {end.shown(row)}", "check both times")
        return run_s

    def _check(self, measure: Measure, *, is_needed: bool) -> None:
        if measure not in self._batch.numbers:
            return
        numbers, rule = self._batch.numbers[measure], _RULES[measure]
        is_wrong = (numbers.values < 0) | (numbers.values > rule.most)
        if measure in ("gpus", "nodes"):
            is_wrong |= np.floor(numbers.values) < numbers.values
        self._skip(f"have an unusable {rule.noun}", is_wrong, numbers.shown, rule.step)
        if is_needed:
            self._skip(f"have no {rule.noun}", np.isnan(numbers.values), numbers.shown, rule.step)

    def _skip(
        self, reason: str, mask: Mask, shown: Callable[[int], str] | None = None, step: str | None = None
    ) -> None:
        rows = np.flatnonzero(mask & self.kept)
        if len(rows):
            first = int(rows[0])
            self._tally.add(reason, len(rows), int(self._batch.places[first]), shown(first) if shown else "", step)
            self.kept = self.kept & ~mask
