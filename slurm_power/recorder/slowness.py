"""What held a job back, and which of its GPUs lagged. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high
from typing import Any, NamedTuple

from slurm_power.history.records import Span, Throttling, Usage
from slurm_power.slurm import hostlist

SLOWDOWNS = ("thermal", "power_brake", "hardware")
MAX_LISTED = 20
# NVML also reports a slowdown while clocks change, so a stray reading must not count.
_LEAST_S, _LEAST_SHARE = 3.0, 0.01
_LAG = 0.15  # Sound GPUs under one power limit differ by up to about a tenth.
_UNEXPLAINED_LEAST_S = 30.0  # Over fewer readings, clocks that are still rising would look like lag.
_IDLE_LEAST_S = 60.0


class _Gpu(NamedTuple):
    node: str
    pace: Throttling

    @property
    def mhz(self) -> float:
        return self.pace.mhz_s / self.pace.busy_s

    @property
    def limit_w(self) -> float:
        return self.pace.limit_w_s / self.pace.busy_s

    def share(self, reason: str) -> float:
        return self.pace.held_s.get(reason, 0) / self.pace.busy_s

    def slowed_s(self, kind: str) -> float:
        seconds = self.pace.held_s.get(kind, 0)
        return seconds if seconds >= max(_LEAST_S, _LEAST_SHARE * self.pace.busy_s) else 0


def _gpus(records: Iterable[Usage]) -> list[_Gpu]:
    return [_Gpu(usage.node, pace) for usage in records for pace in usage.paces]


def _named(gpus: Iterable[_Gpu]) -> dict[str, Any]:
    places = list(dict.fromkeys((gpu.node, gpu.pace.index) for gpu in gpus))
    return {"count": len(places), "gpus": [{"node": node, "index": index} for node, index in places[:MAX_LISTED]]}


def bound_s(spans: Sequence[Span]) -> float | None:
    """None unless the clocks were read for most of the time: older agents, and hooks alone, do not read them."""
    watched_s = sum(span.watched_s for span in spans)
    if not watched_s or watched_s < sum(span.seconds for span in spans) / 2 or spans[0].source == "uncapped":
        return None
    return round(sum(span.bound_s for span in spans), 1)


def _limits(attempts: Sequence[Sequence[Usage]]) -> Iterator[dict[str, Any]]:
    """On any node. In each attempt, the node that a limit bound longest gives its time."""
    longest: dict[tuple[str, str | None], list[Span]] = defaultdict(list)
    nodes: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for records in attempts:
        worst: dict[tuple[str, str | None], list[Span]] = defaultdict(list)
        for usage in records:
            for key in {(span.source, span.device) for span in usage.limits if span.bound_s >= 0.1} - {
                ("uncapped", None)
            }:
                spans = [span for span in usage.limits if (span.source, span.device) == key and span.bound_s]
                worst[key] = max(worst[key], spans, key=lambda spans: sum(span.bound_s for span in spans))
                nodes[key].add(usage.node)
        for key, spans in worst.items():
            longest[key] += spans
    for (source, device), spans in longest.items():
        yield {
            "source": source,
            "device": device,
            "seconds": round(sum(span.bound_s for span in spans), 1),
            "min_w": min(span.watts for span in spans),
            "max_w": max(span.watts for span in spans),
            "nodes": hostlist.fold(sorted(nodes[source, device])),
        }


def _slowdowns(attempts: Sequence[Sequence[_Gpu]]) -> Iterator[dict[str, Any]]:
    for kind in SLOWDOWNS:
        slowed = [[gpu for gpu in gpus if gpu.slowed_s(kind)] for gpus in attempts]
        if seconds := sum(max(gpu.slowed_s(kind) for gpu in gpus) for gpus in slowed if gpus):
            worst_first = sorted((gpu for gpus in slowed for gpu in gpus), key=lambda gpu: -gpu.slowed_s(kind))
            yield {"source": kind, "seconds": round(seconds, 1), **_named(worst_first)}


def _cause(gpu: _Gpu, usual_limit_w: float, usual_shares: dict[str, float]) -> str | None:
    """None for a GPU that cannot be said to lag."""
    if kind := max(filter(gpu.slowed_s, SLOWDOWNS), key=gpu.slowed_s, default=None):
        return kind
    if gpu.pace.busy_s < _UNEXPLAINED_LEAST_S:
        return None
    if gpu.share("power") > 0.5 and gpu.limit_w < 0.95 * usual_limit_w:
        return "limit"
    if gpu.share("power") > usual_shares["power"] + 0.25:
        return None  # It has more work than the others, which clock higher only because they draw less.
    return "setting" if gpu.share("setting") > usual_shares["setting"] + 0.25 else "unknown"


def _laggards(gpus: Sequence[_Gpu]) -> Iterator[dict[str, Any]]:
    """Among one attempt's GPUs of one model, those that were at work for about as long as the others."""
    working = [gpu for gpu in gpus if gpu.pace.busy_s >= _LEAST_S and gpu.pace.mhz_s]
    for top_mhz in {gpu.pace.top_mhz for gpu in working}:
        alike = [gpu for gpu in working if gpu.pace.top_mhz == top_mhz]
        least_s = median_high(gpu.pace.busy_s for gpu in alike) / 2
        peers = [gpu for gpu in alike if gpu.pace.busy_s >= least_s]
        usual_mhz, usual_limit_w = median_high(gpu.mhz for gpu in peers), median_high(gpu.limit_w for gpu in peers)
        ahead = [gpu for gpu in peers if gpu.mhz >= usual_mhz]
        shares = {reason: median_high(gpu.share(reason) for gpu in ahead) for reason in ("power", "setting")}
        for gpu in peers:
            if gpu.mhz <= (1 - _LAG) * usual_mhz and (cause := _cause(gpu, usual_limit_w, shares)):
                figures = {"clock_mhz": round(gpu.mhz), "others_mhz": round(usual_mhz), "cause": cause}
                yield {"node": gpu.node, "index": gpu.pace.index, **figures, "seconds": round(gpu.pace.busy_s, 1)}


def slowness(attempts: Sequence[Sequence[Usage]]) -> dict[str, Any]:
    """Each attempt is its nodes' records."""
    by_attempt = [_gpus(records) for records in attempts]
    gpus = [gpu for each in by_attempt for gpu in each]
    watched_s = sum(gpu.pace.watched_s for gpu in gpus)
    is_known = 0 < watched_s >= sum(usage.seconds * len(usage.gpus) for each in attempts for usage in each) / 2
    lagging = sorted(
        (gpu for each in by_attempt for gpu in _laggards(each)), key=lambda g: g["clock_mhz"] / g["others_mhz"]
    )
    busy_s, seen_s = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    for gpu in gpus:
        busy_s[gpu.node, gpu.pace.index] += round(gpu.pace.busy_s)
        seen_s[gpu.node, gpu.pace.index] += round(gpu.pace.watched_s)
    idle = {place for place, seconds in seen_s.items() if seconds >= _IDLE_LEAST_S and not busy_s[place]}
    return {
        "busy_share": round(sum(gpu.pace.busy_s for gpu in gpus) / watched_s, 3) if is_known else None,
        "bound_by": sorted([*_limits(attempts), *_slowdowns(by_attempt)], key=lambda limit: -limit["seconds"]),
        "lagging": {"count": len(lagging), "gpus": lagging[:MAX_LISTED]},
        "unused": _named(gpu for gpu in gpus if (gpu.node, gpu.pace.index) in idle),
    }
