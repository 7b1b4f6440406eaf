"""What a power series' headings and cells name, how those names match the config's, and each column's role."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from slurm_power.config.power import LINES
from slurm_power.config.tree import PowerTree
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.remarks import Quality, holds_quality, holds_zones
from slurm_power.inputs.source import Source
from slurm_power.inputs.table import Column, ColumnMap, find_table, heading_key, split_unit
from slurm_power.inputs.values import NO_VALUE, S_PER_UNIT, W_PER_UNIT, is_quantity, watts_per
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted

TOTAL = "total"
# The headings, and Prometheus's labels, that name a source of readings. The most specific comes first.
NAME_SPELLINGS = {
    "node": "node name, node id, host, host name, server, kubernetes node, machine, узел, 节点, 主机",
    "device": "device name, device id, panel, panel name, rack, rack name, rack id, pdu, pdu name, pdu id, "
    "gerät, устройство, стойка, 设备, 机柜",
    "instance": "",
    "name": "",
    "meter": "meter name, meter id, series, source",
}
# Those that name a part of a source. A source's parts add up.
PART_SPELLINGS = {
    "gpu": "gpu id, gpu index, gpu idx, gpu number, gpu uuid, uuid, pci bus id, gpu bus id, bus id, "
    "minor number, entity, entity id",
    "psu": "psu id, psu name, supply, power supply",
    "outlet": "outlet id, outlet name, outlet number, outlet index, receptacle",
    "bank": "bank id, bank name, bank number, bank index, load segment",
    "feed": "feed id, side, inlet",
    "phase": "phase id, phase name, line",
}
OTHER_UNITS = {"va", "kva", "var", "kvar", "wh", "kwh", "mwh", "kvah", "j", "joules", "amp", "amps", "amperes", "v"}
OTHER_UNITS |= {"volts", "hz", "mhz", "%", "percent", "rpm", "°c", "°f", "celsius", "degc", "mib", "bytes", "hp"}
_OTHER_UNITS_IN_BRACKETS = {"a", "ma", "c", "f", "btu/h", "btu/hr", "s", "ms"}
_POWER_WORDS = {"power", "pwr", "watts", "watt", "draw", "load", "demand", "reference", "leistung", "功率", "有功功率"}
_POWER_WORDS |= {"wirkleistung", "puissance", "potencia", "potência", "potenza", "мощность", "電力", "전력"}
_QUALIFIERS = {"active", "real", "true", "input", "ac", "current"}
_QUALIFIERS |= {"consumed", "consumption", "usage", "value", "reading"}
_GENERIC_WORDS = {*_POWER_WORDS, *_QUALIFIERS, "p", "node", "psu", "meter", "system", "dcgm", "fi", "dev"}
_GENERIC_WORDS |= {"sys", "bmc", "ipmi", "dcmi"}
_STATISTICS = {"average", "avg", "mean", "min", "max", "minimum", "maximum", "peak", "instant", "demand"}
_TOTAL_WORDS = "totals?|tot|sum|overall|gesamt|summe|totale|totaal|suma|toplam|итого|всего|总计?|合计|合計|합계"
_NOT_A_DRAW = re.compile(
    r"limit|cap|capacity|budget|rating|threshold|apparent|reactive|factor|energy|violation|percent|pct"
)
_OTHER_MEASURE = re.compile(
    r"temp[0-9]*|temperature|volt(?:s|age.*)?[0-9]*|current|freq.*|humid.*|fans?[0-9]*|util(?:i[sz].*)?[0-9]*"
    r"|clocks?|memory|pf|pue|thd|pstate|status|state|notes?|comments?|remarks?|[iuv](?:[abc]|l[123])|[uv](?:ab|bc|ca|[abc]n)"
)
_INNER_UNIT = re.compile(
    r"(?<![^\W_])(?:MW|(?i:kw|kwh|kva|kvar|kilowatts|milliwatts|amps)|W(?=[ _](?i:l[123]|tot|sum|sys)))(?![^\W_])"
)
_SCALED_UNIT = re.compile(r"(?i)(?:[x*]?0[.,]0*1|[x*]10+)k?w|k?w[x*/]10+")  # as in a meter's registers
_QUERY = re.compile(r"(?:sum|avg|max|min|[a-z]*rate|topk|scalar|[a-z]+_over_time)\s*(?:by|without)?\s*\(.*", re.DOTALL)
_FACTOR = r"(?<!\w)(?:10{3,}|1024|1e[+-]?[0-9]|0?\.[0-9]+)\b"
# As in `sum(x)/1000`, `x * 0.001` and `sum(a)/sum(b)`, but not in a name such as `PDU 1/2`.
_ARITHMETIC = re.compile(
    rf"[)}}]\s*(?:[*/]\s*[0-9.(]|/\s*\w+[({{])|[*/]\s*{_FACTOR}|{_FACTOR}\s*\*|[0-9] \* | \* [0-9]"
)
MIG_LABEL = re.compile(r'(?i),?\s*GPU_I_(?:ID|PROFILE)\s*[=:]\s*(?:"[^"]*"|[^,{}"]*)')
_COLOUR = "(?i:red|yellow|white|blue)"
_PART_IN_NAME = {
    kind: re.compile(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", re.IGNORECASE)
    for kind, pattern in {
        "": f"(?:(?:3[ -]?phase|grand|cluster|site)[ _]|P)?({_TOTAL_WORDS}|sub-?total|combined|aggregate|^all(?= ))",
        "phase": "(L[123]-?L[123])|(?:phase[ _-]?)?L([123])(?:-?N)?|(?:phase|ph|line|fase|фаза)[ _-]?([abc123r-z])|"
        f"([abcr-z]|{_COLOUR})[ _-]?(?:phase|相)|P([abc])|phase[ _-]?({_COLOUR})",
        "gpu": "gpu[ _#]*([0-9]{1,2})",
        "psu": "(?:psu|ps|power supply|supply)[ _#-]*([0-9]{1,2}|[ab])",
        "outlet": "outlet[ _#-]*([a-z]{0,2}[0-9]{1,3})",
        "bank": "(?:bank|load segment)[ _#-]*(b?[0-9]{1,2}|[a-f])",
        "feed": "(?:feed|side|inlet)[ _#-]*([0-9]|[a-d])|([a-d])[ _-](?:feed|side)",
    }.items()
}
_PHASE_LETTERS = ("ABC", "XYZ", "RST", "UVW", "RYB", "RWB", ("AB", "BC", "CA"))
_LINE_OF = dict(zip("123ABCXYZRSTUVW", LINES * 5, strict=True))
_LINE_OF_COLOUR = dict(zip("RYBW", (*LINES, LINES[1]), strict=True))
_NAME_LABELS, _PART_LABELS = ColumnMap(NAME_SPELLINGS).names, ColumnMap(PART_SPELLINGS).names

Parts = tuple[tuple[str, str], ...]  # each a kind, such as "phase", and a value, such as "L1"


class Label(NamedTuple):
    name: str = ""
    parts: Parts = ()
    unit: str = ""
    # "generic" is like `Power (W)`, "statistic" like `Max power`, and "other" like `Inlet temp`.
    kind: Literal["named", "generic", "statistic", "other"] = "named"
    says_power: bool = False
    is_placeholder: bool = False  # Its name is a query's or a metric's, which is of use only beside others.


def is_other_unit(unit: str) -> bool:
    return unit.lower() in OTHER_UNITS or unit.lower() in _OTHER_UNITS_IN_BRACKETS


def parse_label(text: str) -> Label:
    """Reads a heading such as `rack1 (kW)`, `Value`, `sum(x)` or `node_watts{instance="gpu01:9290"}`."""
    stem, unit = split_unit(text, {*W_PER_UNIT, "mw", *OTHER_UNITS})
    if _QUERY.fullmatch(text) and not watts_per(unit):
        return _parse_query(text, "")
    if _SCALED_UNIT.fullmatch(unit):
        return Label(stem, unit=unit, says_power=True)
    if not (watts_per(unit) or is_other_unit(unit) or unit.lower() == "mw") and not _words(stem) <= _GENERIC_WORDS:
        stem, unit = text, ""  # as in `Rack 1 (north)`
    if "{" in stem or _QUERY.fullmatch(stem) or has_arithmetic(stem):
        return _parse_query(stem, unit)
    if not unit and (inner := _INNER_UNIT.search(stem)):  # as in `kW L1`
        stem, unit = f"{stem[: inner.start()]} {stem[inner.end() :]}".strip(" _"), inner[0]
    words = _words(stem) if stem != unit else set()
    says_power = bool(watts_per(unit) or words & _POWER_WORDS)
    is_other = is_other_unit(unit) or (not unit and "%" in stem) or any(map(_NOT_A_DRAW.fullmatch, words))
    if is_other or (not says_power and any(map(_OTHER_MEASURE.fullmatch, words))):
        return Label(stem, unit=unit, kind="other")
    if words <= _GENERIC_WORDS | _STATISTICS:
        return Label("", (), unit, "statistic" if words & _STATISTICS else "generic", says_power)
    is_metric = says_power and re.fullmatch(r"[A-Za-z]+(?:[_:.][A-Za-z]+)+", stem)
    is_placeholder = bool(is_metric or re.fullmatch(r"(?i)value #\w|\w-series", stem))
    return Label(stem, (), unit, "named", says_power, is_placeholder)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text).casefold()))


def _parse_query(text: str, unit: str) -> Label:
    """Grafana heads a series with its metric and labels, or with the query if that leaves no label."""
    pairs = re.findall(r'(?<![\w.])([\w.]+)\s*(?:=(?!~)|:)\s*(?:"([^"]*)"|([^,{}"]*))', text.partition("{")[2])
    labels = {key: in_quotes or bare.strip() for key, in_quotes, bare in pairs}
    metric = parse_label(max([labels.pop("__name__", ""), *re.findall(r"\w+", text.partition("{")[0])], key=len))
    labels = {heading_key(key): value for key, value in labels.items()}
    parts = tuple(part_of(_PART_LABELS[key], value) for key, value in labels.items() if key in _PART_LABELS)
    names = (value for kind in NAME_SPELLINGS for key, value in labels.items() if _NAME_LABELS.get(key) == kind)
    name = next((name for name in names if not is_gpu_device(name)), "")
    if not unit and not has_arithmetic(text) and not re.search(r"[*/]", text.rpartition("}")[2]):
        unit = metric.unit
    kind: Literal["named", "other"] = "other" if metric.kind == "other" else "named"
    return Label(name if name or parts else text, parts, unit, kind, metric.says_power, not (name or parts))


def has_arithmetic(text: str) -> bool:
    """It may change a metric's unit."""
    return _ARITHMETIC.search(re.sub(r"\{[^{}]*\}", "{}", text)) is not None


def is_total(name: str) -> bool:
    """Like `Total IT load`, and unlike a host's name such as `sum-01`."""
    pattern = _PART_IN_NAME[""]
    return bool(pattern.search(name) if " " in name else pattern.fullmatch(name))


def is_gpu_device(name: str) -> bool:
    """dcgm-exporter's label `device` holds such names."""
    return re.fullmatch(r"nvidia[0-9]+", name) is not None


def part_of(kind: str, value: str) -> tuple[str, str]:
    if re.fullmatch(rf"(?i){_TOTAL_WORDS}|all|system|3[ -]?ph(?:ase)?|abc|l123", value):
        return kind, TOTAL
    if kind == "phase" and (match := re.fullmatch(r"(?:PHASE|PH|LINE)?[ _-]?L?(\w)(?:-?N)?", value.upper())):
        return kind, f"L{match[1]}" if match[1] in "123" else match[1] if match[1] in _LINE_OF else value
    if kind == "phase" and (match := re.fullmatch(f"(?i)(?:phase )?({_COLOUR})(?: phase)?", value)):
        return kind, match[1][0].upper()
    return kind, value


def with_lines(parts: Parts, phases: Collection[str]) -> Parts:
    """With L1 to L3 for letters. Among a source's `phases`, B is the second after A, but the third after R and Y."""
    lines = _LINE_OF | _LINE_OF_COLOUR if "R" in phases or "Y" in phases else _LINE_OF
    return tuple((kind, lines.get(value, value) if kind == "phase" else value) for kind, value in parts)


def split_parts(names: Iterable[str], known: Collection[str]) -> dict[str, tuple[str, Parts]]:
    """By name, its source and the part of it: `rpp1 L1` is a phase of rpp1. Names in `known` stay whole."""
    whole = set(map(_match_key, known))
    split = {name: (name, ()) if _match_key(name) in whole else _split_name(name) for name in names}
    values: dict[tuple[str, str], set[str]] = defaultdict(set)  # by source and kind of part
    for source, parts in split.values():
        for kind, value in parts:
            values[source, kind].add(value)

    def is_doubtful(name: str, source: str, kind: str) -> bool:
        seen = values[source, kind]
        if kind == "letter":  # With a fourth, or after a mere word as in `Rack A`, they are rather names.
            return seen not in map(set, _PHASE_LETTERS) or bool(source and not source[-1].isdigit())
        if kind == "gpu":  # gpu01 and gpu7 are nodes, while GPUs count from 0.
            return "0" not in seen and not re.search(r"(?i)gpu[ #]", name)
        return kind == "phase" and bool(source) and len(seen) < len(LINES)

    for name, (source, parts) in split.items():
        if any(is_doubtful(name, source, kind) for kind, _ in parts):
            split[name] = _without_power_words(name) or name, ()
        else:
            split[name] = source, tuple(part_of("phase", v) if kind == "letter" else (kind, v) for kind, v in parts)
    return split


def _split_name(name: str) -> tuple[str, Parts]:
    parts, name = [], re.sub("(?<=[相总])(?=(?:有功)?功率)", " ", name)  # Chinese puts no space before "power".
    for kind, pattern in _PART_IN_NAME.items():
        if match := pattern.search(name):
            parts.append(part_of(kind, match[match.lastindex or 0]) if kind else (kind, TOTAL))
            name = f"{name[: match.start()]} {name[match.end() :]}"
    source = _without_power_words(name)
    if not parts and (match := re.fullmatch(rf"(?:(.*)[ _-])?(?:([A-Za-z]|AB|BC|CA)|P([123])|({_COLOUR}))", source)):
        letter = "ABC"[int(match[3]) - 1] if match[3] else match[2] or match[4][0]
        source, parts = _without_power_words(match[1] or ""), [("letter", letter.upper())]
    if not parts:
        return source or name, ()
    return "" if _words(source) <= _GENERIC_WORDS | _STATISTICS else source, tuple(parts)


def _without_power_words(name: str) -> str:
    """`rack1 active power` is rack1."""
    pieces = re.split(r"([\s_.:/()\[\],-]+)", name)
    while pieces and pieces[-1].casefold() in {"", *_POWER_WORDS, *_QUALIFIERS, *_STATISTICS}:
        del pieces[-2:]
    stripped = "".join(pieces).strip(" _.:/,-")
    return name.strip() if name.rstrip().endswith(")") and stripped.count("(") > stripped.count(")") else stripped


def matched(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """By each name that means one of `known`, that one. Exporters add a domain or a port, and sheets add spaces."""
    exact, by_key = set(known), {_match_key(name): name for name in known}
    found = {}
    for name in names:
        keys = _match_key(name), _match_key(re.split("[.:]", name)[0])
        if meant := name if name in exact else by_key.get(keys[0]) or by_key.get(keys[1]):
            found[name] = meant
    return found


def check_spelled_once(source: str, meant: dict[str, str]) -> None:
    """Refuses names, as `matched` gives them, that mean the same as another, since it would count twice."""
    counts = Counter(meant.values())
    if twice := [name for name, known in meant.items() if counts[known] > 1]:
        raise SlurmPowerError(f"{source} has one node or device under several names: {listed(twice)}; keep to one")


def _match_key(name: str) -> str:
    return re.sub(r"[\s/]+", "-", name.casefold())


def listed(names: Iterable[str]) -> str:
    return printable(hostlist.fold(filter(None, names)), 200) or "one with no name"


def device_named(tree: PowerTree, name: str) -> str:
    if found := matched([name], tree.devices):
        return found[name]
    close = difflib.get_close_matches(name, tree.devices, 1)
    step = f"did you mean {close[0]}?" if close else f"it has {listed(tree.devices)}"
    raise SlurmPowerError(f"the config has no device {quoted(name)}; {step if tree.devices else 'add a [[device]]'}")


MAX_UNKNOWN_COLUMNS = 40
_MAX_GPUS = 128  # of one node
# For a load's shape alone, apparent power will do, and it does not matter whether mw is milli or mega.
_SHAPE_UNITS = {"va": "W", "kva": "kW", "mw": "MW"}
_COLUMNS = ColumnMap(
    {
        "time": "t, ts, timestamp, date time, time utc, timestamp utc, utc time, local time, time local, epoch, "
        "epoch time, unix time, seconds, elapsed, sample time, read at, time of day, zeit, uhrzeit, zeitstempel, "
        "local time stamp, heure, horodatage, hora, время, 时间, 時間, 時刻, 日時",
        "date": "day, datum, fecha, дата, 日期, 日付",
        "start": "start time, interval start, interval end, end time",
        "watts": "power, w, kw, power draw, value, total",  # These only help to find the row of headings.
        "unit": "units, uom",
        "metric": "metric name, measurement, field, sensor, sensor name, parameter, quantity, variable",
        "index": "idx",
        **NAME_SPELLINGS,
        **PART_SPELLINGS,
    },
    required=["time"],
    measured=["time"],
    units={*W_PER_UNIT, "mw", *OTHER_UNITS, *S_PER_UNIT} - {"m", "d", "day"},
)
_GPU_MODEL = re.compile(r"(?i)(?:nvidia|tesla|geforce|quadro|rtx|amd|instinct)\b")
_MULTIPLIER = r"(?:meter)?multiplier|scal(?:e|ing)(?:factor)?"
_COUNTER = r"(?:unnamed[0-9]*|id|row|index)?"


class SeriesColumns:
    """A long file names its series in cells, a wide one in its headings, and some files do both."""

    def __init__(self, source: Source, known: Collection[str], *, is_shape_only: bool) -> None:
        """`known` has the config's names, which are never mistaken for anything else."""
        self.table = table = find_table(source, _COLUMNS)
        table.columns = list(map(_without_false_role, table.columns))
        time, date = table.column("time"), table.column("date")
        if not (time := time or date or table.first("start")):
            raise table.lacks("time")
        self.time, self.date = time, None if date is time else date
        self._first_rows = next(table.upcoming(), None)
        self._is_nvidia_smi = any(column.heading.startswith("power.draw") for column in table.columns)
        self.unit = table.column("unit") or self._unheaded_units()
        self.metrics = [column for column in table.columns if column.name == "metric"]
        self.parts = {column: kind for column in table.columns if (kind := self._part_kind(column))}
        names = (column for name in NAME_SPELLINGS for column in table.columns if column.name == name)
        self.name = next(filter(self._holds_names, names), None)
        if self.name and self.name.heading.lower().startswith("rack"):  # Its PDUs add up.
            pdus = (c for c in table.columns if c.name == "device" and c.heading.lower().startswith("pdu"))
            self.parts |= dict.fromkeys(pdus, "pdu")
        if self.name and self.name.name == "device":  # So do a panel's circuits.
            self.parts |= {c: "bank" for c in table.columns if re.fullmatch("(?:branch|circuit)+(?:id)?", c.name)}
        # The columns whose cells say which series a row belongs to.
        self.labelling = list(filter(None, (self.name, self.unit, *self.metrics, *self.parts)))
        taken = {self.time, self.date, *self.labelling}
        rest = [column for column in table.columns if column not in taken]
        self.zone = next((column for column in rest if holds_zones(column, self._cells(column))), None)
        # dcgm-exporter repeats a GPU's power for each of its MIG instances.
        migs = [c for c in rest if c.name in ("gpuiid", "gpuiprofile") and "gpu" in self.parts.values()]
        qualities = [column for column in rest if holds_quality(column) and not matched([column.heading], known)]
        rest = [column for column in rest if column not in (self.zone, *migs, *qualities)]
        labels = {column: _heading_label(column, is_shape_only) for column in rest}
        in_config = matched((column.heading for column in rest), known)
        labels |= {c: Label(c.heading) for c in rest if c.heading in in_config and labels[c].kind != "named"}
        self.notes: list[str] = []
        self.watts = self._choose_watts({c: label for c, label in labels.items() if self._holds_numbers(c)}, known)
        table.measured = [self.time, *self.watts]
        unused = [column for column in rest if column not in self.watts]
        for column in unused:
            if re.fullmatch(_MULTIPLIER, column.name) and any(map(is_quantity, {*self._cells(column)} - {"1", "1.0"})):
                raise table.error(f"{quoted(column.heading)} may scale the readings; apply it, and remove the column")
        # Nothing says what these mean, so the reader checks that they do not tell sources apart.
        self.unknown = {
            column: self._holds_numbers(column)
            for column in unused
            if labels[column].kind != "other" and not labels[column].says_power and not self._numbers_rows(column)
        }
        if len(self.unknown) > MAX_UNKNOWN_COLUMNS:
            raise table.error(f"there are over {MAX_UNKNOWN_COLUMNS} columns of unknown meaning; remove them")
        checks = [Quality(table, column, self.watts) for column in qualities]
        self.qualities = [check for check in checks if check.covers.any()]
        unused += [check.column for check in checks if not check.covers.any()]
        if ignored := ", ".join(column.heading for column in unused if column.heading):
            self.notes.append(f"These columns are ignored: {printable(ignored, 300)}.")

    def _cells(self, column: Column) -> list[str]:
        """Its filled cells near the top."""
        texts = self._first_rows.texts(column)[:2000] if self._first_rows else []
        return [text for text in texts if text.lower() not in NO_VALUE]

    def _unheaded_units(self) -> Column | None:
        """Where no heading gives the power's unit, a column whose cells are units does, whatever its own heading."""
        if any(watts_per(column.unit) for column in self.table.columns):
            return None
        for column in self.table.columns:
            cells = set() if column.is_known else set(self._cells(column))
            if any(map(watts_per, cells)) and all(watts_per(cell) or is_other_unit(cell) for cell in cells):
                return column
        return None

    def _likeliest(self, labels: dict[Column, Label], known: Collection[str]) -> dict[Column, Label]:
        """Beside `L1 (kW)`, neither `THD` nor `L1 max (kW)` is a further load."""
        if self._is_nvidia_smi:
            return {column: label for column, label in labels.items() if column.heading.startswith("power.draw")}
        split = split_parts((label.name for label in labels.values()), known)
        shapes = {name: (source, tuple(kind for kind, _ in parts)) for name, (source, parts) in split.items()}
        powers = {shapes[label.name] for label in labels.values() if label.says_power and label.kind != "other"}
        if {source for source, _ in powers} == {""}:  # The file is one meter's. L2 is like L1 (kW), though.
            kept = {*matched(split, known), *(name for name in split if name and shapes[name] in powers)}
            labels = {
                column: label
                for column, label in labels.items()
                if label.says_power or label.is_placeholder or label.name in kept or self.has_watts_in_cells(column)
            }
        words = {column: frozenset(_words(label.name)) for column, label in labels.items() if label.kind == "named"}
        plain = {own - _GENERIC_WORDS for own in words.values() if not own & _STATISTICS}
        twins = {c for c, own in words.items() if own & _STATISTICS and own - _STATISTICS - _GENERIC_WORDS in plain}
        return {column: label for column, label in labels.items() if column not in twins}

    def has_watts_in_cells(self, column: Column) -> bool:
        return any(watts_per(cell.lstrip("0123456789., ")) for cell in self._cells(column)[:1])

    def _holds_numbers(self, column: Column) -> bool:
        if column.name in NAME_SPELLINGS or re.fullmatch(_COUNTER, column.name):
            return bool(column.heading) and not column.name  # A heading may be all signs.
        cells = self._cells(column)[:20]
        return not cells or any(map(is_quantity, cells)) or parse_label(column.heading).says_power

    def _numbers_rows(self, column: Column) -> bool:
        if not re.fullmatch(_COUNTER, column.name):
            return False
        cells = self._cells(column)
        return len(set(cells)) == len(cells) and all(map(str.isdigit, cells))

    def _holds_names(self, column: Column) -> bool:
        """nvidia-smi's `name` is the GPU's model."""
        is_model = self._is_nvidia_smi or any(map(_GPU_MODEL.match, self._cells(column)[:1]))
        return column not in self.parts and not (column.name == "name" and is_model)

    def _part_kind(self, column: Column) -> str | None:
        if column.name not in (*PART_SPELLINGS, "index", "device", "serial"):
            return None
        cells = self._cells(column)
        if column.name == "device":
            return "gpu" if cells and all(map(is_gpu_device, cells)) else None
        if column.name in ("index", "serial"):  # An index may as well number the rows.
            repeats = column.name == "index" and 0 < len(set(cells)) <= min(_MAX_GPUS, len(cells) / 2)
            return "gpu" if self._is_nvidia_smi or repeats else None
        numbers = (float(cell) for cell in cells if re.fullmatch(r"[0-9]+(?:\.[0-9]*)?", cell))
        if column.name in ("gpu", "psu") and max(numbers, default=0) > _MAX_GPUS:  # as in `time,cpu,gpu`, in watts
            return None
        return column.name

    def _choose_watts(self, labels: dict[Column, Label], known: Collection[str]) -> dict[Column, Label]:
        labels = self._likeliest(labels, known)

        def of_kind(kind: str) -> dict[Column, Label]:
            return {column: label for column, label in labels.items() if label.kind == kind}

        named, generic = of_kind("named"), of_kind("generic")
        split = split_parts((label.name for label in named.values()), known)
        parts = {c: label for c, label in named.items() if split[label.name][1] and not split[label.name][0]}
        generic = _saying_power(generic) or generic
        if not generic and not named:
            generic = of_kind("statistic")
            if self._is_nvidia_smi:  # Its average is over one second, so either that or its instant will do.
                generic = dict(list(generic.items())[:1])
        # Spreadsheets and pandas number a repeated heading, as in `Power2` and `Power.1`.
        stems = {heading_key(column.heading) for column in generic}
        rivals = [*generic, *(c for c in named if c not in parts and _unnumbered(c.heading) in stems)]
        if len(rivals) > 1:
            first, second = (quoted(column.heading) for column in rivals[:2])
            raise self.table.error(f"{first} and {second} both head the column watts; remove or rename one")
        if generic:  # It is the whole, beside which only phases are of use.
            chosen = generic | {c: label for c, label in parts.items() if split[label.name][1][0][0] == "phase"}
        elif self.name or self.metrics:
            chosen = parts or _saying_power(named) or named
            if len(chosen) > 1 and not parts:
                raise self.table.lacks("watts")
            if not parts and not self.metrics and not _saying_power(chosen):
                self.notes += [f"{quoted(column.heading)} is taken to be the power." for column in chosen]
        else:
            chosen = (_saying_power(named) if self.parts else None) or named
        self._check_watts(chosen, of_kind("other"))
        if len(chosen) == 1 and any(value == TOTAL for label in parts.values() for _, value in split[label.name][1]):
            return {column: label._replace(name="") for column, label in chosen.items()}
        return dict(sorted(chosen.items(), key=lambda item: item[0].position))

    def _check_watts(self, chosen: dict[Column, Label], others: dict[Column, Label]) -> None:
        """With nothing chosen, a column such as `Power (kVA)` is the likely cause."""
        suspects = chosen or {c: label for c, label in others.items() if parse_label(label.name).says_power}
        for column, label in suspects.items():
            if label.unit and not watts_per(label.unit):
                why = f"{quoted(label.unit)} in {quoted(column.heading)} is not a unit of real power; use W, kW or MW"
                raise self.table.error(why)
        if not chosen:
            raise self.table.lacks("watts")
        factors = {watts_per(label.unit) for label in chosen.values() if label.unit}
        if factors and 1 not in factors and not self.unit:
            for column, label in chosen.items():
                if not label.unit and self._cells(column) and not self.has_watts_in_cells(column):
                    why = f"{quoted(column.heading)} has no unit, unlike other columns; give it one, or remove it"
                    raise self.table.error(why)
        for heading, count in Counter(column.heading for column in chosen).items():
            if count > 1:
                raise self.table.error(f"two columns are headed {quoted(heading)}; remove or rename one")


def _without_false_role(column: Column) -> Column:
    """`Rack (kW)` holds watts and not names, and Prometheus's `__name__` is a metric's."""
    if column.heading == "__name__":
        return replace(column, name="metric")
    is_measure = watts_per(column.unit) or column.unit.lower() in OTHER_UNITS
    return replace(column, name="watts") if column.is_known and is_measure else column


def shape_unit(unit: str) -> str:
    return unit if watts_per(unit) else _SHAPE_UNITS.get(unit.lower(), unit)


def _heading_label(column: Column, is_shape_only: bool) -> Label:
    if is_shape_only and (unit := shape_unit(column.unit)) != column.unit:
        return parse_label(unit.join(column.heading.rsplit(column.unit, 1)))
    # `L1 A` and `I L1` are that phase's amps.
    if re.fullmatch(r"(?i)L[123][ _][aiu]|[iuv][ _]?L[123]", column.heading):
        return Label(column.heading, kind="other")
    return parse_label(column.heading)


def _unnumbered(heading: str) -> str:
    return re.sub("[0-9]+", "", heading_key(heading))


def _saying_power(labels: dict[Column, Label]) -> dict[Column, Label]:
    return {column: label for column, label in labels.items() if label.says_power}
