"""The output of `sacct --parsable2`, `--parsable` and `--json`, as a table with sacct's fields.

In delimited output sacct escapes nothing, so a job's name can hold the delimiter or a line break. Such a row is kept
if there is just one way to divide it that puts a fitting value into each field.

JSON is read from 21.08 to 25.11, and slurmrestd's like reply too. It has several kB for each job, so the jobs are
parsed one at a time.
"""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ijson
import numpy as np

from slurm_power.inputs.source import MB, Source
from slurm_power.inputs.table import MAX_TITLE_ROWS, Chunk, Column, ColumnMap, Record, Row, Table, tidy
from slurm_power.inputs.values import MISSING, NO_VALUE, UNREADABLE
from slurm_power.slurm.parse_text import gpu_count
from slurm_power.text import printable, quoted

FIELDS = "JobID,User,Partition,Submit,Eligible,Start,End,ElapsedRaw,TimelimitRaw,State,AllocTRES,NodeList,JobName"
EXPORT = f"sacct --allusers --allocations --duplicates --parsable2 --starttime=now-90days --format={FIELDS}"
MAX_LINES_IN_ROW = 200
# The fields that are read, each with what it looks like when a line is divided in the right places.
_SHAPES = {
    name: re.compile(shape, re.IGNORECASE)
    for names, shape in {
        "jobid jobidraw": r"[0-9]+(?:[_+.][\w.,%+:\[\]-]+)?",
        "submit eligible start end": r"(?:[0-9].{8,31}|[0-9]{5}[.,0-9]*|Unknown|None)?",
        "alloctres reqtres": r"(?:[\w/:.-]+=[\w.-]+(?:,[\w/:.-]+=[\w.-]+)*)?",
        "elapsed elapsedraw timelimit timelimitraw": r"(?:[0-9][0-9:.-]*|UNLIMITED|Partition_Limit|INVALID)?",
        "nnodes allocnodes reqnodes uid": r"(?:[0-9.]+[KM]?)?",
        "state": r"(?:[A-Z_+]+(?: by -?[0-9]+)?)?",
        "user partition cluster allocgres nodelist": r"[^\n]*",
    }.items()
    for name in names.split()
}
_FREE_TEXT = {
    *("jobname", "comment", "admincomment", "systemcomment", "constraints", "container", "extra", "wckey"),
    *("submitline", "workdir", "stdin", "stdout", "stderr", "licenses"),
}
_COLUMNS = ColumnMap(dict.fromkeys([*_SHAPES, *_FREE_TEXT], ""), units=())
_FIXED_WIDTH = re.compile(r"(?m)^(?=.*\b(?:JobID|AllocTRES|ReqTRES)\b).*\n-{2,}(?: -{2,})+ *$")


def sacct_table(source: Source, export: str, *, is_certain: bool = False) -> Table | None:
    """None unless it is JSON, or a line near the top lists sacct's fields. `export` gives a usable file."""
    if start := _JSON_START.match(source.head):
        return _json_table(source, start.end())
    if match := _FIXED_WIDTH.search(source.head[:20_000]):
        why = f"this is sacct's fixed-width output, which cuts values short; export with: {export}"
        raise source.error(why, source.head.count("\n", 0, match.start()) + 1)
    for number, line in enumerate(source.head.split("\n", MAX_TITLE_ROWS + 1)[: MAX_TITLE_ROWS + 1], 1):
        names_tres = re.search(r"(?i)\b(?:alloc|req)[ _]?[tg]res\b", line)
        is_sacct = is_certain or names_tres or ("JobID" in line and "|" in line and "gpu" not in line.lower())
        is_command = re.search(r"\bsacct\b|\bformat=", line)  # which may stand above its output, as a title
        if is_sacct and not is_command and len(line) < 10_000:
            gaps = re.findall(r"[^A-Za-z0-9]+", line.replace('"', "").strip())
            marks = Counter(mark for gap in gaps if (mark := gap.strip(" \u00a0")) and mark != "_")
            separator = marks.most_common(1)[0][0] if marks else " "
            cells = _unquoted(line.split(separator))
            columns = _COLUMNS.columns(cells)
            if sum(column.is_known for column in columns) > 1:
                table = Table(source, columns, separator, Row(number, cells), number)
                table.records = _LineSplitter(table, export).records()
                return table
    return None


def without_steps(table: Table) -> Iterator[Chunk]:
    id_column, owner_column = table.first("jobid", "jobidraw"), table.first("user", "partition")
    last_job = None  # Its steps may be in the next chunk.
    for chunk in table.chunks():
        ids = chunk.texts(id_column) if id_column else [""] * len(chunk.lines)
        is_job = ["." not in job.partition("[")[0] for job in ids]
        # A spreadsheet turns step 12.0 into 12, and pandas turns job 12 into 12.0. But a step has no user or partition.
        if owner_column and table.source.place_word == "line":
            owners = chunk.texts(owner_column)
            known = {last_job, *itertools.compress(ids, owners)}
            is_job = [
                (is_whole or job.endswith(".0")) if owner else (is_whole and job not in known)
                for is_whole, job, owner in zip(is_job, ids, owners, strict=True)
            ]
        last_job = next(itertools.compress(ids[::-1], is_job[::-1]), last_job)
        if any(is_job):
            yield chunk.only(is_job)


@functools.lru_cache(maxsize=2**14)
def gpus_in(tres: str) -> float:
    tres = re.sub(r"\([^()]*\)", "", tres.lower())
    if "gpu" not in tres:
        return 0 if "=" in tres or ":" in tres or tres in NO_VALUE else UNREADABLE
    items = ",".join(item.strip() for item in tres.split(",") if "gpu" in item)
    items = re.sub(r"=([0-9]{1,4}(?:\.[0-9]{1,2})?)k\b", lambda kilo: f"={round(float(kilo[1]) * 1024)}", items)
    of_gpus = (item for item in items.split(",") if re.fullmatch(r"(?:gres[:/])?gpu(?:[:=].*)?", item))
    is_garbled = not all(re.fullmatch(r"[^=]+(?:=[0-9]{1,12})?", item) for item in of_gpus)
    return UNREADABLE if is_garbled or re.search("[0-9]{13}", items) else gpu_count(items)


def nodes_in(tres: str) -> float:
    return int(match[1]) if (match := re.search(r"(?:^|,)node=([0-9]{1,12})(?:,|$)", tres.lower())) else MISSING


def _unquoted(cells: list[str]) -> list[str]:
    """A spreadsheet may have put quotes around them."""
    return [tidy(c[1:-1].replace('""', '"')) if c[:1] == '"' == c[1:][-1:] else c for c in map(tidy, cells)]


class _LineSplitter:
    def __init__(self, table: Table, export: str) -> None:
        self._table, self._separator, self._width = table, table.separator, len(table.columns)
        self._step = f"export again, with a --delimiter that no field holds, or with --json: {export}"
        self._shaped = [(column.position, _SHAPES[column.name]) for column in table.columns if column.name in _SHAPES]
        self._free = [column.position for column in table.columns if column.name in _FREE_TEXT]
        # --parsable ends each line with the delimiter, and that leaves a last column with no heading.
        last = max(column.position for column in table.columns if column.heading)
        self._has_free_edge = 0 in self._free or last in self._free
        self._rows: list[Record] = []
        self._partial: list[str] = []  # the lines so far of a row that is short of cells
        self._partial_line = 0

    def records(self) -> Iterator[Record]:
        odd_firsts = {"-", *filter(None, self._table.headings.cells)}
        for first, lines in self._table.source.lines(after=self._table.last_line):
            for number, line in enumerate(lines, first):
                cells = line.split(self._separator)
                if len(cells) == self._width and '"' in line:
                    cells = _unquoted(cells)
                is_usual = len(cells) == self._width and any(cells) and cells[0].strip() not in odd_firsts
                if is_usual and not self._partial:
                    self._rows.append((number, cells))
                elif line or self._partial:
                    self._add_odd_line(number, line)
                if len(self._rows) > 1:  # The last row may yet prove to go on in the next line.
                    yield self._rows.pop(0)
        self._drop_partial()
        yield from self._rows

    def _add_odd_line(self, number: int, line: str) -> None:
        row = self._divide(line)
        if not row and self._partial and self._continue_partial(line):
            return
        self._drop_partial()
        cells = _unquoted(line.split(self._separator))
        if self._table.is_decoration(number, cells):
            return
        if row or len(cells) == self._width:
            self._rows.append((number, _unquoted(row or cells)))
        elif len(cells) < self._width:
            self._partial, self._partial_line = [line], number
        else:
            self._table.skipped.add_undivided("have more cells than headings", number, quoted(line), self._step)

    def _continue_partial(self, line: str) -> bool:
        """Whether the line belongs to the row that was begun above it."""
        if not self._free or len(self._partial) >= MAX_LINES_IN_ROW:
            return False
        text = "\n".join([*self._partial, line])
        if text.count(self._separator) < self._width - 1:
            self._partial.append(line)
        elif row := self._divide(text):
            self._rows.append((self._partial_line, row))
            self._partial = []
        else:
            return False
        return True

    def _drop_partial(self) -> None:
        text, self._partial = "\n".join(self._partial).strip("\n"), []
        if not text or text.startswith(("#", "```", "sacct: ")) or self._append_to_last_row(text):
            return
        skip = self._table.skipped.add_undivided
        if self._has_free_edge and text.count(self._separator) <= 1 and not text[:1].isdigit():
            skip("continue a name on a new line", self._partial_line, quoted(text))
        else:
            skip("have fewer cells than headings", self._partial_line, quoted(text), self._step)

    def _append_to_last_row(self, text: str) -> bool:
        """A name with both the delimiter and a line break can make its row's first line look whole."""
        cells = text.split(self._separator)
        could_begin_row = all(shape.fullmatch(cells[at]) for at, shape in self._shaped if at < len(cells) - 1)
        if could_begin_row or not self._rows:
            return False
        line, last = self._rows[-1]
        row = self._divide(self._separator.join(last) + "\n" + text)
        if not row or self._shaped_cells(row) == self._shaped_cells(last):
            return False
        self._rows[-1] = line, row
        return True

    def _divide(self, text: str) -> list[str] | None:
        """The row, if there is just one way to divide the text that puts a fitting value in each field."""
        cells = text.split(self._separator)
        if len(cells) > self._width and '"' in text:  # A spreadsheet quotes a cell that holds its separator.
            with contextlib.suppress(csv.Error):
                row = next(csv.reader([text], delimiter=self._separator[0], skipinitialspace=True, strict=True))
                if self._fits(row):
                    return row
        if len(cells) > self._width and self._separator == ",":
            cells = _with_whole_tres(cells)
        if len(cells) <= self._width:
            return cells if self._fits(cells) else None
        span = len(cells) - self._width + 1
        rows = ([*cells[:at], self._separator.join(cells[at : at + span]), *cells[at + span :]] for at in self._free)
        distinct = {self._shaped_cells(row): row for row in rows if self._fits(row)}
        return distinct.popitem()[1] if len(distinct) == 1 else None

    def _fits(self, row: list[str]) -> bool:
        return len(row) == self._width and all(shape.fullmatch(row[at].strip(' "')) for at, shape in self._shaped)

    def _shaped_cells(self, row: list[str]) -> tuple[str, ...]:
        return tuple(row[position] for position, _ in self._shaped)


def _with_whole_tres(cells: list[str]) -> list[str]:
    """With a comma as the delimiter, a TRES list falls into pieces. Each list is in alphabetical order."""
    joined: list[str] = []
    previous = ""
    for cell in cells:
        key = cell.partition("=")[0] if re.fullmatch(r"[a-z][\w/:.-]*=[\w.-]+", cell) else ""
        if key and previous and (key > previous or (key[:5] == previous[:5] == "gres/" and key != previous)):
            joined[-1] += "," + cell
        else:
            joined.append(cell)
        previous = key
    return joined


JSON_EXPORT = "sacct --allusers --allocations --duplicates --json --starttime=now-90days"
MAX_JOB_BYTES = 64 * MB  # with all its steps
MAX_JOB_VALUES = 2_000_000
MAX_DEPTH = 100
# With 2>&1, warnings come first.
_JSON_START = re.compile(r'(?:\s|(?:sacct: |//|```).*\n)*(?=\{\s*["}]|\[\s*[{\]]|[{\[]\s*$)')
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


def _json_table(source: Source, start: int) -> Table:
    source.place_word = "record"
    fields = _NUMBERS | {name: (path, "") for name, path in (_LABELS | _DERIVED).items()}
    table = Table(source, [Column(at, path, name, unit) for at, (name, (path, unit)) in enumerate(fields.items())])
    table.records = _json_records(table, start)
    return table


def _json_records(table: Table, start: int) -> Iterator[Record]:
    for place, job in enumerate(_JobParser(table.source, start).jobs(), 1):
        try:
            yield place, _json_cells(job)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            reason = "are not jobs as sacct writes them"
            table.skipped.add_undivided(reason, place, printable(why, 100), f"export with: {JSON_EXPORT}")


def _json_cells(job: dict[str, Any]) -> list[str]:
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
        self._prefix = "jobs.item" if re.search(r'"(?:jobs|meta|errors)"\s*:', source.head) else ""
        if source.head.startswith("[", start):
            self._prefix = "item"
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
            raise self._source.error(f"is JSON with no list of jobs; export with: {JSON_EXPORT}")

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
