"""Turns plans into the command's JSON, with the warnings that their reader needs. No I/O."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slurm_power.config.schema import Config
from slurm_power.curves.sheet import MAX_FALL
from slurm_power.planning.provisioning.config_lines import config_lines, idle_names, safe_cap_w
from slurm_power.planning.provisioning.search import Candidate, CapPlan
from slurm_power.planning.uncapped_warnings import find_uncapped_warnings
from slurm_power.slurm import hostlist
from slurm_power.text import quoted

_MIN_OVERHEAD_SHARE = 0.02  # of the GPUs' power; less is surely a figure in kW


def summarize(plans: Sequence[CapPlan], config: Config, notes: Sequence[str]) -> dict[str, Any]:
    """The top level is the plan with the most throughput. `against_first` compares generations at their best."""
    winner = max(plans, key=lambda plan: plan.best.throughput)
    first = plans[0].best.throughput
    generations = [
        {"name": plan.problem.name, **_plan(plan), "against_first": round(plan.best.throughput / first, 4)}
        for plan in plans
        if plan.problem.name
    ]
    warnings = [
        f"{plan.problem.name}: {text}" if generations else text
        for plan in plans
        for text in (*_input_warnings(plan), *_plan_warnings(plan))
    ]
    return {
        "generation": winner.problem.name or None,
        **_plan(winner),
        "generations": generations,
        "devices": _devices(winner.best),
        "idle": idle_names(winner) or None,
        "safe_cap_w": safe_cap_w(winner, config),
        "config": config_lines(winner, config) + "\n",
        "notes": list(
            dict.fromkeys([*notes, *warnings, *_safe_cap_note(winner, config), *_config_warnings(winner, config)])
        ),
    }


def _plan(plan: CapPlan) -> dict[str, Any]:
    mix = plan.problem.mix
    return {
        "best": _option(plan, plan.best) | {"edge": plan.edge, "power_w": _power_w(plan.best)},
        "baseline": _option(plan, plan.baseline) | {"why": _why_baseline(plan)},
        "caps": [_option(plan, candidate) for candidate in plan.candidates],
        "workloads": [{"name": c.name, "share": round(s, 6)} for c, s in zip(mix.curves, mix.shares, strict=True)],
        "reserve": round(plan.problem.site.supply.reserve, 6),
        "is_exact": plan.is_exact,
    }


def _racks(candidate: Candidate) -> int | None:
    packing, design = candidate.packing, candidate.packing.site.design
    if packing.site.is_installed:
        nodes = sum(packing.nodes) + packing.idle_nodes
        return math.ceil(nodes / design.nodes_per_rack) if design.nodes_per_rack else None
    return sum(packing.nodes) // max(1, packing.rack_size) if design.has_racks else None


def _option(plan: CapPlan, candidate: Candidate) -> dict[str, Any]:
    packing, limit = candidate.packing, candidate.bound_by
    return {
        "cap_w": candidate.cap_w,
        "gpus": packing.gpus,
        "gain": round(plan.gain(candidate), 4),
        "nodes": sum(packing.nodes),
        "idle_nodes": packing.idle_nodes,
        "racks": _racks(candidate),
        "per_gpu": round(candidate.per_gpu, 4),
        "throughput": round(candidate.throughput, 2),
        "bound_by": (limit and limit.name) if packing.rack_size else "the rack budget",
    }


def _power_w(candidate: Candidate) -> dict[str, int]:
    """Where the budget goes. A tree's own other loads and unplanned nodes are not in it."""
    packing, site = candidate.packing, candidate.packing.site
    nodes = sum(packing.nodes)
    overhead_w = sum(group.overhead_w * count for group, count in zip(site.groups, packing.nodes, strict=True))
    parts = {
        "gpus": packing.gpus * packing.gpu_w,
        "hosts": overhead_w - nodes * site.design.network_w,
        "network": nodes * site.design.network_w,
        "racks": (_racks(candidate) or 0) * site.design.rack_overhead_w,
        "idle_nodes": packing.idle_nodes * packing.idle_w,
    }
    parts |= {"cooling": sum(parts.values()) * site.supply.cooling, "other": site.supply.other_w}
    return {name: round(watts) for name, watts in parts.items()}


def _devices(candidate: Candidate) -> list[dict[str, Any]]:
    """Fullest first."""
    packing = candidate.packing
    return [
        {
            "name": limit.name,
            "budget_w": round(limit.budget_w),
            "load_w": round(packing.load_w(limit)),
            "nodes": sum(packing.nodes[group] for group in limit.shares),
        }
        for limit in sorted(packing.site.limits, key=lambda limit: -packing.load_w(limit) / limit.budget_w)
    ]


def _why_baseline(plan: CapPlan) -> str:
    problem, baseline = plan.problem, plan.baseline
    if problem.baseline_w:
        why = "as asked"
    elif baseline.cap_w == problem.mix.highest_w:
        why = "the curves' highest cap" if len(problem.mix.curves) > 1 else "the curve's highest cap"
    elif baseline.cap_w == plan.candidates[-1].cap_w:
        why = "the highest cap allowed"
    else:
        why = "the highest cap at which any fit"
    if idle := baseline.packing.idle_nodes:
        nodes = "1 node" if idle == 1 else f"{idle:,} nodes"
        why += f", with {nodes} {'idle' if problem.idle_w else 'switched off'}"
    return why


def _input_warnings(plan: CapPlan) -> Iterator[str]:
    """Figures that look like mistakes."""
    group = min(plan.problem.site.groups, key=lambda group: group.overhead_w / group.gpus)
    if 0 < group.overhead_w < _MIN_OVERHEAD_SHARE * group.gpus * plan.best.cap_w:
        yield f"a node draws only {group.overhead_w:g} W apart from its GPUs; if that is in kW, the plan is unsafe"
    for curve in plan.problem.mix.curves:
        falls = 1 - np.array(curve.throughputs) / np.maximum.accumulate(curve.throughputs)
        if falls.max() > MAX_FALL:
            at_w = curve.caps_w[falls.argmax()]
            yield f"{quoted(curve.name)} is {falls.max():.0%} slower at {at_w:g} W than at a lower cap; check that"


def _plan_warnings(plan: CapPlan) -> Iterator[str]:
    problem, best = plan.problem, plan.best
    if plan.edge == "lowest":
        yield (
            f"the best cap is at the curve's lower edge ({problem.mix.lowest_w} W), and nothing is assumed below it; "
            "a lower cap may be better still, so measure one"
        )
    elif plan.edge == "highest":
        yield (
            f"the best cap is at the curve's upper edge ({problem.mix.highest_w} W), and nothing is assumed above it; "
            "if the GPU can go higher, measure there"
        )
    if problem.site.is_installed and problem.idle_w is None:
        rival = max(plan.candidates, key=lambda candidate: candidate.throughput)
        if rival.throughput > best.throughput * 1.001:
            yield f"{rival.cap_w} W with some nodes switched off would do more; add --idle-power to allow that"
    if not problem.by_draw and (draw_w := float(problem.mix.draw_w(best.cap_w))) > 1.02 * best.cap_w:
        yield f"under {best.cap_w} W these GPUs were measured to draw {draw_w:.0f} W; plan for that with --by-draw"
    if problem.by_draw and best.packing.gpu_w < best.cap_w - 1:
        yield f"GPUs count at their measured {best.packing.gpu_w:.0f} W, so only dimmerd keeps a hungrier job in budget"
    if not plan.is_exact:
        yield "the solver ran out of time: this plan keeps every limit, but a slightly better one may exist"


def _config_warnings(plan: CapPlan, config: Config) -> Iterator[str]:
    """Settings that would let the nodes draw more than the plan says."""
    site = plan.problem.site
    if site.tree and site.is_installed:
        yield from find_uncapped_warnings(
            config, [node for group in site.groups for node in group.names], plan.best.cap_w
        )
    if low := [device.name for device in config.device if (device.correction or 1) > 1]:
        yield (
            f"{hostlist.fold(low)} has a correction above 1, which a plan ignores, so it may draw more than is shown; "
            "raise its nodes' overhead"
        )


def _safe_cap_note(plan: CapPlan, config: Config) -> Iterator[str]:
    trigger, safe_w = config.dimmer.trigger_percent, safe_cap_w(plan, config)
    if safe_w < plan.best.cap_w:
        step = ""
        if plan.problem.site.supply.reserve < 1 - trigger / 100 - 1e-9:
            step = f"; --reserve {100 - trigger:g}% plans for that"
        counted = " and counts idle nodes as busy" if idle_names(plan) else ""
        yield f"dimmerd keeps to {trigger:g}% of a budget{counted}, so its safe cap will be {safe_w} W{step}"
