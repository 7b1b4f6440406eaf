"""The agent's file for node-exporter's textfile collector."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.files import write_atomically
from slurm_power.service.metrics import PREFIX, Metric, gauge, gauge_by

_EVERY_S = 10.0


def _metrics(view: NodeSnapshot) -> Iterator[Metric]:
    yield gauge("agent_pass_timestamp_seconds", "When it last checked the limits.", view.read_at)
    if not (view.nvml_error and view.nvml_error.kind == "paused"):
        yield gauge("agent_nvml_up", "1 if NVML answered then.", view.nvml_error is None)
    yield gauge("agent_leases", "The dimmerds whose leases it holds.", len(view.lease_hosts))
    draws_w = {str(gpu.index): gpu.draw_w for gpu in view.gpus if gpu.draw_w is not None}
    yield gauge_by("gpu", "agent_gpu_draw_watts", "The GPU's draw.", draws_w)
    limits_w = {str(gpu.index): gpu.limit_w for gpu in view.gpus if gpu.limit_w is not None}
    yield gauge_by("gpu", "agent_gpu_limit_watts", "Its limit, as read back.", limits_w)
    reports = zip(view.gpus, view.report.gpus, strict=True) if view.report else ()
    caps_w = {str(gpu.index): report.cap_w for gpu, report in reports if gpu.limit_w is not None}
    yield gauge_by("gpu", "agent_gpu_cap_watts", "The limit that it would have without dimmerd.", caps_w)


def text(view: NodeSnapshot) -> str:
    # By hand: prometheus-client's writer was measured at 3 MB more, and the agent has under 1 MB to spare of its 60.
    lines = []
    for metric in _metrics(view):
        name = PREFIX + metric.name
        lines += [f"# HELP {name} {metric.about}", f"# TYPE {name} gauge"]
        for row, value in enumerate(metric.values):
            labels = "".join(f'{{{key}="{column[row]}"}}' for key, column in metric.labels.items())
            lines.append(f"{name}{labels} {float(value)}")
    return "\n".join(lines) + "\n"


class MetricsFile:
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "slurm-power.prom"
        self._due_s = -math.inf

    def follow(self, view: NodeSnapshot, *, is_wanted: bool) -> None:
        if view.read_at and time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + _EVERY_S
            if is_wanted:
                write_atomically(self._path, text(view).encode(), mode=0o644)
            else:
                self.remove()

    def remove(self) -> None:
        """Or node-exporter would go on serving its last figures."""
        self._path.unlink(missing_ok=True)
