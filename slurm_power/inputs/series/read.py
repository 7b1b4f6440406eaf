"""Reads a CSV file of watts against time, long or wide, as a stream."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, tzinfo
from pathlib import Path

import numpy as np

from slurm_power.inputs.dates import YEAR_2200_S, in_zone, parse_zone
from slurm_power.inputs.series.labels import (
    MIG_LABEL,
    Label,
    SeriesColumns,
    has_arithmetic,
    is_other_unit,
    listed,
    parse_label,
    part_of,
    shape_unit,
)
from slurm_power.inputs.series.remarks import in_own_zones, unit_of_titles, zone_of_titles
from slurm_power.inputs.series.series import Array, Recording
from slurm_power.inputs.series.sources import (
    CLASHES,
    ZEROS,
    Key,
    Samples,
    SeriesBuilder,
    SourceId,
    check_legends,
    identify,
)
from slurm_power.inputs.source import Progress, open_source
from slurm_power.inputs.table import Chunk, Column
from slurm_power.inputs.values import (
    LOCAL_DATE,
    SPREADSHEET_EPOCH_DAYS,
    TIME_FORMAT,
    UNREADABLE,
    ValueReader,
    may_be_serial_days,
    seconds_per,
    watts_per,
)
from slurm_power.text import printable, quoted

MAX_SAMPLES = 50_000_000
MAX_SERIES = 200_000
_MAX_W = 1e10
_MAX_CLASH_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class SeriesOptions:
    zone: tzinfo | None = None  # of dates that name none; None for this host's
    is_day_first: bool | None = None
    known_names: Collection[str] = ()  # the config's devices and nodes
    wants_total: bool = False  # Of a file with named series and their total, a meter wants the total.
    # For a load's shape, volt-amps do as well as watts, 0 W and spikes are readings, and times may be negative.
    is_shape_only: bool = False


def read_recording(path: Path, options: SeriesOptions, progress: Progress | None = None) -> Recording:
    with open_source(path, progress) as source:
        columns = SeriesColumns(source, options.known_names, is_shape_only=options.is_shape_only)
        return _SampleReader(columns, options).read()


class _SampleReader:
    def __init__(self, columns: SeriesColumns, options: SeriesOptions) -> None:
        self._columns, self._options, self._table = columns, options, columns.table
        self._zone = options.zone or self._zone_of_heading()
        # A date with a zone in its row is no longer one that names none. But a heading's zone comes first.
        self._zones = None if columns.zone and self._zone_of_heading() else columns.zone
        is_utc = self._zone == UTC and not self._zones
        self._values = ValueReader(columns.table, is_day_first=options.is_day_first, is_utc=is_utc)
        # Each set of labelling cells gets a number when it first appears, and a key for each column of watts.
        self._row_numbers: dict[object, int] = defaultdict(itertools.count().__next__)
        self._keys: list[Key] = []
        self._bare_columns = {column for column in columns.watts if not columns.has_watts_in_cells(column)}
        self._w_per_unit = np.zeros(0)  # by key
        self._kept: list[list[Array]] = [[] for _ in Samples._fields]
        self._dropped: Counter[str] = Counter()

    def read(self) -> Recording:
        source, options, count = self._table.source, self._options, 0
        date_step = "" if options.is_shape_only else ", or give --dates dmy or --dates mdy"
        with self._values.stopping_at_ambiguity(date_step):
            for chunk in self._table.chunks():
                for kept, values in zip(self._kept, self._samples(chunk), strict=True):
                    kept.append(values)
                if (count := count + len(values)) > MAX_SAMPLES:
                    raise source.error(f"has more than {MAX_SAMPLES:,} samples; export less time, or fewer nodes")
        self._table.skipped.check()
        sources = identify(self._keys, self._columns, options.known_names)
        if not options.is_shape_only:
            check_legends(self._keys, sources, self._columns, options.known_names)
        builder = SeriesBuilder(self._columns, self._keys, self._dropped, is_shape_only=options.is_shape_only)
        by_source = self._by_source(sources) if count else ()
        found = {own: series for own, samples in by_source if (series := builder.series(own, samples))}
        if not found:
            under = f" under {listed(key.typed for key in self._keys)}" if self._keys else ""
            raise self._table.skipped.nothing_left(f"has no readings of power{under}", "is it the right file?")
        if self._dropped[CLASHES] > _MAX_CLASH_SHARE * count:
            step = "give times to the second, and tell sources apart in a column headed node, gpu or psu"
            if self._is_in_host_zone:
                step += "; if the clocks went back, give --timezone"
            raise source.error(f"has {self._dropped[CLASHES]:,} times with two different readings; {step}")
        addends, breakdown, notes = builder.add_up(found, options.known_names, wants_total=options.wants_total)
        notes = [f"{source.name}: {note}" for note in (*notes, *self._notes(sources, found))]
        return Recording(source.name, addends, notes, breakdown)

    @property
    def _is_in_host_zone(self) -> bool:
        return self._values.time_kind == LOCAL_DATE and not self._zones and not self._zone_of_dates

    @functools.cached_property
    def _zone_of_dates(self) -> tzinfo | None:
        return self._zone or zone_of_titles(self._table)

    @functools.cached_property
    def _unit_of_titles(self) -> str:
        unit = unit_of_titles(self._table)
        if unit:
            self._columns.notes.append(f"Powers with no unit are taken as {unit}, as its title says.")
        return unit

    def _zone_of_heading(self) -> tzinfo | None:
        heading, unit = self._columns.time.heading, self._columns.time.unit
        if re.search(r"(?<![a-z])(?:utc|gmt)(?![a-z+-])", heading.lower()):
            return UTC
        if not unit or seconds_per(unit) or TIME_FORMAT.fullmatch(unit):
            return None
        try:
            return parse_zone(unit)
        except ValueError:
            why = f"{quoted(unit)} in {quoted(heading)} is no unit of time and no zone"
            raise self._table.error(f"{why}; write ms, s or a zone like UTC there, or give --timezone") from None

    def _samples(self, chunk: Chunk) -> Samples:
        """The arrays here have a row for each of the chunk's, and a column for each column of watts."""
        columns, keys = list(self._columns.watts), self._keys_of(chunk)
        watts, times_s = self._watts(chunk, keys), self._times_s(chunk)[:, None]
        self._table.skipped.rows += watts.size
        for quality in self._columns.qualities:
            is_distrusted = quality.distrusted(chunk, ~np.isnan(watts))
            self._skip(chunk, is_distrusted, [quality.column] * len(columns), "are marked as bad readings", "")
            watts[is_distrusted] = np.nan
        is_bad = (watts == UNREADABLE) | (watts > _MAX_W)
        self._skip(chunk, is_bad, columns, "have no number of watts", "write it like 4590 or 4.59 kW")
        self._dropped[ZEROS] += int(((watts < 0) & ~is_bad).sum())
        is_good = (watts >= 0) & ~is_bad
        has_time = (np.abs(times_s) < YEAR_2200_S) & ((times_s >= 0) | self._options.is_shape_only)
        step = "write seconds, or the year first, like 2026-03-01 08:00:05"
        self._skip(chunk, is_good & ~has_time, [self._columns.time] * len(columns), "have no usable time", step)
        is_good &= has_time
        if (name := self._columns.name) and "" in (names := chunk.texts(name)):
            is_nameless = is_good & (np.array(names, object) == "")[:, None]
            self._skip(chunk, is_nameless, [name] * len(columns), "have no name", "name the node in every row")
            is_good &= ~is_nameless
        if self._values.time_kind == LOCAL_DATE:
            wall_s = np.where(has_time, times_s, 0)[:, 0]
            if self._zones:
                times_s = in_own_zones(wall_s, self._table, chunk, self._zones, is_good.any(axis=1))[:, None]
            else:
                times_s = in_zone(wall_s, self._zone_of_dates)[:, None]
            self._dropped["are in an hour that the clocks repeat or skip"] += int((is_good & np.isnan(times_s)).sum())
            is_good &= ~np.isnan(times_s)
        hashes = np.zeros((len(watts), len(self._columns.unknown)), np.uint16)
        for position, column in enumerate(self._columns.unknown):
            hashes[:, position] = np.fromiter(map(hash, chunk.texts(column)), np.int64, len(watts))
        rows = np.nonzero(is_good)[0]
        return Samples(keys[is_good], times_s[rows, 0], watts[is_good].astype(np.float32), hashes[rows])

    def _skip(self, chunk: Chunk, is_bad: Array, columns: list[Column], reason: str, step: str) -> None:
        if is_bad.any():
            row, position = np.argwhere(is_bad)[0]
            shown = chunk.shown(row, columns[position])
            self._table.skipped.add(reason, int(is_bad.sum()), chunk.lines[row], shown, step)

    def _times_s(self, chunk: Chunk) -> Array:
        texts, date_column = chunk.texts(self._columns.time), self._columns.date
        # Beside a whole timestamp, a column of dates adds nothing.
        if date_column and any(":" in text[:3] for text in texts[:10]):
            texts = [f"{date} {time}".strip() for date, time in zip(chunk.texts(date_column), texts, strict=True)]
        return self._values.instants_s(texts, self._columns.time)

    def _watts(self, chunk: Chunk, keys: Array) -> Array:
        """Thousands of short columns are read faster as one, so the cells are grouped only by their unit."""
        columns = list(self._columns.watts)
        texts = chunk.texts(*columns)
        factors = self._w_per_unit[keys.ravel()]
        watts = np.full(len(texts), np.nan)
        for factor in np.unique(factors[~np.isnan(factors)]).tolist():
            has_factor = factors == factor
            chosen = texts if has_factor.all() else list(itertools.compress(texts, has_factor.tolist()))
            watts[has_factor] = self._values.scaled(chosen, columns[0], self._watts_per, factor)
        return watts.reshape(keys.shape)

    def _watts_per(self, unit: str) -> float | None:
        return watts_per(shape_unit(unit) if self._options.is_shape_only else unit)

    def _keys_of(self, chunk: Chunk) -> Array:
        labelling, width, known = self._columns.labelling, len(self._columns.watts), len(self._row_numbers)
        texts = [chunk.texts(column) for column in labelling] or [[""] * len(chunk.lines)]
        rows = texts[0] if len(texts) == 1 else zip(*texts, strict=True)
        numbers = np.fromiter(map(self._row_numbers.__getitem__, rows), np.uint32, len(chunk.lines))
        if len(self._row_numbers) * width > MAX_SERIES:
            raise self._table.source.error(f"has more than {MAX_SERIES:,} series; is the column of names right?")
        if len(self._row_numbers) > known:
            distinct, firsts = np.unique(numbers, return_index=True)
            for row in firsts[distinct >= known].tolist():
                cells = {column: own[row] for column, own in zip(labelling, texts, strict=False)}
                self._keys += [self._key(cells, *watts, chunk.lines[row]) for watts in self._columns.watts.items()]
            self._w_per_unit = np.append(self._w_per_unit, [key.w_per_unit for key in self._keys[known * width :]])
        keys: Array = numbers[:, None] * np.uint32(width) + np.arange(width, dtype=np.uint32)
        return keys

    def _key(self, cells: dict[Column, str], column: Column, heading: Label, line: int) -> Key:
        columns, label, typed = self._columns, heading, column.heading
        if columns.metrics and not heading.name:
            typed = " ".join(cells[metric] for metric in columns.metrics)
            label = parse_label(typed)
        unit = (cells[columns.unit] if columns.unit else "") or label.unit or heading.unit
        if not unit and label.kind != "other" and column in self._bare_columns:
            unit = self._unit_of_titles
            is_lone_shape = self._options.is_shape_only and len(columns.watts) == 1 and not columns.metrics
            if not unit and has_arithmetic(typed) and not is_lone_shape:
                why = f"the arithmetic in {quoted(typed)} may change its unit; put (W), (kW) or (MW) after it"
                raise self._table.source.error(why, line) if columns.metrics else self._table.error(why)
        factor = watts_per(unit) if unit else 1
        if label.kind == "other":
            factor = None
        elif is_other_unit(unit):
            typed = f"{typed} in {unit}"
        elif not factor and not columns.metrics:
            raise self._table.source.error(f"{quoted(unit)} is not a unit of real power; use W, kW or MW", line)
        parts = tuple(part_of(kind, cells[part]) for part, kind in columns.parts.items())
        name = cells[columns.name][:255] if columns.name else ""
        label = label._replace(unit=unit, says_power=label.says_power or bool(watts_per(unit)))
        return Key(name, parts, label, MIG_LABEL.sub("", typed), factor or np.nan)

    def _by_source(self, sources: list[SourceId | None]) -> Iterator[tuple[SourceId, Samples]]:
        numbers = {source: number for number, source in enumerate(dict.fromkeys(sources))}
        by_key = np.array([numbers[source] for source in sources], np.min_scalar_type(len(numbers)))
        by_sample = np.concatenate([by_key[keys] for keys in self._kept[0]])
        order, ends = np.argsort(by_sample, kind="stable"), np.cumsum(np.bincount(by_sample, minlength=len(numbers)))
        samples = Samples(*(_gathered(pieces)[order] for pieces in self._kept))
        del order, by_sample
        if self._has_serial_days(samples.times_s):
            if self._zones:
                why = f"{quoted(self._zones.heading)} cannot be applied to a spreadsheet's count of days"
                raise self._table.error(f"{why}; format the times as dates, or remove it and give --timezone")
            times_s = in_zone(np.round((samples.times_s - SPREADSHEET_EPOCH_DAYS) * 86_400, 1), self._zone_of_dates)
            samples = samples._replace(times_s=times_s)
        for source, (start, end) in zip(numbers, itertools.pairwise([0, *ends.tolist()]), strict=True):
            own = Samples(*(values[start:end] for values in samples))
            if source:
                yield source, own.only(~np.isnan(own.times_s))

    def _has_serial_days(self, times_s: Array) -> bool:
        """A spreadsheet saves dates as days since 1900. As seconds, they would be samples a millisecond apart."""
        if seconds_per(self._columns.time.unit) or not may_be_serial_days(times_s):
            return False
        return len(steps := np.diff(np.unique(times_s[:1000]))) > 0 and float(np.median(steps)) < 0.05

    def _notes(self, sources: list[SourceId | None], found: Collection[SourceId]) -> Iterator[str]:
        yield from self._columns.notes
        if others := {key.typed for key, source in zip(self._keys, sources, strict=True) if not source}:
            yield f"Left out, as no power: {printable(', '.join(sorted(others)), 300)}."
        if silent := {own.shown for own in sources if own and (own.name or own.part) and own not in found}:
            yield f"{listed(silent)} has no readings, and is left out."
        if any(key.w_per_unit == 1 and not key.label.unit for key in self._keys) and not self._options.is_shape_only:
            yield "Any powers with no unit in their cells are taken as watts."
        if self._is_in_host_zone:
            yield "Its dates have no time zone, and are taken to be in this host's; see --timezone."
        yield from self._table.skipped.notes()
        yield from (f"{count:,} samples {reason}." for reason, count in self._dropped.items() if count)


def _gathered(pieces: list[Array]) -> Array:
    """Empties the list, so that the samples are never held three times."""
    whole = np.concatenate(pieces)
    pieces.clear()
    return whole
