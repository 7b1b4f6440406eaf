"""The history's table of power minutes from dimmerd. Each minute is one row, however many devices there are."""

import math
import sqlite3
from collections.abc import Iterator
from typing import Any

from slurm_power.history.records import PowerMinute

MAX_BYTES = 512 * 10**6
_ROW_BYTES = 64  # what SQLite adds, so that a small tree's rows count too
_STEP_MINUTES = 200
_INDEX = "power INDEXED BY power_sizes"  # It spares reading the large rows.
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
        row = record.minute, names_id, size, record.version, record.figures, record.limits
        self._db.execute("INSERT OR REPLACE INTO power VALUES (?, ?, ?, ?, ?, ?)", row)

    def oldest_at(self) -> float:
        (minute,) = self._db.execute("SELECT min(minute) FROM power").fetchone()
        return math.inf if minute is None else 60.0 * minute

    def forget_before(self, cutoff: float) -> bool:
        """Delete one batch of the minutes that are too old or beyond the size limit. Return whether more may remain."""
        sizes = f"SELECT minute, sum(size) OVER (ORDER BY minute DESC) AS newer FROM {_INDEX}"
        surplus = self._db.execute(f"SELECT coalesce(max(minute), -1) FROM ({sizes}) WHERE newer > {self._max_bytes}")
        first_kept = max(cutoff // 60, surplus.fetchone()[0] + 1)
        oldest = f"SELECT minute FROM power WHERE minute < ? ORDER BY minute LIMIT {_STEP_MINUTES}"
        with self._db:
            count = self._db.execute(f"DELETE FROM power WHERE minute IN ({oldest})", (first_kept,)).rowcount
            self._db.execute(f"DELETE FROM power_names WHERE id NOT IN (SELECT names_id FROM {_INDEX})")
        return count == _STEP_MINUTES

    def page(self, first: int, end: int) -> dict[str, Any]:
        """The next minutes, all with the same names. `minutes` counts these and all that follow before `end`."""
        span = (first, end)
        (count,) = self._db.execute(f"SELECT count(*) FROM {_INDEX} WHERE minute >= ? AND minute < ?", span).fetchone()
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
        return {"names": names[0] if names else b"", "rows": rows, "minutes": count, "following": following}

    def minutes(self, first: int, end: int) -> Iterator[PowerMinute]:
        """The minutes in the format that this release reads."""
        sql = "SELECT minute, names, figures, limits FROM power JOIN power_names ON id = names_id WHERE version = 1"
        rows = self._db.execute(f"{sql} AND minute >= ? AND minute < ? ORDER BY minute", (first, end))
        for minute, names, figures, limits in rows:
            yield PowerMinute(minute=minute, names=names, figures=figures, limits=limits)
