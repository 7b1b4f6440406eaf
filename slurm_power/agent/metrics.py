"""The agent's file for node-exporter's textfile collector."""

import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.files import write_atomically
from slurm_power.service.metrics import PREFIX


def _gauge(name: str, about: str, values: float | Mapping[int, float | None]) -> str:
    """By hand, since prometheus-client would add 3 MB to the agent. A mapping has a value for each GPU."""
    rows = {f'{{gpu="{gpu}"}}': each for gpu, each in values.items()} if isinstance(values, Mapping) else {"": values}
    name = PREFIX + name
    samples = "".join(f"{name}{labels} {float(value)}\n" for labels, value in rows.items() if value is not None)
    return f"# HELP {name} {about}\n# TYPE {name} gauge\n{samples}"


def _metrics(view: NodeSnapshot) -> Iterator[str]:
    yield _gauge("agent_pass_timestamp_seconds", "When it last checked the limits.", view.read_at)
    if not (view.nvml_error and view.nvml_error.kind == "paused"):
        yield _gauge("agent_nvml_up", "1 if NVML answered then.", view.nvml_error is None)
    yield _gauge("agent_leases", "The dimmerds whose leases it holds.", len(view.lease_hosts))
    yield _gauge("agent_gpu_draw_watts", "The GPU's draw.", {gpu.index: gpu.draw_w for gpu in view.gpus})
    yield _gauge("agent_gpu_limit_watts", "Its limit, as read back.", {gpu.index: gpu.limit_w for gpu in view.gpus})
    reports = zip(view.gpus, view.report.gpus, strict=True) if view.report else ()
    caps_w = {gpu.index: report.cap_w for gpu, report in reports if gpu.limit_w is not None}
    yield _gauge("agent_gpu_cap_watts", "The limit that it would have without dimmerd.", caps_w)


class MetricsFile:
    """For node-exporter's textfile collector."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "slurm-power.prom"
        self._due_s = -math.inf

    def follow(self, view: NodeSnapshot, *, is_wanted: bool) -> None:
        if view.read_at and time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + 10
            if is_wanted:
                write_atomically(self._path, "".join(_metrics(view)).encode(), mode=0o644)
            else:
                self.remove()

    def remove(self) -> None:
        """Or node-exporter would go on serving its last figures."""
        self._path.unlink(missing_ok=True)
