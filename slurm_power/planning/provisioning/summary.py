"""Turns plans into the command's JSON, with its warnings and its lines for slurm-power.toml. No I/O."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tomlkit

from slurm_power.curves.sheet import MAX_FALL
from slurm_power.planning.provisioning.search import CapPlan, Packing
from slurm_power.planning.provisioning.site import Site, wiring_by_node
from slurm_power.planning.schedule.tables import Schedule, Table
from slurm_power.planning.uncapped_warnings import find_uncapped_warnings
from slurm_power.slurm import hostlist
from slurm_power.text import counted, quoted

_MIN_OVERHEAD_SHARE = 0.02  # of the GPUs' power; less is surely a figure in kW


def summarize(plans: Sequence[CapPlan]) -> dict[str, Any]:
    """The top level is the plan with the most throughput. `against_first` compares generations at their best."""
    winner = max(plans, key=lambda plan: plan.best.throughput)
    best, generations, notes = winner.best, [], []
    for plan in plans:
        if name := plan.site.options.name:
            against_first = round(plan.best.throughput / plans[0].best.throughput, 4)
            generations.append({"name": name, **_plan(plan), "against_first": against_first})
        notes += [f"{name}: {text}" if name else text for text in (*_input_warnings(plan.best), *_plan_warnings(plan))]
    devices = [
        {
            "name": limit.name,
            "budget_w": round(limit.budget_w),
            "load_w": round(best.load_w(limit)),
            "nodes": sum(best.nodes[group] for group in limit.shares),
        }
        for limit in sorted(best.site.limits, key=lambda limit: -best.load_w(limit) / limit.budget_w)
    ]
    return {
        "generation": best.site.options.name or None,
        **_plan(winner),
        "generations": generations,
        "devices": devices,
        "idle": _idle_names(best) or None,
        "safe_cap_w": _safe_cap_w(best),
        "config": "\n\n".join(_config_blocks(best)) + "\n",
        "notes": list(dict.fromkeys([*notes, *_config_warnings(best)])),
    }


def _plan(plan: CapPlan) -> dict[str, Any]:
    def row(packing: Packing) -> dict[str, Any]:
        return {
            "cap_w": packing.cap_w,
            "gpus": packing.gpus,
            "gain": round(plan.gain(packing), 4),
            "nodes": sum(packing.nodes),
            "idle_nodes": packing.idle_nodes,
            "racks": _count_racks(packing),
            "per_gpu": round(packing.per_gpu, 4),
            "throughput": round(packing.throughput, 2),
            "bound_by": packing.bound_by(),
        }

    site, mix = plan.site, plan.site.mix
    why = "the curve's highest cap" if plan.baseline.cap_w == mix.highest_w else "the highest cap allowed"
    if plan.baseline.cap_w < plan.caps_w[-1]:
        why = "the highest cap at which any fit"
    if site.options.baseline_w:
        why = "as asked"
    if plan.baseline.idle_nodes:
        why += f", with {counted(plan.baseline.idle_nodes, 'node')} {'idle' if site.options.idle_w else 'switched off'}"
    return {
        "best": row(plan.best) | {"edge": plan.edge, "power_w": _power_w(plan.best)},
        "baseline": row(plan.baseline) | {"why": why},
        "caps": list(map(row, plan.shown)),
        "workloads": [{"name": c.name, "share": round(s, 6)} for c, s in zip(mix.curves, mix.shares, strict=True)],
        "reserve": round(site.reserve, 6),
        "is_exact": plan.is_exact,
    }


def _count_racks(packing: Packing) -> int | None:
    options = packing.site.options
    size = options.nodes_per_rack or max(1, packing.rack_size)
    return math.ceil((sum(packing.nodes) + packing.idle_nodes) / size) if options.has_racks else None


def _power_w(best: Packing) -> dict[str, int]:
    """Where the budget goes. A tree's own other loads and unplanned nodes are not in it."""
    options, network_w = best.site.options, sum(best.nodes) * best.site.options.network_w
    overhead_w = sum(group.overhead_w * count for group, count in zip(best.site.groups, best.nodes, strict=True))
    parts = {
        "gpus": best.gpus * best.gpu_w,
        "hosts": overhead_w - network_w,
        "network": network_w,
        "racks": (_count_racks(best) or 0) * options.rack_overhead_w,
        "idle_nodes": best.idle_nodes * (options.idle_w or 0),
    }
    parts |= {"cooling": sum(parts.values()) * options.cooling, "other": options.other_w}
    return {name: round(watts) for name, watts in parts.items()}


def _idle_names(best: Packing) -> str:
    pairs = zip(best.site.groups, best.nodes, strict=True)
    return hostlist.fold(name for group, running in pairs if group.installed for name in group.names[running:])


def _gpu_max_w(site: Site) -> float:
    """The curves are taken to end at the GPU's maximum, unless a higher one is known."""
    if site.kinds:
        return site.kinds[0].gpu_max
    return max(site.mix.highest_w, site.max_cap_w) if math.isfinite(site.max_cap_w) else site.mix.highest_w


def _safe_cap_w(packing: Packing) -> int:
    """The lowest that `config check` will show for the lines, were dimmerd enforced on the planned nodes alone."""
    site = packing.site
    if site.options.is_installed:  # The tree goes on listing its idle nodes, and safe caps allow for their work.
        packing = replace(packing, nodes=tuple(group.installed for group in site.groups))
    trigger = site.config.dimmer.trigger_percent / 100
    levels_w = [
        packing.gpu_w + (limit.budget_w * trigger - packing.load_w(limit)) / gpus
        for limit in site.limits
        if (gpus := sum(share * packing.nodes[i] * site.groups[i].gpus for i, share in limit.shares.items()))
    ]
    return max(0, math.floor(min(*levels_w, _gpu_max_w(site)) + 1e-6))


def _input_warnings(best: Packing) -> Iterator[str]:
    """What was assumed, and figures that look like mistakes."""
    site = best.site
    yield from site.notes
    if any(site.mix.highest_w > 1.05 * kind.gpu_max for kind in site.kinds):
        yield f"the curves go up to {site.mix.highest_w} W, past the tree's gpu_max; are they of another GPU?"
    if others := hostlist.fold(node for node, kind in site.unplanned.items() if kind.gpus):
        yield f"the GPUs of {others} are not planned for, and count at their maximum"
    group = min(site.groups, key=lambda group: group.overhead_w / group.gpus)
    if 0 < group.overhead_w < _MIN_OVERHEAD_SHARE * group.gpus * best.cap_w:
        yield f"a node draws only {group.overhead_w:g} W apart from its GPUs; if that is in kW, the plan is unsafe"
    for curve in site.mix.curves:
        falls = 1 - np.array(curve.throughputs) / np.maximum.accumulate(curve.throughputs)
        if falls.max() > MAX_FALL:
            at_w = curve.caps_w[falls.argmax()]
            yield f"{quoted(curve.name)} is {falls.max():.0%} slower at {at_w:g} W than at a lower cap; check that"


def _plan_warnings(plan: CapPlan) -> Iterator[str]:
    site, best = plan.site, plan.best
    if plan.edge:
        side, edge_w = ("lower", site.mix.lowest_w) if plan.edge == "lowest" else ("upper", site.mix.highest_w)
        yield f"the best cap is at or near the curve's {side} edge ({edge_w} W); measure beyond it if you can"
    rival = max(plan.shown, key=lambda packing: packing.throughput)
    if site.must_all_run and rival.throughput > best.throughput * 1.001:
        yield f"{rival.cap_w} W with some nodes switched off would do more; add --idle-power to allow that"
    if not site.options.by_draw and (draw_w := float(site.mix.draw_w(best.cap_w))) > 1.02 * best.cap_w:
        yield f"under {best.cap_w} W these GPUs were measured to draw {draw_w:.0f} W; plan for that with --by-draw"
    if best.gpu_w < best.cap_w - 1:
        yield f"GPUs count at their measured {best.gpu_w:.0f} W, so only dimmerd keeps a hungrier job in budget"
    if not plan.is_exact:
        yield "the solver ran out of time: this plan keeps every limit, but a slightly better one may exist"


def _config_warnings(best: Packing) -> Iterator[str]:
    """Settings that would let the nodes draw less, or more, than the plan says."""
    site, config, trigger = best.site, best.site.config, best.site.config.dimmer.trigger_percent
    if (safe_w := _safe_cap_w(best)) < best.cap_w:
        step = f"; --reserve {100 - trigger:g}% plans for that" if site.reserve < 1 - trigger / 100 - 1e-9 else ""
        idle = " and counts idle nodes as busy" if _idle_names(best) else ""
        yield f"dimmerd keeps to {trigger:g}% of a budget{idle}, so its safe cap will be {safe_w} W{step}"
    if site.options.is_installed:
        yield from find_uncapped_warnings(config, [node for group in site.groups for node in group.names], best.cap_w)
    if low := hostlist.fold(device.name for device in config.device if (device.correction or 1) > 1):
        yield f"{low} has a correction above 1, which a plan ignores, so it may draw more; raise its nodes' overhead"


def _config_blocks(best: Packing) -> Iterator[str]:
    site, cap_w, caps = best.site, best.cap_w, best.site.config.caps
    advice = "Once dimmerd is enforced, raise it, so that jobs can use spare watts."
    if best.gpu_w < cap_w - 1:
        advice = "Only with dimmerd enforced: GPUs that draw all of it may pass the budget."
    table: dict[str, object] = {"max": tomlkit.item(f"{cap_w}W").comment(advice)}
    if caps.min and caps.min > cap_w:
        table["min"] = f"{cap_w}W"
    if caps.default and not (caps.min or 0) <= caps.default.watts(cap_w) <= cap_w:
        table["default"] = f"{cap_w}W"
    if any(kind.gpus for kind in site.unplanned.values()):
        partition = tomlkit.item("planned").comment("put in the partition of the planned nodes")
        table = {"rule": [{"partition": partition, **table}]}
    yield tomlkit.dumps({"caps": table}).strip()

    if (safe_w := _safe_cap_w(best)) < site.config.dimmer.floor_w("flexible", _gpu_max_w(site)):
        yield f'[dimmer]\nfloor = "{safe_w}W" # the safe cap, which is below the usual floor'
    if best.idle_nodes:
        idle = _idle_names(best) or f"the other {counted(best.idle_nodes, 'node')}"
        yield f"# Keep jobs off {idle}, which the plan leaves idle."
    if site.options.is_installed:
        return
    if sum(best.nodes) > hostlist.MAX_HOSTS:
        yield f"# A config holds up to {hostlist.MAX_HOSTS:,} nodes, so the tree is left out."
    else:
        yield f"# The node names are made up; put in Slurm's, and add any meters.\n{_new_tree(best).toml()}"


def _new_tree(best: Packing) -> Schedule:
    site, options, gpus = best.site, best.site.options, best.site.groups[0].gpus
    stem = "gpu"
    while any(node.startswith(stem) for node in site.unplanned):
        stem = "new" if stem == "gpu" else f"{stem}new"
    width = len(str(sum(best.nodes)))
    names = [f"{stem}{i + 1:0{width}}" for i in range(sum(best.nodes))]
    names_by_group = [names[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(best.nodes)])]

    hardware: list[Table] = [{"nodes": hostlist.fold(names), "gpus": gpus, "gpu_max": _gpu_max_w(site)}]
    if site.kinds:
        hardware[0]["gpu_min"] = max(kind.gpu_min for kind in site.kinds)
    hardware[0]["overhead"] = round(best.node_w(0) - gpus * best.gpu_w, 6)
    for kind in site.config.hardware:
        if nodes := hostlist.fold(site.unplanned.keys() & kind.nodes):
            keys = ("gpus", "gpu_max", "gpu_min", "overhead")
            hardware.append({"nodes": nodes} | {key: getattr(kind, key) for key in keys})

    devices = list(_tree_devices(site, names_by_group))
    if site.is_installed and options.rack_budget_w:
        for i, in_rack in enumerate(names_by_group):
            rack = {"name": f"rack{i + 1}", "budget": options.rack_budget_w, "nodes": hostlist.fold(in_rack)}
            devices.append(rack | {"other_load": round(options.rack_overhead_w + best.idle_w(i), 6)})
    if options.budget_w:
        # One device for the whole site. Its other load is what the rest do not account for, such as cooling.
        listed_w = len(names) * best.node_w(0) + sum(table["other_load"] for table in devices)
        listed_w += sum(kind.overhead + kind.gpus * kind.gpu_max for kind in site.unplanned.values())
        name = "site"
        while any(table["name"] == name for table in devices):
            name += "0"
        other_w = max(0, int(best.load_w(site.limits[-1]) - listed_w + 1e-3))
        top = {"name": name, "budget": options.budget_w, "other_load": other_w}
        top["nodes"] = "" if devices else hardware[0]["nodes"]
        devices = [top, *(table | {"parent": table.get("parent") or name} for table in devices)]
    tables = [{key: value for key, value in table.items() if value} for table in devices]
    return Schedule(tables, hardware, defaultdict(list), [])


def _tree_devices(site: Site, names_by_group: list[list[str]]) -> Iterator[Table]:
    attached: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))  # by device, then wiring
    for group, names in zip(site.groups, names_by_group, strict=True):
        for name, wiring in group.cords:
            attached[name][wiring] += names
    for device in site.config.tree.devices.values():
        by_wiring, wirings = attached[device.name], wiring_by_node(device)
        for node in device.nodes:
            if node in site.unplanned:
                by_wiring[wirings.get(node)].append(node)
        keys = ("name", "parent", "feed", "budget", "other_load", "amps", "volts")
        yield {key: getattr(device, key) for key in keys} | {
            "power_factor": device.amps and device.power_factor,
            "nodes": hostlist.fold(itertools.chain(*by_wiring.values())),
            "phases": {lines: hostlist.fold(nodes) for lines, nodes in by_wiring.items() if lines and nodes},
        }
