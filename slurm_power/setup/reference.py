"""The config's keys as tables, for the man page and for docs/reference/configuration.md."""

import json
from collections.abc import Iterator
from inspect import cleandoc
from typing import NamedTuple, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from slurm_power.config.mistakes import sections_in, type_name
from slurm_power.config.schema import Config


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, (), {}) else f"`{json.dumps(field.default, default=str)}`"


class Table(NamedTuple):
    """In Markdown."""

    heading: str
    about: str
    rows: list[tuple[str, str, str]]  # key, default, meaning


def tables(section: type[BaseModel] = Config, path: str = "", heading: str = "Top level") -> Iterator[Table]:
    inner = {key: sections_in(field.annotation) for key, field in section.model_fields.items()}
    rows = [(key, _default(f), f.description or "") for key, f in section.model_fields.items() if not inner[key]]
    yield Table(heading, " ".join(cleandoc(section.__doc__ or "").split()), rows)
    for key, choices in inner.items():
        for table in choices:
            name = f"{path}.{key}".removeprefix(".")
            is_list = get_origin(section.model_fields[key].annotation) is tuple
            choice = f' with `type = "{type_name(table)}"`' if len(choices) > 1 else ""
            yield from tables(table, name, (f"`[[{name}]]`" if is_list else f"`[{name}]`") + choice)
