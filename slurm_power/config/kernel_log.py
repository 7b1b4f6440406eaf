"""The site's own actions for kernel log codes."""

import difflib
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from slurm_power.config.types import CaseBlind, Section
from slurm_power.faults.rules import LOG_RULES, Action
from slurm_power.text import quoted

_NUMBERED = re.compile(r"xid[1-9]\d{0,3}|sxid[1-9]\d{0,4}(-fatal|-nonfatal)?")


def _normal(key: str) -> str:
    """People copy codes as the driver spells them: `Xid 109`."""
    return re.sub(r"^(s?xid)[ _-]*0*(?=\d)", r"\1", key.strip().lower())


def _code(key: Any) -> str:
    code = _normal(str(key))
    if code == "xid154-none":
        raise ValueError("xid154-none says that a GPU has recovered, so it takes no action; remove the key")
    if code in LOG_RULES or _NUMBERED.fullmatch(code):
        return code
    close = [f"xid{code}"] if code.isdecimal() else difflib.get_close_matches(code, LOG_RULES, n=1)
    step = f"did you mean {close[0]}?" if close else "write one like xid109, sxid12028 or nvme-down"
    raise ValueError(f"{quoted(str(key))} is not a code of docs/reference/fault-codes.md; {step}")


def _each_code_once(table: Any) -> Any:
    if not isinstance(table, dict):
        raise ValueError('this is a table; head it [kernel_log.actions], with lines like xid109 = "ignore"')
    spelled: dict[str, str] = {}
    for key in table:
        if spelled.setdefault(_normal(key), key) != key:
            raise ValueError(f"{quoted(spelled[_normal(key)])} and {quoted(key)} are the same code; remove one")
    return table


_Actions = dict[Annotated[str, PlainValidator(_code)], Annotated[Action, CaseBlind]]


class KernelLogPolicy(Section):
    """What the agent and `triage` make of [the kernel log](fault-codes.md)."""

    actions: Annotated[_Actions, BeforeValidator(_each_code_once)] = Field(
        {}, description='`ignore`, `drain` or `requeue` by code, in place of the default: `{ xid109 = "ignore" }`.'
    )
