"""From a fault's code to what is done about it, by the default table and the site's. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from slurm_power.faults.rules import RULES, Action

Actions = Mapping[str, Action]

_SITE_ADVICE = "The site's config takes the node out for this; follow the site's procedure."


class Sign(NamedTuple):
    """What one line says."""

    code: str
    pci: str | None = None  # a GPU's has no function digit, as in Xid lines
    variant: str = ""
    is_detail: bool = False  # it adds to an earlier line, and is no new event


class Verdict(NamedTuple):
    code: str
    action: Action
    meaning: str
    remedy: str
    advice: str
    is_node_wide: bool
    is_overridden: bool = False


def judge(sign: Sign, actions: Actions) -> Verdict:
    suffix = f"-{sign.variant}" if sign.variant else ""
    keys = [sign.code + suffix, sign.code]
    general = sign.code.rstrip("0123456789") + suffix
    rule_key = keys[0] if keys[0] in RULES else general
    verdict = Verdict(sign.code, *RULES[rule_key])
    if sign.is_detail or rule_key == "xid154-none":
        return verdict
    action = next((actions[key] for key in (*keys, rule_key) if key in actions), verdict.action)
    if action == verdict.action:
        return verdict
    if verdict.action == "ignore":
        verdict = verdict._replace(remedy="inspect", advice=_SITE_ADVICE)
    return verdict._replace(action=action, is_overridden=True)
