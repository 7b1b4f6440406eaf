"""The prioritizer's files, kept where a standby finds them: which site factors are ours, and the learned run times."""

import math
import time
from collections.abc import Iterable

from msgspec import Struct

from slurm_power.config.schema import Paths
from slurm_power.files import StateFile
from slurm_power.prioritizer.decide import Owned, QueueSnapshot, read_notes
from slurm_power.prioritizer.observe import kind_of
from slurm_power.prioritizer.policies import JobKind, Predictor
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import JobRequest

_LEDGER_FILE = "prioritizer/site-factors.json"


class FactorLedger:
    """The site factors that are ours. Make a new one whenever another host may have written the files."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._old_path = paths.state / _LEDGER_FILE
        self._file: StateFile[Owned] = StateFile(paths.shared_dir / _LEDGER_FILE, Owned, dict)
        self._offers: StateFile[list[int]] = StateFile(paths.shared_dir / "prioritizer/offers.json", list[int], list)
        self.owned, self.offered, self._is_from_old_path = self._file.load(), self._offers.load(), False
        if not self.owned and paths.shared:  # `shared` may have been set only now.
            self.owned = StateFile(self._old_path, Owned, dict).load()
            self._is_from_old_path = bool(self.owned)

    def snapshot(self, slurm: Slurm) -> QueueSnapshot:
        jobs = slurm.job_requests()
        factors = slurm.site_factors() if any(job.state == "PENDING" for job in jobs) else {}
        notes = read_notes(self._paths)  # last, so that it covers every factor that we have read
        return QueueSnapshot(list(map(notes.with_first_size, jobs)), factors, self.owned, self.offered, notes=notes)

    def save(self, owned: Owned) -> bool:
        """Return whether it is on disk."""
        if not self._file.save(owned):
            return False
        self.owned = owned
        if self._is_from_old_path:
            self._is_from_old_path = False
            self._old_path.unlink(missing_ok=True)
        return True

    def note_offer(self, strength: int) -> bool:
        """Return whether it is on disk that the filter gives first factors at this strength."""
        if strength not in self.offered and self._offers.save(offered := [*self.offered, strength]):
            self.offered = offered
        return strength in self.offered


# Users choose their jobs' names, and so the number of kinds.
MAX_KINDS = 20_000
_SAVE_EVERY_S = 60.0


class _SavedRunTimes(Struct):
    means_s: list[tuple[JobKind, float]] = []
    counted: list[int] = []  # the ended jobs that Slurm still showed


def _with_wider_means(means_s: list[tuple[JobKind, float]]) -> list[tuple[JobKind, float]]:
    """The last release kept one mean for a user's GPU jobs of all sizes, as if each had one GPU."""
    known_s: dict[JobKind, float] = dict(means_s)
    for kind, _ in means_s:
        if (for_all_sizes := kind.wider._replace(gpus=min(kind.gpus, 1))) in known_s:
            known_s.setdefault(kind.wider, known_s[for_all_sizes])
    return list(known_s.items())


class RunTimes:
    """Feeds the predictor, and keeps its means across restarts."""

    def __init__(self, paths: Paths) -> None:
        path = paths.shared_dir / "prioritizer/run-times.json"
        self._file = StateFile(path, _SavedRunTimes, _SavedRunTimes, durable=False)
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
            saved = _SavedRunTimes(self.predictor.means_s()[-MAX_KINDS:], sorted(self._counted))
            self._is_changed = not self._file.save(saved)
