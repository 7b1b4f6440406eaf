"""Rows of cells into batches, for the layouts that have headings."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TypeVar

import numpy as np

from slurm_power.inputs import Column, Headings
from slurm_power.inputs.jobs.batch import Mask, Measure, Numbers, Stray, where
from slurm_power.inputs.jobs.cells import NO_VALUE, S_PER_UNIT, MixedError, Style, cleaned
from slurm_power.inputs.jobs.source import Source, TraceError
from slurm_power.inputs.jobs.trace import Floats
from slurm_power.text import printable, quoted

T = TypeVar("T")
MAX_ROWS_IN_DOUBT = 100_000
INSTANTS: tuple[Measure, ...] = ("submit", "eligible", "start", "end")
DURATIONS: tuple[Measure, ...] = ("run", "limit")
_WAITING = re.compile(r"(?:pending|pd|queued|waiting|revoked|rv|requeue_hold|requeue_fed)\b", re.IGNORECASE)
_RUNNING = re.compile(r"(?:running|r|suspended|s|configuring|cf|stopped|st)\b", re.IGNORECASE)


@dataclass
class Chunk:
    """Rows of one width, each with its line."""

    lines: list[int] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines) + len(self.strays)

    def add(self, line: int, row: list[str]) -> None:
        self.lines.append(line)
        self.rows.append(row)

    def raw(self, position: int) -> list[str]:
        return list(map(itemgetter(position), self.rows))

    def numbers(self, column: Column) -> Floats | None:
        """If they have been read already, with a decimal point."""
        return None

    def line_of(self, text: str) -> int | None:
        return next((line for line, row in zip(self.lines, self.rows, strict=True) if text in cleaned(row)), None)

    def texts(self, column: Column) -> list[str]:
        texts = self.raw(column.position)
        joined = "".join(texts)
        is_clean = joined.isascii() and not any(mark in joined for mark in ' \t\n"')
        return texts if is_clean else unquoted(cleaned(texts))

    def labels(self, column: Column) -> list[str]:
        texts = self.texts(column)
        blanks = {text: "" for text in set(texts) if len(text) < 8 and text.lower() in NO_VALUE}
        return list(map(blanks.get, texts, texts)) if blanks else texts


def unquoted(texts: list[str]) -> list[str]:
    if '"' not in "".join(texts):
        return texts
    return [text[1:-1].replace('""', '"').strip() if text[:1] == '"' == text[1:][-1:] else text for text in texts]


def is_decoration(source: Source, line: int, cells: Sequence[str], headings: Headings) -> bool:
    """Whether a row is blank, a rule, or the headings again, as in files that were joined."""
    if not "".join(cells).strip("-=: "):
        return True
    first, again = ([cell.casefold() for cell in row if cell] for row in (headings.row.cells, cells))
    # Other headings would put every later value in the wrong column.
    if again != first and len(set(again) & set(first)) >= max(3, len(first) // 2):
        why = f"these headings differ from those on line {headings.row.line}; give every part the same columns"
        raise source.error(why, line)
    return again == first


def read_numbers(
    chunk: Chunk, columns: Mapping[Measure, Column], units_s: Mapping[Measure, float], style: Style
) -> dict[Measure, Numbers]:
    """`units_s` is for the columns whose heading gives no unit."""
    numbers = {}
    for measure, column in columns.items():
        texts, unit_s = chunk.texts(column), S_PER_UNIT.get(column.unit.lower(), units_s.get(measure))
        if measure in INSTANTS:
            values = style.instants_s(texts, unit_s)
        elif measure in DURATIONS:
            values = style.durations_s(texts, unit_s or 1, is_limit=measure == "limit")
        else:
            values = style.counts(texts)
        numbers[measure] = Numbers(column.heading, values, texts)
    return numbers


def life_stages(numbers: Mapping[Measure, Numbers], states: Sequence[str] | None) -> tuple[Mask, Mask]:
    """Which jobs never started, and which had not ended, by their times and states."""
    nothing = np.zeros(len(numbers["submit"].values), np.bool_)
    has_run = numbers["run"].values > 0 if "run" in numbers else nothing
    unstarted = np.isnan(numbers["start"].values) & ~has_run if "start" in numbers else nothing
    unfinished = np.isnan(numbers["end"].values) if "end" in numbers else nothing
    if states is None:
        return unstarted, unfinished
    is_waiting = where(states, lambda state: bool(_WAITING.match(state)))
    return unstarted | is_waiting, unfinished | where(states, lambda state: bool(_RUNNING.match(state)))


def read_batches(
    source: Source, chunks: Iterable[Chunk], read: Callable[[Chunk], T], style: Style, notes: list[str]
) -> Iterator[T]:
    """A chunk with a cell in doubt waits, with those after it, until a later cell settles the matter."""
    held: list[Chunk] = []
    for chunk in chunks:
        learned = style.learned
        batch = _read(source, chunk, read)
        if not style.doubt:
            yield batch
            continue
        held.append(chunk)
        if style.learned != learned:
            style.doubt = None
            batches = [_read(source, waiting, read) for waiting in held]
            if not style.doubt:
                held = []
                yield from batches
        if sum(map(len, held)) > MAX_ROWS_IN_DOUBT:
            break
    if style.doubt:
        text, why = style.doubt
        raise _error(source, held, text, f"{quoted(text)} {why}")
    if style.lacks_seconds:
        notes.append("The dates have no seconds, which a spreadsheet may have dropped, so short waits are rough.")


def _read(source: Source, chunk: Chunk, read: Callable[[Chunk], T]) -> T:
    try:
        return read(chunk)
    except MixedError as error:
        raise _error(source, [chunk], error.text, str(error)) from None


def _error(source: Source, chunks: list[Chunk], text: str, why: str) -> TraceError:
    return source.error(why, next(filter(None, (chunk.line_of(text) for chunk in chunks)), chunks[0].lines[0]))


def named(column: Column) -> str:
    return printable(column.heading, 60)
