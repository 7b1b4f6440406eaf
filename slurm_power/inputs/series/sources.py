"""Sorts a file's samples into series that can be added up, and refuses samples of several sources in one series."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slurm_power.inputs.series.labels import TOTAL, Label, Parts, SeriesColumns, listed, matched, split_parts
from slurm_power.inputs.series.series import Array, Series
from slurm_power.text import printable, quoted

CLASHES = "share a time with a different reading, and are averaged"
ZEROS = "are zero or less, and count as gaps"
_SPIKE = 5  # times the 99th percentile
_SPIKE_S = 120  # from the reading before to the one after
_SENTINELS_W = (2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)  # what sensors answer when they have no reading
_BURST_GAP_S = 0.5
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
    split = split_parts(names | {key.name for key in powers if splits_names}, known)
    found = {}
    is_alone = len({key.label.name for key in powers}) == 1
    for key in powers:
        name, parts = split.get(key.label.name, (key.label.name, ()))
        if key.label.is_placeholder and not parts:
            name = "" if is_alone else key.label.name
        if columns.name:
            name, own_parts = split[key.name] if splits_names else (key.name, ())
            parts += own_parts
            if name.casefold() in (TOTAL, "all"):  # a row that adds up the nodes
                name, parts = "", (*parts, ("", TOTAL))
        found[key] = SourceId(name, key.parts + key.label.parts + parts)
    # The config has a device for each feed of a rack.
    sides = {own: f"{own.name}-{dict(own.parts)['feed']}".lstrip("-") for own in found.values() if "feed" in own.kinds}
    in_config = matched(set(sides.values()), known) if sides else {}
    for key, own in found.items():
        if side := in_config.get(sides.get(own, "")):
            found[key] = SourceId(side, tuple(part for part in own.parts if part[0] != "feed"))
    return list(map(found.get, keys))


class SeriesBuilder:
    def __init__(
        self, columns: SeriesColumns, keys: Sequence[Key], dropped: Counter[str], *, is_shape_only: bool
    ) -> None:
        """`dropped` gets the samples that are left out or merged, by reason."""
        self._columns, self._keys, self._dropped, self._is_shape_only = columns, keys, dropped, is_shape_only
        self._unread_phases: list[SourceId] = []
        self._error = columns.table.source.error

    def series(self, source: SourceId, samples: Samples) -> Series | None:
        """`samples` are in the file's order."""
        if not len(samples.watts) and source.kinds == {"phase"} and source.part:
            self._unread_phases.append(source)
        # A sensor that has failed answers 0. But an outlet that is off, or a supply on standby, does draw nothing.
        if not self._is_shape_only and not source.kinds & {"psu", "outlet", "feed"}:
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
        if _tells_apart(samples.keys, samples.times_s, is_number=False):
            first, second = (quoted(self._keys[key].typed) for key in np.unique(samples.keys)[:2])
            raise self._error(f"gives {source.shown} two powers at once, {first} and {second}; keep only one of them")
        for (column, is_number), hashes in zip(self._columns.unknown.items(), samples.unknown.T, strict=True):
            if _tells_apart(hashes, samples.times_s, is_number=is_number):
                heading = quoted(column.heading) if column.heading else column.position + 1
                why = f"the column {heading} tells apart rows that have the same name and time; {_RENAME_STEP}"
                raise self._columns.table.error(why)
        if size := _burst_size(samples.times_s):
            why = f"has {size} rows at almost the same time for {source.shown}, again and again"
            raise self._error(f"{why}, and nothing tells them apart; {_LABEL_STEP}")

    def add_up(
        self, found: dict[SourceId, Series], *, wants_total: bool
    ) -> tuple[list[Series], list[Series], list[str]]:
        """The series that add up, those that a total among them includes, and notes."""
        notes = []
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
        summed_by_phase = {own.name for own in counted if own.part and "phase" in own.kinds}
        if unread := next((own for own in self._unread_phases if own.name in summed_by_phase), None):
            why = f"has no reading of {unread.shown}, so the other phases would pass for the whole"
            raise self._error(f"{why}; fill it in, or remove it if that phase is not in use")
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


def _burst_size(times_s: Array) -> int:
    """How many samples usually come within moments, between longer pauses; 0 if they do not come so."""
    gaps_s = np.diff(times_s[:100_000])
    gaps_s = gaps_s[gaps_s > 0]
    if len(gaps_s) < 4 or (short_s := np.percentile(gaps_s, 40)) > _BURST_GAP_S:
        return 0
    sizes = np.diff(np.flatnonzero(gaps_s > 8 * short_s), prepend=-1)
    if len(sizes) < 2:
        return 0
    usual = int(np.median(sizes))
    return usual if 2 <= usual <= 128 and np.mean(sizes == usual) >= 0.7 else 0


def _spikes(times_s: Array, watts: Array, *, may_jump: bool) -> Array:
    """A high reading that lasts is load: an idle panel's one busy hour is its peak. A GPU may jump at any time."""
    is_high: Array = watts > _SPIKE * np.percentile(watts, 99, method="lower")
    if len(at := np.flatnonzero(is_high)):
        before, after = np.maximum(0, at - 1), np.minimum(len(watts) - 1, at + 1)
        is_joined = (is_high[before] & (before < at)) | (is_high[after] & (after > at))
        is_brief = ~is_joined & (times_s[after] - times_s[before] < _SPIKE_S) & (not may_jump)
        is_high[at] = is_brief | np.isin(watts[at], np.array(_SENTINELS_W, watts.dtype))
    return is_high
