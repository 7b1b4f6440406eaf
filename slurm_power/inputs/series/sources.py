"""Sorts a file's samples into series that can be added up, and refuses samples of several sources in one series."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slurm_power.inputs.series.labels import (
    TOTAL,
    Label,
    Parts,
    SeriesColumns,
    is_total,
    listed,
    matched,
    split_parts,
    with_lines,
)
from slurm_power.inputs.series.series import Array, Series
from slurm_power.text import printable, quoted

CLASHES = "share a time with a different reading, and are averaged"
ZEROS = "are zero or less, and count as gaps"
_SPIKE = 5  # times the 99th percentile
_SPIKE_S = 120  # from the reading before to the one after
_SENTINELS_W = (2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)  # what sensors answer when they have no reading
_BURST_GAP_S = 0.5
_SLOW_BURST_GAP_S = 5
_MAX_IN_TURN = 16  # sources. One node's real log may well pause after every 27 readings.
_SUM_TOLERANCE = 0.02
_COMPONENT = re.compile(r"(?i)(?:cpu|gpu|mem|memory|dram|fan|disk)s?")
_RENAME_STEP = (
    "head it gpu, psu, outlet, feed or phase if its sources add up, or node if each stands alone, or else remove it"
)
_LABEL_STEP = "add a column headed node, or one headed gpu, psu, outlet, feed or phase (with nvidia-smi, query index)"


class Key(NamedTuple):
    """All that a sample's row and column say about its source."""

    name: str  # from the column of names
    parts: Parts  # from the columns of parts
    label: Label  # from the metric's cell, or else from the heading
    typed: str  # that cell or heading
    w_per_unit: float  # NaN if it is no power


class SourceId(NamedTuple):
    name: str
    parts: Parts

    @property
    def part(self) -> str:
        return "/".join(value for _, value in self.parts if value not in ("", TOTAL))

    @property
    def shown(self) -> str:
        return printable(f"{self.name} {self.part}".strip(), 100) or "the file's one series"

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(kind for kind, value in self.parts if value)


class Samples(NamedTuple):
    keys: Array  # positions in the list of keys
    times_s: Array
    watts: Array
    unknown: Array  # for each column of unknown meaning, a hash of the row's cell

    def only(self, rows: Array) -> "Samples":
        if rows.dtype == bool and rows.all():
            return self
        return Samples(*(values[rows] for values in self))


def identify(keys: Sequence[Key], columns: SeriesColumns, known: Collection[str]) -> list[SourceId | None]:
    """Each key's source, or None if it is no power."""
    powers = [key for key in keys if not np.isnan(key.w_per_unit)]
    if columns.metrics and any(key.label.says_power and (columns.name or not key.label.name) for key in powers):
        powers = [key for key in powers if key.label.says_power]
    if columns.metrics:  # A row such as `Peak demand` is no total of the phases beside it.
        read = {key.name for key in powers if key.label.says_power and key.label.kind != "statistic"}
        powers = [key for key in powers if key.label.kind != "statistic" or key.name not in read]
    # A node's name is never taken apart: dgx-l1 is no phase.
    splits_names = columns.name is not None and columns.name.name != "node"
    names = {key.label.name for key in powers if not key.label.is_placeholder or "(" not in key.label.name}
    if columns.name and columns.name.name == "device":  # Under such a heading, A, B and C are devices.
        known = {*known, *(key.name for key in powers if re.fullmatch(r"(?:.*[0-9][ _-])?[A-Za-z]|P[123]", key.name))}
    split = split_parts(names | {key.name for key in powers if splits_names or is_total(key.name)}, known)
    found = {}
    is_alone = len({key.label.name for key in powers}) == 1
    for key in powers:
        name, parts = split.get(key.label.name, (key.label.name, ()))
        if key.label.is_placeholder and not parts:
            name = "" if is_alone else key.label.name
        if columns.name:
            name, own_parts = split[key.name] if splits_names or is_total(key.name) else (key.name, ())
            parts += own_parts
            if name.casefold() in (TOTAL, "all"):  # a row that adds up the nodes
                name, parts = "", (*parts, ("", TOTAL))
        found[key] = SourceId(name, key.parts + key.label.parts + parts)
    found = _with_lines(found)
    # The config has a device for each feed of a rack.
    sides = {own: f"{own.name}-{dict(own.parts)['feed']}".lstrip("-") for own in found.values() if "feed" in own.kinds}
    in_config = matched(set(sides.values()), known) if sides else {}
    for key, own in found.items():
        if side := in_config.get(sides.get(own, "")):
            found[key] = SourceId(side, tuple(part for part in own.parts if part[0] != "feed"))
    return list(map(found.get, keys))


def _with_lines(found: dict[Key, SourceId]) -> dict[Key, SourceId]:
    phases: dict[str, set[str]] = defaultdict(set)
    for own in found.values():
        phases[own.name].update(value for kind, value in own.parts if kind == "phase")
    return {key: SourceId(own.name, with_lines(own.parts, phases[own.name])) for key, own in found.items()}


def check_legends(
    keys: Sequence[Key], sources: Sequence[SourceId | None], columns: SeriesColumns, known: Collection[str]
) -> None:
    """Refuses headings, or metrics' cells, that would pass for a device's watts but may mean something else."""
    legends = {key: own for key, own in zip(keys, sources, strict=True) if own and "{" not in key.typed}
    in_config = matched({own.name for own in legends.values()}, known)
    numbers = {own.name for own in legends.values() if re.fullmatch("#?[0-9]{1,2}", own.name)} - set(in_config)
    if len(numbers) > 1 and not columns.name:
        why = f"the series {listed(sorted(numbers))} may be parts that add up, or may each stand alone"
        raise columns.table.error(f"{why}; name them like GPU 0 or Outlet 1 if they add up, or else like node0")
    typed = {key.typed.casefold() for key in legends}
    for key, own in legends.items():
        ends_in_a = re.fullmatch(r"(?i).*(?:[0-9]|load|draw|power|demand|input|output|total)[ _]a", key.typed)
        is_settled = key.label.unit or (own.name in in_config and not columns.name) or "feed" in own.kinds
        if ends_in_a and not is_settled and f"{key.typed[:-1].casefold()}b" not in typed:
            why = f"the A in {quoted(key.typed)} may be amps, or a feed or phase"
            raise columns.table.error(f"{why}; put (W) or (kW) after it if it is a power, or else give the power")


class SeriesBuilder:
    def __init__(
        self, columns: SeriesColumns, keys: Sequence[Key], dropped: Counter[str], *, is_shape_only: bool
    ) -> None:
        """`dropped` gets the samples that are left out or merged, by reason."""
        self._columns, self._keys, self._dropped, self._is_shape_only = columns, keys, dropped, is_shape_only
        self._unread_parts: list[SourceId] = []
        firsts: dict[Key, int] = {}  # The MIG instances of a GPU have equal keys.
        self._first_equal = np.array([firsts.setdefault(key, at) for at, key in enumerate(keys)], np.uint32)
        self._error = columns.table.source.error

    def series(self, source: SourceId, samples: Samples) -> Series | None:
        """`samples` are in the file's order."""
        if not len(samples.watts) and source.part and TOTAL not in dict(source.parts).values():
            self._unread_parts.append(source)
        # A sensor that has failed answers 0. But an outlet that is off, or a supply on standby, does draw nothing.
        if not self._is_shape_only and not source.kinds & {"psu", "outlet", "bank", "feed"}:
            self._dropped[ZEROS] += int((samples.watts == 0).sum())
            samples = samples.only(samples.watts > 0)
        if not len(samples.watts):
            return None
        if (goes_back := np.diff(samples.times_s) < 0).any():
            order = np.argsort(samples.times_s, kind="stable")
            samples = samples.only(order)
            # The stretches of the file in which time rises: a few if logs were joined, and very many if it is shuffled.
            pieces = np.append(0, np.cumsum(goes_back))[order]
            has_few = pieces.max() < len(pieces) / 10
            if has_few and np.diff(samples.times_s).all() and _tells_apart(pieces, samples.times_s, is_number=False):
                raise self._error(f"covers the same period several times for {source.shown}; {_LABEL_STEP}")
        self._check_one_source(source, samples)
        times_s, watts = samples.times_s, samples.watts
        if (is_spike := _spikes(times_s, watts, may_jump=bool(source.part) or self._is_shape_only)).any():
            self._dropped[f"are over {_SPIKE} times the usual peak, and count as gaps"] += int(is_spike.sum())
            times_s, watts = times_s[~is_spike], watts[~is_spike]
        if (is_repeat := np.diff(times_s) == 0).any():
            clashes = int((is_repeat & (np.diff(watts) != 0)).sum())
            self._dropped.update({CLASHES: clashes, "are repeats": int(is_repeat.sum()) - clashes})
            starts = np.flatnonzero(np.append(True, ~is_repeat))
            times_s, watts = times_s[starts], np.add.reduceat(watts, starts) / np.diff(starts, append=len(watts))
        return Series(source.name, source.part, times_s, watts)

    def _check_one_source(self, source: SourceId, samples: Samples) -> None:
        if _tells_apart(keys := self._first_equal[samples.keys], samples.times_s, is_number=False):
            first, second = (quoted(self._keys[key].typed) for key in np.unique(keys)[:2])
            raise self._error(f"gives {source.shown} two powers at once, {first} and {second}; keep only one of them")
        for (column, is_number), hashes in zip(self._columns.unknown.items(), samples.unknown.T, strict=True):
            if _tells_apart(hashes, samples.times_s, is_number=is_number):
                heading = quoted(column.heading) if column.heading else column.position + 1
                why = f"the column {heading} tells apart rows that have the same name and time; {_RENAME_STEP}"
                raise self._columns.table.error(why)
        size = _burst_size(samples.times_s, _BURST_GAP_S, pause=8, least=2, most=128)
        may_be_several = not source.part and len(self._columns.watts) == 1
        if may_be_several and not size:
            pause = 5 if source.name else 2.5
            size = _burst_size(samples.times_s, _SLOW_BURST_GAP_S, pause=pause, least=4, most=_MAX_IN_TURN)
        if size:
            why = f"has {size} rows at almost the same time for {source.shown}, again and again"
            raise self._error(f"{why}, and nothing tells them apart; {_LABEL_STEP}")
        is_unlabelled = not source.name or re.search(r"(?i)power\.draw|dcgm", self._keys[keys[0]].typed)
        is_in_turn = may_be_several and is_unlabelled and np.diff(samples.times_s).all()
        if is_in_turn and (size := _round_size(samples.watts)):
            levels = ", ".join(f"{watts:.0f}" for watts in samples.watts[:size])
            why = f"goes round {size} levels ({levels} W) for {source.shown}, as if {size} sources wrote in turn"
            raise self._error(f"{why}; {_LABEL_STEP}, even if there is only one")

    def _with_plain_total(
        self, found: dict[SourceId, Series], known: Collection[str], *, wants_total: bool
    ) -> dict[SourceId, Series]:
        """`Total IT load` is the file's total if the others add up to it, while `rack1 total` is like `rack2`."""
        counts, in_config = Counter(own.name for own in found), matched({own.name for own in found}, known)
        totalled = {own.name for own in found if ("", TOTAL) in own.parts}
        plain = {re.sub("[0-9]+", "", name) for name in counts if name not in totalled}
        lone = [own for own in found if own.name in totalled and counts[own.name] == 1 and own.name not in in_config]
        if not (lone := [own for own in lone if own.name and re.sub("[0-9]+", "", own.name) not in plain]):
            return found
        by_name: dict[str, list[SourceId]] = defaultdict(list)
        for own in found:
            by_name[own.name].append(own)
        means_w = {own: found[own].watts.mean() for group in by_name.values() for own in _without_included(group)}
        total = max(lone, key=means_w.__getitem__)
        others_w = sum(means_w.values()) - means_w[total]
        is_alike = sum(re.sub("[0-9]+", "", name) == re.sub("[0-9]+", "", total.name) for name in counts) > 1
        if len(means_w) > 2 and not is_alike and abs(others_w - means_w[total]) <= _SUM_TOLERANCE * others_w:
            found = {SourceId("", total.parts) if own == total else own: series for own, series in found.items()}
            found[SourceId("", total.parts)] = replace(found[SourceId("", total.parts)], name="")
        elif plain and (wants_total or not in_config):  # Otherwise the config picks what counts.
            why = f"has a total of {quoted(total.name)}, which may or may not include its other series"
            raise self._error(f"{why}; name it just Total if it does, or else leave that word out of its name")
        return found

    def add_up(
        self, found: dict[SourceId, Series], known: Collection[str], *, wants_total: bool
    ) -> tuple[list[Series], list[Series], list[str]]:
        """The series that add up, those that a total among them includes, and notes."""
        notes = []
        found = self._with_plain_total(found, known, wants_total=wants_total)
        site_totals = [own for own in found if not own.name and not own.part]
        if site_totals and any(own.name for own in found):
            wants_total |= all(_COMPONENT.fullmatch(own.name) for own in found if own.name)  # They are not all of it.
            found = {own: series for own, series in found.items() if (own in site_totals) == wants_total}
            notes.append("Only the total is used." if wants_total else "The total is left out, and its parts are used.")
        by_name: dict[str, list[SourceId]] = defaultdict(list)
        for own in found:
            by_name[own.name].append(own)
        counted: dict[SourceId, Series] = {}
        for sources in by_name.values():
            addends = {own: found[own] for own in _without_included(sources)}
            self._check_addends(addends)
            counted |= addends
        summed = {(own.name, own.kinds) for own in counted if own.part}
        for own in self._unread_parts:
            if (own.name, own.kinds) in summed and own in _without_included([own, *by_name[own.name]]):
                kind = " and ".join(sorted(own.kinds))
                shown = printable(f"{own.name} {kind} {own.part}".strip(), 100) if own.part.isdigit() else own.shown
                why = f"has no reading of {shown}, so the rest would pass for the whole"
                raise self._error(f"{why}; fill it in, or write 0 or remove it if that {kind} is not in use")
        if parts := [own for own in counted if own.part]:
            kinds = " and ".join(sorted({kind for own in parts for kind in own.kinds if kind}))
            notes.append(f"The readings of each {kinds} are added up: {listed(own.part for own in parts)}.")
        if any("gpu" in own.kinds for own in parts):
            notes.append("They are those of GPUs alone, so the rest of each node's draw is not in them.")
        if included := [series for own, series in found.items() if own not in counted]:
            notes.append(f"A total is used in place of its parts, {listed(series.part for series in included)}.")
        return list(counted.values()), included, notes

    def _check_addends(self, addends: dict[SourceId, Series]) -> None:
        first, *others = addends
        # Beside outlets 1 to 24, a part with no number, such as Inlet or Avg, is hardly one more outlet.
        numbered = [own for own in addends if re.search("[0-9]", own.part)]
        are_numbers = len(numbered) > 1 and all(re.match(r"L?[0-9]+(?:/|$)", own.part) for own in numbered)
        for other in others:
            is_odd = are_numbers and (other in numbered) != (first in numbered)
            if other.kinds != first.kinds or other.part == first.part or is_odd:
                why = f"has both {first.shown} and {other.shown}, of which one may include the other"
                raise self._error(f"{why}; keep the readings of only one kind of part")
        late = max(addends, key=lambda own: addends[own].times_s[0])
        early = min(addends, key=lambda own: addends[own].times_s[-1])
        if addends[late].times_s[0] > addends[early].times_s[-1] + max(60, 2 * addends[early].period_s):
            why = f"has {early.shown} and {late.shown} at different times only, so they cannot be added up"
            raise self._error(f"{why}; export a period that has both, or remove the column if they are no parts")


def _without_included(sources: list[SourceId]) -> Iterator[SourceId]:
    """A total includes each other source that agrees with it in all that it names."""
    totals = {
        own: {part for part in own.parts if part[1] not in ("", TOTAL)}
        for own in sources
        if not own.parts or any(value == TOTAL for _, value in own.parts)
    }
    for own in sources:
        named = totals.get(own)
        if not any(other <= set(own.parts) and other != named for other in totals.values()):
            yield own


def _tells_apart(codes: Array, times_s: Array, *, is_number: bool) -> bool:
    """Whether these values, in order of time, stand for sources that are read side by side."""
    changes = codes[1:] != codes[:-1]
    if not changes.any():
        return False
    if np.mean(changes & (np.diff(times_s) == 0)) > 0.02:
        return True
    distinct = len(np.unique(codes))
    if distinct > min(1000, len(codes) / 3):
        return False
    if not is_number:
        return bool(changes.mean() > 0.45)
    # A measurement also changes from row to row, but it does not go round its values in a fixed order.
    return bool(changes.mean() > 0.9 and np.mean(codes[distinct:] == codes[:-distinct]) > 0.8)


def _round_size(watts: Array) -> int:
    """After how many readings they come back to their level, if they jump from each to the next; otherwise 0."""
    watts = watts[:10_000]
    if len(watts) < 20 or (jump_w := np.percentile(np.abs(np.diff(watts)), 55)) <= 0.1 * watts.mean():
        return 0
    sizes = range(2, min(_MAX_IN_TURN, len(watts) // 10) + 1)
    return next((n for n in sizes if np.percentile(np.abs(watts[n:] - watts[:-n]), 80) < jump_w / 4), 0)


def _burst_size(times_s: Array, gap_s: float, *, pause: float, least: int, most: int) -> int:
    """How many samples usually come within `gap_s` of each other, in `least` bursts or more; 0 if over `most`."""
    gaps_s = np.diff(times_s[:100_000])
    gaps_s = gaps_s[gaps_s > 0]
    if len(gaps_s) < 4 or (short_s := np.percentile(gaps_s, 40)) > gap_s:
        return 0
    sizes = np.diff(np.flatnonzero(gaps_s > pause * short_s), prepend=-1)
    if len(sizes) < least:
        return 0
    usual = int(np.median(sizes))
    return usual if 2 <= usual <= most and np.mean(sizes == usual) >= 0.7 else 0


def _spikes(times_s: Array, watts: Array, *, may_jump: bool) -> Array:
    """A high reading that lasts is load: an idle panel's one busy hour is its peak. A GPU may jump at any time."""
    is_high: Array = watts > _SPIKE * np.percentile(watts, 99, method="lower")
    if len(at := np.flatnonzero(is_high)):
        before, after = np.maximum(0, at - 1), np.minimum(len(watts) - 1, at + 1)
        is_joined = (is_high[before] & (before < at)) | (is_high[after] & (after > at))
        is_brief = ~is_joined & (times_s[after] - times_s[before] < _SPIKE_S) & (not may_jump)
        is_high[at] = is_brief | np.isin(watts[at], np.array(_SENTINELS_W, watts.dtype))
    return is_high
