"""Finds the `kinds` of a target that would never be sent. No I/O."""

import difflib
from collections.abc import Iterator

from slurm_power.config.notify import Notify
from slurm_power.history.alerts import RULES, is_trouble
from slurm_power.recorder.notify.backlog import wants


def kind_mistakes(target: Notify) -> Iterator[str]:
    """Find the entries in the target's `kinds` that would never be sent."""
    for kind in target.kinds or ():
        if kind not in RULES:
            close = difflib.get_close_matches(kind, RULES, n=1)
            step = f"did you mean {close[0]}?" if close else "see docs/notifications.md"
            yield f'kinds has "{kind}", which is no kind of event; {step}'
        elif wants(target, kind) or any(kind in RULES[k].resolved_by for k in RULES if wants(target, k)):
            continue
        elif target.can_page and not is_trouble(kind):
            yield f'kinds has "{kind}", which never raises an alert; remove it'
        else:
            severity = RULES[kind].severity
            yield f'kinds has "{kind}", which is below {target.lowest_severity}; set min_severity = "{severity}"'
