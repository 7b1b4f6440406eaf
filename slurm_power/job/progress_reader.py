"""Follows the steps that a job reports through the API, from outside the job and with or without the wrapper."""

from pathlib import Path

from slurm_power.job.api import FOLDER_VARIABLE, JOB_VARIABLE, refresh
from slurm_power.job.folder import RunFolder


class ProgressReader:
    """`folder` is one job's own, and its nodes must see it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._bare = RunFolder(self._folder / "bare" / "0-step0")

    def prepare(self) -> dict[str, str | None]:
        """Return the job's variables. With no job named in them, a wrapper in the script leads as it always does."""
        self._bare.create()
        return {FOLDER_VARIABLE: str(self._bare.path), JOB_VARIABLE: None, "SLURM_POWER_RUN_DIR": str(self._folder)}

    def steps(self) -> list[tuple[float, float, int, float]]:
        """For each program: when its first and latest steps ended, its steps, and the time in saves between them."""
        self._bare.forget_old_decisions()
        refresh(self._folder)
        found = []
        for folder in (self._bare, *map(RunFolder, self._folder.glob("job-*/0-*"))):
            said = folder.read("progress")
            values = [said.get(key) for key in ("first_step_at", "step_at", "steps", "blocked_s")]
            numbers = [value for value in (*values, said.get("saved_at", 0)) if isinstance(value, int | float)]
            if len(numbers) == len(values) + 1 and all(abs(number) < 1e15 for number in numbers):
                first_at, latest_at, steps, blocked_s, saved_at = numbers
                if saved_at <= latest_at:  # Else blocked_s holds a save that lies outside the span.
                    found.append((first_at, latest_at, int(steps), blocked_s))
        return found
