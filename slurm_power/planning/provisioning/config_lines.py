"""Writes a plan as lines for slurm-power.toml. No I/O."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import tomlkit

from slurm_power.config.power import Device
from slurm_power.config.schema import Config
from slurm_power.planning.provisioning.packing import Packing
from slurm_power.planning.provisioning.search import CapPlan
from slurm_power.planning.provisioning.site import Site
from slurm_power.planning.schedule.tables import Schedule, Table
from slurm_power.slurm import hostlist


def safe_cap_w(plan: CapPlan, config: Config) -> int:
    """The lowest that `config check` will show for these lines, were dimmerd enforced on the planned nodes alone."""
    packing, site = plan.best.packing, plan.problem.site
    if site.tree and site.is_installed:  # The tree goes on listing its idle nodes, and safe caps allow for their work.
        packing = replace(packing, nodes=tuple(group.installed or 0 for group in site.groups))
    trigger = config.dimmer.trigger_percent / 100
    levels_w = [
        packing.gpu_w + (limit.budget_w * trigger - packing.load_w(limit)) / gpus
        for limit in site.limits
        if (gpus := sum(share * packing.nodes[i] * site.groups[i].gpus for i, share in limit.shares.items()))
    ]
    return max(0, math.floor(min(*levels_w, _gpu_max_w(plan)) + 1e-6))


def _gpu_max_w(plan: CapPlan) -> float:
    """The curves are taken to end at the GPU's maximum, unless a higher one is known."""
    problem = plan.problem
    return problem.hardware.gpu_max if problem.hardware else max(problem.mix.highest_w, problem.max_cap_w or 0)


def idle_names(plan: CapPlan) -> str:
    packing = plan.best.packing
    pairs = zip(packing.site.groups, packing.nodes, strict=True)
    return hostlist.fold(name for group, running in pairs if group.installed for name in group.names[running:])


def config_lines(plan: CapPlan, config: Config) -> str:
    """`config` is the tree's, or the defaults."""
    site = plan.problem.site
    blocks = [_caps(plan, config)]
    if (safe_w := safe_cap_w(plan, config)) < config.dimmer.floor_w("flexible", _gpu_max_w(plan)):
        floor = tomlkit.item(f"{safe_w}W").comment("the safe cap, which is below the usual floor")
        blocks.append(tomlkit.dumps({"dimmer": {"floor": floor}}).strip())
    if site.tree and site.is_installed:
        if idle := idle_names(plan):
            blocks.append(f"# Keep jobs off {idle}, which the plan leaves idle.")
    elif sum(plan.best.packing.nodes) > hostlist.MAX_HOSTS:
        blocks.append(f"# A config holds up to {hostlist.MAX_HOSTS:,} nodes, so the tree is left out.")
    else:
        advice = "The node names are made up; put in Slurm's."
        if any(device.meter for device in config.device):
            advice += " Add the meters again."
        if idle_nodes := plan.best.packing.idle_nodes:
            advice += f"\n# Keep jobs off the other {idle_nodes:,}, which the plan leaves idle."
        blocks.append(f"# {advice}\n{_schedule(plan).toml()}")
    return "\n\n".join(blocks)


def _caps(plan: CapPlan, config: Config) -> str:
    site, cap_w, caps = plan.problem.site, plan.best.cap_w, config.caps
    advice = "Once dimmerd is enforced, raise it, so that jobs can use spare watts."
    if plan.best.packing.gpu_w < cap_w - 1:
        advice = "Only with dimmerd enforced: GPUs that draw all of it may pass the budget."
    table: dict[str, object] = {"max": tomlkit.item(f"{cap_w}W").comment(advice)}
    if caps.min and caps.min > cap_w:
        table["min"] = f"{cap_w}W"
    if caps.default and not (caps.min or 0) <= caps.default.watts(cap_w) <= cap_w:
        table["default"] = f"{cap_w}W"
    if site.tree and any(site.tree.hardware[node].gpus for node in site.unplanned):
        partition = tomlkit.item("planned").comment("put in the partition of the planned nodes")
        table = {"rule": [{"partition": partition, **table}]}
    return tomlkit.dumps({"caps": table}).strip()


def _schedule(plan: CapPlan) -> Schedule:
    packing, site = plan.best.packing, plan.problem.site
    names, *names_by_group = _new_names(site, packing.nodes)
    hardware: list[Table] = [
        {
            "nodes": names,
            "gpus": site.groups[0].gpus,
            "gpu_max": _gpu_max_w(plan),
            **({"gpu_min": kind.gpu_min} if (kind := plan.problem.hardware) else {}),
            "overhead": round(packing.node_w(0) - site.groups[0].gpus * packing.gpu_w, 6),
        }
    ]
    if site.tree:
        hardware += _unplanned_hardware(site)
        devices = _tree_devices(site, names_by_group)
    else:
        devices = list(_racks(packing, names_by_group))
    if site.supply.budget_w:
        devices = _under_site_device(packing, devices, names)
    tables = [{key: value for key, value in table.items() if value} for table in devices]
    return Schedule(tables, hardware, defaultdict(list), [])


def _new_names(site: Site, counts: Sequence[int]) -> list[str]:
    """Make up names for the new nodes. Return a hostlist of all, and then one for each group."""
    stem = "gpu"
    while any(node.startswith(stem) for node in site.unplanned):
        stem = "new" if stem == "gpu" else f"{stem}new"
    ends = [0, *itertools.accumulate(counts)]
    width = len(str(ends[-1]))

    def named(first: int, last: int) -> str:
        if first < last:
            return f"{stem}[{first:0{width}}-{last:0{width}}]"
        return f"{stem}{last:0{width}}" if first == last else ""

    return [named(before + 1, last) for before, last in ((0, ends[-1]), *itertools.pairwise(ends))]


def _unplanned_hardware(site: Site) -> Iterator[Table]:
    assert site.tree
    for kind in {id(kind): kind for kind in site.tree.hardware.values()}.values():
        if nodes := site.unplanned.intersection(kind.nodes):
            yield {"nodes": hostlist.fold(nodes)} | {
                key: getattr(kind, key) for key in ("gpus", "gpu_max", "gpu_min", "overhead")
            }


def _tree_devices(site: Site, names_by_group: list[str]) -> list[Table]:
    assert site.tree
    attached: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))  # by device, then wiring
    for group, names in zip(site.groups, names_by_group, strict=True):
        for cord in group.cords:
            attached[cord.device][cord.wiring] += hostlist.expand(names)
    for device in site.tree.devices.values():
        wirings = {node: lines for lines, nodes in device.phases.items() for node in nodes}
        for node in device.nodes:
            if node in site.unplanned:
                attached[device.name][wirings.get(node)].append(node)
    return [_device(device, attached[device.name]) for device in site.tree.devices.values()]


def _device(device: Device, attached: dict[str | None, list[str]]) -> Table:
    keys = ["name", "parent", "feed", "budget", "other_load", "amps", "volts"]
    if device.amps:
        keys.append("power_factor")
    return {key: getattr(device, key) for key in keys} | {
        "nodes": hostlist.fold(itertools.chain(*attached.values())),
        "phases": {lines: hostlist.fold(nodes) for lines, nodes in attached.items() if lines and nodes},
    }


def _racks(packing: Packing, names_by_group: list[str]) -> Iterator[Table]:
    """A device for each rack that the options describe, if its budget limits GPUs that are installed."""
    site = packing.site
    if site.is_installed and site.design.rack_budget_w:
        for i, names in enumerate(names_by_group):
            other_w = site.design.rack_overhead_w + packing.group_w(i) - packing.nodes[i] * packing.node_w(i)
            rack = {"name": f"rack{i + 1}", "budget": site.design.rack_budget_w, "other_load": round(other_w, 6)}
            yield rack | {"nodes": names}


def _under_site_device(packing: Packing, devices: list[Table], names: str) -> list[Table]:
    """Put the devices under one for the whole site. Its other load is what they do not account for, such as cooling."""
    site, limit = packing.site, packing.site.limits[-1]
    listed_w = sum(count * packing.node_w(i) for i, count in enumerate(packing.nodes))
    listed_w += sum(table["other_load"] for table in devices)
    if tree := site.tree:
        kinds = (tree.hardware[node] for node in site.unplanned)
        listed_w += sum(kind.overhead + kind.gpus * kind.gpu_max for kind in kinds)
    taken = {table["name"] for table in devices}
    name = "site"
    while name in taken:
        name += "0"
    other_w = max(0, int(packing.load_w(limit) - listed_w + 1e-3))
    top = {"name": name, "budget": limit.budget_w, "other_load": other_w, "nodes": "" if devices else names}
    return [top, *(table | {"parent": table.get("parent") or name} for table in devices)]
