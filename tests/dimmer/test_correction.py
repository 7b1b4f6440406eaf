import pytest

from slurm_power.config.load import ConfigError, parse_config
from slurm_power.config.tree import device_corrections
from slurm_power.meters.reading import MeterReading
from tests.dimmer.hall import METER, Hall, device, hardware


def busy(more):
    hall = Hall(hardware("n[1-2]", overhead=1000), device("a", 6000, "n[1-2]", more), node_w=1000)
    hall.start(1, "n1")
    hall.start(2, "n2")
    hall.run(60)
    return hall


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_with_no_meter_the_corrected_draw_fills_the_budget_and_the_safe_cap_stays(factor):
    hall = busy(f"correction = {factor}")
    assert 5950 < factor * hall.draw_w("a") <= 6000
    assert hall.controller.safe_cap_w("n1") == 500
    assert hall.controller.devices.reading.latest_w[0] == pytest.approx(factor * hall.draw_w("a"))
    hall.curtail("a", "70%")
    assert max(hall.run(30, lambda: factor * hall.draw_w("a"))[1:]) <= 0.7 * 6001


def test_a_neighbours_checkpoint_moves_no_cap():
    hall = busy("correction = 0.9")
    cap_w = hall.cap_w(1)
    hall.want(2, 80)
    assert set(hall.run(40, lambda: hall.cap_w(1))) == {cap_w}


def test_a_silent_node_earns_no_correction():
    hall = busy("correction = 0.9")
    held_w = hall.cap_w(2)
    hall.silent.add("n2")
    hall.run(30)
    assert 5950 < 0.9 * hall.node_draw_w("n1") + 4 * held_w + 1000 <= 6000


def test_a_real_meter_outranks_the_correction_even_once_it_is_lost():
    hall = busy(f"correction = 0.9\n{METER}")
    assert hall.cap_w(1) == 500
    hall.meters["a"] = lambda watts: None
    assert max(hall.run(60, lambda: hall.cap_w(1))) == 500


def test_a_correction_that_was_measured_against_a_low_meter_earns_nothing_beside_it():
    hall = busy(f"correction = 0.85\n{METER}")
    for meter in (lambda watts: MeterReading(0.85 * watts, hall.now_s), lambda watts: None):
        hall.meters["a"] = meter
        assert max(hall.run(120, lambda: hall.draw_w("a"))) <= 6000 / 0.97


def test_a_meter_that_sums_the_nodes_is_corrected():
    hall = busy(f"correction = 0.9\nmeter_sums_nodes = true\nother_load = 400\n{METER}")
    hall.meters["a"] = lambda watts: MeterReading(watts / 0.9, hall.now_s)
    hall.run(90)
    assert 5950 < hall.draw_w("a") + 400 <= 6001


def test_children_inherit_and_a_parent_takes_the_most_cautious():
    def corrections(b):
        tables = device("top", 9e4, more=""), device("a", 9e3, more='parent = "top"\ncorrection = 0.9')
        tables += device("rack", 9e3, "n1", 'parent = "a"'), device("b", 9e3, "n2", f'parent = "top"\n{b}')
        return device_corrections(parse_config(hardware("n[1-2]") + "".join(tables)).tree)

    assert corrections("") == {"top": 1, "a": 0.9, "rack": 0.9, "b": 1}
    assert corrections("correction = 0.95")["top"] == 0.95
    for wrong in ("0.5", "96", "true", "nan"):
        with pytest.raises(ConfigError, match="correction"):
            corrections(f"correction = {wrong}")
