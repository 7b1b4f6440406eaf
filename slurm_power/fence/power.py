"""Powers a node off through its fence, of any kind. Each call blocks for at most `timeout_s`, and shares no state."""

import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from slurm_power.config.fence import AgentFence, RedfishFence
from slurm_power.config.schema import Config, is_same_host
from slurm_power.errors import SlurmPowerError
from slurm_power.fence.commands import AgentSwitch, CommandSwitch
from slurm_power.fence.redfish import RedfishSwitch
from slurm_power.slurm.client import find_conf
from slurm_power.text import printable

_SLURMCTLD_HOST = re.compile(r'(?im)^[^#\n]*\b(?:SlurmctldHost|ControlMachine|BackupController)\s*=\s*"?([^\s#("]+)')


class FenceError(SlurmPowerError):
    """The node may still be running. The message is one line: the cause, a semicolon, the next step."""


def _unlisted_controllers(config: Config) -> list[str]:
    """This host and slurm.conf's controllers. The file is read, since asking Slurm would hang on a frozen one."""
    hosts = [socket.gethostname()]
    with suppress(OSError):
        for names in _SLURMCTLD_HOST.findall(find_conf(config.slurm.conf).read_text(errors="replace")):
            hosts += names.split(",")
    return hosts


@contextmanager
def _switch(
    config: Config, node: str, cancelled: threading.Event
) -> Iterator[RedfishSwitch | AgentSwitch | CommandSwitch]:
    """Choose the node's switch, and turn whatever fails while it is in use into a FenceError."""
    try:
        if not (table := config.fence_of(node)):
            raise FenceError("there is none; add a [[fence]] for it, unless it is a controller")
        if any(is_same_host(node, host) for host in _unlisted_controllers(config)):
            raise FenceError("it is a controller, which is never powered off; take it out of [[fence]]")
        fence = table.for_node(node)
        if isinstance(fence, RedfishFence):
            yield RedfishSwitch(fence, cancelled)
        elif isinstance(fence, AgentFence):
            yield AgentSwitch(fence, cancelled)
        else:
            yield CommandSwitch(fence, cancelled)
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
