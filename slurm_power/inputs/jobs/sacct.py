"""The output of `sacct --parsable2` and `sacct --parsable`."""

import functools
import itertools
import re
from collections.abc import Sequence

import numpy as np

from slurm_power.inputs import Column, Headings
from slurm_power.inputs.jobs.assemble import Reading
from slurm_power.inputs.jobs.batch import MISSING, UNREADABLE, Batch, Label, Mask, Measure, Numbers, each, where
from slurm_power.inputs.jobs.cells import NO_VALUE, Style
from slurm_power.inputs.jobs.columns import Chunk, life_stages, read_batches, read_numbers
from slurm_power.inputs.jobs.sacct_rows import EXPORT, Splitter, first_column
from slurm_power.inputs.jobs.source import Source
from slurm_power.slurm.tres import gpu_count
from slurm_power.text import quoted

EMPTY_STEP = "check the period, and that AccountingStorageTRES in slurm.conf has gres/gpu"
_NO_ROWS_STEP = "check the period, and note that a row with a point in its JobID is a job step"
# For each measure, the fields that may give it, the best first.
_MEASURES: dict[Measure, tuple[str, ...]] = {
    "submit": ("submit", "eligible"),
    "eligible": ("eligible",),
    "start": ("start",),
    "end": ("end",),
    "run": ("elapsedraw", "elapsed"),
    "limit": ("timelimitraw", "timelimit"),
    "nodes": ("nnodes", "allocnodes"),
}
_GPU_ITEM = re.compile(r"(?:gres[:/])?gpu(?:[:=].*)?")
_GPU_COUNT = re.compile(r"[^=]+(?:=[0-9]{1,12})?")
_NODE_COUNT = re.compile(r"(?:^|,)node=([0-9]{1,12})(?:,|$)")


def read_sacct(source: Source, headings: Headings) -> Reading:
    fields = _Fields(source, headings)
    notes = [] if fields.has_ids else ["With no JobID column, job steps and arrays are not told apart for certain."]
    batches = read_batches(source, Splitter(source, headings).chunks(), fields.batch, fields.style, notes)
    return Reading(layout="sacct", batches=batches, notes=notes, empty_step=EMPTY_STEP, no_rows_step=_NO_ROWS_STEP)


class WithoutSteps:
    """Keeps the rows that are jobs. Give it one file's chunks, in order."""

    def __init__(self, headings: Headings) -> None:
        self._id = first_column(headings, "jobid", "jobidraw")
        self._owner = first_column(headings, "user", "partition")
        self._last_job: str | None = None  # its steps may be in the next chunk

    def __call__(self, chunk: Chunk) -> Chunk:
        ids = chunk.texts(self._id) if self._id else [""] * len(chunk.rows)
        is_job = ["." not in job.partition("[")[0] for job in ids]
        # A spreadsheet turns step 12.0 into 12, but a step has no user and no partition.
        if (column := self._owner) and "" in (owners := chunk.texts(column)):
            known = {self._last_job, *itertools.compress(ids, owners)}
            is_job = [
                kept and bool(owner or job not in known) for kept, job, owner in zip(is_job, ids, owners, strict=True)
            ]
        self._last_job = next(itertools.compress(ids[::-1], is_job[::-1]), self._last_job)
        return Chunk(
            list(itertools.compress(chunk.lines, is_job)), list(itertools.compress(chunk.rows, is_job)), chunk.strays
        )


class _Fields:
    def __init__(self, source: Source, headings: Headings) -> None:
        self._find = functools.partial(first_column, headings)
        self._measures = {measure: column for measure, names in _MEASURES.items() if (column := self._find(*names))}
        self._tres = self._all("alloctres", "allocgres", "reqtres")
        self._id = self._find("jobid", "jobidraw")
        self._without_steps = WithoutSteps(headings)
        self.has_ids = self._id is not None
        self.style = Style(headings.separator, has_dates=True, is_whole=True)
        needs = {
            "Submit": "submit" in self._measures,
            "ElapsedRaw": "run" in self._measures or self._measures.keys() >= {"start", "end"},
            "AllocTRES": bool(self._tres),
        }
        if missing := " or ".join(name for name, is_met in needs.items() if not is_met):
            seen = quoted(headings.separator.join(headings.row.cells))
            raise source.error(f"there is no {missing} in {seen}; export with: {EXPORT}", headings.row.line)

    def _all(self, *names: str) -> list[Column]:
        return [column for name in names if (column := self._find(name))]

    def batch(self, chunk: Chunk) -> Batch:
        chunk = self._without_steps(chunk)
        numbers = read_numbers(chunk, self._measures, {"limit": 60}, self.style)
        tres = {column.name: chunk.texts(column) for column in self._tres}
        numbers["gpus"] = self._gpus(tres)
        if "nodes" not in numbers and (lists := tres.get("alloctres") or tres.get("reqtres")):
            numbers["nodes"] = Numbers("node", each(lists, _node_count), lists)
        states = chunk.texts(column) if (column := self._find("state")) else None
        unstarted, unfinished = life_stages(numbers, states)
        return Batch(
            places=np.array(chunk.lines, np.int64),
            numbers=numbers,
            labels=self._labels(chunk),
            pools=[chunk.texts(column) for column in self._all("partition", "cluster")],
            unstarted=unstarted | self._never_placed(chunk, numbers, tres, states),
            unfinished=unfinished,
            strays=chunk.strays,
        )

    def _gpus(self, tres: dict[str, list[str]]) -> Numbers:
        """From the first field that names any. Before 20.11, a site could account for GPUs in AllocGRES alone."""
        first, *others = self._tres
        texts = tres[first.name]
        counts = each(texts, gpus_in)
        for column in others:
            counts = np.where(counts == 0, each(tres[column.name], gpus_in), counts)
        return Numbers(first.heading, counts, texts)

    def _never_placed(
        self, chunk: Chunk, numbers: dict[Measure, Numbers], tres: dict[str, list[str]], states: list[str] | None
    ) -> Mask:
        """Before 22.05, a job that was cancelled while pending has its end as its start."""
        is_instant: Mask = (
            numbers["run"].values == 0 if "run" in numbers else numbers["start"].values == numbers["end"].values
        )
        if "alloctres" in tres:
            is_unplaced = ~where(tres["alloctres"], bool)
        elif column := self._find("nodelist"):
            is_unplaced = where(chunk.texts(column), lambda nodes: nodes.lower() == "none assigned")
        else:
            is_unplaced = where(
                states or [""] * len(chunk.rows), lambda state: state.upper().startswith(("CA", "DEAD"))
            )
        return is_unplaced & is_instant

    def _labels(self, chunk: Chunk) -> dict[Label, Sequence[str]]:
        labels: dict[Label, Sequence[str]] = {}
        if column := self._find("user", "uid"):
            labels["user"] = chunk.labels(column)
        if column := self._find("jobname"):
            labels["name"] = chunk.labels(column)
        if self._id:
            ids = chunk.texts(self._id)
            labels["array"] = [job.partition("_")[0] if "_" in job else "" for job in ids]
            labels["het"] = [job.partition("+")[0] if "+" in job else "" for job in ids]
            labels["id"] = ids
        if self._id and (column := self._find("cluster")):
            clusters = chunk.texts(column)
            for label in ("id", "array", "het"):
                labels[label] = [job and f"{job} {on}" for job, on in zip(labels[label], clusters, strict=True)]
        return labels


@functools.lru_cache(maxsize=2**14)
def gpus_in(tres: str) -> float:
    tres = re.sub(r"\([^()]*\)", "", tres.lower()) if "(" in tres else tres.lower()
    if "gpu" not in tres:
        return 0 if "=" in tres or ":" in tres or tres in NO_VALUE else UNREADABLE
    # Lists differ mostly in their memory, so the GPUs' part alone repeats far more often.
    return _count_items(",".join([item.strip() for item in tres.split(",") if "gpu" in item]))


@functools.lru_cache(maxsize=4096)
def _count_items(items: str) -> float:
    items = re.sub(r"=([0-9]{1,4}(?:\.[0-9]{1,2})?)k\b", lambda kilo: f"={round(float(kilo[1]) * 1024)}", items)
    is_garbled = any(_GPU_ITEM.fullmatch(item) and not _GPU_COUNT.fullmatch(item) for item in items.split(","))
    return UNREADABLE if is_garbled or re.search("[0-9]{13}", items) else gpu_count(items)


@functools.lru_cache(maxsize=2**14)
def _node_count(tres: str) -> float:
    return int(match[1]) if (match := _NODE_COUNT.search(tres.lower())) else MISSING
