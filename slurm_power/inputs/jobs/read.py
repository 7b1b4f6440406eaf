"""Reads a job history as a trace of its finished GPU jobs. The rules are the same for every layout."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slurm_power.inputs.jobs.layouts import INSTANTS, Batch, Layout, find_layout
from slurm_power.inputs.jobs.trace import Ints, JobTrace
from slurm_power.inputs.skipped import SkippedRows
from slurm_power.inputs.source import Progress, open_source
from slurm_power.inputs.table import Chunk, Table
from slurm_power.inputs.values import Floats, Mask, may_be_serial_days, where
from slurm_power.slurm.records import name_stem
from slurm_power.text import quoted, some_of

YEAR_S = 365 * 86_400
MAX_JOBS = 10_000_000
MAX_GPUS = 10_000_000
MAX_RUN_S = 5 * YEAR_S
MAX_GAP_S = 10 * YEAR_S
_COPIED_LIMITS_SHARE = 0.95
_MAX_POOLS_COUNTED = 10_000
_NO_GPU = "used no GPU"
_TIME_STEP = "write seconds, or a date like 2026-03-01 08:00:05, and put any other unit in the heading, as in submit_ms"
_DURATION_STEP = "write it like 5400, 90m or 1:30:00, from 0 to 5 years"
_COUNT_STEP = f"write a whole number from 0 to {MAX_GPUS:,}"
# By field: what messages call it, its highest value, and what to do about a bad one.
_RANGES = {
    **{field: (f"{field} time", 133 * YEAR_S, _TIME_STEP) for field in INSTANTS},
    "run": ("duration", MAX_RUN_S, _DURATION_STEP),
    "limit": ("time limit", np.inf, _DURATION_STEP + ", or leave it empty"),
    "gpus": ("GPU count", MAX_GPUS, _COUNT_STEP),
    "nodes": ("node count", MAX_GPUS, _COUNT_STEP + ", or leave it empty"),
}

_Jobs = dict[str, NDArray[Any]]  # columns of one length


def read_trace(path: Path, *, pools: Collection[str] = (), progress: Progress | None = None) -> JobTrace:
    """`pools` keeps only the jobs of those partitions, clusters or tenants."""
    with open_source(path, progress) as source:
        layout = find_layout(source)
        chooser, skipped = _PoolChooser(layout.table, pools), layout.table.skipped
        jobs = _gather(layout, chooser)
    skipped.check()
    chooser.check()
    if "id" in jobs:
        _drop_repeats(jobs, skipped)
        _join_heterogeneous(jobs, skipped)
    if not len(jobs.get("place", ())):
        raise skipped.nothing_left(
            "has no finished GPU job" if skipped.rows else "lists no jobs", layout.step_if_no_jobs
        )
    _keep(jobs, np.argsort(jobs["arrival_s"], kind="stable"))
    notes = [*layout.notes, *_check_arrivals(jobs, layout), *_check_limits(jobs, layout), *chooser.notes()]
    return JobTrace(
        source=source.name,
        layout=layout.name,
        submit_s=np.round(jobs["arrival_s"] - jobs["arrival_s"][0], 6),
        run_s=jobs["run_s"],
        limit_s=jobs["limit_s"],
        gpus=jobs["gpus"],
        nodes=jobs["nodes"],
        user=_codes(jobs, "user"),
        name=_codes(jobs, "name"),
        array=_codes(jobs, "array"),
        skipped=skipped.skipped(),
        notes=notes,
    )


class _PoolChooser:
    """Chooses among the partitions, virtual clusters or tenants that one file holds."""

    def __init__(self, table: Table, wanted: Collection[str]) -> None:
        self._source, self._wanted, self._unseen = table.source, set(wanted), set(wanted)
        columns = filter(None, map(table.first, ("partition", "vc", "tenant", "pool", "cluster")))
        self._jobs = {column: Counter[str]() for column in columns}

    def chosen(self, chunk: Chunk) -> Mask:
        is_chosen = np.full(len(chunk.lines), not self._wanted)
        for texts in map(chunk.texts, self._jobs):
            self._unseen.difference_update(texts)
            is_chosen |= where(texts, self._wanted.__contains__)
        return is_chosen

    def count(self, chunk: Chunk, is_kept: Mask) -> None:
        """With a choice made, the pools of all rows are counted, to offer them if the choice is wrong."""
        for column, jobs in self._jobs.items():
            if len(jobs) < _MAX_POOLS_COUNTED:
                jobs.update(chunk.texts(column) if self._wanted else itertools.compress(chunk.texts(column), is_kept))

    def check(self) -> None:
        if self._unseen:
            # A job that is pending in several partitions lists them all.
            names = sorted({name for jobs in self._jobs.values() for name in jobs if name and "," not in name})
            step = f"choose from {some_of(names, 30)}" if names else "it names none, so choose none"
            raise self._source.error(f"has no pool {quoted(min(self._unseen))}; {step}")

    def notes(self) -> Iterator[str]:
        for jobs in self._jobs.values():
            names = [f"{name} ({count:,})" for name, count in jobs.most_common() if name]
            if len(names) > 1 and not self._wanted:
                yield f"The jobs of {len(names):,} pools are taken together: {some_of(names, 30)}."


class _JobFilter:
    """Narrows `is_kept` to a batch's finished GPU jobs, and counts each other row under its first reason."""

    def __init__(self, layout: Layout, batch: Batch, is_chosen: Mask) -> None:
        self._layout, self._batch, self.is_kept = layout, batch, is_chosen
        # Even a pending job has a submit time, so a row without one is no job at all.
        self._check("submit", is_needed=True)
        self._skip("never started", layout.never_started(batch))
        self._skip("had not ended", layout.not_ended(batch))
        self._check("gpus", is_needed=True)
        # A part of a heterogeneous job is judged when the parts are joined.
        self._skip(_NO_GPU, (batch.numbers["gpus"] == 0) & ~where(batch.texts("het"), bool))
        self.run_s = self._run_s()
        for field in ("eligible", "limit", "nodes"):
            self._check(field, is_needed=False)

    def _run_s(self) -> Floats:
        numbers = self._batch.numbers
        if "run" in numbers:
            self._check("run", is_needed=True)
            return numbers["run"]
        self._check("start", is_needed=True)
        self._check("end", is_needed=True)
        run_s = np.where(self.is_kept, numbers["end"], 0) - np.where(self.is_kept, numbers["start"], 0)
        self._skip("end before they start", run_s < 0, ["start", "end"], "check both times")
        self._skip("last over 5 years", run_s > MAX_RUN_S, ["start", "end"], "check both times")
        return run_s

    def _check(self, field: str, *, is_needed: bool) -> None:
        values, (noun, highest, step) = self._batch.values(field), _RANGES[field]
        is_wrong = (values < 0) | (values > highest)
        if field in ("gpus", "nodes"):
            is_wrong |= np.floor(values) < values
        self._skip(f"have an unusable {noun}", is_wrong, [field], step)
        if is_needed:
            self._skip(f"have no {noun}", np.isnan(values), [field], step)

    def _skip(self, reason: str, is_skipped: Mask, fields: Sequence[str] = (), step: str = "") -> None:
        if len(rows := np.flatnonzero(is_skipped & self.is_kept)):
            chunk, first = self._batch.chunk, int(rows[0])
            shown = ", ".join(chunk.shown(first, self._layout.fields[field]) for field in fields)
            self._layout.table.skipped.add(reason, len(rows), chunk.lines[first], shown, step)
            self.is_kept = self.is_kept & ~is_skipped


def _gather(layout: Layout, chooser: _PoolChooser) -> _Jobs:
    pieces: dict[str, list[NDArray[Any]]] = defaultdict(list)
    count = 0
    with layout.values.stopping_at_ambiguity():
        for batch in layout.batches():
            is_chosen = chooser.chosen(batch.chunk)
            layout.table.skipped.rows += int(is_chosen.sum())
            kept = _JobFilter(layout, batch, is_chosen)
            chooser.count(batch.chunk, kept.is_kept)
            for key, column in _jobs_of(batch, kept.is_kept, kept.run_s).items():
                pieces[key].append(column)
            if (count := count + int(kept.is_kept.sum())) > MAX_JOBS:
                why = f"has more than {MAX_JOBS:,} jobs; export a shorter period, or choose a pool"
                raise layout.table.source.error(why)
    return {key: np.concatenate(pieces.pop(key)) for key in list(pieces)}


def _jobs_of(batch: Batch, is_kept: Mask, run_s: Floats) -> _Jobs:
    submit_s, eligible_s, limit_s = (batch.values(field)[is_kept] for field in ("submit", "eligible", "limit"))
    # A requeue can move the eligible time past the start of the run that it ended.
    is_held = (eligible_s > submit_s) & ~(eligible_s > batch.values("start")[is_kept])
    gpus = batch.values("gpus")[is_kept].astype(np.int64)
    jobs = {
        "place": np.array(batch.chunk.lines, np.int64)[is_kept],
        "arrival_s": np.where(is_held, eligible_s, submit_s),
        "is_held": is_held,
        "run_s": run_s[is_kept],
        "limit_s": np.where((limit_s > 0) & (limit_s <= MAX_RUN_S), limit_s, np.nan),  # To Slurm, 0 is no limit.
        "gpus": gpus,
        # Nodes that held no GPU of the job do not matter here.
        "nodes": np.minimum(np.nan_to_num(batch.values("nodes")[is_kept]).astype(np.int64), gpus),
    }
    for field, texts in batch.labels.items():
        if field == "name":
            stems = {name: name_stem(name) for name in set(texts)}
            texts = [stems[name] for name in texts]
        # Eight bytes a job, where millions of different names would take gigabytes. The empty text's hash is 0.
        jobs[field] = np.fromiter(map(hash, texts), np.int64, len(texts))[is_kept]
    return jobs


def _keep(jobs: _Jobs, rows: NDArray[Any]) -> None:
    for key in jobs:
        jobs[key] = jobs[key][rows]


def _drop(jobs: _Jobs, rows: Ints, skipped: SkippedRows, reason: str) -> None:
    if len(rows):
        skipped.add(reason, len(rows), int(jobs["place"][rows.min()]))
        _keep(jobs, np.delete(np.arange(len(jobs["place"])), rows))


def _drop_repeats(jobs: _Jobs, skipped: SkippedRows) -> None:
    """Exports of adjoining periods both list the jobs that span the joint. A requeued job's runs differ in time."""
    _, group, sizes = np.unique(jobs["id"], return_inverse=True, return_counts=True)
    rows = np.flatnonzero((sizes[group] > 1) & (jobs["id"] != 0))
    keys = [jobs[key][rows] for key in ("run_s", "arrival_s", "id")]
    order = np.lexsort(keys)
    is_repeat = np.logical_and.reduce([key[order][1:] == key[order][:-1] for key in keys])
    _drop(jobs, rows[order][1:][is_repeat], skipped, "repeat an earlier row")


def _join_heterogeneous(jobs: _Jobs, skipped: SkippedRows) -> None:
    """The parts of a heterogeneous job start together, so they are one job."""
    runs: Counter[int] = Counter()
    leaders: dict[tuple[int, int], int] = {}
    is_left = np.ones(len(jobs["place"]), np.bool_)
    for row in np.flatnonzero(jobs["het"]).tolist():
        runs[jobs["id"][row]] += 1  # After a requeue every part comes again.
        leader = leaders.setdefault((jobs["het"][row], runs[jobs["id"][row]]), row)
        if leader != row:
            is_left[row] = False
            for key, join in (("gpus", sum), ("nodes", sum), ("run_s", max), ("limit_s", np.max), ("arrival_s", max)):
                jobs[key][leader] = join([jobs[key][leader], jobs[key][row]])
    _keep(jobs, is_left)
    _drop(jobs, np.flatnonzero(jobs["gpus"] == 0), skipped, _NO_GPU)


def _check_arrivals(jobs: _Jobs, layout: Layout) -> list[str]:
    """Refuses times that are surely misread, and returns notes."""
    arrival_s, places, source = jobs["arrival_s"], jobs["place"], layout.table.source
    if (heading := layout.unitless_heading("submit")) and may_be_serial_days(arrival_s):
        step = "format the column as dates, or put the unit in its heading, as in submit_s or submit_days"
        raise source.error(f"{heading} {arrival_s[0]:.12g} could be seconds or a spreadsheet's date; {step}", places[0])
    gaps_s = np.diff(arrival_s, prepend=arrival_s[0])
    if gaps_s[late := int(gaps_s.argmax())] > MAX_GAP_S:
        gap = f"{gaps_s[late] / YEAR_S:.0f} years after the one before it, at {source.place_word} {places[late - 1]}"
        raise source.error(f"this job was submitted {gap}; check both times and their unit", places[late])
    notes = []
    if layout.values.lacks_seconds:
        notes.append("The dates have no seconds, which a spreadsheet may have dropped, so short waits are rough.")
    if held := int(jobs["is_held"].sum()):
        why = "a job that is held, deferred or dependent is not waiting for GPUs"
        notes.append(f"For {held:,} of the jobs, the arrival is the Eligible time, which is later than Submit: {why}.")
    return notes


def _check_limits(jobs: _Jobs, layout: Layout) -> list[str]:
    """Clears limits that would tell a policy the future, refuses ones in the wrong unit, and returns notes."""
    run_s, limit_s = jobs["run_s"], jobs["limit_s"]
    limited = np.count_nonzero(limit_s > 0)
    if limited and np.count_nonzero(abs(limit_s - run_s) < 1) >= _COPIED_LIMITS_SHARE * limited:
        limit_s[:] = np.nan
        return ["The time limits only copy the durations, which no scheduler knows in advance, so they are ignored."]
    over = np.flatnonzero(run_s > 2 * limit_s)
    if (heading := layout.unitless_heading("limit")) and len(over) > limited / 4:
        first = f"{heading} {limit_s[over[0]]:g} is far below the duration, {run_s[over[0]]:g} s"
        step = "if the limits are not in seconds, put the unit in their heading, as in time_limit_min"
        why = f"{first}, as in {len(over):,} of {limited:,} rows; {step}"
        raise layout.table.source.error(why, jobs["place"][over[0]])
    return []


def _codes(jobs: _Jobs, field: str) -> Ints:
    """Numbered in order of first appearance, since hashes differ from run to run."""
    codes = np.full(len(jobs["place"]), -1, np.int64)
    if field in jobs:
        is_given = jobs[field] != 0
        _, firsts, groups = np.unique(jobs[field][is_given], return_index=True, return_inverse=True)
        codes[is_given] = firsts.argsort().argsort()[groups]
    return codes
