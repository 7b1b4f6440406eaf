"""Reads the notes in which spank/filter.lua records what it sees of updates to jobs, and Slurm does not show."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from slurm_power.config.schema import Paths
from slurm_power.slurm.records import JobRequest

FOLDER = "filter"  # in the state folder, and the Slurm user's
_HAD_OURS, _HAD_ANOTHERS = 0, 1


def notes_path(paths: Paths) -> Path:
    return paths.state / FOLDER / "notes"


class FilterNotes(NamedTuple):
    values: Mapping[str, int] = {}

    def is_sites(self, job: JobRequest, factor: int) -> bool:
        """Whether the site's own filter gives this site factor to the user's jobs."""
        return bool(self.values) and f"user:{job.uid}:{factor}" in self.values

    def is_anothers(self, job: JobRequest, present: int) -> bool:
        """Whether somebody else set the present factor. A job's note has its factor from before their updates."""
        if self.is_sites(job, present):
            return True
        before = self.values.get(str(job.id.raw))
        return self._has_inherited_anothers(job, present) if before is None else before != present

    def _has_inherited_anothers(self, job: JobRequest, present: int) -> bool:
        """The same steps as has_inherited_anothers in spank/filter.lua."""
        if job.id.array_id in (None, job.id.raw) or f"written:{job.id.raw}" in self.values:
            return False
        before = self.values.get(str(job.id.array_id), present)
        had = self.values.get(f"had:{present}:{job.id.array_id}")
        return before == 0 or had == _HAD_ANOTHERS or (had != _HAD_OURS and before != present)

    def with_first_size(self, job: JobRequest) -> JobRequest:
        """Slurm 22.05 leaves a job all the GPUs that --ntasks-per-gpu came to, when an update takes tasks away."""
        if not job.has_hidden_gpus:
            return job
        cpus = self.values.get(f"cpus:{job.id.array_or_raw}", 0)
        return replace(job, most_gpus=max(job.most_gpus, cpus))


def read_notes(paths: Paths) -> FilterNotes:
    """Each line has a key, a time and a value, or the key alone to take its note away."""
    try:
        text = notes_path(paths).read_text(errors="replace")
    except OSError:  # The filter still refuses to replace a factor that it knows for another's.
        return FilterNotes()
    last = dict(re.findall(r"(?ma)^(\S+)(?: \d+ (-?\d{1,10}))?\n", text))
    return FilterNotes({key: int(value) for key, value in last.items() if value})
