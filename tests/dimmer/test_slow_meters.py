"""Some meters refresh their figure only now and then, and give the same one to every request in between."""

import random

import pytest

from slurm_power.meters.reading import MeterReading
from tests.dimmer.hall import panel

SWINGS = pytest.mark.xfail(strict=True, reason="against a repeated figure, a cap's effect looks like new overhead")


def with_slow_meter(refresh_s, extra_w):
    hall, noise, held = panel(5600), random.Random(1), {}

    def read(watts):
        return MeterReading(held.setdefault(hall.now_s // refresh_s, watts * noise.gauss(1, 0.003)), hall.now_s)

    hall.meters["a"], hall.extra_w["a"] = read, extra_w
    hall.start(1, "n1", "n2")
    return hall


@pytest.mark.parametrize("refresh_s", [20, pytest.param(60, marks=SWINGS)])
@pytest.mark.parametrize("restarts", [False, True])
def test_caps_settle_beside_an_undeclared_load(refresh_s, restarts):
    hall = with_slow_meter(refresh_s, 800)
    hall.run(185)
    if restarts:
        hall.restart()
    draws_w = hall.run(300, lambda: hall.draw_w("a"))
    assert 0.98 * 5600 < min(draws_w) <= max(draws_w) < 1.01 * 5600


@SWINGS
def test_a_curtailments_cut_and_its_end_are_not_taken_for_changes_in_overhead():
    hall = with_slow_meter(60, 800)
    hall.run(185)
    hall.curtail("a", "4500W")
    assert min(hall.run(120, lambda: hall.draw_w("a"))) > 0.98 * 0.97 * 4500
    hall.curtail("a", None)
    assert max(hall.run(300, lambda: hall.draw_w("a"))) < 1.01 * 5600
