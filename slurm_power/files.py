"""Files that survive `kill -9`: atomic writes, locks and versioned state."""

import fcntl
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from slurm_power.errors import SlurmPowerError

log = logging.getLogger(__name__)
T = TypeVar("T")

STATE_VERSION = 1


def make_folder(path: Path, mode: int = 0o755) -> Path:
    """Like `mkdir -p`, but what it creates has the same modes under any umask."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        path.chmod(mode)
    return path


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600, durable: bool = False) -> None:
    """Readers see the old content or the new. `durable` content also survives a power cut."""
    temporary = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class LockBusyError(SlurmPowerError):
    pass


@contextmanager
def locked(path: Path, timeout_s: float) -> Iterator[None]:
    """Exclude other processes and other threads. The lock dies with its holder."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    deadline_s = time.monotonic() + timeout_s
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline_s:
                    raise LockBusyError(f"{path} is held by another process") from None
                time.sleep(0.002)
        yield
    finally:
        os.close(descriptor)


class VersionedJson(msgspec.Struct):
    version: int
    data: msgspec.Raw


class StateFile(Generic[T]):
    """One value kept as versioned JSON. While the disk refuses writes, the newest value lives in memory."""

    def __init__(
        self,
        path: Path,
        kind: type[T],
        empty: Callable[[], T],
        *,
        durable: bool = True,
        upgrades: Sequence[Callable[[Any], Any]] = (),
    ) -> None:
        """Each of `upgrades` takes the decoded JSON of one version to the next, beginning with version 1."""
        self._upgrades = upgrades
        self._version = STATE_VERSION + len(upgrades)
        self.path = path
        self._kind = kind
        self._empty = empty
        self._durable = durable
        self._on_disk: bytes | None = None
        self._unsaved: bytes | None = None
        self._last: T | None = None
        self._is_unreadable = False

    def load(self) -> T:
        """A missing file gives the empty value. So does a damaged one, which is set aside."""
        try:
            if self._unsaved is None:
                self._on_disk = self.path.read_bytes()
            envelope = msgspec.json.decode(self._unsaved or self._on_disk or b"", type=VersionedJson)
            if envelope.version > self._version:
                raise SlurmPowerError(
                    f"{self.path} has format version {envelope.version}, from a newer slurm-power; upgrade this host"
                )
            return msgspec.json.decode(self._upgraded_json(envelope), type=self._kind)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except msgspec.DecodeError as error:
            aside = self.path.with_suffix(".damaged")
            log.error("%s is damaged (%s); starting afresh and keeping it as %s", self.path, error, aside)
            self.path.replace(aside)
        self._on_disk = None
        return self._empty()

    def _upgraded_json(self, envelope: VersionedJson) -> bytes:
        data = bytes(envelope.data)
        for upgrade in self._upgrades[max(0, envelope.version - STATE_VERSION) :]:
            try:
                data = msgspec.json.encode(upgrade(msgspec.json.decode(data)))
            except (LookupError, TypeError, AttributeError) as error:
                raise msgspec.DecodeError(f"it is not of version {envelope.version}: {error!r}") from None
        return data

    def load_or_last_saved(self) -> T:
        """Like `load`, but if the disk fails, return the last saved value. Saves then fail until a load works."""
        try:
            value, self._is_unreadable = self.load(), False
        except OSError as error:
            if not self._is_unreadable:
                log.error("cannot read %s: %s; check that disk", self.path, error.strerror)
            self._is_unreadable = True
            return self._last if self._last is not None else self._empty()
        return value

    def save(self, value: T) -> bool:
        """Return whether the value is on disk."""
        self._last = value
        if self._is_unreadable:
            return False
        data = msgspec.json.encode({"version": self._version, "data": value})
        try:
            if data != self._on_disk:
                make_folder(self.path.parent)
                write_atomically(self.path, data, durable=self._durable)
        except OSError as error:
            if self._unsaved is None:
                log.error("cannot write %s: %s; free some space there", self.path, error.strerror)
            self._unsaved = data
            return False
        self._on_disk, self._unsaved = data, None
        return True
