"""The one reader of tables: it finds the separator and the headings, and divides the lines below them into cells."""

import contextlib
import csv
import functools
import io
import itertools
import re
import unicodedata
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slurm_power.inputs.skipped import SkippedRows
from slurm_power.inputs.source import InputError, Source
from slurm_power.text import printable, quoted

MAX_TITLE_ROWS = 50
MAX_CELLS_AT_ONCE = 8_000_000  # of a table that is read whole
SEPARATORS = ",;\t|"
_UNITS = {"w", "kw", "mw", "watt", "watts", "va", "kva", "mva", "a", "amp", "amps", "v", "volts", "s", "ms", "%"}
_CHUNK_CELLS = 2**15
_LOOKAHEAD_CELLS = 1_000_000
_MAX_PADDING_CELLS = 50_000_000
_MAX_MISTAKES_SHOWN = 50
_DECLARED_SEPARATOR = re.compile(r'\A"?sep=([^\w"\n])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_QUOTING_STEP = "give each column a heading, and put quotes around a cell that holds the separator"
_TOTAL = r"(?:(?:grand |sub)?totals?|sum|average|mean):?"

Record = tuple[int, list[str]]  # a row's first line, and its cells


@dataclass(frozen=True)
class Column:
    position: int
    heading: str  # as typed
    name: str  # its name in the column map; else the heading in lower case, with no unit, spaces or punctuation
    unit: str  # as typed in the heading, such as "kW"; else empty
    is_known: bool = True


@dataclass(frozen=True)
class ColumnMap:
    """The columns of one kind of file. Letter case, spaces and punctuation do not matter in a heading."""

    spellings: Mapping[str, str]  # by a column's name, its other headings with commas between
    required: Collection[str] = ()  # The row of headings has these.
    measured: Collection[str] = ()  # These hold numbers or times, and never names.
    units: Collection[str] = frozenset(_UNITS)  # that may end a heading without brackets, in lower case

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """By the key of each spelling, its column's name."""
        spelled = ((name, [name, *others.split(",")]) for name, others in self.spellings.items())
        return {heading_key(spelling): name for name, spellings in spelled for spelling in spellings if spelling}

    def columns(self, headings: Iterable[str]) -> list[Column]:
        columns = []
        for position, heading in enumerate(headings):
            stem, unit = split_unit(heading, self.units)
            name = self.names.get(heading_key(heading)) or self.names.get(heading_key(stem))
            columns.append(Column(position, heading, name or heading_key(stem), unit, name is not None))
        return columns


def heading_key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def split_unit(heading: str, units: Collection[str]) -> tuple[str, str]:
    """`Budget (kW)`, `budget_kw`, `Budget in kW` and `BudgetKW` are all a budget in kW."""
    if heading.lower() in units:
        return heading, heading
    start = max(0, len(heading) - 60)  # Only the end is searched, so that a very long heading costs no more.
    if (match := re.search(r"[(\[]([^()\[\]]*)[)\]][\s:*]*$", heading[start:])) and start + match.start():
        return heading[: start + match.start()].rstrip(), match[1].strip().removeprefix("in ").replace(" ", "")
    for match in re.finditer(r"(?i:[\s_]in[\s_])|[\s_/,.-]+|(?<=[a-z])(?=[A-Z%])", heading[start:]):
        if (unit := heading[start + match.end() :].rstrip(" :*")).lower() in units and start + match.start():
            return heading[: start + match.start()], unit
    return heading, ""


def tidy(cell: str) -> str:
    """Trim a cell, and undo what autocorrect and pasting from a web page leave behind."""
    if cell.isascii():
        return cell.strip()
    cell = re.sub("[\u200b\u200e\u200f\u2060\ufeff]", "", unicodedata.normalize("NFC", cell))
    cell = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), cell)
    cell = re.sub("[\u2010-\u2013\u2212]", "-", cell).replace("\u2019", "'")
    return re.sub("[\u00a0\u2009\u202f]", " ", cell).strip()


def _trimmed(cells: Iterable[str]) -> list[str]:
    """Without the empty cells at the end."""
    trimmed = list(map(tidy, cells))
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


class Row(NamedTuple):
    line: int
    cells: list[str]

    def text(self, column: Column | None) -> str:
        return self.cells[column.position] if column else ""


_NO_HEADINGS = Row(0, [])


class Chunk(NamedTuple):
    """Some thousands of rows. All their cells are in one list, which is several times faster than a list for each."""

    lines: Sequence[int]
    cells: list[str]
    width: int

    def texts(self, column: Column, *others: Column) -> list[str]:
        """The trimmed cells of these columns, row by row."""
        if others:
            is_wanted = [False] * self.width
            for wanted in (column, *others):
                is_wanted[wanted.position] = True
            texts = list(itertools.compress(self.cells, itertools.cycle(is_wanted)))
        else:
            texts = self.cells[column.position :: self.width]
        joined = "".join(texts)
        if not joined.isascii():
            return list(map(tidy, texts))
        return list(map(str.strip, texts)) if any(space in joined for space in " \t\n") else texts

    def shown(self, row: int, column: Column) -> str:
        """A cell with its heading, for a message."""
        return f"{printable(column.heading, 60)} {quoted(tidy(self.cells[row * self.width + column.position]))}"

    def only(self, is_kept: Sequence[bool]) -> "Chunk":
        if all(is_kept):
            return self
        starts = itertools.compress(range(0, len(self.cells), self.width), is_kept)
        cells = list(itertools.chain.from_iterable(self.cells[start : start + self.width] for start in starts))
        return Chunk(list(itertools.compress(self.lines, is_kept)), cells, self.width)


def find_table(source: Source, column_map: ColumnMap) -> "Table":
    """Its headings are the row near the top that, with some separator, names the most columns of the map."""
    text, separators = source.head, SEPARATORS
    if declared := _DECLARED_SEPARATOR.match(text):
        text, separators = text[declared.end() :], declared[1]
    if not text.strip(SEPARATORS + '\n "'):
        raise source.error("is empty; is it the right file?")

    rows = {separator: _first_rows(text, separator) for separator in separators + " "}
    ranked = [(_rank(row, column_map), separator, row) for separator in rows for row in rows[separator]]
    if not ranked:
        raise source.error('the first cell does not end; close its quote ("), or is it the right file?', 1)
    rank, separator, row = max((found for found in ranked if found[1] != " "), default=ranked[0])
    # Spaces separate cells only if nothing else does, since a title is full of them.
    best = max(ranked)
    is_spaced = best[0].has_required and best[0] > rank and not re.search(r"\w[,;]\w", " ".join(best[2].cells))
    if is_spaced and not (rank.has_required and rank.has_several):
        _, separator, row = best
    titles = [title.line for title in rows[separator] if title.line < row.line]
    cells, last_line = row.cells, row.line + "".join(row.cells).count("\n")
    below = next((other for other in rows[separator] if other.line > row.line and other.cells != row.cells), None)
    if below and (with_units := _with_units(row.cells, below.cells, column_map)):
        cells, last_line = with_units, below.line
    table = Table(source, column_map.columns(cells), separator, row, last_line, titles)
    table.measured = [column for column in table.columns if column.unit or column.name in column_map.measured]
    return table


class _Rank(NamedTuple):
    """How likely a row is to be the headings. Earlier fields count first."""

    has_required: bool
    known: int
    has_several: bool
    earliness: int
    width: int


def _rank(row: Row, column_map: ColumnMap) -> _Rank:
    words = [cell for cell in row.cells if not cell[:1].isdigit()]
    known = {column.name for column in column_map.columns(words) if column.is_known}
    has_required = bool(known) and known >= set(column_map.required)
    return _Rank(has_required, len(known), len(words) > 1, -row.line, len(row.cells))


def _first_rows(text: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    with contextlib.suppress(csv.Error):  # With the wrong separator, a cell may be very long.
        for raw in reader:
            if cells := _trimmed(raw):
                rows.append(Row(line, cells))
            if len(rows) > MAX_TITLE_ROWS + 1:
                break
            line = reader.line_num + 1
    return rows


def _with_units(headings: list[str], below: list[str], column_map: ColumnMap) -> list[str] | None:
    """The headings with their units, if the row below them is one of units."""
    units = [cell.strip("()[]-") for cell in below]
    columns = column_map.columns(headings)
    # A first cell such as A or S is more likely a name, unless it is in a column of quantities.
    if units[0] and columns[0].name not in column_map.measured:
        return None
    if not any(units) or not all(unit.lower() in column_map.units for unit in units if unit):
        return None
    pairs = zip(columns, itertools.chain(units, itertools.repeat("")), strict=False)
    return [f"{column.heading} ({unit})" if unit and not column.unit else column.heading for column, unit in pairs]


@dataclass
class Table:
    """Read it once: a small one whole by `rows`, or a long one by `chunks`.

    A layout that is not CSV sets `records` to its own rows, each with a cell for every column.
    """

    source: Source
    columns: list[Column]
    separator: str = ","
    headings: Row = _NO_HEADINGS  # as typed
    last_line: int = 0  # of the headings, or of the row of units below them
    title_lines: Sequence[int] = ()
    measured: Sequence[Column] = ()  # These show which decimal mark the file has.

    def __post_init__(self) -> None:
        self.skipped = SkippedRows(self.source)
        self.records: Iterable[Record] | None = None
        self._heading_cells = [cell.casefold() for cell in self.headings.cells if cell]
        self._unread = self._all_chunks()
        self._buffered: deque[Chunk] = deque()  # the current chunk, and those that have been looked ahead to

    @classmethod
    def of(cls, source: Source, column_map: ColumnMap) -> "Table":
        table = find_table(source, column_map)
        if missing := [name for name in column_map.required if not table.first(name)]:
            raise table.lacks(*missing)
        return table

    def first(self, *names: str) -> Column | None:
        """The first column with the first of these names that any has."""
        return next((column for name in names for column in self.columns if column.name == name), None)

    def fields(self, choices: Mapping[str, str], *, is_strict: bool = False) -> dict[str, Column]:
        """For each field, the first that is there of the columns that may give it."""
        find = self.column if is_strict else self.first
        return {field: column for field, names in choices.items() if (column := find(*names.split()))}

    def column(self, *names: str) -> Column | None:
        """Like `first`, but it refuses two columns of that name."""
        found = self.first(*names)
        for other in self.columns:
            if found and other.name == found.name and other is not found:
                both = f"{quoted(found.heading)} and {quoted(other.heading)}"
                raise self.error(f"{both} both head the column {found.name}; remove or rename one")
        return found

    def error(self, why: str) -> InputError:
        """One about the headings, or about the whole table."""
        return self.source.error(why, self.headings.line)

    def lacks(self, *names: str, step: str = "add or correct the heading") -> InputError:
        seen = quoted(self.separator.join(self.headings.cells))
        return self.error(f"no column is headed {' or '.join(names)} in {seen}; {step}")

    def errors(self, mistakes: Iterable[tuple[int, str]]) -> InputError:
        """All the mistakes in one error, each with its line."""
        lines = [f"{self.source.name}:{line}: {why}" for line, why in sorted(set(mistakes))]
        if (more := len(lines) - _MAX_MISTAKES_SHOWN) > 0:
            lines[_MAX_MISTAKES_SHOWN:] = [f"{self.source.name}: and {more} more mistakes"]
        return InputError("\n".join(lines))

    def rows(self, *, with_remarks: bool = False) -> list[Row]:
        """Blank rows and repeated headings are left out. So are comments and totals, unless `with_remarks`."""
        rows, width = [], len(self.columns)
        for line, raw in self._csv_records(self.source.lines(self.last_line)):
            cells = _trimmed(raw)
            if self.is_decoration(line, cells):
                continue
            if with_remarks or not (self._is_comment(raw) or re.fullmatch(_TOTAL, cells[0].lower())):
                rows.append(Row(line, cells + [""] * (width - len(cells))))
            if len(rows) * max(8, width) > MAX_CELLS_AT_ONCE:
                raise self.source.error(f"has more than {len(rows) - 1:,} rows; cut it down to those that are needed")
        if not rows:
            raise self.error("there are no rows below the headings; is it the right sheet?")
        # An unquoted separator moves every later cell under the wrong heading.
        if long := [row for row in rows if len(row.cells) > width]:
            raise self.errors(
                (n, f"{quoted(cells[-1])} is past the last heading; {_QUOTING_STEP}") for n, cells in long
            )
        self._buffered.append(Chunk([row.line for row in rows], [cell for row in rows for cell in row.cells], width))
        self._unread = iter(())
        return rows

    def chunks(self) -> Iterator[Chunk]:
        """Rows that are totals, or that do not fit the headings, are counted in `skipped`."""
        while chunk := next(self.upcoming(), None):
            yield chunk
            self._buffered.popleft()

    def upcoming(self) -> Iterator[Chunk]:
        """The current chunk and some that follow, for a look at how the file writes its cells."""
        cells = position = 0
        while cells < _LOOKAHEAD_CELLS:
            if position == len(self._buffered):
                if not (chunk := next(self._unread, None)):
                    return
                self._buffered.append(chunk)
            yield self._buffered[position]
            cells += len(self._buffered[position].cells)
            position += 1

    def line_of(self, text: str) -> int:
        """Where the current chunk has this cell, or else its first word, which may be a date beside its time."""
        chunk = self._buffered[0]
        cells = list(map(tidy, chunk.cells))
        position = next((cells.index(wanted) for wanted in (text, *text.split()) if wanted in cells), 0)
        return chunk.lines[position // chunk.width]

    def is_decoration(self, line: int, cells: Sequence[str]) -> bool:
        """Whether a row is blank, a rule, or the headings again, as in files that were joined."""
        if not "".join(cells).strip("-=: "):
            return True
        first, again = self._heading_cells, [cell.casefold() for cell in cells if cell]
        # Other headings would put every later value in the wrong column.
        needed = max(3, len(first) // 2)
        if again != first and len(again) >= needed and len(set(again) & set(first)) >= needed:
            why = f"these headings differ from those on line {self.headings.line}; give every part the same columns"
            raise self.source.error(why, line)
        return again == first

    def _is_comment(self, raw: list[str]) -> bool:
        is_numbered = len(raw) >= len(self.columns) and re.match(r"\s*#\w", raw[0])  # A job may be written #12.
        return raw[0].lstrip().startswith(("#", "```")) and not is_numbered

    def _all_chunks(self) -> Iterator[Chunk]:
        if self.records is not None:
            yield from self._gathered(self.records)
            return
        separator, width = self.separator, len(self.columns)
        # How a line begins that may be blank, a rule, a comment, a total or the headings again.
        words = "|".join([_TOTAL, *map(re.escape, self._heading_cells[:20])])
        odd_start = re.compile(rf"\n *(?![0-9])(?:[#`=\n-]|(?:{words})? *{re.escape(separator)})", re.IGNORECASE)
        runs = self.source.lines(self.last_line)
        for first, lines in runs:
            text = "\n".join(lines)
            if '"' in text:  # A quoted cell may go on in the next run, so the csv module reads all the rest.
                yield from self._gathered(self._fitted(itertools.chain([(first, lines)], runs), odd_start))
                return
            is_even = separator != " " and set(map(str.count, lines, itertools.repeat(separator))) == {width - 1}
            if is_even and not odd_start.search("\n" + text):
                yield Chunk(range(first, first + len(lines)), text.replace("\n", separator).split(separator), width)
            else:
                yield from self._gathered(self._fitted([(first, lines)], odd_start))

    def _gathered(self, records: Iterable[Record]) -> Iterator[Chunk]:
        records, width = iter(records), len(self.columns)
        while some := list(itertools.islice(records, 1 + _CHUNK_CELLS // width)):
            lines, rows = zip(*some, strict=True)
            yield Chunk(lines, list(itertools.chain.from_iterable(rows)), width)

    def _fitted(self, runs: Iterable[tuple[int, list[str]]], odd_start: re.Pattern[str]) -> Iterator[Record]:
        """The rows that hold data, each with one cell for every column."""
        separator, width, padding = self.separator, len(self.columns), 0
        for line, raw in self._csv_records(runs, is_long=True):
            if len(raw) == width and not odd_start.match(f"\n{raw[0]}{separator}"):
                yield line, raw
                continue
            cells = _trimmed(raw)
            if self._is_comment(raw) or self.is_decoration(line, cells):
                continue
            if re.fullmatch(_TOTAL, cells[0].lower()):
                self.skipped.add_undivided("are totals", line)
            elif len(cells) > width:
                shown = quoted(separator.join(cells))
                self.skipped.add_undivided("have more cells than headings", line, shown, _QUOTING_STEP)
            elif (padding := padding + max(0, width - len(raw))) > _MAX_PADDING_CELLS:
                raise self.source.error("most rows have far fewer cells than headings; is it the right file?", line)
            else:
                yield line, cells + [""] * (width - len(cells))

    def _csv_records(self, runs: Iterable[tuple[int, list[str]]], *, is_long: bool = False) -> Iterator[Record]:
        runs, separator = iter(runs), self.separator
        first, lines = next(runs, (0, []))
        ended = (line + "\n" for run in itertools.chain([lines], (later for _, later in runs)) for line in run)
        # The end mark comes back as a row of its own, unless an open quote swallows it.
        reader, line = csv.reader(itertools.chain(ended, ["\0"]), delimiter=separator, skipinitialspace=True), first
        try:
            for raw in reader:
                following = first + reader.line_num
                if following - line > 1:
                    # Programs write the long files, and put no whole rows into a cell. A person's notes may hold any.
                    holds_row = is_long and any(cell.count(separator) >= len(self.columns) - 1 for cell in raw)
                    if holds_row or raw[-1].endswith("\0"):
                        raise csv.Error
                if raw and raw != ["\0"]:
                    yield line, raw
                line = following
        except csv.Error:
            why = 'a cell runs on into the rows below it, or is too long; close its quote (")'
            raise self.source.error(why, line) from None
