"""Every run of every job that sacct lists, with its nodes and how it ended: requeued and running ones too."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slurm_power.inputs import Headings
from slurm_power.inputs.jobs import dates
from slurm_power.inputs.jobs.batch import Batch, Label, Measure, Numbers, each
from slurm_power.inputs.jobs.cells import NO_VALUE, Style
from slurm_power.inputs.jobs.columns import Chunk, read_batches, read_numbers
from slurm_power.inputs.jobs.read import json_start, refuse_fixed_width
from slurm_power.inputs.jobs.sacct import WithoutSteps, gpus_in
from slurm_power.inputs.jobs.sacct_json import read_sacct_json
from slurm_power.inputs.jobs.sacct_rows import Splitter, first_column, sacct_headings
from slurm_power.inputs.jobs.source import Source
from slurm_power.inputs.jobs.tally import Tally
from slurm_power.slurm import hostlist
from slurm_power.text import quoted

FIELDS = "JobID,User,Account,Start,End,ElapsedRaw,State,AllocTRES,NodeList"
OPTIONS = ("--allocations", "--duplicates", "--parsable2")
EXPORT = f"sacct --allusers {' '.join(OPTIONS)} --starttime=now-90days --format={FIELDS}"
_MEASURES: dict[Measure, tuple[str, ...]] = {"start": ("start",), "end": ("end",), "run": ("elapsedraw", "elapsed")}
_LABELS: dict[Label, tuple[str, ...]] = {
    "job": ("jobid", "jobidraw"),
    "cluster": ("cluster",),
    "user": ("user", "uid"),
    "account": ("account",),
    "state": ("state",),
    "nodes": ("nodelist",),
    "failed_node": ("failednode",),
}
_NO_NODES = NO_VALUE | {"none assigned"}
_INSTANTS_S = (6e8, 4.2e9)  # 1989 to 2103


class Attempt(NamedTuple):
    job: str
    cluster: str
    user: str
    account: str
    state: str  # its first word, in capitals
    nodes: tuple[str, ...]
    failed_node: str  # from Slurm 23.02
    gpus: int
    started_s: float
    ended_s: float  # NaN if it still ran, for a time that is unknown
    has_zone: bool  # If not, its times were read as if in UTC.


class AttemptReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._style: Style | None = None
        self._expand = functools.lru_cache(maxsize=2**16)(lambda text: tuple(hostlist.expand(text)))
        if (start := json_start(source)) is not None:
            self._batches = read_sacct_json(source, start, with_outcomes=True).batches
        else:
            self._batches = self._parsable()
        self.tally = Tally(source.name, "line" if start is None else "record")

    def _parsable(self) -> Iterator[Batch]:
        source = self._source
        refuse_fixed_width(source, EXPORT)
        if not (headings := sacct_headings(source, is_certain=True)):
            raise source.error(f"has no row of sacct's headings; export with: {EXPORT}")
        needs = {"JobID": _LABELS["job"], "Start": ("start",), "State": ("state",), "NodeList": ("nodelist",)}
        needs["End"] = ("end", *_MEASURES["run"])
        if missing := " or ".join(name for name, names in needs.items() if not first_column(headings, *names)):
            seen = quoted(headings.separator.join(headings.row.cells))
            raise source.error(f"there is no {missing} in {seen}; export with: {EXPORT}", headings.row.line)
        self._style = style = Style(headings.separator, has_dates=True, is_whole=True)
        read = functools.partial(_batch, headings, style, WithoutSteps(headings))
        return read_batches(source, Splitter(source, headings).chunks(), read, style, [])

    def attempts(self) -> Iterator[Attempt]:
        """Rows that make no sense go into `tally`, which refuses the file if they are many."""
        for batch in self._batches:
            self.tally.rows += len(batch.places) + len(batch.strays)
            for stray in batch.strays:
                self.tally.add(stray.reason, 1, stray.place, stray.text, stray.step and f"export with: {EXPORT}")
            yield from self._attempts_in(batch)
            self.tally.check_faults(is_final=False)
        self.tally.check_faults(is_final=True)

    def _attempts_in(self, batch: Batch) -> Iterator[Attempt]:
        has_zone = not self._style or self._style.clock != dates.LOCAL
        start_s, end_s = batch.values("start"), batch.values("end")
        end_s = np.where(np.isnan(end_s), start_s + batch.values("run"), end_s)
        gpus = np.clip(np.nan_to_num(batch.values("gpus")), 0, 10**7).astype(np.int64)
        labels = [batch.labels.get(label, [""] * len(batch.places)) for label in _LABELS]
        rows = zip(batch.places.tolist(), start_s.tolist(), end_s.tolist(), gpus.tolist(), *labels, strict=True)
        for row, (place, start, end, count, job, cluster, user, account, state, nodes, failed) in enumerate(rows):
            if math.isnan(start) or nodes.lower() in _NO_NODES:
                continue  # It never started.
            if not _INSTANTS_S[0] < start < _INSTANTS_S[1] or end < start - 3600 or end > _INSTANTS_S[1]:
                shown = ", ".join(
                    batch.numbers[measure].shown(row) for measure in _MEASURES if measure in batch.numbers
                )
                self.tally.add("have unusable times", 1, place, shown, "write them like 2026-03-01T08:00:05")
            elif names := self._nodes(place, nodes):
                # Local times can run backwards for an hour, when the clocks do.
                end = start if end < start else end
                state = state.partition(" ")[0].upper()
                yield Attempt(job, cluster, user, account, state, names, failed, count, start, end, has_zone)

    def _nodes(self, place: int, text: str) -> tuple[str, ...]:
        try:
            return self._expand(text)
        except ValueError:
            self.tally.add("have an unusable NodeList", 1, place, quoted(text), f"export with: {EXPORT}")
            return ()


def _batch(headings: Headings, style: Style, without_steps: WithoutSteps, chunk: Chunk) -> Batch:
    find = functools.partial(first_column, headings)
    chunk = without_steps(chunk)
    numbers = read_numbers(chunk, {m: c for m, names in _MEASURES.items() if (c := find(*names))}, {}, style)
    if column := find("alloctres", "allocgres", "reqtres"):
        numbers["gpus"] = Numbers(column.heading, each(texts := chunk.texts(column), gpus_in), texts)
    nothing = np.zeros(len(chunk.rows), np.bool_)
    return Batch(
        places=np.array(chunk.lines, np.int64),
        numbers=numbers,
        labels={label: chunk.labels(column) for label, names in _LABELS.items() if (column := find(*names))},
        pools=[],
        unstarted=nothing,
        unfinished=nothing,
        strays=chunk.strays,
    )
