"""Looks up the rule for a kernel log line, with the site's own actions applied. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from slurm_power.faults.rules import LOG_RULES, Action, Rule

Actions = Mapping[str, Action]  # the site's, from [kernel_log.actions]

_SITE_ADVICE = "The site's config takes the node out for this; follow the site's procedure."


class LogMatch(NamedTuple):
    """The fault that one kernel log line reports."""

    code: str
    pci: str | None = None  # a GPU's has no function digit, as in Xid lines
    variant: str = ""
    is_detail: bool = False  # it adds to an earlier line, and is no new event


def rule_for(match: LogMatch, actions: Actions) -> Rule:
    """The most specific of the site's keys wins: code and variant, then code, then the general key such as `xid`."""
    suffix = f"-{match.variant}" if match.variant else ""
    exact_key, general_key = match.code + suffix, match.code.rstrip("0123456789") + suffix
    rule_key = exact_key if exact_key in LOG_RULES else general_key
    rule = LOG_RULES[rule_key]._replace(code=match.code)
    if match.is_detail or rule_key == "xid154-none":
        return rule
    action = next((actions[key] for key in (exact_key, match.code, rule_key) if key in actions), rule.action)
    if rule.action == "ignore" and action != "ignore":
        rule = rule._replace(remedy="inspect", advice=_SITE_ADVICE)
    return rule._replace(action=action)
