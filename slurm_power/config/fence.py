"""The config's description of how nodes are powered off."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from slurm_power.config.meters import HttpServer, SecretFile, check_host, check_url, type_in_lower_case
from slurm_power.config.types import HostSet, Seconds, Section
from slurm_power.text import quoted

_NODES = "A hostlist. In the keys below, `%n` stands for the node's name."
_TIMEOUT = "How long it may take to power a node off and read that back."
_PUBLIC = "every user can read this file"
_SECRET_OPTION = re.compile(r"(^|_)(password|passwd|passphrase|secret|secret_?key|token|api_?key|community)$")
_SERVICE_ROOTS = ("", "/redfish", "/redfish/v1", "/redfish/v1/Systems")


def _check_template(check: Callable[[str], str], text: str) -> str:
    check(text.replace("%n", "NODE"))
    return text


def _argv(value: Any) -> Any:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(word, str) for word in value):
        raise ValueError('this is not a list of words; write it like ["/usr/bin/program", "--host", "%n"]')
    if any("\0" in word for word in value):
        raise ValueError("a word holds a NUL character; remove it")
    is_ipmitool = any(PurePath(word).name == "ipmitool" for word in value)
    if any(re.match(r"--passw(or)?d(=|$)", word) or (is_ipmitool and word.startswith("-P")) for word in value):
        raise ValueError(f"{_PUBLIC}, and a command's arguments too; name a root-only file, as with ipmitool's -f")
    return value


def _options(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError('this is not a table; write it like { ip = "%n-bmc", username = "admin" }')
    for name, given in value.items():
        plain = name.lower().replace("-", "_")
        if _SECRET_OPTION.search(plain):
            raise ValueError(f"{quoted(name)} is a secret, and {_PUBLIC}; name a root-only file in secret_files")
        if not isinstance(given, str | int) or not str(given).isprintable():
            raise ValueError(f"{quoted(name)} is not one line of text, a whole number, true or false; correct it")
    return {name: str(int(given) if isinstance(given, bool) else given) for name, given in value.items()}


def _option_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise ValueError(f"{quoted(name)} is not an option's name; see STDIN PARAMETERS in the agent's man page")
    if name.lower() in ("action", "option"):  # The second is the first's old name.
        raise ValueError("slurm-power chooses the action; remove it")
    return name


Argv = Annotated[tuple[str, ...], BeforeValidator(_argv)]
OptionName = Annotated[str, AfterValidator(_option_name)]


def _with_node_name(value: Any, node: str) -> Any:
    if isinstance(value, str):
        return value.replace("%n", node)
    if isinstance(value, PurePath):
        return type(value)(_with_node_name(str(value), node))
    if isinstance(value, tuple):
        return tuple(_with_node_name(part, node) for part in value)
    if isinstance(value, dict):
        return {key: _with_node_name(part, node) for key, part in value.items()}
    return value


class _Fence(Section):
    def for_node(self, node: str) -> Self:
        """With the node's name in place of each `%n`."""
        return self.model_copy(update={key: _with_node_name(value, node) for key, value in self})


class RedfishFence(_Fence, HttpServer):
    """Powers nodes off through their BMCs. See [fencing](../faults.md#add-a-fence)."""

    type: Literal["redfish"] = Field(description="The kind of fence.")
    nodes: HostSet = Field(description=_NODES)
    url: Annotated[str, AfterValidator(partial(_check_template, check_url))] = Field(
        description="The BMC, such as `https://%n-bmc`. If it has several systems, the node's own `.../Systems/ID`."
    )
    tls_name: Annotated[str, AfterValidator(partial(_check_template, check_host))] | None = Field(
        None, description="The name in the certificate, if it is not the host in `url`."
    )
    timeout_s: Seconds = Field(20, description=_TIMEOUT)

    @property
    def names_a_system(self) -> bool:
        return urlsplit(self.url).path.rstrip("/") not in _SERVICE_ROOTS

    def target(self, node: str) -> tuple[str, str]:
        parts = urlsplit(_with_node_name(self.url, node))
        port = "" if parts.port in (None, 80, 443) else parts.port
        return f"{(parts.hostname or '').rstrip('.')}:{port}", parts.path.rstrip("/") if self.names_a_system else ""


class AgentFence(_Fence):
    """Powers nodes off with a ClusterLabs fence agent. See [fencing](faults.md#fences)."""

    type: Literal["fence-agent"] = Field(description="The kind of fence.")
    nodes: HostSet = Field(description=_NODES)
    program: Annotated[str, Field(pattern=r"^[^\x00]+$")] = Field(description="Such as `/usr/sbin/fence_redfish`.")
    options: Annotated[dict[OptionName, str], BeforeValidator(_options)] = Field(
        {}, description='What it reads from its standard input, such as `{ ip = "%n-bmc", username = "admin" }`.'
    )
    secret_files: dict[OptionName, SecretFile] = Field(
        {}, description='For each secret option, a root-only file that holds it: `{ password = "/etc/slurm/bmc" }`.'
    )
    timeout_s: Seconds = Field(20, description=_TIMEOUT)

    def target(self, node: str) -> tuple[str, str]:
        return repr(_with_node_name((self.program, *sorted(self.options.items())), node)), ""


class CommandFence(_Fence):
    """Powers nodes off with the site's commands, which run with no shell. See [fencing](faults.md#fences)."""

    type: Literal["command"] = Field(description="The kind of fence.")
    nodes: HostSet = Field(description=_NODES)
    off_command: Argv = Field(description="The program and arguments that cut the node's power.")
    status_command: Argv = Field(description="Those that print its power state, and change nothing.")
    off_text: str = Field("Chassis Power is off", description="The whole line that they print for a node that is off.")
    timeout_s: Seconds = Field(20, description=_TIMEOUT)

    @model_validator(mode="after")
    def _can_be_read_back(self) -> Self:
        if not self.off_text.strip() or not self.off_text.isprintable():
            raise ValueError("off_text is not one line of text; write what status_command prints when a node is off")
        if self.status_command == self.off_command:
            raise ValueError("status_command is the same as off_command, and doctor runs it; make it only read")
        return self

    def target(self, node: str) -> tuple[str, str]:
        return repr(_with_node_name(self.off_command, node)), ""


Fence = Annotated[
    RedfishFence | AgentFence | CommandFence, Field(discriminator="type"), BeforeValidator(type_in_lower_case)
]


def fence_mistakes(fences: Sequence[Fence]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """If two nodes shared a switch, a healthy one would lose power, and the failed one would wrongly count as off.

    A fence's `target` is a device and a part of it, such as a BMC and one system. An empty part means the whole device.
    """
    seen: set[str] = set()
    owners: dict[str, dict[str, str]] = {}  # by device and part
    status_owners: dict[str, str] = {}
    for index, fence in enumerate(fences):
        if twice := seen & fence.nodes:
            yield ("fence", index, "nodes"), f"{min(twice)} has a fence already; give each node one"
            continue
        seen |= fence.nodes
        for node in sorted(fence.nodes):
            (device, part), what = fence.target(node), "power switch"
            parts = owners.setdefault(device, {})
            other = (parts.get(part) or parts.get("")) if part else next(iter(parts.values()), None)
            parts[part] = node
            if not other and isinstance(fence, CommandFence):
                status_command = repr(_with_node_name((*fence.status_command, fence.off_text), node))
                other, what = status_owners.setdefault(status_command, node), "status_command"
            if other and other != node:
                step = "put %n where the node's name belongs, or give each node a table of its own"
                yield ("fence", index), f"{other} and {node} would share one {what}; {step}"
                break
