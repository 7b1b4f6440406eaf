"""`slurm-power plan`, and the values that its options take."""

import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.options import Parsed, given_config, json_option, noheader_option, parsable_option
from slurm_power.cli.output import print_json
from slurm_power.cli.plan_output import draw_plans, print_caps, print_curves, print_plan
from slurm_power.config.load import load_config
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.planning.provisioning.options import PlanOptions, build_problem
from slurm_power.planning.provisioning.search import CapPlan, CapSearch
from slurm_power.planning.provisioning.summary import summarize
from slurm_power.sim.pictures import check_can_draw
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted
from slurm_power.units import parse_power_w

_MAX_W = 1e11
_PLOT_POINTS = 400


def _power_w(text: str) -> float:
    if (watts := parse_power_w(text)) > _MAX_W:
        raise ValueError(f"{quoted(text)} is more than any site has; check its unit")
    return watts


def _positive_w(text: str) -> float:
    if (watts := _power_w(text)) < 1:
        raise ValueError(f"{quoted(text)} leaves nothing to run on; give 1W or more")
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


_POWER, _POSITIVE, _SHARE = Parsed("power", _power_w), Parsed("power", _positive_w), Parsed("percent", _share)
_FILE = click.Path(path_type=Path, dir_okay=False)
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
    example = "write it like 'B200 speed=2.4 curve=b200.csv host-power=4kW'"
    try:
        name, *pairs = shlex.split(text)
    except ValueError:
        raise ValueError(f"{quoted(text)} is empty or has an open quote; {example}") from None
    if "=" in name or not name:
        raise ValueError(f"{quoted(text)} does not begin with a name; {example}")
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
    if "speed" not in values:
        raise ValueError(f"{quoted(name)} has no speed: one GPU's throughput at its curve's highest cap; {example}")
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
def plan(
    tree: Path | None,
    generations: tuple[dict[str, Any], ...],
    list_curves: bool,
    plot_path: Path | None,
    as_toml: bool,
    as_json: bool,
    noheader: bool,
    parsable: bool,
    **options: Any,
) -> None:
    """Find the GPU cap that gets the most throughput out of a power budget.

    A lower cap slows each GPU, but lets more of them fit. With --gpus or --installed, it finds the best cap for the
    GPUs that you have. It needs no Slurm and no GPU.
    """
    if list_curves:
        print_curves(as_json=as_json, noheader=noheader, parsable=parsable)
        return
    if as_json and as_toml:
        raise click.UsageError("give --json or --toml; the JSON has the config lines under `config`")
    common = PlanOptions(**options)
    config = _tree_config(tree or given_config(), common)
    all_options = _options_by_generation(common, generations, has_tree=bool(config))
    if plot_path:
        check_can_draw(plot_path)
    searches, plans, notes = zip(*(_solve(options, config) for options in all_options), strict=True)
    summary = summarize(plans, config or Config(), [note for some in notes for note in some])
    if as_json:
        print_json(summary)
    elif as_toml:
        click.echo(summary["config"].encode(), nl=False)
    elif noheader or parsable:
        print_caps(summary, noheader=noheader, parsable=parsable)
    else:
        print_plan(summary, has_tree=bool(config))
    if not as_json:
        for note in summary["notes"]:
            click.echo(f"note: {printable(note)}", err=True)
    if plot_path:
        draw_plans(plans, [search.sample(_PLOT_POINTS) for search in searches], plot_path)


def _tree_config(path: Path | None, options: PlanOptions) -> Config | None:
    """The site's own config is read only for a question about its nodes."""
    if options.is_installed or options.nodes:
        return load_config(path)
    config = load_config(path) if path else None
    return None if config and not config.device and options.budget_w else config


def _options_by_generation(
    common: PlanOptions, generations: tuple[dict[str, Any], ...], *, has_tree: bool
) -> list[PlanOptions]:
    if generations and (common.gpus or common.is_installed):
        raise click.UsageError("--generation compares GPUs that you might buy; leave out --gpus and --installed")
    if len({values["name"] for values in generations}) < len(generations):
        raise click.UsageError("two generations have the same name; rename one")
    all_options = [replace(common, **values) for values in generations] or [common]
    for options in all_options:
        if why := options.usage_error(has_tree=has_tree):
            raise click.UsageError(_generation_prefix(options) + why)
    return all_options


def _generation_prefix(options: PlanOptions) -> str:
    return f"{printable(options.name)}: " if options.name else ""


def _solve(options: PlanOptions, config: Config | None) -> tuple[CapSearch, CapPlan, list[str]]:
    try:
        problem, notes = build_problem(options, config)
        search = CapSearch(problem)
        return search, search.plan(), [_generation_prefix(options) + note for note in notes]
    except SlurmPowerError as error:
        raise SlurmPowerError(_generation_prefix(options) + str(error)) from None
