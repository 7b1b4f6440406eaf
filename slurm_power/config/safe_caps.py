"""Works out the safe caps: the static caps at which no device of the power tree can pass its budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from slurm_power.config.tree import PowerTree, Rating


class SafeCap(NamedTuple):
    cap_w: int
    bound_by: Rating | None  # None at the GPU's maximum


def safe_caps(
    tree: PowerTree, nodes: Iterable[str], usable_w: Callable[[Rating], float], is_controlled: Callable[[str], bool]
) -> dict[str, SafeCap]:
    """Each node's safe cap: the static cap at which no device can pass its budget.

    Different models under one device get the same share of their maximum. Nodes that we do not control count at their
    maximum, and are given what they would get if all were controlled. Below the GPU's minimum, no cap is safe.
    """
    is_controlled = cache(is_controlled)

    @cache
    def level(rating: Rating, as_if_all: bool) -> tuple[float, bool]:
        """The share of their maximum that the rating's GPUs may have, and whether their minimums fit at all."""
        room_w = usable_w(rating) - rating.overhead_w
        gpus: dict[tuple[float, float], float] = defaultdict(float)
        for node, share in rating.shares.items():
            kind = tree.hardware[node]
            if as_if_all or is_controlled(node):
                gpus[kind.gpu_min, kind.gpu_max] += share * kind.gpus
            else:
                room_w -= share * kind.gpus * kind.gpu_max
        return _level(room_w, gpus), sum(count * min_w for (min_w, _), count in gpus.items()) <= room_w + 1e-6

    def cap(node: str) -> SafeCap:
        kind, as_if_all = tree.hardware[node], not is_controlled(node)
        lowest_w, bound_by = kind.gpu_max, None
        for name in tree.feeds[node]:
            for rating in tree.ratings_of(name):
                if node in rating.shares:
                    share, minimums_fit = level(rating, as_if_all)
                    cap_w = max(share * kind.gpu_max, kind.gpu_min if minimums_fit else 0)
                    if cap_w < lowest_w - 1e-6:
                        lowest_w, bound_by = cap_w, rating
        return SafeCap(int(lowest_w + 1e-6), bound_by)

    return {node: cap(node) for node in nodes}


def _level(room_w: float, gpus: Mapping[tuple[float, float], float]) -> float:
    """The share of their maximum at which GPUs, counted by their range, fill the room."""
    full_w = sum(count * max_w for (_, max_w), count in gpus.items())
    # Those that cannot go so low take more than their share, and leave less for the rest.
    for min_w, max_w in sorted(gpus, key=lambda span: -span[0] / span[1]):
        rest_w = full_w - gpus[min_w, max_w] * max_w
        if rest_w < 1e-6 or room_w / full_w * max_w >= min_w:
            break
        room_w, full_w = room_w - gpus[min_w, max_w] * min_w, rest_w
    return room_w / full_w if full_w else math.inf
