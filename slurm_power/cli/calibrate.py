"""`slurm-power calibrate`."""

import re
from datetime import tzinfo
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import Parsed, config_option, given_config
from slurm_power.cli.output import print_json
from slurm_power.cli.series_options import (
    FILE,
    POWER,
    ZONE,
    Output,
    dates_option,
    output_options,
    print_notes,
    read_series,
    timezone_option,
)
from slurm_power.config.load import load_config
from slurm_power.config.types import check_name
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.labels import device_named
from slurm_power.planning.calibration.panel import CalibrationRequest, NodeDescription
from slurm_power.slurm import hostlist
from slurm_power.text import quoted
from slurm_power.units import format_duration, format_power, parse_duration_s, parse_power_w

_HOSTS = Parsed("hostlist", hostlist.expand)
_SHOWN = {"mean", *(f"P{percent}" for percent in (10, 30, 50, 60, 70, 80, 90, 99, 100))}
_COLUMNS = {"STATISTIC": "{statistic}", "BIAS": "{bias:+z.2%}", "SCALE": "{scale:.4f}"}
_COLUMNS |= {"TRAINING_ERROR": "{training_error:.2%}", "HELD_OUT_BIAS": "{held_out_bias:+z.2%}"}
_COLUMNS |= {"HELD_OUT_ERROR": "{held_out_error:.2%}", "CHOSEN": "{chosen}"}


def _offset_s(text: str) -> float:
    # A bare 30 would be minutes to Slurm, and seconds to anybody who thinks of clocks.
    if not (match := re.fullmatch(r"([+-]?)(0|[0-9].*[a-zA-Z]|[0-9][0-9-]*:[0-9:]+)", text.strip())):
        raise ValueError(f"{quoted(text)} is not an offset; give it a unit, like 12s, -90s or 1h")
    return parse_duration_s(match[2]) * (-1 if match[1] == "-" else 1)


@click.command()
@click.argument("samples", type=FILE)
@click.argument("reference", type=FILE)
@click.option("--device", metavar="NAME", help="The config's device under the meter; for two feeds, like rpp1a,rpp1b.")
@click.option("--cap", "cap_w", type=POWER, help="The GPUs' cap while the samples were taken. Default: the safe cap.")
@click.option(
    "--overhead-from",
    type=click.Choice(["meter", "supplies"]),
    default="meter",
    help="What measured the nodes' overhead. Only with their own supplies is a bias credited. Default: meter.",
)
@click.option("--gpus-per-node", type=click.IntRange(1, 1000), metavar="N", help="In place of a config.")
@click.option("--gpu-max", "gpu_max_w", type=POWER, help="In place of a config: the highest limit of one GPU.")
@click.option("--host-power", "host_w", type=POWER, help="In place of a config: one node's most, apart from its GPUs.")
@click.option("--budget", "budget_w", type=POWER, help="With --host-power. Default: what --cap was planned to fill.")
@click.option("-w", "--nodelist", "only", type=_HOSTS, help="Only these nodes of SAMPLES.")
@click.option("-x", "--exclude", "excluded", type=_HOSTS, help="Count these nodes as other load.")
@click.option("--meter", metavar="NAME", help="Which series of REFERENCE, if it has several; a,b adds two up.")
@click.option("--other-load", "other_w", type=Parsed("power", parse_power_w), help="What else the meter saw meanwhile.")
@click.option(
    "--offset",
    "offset_s",
    type=Parsed("offset", _offset_s),
    help="How far the meter's clock is ahead, like 12s, -90s or 0. Default: estimated.",
)
@timezone_option
@click.option("--meter-timezone", "meter_zone", type=ZONE, help="Of REFERENCE, if that differs.")
@dates_option
@click.option("--toml", "as_toml", is_flag=True, help="Print only the config lines.")
@output_options
@config_option
def calibrate(
    samples: Path,
    reference: Path,
    zone: tzinfo | None,
    meter_zone: tzinfo | None,
    dates: str | None,
    as_toml: bool,
    output: Output,
    **options: Any,
) -> None:
    """Compare the nodes' power samples with a panel's meter, and propose a correction and a cap.

    SAMPLES is a CSV file of node, time and watts, or of time and a column for each node. REFERENCE has the meter's time
    and watts. Exits 1, with the reason, if the data cannot support an answer.
    """
    from slurm_power.planning.calibration.calibrate import calibrate as run  # Compute nodes lack its scipy.

    if as_toml and output.as_json:
        raise click.UsageError("--toml and --json exclude each other; give one")
    if str(samples) == str(reference):
        raise click.UsageError("SAMPLES and REFERENCE are the same file; give the nodes' and then the meter's")
    request = _request(**options)
    # The small file first, so that a mistake in it shows at once.
    meters = request.meter.split(",") if request.meter else request.devices
    meter = read_series(reference, meter_zone or zone, dates, meters, wants_total=not request.meter)
    nodes = request.config.tree.hardware if request.config else ()
    report = run(read_series(samples, zone, dates, {*nodes, *(request.only or ()), *request.excluded}), meter, request)
    if output.as_json:
        print_json(report)
    else:
        print_notes(report["notes"])
        if as_toml and report["proposal"]:
            click.echo(report["proposal"]["config"], nl=False)
        elif "best" in report and not as_toml:
            _print(report, output)
    if report["refusal"]:
        raise SlurmPowerError(f"nothing is proposed: {report['refusal']['message']}")


def _request(device: str | None, **options: Any) -> CalibrationRequest:
    options["excluded"] = options["excluded"] or ()
    described = [options.pop(key) for key in ("gpus_per_node", "gpu_max_w", "budget_w", "host_w")]
    if any(described) or (options["cap_w"] and not device and not given_config()):
        gpus = NodeDescription(*described)
        if not (gpus.per_node and gpus.max_w and options["cap_w"]):
            raise click.UsageError("give all of --cap, --gpus-per-node and --gpu-max, or else --device and a config")
        if options["cap_w"] > gpus.max_w:
            raise click.UsageError("--cap is above --gpu-max; swap them")
        if gpus.budget_w and not gpus.host_w:
            raise click.UsageError("--budget needs --host-power, since the samples do not show what GPUs left unused")
        try:
            return CalibrationRequest(devices=(check_name(device),) if device else (), gpus=gpus, **options)
        except ValueError as error:
            raise click.UsageError(f"--device: {error}") from None
    if not device and not given_config():
        return CalibrationRequest(**options)
    config = load_config(given_config())
    if not device and len(config.device) != 1:
        raise click.UsageError(f"the config has {len(config.device)} devices; name the meter's with --device")
    names = (device_named(config.tree, name.strip()) for name in (device or config.device[0].name).split(","))
    return CalibrationRequest(config=config, devices=tuple(dict.fromkeys(names)), **options)


def _print(report: dict[str, Any], output: Output) -> None:
    best, proposal = report["best"], report["proposal"]
    output.echo(_overview(report))
    rows = (
        row for row in report["statistics"] if row == best or row["statistic"] in _SHOWN or not output.is_for_people
    )
    output.print_formatted(_COLUMNS, (row | {"chosen": "yes" if row == best else "-"} for row in rows))
    other = f", beside {format_power(best['other_load_w'])} of other load" if best["other_load_w"] else ""
    bias = f"{abs(best['bias']):.1%} too {'high' if best['bias'] >= 0 else 'low'}"
    output.echo(f"\nThe nodes' {best['statistic']} follows the meter best, and reads {bias}{other}.")
    if proposal:
        output.echo(f"Correction: {proposal['correction']}, with {proposal['margin']:.1%} for the held-out error.")
        if proposal["cap_w"]:
            caps = f"{proposal['cap_w']} W per GPU, against {proposal['cap_before_w']} W uncorrected"
            bound_by = proposal["bound_by"] or "the GPU's maximum"
            output.echo(f"Cap: {caps}; bound by {bound_by}.")
        output.echo("\n" + proposal["config"].rstrip("\n"))


def _overview(report: dict[str, Any]) -> str:
    offset_s, uncertainty_s, how = report["offset_s"], report["offset_uncertainty_s"], "as given"
    if uncertainty_s is not None:
        how = f"to within {uncertainty_s:g} s; correlation {report['correlation']:.3f}"
    common, held = (format_duration(report[key] * report["window_s"]) for key in ("minutes", "held_out_minutes"))
    return (
        f"{report['samples']:,} samples of {report['nodes']:,} nodes; a meter reading every "
        f"{report['meter_period_s']:.3g} s; {common} in common, of which {held} are held out\n"
        f"The meter's clock is {abs(offset_s):,.1f} s {'behind' if offset_s < 0 else 'ahead'} ({how}).\n"
    )
