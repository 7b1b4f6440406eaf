"""The parts of a report as people read it, the same for a terminal and for a page, and its number formats. No I/O."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from slurm_power.reports.model import DAY_S
from slurm_power.units import format_instant

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Bars:
    title: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[float | None]]  # None is unknown
    is_wide: bool = False


@dataclass(frozen=True)
class Curve:
    """Lines over a logarithmic axis, which has times if they are drawn in steps, and otherwise counts."""

    title: str
    x_title: str
    x: Sequence[float]
    series: Mapping[str, Sequence[float]]
    band: Sequence[tuple[float, float]] = ()  # the confidence interval of the first series
    y_scale: Literal["share", "time"] = "share"
    is_steps: bool = False
    is_wide: bool = False


Chart = Bars | Curve


class Column(NamedTuple):
    heading: str  # with no spaces, for awk
    key: str
    show: Callable[[Any], str] | None = None  # formats a number; None for a column of text
    has_bar: bool = False
    mark: Callable[[Row], str] | None = None  # gives a prefix for the value

    def cell(self, row: Row) -> str | None:
        if (value := row[self.key]) is None:
            return None
        text = self.show(value) if self.show else str(value)
        return self.mark(row) + text if self.mark else text


@dataclass(frozen=True, kw_only=True)
class Section:
    name: str = ""  # as --by has it
    title: str
    text: Sequence[str] = ()
    columns: Sequence[Column] = ()
    rows: Sequence[Row] = ()
    charts: Sequence[Chart] = ()
    urgent_rows: int = 0  # the first rows, which even an overview shows

    def filled_columns(self) -> list[Column]:
        """The columns that have a value. One with a mark always stays, since unknown energy is worth showing."""
        return [c for c in self.columns if c.mark or any(row[c.key] is not None for row in self.rows)]


class KeyFigure(NamedTuple):
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Layout:
    title: str
    scope: str
    figures: Sequence[KeyFigure]
    sections: Sequence[Section]
    notes: Sequence[str]


def number(value: float) -> str:
    """Three or four figures, so that nothing small looks like zero."""
    if value >= 10:
        return f"{value:.0f}" if value >= 1000 else f"{value:.1f}"
    return f"{value:.3g}"


def grouped(text: str) -> str:
    """With commas between thousands. A terminal's tables go without, for awk."""
    return re.sub(r"(?<![0-9.])[1-9][0-9]{3,}", lambda digits: f"{int(digits[0]):,}", text)


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def span(seconds: float) -> str:
    for unit, unit_s, from_s in (("d", DAY_S, 2 * DAY_S), ("h", 3600, 3600), ("m", 60, 120)):
        if seconds >= from_s:
            return number(seconds / unit_s).removesuffix(".0") + unit
    return f"{round(seconds, 1):g}s"


def hours(seconds: float) -> str:
    return number(seconds / 3600)


def period(report: Row) -> str:
    return f"{format_instant(report['since'])} to {format_instant(report['until'])}"


def step_labels(report: Row) -> list[str]:
    if report["since"] is None:
        return [f"day {round(row['after_s'] / DAY_S, 1):g}" for row in report["timeline"]]
    shown = slice(5, 16) if report["timeline_step"] == "hour" else slice(10)
    return [format_instant(row["at"])[shown].replace("T", " ") for row in report["timeline"]]
