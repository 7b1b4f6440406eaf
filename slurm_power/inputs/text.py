"""From a file's bytes to rows of trimmed cells."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from slurm_power.errors import SlurmPowerError

WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls


class SheetError(SlurmPowerError):
    pass


@dataclass(frozen=True)
class Column:
    position: int
    heading: str  # as typed
    name: str  # the name that was asked for; else the heading in lower case, with no unit, spaces or punctuation
    unit: str  # as typed in the heading, such as "kW"; else empty
    is_known: bool


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]  # trimmed; below the headings, one for each column

    def text(self, column: Column | None) -> str:
        return self.cells[column.position] if column else ""


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise SheetError(f"cannot read {path}: {error.strerror}; check that path") from None
    if data.startswith(WORKBOOKS):
        raise SheetError(f"{path} is a workbook or an archive; open it, and save the sheet as CSV")
    if len(data) > max_bytes:
        raise SheetError(f"{path} is larger than {max_bytes / 2**20:g} MB; cut it down to the rows that are needed")
    text = re.sub(r"\r*\n|\r", "\n", _decode(data)).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise SheetError(f"{path} is not text (it has NUL bytes); save it as CSV in UTF-8")
    return text


def wide_encoding(data: bytes) -> str | None:
    """Which UTF-16 a file that begins with these bytes is in, if any."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high_bytes in (("utf-16-le", data[1:16:2]), ("utf-16-be", data[0:16:2])):
        if not any(high_bytes) and len(data) > 1:
            return encoding
    return None


def _decode(data: bytes) -> str:
    if encoding := wide_encoding(data):
        return data.decode(encoding, "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def rows_of(text: str, name: str, separator: str, *, is_strict: bool = True) -> Iterator[Row]:
    # The end mark comes back as a row of its own unless an open quote swallows it.
    reader = csv.reader(itertools.chain(io.StringIO(text), ["\0"]), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            if raw and raw[-1].endswith("\0"):
                if raw != ["\0"]:
                    raise csv.Error
                return
            cells = [cell.strip() if cell.isascii() else tidy(cell) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, tuple(cells))
            line = reader.line_num + 1
    except csv.Error:
        if is_strict:
            step = 'close its quote ("), or shorten it'
            raise SheetError(
                f"{name}:{line}: a cell does not end within {csv.field_size_limit():,} characters; {step}"
            ) from None


def tidy(cell: str) -> str:
    """Undo what autocorrect and pasting from a web page leave behind."""
    cell = re.sub("[\u200b-\u200f\u2060\ufeff]", "", unicodedata.normalize("NFC", cell))
    cell = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), cell)
    cell = re.sub("[\u2010-\u2013\u2212]", "-", cell).replace("\u2019", "'")
    return re.sub("[\u00a0\u2009\u202f]", " ", cell).strip()
