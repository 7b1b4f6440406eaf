"""A node's power switch behind a program: a ClusterLabs fence agent, or the site's own commands."""

import asyncio
import contextlib
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from slurm_power.config.fence import AgentFence, CommandFence
from slurm_power.fence.error import FenceError
from slurm_power.fence.program import Result, run_program
from slurm_power.meters.secret import read_secret

_POLL_S = 0.5
_MAX_SHOWN = 200
_AGENT_SAYS_OFF = 2


class _ProgramSwitch(ABC):
    def __init__(self, timeout_s: float, called_off: threading.Event) -> None:
        self._called_off = called_off
        self._timeout_s = timeout_s
        self._deadline_s = time.monotonic() + timeout_s
        self._secrets: list[str] = []

    @abstractmethod
    def _ask_off(self) -> None:
        """Raises FenceError if the program fails."""

    @abstractmethod
    def is_off(self) -> bool:
        """Raises FenceError if the program does not know."""

    def power_off(self) -> None:
        """A program's success proves nothing: ipmitool's comes as soon as the BMC has taken the request."""
        try:
            self._ask_off()
        except FenceError:
            with contextlib.suppress(FenceError):  # Some BMCs refuse to power off a node that is off.
                if time.monotonic() < self._deadline_s and self.is_off():
                    return
            raise
        trouble = None
        while True:
            try:
                if self.is_off():
                    return
                trouble = FenceError(
                    f"it does not read as off after {self._timeout_s:g} s; "
                    "power the node off by hand, and see what its status reads then"
                )
            except FenceError as error:
                if not trouble or time.monotonic() < self._deadline_s:  # A last try that is cut short says nothing.
                    trouble = error
            if time.monotonic() + _POLL_S > self._deadline_s:
                raise trouble
            time.sleep(_POLL_S)

    def _failure(self, name: str, result: Result) -> FenceError:
        output = result.output
        for secret in sorted(self._secrets, key=len, reverse=True):
            output = output.replace(secret, "***").replace(secret.strip() or secret, "***")
        words = " ".join(output.split())[-_MAX_SHOWN:].replace("; ", ", ")
        how = f"did not end in {self._timeout_s:g} s" if result.status is None else f"exited with {result.status}"
        said = f" ({words})" if words else ""
        return FenceError(f"{name} {how}{said}; run it by hand on the controller, and correct [[fence]] or the BMC")


class CommandSwitch(_ProgramSwitch):
    def __init__(self, fence: CommandFence, called_off: threading.Event) -> None:
        super().__init__(fence.timeout_s, called_off)
        self._fence = fence

    def _run(self, key: str, argv: Sequence[str], called_off: threading.Event | None = None) -> str:
        result = run_program(argv, self._deadline_s, called_off=called_off)
        if result.status != 0:
            raise self._failure(key, result)
        return result.output

    def _ask_off(self) -> None:
        self._run("off_command", self._fence.off_command, self._called_off)

    def is_off(self) -> bool:
        lines = self._run("status_command", self._fence.status_command).lower().splitlines()
        return self._fence.off_text.lower().split() in (line.split() for line in lines)


class AgentSwitch(_ProgramSwitch):
    def __init__(self, fence: AgentFence, called_off: threading.Event) -> None:
        super().__init__(fence.timeout_s, called_off)
        self._program = fence.program
        secrets = {}
        with contextlib.closing(asyncio.new_event_loop()) as loop:  # It leaves a hung read behind.
            for name, path in fence.secret_files.items():
                reading = asyncio.wait_for(read_secret(path, "secret_files"), self._deadline_s - time.monotonic())
                try:
                    secrets[name] = loop.run_until_complete(reading).decode(errors="surrogateescape")
                except TimeoutError:
                    raise FenceError(f"reading {path} hangs; keep it on a local disk") from None
        self._secrets = list(secrets.values())
        self._options = fence.options | secrets

    def _run(self, action: str, called_off: threading.Event | None = None) -> Result:
        lines = "".join(f"{name}={value}\n" for name, value in (self._options | {"action": action}).items())
        return run_program([self._program], self._deadline_s, lines.encode(errors="surrogateescape"), called_off)

    def _ask_off(self) -> None:
        if (result := self._run("off", self._called_off)).status != 0:
            raise self._failure(f"{self._program} with action=off", result)

    def is_off(self) -> bool:
        result = self._run("status")
        # The status alone would not do, since many programs also exit with 2 for a mistake in their options.
        if result.status == _AGENT_SAYS_OFF and re.search(r"(?im)^status: *off\s*$", result.output):
            return True
        if result.status != 0:
            raise self._failure(f"{self._program} with action=status", result)
        return False
