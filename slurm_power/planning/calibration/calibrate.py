"""A whole calibration, as the object that `--json` prints."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Literal

from slurm_power.config.schema import Config
from slurm_power.inputs.series.series import Recording
from slurm_power.planning.calibration.compare import Comparison, compare
from slurm_power.planning.calibration.fit import Fit, held_out
from slurm_power.planning.calibration.panel import (
    NodeDescription,
    Panel,
    check_all_cords,
    described_panel,
    nodes_of,
    one_meter,
    some_nodes,
)
from slurm_power.planning.calibration.proposal import Proposal, propose, propose_correction
from slurm_power.planning.calibration.refusal import CalibrationRefusedError


@dataclass(frozen=True, kw_only=True)
class CalibrationRequest:
    config: Config | None = None  # needed if `devices` are to be looked up
    devices: tuple[str, ...] = ()  # one for each feed
    gpus: NodeDescription | None = None  # in place of a config; needs `cap_w`
    cap_w: float | None = None
    meter: str | None = None
    only: Collection[str] | None = None
    excluded: Collection[str] = ()
    offset_s: float | None = None
    other_w: float | None = None
    overhead_from: Literal["meter", "supplies"] = "meter"


def calibrate(nodes: Recording, meter: Recording, request: CalibrationRequest) -> dict[str, Any]:
    nodes, meter = some_nodes(nodes, request.only, request.excluded), one_meter(meter, request.meter, request.devices)
    panel = None
    if request.config and request.devices:
        nodes, sampled = nodes_of(nodes, request.config.tree, request.devices)
        panel = Panel(
            request.config,
            request.devices,
            sampled,
            request.cap_w,
            has_supplies_overhead=request.overhead_from == "supplies",
        )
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
        report["proposal"] = asdict(_proposal(comparison, panel, request, len(nodes.names)))
        report["proposal"]["margin"] = round(report["proposal"]["margin"], 5)
        report["notes"] += report["proposal"].pop("notes")
    except CalibrationRefusedError as error:
        report["refusal"] = {"code": error.code, "message": str(error)}
    return report


def _proposal(comparison: Comparison, panel: Panel | None, request: CalibrationRequest, nodes: int) -> Proposal:
    if not panel and (gpus := request.gpus) and request.cap_w:
        name, is_supplies = next(iter(request.devices), "panel"), request.overhead_from == "supplies"
        panel = described_panel(comparison, name, nodes, gpus, request.cap_w, has_supplies_overhead=is_supplies)
    return propose(comparison, panel) if panel else propose_correction(comparison, "the panel")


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
    return {
        "statistic": fit.statistic,
        "bias": round(fit.raw_bias, 5) + 0.0,
        "raw_error": round(fit.raw_error, 5),
        "scale": round(fit.scale, 5),
        "other_load_w": round(fit.fixed_w),
        "training_error": round(fit.training_error, 5),
        "held_out_bias": round(fit.bias, 5) + 0.0,
        "held_out_error": round(fit.error, 5),
    }
