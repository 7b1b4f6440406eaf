"""What the watchdog keeps for each node, beside its journal: the baseline, and the evidence for the vendor."""

from pathlib import Path

from msgspec import Struct

from slurm_power.config.types import check_name
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.history.records import new_id
from slurm_power.wire.messages import Diagnostics, Heartbeat, Inventory

_DOSSIERS_KEPT = 3


class Baseline(Struct):
    revision: str
    shape: Inventory = {}


def _fresh() -> Baseline:
    return Baseline(new_id())


class NodeRecords:
    """A file for each node, or a fleet's first heartbeats would rewrite one large file thousands of times."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._baselines: dict[str, Baseline] = {}

    def _path(self, kind: str, node: str) -> Path:
        try:
            return self._folder / kind / f"{check_name(node)}.json"
        except ValueError as error:
            raise SlurmPowerError(str(error)) from None

    def _baseline_file(self, node: str) -> StateFile[Baseline]:
        return StateFile(self._path("baselines", node), Baseline, _fresh, durable=False)

    def baseline(self, node: str) -> Baseline:
        return self._baselines.get(node) or self._baseline_file(node).load()

    def learn(self, heartbeat: Heartbeat) -> Baseline:
        """A baseline only grows, so a part that dies while its node is off is missed at the next boot."""
        known = self._baselines[heartbeat.node] = self.baseline(heartbeat.node)
        if more := {
            part: count for part, count in (heartbeat.shape or {}).items() if count > known.shape.get(part, -1)
        }:
            known = self._baselines[heartbeat.node] = Baseline(new_id(), known.shape | more)
            self._baseline_file(heartbeat.node).save(known)
        return known

    def forget_baseline(self, node: str) -> None:
        file = self._baseline_file(node)
        if not file.save(fresh := _fresh()):
            raise SlurmPowerError(f"cannot write {file.path}; free some space there")
        self._baselines[node] = fresh

    def _dossier_file(self, node: str) -> StateFile[list[Diagnostics]]:
        return StateFile(self._path("evidence", node), list[Diagnostics], list, durable=False)

    def dossiers(self, node: str) -> list[Diagnostics]:
        return self._dossier_file(node).load()

    def keep(self, dossier: Diagnostics) -> None:
        earlier = [other for other in self.dossiers(dossier.node) if other.time != dossier.time]
        self._dossier_file(dossier.node).save([*earlier, dossier][-_DOSSIERS_KEPT:])
