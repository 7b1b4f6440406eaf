"""Which site factors to set. No I/O."""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import itemgetter

from slurm_power.config.schema import Config
from slurm_power.config.types import ModeName
from slurm_power.prioritizer.filter_notes import FilterNotes
from slurm_power.prioritizer.ranking import Ranking
from slurm_power.prioritizer.scale import Scale
from slurm_power.slurm.records import Job

# By a job's id as squeue shows it, or its array's: the values that we may have left there.
Owned = dict[str, list[int]]
_MAX_LISTED = 1000  # characters of an array's tasks in one update


@dataclass(frozen=True)
class Snapshot:
    jobs: Sequence[Job]
    factors: Mapping[int, int]  # Slurm's present values by raw id, for the jobs that are eligible
    owned: Owned
    offered: Sequence[int] = ()  # each strength at which the filter may have given first factors
    fixed: Container[int] = ()  # the jobs whose Priority an admin has set, which take no factor
    notes: FilterNotes = field(default_factory=FilterNotes)


@dataclass(frozen=True)
class Plan:
    updates: dict[str, int]  # by `address_of`, the most urgent first; 0 gives a job back to Slurm
    owned: Owned
    would_update: dict[str, int]  # in observe mode
    others: set[int]  # the raw ids of those whose factor is not ours to change


def _unit(job: Job) -> str:
    """A task inherits its factor from its array's record, so all of an array's are journalled together."""
    return str(job.id.array_id or (job.id if job.id.het_id else job.id.raw))


def address_of(job: Job) -> str:
    """What `scontrol update` takes for this record alone, or the array's id if its tasks are too many to list."""
    if not job.waiting_tasks:
        return str(job.id)
    if sum(1 if tasks.step == 1 else len(tasks) for tasks in job.waiting_tasks) <= _MAX_LISTED:
        parts = (f"{t[0]}-{t[-1]}" if t.step == 1 and len(t) > 1 else ",".join(map(str, t)) for t in job.waiting_tasks)
        if len(listed := ",".join(parts)) <= _MAX_LISTED:
            return f"{job.id.array_id}_[{listed}]"
    return str(job.id.array_id)


def wanted_factors(rankings: Iterable[Ranking], strength: int) -> dict[int, int]:
    """By raw id. The parts of a heterogeneous job all get the lowest among them."""
    wanted: dict[int, int] = {}
    wholes: dict[int, list[int]] = {}
    for ranking in rankings:
        for job, factor in zip(ranking.jobs, Scale(strength).factors(ranking.scores), strict=True):
            wanted[job.id.raw] = factor
            if job.id.het_id:
                wholes.setdefault(job.id.het_id, []).append(job.id.raw)
    for parts in wholes.values():
        wanted |= dict.fromkeys(parts, min(map(wanted.__getitem__, parts)))
    return wanted


def _out_of_reach(jobs: Sequence[Job]) -> set[int]:
    """The records that only an update of their whole array would reach, along with other waiting tasks."""
    records = Counter(job.id.array_id for job in jobs if job.id.array_id and job.state == "PENDING")
    shared = (job for job in jobs if job.waiting_tasks and records[job.id.array_id or 0] > 1)
    return {job.id.raw for job in shared if address_of(job).isdigit()}


def _ownership(snapshot: Snapshot) -> tuple[Owned, set[int]]:
    """What is ours by now, and the raw ids of the jobs whose factor an admin or the site's own plugin has set."""
    # A running or ended job keeps its factor, and has it still if it is requeued.
    remembered = map(_unit, snapshot.jobs) if snapshot.owned else ()
    owned = {unit: snapshot.owned[unit] for unit in remembered if unit in snapshot.owned}
    from_filter = {factor for strength in snapshot.offered for factor in Scale(strength).marked_factors()}
    notes, factors, others, noted = snapshot.notes, snapshot.factors, set(), []
    for job in snapshot.jobs:
        if not (factor := factors.get(job.id.raw)):
            continue
        unit = _unit(job)
        if notes.values and notes.is_anothers(job, factor):
            noted.append(job)
        elif unit not in snapshot.owned and factor in from_filter:
            owned[unit] = sorted({factor, *owned.get(unit, ())})
        elif factor not in owned.get(unit, ()):
            others.add(job.id.raw)
    # A standby may have no notes.
    lost = {_unit(job): factors[job.id.raw] for job in noted if job.id.array_task is None}
    owned |= {unit: [ours for ours in owned.get(unit, ()) if ours != factor] for unit, factor in lost.items()}
    return owned, others | {job.id.raw for job in noted}


def _plan(snapshot: Snapshot, wish: Callable[[Job], tuple[int, int]], slack: int, max_updates: int) -> Plan:
    """`wish` gives a job's factor, and the one that it would get if it is only observed."""
    owned, others = _ownership(snapshot)
    taken = {(job.id.array_id, snapshot.factors[job.id.raw]) for job in snapshot.jobs if job.id.raw in others}
    changes, would_update, others = [], {}, others | _out_of_reach(snapshot.jobs)
    for job in snapshot.jobs:
        if job.state != "PENDING" or (present := snapshot.factors.get(raw := job.id.raw)) is None:
            continue
        if raw in others or raw in snapshot.fixed:
            others.add(raw)
            continue
        wanted, observed = wish(job)
        # Ours must differ from another's factor in the same array, and from those that the site's filter gives.
        while wanted and (
            (job.id.array_id and (job.id.array_id, wanted) in taken) or snapshot.notes.is_sites(job, wanted)
        ):
            wanted -= 1
        if observed:
            would_update[str(job.id)] = observed
        # A fall of one step waits, or a backlog that hovers at a step's edge would rewrite the queue at each pass.
        if wanted > present or present - wanted > (slack if wanted else 0):
            changes.append((abs(wanted - present), job, wanted, present))
    updates = {}
    for _, job, wanted, present in heapq.nlargest(max_updates, changes, key=itemgetter(0)):
        updates[address_of(job)], unit = wanted, _unit(job)
        # An admin's Priority makes any factor read as 0, and the update then fails.
        earlier = owned.get(unit, ()) if job.id.array_id or not present else ()
        owned[unit] = sorted({present, wanted, *earlier} - {0})
    return Plan(updates, owned, would_update, others)


def decide(snapshot: Snapshot, wanted: Mapping[int, int], config: Config, *, is_paused: bool = False) -> Plan:
    @cache
    def mode_in(partitions: tuple[str, ...]) -> ModeName:
        return config.mode_of("prioritizer", None, partitions)

    def wish(job: Job) -> tuple[int, int]:
        mode, factor = mode_in(job.partitions), wanted.get(job.id.raw, 0)
        return factor * (mode == "enforce"), factor * (mode == "observe")

    plan = _plan(snapshot, wish, Scale(config.prioritizer.strength).step, config.prioritizer.max_updates)
    return replace(plan, updates={}, would_update={}) if is_paused else plan


def take_back(snapshot: Snapshot) -> dict[str, int]:
    """The updates that clear all of our factors."""
    return _plan(snapshot, lambda _: (0, 0), 0, len(snapshot.jobs)).updates
