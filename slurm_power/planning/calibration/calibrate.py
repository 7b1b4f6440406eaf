"""A whole calibration, with the correction and the cap that it justifies, as the object that `--json` prints."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tomlkit

from slurm_power.config.power import LEAST_CORRECTION, MOST_CORRECTION
from slurm_power.config.schema import Config
from slurm_power.config.tree import PowerTree, Rating, SafeCap, device_corrections, safe_caps
from slurm_power.inputs.series.series import Recording
from slurm_power.planning.calibration import RefusedError
from slurm_power.planning.calibration.compare import Comparison, compare
from slurm_power.planning.calibration.minutes import Fit, held_out
from slurm_power.planning.calibration.panel import (
    CalibrationRequest,
    Panel,
    check_all_cords,
    described_panel,
    nodes_of,
    nodes_on,
    one_meter,
    some_nodes,
)
from slurm_power.planning.uncapped_warnings import find_uncapped_warnings
from slurm_power.units import format_power

# A supply's error changes with its load, so a bias seen far below full load says little about the limit.
MIN_LOAD_SHARE = 0.7
_LEAST_UNDECLARED = 0.01  # of the nodes' load
_FIT_KEYS = ("bias", "raw_error", "scale", "training_error", "held_out_bias", "held_out_error")
_NO_CAP = {"cap_before_w": None, "cap_w": None, "bound_by": None}


def calibrate(nodes: Recording, meter: Recording, request: CalibrationRequest) -> dict[str, Any]:
    nodes, meter = some_nodes(nodes, request.only, request.excluded), one_meter(meter, request.meter, request.devices)
    panel = None
    if request.config and request.devices:
        nodes, sampled = nodes_of(nodes, request.config.tree, request.devices)
        panel = Panel(request, request.config, request.devices, sampled)
    report: dict[str, Any] = {
        "device": ",".join(request.devices) or None,
        "nodes": len(nodes.names),
        "samples": nodes.samples,
        "meter_samples": meter.samples,
        "meter_period_s": round(meter.series[0].period_s, 3),
        "refusal": None,
        "proposal": None,
        "notes": [*nodes.notes, *meter.notes],
    }
    try:
        if panel:
            check_all_cords(panel.config.tree, panel.names)
        comparison = compare(nodes, meter, request.offset_s, request.other_w)
        report |= _comparison_fields(comparison)
        report["notes"] += comparison.notes
        if not panel and request.gpus:
            panel = described_panel(request, len(nodes.names), comparison.peak_w, comparison.best.fixed_w)
        proposal, notes = _propose(comparison, panel) if panel else _propose_correction(comparison)
        report["proposal"] = {"margin": round(comparison.best.shortfall, 5), **_NO_CAP, **proposal}
        report["notes"] += notes
    except RefusedError as error:
        report["refusal"] = {"code": error.code, "message": str(error)}
    return report


def _comparison_fields(comparison: Comparison) -> dict[str, Any]:
    offset, minutes = comparison.offset, comparison.minutes
    return {
        "offset_s": round(offset.seconds, 1) + 0.0,
        "offset_uncertainty_s": offset.uncertainty_s,
        "correlation": offset.correlation and round(offset.correlation, 4),
        "window_s": round(minutes.length_s),
        "minutes": len(minutes),
        "held_out_minutes": int(held_out(len(minutes)).sum()),
        "peak_w": round(comparison.peak_w),
        "best": _row(comparison.best),
        "statistics": list(map(_row, comparison.fits)),
    }


def _row(fit: Fit) -> dict[str, Any]:
    shares = {key: round(getattr(fit, key), 5) + 0.0 for key in _FIT_KEYS}  # Adding 0 turns -0.0 into 0.0.
    return {"statistic": fit.statistic, "other_load_w": round(fit.fixed_w), **shares}


def _propose_correction(comparison: Comparison) -> tuple[dict[str, Any], list[str]]:
    """For a panel of which nothing else is known."""
    correction = _bounded(comparison.factor(math.inf, with_margin=True))
    note = "For a cap, name the panel with --device, or describe its nodes with --cap, --gpus-per-node and --gpu-max."
    lines = [
        "# In the [[device]] table of the panel, and only if its nodes' overhead came from these supplies:",
        f"# correction = {correction}",
    ]
    if (other_w := comparison.best.fixed_w) >= 1:
        lines.append(f'# other_load = "{other_w:.0f}W"    # or more; the correction leaves it out')
    return {"correction": correction, "config": "\n".join([*lines, "version = 1\n"])}, [note]


def _propose(comparison: Comparison, panel: Panel) -> tuple[dict[str, Any], list[str]]:
    panel = _with_found_load(comparison, panel)
    config, tree = panel.config, panel.config.tree
    nodes = nodes_on(tree, panel.names)
    before = _lowest(_static_caps(config, tree, is_corrected=False), nodes)
    correction, notes = _correction(comparison, panel, before.cap_w)
    if correction < 1 and not panel.has_supplies_overhead:
        # The samples cannot tell: a true overhead beside GPUs below their cap looks just like a supply's.
        overhead = "--host-power" if panel.request.gpus else "the config's overhead"
        notes.append(
            f"No bias is credited, since {overhead} may have come from a true meter, and would be corrected twice. "
            f"If it came from these supplies, add --overhead-from supplies for a correction of {correction}."
        )
        correction = 1.0
    notes += _assumptions(panel, correction)
    devices = [d.model_copy(update={"correction": correction}) if d.name in panel.names else d for d in config.device]
    caps = _static_caps(config, PowerTree(devices, config.hardware), is_corrected=True)
    after = _lowest(caps, nodes)
    toml = "\n".join(_device_toml(panel, name, correction) for name in panel.names)
    if after.cap_w < max(1, *(tree.hardware[node].gpu_min for node in nodes)):
        notes.append(f"No cap that the GPUs can take keeps {panel.name} within its budget; run `config check`.")
        return {"correction": correction, "config": toml}, notes
    notes += [f"{text[0].upper()}{text[1:]}." for text in find_uncapped_warnings(config, nodes, after.cap_w)]
    toml += "\n" + _caps_toml(panel, after, _lowest(caps, list(caps)))
    cap = {"cap_before_w": before.cap_w, "cap_w": after.cap_w, "bound_by": after.bound_by and after.bound_by.name}
    return {"correction": correction, "config": toml, **cap}, notes


def _with_found_load(comparison: Comparison, panel: Panel) -> Panel:
    """Counted as the nodes', an undeclared load would shrink in a curtailment, and be missing from the safe caps."""
    tree = panel.config.tree
    unsampled = [tree.hardware[node] for node in set(nodes_on(tree, panel.names)) - set(panel.sampled)]
    declared_w = sum(kind.gpus * kind.gpu_max + kind.overhead for kind in unsampled)
    declared_w += sum(_other_w(tree, tree.ratings_of(name)[0]) for name in panel.names)
    if (found_w := math.ceil(comparison.best.fixed_w - declared_w)) < _LEAST_UNDECLARED * comparison.peak_w:
        return panel
    devices = tuple(
        device.model_copy(update={"other_load": device.other_load + found_w}) if device.name in panel.names else device
        for device in panel.config.device
    )
    # Not a copy, which would keep the old tree.
    fields: dict[str, Any] = {name: getattr(panel.config, name) for name in Config.model_fields}
    fields["device"] = devices
    return replace(panel, config=Config.model_construct(**fields), found_w=found_w)


def _correction(comparison: Comparison, panel: Panel, safe_cap_w: int) -> tuple[float, list[str]]:
    tree, cap_then_w = panel.config.tree, panel.request.cap_w or safe_cap_w

    def most_w(nodes: list[str], cap_w: float) -> float:
        kinds = map(tree.hardware.__getitem__, nodes)
        return max(1, sum(kind.gpus * min(cap_w, kind.gpu_max) + kind.overhead for kind in kinds))

    def against(cap_w: float) -> str:
        return f"{format_power(most_w(panel.sampled, cap_w))} that their GPUs at {cap_w:g} W and their overhead come to"

    allowed_w, full_cap_w = most_w(panel.sampled, cap_then_w), max(cap_then_w, safe_cap_w)
    other_w = sum(_other_w(tree, tree.ratings_of(name)[0]) for name in panel.names)
    factor = comparison.factor(other_w + most_w(nodes_on(tree, panel.names), cap_then_w) - allowed_w, with_margin=True)
    notes, peak = [], f"the nodes' busiest minute shows {format_power(comparison.peak_w)}"
    load = comparison.peak_w / most_w(panel.sampled, full_cap_w)
    if load < MIN_LOAD_SHARE and factor < 1:
        why = f"{peak}, only {load:.0%} of the {against(full_cap_w)}"
        raise RefusedError("light_load", why, "record under full load, at about that cap")
    if (excess := comparison.peak_w / allowed_w - 1) > 0.001:
        # As when the overhead was measured with a true meter: the bias is then out of it already.
        notes.append(f"The correction is raised by {excess:.1%}, since {peak}, more than the {against(cap_then_w)}.")
        if not panel.request.cap_w:
            notes.append("If the GPUs ran above the safe cap, give their cap with --cap.")
    factor *= 1 + max(0, excess)
    if factor < 1 and load < 1:
        # The error may be so many watts and not a share, so only the watts that were seen count.
        factor = 1 - (1 - factor) * load
        if load < 0.98:
            notes.append(f"The load reached {load:.0%} of full, so only that much of the bias is credited.")
    return _bounded(factor), notes


def _assumptions(panel: Panel, correction: float) -> Iterator[str]:
    if panel.found_w:
        yield f"The meter shows {format_power(panel.found_w)} of other load that the config lacks; raise other_load."
    gpus, excess = panel.request.gpus, f"The panel may draw {correction - 1:.1%} more than its nodes account for"
    if correction > 1 and gpus:
        yield f"{excess}, so no higher cap is justified."
    elif correction > 1:
        yield f"{excess}. Safe caps ignore corrections, so raise the overhead or other_load, and calibrate again."
    elif gpus and not gpus.budget_w:
        yield (
            f"With no --budget, {panel.request.cap_w:g} W is taken to have been chosen by these supplies' figures. "
            "If a true meter showed that it fills the panel, keep it."
        )


def _bounded(factor: float) -> float:
    """Rounded up, to the safe side."""
    if factor > MOST_CORRECTION:
        why = f"the panel draws {factor:.2f} times what its nodes account for, more than a correction may make up"
        raise RefusedError("implausible", why, "check --cap, and the config's overhead and other_load")
    return max(LEAST_CORRECTION, math.ceil(round(factor * 1000, 2)) / 1000)


def _other_w(tree: PowerTree, rating: Rating) -> float:
    return rating.overhead_w - sum(share * tree.hardware[node].overhead for node, share in rating.shares.items())


def _static_caps(config: Config, tree: PowerTree, *, is_corrected: bool) -> dict[str, SafeCap]:
    """The safe caps' own sum, with every GPU at full draw and a feed lost. Only the nodes' part is corrected."""
    factors = device_corrections(tree)

    def usable_w(rating: Rating) -> float:
        full_w, factor = rating.budget_w({}) * config.dimmer.trigger_percent / 100, factors[rating.device.name]
        if not is_corrected or factor == 1:
            return full_w
        return (full_w - (other_w := _other_w(tree, rating))) / factor + other_w

    return safe_caps(tree, tree.feeds, usable_w, lambda _: True)


def _lowest(caps: dict[str, SafeCap], nodes: list[str]) -> SafeCap:
    """The lowest cap that a device binds, if any does. A small GPU at its maximum does not limit the others."""
    bound = [caps[node] for node in nodes if caps[node].bound_by]
    return min(bound, key=lambda cap: cap.cap_w) if bound else max((caps[n] for n in nodes), key=lambda cap: cap.cap_w)


def _device_toml(panel: Panel, name: str, correction: float) -> str:
    device, gpus = panel.config.tree.devices[name], panel.request.gpus
    advice = f"Put what follows the budget in the table that {name} has, in place of any lines with those keys."
    if gpus:
        advice = "Add its nodes." if gpus.budget_w else "Add its nodes, and its true budget; this is a guess."
    table: dict[str, object] = {"name": name, "budget": f"{device.budget:.0f}W"}
    if (gpus or panel.found_w) and device.other_load:
        table["other_load"] = f"{device.other_load:.0f}W"
    return f"# {advice}\n" + tomlkit.dumps({"device": [table | {"correction": correction}]})


def _caps_toml(panel: Panel, cap: SafeCap, lowest: SafeCap) -> str:
    advice = "# For a static cap. Where dimmerd enforces, it lends these watts by itself; leave this out.\n"
    caps = {"max": f"{cap.cap_w}W", "default": f"{cap.cap_w}W"}
    if lowest.cap_w >= cap.cap_w or not lowest.bound_by:
        return advice + tomlkit.dumps({"caps": caps})
    advice += f"# Not for the whole cluster, since {lowest.bound_by.name} allows only {lowest.cap_w} W.\n"
    rule = tomlkit.dumps({"caps": {"rule": [{"partition": f"the one on {panel.name}", **caps}]}})
    return advice + textwrap.indent(rule, "# ")
