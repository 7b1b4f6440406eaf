"""A queue on disk, where messages wait until their receiver confirms them."""

import contextlib
import logging
import os
import time
from pathlib import Path

from slurm_power.files import make_folder, write_atomically

log = logging.getLogger(__name__)

MAX_FILES = 10_000
_TRIM_EVERY = 100
_ALERT_SUFFIX = "-alert"


class Spool:
    """One file per message, so that several processes can add to it and `kill -9` tears nothing."""

    def __init__(self, folder: Path, max_files: int = MAX_FILES) -> None:
        self.folder = folder
        self._max_files = max_files
        self._puts = 0

    def put(self, data: bytes, *, is_alert: bool = False) -> bool:
        """Return whether it was kept. A full disk costs history, never the caller's work."""
        name = f"{time.time_ns():020d}-{os.urandom(4).hex()}{_ALERT_SUFFIX if is_alert else ''}"
        try:
            make_folder(self.folder, 0o700)
            write_atomically(self.folder / name, data)
            if self._puts % _TRIM_EVERY == 0:
                self._trim()
        except OSError as error:
            log.error("cannot write to %s: %s; free some space there", self.folder, error.strerror)
            return False
        self._puts += 1
        return True

    def names(self) -> list[str]:
        """Oldest first."""
        try:
            return sorted(name for name in os.listdir(self.folder) if not name.startswith("."))
        except OSError:
            return []

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self.folder / name).read_bytes()
        return None

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def _trim(self) -> None:
        """Alerts have room of their own, so that routine records never push one out."""
        names = self.names()
        alerts = [name for name in names if name.endswith(_ALERT_SUFFIX)]
        others = [name for name in names if not name.endswith(_ALERT_SUFFIX)]
        if surplus := alerts[: -self._max_files] + others[: -self._max_files]:
            log.warning("%s is full; dropping its %d oldest records", self.folder, len(surplus))
            for name in surplus:
                self.remove(name)
