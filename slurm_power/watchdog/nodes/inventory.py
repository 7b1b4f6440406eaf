"""Stores each node's hardware baseline, and the diagnostics that its agent collected for the vendor."""

from pathlib import Path

from msgspec import Struct, field

from slurm_power.config.types import check_name
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.history.records import new_id
from slurm_power.wire.messages import Diagnostics, Heartbeat, Inventory

_DIAGNOSTICS_KEPT = 3


class HardwareBaseline(Struct):
    """The most that a node has ever had of each part."""

    revision: str
    inventory: Inventory = field(default_factory=dict, name="shape")


def _empty_baseline() -> HardwareBaseline:
    return HardwareBaseline(new_id())


class NodeRecords:
    """Each node has its own files, or a fleet's first heartbeats would rewrite one large file thousands of times."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._baselines: dict[str, HardwareBaseline] = {}

    def _path(self, kind: str, node: str) -> Path:
        try:
            return self._folder / kind / f"{check_name(node)}.json"
        except ValueError as error:
            raise SlurmPowerError(str(error)) from None

    def _baseline_file(self, node: str) -> StateFile[HardwareBaseline]:
        return StateFile(self._path("baselines", node), HardwareBaseline, _empty_baseline, durable=False)

    def baseline(self, node: str) -> HardwareBaseline:
        return self._baselines.get(node) or self._baseline_file(node).load()

    def grow_baseline(self, heartbeat: Heartbeat) -> HardwareBaseline:
        """A baseline never shrinks, so a part that dies while its node is off shows as missing at the next boot."""
        node, reported = heartbeat.node, heartbeat.shape or {}
        baseline = self._baselines[node] = self.baseline(node)
        if more := {part: count for part, count in reported.items() if count > baseline.inventory.get(part, -1)}:
            baseline = self._baselines[node] = HardwareBaseline(new_id(), baseline.inventory | more)
            self._baseline_file(node).save(baseline)
        return baseline

    def forget_baseline(self, node: str) -> None:
        file, empty = self._baseline_file(node), _empty_baseline()
        if not file.save(empty):
            raise SlurmPowerError(f"cannot write {file.path}; free some space there")
        self._baselines[node] = empty

    def _diagnostics_file(self, node: str) -> StateFile[list[Diagnostics]]:
        return StateFile(self._path("evidence", node), list[Diagnostics], list, durable=False)

    def diagnostics(self, node: str) -> list[Diagnostics]:
        return self._diagnostics_file(node).load()

    def add_diagnostics(self, new: Diagnostics) -> None:
        earlier = [other for other in self.diagnostics(new.node) if other.time != new.time]
        self._diagnostics_file(new.node).save([*earlier, new][-_DIAGNOSTICS_KEPT:])
