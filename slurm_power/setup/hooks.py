"""Builds the files that Slurm itself runs: the hooks' launchers, the SPANK plugin and the job-submit filter."""

import json
import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from slurm_power.config.caps import CapRule, Caps
from slurm_power.config.job_options import JOB_OPTIONS
from slurm_power.config.schema import Config
from slurm_power.prioritizer.decide import notes_path
from slurm_power.prioritizer.first_factors import table_path
from slurm_power.setup.files import PlannedFile, asset, build_library, is_current, render_template, write_files
from slurm_power.setup.layout import InstallLayout
from slurm_power.slurm.client import IF_FACTOR
from slurm_power.slurm.plugin import PLUGIN as PLUGIN
from slurm_power.slurm.plugin import plugin_release, release_name
from slurm_power.slurm.records import BOOST, BOOST_SPREAD
from slurm_power.slurm.reservations import RESERVATION_PREFIX

HOOKS = ("prolog", "epilog")
LATE_PROLOG = "late-prolog"  # The plugin looks for it in its own folder.
FILTER = "filter.lua"
# Slurm loads only a plugin of its own release, but the headers of any of these give the same code for the others.
# Add a release once its own headers have given the same bytes too.
SAME_HEADERS = ((22, 5), (23, 2), (23, 11), (24, 5), (24, 11), (25, 5), (25, 11), (26, 5))


def launchers(config: Config, places: InstallLayout) -> list[PlannedFile]:
    items = []
    for kind in HOOKS:
        script = places.assets / kind / f"slurm_power_{kind}.py"
        # -I: root must not import from the working directory or from anybody's home.
        command = shlex.join(map(str, (places.python, "-I", script, config.paths.run, places.config)))
        text = render_template("etc/hook.sh.in", kind=kind, command=command, run=shlex.quote(str(config.paths.run)))
        items.append(PlannedFile(places.lib / kind, text, 0o755))
    late = (places.python, "-I", "-m", "slurm_power.agent.late_prolog", places.config)
    text = render_template("etc/late-prolog.sh.in", command=shlex.join(map(str, late)))
    return [*items, PlannedFile(places.lib / LATE_PROLOG, text, 0o755)]


def _options_macro() -> str:
    """The job options, as the compiler flag from which spank/gpupower.c makes its table."""
    rows = []
    for option in JOB_OPTIONS:
        fields = (option.name, option.flag, option.argument, option.help_text, option.task_variable)
        literals = [json.dumps(text, ensure_ascii=False) for text in fields]  # C quotes text as JSON does.
        rows.append(f"OPTION({', '.join(literals)})")
    return f"-DJOB_OPTIONS={' '.join(rows)}"


def compile_plugin(*flags: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        build_library(asset("spank/gpupower.c"), Path(folder) / PLUGIN, _options_macro(), *flags)
        return (Path(folder) / PLUGIN).read_bytes()


def prebuilt_plugin(release: tuple[int, int]) -> Path:
    """Where a deb or an RPM keeps its build for that Slurm release. Other installs have none."""
    return asset(f"spank/gpupower-{release_name(release)}.so")


def prebuild_plugins() -> list[Path]:
    """Build the plugin for the release of this host's Slurm headers, and for every release with the same headers."""
    own = plugin_release(compile_plugin())
    assert own
    items = []
    for year, month in SAME_HEADERS if own in SAME_HEADERS else [own]:
        plugin = compile_plugin("-s", f"-DFOR_RELEASE=0x{year:02x}{month:02x}00")
        items.append(PlannedFile(prebuilt_plugin((year, month)), plugin, 0o755))
    write_files(items)
    return [item.path for item in items]


def filter_item(config: Config, lib: Path) -> PlannedFile:
    return PlannedFile(lib / FILTER, render_filter(config).encode())


def refresh_filter(config: Config, lib: Path, job_submit: Path) -> bool:
    """Write the filter for this config, and return whether it has changed."""
    item = filter_item(config, lib)
    if is_current(item):
        return False
    write_files([item])
    make_slurmctld_reload(job_submit)
    return True


def make_slurmctld_reload(job_submit: Path) -> None:
    """slurmctld reads job_submit.lua, and so our filter, again once its time has moved on by a whole second."""
    if job_submit.exists():
        later = max(time.time(), job_submit.stat().st_mtime + 1)
        os.utime(job_submit, (later, later))


def _literal(value: object) -> str:
    """The value as Lua source. A key whose value is None is left out."""
    if isinstance(value, dict):
        items = (f"[{_literal(key)}] = {_literal(item)}" for key, item in value.items() if item is not None)
        return "{ " + ", ".join(items) + " }"
    if isinstance(value, list):
        return "{\n" + "".join(f"    {_literal(item)},\n" for item in value) + "}"
    if isinstance(value, str):
        escaped = re.sub(rb"[^\w.+%/-]", lambda byte: b"\\%03d" % ord(byte[0]), value.encode())
        return f'"{escaped.decode()}"'
    return "true" if value is True else repr(value)


def _set(names: Iterable[str] | None) -> dict[str, bool] | None:
    return dict.fromkeys(names, True) if names else None


def _rule(rule: Caps | CapRule) -> dict[str, object]:
    table: dict[str, object] = {}
    if isinstance(rule, CapRule):
        table["partition"] = _set(rule.partition)
        table["qos"] = _set([name.lower() for name in rule.qos or ()])
        table["account"] = _set([name.lower() for name in rule.account or ()])
    table |= {"min_w": rule.min, "max_w": rule.max, "default": rule.default and str(rule.default)}
    return table | {"default_tier": rule.default_tier, "max_tier": rule.max_tier}


def render_filter(config: Config) -> str:
    # No node is known at submit time, so overrides for nodes are left to the nodes.
    overrides = [o for o in config.override if not o.nodes and "caps" in (o.parts or ["caps"])]
    settings = {
        "mode": config.mode,
        "options": [{"flag": option.flag, "variable": option.submit_variable} for option in JOB_OPTIONS],
        "overrides": [{"mode": o.mode, "partitions": _set(o.partitions)} for o in overrides],
        "rules": [_rule(config.caps), *map(_rule, config.caps.rule)],
        "leaves_comment": config.recorder.sacct_field != "AdminComment" or None,
        "first_factors": str(table_path(config.paths)) if config.ever_acts("prioritizer") else None,
        "strength": config.prioritizer.strength,
        "notes": str(notes_path(config.paths)),
        "if_factor": IF_FACTOR,
        "reservation_prefix": RESERVATION_PREFIX,
        "boost": BOOST,
        "boost_spread": BOOST_SPREAD,
    }
    template, line = asset("spank/filter.lua").read_text(), f"local settings = {_literal(settings)}"
    return re.sub(r"(?m)^local settings = .*@SETTINGS@.*$", lambda _: line, template)
