"""The [metrics] table."""

from collections.abc import Iterator
from ipaddress import IPv4Address

from pydantic import Field, IPvAnyAddress

from slurm_power.config.types import Port, Section


class Metrics(Section):
    """Each daemon's page for [Prometheus](metrics.md)."""

    enabled: bool = Field(True, description="Whether the daemons serve metrics.")
    listen: IPvAnyAddress = Field(
        IPv4Address("127.0.0.1"), description="The address to listen on; `0.0.0.0` or `::` for all. It asks no login."
    )
    dimmerd_port: Port = Field(7831, description="dimmerd's.")
    watchdog_port: Port = Field(7832, description="The watchdog's.")
    recorder_port: Port = Field(7833, description="The recorder's.")
    prioritizer_port: Port = Field(7834, description="The prioritizer's.")
    agent_file: bool = Field(False, description="Whether each agent keeps a file for node-exporter.")

    @property
    def ports(self) -> dict[str, int]:
        """By daemon."""
        return {key.removesuffix("_port"): port for key, port in self if key.endswith("_port")}


def port_mistakes(metrics: Metrics, controller: Section) -> Iterator[tuple[tuple[str, str], str]]:
    if not metrics.enabled:
        return
    owners = {port: f"[controller] {key}" for key, port in controller if key.endswith("_port")}
    for daemon, port in metrics.ports.items():
        key = f"{daemon}_port"
        if port in owners:
            yield ("metrics", key), f"port {port} is also {owners[port]}; change one"
        owners.setdefault(port, f"[metrics] {key}")
