"""Safety rules that can be taken out of the running daemons, and the promise that must then break."""

from collections.abc import Callable
from typing import NamedTuple


class Rule(NamedTuple):
    take_out: Callable[[], None]
    breaks: str


def _safe_cap():
    """Without a lease, a GPU goes to its maximum."""
    from slurm_power.agent import limits

    real = limits.allowance

    def allowance(uuid, leases, _, now_s):
        return real(uuid, [lease for lease in leases if now_s < lease.expires_s], 700, now_s)

    limits.allowance = allowance


def _knock():
    """A silent agent alone counts as a dead node."""
    from slurm_power.watchdog.nodes.liveness import Roll

    note = Roll.note_knock
    Roll.note_knock = lambda roll, node, _, began_s: note(roll, node, "silent", began_s)


def _undo():
    """The watchdog never lifts its drain."""
    from slurm_power.watchdog.nodes import return_to_service as comeback

    comeback.bring_back = lambda turn, incident: None


def _epilog():
    """A job's claim outlives it."""
    from slurm_power.agent.node import NodeCaps

    NodeCaps._end = lambda *_: None


RULES = {
    "safe-cap": Rule(_safe_cap, "budget"),
    "knock": Rule(_knock, "requeue"),
    "undo": Rule(_undo, "drain"),
    "epilog": Rule(_epilog, "cap left"),
}
