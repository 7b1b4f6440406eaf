"""The slow queries, and a reset that comes while they are made."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

from slurm_power.agent.probes.gpu_health import GpuProbe
from slurm_power.agent.probes.gpu_history import GpuHistory, GpuRecord
from slurm_power.config.schema import Config
from slurm_power.gpu.records import Gpu, GpuHealth


def test_a_reset_clears_the_errors_that_were_read_just_before_it():
    history, resets_at = GpuHistory(gpus={"a": GpuRecord(uncorrected=0)}), []

    def examine():
        resets_at.append(time.time())
        return SimpleNamespace(gpus=[GpuHealth(uuid="a", uncorrected=1)], driver_version="", new_library="")

    caps = SimpleNamespace(view=SimpleNamespace(gpus=[Gpu(index=0, uuid="a")]), examine=examine)
    GpuProbe(caps, SimpleNamespace(editing=lambda: nullcontext(history)), lambda: 1).run(Config(), {})
    assert list(history.of("a").latched) == ["ecc-uncorrected"]
    history.of("a").note_reset(resets_at[0], time.monotonic())
    assert not history.of("a").latched
