"""A small file as a whole, and the numbers in its cells."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from slurm_power.inputs.headings import DECLARED, UNITS, Names, find_headings
from slurm_power.inputs.text import Column, Row, SheetError, read_text, rows_of
from slurm_power.text import quoted

MAX_BYTES = 32 * 2**20
_MAX_SHOWN = 50
_PLAIN = re.compile(r"[+-]?[0-9]{1,15}(?:\.(?:[0-9]{1,2}|[0-9]{4,20}))?")
QUANTITY = re.compile(r"([+-]?)([.,]?[0-9](?:[0-9.,' ]{0,40}[0-9])?\.?)([eE][+-]?[0-9]{1,3})? ?([^\W\d]{0,12}|%)")
_SPELLINGS = {  # by decimal mark
    mark: re.compile(rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+)(?:[{mark}][0-9]*)?")
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Sheet:
    name: str
    separator: str
    titles: list[Row]  # what stands above the headings
    heading_line: int
    columns: list[Column]
    rows: list[Row]  # with no blank ones and no repeats of the headings
    _marks: dict[int, set[str]] = field(default_factory=dict)

    def column(self, name: str) -> Column | None:
        found = [column for column in self.columns if column.name == name]
        if len(found) > 1:
            both = f"{quoted(found[0].heading)} and {quoted(found[1].heading)}"
            raise self.error([(self.heading_line, f"{both} both head the column {name}; remove or rename one")])
        return found[0] if found else None

    def quantity(self, row: Row, column: Column) -> tuple[float, str]:
        """A cell's number and its unit: its own, else the heading's. Raises ValueError with the next step."""
        text = row.cells[column.position]
        if _PLAIN.fullmatch(text):
            return float(text), column.unit
        match = QUANTITY.fullmatch(text)
        if not match or not (readings := readings_of(match[2])):
            raise ValueError(f"{quoted(text)} is not a number; write it like 1250 or 12.5")
        if len(set(readings.values())) > 1:
            marks = self._decimal_marks(column)
            if not marks and self.separator == "," and "." in match[2]:
                marks = {"."}
            # Only columns with a unit can tell: elsewhere, 1,3 may be a pair of circuits.
            marks = marks or {mark for other in self.columns if other.unit for mark in self._decimal_marks(other)}
            if len(marks) != 1:
                low, high = sorted(readings.values(), key=float)
                raise ValueError(f"{quoted(text)} could be {float(low):g} or {high}; write {low}0 or {high}")
            readings = {mark: readings[mark] for mark in marks}
        number = float(match[1] + readings.popitem()[1] + (match[3] or ""))
        if not math.isfinite(number):
            raise ValueError(f"{quoted(text)} is too large; check its exponent")
        return number, match[4] or column.unit

    def _decimal_marks(self, column: Column) -> set[str]:
        if column.position not in self._marks:
            matches = (QUANTITY.fullmatch(row.text(column)) for row in self.rows)
            found = (readings_of(match[2]) for match in matches if match)
            self._marks[column.position] = {mark for readings in found if len(readings) == 1 for mark in readings}
        return self._marks[column.position]

    def error(self, mistakes: Collection[tuple[int, str]]) -> SheetError:
        """All the mistakes in one error, each with its line."""
        lines = [f"{self.name}:{line}: {why}" for line, why in sorted(set(mistakes))]
        if len(lines) > _MAX_SHOWN:
            lines[_MAX_SHOWN:] = [f"{self.name}: and {len(lines) - _MAX_SHOWN} more mistakes"]
        return SheetError("\n".join(lines))


def readings_of(digits: str) -> dict[str, str]:
    """By each decimal mark that they could have, the digits as Python writes them."""
    return {
        mark: re.sub(f"[^0-9{mark}]", "", digits).replace(",", ".")
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(digits)
    }


def read_sheet(
    path: Path, names: Names, required: Collection[str] = (), max_bytes: int = MAX_BYTES, measured: Collection[str] = ()
) -> Sheet:
    """The headings are the row that has the most of `names`, among those that have all of `required`."""
    return parse_sheet(read_text(path, max_bytes), str(path), names, required, measured=measured)


def parse_sheet(
    text: str,
    name: str,
    names: Names,
    required: Collection[str] = (),
    *,
    units: Collection[str] = UNITS,
    measured: Collection[str] = (),
) -> Sheet:
    headings = find_headings(text, name, names, required, units=units, measured=measured)
    separator, heading_line = headings.separator, headings.row.line
    everything = list(rows_of(DECLARED.sub("", text), name, separator))
    rows = [row for row in everything if row.line > headings.last_line and row.cells != headings.row.cells]
    if not rows:
        raise SheetError(f"{name}:{heading_line}: there are no rows below the headings; is it the right sheet?")
    width = len(headings.columns)
    sheet = Sheet(
        name,
        separator,
        [row for row in everything if row.line < heading_line],
        heading_line,
        headings.columns,
        [Row(line, cells + ("",) * (width - len(cells))) for line, cells in rows],
    )
    # An unquoted separator moves every later cell under the wrong heading.
    step = f"give its column a heading, or put quotes around a cell that holds {quoted(separator)}"
    if long := [
        (line, f"{quoted(cells[-1])} is past the last heading; {step}") for line, cells in rows if cells[width:]
    ]:
        raise sheet.error(long)
    return sheet
