"""Reloads the config when its file changes, or a file that it includes."""

import contextlib
import logging
import time
import tomllib
from pathlib import Path

from slurm_power.config.include import ConfigFile
from slurm_power.config.load import config_digest, parse_config
from slurm_power.config.schema import Config

log = logging.getLogger(__name__)

# An editor may save in two steps, and the first half of a config is often a valid config.
_SETTLE_S = 0.5


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class LiveConfig:
    """The config in force. After a bad edit, the last good one stays in force."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text, self.current, self.digest = self._load()
        self._seen, self._seen_s = self._loaded, time.monotonic()

    def _load(self) -> tuple[str, Config, str]:
        """Each file is stamped before it is read, so that one which is missing or bad is watched too."""
        self._loaded = {self.path: _stamp(self.path)}
        source = ConfigFile.read(self.path)
        self._loaded |= {path: _stamp(path) for path in source.included()}
        text, starts = source.joined()
        # The digest is made first, so that the config reuses its memory: a daemon never gives that back.
        with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):  # `parse_config` raises for these.
            digest = config_digest(text)
        return text, parse_config(text, str(self.path), starts), digest

    def refresh(self, *, force: bool = False) -> bool:
        """Return whether a new config came into force. Raise ConfigError once for each bad edit."""
        stamps, now_s = {path: _stamp(path) for path in self._loaded}, time.monotonic()
        if stamps != self._seen:
            self._seen, self._seen_s = stamps, now_s
        if not force and (stamps == self._loaded or now_s - self._seen_s < _SETTLE_S):
            return False
        text, config, digest = self._load()
        if (config.controller, config.paths) != (self.current.controller, self.current.paths):
            log.warning("%s: changes to [controller] and [paths] take effect at the next restart", self.path)
            config = config.model_copy(update={"controller": self.current.controller, "paths": self.current.paths})
        self.text, self.current, self.digest = text, config, digest
        return True
