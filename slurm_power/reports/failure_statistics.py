"""The statistics of the reliability report: mean times, survival curves, the nodes' time at risk, and lemons. No I/O.

scipy is imported on first use, since it takes longer to load than most commands take to run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_power.reports.model import DAY_S, STORM_S, FailureData, Fault, JobRun

CONFIDENCE = 0.95
Floats = NDArray[np.float64]

FALSE_DISCOVERY_RATE = 0.05
# A node that fails at once, and stays out, has next to no exposure but is no repeat offender.
_MIN_LEMON_FAILURES = 2
_MAX_HISTOGRAM_FAILURES = 15


class MeanTime(NamedTuple):
    """None is unknown, or for `high`, unbounded."""

    mean: float | None
    low: float | None
    high: float | None


def mean_time(exposure: float, failures: int) -> MeanTime:
    """Of an exponential lifetime under right-censoring, with the exact two-sided chi-squared interval."""
    from scipy.special import chdtri

    if exposure <= 0:
        return MeanTime(None, None, None)
    tail = (1 - CONFIDENCE) / 2
    low = 2 * exposure / float(chdtri(2 * failures + 2, tail))
    if not failures:
        return MeanTime(None, low, None)
    return MeanTime(exposure / failures, low, 2 * exposure / float(chdtri(2 * failures, 1 - tail)))


def survival(ended: Sequence[float], unfinished: Sequence[float] = ()) -> tuple[Floats, Floats]:
    """Kaplan-Meier: each duration at which some ended, and the share that lasts longer."""
    durations, counts = np.unique(np.array(ended, np.float64), return_counts=True)
    everyone = np.sort(np.array([*ended, *unfinished], np.float64))
    at_risk = len(everyone) - np.searchsorted(everyone, durations)
    return durations, np.cumprod(1 - counts / at_risk, dtype=np.float64)


def quantile(curve: tuple[Floats, Floats], share: float) -> float | None:
    """None if too many are unfinished to tell."""
    durations, surviving = curve
    reached = np.flatnonzero(surviving <= 1 - share + 1e-12)
    return float(durations[reached[0]]) if len(reached) else None


def chance_of_at_least(counts: NDArray[np.int64] | int, total: int, shares: Floats) -> Floats:
    """If each of `total` failures fell on a node at random, by the nodes' shares of the exposure."""
    from scipy.special import bdtrc

    return np.asarray(bdtrc(np.minimum(np.asarray(counts) - 1, total), total, shares), np.float64)


def false_discovery_rates(p_values: Floats) -> Floats:
    """Benjamini-Hochberg. scipy.stats has it too, but would triple a report's start-up."""
    order = np.argsort(p_values)[::-1]
    rates = np.empty_like(p_values)
    rates[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return rates


def _covered_s(spans: Iterable[tuple[Sequence[str], float, float]], since: float, until: float) -> dict[str, float]:
    """By node, the time within any of the spans, which come in order of their starts."""
    seconds: dict[str, float] = defaultdict(float)
    reached: dict[str, float] = {}
    for nodes, start, end in spans:
        end = min(end, until)
        for node in nodes:
            begin = reached.get(node, since)
            if end > begin and end > start:
                seconds[node] += end - (start if start > begin else begin)
                reached[node] = end
    return dict(seconds)


def busy_seconds(runs: Iterable[JobRun], since: float, until: float) -> dict[str, float]:
    """Each node's time under jobs. Jobs that share a node count once, as its fault does."""
    in_order = sorted(runs, key=attrgetter("started_at"))
    return _covered_s(((run.nodes, run.started_at, run.ended_at) for run in in_order), since, until)


def down_seconds(data: FailureData) -> dict[str, float]:
    """Each node's time out of service."""
    spans = (([f.node], f.at, f.repaired_at) for f in data.earlier + data.faults if f.node and f.repaired_at)
    return _covered_s(spans, data.since, data.until)


def outages(data: FailureData) -> list[Fault]:
    """The faults that took a node out of service, without those of a node that was out already."""
    out_until: dict[str | None, float] = {}
    found = []
    for number, fault in enumerate(data.earlier + data.faults):
        back_at = out_until.get(fault.node, fault.at)
        if fault.at >= back_at and number >= len(data.earlier):
            found.append(fault)
        out_until[fault.node] = max(back_at, fault.repaired_at or back_at)
    return found


def count_interruptions(faults: Iterable[Fault]) -> int:
    """One fault that ends several jobs counts once, and so do several faults that end one job, as a switch's do."""
    count = 0
    ended: set[JobRun] = set()
    for fault in faults:
        if fault.runs and ended.isdisjoint(fault.runs):
            count += 1
        ended.update(fault.runs)
    return count


def _count_under_jobs(data: FailureData, faults: Sequence[Fault]) -> int:
    """How many of the faults came while their node had a job, whether or not they ended it."""
    by_node: dict[str | None, list[Fault]] = defaultdict(list)
    for fault in faults:
        if not fault.runs:
            by_node[fault.node].append(fault)
    found = {id(fault) for fault in faults if fault.runs}
    if not by_node:
        return len(found)
    for run in data.runs():
        for node in by_node.keys() & run.nodes:
            found.update(id(f) for f in by_node[node] if run.started_at <= f.at <= run.ended_at + STORM_S / 10)
    return len(found)


def _spread(count: int, seconds: Floats) -> Floats:
    """Share the failures out among the nodes by their time, or evenly if none has any."""
    return count * seconds / seconds.sum() if seconds.any() else np.full(len(seconds), count / max(1, len(seconds)))


def _at_risk(data: FailureData, busy_s: Mapping[str, float]) -> tuple[list[Fault], list[str], Floats, Floats]:
    """The failures that can be tested, the nodes that have names, and every node's exposure and expected failures."""
    faults = [fault for fault in outages(data) if fault.node]
    if not data.names_failed_node:
        alone = (run for run in data.runs() if len(run.nodes) == 1)
        busy_s = busy_seconds(alone, data.since, data.until)
        faults = [fault for fault in faults if any(len(run.nodes) == 1 for run in fault.runs)]
    down_s = down_seconds(data)
    names = sorted({*busy_s, *down_s, *(fault.node or "" for fault in faults)})
    unnamed = [0.0] * ((data.fleet or 0) - len(names))
    busy, down = (np.array([of.get(name, 0.0) for name in names] + unnamed) for of in (busy_s, down_s))
    if data.fleet is None:
        return faults, names, busy, _spread(len(faults), busy)
    # Faults show under load, so a node that works harder than the rest is expected to have more of them.
    up, loaded = data.until - data.since - down, _count_under_jobs(data, faults)
    return faults, names, up, _spread(loaded, busy) + _spread(len(faults) - loaded, np.maximum(up - busy, 0))


def find_lemons(data: FailureData, busy_s: Mapping[str, float]) -> dict[str, Any]:
    """Test each node for more failures than chance explains."""
    faults, names, exposure_s, expected = _at_risk(data, busy_s)
    causes: dict[str | None, Counter[str]] = defaultdict(Counter)
    for fault in faults:
        causes[fault.node][fault.cause] += 1
    counts = np.array([causes[name].total() for name in names] + [0] * (len(expected) - len(names)), np.int64)
    shares = np.clip(expected / max(1, len(faults)), 0, 1)
    p_values = np.where(counts >= _MIN_LEMON_FAILURES, chance_of_at_least(counts, len(faults), shares), 1)
    rates = false_discovery_rates(p_values)
    nodes = [
        {
            "node": names[i],
            "failures": int(counts[i]),
            "expected": float(expected[i]),
            "exposure_days": float(exposure_s[i]) / DAY_S,
            "p_value": float(p_values[i]),
            "q_value": float(rates[i]),
            "is_lemon": bool(rates[i] <= FALSE_DISCOVERY_RATE),
            "main_cause": causes[names[i]].most_common(1)[0][0],
        }
        for i in sorted(np.flatnonzero(counts), key=lambda i: (p_values[i], -counts[i]))
    ]
    return {
        "nodes_tested": len(counts),
        "lemons": [node for node in nodes if node["is_lemon"]],
        "nodes": nodes,
        "failures_per_node": _histogram(counts, shares) if faults else [],
    }


def _histogram(counts: Any, shares: Floats) -> list[dict[str, Any]]:
    """The last row has all the nodes with that many failures or more."""
    most = min(int(counts.max()), _MAX_HISTOGRAM_FAILURES)
    at_least = [float(chance_of_at_least(n, int(counts.sum()), shares).sum()) for n in range(most + 1)] + [0.0]
    seen = np.bincount(np.minimum(counts, most))
    return [{"failures": n, "nodes": int(seen[n]), "by_chance": at_least[n] - at_least[n + 1]} for n in range(most + 1)]
