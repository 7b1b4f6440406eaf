"""Gathers the evidence on silent nodes for `liveness`, without holding up the watchdog's loop.

`Prober` tries a silent node's slurmd from this host. `Peers` gives each node three other nodes: it probes them to tell
whether it is cut off, and they probe it when it falls silent. `Fences` powers dead nodes off.
"""

import math
import random
import re
import threading
import time
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.config.checks import DEAD_NODE
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.fence.power import power_off
from slurm_power.service.hosts import first_label, names_this_host, own_index_in
from slurm_power.service.pause import pause_of
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError
from slurm_power.slurm.slurmd import ProbeResult, probe, probe_first
from slurm_power.watchdog.nodes.liveness import Liveness
from slurm_power.wire.messages import Endpoint

_PROBE_TIMEOUT_S = 3.0
_PROBES_AT_ONCE = 256  # A hall's worth of racks can go at once, and each node's probe must stay fresh.
_CONTROL_NODES = 3
_UPDATE_EVERY_S = 0.5
_PEERS = 3
_NAMES_PER_CALL = 2000  # Names that do not fold must still fit in one argument.
_MIN_LOOKUP_GAP_S, _MAX_LOOKUP_GAP_S = 2.0, 300.0


def _probe_round(slurm: Slurm, silent: Mapping[str, str], alive: Sequence[str]) -> dict[str, ProbeResult]:
    controls = random.sample(alive, min(len(alive), _CONTROL_NODES))
    addresses = slurm.slurmd_addresses([*silent, *controls])

    def probe(node: str) -> ProbeResult:
        if node not in addresses:
            return "unknown"
        address, port = addresses[node]
        # Where names follow hosts, as in containers and clouds, a dead node's name is gone too.
        return probe_first((address, silent.get(node, "")), port, _PROBE_TIMEOUT_S)

    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        answers = dict(zip(silent, pool.map(probe, silent), strict=True))
        # Unless some slurmd answers the same probe, the fault may be on our side.
        if "answers" in answers.values() or "answers" in pool.map(probe, controls):
            return answers
    return dict.fromkeys(silent, "unknown")


class Prober:
    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._round: Future[dict[str, ProbeResult]] | None = None
        self._began_s = -math.inf

    def update(self, config: Config, now_s: float) -> bool:
        """Take in a finished round of probes and return True, or start one if it is due."""
        if self._round and self._round.done():
            finished, self._round = self._round, None
            for node, answer in finished.result().items():
                self._liveness.note_probe(node, answer, self._began_s)
            return True
        if not self._round and now_s >= self._began_s + _UPDATE_EVERY_S:
            self._began_s = now_s
            cutoff_s = now_s - config.watchdog.silent_s
            if silent := self._liveness.to_probe(cutoff_s, now_s, _PROBES_AT_ONCE):
                alive = list(self._liveness.heartbeats(cutoff_s))
                self._round = self._thread.submit(_probe_round, config.slurm.client(), silent, alive)
        return False


class PeerChooser:
    """Chooses peers that are far apart in the order of the nodes' names, and so likely in other racks. No I/O."""

    def __init__(self, nodes: Collection[str]) -> None:
        self._nodes = sorted(nodes, key=lambda node: re.sub(r"\d+", lambda digits: digits[0].zfill(20), node))
        self._indices = {node: index for index, node in enumerate(self._nodes)}
        self._eligible: Sequence[int] = ()

    def choose_among(self, nodes: Collection[str]) -> None:
        self._eligible = [index for index, node in enumerate(self._nodes) if node in nodes]

    def peers_of(self, node: str) -> list[str]:
        """Those a quarter, a half and three quarters of the way round the list, or the next that are eligible."""
        own, eligible = self._indices[node], self._eligible
        chosen = [own]
        for number in range(1, _PEERS + 1):
            first = bisect_left(eligible, (own + number * len(self._nodes) // (_PEERS + 1)) % len(self._nodes))
            for position in range(first, first + min(len(eligible), _PEERS + 1)):
                if (index := eligible[position % len(eligible)]) not in chosen:
                    chosen.append(index)
                    break
        return [self._nodes[index] for index in chosen[1:]]


class _Directory:
    """The facts about the nodes that take Slurm or a name server to find out."""

    def __init__(self, config: Config, nodes: Collection[str]) -> None:
        self.config, self.looked_up = config, frozenset(nodes)
        slurm, hosts, names = config.slurm.client(), config.controller.hosts, sorted(nodes)
        host = hosts[own_index_in(hosts) or 0] if len(hosts) > 1 else hosts[0]
        self.watchdog = Endpoint(host, (host,), config.controller.watchdog_port)
        slurmds: dict[str, Endpoint] = {}
        for first in range(0, len(names), _NAMES_PER_CALL):
            addresses = slurm.slurmd_addresses(set(names[first : first + _NAMES_PER_CALL]))
            slurmds |= {node: Endpoint(node, (address,), port) for node, (address, port) in addresses.items()}
        self.slurmds, self.chooser = slurmds, PeerChooser(slurmds)
        partitions: dict[str, tuple[str, ...]] = {}
        if any(override.partitions for override in config.override):
            partitions = {name: node.partitions for name, node in slurm.nodes(slurmds).items()}
        self.enforced = {n for n in slurmds if config.mode_of("watchdog", n, partitions.get(n, ())) == "enforce"}
        # The nodes on a controller cannot be peers, since they would be lost together with the watchdog's host.
        labels, shared = set(map(first_label, hosts)), {host for host in hosts if not host.startswith("127.")}
        self.controllers = {
            n for n in slurmds if slurmds[n].hosts[0] in shared or first_label(n) in labels or names_this_host(n)
        }


class Peers:
    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._lookup: Future[_Directory] | None = None
        self._directory: _Directory | None = None
        self._alive: Collection[str] = ()
        self._may_move_jobs = False
        self._chosen: dict[str, tuple[Endpoint, ...]] = {}
        self._suspects: dict[str, dict[str, Endpoint]] = {}  # by the peer that is to probe them
        self._updated_s = self._looked_up_s = -math.inf

    @property
    def watchdog(self) -> Endpoint | None:
        return self._directory.watchdog if self._directory else None

    def of(self, node: str) -> tuple[Endpoint, ...]:
        """A node whose jobs would not be moved gets no peers, so that it never suspends them for nothing."""
        directory = self._directory
        if not (directory and self._may_move_jobs and node in directory.enforced):
            return ()
        if node not in self._chosen:
            self._chosen[node] = tuple(directory.slurmds[peer] for peer in directory.chooser.peers_of(node))
        return self._chosen[node]

    def suspects_for(self, node: str) -> dict[str, Endpoint]:
        return self._suspects.get(node, {})

    def update(self, config: Config, cutoff_s: float, now_s: float) -> None:
        if now_s - self._updated_s < _UPDATE_EVERY_S:
            return
        self._updated_s = now_s
        alive = self._liveness.not_silent(cutoff_s)
        is_enforced = config.ever_acts("watchdog") and config.checks.mode_of(DEAD_NODE) == "enforce"
        self._may_move_jobs = is_enforced and not pause_of(config, "watchdog", time.time())
        self._refresh_directory(config, alive, cutoff_s, now_s)
        if not (directory := self._directory):
            return
        if alive != self._alive:
            directory.chooser.choose_among(set(alive) - directory.controllers)
            self._alive, self._chosen = alive, {}
        self._suspects = {}
        for suspect in self._liveness.suspects(cutoff_s):
            if slurmd := directory.slurmds.get(suspect.node):
                endpoint = replace(slurmd, hosts=(*slurmd.hosts, suspect.address))  # in case its name is gone
                for peer in suspect.peers:
                    self._suspects.setdefault(peer, {})[suspect.key] = endpoint

    def _refresh_directory(self, config: Config, alive: Collection[str], cutoff_s: float, now_s: float) -> None:
        if self._lookup and self._lookup.done():
            lookup, self._lookup = self._lookup, None
            self._directory, self._alive = lookup.result(), ()
        age_s = now_s - self._looked_up_s
        if self._lookup or not alive or not config.ever_acts("watchdog") or age_s < _MIN_LOOKUP_GAP_S:
            return
        directory = self._directory
        is_current = directory and directory.config is config and directory.looked_up.issuperset(alive)
        if not is_current or age_s >= _MAX_LOOKUP_GAP_S:
            # A node keeps its position in the list while it is away, so that the others keep their peers.
            nodes = {*alive, *self._liveness.silences(cutoff_s)}
            if directory:
                nodes.update(directory.slurmds)
            self._looked_up_s = now_s
            self._lookup = self._thread.submit(_Directory, config, nodes)


_MAX_AT_ONCE = 32
_LAST_PROBE_TIMEOUT_S = 0.5
# A fence that failed is tried again after this long, and a success is no proof for longer.
_RESULT_LASTS_S = 30.0


class FenceState(NamedTuple):
    ended_at: float | None = None  # None while it is under way
    error: str = ""


def _has_woken(config: Config, node: str) -> bool:
    """Probe once more: the verdict is seconds old, and Slurm may have given the node new jobs since."""
    with suppress(SlurmError):
        if address := config.slurm.client().slurmd_addresses([node]).get(node):
            return probe(*address, _LAST_PROBE_TIMEOUT_S) == "answers"
    return False


def _fence(config: Config, node: str, cancelled: threading.Event) -> str:
    if _has_woken(config, node):
        cancelled.set()
    if cancelled.is_set():
        return "it was called off"
    try:
        power_off(config, node, cancelled)
    except SlurmPowerError as error:
        return str(error)
    return ""


class Fences:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MAX_AT_ONCE)
        self._running: dict[str, tuple[Future[str], threading.Event]] = {}  # its error, and what cancels it
        self._ended: dict[str, tuple[FenceState, float]] = {}  # with the monotonic time of the end

    def follow(self, config: Config, nodes: Collection[str]) -> None:
        """Fence these nodes, and cancel all other fences: a BMC that was out of reach often returns with its node."""
        for node in self._running.keys() - set(nodes):
            error, cancelled = self._running[node]
            cancelled.set()
            if error.cancel():
                del self._running[node]
        for node in nodes:
            if node not in self._running and node not in self._ended:
                cancelled = threading.Event()
                self._running[node] = self._pool.submit(_fence, config, node, cancelled), cancelled

    def has_news(self) -> bool:
        """Whether a fence has ended since the last call of `states`."""
        return any(error.done() for error, _ in self._running.values())

    def states(self) -> dict[str, FenceState]:
        now_s = time.monotonic()
        self._ended = {n: (state, at_s) for n, (state, at_s) in self._ended.items() if now_s - at_s < _RESULT_LASTS_S}
        for node, (error, cancelled) in list(self._running.items()):
            if error.done():
                del self._running[node]
                if not (error.result() and cancelled.is_set()):
                    self._ended[node] = FenceState(time.time(), error.result()), now_s
        return {node: state for node, (state, _) in self._ended.items()} | dict.fromkeys(self._running, FenceState())
