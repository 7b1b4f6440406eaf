"""The power tree: which devices feed which node, and the ratings that each device must keep to.

A node has one *cord* for each feed. Each cord has a path, from the device that it is plugged into up to the top.
"""

import hashlib
import math
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from slurm_power.config.power import LINES, Device, Hardware, phase_w
from slurm_power.slurm import hostlist

KeyPath = tuple[str | int, ...]  # to a value in the config, such as ("device", 0, "nodes")
DevicePath = tuple[str, ...]  # a device and those above it, nearest first


def _path(name: str, devices: Mapping[str, Device]) -> DevicePath:
    path = {name: None}
    while (name := devices[name].parent or "") in devices and name not in path:
        path[name] = None
    return tuple(path)


def _feed(path: DevicePath, devices: Mapping[str, Device]) -> str | None:
    return next((feed.upper() for name in path if (feed := devices[name].feed)), None)


def tree_mistakes(devices: Sequence[Device], hardware: Sequence[Hardware]) -> Iterator[tuple[KeyPath, str]]:
    yield from shape_mistakes(devices)
    for i, _, why in nodes_hung_twice(devices):
        yield ("device", i, "nodes"), why
    seen: Counter[str] = Counter()
    for i, kind in enumerate(hardware):
        seen.update(kind.nodes)
        if twice := [node for node in kind.nodes if seen[node] > 1]:
            yield ("hardware", i, "nodes"), f"{hostlist.fold(twice)} is listed twice; keep it in one [[hardware]]"
    for i, device in enumerate(devices):
        if missing := [node for node in device.nodes if node not in seen]:
            yield ("device", i, "nodes"), f"{hostlist.fold(missing)} is in no [[hardware]]; add it to one"


def shape_mistakes(devices: Sequence[Device]) -> Iterator[tuple[tuple[str, int, str], str]]:
    by_name = {device.name: device for device in devices}
    names: set[str] = set()
    looped: set[str] = set()
    for i, device in enumerate(devices):
        if device.name in names:
            yield ("device", i, "name"), f'"{device.name}" is used twice; rename one'
        names.add(device.name)
        path = _path(device.name, by_name)
        if device.parent and device.parent not in by_name:
            yield ("device", i, "parent"), f'"{device.parent}" is not a device; add it, or correct the name'
        elif by_name[path[-1]].parent == device.name:
            if device.name not in looped:
                yield ("device", i, "parent"), f"{' -> '.join([*path, device.name])} is a loop; remove one parent"
            looped.update(path)
        elif device.feed and (above := _feed(path[1:], by_name)) not in (None, device.feed.upper()):
            yield ("device", i, "feed"), f"it is on feed {device.feed}, below a device on feed {above}; correct one"


def nodes_hung_twice(devices: Sequence[Device]) -> Iterator[tuple[int, list[str], str]]:
    """Yield the later device's position, the nodes that are on it and on another, and the message."""
    by_name = {device.name: device for device in devices}
    hung: dict[str, list[tuple[str | None, str]]] = defaultdict(list)  # by node: feed and device
    for i, device in enumerate(devices):
        feed, twice = _feed(_path(device.name, by_name), by_name), defaultdict(list)
        for node in device.nodes:
            if first := next((name for other, name in hung[node] if None in (feed, other) or feed == other), None):
                twice[first].append(node)
            hung[node].append((feed, device.name))
        for first, nodes in twice.items():
            rest = f", here and on {first}; keep it on one device, or give the two a feed each, such as A and B"
            if first == device.name:
                rest = f" on {first}; remove one"
            yield i, nodes, f"{hostlist.fold(nodes)} is listed twice{rest}"


@dataclass(frozen=True, eq=False)
class Rating:
    """One sum that a device must keep under a limit: its power or one phase's, perhaps with another feed lost."""

    device: Device
    shares: Mapping[str, float]  # by node, how much of its draw counts
    overhead_w: float  # the most that is not a GPU
    line: int | None = None  # a position in LINES
    without: str | None = None  # the loss that it allows for: "feed B", or a device that carries several feeds
    moved: Mapping[str, float] = field(default_factory=dict)  # the part of `shares` that only that loss brings

    @cached_property
    def name(self) -> str:
        line = "" if self.line is None else f" {LINES[self.line]}"
        return f"{self.device.name}{line}" + (f" without {self.without}" if self.without else "")

    @cached_property
    def w_per_amp(self) -> float:
        return phase_w(1, self.device.volts or 0, self.device.power_factor)

    def budget_w(self, curtailed_w: Mapping[str, float]) -> float:
        """A curtailment lowers a device's watts, and leaves its amps."""
        if self.line is None:
            return curtailed_w.get(self.device.name, self.device.budget)
        return (self.device.amps or 0) * self.w_per_amp


class _Bundle(NamedTuple):
    """A group of nodes that are plugged in alike."""

    nodes: list[str]
    paths: tuple[DevicePath, ...]
    wirings: tuple[str | None, ...]  # one for each path
    overhead_w: float


class PowerTree:
    def __init__(self, devices: Sequence[Device], hardware: Sequence[Hardware]) -> None:
        self.devices = {device.name: device for device in devices}
        self.hardware = {node: kind for kind in hardware for node in kind.nodes}
        self.paths: dict[str, tuple[DevicePath, ...]] = {}  # by node, one for each of its feeds
        self.other_w: dict[str, float] = defaultdict(float)  # by device, with that of those below it
        self.wiring: dict[tuple[str, str], str] = {}  # by device and node, only where phases are given
        self._feed_of: dict[str, str] = {}  # by device, as `Rating.without` spells it
        self._ratings: dict[str, list[Rating]] = {}
        for device in devices:
            alone = (_path(device.name, self.devices),)
            for node in device.nodes:
                self.paths[node] = self.paths.get(node, ()) + alone
            self._feed_of[device.name] = sys.intern(f"feed {_feed(alone[0], self.devices)}")
            for name in alone[0]:
                self.other_w[name] += device.other_load
            self.wiring |= {(device.name, node): lines for lines, nodes in device.phases.items() for node in nodes}

    @cached_property
    def feeds(self) -> dict[str, tuple[str, ...]]:
        """By node, every device above it."""
        merged = {paths: tuple(dict.fromkeys(sum(paths, ()))) for paths in set(self.paths.values())}
        return {node: merged[paths] for node, paths in self.paths.items()}

    @cached_property
    def nodes_under(self) -> dict[str, list[str]]:
        under: dict[str, list[str]] = {name: [] for name in self.devices}
        for node, names in self.feeds.items():
            for name in names:
                under[name].append(node)
        return under

    @cached_property
    def node_digests(self) -> dict[str, str]:
        """By device, a short hash that is the same for the same nodes. Empty for one with no nodes."""
        return {
            name: hashlib.sha256(" ".join(sorted(nodes)).encode()).hexdigest()[:12] if nodes else ""
            for name, nodes in self.nodes_under.items()
        }

    @cached_property
    def ratings(self) -> list[Rating]:
        return [rating for name in self.devices for rating in self.ratings_of(name)]

    @cached_property
    def _bundles_under(self) -> dict[str, list[_Bundle]]:
        alike: dict[tuple[tuple[DevicePath, ...], tuple[str | None, ...]], list[str]] = defaultdict(list)
        for node, paths in self.paths.items():
            alike[paths, tuple(self.wiring.get((path[0], node)) for path in paths)].append(node)
        under: dict[str, list[_Bundle]] = {name: [] for name in self.devices}
        for (paths, wirings), nodes in alike.items():
            bundle = _Bundle(nodes, paths, wirings, sum(self.hardware[node].overhead for node in nodes))
            for name in self.feeds[nodes[0]]:
                under[name].append(bundle)
        return under

    def ratings_of(self, name: str) -> list[Rating]:
        """A device's ratings for watts, then for phases. They are made on demand, since an agent needs few of them."""
        if name not in self._ratings:
            lines = (None, *range(len(LINES) if self.devices[name].amps else 0))
            losses = self._worst_losses(name)
            self._ratings[name] = [self._rating(name, line, *loss) for line in lines for loss in losses.items()]
        return self._ratings[name]

    def _rating(self, name: str, line: int | None, lost: str | None, fractions: Sequence[float]) -> Rating:
        shares: dict[str, float] = {}
        moved: dict[str, float] = {}
        overhead_w = self.other_w[name] / (1 if line is None else len(LINES))
        for bundle, fraction in zip(self._bundles_under[name], fractions, strict=True):
            # Where several cords of a node pass through the device, any one of them may be the last.
            cords = zip(bundle.paths, bundle.wirings, strict=True)
            if share := fraction * max(line_share(wiring, line) for path, wiring in cords if name in path):
                shares |= dict.fromkeys(bundle.nodes, share)
                overhead_w += share * bundle.overhead_w
                if lost:
                    usual = sum(name in path for path in bundle.paths) / len(bundle.paths)
                    moved |= dict.fromkeys(bundle.nodes, share * (1 - usual / fraction))
        return Rating(self.devices[name], shares, overhead_w, line, lost, moved)

    def _worst_losses(self, name: str) -> dict[str | None, list[float]]:
        """By loss, the fraction of each bundle's draw that then passes through the device.

        A node draws evenly from the cords that it has left. Cords through the device itself are never taken as
        lost, so a feed's case covers the loss of any part of that feed.
        """
        above, bundles = set(_path(name, self.devices)), self._bundles_under[name]
        # For each cord that passes by the device, what would cut it: its feed, or the highest device not shared.
        cuts = [
            [
                (self._feed_of[path[0]], next((device for device in reversed(path) if device not in above), path[0]))
                for path in bundle.paths
                if name not in path
            ]
            for bundle in bundles
        ]
        worst: dict[str | None, list[float]] = {}
        for lost in dict.fromkeys(cut[kind] for kind in (0, 1) for cords in cuts for cut in cords) or [None]:
            fractions = [
                (len(bundle.paths) - len(cords)) / (len(bundle.paths) - sum(lost in cut for cut in cords))
                for bundle, cords in zip(bundles, cuts, strict=True)
            ]
            if not any(all(map(operator.ge, known, fractions)) for known in worst.values()):
                worst = {k: known for k, known in worst.items() if not all(map(operator.le, known, fractions))}
                worst[lost] = fractions
        return worst


def line_share(wiring: str | None, line: int | None) -> float:
    """The share of a node's draw that counts on a line. With no wiring, the node is balanced over all three."""
    if line is None:
        return 1
    if not wiring:
        return 1 / len(LINES)
    if LINES[line] not in wiring:
        return 0
    # Between two lines the voltage is higher. Adding such currents as plain numbers errs on the safe side.
    return 1 / math.sqrt(3) if "-" in wiring else 1


def node_corrections(tree: PowerTree) -> dict[str, float]:
    """Each node takes the `correction` of the nearest device above it that has one; of several feeds, the highest."""

    def along(path: tuple[str, ...]) -> float:
        return next((factor for name in path if (factor := tree.devices[name].correction)), 1.0)

    by_paths = {paths: max(map(along, paths)) for paths in set(tree.paths.values())}
    return {node: by_paths[paths] for node, paths in tree.paths.items()}


def device_corrections(tree: PowerTree) -> dict[str, float]:
    """Each device takes its own `correction`, or else the highest of its nodes'."""
    by_node = node_corrections(tree)
    return {
        name: device.correction or max(map(by_node.__getitem__, tree.nodes_under[name]), default=1.0)
        for name, device in tree.devices.items()
    }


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
