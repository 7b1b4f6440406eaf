"""A pending job's place in the queue, from what the prioritizer last wrote."""

import contextlib
import time
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from slurm_power.config.schema import Paths
from slurm_power.service.queue_positions import PendingJob, PoolQueue, QueuePosition, QueuePositions, standings_path
from slurm_power.service.shared import SharedFolderError, in_time, unpack


class PositionReader:
    def __init__(self) -> None:
        self._stamp: tuple[int, int] | None = None
        self._standings: QueuePositions | None = None
        self._by_label: dict[str, PendingJob] = {}
        self._shared: dict[str, PendingJob] = {}  # by array

    def _refresh(self, path: Path) -> None:
        status = path.stat()
        if (stamp := (status.st_ino, status.st_mtime_ns)) != self._stamp:
            standings = unpack(path.read_bytes(), QueuePositions)
            # Of an array's tasks, the first in the queue speaks for the whole.
            jobs = sorted(standings.jobs if standings else (), key=lambda job: -job.place.place if job.place else -1e9)
            self._by_label = {label: job for job in jobs for label in job.labels}
            self._shared = {job.labels[-1]: job for job in jobs if job.tasks}
            self._stamp, self._standings = stamp, standings

    def _find(self, label: str) -> PendingJob | None:
        array, _, task = label.partition("_")
        if task and (job := self._shared.get(array)) and any(int(task) in range(*tasks) for tasks in job.tasks):
            return job
        return self._by_label.get(label)

    def of(self, paths: Paths, label: str, owner_uid: int | None) -> dict[str, Any] | None:
        """With `owner_uid`, only if the job is that user's."""
        with contextlib.suppress(SharedFolderError):  # There may be no prioritizer, and `job` works without it.
            in_time(paths.shared_dir, lambda: self._refresh(standings_path(paths)))
        standings = self._standings
        job = self._find(label)
        if not job or not standings or time.time() > standings.valid_until or owner_uid not in (None, job.uid):
            return None
        facts = {
            "time": standings.time,
            "policy": standings.policy,
            "rule": standings.rule,
            "strength": standings.strength,
            "reason": job.reason,
            "time_limit_s": job.time_limit_s,
        }
        if job.place:
            facts |= asdict(job.place) | asdict(standings.pools[job.place.pool])
        else:
            facts |= dict.fromkeys((*QueuePosition.__struct_fields__, *PoolQueue.__struct_fields__))
        del facts["pool"]
        return facts
