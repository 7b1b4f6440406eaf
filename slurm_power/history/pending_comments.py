"""The ended jobs whose summaries have yet to reach sacct. They are in the history, so a restart loses none."""

import sqlite3
from collections.abc import Iterable, Mapping

_GIVE_UP_S = 7 * 86_400
_MAX_REST_S = 3600


class Unsummed:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, raw_ids: Iterable[int], now: float, delay_s: float) -> None:
        with self._db:
            self._db.executemany("REPLACE INTO unsummed VALUES (?, ?, ?)", [(i, now, now + delay_s) for i in raw_ids])

    def take(self, count: int, now: float, delay_s: float) -> dict[int, float]:
        """When each due job ended. Unless it is removed, it comes due again, ever less often."""
        due = dict(
            self._db.execute(
                "SELECT job_id, ended_at FROM unsummed WHERE due_at <= ? ORDER BY due_at LIMIT ?", (now, count)
            )
        )
        rows = [(now + max(delay_s, min((now - ended_at) / 2, _MAX_REST_S)), i) for i, ended_at in due.items()]
        with self._db:
            self._db.executemany("UPDATE unsummed SET due_at = ? WHERE job_id = ?", rows)
        self.remove({raw_id: ended_at for raw_id, ended_at in due.items() if now - ended_at > _GIVE_UP_S})
        return due

    def remove(self, taken: Mapping[int, float]) -> None:
        """One that has ended again since it was taken stays."""
        with self._db:
            self._db.executemany("DELETE FROM unsummed WHERE job_id = ? AND ended_at = ?", taken.items())
