"""What each of doctor's checks is given, and what it yields."""

import os
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from slurm_power.config.schema import Config, for_node
from slurm_power.gpu.driver import MAX_SILENCE_S, Driver, NvmlUnavailableError
from slurm_power.gpu.records import Gpu
from slurm_power.setup.layout import InstallLayout, Role
from slurm_power.setup.site import Site


def open_driver(config: Config, node: str, timeout_s: float) -> closing[Driver]:
    library = config.agent.nvml_library and for_node(config.agent.nvml_library, node)
    return closing(Driver(library, timeout_s, start_wait_s=MAX_SILENCE_S))


@dataclass(frozen=True)
class CheckContext:
    config: Config
    config_digest: str
    site: Site
    layout: InstallLayout
    roles: list[Role]
    node: str | None  # as install recorded it

    @property
    def is_privileged(self) -> bool:
        """Whether we are root, or the user whose lab this is."""
        return os.geteuid() in (0, self.layout.config.stat().st_uid)

    @property
    def daemons(self) -> tuple[str, ...]:
        """The controller's daemons that should run on this host."""
        return self.site.daemons_here(self.config.controller.hosts) if "controller" in self.roles else ()

    @cached_property
    def gpus(self) -> dict[str, list[Gpu] | str]:
        """For each GPU node on this host, its GPUs, or why NVML gave none."""
        nodes = self.site.local_nodes
        if self.node and self.node in self.site.nodes and self.node not in nodes:
            nodes = [self.node]
        found: dict[str, list[Gpu] | str] = {}
        for node in (node for node in nodes if self.site.nodes[node].gpus):
            try:
                with open_driver(self.config, node, self.config.agent.nvml_timeout_s) as driver:
                    found[node] = driver.read()
            except NvmlUnavailableError as error:
                found[node] = str(error)
        return found


@dataclass(frozen=True)
class CheckResult:
    """One line of doctor's report. A `note` gives a consequence of a choice that the site is free to make."""

    level: Literal["ok", "note", "skipped", "warning", "fault"]
    message: str
    fix: str = ""
    json_fields: dict[str, object] = field(default_factory=dict)  # more keys for --json


class SkippedError(Exception):
    """This host or user cannot make the rest of a check."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise SkippedError(otherwise)


def split_fix(text: str) -> tuple[str, str]:
    """Split one of our messages, which end with "; " and the next step, into a message and a fix."""
    message, separator, fix = text.rpartition("; ")
    return (message, fix) if separator else (text, "")


def fault(message: str, fix: str = "") -> CheckResult:
    return CheckResult("fault", message, fix) if fix else CheckResult("fault", *split_fix(message))


def warning(message: str, fix: str) -> CheckResult:
    return CheckResult("warning", message, fix)
