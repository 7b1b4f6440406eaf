"""What a check is given, and what it gives."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from slurm_power.config.schema import Config, for_node
from slurm_power.gpu.driver import PATIENCE_S, Driver, NvmlUnavailableError
from slurm_power.gpu.records import Gpu
from slurm_power.setup.places import Places, Role
from slurm_power.setup.site import Site


@dataclass(frozen=True)
class CheckContext:
    config: Config
    config_digest: str
    site: Site
    places: Places
    roles: list[Role]
    node: str | None  # as install recorded it

    @cached_property
    def gpus(self) -> dict[str, list[Gpu] | str]:
        """For each GPU node on this host, its GPUs, or why NVML gave none."""
        nodes = self.site.local_nodes
        if self.node and self.node in self.site.nodes and self.node not in nodes:
            nodes = [self.node]
        return {node: self._read_gpus(node) for node in nodes if self.site.nodes[node].gpus}

    def _read_gpus(self, node: str) -> list[Gpu] | str:
        settings = self.config.agent
        library = settings.nvml_library and for_node(settings.nvml_library, node)
        try:
            with closing(Driver(library, settings.nvml_timeout_s, start_wait_s=PATIENCE_S)) as driver:
                return driver.read()
        except NvmlUnavailableError as error:
            return str(error)


@dataclass(frozen=True)
class Finding:
    """A check that gives none has passed. `skipped` is one that cannot be made on this host or by this user.

    A `note` tells what follows from a choice that the site is free to make.
    """

    level: Literal["ok", "note", "skipped", "warning", "fault"]
    message: str
    fix: str = ""
    figures: dict[str, object] = field(default_factory=dict)  # more keys for --json


def fault(message: str, fix: str) -> Finding:
    return Finding("fault", message, fix)


def warning(message: str, fix: str) -> Finding:
    return Finding("warning", message, fix)


def skipped(why: str) -> Finding:
    return Finding("skipped", why)
