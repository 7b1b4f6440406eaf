"""The twin's jobs, which swing, checkpoint and end, on nodes with 2,300 W of overhead beside 2,800 W of GPUs."""

import numpy as np
import pytest

from slurm_power.config.load import parse_config
from slurm_power.curves.measured import MEASURED
from slurm_power.sim.power import twin
from slurm_power.sim.power.hall import Hall, schedule, training_load
from slurm_power.sim.power.hardware import Meters
from slurm_power.sim.power.strategies import DimmerStrategy
from tests.dimmer.hall import METER, device, hardware

DURATION_S = 900
# When the meters begin to fail, and how long that takes.
ONSETS = {"from the start": (-1, 1), "a step": (300, 1), "a drift": (120, 600)}
slow = pytest.mark.slow


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=slow), pytest.param(3, marks=slow)])
@pytest.mark.parametrize("scale", [0.9, pytest.param(0.8, marks=slow), pytest.param(0.5, marks=slow)])
@pytest.mark.parametrize("onset", ONSETS)
def test_no_panel_is_over_its_budget_for_long(monkeypatch, onset, scale, seed):
    under, step, (from_s, over_s) = f'parent = "top"\n{METER}', Meters.step, ONSETS[onset]
    panels = device("a", 23_000, "n[1-6]", under), device("b", 26_000, "n[7-12]", under)
    hall = Hall(parse_config(hardware("n[1-12]", overhead=2300) + device("top", 48_000) + "".join(panels)))

    def reading_low(meters, true_w, now_s):
        step(meters, true_w * np.interp(now_s, [from_s, from_s + over_s], [1, scale]), now_s)

    monkeypatch.setattr(Meters, "step", reading_low)
    jobs = schedule(hall, MEASURED, training_load, DURATION_S, np.random.default_rng(seed))
    dimmer = DimmerStrategy(hall, np.random.default_rng(seed))
    result = twin.run_strategy(hall, jobs, dimmer, DURATION_S)
    assert result.dimmed_share > 0.5
    assert result.overload.seconds <= 10
    assert dimmer._controller.lost_meters
