"""The output of `sacct --parsable2` and `sacct --parsable`, as a table.

sacct escapes nothing, so a job's name can hold the delimiter or a line break. Such a row is kept if there is just one
way to divide it that puts a fitting value into each field.
"""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from slurm_power.inputs.source import Source
from slurm_power.inputs.table import MAX_TITLE_ROWS, Chunk, ColumnMap, Headings, Record, Row, Table, tidy
from slurm_power.inputs.values import MISSING, NO_VALUE, UNREADABLE
from slurm_power.slurm.tres import gpu_count
from slurm_power.text import quoted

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
    """None unless a line near the top lists sacct's fields. `export` is the command that gives a usable file."""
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
                table = Table(source, Headings(separator, Row(number, cells), columns, number))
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
        self._table, self._separator, self._width = table, table.headings.separator, len(table.columns)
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
        headings = self._table.headings
        odd_firsts = {"-", *filter(None, headings.row.cells)}
        for first, lines in self._table.source.lines(after=headings.last_line):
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
