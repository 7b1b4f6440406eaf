"""Takes the GPUs from whatever holds them, resets them, and gives them back.

It is a process of its own, so that it finishes if the agent is killed, and so that it can run outside the agent's
sandbox, where /sys is read-only. The request and the result are files in the run folder, since no pipe would outlive
the agent.

Usage: python -m slurm_power.agent.reset_helper RUN_FOLDER
"""

import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from slurm_power.agent.probes.program import Program, ProgramResult
from slurm_power.files import write_atomically
from slurm_power.gpu.records import Gpu

REQUEST_NAME, RESULT_NAME = "reset-request.json", "reset-result.json"
SPARE_S = 600  # beyond the resets themselves, for what is stopped before them and started after
_STEP_S = 100  # systemd gives a service 90 s to start or stop


class ResetRequest(Struct, kw_only=True):
    node: str
    reset_id: str  # empty for a reset by hand
    gpus: list[Gpu]
    command: list[str]
    timeout_s: float
    services: tuple[str, ...]
    persistent_uuids: list[str]
    environment: dict[str, str]  # the agent's, which a unit of its own would not inherit


class ResetResult(Struct, kw_only=True):
    reset_at: dict[str, float] = {}  # by UUID, since the epoch
    failures: dict[str, str] = {}  # by UUID
    not_restored: list[str] = []


def is_resetting(run_dir: Path) -> bool:
    """The helper holds a lock on the request for as long as it works."""
    try:
        with (run_dir / REQUEST_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _processes_holding(gpu: Gpu) -> list[str]:
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if any(os.readlink(link) == f"/dev/nvidia{gpu.minor}" for link in (folder / "fd").iterdir()):
                found.add(f"{(folder / 'comm').read_text(errors='replace').strip()} (pid {folder.name})")
    return sorted(found)


class _Reset:
    def __init__(self, request: ResetRequest) -> None:
        self._request = request
        self._command: Program | None = None
        self._is_stopped = False
        self._result = ResetResult()

    def stop(self, *_: object) -> None:
        """Give up the reset, but still undo what was done for it."""
        self._is_stopped = True
        if self._command:
            self._command.kill()

    def run(self) -> ResetResult:
        request = self._request
        with contextlib.ExitStack() as undo:
            # Fabric Manager is left alone: A100s need it for a reset, and later GPUs to rejoin the fabric.
            if services := self._running_services():
                self._change(undo, ["systemctl", "stop", *services], ["systemctl", "start", *services])
            # The nvidia-smi that the command names, with whatever starts it, since it need not be on the PATH.
            names = [Path(word).name for word in request.command]
            smi = request.command[: names.index("nvidia-smi") + 1] if "nvidia-smi" in names else ["nvidia-smi"]
            for uuid in request.persistent_uuids:
                self._change(undo, [*smi, "-pm", "0", "-i", uuid], [*smi, "-pm", "1", "-i", uuid])
            for gpu in request.gpus:
                if failure := self._reset(gpu):
                    self._result.failures[gpu.uuid] = failure
                else:
                    self._result.reset_at[gpu.uuid] = time.time()
        return self._result

    def _call(self, argv: Sequence[str]) -> ProgramResult:
        return Program(argv, self._request.node, **self._request.environment).run(_STEP_S, wait_until_dead=False)

    def _running_services(self) -> list[str]:
        """The listed services that run, and those that systemd stops with them but would not start again."""
        running, names = [], list(self._request.services)
        for name in names:  # It grows.
            state = self._call(["systemctl", "is-active", name])
            if state.status == 0 or state.output.strip() == "activating":
                running.append(name)
                shown = self._call(["systemctl", "show", "--value", "--property=RequiredBy,BoundBy,ConsistsOf", name])
                bound = dict.fromkeys(unit for unit in shown.output.split() if unit.endswith(".service"))
                names += [unit for unit in bound if unit not in names]
        return running

    def _change(self, undo: contextlib.ExitStack, argv: Sequence[str], opposite: Sequence[str]) -> None:
        """A change that fails is undone too, since it may be half made. The reset is tried all the same."""
        exited = self._call(argv)
        undo.callback(self._undo, opposite, was_made=exited.status == 0 or exited.is_timeout)

    def _undo(self, argv: Sequence[str], *, was_made: bool) -> None:
        if (exited := self._call(argv)).status != 0 and was_made:
            self._result.not_restored.append(f"{exited.summary}; run `{' '.join(argv)}`")

    def _reset(self, gpu: Gpu) -> str | None:
        """Return why it failed."""
        request = self._request
        argv = [word.replace("%u", gpu.uuid) for word in request.command]
        self._command = Program(argv, request.node, **request.environment)
        if self._is_stopped:
            return "the reset was stopped; try again"
        exited = self._command.run(request.timeout_s, wait_until_dead=False)
        if exited.status == 0:
            return None
        if not exited.is_timeout and (holders := _processes_holding(gpu)):
            step = "stop that, or add its service to [checks.gpu] reset_stops, and try again"
            return f"{exited.summary}; it is open in {', '.join(holders[:3])}; {step}"
        return f"{exited.summary}; reboot the node"


def main(run_dir: Path) -> None:
    try:
        file = (run_dir / REQUEST_NAME).open("rb")
    except FileNotFoundError:
        return  # The agent was restarted while we were starting, and has reported the reset as failed.
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not os.fstat(file.fileno()).st_nlink:
            return  # The agent has given up on us, and has opened NVML again.
        reset = _Reset(msgspec.json.decode(file.read(), type=ResetRequest))
        signal.signal(signal.SIGTERM, reset.stop)
        write_atomically(run_dir / RESULT_NAME, msgspec.json.encode(reset.run()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
