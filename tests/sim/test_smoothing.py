import json

import numpy as np
import pytest

from slurm_power.curves.measured import MEASURED
from slurm_power.sim.power.hall import ScheduledJob, jobs_by_second
from slurm_power.sim.power.hardware import Gpus
from slurm_power.sim.power.results import swing_w
from slurm_power.units import parse_amount
from tests.sim.conftest import PAIR


def draws_w(hall, floor, limit_w, cap_w=None):
    """Of a job on n1 that loads, computes and checkpoints, for a second each; and of the idle n2."""
    jobs = [ScheduledJob(np.array([0]), 0, np.array([0.0, 1, 0]), MEASURED[0].scaled_to(800))]
    gpus = Gpus(hall, jobs, floor and parse_amount(floor))
    return np.array([gpus.run(moment, np.full(2, limit_w), cap_w).gpu_w for moment in jobs_by_second(hall, jobs, 3)]).T


@pytest.mark.parametrize(
    ("floor", "limit_w", "cap_w", "gap_w"),
    [("75%", 800, None, 600), ("500W", 800, 800, 500), ("75%", 400, None, 400), ("75%", 799, 800, 80)],
)
def test_only_gaps_are_filled_within_the_limit_and_not_while_dimmed(pair, floor, limit_w, cap_w, gap_w):
    job_w, idle_w = draws_w(pair, floor, limit_w, cap_w)
    assert job_w.tolist() == pytest.approx([80, draws_w(pair, None, limit_w)[0, 1], gap_w])
    assert idle_w.tolist() == [80] * 3


def test_swing_is_the_quick_part_of_the_power():
    seconds = np.arange(650.0)
    assert swing_w(1000 + 3 * seconds) == pytest.approx(0, abs=1e-6)
    assert swing_w(1000 + 3 * seconds + 50 * (-1) ** seconds) == pytest.approx(50, rel=0.04)


def test_the_command_shows_swing_removed_against_energy_spent(run, tmp_path):
    (tmp_path / "site.toml").write_text(PAIR)
    command = ("simulate", "power", "--config", tmp_path / "site.toml", "--duration", "5m")
    floors = ("--smoother", "30%", "--smoother", "360W")
    plain, smoothed = (json.loads(run(*command, *more, "--json")[1]) for more in ((), floors))
    assert (plain["smoother"], plain["strategies"]) == ([], smoothed["strategies"])
    low, high = (row for row in smoothed["smoother"] if row["strategy"] == "static")
    assert 0 < low["swing_removed"] < high["swing_removed"] < 1
    assert 0 < low["extra_energy"] < high["extra_energy"]
    assert (high["floor_w"], high["throughput_change"], high["breaker_trips"], high["dimmed_share"]) == (360, 0, 0, 0)
    assert run(*command, *floors, "-P")[1].splitlines()[-1].startswith("static|360W|0%|")
    status, _, err = run(*command, "--smoother", "0.8")
    assert (status, "0.8W is no floor for one GPU" in err) == (2, True)
