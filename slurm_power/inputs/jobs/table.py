"""CSV: the public GPU traces, and tables that people write."""

import contextlib
import itertools
import re

import numpy as np

from slurm_power.inputs import SEPARATORS, Column, Headings, SheetError, find_headings
from slurm_power.inputs.jobs.assemble import Reading
from slurm_power.inputs.jobs.batch import Batch, Label, Measure
from slurm_power.inputs.jobs.cells import S_PER_UNIT, Style
from slurm_power.inputs.jobs.columns import (
    DURATIONS,
    INSTANTS,
    Chunk,
    life_stages,
    named,
    read_batches,
    read_numbers,
)
from slurm_power.inputs.jobs.csv_rows import csv_chunks
from slurm_power.inputs.jobs.source import Source, TraceError
from slurm_power.text import printable, quoted

_NAMES = {
    name: spellings.split()
    for name, spellings in {
        "submit": "submit_time submission submission_time submitted submitted_at submitted_time submit_date "
        "arrival arrival_time arrive arrives arrived queued_at",
        "timestamp": "created created_at creation_time",
        "eligible": "eligible_time",
        "start": "start_time started started_at start_date",
        "end": "end_time ended ended_at end_date finish finish_time finished finished_at",
        "duration": "run run_time running_time elapsed elapsed_time elapsed_raw execution_time job_duration",
        "limit": "time_limit walltime_limit wall_limit requested_time req_time requested_walltime max_time",
        "walltime": "",
        "gpus": "gpu num_gpu num_gpus gpu_num gpu_count ngpus ngpu number_of_gpus total_gpus num_chips",
        "requested_gpus": "gpus_requested req_gpus gpu_request",
        "gpus_per_node": "gpu_per_node",
        "nodes": "num_nodes num_node node_num node_count nnodes number_of_nodes",
        "user": "user_name owner",
        "user_id": "uid",
        "name": "job_name",
        "array": "array_id array_job_id",
        "id": "job job_id",
        "state": "status final_status",
        "partition": "",
        "vc": "virtual_cluster",
        "tenant": "",
        "pool": "",
        "cluster": "",
    }.items()
}
# For each measure, the columns that may give it, the best first.
_MEASURES: dict[Measure, tuple[str, ...]] = {
    "submit": ("submit", "timestamp"),
    "eligible": ("eligible",),
    "start": ("start",),
    "end": ("end",),
    "run": ("duration", "walltime"),
    "limit": ("limit", "walltime"),
    "gpus": ("gpus", "requested_gpus", "gpus_per_node"),
    "nodes": ("nodes",),
}
_LABELS: dict[Label, tuple[str, ...]] = {"user": ("user", "user_id"), "name": ("name",), "array": ("array",)}
_POOLS = ("partition", "vc", "tenant", "pool", "cluster")
_TIMES = {name for measure in INSTANTS + DURATIONS for name in _MEASURES[measure]}
# By headings in lower case with no punctuation; the first that fits is taken.
_LAYOUTS = {
    "helios-fleetsim": {"tenant", "submittime", "numchips"},
    "helios": {"vc", "gpunum", "submittime", "duration"},
    "acme": {"gpunum", "nodenum", "submittime", "starttime", "endtime", "gputime"},
    "philly": {"timestamp", "duration", "numgpus", "gputime"},
    "itp": {"jobid", "submissiontime", "duration", "numgpu"},
}
_FORMAT = re.compile(r"utc|gmt|z|local|unix|epoch|iso.*|.*h:mm:ss|yyyy.*", re.IGNORECASE)


def table_headings(source: Source) -> Headings | None:
    """The row that names at least two columns of ours. Spaces separate cells only if nothing else does."""
    for separators in (SEPARATORS, " "):
        with contextlib.suppress(SheetError):
            found = find_headings(
                source.head, source.name, _NAMES, units=S_PER_UNIT, measured=_TIMES, separators=separators
            )
            if sum(column.is_known for column in found.columns) > 1:
                return found
    return None


def read_table(source: Source, headings: Headings) -> Reading:
    table = _Table(source, headings)
    notes = table.notes()
    lines = itertools.chain.from_iterable(run for _, run in source.lines(after=headings.last_line))
    chunks = csv_chunks(source, headings, lines, headings.last_line + 1)
    return Reading(
        layout=table.layout,
        batches=read_batches(source, chunks, table.batch, table.style, notes),
        notes=notes,
        bare_submit=table.bare("submit"),
        bare_limit=table.bare("limit"),
    )


class _Table:
    def __init__(self, source: Source, headings: Headings) -> None:
        self._source = source
        self._headings = headings
        typed = {re.sub(r"[\W_]", "", cell.lower()) for cell in headings.row.cells}
        self.layout = next((layout for layout, marks in _LAYOUTS.items() if marks <= typed), "csv")
        self.style = Style(headings.separator, has_dates=self.layout in ("helios", "acme", "philly"))
        self._units_s: dict[Measure, float] = {"submit": 1e-6} if self.layout == "helios-fleetsim" else {}
        self._measures = self._find_measures()
        self._labels = {label: column for label, names in _LABELS.items() if (column := self._find(*names))}
        self._pools = [column for name in _POOLS if (column := self._find(name))]
        self._state = self._find("state")

    def bare(self, measure: Measure) -> str | None:
        column = self._measures.get(measure)
        is_bare = self.layout == "csv" and column and column.unit.lower() not in S_PER_UNIT
        return named(column) if column and is_bare else None

    def notes(self) -> list[str]:
        bare = " and ".join(filter(None, map(self.bare, DURATIONS)))
        notes = [f"Numbers with no unit under {bare} are taken as seconds."] if bare else []
        # A misspelt heading must not lose the time limits or the users unnoticed.
        unknown = [named(column) for column in self._headings.columns if column.heading and not column.is_known]
        if unknown and self.layout == "csv":
            notes.append(f"These columns are ignored: {printable(', '.join(unknown), 300)}.")
        return notes

    def batch(self, chunk: Chunk) -> Batch:
        numbers = read_numbers(chunk, self._measures, self._units_s, self.style)
        if self._measures["gpus"].name == "gpus_per_node":
            per_node, nodes = numbers["gpus"], numbers["nodes"].values
            with np.errstate(invalid="ignore", over="ignore"):
                numbers["gpus"] = per_node._replace(values=per_node.values * abs(nodes))
        unstarted, unfinished = life_stages(numbers, chunk.texts(self._state) if self._state else None)
        return Batch(
            places=np.array(chunk.lines, np.int64),
            numbers=numbers,
            labels={label: chunk.labels(column) for label, column in self._labels.items()},
            pools=[chunk.texts(column) for column in self._pools],
            unstarted=unstarted,
            unfinished=unfinished,
            strays=chunk.strays,
        )

    def _find_measures(self) -> dict[Measure, Column]:
        found = {measure: column for measure, names in _MEASURES.items() if (column := self._find(*names))}
        has_span = "start" in found and "end" in found
        # Kalos counts the wait into its durations. Beside a start and an end, a walltime is the time asked for.
        if "run" in found and has_span and (self.layout == "acme" or found["run"].name == "walltime"):
            del found["run"]
        if "limit" in found and found["limit"] is found.get("run"):
            del found["limit"]
        is_per_node = "gpus" in found and found["gpus"].name == "gpus_per_node"
        needs = {
            "submit": "submit" in found,
            "duration": "run" in found or has_span,
            "gpus": "gpus" in found,
            "nodes": "nodes" in found or not is_per_node,
        }
        if missing := " or ".join(name for name, is_met in needs.items() if not is_met):
            seen = quoted(self._headings.separator.join(self._headings.row.cells))
            raise self._error(f"no column is headed {missing} in {seen}; add or correct the heading")
        return found

    def _find(self, *names: str) -> Column | None:
        for name in names:
            # gpu_hours is no count of GPUs.
            found = [c for c in self._headings.columns if c.name == name and (name in _TIMES or not _is_amount(c))]
            if len(found) > 1:
                both = f"{quoted(found[0].heading)} and {quoted(found[1].heading)}"
                raise self._error(f"{both} both head the column {name}; remove or rename one")
            if found:
                return self._checked(found[0])
        return None

    def _checked(self, column: Column) -> Column:
        unit = column.unit
        if column.name in _TIMES and unit and unit.lower() not in S_PER_UNIT and not _FORMAT.fullmatch(unit):
            raise self._error(
                f"{quoted(unit)} in {quoted(column.heading)} is not a unit of time; use ms, s, min, h or d"
            )
        return column

    def _error(self, why: str) -> TraceError:
        return self._source.error(why, self._headings.row.line)


def _is_amount(column: Column) -> bool:
    return column.unit.lower() in {*S_PER_UNIT, "%", "gb", "gib", "mb", "mib", "w", "pernode"}
