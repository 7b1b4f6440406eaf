"""What was done to the cluster, which is all that the checker is told. It imports nothing of the suite."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

OUTAGES = ("freeze", "power-loss", "cable-cut", "daemons-killed")
FATAL = ("xid79", "gpu-lost", "xid48")
# While one of these is disturbed, the watchdog cannot act.
WATCHDOG_NEEDS = ("watchdog", "slurmctld", "pause", "disk:controller")


@dataclass(eq=False)
class Fault:
    """A good reason to take a node out."""

    node: str
    kind: str
    from_s: float
    until_s: float = math.inf
    gpu: int | None = None  # if it harms only the job on that one
    was_off: bool = False
    was_drained: bool = False
    is_past: bool = False  # The watchdog has had its time to return the node.

    @property
    def is_outage(self):
        return self.kind in OUTAGES


@dataclass
class Order:
    """A job, or an array's task, that Slurm has accepted."""

    slurm_name: str = ""
    has_gpus: bool = True
    cap_w: int | None = None
    parent: str = ""
    dependency: str = ""
    cancelled_s: float = math.inf
    signalled_s: float = math.inf


class Deeds:
    def __init__(self, budgets_w):
        self.budgets_w = dict(budgets_w)
        self.orders = {}  # by name
        self.faults = []
        self._under_way = Counter()
        self._disturbed_s = defaultdict(lambda: -math.inf)

    def disturb(self, subject):
        """A subject is a service, `pause`, `disk:HOST` or `driver:NODE`."""
        self._under_way[subject] += 1

    def leave_alone(self, subject, now_s):
        self.touch(subject, now_s)
        self._under_way[subject] -= 1

    def touch(self, subject, now_s):
        self._disturbed_s[subject] = now_s

    def calm_s(self, subjects, now_s):
        """For how long none of these has been disturbed."""
        if any(self._under_way[subject] for subject in subjects):
            return 0
        return now_s - max(self._disturbed_s[subject] for subject in subjects)

    def able_s(self, nodes, now_s):
        """For how long the watchdog has been able to act, and to hear of these nodes."""
        theirs = [f"{kind}:{node}" for node in nodes for kind in ("agent", "disk")]
        return self.calm_s([*WATCHDOG_NEEDS, *theirs], now_s)


class Breaches(dict):
    """By promise and subject: when it first broke, and what was seen."""

    def add(self, now_s, promise, subject, text):
        self.setdefault((promise, subject), (now_s, text))

    @property
    def promises(self):
        return sorted({promise for promise, _ in list(self)})


class Stopwatches:
    def __init__(self):
        self._since_s = {}

    def lasted_s(self, key, is_so, now_s):
        if not is_so:
            self._since_s.pop(key, None)
            return 0
        return now_s - self._since_s.setdefault(key, now_s)
