"""The examples of docs/reference/meters.md, and what `doctor` says of them."""

import re
from pathlib import Path

from slurm_power.config.load import parse_config
from slurm_power.setup.doctor.endpoints import read_meters

_PAGE = Path(__file__).parents[2] / "docs/reference/meters.md"


def changed(text, changes):
    for old, new in changes.items():
        assert old in text, f"the example no longer has {old}"
        text = text.replace(old, new)
    return text


def example(kind, changes):
    (text,) = (text for text in re.findall(r"(?s)```toml\n(.*?)```", _PAGE.read_text()) if f'type = "{kind}"' in text)
    return changed(text, changes)


def doctor(*tables):
    return [(finding.level, finding.message) for finding in read_meters(parse_config("\n".join(tables)))]
