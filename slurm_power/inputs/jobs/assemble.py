"""From any layout's batches to one trace."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slurm_power.inputs.jobs.batch import Batch, Label
from slurm_power.inputs.jobs.cells import may_be_serial_days
from slurm_power.inputs.jobs.pools import Pools
from slurm_power.inputs.jobs.sieve import MAX_RUN_S, NO_GPU, YEAR_S, Sieve
from slurm_power.inputs.jobs.source import SHORTER_PERIOD, TraceError
from slurm_power.inputs.jobs.tally import Tally
from slurm_power.inputs.jobs.trace import Ints, Trace
from slurm_power.slurm.records import name_stem

MAX_JOBS = 10_000_000
MAX_GAP_S = 10 * YEAR_S
_COPIED_SHARE = 0.95
_LABELS: tuple[Label, ...] = ("user", "name", "array", "id", "het")

Jobs = dict[str, NDArray[Any]]  # columns of one length, in the file's order


@dataclass(kw_only=True)
class Reading:
    """What a layout's reader returns. It may add notes until its batches run out."""

    layout: str
    batches: Iterator[Batch]
    notes: list[str] = field(default_factory=list)
    place_word: str = "line"
    empty_step: str = "is it the right file?"  # what to do if every row is skipped
    no_rows_step: str = "is it the right file?"
    # The headings of columns whose numbers are taken as seconds only for want of a unit.
    bare_submit: str | None = None
    bare_limit: str | None = None


def assemble(source: str, reading: Reading, wanted: Collection[str]) -> Trace:
    tally, pools = Tally(source, reading.place_word), Pools(wanted)
    jobs = _gather(source, reading, tally, pools)
    tally.check_faults(is_final=True)
    pools.check(source)
    if _count(jobs):
        _drop_repeats(jobs, tally)
        _join_parts(jobs, tally)
    if not _count(jobs):
        raise tally.nothing_left(reading.empty_step if tally.rows else reading.no_rows_step)
    _keep(jobs, np.argsort(jobs["arrival_s"], kind="stable"))
    _check_arrivals(jobs, reading, tally)
    notes = [*reading.notes, *_arrival_notes(jobs), *_settle_limits(jobs, reading, tally), *pools.notes()]
    return Trace(
        source=source,
        layout=reading.layout,
        submit_s=np.round(jobs["arrival_s"] - jobs["arrival_s"][0], 6),
        run_s=jobs["run_s"],
        limit_s=jobs["limit_s"],
        gpus=jobs["gpus"],
        nodes=jobs["nodes"],
        user=_codes(jobs, "user"),
        name=_codes(jobs, "name"),
        array=_codes(jobs, "array"),
        skipped=tally.skipped(),
        notes=notes,
    )


def _gather(source: str, reading: Reading, tally: Tally, pools: Pools) -> Jobs:
    pieces: dict[str, list[NDArray[Any]]] = {}
    count = 0
    for batch in reading.batches:
        for stray in batch.strays:
            tally.add(stray.reason, 1, stray.place, stray.text, stray.step)
        chosen = pools.chosen(batch)
        tally.rows += int(chosen.sum()) + len(batch.strays)
        sieve = Sieve(batch, chosen, tally)
        pools.count(batch, sieve.kept)
        for key, column in _jobs(batch, sieve).items():
            pieces.setdefault(key, []).append(column)
        tally.check_faults(is_final=False)
        if (count := count + int(sieve.kept.sum())) > MAX_JOBS:
            raise TraceError(f"{source} has more than {MAX_JOBS:,} jobs; {SHORTER_PERIOD}, or choose a pool")
    return {key: np.concatenate(pieces.pop(key)) for key in list(pieces)}


def _jobs(batch: Batch, sieve: Sieve) -> Jobs:
    kept = sieve.kept
    submit_s, eligible_s, limit_s = (batch.values(measure)[kept] for measure in ("submit", "eligible", "limit"))
    # A requeue can move the eligible time past the start of the run that it ended.
    is_held = (eligible_s > submit_s) & ~(eligible_s > batch.values("start")[kept])
    gpus = batch.values("gpus")[kept].astype(np.int64)
    return {
        "place": batch.places[kept],
        "arrival_s": np.where(is_held, eligible_s, submit_s),
        "is_held": is_held,
        "run_s": sieve.run_s[kept],
        # To Slurm, 0 is no limit.
        "limit_s": np.where((limit_s > 0) & (limit_s <= MAX_RUN_S), limit_s, np.nan),
        "gpus": gpus,
        # Nodes that held no GPU of the job do not matter here.
        "nodes": np.minimum(np.nan_to_num(batch.values("nodes")[kept]).astype(np.int64), gpus),
    } | {label: _hashes(_texts(batch, label))[kept] for label in _LABELS if label in batch.labels}


def _texts(batch: Batch, label: Label) -> Sequence[str]:
    texts = batch.labels[label]
    if label != "name":
        return texts
    stems = {name: name_stem(name) for name in set(texts)}
    return [stems[name] for name in texts]


def _hashes(texts: Sequence[str]) -> Ints:
    """Eight bytes a job, where millions of different names would take gigabytes. The empty text's hash is 0."""
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _count(jobs: Jobs) -> int:
    return len(jobs.get("place", ()))


def _keep(jobs: Jobs, rows: NDArray[Any]) -> None:
    for key in jobs:
        jobs[key] = jobs[key][rows]


def _drop(jobs: Jobs, rows: Ints, tally: Tally, reason: str) -> None:
    if len(rows):
        tally.add(reason, len(rows), int(jobs["place"][rows.min()]))
        _keep(jobs, np.delete(np.arange(_count(jobs)), rows))


def _drop_repeats(jobs: Jobs, tally: Tally) -> None:
    """Exports of adjoining periods both list the jobs that span the joint. A requeued job's runs differ in time."""
    if "id" not in jobs:
        return
    _, group, sizes = np.unique(jobs["id"], return_inverse=True, return_counts=True)
    rows = np.flatnonzero((sizes[group] > 1) & (jobs["id"] != 0))
    keys = [jobs[key][rows] for key in ("run_s", "arrival_s", "id")]
    order = np.lexsort(keys)
    is_repeat = np.logical_and.reduce([key[order][1:] == key[order][:-1] for key in keys])
    _drop(jobs, rows[order][1:][is_repeat], tally, "repeat an earlier row")


def _join_parts(jobs: Jobs, tally: Tally) -> None:
    """The parts of a heterogeneous job start together, so they are one job."""
    if "het" not in jobs:
        return
    runs: dict[int, int] = {}
    leaders: dict[tuple[int, int], int] = {}
    is_left = np.ones(_count(jobs), np.bool_)
    for row in np.flatnonzero(jobs["het"]).tolist():
        # After a requeue every part comes again.
        run = runs[jobs["id"][row]] = runs.get(jobs["id"][row], 0) + 1
        leader = leaders.setdefault((jobs["het"][row], run), row)
        if leader != row:
            is_left[row] = False
            for key, join in (("gpus", sum), ("nodes", sum), ("run_s", max), ("limit_s", np.max), ("arrival_s", max)):
                jobs[key][leader] = join([jobs[key][leader], jobs[key][row]])
    _keep(jobs, is_left)
    _drop(jobs, np.flatnonzero(jobs["gpus"] == 0), tally, NO_GPU)


def _check_arrivals(jobs: Jobs, reading: Reading, tally: Tally) -> None:
    arrival_s, places = jobs["arrival_s"], jobs["place"]
    if reading.bare_submit and may_be_serial_days(arrival_s):
        step = "format the column as dates, or put the unit in its heading, as in submit_s or submit_days"
        why = f"{reading.bare_submit} {arrival_s[0]:.12g} could be seconds or a spreadsheet's date; {step}"
        raise tally.error(places[0], why)
    gaps_s = np.diff(arrival_s, prepend=arrival_s[0])
    if gaps_s[late := int(gaps_s.argmax())] > MAX_GAP_S:
        gap = f"{gaps_s[late] / YEAR_S:.0f} years after the one before it, at {reading.place_word} {places[late - 1]}"
        raise tally.error(places[late], f"this job was submitted {gap}; check both times and their unit")


def _arrival_notes(jobs: Jobs) -> list[str]:
    if not (held := int(jobs["is_held"].sum())):
        return []
    why = "a job that is held, deferred or dependent is not waiting for GPUs"
    return [f"For {held:,} of the jobs, the arrival is the Eligible time, which is later than Submit: {why}."]


def _settle_limits(jobs: Jobs, reading: Reading, tally: Tally) -> list[str]:
    run_s, limit_s = jobs["run_s"], jobs["limit_s"]
    limited = np.count_nonzero(limit_s > 0)
    if limited and np.count_nonzero(abs(limit_s - run_s) < 1) >= _COPIED_SHARE * limited:
        limit_s[:] = np.nan
        return ["The time limits only copy the durations, which no scheduler knows in advance, so they are ignored."]
    over = np.flatnonzero(run_s > 2 * limit_s)
    if reading.bare_limit and len(over) > limited / 4:
        first = f"{reading.bare_limit} {limit_s[over[0]]:g} is far below the duration, {run_s[over[0]]:g} s"
        step = "if the limits are not in seconds, put the unit in their heading, as in time_limit_min"
        raise tally.error(jobs["place"][over[0]], f"{first}, as in {len(over):,} of {limited:,} rows; {step}")
    return []


def _codes(jobs: Jobs, label: Label) -> Ints:
    """Numbered in order of first appearance, since hashes differ from run to run."""
    codes = np.full(_count(jobs), -1, np.int64)
    if label in jobs:
        is_given = jobs[label] != 0
        _, firsts, groups = np.unique(jobs[label][is_given], return_index=True, return_inverse=True)
        codes[is_given] = firsts.argsort().argsort()[groups]
    return codes
