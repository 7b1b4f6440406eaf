"""Prints tables that awk can read, JSON, and the progress of long work."""

import json
from collections.abc import Iterable, Mapping, Sequence

import click

from slurm_power.text import printable

JSON_SCHEMA = 1


def print_json(data: Mapping[str, object]) -> None:
    click.echo(json.dumps({"schema": JSON_SCHEMA, **data}))


class Table:
    """A table that can be printed in several batches. Columns only ever widen, so later rows still line up."""

    def __init__(self, header: Sequence[str], *, noheader: bool = False, parsable: bool = False) -> None:
        self._unprinted_header = [] if noheader else [list(header)]
        self._widths = [len(title) for title in header]
        self._parsable = parsable

    def print(self, rows: Iterable[Sequence[object]]) -> None:
        lines = self._unprinted_header + [
            ["-" if cell is None else printable(str(cell)) for cell in row] for row in rows
        ]
        self._unprinted_header = []
        self._widths = [max([width, *(len(line[i]) for line in lines)]) for i, width in enumerate(self._widths)]
        for line in lines:
            if self._parsable:
                click.echo("|".join(cell.replace("|", r"\x7c") for cell in line))
            else:
                click.echo("  ".join(map(str.ljust, line, self._widths)).rstrip())
