"""`slurm-power config` and its subcommands."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import msgspec
from pydantic import ValidationError

from slurm_power.cli.options import Parsed, config_option, folded_nodes_type, given_config, json_option
from slurm_power.cli.output import print_json
from slurm_power.config.load import (
    ConfigError,
    ConfigFile,
    config_digest,
    load_config,
    load_contact,
    load_with_text,
    parse_config,
)
from slurm_power.config.location import find_config
from slurm_power.config.mistakes import explain
from slurm_power.config.power import MAX_NAME, JobCurve
from slurm_power.config.review import ConfigProblem, TreeReview, curve_problems, takeover_problems
from slurm_power.config.schema import Config
from slurm_power.config.text import read_config_text
from slurm_power.curves.sheet import read_curve
from slurm_power.dimmer.curtail import CURTAILMENTS_FILE, SavedCurtailments
from slurm_power.errors import SlurmPowerError
from slurm_power.files import VersionedJson
from slurm_power.planning.schedule.rows import parse_share
from slurm_power.planning.schedule.tables import WATT_KEYS, import_schedule
from slurm_power.setup.config_source import Fetched, fetch
from slurm_power.setup.files import PlannedFile, write_files
from slurm_power.setup.hooks import refresh_filter
from slurm_power.setup.layout import InstallLayout
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted
from slurm_power.wire.key import create_key
from slurm_power.wire.status import lost_curtailment

_MAX_SHOWN = 3  # of the devices that bind one safe cap


@click.group()
def config() -> None:
    """Check, import or fetch the config, and make the files that depend on it."""


@config.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@json_option
@config_option
def check(file: Path | None, as_json: bool) -> None:
    """Report every mistake in the config, or summarise it and show each node's safe cap.

    FILE is the config to check, and defaults to the one in use. The command exits with status 1 if the config has a
    mistake, or if it has a node or a budget that dimmerd could not protect.
    """
    path = find_config(file or given_config())
    with _mistakes_as_json(path, as_json):
        loaded = load_config(path)
    review = TreeReview(loaded)
    problems = [*review.problems(), *takeover_problems(loaded), *curve_problems(loaded), *_lost_curtailments(loaded)]
    caps = review.safe_caps()
    by_watts = {cap_w: list(group) for cap_w, group in itertools.groupby(caps, lambda cap: cap.cap_w)}
    nodes = {cap_w: hostlist.fold(node for cap in group for node in caps[cap]) for cap_w, group in by_watts.items()}
    counts = {"overrides": len(loaded.override), "cap_rules": len(loaded.caps.rule), "devices": len(loaded.device)}
    if loaded.dimmer.curve:
        counts["curves"] = len(loaded.dimmer.curve)
    has_fault = any(problem.level == "fault" for problem in problems)
    if as_json:
        safe_caps = [{"nodes": names, "cap_w": cap_w} for cap_w, names in nodes.items()]
        bindings = [
            {"nodes": hostlist.fold(names), "cap_w": cap_w, "device": rating.device.name, "rating": rating.name}
            for (cap_w, rating), names in caps.items()
            if rating
        ]
        found = [{"level": p.level, "code": p.code, "message": p.message, "fix": p.fix, **p.facts} for p in problems]
        summary: dict[str, object] = {"mistakes": [], "mode": loaded.mode, **counts}
        print_json({**summary, "safe_caps": safe_caps, "bindings": bindings, "problems": found})
    else:
        click.echo(f"{path} loads, but its power tree has faults." if has_fault else f"{path} is valid.")
        click.echo(f"mode: {loaded.mode}, " + ", ".join(f"{name.replace('_', ' ')}: {n}" for name, n in counts.items()))
        for cap_w, group in by_watts.items():
            bound_by = ", ".join(c.bound_by.name if c.bound_by else "the GPU's maximum" for c in group[:_MAX_SHOWN])
            if len(group) > _MAX_SHOWN:
                bound_by += f" and {len(group) - _MAX_SHOWN} more"
            click.echo(f"safe cap of {nodes[cap_w]}: {cap_w} W per GPU, bound by {bound_by}")
        for problem in problems:
            click.echo(f"{problem.level}: {problem.message}; {problem.fix}")
    if has_fault:
        click.get_current_context().exit(1)


def _lost_curtailments(config: Config) -> list[ConfigProblem]:
    """Warn of curtailments whose device is no longer in the config. Only root on dimmerd's host can read them.

    StateFile is not used, since it would move a damaged file aside, and a check must change nothing.
    """
    try:
        stored = (config.paths.state / "dimmerd" / CURTAILMENTS_FILE).read_bytes()
        saved = msgspec.json.decode(msgspec.json.decode(stored, type=VersionedJson).data, type=SavedCurtailments)
    except (OSError, msgspec.DecodeError):
        return []
    lost = saved.at(time.time()).matched_to(config.tree).lost
    return [ConfigProblem("warning", "curtail_lost", *lost_curtailment(device), {"device": device}) for device in lost]


@contextmanager
def _mistakes_as_json(path: Path, as_json: bool) -> Iterator[None]:
    """With --json, also print an error's lines, each of the form `FILE:LINE: message`, as JSON."""
    try:
        yield
    except SlurmPowerError as error:
        if as_json:
            # A line that names another file is about a file that this one includes.
            pattern = rf"(?m)^(?:(?:{re.escape(str(path))}|(/.+?)(?=:[0-9]+: )):([0-9]*):? )?(.+)$"
            mistakes = [
                {"file": other or str(path), "line": int(line) if line else None, "message": why}
                for other, line, why in re.findall(pattern, str(error))
            ]
            print_json({"mistakes": mistakes})
        raise


def _parse_derating(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,3}\.?[0-9]{1,6}%?", text):
        raise ValueError(f"{quoted(text)} is not a share; write it like 80%")
    return parse_share(float(text.removesuffix("%")), text.endswith("%"))


@config.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--derating",
    type=Parsed("percent", _parse_derating),
    help="Set the share of a breaker's rating that it may carry continuously, for rows that give none. Use 80% "
    "for standard breakers, and 100% for breakers that are rated for continuous load.",
)
@json_option
def import_(file: Path, derating: float | None, as_json: bool) -> None:
    """Convert a panel schedule, saved as CSV, to the config's power tree, and print it.

    The columns are Name, Parent, Feed, Budget (continuous) or Breaker and Derating, Volts, Poles, Power factor,
    Other load, Nodes, Phase, GPUs, GPU max, GPU min, Overhead and Notes. Notes on what was assumed or ignored go to
    standard error.
    """
    with _mistakes_as_json(file, as_json):
        schedule = import_schedule(file, derating)
    for note in schedule.notes:
        click.echo(f"slurm-power: {printable(note)}", err=True)
    if as_json:
        devices, hardware = (
            [{f"{key}_w" if key in WATT_KEYS else key: value for key, value in table.items()} for table in tables]
            for tables in (schedule.devices, schedule.hardware)
        )
        print_json({"mistakes": [], "devices": devices, "hardware": hardware, "notes": schedule.notes})
    else:
        click.echo(schedule.toml().encode())  # TOML is UTF-8 under any locale.


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--name", help="Name the curve, for use in events. The default is the file's name.")
@click.option("-p", "--partition", help="Use the curve for the jobs of these partitions.")
@click.option("-q", "--qos", help="Use the curve for the jobs of these QOS names.")
@click.option("-A", "--account", help="Use the curve for the jobs of these accounts.")
@click.option("-w", "--nodelist", "nodes", type=folded_nodes_type, help="Use the curve only on these nodes.")
@click.option("--gpu-max", help="Give the measured GPUs' maximum power. The default is the curve's highest cap.")
def curve(file: Path, **keys: str | None) -> None:
    """Convert a throughput curve to the config lines that give it to dimmerd, and print them.

    FILE is a CSV file with the columns cap_w and throughput, such as `slurm-power profile` writes.
    """
    measured = read_curve(file)
    table: dict[str, object] = {"name": re.sub(r"[^A-Za-z0-9_.+-]+", "_", measured.name).lstrip(".+-")[:MAX_NAME]}
    table |= {key: value for key, value in keys.items() if value is not None}
    table["cap_w"] = measured.caps_w
    table["throughput"] = tuple(float(f"{share:.4g}") for share in measured.throughputs)
    if measured.draws_w != measured.caps_w:
        table["draw_w"] = measured.draws_w
    try:
        job_curve = JobCurve.model_validate(table)
    except ValidationError as error:
        lines = (": ".join([str(file), *map(str, place[:1]), why]) for place, why in map(explain, error.errors()))
        raise SlurmPowerError("\n".join(lines)) from None
    click.echo(job_curve.toml(), nl=False)
    if not (job_curve.partition or job_curve.qos or job_curve.account):
        click.echo("slurm-power: with no --partition, --qos or --account, this curve stands for every job", err=True)


@config.command("filter")
@config_option
def filter_() -> None:
    """Render the job-submit filter from the config again, and make slurmctld load it.

    You need this only without systemd, where nothing does it for you after an edit to the config.
    """
    loaded, layout = load_config(given_config()), InstallLayout()
    if "controller" not in layout.load_manifest().roles:
        raise SlurmPowerError("the filter is not installed on this host; run `slurm-power install` on the controller")
    job_submit = loaded.slurm.client().conf.with_name("job_submit.lua")
    click.echo("The filter is new." if refresh_filter(loaded, layout.lib, job_submit) else "Nothing changed.")


def _fetch(loaded: Config, *, with_key: bool) -> Fetched:
    return fetch(loaded.controller.hosts[0], loaded, with_key=with_key)


@config.command("fetch")
@config_option
def fetch_() -> None:
    """Replace this host's config with the one in force on the controller.

    The config arrives as one file that contains everything it includes. The old config is kept with the suffix .old.
    A config that has an `include` of its own is not replaced.
    """
    path = find_config(given_config())
    old, source = read_config_text(path), ConfigFile.read(path)
    new = _fetch(load_contact(path), with_key=False).config_text
    is_same = new == old
    if source.names and not is_same:
        with suppress(ConfigError):
            is_same = config_digest(load_with_text(path)[1]) == config_digest(new)
    if is_same:
        click.echo("Nothing changed.")
        return
    if source.names:  # It may be the controller's own file, or shared with it.
        why = "this differs from the controller's config, but a fetch would end the include, and hide later trees"
        fix = "copy the controller's files here, or delete that line and fetch again"
        raise SlurmPowerError(f"{path}:{source.line}: include: {why}; {fix}")
    parse_config(new, "the controller's config")  # It may be from a newer release.
    backup = path.with_name(f"{path.name}.old")
    write_files([PlannedFile(backup, old.encode()), PlannedFile(path.resolve(), new.encode())])
    click.echo(f"Replaced {path}; the old one is {backup}.")


@config.command()
@click.option("--fetch", "from_controller", is_flag=True, help="Instead, copy the controller's key if there is none.")
@config_option
def key(from_controller: bool) -> None:
    """Create the cluster key, with which the agents and daemons authenticate each other."""
    loaded = load_config(given_config())
    path = loaded.paths.key
    if from_controller and path.exists():
        click.echo("Nothing changed.")
        return
    create_key(path, _fetch(loaded, with_key=True).key if from_controller else None)
    next_step = "" if from_controller else " On each node: slurm-power config key --fetch"
    click.echo(f"Created {path}.{next_step}")
