"""Progress on standard error, for work that turns out to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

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
