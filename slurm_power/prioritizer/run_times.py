"""What the prioritizer has learned of run times, kept across restarts."""

import math
import time
from collections.abc import Iterable

from msgspec import Struct

from slurm_power.config.schema import Paths
from slurm_power.files import StateFile
from slurm_power.prioritizer.predict import Kind, Predictor
from slurm_power.prioritizer.ranking import kind_of
from slurm_power.slurm.records import JobRequest

# Users choose their jobs' names, and so the number of kinds.
MAX_KINDS = 20_000
_SAVE_EVERY_S = 60.0


class _SavedRunTimes(Struct):
    means_s: list[tuple[Kind, float]] = []
    counted: list[int] = []  # the ended jobs that Slurm still showed


def _with_wider_means(means_s: list[tuple[Kind, float]]) -> list[tuple[Kind, float]]:
    """The last release kept one mean for a user's GPU jobs of all sizes, as if each had one GPU."""
    known_s: dict[Kind, float] = dict(means_s)
    for kind, _ in means_s:
        if (for_all_sizes := kind.wider._replace(gpus=min(kind.gpus, 1))) in known_s:
            known_s.setdefault(kind.wider, known_s[for_all_sizes])
    return list(known_s.items())


class RunTimes:
    """Feeds the predictor, and keeps its means across restarts."""

    def __init__(self, paths: Paths) -> None:
        self._file = StateFile(
            paths.shared_dir / "prioritizer/run-times.json", _SavedRunTimes, _SavedRunTimes, durable=False
        )
        stored = self._file.load()
        self.predictor = Predictor(_with_wider_means(stored.means_s))
        self._counted = set(stored.counted)
        self._is_changed = False
        self._saved_s = -math.inf

    def learn(self, jobs: Iterable[JobRequest]) -> None:
        """From every job that Slurm remembers."""
        jobs = list(jobs)
        ended = sorted((job for job in jobs if job.ended_at), key=lambda job: job.ended_at or 0)
        for job in ended:
            if job.id.raw not in self._counted and job.started_at and job.ended_at:
                self.predictor.learn(self.predictor.number(kind_of(job)), max(0, job.ended_at - job.started_at))
                self._is_changed = True
        self._counted = {job.id.raw for job in ended}
        if len(self.predictor) > 3 * (MAX_KINDS + len(jobs)):
            self.predictor = Predictor(self.predictor.means_s()[-MAX_KINDS:])
        if time.monotonic() - self._saved_s >= _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        if self._is_changed:
            self._saved_s = time.monotonic()
            self._is_changed = not self._file.save(
                _SavedRunTimes(self.predictor.means_s()[-MAX_KINDS:], sorted(self._counted))
            )
