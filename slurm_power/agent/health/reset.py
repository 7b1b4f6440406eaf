"""Resets GPUs when the watchdog or an admin asks for it. It closes NVML, and has reset_helper do the work."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from slurm_power.agent.caps.node import NodeCaps
from slurm_power.agent.probes.gpu_history import GpuHistoryFile, monotonic_of
from slurm_power.agent.probes.program import Program, inherited_variables
from slurm_power.agent.reset_helper import REQUEST_NAME, RESULT_NAME, SPARE_S, ResetRequest, ResetResult, is_resetting
from slurm_power.errors import SlurmPowerError
from slurm_power.files import write_atomically
from slurm_power.gpu.records import Gpu
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.text import printable, quoted
from slurm_power.wire.messages import HeartbeatReply

log = logging.getLogger(__name__)

_IDS_KEPT = 50
_POLL_S = 0.2
# systemd-run waits for a oneshot unit by itself, while --wait and --pipe would need D-Bus.
_OWN_UNIT = (
    *("systemd-run", "--quiet", "--collect", "--service-type=oneshot", "--description=slurm-power GPU reset"),
    *("--property=SyslogIdentifier=slurm-power-reset", "--property=KillMode=process"),
)


def _helper_argv(run_dir: Path) -> list[str]:
    helper = [sys.executable, "-P", "-m", "slurm_power.agent.reset_helper", str(run_dir)]
    is_in_unit = "INVOCATION_ID" in os.environ and os.geteuid() == 0 and Path("/run/systemd/system").is_dir()
    return [*_OWN_UNIT, *helper] if is_in_unit else helper


class Resetter:
    """The methods that reset return what has failed, which is empty if nothing has."""

    def __init__(self, caps: NodeCaps, history: GpuHistoryFile, daemon: Daemon) -> None:
        self._caps = caps
        self._history = history
        self._daemon = daemon
        self._thread = threading.Thread()
        self._lock = threading.Lock()  # The end of one reset opens NVML again, which would fail another.
        self._request_file, self._result_file = caps.run_dir / REQUEST_NAME, caps.run_dir / RESULT_NAME
        if self._request_file.exists():
            self._start(self._finish_earlier)

    def follow_order(self, order: HeartbeatReply) -> None:
        """An order that cannot be followed yet is dropped, since the watchdog repeats it."""
        if not (self._caps.view.claims or self._thread.is_alive() or self._history.has_followed(order.reset_id)):
            self._start(lambda: self._run(order))

    def reset_by_hand(self, name: str) -> str:
        """It needs no permission from the config, since only root can ask."""
        gpus = [gpu for gpu in self._caps.view.known_gpus if gpu.uuid]
        chosen = [gpu for gpu in gpus if name in ("all", gpu.uuid, str(gpu.index), f"gpu{gpu.index}")]
        if not chosen:
            known = ", ".join(str(gpu.index) for gpu in gpus) or "none"
            return f"{self._caps.name} has no GPU {quoted(name)} (it has {known}); reboot it if one is missing"
        try:
            with self._lock, self._caps.without_nvml() as is_idle:
                if not is_idle:
                    return f"jobs still hold GPUs; wait until `squeue -w {self._caps.name}` is empty"
                return self._reset(chosen, reset_id="")
        except (SlurmPowerError, OSError) as error:
            return self._report(ResetResult(failures={gpu.uuid: str(error) for gpu in chosen}), chosen, reset_id="")

    def _start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._daemon.attempt, args=(work,), daemon=True)
        self._thread.start()

    def _run(self, order: HeartbeatReply) -> None:
        with self._lock, self._caps.without_nvml() as is_idle:
            if is_idle:
                # First, so that a reset that takes the agent with it is not tried for ever.
                with self._history.editing() as history:
                    history.reset_ids = [*history.reset_ids[-_IDS_KEPT:], order.reset_id]
                gpus = {gpu.uuid: gpu for gpu in self._caps.view.known_gpus if gpu.uuid}
                if known := [gpu for uuid, gpu in gpus.items() if uuid in order.reset_uuids]:
                    self._reset(known, order.reset_id)
                unknown = [uuid for uuid in order.reset_uuids if uuid not in gpus]
                why = "the node has no such GPU; compare nvidia-smi -L"
                self._report(ResetResult(failures=dict.fromkeys(unknown, why)), [], order.reset_id)

    def _reset(self, gpus: list[Gpu], reset_id: str) -> str:
        settings, node = self._daemon.config.checks.gpu, self._caps.name
        # A GPU that loses persistence loses its settings, so those that the command leaves alone keep it.
        affected = gpus if any("%u" in word for word in settings.reset_command) else self._caps.view.known_gpus
        request = ResetRequest(
            node=node,
            reset_id=reset_id,
            gpus=gpus,
            command=[word.replace("%n", node) for word in settings.reset_command],
            timeout_s=settings.reset_timeout_s,
            services=settings.reset_stops,
            persistent_uuids=[gpu.uuid for gpu in affected if gpu.uuid and gpu.is_persistent is not False],
            environment={name: value for name, value in inherited_variables().items() if value.isprintable()},
        )
        self._result_file.unlink(missing_ok=True)
        write_atomically(self._request_file, msgspec.json.encode(request))
        longest_s = len(gpus) * settings.reset_timeout_s + SPARE_S
        exited = Program(_helper_argv(self._caps.run_dir), node).run(longest_s, wait_until_dead=False)
        self._wait_for_helper()
        return self._collect(request, exited.summary)

    def _finish_earlier(self) -> None:
        """An agent was stopped or killed during a reset, and its helper went on."""
        with self._lock:
            try:
                request = msgspec.json.decode(self._request_file.read_bytes(), type=ResetRequest)
            finally:
                self._wait_for_helper()
            self._collect(request, "the agent was stopped")

    def _wait_for_helper(self) -> None:
        while is_resetting(self._caps.run_dir):
            time.sleep(_POLL_S)
        self._request_file.unlink(missing_ok=True)

    def _collect(self, request: ResetRequest, why_no_result: str) -> str:
        try:
            result = msgspec.json.decode(self._result_file.read_bytes(), type=ResetResult)
        except (FileNotFoundError, msgspec.DecodeError):
            why = f"{why_no_result}; check that DCGM and persistence mode are as before, and try again"
            result = ResetResult(failures={gpu.uuid: why for gpu in request.gpus})
        return self._report(result, request.gpus, request.reset_id)

    def _report(self, result: ResetResult, gpus: list[Gpu], reset_id: str) -> str:
        names = {gpu.uuid: f"gpu{gpu.index}" for gpu in gpus}
        for uuid, at in result.reset_at.items():
            log.info("%s has been reset", names[uuid])
            with self._history.editing() as history:
                history.of(uuid).note_reset(at, monotonic_of(at))
            if not reset_id:
                self._record("remedy", f"{names[uuid]} was reset by hand", uuid, reset_id)
        failures = [(u, f"{names.get(u, quoted(u))} could not be reset: {why}") for u, why in result.failures.items()]
        failures += [("", f"not all is as it was before the reset: {why}") for why in result.not_restored]
        for uuid, summary in failures:
            self._record("remedy_failed", printable(summary, 1000), uuid, reset_id)
        return ". Also, ".join(summary for _, summary in failures)

    def _record(self, kind: str, summary: str, uuid: str, reset_id: str) -> None:
        details = {"remedy": "reset", "gpu_uuid": uuid, "reset_id": reset_id}
        self._daemon.record(Event(kind=kind, summary=summary, node=self._caps.name, details=details))
