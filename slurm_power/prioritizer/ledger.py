"""The prioritizer's files, kept where a standby finds them: which site factors are ours, and the learned run times."""

from slurm_power.config.schema import Paths
from slurm_power.files import StateFile
from slurm_power.prioritizer.decide import Owned, Snapshot
from slurm_power.prioritizer.filter_notes import read_notes
from slurm_power.slurm.client import Slurm

_LEDGER_FILE = "prioritizer/site-factors.json"


class Ledger:
    """The site factors that are ours. Make a new one whenever another host may have written the files."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._old_path = paths.state / _LEDGER_FILE
        self._file: StateFile[Owned] = StateFile(paths.shared_dir / _LEDGER_FILE, Owned, dict)
        self._offers: StateFile[list[int]] = StateFile(paths.shared_dir / "prioritizer/offers.json", list[int], list)
        self._is_from_old_path = False
        self.owned = self._file.load()
        self.offered = self._offers.load()
        if not self.owned and paths.shared:  # `shared` may have been set only now.
            self.owned = StateFile(self._old_path, Owned, dict).load()
            self._is_from_old_path = bool(self.owned)

    def snapshot(self, slurm: Slurm) -> Snapshot:
        jobs = slurm.job_requests()
        factors = slurm.site_factors() if any(job.state == "PENDING" for job in jobs) else {}
        notes = read_notes(self._paths)  # last, so that it covers every factor that we have read
        return Snapshot(list(map(notes.with_first_size, jobs)), factors, self.owned, self.offered, notes=notes)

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
