import math
import subprocess
import sys

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.daemon import MetricsFile
from slurm_power.dimmer.reporting import DimmerMetrics
from slurm_power.gpu.records import Gpu
from slurm_power.meters.reading import MeterReading
from slurm_power.watchdog import events as watchdog
from tests.dimmer.hall import METER, Hall, device, hardware, panel
from tests.metrics.tools import values_in
from tests.watchdog.world import World


def known(figures):
    rows = (
        (f.name, *labels, value) for f in figures for value, *labels in zip(f.values, *f.labels.values(), strict=True)
    )
    return {" ".join(row[:-1]): row[-1] for row in rows if not math.isnan(row[-1])}


def of_hall(hall, later_s=0):
    return known(DimmerMetrics(hall.controller).figures(hall.now_s + later_s))


def of_world(world):
    return known(watchdog.figures(world.journal, len(world.heartbeats), world.config, world.now))


def test_a_dimmed_job_and_its_device():
    hall = panel(6400)
    hall.start(7, "n1", "n2", tier="flexible")
    hall.curtail("a", "4500W")
    hall.run(40)
    values, cap_w = of_hall(hall), hall.cap_w(7)
    assert cap_w < 700
    assert (values["device_draw_watts a"], values["device_budget_watts a"]) == (hall.draw_w("a"), 4500)
    assert values["device_load_ratio a"] == round(hall.draw_w("a") / 4500, 4)
    assert (values["device_dimmed_gpus a"], values["dimmer_gpus dimmed"], values["dimmer_gpus busy"]) == (8, 8, 0)
    assert (values["dimmer_dimmed_jobs flexible"], values["dimmer_dimmed_jobs normal"]) == (1, 0)
    assert values["dimmer_withheld_watts flexible"] == 8 * (700 - cap_w)
    assert "device_short a" not in values
    hall.curtail("a", "1500W")
    hall.run(10)
    assert of_hall(hall)["device_short a"] == 1


def test_a_draw_is_absent_once_neither_the_meter_nor_all_its_nodes_give_it():
    hall = Hall(hardware("n[1-4]"), device("a", 6400, "n[1-2]"), device("b", 6400, "n[3-4]", more=""))
    assert "device_draw_watts b" in of_hall(hall)
    hall.silent = {"n1", "n3"}
    hall.run(20)
    values = of_hall(hall)
    assert (values["device_draw_watts a"], values["dimmer_nodes silent"]) == (hall.draw_w("a"), 2)
    assert {key for key in values if key.endswith(" b")} == {"device_budget_watts b"}
    hall.meters["a"] = lambda watts: None
    hall.run(20)
    values = of_hall(hall)
    assert ("device_draw_watts a" in values, values["device_meter_up a"]) == (False, 0)


def test_a_phase_sets_the_load_and_adds_no_series():
    hall = Hall(hardware("n1"), device("a", 9000, "n1", more=f"volts = 400\namps = 20\n{METER}"), device("b", 900))
    hall.meters["a"] = lambda watts: MeterReading(watts, hall.now_s, amps=(1, 15, 1))
    hall.run(40)
    values = of_hall(hall)
    assert (values["device_load_ratio a"], values["device_draw_watts a"]) == (0.75, hall.draw_w("a"))
    assert {key.split(" ", 1)[1] for key in values if key.startswith("device_")} == {"a", "b"}


def test_no_figures_from_an_old_decision_a_first_one_or_a_standby():
    hall, ages = panel(6400), {"dimmer_decision_age_seconds", "dimmer_lease_seconds"}
    assert set(of_hall(hall, later_s=10)) == ages
    hall.restart()
    hall.run(2)
    assert set(of_hall(hall)) == ages
    hall.has_primary = True
    hall.run(10)
    assert DimmerMetrics(hall.controller).figures() is None


def test_figures_between_a_reload_and_the_next_decision():
    hall = panel(6400)
    hall.reload(hall.text.replace("n[1-2]", "n[1-3]"))
    assert of_hall(hall)["device_draw_watts a"] == hall.draw_w("a")


def test_causes_are_bounded_and_the_brake_shows():
    world = World("max_drains = 2", nodes=30)
    world.settle(*(world.finding(node, "drain", f"xid{number}") for number, node in enumerate(world.nodes)))
    values = of_world(world)
    faults = [value for key, value in values.items() if key.startswith("watchdog_faults")]
    assert (len(faults), sum(faults)) == (watchdog.MAX_CODES + 1, 30)
    assert (values["watchdog_incidents ours"], values["watchdog_incidents withheld"]) == (2, 28)
    assert (values["watchdog_braked drains"], values["watchdog_braked dead-nodes"]) == (1, 0)


def test_a_recovery_moves_sticks_and_ends():
    def states():
        return {key.split()[1] for key, value in of_world(world).items() if "recoveries" in key and value}

    world = World()
    world.run_job(1, "n1")
    world.run_job(2, "n1", can_requeue=False)
    world.settle(world.finding(is_node_wide=True))
    assert states() == {"moving", "not_requeued"}
    world.wait(world.config.watchdog.stuck_s)
    assert states() == {"stuck", "not_requeued"}
    world.run_job(1, "n2", attempt=1)
    world.end_job(2, "CANCELLED")
    world.settle()
    assert states() == set()


def test_the_agents_file_leaves_out_a_lost_gpu_and_goes_when_it_is_not_wanted(tmp_path):
    view = NodeSnapshot(gpus=(Gpu(index=0, draw_w=80.5, limit_w=450), Gpu(index=1, is_lost=True)), read_at=5)
    MetricsFile(tmp_path).follow(view, is_wanted=True)
    values = values_in((tmp_path / "slurm-power.prom").read_text())
    assert {k: v for k, v in values.items() if "gpu" in k} == {
        "agent_gpu_draw_watts 0": 80.5,
        "agent_gpu_limit_watts 0": 450,
    }
    MetricsFile(tmp_path).follow(view, is_wanted=False)
    assert list(tmp_path.iterdir()) == []


def test_the_agent_does_without_the_library():
    code = "import sys, slurm_power.agent.daemon; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
