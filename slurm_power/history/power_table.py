"""The history's table of power minutes from dimmerd. Each minute is one row, however many devices there are."""

import math
import sqlite3
from collections.abc import Iterator
from typing import Any

from slurm_power.history.records import PowerMinute

MAX_BYTES = 512 * 10**6
_ROW_BYTES = 64  # what SQLite adds, so that a small tree's rows count too
_STEP_MINUTES = 200
_PAGE_BYTES = 4 * 2**20  # The recorder does nothing else while it reads a page.


class PowerTable:
    def __init__(self, db: sqlite3.Connection, max_bytes: int = MAX_BYTES) -> None:
        self._db, self._max_bytes = db, max_bytes

    def put(self, record: PowerMinute) -> None:
        """Within the caller's transaction. A second record of a minute replaces the first."""
        found = self._db.execute("SELECT id FROM power_names WHERE names = ?", (record.names,)).fetchone()
        size = len(record.figures) + len(record.limits) + _ROW_BYTES
        if found:
            names_id = found[0]
        else:
            names_id = self._db.execute("INSERT INTO power_names (names) VALUES (?)", (record.names,)).lastrowid
            size += len(record.names)
        self._db.execute(
            "INSERT OR REPLACE INTO power VALUES (?, ?, ?, ?, ?, ?)",
            (record.minute, names_id, size, record.version, record.figures, record.limits),
        )

    def oldest_at(self) -> float:
        (minute,) = self._db.execute("SELECT min(minute) FROM power").fetchone()
        return math.inf if minute is None else 60.0 * minute

    def forget_before(self, cutoff: float) -> bool:
        """Delete one batch of the minutes that are too old or beyond the size limit. Return whether more may remain."""
        (last_surplus_minute,) = self._db.execute(
            "SELECT coalesce(max(minute), -1) FROM (SELECT minute, sum(size) OVER (ORDER BY minute DESC) AS newer "
            "FROM power INDEXED BY power_sizes) WHERE newer > ?",
            (self._max_bytes,),
        ).fetchone()
        with self._db:
            count = self._db.execute(
                "DELETE FROM power WHERE minute IN (SELECT minute FROM power WHERE minute < ? ORDER BY minute LIMIT ?)",
                (max(cutoff // 60, last_surplus_minute + 1), _STEP_MINUTES),
            ).rowcount
            self._db.execute(
                "DELETE FROM power_names WHERE id NOT IN (SELECT names_id FROM power INDEXED BY power_sizes)"
            )
        return count == _STEP_MINUTES

    def page(self, first: int, end: int) -> dict[str, Any]:
        """The next minutes, all with the same names. `minutes` counts these and all that follow before `end`."""
        span = (first, end)
        (minutes,) = self._db.execute(
            "SELECT count(*) FROM power INDEXED BY power_sizes WHERE minute >= ? AND minute < ?", span
        ).fetchone()
        rows: list[tuple[int, int, bytes]] = []
        page_id, page_bytes, following = None, 0, None
        found = self._db.execute("SELECT * FROM power WHERE minute >= ? AND minute < ? ORDER BY minute", span)
        for minute, names_id, size, version, figures, _ in found:
            if rows and (names_id != page_id or page_bytes > _PAGE_BYTES):
                following = minute
                break
            page_id, page_bytes = names_id, page_bytes + size
            rows.append((minute, version, figures))
        found.close()
        names = self._db.execute("SELECT names FROM power_names WHERE id = ?", (page_id,)).fetchone()
        return {"names": names[0] if names else b"", "rows": rows, "minutes": minutes, "following": following}

    def minutes(self, first: int, end: int) -> Iterator[PowerMinute]:
        """The minutes in the format that this release reads. Those with the same names share one object for them."""
        names: dict[int, bytes] = {}
        for minute, names_id, figures, limits in self._db.execute(
            "SELECT minute, names_id, figures, limits FROM power "
            "WHERE minute >= ? AND minute < ? AND version = 1 ORDER BY minute",
            (first, end),
        ):
            if names_id not in names:
                found = self._db.execute("SELECT names FROM power_names WHERE id = ?", (names_id,))
                (names[names_id],) = found.fetchone()
            yield PowerMinute(minute=minute, names=names[names_id], figures=figures, limits=limits)
