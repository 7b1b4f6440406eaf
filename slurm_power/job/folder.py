"""The wrapper's side of the folder that it shares with the program's `api`.

    ROOT/job-ID/ATTEMPT-COMMAND/
        run.json        from the wrapper: which program this is; its time of change is the wrapper's heartbeat
        orders.json     from the wrapper: the checkpoint interval, requests for a checkpoint or a stop, and dimming
        progress.json   from the program's first rank
        summary.json    from the wrapper, once the attempt has ended
        decisions/      from the ranks: whether to save at a step
        ended/          from the followers: their exit statuses

Beside them are marks: symbolic links whose target is a short text, which only the first writer can set.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from slurm_power.job.api import (
    FOLDER_VARIABLE,
    JOB_VARIABLE,
    VERSION,
    read_json,
    read_mark,
    refresh_nfs_cache,
    set_mark,
    write_json,
)
from slurm_power.job.environment import JobEnvironment

_DECISIONS_KEPT = 200  # Ranks that are further apart than this do not step together.


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What the program's first rank has reported. Times are seconds since the epoch."""

    at: float = 0
    steps: int = 0
    step: int = 0
    step_at: float = 0
    first_step_at: float = 0
    longest_gap_s: float = 0
    saves: int = 0
    saved_at: float = 0
    saved_at_steps: int = -1
    blocked_s: float = 0
    busy: int = 0
    is_stopping: bool = False
    has_ended: bool = False
    flops_per_step: float = 0
    gpus: int = 0

    @property
    def save_s(self) -> float | None:
        return self.blocked_s / self.saves if self.saves else None


def _root(given: Path | None) -> Path:
    """The folder that holds all jobs' folders. Every task must choose the same one."""
    if given:
        return given.absolute()
    with contextlib.suppress(OSError):
        if os.access(Path.cwd(), os.W_OK):
            return Path.cwd() / ".slurm-power"
    return Path(os.path.expanduser("~/.cache/slurm-power/runs"))


def program_name(command: Sequence[str]) -> str:
    """What tells one wrapped command of a script from another, while hosts and ports change with each attempt."""
    scripts = (word for word in command[1:] if word.endswith((".py", ".sh")))
    return " ".join(map(os.path.basename, (command[0], *scripts)))[:200]


class RunFolder:
    """Only `create` raises OSError. Later, a full disk costs the wrapper's help but never the job."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, env: JobEnvironment, root: Path | None) -> "RunFolder":
        job = f"process-{os.getpid()}" if env.job_id is None else f"job-{env.job_id}"
        command = f"step{env.step}" if env.tasks > 1 else f"pid{os.getpid()}"
        return cls(_root(root) / job / f"{env.attempt}-{command}")

    @property
    def attempt(self) -> int:
        return int(self.path.name.partition("-")[0])

    def create(self, is_superseded: Callable[[], bool] = lambda: False) -> None:
        """Make it afresh, and clear away any later attempt's folder, unless `is_superseded` says that it is real.

        Such a folder is usually another job's, since Slurm's ids wrap round. It is real if we are on a lost node.
        """
        later = [other for other in folders_in(self.path.parent) if other.attempt > self.attempt]
        if later and not is_superseded():
            for stale in later:
                stale.discard()
        if self.path.exists():
            self.discard()
        for tries_left in (2, 1, 0):
            try:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.path.mkdir(0o700, exist_ok=True)
                break
            except FileNotFoundError:  # Another wrapper has just tidied up.
                if not tries_left:
                    raise
        for name in ("decisions", "ended"):
            (self.path / name).mkdir(exist_ok=True)
        (self.path / "links-work").symlink_to("yes")  # Fail now if the file system has no symbolic links.
        write_json(self.path / "orders.json", {})

    def earlier(self, program: str) -> list["RunFolder"]:
        """This program's earlier attempts, oldest first. If it ran twice in an attempt, the later run counts."""
        records = {
            folder: folder.read("run") for folder in folders_in(self.path.parent) if folder.attempt < self.attempt
        }
        ours = [folder for folder, record in records.items() if record.get("program") == program]
        ours.sort(key=lambda folder: (folder.attempt, records[folder].get("started_at", 0)))
        return list({folder.attempt: folder for folder in ours}.values())

    def count_job_folders(self) -> int:
        """How many jobs have a folder beside this job's, itself included."""
        return len(_list_names(self.path.parents[1]))

    def read(self, name: str) -> dict[str, Any]:
        refresh_nfs_cache(self.path)
        found = read_json(self.path / f"{name}.json") or {}
        return found if found.get("version") == VERSION else {}

    def write(self, name: str, content: dict[str, Any]) -> bool:
        try:
            write_json(self.path / f"{name}.json", content)
        except OSError:
            return False
        return True

    def progress(self) -> Progress | None:
        found = self.read("progress")
        known = {field.name: found[field.name] for field in fields(Progress) if field.name in found}
        is_valid = all(isinstance(value, int | float) and abs(value) < 1e30 for value in known.values())
        return Progress(**known) if known and is_valid else None

    def mark(self, name: str, text: str) -> None:
        set_mark(self.path / name, text)

    def read_mark(self, name: str) -> str | None:
        return read_mark(self.path / name)

    def ended_tasks(self) -> dict[int, int]:
        """Each follower's exit status, by task."""
        names = (name.partition("=") for name in _list_names(self.path / "ended"))
        return {int(task): int(status) for task, _, status in names if task.isdecimal()}

    def forget_old_decisions(self) -> None:
        def changed_at(entry: os.DirEntry[str]) -> float:
            return entry.stat(follow_symlinks=False).st_mtime

        with contextlib.suppress(OSError):
            entries = list(os.scandir(self.path / "decisions"))
            if len(entries) > _DECISIONS_KEPT:
                for entry in sorted(entries, key=changed_at)[:-_DECISIONS_KEPT]:
                    os.unlink(entry)

    def shrink(self) -> None:
        """Keep only what a later attempt reads."""
        for name in ("decisions", "ended"):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # Renamed first, since a rank may still be writing.
            shutil.rmtree(self.path.rename(self.path.with_name(f".{self.path.name}")), ignore_errors=True)
        with contextlib.suppress(OSError):
            self.path.parent.rmdir()
            if self.path.parents[1].name == ".slurm-power":
                self.path.parents[1].rmdir()

    @property
    def _stacks_path(self) -> Path:
        """Beside the folder, so that they outlast it."""
        return self.path.with_name(f"stacks-{self.path.name}")

    def discard_stacks(self) -> None:
        shutil.rmtree(self._stacks_path, ignore_errors=True)

    def save_stacks(self, stacks: dict[str, str]) -> Path | None:
        folder = self._stacks_path
        try:
            folder.mkdir(exist_ok=True)
            for node, text in stacks.items():
                (folder / f"{os.path.basename(node) or 'here'}.txt").write_text(text, errors="replace")
        except OSError:
            return None
        return folder if stacks else None


def folders_in(job_path: Path) -> Iterator[RunFolder]:
    """One for each attempt of each wrapped command of that job."""
    for name in _list_names(job_path):
        if re.fullmatch(r"[0-9]+-(step|pid)[0-9]+", name):
            yield RunFolder(job_path / name)


def _list_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


class ProgressReader:
    """For `slurm-power profile`: follows a job's steps from outside the job, whether or not it uses the wrapper.

    `folder` is for one job alone, and its nodes must see it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._unwrapped = RunFolder(self._folder / "bare" / "0-step0")

    def prepare(self) -> dict[str, str | None]:
        """Return the job's variables. With no job named in them, a wrapper in the script leads as it always does."""
        self._unwrapped.create()
        return {
            FOLDER_VARIABLE: str(self._unwrapped.path),
            JOB_VARIABLE: None,
            "SLURM_POWER_RUN_DIR": str(self._folder),
        }

    def steps(self) -> list[tuple[float, float, int, float]]:
        """For each program: when its first and latest steps ended, its steps, and the time in saves between them."""
        self._unwrapped.forget_old_decisions()
        refresh_nfs_cache(self._folder)
        found = []
        for folder in (self._unwrapped, *map(RunFolder, self._folder.glob("job-*/0-*"))):
            progress = folder.progress()
            # After a save that follows the latest step, blocked_s holds time that lies outside the span.
            if progress and progress.step_at and progress.saved_at <= progress.step_at:
                found.append((progress.first_step_at, progress.step_at, int(progress.steps), progress.blocked_s))
        return found
