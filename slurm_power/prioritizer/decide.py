"""Turns scores into site factors, and decides which to write. An admin's factor is never replaced.

Its only I/O is `read_notes`: spank/filter.lua notes what it sees of updates to jobs, and Slurm does not show.
"""

import heapq
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slurm_power.config.schema import Config, Paths
from slurm_power.prioritizer.observe import Ranking
from slurm_power.prioritizer.policies import Floats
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


# Slurm logs every update, and finer steps would only reorder jobs that are about alike.
_STEPS = 250
_MARK = 7
_MARKED_FROM = 1000


class Scale(NamedTuple):
    """Maps scores from 0 to 1 onto site factors up to `strength`."""

    strength: int

    @property
    def is_marked(self) -> bool:
        """Whether all its factors end in 7, which tells one that the filter gave from one that an admin typed."""
        return self.strength >= _MARKED_FROM

    @property
    def step(self) -> int:
        grain = 10 if self.is_marked else 1
        return grain * max(1, self.strength // (grain * _STEPS))

    def factors(self, scores: Floats) -> list[int]:
        least = _MARK if self.is_marked else 1
        steps = np.floor(scores * ((self.strength - least) // self.step)).astype(np.int64)
        factors: list[int] = (least + self.step * steps).tolist()
        return factors

    def marked_factors(self) -> range:
        return range(_MARK, self.strength + 1, self.step) if self.is_marked else range(0)


# The site factors that we may have left on each job or array, by `_ledger_key`.
Owned = dict[str, list[int]]
_MAX_TASK_LIST = 1000  # characters of an array's tasks in one update


@dataclass(frozen=True)
class QueueSnapshot:
    jobs: Sequence[JobRequest]
    factors: Mapping[int, int]  # Slurm's present values by raw id, for the jobs that are eligible
    owned: Owned
    offered: Sequence[int] = ()  # each strength at which the filter may have given first factors
    fixed: Container[int] = ()  # the jobs whose Priority an admin has set, which take no factor
    notes: FilterNotes = field(default_factory=FilterNotes)


class FactorPlan(NamedTuple):
    updates: dict[str, int]  # by `address_of`, the most urgent first; 0 gives a job back to Slurm
    owned: Owned
    would_update: dict[str, int]  # in observe mode
    not_ours: set[int]  # the raw ids of those whose factor is not ours to change


def _ledger_key(job: JobRequest) -> str:
    """A task inherits its factor from its array's record, so the ledger has one entry for a whole array."""
    return str(job.id.array_id or (job.id if job.id.het_id else job.id.raw))


def address_of(job: JobRequest) -> str:
    """What `scontrol update` takes for this record alone, or the array's id if its tasks are too many to list."""
    if not job.waiting_tasks:
        return str(job.id)
    if sum(1 if tasks.step == 1 else len(tasks) for tasks in job.waiting_tasks) <= _MAX_TASK_LIST:
        parts = (f"{t[0]}-{t[-1]}" if t.step == 1 and len(t) > 1 else ",".join(map(str, t)) for t in job.waiting_tasks)
        if len(listed := ",".join(parts)) <= _MAX_TASK_LIST:
            return f"{job.id.array_id}_[{listed}]"
    return str(job.id.array_id)


def wanted_factors(rankings: Iterable[Ranking], strength: int) -> dict[int, int]:
    """By raw id. The parts of a heterogeneous job all get the lowest among them."""
    wanted: dict[int, int] = {}
    parts_by_leader: dict[int, list[int]] = {}
    for ranking in rankings:
        for job, factor in zip(ranking.jobs, Scale(strength).factors(ranking.scores), strict=True):
            wanted[job.id.raw] = factor
            if job.id.het_id:
                parts_by_leader.setdefault(job.id.het_id, []).append(job.id.raw)
    for parts in parts_by_leader.values():
        wanted |= dict.fromkeys(parts, min(map(wanted.__getitem__, parts)))
    return wanted


def _unaddressable(jobs: Sequence[JobRequest]) -> set[int]:
    """The records that only an update of their whole array would reach, along with other waiting tasks."""
    records = Counter(job.id.array_id for job in jobs if job.id.array_id and job.state == "PENDING")
    shared = (job for job in jobs if job.waiting_tasks and records[job.id.array_id or 0] > 1)
    return {job.id.raw for job in shared if address_of(job).isdigit()}


def _ownership(snapshot: QueueSnapshot) -> tuple[Owned, set[int]]:
    """The factors that are ours by now, and the raw ids of the jobs whose factor an admin or the site has set."""
    owned: Owned = {}
    if snapshot.owned:  # A running or ended job keeps its factor, and has it still if it is requeued.
        owned = {key: snapshot.owned[key] for key in map(_ledger_key, snapshot.jobs) if key in snapshot.owned}
    from_filter = {factor for strength in snapshot.offered for factor in Scale(strength).marked_factors()}
    notes, factors = snapshot.notes, snapshot.factors
    not_ours, overwritten = set(), {}
    for job in snapshot.jobs:
        if not (factor := factors.get(job.id.raw)):
            continue
        key = _ledger_key(job)
        if notes.values and notes.is_anothers(job, factor):
            not_ours.add(job.id.raw)
            if job.id.array_task is None:
                overwritten[key] = factor
        elif key not in snapshot.owned and factor in from_filter:
            owned[key] = sorted({factor, *owned.get(key, ())})
        elif factor not in owned.get(key, ()):
            not_ours.add(job.id.raw)
    # The ledger must show it too, since a standby may have no notes.
    for key, factor in overwritten.items():
        owned[key] = [ours for ours in owned.get(key, ()) if ours != factor]
    return owned, not_ours


def decide(snapshot: QueueSnapshot, wanted: Mapping[int, int], config: Config, max_updates: int) -> FactorPlan:
    """A job that is not in `wanted` loses our factor."""
    mode_in = cache(lambda partitions: config.mode_of("prioritizer", None, partitions))
    # A fall of one step waits, or a backlog that hovers at a step's edge would rewrite the queue at each pass.
    slack = Scale(config.prioritizer.strength).step
    owned, not_ours = _ownership(snapshot)
    taken = {(job.id.array_id, snapshot.factors[job.id.raw]) for job in snapshot.jobs if job.id.raw in not_ours}
    not_ours |= _unaddressable(snapshot.jobs)
    changes, would_update = [], {}
    for job in snapshot.jobs:
        raw_id = job.id.raw
        if job.state != "PENDING" or (present := snapshot.factors.get(raw_id)) is None:
            continue
        if raw_id in not_ours or raw_id in snapshot.fixed:
            not_ours.add(raw_id)
            continue
        mode, factor = mode_in(job.partitions), wanted.get(raw_id, 0)
        if mode == "observe" and factor:
            would_update[str(job.id)] = factor
        if mode != "enforce":
            factor = 0
        # Ours must differ from another's factor in the same array, and from those that the site's filter gives.
        array_id = job.id.array_id
        while factor and ((array_id and (array_id, factor) in taken) or snapshot.notes.is_sites(job, factor)):
            factor -= 1
        if factor > present or present - factor > (slack if factor else 0):
            changes.append((abs(factor - present), job, factor, present))
    updates = {}
    for _, job, factor, present in heapq.nlargest(max_updates, changes, key=itemgetter(0)):
        updates[address_of(job)] = factor
        key = _ledger_key(job)
        # An admin's Priority makes any factor read as 0, and the update then fails.
        earlier = owned.get(key, ()) if job.id.array_id or not present else ()
        owned[key] = sorted({present, factor, *earlier} - {0})
    return FactorPlan(updates, owned, would_update, not_ours)


def take_back(snapshot: QueueSnapshot) -> dict[str, int]:
    """The updates that clear all of our factors."""
    return decide(snapshot, {}, Config(), len(snapshot.jobs)).updates
