"""GPU counts in Slurm's TRES and GRES strings, in the spellings of every release."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

# A type may be all digits, as in gpu:3090:4, so a lone number is tried as the count first. A waiting job's request is
# its user's own text, in which Slurm takes `+2` for 2 and `1k` for 1,024.
_COUNT = r"\s*+\+?0*(?P<count>[0-9]{1,19})(?ai:(?P<power>[kmgtp])(?P<base>i?b)?)?"
_GRES = re.compile(rf"(?:gres[:/])?(?P<name>gpu|shard|mps)(?::(?P<type>[^:=]+))??(?:[:=]{_COUNT})?")


def _count(match: re.Match[str]) -> int:
    base = 1000 if match["base"] in ("b", "B") else 1024
    return int(match["count"] or 1) * int(base ** " kmgtp".index((match["power"] or " ").lower()))


@lru_cache(maxsize=1024)  # A long queue has few different ones.
def _by_type(text: str | None, name: str) -> tuple[tuple[str, int], ...]:
    """With an empty type for those that may be of any."""
    counts: Counter[str] = Counter()
    has_total = False
    for item in re.sub(r"\([^()]*\)", "", text or "").split(","):
        match = _GRES.fullmatch(item.strip().replace(":no_consume", ""))
        if match and match["name"] == name:
            counts[match["type"] or ""] += _count(match)
            has_total = has_total or (not match["type"] and "=" in item)
    if has_total:  # In an accounting string the untyped figure includes the typed ones.
        counts[""] = max(0, 2 * counts[""] - counts.total())
    return tuple(counts.items())


@lru_cache(maxsize=1024)
def gres_count(text: str | None, name: str) -> int:
    """`name` is gpu, or shard or mps, which are parts of one."""
    return sum(count for _, count in _by_type(text, name))


def gpu_count(text: str | None) -> int:
    """Count the GPUs in `gres:gpu:2`, `cpu=8,gres/gpu=1,gres/gpu:a100=1`, `gpu:h100:4(IDX:0,2-4)` and so on."""
    return gres_count(text, "gpu")


def requested(requests: Iterable[tuple[str, int]], name: str) -> int:
    """From each of a job's requests and how many times it counts. All those for one type describe the same devices."""
    most: dict[str, int] = {}
    for text, times in requests:
        for kind, count in _by_type(text, name):
            most[kind] = max(most.get(kind, 0), count * times)
    return sum(most.values())
