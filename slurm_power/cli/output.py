"""Prints tables that awk can read, JSON, and the progress of long work."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import click

from slurm_power.text import printable

JSON_SCHEMA = 1


def print_json(data: Mapping[str, object]) -> None:
    click.echo(json.dumps({"schema": JSON_SCHEMA, **data}))


def _width(text: str) -> int:
    """The columns that a terminal gives the text: two for a Chinese character, and none for a combining accent."""
    if text.isascii():  # This spares most commands the import.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class Table:
    """A table that can be printed in several batches. Columns only ever widen, so later rows still line up."""

    def __init__(self, header: Sequence[str], *, noheader: bool = False, parsable: bool = False) -> None:
        self._unprinted_header = [] if noheader else [list(header)]
        self._widths = [_width(title) for title in header]
        self._parsable = parsable

    def print(self, rows: Iterable[Sequence[object]]) -> None:
        lines = self._unprinted_header + [["-" if c is None else printable(str(c)) for c in row] for row in rows]
        self._unprinted_header = []
        self._widths = [max([width, *(_width(line[i]) for line in lines)]) for i, width in enumerate(self._widths)]
        for line in lines:
            if self._parsable:
                click.echo("|".join(cell.replace("|", r"\x7c") for cell in line))
            else:
                cells = (cell + " " * (width - _width(cell)) for cell, width in zip(line, self._widths, strict=False))
                click.echo("  ".join(cells).rstrip())


_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def showing_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done. A terminal gets one changing line, a log a line every 10 s."""
    is_terminal = sys.stderr.isatty()
    every_s = 0.5 if is_terminal else 10.0
    began_s = shown_s = time.monotonic()

    def show(fraction: float) -> None:
        nonlocal shown_s
        if (now_s := time.monotonic()) - shown_s >= every_s:
            shown_s = now_s
            line = f"{label}: {fraction:.0%} after {now_s - began_s:.0f} s"
            click.echo(_CLEAR_LINE + line if is_terminal else line, nl=not is_terminal, err=True)

    try:
        yield show
    finally:
        if is_terminal and shown_s > began_s:
            click.echo(_CLEAR_LINE, nl=False, err=True)
