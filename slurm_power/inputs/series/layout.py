"""Which columns of a file hold the time, the watts and the names."""

import re
from dataclasses import dataclass

from slurm_power.inputs import SEPARATORS, Column, Headings, SheetError, find_headings
from slurm_power.inputs.jobs.cells import S_PER_UNIT
from slurm_power.inputs.jobs.source import Source, TraceError
from slurm_power.text import printable, quoted

_NAMES = {
    name: spellings.split()
    for name, spellings in {
        "time": "t ts timestamp date_time _time time_utc timestamp_utc utc_time local_time time_local epoch "
        "epoch_time unix_time seconds elapsed sample_time read_at time_of_day",
        "date": "day",
        "watts": "power w kw watt draw power_draw load active_power real_power input_power psu_power node_power "
        "ac_power consumed_watts power_consumed_watts current_watts meter_power reference demand",
        "value": "_value reading",
        "total": "total_power total_watts total_load total_active_power sum",
        "name": "node node_name node_id host host_name server instance device device_name panel rack pdu",
        "meter": "meter_name meter_id series source",
        "part": "psu psu_id supply power_supply phase outlet",
    }.items()
}
_W_PER_UNIT = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "kilowatts": 1e3, "megawatts": 1e6, "milliwatts": 1e-3}
_OTHER_UNITS = {"va", "kva", "kvar", "wh", "kwh", "mwh", "amps", "v", "volts", "hz", "%", "rpm"}
_UNITS = {*_W_PER_UNIT, "mw", *_OTHER_UNITS, *(unit for unit in S_PER_UNIT if unit not in ("m", "d", "day"))}
_NOT_POWER = re.compile(
    r"(?:unnamed|temp|volt|current|energy|freq|humid|fan|note|comment|remark).*|pf|powerfactor|status|id|index|row|"
)
_OTHER_SUM = re.compile(r"average|avg|mean|min|max")
_TIME_FORMAT = re.compile(r"local|unix|epoch|iso.*|.*h:mm:ss|yyyy.*", re.IGNORECASE)


def w_per(unit: str) -> float | None:
    """Only its letter case tells a megawatt from a milliwatt."""
    return {"MW": 1e6, "mW": 1e-3}.get(unit) or _W_PER_UNIT.get(unit.lower())


@dataclass(frozen=True)
class Layout:
    """A long one has a column of names and one of watts. In a wide one, each column of watts has its own name."""

    headings: Headings
    time: Column
    date: Column | None  # where it stands apart from the time of day
    name: Column | None
    part: Column | None
    watts: dict[str, Column]  # by the series' name, which is empty if the heading names none
    notes: list[str]

    @property
    def zone(self) -> str:
        """The time zone that the heading names, if any."""
        unit = self.time.unit
        if re.search(r"(?<![a-z])(?:utc|gmt)(?![a-z+-])", self.time.heading.lower()):
            return "UTC"
        return "" if unit.lower() in S_PER_UNIT or _TIME_FORMAT.fullmatch(unit) else unit


def find_layout(source: Source, *, wants_total: bool) -> Layout:
    """Of a wide file with a total beside its other columns, a meter wants the total and a list of nodes the rest."""
    headings = _headings(source)
    columns = _Columns(source, headings)
    time, date = columns.one("time"), columns.one("date")
    if not time:
        time, date = date, None
    if not time:
        raise columns.error(f"no column is headed time in {columns.shown}; add or correct the heading")
    name, part = columns.first("name"), columns.one("part")
    watts = columns.one("watts") or columns.one("value")
    name = name or (columns.first("meter") if watts else None)
    rest = [column for column in headings.columns if column not in (time, date, name, part)]
    others = [column for column in rest if column.name != "total" and _may_be_power(column)]
    if not watts and (wants_total or name or not others):
        watts = columns.one("total")
    notes = []
    if not watts and name and len(others) == 1:
        watts = others[0]
        notes += [] if watts.unit else [f"{quoted(watts.heading)} is taken to be the power."]
    chosen = {"": watts} if watts else columns.by_series(others)
    if not chosen or (name and "" not in chosen):
        raise columns.error(f"no column is headed watts in {columns.shown}; add or correct the heading")
    for column in chosen.values():
        if column.unit and not w_per(column.unit):
            why = f"{quoted(column.unit)} in {quoted(column.heading)} is not a unit of real power; use W, kW or MW"
            raise columns.error(why)
    ignored = ", ".join(column.heading for column in rest if column.heading and column not in chosen.values())
    notes += [f"These columns are ignored: {printable(ignored, 300)}."] if ignored else []
    return Layout(headings, time, date, name, part, chosen, notes)


def _headings(source: Source) -> Headings:
    # Only whole lines, and enough of them for a wide file's headings.
    head = source.head[: source.head.rfind("\n") + 1] or source.head
    if not head.strip(SEPARATORS + "\n "):
        raise source.error("is empty; is it the right file?")
    found, errors = [], []
    for separators, required in ((SEPARATORS, "time"), (SEPARATORS, "date"), (" ", "time")):
        try:
            found.append(
                find_headings(
                    head, source.name, _NAMES, [required], units=_UNITS, measured=["time"], separators=separators
                )
            )
        except SheetError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    # A title such as "Time: 08:00" is not the row of headings.
    return next((headings for headings in found if len(headings.columns) > 1), found[0])


def _may_be_power(column: Column) -> bool:
    if column.unit:
        return column.unit.lower() == "mw" or bool(w_per(column.unit) and not _OTHER_SUM.fullmatch(column.name))
    return not (_NOT_POWER.fullmatch(column.name) or _OTHER_SUM.fullmatch(column.name))


class _Columns:
    def __init__(self, source: Source, headings: Headings) -> None:
        self._source, self._headings = source, headings
        self.shown = quoted(headings.separator.join(headings.row.cells))

    def error(self, why: str) -> TraceError:
        return self._source.error(why, self._headings.row.line)

    def first(self, name: str) -> Column | None:
        """Of `rack` and `node`, the node: it is the one that a reading belongs to."""
        found = [column for column in self._headings.columns if column.name == name]
        return min(found, key=lambda column: not re.search("(?i)node|host|server", column.heading), default=None)

    def one(self, name: str) -> Column | None:
        found = [column for column in self._headings.columns if column.name == name]
        if len(found) > 1 and name in ("watts", "total"):
            found = [column for column in found if column.unit.lower() not in _OTHER_UNITS] or found
        if len(found) > 1:
            both = f"{quoted(found[0].heading)} and {quoted(found[1].heading)}"
            raise self.error(f"{both} both head the column {name}; remove or rename one")
        return found[0] if found else None

    def by_series(self, columns: list[Column]) -> dict[str, Column]:
        named: dict[str, Column] = {}
        for column in columns:
            name = column.heading
            if column.unit:
                unit = " *".join(map(re.escape, column.unit))
                name = re.sub(rf"(?:[\s_(\[]+in)?[\s_/,.(\[-]*{unit}[\s)\]:*]*$", "", name) or name
            if named.setdefault(name, column) is not column:
                raise self.error(f"two columns are headed {quoted(name)}; remove or rename one")
        return named
