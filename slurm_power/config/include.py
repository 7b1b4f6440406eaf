"""Joins a config and the files that it includes into one text.

That text is a whole config by itself. So it is what hosts compare, fetch, bundle and keep as their last good copy.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from slurm_power.config.mistakes import IncludeStart
from slurm_power.config.text import MAX_BYTES, ConfigError, parse_toml, read_config_text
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
