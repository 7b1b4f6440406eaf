"""Configs with a fence, made as a site would write them."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from slurm_power.config.load import parse_config
from slurm_power.fence.power import FenceError, power_off

PASSWORD = "c0rrect horse"
# So that no test reads this machine's own slurm.conf.
_NO_SLURM = '[slurm]\nconf = "/dev/null"\n'


def installed(name):
    if not (path := shutil.which(name, path="/usr/bin:/usr/sbin")):
        pytest.skip(f"{name} is not installed; run `make test-packages`")
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(part)}" for key, part in value.items()) + "}"
    return json.dumps(value, default=str)


def table(kind, nodes="gpu01", **keys):
    return "[[fence]]\n" + "".join(f"{k} = {_toml(v)}\n" for k, v in {"type": kind, "nodes": nodes, **keys}.items())


def fenced(kind, nodes="gpu01", **keys):
    return parse_config(_NO_SLURM + table(kind, nodes, **keys))


def documented(kind, changes):
    """The example in the docs, for one node, and with these texts replaced."""
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "faults.md").read_text() + (docs / "reference/faults.md").read_text()
    (text,) = (text for text in re.findall(r"(?s)```toml\n(.*?)```", page) if f'type = "{kind}"' in text)
    for old, new in {"gpu[01-64]": "gpu01", **changes}.items():
        assert old in text
        text = text.replace(old, str(new))
    return parse_config(_NO_SLURM + text)


def failure(config, node="gpu01"):
    began_s = time.monotonic()
    with pytest.raises(FenceError) as caught:
        power_off(config, node)
    message = str(caught.value)
    assert time.monotonic() - began_s < config.fence[0].timeout_s + 5
    assert message.startswith(f"{node}'s fence: ")
    assert "; " in message, "it names no next step"
    assert message.isprintable()
    assert PASSWORD not in message
    return message
