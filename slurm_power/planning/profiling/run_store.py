"""A profile's files: the curve, and beside it a folder that records every run so far. Each change rewrites both."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct

from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, StateFile, locked, write_atomically
from slurm_power.planning.profiling.curve import curve_of
from slurm_power.planning.profiling.trial import Trial
from slurm_power.text import printable


class _SavedRuns(Struct):
    job: str = ""  # sbatch's arguments
    trials: list[Trial] = []
    submitted: int = 0


class RunStore:
    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.with_name(f"{path.name}.runs")
        self._file = StateFile(self.folder / "runs.json", _SavedRuns, _SavedRuns)
        self._saved = _SavedRuns()
        self._written = ""

    @property
    def trials(self) -> list[Trial]:
        return self._saved.trials

    @contextmanager
    def opened(self, arguments: Sequence[str]) -> Iterator[None]:
        """Take up the earlier runs of the same job."""
        if self.path.exists() and not self._file.path.exists():
            raise SlurmPowerError(f"{self.path} exists already; name another file with --output, or remove it")
        self.folder.mkdir(exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder / "lock", timeout_s=0))
            except LockBusyError:
                raise SlurmPowerError(f"another profile is writing {self.path}; name another --output") from None
            self._saved, job = self._file.load(), printable(shlex.join(arguments))
            if self.path.exists() and not self._file.path.exists():
                raise SlurmPowerError(f"the record of {self.path}'s runs is damaged; name another --output")
            if self._saved.job != job and any(not t.result or t.result.outcome == "ok" for t in self.trials):
                raise SlurmPowerError(
                    f"{self.folder} has runs of another job ({printable(self._saved.job, 200)}); "
                    f"name another --output, or remove that folder and {self.path}"
                )
            if self._saved.job != job:
                self._saved = _SavedRuns(job, [], self._saved.submitted)
            if not self._file.save(self._saved):
                raise SlurmPowerError(f"cannot write in {self.folder}; free some space, or name another --output")
            yield

    def next_number(self) -> int:
        self._saved.submitted += 1
        return self._saved.submitted

    def folder_of(self, number: int) -> Path:
        return self.folder / f"run-{number}"

    def save(self) -> bool:
        """Return whether all is on disk. What is not stays in memory, for the next try and for the last table."""
        is_saved, curve = self._file.save(self._saved), curve_of(self.trials)
        if curve.points and (text := curve.csv()) != self._written:
            umask = os.umask(0o077)
            os.umask(umask)
            try:
                write_atomically(self.path, text.encode(), mode=0o666 & ~umask, durable=True)
            except OSError:
                return False
            self._written = text
        return is_saved
