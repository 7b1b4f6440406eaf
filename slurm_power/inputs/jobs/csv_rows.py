"""The lines below a CSV file's headings, as rows of cells."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slurm_power.inputs import Column, Headings
from slurm_power.inputs.jobs.batch import BATCH_ROWS, Stray
from slurm_power.inputs.jobs.cells import cleaned
from slurm_power.inputs.jobs.columns import Chunk, is_decoration, unquoted
from slurm_power.inputs.jobs.source import Source
from slurm_power.inputs.jobs.trace import Floats
from slurm_power.text import quoted

_PLAIN = re.compile(r" ?[0-9][0-9.]*")
_TOTALS = {"total", "total:", "totals", "subtotal", "grand total", "sum"}


@dataclass
class _EvenChunk(Chunk):
    """All its cells in one list. Making no list for each row reads a long file several times faster."""

    cells: list[str] = field(default_factory=list)
    width: int = 1

    def raw(self, position: int) -> list[str]:
        return self.cells[position :: self.width]

    def line_of(self, text: str) -> int | None:
        cells = unquoted(cleaned(self.cells))
        return self.lines[cells.index(text) // self.width] if text in cells else None


@dataclass
class _ParsedChunk(Chunk):
    """numpy has read its columns of plain numbers, which is faster again. Their texts are needed only for messages."""

    typed: list[str] = field(default_factory=list)
    table: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, []))

    def raw(self, position: int) -> list[str]:
        cells = self.table[str(position)]
        if cells.dtype != object and not self.rows:
            self.rows = [line.split(",") for line in self.typed]
        return cells.tolist() if cells.dtype == object else super().raw(position)

    def numbers(self, column: Column) -> Floats | None:
        cells: NDArray[Any] = self.table[str(column.position)]
        return None if cells.dtype == object else cells

    def line_of(self, text: str) -> int | None:
        return next((line for line, typed in zip(self.lines, self.typed, strict=True) if text in typed), None)


def _parsed(first: int, lines: list[str], width: int, figures: Collection[int]) -> Chunk | None:
    """None unless each of those columns that begins with a plain number has nothing else."""
    cells = lines[0].split(",")
    plain = {at for at in figures if len(cells) == width and _PLAIN.fullmatch(cells[at])}
    if plain:
        kinds = [(str(at), float if at in plain else object) for at in range(width)]
        with contextlib.suppress(ValueError):
            table = np.loadtxt(lines, kinds, comments=None, delimiter=",", ndmin=1)
            if len(table) == len(lines):
                return _ParsedChunk(list(range(first, first + len(lines))), typed=lines, table=table)
    return None


def figure_chunks(source: Source, headings: Headings, figures: Collection[int]) -> Iterator[Chunk]:
    """For files of millions of rows, in which no cell has a line break. `figures` are the columns of numbers."""
    separator, width = headings.separator, len(headings.columns)
    firsts = {first.lower() for first in (*headings.row.cells, *_TOTALS, separator, *"#`=- \t") if first}
    # The look-ahead passes over nearly every line at the cost of one character.
    starts, words = re.escape("".join({first[0] for first in firsts})), "|".join(map(re.escape, firsts))
    odd_start = re.compile(rf'\n(?=["{starts}])"?(?:{words})')
    for first, lines in source.lines(after=headings.last_line):
        text = "\n".join(lines)
        is_plain = not odd_start.search(f"\n{text}".lower())
        # With another separator, a point may group thousands.
        if is_plain and separator == "," and ",," not in text and (chunk := _parsed(first, lines, width, figures)):
            yield chunk
        elif is_plain and set(map(str.count, lines, itertools.repeat(separator))) == {width - 1}:
            cells = text.replace("\n", separator).split(separator)
            yield _EvenChunk(list(range(first, first + len(lines))), cells=cells, width=width)
        else:
            yield from csv_chunks(source, headings, lines, first)


def csv_chunks(source: Source, headings: Headings, lines: Iterable[str], first_line: int) -> Iterator[Chunk]:
    width, chunk = len(headings.columns), Chunk()
    odd_firsts = {*map(str.lower, headings.row.cells), *_TOTALS}
    for line, row in _rows(source, headings, lines, first_line):
        # Most rows pass this one test. Blank rows, rules, comments, totals and repeated headings do not.
        if len(row) == width and row[0][:1] not in "#- \t" and row[0].rstrip().lower() not in odd_firsts:
            chunk.add(line, row)
        else:
            _add_odd(source, chunk, line, row, headings)
        if len(chunk.rows) + len(chunk.strays) >= BATCH_ROWS:
            yield chunk
            chunk = Chunk()
    yield chunk


def _add_odd(source: Source, chunk: Chunk, line: int, row: list[str], headings: Headings) -> None:
    cells, width = cleaned(row), len(headings.columns)
    while cells and not cells[-1]:
        cells.pop()
    # A job's number may be written #12.
    is_comment = cells and cells[0].startswith(("#", "```")) and not (len(row) >= width and re.match(r"#\w", cells[0]))
    if is_comment or is_decoration(source, line, cells, headings):
        return
    if cells[0].lower() in _TOTALS:
        chunk.strays.append(Stray(line, "are totals", "", None))
    elif len(cells) <= width:
        chunk.add(line, cells + [""] * (width - len(cells)))
    else:
        step = f"give each column a heading, and put quotes around a cell that holds {quoted(headings.separator)}"
        chunk.strays.append(Stray(line, "have more cells than headings", quoted(headings.separator.join(cells)), step))


def _rows(source: Source, headings: Headings, lines: Iterable[str], first: int) -> Iterator[tuple[int, list[str]]]:
    # The end mark comes back as a row of its own unless an open quote swallows it.
    reader = csv.reader(itertools.chain(lines, ["\0"]), delimiter=headings.separator, skipinitialspace=True)
    line = first
    try:
        for row in reader:
            following = first + reader.line_num
            if following - line > 1 and _swallows_rows(row, headings):
                raise csv.Error
            if row and row != ["\0"]:
                yield line, row
            line = following
    except csv.Error:
        raise source.error('a cell runs on into the rows below it; close its quote (")', line) from None


def _swallows_rows(row: list[str], headings: Headings) -> bool:
    return row[-1].endswith("\0") or any(cell.count(headings.separator) >= len(headings.columns) - 1 for cell in row)
