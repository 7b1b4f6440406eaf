"""The way in to every kind of fence. Its calls block for at most the fence's `timeout_s`, and share no state."""

import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from slurm_power.config.fence import AgentFence, RedfishFence
from slurm_power.config.schema import Config, is_same_host
from slurm_power.errors import SlurmPowerError
from slurm_power.fence.commands import AgentSwitch, CommandSwitch
from slurm_power.fence.error import FenceError as FenceError
from slurm_power.fence.redfish import RedfishSwitch
from slurm_power.slurm.commands import find_conf
from slurm_power.text import printable

_SLURMCTLD_HOST = re.compile(r'(?im)^[^#\n]*\b(?:SlurmctldHost|ControlMachine|BackupController)\s*=\s*"?([^\s#("]+)')


def _unlisted_controllers(config: Config) -> list[str]:
    """Those that `[controller] hosts` may leave out. Asking Slurm would hang on the very one that has frozen."""
    hosts = [socket.gethostname()]
    with suppress(OSError):
        for names in _SLURMCTLD_HOST.findall(find_conf(config.slurm.conf).read_text(errors="replace")):
            hosts += names.split(",")
    return hosts


@contextmanager
def _switch(
    config: Config, node: str, called_off: threading.Event
) -> Iterator[RedfishSwitch | AgentSwitch | CommandSwitch]:
    try:
        if not (table := config.fence_of(node)):
            raise FenceError("there is none; add a [[fence]] for it, unless it is a controller")
        if any(is_same_host(node, host) for host in _unlisted_controllers(config)):
            raise FenceError("it is a controller, which is never powered off; take it out of [[fence]]")
        fence = table.for_node(node)
        if isinstance(fence, RedfishFence):
            yield RedfishSwitch(fence, called_off)
        else:
            yield AgentSwitch(fence, called_off) if isinstance(fence, AgentFence) else CommandSwitch(fence, called_off)
    except SlurmPowerError as error:
        raise FenceError(printable(f"{node}'s fence: {error}")) from None
    except Exception as error:
        # Only the class is shown, since a library's own words may hold a secret.
        raise FenceError(f"{node}'s fence failed with {type(error).__name__}; report this as a bug") from None


def power_off(config: Config, node: str, called_off: threading.Event | None = None) -> None:
    """Return only once the node has been read back as off. It stays off.

    `called_off` ends it with an error, unless the request has got through by then.
    """
    with _switch(config, node, called_off or threading.Event()) as switch:
        switch.power_off()


def is_off(config: Config, node: str) -> bool:
    """Try as much of the fence as can be tried without changing anything."""
    with _switch(config, node, threading.Event()) as switch:
        return switch.is_off()
