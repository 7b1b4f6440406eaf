"""Reads the config and the files that it includes, validates them, and reloads them when they change."""

import contextlib
import hashlib
import json
import logging
import re
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from slurm_power.config.fence import fence_mistakes
from slurm_power.config.location import find_config
from slurm_power.config.metrics import port_mistakes
from slurm_power.config.mistakes import IncludeStart, describe, explain
from slurm_power.config.schema import Config
from slurm_power.config.text import MAX_BYTES, parse_toml, read_config_text
from slurm_power.config.text import ConfigError as ConfigError
from slurm_power.config.tree import tree_mistakes
from slurm_power.text import printable, quoted

_KEY = re.compile(r"""(?m)^[ \t]*["']?include["']?[ \t]*=(?:\s*\[(?:"[^"\n]*"|'[^'\n]*'|#.*|[^]"'#])*+\])?.*""")


@dataclass(frozen=True)
class ConfigFile:
    """The config's own file, before those that it includes are read."""

    path: Path
    text: str  # with `include` made a comment
    names: tuple[str, ...] = ()
    line: int = 0  # of `include`

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        text = read_config_text(path)
        if not (key := _KEY.search(text)) or (given := parse_toml(text, str(path)).get("include")) is None:
            return cls(path, text)
        names, line = [given] if isinstance(given, str) else given, text.count("\n", 0, key.start()) + 1
        if not isinstance(names, list) or not all(isinstance(n, str) and n and n.isprintable() for n in names):
            shown = printable(repr(given), 60)
            raise ConfigError(f'{path}:{line}: include: {shown} names no file; write include = "tree.toml"')
        comment = "# " + key[0].replace("\n", "\n# ")
        return cls(path, text[: key.start()] + comment + text[key.end() :], tuple(names), line)

    def included(self, root: Path = Path("/")) -> list[Path]:
        """The included files' paths. `root` is the root folder of the image that holds the config."""
        return [root / name.lstrip("/") if name.startswith("/") else self.path.parent / name for name in self.names]

    def joined(self, root: Path = Path("/")) -> tuple[str, list[IncludeStart]]:
        """One text that is a whole config, for hosts to compare, fetch and keep; and where each file starts in it."""
        text, starts = self.text, []
        for name, path in zip(self.names, self.included(root), strict=True):
            text += f"\n\n# From {json.dumps(name)}:\n"
            starts.append(IncludeStart(text.count("\n") + 1, str(path)))
            text += self._read_tree(path)
            if len(text.encode()) > MAX_BYTES:
                raise ConfigError(f"{self.path} with {path} is larger than {MAX_BYTES // 2**20} MB; is that right?")
        return text, starts

    def _read_tree(self, path: Path) -> str:
        try:
            text = read_config_text(path, is_included=True)
        except ConfigError as error:
            if str(error).startswith(f"{path}:"):  # It has a line of its own.
                raise
            raise ConfigError(f"{self.path}:{self.line}: include: {error}") from None
        tables = parse_toml(text, str(path))
        if not tables:  # As a generator that has failed leaves it. With no tree there would be no safe caps.
            raise ConfigError(f"{self.path}:{self.line}: include: {path} holds no power tree; generate it again")
        first = re.search(r"(?m)^[ \t]*([^#\s])", text)
        for key, value in tables.items():
            # A key above the first heading would become part of the table before it.
            if key not in ("device", "hardware") or not isinstance(value, list) or not first or first[1] != "[":
                found = re.search(rf"(?m)^[ \t\[\"']*{re.escape(key)}\b", text)
                line = text.count("\n", 0, found.start() if found else 0) + 1
                rule = "an included file holds only tables headed [[device]] or [[hardware]]"
                raise ConfigError(f"{path}:{line}: {quoted(key)}: {rule}; move anything else to {self.path}")
        return text


def load_config(given: Path | None = None) -> Config:
    return load_with_text(find_config(given))[0]


def load_with_text(path: Path, root: Path = Path("/")) -> tuple[Config, str]:
    """Return the config and its text, with the included files joined to it."""
    text, starts = ConfigFile.read(path).joined(root)
    return parse_config(text, str(path), starts), text


def load_contact(given: Path | None = None) -> Config:
    """Load only what it takes to reach the daemons. They survive a mistake elsewhere, and so must their clients."""
    path = find_config(given)
    text = read_config_text(path)
    try:
        tables = tomllib.loads(text)
        wanted: dict[str, Any] = {key: tables[key] for key in ("version", "controller", "slurm") if key in tables}
        if isinstance(paths := tables.get("paths"), dict) and "key" in paths:
            wanted["paths"] = {"key": paths["key"]}
        return Config.model_validate(wanted)
    except (tomllib.TOMLDecodeError, RecursionError, ValidationError):
        return parse_config(text, str(path))  # for its message


def parse_config(text: str, name: str = "config", starts: Sequence[IncludeStart] = ()) -> Config:
    """Report every mistake at once, each with its file and line. `text` and `starts` are as `ConfigFile` joins them."""
    try:
        config = Config.model_validate(parse_toml(text, name, starts))
    except RecursionError:
        raise ConfigError(f"{name}: its brackets nest too deep; is it the right file?") from None
    except ValidationError as error:
        raise ConfigError(describe(map(explain, error.errors()), text, name, starts)) from None
    if config.include:
        raise ConfigError(f'{name}: include was not followed; write it plainly, as in include = "tree.toml"')
    mistakes = [
        *tree_mistakes(config.device, config.hardware),
        *port_mistakes(config.metrics, config.controller),
        *fence_mistakes(config.fence),
    ]
    if mistakes:
        raise ConfigError(describe(mistakes, text, name, starts))
    return config


def config_digest(text: str) -> str:
    """A hash that is the same for two files that differ only in comments, spacing and order."""
    return hashlib.sha256(json.dumps(tomllib.loads(text), sort_keys=True, default=str).encode()).hexdigest()[:16]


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
