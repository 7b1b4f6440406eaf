"""The GPUs that a job asks for with --ntasks-per-gpu, which before Slurm 23.02 only `scontrol show job` shows."""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from slurm_power.slurm.records import HOLDS_NODES, JobRequest

_ASKED_AT_ONCE = 250  # Each takes some milliseconds, and all must fit in one command's timeout.


def _key(job: JobRequest) -> int:
    return job.id.array_or_raw


def _read(scontrol: Callable[[Iterable[str]], bytes], jobs: dict[int, JobRequest]) -> dict[int, int]:
    """The answers hold users' text. So a word that nobody can guess ends each one, and the lowest figure counts."""
    divider = f"end{secrets.token_hex(8)}x"
    labels = (job.id if job.id.het_id else key for key, job in jobs.items())
    answers = scontrol(f"show job {label}\nshow hostnames {divider}" for label in labels)
    found = {}
    for key, answer in zip(jobs, re.split(rf"(?m)(?<!hostnames ){divider}$".encode(), answers)[:-1], strict=False):
        if b"JobId=" in answer:
            found[key] = min(map(int, re.findall(rb"NtasksPerTRES=([1-9]\d{0,4})", answer)), default=0)
    return found


class TasksPerGpu:
    """No update changes the option, so Slurm is asked once for each job."""

    def __init__(self) -> None:
        self._known: dict[int, int] = {}  # 0 for a job without it

    def with_gpu_counts(
        self, jobs: Sequence[JobRequest], scontrol: Callable[[Iterable[str]], bytes]
    ) -> list[JobRequest]:
        """`scontrol` runs a script. A job that has not been looked up yet counts one GPU for each task."""
        doubtful = {
            index: job
            for index, job in enumerate(jobs)
            if max(job.launched_tasks, 1) > job.gpus and job.state not in HOLDS_NODES
        }
        known = {key: self._known[key] for key in map(_key, jobs) if key in self._known}
        waiting_first = sorted(doubtful.values(), key=lambda job: job.state != "PENDING")
        if new := [job for job in waiting_first if _key(job) not in known][:_ASKED_AT_ONCE]:
            known |= _read(scontrol, {_key(job): job for job in new})
        self._known, counted = known, list(jobs)
        for index, job in doubtful.items():
            if tasks_per_gpu := known.get(_key(job), 1):
                gpus = max(job.gpus, job.launched_tasks // tasks_per_gpu, 1)
                counted[index] = replace(job, gpus=gpus, has_hidden_gpus=not job.gpus)
        return counted
