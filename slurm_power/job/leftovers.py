"""Removes the folders of earlier jobs. Slurm kills a cancelled job's wrapper before that can remove its own."""

import contextlib
import os
import random
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path

from slurm_power.job.folder import RunFolder, folders_in

_SILENT_S = 60.0  # A live wrapper touches its folder twice as often, so Slurm need not be asked about its job.
_EXPIRED_S = 30 * 86_400.0  # for a folder that our Slurm cannot be asked about
_MAX_JOBS_PER_SWEEP = 100  # Each task of a large array sweeps the same folder.


def sweep(own: RunFolder, cluster: str, ended_jobs: Callable[[Collection[int]], Collection[int]]) -> None:
    """Clusters may share a home and a job id, so only this one's jobs are asked about. Stack dumps stay."""
    to_ask: dict[int, list[RunFolder]] = {}
    for job_path in _other_jobs(own):
        kind, _, number = job_path.name.partition("-")
        folders = list(folders_in(job_path))
        silent_s = min(map(_silent_s, folders), default=0)
        if silent_s > _EXPIRED_S:
            _discard(folders)
        elif silent_s > _SILENT_S and kind == "job":
            to_ask[int(number)] = [folder for folder in folders if folder.read("run").get("cluster") == cluster]
    if job_ids := [job_id for job_id, folders in to_ask.items() if folders]:
        for job_id in ended_jobs(job_ids):
            _discard(to_ask[job_id])


def _other_jobs(own: RunFolder) -> list[Path]:
    try:
        paths = [path for path in own.path.parents[1].iterdir() if re.fullmatch(r"(job|process)-[0-9]+", path.name)]
    except OSError:
        return []
    others = [path for path in paths if path != own.path.parent]
    return random.sample(others, min(len(others), _MAX_JOBS_PER_SWEEP))


def _silent_s(folder: RunFolder) -> float:
    """The time since its wrapper's last heartbeat, or zero if it may not belong to a wrapper of this user."""
    with contextlib.suppress(OSError):
        found = (folder.path / "run.json").stat()
        if found.st_uid == os.getuid():
            return time.time() - found.st_mtime
    return 0


def _discard(folders: list[RunFolder]) -> None:
    for folder in folders:
        folder.discard()
