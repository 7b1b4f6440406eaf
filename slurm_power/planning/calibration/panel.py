"""What is compared: the meter's series, the panel that it is on, and the samples of that panel's nodes. No I/O."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from slurm_power.config.power import Device, Hardware
from slurm_power.config.schema import Config
from slurm_power.config.tree import PowerTree
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.labels import check_spelled_once, listed, matched
from slurm_power.inputs.series.series import Recording, Series, TimeGrid
from slurm_power.planning.calibration import RefusedError
from slurm_power.text import quoted


class NodeDescription(NamedTuple):
    """For a site that has no config yet."""

    per_node: int
    max_w: float
    budget_w: float | None = None  # It needs `host_w`, since samples do not tell GPUs from their host.
    host_w: float | None = None


@dataclass(frozen=True, kw_only=True)
class CalibrationRequest:
    config: Config | None = None  # needed if `devices` are to be looked up
    devices: tuple[str, ...] = ()  # one for each feed
    gpus: NodeDescription | None = None  # in place of a config
    cap_w: float | None = None  # in force while the samples were taken; None for the safe cap
    meter: str | None = None
    only: Collection[str] | None = None
    excluded: Collection[str] = ()
    offset_s: float | None = None
    other_w: float | None = None
    overhead_from: Literal["meter", "supplies"] = "meter"


@dataclass(frozen=True)
class Panel:
    request: CalibrationRequest
    config: Config  # made up, if the request describes the nodes
    names: tuple[str, ...]  # one for each feed
    sampled: list[str]  # those of its nodes that have samples
    found_w: int = 0  # other load that the meter showed, and that has been added to the config

    @property
    def name(self) -> str:
        return ",".join(self.names)

    @property
    def has_supplies_overhead(self) -> bool:
        """Whether the config's overhead came from the supplies that were sampled."""
        gpus = self.request.gpus
        return self.request.overhead_from == "supplies" or (gpus is not None and gpus.host_w is None)


def described_panel(request: CalibrationRequest, nodes: int, peak_w: float, found_other_w: float) -> Panel:
    """If no budget is given, today's cap is taken to fill it by the nodes' own figures."""
    gpus, name = request.gpus, next(iter(request.devices), "panel")
    assert gpus
    names, gpus_w = [f"n{number}" for number in range(nodes)], gpus.per_node * (request.cap_w or gpus.max_w)
    overhead_w = max(0.0, peak_w / nodes - gpus_w) if gpus.host_w is None else gpus.host_w
    other_w = max(0.0, found_other_w)
    full_w = nodes * (gpus_w + overhead_w) + other_w
    budget_w = gpus.budget_w or math.ceil(full_w * 100 / Config().dimmer.trigger_percent)
    device = {"name": name, "budget": round(budget_w), "nodes": names, "other_load": math.floor(other_w)}
    kind = {"nodes": names, "gpus": gpus.per_node, "gpu_max": round(gpus.max_w), "overhead": round(overhead_w, 3)}
    config = Config(device=(Device.model_validate(device),), hardware=(Hardware.model_validate(kind),))
    return Panel(request, config, (name,), names)


def one_meter(recording: Recording, name: str | None, devices: Sequence[str]) -> Recording:
    """Its phases or other parts are added up, and so are the meters of several devices."""
    names, chosen = recording.names, recording.series
    if name or len(names) > 1:
        folded = {own.casefold() for own in names}
        asked = devices
        if name:
            asked = [name] if name.casefold() in folded else name.split(",")
        wanted = {own.strip().casefold() for own in asked}
        if not wanted or wanted - folded:
            has = f"has no series {quoted(name)}, only" if name else "has several series:"
            raise SlurmPowerError(f"{recording.source} {has} {listed(names)}; choose with --meter, like a or a,b")
        chosen = [series for series in chosen if series.name.casefold() in wanted]
    if len(chosen) > 1:
        grid = TimeGrid.of(replace(recording, series=chosen))
        # At the first part's own instants, so that a slow meter stays a slow one.
        times_s = chosen[0].times_s
        watts = grid.summed(chosen)[((times_s - grid.start_s) // grid.step_s).astype(int)]
        if (is_known := ~np.isnan(watts)).sum() < 2:
            raise SlurmPowerError(f"{recording.source} never has all parts of the meter at once; export their total")
        chosen = [Series(chosen[0].name, "", times_s[is_known], watts[is_known])]
    return replace(recording, series=chosen)


def some_nodes(recording: Recording, only: Collection[str] | None, excluded: Collection[str]) -> Recording:
    names = set(recording.names)
    for option, wanted in (("--nodelist", only or ()), ("--exclude", excluded)):
        if absent := set(wanted) - set(matched(names, wanted).values()):
            why = f"{recording.source} has no samples of {listed(absent)}, only of {listed(names)}"
            raise SlurmPowerError(f"{option}: {why}; correct the list")
    kept = (set(matched(names, only)) if only else names) - set(matched(names, excluded))
    if not kept:
        raise SlurmPowerError(f"--exclude leaves no node of {recording.source}; shorten it")
    return replace(recording, series=[series for series in recording.series if series.name in kept])


def nodes_of(recording: Recording, tree: PowerTree, devices: Sequence[str]) -> tuple[Recording, list[str]]:
    """The samples of the devices' nodes, and which of the tree's nodes they cover."""
    nodes, names, notes = nodes_on(tree, devices), recording.names, list(recording.notes)
    shown, known = ",".join(devices), matched(names, tree.hardware)
    if not known and len(names) in (1, len(nodes)):
        notes.append(f"The samples name no node of the config, and are taken to be those of all {shown}'s nodes.")
        return replace(recording, notes=notes), nodes
    on_devices = set(nodes)
    if not (kept := {name: node for name, node in known.items() if node in on_devices}):
        why = f"{recording.source} has {listed(names)}, but {shown} has {listed(nodes)}"
        raise SlurmPowerError(f"{why}; use Slurm's names in the file, or name another --device")
    sampled = list(set(kept.values()))
    check_spelled_once(recording.source, kept)
    if elsewhere := set(names) - set(kept):
        notes.append(f"Left out, as not on {shown}: {listed(elsewhere)}.")
    if absent := on_devices - set(sampled):
        notes.append(f"{listed(absent)} has no samples and counts as other load, so the bias may seem too low.")
    return Recording(recording.source, [s for s in recording.series if s.name in kept], notes), sampled


def nodes_on(tree: PowerTree, devices: Sequence[str]) -> list[str]:
    if bare := [device for device in devices if not tree.nodes_under[device]]:
        raise SlurmPowerError(f"{bare[0]} has no nodes in the config; name the panel that the meter is on")
    return list(dict.fromkeys(node for device in devices for node in tree.nodes_under[device]))


def check_all_cords(tree: PowerTree, devices: Sequence[str]) -> None:
    """Supplies share a node's load unevenly. On the lighter side, that would pass for nodes that read high."""
    paths = {path for node in nodes_on(tree, devices) for path in tree.paths[node]}
    for path in paths:
        if len(both := [name for name in path if name in devices]) > 1:
            raise SlurmPowerError(f"{both[0]} is below {both[1]}, whose meter sees it too; name only one of them")
    if others := sorted({path[0] for path in paths if set(path).isdisjoint(devices)}):
        why = f"the nodes of {','.join(devices)} also draw through {listed(others)}"
        step = "put every side's readings in the meter's file, and name them all, as in --device rpp1a,rpp1b"
        raise RefusedError("one_feed", f"{why}, and one side's meter cannot tell a bias from uneven sharing", step)
