"""Reads the config and the files that it includes, validates them, and reloads them when they change."""

import hashlib
import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from slurm_power.config.fence import fence_mistakes
from slurm_power.config.include import ConfigFile
from slurm_power.config.location import find_config
from slurm_power.config.metrics import port_mistakes
from slurm_power.config.mistakes import IncludeStart, describe, explain
from slurm_power.config.schema import Config
from slurm_power.config.text import ConfigError as ConfigError
from slurm_power.config.text import parse_toml, read_config_text
from slurm_power.config.tree import tree_mistakes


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
