"""Powers a node off through its fence, of any kind. Each call blocks for at most `timeout_s`, and shares no state."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import threading
import time
from collections.abc import Awaitable, Iterator, Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any, Literal, TypeVar
from urllib.parse import urljoin

from slurm_power.config.fence import AgentFence, CommandFence, RedfishFence
from slurm_power.config.schema import Config, is_same_host
from slurm_power.errors import SlurmPowerError
from slurm_power.meters.http import HttpClient, Response
from slurm_power.meters.redfish import value_at
from slurm_power.meters.source import explain_network_error, read_secret
from slurm_power.slurm.client import find_conf
from slurm_power.text import printable

T = TypeVar("T")

_BMC_POLL_S = 0.25
_MAX_OUTPUT_BYTES = 65_536
_OUTPUT_POLL_S = 0.02
# With these, the program could notify systemd in the daemon's name.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_STATUS_POLL_S = 0.5
_MAX_SHOWN_CHARACTERS = 200
_AGENT_STATUS_OFF = 2
_BY_HAND = "power the node off by hand, see what its status reads then, and raise timeout_s if it is only slow"
_SLURMCTLD_HOST = re.compile(r'(?im)^[^#\n]*\b(?:SlurmctldHost|ControlMachine|BackupController)\s*=\s*"?([^\s#("]+)')


def _run_async(work: Awaitable[T]) -> T:
    """asyncio.run would wait for a thread that hangs on a name server or a file system."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(work)


class _BusyError(SlurmPowerError):
    """Another try may work."""


class RedfishSwitch:
    def __init__(self, fence: RedfishFence, cancelled: threading.Event) -> None:
        self._http = HttpClient(fence)
        self._cancelled = cancelled
        self._fence = fence
        self._system_url = fence.url if fence.names_a_system else None
        self._has_sent_request = False
        self._last_failure = explain_network_error(TimeoutError(), fence.timeout_s)  # shown at the deadline

    def power_off(self) -> None:
        _run_async(self._with_deadline(self._retry_until_off()))

    def is_off(self) -> bool:
        return _run_async(self._with_deadline(self._inspect()))

    async def _with_deadline(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._fence.timeout_s):
                return await work
        except TimeoutError:
            raise SlurmPowerError(self._last_failure) from None
        except OSError as error:
            raise SlurmPowerError(explain_network_error(error, self._fence.timeout_s)) from None
        finally:
            await self._http.aclose()

    async def _inspect(self) -> bool:
        system = await self._read_system()
        self._reset_url(system)  # Raises if the node could not be powered off.
        return bool(system["PowerState"] == "Off")

    async def _retry_until_off(self) -> None:
        """BMCs drop connections and requests, most of all while the power changes. A refusal is final."""
        while True:
            try:
                async with asyncio.timeout(self._fence.timeout_s / 2):
                    if await self._try_once():
                        return
            except _BusyError as error:
                self._last_failure = str(error)
            except OSError as error:
                await self._http.aclose()
                self._last_failure = explain_network_error(error, self._fence.timeout_s)
                if isinstance(error, ssl.SSLCertVerificationError):
                    raise
            await asyncio.sleep(_BMC_POLL_S)

    async def _try_once(self) -> bool:
        """Return whether the node is off."""
        system = await self._read_system()
        if (state := system["PowerState"]) == "Off":
            return True
        if not self._has_sent_request:  # Only once, since a second request may start the BMC's wait again.
            if self._cancelled.is_set():
                raise SlurmPowerError("it was called off")
            response = await self._request("POST", self._reset_url(system), {"ResetType": "ForceOff"})
            self._has_sent_request = True
            if response.status not in (200, 201, 202, 204):
                # Many refuse to power off a system that has just gone off, or is on its way.
                if (state := (await self._read_system())["PowerState"]) == "Off":
                    return True
                if state != "PoweringOff":
                    raise SlurmPowerError(self._explain_refusal(response))
        shown = self._http.redact(state)
        self._last_failure = f"its PowerState is still {shown} after {self._fence.timeout_s:g} s; {_BY_HAND}"
        return False

    def _explain_refusal(self, response: Response) -> str:
        detail = ""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(message := value_at(json.loads(response.body), "error", "message"), str):
                detail = f" ({self._http.redact(message)})"
        return f"it answered ForceOff with HTTP {response.status}{detail}; check that the login may control power"

    async def _request(self, method: str, url: str, body: object = None) -> Response:
        response = await self._http.request(method, url, body)
        if response.is_server_busy:
            raise _BusyError(f"it answered HTTP {response.status}; check the BMC, and restart it if that lasts")
        return response

    async def _read(self, url: str) -> Any:
        return (await self._request("GET", url)).json()

    async def _read_system(self) -> dict[str, Any]:
        self._system_url = self._system_url or await self._find_system()
        system = await self._read(self._system_url)
        # A chassis or the BMC itself has a PowerState too, which says nothing certain of the node.
        if "#ComputerSystem." not in f"{value_at(system, '@odata.type')} {value_at(system, 'Actions')}":
            raise SlurmPowerError("url is not a ComputerSystem; give only the BMC's address, or its .../Systems/ID")
        if not isinstance(system.get("PowerState"), str):
            raise _BusyError("its system has no PowerState; update the BMC's firmware, or use another type of fence")
        return dict(system)

    async def _find_system(self) -> str:
        root_url = urljoin(self._fence.url, "/redfish/v1/")
        link = value_at(await self._read(root_url), "Systems", "@odata.id")
        systems = await self._read(self._http.resolve_link(root_url, link)) if isinstance(link, str) else None
        members = value_at(systems, "Members")
        links = [str(value_at(member, "@odata.id")) for member in members] if isinstance(members, list) else []
        if not links:
            raise SlurmPowerError("it lists no system; check that url is the node's BMC")
        if len(links) > 1 or value_at(systems, "Members@odata.nextLink"):
            shown = self._http.redact(", ".join(links))
            raise SlurmPowerError(f"it has several systems ({shown}); end url with the node's own")
        return self._http.resolve_link(root_url, links[0])

    def _reset_url(self, system: dict[str, Any]) -> str:
        action = value_at(system, "Actions", "#ComputerSystem.Reset")
        target, allowed = value_at(action, "target"), value_at(action, "ResetType@Redfish.AllowableValues")
        # Some list only what makes sense in the present state.
        lacks_force_off = system["PowerState"] == "On" and isinstance(allowed, list) and "ForceOff" not in allowed
        if not isinstance(target, str) or lacks_force_off:
            raise SlurmPowerError("its system offers no ForceOff; check the login's rights, or use another fence")
        return self._http.resolve_link(self._system_url or self._fence.url, target)


def _start_program(argv: Sequence[str], stdin: bytes) -> subprocess.Popen[bytes]:
    """`stdin` may hold secrets, so it stays in memory."""
    env = {key: value for key, value in os.environ.items() if key not in _SYSTEMD_VARIABLES}
    try:
        with open(os.memfd_create("fence-input"), "w+b", buffering=0) as file:
            file.write(stdin)
            file.seek(0)
            return subprocess.Popen(
                argv, bufsize=0, stdin=file, stdout=PIPE, stderr=STDOUT, env=env, cwd="/", start_new_session=True
            )
    except OSError as error:
        raise SlurmPowerError(f"cannot run {argv[0]}: {error.strerror}; install it on every controller") from None


def _run_program(
    argv: Sequence[str], stdin: bytes, deadline_s: float, cancelled: threading.Event | None
) -> tuple[int | None, str]:
    """Return its exit status, or None if it did not end in time, and the end of its output. Leave nothing running."""
    child, output = _start_program(argv, stdin), b""
    assert child.stdout
    try:
        os.set_blocking(child.stdout.fileno(), False)  # A process that it leaves may hold the pipe open.
        while True:
            # This does not reap the child, so its pid still names its process group.
            has_ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            chunk = child.stdout.read(_MAX_OUTPUT_BYTES) or b""
            output = (output + chunk)[-_MAX_OUTPUT_BYTES:]
            if has_ended or time.monotonic() > deadline_s or (cancelled and cancelled.is_set()):
                break
            if not chunk:
                time.sleep(_OUTPUT_POLL_S)
    finally:
        # Whatever lived on could cut the power later, when the node has been repaired and runs other jobs.
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        child.stdout.close()
    if not has_ended:  # It may be stuck where even SIGKILL must wait.
        threading.Thread(target=child.wait, name="fence-reaper", daemon=True).start()
        if cancelled and cancelled.is_set():
            raise SlurmPowerError("it was called off")
    return child.wait() if has_ended else None, output.decode(errors="replace")


class ProgramSwitch:
    """Runs a ClusterLabs fence agent, or the site's own commands."""

    def __init__(self, fence: AgentFence | CommandFence, cancelled: threading.Event) -> None:
        self._fence = fence
        self._cancelled = cancelled
        self._deadline_s = time.monotonic() + fence.timeout_s
        files = fence.secret_files if isinstance(fence, AgentFence) else {}
        self._secrets = {name: self._read_secret(path) for name, path in files.items()}

    def _read_secret(self, path: Path) -> str:
        reading = asyncio.wait_for(read_secret(path, "secret_files"), self._deadline_s - time.monotonic())
        try:
            return _run_async(reading).decode(errors="surrogateescape")
        except TimeoutError:
            raise SlurmPowerError(f"reading {path} hangs; keep it on a local disk") from None

    def power_off(self) -> None:
        """A program's success proves nothing: ipmitool's comes as soon as the BMC has taken the request."""
        try:
            self._run("off")
        except SlurmPowerError:
            with contextlib.suppress(SlurmPowerError):  # Some BMCs refuse to power off a node that is off.
                if time.monotonic() < self._deadline_s and self.is_off():
                    return
            raise
        failure = ""
        while True:
            try:
                if self.is_off():
                    return
                failure = f"it does not read as off after {self._fence.timeout_s:g} s; {_BY_HAND}"
            except SlurmPowerError as error:
                # A last try that the deadline cuts off must not hide the real cause.
                if not failure or time.monotonic() < self._deadline_s:
                    failure = str(error)
            if time.monotonic() + _STATUS_POLL_S > self._deadline_s:
                raise SlurmPowerError(failure)
            time.sleep(_STATUS_POLL_S)

    def is_off(self) -> bool:
        status, output = self._run("status")
        if isinstance(self._fence, AgentFence):
            return status == _AGENT_STATUS_OFF
        return self._fence.off_text.lower().split() in (line.split() for line in output.lower().splitlines())

    def _run(self, action: Literal["off", "status"]) -> tuple[int | None, str]:
        """Return the exit status and the output of a program that has succeeded."""
        fence, cancelled = self._fence, self._cancelled if action == "off" else None
        if isinstance(fence, CommandFence):
            name, argv = f"{action}_command", fence.off_command if action == "off" else fence.status_command
            status, output = _run_program(argv, b"", self._deadline_s, cancelled)
        else:
            name, options = f"{fence.program} with action={action}", fence.options | self._secrets | {"action": action}
            stdin = "".join(f"{key}={value}\n" for key, value in options.items()).encode(errors="surrogateescape")
            status, output = _run_program([fence.program], stdin, self._deadline_s, cancelled)
            # The status alone would not do, since many programs also exit with 2 for a mistake in their options.
            if action == "status" and status == _AGENT_STATUS_OFF and re.search(r"(?im)^status: *off\s*$", output):
                return status, output
        if status == 0:
            return status, output
        for secret in sorted(self._secrets.values(), key=len, reverse=True):
            output = output.replace(secret, "***").replace(secret.strip() or secret, "***")
        words = " ".join(output.split())[-_MAX_SHOWN_CHARACTERS:].replace("; ", ", ") or "no output"
        how = f"did not end in {fence.timeout_s:g} s" if status is None else f"exited with {status}"
        raise SlurmPowerError(f"{name} {how} ({words}); run it by hand on the controller, and correct [[fence]]")


class FenceError(SlurmPowerError):
    """The node may still be running. The message is one line: the cause, a semicolon, the next step."""


def _unlisted_controllers(config: Config) -> list[str]:
    """This host and slurm.conf's controllers. The file is read, since asking Slurm would hang on a frozen one."""
    hosts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        for names in _SLURMCTLD_HOST.findall(find_conf(config.slurm.conf).read_text(errors="replace")):
            hosts += names.split(",")
    return hosts


@contextlib.contextmanager
def _switch(config: Config, node: str, cancelled: threading.Event) -> Iterator[RedfishSwitch | ProgramSwitch]:
    """Choose the node's switch, and turn whatever fails while it is in use into a FenceError."""
    try:
        if not (table := config.fence_of(node)):
            raise FenceError("there is none; add a [[fence]] for it, unless it is a controller")
        if any(is_same_host(node, host) for host in _unlisted_controllers(config)):
            raise FenceError("it is a controller, which is never powered off; take it out of [[fence]]")
        fence = table.for_node(node)
        yield RedfishSwitch(fence, cancelled) if isinstance(fence, RedfishFence) else ProgramSwitch(fence, cancelled)
    except SlurmPowerError as error:
        raise FenceError(printable(f"{node}'s fence: {error}")) from None
    except Exception as error:
        # Only the class is shown, since a library's own words may hold a secret.
        raise FenceError(f"{node}'s fence failed with {type(error).__name__}; report this as a bug") from None


def power_off(config: Config, node: str, cancelled: threading.Event | None = None) -> None:
    """Return only once the node has been read back as off. It stays off.

    Setting `cancelled` ends the call with an error, unless the request has already got through.
    """
    with _switch(config, node, cancelled or threading.Event()) as switch:
        switch.power_off()


def is_off(config: Config, node: str) -> bool:
    """Read the power state, and check as much of the fence as possible without changing anything."""
    with _switch(config, node, threading.Event()) as switch:
        return switch.is_off()
