"""Renders the job-submit filter: spank/filter.lua, with its `settings` table filled in from the config."""

import re
from collections.abc import Iterable

from slurm_power.config.caps import CapRule, Caps
from slurm_power.config.job_options import JOB_OPTIONS
from slurm_power.config.schema import Config
from slurm_power.prioritizer.filter_notes import notes_path
from slurm_power.prioritizer.first_factors import table_path
from slurm_power.setup.files import asset
from slurm_power.slurm.client import IF_FACTOR
from slurm_power.slurm.records import BOOST, BOOST_SPREAD
from slurm_power.slurm.reservations import RESERVATION_PREFIX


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
