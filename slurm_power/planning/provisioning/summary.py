"""Plans as JSON, with what their reader should know. No I/O."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slurm_power.config.schema import Config
from slurm_power.curves.sheet import MAX_FALL
from slurm_power.planning.provisioning.config_lines import config_lines, idle_names, safe_cap_w
from slurm_power.planning.provisioning.search import Option, Plan
from slurm_power.planning.uncapped_warnings import loopholes
from slurm_power.slurm import hostlist
from slurm_power.text import quoted

_LEAST_OVERHEAD = 0.02  # of the GPUs' power; less is surely a figure in kW


def summarize(plans: Sequence[Plan], config: Config, notes: Sequence[str]) -> dict[str, Any]:
    """The top level is the plan with the most throughput. `against_first` compares generations at their best."""
    winner = max(plans, key=lambda plan: plan.best.throughput)
    first = plans[0].best.throughput
    generations = [
        {"name": plan.question.name, **_plan(plan), "against_first": round(plan.best.throughput / first, 4)}
        for plan in plans
        if plan.question.name
    ]
    warnings = [
        f"{plan.question.name}: " * bool(generations) + text
        for plan in plans
        for text in (*_doubts(plan), *_warnings(plan))
    ]
    return {
        "generation": winner.question.name or None,
        **_plan(winner),
        "generations": generations,
        "devices": _devices(winner.best),
        "idle": idle_names(winner) or None,
        "safe_cap_w": safe_cap_w(winner, config),
        "config": config_lines(winner, config) + "\n",
        "notes": list(dict.fromkeys([*notes, *warnings, *_safe_cap_note(winner, config), *_pitfalls(winner, config)])),
    }


def _plan(plan: Plan) -> dict[str, Any]:
    mix = plan.question.mix
    return {
        "best": _option(plan, plan.best) | {"edge": plan.edge, "power_w": _power_w(plan.best)},
        "baseline": _option(plan, plan.baseline) | {"why": _why_baseline(plan)},
        "caps": [_option(plan, option) for option in plan.options],
        "workloads": [{"name": c.name, "share": round(s, 6)} for c, s in zip(mix.curves, mix.shares, strict=True)],
        "reserve": round(plan.question.hall.supply.reserve, 6),
        "is_exact": plan.is_exact,
    }


def _racks(option: Option) -> int | None:
    packing, design = option.packing, option.packing.hall.design
    if packing.hall.is_installed:
        nodes = sum(packing.nodes) + packing.idle_nodes
        return math.ceil(nodes / design.nodes_per_rack) if design.nodes_per_rack else None
    return sum(packing.nodes) // max(1, packing.rack_size) if design.has_racks else None


def _option(plan: Plan, option: Option) -> dict[str, Any]:
    packing, limit = option.packing, option.bound_by
    return {
        "cap_w": option.cap_w,
        "gpus": packing.gpus,
        "gain": round(plan.gain(option), 4),
        "nodes": sum(packing.nodes),
        "idle_nodes": packing.idle_nodes,
        "racks": _racks(option),
        "per_gpu": round(option.per_gpu, 4),
        "throughput": round(option.throughput, 2),
        "bound_by": (limit and limit.name) if packing.rack_size else "the rack budget",
    }


def _power_w(option: Option) -> dict[str, int]:
    """Where the budget goes. A tree's own other loads and unplanned nodes are not in it."""
    packing, hall = option.packing, option.packing.hall
    nodes = sum(packing.nodes)
    overhead_w = sum(place.overhead_w * count for place, count in zip(hall.places, packing.nodes, strict=True))
    parts = {
        "gpus": packing.gpus * packing.gpu_w,
        "hosts": overhead_w - nodes * hall.design.network_w,
        "network": nodes * hall.design.network_w,
        "racks": (_racks(option) or 0) * hall.design.rack_overhead_w,
        "idle_nodes": packing.idle_nodes * packing.idle_w,
    }
    parts |= {"cooling": sum(parts.values()) * hall.supply.cooling, "other": hall.supply.other_w}
    return {name: round(watts) for name, watts in parts.items()}


def _devices(option: Option) -> list[dict[str, Any]]:
    """Fullest first."""
    packing = option.packing
    return [
        {
            "name": limit.name,
            "budget_w": round(limit.budget_w),
            "load_w": round(packing.load_w(limit)),
            "nodes": sum(packing.nodes[place] for place in limit.shares),
        }
        for limit in sorted(packing.hall.limits, key=lambda limit: -packing.load_w(limit) / limit.budget_w)
    ]


def _why_baseline(plan: Plan) -> str:
    question, baseline = plan.question, plan.baseline
    if question.baseline_w:
        why = "as asked"
    elif baseline.cap_w == question.mix.highest_w:
        why = "the curves' highest cap" if len(question.mix.curves) > 1 else "the curve's highest cap"
    elif baseline.cap_w == plan.options[-1].cap_w:
        why = "the highest cap allowed"
    else:
        why = "the highest cap at which any fit"
    if idle := baseline.packing.idle_nodes:
        why += f", with {idle:,} node{'s' * (idle > 1)} {'idle' if question.idle_w else 'switched off'}"
    return why


def _doubts(plan: Plan) -> Iterator[str]:
    """Of what it was given."""
    place = min(plan.question.hall.places, key=lambda place: place.overhead_w / place.gpus)
    if 0 < place.overhead_w < _LEAST_OVERHEAD * place.gpus * plan.best.cap_w:
        yield f"a node draws only {place.overhead_w:g} W apart from its GPUs; if that is in kW, the plan is unsafe"
    for curve in plan.question.mix.curves:
        falls = 1 - np.array(curve.throughputs) / np.maximum.accumulate(curve.throughputs)
        if falls.max() > MAX_FALL:
            at_w = curve.caps_w[falls.argmax()]
            yield f"{quoted(curve.name)} is {falls.max():.0%} slower at {at_w:g} W than at a lower cap; check that"


def _warnings(plan: Plan) -> Iterator[str]:
    question, best = plan.question, plan.best
    if plan.edge == "lowest":
        yield (
            f"the best cap is at the curve's lower edge ({question.mix.lowest_w} W), and nothing is assumed below it; "
            "a lower cap may be better still, so measure one"
        )
    elif plan.edge == "highest":
        yield (
            f"the best cap is at the curve's upper edge ({question.mix.highest_w} W), and nothing is assumed above it; "
            "if the GPU can go higher, measure there"
        )
    if question.hall.is_installed and question.idle_w is None:
        rival = max(plan.options, key=lambda option: option.throughput)
        if rival.throughput > best.throughput * 1.001:
            yield f"{rival.cap_w} W with some nodes switched off would do more; add --idle-power to allow that"
    if not question.by_draw and (draw_w := float(question.mix.draw_w(best.cap_w))) > 1.02 * best.cap_w:
        yield f"under {best.cap_w} W these GPUs were measured to draw {draw_w:.0f} W; plan for that with --by-draw"
    if question.by_draw and best.packing.gpu_w < best.cap_w - 1:
        yield f"GPUs count at their measured {best.packing.gpu_w:.0f} W, so only dimmerd keeps a hungrier job in budget"
    if not plan.is_exact:
        yield "the solver ran out of time: this plan keeps every limit, but a slightly better one may exist"


def _pitfalls(plan: Plan, config: Config) -> Iterator[str]:
    hall = plan.question.hall
    if hall.tree and hall.is_installed:
        yield from loopholes(config, [node for place in hall.places for node in place.names], plan.best.cap_w)
    if low := [device.name for device in config.device if (device.correction or 1) > 1]:
        yield (
            f"{hostlist.fold(low)} has a correction above 1, which a plan ignores, so it may draw more than is shown; "
            "raise its nodes' overhead"
        )


def _safe_cap_note(plan: Plan, config: Config) -> Iterator[str]:
    trigger, safe_w = config.dimmer.trigger_percent, safe_cap_w(plan, config)
    if safe_w < plan.best.cap_w:
        step = ""
        if plan.question.hall.supply.reserve < 1 - trigger / 100 - 1e-9:
            step = f"; --reserve {100 - trigger:g}% plans for that"
        counted = " and counts idle nodes as busy" * bool(idle_names(plan))
        yield f"dimmerd keeps to {trigger:g}% of a budget{counted}, so its safe cap will be {safe_w} W{step}"
