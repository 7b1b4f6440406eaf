"""`slurm-power plan`, with the values that its options take, its tables and its plot."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import Parsed, given_config, json_option, noheader_option, parsable_option
from slurm_power.cli.output import Table, print_json
from slurm_power.config.load import load_config
from slurm_power.curves.measured import CREDITS
from slurm_power.errors import SlurmPowerError
from slurm_power.planning.provisioning.search import CapPlan
from slurm_power.planning.provisioning.site import PlanOptions, Site
from slurm_power.planning.provisioning.summary import summarize
from slurm_power.sim.pictures import check_can_draw
from slurm_power.slurm import hostlist
from slurm_power.text import counted, printable, quoted
from slurm_power.units import format_power, parse_power_w

_MAX_W = 1e11
_PLOT_POINTS, _MAX_DEVICES, _MAX_CONFIG_LINES = 400, 10, 60


def _power_w(text: str, least_w: float = 0) -> float:
    if not least_w <= (watts := parse_power_w(text)) <= _MAX_W:
        raise ValueError(f"{quoted(text)} is not between {least_w:g}W and {format_power(_MAX_W)}; check its unit")
    return watts


def _share(text: str) -> float:
    if not re.fullmatch(r"0|[0-9]{1,2}(\.[0-9]{1,6})? ?%", text.strip()):
        raise ValueError(f"{quoted(text)} is not a percentage below 100; write it like 3%")
    return float(text.strip().removesuffix("%")) / 100


def _speed(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?x?", text) or not (speed := float(text.removesuffix("x"))):
        raise ValueError(f"{quoted(text)} is not a speed; write it like 2.4")
    return speed


def _nodes(text: str) -> tuple[str, ...]:
    if not (nodes := tuple(hostlist.expand(text))):
        raise ValueError("it names no node; write it like gpu[01-04,07]")
    return nodes


_POWER, _POSITIVE = Parsed("power", _power_w), Parsed("power", lambda text: _power_w(text, 1))
_SHARE, _FILE = Parsed("percent", _share), click.Path(path_type=Path, dir_okay=False)
# Each is an option, and a key of --generation: its name in PlanOptions, its type and its help.
_GENERATION_OPTIONS: dict[str, tuple[str, Any, str]] = {
    "overhead-per-gpu": ("overhead_per_gpu_w", _POWER, "All that is not a GPU, for each GPU. It adds to those below."),
    "gpus-per-node": ("gpus_per_node", click.IntRange(1, 1024), "Only whole nodes fit. Default: the tree's, else 1."),
    "host-power": ("host_w", _POWER, "What one node draws apart from its GPUs. Default: the tree's."),
    "network-power": ("network_w", _POWER, "One node's part of the switches and optics."),
    "nodes-per-rack": ("nodes_per_rack", click.IntRange(1, 1024), "Only whole racks of this many fit."),
    "rack-budget": ("rack_budget_w", _POSITIVE, "The most for one rack. Alone, it fills each rack as far as it goes."),
    "rack-overhead": ("rack_overhead_w", _POWER, "What one rack draws apart from its nodes."),
    "min-cap": ("min_cap_w", _POSITIVE, "Try no lower cap."),
    "max-cap": ("max_cap_w", _POSITIVE, "Try no higher cap."),
    "baseline": ("baseline_w", _POSITIVE, "The cap that gains are measured against. Default: the highest."),
    "scale-to": ("scale_to_w", _POSITIVE, "Stretch the curves to a GPU with this maximum, for a first guess."),
}


def _generation(text: str) -> dict[str, Any]:
    name, *pairs = shlex.split(text) or [""]
    values: dict[str, Any] = {"name": name}
    for key, _, value in (pair.partition("=") for pair in pairs):
        if key == "curve":
            values["curves"] = (*values.get("curves", ()), value)
        elif key == "speed":
            values["speed"] = _speed(value)
        elif key in _GENERATION_OPTIONS:
            field, kind, _ = _GENERATION_OPTIONS[key]
            values[field] = kind.convert(value, None, None)
        else:
            raise ValueError(f"{quoted(key)} is not a key; use speed, curve, {', '.join(_GENERATION_OPTIONS)}")
    if "=" in name or not name or "speed" not in values:
        raise ValueError(f"{quoted(text)} has no speed or no name; write it like 'B200 speed=2.4 curve=b200.csv'")
    return values


_NODES, _GENERATION = Parsed("nodes", _nodes), Parsed("'NAME KEY=VALUE...'", _generation)


def _generation_options(command: Callable[..., None]) -> Callable[..., None]:
    for key, (field, kind, text) in reversed(_GENERATION_OPTIONS.items()):
        command = click.option(f"--{key}", field, type=kind, help=text)(command)
    return command


@click.command()
@click.option("--budget", "budget_w", type=_POSITIVE, help="The most that the whole site may draw, like 150MW.")
@click.option("--tree", "--config", "tree", type=_FILE, help="Keep every limit of this config's power tree.")
@click.option(
    "--curve",
    "curves",
    multiple=True,
    metavar="CURVE",
    help="FILE, FILE:WORKLOAD or a built-in name. Repeat it for a mix; CURVE=60% sets its share of the GPUs.",
)
@click.option("--list-curves", is_flag=True, help="Show the built-in curves, and who measured them.")
@_generation_options
@click.option("--cooling", type=_SHARE, help="Cooling that --budget pays for, as a share of the nodes and racks.")
@click.option("--other-load", "other_w", type=_POWER, help="Storage, services and other fixed load within --budget.")
@click.option(
    "--reserve", type=_SHARE, help="Leave this much of every limit. Default: 0%; with --tree, as dimmerd does."
)
@click.option("--by-draw", is_flag=True, help="Count a GPU at its curve's measured draw, and not at its cap.")
@click.option("--gpus", type=click.IntRange(1, 10**8), metavar="N", help="Find the best cap for this many GPUs.")
@click.option(
    "--installed",
    "is_installed",
    is_flag=True,
    help="Find the best cap for the nodes of --tree, or of the site's config.",
)
@click.option("-w", "--nodelist", "nodes", type=_NODES, help="Plan for only these nodes of the tree.")
@click.option("--idle-power", "idle_w", type=_POWER, help="Let nodes idle, at this much each; 0W is switched off.")
@click.option(
    "--generation",
    "generations",
    type=_GENERATION,
    multiple=True,
    help="Compare GPU models: 'B200 speed=2.4 curve=b200.csv host-power=4kW'. Options fill in what it leaves out.",
)
@click.option("--plot", "plot_path", type=_FILE, help="Draw the plan into a .png, .svg or .pdf file.")
@click.option("--toml", "as_toml", is_flag=True, help="Print only the config lines.")
@json_option
@noheader_option
@parsable_option
def plan(list_curves: bool, as_toml: bool, as_json: bool, noheader: bool, parsable: bool, **options: Any) -> None:
    """Find the GPU cap that gets the most throughput out of a power budget.

    A lower cap slows each GPU, but lets more of them fit. With --gpus or --installed, it finds the best cap for the
    GPUs that you have. It needs no Slurm and no GPU.
    """
    if list_curves:
        _print_curves(as_json=as_json, noheader=noheader, parsable=parsable)
        return
    if as_json and as_toml:
        raise click.UsageError("give --json or --toml; the JSON has the config lines under `config`")
    if plot_path := options.pop("plot_path"):
        check_can_draw(plot_path)
    plans = _make_plans(**{name: value for name, value in options.items() if value is not None})
    summary = summarize(plans)
    if as_json:
        print_json(summary)
    else:
        if as_toml:
            click.echo(summary["config"].encode(), nl=False)
        else:
            _print_caps(summary, noheader=noheader, parsable=parsable)
            if not (noheader or parsable):
                _print_conclusion(summary, has_tree=plans[0].site.has_tree)
        for note in summary["notes"]:
            click.echo(f"note: {printable(note)}", err=True)
    if plot_path:
        _draw(plans, plot_path)


def _make_plans(generations: Sequence[dict[str, Any]], tree: Path | None = None, **given: Any) -> list[CapPlan]:
    """The site's own config is read only for a question about its nodes."""
    if len({values["name"] for values in generations}) < len(generations):
        raise click.UsageError("two generations have the same name; rename one")
    path, config, plans = tree or given_config(), None, []
    if given["is_installed"] or "nodes" in given:
        config = load_config(path)
    elif path and ((found := load_config(path)).device or "budget_w" not in given):
        config = found
    for values in generations or [{}]:
        options = PlanOptions(**given | values)
        prefix = f"{printable(options.name)}: " if options.name else ""
        if errors := options.usage_errors(has_tree=bool(config)):
            raise click.UsageError(prefix + errors[0])
        try:
            plans.append(CapPlan(Site(options, config)))
        except SlurmPowerError as error:
            raise SlurmPowerError(f"{prefix}{error}") from None
    return plans


def _print_curves(*, as_json: bool, noheader: bool, parsable: bool) -> None:
    if as_json:
        keys = ("name", "caps_w", "throughputs", "draws_w")
        print_json({"curves": [{k: getattr(c, k) for k in keys} | {"credit": by} for c, by in CREDITS.items()]})
    else:
        rows = ((curve.name, f"{curve.caps_w[0]:g}-{curve.caps_w[-1]:g}W", by) for curve, by in CREDITS.items())
        Table(("NAME", "CAPS", "MEASURED_BY"), noheader=noheader, parsable=parsable).print(rows)


def _print_caps(summary: dict[str, Any], *, noheader: bool, parsable: bool) -> None:
    rows = [
        {
            "GENERATION": plan.get("name"),
            "CAP": f"{row['cap_w']}W",
            "GPUS": row["gpus"],
            "NODES": row["nodes"],
            "IDLE": row["idle_nodes"],
            "RACKS": row["racks"],
            "PER_GPU": f"{row['per_gpu']:.3f}",
            "THROUGHPUT": f"{row['throughput']:.1f}",
            "GAIN": f"{row['gain']:+z.1%}",
            "NOTE": ",".join(role for role in ("best", "baseline") if plan[role]["cap_w"] == row["cap_w"]) or None,
            "BOUND_BY": row["bound_by"],
        }
        for plan in summary["generations"] or [summary]
        for row in plan["caps"]
    ]
    # A script gets the same columns every time.
    header = [title for title in rows[0] if noheader or parsable or any(row[title] for row in rows)]
    Table(header, noheader=noheader, parsable=parsable).print([row[title] for title in header] for row in rows)


def _print_conclusion(summary: dict[str, Any], *, has_tree: bool) -> None:
    best, base = summary["best"], summary["baseline"]
    if has_tree:
        click.echo(f"\nThe fullest of {counted(len(summary['devices']), 'limit')}; --json has them all:")
        Table(("LIMIT", "NODES", "LOAD", "BUDGET", "FULL")).print(
            (d["name"], d["nodes"], f"{d['load_w']}W", f"{d['budget_w']}W", f"{d['load_w'] / (d['budget_w'] or 1):.1%}")
            for d in summary["devices"][:_MAX_DEVICES]
        )
    click.echo()
    for each in summary["generations"]:
        name, cap_w = printable(each["name"]), each["best"]["cap_w"]
        click.echo(f"{name} is best at {cap_w} W, where it does {each['against_first']:.2f}x the work of the first.")
    model = f"{printable(summary['generation'])} " if summary["generation"] else ""
    idle = f", with {counted(best['idle_nodes'], 'node')} idle" if best["idle_nodes"] else ""
    click.echo(f"Best: {best['gpus']:,} {model}GPUs at {best['cap_w']} W{idle}.")
    click.echo(f"Gain: {best['gain']:+z.1%} over {base['gpus']:,} GPUs at {base['cap_w']} W ({base['why']}).")
    parts = (f"{name.replace('_', ' ')} {format_power(watts)}" for name, watts in best["power_w"].items() if watts)
    click.echo(f"Power: {', '.join(parts)}; {summary['reserve'] * 100:.3g}% of each limit is left in reserve.\n")
    if summary["config"].count("\n") > _MAX_CONFIG_LINES:
        click.echo("The config lines are many; print them with --toml.")
    else:
        click.echo(f"# For slurm-power.toml:\n{summary['config']}", nl=False)


def _draw(plans: Sequence[CapPlan], path: Path) -> None:
    """Plot throughput against cap, and the two factors that make it. The first plan's baseline is 100%."""
    from matplotlib.figure import Figure  # It is slow to import.

    figure, first = Figure(figsize=(10, 8), layout="constrained"), plans[0].baseline
    total, gpus, each = figure.subplot_mosaic("TT;GE", height_ratios=(3, 2)).values()
    for i, plan in enumerate(plans):
        color, best, site, sample = f"C{i}", plan.best, plan.site, plan.sample(_PLOT_POINTS)
        caps_w = [packing.cap_w for packing in sample]
        totals = [100 * packing.throughput / first.throughput for packing in sample]
        allowed = sum(not (site.must_all_run and packing.idle_nodes) for packing in sample)
        total.plot(caps_w[:allowed], totals[:allowed], color)
        if allowed < len(sample):
            total.plot(caps_w[allowed - 1 :], totals[allowed - 1 :], f"{color}:", label="with some nodes switched off")
        name = printable(site.options.name or "this GPU").replace("$", r"\$")  # matplotlib takes $...$ for a formula.
        label = f"{name}: best at {best.cap_w} W, {best.gpus:,} GPUs, a gain of {plan.gain(best):+.1%}"
        if plan.edge:
            label += " (at the curve's edge)"
        total.plot(best.cap_w, 100 * best.throughput / first.throughput, f"{color}*", markersize=16, label=label)
        gpus.plot(caps_w, [packing.gpus for packing in sample], color)
        measured = [at for at, cap_w in enumerate(caps_w) if cap_w in site.mix.measured_caps_w]
        each.plot(caps_w, [packing.per_gpu for packing in sample], f"{color}o-", markevery=measured)
    total.axhline(100, color="black", linestyle="--", linewidth=0.8)
    total.set(title="The cluster's throughput", ylabel=f"% of {first.gpus:,} GPUs at {first.cap_w} W")
    total.legend(frameon=False)
    gpus.set(title="GPUs that fit", xlabel="cap per GPU (W)")
    each.set(title="Throughput of one GPU (dots: the curve's points)", xlabel="cap per GPU (W)")
    figure.savefig(path, dpi=100)
