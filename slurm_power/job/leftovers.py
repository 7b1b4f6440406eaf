"""Removes the folders of earlier jobs. Slurm kills a cancelled job's wrapper before that can remove its own."""

import contextlib
import os
import random
import re
import time
from collections.abc import Callable, Collection

from slurm_power.job.folder import RunFolder, folders_in, list_names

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
