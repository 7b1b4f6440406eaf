"""Renders a report as one HTML page that has no script and loads nothing."""

import time
from collections.abc import Sequence
from importlib import resources
from xml.etree.ElementTree import Element, SubElement, tostring

from slurm_power import __version__
from slurm_power.reports.charts import draw
from slurm_power.reports.layout import Chart, Column, Curve, Layout, Row, Section, grouped
from slurm_power.text import printable
from slurm_power.units import format_instant

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_OPEN_ROWS = 12
_MAX_ROWS = 500
_FIXED_CASE = {word.upper(): word for word in ("GPUs", "GPU", "MTTF", "ETTR", "MFU", "kWh", "W", "P90", "q")}


def _add(parent: Element, tag: str, text: str | None = None, style: str = "", **attributes: str) -> Element:
    """`style` is a CSS class. Text goes in only as text, so nothing in it can become markup."""
    if style:
        attributes["class"] = style
    element = SubElement(parent, tag, attributes)
    element.text = text
    return element


def render(layout: Layout, limit: int | None = None) -> str:
    html = Element("html", lang="en")
    head = _add(html, "head")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", content=_POLICY).set("http-equiv", "Content-Security-Policy")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "link", rel="icon", href="data:,")  # or a browser would ask the server for one
    _add(head, "title", f"{layout.title} - slurm-power")
    _add(head, "style", resources.files(__package__).joinpath("page.css").read_text())
    main = _add(_add(html, "body"), "main")
    _add(main, "h1", layout.title)
    _add(main, "p", printable(layout.scope), "quiet")
    figures = _add(main, "dl", style="figures")
    for figure in layout.figures:
        tile = _add(figures, "div")
        _add(tile, "dt", figure.label)
        _add(tile, "dd", grouped(figure.value), "value")
        _add(tile, "dd", grouped(figure.detail), "quiet")
    if layout.notes:
        notes = _add(main, "ul", style="notes")
        for note in layout.notes:
            _add(notes, "li", printable(note))
    for section in layout.sections:
        if section.rows or section.charts:
            _section(_add(main, "section"), section, limit or _MAX_ROWS)
    _add(main, "footer", f"slurm-power {__version__}, {format_instant(time.time())} {time.strftime('%Z')}", "quiet")
    return f"<!DOCTYPE html>\n{tostring(html, 'unicode', method='html')}\n"


def _section(parent: Element, section: Section, limit: int) -> None:
    _add(parent, "h2", section.title)
    if section.text:
        _add(parent, "p", printable(" ".join(section.text).replace("`", "")))
    charts = _add(parent, "div", style="charts")
    for chart in section.charts:
        _chart(charts, chart)
    rows = section.rows[:limit]
    if not rows:
        return
    box = _add(parent, "div", style="table")
    if len(rows) > _OPEN_ROWS:  # A checkbox folds the rest of one table away, with no script.
        _add(box, "input", type="checkbox", id=section.name)
    _table(_add(_add(box, "div", style="scroll"), "table"), section.filled_columns(), rows)
    if len(rows) > _OPEN_ROWS:
        _add(box, "label", f"Show {len(rows) - _OPEN_ROWS:,} more").set("for", section.name)
    if len(section.rows) > limit:
        _add(parent, "p", f"The first {limit:,} of {len(section.rows):,}; --csv --by {section.name} has all.", "quiet")


def _chart(parent: Element, chart: Chart) -> None:
    figure = _add(parent, "figure", style="wide" if chart.is_wide else "")
    caption = _add(figure, "figcaption", chart.title)
    if len(chart.series) > 1:
        for number, name in enumerate(chart.series):
            _add(caption, "span", name, f"key s{number}")
    if isinstance(chart, Curve) and chart.band:
        _add(caption, "span", "95% interval", "key band")
    _add(figure, "div", style="scroll").append(draw(chart))


def _table(table: Element, columns: Sequence[Column], rows: Sequence[Row]) -> None:
    # A terminal has free text last, but a page reads better with it first.
    if columns[0].show and not columns[-1].show:
        columns = [columns[-1], *columns[:-1]]
    headings = _add(_add(table, "thead"), "tr")
    for column in columns:
        title = " ".join(_FIXED_CASE.get(word, word.lower()) for word in column.heading.split("_"))
        is_plain = column.heading.split("_")[0] not in _FIXED_CASE
        _add(headings, "th", title[0].upper() + title[1:] if is_plain else title, "number" if column.show else "")
    most = {column.key: max(row[column.key] or 0 for row in rows) for column in columns if column.has_bar}
    body = _add(table, "tbody")
    for number, row in enumerate(rows):
        style = "more" if number >= _OPEN_ROWS else ""
        if row.get("is_lemon"):
            style += " lemon"
        line = _add(body, "tr", style=style)
        for column in columns:
            text = "\u2013" if (value := column.cell(row)) is None else printable(value, 200)
            cell = _add(line, "td", grouped(text), "number") if column.show else _add(line, "td", text)
            if most.get(column.key):
                bar = _add(_add(cell, "span", style="bar"), "span")
                bar.set("style", f"width:{(row[column.key] or 0) / most[column.key]:.0%}")
