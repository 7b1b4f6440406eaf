"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterator

import numpy as np

from slurm_power.inputs import MAX_TITLE_ROWS
from slurm_power.inputs.jobs.assemble import Reading
from slurm_power.inputs.jobs.batch import BATCH_ROWS, MISSING, UNREADABLE, Batch, Numbers, Stray, each
from slurm_power.inputs.jobs.columns import Chunk
from slurm_power.inputs.jobs.source import Source
from slurm_power.text import quoted

_WIDTH = 18
# Fields are numbered from 1, as in the format's definition.
_SUBMIT, _RUN, _ALLOCATED, _REQUESTED, _LIMIT, _STATUS, _USER, _PROGRAM, _PARTITION = 2, 4, 5, 8, 9, 11, 12, 14, 16
_PARTIAL_STATUSES = ("2", "3", "4")
_CANCELLED = 5
_JOB_LINE = re.compile(rf"\s*(?:-?[0-9][0-9.,e+]*\s+){{{_WIDTH - 1}}}-?[0-9.]+\s*")
_OWN_COMMENT = re.compile(r";\s*(?:Version|Computer|MaxProcs|MaxJobs|UnixStartTime)\s*:", re.IGNORECASE)
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?")


def is_swf(head: str) -> bool:
    lines = [line.strip() for line in head.split("\n")]
    rows = [line for line in lines if line and not line.startswith((";", "#"))][:MAX_TITLE_ROWS]
    if any(map(_JOB_LINE.fullmatch, rows)):
        # A table of 18 numbers has headings.
        return not re.search(r"gpu", rows[0], re.IGNORECASE) or len(rows[0].split()) < _WIDTH
    return any(map(_OWN_COMMENT.match, lines[:MAX_TITLE_ROWS])) and not re.search(r"gpu", "".join(rows[:1]).lower())


def read_swf(source: Source) -> Reading:
    notes = ["SWF counts processors, and each is taken as a GPU."]
    return Reading(layout="swf", batches=map(_batch, _chunks(source)), notes=notes)


def _chunks(source: Source) -> Iterator[Chunk]:
    chunk = Chunk()
    for first, lines in source.lines():
        for number, line in enumerate(lines, first):
            cells = line.partition(";")[0].partition("#")[0].split()
            if len(cells) == _WIDTH and cells[_STATUS - 1] not in _PARTIAL_STATUSES:
                chunk.add(number, cells)
            elif len(cells) == _WIDTH:
                chunk.strays.append(Stray(number, "are parts of a job that has a row of its own", "", None))
            elif cells:
                step = "put spaces between the fields, -1 for an unknown one, and ; before a comment"
                chunk.strays.append(Stray(number, f"do not have {_WIDTH} fields", quoted(line), step))
            if len(chunk.rows) + len(chunk.strays) >= BATCH_ROWS:
                yield chunk
                chunk = Chunk()
    yield chunk


def _batch(chunk: Chunk) -> Batch:
    run, allocated = _numbers(chunk, _RUN), _numbers(chunk, _ALLOCATED)
    has_none = np.isnan(allocated.values) | (allocated.values == 0)
    processors = np.where(has_none, _numbers(chunk, _REQUESTED).values, allocated.values)
    is_cancelled = _numbers(chunk, _STATUS).values == _CANCELLED
    return Batch(
        places=np.array(chunk.lines, np.int64),
        numbers={
            "submit": _numbers(chunk, _SUBMIT),
            "run": run,
            "limit": _numbers(chunk, _LIMIT),
            "gpus": allocated._replace(values=processors),
        },
        labels={"user": _labels(chunk, _USER), "name": _labels(chunk, _PROGRAM)},
        pools=[_labels(chunk, _PARTITION)],
        unstarted=np.isnan(run.values) | ((run.values == 0) & has_none & is_cancelled),
        unfinished=np.zeros(len(chunk.rows), np.bool_),
        strays=chunk.strays,
    )


def _numbers(chunk: Chunk, field: int) -> Numbers:
    texts = [row[field - 1] for row in chunk.rows]
    return Numbers(f"field {field}", each(texts, _number), texts)


def _number(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        return UNREADABLE
    return MISSING if (number := float(text)) == -1 else number


def _labels(chunk: Chunk, field: int) -> list[str]:
    return ["" if (text := row[field - 1]) in ("-1", "-1.0") else text for row in chunk.rows]
