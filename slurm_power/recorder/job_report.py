"""Builds the report of `slurm-power job`: a job's limits, energy, attempts and slow GPUs, from its records. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median_high
from typing import Any, NamedTuple

from slurm_power.history.records import Event, LimitSpan, Throttling, Usage
from slurm_power.slurm import hostlist

_SLOWDOWNS = ("thermal", "power_brake", "hardware")
_MAX_LISTED = 20
# NVML also reports a slowdown while clocks change, so a stray reading must not count.
_MIN_SLOWED_S, _MIN_SLOWED_SHARE = 3.0, 0.01
_MIN_LAG = 0.15  # Sound GPUs under one power limit differ by up to about a tenth.
_MIN_UNEXPLAINED_S = 30.0  # Over fewer readings, clocks that are still rising would look like lag.
_MIN_IDLE_S = 60.0


class _JobGpu(NamedTuple):
    node: str
    clocks: Throttling

    @property
    def mhz(self) -> float:
        return self.clocks.mhz_s / self.clocks.busy_s

    @property
    def limit_w(self) -> float:
        return self.clocks.limit_w_s / self.clocks.busy_s

    def share(self, reason: str) -> float:
        return self.clocks.held_s.get(reason, 0) / self.clocks.busy_s

    def slowed_s(self, kind: str) -> float:
        seconds = self.clocks.held_s.get(kind, 0)
        return seconds if seconds >= max(_MIN_SLOWED_S, _MIN_SLOWED_SHARE * self.clocks.busy_s) else 0


def _gpu_list(gpus: Iterable[_JobGpu]) -> dict[str, Any]:
    keys = list(dict.fromkeys((gpu.node, gpu.clocks.index) for gpu in gpus))
    return {"count": len(keys), "gpus": [{"node": node, "index": index} for node, index in keys[:_MAX_LISTED]]}


def _limit_row(spans: Sequence[LimitSpan]) -> dict[str, Any]:
    """`bound_s` is how long it held the clocks down. None unless they were read most of the time; hooks read none."""
    first, seconds, watched_s = spans[0], sum(s.seconds for s in spans), sum(s.watched_s for s in spans)
    is_known = watched_s and watched_s >= seconds / 2 and first.source != "uncapped"
    limit = {"watts": first.watts, "source": first.source, "device": first.device or None}
    return {**limit, "seconds": round(seconds, 1), "bound_s": _bound_s(spans) if is_known else None}


def _bound_s(spans: Iterable[LimitSpan]) -> float:
    return round(sum(span.bound_s for span in spans), 1)


def _binding_limits(attempts: Sequence[Sequence[Usage]]) -> Iterator[dict[str, Any]]:
    """The limits that held the clocks down on any node. In each attempt, the node that was held longest counts."""
    longest: dict[tuple[str, str | None], list[LimitSpan]] = defaultdict(list)
    nodes: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for records in attempts:
        worst: dict[tuple[str, str | None], list[LimitSpan]] = defaultdict(list)
        for usage in records:
            binding = {(span.source, span.device) for span in usage.limits if span.bound_s >= 0.1}
            for key in binding - {("uncapped", None)}:
                spans = [span for span in usage.limits if (span.source, span.device) == key and span.bound_s]
                worst[key] = max(worst[key], spans, key=lambda spans: sum(span.bound_s for span in spans))
                nodes[key].add(usage.node)
        for key, spans in worst.items():
            longest[key] += spans
    for (source, device), spans in longest.items():
        watts = {"min_w": min(span.watts for span in spans), "max_w": max(span.watts for span in spans)}
        folded = hostlist.fold(sorted(nodes[source, device]))
        yield {"source": source, "device": device, "seconds": _bound_s(spans), **watts, "nodes": folded}


def _slowdowns(attempts: Sequence[Sequence[_JobGpu]]) -> Iterator[dict[str, Any]]:
    for kind in _SLOWDOWNS:
        slowed = [[gpu for gpu in gpus if gpu.slowed_s(kind)] for gpus in attempts]
        if seconds := sum(max(gpu.slowed_s(kind) for gpu in gpus) for gpus in slowed if gpus):
            worst_first = sorted((gpu for gpus in slowed for gpu in gpus), key=lambda gpu: -gpu.slowed_s(kind))
            yield {"source": kind, "seconds": round(seconds, 1), **_gpu_list(worst_first)}


def _lag_cause(gpu: _JobGpu, usual_limit_w: float, usual_shares: dict[str, float]) -> str | None:
    """None for a GPU that cannot be said to lag."""
    if kind := max(filter(gpu.slowed_s, _SLOWDOWNS), key=gpu.slowed_s, default=None):
        return kind
    if gpu.clocks.busy_s < _MIN_UNEXPLAINED_S:
        return None
    if gpu.share("power") > 0.5 and gpu.limit_w < 0.95 * usual_limit_w:
        return "limit"
    if gpu.share("power") > usual_shares["power"] + 0.25:
        return None  # It has more work than the others, which clock higher only because they draw less.
    return "setting" if gpu.share("setting") > usual_shares["setting"] + 0.25 else "unknown"


def _lagging_gpus(gpus: Sequence[_JobGpu]) -> Iterator[dict[str, Any]]:
    """Compare each of an attempt's GPUs with those of its model that were busy for about as long."""
    working = [gpu for gpu in gpus if gpu.clocks.busy_s >= _MIN_SLOWED_S and gpu.clocks.mhz_s]
    for top_mhz in {gpu.clocks.top_mhz for gpu in working}:
        same_model = [gpu for gpu in working if gpu.clocks.top_mhz == top_mhz]
        min_busy_s = median_high(gpu.clocks.busy_s for gpu in same_model) / 2
        peers = [gpu for gpu in same_model if gpu.clocks.busy_s >= min_busy_s]
        usual_mhz, usual_limit_w = median_high(gpu.mhz for gpu in peers), median_high(gpu.limit_w for gpu in peers)
        ahead = [gpu for gpu in peers if gpu.mhz >= usual_mhz]
        shares = {reason: median_high(gpu.share(reason) for gpu in ahead) for reason in ("power", "setting")}
        for gpu in peers:
            if gpu.mhz <= (1 - _MIN_LAG) * usual_mhz and (cause := _lag_cause(gpu, usual_limit_w, shares)):
                lag = {"clock_mhz": round(gpu.mhz), "others_mhz": round(usual_mhz), "cause": cause}
                yield {"node": gpu.node, "index": gpu.clocks.index, **lag, "seconds": round(gpu.clocks.busy_s, 1)}


def _slowness(attempts: Sequence[Sequence[Usage]]) -> dict[str, Any]:
    """What held the job back, and which of its GPUs lagged. Each attempt is the list of its nodes' records."""
    by_attempt = [[_JobGpu(usage.node, clocks) for usage in each for clocks in usage.paces] for each in attempts]
    gpus = [gpu for each in by_attempt for gpu in each]
    watched_s = sum(gpu.clocks.watched_s for gpu in gpus)
    total_s = sum(usage.seconds * len(usage.gpus) for records in attempts for usage in records)
    is_known = watched_s > 0 and watched_s >= total_s / 2
    lagging = [gpu for each in by_attempt for gpu in _lagging_gpus(each)]
    lagging.sort(key=lambda gpu: gpu["clock_mhz"] / gpu["others_mhz"])
    busy_s, seen_s = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    for gpu in gpus:
        busy_s[gpu.node, gpu.clocks.index] += round(gpu.clocks.busy_s)
        seen_s[gpu.node, gpu.clocks.index] += round(gpu.clocks.watched_s)
    idle = {key for key, seconds in seen_s.items() if seconds >= _MIN_IDLE_S and not busy_s[key]}
    return {
        "busy_share": round(sum(gpu.clocks.busy_s for gpu in gpus) / watched_s, 3) if is_known else None,
        "bound_by": sorted([*_binding_limits(attempts), *_slowdowns(by_attempt)], key=lambda limit: -limit["seconds"]),
        "lagging": {"count": len(lagging), "gpus": lagging[:_MAX_LISTED]},
        "unused": _gpu_list(gpu for gpu in gpus if (gpu.node, gpu.clocks.index) in idle),
    }


def latest_job(records: Sequence[Usage]) -> list[Usage]:
    """Drop the records of earlier jobs with the same id, since Slurm's ids wrap round. Both lists are oldest first."""
    kept: list[Usage] = []
    seen: set[tuple[int, str]] = set()
    for usage in reversed(records):
        is_another = kept and (usage.uid != kept[0].uid or usage.attempt > kept[0].attempt)
        if is_another or (usage.attempt, usage.node) in seen:
            break
        seen.add((usage.attempt, usage.node))
        kept.append(usage)
    return kept[::-1]


def _energy_j(records: Iterable[Usage]) -> float | None:
    known = [usage.energy_j for usage in records if usage.energy_j is not None]
    return round(sum(known), 1) if known else None


def _attempt_row(records: list[Usage], events: Sequence[Event], labels: Mapping[int, str]) -> dict[str, Any]:
    first = records[0]
    fault = next((e for e in events if e.job_id == first.job_id and e.details.get("attempt") == first.attempt), None)
    return {
        "job_id": labels.get(first.job_id, str(first.job_id)),
        "attempt": first.attempt,
        "cap_w": min((usage.cap_w for usage in records if usage.cap_w), default=None),
        "nodes": sorted({usage.node for usage in records}),
        "gpus": sum(len(usage.gpus) for usage in records),
        "started_at": first.started_at,
        "seconds": round(max(usage.seconds for usage in records), 1),
        "has_ended": all(usage.has_ended for usage in records),
        "energy_j": _energy_j(records),
        "cause": fault.details.get("cause") if fault else None,
        "event": fault.incident if fault else None,
    }


def job_report(
    label: str, records: Sequence[Usage], events: Sequence[Event], labels: Mapping[int, str]
) -> dict[str, Any]:
    """For an array or a heterogeneous job as a whole, `attempts` has those of all its parts."""
    attempts: dict[tuple[int, int], list[Usage]] = defaultdict(list)
    for usage in sorted(records, key=lambda usage: usage.started_at):
        attempts[usage.job_id, usage.attempt].append(usage)
    # The nodes of one attempt run side by side, so their seconds do not add up. The worst-off node counts: one
    # that took no cap, or else the one that was dimmed longest.
    worst_nodes = [
        max(nodes, key=lambda u: (any(s.source == "uncapped" for s in u.limits), u.dimmed_s, u.seconds))
        for nodes in attempts.values()
    ]
    limits: dict[tuple[int, str, str], list[LimitSpan]] = defaultdict(list)
    for span in (span for usage in worst_nodes for span in usage.limits):
        limits[span.watts, span.source, span.device or ""].append(span)
    last = next(reversed(attempts.values()), [])  # A pending job has none.
    return {
        "job_id": label,
        "cap_w": min((usage.cap_w for usage in last if usage.cap_w), default=None),
        "tier": last[0].tier if last else None,
        "mode": last[0].mode if last else None,
        "energy_j": _energy_j(records),
        "energy_is_estimate": any(usage.energy_is_estimate for usage in records),
        "dimmed_s": round(sum(usage.dimmed_s for usage in worst_nodes), 1) if records else 0.0,
        "limits": [_limit_row(spans) for _, spans in sorted(limits.items(), reverse=True)],
        "attempts": [_attempt_row(nodes, events, labels) for nodes in attempts.values()],
        **_slowness(list(attempts.values())),
    }
