"""Which row holds the headings, and what name and unit each column has. No I/O."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from slurm_power.inputs.text import Column, Row, SheetError, rows_of
from slurm_power.text import quoted

MAX_TITLE_ROWS = 50
SEPARATORS = ",;\t|"
UNITS = {"w", "kw", "mw", "watt", "watts", "va", "kva", "mva", "a", "amp", "amps", "v", "volts", "s", "ms", "%"}
DECLARED = re.compile(r'\A"?sep=([^\w"\n])"?[,;\t ]*(?=\n)', re.IGNORECASE)

Names = Mapping[str, Collection[str]]  # by a column's name, its other spellings


@dataclass(frozen=True)
class Headings:
    separator: str
    row: Row  # as typed
    columns: list[Column]
    last_line: int  # of the row of units below the headings, if there is one


def find_headings(
    text: str,
    name: str,
    names: Names,
    required: Collection[str] = (),
    *,
    units: Collection[str] = UNITS,
    measured: Collection[str] = (),
    separators: str = SEPARATORS,
) -> Headings:
    """The beginning of a long file is enough. The columns in `measured` never hold names."""
    if declared := DECLARED.match(text):
        separators, text = declared[1], text[declared.end() :]
    separator, row = _heading_row(text, name, separators, names, required, units)
    rows = rows_of(text, name, separator, is_strict=False)
    below = next((other for other in rows if other.line > row.line and other.cells != row.cells), Row(0, ()))
    columns = name_columns(row.cells, names, units)
    given = [cell.strip("()[]") for cell in below.cells]
    # A first cell such as A or S is more likely a name, unless it is in a column of quantities.
    is_first_free = given[:1] in ([""], ["-"]) or (given and columns[0].name in measured)
    if not is_first_free or not all(unit.lower() in units for unit in given if unit.strip("-")):
        return Headings(separator, row, columns, row.line)
    pairs = itertools.zip_longest(row.cells, given, fillvalue="")
    cells = [
        f"{cell} ({unit})" if unit.strip("-") and not _split_unit(cell, units)[1] else cell for cell, unit in pairs
    ]
    return Headings(separator, row, name_columns(cells, names, units), below.line)


def _heading_row(
    text: str, name: str, separators: str, names: Names, required: Collection[str], units: Collection[str]
) -> tuple[str, Row]:
    spellings = _spellings(names)
    candidates = []
    for separator in separators:
        for row in itertools.islice(rows_of(text, name, separator, is_strict=False), MAX_TITLE_ROWS + 1):
            known = {column.name for column in _columns(row.cells, spellings, units) if column.is_known}
            candidates.append((known, separator, row))
    if not candidates or not text.strip(SEPARATORS + "\n "):
        raise SheetError(f"{name} is empty; is it the right file?")
    known, separator, row = max(
        candidates, key=lambda c: (c[0] >= set(required), len(c[0]), -c[2].line, len(c[2].cells))
    )
    missing = [column for column in required if column not in known]
    if missing or (spellings and not known):
        wanted = " or ".join(missing or dict.fromkeys(spellings.values()))
        seen = quoted(separator.join(row.cells))
        raise SheetError(f"{name}:{row.line}: no column is headed {wanted} in {seen}; add or correct the heading")
    return separator, row


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _spellings(names: Names) -> dict[str, str]:
    return {_key(spelling): known for known, others in names.items() for spelling in (known, *others)}


def name_columns(headings: Sequence[str], names: Names, units: Collection[str]) -> list[Column]:
    return _columns(headings, _spellings(names), units)


def _columns(headings: Sequence[str], spellings: Mapping[str, str], units: Collection[str]) -> list[Column]:
    columns = []
    for position, heading in enumerate(headings):
        stem, unit = _split_unit(heading[:200], units)
        name = spellings.get(_key(heading)) or spellings.get(_key(stem))
        columns.append(Column(position, heading, name or _key(stem), unit, name is not None))
    return columns


def _split_unit(heading: str, units: Collection[str]) -> tuple[str, str]:
    """`Budget (kW)`, `budget_kw`, `Budget in kW` and `BudgetKW` are all a budget in kW."""
    if match := re.fullmatch(r"(.+?)\s*[(\[]\s*(?:in )?([^()\[\]]*?)\s*[)\]][\s:*]*", heading, re.DOTALL):
        return match[1], match[2].replace(" ", "")
    for match in re.finditer(r"(?i:[\s_]in[\s_])|[\s_/,.-]+|(?<=[a-z])(?=[A-Z%])", heading):
        if (unit := heading[match.end() :].rstrip(" :*")).lower() in units and match.start():
            return heading[: match.start()], unit
    return heading, heading if heading.lower() in units else ""
