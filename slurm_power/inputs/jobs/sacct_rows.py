"""sacct's delimited lines into rows. It escapes nothing, so a job's name can hold the delimiter or a line break."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from slurm_power.inputs import MAX_TITLE_ROWS, Column, Headings, Row, name_columns
from slurm_power.inputs.jobs.batch import BATCH_ROWS, Stray
from slurm_power.inputs.jobs.cells import cleaned
from slurm_power.inputs.jobs.columns import Chunk, is_decoration, unquoted
from slurm_power.inputs.jobs.source import Source
from slurm_power.text import quoted

FIELDS = "JobID,User,Partition,Submit,Eligible,Start,End,ElapsedRaw,TimelimitRaw,State,AllocTRES,JobName"
EXPORT = f"sacct --allusers --allocations --duplicates --parsable2 --starttime=now-90days --format={FIELDS}"
MAX_LINES_IN_ROW = 200
_TIME = r"(?:[0-9].{8,31}|[0-9]{5}[.,0-9]*|Unknown|None)?"
_TRES = r"(?:[\w/:.-]+=[\w.-]+(?:,[\w/:.-]+=[\w.-]+)*)?"
_SPAN = r"(?:[0-9][0-9:.-]*|UNLIMITED|Partition_Limit|INVALID)?"
_COUNT = r"(?:[0-9.]+[KM]?)?"
_WORD = r"[^\n]*"
# The fields that are read, each with what it looks like when a line is divided in the right places.
_SHAPES = {
    name: re.compile(shape, re.IGNORECASE)
    for shape, names in (
        (r"[0-9]+(?:[_+.][\w.,%+:\[\]-]+)?", "jobid jobidraw"),
        (_TIME, "submit eligible start end"),
        (_TRES, "alloctres reqtres"),
        (_SPAN, "elapsed elapsedraw timelimit timelimitraw"),
        (_COUNT, "nnodes allocnodes reqnodes uid"),
        (r"(?:[A-Z_+]+(?: by -?[0-9]+)?)?", "state"),
        (_WORD, "user partition cluster allocgres nodelist"),
    )
    for name in names.split()
}
_FREE_TEXT = {
    *("jobname", "comment", "admincomment", "systemcomment", "constraints", "container", "extra", "wckey"),
    *("submitline", "workdir", "stdin", "stdout", "stderr", "licenses"),
}
_NAMES = dict.fromkeys([*_SHAPES, *_FREE_TEXT], ())
_TELLTALE = re.compile(r"(?i)\b(?:alloc|req)[ _]?[tg]res\b")


def sacct_headings(source: Source, *, is_certain: bool = False) -> Headings | None:
    """The first line that lists sacct's fields, with whatever delimiter stands between them."""
    for number, line in enumerate(source.head.split("\n", MAX_TITLE_ROWS + 1)[: MAX_TITLE_ROWS + 1], 1):
        is_sacct = _TELLTALE.search(line) or ("JobID" in line and "|" in line and "gpu" not in line.lower())
        # A title may be the command itself.
        if not (is_sacct or is_certain) or re.search(r"\bsacct\b|\bformat=", line) or len(line) > 10_000:
            continue
        gaps = re.findall(r"[^A-Za-z0-9]+", line.replace('"', "").strip())
        marks = Counter(mark for gap in gaps if (mark := gap.strip(" \u00a0")) and mark != "_")
        separator = marks.most_common(1)[0][0] if marks else " "
        cells = unquoted(cleaned(line.split(separator)))
        columns = name_columns(cells, _NAMES, ())
        if sum(column.is_known for column in columns) > 1:
            return Headings(separator, Row(number, tuple(cells)), columns, number)
    return None


@dataclass
class _Partial:
    """The lines so far of a row that is short of cells."""

    line: int
    lines: list[str]
    separators: int


class Splitter:
    def __init__(self, source: Source, headings: Headings) -> None:
        self._source = source
        self._headings = headings
        self._separator = headings.separator
        self._width = len(headings.columns)
        self._shaped = [(c.position, _SHAPES[c.name]) for c in headings.columns if c.name in _SHAPES]
        self._free = [column.position for column in headings.columns if column.name in _FREE_TEXT]
        # --parsable ends each line with the delimiter, and that leaves a last column with no heading.
        last = max(column.position for column in headings.columns if column.heading)
        self._has_free_edge = 0 in self._free or last in self._free
        self._chunk = Chunk()
        self._partial: _Partial | None = None

    def chunks(self) -> Iterator[Chunk]:
        separator, width = self._separator, self._width
        firsts = {form for cell in (*self._headings.row.cells, "-") if cell for form in (cell, f'"{cell}"')}
        for first, lines in self._source.lines(after=self._headings.last_line):
            for number, line in enumerate(lines, first):
                cells = line.split(separator)
                if len(cells) == width and not self._partial and cells[0].strip() not in firsts and any(cells):
                    self._chunk.add(number, cells)
                else:
                    self._add_odd(number, line, cells)
                if len(self._chunk.rows) + len(self._chunk.strays) >= BATCH_ROWS:
                    yield self._all_but_last()
        self._give_up()
        yield self._chunk

    def _all_but_last(self) -> Chunk:
        """The last row may yet prove to go on in the next line."""
        full = self._chunk
        self._chunk = Chunk(full.lines[-1:], full.rows[-1:])
        return Chunk(full.lines[:-1], full.rows[:-1], full.strays)

    def _add_odd(self, number: int, line: str, cells: list[str]) -> None:
        row = self._whole(line, cells)
        if not row and self._partial and self._continue(self._partial, line, len(cells) - 1):
            return
        self._give_up()
        texts = unquoted(cleaned(cells))
        if is_decoration(self._source, number, texts, self._headings):
            return
        if row or len(cells) == self._width:
            self._chunk.add(number, row or cells)
        elif len(cells) < self._width:
            self._partial = _Partial(number, [line], len(cells) - 1)
        else:
            self._stray(number, line, "have more cells than headings")

    def _continue(self, partial: _Partial, line: str, separators: int) -> bool:
        """Whether the line belongs to the row that was begun above it."""
        if not self._free or len(partial.lines) >= MAX_LINES_IN_ROW:
            return False
        if partial.separators + separators >= self._width - 1:
            text = "\n".join([*partial.lines, line])
            if not (row := self._whole(text, text.split(self._separator))):
                return False
            self._chunk.add(partial.line, row)
            self._partial = None
        else:
            partial.lines.append(line)
            partial.separators += separators
        return True

    def _give_up(self) -> None:
        partial, self._partial = self._partial, None
        if not partial:
            return
        text = "\n".join(partial.lines).strip("\n")
        if text.startswith(("#", "```", "sacct: ")) or self._end_last_row(text):
            return
        if self._has_free_edge and partial.separators <= 1 and not text[:1].isdigit():
            self._chunk.strays.append(Stray(partial.line, "continue a name on a new line", quoted(text), None))
        else:
            self._stray(partial.line, text, "have fewer cells than headings")

    def _end_last_row(self, text: str) -> bool:
        """A name with both the delimiter and a line break can make its row's first line look whole."""
        cells = text.split(self._separator)
        could_begin_row = all(shape.fullmatch(cells[at]) for at, shape in self._shaped if at < len(cells) - 1)
        if could_begin_row or not self._chunk.rows:
            return False
        last = self._chunk.rows[-1]
        joined = self._separator.join(last) + "\n" + text
        row = self._whole(joined, joined.split(self._separator))
        if not row or (self._shaped_cells(row) == self._shaped_cells(last)):
            return False
        self._chunk.rows[-1] = row
        return True

    def _shaped_cells(self, row: list[str]) -> tuple[str, ...]:
        return tuple(row[position] for position, _ in self._shaped)

    def _stray(self, number: int, text: str, reason: str) -> None:
        step = f"export again, with a --delimiter that no field holds, or with --json: {EXPORT}"
        self._chunk.strays.append(Stray(number, reason, quoted(text), step))

    def _whole(self, text: str, cells: list[str]) -> list[str] | None:
        """The row, if there is just one way to divide the text that puts a fitting value in each field."""
        if len(cells) <= self._width:
            return cells if len(cells) == self._width and self._fits(cells) else None
        if '"' in text and (row := self._as_csv(text)) and self._fits(row):
            return row
        if self._separator == "," and len(cells := _with_whole_tres(cells)) <= self._width:
            return cells if len(cells) == self._width and self._fits(cells) else None
        span = len(cells) - self._width + 1
        rows = ([*cells[:at], self._separator.join(cells[at : at + span]), *cells[at + span :]] for at in self._free)
        readings = {self._shaped_cells(row): row for row in rows if self._fits(row)}
        return readings.popitem()[1] if len(readings) == 1 else None

    def _as_csv(self, text: str) -> list[str] | None:
        """A spreadsheet puts quotes around a cell that holds its separator."""
        try:
            row = next(csv.reader([text], delimiter=self._separator[0], skipinitialspace=True, strict=True))
        except csv.Error:
            return None
        return row if len(row) == self._width else None

    def _fits(self, row: list[str]) -> bool:
        return all(shape.fullmatch(row[position].strip(' "')) for position, shape in self._shaped)


def _with_whole_tres(cells: list[str]) -> list[str]:
    """With --delimiter=, a TRES list falls into pieces. Each list is in alphabetical order."""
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


def first_column(headings: Headings, *names: str) -> Column | None:
    return next((column for name in names for column in headings.columns if column.name == name), None)
