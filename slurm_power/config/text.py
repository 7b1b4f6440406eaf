"""Reads a config file as text, and parses that text as TOML with messages that name the line."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_power.config.mistakes import IncludeStart, start_of
from slurm_power.errors import SlurmPowerError
from slurm_power.text import encoding_of, quoted

MAX_BYTES = 8 * 2**20


class ConfigError(SlurmPowerError):
    pass


def read_config_text(path: Path, *, is_included: bool = False) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        step = "name the config with --config or SLURM_POWER_CONF"
        if is_included:
            step = "put it there, or correct the name"
        raise ConfigError(f"cannot read {path}: {error.strerror}; {step}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES // 2**20} MB; is it the right file?")
    try:
        text = data.decode(encoding_of(data)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: byte {data[error.start]:#x} is not UTF-8; save it as UTF-8") from None
    if not text.strip() and not is_included:  # as a failed copy leaves it; as the defaults, it would lift every cap
        raise ConfigError(f'{path} is empty; restore it, or write mode = "off" in the config to switch off')
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def parse_toml(text: str, name: str, starts: Sequence[IncludeStart] = ()) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(_syntax_mistake(str(error), text, name, starts)) from None
    except RecursionError:
        raise ConfigError(f"{name}: its brackets nest too deep; is it the right file?") from None


def _syntax_mistake(message: str, text: str, name: str, starts: Sequence[IncludeStart]) -> str:
    lines = text.split("\n")
    match = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", message)
    number = int(match[1]) if match and match[1] else len(lines)
    line = lines[number - 1].strip()
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        step = 'replace the curly quotes with straight ones (")'
    elif re.search("[\u00a0\u200b\ufeff]", lines[number - 1]):
        step = "retype it, since it holds an invisible character"
    elif "twice" in message or "overwrite" in message:
        step = "give each key and [table] once"
    else:
        step = 'write key = value, with text and powers in quotes, as in max = "700W"'
    cause = message[: match.start()] if match else message
    start = start_of(number, name, starts)
    return f"{start.name}:{number - start.line + 1}: not TOML ({cause}): {quoted(line)}; {step}"
