"""Probes silent nodes' slurmds, off the watchdog's own thread."""

import random
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from slurm_power.config.schema import Config
from slurm_power.slurm.moves import Moves
from slurm_power.slurm.probe import Answer, probe_first
from slurm_power.watchdog.nodes.liveness import Liveness

_TIMEOUT_S = 3.0
_AT_ONCE = 256  # A hall's worth of racks can go at once, and each node's probe must stay fresh.
_CONTROLS = 3
_GAP_S = 0.5


def _round(moves: Moves, silent: Mapping[str, str], others: Sequence[str]) -> dict[str, Answer]:
    controls = random.sample(others, min(len(others), _CONTROLS))
    addresses = moves.slurmd_addresses([*silent, *controls])

    def ask(node: str) -> Answer:
        if node not in addresses:
            return "unknown"
        address, port = addresses[node]
        # Where names follow hosts, as in containers and clouds, a dead node's name is gone too.
        return probe_first((address, silent.get(node, "")), port, _TIMEOUT_S)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = dict(zip(silent, pool.map(ask, silent), strict=True))
        # Unless some slurmd answers the same probe, the fault may be on our side.
        if "answers" in answers.values() or "answers" in pool.map(ask, controls):
            return answers
    return dict.fromkeys(silent, "unknown")


class Prober:
    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._helper = ThreadPoolExecutor(max_workers=1)
        self._round: tuple[float, Future[dict[str, Answer]]] | None = None
        self._next_s = 0.0

    def follow(self, config: Config, now_s: float) -> bool:
        """Return whether there are new answers."""
        if self._round and self._round[1].done():
            (began_s, answers), self._round = self._round, None
            for node, answer in answers.result().items():
                self._liveness.note_probe(node, answer, began_s)
            return True
        if not self._round and now_s >= self._next_s:
            self._next_s, since_s = now_s + _GAP_S, now_s - config.watchdog.silent_s
            if silent := self._liveness.to_probe(since_s, now_s, _AT_ONCE):
                moves, others = Moves(config.slurm.commands()), list(self._liveness.alive(since_s))
                self._round = now_s, self._helper.submit(_round, moves, silent, others)
        return False
