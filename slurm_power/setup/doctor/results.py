"""What each of doctor's checks is given, and what it yields."""

import os
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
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
        return {node: self._read_gpus(node) for node in nodes if self.site.nodes[node].gpus}

    def _read_gpus(self, node: str) -> list[Gpu] | str:
        try:
            with open_driver(self.config, node, self.config.agent.nvml_timeout_s) as driver:
                return driver.read()
        except NvmlUnavailableError as error:
            return str(error)


@dataclass(frozen=True)
class CheckResult:
    """One line of doctor's report. A check that yields none has passed.

    `skipped` means that this host or user cannot make the check. A `note` gives a consequence of a choice that the
    site is free to make.
    """

    level: Literal["ok", "note", "skipped", "warning", "fault"]
    message: str
    fix: str = ""
    json_fields: dict[str, object] = field(default_factory=dict)  # more keys for --json


def fault(message: str, fix: str) -> CheckResult:
    return CheckResult("fault", message, fix)


def warning(message: str, fix: str) -> CheckResult:
    return CheckResult("warning", message, fix)


def skipped(why: str) -> CheckResult:
    return CheckResult("skipped", why)


def split_fix(text: str) -> tuple[str, str]:
    """Split one of our error messages, which end with "; " and the next step, into a message and a fix."""
    message, separator, fix = text.rpartition("; ")
    return (message, fix) if separator else (text, "")


def faults_from(error: SlurmPowerError) -> list[CheckResult]:
    return [fault(*split_fix(line)) for line in str(error).splitlines()]
