"""Resets GPUs when the watchdog or an admin asks for it."""

import logging
import threading
import time
from collections.abc import Mapping

from slurm_power.agent.checks.past_file import PastFile
from slurm_power.agent.checks.process import Program
from slurm_power.agent.node import NodeCaps
from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.records import Gpu
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.text import quoted
from slurm_power.wire.messages import HeartbeatReply

log = logging.getLogger(__name__)

_IDS_KEPT = 50


class Resetter:
    def __init__(self, caps: NodeCaps, past: PastFile, daemon: Daemon) -> None:
        self._caps = caps
        self._past = past
        self._daemon = daemon
        self._thread: threading.Thread | None = None
        self._turn = threading.Lock()  # The end of one reset opens NVML again, which would fail another.

    def follow(self, order: HeartbeatReply) -> None:
        """An order that cannot be followed yet is dropped, since the watchdog repeats it."""
        is_busy = self._caps.view.claims or (self._thread and self._thread.is_alive())
        if not is_busy and not self._past.has_followed(order.reset_id):
            self._thread = threading.Thread(target=self._daemon.attempt, args=(lambda: self._run(order),), daemon=True)
            self._thread.start()

    def reset_by_hand(self, request: Mapping[str, str]) -> str | None:
        """Return why it failed. It needs no leave from the config, since only root can ask."""
        name, gpus = request.get("GPU", ""), self._caps.view.inventory
        gpu = next((gpu for gpu in gpus if gpu.uuid and name in (gpu.uuid, str(gpu.index), f"gpu{gpu.index}")), None)
        if not gpu:
            known = ", ".join(str(gpu.index) for gpu in gpus if gpu.uuid) or "none"
            return f"{self._caps.name} has no GPU {quoted(name)} (it has {known}); reboot it if one is missing"
        try:
            with self._turn, self._caps.without_nvml() as is_idle:
                if not is_idle:
                    return f"jobs still hold GPUs; wait until `squeue -w {self._caps.name}` is empty"
                failure = self._reset(gpu)
        except (SlurmPowerError, OSError) as error:
            failure = f"gpu{gpu.index} could not be reset: {error}"
        summary = failure or f"gpu{gpu.index} was reset by hand"
        self._record("remedy_failed" if failure else "remedy", summary, gpu.uuid, reset_id="")
        return failure

    def _run(self, order: HeartbeatReply) -> float:
        with self._turn, self._caps.without_nvml() as is_idle:
            if is_idle:
                # First, so that a reset that takes the agent with it is not tried for ever.
                with self._past.editing() as past:
                    past.reset_ids = [*past.reset_ids[-_IDS_KEPT:], order.reset_id]
                for uuid in dict.fromkeys(order.reset_uuids):
                    gpu = next((gpu for gpu in self._caps.view.inventory if uuid and gpu.uuid == uuid), None)
                    unknown = f"{quoted(uuid)} could not be reset: the node has no such GPU; compare nvidia-smi -L"
                    if failure := self._reset(gpu) if gpu else unknown:
                        self._record("remedy_failed", failure, uuid, order.reset_id)
        return 0

    def _reset(self, gpu: Gpu) -> str | None:
        """Return why it failed."""
        settings, node = self._daemon.config.checks.gpu, self._caps.name
        argv = [word.replace("%n", node).replace("%u", gpu.uuid) for word in settings.reset_command]
        ending = Program(argv, node).run(settings.reset_timeout_s, outwait=False)
        if ending.status != 0:
            return f"gpu{gpu.index} could not be reset: {ending.summary}; reboot the node"
        log.info("gpu%d has been reset", gpu.index)
        with self._past.editing() as past:
            past.of(gpu.uuid).note_reset(time.time(), time.monotonic())
        return None

    def _record(self, kind: str, summary: str, uuid: str, reset_id: str) -> None:
        details = {"remedy": "reset", "gpu_uuid": uuid, "reset_id": reset_id}
        self._daemon.record(Event(kind=kind, summary=summary, node=self._caps.name, details=details))
