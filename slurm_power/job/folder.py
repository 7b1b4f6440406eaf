"""The wrapper's side of the folder that it shares with the program: ROOT/job-ID/ATTEMPT-COMMAND/."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from slurm_power.job.api import VERSION, read_json, read_mark, refresh, set_mark, write_json
from slurm_power.job.environment import JobEnvironment

_DECISIONS_KEPT = 200  # Ranks that are further apart than this do not step together.


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What the program's first rank has said. Times are seconds since the epoch."""

    at: float = 0
    steps: int = 0
    step: int = 0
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
    """Every task must come to the same answer."""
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
    def of(cls, place: JobEnvironment, root: Path | None) -> "RunFolder":
        job = f"process-{os.getpid()}" if place.job_id is None else f"job-{place.job_id}"
        command = f"step{place.step}" if place.tasks > 1 else f"pid{os.getpid()}"
        return cls(_root(root) / job / f"{place.attempt}-{command}")

    @property
    def attempt(self) -> int:
        return int(self.path.name.partition("-")[0])

    def create(self, is_superseded: Callable[[], bool] = lambda: False) -> None:
        """A later attempt's folder is another job's, as Slurm's ids wrap round, unless we are on a lost node."""
        later = [other for other in folders_in(self.path.parent) if other.attempt > self.attempt]
        for stale in [] if later and is_superseded() else later:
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
        (self.path / "links-work").symlink_to("yes")
        write_json(self.path / "orders.json", {})

    def earlier(self, program: str) -> list["RunFolder"]:
        """This command's earlier attempts, oldest first."""
        family = folders_in(self.path.parent)
        runs = [(folder.read("run"), folder) for folder in family if folder.attempt < self.attempt]
        ours = sorted((r for r in runs if r[0].get("program") == program), key=lambda r: r[0].get("started_at", 0))
        return [folder for _, folder in sorted({folder.attempt: folder for _, folder in ours}.items())]

    def neighbours(self) -> int:
        """How many jobs have a folder beside this job's, itself included."""
        return len(_names(self.path.parents[1]))

    def read(self, name: str) -> dict[str, Any]:
        refresh(self.path)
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
        is_sound = all(isinstance(value, int | float) and abs(value) < 1e30 for value in known.values())
        return Progress(**known) if known and is_sound else None

    def mark(self, name: str, text: str) -> None:
        set_mark(self.path / name, text)

    def marked(self, name: str) -> str | None:
        return read_mark(self.path / name)

    def ended_tasks(self) -> dict[int, int]:
        """Each follower's exit status, by task."""
        names = (name.partition("=") for name in _names(self.path / "ended"))
        return {int(task): int(status) for task, _, status in names if task.isdecimal()}

    def forget_old_decisions(self) -> None:
        def age(entry: os.DirEntry[str]) -> float:
            return entry.stat(follow_symlinks=False).st_mtime

        with contextlib.suppress(OSError):
            entries = list(os.scandir(self.path / "decisions"))
            for entry in sorted(entries, key=age)[:-_DECISIONS_KEPT] if len(entries) > _DECISIONS_KEPT else ():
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

    def keep_stacks(self, stacks: dict[str, str]) -> Path | None:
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
    for name in _names(job_path):
        if re.fullmatch(r"[0-9]+-(step|pid)[0-9]+", name):
            yield RunFolder(job_path / name)


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
