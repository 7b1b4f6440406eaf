"""Predicts how long a job will run from running means of its user's finished jobs. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slurm_power.prioritizer.policies import Floats, Ints

# The newest job's share of a mean. Users change what they run, so about the last few count.
_NEWEST_WEIGHT = 0.25
_MIN_SHARE = 0.01  # of the time limit


class JobKind(NamedTuple):
    """One user's jobs that are expected to run about equally long."""

    limit_s: int
    user: int
    gpus: int
    stem: str | None  # the letters of the job's name, or None for any name

    @property
    def wider(self) -> "JobKind":
        """The same with any name."""
        return JobKind(self.limit_s, self.user, self.gpus, None)


class Predictor:
    """Each mean starts from the wider kind's, and that from the time limit, so one early failure changes little."""

    def __init__(self, means_s: Iterable[tuple[JobKind, float]] = ()) -> None:
        self._numbers: dict[JobKind, int] = {}
        self._kinds: list[JobKind] = []
        self._mean_s = np.empty(0)
        self._wider = np.empty(0, np.int64)
        self._learned: dict[int, None] = {}  # the latest last
        for kind, mean_s in means_s:
            number = self.number(kind)
            self._mean_s[number], self._learned[number] = mean_s, None

    def __len__(self) -> int:
        return len(self._kinds)

    def means_s(self) -> list[tuple[JobKind, float]]:
        """All that it has learned, the latest last."""
        return [(self._kinds[number], self._mean_s.item(number)) for number in self._learned]

    def number(self, kind: JobKind) -> int:
        """The kind's index in the arrays, which the other methods take in its place."""
        if (number := self._numbers.get(kind)) is None:
            wider = None if kind.stem is None else self.number(kind.wider)
            number = self._numbers[kind] = len(self._kinds)
            self._kinds.append(kind)
            if number == len(self._mean_s):
                self._mean_s = np.resize(self._mean_s, 2 * number + 64)
                self._wider = np.resize(self._wider, 2 * number + 64)
            if wider is None:
                self._mean_s[number], self._wider[number] = kind.limit_s, number
            else:
                self._mean_s[number], self._wider[number] = np.nan, wider
        return number

    def learn(self, number: int, run_s: float) -> None:
        """A job lowers a mean by no more than it ran, so trivial jobs cannot pass a long one off as short."""
        wider = self._wider.item(number)
        for known in (number, wider):
            mean_s = self._mean_s.item(known if known in self._learned else wider)
            self._mean_s[known] = mean_s + max(_NEWEST_WEIGHT * (run_s - mean_s), -run_s)
            self._learned.pop(known, None)
            self._learned[known] = None

    def run_s(self, numbers: Ints, limit_s: Floats) -> Floats:
        own_s = self._mean_s[numbers]
        mean_s = np.where(np.isnan(own_s), self._mean_s[self._wider[numbers]], own_s)
        return np.maximum(np.minimum(mean_s, limit_s), np.maximum(_MIN_SHARE * limit_s, 1))

    def left_s(self, numbers: Ints, limit_s: Floats, ran_s: Floats) -> Floats:
        """A job that is past half of its prediction is given as long again as it has run, within its limit."""
        left_s = np.maximum(self.run_s(numbers, limit_s) - ran_s, ran_s)
        return np.maximum(np.minimum(left_s, limit_s - ran_s), 0)

    def basis(self, number: int) -> str:
        """What a prediction rests on, for users."""
        if number in self._learned:
            return "similar jobs"
        return "the user's jobs" if self._wider.item(number) in self._learned else "time limit"
