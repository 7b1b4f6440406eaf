"""Each node's peers: the nodes by which it tells that it is cut off, and which bear witness to that."""

import math
import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.config.checks import DEAD_NODE
from slurm_power.config.schema import Config
from slurm_power.service.hosts import first_label, names_this_host, place_among
from slurm_power.service.pause import pause_of
from slurm_power.slurm.moves import Moves
from slurm_power.watchdog.nodes.liveness import Liveness
from slurm_power.wire.messages import Endpoint

_PEERS = 3
_NAMES_A_CALL = 2000  # Names that do not fold must still fit in one argument.
_FOLLOW_EVERY_S = 0.5
_ASK_SOONEST_S, _ASK_LATEST_S = 2.0, 300.0


class Ring:
    """The nodes in the order of their names, in which a rack's are side by side. No I/O."""

    def __init__(self, nodes: Collection[str]) -> None:
        self._nodes = sorted(nodes, key=lambda node: re.sub(r"\d+", lambda digits: digits[0].zfill(20), node))
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._eligible: Sequence[int] = ()

    def choose_among(self, nodes: Collection[str]) -> None:
        self._eligible = [place for place, node in enumerate(self._nodes) if node in nodes]

    def peers_of(self, node: str) -> list[str]:
        """Those a quarter, a half and three quarters of the way round, or the next that can serve."""
        own, eligible = self._places[node], self._eligible
        chosen = [own]
        for number in range(1, _PEERS + 1):
            first = bisect_left(eligible, (own + number * len(self._nodes) // (_PEERS + 1)) % len(self._nodes))
            for index in range(first, first + min(len(eligible), _PEERS + 1)):
                if (place := eligible[index % len(eligible)]) not in chosen:
                    chosen.append(place)
                    break
        return [self._nodes[place] for place in chosen[1:]]


class _Directory(NamedTuple):
    """What takes Slurm or a name server to find out."""

    config: Config
    asked: frozenset[str]
    watchdog: Endpoint
    slurmds: dict[str, Endpoint]
    enforced: frozenset[str]
    controllers: frozenset[str]
    ring: Ring


def _controllers(hosts: Sequence[str], slurmds: Collection[Endpoint]) -> Iterator[str]:
    """They would be lost together with the watchdog's host."""
    labels = {first_label(host) for host in hosts}
    for slurmd in slurmds:
        address = slurmd.hosts[0]
        shares_address = address in hosts and not address.startswith("127.")
        if shares_address or first_label(slurmd.name) in labels or names_this_host(slurmd.name):
            yield slurmd.name


def _look_up(config: Config, nodes: frozenset[str]) -> _Directory:
    slurm, hosts = config.slurm.commands(), config.controller.hosts
    host = hosts[(place_among(hosts) or 0) if len(hosts) > 1 else 0]
    names = sorted(nodes)
    slurmds: dict[str, Endpoint] = {}
    for first in range(0, len(names), _NAMES_A_CALL):
        addresses = Moves(slurm).slurmd_addresses(set(names[first : first + _NAMES_A_CALL]))
        slurmds |= {node: Endpoint(node, (address,), port) for node, (address, port) in addresses.items()}
    partitions: dict[str, tuple[str, ...]] = {}
    if any(override.partitions for override in config.override):
        partitions = {name: node.partitions for name, node in slurm.nodes(slurmds).items()}
    enforced = frozenset(n for n in slurmds if config.mode_of("watchdog", n, partitions.get(n, ())) == "enforce")
    watchdog = Endpoint(host, (host,), config.controller.watchdog_port)
    controllers = frozenset(_controllers(hosts, slurmds.values()))
    return _Directory(config, nodes, watchdog, slurmds, enforced, controllers, Ring(slurmds))


class Peers:
    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._helper = ThreadPoolExecutor(max_workers=1)
        self._lookup: Future[_Directory] | None = None
        self._directory: _Directory | None = None
        self._present: Collection[str] = ()
        self._is_arming = False
        self._chosen: dict[str, tuple[Endpoint, ...]] = {}
        self._suspects: dict[str, dict[str, Endpoint]] = {}  # by the peer that is to probe them
        self._followed_s = self._asked_s = -math.inf

    @property
    def watchdog(self) -> Endpoint | None:
        return self._directory.watchdog if self._directory else None

    def of(self, node: str) -> tuple[Endpoint, ...]:
        """None for a node whose jobs would not be moved, so that they are never suspended for nothing."""
        directory = self._directory
        if not (directory and self._is_arming and node in directory.enforced):
            return ()
        if node not in self._chosen:
            self._chosen[node] = tuple(directory.slurmds[peer] for peer in directory.ring.peers_of(node))
        return self._chosen[node]

    def suspects_for(self, node: str) -> dict[str, Endpoint]:
        return self._suspects.get(node, {})

    def follow(self, config: Config, since_s: float, now_s: float) -> None:
        if now_s - self._followed_s < _FOLLOW_EVERY_S:
            return
        self._followed_s, present = now_s, self._liveness.present(since_s)
        is_enforced = config.ever_acts("watchdog") and config.checks.mode_of(DEAD_NODE) == "enforce"
        self._is_arming = is_enforced and not pause_of(config, "watchdog", time.time())
        self._refresh(config, present, since_s, now_s)
        if not (directory := self._directory):
            return
        if present != self._present:
            directory.ring.choose_among(set(present) - directory.controllers)
            self._present, self._chosen = present, {}
        self._suspects = {}
        for suspect in self._liveness.suspects(since_s):
            if slurmd := directory.slurmds.get(suspect.node):
                # Where names follow hosts, as in containers and clouds, a dead node's name is gone too.
                endpoint = replace(slurmd, hosts=(*slurmd.hosts, suspect.address))
                for peer in suspect.peers:
                    self._suspects.setdefault(peer, {})[suspect.key] = endpoint

    def _refresh(self, config: Config, present: Collection[str], since_s: float, now_s: float) -> None:
        if self._lookup and self._lookup.done():
            lookup, self._lookup = self._lookup, None
            self._directory, self._present = lookup.result(), ()
        if self._lookup or not (present and config.ever_acts("watchdog")) or now_s - self._asked_s < _ASK_SOONEST_S:
            return
        directory = self._directory
        is_current = directory and directory.config is config and directory.asked.issuperset(present)
        if not is_current or now_s - self._asked_s >= _ASK_LATEST_S:
            # A node keeps its place in the ring while it is away, so that the others keep their peers.
            nodes = frozenset({*present, *self._liveness.silences(since_s), *(directory.slurmds if directory else ())})
            self._asked_s, self._lookup = now_s, self._helper.submit(_look_up, config, nodes)
