"""Who has ever run here, and when each was last heard. It outlasts the recorder, so a restart hides no silence.

No I/O.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

Presence = Literal["up", "silent", "awaited"]


class Register(Struct):
    """Times are seconds since the epoch."""

    saved_at: float = 0
    heard_at: dict[str, dict[str, float]] = {}  # by part, then host


class Heard(NamedTuple):
    presence: Presence
    at: float


class Attendance:
    def __init__(self, register: Register, now_s: float) -> None:
        self._before, self._started_s = register, now_s
        self._heard_s: dict[str, dict[str, float]] = {}

    def note(self, part: str, host: str, now_s: float) -> None:
        self._heard_s.setdefault(part, {})[host] = now_s

    def of(self, part: str, patience_s: float, now_s: float, now: float) -> dict[str, Heard]:
        """By host."""
        before, is_new = self._before, now_s - self._started_s <= patience_s
        return {
            host: Heard("awaited" if is_new and before.saved_at - at <= patience_s else "silent", at)
            for host, at in before.heard_at.get(part, {}).items()
        } | {
            host: Heard("up" if now_s - at_s <= patience_s else "silent", now - (now_s - at_s))
            for host, at_s in self._heard_s.get(part, {}).items()
        }

    def register(self, now_s: float, now: float) -> Register:
        parts = self._before.heard_at.keys() | self._heard_s.keys()
        return Register(now, {p: {h: round(x.at, 1) for h, x in self.of(p, 0, now_s, now).items()} for p in parts})
