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
import random
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_power.job import api
from slurm_power.job.environment import JobEnvironment

_UNWRAPPED = "bare/0-step0"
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
    def save_s(self) -> float:
        return self.blocked_s / self.saves if self.saves else 0


def _root(given: Path | None) -> Path:
    """The folder that holds all jobs' folders. Every task must choose the same one."""
    if given:
        return given.absolute()
    with contextlib.suppress(OSError):
        if os.access(Path.cwd(), os.W_OK):
            return Path.cwd() / ".slurm-power"
    return Path(os.path.expanduser("~/.cache/slurm-power/runs"))


class RunFolder:
    """Only `create` raises OSError. Later, a full disk costs the wrapper's help but never the job."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stacks_path = path.with_name(f"stacks-{path.name}")  # beside the folder, so that they outlast it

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
        for _ in range(3):
            with contextlib.suppress(FileNotFoundError):  # Another wrapper may just have tidied up.
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.path.mkdir(0o700, exist_ok=True)
                break
        for name in ("decisions", "ended"):
            (self.path / name).mkdir(exist_ok=True)
        (self.path / "links-work").symlink_to("yes")  # Fail now if the file system has no symbolic links.
        api.write_json(self.path / "orders.json", {})

    def earlier(self, program: str) -> list["RunFolder"]:
        """This program's earlier attempts, oldest first. If it ran twice in an attempt, the later run counts."""
        folders = (folder for folder in folders_in(self.path.parent) if folder.attempt < self.attempt)
        records = {folder: folder.read("run") for folder in folders}
        ours = [folder for folder, record in records.items() if record.get("program") == program]
        ours.sort(key=lambda folder: (folder.attempt, records[folder].get("started_at", 0)))
        return list({folder.attempt: folder for folder in ours}.values())

    def read(self, name: str) -> dict[str, Any]:
        api.refresh_nfs_cache(self.path)
        found = api.read_json(self.path / f"{name}.json") or {}
        return found if found.get("version") == api.VERSION else {}

    def write(self, name: str, content: dict[str, Any]) -> bool:
        try:
            api.write_json(self.path / f"{name}.json", content)
        except OSError:
            return False
        return True

    def progress(self) -> Progress | None:
        found = self.read("progress")
        known = {name: found[name] for name in Progress.__dataclass_fields__ if name in found}
        is_valid = all(isinstance(value, int | float) and abs(value) < 1e30 for value in known.values())
        return Progress(**known) if known and is_valid else None

    def mark(self, name: str, text: str) -> None:
        api.set_mark(self.path / name, text)

    def read_mark(self, name: str) -> str | None:
        return api.read_mark(self.path / name)

    def ended_tasks(self) -> dict[int, int]:
        """Each follower's exit status, by task."""
        names = (name.partition("=") for name in list_names(self.path / "ended"))
        return {int(task): int(status) for task, _, status in names if task.isdecimal()}

    def forget_old_decisions(self) -> None:
        with contextlib.suppress(OSError):
            decisions = list((self.path / "decisions").iterdir())
            if len(decisions) > _DECISIONS_KEPT:
                for path in sorted(decisions, key=lambda path: path.lstat().st_mtime)[:-_DECISIONS_KEPT]:
                    path.unlink()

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

    def save_stacks(self, stacks: dict[str, str]) -> Path | None:
        folder = self.stacks_path
        try:
            folder.mkdir(exist_ok=True)
            for node, text in stacks.items():
                (folder / f"{os.path.basename(node) or 'here'}.txt").write_text(text, errors="replace")
        except OSError:
            return None
        return folder if stacks else None


def folders_in(job_path: Path) -> Iterator[RunFolder]:
    """One for each attempt of each wrapped command of that job."""
    for name in list_names(job_path):
        if re.fullmatch(r"[0-9]+-(step|pid)[0-9]+", name):
            yield RunFolder(job_path / name)


def list_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def prepare_folder(root: Path) -> dict[str, str | None]:
    """For `slurm-power profile`: make a folder for one job alone, and return the variables that send its steps there.

    The job need not use the wrapper. With no job named in the variables, one that does leads as it always does.
    """
    root = root.absolute()
    unwrapped = RunFolder(root / _UNWRAPPED)
    unwrapped.create()
    return {api.FOLDER_VARIABLE: str(unwrapped.path), api.JOB_VARIABLE: None, "SLURM_POWER_RUN_DIR": str(root)}


def read_steps(root: Path) -> list[tuple[float, float, int, float]]:
    """For each program: when its first and latest steps ended, its steps, and the time in saves between them."""
    RunFolder(root / _UNWRAPPED).forget_old_decisions()
    api.refresh_nfs_cache(root)
    found = (RunFolder(path).progress() for path in (root / _UNWRAPPED, *root.glob("job-*/0-*")))
    # After a save that follows the latest step, blocked_s holds time that lies outside the span.
    usable = (each for each in found if each and each.step_at and each.saved_at <= each.step_at)
    return [(each.first_step_at, each.step_at, int(each.steps), each.blocked_s) for each in usable]


_SILENT_S = 60.0  # A live wrapper touches its folder twice as often, so Slurm need not be asked about its job.
_EXPIRED_S = 30 * 86_400.0  # for a folder that our Slurm cannot be asked about
_MAX_JOBS_PER_SWEEP = 100  # Each task of a large array sweeps the same folder.


def sweep(own: RunFolder, cluster: str, ended_jobs: Callable[[Collection[int]], Collection[int]]) -> None:
    """Clusters may share a home and a job id, so only this one's jobs are asked about. Stack dumps stay."""
    root = own.path.parents[1]
    others = [name for name in list_names(root) if re.fullmatch(r"(job|process)-[0-9]+", name)]
    expired: list[RunFolder] = []
    to_ask: dict[int, list[RunFolder]] = {}
    for name in {*random.sample(others, min(len(others), _MAX_JOBS_PER_SWEEP))} - {own.path.parent.name}:
        folders = list(folders_in(root / name))
        silent_s = min(map(_silent_s, folders), default=0)
        if silent_s > _EXPIRED_S:
            expired += folders
        elif silent_s > _SILENT_S and name.startswith("job-"):
            to_ask[int(name[4:])] = [folder for folder in folders if folder.read("run").get("cluster") == cluster]
    if job_ids := [job_id for job_id, folders in to_ask.items() if folders]:
        expired += [folder for job_id in ended_jobs(job_ids) for folder in to_ask[job_id]]
    for folder in expired:
        folder.discard()


def _silent_s(folder: RunFolder) -> float:
    """The time since its wrapper's last heartbeat, or zero if it may not belong to a wrapper of this user."""
    with contextlib.suppress(OSError):
        found = (folder.path / "run.json").stat()
        if found.st_uid == os.getuid():
            return time.time() - found.st_mtime
    return 0
