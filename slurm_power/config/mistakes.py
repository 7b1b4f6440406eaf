"""Turns validation errors into lines that give the file and line, the value, and the next step."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from slurm_power.config.schema import Config
from slurm_power.config.tree import KeyPath
from slurm_power.text import printable, quoted

_MAX_SHOWN = 50


class IncludeStart(NamedTuple):
    """Where an included file begins in the joined text."""

    line: int
    name: str


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The table that a key holds, alone or in a list. There are several where its `type` chooses among them."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def type_name(section: type[BaseModel]) -> str:
    return str(get_args(section.model_fields["type"].annotation)[0])


def _follow(path: KeyPath) -> tuple[KeyPath, list[type[BaseModel]]]:
    """The path as the file has it, and the tables that it may hold. pydantic's also names each chosen `type`."""
    key_path: KeyPath = ()
    sections: list[type[BaseModel]] = [Config]
    for key in path:
        if len(sections) > 1 and isinstance(key, str):
            sections = [section for section in sections if type_name(section) == key]
            continue
        key_path += (key,)
        if sections and isinstance(key, str):
            field = sections[0].model_fields.get(key)
            sections = sections_in(field.annotation) if field else []
    return key_path, sections


def _unknown_key(path: KeyPath) -> str:
    keys = [key for section in _follow(path[:-1])[1] for key in section.model_fields]
    given = str(path[-1]).lower()
    if f"{given}_file" in keys:
        return f"every user can read this file; put the value in a root-only file, and name that in {given}_file"
    if given == "include" and len(path) > 1:
        return "here it is a key of the table above; move it to the top of the config's own file"
    close = difflib.get_close_matches(given, keys, n=1)
    return "unknown key; " + (f"did you mean {close[0]}?" if close else f"use {', '.join(keys)}")


def _shown(value: Any) -> str:
    return quoted(value) if isinstance(value, str) else printable(repr(value), 60)


def explain(error: ErrorDetails) -> tuple[KeyPath, str]:
    """Return where the error is, and what to say about it."""
    key_path, sections = _follow(tuple(part for part in error["loc"] if part != "[key]"))
    kind, value = error["type"], error["input"]
    table = _dotted(tuple(key for key in key_path if isinstance(key, str)))
    if kind == "extra_forbidden":
        return key_path, _unknown_key(error["loc"])
    if kind in ("union_tag_not_found", "union_tag_invalid") and isinstance(value, dict):
        problem = f"{_shown(value['type'])} is not allowed" if "type" in value else "missing"
        return (*key_path, "type"), f"{problem}; write one of {', '.join(map(type_name, sections))}"
    if kind == "missing":
        return key_path, "missing; add it"
    if kind == "value_error":
        return key_path, printable(error["msg"].removeprefix("Value error, "), 300)
    if kind == "tuple_type" and sections:
        return key_path, f"this is a list of tables; head each one [[{table}]]"
    if kind in ("model_type", "model_attributes_type", "union_tag_not_found"):
        return key_path, f"this is one table; head it [{table}]"
    if kind == "too_short":
        return key_path, f"{_shown(value)} names nothing; add a name, or remove the key"
    rule = error["msg"].replace("Input should", "it must").replace("a valid tuple", "a list, in [brackets]")
    return key_path, f"{_shown(value)} is not allowed; {rule}"


def _dotted(key_path: KeyPath) -> str:
    parts = (f".{key}" if isinstance(key, str) else f"[{key + 1}]" for key in key_path)
    return printable("".join(parts).removeprefix("."), 120)


def _line_numbers(text: str) -> dict[KeyPath, int]:
    """Where each table and key starts. tomllib keeps no positions, and the nearest line is good enough."""
    numbers: dict[KeyPath, int] = {}
    entries: Counter[KeyPath] = Counter()
    table: KeyPath = ()
    for number, line in enumerate(text.split("\n"), start=1):
        if header := re.match(r"\s*(\[\[?)\s*([\w.-]+)\s*\]", line):
            table = ()
            *outer, last = header[2].split(".")
            for key in outer:
                table += (key,)
                if entries[table]:
                    table += (entries[table] - 1,)
            table += (last,)
            numbers.setdefault(table, number)
            if header[1] == "[[":
                entries[table] += 1
                table += (entries[table] - 1,)
                numbers[table] = number
        elif assignment := re.match(r"\s*([\w.-]+)\s*=", line):
            numbers.setdefault((*table, *assignment[1].split(".")), number)
    return numbers


def start_of(line: int, name: str, starts: Sequence[IncludeStart]) -> IncludeStart:
    """The start of the file that holds this line of the joined text."""
    return next((start for start in reversed(starts) if start.line <= line), IncludeStart(1, name))


def describe(mistakes: Iterable[tuple[KeyPath, str]], text: str, name: str, starts: Sequence[IncludeStart] = ()) -> str:
    numbers = _line_numbers(text)

    def line_of(key_path: KeyPath) -> int:
        return next((numbers[key_path[:n]] for n in range(len(key_path), 0, -1) if key_path[:n] in numbers), 1)

    found = [(line_of(key_path), key_path, why) for key_path, why in mistakes]
    found.sort(key=lambda mistake: (mistake[0], _dotted(mistake[1]), mistake[2]))
    lines = []
    for number, key_path, why in found[:_MAX_SHOWN]:
        start = start_of(number, name, starts)
        if len(key_path) > 1 and isinstance(position := key_path[1], int):  # Each file counts its tables from 1.
            earlier = sum(numbers.get((key_path[0], i), number) < start.line for i in range(position))
            key_path = (key_path[0], position - earlier, *key_path[2:])
        lines.append(f"{start.name}:{number - start.line + 1}: {_dotted(key_path)}: {why}")
    if len(found) > _MAX_SHOWN:
        lines.append(f"{name}: and {len(found) - _MAX_SHOWN} more mistakes")
    return "\n".join(lines)
