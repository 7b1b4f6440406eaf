"""The names in a file against those in the config."""

import difflib
import re
from collections.abc import Collection, Iterable

from slurm_power.config.tree import PowerTree
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted


def matched(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """By each name that means one of `known`, that one. Exporters add a domain or a port, and sheets add spaces."""
    exact, by_key = set(known), {_key(name): name for name in known}
    found = {
        name: name if name in exact else by_key.get(_key(name)) or by_key.get(_key(re.split("[.:]", name)[0]))
        for name in names
    }
    return {name: meant for name, meant in found.items() if meant}


def _key(name: str) -> str:
    return re.sub(r"[\s/]+", "-", name.casefold())


def listed(names: Iterable[str]) -> str:
    return printable(hostlist.fold(filter(None, names)), 200) or "one with no name"


def device_named(tree: PowerTree, name: str) -> str:
    if found := matched([name], tree.devices):
        return found[name]
    close = difflib.get_close_matches(name, tree.devices, 1)
    step = f"did you mean {close[0]}?" if close else f"it has {listed(tree.devices)}"
    raise SlurmPowerError(f"the config has no device {quoted(name)}; {step if tree.devices else 'add a [[device]]'}")
