"""A node's GPUs as gres.conf and slurm.conf list them, which is what the numbers in SLURM_JOB_GPUS count."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from slurm_power.errors import SlurmPowerError
from slurm_power.slurm import hostlist
from slurm_power.slurm.client import Slurm

FULL_FROM = (26, 5)
_DETECTORS: dict[Path, str] = {}  # by slurm.conf, so that slurmctld is asked once
_MAX_INCLUDE_DEPTH = 8
_MAX_GPUS = 1024  # Slurm's own limit for one node
_GPUS = re.compile(r"(?i)(?:^|,)gpu(?::(?!no_consume)([^:,]+))??(?::no_consume)?(?::([0-9]+))?(?=,|$)")

_Files = tuple[str, ...]


class GresGpu(NamedTuple):
    """One GPU or MIG slice."""

    kind: str  # its type, in lower case; empty if it has none
    files: _Files  # empty if autodetection is to find it


@dataclass(frozen=True)
class GresGpus:
    """`devices` has those that the node's Gres= takes. With no autodetection, they are in Slurm's order."""

    autodetect: str | None
    devices: tuple[GresGpu, ...]


def read_as_slurmd(slurm: Slurm, node: str) -> GresGpus:
    """`full` tries NVML first, but only a slurmd that was built with it can, and the two number GPUs differently."""
    gres = read_gres_conf(slurm.conf.with_name("gres.conf"), node, slurm.conf)
    if gres.autodetect != "full":
        return gres
    if slurm.conf not in _DETECTORS:
        folders = slurm.config().get("PluginDir").split(":")
        built = (kind for kind in ("nvml", "nvidia") for folder in folders if Path(folder, f"gpu_{kind}.so").exists())
        _DETECTORS[slurm.conf] = next(built, "full") if slurm.version() >= FULL_FROM else "full"
    return GresGpus(_DETECTORS[slurm.conf], gres.devices)


def _node_lines(path: Path, node: str) -> tuple[str | None, list[GresGpu]]:
    """The node's AutoDetect, and the GPUs that are listed for it."""
    for_all = for_node = None
    listed: list[GresGpu] = []
    for place, keys in _lines(path, depth=0):
        try:
            if "nodename" in keys and node not in hostlist.expand(keys["nodename"]):
                continue
            if "autodetect" in keys and keys.keys() == {"autodetect"}:
                for_all = keys["autodetect"].lower()
            elif "autodetect" in keys:
                for_node = keys["autodetect"].lower()
            if keys.get("name", "").lower() == "gpu":
                listed += [GresGpu(keys.get("type", "").lower(), files) for files in _devices(keys)]
        except ValueError as error:
            raise SlurmPowerError(f"{place}: {error}") from None
    return for_node or for_all, listed


def read_gres_conf(path: Path, node: str, slurm_conf: Path) -> GresGpus:
    """A dynamic node for which gres.conf says nothing has AutoDetect=full, on releases that know it."""
    is_needed = path.exists() or _wanted(slurm_conf, node) is not None
    autodetect, listed = _node_lines(path, node) if is_needed else (None, [])
    if not (autodetect or listed) and _wanted(slurm_conf, node) is None:
        return GresGpus("full", ())
    if autodetect == "off":
        autodetect = None
    if not autodetect and len({gpu.kind for gpu in listed}) < 2:
        return GresGpus(None, tuple(listed))
    if wanted := _wanted(slurm_conf, node):
        return GresGpus(autodetect, tuple(gpu for gpu in _taken(listed, wanted) if autodetect or gpu.files))
    if not autodetect:
        raise SlurmPowerError(
            f"{node} has several types of GPU, which Slurm numbers in the order of its Gres=; give that in {slurm_conf}"
        )
    return GresGpus(autodetect, tuple(listed))


def _taken(listed: list[GresGpu], wanted: list[tuple[str, int]]) -> Iterator[GresGpu]:
    """Each type takes the first of its lines in gres.conf. A Gres= with no type takes any, and drops their types."""
    counts: Counter[str] = Counter()
    for kind, count in wanted:
        counts[kind] += count
    for kind, count in counts.items():
        files = [gpu.files for gpu in listed if kind in ("", gpu.kind)][:count]
        yield from (GresGpu(kind, each) for each in files)
        yield from repeat(GresGpu(kind, ()), min(count, _MAX_GPUS) - len(files))


def _wanted(slurm_conf: Path, node: str) -> list[tuple[str, int]] | None:
    """The types and counts in the node's Gres=. None for a node that the file lacks, as it does a dynamic one."""
    gres = ""
    # A big cluster has a line for each node, and a prolog is waiting.
    is_wanted = re.compile(rf'(?i)\s*(?:include\s|nodename\s*=\s*"?(?:default|\S*(?:\[|{re.escape(node)})))').match
    try:
        for _, keys in _lines(slurm_conf, 0, is_wanted):
            if keys.get("nodename", "").lower() == "default":
                gres = keys.get("gres", gres)
            elif node in hostlist.expand(keys.get("nodename", "")):
                return [(kind.lower(), int(count or 1)) for kind, count in _GPUS.findall(keys.get("gres", gres))]
    except (SlurmPowerError, ValueError):
        return []
    return None


def _devices(keys: dict[str, str]) -> list[_Files]:
    if "multiplefiles" in keys:
        return [tuple(hostlist.expand(keys["multiplefiles"]))]
    return [(file,) for file in hostlist.expand(keys.get("file") or keys.get("files") or "")]


def _lines(path: Path, depth: int, is_wanted: Callable[[str], object] = bool) -> Iterator[tuple[str, dict[str, str]]]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SlurmPowerError(f"cannot read {path}: {error.strerror}; it numbers this node's GPUs") from None
    pending = ""
    for number, raw in enumerate([*text.splitlines(), ""], start=1):
        line = pending + re.split(r"(?<!\\)#", raw)[0].rstrip()
        pending = line[:-1] if line.endswith("\\") else ""
        if line.endswith("\\") or not is_wanted(line):
            continue
        try:
            words = shlex.split(re.sub(r"\s*=\s*", "=", line))
        except ValueError:
            raise SlurmPowerError(f"{path}:{number}: a quote is not closed; close it") from None
        if len(words) == 2 and words[0].lower() == "include":
            if depth >= _MAX_INCLUDE_DEPTH:
                raise SlurmPowerError(f"{path}:{number}: Include nests too deep; look for a loop")
            yield from _lines(path.parent / words[1], depth + 1, is_wanted)
        elif words:
            pairs = (word.partition("=") for word in words)
            yield f"{path}:{number}", {key.lower(): value for key, _, value in pairs}
