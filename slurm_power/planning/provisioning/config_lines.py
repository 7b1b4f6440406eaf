"""A plan as lines for slurm-power.toml. No I/O."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from slurm_power.config.power import Device
from slurm_power.config.schema import Config
from slurm_power.planning.provisioning.hall import Cord, Hall
from slurm_power.planning.provisioning.packing import Packing
from slurm_power.planning.provisioning.search import Plan
from slurm_power.planning.schedule.tables import Schedule, Table
from slurm_power.slurm import hostlist


def _as_configured(plan: Plan) -> Packing:
    """A tree goes on listing its idle nodes, and safe caps allow for their work."""
    packing = plan.best.packing
    if packing.hall.tree and packing.hall.is_installed:
        return replace(packing, nodes=tuple(place.installed or 0 for place in packing.hall.places))
    return packing


def safe_cap_w(plan: Plan, config: Config) -> int:
    """The lowest that `config check` will show for these lines, were dimmerd enforced on the planned nodes alone."""
    packing = _as_configured(plan)
    hall, trigger = packing.hall, config.dimmer.trigger_percent / 100
    levels_w = [
        packing.gpu_w + (limit.budget_w * trigger - packing.load_w(limit)) / gpus
        for limit in hall.limits
        if (gpus := sum(share * packing.nodes[i] * hall.places[i].gpus for i, share in limit.shares.items()))
    ]
    return max(0, math.floor(min(*levels_w, _gpu_max_w(plan)) + 1e-6))


def _gpu_max_w(plan: Plan) -> float:
    """The curves are taken to end at the GPU's maximum, unless a higher one is known."""
    question = plan.question
    return question.hardware.gpu_max if question.hardware else max(question.mix.highest_w, question.max_cap_w or 0)


def idle_names(plan: Plan) -> str:
    packing = plan.best.packing
    pairs = zip(packing.hall.places, packing.nodes, strict=True)
    return hostlist.fold(name for place, running in pairs if place.installed for name in place.names[running:])


def config_lines(plan: Plan, config: Config) -> str:
    """`config` is the tree's, or the defaults."""
    hall = plan.question.hall
    blocks = [_caps(plan, config)]
    if (safe_w := safe_cap_w(plan, config)) < config.dimmer.floor_w("flexible", _gpu_max_w(plan)):
        blocks.append(f'[dimmer]\nfloor = "{safe_w}W"    # the safe cap, which is below the usual floor')
    if hall.tree and hall.is_installed:
        if idle := idle_names(plan):
            blocks.append(f"# Keep jobs off {idle}, which the plan leaves idle.")
    elif sum(plan.best.packing.nodes) > hostlist.MAX_HOSTS:
        blocks.append(f"# A config holds up to {hostlist.MAX_HOSTS:,} nodes, so the tree is left out.")
    else:
        advice = "The node names are made up; put in Slurm's." + " Add the meters again." * any(
            device.meter for device in config.device
        )
        if idle_nodes := plan.best.packing.idle_nodes:
            advice += f"\n# Keep jobs off the other {idle_nodes:,}, which the plan leaves idle."
        blocks.append(f"# {advice}\n{_schedule(plan).toml()}")
    return "\n\n".join(blocks)


def _caps(plan: Plan, config: Config) -> str:
    hall, cap_w, caps = plan.question.hall, plan.best.cap_w, config.caps
    lines = ["[caps]"]
    if hall.tree and any(hall.tree.hardware[node].gpus for node in hall.kept):
        lines = ["[[caps.rule]]", 'partition = "planned"    # put in the partition of the planned nodes']
    advice = "Once dimmerd is enforced, raise it, so that jobs can use spare watts."
    if plan.best.packing.gpu_w < cap_w - 1:
        advice = "Only with dimmerd enforced: GPUs that draw all of it may pass the budget."
    lines.append(f'max = "{cap_w}W"    # {advice}')
    if caps.min and caps.min > cap_w:
        lines.append(f'min = "{cap_w}W"')
    if caps.default and not (caps.min or 0) <= caps.default.watts(cap_w) <= cap_w:
        lines.append(f'default = "{cap_w}W"')
    return "\n".join(lines)


def _schedule(plan: Plan) -> Schedule:
    packing, hall = plan.best.packing, plan.question.hall
    names, *by_place = _new_names(hall, packing.nodes)
    hardware: list[Table] = [
        {
            "nodes": names,
            "gpus": hall.places[0].gpus,
            "gpu_max": _gpu_max_w(plan),
            **({"gpu_min": kind.gpu_min} if (kind := plan.question.hardware) else {}),
            "overhead": round(packing.node_w(0) - hall.places[0].gpus * packing.gpu_w, 6),
        }
    ]
    if hall.tree:
        hardware += _kept_hardware(hall)
        devices = _tree_devices(hall, by_place)
    else:
        devices = list(_racks(packing, by_place))
    if hall.supply.budget_w:
        devices = _under_site(packing, devices, names)
    tables = [{key: value for key, value in table.items() if value} for table in devices]
    return Schedule(tables, hardware, defaultdict(list), [])


def _new_names(hall: Hall, counts: Sequence[int]) -> list[str]:
    """A hostlist of all, and then one for each place."""
    stems = itertools.chain(("gpu",), ("new" * length for length in itertools.count(1)))
    stem = next(stem for stem in stems if not any(node.startswith(stem) for node in hall.kept))
    ends = [0, *itertools.accumulate(counts)]
    width = len(str(ends[-1]))

    def named(first: int, last: int) -> str:
        if first < last:
            return f"{stem}[{first:0{width}}-{last:0{width}}]"
        return f"{stem}{last:0{width}}" if first == last else ""

    return [named(before + 1, last) for before, last in ((0, ends[-1]), *itertools.pairwise(ends))]


def _kept_hardware(hall: Hall) -> Iterator[Table]:
    assert hall.tree
    for kind in {id(kind): kind for kind in hall.tree.hardware.values()}.values():
        if nodes := hall.kept.intersection(kind.nodes):
            yield {"nodes": hostlist.fold(nodes)} | {
                key: getattr(kind, key) for key in ("gpus", "gpu_max", "gpu_min", "overhead")
            }


def _tree_devices(hall: Hall, by_place: list[str]) -> list[Table]:
    assert hall.tree
    hung: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))  # by device, then wiring
    for place, names in zip(hall.places, by_place, strict=True):
        for cord in place.cords:
            hung[cord.device][cord.wiring] += hostlist.expand(names)
    for device in hall.tree.devices.values():
        for node, cord in _cords(device):
            if node in hall.kept:
                hung[cord.device][cord.wiring].append(node)
    return [_device(device, hung[device.name]) for device in hall.tree.devices.values()]


def _cords(device: Device) -> Iterator[tuple[str, Cord]]:
    wirings = {node: lines for lines, nodes in device.phases.items() for node in nodes}
    return ((node, Cord(device.name, wirings.get(node))) for node in device.nodes)


def _device(device: Device, hung: dict[str | None, list[str]]) -> Table:
    keys = ["name", "parent", "feed", "budget", "other_load", "amps", "volts", *["power_factor"] * bool(device.amps)]
    return {key: getattr(device, key) for key in keys} | {
        "nodes": hostlist.fold(itertools.chain(*hung.values())),
        "phases": {lines: hostlist.fold(nodes) for lines, nodes in hung.items() if lines and nodes},
    }


def _racks(packing: Packing, by_place: list[str]) -> Iterator[Table]:
    """Those that the options describe, where they limit GPUs that are installed."""
    hall = packing.hall
    if hall.is_installed and hall.design.rack_budget_w:
        for i, names in enumerate(by_place):
            other_w = hall.design.rack_overhead_w + packing.place_w(i) - packing.nodes[i] * packing.node_w(i)
            rack = {"name": f"rack{i + 1}", "budget": hall.design.rack_budget_w, "other_load": round(other_w, 6)}
            yield rack | {"nodes": names}


def _under_site(packing: Packing, devices: list[Table], names: str) -> list[Table]:
    """Its other load is all of the plan's load that no node and no other device accounts for, such as cooling."""
    hall, limit = packing.hall, packing.hall.limits[-1]
    listed_w = sum(count * packing.node_w(i) for i, count in enumerate(packing.nodes))
    listed_w += sum(table["other_load"] for table in devices)
    if tree := hall.tree:
        kinds = (tree.hardware[node] for node in hall.kept)
        listed_w += sum(kind.overhead + kind.gpus * kind.gpu_max for kind in kinds)
    taken = {table["name"] for table in devices}
    name = next(name for name in ("site" + "0" * length for length in itertools.count()) if name not in taken)
    site = {"name": name, "budget": limit.budget_w, "other_load": max(0, int(packing.load_w(limit) - listed_w + 1e-3))}
    site["nodes"] = "" if devices else names
    return [site, *(table | {"parent": table.get("parent") or name} for table in devices)]
