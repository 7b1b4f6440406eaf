"""The output of `sacct --json` and slurmrestd's like reply, from 21.08 to 25.11, as a table with sacct's fields.

sacct writes several kB for each job, so the jobs are parsed one at a time.
"""

import re
from collections.abc import Iterator
from typing import Any

import ijson
import numpy as np

from slurm_power.inputs.source import MB, Source
from slurm_power.inputs.table import Record, Table
from slurm_power.text import printable, quoted

EXPORT = "sacct --allusers --allocations --duplicates --json --starttime=now-90days"
MAX_JOB_BYTES = 64 * MB  # with all its steps
MAX_JOB_VALUES = 2_000_000
MAX_DEPTH = 100
# With 2>&1, warnings come first.
_START = re.compile(r'(?:\s|(?:sacct: |//|```).*\n)*(?=\{\s*["}]|\[\s*[{\]]|[{\[]\s*$)')
_SLURM_ERROR = re.compile(
    rb'"errors"\s*:\s*\[\s*(?:\{[^{}]*?"(?:description|error)"\s*:\s*"([^"]+)"|(\{[^{}]*\}|"[^"]+"))'
)
# Slurm lets control characters through in names, and JSON forbids them.
_WITHOUT_CONTROLS = bytes.maketrans(bytes(range(32)), b"".join(b" " if c in b"\t\n\r" else b"_" for c in range(32)))
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_UNSET = (0xFFFF_FFFE, 0xFFFF_FFFF)  # Slurm's NO_VAL and INFINITE
# By each of sacct's fields, its place in a job and its unit.
_NUMBERS = {
    "submit": ("time.submission", "s"),
    "eligible": ("time.eligible", "s"),
    "start": ("time.start", "s"),
    "end": ("time.end", "s"),
    "elapsedraw": ("time.elapsed", "s"),  # 21.08 writes the eligible time as the start, so this is no end minus start.
    "timelimitraw": ("time.limit", "min"),
    "nnodes": ("allocation_nodes", ""),
    "array": ("array.job_id", ""),
    "het": ("het.job_id", ""),
}
_LABELS = {"jobname": "name", "nodelist": "nodes", "failednode": "failed_node"}
_LABELS |= {name: name for name in ("user", "partition", "cluster", "account")}
_DERIVED = {"alloctres": "tres.allocated", "reqtres": "tres.requested", "jobid": "job_id", "state": "state.current"}


def sacct_json_table(source: Source) -> Table | None:
    """None unless the file is JSON."""
    if not (start := _START.match(source.head)):
        return None
    source.place_word = "record"
    texts = [(path, name, "") for name, path in (_LABELS | _DERIVED).items()]
    table = Table.without_headings(source, [(path, name, unit) for name, (path, unit) in _NUMBERS.items()] + texts)
    table.records = _records(table, start.end())
    return table


def _records(table: Table, start: int) -> Iterator[Record]:
    for place, job in enumerate(_JobParser(table.source, start).jobs(), 1):
        try:
            yield place, _cells(job)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            reason = "are not jobs as sacct writes them"
            table.skipped.add_undivided(reason, place, printable(why, 100), f"export with: {EXPORT}")


def _cells(job: dict[str, Any]) -> list[str]:
    numbers = {name: _number(job, path) for name, (path, _) in _NUMBERS.items()}
    task, state = _number(job, "array.task_id"), (job.get("state") or {}).get("current") or ""
    # The base state comes first, and flags follow. A run that ended in a requeue has PENDING as its base.
    if "REQUEUED" in state:
        state = "REQUEUED"
    return [
        *numbers.values(),
        *(str(job.get(key) or "") for key in _LABELS.values()),
        *(_tres_text(job["tres"].get(key)) for key in ("allocated", "requested")),
        f"{numbers['array']}_{task}" if numbers["array"] and task else _number(job, "job_id"),
        state if isinstance(state, str) else str(state[0]),
    ]


def _number(job: dict[str, Any], path: str) -> str:
    """Empty if it is unset, which most fields show with a 0."""
    group, _, key = path.rpartition(".")
    if group:
        job = job["time"] if group == "time" else job.get(group) or {}
    value = job.get(key)
    if isinstance(value, dict):  # Numbers are plain up to 22.05. Later releases wrap more and more of them.
        value = value.get("number", 0) if value.get("set") is not False and value.get("infinite") is not True else None
    if value is None or (number := float(value)) in _UNSET or not (number or key in ("elapsed", "task_id")):
        return ""
    return f"{number:.15g}"


def _tres_text(resources: list[dict[str, Any]] | None) -> str:
    """Only the GPUs matter, and whether the job had anything at all."""
    if not resources:
        return ""
    of_gres = (f"gres/{r.get('name')}={float(r.get('count') or 0):.15g}" for r in resources if r.get("type") == "gres")
    return ",".join(of_gres) or "gres/gpu=0"


class _JobParser:
    """Reads replies with a list `jobs`, a bare list of jobs, or one job after another, as jq writes them."""

    def __init__(self, source: Source, start: int) -> None:
        self._source, self._start = source, start
        self._prefix = ""
        if source.head.startswith("[", start):
            self._prefix = "item"
        elif re.search(r'"(?:jobs|meta|errors)"\s*:', source.head):
            self._prefix = "jobs.item"
        self._job_bytes = self._job_values = self._depth = 0
        self._open_quote = self._tail = b""
        self._has_list = self._prefix != "jobs.item"

    def jobs(self) -> Iterator[Any]:
        parsed = ijson.sendable_list()
        parser = ijson.items_coro(parsed, self._prefix, multiple_values=True)
        try:
            for data in self._pieces():
                self._check_reply(data)
                self._check_size(data)
                parser.send(data)
                if parsed:
                    self._job_bytes = self._job_values = 0
                yield from parsed
                parsed.clear()
            parser.close()
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            why = quoted(" ".join(str(error).split()[:12]))
            raise self._source.error(f"is cut short or is not valid JSON ({why}); copy or export it again") from None
        if not self._has_list:
            raise self._source.error(f"is JSON with no list of jobs; export with: {EXPORT}")

    def _pieces(self) -> Iterator[bytes]:
        """They grow with an unfinished job, since the parser scans an unfinished string again with each."""
        piece = b""
        for number, block in enumerate(self._source.blocks()):
            piece += block[0 if number else self._start :].encode().translate(_WITHOUT_CONTROLS)
            if len(piece) > self._job_bytes // 8:
                yield piece
                piece = b""
        yield piece + b" "

    def _check_reply(self, data: bytes) -> None:
        """The parser hands over only the jobs, so the rest of a reply is searched as text."""
        text, self._tail = self._tail + data, (self._tail + data)[-4096:]
        if error := _SLURM_ERROR.search(text):
            said = quoted((error[1] or error[2]).decode(errors="replace"))
            raise self._source.error(f"holds Slurm's error {said}, so jobs may be missing; export it again")
        self._has_list = self._has_list or re.search(rb'"jobs"\s*:\s*\[', text) is not None

    def _check_size(self, data: bytes) -> None:
        """The parser has no limits of its own, and its memory grows with the square of the nesting."""
        self._job_bytes += len(data)
        self._job_values += data.count(b",")
        if self._job_bytes > MAX_JOB_BYTES or self._job_values > MAX_JOB_VALUES:
            why = f"has a job of more than {MAX_JOB_BYTES // MB} MB or {MAX_JOB_VALUES:,} values, or a stray quote"
            raise self._source.error(f"{why}; export it with --allocations, which leaves out the steps")
        if b"\\" in data:
            data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        pieces = (self._open_quote + data.translate(None, _NOT_STRUCTURE)).replace(b'""', b"").split(b'"')
        self._open_quote = b"" if len(pieces) % 2 else b'"'
        brackets = np.frombuffer(b"".join(pieces[::2]), np.uint8)
        depths = self._depth + np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1))
        if len(depths):
            self._depth = int(depths[-1])
            if depths.max() > MAX_DEPTH:
                raise self._source.error("is not JSON as sacct writes it; is it the right file?")
