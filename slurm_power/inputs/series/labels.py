"""What a heading or a cell of a power series names, and how such names match the config's. No I/O."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from slurm_power.config.power import LINES
from slurm_power.config.tree import PowerTree
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.table import ColumnMap, heading_key, split_unit
from slurm_power.inputs.values import W_PER_UNIT, watts_per
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted

TOTAL = "total"
# The headings, and Prometheus's labels, that name a source of readings. The most specific comes first.
NAME_SPELLINGS = {
    "node": "node name, node id, host, host name, server, kubernetes node, machine",
    "device": "device name, device id, panel, panel name, rack, rack name, rack id, pdu, pdu name, pdu id",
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
    "feed": "feed id, side, inlet",
    "phase": "phase id, phase name, line",
}
OTHER_UNITS = {"va", "kva", "var", "kvar", "wh", "kwh", "mwh", "kvah", "j", "joules", "amp", "amps", "amperes", "v"}
OTHER_UNITS |= {"volts", "hz", "mhz", "%", "percent", "rpm", "°c", "°f", "celsius", "degc", "mib", "bytes", "hp"}
_OTHER_UNITS_IN_BRACKETS = {"a", "ma", "c", "f", "btu/h", "btu/hr", "s", "ms"}
_POWER_WORDS = {"power", "pwr", "watts", "watt", "draw", "load", "demand", "reference", "leistung", "功率", "有功功率"}
_QUALIFIERS = {"active", "real", "true", "input", "ac", "current"}
_QUALIFIERS |= {"consumed", "consumption", "usage", "value", "reading"}
_GENERIC_WORDS = {*_POWER_WORDS, *_QUALIFIERS, "p", "node", "psu", "meter", "system", "dcgm", "fi", "dev"}
_STATISTICS = {"average", "avg", "mean", "min", "max", "minimum", "maximum", "peak", "instant"}
_NOT_A_DRAW = re.compile(r"limit|cap|capacity|budget|rating|threshold|apparent|reactive|factor|energy|violation")
_OTHER_MEASURE = re.compile(
    r"temp[0-9]*|temperature|volt.*|current|freq.*|humid.*|fans?[0-9]*|util.*|clocks?|memory|pf|pstate|status|state"
    r"|notes?|comments?|remarks?|[iuv](?:[abc]|l[123])"
)
_INNER_UNIT = re.compile(r"(?<![^\W_])(?:MW|(?i:kw|kwh|kva|kvar|kilowatts|milliwatts|amps))(?![^\W_])")
_QUERY = re.compile(r"(?:sum|avg|max|min|[a-z]*rate|topk|scalar|[a-z]+_over_time)\s*(?:by|without)?\s*\(.*", re.DOTALL)
_PART_IN_NAME = {
    kind: re.compile(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", re.IGNORECASE)
    for kind, pattern in {
        "": "(?:3[ -]?phase )?(total|tot|sum|overall|gesamt|summe|总|合计|合計)",
        "phase": "(?:phase[ _-]?)?L([123])(?:-?N)?|(?:phase|ph|line)[ _-]?([abc123])|"
        "([abc])[ _-]?(?:phase|相)|P([abc])",
        "gpu": "gpu[ _#]*([0-9]{1,2})",
        "psu": "(?:psu|ps|power supply|supply)[ _#-]*([0-9]{1,2}|[ab])",
        "outlet": "outlet[ _#-]*([a-z]{0,2}[0-9]{1,3})",
        "feed": "(?:feed|side|inlet)[ _#-]*([0-9]|[a-d])|([a-d])[ _-](?:feed|side)",
    }.items()
}
_LINE_OF = dict(zip("123ABCXYZRST", LINES * 4, strict=True))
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
    if not (watts_per(unit) or is_other_unit(unit) or unit.lower() == "mw") and not _words(stem) <= _GENERIC_WORDS:
        stem, unit = text, ""  # as in `Rack 1 (north)`
    if "{" in stem or _QUERY.fullmatch(stem):
        return _parse_query(stem, unit)
    if not unit and (inner := _INNER_UNIT.search(stem)):  # as in `kW L1`
        stem, unit = f"{stem[: inner.start()]} {stem[inner.end() :]}".strip(" _"), inner[0]
    words = _words(stem) if stem != unit else set()
    says_power = bool(watts_per(unit) or words & _POWER_WORDS)
    is_other = is_other_unit(unit) or any(map(_NOT_A_DRAW.fullmatch, words))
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
    if not unit and not re.search(r"[*/]", text.rpartition("}")[2]):  # Arithmetic may change the metric's unit.
        unit = metric.unit
    kind: Literal["named", "other"] = "other" if metric.kind == "other" else "named"
    return Label(name if name or parts else text, parts, unit, kind, metric.says_power, not (name or parts))


def is_gpu_device(name: str) -> bool:
    """dcgm-exporter's label `device` holds such names."""
    return re.fullmatch(r"nvidia[0-9]+", name) is not None


def part_of(kind: str, value: str) -> tuple[str, str]:
    if re.fullmatch(r"(?i)totals?|sum|all|overall|system|3[ -]?ph(?:ase)?|abc|l123", value):
        return kind, TOTAL
    if kind == "phase" and (match := re.fullmatch(r"(?:PHASE|PH|LINE)?[ _-]?L?(\w)(?:-?N)?", value.upper())):
        return kind, _LINE_OF.get(match[1], value)
    return kind, value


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
            return seen != set("ABC") or bool(source and not source[-1].isdigit())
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
    if not parts and (match := re.fullmatch(r"(?:(.*)[ _-])?(?:([A-Za-z])|P([123]))", source)):
        source, parts = match[1] or "", [("letter", match[2].upper() if match[2] else "ABC"[int(match[3]) - 1])]
    if not parts:
        return source or name, ()
    return "" if _words(source) <= _GENERIC_WORDS else source, tuple(parts)


def _without_power_words(name: str) -> str:
    """`rack1 active power` is rack1."""
    pieces = re.split(r"([\s_.:/()\[\],-]+)", name)
    while pieces and pieces[-1].casefold() in {"", *_POWER_WORDS, *_QUALIFIERS}:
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
