"""Finds which layout a job history has, and reads its columns as batches of jobs that are not yet judged."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from slurm_power.inputs.jobs import sacct
from slurm_power.inputs.source import Source
from slurm_power.inputs.table import MAX_TITLE_ROWS, Chunk, Column, ColumnMap, Record, Table, find_table, heading_key
from slurm_power.inputs.values import MISSING, NO_VALUE, S_PER_UNIT, TIME_FORMAT, Floats, Mask, ValueReader, each, where
from slurm_power.text import printable, quoted

INSTANTS = ("submit", "eligible", "start", "end")
DURATIONS = ("run", "limit")
_WAITING = re.compile(r"(?:pending|pd|queued|waiting|revoked|rv|requeue_hold|requeue_fed)\b", re.IGNORECASE)
_RUNNING = re.compile(r"(?:running|r|suspended|s|configuring|cf|stopped|st)\b", re.IGNORECASE)

_CSV_SPELLINGS = {
    "submit": "submit time, submission, submission time, submitted, submitted at, submitted time, submit date, "
    "arrival, arrival time, arrive, arrives, arrived, queued at",
    "timestamp": "created, created at, creation time",
    "eligible": "eligible time",
    "start": "start time, started, started at, start date",
    "end": "end time, ended, ended at, end date, finish, finish time, finished, finished at",
    "duration": "run, run time, running time, elapsed, elapsed time, elapsed raw, execution time, job duration",
    "limit": "time limit, walltime limit, wall limit, requested time, req time, requested walltime, max time",
    "walltime": "",
    "gpus": "gpu, num gpu, num gpus, gpu num, gpu count, ngpus, ngpu, number of gpus, total gpus, num chips",
    "requested_gpus": "gpus requested, req gpus, gpu request",
    "gpus_per_node": "gpu per node",
    "nodes": "num nodes, num node, node num, node count, nnodes, number of nodes",
    "user": "user name, owner",
    "user_id": "uid",
    "name": "job name",
    "array": "array id, array job id",
    "id": "job, job id",
    "state": "status, final status",
    "vc": "virtual cluster",
    **dict.fromkeys(("partition", "tenant", "pool", "cluster"), ""),
}
_CSV_TIMES = ("submit", "timestamp", "eligible", "start", "end", "duration", "limit", "walltime")
_CSV_COLUMNS = ColumnMap(_CSV_SPELLINGS, measured=_CSV_TIMES, units=S_PER_UNIT)
# For each field of a job, the columns that may give it, the best first.
_CSV_FIELDS = {
    **{field: field for field in ("eligible", "start", "end", "nodes", "name", "array", "state")},
    "submit": "submit timestamp",
    "run": "duration walltime",
    "limit": "limit walltime",
    "gpus": "gpus requested_gpus gpus_per_node",
    "user": "user user_id",
}
SACCT_FIELDS = {
    **{field: field for field in ("eligible", "start", "end", "state", "array", "het")},
    "submit": "submit eligible",
    "run": "elapsedraw elapsed",
    "limit": "timelimitraw timelimit",
    "gpus": "alloctres allocgres reqtres",
    "nodes": "nnodes allocnodes alloctres reqtres",
    "user": "user uid",
    "name": "jobname",
    "id": "jobid jobidraw",
}
# The public traces, by their headings. The first that fits is taken.
_PUBLIC_LAYOUTS = {
    "helios-fleetsim": {"tenant", "submittime", "numchips"},
    "helios": {"vc", "gpunum", "submittime", "duration"},
    "acme": {"gpunum", "nodenum", "submittime", "starttime", "endtime", "gputime"},
    "philly": {"timestamp", "duration", "numgpus", "gputime"},
    "itp": {"jobid", "submissiontime", "duration", "numgpu"},
}
# `gpu_hours` and `GPU (%)` are no counts of GPUs.
_AMOUNT_UNITS = {*S_PER_UNIT, "%", "gb", "gib", "mb", "mib", "w", "pernode"}
_TRES = ("alloctres", "allocgres", "reqtres")
_SWF_WIDTH = 18
# The Standard Workload Format's fields, numbered from 1 as in its definition.
_SWF_FIELDS = {"submit": 2, "run": 4, "gpus": 5, "limit": 9, "user": 12, "name": 14, "partition": 16, "state": 11}
_SWF_JOB = re.compile(rf"(?:-?[0-9][0-9.,e+]*\s+){{{_SWF_WIDTH - 1}}}-?[0-9.]+")
_SWF_HEADER = re.compile(r";\s*(?:Version|Computer|MaxProcs|MaxJobs|UnixStartTime)\s*:", re.IGNORECASE)


@dataclass
class Batch:
    chunk: Chunk
    numbers: dict[str, Floats]  # by field, in seconds or as counts
    labels: dict[str, list[str]]  # by field; an empty text stands for none

    def values(self, field: str) -> Floats:
        return self.numbers[field] if field in self.numbers else np.full(len(self.chunk.lines), MISSING)

    def texts(self, field: str) -> list[str]:
        return self.labels.get(field) or [""] * len(self.chunk.lines)


class Layout:
    """A table, and which of its columns gives which field of a job."""

    step_if_no_jobs = "is it the right file?"

    def __init__(self, name: str, table: Table, fields: dict[str, Column], values: ValueReader) -> None:
        self.name, self.table, self.fields, self.values = name, table, fields, values
        self.notes: list[str] = []

    def batches(self) -> Iterator[Batch]:
        return map(self._batch, self.table.chunks())

    def unitless_heading(self, field: str) -> str | None:
        """The heading of a column whose numbers are taken as seconds only for want of a unit."""
        column = self.fields.get(field)
        if self.name == "csv" and column and column.unit.lower() not in S_PER_UNIT:
            return printable(column.heading, 60)
        return None

    def never_started(self, batch: Batch) -> Mask:
        is_waiting = where(batch.texts("state"), _WAITING.match)
        if "start" in self.fields:
            is_waiting |= np.isnan(batch.numbers["start"]) & ~(batch.values("run") > 0)
        return is_waiting

    def not_ended(self, batch: Batch) -> Mask:
        is_running = where(batch.texts("state"), _RUNNING.match)
        if "end" in self.fields:
            is_running |= np.isnan(batch.numbers["end"])
        return is_running

    def _batch(self, chunk: Chunk) -> Batch:
        numbers, labels = {}, {}
        for field, column in self.fields.items():
            texts = chunk.texts(column)
            if field in INSTANTS:
                numbers[field] = self.values.instants_s(texts, column)
            elif field in DURATIONS:
                numbers[field] = self.values.durations_s(texts, column, is_limit=field == "limit")
            elif column.name in _TRES:
                numbers[field] = each(texts, sacct.gpus_in if field == "gpus" else sacct.nodes_in)
            elif field in ("gpus", "nodes"):
                numbers[field] = self.values.counts(texts, column)
            else:
                blanks = {text: "" for text in set(texts) if len(text) < 8 and text.lower() in NO_VALUE}
                labels[field] = list(map(blanks.get, texts, texts))
        if "gpus" in numbers and self.fields["gpus"].name == "gpus_per_node":
            with np.errstate(invalid="ignore", over="ignore"):
                numbers["gpus"] *= abs(numbers["nodes"])
        return Batch(chunk, numbers, labels)


class SacctLayout(Layout):
    step_if_no_jobs = "check the period, and that AccountingStorageTRES in slurm.conf has gres/gpu"

    def __init__(self, table: Table, choices: Mapping[str, str]) -> None:
        fields, name = table.fields(choices), "sacct" if table.source.place_word == "line" else "sacct-json"
        if "limit" in fields:
            fields["limit"] = replace(fields["limit"], unit="min")
        super().__init__(name, table, fields, ValueReader(table, has_dates=True, is_whole=name == "sacct"))
        if "id" not in fields:
            self.notes.append("With no JobID column, job steps and arrays are not told apart for certain.")

    def batches(self) -> Iterator[Batch]:
        for batch in map(self._batch, sacct.without_steps(self.table)):
            # Before 20.11, a site could account for GPUs in AllocGRES alone.
            for column in filter(None, map(self.table.first, ("allocgres", "reqtres"))):
                gpus = batch.numbers["gpus"]
                batch.numbers["gpus"] = np.where(gpus == 0, each(batch.chunk.texts(column), sacct.gpus_in), gpus)
            if "id" in batch.labels:
                self._label_groups(batch)
            yield batch

    def never_started(self, batch: Batch) -> Mask:
        """Before 22.05, a job that was cancelled while pending has its end as its start."""
        numbers, texts = batch.numbers, batch.chunk.texts
        took_no_time: Mask = numbers["run"] == 0 if "run" in numbers else numbers["start"] == numbers["end"]
        has_no_node = np.zeros_like(took_no_time)
        if column := self.table.first("alloctres"):
            has_no_node = ~where(texts(column), bool)
        elif column := self.table.first("nodelist"):
            has_no_node = where(texts(column), lambda nodes: nodes.lower() == "none assigned")
        elif column := self.table.first("state"):
            has_no_node = where(texts(column), lambda state: state.upper().startswith(("CA", "DEAD")))
        return super().never_started(batch) | (took_no_time & has_no_node)

    def _label_groups(self, batch: Batch) -> None:
        """An array's task is written 12_3, and a heterogeneous job's part 12+3. Each cluster counts by itself."""
        labels = batch.labels
        for group, mark in (("array", "_"), ("het", "+")):
            if group not in labels:
                labels[group] = [job.partition(mark)[0] if mark in job else "" for job in labels["id"]]
        if column := self.table.first("cluster"):
            clusters = batch.chunk.texts(column)
            for field in ("id", "array", "het"):
                labels[field] = [job and f"{job} {on}" for job, on in zip(labels[field], clusters, strict=True)]


def find_layout(source: Source) -> Layout:
    if table := sacct.sacct_table(source, sacct.EXPORT):
        layout = SacctLayout(table, SACCT_FIELDS)
        if missing := _missing(layout.fields, {"submit": "Submit", "run": "ElapsedRaw", "gpus": "AllocTRES"}):
            raise table.lacks(*missing, step=f"export with: {sacct.EXPORT}")
        return layout
    if _is_swf(source.head):
        return _swf_layout(source)
    table = find_table(source, _CSV_COLUMNS)
    if sum(column.is_known for column in table.columns) > 1:
        return _csv_layout(table)
    step = "give sacct's output, SWF, or CSV with the headings submit, duration and gpus"
    if re.search(r"(?:billing|cpu)=[0-9]", source.head):
        step = f"export without --noheader: {sacct.EXPORT}"
    if not (first := re.search(r"(?m)^[^#\n].*", source.head)):
        raise source.error("is empty; is it the right file?")
    line = source.head.count("\n", 0, first.start()) + 1
    raise source.error(f"{quoted(first[0])} is not a row of headings that lists jobs; {step}", line)


def _missing(fields: Mapping[str, Column], headings: Mapping[str, str]) -> list[str]:
    """The headings of the needed fields that are not there. A start and an end will do for a duration."""
    given = {*fields, "run"} if fields.keys() >= {"start", "end"} else fields
    return [heading for field, heading in headings.items() if field not in given]


def _csv_fields(table: Table) -> dict[str, Column]:
    amounts = {c for c in table.columns if c.unit.lower() in _AMOUNT_UNITS and c.name not in _CSV_TIMES}
    table.columns = [replace(column, name="") if column in amounts else column for column in table.columns]
    fields = table.fields(_CSV_FIELDS, is_strict=True)
    for column in fields.values():
        is_known = column.unit.lower() in ("", "utc", "gmt", "z", *S_PER_UNIT) or TIME_FORMAT.fullmatch(column.unit)
        if column.name in _CSV_TIMES and not is_known:
            why = f"{quoted(column.unit)} in {quoted(column.heading)} is not a unit of time; use ms, s, min, h or d"
            raise table.error(why)
    return fields


def _csv_layout(table: Table) -> Layout:
    typed = set(map(heading_key, table.headings.cells))
    name = next((name for name, marks in _PUBLIC_LAYOUTS.items() if marks <= typed), "csv")
    fields = _csv_fields(table)
    # Kalos counts the wait into its durations. Beside a start and an end, a walltime is the time asked for.
    if fields.keys() >= {"start", "end", "run"} and (name == "acme" or fields["run"].name == "walltime"):
        del fields["run"]
    if "limit" in fields and fields["limit"] is fields.get("run"):
        del fields["limit"]
    if missing := _missing(fields, {"submit": "submit", "run": "duration", "gpus": "gpus"}):
        raise table.lacks(*missing)
    if fields["gpus"].name == "gpus_per_node" and "nodes" not in fields:
        raise table.lacks("nodes")
    if name == "helios-fleetsim":
        fields["submit"] = replace(fields["submit"], unit=fields["submit"].unit or "us")
    layout = Layout(name, table, fields, ValueReader(table, has_dates=name in ("helios", "acme", "philly")))
    if unitless := " and ".join(filter(None, map(layout.unitless_heading, DURATIONS))):
        layout.notes.append(f"Numbers with no unit under {unitless} are taken as seconds.")
    # A misspelt heading must not lose the time limits or the users unnoticed.
    if name == "csv" and (unknown := [c.heading for c in table.columns if c.heading and not c.is_known]):
        layout.notes.append(f"These columns are ignored: {printable(', '.join(unknown), 300)}.")
    return layout


def _is_swf(head: str) -> bool:
    lines = [line.strip() for line in head.split("\n")]
    rows = [line for line in lines if line and not line.startswith((";", "#"))][:MAX_TITLE_ROWS]
    names_gpus = bool(rows) and "gpu" in rows[0].lower()
    if any(map(_SWF_JOB.fullmatch, rows)):  # But a table of 18 numbers has headings.
        return not names_gpus or len(rows[0].split()) < _SWF_WIDTH
    return not names_gpus and any(map(_SWF_HEADER.match, lines[:MAX_TITLE_ROWS]))


def _swf_layout(source: Source) -> Layout:
    columns = [Column(at, f"field {number}", name, "s") for at, (name, number) in enumerate(_SWF_FIELDS.items())]
    table = Table(source, columns, " ")
    table.records = _swf_records(table)
    layout = Layout("swf", table, {c.name: c for c in table.columns if c.name != "partition"}, ValueReader(table))
    layout.notes.append("SWF counts processors, and each is taken as a GPU.")
    return layout


def _swf_records(table: Table) -> Iterator[Record]:
    blanks = dict.fromkeys(("-1", "-1.0", "-1.00"), "")
    positions = [number - 1 for number in _SWF_FIELDS.values()]
    for first, lines in table.source.lines():
        for number, line in enumerate(lines, first):
            fields = line.partition(";")[0].partition("#")[0].split()
            if len(fields) != _SWF_WIDTH:
                if fields:
                    step = "put spaces between the fields, -1 for an unknown one, and ; before a comment"
                    table.skipped.add_undivided(f"do not have {_SWF_WIDTH} fields", number, quoted(line), step)
                continue
            submit, run, processors, *others, status = [blanks.get(fields[at], fields[at]) for at in positions]
            if status in ("2", "3", "4"):
                table.skipped.add_undivided("are parts of a job that has a row of its own", number)
                continue
            state = "" if run else "PENDING"
            if not processors.strip("0."):  # None were allocated, so those that were requested count.
                processors = blanks.get(fields[7], fields[7])
                if status == "5" and not run.strip("0."):  # cancelled while it waited
                    state = "PENDING"
            yield number, [submit, run, processors, *others, state]
