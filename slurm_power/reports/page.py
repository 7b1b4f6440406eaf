"""Renders a report as one HTML page that has no script and loads nothing.

Nodes have no matplotlib, so import this module only to make a page.
"""

import io
import math
import time
from collections.abc import Iterable
from html import escape
from importlib import resources
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FixedLocator, MaxNLocator, PercentFormatter

from slurm_power import __version__
from slurm_power.reports.layout import Chart, Layout, Section, span
from slurm_power.text import printable
from slurm_power.units import format_instant

_MAX_ROWS = 500
# The icon keeps a browser from asking the server for one.
_HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">"""
# matplotlib draws in these stand-ins, which then become page.css's variables, so that charts follow light and dark.
_SERIES, _TEXT, _GRID = ("#000001", "#000002"), "#000003", "#000004"
_CSS_VARIABLES = {_SERIES[0]: "--first", _SERIES[1]: "--second", _TEXT: "--quiet", _GRID: "--rule"}
_STYLE = {
    "svg.fonttype": "none",  # Text stays text.
    "text.parse_math": False,
    "font.size": 12,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT),
    **dict.fromkeys(("axes.spines.left", "axes.spines.right", "axes.spines.top", "axes.spines.bottom"), False),
    **dict.fromkeys(("xtick.bottom", "ytick.left"), False),
    "axes.axisbelow": True,
    "grid.color": _GRID,
}
_ROUND_TIMES_S = (1, 10, 60, 600, 3600, 21_600, *(days * 86_400 for days in (1, 7, 30, 365, 3650)))


def _tags(name: str, texts: Iterable[str]) -> str:
    """An element around each text. All of a report's text enters the page here or in a chart, and is escaped."""
    return "".join(f"<{name}>{escape(printable(text, 2000))}</{name}>" for text in texts)


def render(layout: Layout, limit: int | None) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text()
    tiles = (f"<div>{_tags('dt', [label])}{_tags('dd', texts)}</div>" for label, *texts in layout.figures)
    sections = (_section(name, section, limit or _MAX_ROWS) for name, section in layout.sections.items())
    return f"""{_HEAD}{_tags("title", [f"{layout.title} - slurm-power"])}<style>{style}</style>
<main>{_tags("h1", [layout.title])}{_tags("p", [layout.scope])}
<dl>{"".join(tiles)}</dl><ul>{_tags("li", layout.notes)}</ul>{"".join(sections)}
<footer>slurm-power {__version__}, {format_instant(time.time())} {time.strftime("%Z")}</footer></main></html>
"""


def _section(name: str, section: Section, limit: int) -> str:
    body = "".join(f"<figure>{_tags('figcaption', [chart.title])}{draw(chart)}</figure>" for chart in section.charts)
    if section.rows:
        headings, rows = section.table(limit)
        lines = "".join(f"<tr>{_tags('td', row)}</tr>\n" for row in rows)
        head = _tags("th", (heading.replace("_", " ") for heading in headings))
        body += f'<div class="scroll"><table><thead><tr>{head}</tr></thead>{lines}</table></div>'
    if len(section.rows) > limit:
        body += _tags("p", [f"The first {limit:,} of {len(section.rows):,}; --csv --by {name} has all."])
    return f"<section>{_tags('h2', [section.title])}{_tags('p', [section.text])}{body}</section>" if body else ""


def draw(chart: Chart) -> str:
    """An SVG element, without its namespace and the ids that would repeat in the next chart."""
    tooltips = {}
    with matplotlib.style.context(["default", _STYLE]):  # "default" sets the user's matplotlibrc aside.
        figure = Figure(figsize=(14, 3.5), layout="constrained")
        axes = figure.add_subplot()
        axes.grid(axis="y")
        if chart.kind == "bars":
            tooltips = _draw_bars(axes, chart)
        else:
            _draw_lines(axes, chart)
        if len(chart.series) > 1 or chart.band:
            axes.legend(frameon=False)
        for artist in figure.findobj():
            artist.set_clip_on(False)  # A clip path is a url(), and the page has none.
        figure.savefig(output := io.BytesIO(), format="svg", transparent=True)
    document = fromstring(output.getvalue())
    svg = Element("svg", {"viewBox": document.attrib["viewBox"], "role": "img", "aria-label": chart.title})
    svg.extend(document.findall("{*}g"))
    for element in list(svg.iter()):
        element.tag = element.tag.rpartition("}")[2]
        if tooltip := tooltips.get(element.attrib.pop("id", "")):
            SubElement(element, "title").text = tooltip
        if style := element.get("style"):
            for colour, variable in _CSS_VARIABLES.items():
                style = style.replace(colour, f"var({variable})")
            element.set("style", style)
    return tostring(svg, "unicode", method="html")


def _draw_bars(axes: Axes, chart: Chart) -> dict[str, str]:
    """Return each bar's tooltip, by the id of its element."""
    count, width, tooltips = len(chart.x), 0.8 / len(chart.series), {}
    for number, (name, values) in enumerate(chart.series.items()):
        middles = [x - 0.4 + width * (number + 0.5) for x in range(count)]
        bars = axes.bar(middles, [value or 0 for value in values], width, color=_SERIES[number], label=name)
        for x, (bar, value) in enumerate(zip(bars, values, strict=True)):
            bar.set_gid(bar_id := f"bar{number}-{x}")
            if value is None:
                axes.text(x, 0, "?", ha="center", va="bottom")
            else:
                tooltips[bar_id] = f"{chart.x[x]}: {round(value, 3):,.10g} {name}"
    every = math.ceil((max(map(len, chart.x)) + 4) * count / 125)  # So many characters fit side by side.
    axes.set_xticks(range(0, count, every), chart.x[::every])
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    if axes.get_ylim()[1] >= 1000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return tooltips


def _draw_lines(axes: Axes, chart: Chart) -> None:
    style = "steps-post" if chart.kind == "steps" else "default"
    for colour, (name, values) in zip(_SERIES, chart.series.items(), strict=False):
        axes.plot(chart.x, values, color=colour, linewidth=2, drawstyle=style, label=name)
    if chart.band:
        lows, highs = zip(*chart.band, strict=True)
        axes.fill([*chart.x, *chart.x[::-1]], lows + highs[::-1], facecolor=_SERIES[0], alpha=0.2, label="95% interval")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if chart.kind == "time":
        axes.set(yscale="log", ylim=(axes.dataLim.ymin / 3, axes.dataLim.ymax * 3))
    else:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if time_axis := {"time": axes.yaxis, "steps": axes.xaxis}.get(chart.kind):
        time_axis.set_major_locator(FixedLocator(_ROUND_TIMES_S))
        time_axis.set_major_formatter(lambda seconds, _: span(seconds))
    axes.minorticks_off()
