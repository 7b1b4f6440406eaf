"""Draws a report's charts with matplotlib, as SVG elements that take their colours from the page's style sheet.

Nodes have no matplotlib, so import this module only to make a page.
"""

import io
import math
from xml.etree.ElementTree import Element, SubElement, fromstring

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from slurm_power.reports.layout import Bars, Chart, Curve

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
_WIDTH_PT, _WIDE_PT, _HEIGHT_PT = 490, 1000, 250
_CHARACTER_PT = 8
_TIMES_S = {"1s": 1, "10s": 10, "1m": 60, "10m": 600, "1h": 3600, "6h": 21_600, "1d": 86_400, "1w": 604_800}
_TIMES_S |= {"30d": 2_592_000, "1y": 31_536_000, "10y": 315_360_000}


def draw(chart: Chart) -> Element:
    width_pt = _WIDE_PT if chart.is_wide else _WIDTH_PT
    with matplotlib.style.context(["default", _STYLE]):  # "default" sets the user's matplotlibrc aside.
        figure = Figure(figsize=(width_pt / 72, _HEIGHT_PT / 72), layout="constrained")
        axes = figure.add_subplot()
        axes.grid(axis="y")
        tooltips = {}
        if isinstance(chart, Bars):
            tooltips = _draw_bars(axes, chart, width_pt)
        else:
            _draw_curve(axes, chart, width_pt)
        for artist in figure.findobj():
            artist.set_clip_on(False)  # A clip path is a url(), and the page has none.
        figure.savefig(output := io.BytesIO(), format="svg", transparent=True)
    return _for_page(fromstring(output.getvalue()), chart.title, tooltips)


def _for_page(document: Element, title: str, tooltips: dict[str, str]) -> Element:
    """Keep only the drawing, without its namespace and the ids that would repeat in the next chart."""
    svg = Element("svg", {"viewBox": document.attrib["viewBox"], "role": "img", "aria-label": title})
    svg.extend(document.findall("{*}g"))
    for element in list(svg.iter()):
        element.tag = element.tag.rpartition("}")[2]
        if tooltip := tooltips.get(element.attrib.pop("id", "")):
            SubElement(element, "title").text = tooltip
        if style := element.get("style"):
            for colour, variable in _CSS_VARIABLES.items():
                style = style.replace(colour, f"var({variable})")
            element.set("style", style)
    return svg


def _draw_bars(axes: Axes, chart: Bars, width_pt: float) -> dict[str, str]:
    """Return each bar's tooltip, by the id of its element."""
    count, tooltips = len(chart.labels), {}
    bar_width = min(0.8 / len(chart.series), 60 * count / width_pt)
    for number, (name, values) in enumerate(chart.series.items()):
        offset = bar_width * (number - (len(chart.series) - 1) / 2)
        known = {x: value for x, value in enumerate(values) if value is not None}
        bars = axes.bar([x + offset for x in known], list(known.values()), bar_width, color=_SERIES[number])
        for bar, (x, value) in zip(bars, known.items(), strict=True):
            bar.set_gid(bar_id := f"bar{number}-{x}")
            tooltips[bar_id] = f"{chart.labels[x]}: {round(value, 3):,.10g} {name}"
        for x in sorted(set(range(count)) - known.keys()):
            axes.text(x, 0, "?", ha="center", va="bottom")
    every = math.ceil((max(map(len, chart.labels)) + 4) * _CHARACTER_PT * count / width_pt)
    axes.set_xticks(range(0, count, every), chart.labels[::every])
    axes.set_xlim(-0.5, count - 0.5)
    are_counts = all(isinstance(value, int) for values in chart.series.values() for value in values)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=are_counts))
    if axes.get_ylim()[1] >= 1000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return tooltips


def _time_ticks(low_s: float, high_s: float) -> dict[str, float]:
    return {label: seconds for label, seconds in _TIMES_S.items() if low_s <= seconds <= high_s}


def _draw_curve(axes: Axes, chart: Curve, width_pt: float) -> None:
    if chart.band:
        lows, highs = zip(*chart.band, strict=True)
        axes.fill([*chart.x, *reversed(chart.x)], [*lows, *reversed(highs)], facecolor=_SERIES[0], alpha=0.2)
    for colour, values in zip(_SERIES, chart.series.values(), strict=False):
        axes.plot(chart.x, values, color=colour, linewidth=2, drawstyle="steps-post" if chart.is_steps else "default")
    if chart.y_scale == "time":
        low_s, high_s = axes.dataLim.ymin / 3, axes.dataLim.ymax * 3
        axes.set(yscale="log", ylim=(low_s, high_s))
        ticks = _time_ticks(low_s, high_s)
        axes.set_yticks(list(ticks.values()), list(ticks))
    else:
        axes.set(ylim=(0, 1), yticks=[0, 0.25, 0.5, 0.75, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xscale="log", xlabel=chart.x_title)
    first, last = min(chart.x), max(chart.x)
    candidates = _time_ticks(first, last) if chart.is_steps else {f"{n:,}": n for n in chart.x}
    min_ratio = (last / first) ** (8 * _CHARACTER_PT / width_pt)  # between two labels that do not overlap
    ticks = {}
    for label, x in candidates.items():
        if x >= min_ratio * max(ticks.values(), default=0):
            ticks[label] = x
    axes.set_xticks(list(ticks.values()), list(ticks))
    axes.minorticks_off()
