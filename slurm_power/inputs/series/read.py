"""Reads a CSV file of watts against time, long or wide, as a stream."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slurm_power.inputs import Column
from slurm_power.inputs.jobs import dates
from slurm_power.inputs.jobs.batch import UNREADABLE
from slurm_power.inputs.jobs.cells import S_PER_UNIT, may_be_serial_days
from slurm_power.inputs.jobs.columns import Chunk, named, read_batches
from slurm_power.inputs.jobs.csv_rows import figure_chunks
from slurm_power.inputs.jobs.source import SHORTER_PERIOD, Progress, Source, open_source
from slurm_power.inputs.jobs.tally import Tally
from slurm_power.inputs.series.cells import PowerStyle, in_zone, parse_zone
from slurm_power.inputs.series.layout import Layout, find_layout, w_per
from slurm_power.inputs.series.names import listed
from slurm_power.inputs.series.series import CLASHES, Array, Recording, Series, tidied
from slurm_power.text import printable, quoted

MAX_SAMPLES = 50_000_000
MAX_SERIES = 50_000
_MAX_W = 1e10
_LAST_S = 7.3e9  # the year 2200
_MAX_CLASH_SHARE = 0.2
_SPREADSHEET_EPOCH_DAYS = 25_569
_NAME_EVERY_ROW = "name the node in every row"


@dataclass(frozen=True)
class Clock:
    """What a file's dates may leave unsaid."""

    zone: tzinfo | None = None  # None for this host's
    is_day_first: bool | None = None


class _Batch(NamedTuple):
    chunk: Chunk
    times_s: Array
    watts: Array  # a row for each column of them


def read_recording(
    path: Path, clock: Clock, *, wants_total: bool = False, progress: Progress | None = None
) -> Recording:
    with open_source(path, progress) as source:
        return _Reader(source, find_layout(source, wants_total=wants_total), clock).read()


class _Reader:
    def __init__(self, source: Source, layout: Layout, clock: Clock) -> None:
        self._source, self._layout = source, layout
        self._style = PowerStyle(layout.headings.separator, clock.is_day_first)
        self._zone = clock.zone or self._zone_of_heading()
        self._tally = Tally(source.name, "line")
        self._ids: dict[str, int] = defaultdict(count().__next__)  # by name and part, with a line break between
        self._kept: tuple[list[Array], list[Array], list[Array]] = [], [], []  # ids, times and watts
        self._samples = 0
        self._dropped: Counter[str] = Counter()

    def read(self) -> Recording:
        source, tally = self._source, self._tally
        figures = [column.position for column in (self._layout.time, *self._layout.watts.values())]
        chunks = figure_chunks(source, self._layout.headings, figures)
        for batch in read_batches(source, chunks, self._batch, self._style, []):
            self._keep(batch)
            tally.check_faults(is_final=False)
            if self._samples > MAX_SAMPLES:
                raise source.error(f"has more than {MAX_SAMPLES:,} samples; {SHORTER_PERIOD}, or fewer nodes")
            if len(self._ids) > MAX_SERIES:
                raise source.error(f"names more than {MAX_SERIES:,} nodes; is the column of names the right one?")
        tally.check_faults(is_final=True)
        if not self._samples:
            why = "; ".join(f"{skip.count:,} {skip.reason} ({skip.first})" for skip in tally.skipped())
            raise source.error(f"has no readings of power{f' ({why})' if why else ''}; is it the right file?")
        series = list(self._series())
        if self._dropped[CLASHES] > _MAX_CLASH_SHARE * self._samples:
            step = "give times to the second, and tell sources apart in a column headed node or psu"
            step += "; if the clocks went back, give --timezone" * (self._style.clock == dates.LOCAL and not self._zone)
            raise source.error(f"has {self._dropped[CLASHES]:,} times with two different readings; {step}")
        return Recording(source.name, series, [f"{source.name}: {note}" for note in self._notes(series)])

    def _zone_of_heading(self) -> tzinfo | None:
        try:
            return parse_zone(self._layout.zone) if self._layout.zone else None
        except ValueError:
            why = f"{quoted(self._layout.zone)} in {quoted(self._layout.time.heading)} is no unit of time and no zone"
            step = "write ms, s or a zone like Europe/Berlin there, or give --timezone"
            raise self._source.error(f"{why}; {step}", self._layout.headings.row.line) from None

    def _time_texts(self, chunk: Chunk) -> list[str]:
        texts = chunk.texts(self._layout.time)
        # Beside a whole timestamp, a column of dates adds nothing.
        if self._layout.date and any(":" in text[:3] for text in texts[:10]):
            return [f"{date} {time}".strip() for date, time in zip(chunk.texts(self._layout.date), texts, strict=True)]
        return texts

    def _batch(self, chunk: Chunk) -> _Batch:
        layout, style = self._layout, self._style
        unit_s, columns = S_PER_UNIT.get(layout.time.unit.lower()), list(layout.watts.values())
        if (times_s := style.read_instants_s(chunk, layout.time, unit_s)) is None:
            times_s = style.instants_s(self._time_texts(chunk), unit_s)
        if len(read := [n for c in columns if (n := style.numbers(chunk, c)) is not None]) == len(columns):
            return _Batch(chunk, times_s, np.array(read) * [[w_per(column.unit) or 1] for column in columns])
        if len({column.unit for column in columns}) > 1 or len(columns) == 1:
            watts = [style.watts(chunk.texts(column), w_per(column.unit) or 1) for column in columns]
            return _Batch(chunk, times_s, np.array(watts))
        # Thousands of short columns are read faster as one.
        texts = [text for column in columns for text in chunk.texts(column)]
        return _Batch(chunk, times_s, style.watts(texts, w_per(columns[0].unit) or 1).reshape(len(columns), -1))

    def _keep(self, batch: _Batch) -> None:
        chunk, times_s, watts = batch
        self._tally.rows += watts.size + len(chunk.strays)
        for stray in chunk.strays:
            self._tally.add(stray.reason, 1, stray.place, stray.text, stray.step)
        columns = list(self._layout.watts.values())
        is_bad = (watts == UNREADABLE) | (watts > _MAX_W)
        self._fault(chunk, is_bad, columns, "have no number of watts", "write it like 4590 or 4.59 kW")
        # A sensor that has failed answers 0 or -1, and an unknown reading is never zero.
        self._dropped["are zero or less, and count as gaps"] += int(((watts <= 0) & ~is_bad).sum())
        is_good = (watts > 0) & ~is_bad
        has_time = (times_s >= 0) & (times_s < _LAST_S)
        step = f"write seconds, or {dates.YEAR_FIRST.removeprefix('write ')}"
        self._fault(chunk, is_good & ~has_time, [self._layout.time] * len(columns), "have no usable time", step)
        is_good &= has_time
        ids = self._ids_of(chunk, is_good)
        times_s = self._placed(np.where(has_time, times_s, 0))
        self._dropped["are in an hour that the clocks repeat or skip"] += int((is_good & np.isnan(times_s)).sum())
        is_good &= ~np.isnan(times_s)
        for kept, values in zip(self._kept, (ids, times_s, watts.astype(np.float32)), strict=True):
            kept.append(np.broadcast_to(values, watts.shape)[is_good])
        self._samples += len(self._kept[0][-1])

    def _placed(self, times_s: Array) -> Array:
        return in_zone(times_s, self._zone) if self._style.clock == dates.LOCAL else times_s

    def _ids_of(self, chunk: Chunk, is_good: Array) -> Array:
        """Each sample's series. Samples of none are struck from `is_good`."""
        layout = self._layout
        names = chunk.texts(layout.name) if layout.name else [""] * len(chunk.lines)
        if layout.name and "" in names:
            is_nameless = is_good & np.array([not name for name in names])
            self._fault(chunk, is_nameless, [layout.name], "have no name", _NAME_EVERY_ROW)
            is_good &= ~is_nameless
        if not layout.name and not layout.part:
            return np.array([[self._ids[name]] for name in layout.watts], np.uint16)
        if layout.part:
            names = list(map("\n".join, zip(names, chunk.texts(layout.part), strict=True)))
        rows = [[column + name for name in names] if column else names for column in layout.watts]
        # Past MAX_SERIES the file is refused, so an id that wraps round does no harm.
        return np.array([np.fromiter(map(self._ids.__getitem__, row), np.int64, len(row)) for row in rows], np.uint16)

    def _fault(self, chunk: Chunk, is_bad: Array, columns: list[Column], reason: str, step: str) -> None:
        if is_bad.any():
            row, at = np.argwhere(is_bad.T)[0]
            shown = f"{named(columns[at])} {quoted(chunk.texts(columns[at])[row])}"
            self._tally.add(reason, int(is_bad.sum()), chunk.lines[row], shown, step)

    def _series(self) -> Iterator[Series]:
        ids = np.concatenate(self._kept[0])
        order, sizes = np.argsort(ids, kind="stable"), np.bincount(ids, minlength=len(self._ids))
        times_s, watts = (_gathered(kept)[order] for kept in self._kept[1:])
        if self._has_serial_days(times_s):
            times_s = in_zone(np.round((times_s - _SPREADSHEET_EPOCH_DAYS) * 86_400, 1), self._zone)
        for key, size, end in zip(self._ids, sizes.tolist(), np.cumsum(sizes).tolist(), strict=True):
            name, _, part = key.partition("\n")
            own_s, own_w = times_s[end - size : end], watts[end - size : end]
            if (is_unplaced := np.isnan(own_s)).any():
                own_s, own_w = own_s[~is_unplaced], own_w[~is_unplaced]
            if len(own_s):
                yield tidied(printable(name, 255), printable(part, 60), own_s, own_w, self._dropped)

    def _has_serial_days(self, times_s: Array) -> bool:
        """A spreadsheet saves dates as days since 1900. As seconds, they would be samples a millisecond apart."""
        if self._layout.time.unit.lower() in S_PER_UNIT or not may_be_serial_days(times_s):
            return False
        return len(steps := np.diff(np.unique(times_s[:1000]))) > 0 and float(np.median(steps)) < 0.05

    def _notes(self, series: list[Series]) -> list[str]:
        notes = list(self._layout.notes)
        named_here = {printable(key.partition("\n")[0], 255) for key in self._ids if key}
        if silent := named_here - {own.name for own in series}:
            notes.append(f"{listed(silent)} has no readings, and is left out.")
        bare = [c for c in self._layout.watts.values() if not c.unit]
        if bare and not self._style.has_units:
            notes.append("Powers with no unit are taken as watts.")
        if self._style.clock == dates.LOCAL and not self._zone:
            notes.append("Its dates have no time zone, and are taken to be in this host's; see --timezone.")
        notes += [
            f"{skip.count:,} rows {skip.reason}, and are left out ({skip.first})." for skip in self._tally.skipped()
        ]
        return notes + [f"{number:,} samples {reason}." for reason, number in self._dropped.items() if number]


def _gathered(pieces: list[Array]) -> Array:
    """Empties the list, so that the samples are never held three times."""
    whole = np.concatenate(pieces)
    pieces.clear()
    return whole
