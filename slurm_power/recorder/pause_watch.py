"""Events for the pauses that begin or end with nobody asking: one that runs out, and one that is presumed. No I/O."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurm_power.config.types import PartName
from slurm_power.history.records import Event
from slurm_power.service.pause import Pause, pause_event, unpause_event

# A file server that is slow for a moment is not worth an alert.
_PRESUMED_GRACE_S = 30.0


class PauseWatch:
    """Makes the events for a pause that runs out, and for one that is presumed since its file cannot be read."""

    def __init__(self) -> None:
        self._presumed_at: dict[PartName, float] = {}
        self._alerted: set[PartName] = set()
        self._ended: dict[PartName, Pause] = {}

    def tell(self, part: PartName, pause: Pause | None, now: float) -> Iterator[Event]:
        """The events that are due. `pause` is the part's latest pause, in force or not."""
        if pause and pause.is_presumed:
            if now - self._presumed_at.setdefault(part, now) >= _PRESUMED_GRACE_S and part not in self._alerted:
                self._alerted.add(part)
                yield pause_event(part, pause)
            return
        self._presumed_at.pop(part, None)
        if part in self._alerted:
            self._alerted.remove(part)
            if not (pause and pause.is_in_force(now)):
                yield unpause_event(part, "the shared folder can be read again")
        if pause and pause.ends_at and not pause.is_in_force(now) and self._ended.get(part) != pause:
            self._ended[part] = pause
            event = unpause_event(part, f"the pause by {pause.set_by} has run out")
            # The file stays, so after a restart this comes again; with the same id it counts once.
            yield replace(event, time=pause.ends_at, id=f"{part}-pause-{pause.set_at}")
